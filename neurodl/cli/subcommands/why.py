"""`neurodl why`: prints the explanation of one fact."""

import sys
from argparse import ArgumentParser, Namespace

from neurodl.cli.flags import add_program_flags, load_program

SUMMARY = "show the most probable proofs of a fact, or where each rule fails if it does not hold"


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE FACT [options]"
    add_program_flags(parser)
    parser.add_argument("fact", metavar="FACT", help="an atom, such as 'route(7, \"sales\")'; _ matches any value")
    formats = ("text", "json", "dot")
    parser.add_argument("--format", dest="proof_format", choices=formats, default="text", help="dot is for Graphviz")
    parser.add_argument("--stats", action="store_true", default=None, help="show the time, rows and model calls")


def run_command(arguments: Namespace) -> None:
    from neurodl.api.jobs.explanation import explain_fact

    explanation = explain_fact(load_program(arguments).create_job(), arguments.fact, {})
    sys.stdout.write(explanation.render(arguments.proof_format))
