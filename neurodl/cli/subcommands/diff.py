"""`neurodl diff`: compares the results of two programs, or of one program with two models or inputs."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_evaluation_flags, has_stdin_input, load_program
from neurodl.cli.reports import add_report_flags, print_report
from neurodl.errors import UsageError

SUMMARY = "list the rows that differ between two programs, models or inputs, with their causes"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s OLD [NEW] [options]"
    parser.add_argument("file", metavar="OLD", help="the old program")
    parser.add_argument("new_file", metavar="NEW", nargs="?", help="the new program (default: OLD)")
    for flag, metavar in (("model", "[PRED=]NAME"), ("input", "REL=PATH")):
        parser.add_argument(f"--old-{flag}", metavar=metavar, action="append", help=f"--{flag} for the old run only")
    help_text = "ignore a change in probability of at most P (default: 1e-9)"
    parser.add_argument("--min-change", metavar="P", type=float, default=1e-9, help=help_text)
    parser.add_argument("--min-probability", metavar="P", help="ignore the rows whose probability is below P")
    add_report_flags(parser, "table or json", ".json or .txt")
    add_evaluation_flags(parser)


def run_command(arguments: Namespace) -> None:
    from neurodl.api.analysis.diff import Diff, diff_runs

    if has_stdin_input(arguments):
        raise UsageError("both runs read each --input, so none can be standard input")
    old = load_program(arguments)
    new = arguments.new_file and load_program(Namespace(**vars(arguments) | {"file": arguments.new_file}))
    options = {name: getattr(arguments, name) for name in ("old_model", "old_input", "min_change")}
    print_report(arguments, Diff, lambda: diff_runs(old, new, **options))
