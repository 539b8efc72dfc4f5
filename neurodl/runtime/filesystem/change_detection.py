"""File change detection by `stat` metadata, for `--watch` and the REPL."""

import os
from collections.abc import Mapping
from pathlib import Path

from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy

# The inode, size, mtime and ctime of a file, or None if it does not exist.
type FileStamp = tuple[int, ...] | None


def read_stamp(path: Path) -> FileStamp:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def has_any_file_changed(stamps: Mapping[Path, FileStamp]) -> bool:
    return any(read_stamp(path) != previous_stamp for path, previous_stamp in stamps.items())


class TrackingPolicy(AccessPolicy):
    """A policy that also records in `stamps` every path at which the program looks for a file."""

    def __init__(self, options: Options, stamps: dict[Path, FileStamp]) -> None:
        super().__init__(options)
        self._stamps = stamps
        # Whether the program has written a file or fetched a URL.
        self.has_side_effects = False

    def require_permission(self, permission: str, action: str) -> None:
        self.has_side_effects |= permission == "network"
        super().require_permission(permission, action)

    def find_input(self, name: str, directory: Path) -> Path:
        for path in (directory / name, Path(name)):
            self.track_path(path)
        return super().find_input(name, directory)

    def track_path(self, path: Path) -> None:
        """Record the stamp of `path` and, for a directory such as a model's, of two levels of its entries."""
        for tracked_path in (path, *path.glob("*"), *path.glob("*/*")) if os.path.isdir(path) else (path,):
            self._stamps.setdefault(tracked_path, read_stamp(tracked_path))

    def check_writable(self, name: str) -> Path:
        self.has_side_effects = True
        return super().check_writable(name)
