"""The interface of functions and operators: their signatures, their properties, and a vectorised kernel."""

from collections.abc import Callable
from enum import Enum, auto

import numpy as np
from msgspec import Struct

from neurodl.columns.table import Table
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.runtime.execution import Execution

# The results, and a mask of the rows that succeeded (None if all did). A failed row's value is arbitrary.
type KernelResult = tuple[np.ndarray, np.ndarray | None]


class FailureKind(Enum):
    # A search without a match. It rejects the row like a false test.
    NO_MATCH = auto()
    # Stops the run if a negation or an aggregate depends on the result, and is a warning otherwise.
    ARITHMETIC = auto()
    # These two always stop the run.
    TEXT_CAST = auto()
    OVERFLOW = auto()


class ArgumentCheck(Struct, frozen=True):
    """Validates the `arguments` that configure a call, such as a pattern or a unit.

    An invalid constant is a compile error. An invalid computed value is an arithmetic failure of its row.
    """

    arguments: slice
    # Maps the constants of `arguments` to the reason why they are invalid, or to None.
    get_error: Callable[..., str | None]

    def describe_failure(self, call_site: CallSite, *row: np.ndarray) -> str | None:
        constants = list(map(call_site.run.dictionary.to_constants, row, call_site.types))
        return self.get_error(*(constant for (constant,) in constants[self.arguments]))


class Function(Struct, frozen=True, eq=False):
    """`kernel(call_site, *arguments)` maps arrays of values to a `KernelResult`.

    Each argument, and the result, has either one value per row or a single value for all rows. There is at least one
    row. An integer result is exact even outside its type's range. A kernel must not modify its arguments, and must
    be thread-safe unless `cost` is positive.
    """

    # The name in source text, such as `$abs`, `+` or `as`.
    name: str
    signatures: tuple[Signature, ...]
    kernel: Callable[..., KernelResult]
    doc: str = ""
    # The estimated seconds per row; 0 for array arithmetic. Costly operations run last, cheapest first.
    cost: float = 0.0
    # The variants whose entities it may create.
    creates: frozenset[str] = frozenset()
    # The relation (arguments..., String) under which the kernel records failed calls in `RejectedRows`.
    on_error: str | None = None
    # `describe_failure(call_site, *arguments)` takes the values of one failed row, and returns the cause of an
    # arithmetic failure, or None if the row is merely rejected.
    describe_failure: Callable[..., str | None] | None = None
    # How its failures are classified. `is_partial` and `describe_failure` imply ARITHMETIC.
    failure_kind: FailureKind = FailureKind.NO_MATCH
    # Whether some operands within their types' ranges cause an arithmetic failure, as in `$log(0.0)`.
    is_partial: bool = False
    # Whether it succeeds on all operands within their types' ranges.
    never_fails: bool = False
    # Whether it is cheap, never raises and has no side effect, so that it may run on rows that a join would reject.
    can_speculate: bool = False
    # Whether a call does more than return a value, so that early stopping must not skip it.
    has_side_effects: bool = False
    argument_check: ArgumentCheck | None = None


class RejectedRows(dict[str, list[Table]]):
    """An execution service that holds the rows recorded so far for each `on_error` relation."""

    def __init__(self, execution: Execution) -> None:
        super().__init__()
