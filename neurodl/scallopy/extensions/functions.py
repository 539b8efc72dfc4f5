"""`@foreign_function` and `@foreign_predicate`: builds extensions from Python functions with Scallop's annotations."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import Parameter
from types import GenericAlias, NoneType
from typing import Any, get_args, get_origin

from neurodl.errors import UsageError
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import Generic, ParameterType, Signature
from neurodl.library.extensions import CALL_COST, Extension, calls, get_callable_name
from neurodl.library.extensions.signatures import ArgumentFormat, OutputSpec, read_parameters
from neurodl.scallopy.types import TYPES_BY_NAME, create_type_variable, resolve_type
from neurodl.values.types import Type

_EMPTY: Any = Parameter.empty
_VARIADIC = Parameter.VAR_POSITIONAL


class Facts:
    """`Facts[tag type or None, Tuple[...]]` annotates what a foreign predicate yields."""

    __class_getitem__: Any = classmethod(GenericAlias)


def foreign_function(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    arg_types: Sequence[Any] | None = None,
    ret_type: Any = None,
) -> Any:
    """Make an annotated `function` callable from rules as `$name(...)`, once a context has registered it."""
    decorate = partial(Extension, _build_function, {"name": name, "arg_types": arg_types, "ret_type": ret_type})
    return decorate if function is None else decorate(function)


def foreign_predicate(
    function: Callable[..., Any] | None = None,
    *,
    name: str | None = None,
    input_arg_types: Sequence[Any] | None = None,
    output_arg_types: Sequence[Any] | None = None,
    tag_type: Any = _EMPTY,
    type_params: Sequence[Any] | None = None,
) -> Any:
    """Make a generator `function` the predicate `name(inputs..., outputs...)`. Keywords override its annotations."""
    options = {"inputs": input_arg_types, "outputs": output_arg_types, "tag": tag_type}
    decorate = partial(Extension, _build_predicate, {**options, "name": name, "type_params": type_params or ()})
    return decorate if function is None else decorate(function)


def _build_function(
    function: Callable[..., Any], name: str | None, arg_types: Sequence[Any] | None, ret_type: Any
) -> Function:
    name = "$" + get_callable_name(function, name)
    parameters, return_annotation = read_parameters(function, name, TYPES_BY_NAME)
    parameter_types, optional_count, variadic_type = _resolve_inputs(parameters, arg_types, name), 0, None
    forms = _get_argument_forms(parameter_types)
    if arg_types is None:
        optional_count = sum(parameter.default is not _EMPTY for parameter in parameters)
        variadic_type = parameter_types.pop() if parameters and parameters[-1].kind is _VARIADIC else None
    result = _resolve_annotation(return_annotation if ret_type is None else ret_type, f"the result of `{name}`")
    if isinstance(result, Generic) and not (result.name and result in (*parameter_types, variadic_type)):
        raise UsageError(
            f"the result of `{name}` needs an exact type, such as `scallopy.i32`, "
            "or a `scallopy.Generic` that a parameter has too"
        )
    callee = calls.Callee(name, partial(_call_catching, function), forms, False)
    signature = Signature(tuple(parameter_types), result, optional_count, variadic_type)
    kernel, describe_failure = partial(calls.call_function, callee, True), partial(calls.describe_call_failure, callee)
    return Function(name, (signature,), kernel, function.__doc__ or "", CALL_COST, describe_failure=describe_failure)


def _call_catching(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function`. Return an exception as a `CallFailure`, which is a failed operation in the rule."""
    try:
        return function(*arguments)
    except Exception as error:
        return calls.CallFailure(f"it {calls.describe_exception(error)}")


def _build_predicate(
    function: Callable[..., Any],
    name: str | None,
    inputs: Sequence[Any] | None,
    outputs: Sequence[Any] | None,
    tag: Any,
    type_params: Sequence[Any],
) -> Predicate:
    name = get_callable_name(function, name)
    parameters, return_annotation = read_parameters(function, name, TYPES_BY_NAME)
    if inputs is None and parameters and parameters[-1].kind is _VARIADIC:
        raise UsageError(f"`{name}` takes `*{parameters[-1].name}`, so it needs `input_arg_types`")
    annotation_args = get_args(return_annotation) if get_origin(return_annotation) is Facts else ()
    if outputs is None:
        if len(annotation_args) != 2:
            raise UsageError(f"the result of `{name}` needs an annotation such as `Facts[float, Tuple[str]]`")
        row = annotation_args[1]
        is_tuple = (get_origin(row) or row) is tuple
        outputs = get_args(row) if is_tuple else row if isinstance(row, tuple) else (row,)
    tag = next(iter(annotation_args), None) if tag is _EMPTY else tag
    is_tagged = tag is not None and tag is not NoneType
    bound_types = _resolve_inputs(parameters, inputs, name)
    outputs = [Type.F32 if output is float else output for output in outputs]
    free_types = tuple(_resolve_annotation(output, f"an output of `{name}`") for output in outputs)
    bounds = [_resolve_annotation(item, f"a type parameter of `{name}`") for item in type_params]
    generics = [create_type_variable(f"P{index}", bound) for index, bound in enumerate(bounds)]
    callee = calls.Callee(name, partial(_collect_rows, function, is_tagged), _get_argument_forms(bound_types), False)
    return Predicate(
        name,
        tuple(generics[bounds.index(type_)] if type_ in bounds else type_ for type_ in (*bound_types, *free_types)),
        (True,) * len(bound_types) + (False,) * len(free_types),
        partial(calls.call_predicate, callee, OutputSpec(free_types, is_tagged), False),
        function.__doc__ or "",
        tuple(item.name for item in generics),
        CALL_COST,
        uncertain=is_tagged,
        can_fail=True,
    )


def _collect_rows(function: Callable[..., Any], is_tagged: bool, *arguments: Any) -> list[Any] | calls.CallFailure:
    rows = _call_catching(lambda: list(function(*arguments) or ()))
    if isinstance(rows, calls.CallFailure):
        return rows
    if is_tagged:
        return [(_to_probability(row[0]), row[1]) if _is_pair(row) else row for row in rows]
    return [row[1] if _is_pair(row) and row[0] is None else row for row in rows]


def _is_pair(row: Any) -> bool:
    return isinstance(row, tuple) and len(row) == 2


def _to_probability(tag: Any) -> Any:
    return 1.0 if tag is None else float(tag) if hasattr(tag, "__float__") else tag


def _resolve_inputs(parameters: list[Parameter], override: Sequence[Any] | None, name: str) -> list[ParameterType]:
    if override is not None:
        return [_resolve_annotation(item, f"an input of `{name}`") for item in override]
    return [_resolve_annotation(item.annotation, f"parameter `{item.name}` of `{name}`") for item in parameters]


def _resolve_annotation(annotation: Any, description: str) -> ParameterType:
    if annotation is _EMPTY:
        raise UsageError(f"{description} needs a type annotation")
    return resolve_type(annotation, description)


def _get_argument_forms(types: Sequence[ParameterType]) -> tuple[ArgumentFormat, ...]:
    return tuple("torch" if type_ is Type.TENSOR else "objects" for type_ in types)
