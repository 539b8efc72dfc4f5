"""Times `neurodl check` on generated programs of two sizes, to verify that compile time is linear in the source."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.timing import NEURODL, print_header, print_row, time_process


def generate_rules(count: int) -> str:
    """Return a chain of relations, each with a join, arithmetic and a negation."""
    return "rel r0 = {(1, 2)}\nrel stop = {3}\n" + "".join(
        f"rel r{n + 1}(a, c + 1) = r{n}(a, b) and r0(b, c) and not stop(c)\n" for n in range(count)
    )


def generate_set_literal(count: int) -> str:
    return "rel stock = {" + ", ".join(f'({n}, "item {n}")' for n in range(count)) + "}\n"


def generate_facts(count: int) -> str:
    return "".join(f'rel stock({n}, "item {n}")\n' for n in range(count))


def generate_conjunction(count: int) -> str:
    """Return one rule whose equations can be solved only from last to first."""
    return "rel last(x0) = " + "".join(f"x{n} == x{n + 1} + 1 and " for n in range(count)) + f"x{count} == 0\n"


PROGRAMS: dict[str, tuple[Callable[[int], str], int]] = {
    "rules": (generate_rules, 5_000),
    "rows of one set": (generate_set_literal, 100_000),
    "separate facts": (generate_facts, 100_000),
    "literals of one body": (generate_conjunction, 10_000),
}


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:

        def time_check(text: str) -> float:
            path = Path(directory, "program.ndl")
            path.write_text(text)
            return time_process([NEURODL, "check", path], repeat=2).seconds

        startup_seconds = time_check(generate_facts(1))
        print(f"One fact: {startup_seconds:.3g} s\n")
        print_header("Program", "Seconds", "A tenth of it", "Ratio, without start-up")
        for name, (generate_source, size) in PROGRAMS.items():
            small, large = time_check(generate_source(size // 10)), time_check(generate_source(size))
            print_row(f"{size:,} {name}", large, small, (large - startup_seconds) / (small - startup_seconds))


if __name__ == "__main__":
    main()
