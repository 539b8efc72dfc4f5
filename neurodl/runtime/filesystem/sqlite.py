"""Opening SQLite files by path, including UNC paths and files in read-only directories."""

import os
import sqlite3
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote


def build_sqlite_uri(path: PurePath) -> str:
    """Return the URI of the absolute `path`, to which `?parameters` may be appended.

    The authority is always empty: SQLite rejects the host name that `Path.as_uri` emits for a UNC path.
    """
    prefix = "/" if path.drive.endswith(":") else ""
    return f"file://{prefix}{quote(os.fsencode(path.as_posix()), safe='/:')}"


def connect_without_writing(path: Path, **connect_options: Any) -> sqlite3.Connection:
    """Open a WAL-mode database without creating or modifying any file, which `mode=ro` does not guarantee.

    Unless a `-shm` file exists, the connection takes no lock and does not detect concurrent writes.
    """
    path = path.resolve()
    uri, wal_path = build_sqlite_uri(path), f"{path}-wal"
    if not os.path.exists(wal_path) or not os.path.getsize(wal_path):
        return sqlite3.connect(f"{uri}?immutable=1", uri=True, **connect_options)
    if os.path.exists(f"{path}-shm") or os.name != "posix":
        return sqlite3.connect(f"{uri}?mode=ro&readonly_shm=1", uri=True, **connect_options)
    # In exclusive locking mode, SQLite builds the WAL index in memory.
    connection = sqlite3.connect(f"{uri}?mode=ro&vfs=unix-none", uri=True, **connect_options)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection
