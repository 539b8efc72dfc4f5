"""A parallel for-each on threads, which is effective because NumPy releases the GIL while it computes."""

import os
import threading
from collections.abc import Callable, Iterable
from contextvars import copy_context

from neurodl.runtime.execution import Execution

# Further threads would mostly wait for the GIL.
_MAX_DEFAULT_THREADS = 8


def get_thread_count(execution: Execution) -> int:
    return execution.options.threads or min(os.process_cpu_count() or 1, _MAX_DEFAULT_THREADS)


def run_in_threads[Item](
    function: Callable[[Item], None], items: Iterable[Item], thread_count: int, execution: Execution
) -> None:
    """Call `function` on each of `items`, consuming them lazily. The first error cancels `execution` and is raised."""
    pending, lock = iter(items), threading.Lock()
    errors: list[BaseException] = []

    def process_items() -> None:
        try:
            while not errors:
                with lock:
                    item = next(pending, None)
                if item is None:
                    return
                function(item)
        except BaseException as error:
            errors.append(error)
            execution.is_cancelled = True

    workers = []
    for _ in range(thread_count - 1):
        workers.append(threading.Thread(target=copy_context().run, args=(process_items,), daemon=True))
        workers[-1].start()
    process_items()
    try:
        for worker in workers:
            worker.join()
    except KeyboardInterrupt:
        execution.is_cancelled = True
        raise
    if errors:
        raise errors[0]
