"""Times Datalog workloads in neurodl and in peer engines, as whole processes, and checks that their answers agree."""

import argparse
import fnmatch
import re
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import Timing, print_header, print_row, time_process
from benchmarks.workloads.engines import ENGINES
from benchmarks.workloads.inputs import prepare_dataset
from benchmarks.workloads.programs import WORKLOADS, Workload


def parse_arguments() -> argparse.Namespace:
    installed = [name for name, engine in ENGINES.items() if engine.is_installed]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Workloads: " + ", ".join(WORKLOADS))
    parser.add_argument("patterns", nargs="*", default=["*"], help="workloads, such as 'closure-left-*'")
    parser.add_argument("--size", nargs="+", choices=["large", "tenth"], default=["large", "tenth"])
    parser.add_argument("--engines", nargs="*", choices=installed, default=installed)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--repeat", type=int, default=1, help="keep the fastest of this many runs")
    parser.add_argument("--limit", type=float, default=60, help="the timeout of each run, in seconds")
    parser.add_argument(
        "--patience", dest="peer_timeout_factor", type=float, help="stop a peer at this multiple of the best peer time"
    )
    parser.add_argument("--data", type=Path, help="the directory of graphs/ and galen/, which are otherwise skipped")
    parser.add_argument("--keep", type=Path, help="keep the inputs and programs here, and reuse the inputs")
    arguments = parser.parse_args()
    for pattern in arguments.patterns:
        if not fnmatch.filter(WORKLOADS, pattern):
            parser.error(f"no workload matches {pattern!r}")
    return arguments


def parse_answer(timing: Timing) -> tuple[int, int]:
    """Return the row count, and the checksum modulo 2**32, since clingo and Soufflé have 32-bit integers."""
    count, checksum = re.findall(r"-?\d+", timing.output)[-2:]
    return int(count), int(checksum) % 2**32


def format_outcome(outcome: Timing | str, neurodl_timing: Timing | None) -> str:
    if isinstance(outcome, str):
        return outcome
    ratio = f" ({outcome.seconds / neurodl_timing.seconds:.1f}x)" if neurodl_timing else ""
    return f"{outcome.seconds:.2f} s{ratio}, {outcome.megabytes:.0f} MB"


class DatalogBenchmark:
    def __init__(self, arguments: argparse.Namespace, root: Path) -> None:
        self.arguments = arguments
        self.root = root
        # The three ways to write a closure are one query in SQL, which is timed once.
        self.outcomes: dict[tuple[Path, str], Timing | str] = {}

    def run_engine(self, name: str, workload: Workload, directory: Path, timeout_seconds: float) -> Timing | str:
        """Return the timing, or a text that says why there is none."""
        if workload.peer_rules.get(name, "") is None:
            return "cannot express"
        engine = ENGINES[name]
        program = engine.format_program(workload)
        path = directory / (workload.name + engine.suffix)
        path.write_text(program)
        if (directory, program) not in self.outcomes:
            command, repeat = engine.get_command(path), self.arguments.repeat
            try:
                timing = time_process(command, repeat=repeat, timeout_seconds=timeout_seconds, cwd=directory)
                self.outcomes[directory, program] = timing
            except TimeoutError:
                self.outcomes[directory, program] = f"over {timeout_seconds:.3g} s"
            except RuntimeError as error:
                print(error, file=sys.stderr)
                self.outcomes[directory, program] = "failed"
        return self.outcomes[directory, program]

    def run_workload(self, workload: Workload, size: str) -> bool:
        """Print one row of the table. Return False if the answers differ or neurodl fails."""
        arguments = self.arguments
        directory = prepare_dataset(
            workload.dataset, self.root, tenth=size == "tenth", seed=arguments.seed, data=arguments.data
        )
        (directory / f"{workload.name}.ndl").write_text(ENGINES["neurodl"].format_program(workload))
        outcomes, timeout_seconds = {}, arguments.limit
        for name in arguments.engines:
            outcomes[name] = outcome = self.run_engine(name, workload, directory, timeout_seconds)
            if arguments.peer_timeout_factor and name != "neurodl" and isinstance(outcome, Timing):
                timeout_seconds = min(timeout_seconds, arguments.peer_timeout_factor * outcome.seconds)
        timings = {name: outcome for name, outcome in outcomes.items() if isinstance(outcome, Timing)}
        answers = {name: parse_answer(timing) for name, timing in timings.items()}
        is_consistent = len(set(answers.values())) <= 1
        rows = " ".join({f"{count:,}" for count, _ in answers.values()}) if is_consistent else f"DIFFER: {answers}"
        neurodl_timing = timings.pop("neurodl", None)
        cells = [
            format_outcome(outcome, None if name == "neurodl" else neurodl_timing) for name, outcome in outcomes.items()
        ]
        ratio = f"{min(timings.values()).seconds / neurodl_timing.seconds:.2f}x" if neurodl_timing and timings else ""
        print_row(workload.name, size, rows, *cells, ratio)
        return is_consistent and outcomes.get("neurodl") != "failed"


def main() -> int:
    arguments = parse_arguments()
    selected = [
        (workload, size)
        for name, workload in WORKLOADS.items()
        if any(fnmatch.fnmatch(name, pattern) for pattern in arguments.patterns)
        for size in arguments.size
        if not workload.dataset.sources or (arguments.data and size == "large")
    ]
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark = DatalogBenchmark(arguments, (arguments.keep or Path(temp_directory)).resolve())
        print_header("workload", "size", "rows", *arguments.engines, "speed against the fastest peer")
        passed = [benchmark.run_workload(workload, size) for workload, size in selected]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
