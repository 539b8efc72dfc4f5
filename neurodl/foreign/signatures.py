"""Type signatures of functions and predicates, and the call site that their kernels receive."""

from pathlib import Path

from msgspec import Struct

from neurodl.errors import Span
from neurodl.runtime.execution import Execution
from neurodl.values.types import Type


class Generic(Struct, frozen=True):
    """A type variable. Occurrences of one `name` in a call have the same type; unnamed ones are independent."""

    name: str
    allowed_types: frozenset[Type]


type ParameterType = Type | Generic


class Signature(Struct, frozen=True):
    parameters: tuple[ParameterType, ...]
    result: ParameterType
    # The number of trailing parameters that may be omitted.
    optional: int = 0
    # The type of the variadic arguments, if any.
    rest: ParameterType | None = None


class CallSite(Struct, frozen=True):
    """One call of a function or predicate in a running program."""

    run: Execution
    # For a function, the argument types followed by the result type. For a predicate, the column types.
    types: tuple[Type, ...]
    span: Span

    @property
    def directory(self) -> Path:
        """The directory of the source file that contains the call."""
        return Path(self.span.source.name).parent
