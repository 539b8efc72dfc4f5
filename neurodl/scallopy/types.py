"""Resolves the types that a script writes, such as `int`, `"u8"` or `scallopy.Number`, to neurodl's types."""

import typing
from datetime import datetime, timedelta
from itertools import count
from types import NoneType, UnionType
from typing import Any

from msgspec import Struct

from neurodl.compiler.checks.resolve.symbol_table import BUILTIN_TYPES
from neurodl.errors import UsageError
from neurodl.foreign.attribute import Column
from neurodl.foreign.signatures import Generic, ParameterType
from neurodl.values.python import get_loaded_class
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, SIGNED, UNSIGNED, Type

TYPE_FAMILIES = {
    "Any": Generic("", ANY),
    "Number": Generic("", NUMBERS),
    "Integer": Generic("", INTEGERS),
    "SignedInteger": Generic("", SIGNED),
    "UnsignedInteger": Generic("", UNSIGNED),
    "Float": Generic("", FLOATS),
}
TYPES_BY_NAME: dict[str, ParameterType] = {**BUILTIN_TYPES, **TYPE_FAMILIES}

_TYPES_BY_CLASS: dict[Any, ParameterType] = {
    int: TYPE_FAMILIES["Integer"],
    float: TYPE_FAMILIES["Float"],
    bool: Type.BOOL,
    str: Type.STRING,
    datetime: Type.DATETIME,
    timedelta: Type.DURATION,
    Any: TYPE_FAMILIES["Any"],
}
_generic_ids = count(1)


class DeclaredType(Struct, frozen=True):
    """A type as a foreign attribute sees it, with the predicates `is_string()`, `is_usize()` and so on."""

    type: Type

    def name(self) -> str:
        return self.type.value

    __str__ = name

    def __getattr__(self, method: str) -> Any:
        for type_ in Type:
            if method == f"is_{type_.value.lower()}":
                return lambda: self.type is type_
        raise AttributeError(f"a type has no `{method}`")


def create_generic(family: Any = Any) -> Generic:
    """Return a new type variable over `family`, which has the same type at each use in a signature."""
    return create_type_variable(f"T{next(_generic_ids)}", resolve_type(family, "the family of a `Generic`"))


def create_type_variable(name: str, bound: ParameterType) -> Generic:
    return Generic(name, bound.allowed_types if isinstance(bound, Generic) else frozenset({bound}))


def resolve_type(annotation: Any, description: str) -> ParameterType:
    if isinstance(annotation, Type | Generic):
        return annotation
    if isinstance(annotation, DeclaredType):
        return annotation.type
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str) and annotation in TYPES_BY_NAME:
        return TYPES_BY_NAME[annotation]
    if annotation is get_loaded_class("torch", "Tensor"):
        return Type.TENSOR
    if isinstance(annotation, type) and annotation in _TYPES_BY_CLASS:
        return _TYPES_BY_CLASS[annotation]
    if typing.get_origin(annotation) in (typing.Union, UnionType):
        members = [member for member in typing.get_args(annotation) if member is not NoneType]
        if len(members) == 1:
            return resolve_type(members[0], description)
    raise UsageError(
        f"{description} is {annotation!r}, which is not a type such as int, float, str, bool or `scallopy.usize`"
    )


def format_column_type(annotation: Any, description: str) -> str:
    """Return the type's name for a declaration. A string is not checked here, since the program may define it."""
    if isinstance(annotation, str):
        return annotation
    if isinstance(annotation, Column):
        return annotation.type_name
    if len(members := typing.get_args(annotation)) == 2 and NoneType in members:
        return format_column_type(members[members[0] is NoneType], description) + "?"
    if annotation is int or annotation is float:
        return "i32" if annotation is int else "f32"
    if isinstance(resolved := resolve_type(annotation, description), Generic):
        raise UsageError(f"{description} must be a single type, not a type family")
    return resolved.value
