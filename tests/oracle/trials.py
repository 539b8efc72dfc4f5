"""A driver that compares the engine with the oracle on many seeds, and reports a minimised failing program."""

import os

import pytest

from tests.oracle.naive import UnsupportedProgramError
from tests.oracle.shrink import shrink_program
from tests.oracle.source import SourceWriter


def get_seeds(default_count):
    """Return the first `default_count` seeds, or the range in `NEURODL_SEEDS`, such as `500:2000`."""
    return range(*map(int, os.environ.get("NEURODL_SEEDS", f"0:{default_count}").split(":")))


def check_seeds(seeds, generate, compare):
    """`generate(seed)` returns a program, and `compare(program, seed)` raises if the engine's result is wrong."""
    compared_count = 0
    for seed in seeds:
        try:
            program = generate(seed)
            compare(program, seed)
            compared_count += 1
        except UnsupportedProgramError:
            continue
        except Exception as error:
            report_failure(program, seed, compare, type(error))
    print(f"{compared_count} of {len(seeds)} programs were compared")
    assert compared_count >= len(seeds) // 4


def report_failure(program, seed, compare, error_type):
    def is_failing(candidate):
        try:
            compare(candidate, seed)
        except Exception as error:
            return type(error) is error_type
        return False

    smallest = shrink_program(program, is_failing)
    try:
        compare(smallest, seed)
    except error_type as error:
        pytest.fail(f"seed {seed}:\n{SourceWriter().format_program(smallest)}\n{error!r}")
    pytest.fail(f"seed {seed} fails only now and then:\n{SourceWriter().format_program(program)}")
