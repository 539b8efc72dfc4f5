"""`Session`: repeated runs of a changing program, for the REPL and `--watch`, with a cache of unchanged strata."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neurodl.api.jobs.job import Job
from neurodl.api.program import Program
from neurodl.api.result import Result
from neurodl.compiler.checks.loader import load_program, read_text
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport
from neurodl.errors import Source
from neurodl.evaluator.incremental.stratum_cache import StratumCache
from neurodl.io.read.source import FileSource
from neurodl.ir.names import qualify_name
from neurodl.runtime.filesystem.change_detection import FileStamp, read_stamp
from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy

# A database may hold its latest rows in a write-ahead log beside it.
_LOG_SUFFIXES = ("-wal", ".wal")
_DATABASE_EXTENSIONS = (".db", ".sqlite", ".sqlite3", ".duckdb", ".ddb")


class Session:
    """Each run reuses the strata and model answers of earlier ones. A job must be of the program last compiled."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.stratum_cache = StratumCache()
        # The stamps, at compile time, and the texts of the files that the latest program imports.
        self.import_stamps: dict[Path, FileStamp] = {}
        self.imports: dict[str, str] = {}
        self._declaration_fingerprints: dict[str, str] = {}
        # Even under `--no-cache`, these keep a request from being sent twice.
        self.model_answers: dict[str, Any] = {}

    def compile(self, source: Source, **options: Any) -> Program:
        self.import_stamps, self.imports = {}, {}
        items = load_program(source, (), (), self._read_import, DiagnosticReport()).items
        self._declaration_fingerprints = _fingerprint_declarations(items)
        return Program(source, (), {**self.options, **options}, self.imports)

    def _read_import(self, path: Path) -> str:
        policy = AccessPolicy(Options(no_files=bool(self.options.get("no_files"))))
        self.import_stamps[path] = read_stamp(path)
        self.imports[str(path)] = text = read_text(policy.check_readable(path))
        return text

    def run(self, job: Job) -> Result:
        fingerprints = _fingerprint_inputs(job), self._declaration_fingerprints
        model_answers = {} if job.options.dry_run else self.model_answers
        with self.stratum_cache.open_execution(job.options, *fingerprints, model_answers) as execution:
            return Result.from_job(job, execution, self.stratum_cache)


def stamp_input_files(source: FileSource) -> dict[Path, FileStamp]:
    """Return the current stamps of the files that `source` matches, and of their write-ahead logs."""
    files = source.find_paths()
    stamps = {path: read_stamp(path) for path in files}
    # A single file may be a database under any name.
    for path in files if len(files) == 1 else (path for path in files if path.suffix.lower() in _DATABASE_EXTENSIONS):
        for log_path in (Path(os.path.realpath(path) + suffix) for suffix in _LOG_SUFFIXES):
            # Merely reading a database may create an empty log, or change the ctime of an existing one.
            if (log_stamp := read_stamp(log_path)) and log_stamp[1]:
                stamps[log_path] = log_stamp[:-1]
    return stamps


def _fingerprint_inputs(job: Job) -> dict[str, str]:
    """Return, for each input relation, a string that changes whenever its files or its read options change."""
    relations, sources = job.program.relations, job.get_file_inputs()
    fingerprints = {
        name: repr((relation.argument, relation.columns, job.settings.args))
        for name, relation in relations.items()
        if relation.argument and name not in sources
    }
    for name, source in sources.items():
        files = stamp_input_files(source)
        # A pipe or a device may yield different rows each time, so it has no fingerprint.
        if files and all(path.is_file() for path in files):
            fingerprints[name] = repr((source.name, source.options, relations[name].columns, files))
    for error_relation, names in job.error_sources.items():
        if all(name in fingerprints for name in names):
            fingerprints[error_relation] = repr([fingerprints[name] for name in names])
    return fingerprints


def _fingerprint_declarations(items: list[tree.ItemNode]) -> dict[str, str]:
    """Return, for each name that is declared with an attribute, all the source text that its plugin can depend on."""
    types = [item.span.text for item in items if isinstance(item.statement, tree.Alias | tree.Enum)]
    return {
        qualify_name(item.span.source.namespace, header.name): repr((item.span.text, types))
        for item in items
        if item.attributes and isinstance(item.statement, tree.TypeStatement)
        for header in item.statement.headers
    }
