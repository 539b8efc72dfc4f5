"""A registry of temporary files, so that a forced exit, which skips `finally` blocks, can delete them."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_tracked_paths: set[Path] = set()


@contextmanager
def track_temporary_file(path: Path) -> Iterator[None]:
    """Delete `path`, if it still exists, when the block ends."""
    _tracked_paths.add(path)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        _tracked_paths.discard(path)


def delete_temporary_files() -> None:
    for path in tuple(_tracked_paths):
        with suppress(OSError):
            path.unlink()
