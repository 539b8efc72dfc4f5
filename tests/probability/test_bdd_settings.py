"""BDD compilation needs a large thread stack, but must leave the process-wide settings unchanged."""

import os
import subprocess
import sys
import threading

import pytest

import neurodl
from neurodl.probability.inference.bdd import bdd_compiler

# A cycle with too many outcomes for a truth table.
SOURCE = """
    rel 0.5::edge(a, b) = a in 0..5 and b in 0..5 and a != b
    rel reached(0)
    rel reached(b) = reached(a) and edge(a, b)
    query reached
"""


@pytest.fixture
def stack_sizes(monkeypatch):
    """The arguments of the calls to `threading.stack_size`."""
    sizes, set_stack_size = [], threading.stack_size
    monkeypatch.setattr(threading, "stack_size", lambda size: sizes.append(size) or set_stack_size(size))
    return sizes


def test_the_environment_and_the_stack_size_are_restored(monkeypatch, stack_sizes):
    monkeypatch.delenv("OXIDD_STACK_SIZE", raising=False)
    assert len(neurodl.compile(SOURCE).run()["reached"].probabilities()) == 5
    assert stack_sizes[0] > 0 and stack_sizes[-1] == 0
    assert "OXIDD_STACK_SIZE" not in os.environ
    subprocess.run([sys.executable, "-c", "import os; assert 'OXIDD_STACK_SIZE' not in os.environ"], check=True)


def test_bdd_deeper_than_maximum_stack_gives_bounds(monkeypatch, stack_sizes):
    expected = neurodl.compile(SOURCE).run()["reached"].probabilities()
    monkeypatch.setattr(bdd_compiler, "LEVELS_PER_MEBIBYTE", 1)
    monkeypatch.setattr(bdd_compiler, "MAX_STACK_MEBIBYTES", bdd_compiler.STACK_MEBIBYTES + 10)
    bounds = neurodl.compile(SOURCE).run()["reached"].bounds()
    assert max(stack_sizes) <= bdd_compiler.MAX_STACK_MEBIBYTES << 20
    assert all(lower <= expected[row] <= upper for row, (lower, upper) in bounds.items())
