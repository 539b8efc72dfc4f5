"""`neurodl fmt`: formats program files in place, or checks that they are formatted."""

import gc
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from glob import iglob
from pathlib import Path

from neurodl.cli.dispatch import report_error
from neurodl.diagnostics import limits
from neurodl.errors import DataError, Error, Source
from neurodl.io.write.atomic_files import get_write_error, open_output
from neurodl.values.escapes import escape_controls

SUMMARY = "normalize the spacing and indentation of programs, in place"


def add_arguments(parser: ArgumentParser) -> None:
    files_help = "a program; a directory, for all its .ndl files; or - to format standard input to standard output"
    parser.add_argument("files", metavar="FILE", nargs="+", help=files_help)
    parser.add_argument("--check", action="store_true", help="only list the files that would change, and exit with 1")


def run_command(arguments: Namespace) -> int:
    from neurodl.editors.formatter import format_source

    # `main` disables garbage collection during start-up.
    gc.enable()
    status = 0
    for name in _expand_paths(arguments.files):
        try:
            source = _read_verbatim(name)
            formatted = format_source(source)
            if arguments.check:
                if formatted != source.text:
                    print(escape_controls(source.name))
                    status = 1
            elif name == "-":
                sys.stdout.buffer.write(formatted.encode())
            elif formatted != source.text:
                if reason := get_write_error(Path(name)):
                    raise DataError(f"cannot write {name!r}: {reason}")
                with open_output(Path(name)) as stream:
                    stream.write(formatted.encode())
        except Error as error:
            status = report_error(error)
    return status


def _expand_paths(paths: list[str]) -> Iterator[str]:
    for name in paths:
        if os.path.isdir(name):
            matches = sorted(iglob("**/*.ndl", root_dir=name, recursive=True))
            yield from filter(os.path.isfile, (os.path.join(name, match) for match in matches))
        else:
            yield name


def _read_verbatim(name: str) -> Source:
    """Read the file `name`, or standard input for `-`, keeping its line endings and byte-order mark."""
    is_stdin = name == "-"
    try:
        with open(sys.stdin.fileno() if is_stdin else name, encoding="utf-8", newline="", closefd=not is_stdin) as file:
            text = file.read(limits.MAX_CHARACTERS + 1)
    except UnicodeError:
        raise DataError(f"cannot read the program {name!r}: it is not UTF-8 text") from None
    except OSError as error:
        raise DataError(f"cannot read the program {name!r}: {error.strerror}") from None
    if len(text) > limits.MAX_CHARACTERS:
        raise DataError(f"cannot format {name!r}: it has over {limits.MAX_CHARACTERS:,} characters")
    return Source("<stdin>" if is_stdin else name, text)
