"""Python functions that rules can call: `@neurodl.function` and `@neurodl.predicate`."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from typing import Any

from neurodl.errors import UsageError
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.library.extensions.calls import Callee, call_function, call_predicate, describe_call_failure
from neurodl.library.extensions.signatures import read_function_signature, read_predicate_signature

# Positive, so that a call runs after its rule's joins and filters and on one thread, but far below a model's cost.
CALL_COST = 1e-5


class DecoratedFunction:
    """A picklable wrapper that forwards calls to `callback`. `arguments` are those of the subclass's constructor."""

    __wrapped__: Callable[..., Any]

    def __init__(self, callback: Callable[..., Any], *arguments: Any) -> None:
        if not callable(callback):
            raise UsageError(f"an extension must be a function, not {callback!r}; its options are keywords")
        update_wrapper(self, callback, updated=())
        self._arguments = arguments

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.__wrapped__(*arguments, **keywords)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # After decoration the global name refers to this wrapper, so the function cannot be pickled by name.
        name = getattr(self, "__qualname__", "")
        is_global = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_global else (type(self), self._arguments)


class Extension(DecoratedFunction):
    """A decorated function, with the `definition` that the compiler uses for it."""

    def __init__(
        self, define: Callable[..., Function | Predicate], options: dict[str, Any], callback: Callable[..., Any]
    ) -> None:
        super().__init__(callback, define, options, callback)
        self.definition = define(callback, **options)


def function(callback: Callable[..., Any] | None = None, /, *, name: str | None = None, batch: bool = False) -> Any:
    """Make an annotated function callable from rules as `$name(...)`.

    With `batch`, it takes one list or array per parameter, and returns one result per row.
    """
    decorate = partial(Extension, _define_function, {"name": name, "batch": batch})
    return decorate if callback is None else decorate(callback)


def predicate(
    callback: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    batch: bool = False,
    exclusive: bool = False,
) -> Any:
    """Make an annotated generator a predicate `name(inputs..., outputs...)`.

    It yields tuples, or pairs of a probability and a tuple. With `exclusive`, the answers to one input are
    mutually exclusive. With `batch`, it takes one list or array per parameter, and returns each row's answers.
    """
    decorate = partial(Extension, _define_predicate, {"name": name, "batch": batch, "exclusive": exclusive})
    return decorate if callback is None else decorate(callback)


def resolve_extensions(objects: Iterable[object]) -> list[Function | Predicate]:
    """Validate the `extensions` argument of a program, and return its definitions."""
    definitions: dict[str, Function | Predicate] = {}
    if not isinstance(objects, Iterable) or isinstance(objects, str):
        raise UsageError("`extensions` must be a list of decorated functions")
    for item in objects:
        definition = item.definition if isinstance(item, Extension) else item
        if not isinstance(definition, Function | Predicate):
            hint = "decorate it with `@neurodl.function` or `@neurodl.predicate`"
            raise UsageError(f"{getattr(item, '__name__', item)!r} is not an extension: {hint}")
        if definitions.setdefault(definition.name, definition) is not definition:
            raise UsageError(f"two extensions are named `{definition.name}`")
    return list(definitions.values())


def get_callable_name(callback: Callable[..., Any], explicit_name: str | None) -> str:
    name = getattr(callback, "__name__", "") if explicit_name is None else explicit_name
    if not isinstance(name, str) or not re.fullmatch(r"\$?[A-Za-z][A-Za-z0-9_]*", name):
        hint = "give it a `name=` of letters, digits and `_` that starts with a letter"
        raise UsageError(f"a rule cannot call {name or callback!r}: {hint}")
    return name.removeprefix("$")


def _define_function(callback: Callable[..., Any], name: str | None, batch: bool) -> Function:
    name = "$" + get_callable_name(callback, name)
    signature, formats, may_fail = read_function_signature(callback, name, batch)
    callee = Callee(name, callback, formats, batch)
    kernel, describe_failure = partial(call_function, callee, may_fail), partial(describe_call_failure, callee)
    return Function(name, (signature,), kernel, callback.__doc__ or "", CALL_COST, describe_failure=describe_failure)


def _define_predicate(callback: Callable[..., Any], name: str | None, batch: bool, exclusive: bool) -> Predicate:
    name = get_callable_name(callback, name)
    inputs, formats, outputs = read_predicate_signature(callback, name, batch)
    if exclusive and not outputs.is_weighted:
        raise UsageError(f"`{name}` is exclusive, so it must yield pairs of a probability and a tuple")
    columns, bound = (*inputs, *outputs.types), (True,) * len(inputs) + (False,) * len(outputs.types)
    kernel = partial(call_predicate, Callee(name, callback, formats, batch), outputs, exclusive)
    doc = callback.__doc__ or ""
    nullable = tuple(len(inputs) + index for index in outputs.nullable_indices)
    return Predicate(
        name, columns, bound, kernel, doc, cost=CALL_COST, uncertain=outputs.is_weighted, nullable_indices=nullable
    )
