"""A pool of stateless Ray tasks that share read-only data, and run on any free core of the cluster."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from neurodl.cluster.connection import connect_cluster, list_nodes
from neurodl.cluster.remote_calls import call_on_worker, call_with_retries, wait_for_result
from neurodl.errors import LimitError
from neurodl.runtime.execution import Execution

_POLL_SECONDS = 0.5
# On a worker: the result of `prepare`, by the object reference of the latest shared data.
_prepared: dict[str, Any] = {}


class TaskPool:
    """Computes `prepare(*shared)(argument)` remotely. `shared` is sent once, and each worker calls `prepare` once."""

    def __init__(self, execution: Execution, operation_name: str, prepare: Callable[..., Any], *shared: Any) -> None:
        self._execution, self._operation_name = execution, operation_name
        self._ray = connect_cluster(execution)
        self.core_count = max(sum(node.core_count for node in list_nodes(self._ray, execution)), 1)
        self._shared = self._ray.put((prepare, shared))

    def __call__(self, argument: Any) -> Any:
        """Block until the result arrives. Concurrent calls need one thread each."""
        return call_with_retries(lambda: self._call_once(argument), self._operation_name)

    def _call_once(self, argument: Any) -> Any:
        # Ray passes a reference inside a list as it is, instead of fetching the object for every call.
        reference = _get_remote_function().remote(_run_task, [self._shared], argument)
        try:
            return wait_for_result(self._ray, reference, self._execution, self._operation_name)
        except LimitError, KeyboardInterrupt:
            from ray.experimental.internal_kv import _internal_kv_put

            # Stop the tasks that are still running. `ray.cancel` can crash the driver if a task is just ending.
            _internal_kv_put(_get_stop_key(self._shared), b"1")
            raise


@cache
def _get_remote_function() -> Any:
    import ray

    return ray.remote(num_cpus=1, max_retries=0)(call_on_worker)


def _run_task(references: list[Any], argument: Any) -> Any:
    import ray

    [reference] = references
    if reference.hex() not in _prepared:
        _prepared.clear()
        prepare, shared = ray.get(reference)
        _prepared[reference.hex()] = prepare(*shared)
    finished = threading.Event()
    threading.Thread(target=_exit_if_stopped, args=(_get_stop_key(reference), finished), daemon=True).start()
    try:
        return _prepared[reference.hex()](argument)
    finally:
        finished.set()


def _get_stop_key(shared: Any) -> str:
    return f"neurodl-stop-{shared.hex()}"


def _exit_if_stopped(key: str, finished: threading.Event) -> None:
    from ray.experimental.internal_kv import _internal_kv_exists

    while not finished.wait(_POLL_SECONDS):
        if _internal_kv_exists(key):
            os._exit(1)
