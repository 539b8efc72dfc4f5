"""The time and size limits of exact inference. When they are exceeded, the solver returns bounds."""

import math
import time

from msgspec import Struct

from neurodl.probability.graph.simulation import OPERATION_NAME
from neurodl.runtime.execution import Execution

# The durations of exact inference and of the computation of bounds, if the execution has no timeout.
EXACT_SECONDS = 20.0
BOUNDS_SECONDS = 5.0
# The extension of the deadline for each node of a problem.
SECONDS_PER_NODE = 2e-4
# The minimum time for a problem, even if earlier problems have passed the deadline.
GRACE_SECONDS = 1.0
# With a timeout: fractions of the remaining time. The rest is reserved for writing the output.
EXACT_TIME_FRACTION = 0.55
BOUNDS_TIME_FRACTION = 0.25


class SizeLimit(Struct, frozen=True):
    """The maximum numbers of simultaneous states in frontier dynamic programming, and of BDD nodes."""

    states: int
    nodes: int


# Allocating and freeing a BDD manager cannot be interrupted, so limits that cannot be reached in time are skipped.
NODES_PER_SECOND = 500_000
# Tried in ascending order. The last is used only if the execution has a timeout.
SIZE_LIMITS = [SizeLimit(2**15, 2**19), SizeLimit(2**18, 2**21), SizeLimit(2**21, 2**23), SizeLimit(2**23, 2**26)]
# Truth tables solve components with up to 2**QUICK_TABLE_BITS outcomes first, and up to 2**TABLE_BITS later.
QUICK_TABLE_BITS = 8
TABLE_BITS = 13


class BudgetExceededError(Exception):
    """A solver has reached the deadline or a size limit."""


class SolverBudget:
    """The deadline and size limits of one query. With `is_quick`, there is one size limit and no time for bounds."""

    def __init__(self, execution: Execution, is_quick: bool = False) -> None:
        self.execution, self.is_quick = execution, is_quick
        now, timeout = time.perf_counter(), execution.options.timeout
        if timeout is None:
            self.size_limits, exact_seconds, bounds_seconds = SIZE_LIMITS[:-1], EXACT_SECONDS, BOUNDS_SECONDS
        else:
            remaining_seconds = execution.start_time + timeout - now
            exact_seconds = EXACT_TIME_FRACTION * remaining_seconds
            bounds_seconds = BOUNDS_TIME_FRACTION * remaining_seconds
            reachable_limits = [limit for limit in SIZE_LIMITS if limit.nodes < NODES_PER_SECOND * exact_seconds]
            self.size_limits = reachable_limits or SIZE_LIMITS[:1]
        if is_quick:
            self.size_limits, exact_seconds, bounds_seconds = SIZE_LIMITS[:1], exact_seconds / 8, 0
        self.deadline, self._bounds_seconds = now + exact_seconds, bounds_seconds
        self._final_deadline = math.inf if timeout is None else now + exact_seconds + bounds_seconds

    def extend_deadline(self, node_count: int) -> None:
        """Extend the deadline in proportion to `node_count`, and by a grace period if it has passed."""
        now = time.perf_counter()
        if self.execution.options.timeout is None:
            self.deadline = max(self.deadline, now + GRACE_SECONDS) + SECONDS_PER_NODE * node_count
        else:
            latest = self._final_deadline + self._bounds_seconds / 4
            self.deadline = max(self.deadline, min(now + GRACE_SECONDS, latest))

    def start_bounds_phase(self, node_count: int) -> None:
        """Set the deadline for bounds. With a timeout, it includes the time that exact inference did not use."""
        default_deadline = time.perf_counter() + self._bounds_seconds + SECONDS_PER_NODE * node_count / 4
        self.deadline = default_deadline if self._final_deadline == math.inf else self._final_deadline

    def get_remaining_seconds(self) -> float:
        return self.deadline - time.perf_counter()

    def check_deadline(self, node_count: int = 0) -> None:
        """Raise `BudgetExceededError` if the remaining time is too short to traverse `node_count` nodes."""
        if self.get_remaining_seconds() < node_count * SECONDS_PER_NODE / 8:
            raise BudgetExceededError
        self.check_limits()

    def check_limits(self) -> None:
        """Check only the execution's limits. This is for work that is also needed to compute bounds."""
        self.execution.check_limits(OPERATION_NAME)
