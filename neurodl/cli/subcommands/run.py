"""`neurodl run`: evaluates a program once, or after each change under `--watch`."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_flag_group, add_program_flags, load_program
from neurodl.cli.results import run_job
from neurodl.io.write import FORMATS

SUMMARY = "evaluate a program and print its queries"
_OUTPUT_FLAGS = {
    "--format F": f"one of {', '.join(FORMATS)} (default: table on a terminal, else text)",
    "--output [REL=]PATH ...": "write REL, or every result, to a file in the format of its extension",
    "--title TEXT": "the title of an HTML report (default: the name of FILE)",
    "--min-probability P": "hide the rows whose probability is below P",
    "--dry-run": "count the model calls and tokens without making any call",
    "--stats": "report time and rows per rule, and calls, hits and tokens per model",
    "--watch": "run again whenever the program, an import or an input changes, until Ctrl-C",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    add_flag_group(parser, "output", _OUTPUT_FLAGS)
    add_program_flags(parser)


def run_command(arguments: Namespace) -> None:
    if arguments.watch:
        from neurodl.cli.watch import watch_program

        watch_program(arguments)
    else:
        run_job(load_program(arguments).create_job())
