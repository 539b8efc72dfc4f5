"""`ApproximationLog`: the answers that a predicate's named model did not give, which `why` and `--stats` mark."""

from collections.abc import Callable
from typing import Any

from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.stats import ModelStats

# Maps the bound constants of an input to a sentence on the source of its answer, or to None if it is no approximation.
type ReasonLookup = Callable[[tuple[Any, ...]], str | None]


class ApproximationLog:
    """An execution service. `why` first evaluates the whole program, and then requests the same inputs again.

    A predicate that records answers here must therefore repeat its first answer to an input throughout the execution.
    """

    def __init__(self, execution: Execution) -> None:
        self._stats = execution.stats
        self._lookups: dict[str, list[ReasonLookup]] = {}

    def record_answers(self, predicate_name: str, input_count: int, find_reason: ReasonLookup) -> None:
        """Record that `input_count` new inputs, those for which `find_reason` is not None, got approximate answers."""
        self._stats.models.setdefault(predicate_name, ModelStats()).approximated += input_count
        self._lookups.setdefault(predicate_name, []).append(find_reason)

    def find_reason(self, predicate_name: str, inputs: tuple[Any, ...]) -> str | None:
        return next(filter(None, (lookup(inputs) for lookup in self._lookups.get(predicate_name, ()))), None)
