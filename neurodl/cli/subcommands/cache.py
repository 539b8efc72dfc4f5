"""`neurodl cache`: inspects, clears, repairs, exports and imports the answer cache."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from neurodl.errors import DataError, UsageError
from neurodl.runtime.reporting.progress import print_stderr
from neurodl.values.escapes import escape_controls

if TYPE_CHECKING:
    from neurodl.gateway.cache.store import AnswerCache

type CacheAction = Callable[[AnswerCache, argparse.Namespace], None]

SUMMARY = "manage the cache of model answers"
_DIRECTORY_HELP = "the cache's directory (default: $NEURODL_CACHE, else the user's cache directory)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cache", metavar="DIR", help=_DIRECTORY_HELP)
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add_action(name: str, action: CacheAction, summary: str) -> argparse.ArgumentParser:
        subparser = actions.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--cache", metavar="DIR", default=argparse.SUPPRESS, help=_DIRECTORY_HELP)
        subparser.set_defaults(action=action)
        return subparser

    add_action("info", _print_info, "show where the cache is and what it holds")
    clear = add_action("clear", _clear_cache, "remove the stored answers")
    clear.add_argument("--model", metavar="NAME", help="only those of this model, named as `info` shows it")
    clear.add_argument("--response-model", metavar="NAME", help="only those for which the server reported this model")
    add_action("repair", _repair_cache, "remove the answers that fail their checksums")
    export = add_action("export", _export_cache, "write all answers to a file")
    export.add_argument("file", metavar="FILE", nargs="?", default="-", help="default: stdout")
    import_ = add_action("import", _import_cache, "add the answers of an export")
    import_.add_argument("file", metavar="FILE", help="the export, or - for standard input")


def run_command(arguments: argparse.Namespace) -> None:
    from neurodl.gateway.cache.store import AnswerCache, get_cache_directory

    with AnswerCache(get_cache_directory(arguments.cache)) as answer_cache:
        arguments.action(answer_cache, arguments)


def _print_info(cache: AnswerCache, arguments: argparse.Namespace) -> None:
    cache.verify_integrity()
    counts = cache.count_answers()
    lines = [f"directory: {cache.directory}", f"size: {cache.get_size() / 1e6:,.1f} MB", f"answers: {counts.total()}"]
    for (model, server, revision, response_model), count in sorted(counts.items()):
        server = server and f" at {server}"
        revision = revision and f", revision {revision[:12]}"
        response_model = response_model and f", response model {response_model}"
        lines.append(f"  {model}{server}{revision}{response_model}: {count}")
    print("\n".join(map(escape_controls, lines)))


def _clear_cache(cache: AnswerCache, arguments: argparse.Namespace) -> None:
    groups = cache.count_answers()
    for description, name, column in (("model", arguments.model, 0), ("response model", arguments.response_model, 3)):
        if name is not None and all(group[column] != name for group in groups):
            raise UsageError(f"the cache has no {description} {name!r}; `neurodl cache info` lists its models")
    _print_count("Removed", cache.delete_answers(arguments.model, arguments.response_model))


def _repair_cache(cache: AnswerCache, arguments: argparse.Namespace) -> None:
    _print_count("Removed", cache.delete_corrupt_rows())


def _export_cache(cache: AnswerCache, arguments: argparse.Namespace) -> None:
    from neurodl.gateway.cache.export import write_export
    from neurodl.io.write.atomic_files import open_atomic

    if arguments.file == "-":
        _print_count("Exported", write_export(cache, sys.stdout.buffer))
        return
    path = Path(arguments.file).resolve()
    is_cache_file = str(path) in (f"{cache.path.resolve()}{suffix}" for suffix in ("", "-wal", "-shm"))
    if is_cache_file or (path.exists() and not path.is_file()):
        raise UsageError(f"cannot export to {arguments.file}: it must be a regular file, and not the cache itself")
    try:
        with open_atomic(path, private=True) as file:
            count = write_export(cache, file)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise DataError(f"cannot write {arguments.file}: {error.strerror}") from None
    _print_count("Exported", count)


def _import_cache(cache: AnswerCache, arguments: argparse.Namespace) -> None:
    from neurodl.gateway.cache.export import read_export

    name = arguments.file
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            _print_count("Imported", read_export(cache, file, "the input" if name == "-" else name))
    except OSError as error:
        raise DataError(f"cannot read {name}: {error.strerror}") from None


def _print_count(verb: str, count: int) -> None:
    print_stderr(f"{verb} {count:,} answer{'' if count == 1 else 's'}.")
