"""The process-wide cache of loaded models, and the device, thread and error handling around their inference."""

import gc
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from neurodl.errors import Error, ModelError, UsageError
from neurodl.gateway import RowFault
from neurodl.runtime import memory
from neurodl.runtime.reporting.log_suppression import suppress_library_logs
from neurodl.runtime.reporting.progress import Progress

# Only CUDA has its own exception type. "Not enough memory" is the CPU allocator's message on Windows.
_OUT_OF_MEMORY_PATTERN = r"(?i)out of memory|allocate memory|not enough memory|bad.alloc|invalid buffer size"

_models: dict[Hashable, Any] = {}
_locks: dict[Hashable, threading.Lock] = {}


@contextmanager
def use_model[Loaded](key: Hashable, name: str, load: Callable[[], Loaded], progress: Progress) -> Iterator[Loaded]:
    """Yield the cached model of `key`, to one thread at a time. `key` must include the model's revision.

    `load` runs on first use, and any exception from it becomes a `ModelError`. Library logs are suppressed.
    """
    with get_lock(key), suppress_library_logs():
        if key not in _models:
            try:
                with (
                    progress.track_task(f"loading {name}"),
                    memory.exclude_from_growth(),
                    _pause_garbage_collector(),
                    preserve_random_state(),
                ):
                    _models[key] = load()
            except Error:
                raise
            except Exception as error:
                raise ModelError(f"cannot load the model {name}: {get_first_line(error)}") from error
        yield _models[key]


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Importing torch and transformers creates millions of live objects, which the collector would scan repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def guard_inference(threads: int | None) -> Iterator[None]:
    """Limit torch to `threads`. An exception becomes a `ModelError`, or a `RowFault` if memory ran out."""
    import torch

    previous_threads = torch.get_num_threads()
    is_limited = threads is not None and threads < previous_threads
    if is_limited:
        torch.set_num_threads(threads)
    try:
        yield
    except Error:
        raise
    except Exception as error:
        reason = get_first_line(error)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(_OUT_OF_MEMORY_PATTERN, reason):
            raise RowFault("there is not enough memory for this input") from None
        raise ModelError(f"the model failed: {reason}") from error
    finally:
        if is_limited:
            torch.set_num_threads(previous_threads)


def preserve_random_state() -> AbstractContextManager[None]:
    """Restore torch's global random generator on exit. Creating a layer uses it to initialize the weights."""
    import torch

    return torch.random.fork_rng(devices=[])


def select_device(requested: str | None) -> str:
    """Validate the `requested` device. If it is None, select a GPU if there is one, and otherwise the CPU."""
    import torch

    if requested is None:
        return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    device_type, _, index = requested.partition(":")
    module = getattr(torch, device_type)
    device_count = module.device_count() if module.is_available() else 0
    if int(index or 0) >= device_count:
        raise UsageError(f"--device: {requested} is not available; {device_type} devices: {device_count}")
    return requested


def get_lock(key: Hashable) -> threading.Lock:
    return _locks.setdefault(key, threading.Lock())


def get_first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
