"""Expanding a directory or a glob pattern into files. Unlike `glob`, it raises for an unreadable directory."""

import errno
import fnmatch
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

import msgspec

from neurodl.errors import DataError

# What Office, operating systems, databases and Spark write beside the data.
_AUXILIARY_NAME = re.compile(
    r"~\$.*|Thumbs\.db|desktop\.ini|__MACOSX|.*\.(db|sqlite3?|duckdb|ddb)(-wal|-shm|-journal|\.wal)"
    r"|_(SUCCESS|committed_|started_)[^.]*|_(common_|spark_)?metadata|_temporary"
)
# These formats keep the files of old versions, and record in a log which files are current.
_TABLE_FORMAT_BY_LOG_NAME = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


class _Commit(msgspec.Struct):
    removed: list[str] = []


def get_status(path: Path | os.DirEntry[str]) -> os.stat_result | None:
    """Return None if `path` does not exist. Any other `OSError`, such as a denied permission, is raised."""
    try:
        return path.stat()
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL):
            return None
        raise
    except ValueError:
        return None


def find_files(base_directory: Path, name: str) -> list[Path]:
    """Return the files that `name` matches, sorted by path. It is a file, a directory or a glob pattern."""
    if (status := get_status(base_directory / name)) and not stat.S_ISDIR(status.st_mode):
        return [base_directory / name]
    directories, pattern = _expand_name(base_directory, name)
    paths = (
        directory / entry.name
        for directory in directories
        for entry in _list_entries(directory, pattern)
        if _is_file(entry)
    )
    return sorted(set(paths), key=Path.as_posix)


def build_file_matcher(base_directory: Path, name: str) -> Callable[[Path], bool]:
    """Return a test of whether `find_files` would include a file that is created at a given real path."""
    named_path, pattern = Path(os.path.realpath(base_directory / name)), _expand_name(base_directory, name)[1]

    @cache
    def is_searched(directory: Path) -> bool:
        return str(directory) in map(os.path.realpath, _expand_name(base_directory, name)[0])

    return lambda path: path == named_path or (bool(_filter_names([path.name], pattern)) and is_searched(path.parent))


def _expand_name(base_directory: Path, name: str) -> tuple[Iterable[Path], str]:
    """Return the directories to search, and the pattern of the file names, whose extension matches in any case."""
    if _is_directory(base_directory / name):
        return _walk_directories(base_directory / name), "*"
    if not _has_wildcard(name):
        return (), ""
    *segments, pattern = Path(name).parts
    stem, suffix = os.path.splitext(pattern)
    if pattern == "**":
        segments.append(pattern)
    elif suffix[1:].isalnum():
        pattern = stem + "." + "".join(f"[{letter.lower()}{letter.upper()}]" for letter in suffix[1:])
    return _expand_segments(base_directory, segments), pattern


def _has_wildcard(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")


def _expand_segments(directory: Path, segments: Sequence[str]) -> Iterator[Path]:
    if not _is_directory(directory):
        return
    if not segments:
        yield directory
        return
    segment, *remaining = segments
    if segment == "**":
        children: Iterable[Path] = _walk_directories(directory)
    elif _has_wildcard(segment):
        children = (directory / entry.name for entry in _list_entries(directory, segment) if not _is_cyclic_link(entry))
    else:
        children = [directory / segment]
    for child in children:
        yield from _expand_segments(child, remaining)


def _is_directory(path: Path) -> bool:
    status = get_status(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def _walk_directories(root: Path) -> Iterator[Path]:
    """Yield `root` and each directory below it once, by a path without symbolic links if there is one."""
    pending, visited = deque([root]), set()
    while pending:
        directory = pending.popleft()
        if (real_path := os.path.realpath(directory)) in visited:
            continue
        visited.add(real_path)
        yield directory
        for entry in _list_entries(directory, "*"):
            if entry.is_dir(follow_symlinks=False):
                pending.appendleft(directory / entry.name)
            elif entry.is_symlink() and not _is_cyclic_link(entry) and _is_directory(Path(entry)):
                pending.append(directory / entry.name)


def _is_cyclic_link(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is a symbolic link to itself or to a directory that contains it."""
    if not entry.is_symlink():
        return False
    location = Path(os.path.realpath(os.path.dirname(entry.path)), entry.name)
    return location.is_relative_to(os.path.realpath(entry))


def _is_file(entry: os.DirEntry[str]) -> bool:
    """Whether `entry` is a file. A broken symbolic link counts, so that reading it reports the missing data."""
    if not entry.is_symlink():
        return entry.is_file()
    status = get_status(entry)
    return stat.S_ISREG(status.st_mode) if status else not _is_cyclic_link(entry)


def _list_entries(directory: Path, pattern: str) -> list[os.DirEntry[str]]:
    with os.scandir(directory) as iterator:
        entries = {entry.name: entry for entry in iterator}
    for log_name in _TABLE_FORMAT_BY_LOG_NAME.keys() & entries.keys():
        raise DataError(
            f"{directory} is a {_TABLE_FORMAT_BY_LOG_NAME[log_name]} table, whose files may hold deleted rows; "
            "export its current version as Parquet"
        )
    obsolete_names = _find_obsolete_names(directory, list(entries))
    return [entries[name] for name in sorted(_filter_names(entries, pattern)) if name not in obsolete_names]


def _filter_names(names: Iterable[str], pattern: str) -> list[str]:
    return [
        name
        for name in fnmatch.filter(names, pattern)
        if (pattern.startswith(".") or not name.startswith(".")) and not _AUXILIARY_NAME.fullmatch(name)
    ]


def _find_obsolete_names(directory: Path, names: list[str]) -> set[str]:
    """Return the files that the commit markers of Databricks show to be overwritten or never committed."""
    obsolete_names: set[str] = set()
    for marker in names:
        if marker.startswith("_committed_"):
            try:
                obsolete_names.update(msgspec.json.decode((directory / marker).read_bytes(), type=_Commit).removed)
            except msgspec.DecodeError:
                continue
        elif marker.startswith("_started_") and marker.replace("_started_", "_committed_") not in names:
            obsolete_names.update(name for name in names if f"-tid-{marker.removeprefix('_started_')}-" in name)
    return obsolete_names
