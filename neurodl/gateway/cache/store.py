"""`AnswerCache`: the SQLite file of model answers, which many processes may share in WAL mode.

This module manages connections, transactions, format migration, and recovery from read-only or full disks. The SQL
for the tables is in `tables.py`. Prompts are stored only as hashes, and API keys are never stored.
"""

import errno
import os
import shutil
import sqlite3
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from neurodl.errors import DataError, Error, LimitError
from neurodl.gateway.backend import Origin
from neurodl.gateway.cache.tables import (
    APPLICATION_ID,
    FORMAT_VERSION,
    CacheScope,
    CacheTables,
    CorruptionError,
    TaskRow,
)
from neurodl.gateway.questions import AnswersByModel
from neurodl.runtime.filesystem.sqlite import build_sqlite_uri, connect_without_writing

FILE_NAME = "answers.sqlite"
_LOCK_TIMEOUT_SECONDS, _EXCLUSIVE_LOCK_TIMEOUT_SECONDS = 600, 2
_CONNECT_OPTIONS: dict[str, Any] = {"timeout": 0.2, "isolation_level": None, "check_same_thread": False}
# A run checks the page structure of a cache up to this size before it writes to it.
_MAX_VERIFIED_BYTES = 16 << 20
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CONSTRAINT)
_DISK_FULL_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
# Closing the new file releases every POSIX lock of this process on it, so no thread may open it earlier.
_CREATION_LOCK = threading.Lock()


def get_cache_directory(option: str | os.PathLike[str] | None) -> Path:
    if directory := option or os.environ.get("NEURODL_CACHE"):
        return Path(os.path.expanduser(directory))
    import platformdirs

    return platformdirs.user_cache_path("neurodl", appauthor=False)


