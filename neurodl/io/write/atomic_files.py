"""Atomic file output: content goes to a temporary file, which replaces the target only after a complete write."""

import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from neurodl.errors import DataError
from neurodl.runtime.filesystem.temporary_files import track_temporary_file


def get_write_error(path: Path) -> str | None:
    """Return why `path` cannot be written, or None if no reason is found. The file is not modified."""
    directory = os.path.dirname(os.path.realpath(path))
    if os.path.isdir(path):
        return "it is a directory"
    if os.path.exists(path) and not os.access(path, os.W_OK):
        return "it is read-only"
    if is_device(path):
        return None
    if not os.path.isdir(directory):
        return f"there is no directory {str(path.parent)!r}"
    return None if os.access(directory, os.W_OK) else "its directory is read-only"


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for an atomic write, or for appending if it is a device. `.gz` and `.zst` are compressed."""
    try:
        with (
            open(path, "ab") if is_device(path) else open_atomic(path) as stream,
            _open_compressor(stream, path.suffix.lower()) as compressor,
        ):
            yield cast(BinaryIO, compressor)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise DataError(f"cannot write {str(path)!r}: {error.strerror or error}") from None


def _open_compressor(stream: BinaryIO, suffix: str) -> AbstractContextManager[object]:
    if suffix == ".gz":
        import gzip

        return gzip.GzipFile("", "wb", compresslevel=3, fileobj=stream, mtime=0)
    if suffix == ".zst":
        from compression import zstd

        return zstd.ZstdFile(stream, "wb")
    return nullcontext(stream)


def is_device(path: Path) -> bool:
    """Whether `path` must be written in place: a device, a pipe, or a descriptor such as `/dev/stdout`."""
    is_descriptor = str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/"))
    return os.path.exists(path) and (is_descriptor or not os.path.isfile(path))


@contextmanager
def open_atomic(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Replace `path` if the block succeeds. The file keeps its permissions, or gets mode 0600 if `private`."""
    target = Path(os.path.realpath(path))
    temp_path = target.with_name(f".neurodl-{os.urandom(6).hex()}.tmp")
    with track_temporary_file(temp_path):
        with open(temp_path, "xb", opener=partial(os.open, mode=0o600 if private else 0o666)) as stream:
            if not private and target.exists():
                temp_path.chmod(stat.S_IMODE(target.stat().st_mode))
            yield stream
        temp_path.replace(target)
