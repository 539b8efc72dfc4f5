"""Runs the training scripts in `examples/`, and checks their results."""

from functools import reduce

import pytest
import torch

from benchmarks.learning import convolve_by_product
from examples import digit_addition, path_finding, tag_learning, xor
from neurodl.nn import Module, OneOf


def test_xor():
    assert xor.main() > 0.97


def test_path_finding():
    assert path_finding.main() > 0.95


def test_tag_learning():
    probabilities = tag_learning.main().program.run()["roadworks"].probabilities()
    assert probabilities[()] == pytest.approx(0.2, abs=0.01)


def test_sum_of_fifteen_digits_equals_convolution():
    digits = torch.randn(2, 15, 10, generator=torch.Generator().manual_seed(0)).softmax(2)
    expected = reduce(convolve_by_product, digits.unbind(1))
    assert torch.allclose(digit_addition.create_adder(15, log=True)(digits.log()).exp(), expected)


def test_sum_of_two_three_digit_numbers():
    source = """
        type d(i32, i32)
        rel total(100 * a + 10 * b + c + 100 * x + 10 * y + z) = d(0, a), d(1, b), d(2, c), d(3, x), d(4, y), d(5, z)"""
    module = Module(source, {"d": OneOf(range(6), range(10))}, {"total": range(1999)})
    assert module(torch.full((1, 6, 10), 0.1))[0, [0, 999, 1998]].tolist() == pytest.approx(
        [1e-6, 1e-3, 1e-6], rel=1e-4
    )


def test_digits_are_learned_from_sums():
    torch.manual_seed(0)
    labels = torch.randint(10, (1280,))
    images, network = torch.eye(10)[labels], torch.nn.Linear(10, 10)
    optimizer, loss = torch.optim.Adam(network.parameters(), lr=0.1), digit_addition.create_sum_loss(2)
    for _ in range(3):
        digit_addition.run_epoch(network, optimizer, loss, images, labels)
    assert network(torch.eye(10)).argmax(1).tolist() == list(range(10))
