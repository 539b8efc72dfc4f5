"""`neurodl test`: runs programs, and checks their assertions and the output that their comments expect."""

import gc
import io
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import redirect_stderr, redirect_stdout
from textwrap import indent
from typing import Any

from neurodl.api.jobs.settings import parse_keywords
from neurodl.api.program import Program
from neurodl.cli.dispatch import report_error
from neurodl.cli.flags import add_evaluation_flags, get_cli_options, print_diagnostics, read_program
from neurodl.cli.results import run_job
from neurodl.cli.subcommands.test.cases import Case, split_cases
from neurodl.errors import Error
from neurodl.values.escapes import escape_controls

SUMMARY = "check each program's assertions, and compare its output with its //> lines"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... [options]"
    parser.add_argument("files", metavar="FILE", nargs="+", help="a program, or - for standard input")
    add_evaluation_flags(parser)


def run_command(arguments: Namespace) -> int:
    # `main` disables garbage collection during start-up.
    gc.enable()
    options = get_cli_options(arguments)
    parse_keywords(options)
    counts: Counter[bool] = Counter()

    def print_outcome(label: str, problems: list[str]) -> None:
        counts[not problems] += 1
        lines = [f"{'FAILED' if problems else 'ok'} {label}", *(indent(problem, "  ") for problem in problems)]
        if problems or not arguments.quiet:
            print(escape_controls("\n".join(lines), keep_layout=True), flush=True)

    for name in arguments.files:
        try:
            source = read_program(name)
        except Error as error:
            print_outcome(name, [f"error: {error}"])
            continue
        for case in split_cases(source):
            print_outcome(case.label, check_case(case, options))
    print(f"{counts[True]:,} passed, {counts[False]:,} failed")
    return 1 if counts[False] else 0


def check_case(case: Case, options: Mapping[str, Any]) -> list[str]:
    """Run `case` as `neurodl run` would, and return a description of its failure, or [] if it passes."""
    try:
        status, output, messages = _run_captured(case, {**options, "quiet": None, **case.parse_options()})
        problems = list(case.find_mismatches(status, output, messages))
    except Error as error:
        return [f"error: {error}"]
    return [*problems, messages.rstrip()] if problems and messages else problems


def _run_captured(case: Case, options: Mapping[str, Any]) -> tuple[int, str, str]:
    """Return the exit status, stdout and stderr of a run."""
    status, output, messages = 0, io.BytesIO(), io.StringIO()
    with redirect_stdout(stdout := io.TextIOWrapper(output, "utf-8")), redirect_stderr(messages):
        try:
            program = Program(case.source, (), options)
            print_diagnostics(program.warnings)
            run_job(program.create_job())
        except (Error, MemoryError) as error:
            status = report_error(error)
    stdout.flush()
    return status, output.getvalue().decode(errors="replace"), messages.getvalue()
