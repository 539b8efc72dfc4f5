"""`neurodl repl`: a read-eval-print loop on a terminal, or over a script on standard input."""

import gc
import sys
from argparse import ArgumentParser, Namespace
from itertools import groupby

from neurodl.cli.flags import add_evaluation_flags, add_flag_group, get_cli_options, has_stdin_input
from neurodl.errors import UsageError

SUMMARY = "add items and run queries interactively, with models kept loaded"
_OUTPUT_FLAGS = {
    "--format F": "as for run (default: table on a terminal, else text)",
    "--min-probability P": "hide the rows whose probability is below P",
    "--stats": "report the time, rows and model calls of each query",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE] [options]"
    parser.add_argument("file", metavar="FILE", nargs="?", default="", help="a program to start from")
    add_flag_group(parser, "output", _OUTPUT_FLAGS)
    add_evaluation_flags(parser)


def run_command(arguments: Namespace) -> int:
    from neurodl.cli.subcommands.repl.entries import has_only_rel_items, split_entries
    from neurodl.cli.subcommands.repl.interpreter import ReplInterpreter

    if arguments.file == "-" or has_stdin_input(arguments):
        raise UsageError("standard input holds the session's entries, so it cannot hold a file too")
    # `main` disables garbage collection during start-up.
    gc.enable()
    interpreter = ReplInterpreter(arguments.file, get_cli_options(arguments))
    if sys.stdin.isatty():
        from neurodl.cli.subcommands.repl.prompt import run_prompt_loop

        run_prompt_loop(interpreter)
        return 0
    status = 0
    script = split_entries(line.decode("utf-8-sig", "surrogateescape") for line in sys.stdin.buffer)
    for is_rel_group, group in groupby(script, has_only_rel_items):
        for batch in [list(group)] if is_rel_group else ([entry] for entry in group):
            status = max(status, interpreter.execute_batch(batch))
            if interpreter.has_ended:
                return status
    return status
