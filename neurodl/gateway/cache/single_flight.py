"""Single flight across processes: per-request locks that let one run send a request while the others wait.

Each lock is a POSIX record lock on one byte of an empty file in the cache directory. The byte's offset is derived from
the request's hash. The operating system releases the locks of a process that dies.
"""

import errno
import os
import struct
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

FILE_NAME = "answers.claims"
_OFFSET_BYTES = 7


class _LockFile:
    """Shared by all runs of a process, because closing any descriptor of a file releases the process's locks on it."""

    def __init__(self, path: str) -> None:
        self.user_count = 0
        self.locked_offsets: set[int] = set()
        self._descriptor: int | None = None
        # Without the file, two processes may send the same request, which is not an error.
        with suppress(OSError):
            self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def try_lock(self, offset: int) -> bool:
        if offset in self.locked_offsets:
            return False
        if sys.platform != "win32" and self._descriptor is not None:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
        self.locked_offsets.add(offset)
        return True

    def unlock_byte(self, offset: int) -> None:
        self.locked_offsets.discard(offset)
        if sys.platform != "win32" and self._descriptor is not None:
            with suppress(OSError):
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, offset)

    def get_owner_pid(self, offset: int) -> int:
        """Return the id of the process that has locked `offset`, or 0 if it is unknown."""
        if sys.platform != "win32" and self._descriptor is not None:
            # Python has no wrapper for C's `struct flock`, whose field order differs between Linux and the BSDs.
            if sys.platform == "linux":
                layout, pid_index, fields = "hhqqi4x", 4, (fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
            else:
                layout, pid_index, fields = "qqihh8x", 2, (offset, 1, 0, fcntl.F_WRLCK, os.SEEK_SET)
            with suppress(OSError):
                lock_struct = fcntl.fcntl(self._descriptor, fcntl.F_GETLK, struct.pack(layout, *fields))
                return max(struct.unpack(layout, lock_struct)[pid_index], 0)
        return 0

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


_mutex = threading.Lock()
_lock_files: dict[str, _LockFile] = {}


def _reset_after_fork() -> None:
    """A forked child holds none of its parent's locks."""
    global _mutex, _lock_files
    _mutex, _lock_files = threading.Lock(), {}


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


class RequestLocks:
    """A context manager: one run's locks on the input keys of the task whose hash is `scope`."""

    def __init__(self, directory: Path, scope: bytes) -> None:
        self._path = os.path.realpath(directory / FILE_NAME)
        self._scope_offset = int.from_bytes(scope[:_OFFSET_BYTES])
        self._locked_keys: set[bytes] = set()

    def __enter__(self) -> RequestLocks:
        with _mutex:
            self._file = _lock_files[self._path] = _lock_files.get(self._path) or _LockFile(self._path)
            self._file.user_count += 1
        return self

    def __exit__(self, *_: object) -> None:
        self.unlock_keys(self._locked_keys)
        with _mutex:
            self._file.user_count -= 1
            if not self._file.user_count:
                _lock_files.pop(self._path, None)
                self._file.close()

    def try_lock(self, key: bytes) -> bool:
        """Return False if another run has locked `key`."""
        with _mutex:
            if is_locked := self._file.try_lock(self._get_offset(key)):
                self._locked_keys.add(key)
        return is_locked

    def is_owner_suspended(self, key: bytes) -> bool:
        """Return whether the process that has locked `key` is stopped, as by Ctrl-Z."""
        import psutil

        with suppress(psutil.Error):
            owner_pid = self._file.get_owner_pid(self._get_offset(key))
            return bool(owner_pid) and psutil.Process(owner_pid).status() == psutil.STATUS_STOPPED
        return False

    def _get_offset(self, key: bytes) -> int:
        return self._scope_offset ^ int.from_bytes(key[:_OFFSET_BYTES])

    def unlock_keys(self, keys: Iterable[bytes]) -> None:
        with _mutex:
            for key in self._locked_keys.intersection(keys):
                self._locked_keys.remove(key)
                self._file.unlock_byte(self._get_offset(key))
