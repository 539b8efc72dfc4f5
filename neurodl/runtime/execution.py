"""`Execution`: the context of one evaluation, which every built-in, plugin and provenance receives."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, ClassVar, Self

from neurodl.errors import LimitError
from neurodl.runtime.database import Database
from neurodl.runtime.memory import MemoryGuard
from neurodl.runtime.options import Options
from neurodl.runtime.policy import AccessPolicy
from neurodl.runtime.reporting.progress import Progress
from neurodl.runtime.reporting.stats import Stats
from neurodl.values.dictionary import ValueDictionary

_CHECK_INTERVAL_SECONDS = 0.02
# A shorter execution cannot exhaust the memory, and so avoids the cost of importing psutil.
_MEMORY_CHECK_DELAY_SECONDS = 0.2
_MAX_UNCHECKED_BYTES = 2**24


class Execution(ExitStack):
    """One call's options, limits, access policy, statistics and progress. Lasting state is in `database`.

    It is a context manager: a service registers its clean-up with `callback` or `enter_context`.
    """

    # The executions that have been entered and not yet exited. The command line's watchdog polls their limits.
    active: ClassVar[set[Execution]] = set()

    def __init__(self, options: Options, database: Database | None = None, policy: AccessPolicy | None = None) -> None:
        super().__init__()
        self.options = options
        self.database = database or Database()
        self.dictionary = self.database.dictionary
        self.policy = policy or AccessPolicy(options)
        self.progress = Progress(options.quiet)
        self.stats = Stats()
        self.start_time = time.perf_counter()
        self._next_check_time = self.start_time
        self._memory_guard = MemoryGuard(options.max_memory)
        # Any thread may set this to make the next `check_limits` raise.
        self.is_cancelled = False
        # The latest argument of `check_limits`.
        self.operation_name = "evaluating the program"
        self._services: dict[object, Any] = {}
        self._lock = threading.RLock()

    @property
    def pool(self) -> ValueDictionary:
        """The name of `dictionary` in version 0.2.0. Plugins need it to convert strings to and from their codes."""
        return self.dictionary

    def __enter__(self) -> Self:
        self.active.add(self)
        self.callback(self.active.discard, self)
        return self

    def service[Service](self, factory: Callable[[Execution], Service]) -> Service:
        """Return this execution's single instance of `factory(self)`, which is created on first use."""
        if factory not in self._services:
            with self._lock:
                if factory not in self._services:
                    self._services[factory] = factory(self)
        return self._services[factory]

    def check_limits(self, operation_name: str) -> None:
        """Raise `LimitError` on cancellation, timeout or excess memory. It is cheap enough for inner loops.

        `operation_name` completes the message "stopped ... while", as in "deriving `path`".
        """
        if self.is_cancelled:
            raise LimitError(f"cancelled while {operation_name}")
        self.operation_name = operation_name
        if (now := time.perf_counter()) >= self._next_check_time:
            self._next_check_time = now + _CHECK_INTERVAL_SECONDS
            self.check_resources()

    def check_allocation(self, byte_count: int) -> None:
        """Raise `LimitError` if allocating `byte_count` bytes would exceed the memory limit."""
        if byte_count > _MAX_UNCHECKED_BYTES:
            self._memory_guard.check_usage(self.operation_name, byte_count)

    def check_resources(self) -> None:
        """Check the time and memory limits now. Any thread may call this."""
        timeout, elapsed = self.options.timeout, time.perf_counter() - self.start_time
        if timeout is not None and elapsed > timeout:
            raise LimitError(f"stopped at the time limit of {timeout:g} s, while {self.operation_name}")
        if elapsed > _MEMORY_CHECK_DELAY_SECONDS or self.options.max_memory is not None:
            self._memory_guard.check_usage(self.operation_name)
