"""A greedy heuristic for a variable order of low width, which is the state size in frontier DP and BDDs.

Gates are grouped into tasks, roughly one per derived row or multi-valued choice. Tasks are scheduled from last to
first. Each step takes the task that adds the fewest live bits: values that are needed but not yet scheduled.

A literal is `2 * node`, plus 1 if it is negated.
"""

import heapq
import math
import random
import time
from collections.abc import Callable
from functools import partial

from msgspec import Struct

from neurodl.probability.graph.derivation_graph import AND, LEAF
from neurodl.probability.graph.formula import Formula, find_representative

# A gate with more children than this consumes each child at once, so its children do not stay live.
MAX_BUFFERED_CHILDREN = 32
# Scheduling a task costs about as much as visiting this many states, which limits the number of attempts.
STATES_PER_TASK = 100
MAX_ATTEMPTS = 100
MAX_SCHEDULED_TASKS = 10_000


class VariableOrder(Struct):
    variables: list[int]
    # Per node: its position. A gate tends to depend on gates at earlier positions.
    node_positions: list[int]
    # The estimated maximum number of live bits.
    width: float
    # The estimated total number of states that frontier DP visits.
    state_count: float = math.inf


class _TaskSchedule(Struct):
    """Tasks from last to first, with the estimated total state count and maximum number of live bits."""

    tasks: list[int]
    state_count: float
    width: float


def choose_variable_order(formula: Formula, max_seconds: float, check_limits: Callable[[], None]) -> VariableOrder:
    """Return the best order of several attempts. Only the first attempt may start after `max_seconds`.

    `check_limits` is called frequently, and may raise an exception to stop the search.
    """
    deadline = time.perf_counter() + max_seconds
    task_graph = _TaskGraph(formula, check_limits)
    best = task_graph.schedule_greedily(0)
    for attempt in range(1, MAX_ATTEMPTS):
        scheduled_count = attempt * len(best.tasks)
        is_good_enough = best.state_count < STATES_PER_TASK * scheduled_count
        if is_good_enough or scheduled_count > MAX_SCHEDULED_TASKS or time.perf_counter() > deadline:
            break
        best = min(best, task_graph.schedule_greedily(attempt), key=lambda schedule: schedule.state_count)
    return task_graph.to_variable_order(best)


