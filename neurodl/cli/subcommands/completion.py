"""`neurodl completion`: generates a shell completion script from the argument parser, with shtab."""

from argparse import ArgumentParser, Namespace

from neurodl.cli.dispatch import build_parser
from neurodl.io.write import FORMATS
from neurodl.probability import PROVENANCES
from neurodl.runtime.options import SCHEDULERS
from neurodl.runtime.policy import PERMISSIONS

_SHELLS = ("bash", "zsh", "fish", "tcsh", "powershell")
_CHOICES = {"format": FORMATS, "provenance": PROVENANCES, "scheduler": SCHEDULERS, "allow": PERMISSIONS}
SUMMARY = "print a script that completes commands and options in a shell"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", metavar="SHELL", choices=_SHELLS, help=f"one of {', '.join(_SHELLS)}")


def run_command(arguments: Namespace) -> None:
    import shtab

    parser = build_parser()
    _add_value_completions(parser)
    print(shtab.complete(parser, arguments.shell))


def _add_value_completions(parser: ArgumentParser) -> None:
    """Attach choices and path completion to the flags, whose values the parser itself does not validate."""
    import shtab

    for action in parser._actions:
        if isinstance(action.choices, dict):
            for subparser in action.choices.values():
                _add_value_completions(subparser)
        elif action.dest in _CHOICES:
            action.choices = list(_CHOICES[action.dest])
        elif str(action.metavar).endswith(("FILE", "PATH", "DIR")):
            action.complete = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE  # type: ignore[attr-defined]
