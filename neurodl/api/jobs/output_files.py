"""Resolves `--output` and each query's `@file` to paths and formats, and validates them before evaluation."""

import os
import re
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path

from msgspec import Struct, structs

from neurodl.api.jobs.job import Job, find_query_name
from neurodl.api.jobs.settings import JobSettings
from neurodl.errors import DataError, UsageError
from neurodl.io.write import FORMATS, TSV_EXTENSIONS, WriteOptions, get_extension, get_format_name, write_outputs
from neurodl.io.write.atomic_files import get_write_error, is_device, open_output
from neurodl.io.write.output import OutputRelation
from neurodl.ir.program import Query
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy
from neurodl.runtime.suggestions import suggest_name

_OUTPUT_EXTENSIONS = ", ".join(extension for format_ in FORMATS.values() for extension in format_.extensions)
# Scripts, databases, documents and archives, which an output may not overwrite even with `--format`.
_PROTECTED_EXTENSION_PATTERN = (
    r"\.(ndl|scl|py|ipynb|sh|js|toml|db|sqlite3?|duckdb|ddb|xlsm?|ods|pdf|docx?|png|jpe?g|zip|tar|bz2|xz)"
)


class OutputFile(Struct, frozen=True):
    """A validated output path, with the names of the queries that are written to it."""

    path: Path
    format: str
    names: list[str]
    write_options: WriteOptions

    def save(self, outputs: Mapping[str, OutputRelation]) -> None:
        with open_output(self.path) as stream:
            is_terminal = is_device(self.path) and stream.isatty()
            check_terminal(self.format, is_terminal)
            write_options = structs.replace(self.write_options, is_terminal=is_terminal)
            write_outputs(self.format, [outputs[name] for name in self.names], stream, write_options)


def resolve_outputs(job: Job) -> tuple[list[OutputFile], list[str]]:
    """Return the files to write, and the names of the queries to print: those with no file, or with the path `-`."""
    queries, settings = sorted(job.program.queries, key=attrgetter("position")), job.settings
    names = [query.name for query in queries]
    query_files = [_create_query_file(query, settings) for query in queries if query.file]
    names_with_file = {name for file in query_files for name in file.names}
    names_without_file = [name for name in names if name not in names_with_file]
    names_by_path: dict[str, list[str]] = {}
    for name, path in settings.output:
        if name is None:
            selected_names = names_without_file
        elif query_name := find_query_name(name, names):
            selected_names = [query_name]
        else:
            raise UsageError(f"--output: `{name}` is not queried; {suggest_name(name, names)}")
        names_by_path[path] = list(dict.fromkeys([*names_by_path.get(path, ()), *selected_names]))
    printed_names = names_by_path.pop("-", [])
    check_conflicts(job, [file.path for file in query_files] + [*map(expand_path, names_by_path)])
    files = [create_output_file(path, selected_names, settings) for path, selected_names in names_by_path.items()]
    if not _get_partial_run_flag(job.options):
        files = query_files + files
    saved_names = {name for file in files for name in file.names}
    return files, [name for name in names if name in printed_names or name not in saved_names]


def prepare_outputs(job: Job, execution: Execution) -> list[OutputFile]:
    """Return the files to write after `execution`, and stop it from overwriting the inputs of `job`."""
    protect_inputs(job, execution)
    query_paths = [query.file.path for query in job.program.queries if query.file]
    files = resolve_outputs(job)[0] if job.settings.output or query_paths else []
    for path in query_paths if (flag := _get_partial_run_flag(job.options)) else ():
        execution.progress.print_note(f"{path!r} is not written, as the result under {flag} may be partial")
    return files


def _get_partial_run_flag(options: Options) -> str | None:
    """Return the flag that may leave the results incomplete. Such a run does not write a query's `@file`."""
    flags = {
        "--sample": options.sample,
        "--iter-limit": options.iteration_limit is not None,
        "--stop-at-goal": options.stop_at_goal,
    }
    return next((flag for flag, is_set in flags.items() if is_set), None)


