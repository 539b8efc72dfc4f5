"""Parses the command line, imports and runs the subcommand, and maps its errors to messages and exit statuses."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from neurodl.errors import Error, LimitError
from neurodl.runtime.reporting.progress import print_stderr, print_warnings
from neurodl.runtime.suggestions import suggest_name

# The modules of `neurodl.cli.subcommands`. Only the one that runs is imported.
COMMANDS = (
    "run",
    "check",
    "test",
    "why",
    "eval",
    "review",
    "diff",
    "plan",
    "repl",
    "fmt",
    "lsp",
    "completion",
    "cache",
)


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(f"neurodl {import_module('importlib.metadata').version('neurodl')}")
        parser.exit()


def build_parser(commands: Sequence[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="neurodl",
        description="Datalog whose predicates can be language and vision models.",
        epilog="Exit status: 0; 1 for an error in the program or its data; 2 for invalid usage; "
        "3 for a model failure or a limit reached; 130 for Ctrl-C; 143 for SIGTERM; 129 for SIGHUP.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in commands:
        module = import_module(f"neurodl.cli.subcommands.{name}")
        summary = module.SUMMARY
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
        subparser.set_defaults(parser=subparser, handler=module.run_command)
    return parser


@print_warnings()
def execute_command(argv: Sequence[str]) -> int:
    """Run the command line `argv`, and return its exit status."""
    try:
        status = _dispatch_command(argv)
        sys.stdout.flush()
        return status
    except (Error, MemoryError) as error:
        return report_error(error)
    except OSError as error:
        # Discard the buffered output, so that flushing it at exit does not fail again.
        with suppress(OSError, ValueError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0 if isinstance(error, BrokenPipeError) else report_error(Error(str(error)))


def _dispatch_command(argv: Sequence[str]) -> int:
    name = argv[0] if argv else "-"
    parser = build_parser([name] if name in COMMANDS else COMMANDS)
    try:
        if name not in COMMANDS and not name.startswith("-"):
            hint = f"to run it, write `neurodl run {name}`" if os.path.isfile(name) else suggest_name(name, COMMANDS)
            parser.error(f"there is no command {name!r}; {hint}")
        arguments, unknown = parser.parse_known_args(argv)
        if unknown and _accepts_program_arguments(arguments, argv):
            arguments.args, unknown = unknown[unknown[0] == "--" :], []
        if unknown and unknown[0].startswith("-"):
            flag = unknown[0].partition("=")[0]
            hint = suggest_name(flag, arguments.parser._option_string_actions)
            arguments.parser.error(f"there is no option {flag}; {hint}")
        if unknown:
            arguments.parser.error(f"unexpected argument {unknown[0]!r}")
    except SystemExit as exit_request:
        return int(exit_request.code or 0)
    return arguments.handler(arguments) or 0


def _accepts_program_arguments(arguments: argparse.Namespace, argv: Sequence[str]) -> bool:
    """Return whether unknown arguments may be meant for the program's `@cmd_arg` relations."""
    if not (hasattr(arguments, "query") and hasattr(arguments, "file")):
        return False
    if "--" in argv or not os.path.isfile(arguments.file):
        return "--" in argv
    with open(arguments.file, "rb") as program:
        return b"@cmd_arg" in program.read()


def report_error(error: Error | MemoryError) -> int:
    """Print `error` on stderr, and return its exit status."""
    error = error if isinstance(error, Error) else LimitError("ran out of memory")
    # A diagnostic has its own prefix, such as `error[E101]`.
    prefix = "" if hasattr(error, "diagnostics") else "error: "
    print_stderr(f"{prefix}{error}")
    return error.exit_status
