"""The tables of the answer cache: their schema, row checksums and migration from format 1."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import TYPE_CHECKING, Any
from zlib import crc32

import msgspec
from msgspec import Struct, structs

from neurodl.gateway.backend import Origin
from neurodl.gateway.questions import KEY_BYTES

if TYPE_CHECKING:
    import sqlite3

FORMAT_VERSION = 2
APPLICATION_ID = int.from_bytes(b"ndlc")
_CREATE_TASKS = """CREATE TABLE tasks (
    id INTEGER PRIMARY KEY, model TEXT NOT NULL, digest BLOB NOT NULL, server TEXT NOT NULL,
    revision TEXT NOT NULL, used REAL NOT NULL, response_model TEXT NOT NULL, checksum INTEGER NOT NULL,
    UNIQUE (model, digest, server, revision, response_model))"""
_CREATE_ANSWERS = """CREATE TABLE answers (
    task INTEGER NOT NULL, key BLOB NOT NULL, answer BLOB NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (task, key)) WITHOUT ROWID"""
_KEYS_PER_QUERY = 900
_MAX_KEY = b"\xff" * KEY_BYTES


class CorruptionError(Exception):
    """The cache's content is inconsistent. The message says how."""


class CacheScope(Struct, frozen=True):
    """Everything in a cache key except the input."""

    model: str
    origin: Origin
    task_digest: bytes


class TaskRow(Struct):
    """A row of `tasks`. The fields are in column order, which the checksum depends on."""

    id: int
    model: str
    digest: bytes
    server: str
    revision: str
    # Unix time of the last use.
    used: float
    response_model: str

    @property
    def scope(self) -> CacheScope:
        return CacheScope(self.model, Origin(self.server, self.revision), self.digest)


