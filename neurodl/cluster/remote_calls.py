"""The protocol of one remote call: errors are returned as values, limits are polled, and lost calls are retried."""

import threading
from collections.abc import Callable
from typing import Any

from neurodl.errors import Error, LimitError
from neurodl.runtime.execution import Execution

# A task whose worker dies this many times is probably the cause.
MAX_ATTEMPTS = 5
_POLL_SECONDS = 0.1
_STATS_LOCK = threading.Lock()


class WorkerLostError(Exception):
    """The worker process or its node died."""


def call_on_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on a worker. Return neurodl's errors as values, so that Ray does not wrap them in tracebacks."""
    try:
        return function(*arguments)
    except Error as error:
        return error
    except MemoryError:
        return LimitError("a worker of the cluster ran out of memory")


def wait_for_result(ray: Any, reference: Any, execution: Execution, operation_name: str) -> Any:
    """Wait on the driver for the result of a `call_on_worker`, and check the limits of `execution` meanwhile."""
    with _STATS_LOCK:
        execution.stats.remote_tasks += 1
    while True:
        try:
            result = ray.get(reference, timeout=_POLL_SECONDS)
            break
        except ray.exceptions.GetTimeoutError:
            execution.check_limits(operation_name)
        except ray.exceptions.RayTaskError as error:
            raise LimitError(
                f"a worker of the cluster failed while {operation_name}: {error.cause!r}; "
                "each machine needs the same versions of Python, Ray and neurodl as this one"
            ) from error
        except ray.exceptions.RayError as error:
            raise WorkerLostError(type(error).__name__) from None
    if isinstance(result, Error):
        raise result
    return result


def call_with_retries(function: Callable[[], Any], operation_name: str) -> Any:
    for _ in range(MAX_ATTEMPTS):
        try:
            return function()
        except WorkerLostError as error:
            reason = str(error)
    raise LimitError(f"the worker died in all {MAX_ATTEMPTS} attempts at a task ({reason}), while {operation_name}")
