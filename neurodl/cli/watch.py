"""`neurodl run --watch`: polls the stamps of the files that a run depends on, and runs again when they change."""

import gc
import os
import sys
import time
from argparse import Namespace
from pathlib import Path

from neurodl.api.jobs.output_files import resolve_outputs
from neurodl.api.jobs.settings import parse_keywords
from neurodl.api.session import Session, stamp_input_files
from neurodl.cli.dispatch import report_error
from neurodl.cli.flags import get_cli_options, has_stdin_input, print_diagnostics
from neurodl.cli.results import run_job
from neurodl.compiler.checks import read_source
from neurodl.errors import Error, UsageError
from neurodl.io.read.source import FileSource
from neurodl.runtime.filesystem.change_detection import FileStamp, read_stamp
from neurodl.runtime.reporting.progress import print_stderr

# The interval grows with the number of files, so that polling takes at most this fraction of the time.
_POLL_INTERVAL_SECONDS, _MAX_POLL_FRACTION = 0.15, 0.1
_MAX_NAMES_SHOWN = 8


def watch_program(arguments: Namespace) -> None:
    """Run until interrupted. After an error in the program or its data, print it and wait for a change."""
    if arguments.file == "-" or has_stdin_input(arguments):
        raise UsageError("--watch polls files, so it cannot read standard input")
    session = Session(get_cli_options(arguments))
    # No edit can fix an invalid option or a wrong path, so these errors end the command.
    parse_keywords(session.options)
    read_source(arguments.file)
    gc.enable()
    while True:
        watched = _WatchedFiles(Path(arguments.file))
        summary = _run_once(arguments.file, session, watched)
        sys.stdout.flush()
        if not arguments.quiet:
            print_stderr(f"{time.strftime('[%H:%M:%S]')} {summary}; watching for changes")
        watched.wait_for_change()


class _WatchedFiles:
    """The files that one run depends on. Each is stamped before it is read, so that no edit is missed."""

    def __init__(self, program_path: Path) -> None:
        self.stamps = {program_path: read_stamp(program_path)}
        self.output_paths: set[str] = set()
        self._inputs: list[FileSource] = []
        self._input_stamps: dict[Path, FileStamp] = {}

    def add_input(self, source: FileSource) -> None:
        self._inputs.append(source)
        self._input_stamps |= stamp_input_files(source)

    def wait_for_change(self) -> None:
        """Return once the stamps differ from the recorded ones, and were stable between two polls."""
        previous = initial = self._exclude_outputs(self._input_stamps | self.stamps)
        poll_seconds = 0.0
        while True:
            time.sleep(max(_POLL_INTERVAL_SECONDS, poll_seconds / _MAX_POLL_FRACTION))
            start_time = time.perf_counter()
            stamps = {path: stamp for source in self._inputs for path, stamp in stamp_input_files(source).items()}
            current = self._exclude_outputs(stamps | {path: read_stamp(path) for path in self.stamps})
            if current == previous != initial:
                return
            previous, poll_seconds = current, time.perf_counter() - start_time

    def _exclude_outputs(self, stamps: dict[Path, FileStamp]) -> dict[Path, FileStamp]:
        """An output may be in a watched directory, where writing it must not trigger the next run."""
        outputs = self.output_paths
        return {path: stamp for path, stamp in stamps.items() if not (outputs and os.path.realpath(path) in outputs)}


def _run_once(name: str, session: Session, watched: _WatchedFiles) -> str:
    """Run the program file `name`, record its files in `watched`, and return a summary line."""
    cache, run_count, start_time = session.stratum_cache, session.stratum_cache.run_count, time.perf_counter()
    try:
        source = read_source(name)
        try:
            program = session.compile(source)
        finally:
            watched.stamps |= session.import_stamps
        if not session.options.get("quiet"):
            print_diagnostics(program.warnings)
        # Creating the job may already read, and fail on, these files.
        for path in session.options.get("input", ()):
            watched.add_input(FileSource(path.partition("=")[2], {}, False))
        job = program.create_job()
        for file_source in job.get_file_inputs().values():
            watched.add_input(file_source)
        watched.output_paths = {os.path.realpath(file.path) for file in resolve_outputs(job)[0]}
        run_job(job, session.run)
    except Error as error:
        report_error(error)
        return "failed"
    finally:
        if cache.run_count > run_count:
            watched.stamps |= cache.file_stamps
    names = ", ".join(cache.computed_names[:_MAX_NAMES_SHOWN]) or "no relation"
    ellipsis = ", ..." if len(cache.computed_names) > _MAX_NAMES_SHOWN else ""
    return f"computed {names}{ellipsis} in {time.perf_counter() - start_time:.2f} s"
