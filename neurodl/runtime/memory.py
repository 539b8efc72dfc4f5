"""Memory limits, enforced by polling the process's resident set and the memory available to its cgroup."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from neurodl.errors import LimitError

_MIN_GROWTH_BYTES = 2**26
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_PROC_CGROUP_PATH = Path("/proc/self/cgroup")
# The limit file, the usage file, and the counters in `memory.stat` of page cache that the kernel can reclaim.
_CGROUP_V2_FILES = "memory.max", "memory.current", ("active_file", "inactive_file")
_CGROUP_V1_FILES = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))

# Process-wide: the bytes that loaded models hold, and the number of loads in progress.
_model_bytes = _active_load_count = 0


class MemoryGuard:
    """Enforces `limit` bytes of resident memory or, without a limit, stops before the available memory runs out.

    The default check counts only growth since the first check, because the host application may hold much more.
    """

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._baseline_bytes = float("inf")

    def check_usage(self, operation_name: str, extra_bytes: int = 0) -> None:
        """Raise `LimitError` if the current usage plus `extra_bytes` exceeds the limit."""
        resident_bytes, private_bytes = _get_process_memory()
        if self._limit is not None:
            if resident_bytes + extra_bytes > self._limit:
                limit_mib = self._limit / 2**20
                raise LimitError(f"stopped at the memory limit of {limit_mib:,.0f} MiB, while {operation_name}")
        elif not _active_load_count:
            self._baseline_bytes = min(self._baseline_bytes, private_bytes - _model_bytes)
            growth_bytes = private_bytes + extra_bytes - _model_bytes - self._baseline_bytes
            # A growing relation doubles its storage in one allocation, so as much again must be available.
            if growth_bytes > _MIN_GROWTH_BYTES and _get_available_memory() - extra_bytes < growth_bytes:
                raise LimitError(
                    f"stopped at {resident_bytes / 2**20:,.0f} MiB, before the machine's memory runs out, "
                    f"while {operation_name}; `--max-memory` sets another limit"
                )


@contextmanager
def exclude_from_growth() -> Iterator[None]:
    """Exclude the block's allocations from `MemoryGuard`'s growth. It is for data of fixed size, such as a model."""
    global _model_bytes, _active_load_count
    initial_bytes = _get_process_memory()[1]
    _active_load_count += 1
    try:
        yield
    finally:
        _model_bytes += max(_get_process_memory()[1] - initial_bytes, 0)
        _active_load_count -= 1


def is_memory_nearly_full() -> bool:
    """Return whether the OOM killer may end this process before the current operation finishes."""
    return _get_available_memory() < (_get_process_memory()[1] - _model_bytes) // 4


def get_cache_budget(fraction: float, limit: int | None) -> int:
    """Return `fraction` of `limit` or of the machine's memory, but no more than `MemoryGuard` lets a cache grow by."""
    return max(min(int(fraction * (limit or get_total_memory())), _get_available_memory() // 4), 0)


def get_total_memory() -> int:
    """Return the machine's memory in bytes, or the lowest cgroup limit if that is less."""
    import psutil

    return min([psutil.virtual_memory().total, *(limit for _, limit, _ in _find_limited_cgroups())])


def _get_process_memory() -> tuple[int, int]:
    """Return the resident bytes of this process, with and without memory-mapped files."""
    import psutil

    memory = psutil.Process().memory_info()
    return memory.rss, memory.rss - getattr(memory, "shared", 0)


def _get_available_memory() -> int:
    import psutil

    available_bytes = psutil.virtual_memory().available
    for directory, limit, (_, usage_file, cache_counters) in _find_limited_cgroups():
        with suppress(OSError, ValueError, KeyError):
            counters = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
            used_bytes = int((directory / usage_file).read_text()) - sum(int(counters[name]) for name in cache_counters)
            available_bytes = min(available_bytes, limit - used_bytes)
    return available_bytes


@cache
def _find_limited_cgroups() -> list[tuple[Path, int, tuple[str, str, tuple[str, str]]]]:
    """Return (directory, limit, file names) for this process's cgroup and each ancestor that has a memory limit."""
    cgroups = []
    with suppress(OSError):
        for line in _PROC_CGROUP_PATH.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            root = _CGROUP_ROOT / "memory" if controllers else _CGROUP_ROOT
            files = _CGROUP_V1_FILES if controllers else _CGROUP_V2_FILES
            # A container may see its own group at the root, whatever its name.
            for ancestor in (path := Path(name.lstrip("/")), *path.parents):
                # An unlimited cgroup has the value `max`, or a number near 2**63.
                with suppress(OSError, ValueError):
                    if (limit := int((root / ancestor / files[0]).read_text())) < 2**60:
                        cgroups.append((root / ancestor, limit, files))
    return cgroups