class CacheTables:
    """The queries of one transaction. Another process may migrate the cache before the next.

    Every `read_` method raises `CorruptionError` for a row that fails its checksum.
    """

    def __init__(self, connection: sqlite3.Connection, version: int) -> None:
        self._connection = connection
        # Format 1 is read in place when it cannot be migrated. It has no checksums.
        self._has_checksums = version > 1
        self._select_tasks = "SELECT id, model, digest, server, revision, used, " + (
            "response_model, checksum FROM tasks" if self._has_checksums else "'', NULL FROM tasks"
        )
        self._select_answers = "SELECT task, key, " + (
            "answer, checksum FROM answers" if self._has_checksums else "CAST(answer AS BLOB), NULL FROM answers"
        )

    def read_tasks(self, model_and_digest: tuple[str, bytes] | tuple[()] = ()) -> list[TaskRow]:
        """Return all tasks, or those of one model and task digest, in `id` order."""
        condition = "WHERE model = ? AND digest = ?" if model_and_digest else ""
        rows = self._connection.execute(f"{self._select_tasks} {condition} ORDER BY id", model_and_digest).fetchall()
        if self._has_checksums and not all(map(_is_valid_task, rows)):
            raise CorruptionError("a task fails its checksum")
        return [TaskRow(*row[:-1]) for row in rows]

    def read_answers(self, task_id: int) -> Iterator[tuple[bytes, bytes]]:
        return self._read_answers_where("task = ?", task_id)

    def read_answers_by_key(self, task_id: int, sorted_keys: Iterable[bytes]) -> dict[bytes, bytes]:
        answers: dict[bytes, bytes] = {}
        for keys in batched(sorted_keys, _KEYS_PER_QUERY, strict=False):
            condition = f"task = ? AND key IN (?{',?' * (len(keys) - 1)})"
            query = f"{self._select_answers} WHERE {condition}"
            if not (rows := self._connection.execute(query, (task_id, *keys)).fetchall()):
                continue
            task_ids, found_keys, values, checksums = zip(*rows, strict=True)
            if self._has_checksums and _compute_answer_checksums(task_ids, found_keys, values) != checksums:
                raise CorruptionError("an answer fails its checksum")
            answers.update(zip(found_keys, values, strict=True))
        return answers

    def _read_answers_where(self, condition: str, *parameters: object) -> Iterator[tuple[bytes, bytes]]:
        for row in self._connection.execute(f"{self._select_answers} WHERE {condition}", parameters):
            if self._has_checksums and not _is_valid_answer(*row):
                raise CorruptionError("an answer fails its checksum")
            yield row[1:3]

    def verify_missing_keys(self, task_id: int, sorted_keys: Iterable[bytes]) -> None:
        """Check the neighbours of each missing key, since a search that a corrupt key misleads ends next to it."""
        preceding = "(task, key) < (?, ?) ORDER BY task DESC, key DESC LIMIT 1"
        following = "(task, key) > (?, ?) ORDER BY task, key LIMIT 1"
        gap_end = b""
        for key in sorted_keys if self._has_checksums else ():
            if key > gap_end:
                list(self._read_answers_where(preceding, task_id, key))
                gap_end = max(dict(self._read_answers_where(following, task_id, key)), default=_MAX_KEY)

    def verify_structure(self, table: str | None = None) -> None:
        """Run SQLite's integrity check on `table` and its indexes, or on the whole file."""
        if self._connection.execute(f"PRAGMA integrity_check({table or 1})").fetchall() != [("ok",)]:
            raise CorruptionError("it fails SQLite's integrity check")

    def verify_checksums(self) -> None:
        self.read_tasks()
        for _ in self._read_answers_where("TRUE"):
            pass

    def count_answers(self, task_id: int) -> int:
        return self._connection.execute("SELECT count(*) FROM answers WHERE task = ?", [task_id]).fetchone()[0]

    def touch_task(self, scope: CacheScope, response_model: str) -> int:
        """Insert the task or update its time of last use, and return its id."""
        model, origin, digest = structs.astuple(scope)
        ids = {task.response_model: task.id for task in self.read_tasks((model, digest)) if task.scope == scope}
        if (task_id := ids.get(response_model)) is None:
            [task_id] = self._connection.execute("SELECT coalesce(max(id), 0) + 1 FROM tasks").fetchone()
        self._write_task(TaskRow(task_id, model, digest, origin.server, origin.revision, time.time(), response_model))
        return task_id

    def _write_task(self, task: TaskRow) -> None:
        values = structs.astuple(task)
        self._connection.execute(
            "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET used = excluded.used, checksum = excluded.checksum",
            (*values, _compute_task_checksum(values)),
        )

    def insert_answers(self, task_id: int, answers: Iterable[tuple[bytes, bytes]]) -> None:
        self._connection.executemany(
            "INSERT OR IGNORE INTO answers VALUES (?, ?, ?, ?)",
            ((task_id, key, answer, _compute_answer_checksum(task_id, key, answer)) for key, answer in answers),
        )

    def delete_task(self, task_id: int) -> None:
        self._connection.execute("DELETE FROM answers WHERE task = ?", [task_id])
        self._connection.execute("DELETE FROM tasks WHERE id = ?", [task_id])

    def delete_corrupt_rows(self) -> int:
        """Return the number of answers deleted. Both tables are refilled, as a corrupt key cannot be searched for."""
        execute = self._connection.execute
        tasks = [TaskRow(*row[:-1]) for row in execute(self._select_tasks) if _is_valid_task(row)]
        task_ids = {task.id for task in tasks}
        execute("CREATE TEMP TABLE valid_answers (task, key, answer, checksum)")
        valid_count = self._connection.executemany(
            "INSERT INTO valid_answers VALUES (?, ?, ?, ?)",
            (row for row in execute(self._select_answers) if row[0] in task_ids and _is_valid_answer(*row)),
        ).rowcount
        total_count = execute("DELETE FROM answers").rowcount
        execute("INSERT OR IGNORE INTO answers SELECT * FROM valid_answers")
        execute("DROP TABLE valid_answers")
        self._recreate_tasks(tasks)
        self.verify_structure()
        return total_count - valid_count

    def _recreate_tasks(self, tasks: Iterable[TaskRow]) -> None:
        self._connection.execute("DROP TABLE tasks")
        self._connection.execute(_CREATE_TASKS)
        for task in tasks:
            self._write_task(task)

    def create_tables(self) -> None:
        pragmas = f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT_VERSION}"
        for statement in _CREATE_TASKS, _CREATE_ANSWERS, *pragmas:
            self._connection.execute(statement)

    def migrate_from_format_1(self) -> None:
        """Do nothing if another process has migrated the cache since its version was first read."""
        if self._has_checksums:
            return
        self.verify_structure()
        self._recreate_tasks(self.read_tasks())
        execute = self._connection.execute
        execute("ALTER TABLE answers ADD COLUMN checksum INTEGER NOT NULL DEFAULT 0")
        self._connection.executemany(
            "UPDATE answers SET checksum = ? WHERE task = ? AND key = ?",
            ((_compute_answer_checksum(*row[:3]), *row[:2]) for row in execute(self._select_answers)),
        )
        execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _compute_task_checksum(values: Sequence[Any]) -> int:
    return crc32(msgspec.msgpack.encode(values))


def _is_valid_task(row: Sequence[Any]) -> bool:
    return _compute_task_checksum(row[:-1]) == row[-1]


def _compute_answer_checksum(task_id: int, key: bytes, answer: bytes) -> int:
    try:
        return crc32(key + answer, task_id)
    except TypeError:
        raise CorruptionError("an answer has a column of the wrong type") from None


def _compute_answer_checksums(
    task_ids: Iterable[int], keys: Iterable[bytes], answers: Iterable[bytes]
) -> tuple[int, ...]:
    """Like `_compute_answer_checksum` for each row, without the cost of a Python call."""
    try:
        return tuple(map(crc32, map(bytes.__add__, keys, answers), task_ids))
    except TypeError:
        raise CorruptionError("an answer fails its checksum") from None


def _is_valid_answer(task_id: int, key: bytes, answer: bytes, checksum: int) -> bool:
    try:
        return _compute_answer_checksum(task_id, key, answer) == checksum
    except CorruptionError:
        return False
