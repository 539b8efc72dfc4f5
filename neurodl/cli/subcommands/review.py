"""`neurodl review`: lists the model answers that a person should check."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_program_flags, load_program
from neurodl.cli.reports import add_report_flags, print_report

SUMMARY = "list the model answers whose checking would most change the results"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [--limit N] [options]"
    parser.add_argument("--limit", metavar="N", type=int, default=20, help="the number of answers (default: 20)")
    parser.add_argument("--random", action="store_true", help="take a uniform sample, for calibration_data and eval")
    add_report_flags(
        parser, "table, json, csv or html", ".html for a page that exports corrections, .csv, .json or .txt"
    )
    add_program_flags(parser)


def run_command(arguments: Namespace) -> None:
    from neurodl.api.analysis.review import Review, review_answers

    program = load_program(arguments)
    print_report(arguments, Review, lambda: review_answers(program, limit=arguments.limit, random=arguments.random))
