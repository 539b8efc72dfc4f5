"""Times training through rules, against the bare network, hand-written torch code and DeepProbLog.

    python -m benchmarks.learning [epochs] [deepproblog] [sums] [proofs]

A training step takes milliseconds, so the implementations are timed interleaved in one process.
It needs the extras `examples` and `peers`.
"""

import contextlib
import io
import sys
import time
import warnings
from functools import partial, reduce
from statistics import median

import torch

import neurodl.scallopy as scallopy
from benchmarks.timing import print_header, print_row
from examples.digit_addition import (
    IMAGES_PER_BATCH,
    compute_label_loss,
    create_adder,
    create_lenet,
    create_sum_loss,
    load_digits,
    run_epoch,
)

DEEPPROBLOG = """
nn(reader, [X], Y, [0,1,2,3,4,5,6,7,8,9]) :: digit(X, Y).
total(A, B, S) :- digit(A, X), digit(B, Y), S is X + Y.
"""


def time_call(job):
    start_time = time.perf_counter()
    job()
    return time.perf_counter() - start_time


def time_interleaved(jobs, rounds):
    """Return the median seconds of each of `jobs` over `rounds` rounds, after one warm-up round."""
    table = [[time_call(job) for job in jobs] for _ in range(rounds + 1)]
    return [median(column) for column in zip(*table[1:], strict=True)]


def create_epoch(loss, images, labels):
    network = create_lenet()
    return partial(run_epoch, network, torch.optim.Adam(network.parameters()), loss, images, labels)


def benchmark_epochs():
    data = load_digits()[0]
    baseline_seconds, neurodl_seconds = time_interleaved(
        [create_epoch(compute_label_loss, *data), create_epoch(create_sum_loss(2), *data)], 7
    )
    print_header("Epoch of 4,000 digits", "Seconds", "Against the bare network")
    print_row("bare network, on labels", baseline_seconds, 1.0)
    print_row("neurodl, on sums", neurodl_seconds, neurodl_seconds / baseline_seconds)


def benchmark_deepproblog():
    """Use DeepProbLog's exact engine with its circuit cache, and the same network and batches."""
    with warnings.catch_warnings(action="ignore"):
        from deepproblog.dataset import DataLoader, QueryDataset
        from deepproblog.engines import ExactEngine
        from deepproblog.model import Model
        from deepproblog.network import Network
        from deepproblog.query import Query
        from deepproblog.train import train_model
        from problog.logic import Constant, Term

    images, labels = (tensor[: 10 * IMAGES_PER_BATCH] for tensor in load_digits()[0])

    class Images:
        def __getitem__(self, key):
            return images[int(key[0])]

    class Pairs(QueryDataset):
        def __init__(self):
            names = Term("a"), Term("b")
            self.queries = [
                Query(
                    Term("total", *names, Constant(int(labels[first : first + 2].sum()))),
                    {name: Term("tensor", Term("images", Constant(first + n))) for n, name in enumerate(names)},
                )
                for first in range(0, len(images), 2)
            ]

    reader = Network(torch.nn.Sequential(create_lenet(), torch.nn.Softmax(1)), "reader", batching=True)
    reader.optimizer = torch.optim.Adam(reader.parameters())
    model = Model(DEEPPROBLOG, [reader], load=False)
    with contextlib.redirect_stdout(io.StringIO()):
        model.set_engine(ExactEngine(model), cache=True)
    model.add_tensor_source("images", Images())
    loader = DataLoader(Pairs(), IMAGES_PER_BATCH // 2)
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        jobs = [create_epoch(create_sum_loss(2), images, labels), partial(train_model, model, loader, 1)]
        neurodl_seconds, peer_seconds = time_interleaved(jobs, 1)
    print_header(f"Second epoch of {len(images)} digits", "Seconds", "Against neurodl")
    print_row("neurodl", neurodl_seconds, 1.0)
    print_row("DeepProbLog", peer_seconds, peer_seconds / neurodl_seconds)


def convolve_by_conv1d(left, right):
    return torch.conv1d(left[None], right.flip(1)[:, None], padding=right.shape[1] - 1, groups=len(left))[0]


def convolve_by_index_add(left, right):
    sums = (torch.arange(left.shape[1])[:, None] + torch.arange(right.shape[1])).flatten()
    products = (left[:, :, None] * right[:, None]).flatten(1)
    return left.new_zeros(len(left), left.shape[1] + right.shape[1] - 1).index_add(1, sums, products)


def convolve_by_product(left, right):
    sums = (torch.arange(left.shape[1])[:, None] + torch.arange(right.shape[1])).flatten()
    return (left[:, :, None] * right[:, None]).flatten(1) @ torch.eye(int(sums[-1]) + 1)[sums]


def benchmark_sums():
    print_header("Digits", "Compiling, s", "Forward and backward, ms", "Best by hand, ms", "Ratio")
    for count in (2, 4, 15):
        digits = torch.randn(256, count, 10).softmax(2).requires_grad_()
        weights, module = torch.randn(256, 9 * count + 1), create_adder(count)
        compile_seconds = time_call(partial(module, digits))
        implementations = [module] + [
            lambda digits, implementation=implementation: reduce(implementation, digits.unbind(1))
            for implementation in (convolve_by_conv1d, convolve_by_index_add, convolve_by_product)
        ]
        for implementation in implementations[1:]:
            torch.testing.assert_close(implementation(digits), module(digits))

        def run_step(implementation, digits=digits, weights=weights):
            torch.autograd.grad(implementation(digits), digits, weights)

        neurodl_seconds, *baseline_seconds = time_interleaved(
            [partial(run_step, implementation) for implementation in implementations], 400 // count
        )
        print_row(
            count,
            compile_seconds,
            1000 * neurodl_seconds,
            1000 * min(baseline_seconds),
            neurodl_seconds / min(baseline_seconds),
        )


def benchmark_proofs():
    """Time scallopy's default provenance, under which each sample has its own proofs."""
    add = partial(
        scallopy.Module,
        program="type a(i32), b(i32)  rel total(x + y) = a(x) and b(y)",
        input_mappings={"a": range(10), "b": range(10)},
        output_mappings={"total": range(19)},
    )
    route = scallopy.Module(
        program="type road(i32, i32)  rel route(x, y) = road(x, y) or (route(x, z) and road(z, y))",
        output_mappings={"route": (0, 7)},
    )

    def run_digits_step(module):
        a, b = torch.randn(2, 64, 10, requires_grad=True).softmax(2)
        module(a=a, b=b).sum().backward()

    def run_graphs_step():
        roads = [[divmod(pair, 8) for pair in torch.randperm(64)[:16].tolist()] for _ in range(64)]
        weights = torch.rand(64, 16, requires_grad=True)
        route(road=[list(zip(*sample, strict=True)) for sample in zip(weights, roads, strict=True)]).sum().backward()

    jobs = {f"a sum of 2 digits, k = {k}": partial(run_digits_step, add(k=k)) for k in (3, 10)}
    jobs["a route in a new graph of 16 roads, k = 3"] = run_graphs_step
    print_header("difftopkproofs at batch 64", "Forward and backward, ms a sample")
    for name, elapsed_seconds in zip(jobs, time_interleaved(list(jobs.values()), 15), strict=True):
        print_row(name, 1000 * elapsed_seconds / 64)


def main():
    torch.manual_seed(0)
    functions = benchmark_epochs, benchmark_deepproblog, benchmark_sums, benchmark_proofs
    benchmarks = {function.__name__.removeprefix("benchmark_"): function for function in functions}
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
        print()


if __name__ == "__main__":
    main()