class _TaskGraph:
    """The tasks of a formula, the number of bits in each task's value, and the dependencies between them."""

    def __init__(self, formula: Formula, check_limits: Callable[[], None]) -> None:
        self._formula, self._check_limits = formula, check_limits
        self._scc_ids = [-1] * len(formula)
        for scc_id, scc in enumerate(formula.sccs):
            for gate in scc:
                self._scc_ids[gate] = scc_id
        # On a cycle, the state also includes which live rows derive one another.
        self._cost_per_bit = 3 if formula.is_cyclic else 1
        self._gates = [gate for scc in formula.sccs for gate in scc]
        # Per node: the id of its task, which is one of the task's nodes.
        self._task_ids = list(range(len(formula)))
        self._inlined_gates = self._inline_gates()
        self._node_depths = self._compute_depths()
        self._merge_choices()
        self._cycle_readers = self._merge_cycle_readers()
        self._build_dependencies()

    def _inline_gates(self) -> set[int]:
        """Merge each AND gate, and each gate that has only leaves as children, into the task of its only parent."""
        formula = self._formula
        kind, children, parents = formula.kind, formula.children, formula.parents
        inlined_gates = set()
        for gate in self._gates:
            if len(parents[gate]) == 1:
                [parent] = parents[gate]
                is_derivation = kind[gate] == AND and kind[parent] != AND
                is_narrow = max(len(children[parent]), len(children[gate])) <= MAX_BUFFERED_CHILDREN
                if is_narrow and (is_derivation or all(kind[child >> 1] == LEAF for child in children[gate])):
                    inlined_gates.add(gate)
        for gate in inlined_gates:
            self._check_limits()
            while self._task_ids[gate] in inlined_gates:
                self._task_ids[gate] = parents[self._task_ids[gate]][0]
        return inlined_gates

    def _compute_depths(self) -> list[int]:
        depth = [0] * len(self._formula)
        for scc in self._formula.sccs:
            self._check_limits()
            max_child_depth = max(depth[child >> 1] for gate in scc for child in self._formula.children[gate])
            for gate in scc:
                depth[gate] = max_child_depth + (gate not in self._inlined_gates)
        return depth

    def _merge_choices(self) -> None:
        """Merge the tasks of equal depth that read one exclusion group, because they are values of one choice."""
        formula, task_ids = self._formula, self._task_ids
        find_root = partial(find_representative, task_ids)
        for leaves in formula.leaves:
            if len(leaves) > 1 and not formula.is_cyclic:
                by_depth: dict[int, int] = {}
                for leaf in leaves:
                    for parent in formula.parents[leaf]:
                        if len(formula.children[parent]) <= MAX_BUFFERED_CHILDREN:
                            task = find_root(parent)
                            task_ids[task] = find_root(by_depth.setdefault(self._node_depths[task], task))
            for leaf in leaves:
                task_ids[leaf] = leaves[0]
        self._task_ids = [find_root(node) for node in range(len(task_ids))]

    def _merge_cycle_readers(self) -> set[int]:
        """Assign each task that reads a cycle to that SCC, so that the cycle's rows need not all be live at once."""
        formula, task_ids = self._formula, self._task_ids
        cycle_gates = {gate for scc in formula.sccs if formula.is_cycle(scc) for gate in scc}
        readers = {
            task_ids[parent]: self._scc_ids[gate]
            for gate in self._gates
            if gate in cycle_gates
            for parent in formula.parents[gate]
            if task_ids[parent] not in cycle_gates
        }
        for gate in self._gates:
            self._scc_ids[gate] = readers.get(task_ids[gate], self._scc_ids[gate])
        return set(readers)

    def _build_dependencies(self) -> None:
        formula, task_ids = self._formula, self._task_ids
        # Per task: the tasks that must precede it, and the tasks that stay live until it is complete.
        self._predecessors: dict[int, set[int]] = {task_ids[gate]: set() for gate in self._gates}
        self._live_inputs: dict[int, set[int]] = {task: set() for task in self._predecessors}
        self._bits = dict.fromkeys(self._predecessors, 0.0)
        for leaves, outcomes in zip(formula.leaves, formula.outcomes, strict=True):
            self._check_limits()
            consumers = {task_ids[parent] for leaf in leaves for parent in formula.parents[leaf]}
            # Two rows of one cycle that share a variable are the ends of an edge, and already keep each other live.
            if len(consumers - self._cycle_readers) > 2 or len({self._scc_ids[task] for task in consumers}) > 1:
                self._predecessors[leaves[0]], self._live_inputs[leaves[0]] = set(), set()
                self._bits[leaves[0]] = math.log2(len(outcomes))
        for gate in self._gates:
            self._check_limits()
            task = task_ids[gate]
            if gate not in self._inlined_gates:
                self._bits[task] = math.log2(2 ** self._bits[task] + 1)
            for child in formula.children[gate]:
                other = task_ids[child >> 1]
                if other == task or other not in self._predecessors:
                    continue
                if self._scc_ids[other] == self._scc_ids[task]:
                    self._live_inputs[other].add(task)
                    self._live_inputs[task].add(other)
                else:
                    self._predecessors[task].add(other)
                    if len(formula.children[gate]) <= MAX_BUFFERED_CHILDREN:
                        self._live_inputs[task].add(other)
        self._live_consumers: dict[int, list[int]] = {task: [] for task in self._predecessors}
        self._successor_counts = dict.fromkeys(self._predecessors, 0)
        for task, predecessors in self._predecessors.items():
            for other in self._live_inputs[task]:
                self._live_consumers[other].append(task)
            for other in predecessors:
                self._successor_counts[other] += 1

    def schedule_greedily(self, attempt: int) -> _TaskSchedule:
        """Return a greedy schedule. Each value of `attempt` breaks ties differently."""
        bits, successor_counts = self._bits, self._successor_counts.copy()
        rng = random.Random(attempt)
        # Per task: the live bits that scheduling it would add.
        added_bits = {task: sum(bits[other] for other in inputs) for task, inputs in self._live_inputs.items()}
        jitter = {task: rng.uniform(-0.6, 0.6) * (attempt > 3) for task in added_bits}
        live: set[int] = set()
        scheduled: dict[int, None] = {}
        queue: list[tuple[bool, float, float, int]] = []
        priorities: dict[int, tuple[bool, float, float, int]] = {}

        def enqueue_task(task: int) -> None:
            if not successor_counts[task] and task not in scheduled:
                # Half of the attempts prefer live tasks to tasks that start a new branch.
                starts_new_branch = attempt & 2 == 0 and task not in live and added_bits[task] > 1e-9
                age = len(scheduled) if attempt & 1 else -len(scheduled)
                tie_break = age - self._node_depths[task] / len(self._node_depths)
                priorities[task] = starts_new_branch, round(added_bits[task] + jitter[task], 6), tie_break, task
                heapq.heappush(queue, priorities[task])

        def update_consumers(task: int) -> None:
            for other in self._live_consumers[task]:
                added_bits[other] -= bits[task]
                enqueue_task(other)

        for task in added_bits:
            enqueue_task(task)
        width, schedule = 0.0, _TaskSchedule([], 0, 0)
        while queue:
            priority = heapq.heappop(queue)
            task = priority[-1]
            if task in scheduled or priority is not priorities[task]:
                continue
            self._check_limits()
            scheduled[task] = None
            if task in live:
                width -= bits[task]
            else:
                update_consumers(task)
            for other in self._live_inputs[task]:
                if other not in live and other not in scheduled:
                    live.add(other)
                    width += bits[other]
                    added_bits[other] -= bits[other]
                    update_consumers(other)
                    enqueue_task(other)
            for other in self._predecessors[task]:
                successor_counts[other] -= 1
                enqueue_task(other)
            schedule.tasks.append(task)
            schedule.state_count += 2 ** min(width * self._cost_per_bit, 500)
            schedule.width = max(schedule.width, width * self._cost_per_bit)
        return schedule

    def to_variable_order(self, schedule: _TaskSchedule) -> VariableOrder:
        """Order the variables by the first gate that reads each of them."""
        formula, scc_ids = self._formula, self._scc_ids
        task_positions = {task: index for index, task in enumerate(reversed(schedule.tasks), 1)}
        node_positions = [task_positions.get(task, 0) for task in self._task_ids]
        # On a cycle, a derivation is ready only after the rows that it reads.
        ready_positions = node_positions.copy()
        for gate in reversed(self._gates):
            self._check_limits()
            if gate in self._inlined_gates:
                child_nodes = (child >> 1 for child in formula.children[gate])
                cycle_positions = [node_positions[node] for node in child_nodes if scc_ids[node] == scc_ids[gate]]
                ready_positions[gate] = max([ready_positions[formula.parents[gate][0]], *cycle_positions])
        gates = sorted(self._gates, key=ready_positions.__getitem__)
        child_nodes = (child >> 1 for gate in gates for child in formula.children[gate])
        variables = dict.fromkeys(formula.value[node] for node in child_nodes if formula.kind[node] == LEAF)
        unused = (v for v in range(len(formula.leaves)) if v not in variables)
        return VariableOrder([*variables, *unused], node_positions, schedule.width, schedule.state_count)
