"""The interface of provenances: vectorised algebras over tags, which are 1-D arrays of any dtype."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized

import numpy as np
from msgspec import Struct

from neurodl.runtime.execution import Execution


class TagReport(Struct, eq=False):
    """The user-facing values of tags, one per row."""

    # False for an impossible row, which is omitted from the output.
    present: np.ndarray
    # Probabilities, costs, bools or proofs. NaN where only bounds are known.
    values: np.ndarray
    # A guaranteed interval where `values` is NaN, and a confidence interval elsewhere. None if no row has either.
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    # A mask of the rows that have an interval only because of `set_event_bounds`. None if there are none.
    from_event_bounds: np.ndarray | None = None


class Provenance(ABC):
    """The operations on tags. An instance serves one execution, on one thread. Certain rows have no tags."""

    name: str
    # What `TagReport.values` holds: "probability", "cost", "bool" or "proofs". None if tags are ignored.
    report_kind: str | None = "probability"
    # If false, a negated atom removes every row that it matches, and aggregators treat their input as present.
    supports_negation = True
    # Whether conjunction distributes over disjunction, so that rows may be merged in the middle of a rule.
    distributive = True
    # Whether a repeated derivation counts once. If not, tags depend on the round in which each row is derived.
    idempotent = True
    # Whether the weights must be a distribution over worlds, so that no exclusion group may sum to more than 1.
    possible_worlds = False
    # Whether `a or b` always has the same tag as `a or (b and not a)`, so that one branch of a rule may guard another.
    has_exact_negation = False
    # Whether an event of weight 0 derives nothing. Under other provenances it may be free, or have a gradient.
    drops_zero_weights = False

    def __init__(self, execution: Execution) -> None:
        self.execution = execution

    @abstractmethod
    def create_events(self, weights: np.ndarray, groups: np.ndarray | None = None) -> np.ndarray:
        """Return tags for new events with the float64 `weights`.

        `groups` holds ascending exclusion group ids from 0; if it is None, the events are independent. The caller
        has checked that probabilities lie in [0, 1].
        """

    def name_events(self, tags: np.ndarray, names: Callable[[], np.ndarray]) -> None:  # noqa: B027
        """Receive a function that returns a uint64 content hash of each event, to break ties or seed sampling."""

    def set_event_bounds(self, tags: np.ndarray, bounds: np.ndarray, origin: str) -> None:
        """Declare that the weights of the new events `tags`, which form whole exclusion groups, are estimates.

        Each row of `bounds` is (lower, upper, unassigned), where `unassigned` is 1 minus the sum of the lower
        bounds of all the group's outcomes, including the outcome that no member holds.
        """
        self.execution.progress.warn_once(
            f"warning: the model gives only bounds on some probabilities of {origin}, and the provenance "
            f"`{self.name}` uses estimates for them; `exact` reports intervals"
        )

    @abstractmethod
    def create_true_tags(self, count: int) -> np.ndarray:
        """Return `count` tags that are true in every world."""

    @abstractmethod
    def conjoin_tags(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        """Return the elementwise conjunction of two or more arrays of tags."""

    @abstractmethod
    def disjoin_groups(self, tags: np.ndarray, groups: np.ndarray, count: int) -> np.ndarray:
        """Return the disjunction of the `tags` in each of `count` groups. That of an empty group is false."""

    def negate_tags(self, tags: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    @abstractmethod
    def create_recursive_tags(self, count: int) -> np.ndarray:
        """Return tags for new rows of a recursive relation. They are false until `add_derivations` updates them."""

    @abstractmethod
    def add_derivations(self, stored: np.ndarray, rows: np.ndarray, derived: np.ndarray) -> np.ndarray:
        """Add each `derived[i]` to the recursive tag `stored[rows[i]]`. `rows` may contain duplicates.

        Return the distinct rows whose tags changed, so that their consequences must be derived again.
        """

    def sum_subsets(
        self, tags: np.ndarray, amounts: np.ndarray, groups: np.ndarray, count: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Return every subset sum of each group's `amounts`, as (groups, totals, tags).

        Return None if this provenance has no better method than folding with conjunction and disjunction.
        """
        return None

    def get_relative_probabilities(self, tags: np.ndarray) -> np.ndarray | None:
        """Return numbers proportional to the probabilities of `tags`, which underflow a float. None if unknown."""
        return None

    def get_viable_mask(self, tags: np.ndarray) -> np.ndarray | None:
        """Return a mask that excludes the tags that a cheap test shows to be false, or None to keep all."""
        return None

    def get_possible_mask(self, tags: np.ndarray) -> np.ndarray | None:
        """Like `get_viable_mask`, but may be expensive and requires complete relations. It precedes model calls."""
        return self.get_viable_mask(tags)

    def get_priorities(self, stored: np.ndarray) -> np.ndarray:
        """Return a scheduling priority for each recursive tag in `stored`. Higher priorities are processed first."""
        return np.zeros(len(stored))

    def share_tags(self, earlier: Sized | None) -> Sized | None:
        """Return the state that this execution's tags refer to, or None if they cannot outlive the execution.

        It is called before any tag is created. `earlier` is its result in a previous execution, whose tags then
        remain valid in this one. Evidence is not shared.
        """
        return None

    def add_evidence(self, tags: np.ndarray, text: str) -> None:
        """Condition all later results on the single tag in `tags`, whose source text is `text`."""
        raise NotImplementedError

    @abstractmethod
    def report_tags(self, tags: np.ndarray) -> TagReport:
        """Return the values of `tags`, which belong to complete relations, conditioned on the evidence."""
