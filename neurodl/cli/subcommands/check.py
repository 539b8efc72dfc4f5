"""`neurodl check`: compiles each program and prints its diagnostics."""

import gc
from argparse import ArgumentParser, Namespace

from neurodl.api.program import Program
from neurodl.cli.dispatch import report_error
from neurodl.cli.flags import print_diagnostics, read_program
from neurodl.diagnostics import CompileError
from neurodl.errors import Error

SUMMARY = "report every error and warning, without loading data or models"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a program, or - for standard input")


def run_command(arguments: Namespace) -> int:
    status = 0
    for name in arguments.files:
        try:
            program = Program(read_program(name), (), {})
            print_diagnostics(program.warnings)
            if program.input_errors:
                raise CompileError(program.input_errors)
        except Error as error:
            status = max(status, report_error(error))
        # `main` disables garbage collection during start-up.
        gc.enable()
    return status
