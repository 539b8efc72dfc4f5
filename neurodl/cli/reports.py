"""The output flags that `neurodl eval`, `review` and `diff` share."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from neurodl.values.escapes import escape_controls

if TYPE_CHECKING:
    from neurodl.api.analysis.report import AnalysisReport


def add_report_flags(parser: ArgumentParser, formats: str, extensions: str) -> None:
    # These have names of their own, because `format` and `output` would be options of the run.
    parser.add_argument("--format", dest="report_format", metavar="F", help=f"{formats} (default: table)")
    parser.add_argument("--output", dest="report_path", metavar="PATH", help=f"also write a file: {extensions}")
    parser.add_argument("--stats", action="store_true", default=None, help="show the time, rows and model calls")


def print_report(
    arguments: Namespace, report_class: type[AnalysisReport], create_report: Callable[[], AnalysisReport]
) -> None:
    """Validate the output flags before any model is called, and then create, save and print the report."""
    format_ = report_class.check_format(arguments.report_format or "table")
    if arguments.report_path:
        report_class.check_path(arguments.report_path)
    report = create_report()
    if arguments.report_path:
        report.save(arguments.report_path)
    text = report.render(format_)
    sys.stdout.buffer.write(
        (escape_controls(text, keep_layout=True) if sys.stdout.isatty() else text).encode(errors="backslashreplace")
    )
