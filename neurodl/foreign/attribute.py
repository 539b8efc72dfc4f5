"""Foreign attributes, such as `@gpt`: plugins that turn a declaration into a predicate or a function.

A plugin is a function from a `Declaration` to a list of predicates and functions, registered under the attribute's
name in the entry-point group `neurodl.attributes`. It runs at compile time, so it must load no model and no data.
"""

from typing import Any

from msgspec import Struct

from neurodl.errors import Error, Span
from neurodl.values.types import Type


class Column(Struct, frozen=True):
    name: str | None
    type: Type
    # True if the column is marked `bound`, False if it is marked `free`, and None if it is unmarked.
    bound: bool | None = None
    # The members of an enum, each with its value.
    members: tuple[tuple[str, int], ...] = ()
    # Whether its type is marked `?`.
    nullable: bool = False

    @property
    def type_name(self) -> str:
        return self.type.value + "?" * self.nullable


class Header(Struct, frozen=True):
    """One declared relation or, if it has a `result`, function. A function's name starts with `$`."""

    name: str
    columns: tuple[Column, ...]
    result: Type | None = None


class Declaration(Struct, frozen=True):
    """A `type` item with its attribute's arguments: constants, in lists and tuples as written."""

    attribute: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    headers: tuple[Header, ...]
    span: Span


class Rejected(Error):
    """Raised by a plugin to refuse a declaration. It becomes a diagnostic at the attribute."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.hint = hint