class AnswerCache(AbstractContextManager["AnswerCache"]):
    """The answer cache in `directory`. Nothing is created on disk until `open_for_writing`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.path = directory / FILE_NAME
        self._wal_path = directory / f"{FILE_NAME}-wal"
        # The writable connection. A read-only one lasts for one transaction, as it may not detect a writer.
        self._connection: sqlite3.Connection | None = None
        self._are_tasks_verified = self._is_structure_verified = self._is_open_for_writing = False
        # SQLite's `data_version` when `_connection` was opened. None if commits before that may have gone unseen.
        self._initial_data_version: list[Any] | None = None
        # Whether a read has run without `_connection`, as one does before the file exists.
        self._has_read_unconnected = False

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def list_origins(self, model: str, task_digest: bytes) -> list[Origin]:
        """Return the origins with answers for `model` and `task_digest`, the most recently used first."""
        with self._read_tables() as tables:
            rows = tables.read_tasks((model, task_digest))
        return list(dict.fromkeys(row.scope.origin for row in sorted(rows, key=lambda row: -row.used)))

    def find_answers(self, scope: CacheScope, keys: Iterable[bytes], *, verify_misses: bool = False) -> AnswersByModel:
        """Return at most one answer for each key. `verify_misses` detects a miss caused by a corrupt key."""
        hits: AnswersByModel = {}
        with self._read_tables() as tables:
            task_rows = tables.read_tasks((scope.model, scope.task_digest))
            if not (matching_rows := [row for row in task_rows if row.scope == scope]):
                return hits
            # Sorted keys traverse the B-tree once.
            missing_keys = sorted(keys)
            for row in matching_rows:
                if answers := tables.read_answers_by_key(row.id, missing_keys):
                    hits[row.response_model] = answers
                    if len(answers) == len(missing_keys):
                        break
                    missing_keys = [key for key in missing_keys if key not in answers]
                if verify_misses:
                    tables.verify_missing_keys(row.id, missing_keys)
        # Mark the origin as the most recently used.
        if hits and self._connection and scope != max(task_rows, key=lambda row: row.used).scope:
            with suppress(LimitError):
                self.store_answers(scope, next(iter(hits)), ())
        return hits

    def has_other_writers(self) -> bool:
        """Return whether another connection may have committed since this object's first lookup."""
        assert self._connection
        with self._translate_errors():
            return _execute_with_retry(self._connection, "PRAGMA data_version") != self._initial_data_version

    def store_answers(self, scope: CacheScope, response_model: str, answers: Iterable[tuple[bytes, bytes]]) -> None:
        """Add answers and commit, unless inside `begin_write`. An existing answer is kept."""
        with self.begin_write() as tables:
            tables.insert_answers(tables.touch_task(scope, response_model), answers)

    def verify_structure(self) -> None:
        """Check every page, as SQLite detects corruption only in the pages that a statement visits."""
        if not self._is_structure_verified:
            with self._read_tables() as tables:
                tables.verify_structure()
            self._is_structure_verified = True

    def verify_integrity(self) -> None:
        """Check every page and every checksum."""
        self.verify_structure()
        with self._read_tables() as tables:
            tables.verify_checksums()

    def get_size(self) -> int:
        with self._translate_errors():
            return sum(_get_file_size(path) or 0 for path in (self.path, self._wal_path))

    def count_answers(self) -> Counter[tuple[str, str, str, str]]:
        """Return the number of answers by model, server, revision and response model."""
        counts: Counter[tuple[str, str, str, str]] = Counter()
        with self._read_tables() as tables:
            for row in tables.read_tasks():
                counts[row.model, row.server, row.revision, row.response_model] += tables.count_answers(row.id)
        return +counts

    def iter_tasks(self) -> Iterator[tuple[TaskRow, Iterator[tuple[bytes, bytes]]]]:
        """Yield each task with its answers from one snapshot, the most recently used last."""

        def read_answers(tables: CacheTables, task_id: int) -> Iterator[tuple[bytes, bytes]]:
            with self._translate_errors():
                yield from tables.read_answers(task_id)

        with self._read_tables() as tables:
            for row in sorted(tables.read_tasks(), key=lambda row: row.used):
                yield row, read_answers(tables, row.id)

    def delete_answers(self, model: str | None = None, response_model: str | None = None) -> int:
        """Delete the answers that match both filters, and return their number. None matches everything."""

        def is_selected(row: TaskRow) -> bool:
            return model in (None, row.model) and response_model in (None, row.response_model)

        if not self.get_size():
            return 0
        self.verify_integrity()
        with self._read_tables() as tables:
            answer_count = sum(tables.count_answers(row.id) for row in tables.read_tasks() if is_selected(row))
        try:
            with self._write_tables() as tables:
                for row in filter(is_selected, tables.read_tasks()):
                    tables.delete_task(row.id)
            with self._translate_errors():
                assert self._connection
                _execute_with_retry(self._connection, "VACUUM")
            self._checkpoint_wal()
        except LimitError:
            self._delete_on_full_disk(is_selected)
        return answer_count

    def _delete_on_full_disk(self, is_selected: Callable[[TaskRow], bool]) -> None:
        """Truncate the files, which needs no free space, and then restore the answers that are not selected."""
        self.close()
        with self, self._translate_errors():
            self._connection = self._connect_exclusively()
            backup_path = self._back_up_tasks(lambda row: not is_selected(row))
            # In this order, because SQLite discards the WAL of an empty database.
            for path in self.path, self._wal_path:
                os.truncate(path, 0)
            if backup_path:
                try:
                    shutil.copyfile(backup_path, self.path)
                except (OSError, KeyboardInterrupt) as error:
                    raise LimitError(
                        f"cannot restore the remaining answers ({error!r}); copy {backup_path} to {self.path}"
                    ) from None
                shutil.rmtree(backup_path.parent)

    def _back_up_tasks(self, is_kept: Callable[[TaskRow], bool]) -> Path | None:
        """Copy the matching tasks to a cache in the temporary directory. Return None if there are none."""
        with self._read_tables() as tables:
            if not any(map(is_kept, tables.read_tasks())):
                return None
        with ExitStack() as on_failure:
            try:
                directory = Path(tempfile.mkdtemp(prefix="neurodl-cache-"))
                on_failure.callback(shutil.rmtree, directory)
                with AnswerCache(directory) as backup:
                    for row, answers in self.iter_tasks():
                        if is_kept(row):
                            backup.store_answers(row.scope, row.response_model, answers)
                    backup._checkpoint_wal()
            except OSError, LimitError:
                raise LimitError(
                    f"cannot shrink the cache {self.path}: the disk is full, and the remaining answers do not fit "
                    "in the temporary directory; set TMPDIR to another disk, or clear all answers"
                ) from None
            on_failure.pop_all()
        return backup.path

    def _checkpoint_wal(self) -> None:
        """Move the WAL into the database. Closing does so too, but only for the last user, and ignores errors."""
        assert self._connection
        with self._translate_errors():
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _connect_exclusively(self) -> sqlite3.Connection:
        """Lock out every other connection. In this mode SQLite needs no `-shm` file."""
        connection = self._connect_read_write()
        connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        try:
            _execute_with_retry(connection, "PRAGMA user_version", _EXCLUSIVE_LOCK_TIMEOUT_SECONDS)
        except sqlite3.OperationalError as error:
            connection.close()
            raise LimitError(
                f"cannot clear the cache {self.path} on a full disk ({error}); stop the runs that are using it"
            ) from None
        return connection

    def delete_corrupt_rows(self) -> int:
        """Delete the rows that fail their checksums, and return the number of answers deleted."""
        # Corrupt tasks are deleted below, so they must not fail the first transaction.
        self._are_tasks_verified = True
        with self._read_tables():
            if not self.get_size():
                return 0
        self.migrate_format()
        with self._write_tables() as tables:
            return tables.delete_corrupt_rows()

    def migrate_format(self) -> None:
        """Upgrade a writable cache of format 1 in one transaction. Raise `LimitError` if the disk is too full."""
        with self._translate_errors():
            if not (self._has_file() and self._is_writable() and (connection := self._open_writable())):
                return
            if self._read_version(connection) < FORMAT_VERSION:
                # The WAL receives a copy of every page, and the checksums add pages.
                required_bytes = 2 * self.path.stat().st_size
                if shutil.disk_usage(self.directory).free + (_get_file_size(self._wal_path) or 0) < required_bytes:
                    raise LimitError(
                        f"cannot write to the cache {self.path}: upgrading it to format {FORMAT_VERSION} needs "
                        f"{required_bytes / 1e6:,.1f} MB of free disk space; the answers stored so far are safe"
                    )
                try:
                    with self._write_tables() as tables:
                        tables.migrate_from_format_1()
                finally:
                    with suppress(Error):
                        self._checkpoint_wal()

    def open_for_writing(self) -> bool:
        """Create or migrate the cache if necessary. Return False if it is read-only."""
        if self._connection and self._is_open_for_writing:
            return True
        with self._translate_errors():
            if self._is_writable() and self.path.stat().st_size <= _MAX_VERIFIED_BYTES:
                self.verify_structure()
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # SQLite gives the `-wal` and `-shm` files the same mode.
            with _CREATION_LOCK:
                if _get_file_size(self.path) is None:
                    self.path.touch(0o600)
            if not self._is_writable():
                return False
            self._open_writable(create=True)
        self.migrate_format()
        self._is_open_for_writing = True
        return True

    @contextmanager
    def begin_write(self) -> Iterator[CacheTables]:
        self.open_for_writing()
        with self._write_tables() as tables:
            yield tables

    @contextmanager
    def _write_tables(self) -> Iterator[CacheTables]:
        with self._translate_errors():
            if not (self._connection or self._is_writable()):
                raise DataError(f"the cache in {self.directory} is read-only")
            connection = self._open_writable(create=True)
            assert connection
            with self._begin_transaction(connection, "BEGIN IMMEDIATE") as tables:
                yield tables

    @contextmanager
    def _read_tables(self) -> Iterator[CacheTables]:
        """Start a read transaction. If the cache does not exist yet, yield empty tables in memory."""
        with self._translate_errors(), ExitStack() as stack:
            connection = self._connection
            if not connection and self._has_file():
                can_write = self._is_writable()
                try:
                    connection = self._open_writable() if can_write else None
                except sqlite3.OperationalError as error:
                    if _get_error_code(error) not in (*_DISK_FULL_CODES, sqlite3.SQLITE_CANTOPEN):
                        raise
                    can_write = False
                if not can_write:
                    reader = stack.enter_context(closing(connect_without_writing(self.path, **_CONNECT_OPTIONS)))
                    connection = reader if self._read_version(reader) else None
            self._has_read_unconnected |= not self._connection
            if connection:
                yield stack.enter_context(self._begin_transaction(connection, "BEGIN"))
            else:
                tables = CacheTables(stack.enter_context(closing(sqlite3.connect(":memory:"))), FORMAT_VERSION)
                tables.create_tables()
                yield tables

    @contextmanager
    def _begin_transaction(self, connection: sqlite3.Connection, statement: str) -> Iterator[CacheTables]:
        """Start a transaction with `statement`, or join the open one."""
        is_nested = connection.in_transaction
        with nullcontext() if is_nested else connection:
            if not is_nested:
                _execute_with_retry(connection, statement)
            tables = CacheTables(connection, self._read_version(connection))
            # A corrupt task or index entry would hide its answers, and another origin's could replace them.
            if not self._are_tasks_verified:
                tables.verify_structure("tasks")
                tables.read_tasks()
                self._are_tasks_verified = True
            yield tables

    def _has_file(self) -> bool:
        with _CREATION_LOCK:
            return bool(self._connection) or _get_file_size(self.path) is not None

    def _is_writable(self) -> bool:
        return os.access(self.path, os.W_OK) and os.access(self.directory, os.W_OK)

    def _connect_read_write(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{build_sqlite_uri(self.path.absolute())}?mode=rw", uri=True, **_CONNECT_OPTIONS)

    def _open_writable(self, create: bool = False) -> sqlite3.Connection | None:
        """Return None if the file has no schema yet and `create` is false."""
        if self._connection:
            return self._connection
        with ExitStack() as on_failure:
            connection = on_failure.enter_context(closing(self._connect_read_write()))
            # Invalid UTF-8 then fails its row's checksum instead of the whole query.
            connection.text_factory = lambda text: text.decode(errors="replace")
            if not self._read_version(connection):
                if not create:
                    return None
                self._create_schema(connection)
            # A commit survives a process crash. A power failure may lose the last commits, but corrupts nothing.
            _execute_with_retry(connection, "PRAGMA synchronous = NORMAL")
            self._initial_data_version = _execute_with_retry(connection, "PRAGMA data_version")
            if self._has_read_unconnected and _execute_with_retry(connection, "SELECT 1 FROM tasks LIMIT 1"):
                self._initial_data_version = None
            on_failure.pop_all()
        self._connection = connection
        return connection

    def _create_schema(self, connection: sqlite3.Connection) -> None:
        # Large enough to hold an embedding in the page of its key.
        _execute_with_retry(connection, "PRAGMA page_size = 16384")
        _execute_with_retry(connection, "PRAGMA journal_mode = WAL")
        _execute_with_retry(connection, "BEGIN IMMEDIATE")
        # Another process may have created it since the first check.
        if not self._read_version(connection):
            CacheTables(connection, FORMAT_VERSION).create_tables()
        _execute_with_retry(connection, "COMMIT")

    def _read_version(self, connection: sqlite3.Connection) -> int:
        """Return the format version, or 0 if the file has no schema yet."""
        [(application_id, version, table_count)] = _execute_with_retry(
            connection, "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if (application_id, version, table_count) == (0, 0, 0):
            return 0
        if application_id != APPLICATION_ID:
            raise CorruptionError("it is another application's database")
        if version > FORMAT_VERSION:
            raise DataError(
                f"the cache {self.path} is from a newer release of neurodl (format {version}; this release reads "
                f"up to {FORMAT_VERSION}) and was not modified; upgrade, or choose another directory with `--cache`"
            )
        if version < 1:
            raise CorruptionError("it has no format version")
        return version

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.DatabaseError, CorruptionError, UnicodeDecodeError) as error:
            code, advice = _get_error_code(error), "choose another directory with `--cache`, or run with `--no-cache`"
            if code in _CORRUPTION_CODES:
                raise DataError(
                    f"the cache {self.path} is corrupt ({error}) and was not modified; `neurodl cache repair` deletes "
                    f"the answers that fail their checksums; otherwise move the file away, {advice}"
                ) from None
            if code in _DISK_FULL_CODES:
                message = f"cannot write to the cache {self.path}: {error}; the answers stored so far are safe"
                raise LimitError(message) from None
            reason = getattr(error, "strerror", None) or error
            raise DataError(f"cannot use the cache in {self.directory}: {reason}; {advice}") from None


def _get_file_size(path: Path) -> int | None:
    """Return None if `path` does not exist. Unlike `Path.exists`, let `PermissionError` propagate."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return None


def _get_error_code(error: Exception) -> int:
    """Return SQLite's primary result code for `error`, or the closest one."""
    if isinstance(error, OSError):
        return sqlite3.SQLITE_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else sqlite3.SQLITE_CANTOPEN
    # Errors raised by Python, such as for invalid UTF-8, have no code.
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF


def _execute_with_retry(
    connection: sqlite3.Connection, statement: str, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS
) -> list[Any]:
    """Retry while another process holds a lock. SQLite's busy handler ignores Ctrl-C and skips some locks."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        try:
            return connection.execute(statement).fetchall()
        except sqlite3.OperationalError as error:
            if _get_error_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
