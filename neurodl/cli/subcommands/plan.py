"""`neurodl plan`: prints a program's strata and rewritten clauses."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_program_flags, load_program
from neurodl.values.escapes import escape_controls

SUMMARY = "show how a program would be evaluated, with the position of each model call"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [options]"
    add_program_flags(parser)


def run_command(arguments: Namespace) -> None:
    print(escape_controls(load_program(arguments).plan(), keep_layout=True).rstrip("\n"))