def check_conflicts(job: Job, paths: Sequence[Path]) -> None:
    """Raise `UsageError` if two of `paths` are one file, or if this run or the next would read one."""
    source_paths = list(filter(os.path.exists, [job.source.name, *job.imports]))
    real_paths: set[str] = set()
    for path in paths:
        if (real_path := os.path.normcase(os.path.realpath(path))) in real_paths and real_path != os.devnull:
            raise UsageError(f"cannot write {str(path)!r}: it is given for two outputs")
        real_paths.add(real_path)
        if os.path.exists(path) and not os.path.isfile(path):
            continue
        if os.path.exists(path) and any(os.path.samefile(source, path) for source in source_paths):
            raise UsageError(f"cannot write {str(path)!r}: it is also an input, as the program or an import")
        for name, source in job.get_file_inputs().items():
            if source.would_read(job.program.relations[name], path):
                raise UsageError(
                    f"cannot write {str(path)!r}: it is also an input, as `{name}` is read from "
                    f"{source.name!r}; write it to a path that no input matches"
                )


def protect_inputs(job: Job, execution: Execution) -> None:
    """Make `execution` reject a file that a rule saves, such as an image, if an input of `job` matches its path."""
    execution.policy.check_output = lambda path: check_conflicts(job, [path])


def create_output_file(path: str, names: list[str], settings: JobSettings) -> OutputFile:
    """Validate an output `path`. Its extension selects the format; `--format` overrides `.txt` or an unknown one."""
    if re.fullmatch(_PROTECTED_EXTENSION_PATTERN, get_extension(path)):
        raise UsageError(_describe_extension_error(path))
    implied_format = get_format_name(path)
    format_ = settings.format if implied_format in (None, "text") and settings.format else implied_format
    if format_ is None:
        raise UsageError(f"{_describe_extension_error(path)}, or pass --format")
    check_relation_count(format_, names, repr(path))
    if reason := get_write_error(target := expand_path(path)):
        raise UsageError(f"cannot write {path!r}: {reason}")
    return OutputFile(target, format_, names, WriteOptions(_get_delimiter(path), escape_formulas=not settings.raw_csv))


def check_relation_count(format_: str, names: Sequence[str], target: str) -> None:
    if not FORMATS[format_].is_multi_relation and len(names) != 1:
        listing = ", ".join(f"`{name}`" for name in names[:10]) or "none"
        raise UsageError(
            f"{target} takes one relation as {format_}, but there are {len(names)}: {listing}. "
            "Select one with --query, or write each to its own file with --output RELATION=PATH"
        )


def check_terminal(format_: str, is_terminal: bool) -> None:
    if is_terminal and FORMATS[format_].is_binary:
        raise UsageError(f"{format_} cannot be shown on a terminal: pass --output PATH")


def _create_query_file(query: Query, settings: JobSettings) -> OutputFile:
    """Validate the `@file` of `query`. The program chose the path, so the access policy applies."""
    assert query.file
    name, options = query.file.path, query.file.options
    path, format_ = AccessPolicy(settings.options).check_writable(name), get_format_name(name)
    if reason := get_write_error(path):
        raise DataError(f"{query.file.span}: cannot write {name!r}: {reason}")
    # A symbolic link is written through, so its target must have an output extension too.
    for checked_path in () if is_device(Path(name)) else (name, str(path)):
        if get_format_name(checked_path) is None:
            raise DataError(f"{query.file.span}: {_describe_extension_error(checked_path)}")
    write_options = WriteOptions(
        options.get("deliminator", _get_delimiter(name)),
        header=options.get("header"),
        enum_names=options.get("header", False),
        escape_formulas=not settings.raw_csv,
    )
    return OutputFile(path, "csv" if format_ in (None, "text") else str(format_), [query.name], write_options)


def _describe_extension_error(path: str) -> str:
    return f"cannot write {path!r}: its extension is not an output format; use one of {_OUTPUT_EXTENSIONS}"


def expand_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))


def _get_delimiter(path: str) -> str:
    return "\t" if get_extension(path) in TSV_EXTENSIONS else ","
