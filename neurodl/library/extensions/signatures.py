"""Derives an extension's signature from its Python type annotations."""

import inspect
from annotationlib import Format, ForwardRef
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, timedelta
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from msgspec import Struct

from neurodl.errors import UsageError
from neurodl.foreign.signatures import Generic, ParameterType, Signature
from neurodl.library.extensions.type_hints import AnnotationScope
from neurodl.values.python import Duration, get_loaded_class, infer_value_type
from neurodl.values.tensor import Tensor
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, Type

# How arguments are passed: as Python objects, as one array per batch, or each tensor as a library's own object.
type ArgumentFormat = Literal["objects", "column", "numpy", "torch", "pil"]

_TYPES_BY_CLASS: dict[object, ParameterType] = {
    int: Generic("", INTEGERS),
    float: Generic("", FLOATS),
    bool: Type.BOOL,
    np.bool_: Type.BOOL,
    str: Type.STRING,
    date: Type.DATETIME,
    datetime: Type.DATETIME,
    timedelta: Type.DURATION,
    Duration: Type.DURATION,
    Any: Generic("", ANY),
    object: Generic("", ANY),
}


class OutputSpec(Struct, frozen=True):
    """The form of a predicate's answers to one input."""

    types: tuple[ParameterType, ...]
    # Whether each answer is a pair of a probability and a tuple.
    is_weighted: bool = False
    # Whether it returns a bool in place of answers.
    is_boolean: bool = False
    # The indices in `types` whose annotation allows None, which is a null.
    nullable_indices: tuple[int, ...] = ()


def read_function_signature(
    callback: Callable[..., Any], name: str, batch: bool
) -> tuple[Signature, tuple[ArgumentFormat, ...], bool]:
    """Return the signature, the format of each parameter, and whether the result may be None."""
    parameters, return_annotation = read_parameters(callback, name)
    types, formats = _resolve_inputs(parameters, name, batch)
    rest = types.pop() if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL else None
    optional = sum(parameter.default is not parameter.empty for parameter in parameters)
    result, _ = _resolve_type(return_annotation, f"the result of `{name}`", batch)
    may_fail = NoneType in _get_union_members(_get_element_type(return_annotation) if batch else return_annotation)
    return Signature(tuple(types), result, optional, rest), formats, may_fail


def read_predicate_signature(
    callback: Callable[..., Any], name: str, batch: bool
) -> tuple[list[ParameterType], tuple[ArgumentFormat, ...], OutputSpec]:
    parameters, return_annotation = read_parameters(callback, name)
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        raise UsageError(f"`{name}` cannot take `*{parameters[-1].name}`: a predicate has fixed columns")
    inputs, formats = _resolve_inputs(parameters, name, batch)
    answers = _get_element_type(return_annotation) if batch else return_annotation
    if answers is bool:
        return inputs, formats, OutputSpec((), is_boolean=True)
    answer = _get_element_type(answers)
    if answer is answers:
        example = "list[list[tuple[str, int]]]" if batch else "Iterator[tuple[str, int]]"
        raise UsageError(f"the result of `{name}` needs an annotation such as `{example}`")
    fields = _get_field_types(answer)
    is_weighted = len(fields) == 2 and fields[0] is float and get_origin(fields[1]) is tuple
    fields = _get_field_types(fields[1]) if is_weighted else fields
    types = tuple(_resolve_type(field, f"an output of `{name}`")[0] for field in fields)
    nullable_indices = tuple(index for index, field in enumerate(fields) if NoneType in _get_union_members(field))
    return inputs, formats, OutputSpec(types, is_weighted, nullable_indices=nullable_indices)


def read_parameters(
    callback: Callable[..., Any], name: str, names: Mapping[str, Any] | None = None
) -> tuple[list[inspect.Parameter], Any]:
    """Return the positional parameters and the return annotation, evaluated with the extra `names` in scope."""
    function = _unwrap_callable(callback)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"`{name}` cannot be async; with `batch=True` it can start an event loop of its own")
    try:
        signature = inspect.signature(callback, annotation_format=Format.FORWARDREF)
        positional = [item for item in signature.parameters.values() if item.kind < item.KEYWORD_ONLY]
        scope = AnnotationScope(function, {**(names or {}), **_find_enclosing_locals(function)})
        parameters = [item.replace(annotation=scope.resolve_annotation(item.annotation)) for item in positional]
        return_annotation = scope.resolve_annotation(signature.return_annotation)
    except Exception as error:
        raise UsageError(f"cannot read the annotations of `{name}`: {error}") from error
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty:
            raise UsageError(f"`{name}` needs a default for `{parameter.name}`: rules pass no keywords")
    return parameters, return_annotation


def _unwrap_callable(callback: Any) -> Any:
    """Return the function behind a decorator, a partial or a callable object."""
    callback = inspect.unwrap(callback)
    if isinstance(callback, partial):
        return _unwrap_callable(callback.func)
    return callback if inspect.isroutine(callback) else inspect.unwrap(callback.__call__)


def _find_enclosing_locals(function: Any) -> Mapping[str, Any]:
    """Return the locals of the running function that defines `function`, which a string annotation may name."""
    frame, function_code = inspect.currentframe(), getattr(function, "__code__", None)
    while frame and not any(constant is function_code for constant in frame.f_code.co_consts if constant is not None):
        frame = frame.f_back
    return frame.f_locals if frame and frame.f_locals is not frame.f_globals else {}


def _resolve_inputs(
    parameters: list[inspect.Parameter], name: str, batch: bool
) -> tuple[list[ParameterType], tuple[ArgumentFormat, ...]]:
    if batch and not parameters:
        raise UsageError(f"`{name}` has no parameters, so it cannot take a batch")
    resolved = [_resolve_type(item.annotation, f"parameter `{item.name}` of `{name}`", batch) for item in parameters]
    return [type_ for type_, _ in resolved], tuple(format_ for _, format_ in resolved)


def _resolve_type(annotation: Any, context: str, batch: bool = False) -> tuple[ParameterType, ArgumentFormat]:
    if annotation is inspect.Parameter.empty:
        raise UsageError(f"{context} needs a type annotation")
    if isinstance(annotation, ForwardRef):
        raise UsageError(f"{context} is annotated `{annotation.__forward_arg__}`, which has an undefined name")
    if batch and _get_class(annotation) is np.ndarray:
        # `NDArray[np.float32]` is `ndarray[shape, dtype[np.float32]]`.
        scalars = get_args(get_args(annotation)[-1]) if get_args(annotation) else ()
        return _resolve_type(scalars[0], context)[0] if scalars else Generic("N", NUMBERS), "column"
    members = _get_union_members(_get_element_type(annotation) if batch else annotation)
    match [member for member in members if member is not NoneType]:
        case [single] if resolved := _resolve_union_member(single):
            return resolved
        case [first, second] if {first, second} == {timedelta, Duration}:
            return Type.DURATION, "objects"
        case [first, second] if {first, second} == {int, float}:
            return Generic("N", NUMBERS), "objects"
    raise UsageError(
        f"{context} is annotated `{inspect.formatannotation(annotation)}`, which is not a type of the language; "
        "use int, float, bool, str, datetime, timedelta, np.ndarray or a form such as `Annotated[int, 'u64']`"
    )


def _resolve_union_member(annotation: Any) -> tuple[ParameterType, ArgumentFormat] | None:
    if get_origin(annotation) is Annotated:
        base, *metadata = get_args(annotation)
        named_types = [type_ for type_ in Type if type_.value in metadata]
        resolved = _resolve_union_member(base)
        return (named_types[0], resolved[1]) if named_types and resolved else resolved
    class_ = _get_class(annotation)
    if class_ is None:
        return None
    if class_ in _TYPES_BY_CLASS:
        return _TYPES_BY_CLASS[class_], "objects"
    if class_ in np.sctypeDict.values() and (type_ := infer_value_type(np.zeros(1, class_)[0])) in NUMBERS and type_:
        return type_, "objects"
    tensor_formats: dict[Any, ArgumentFormat] = {
        Tensor: "objects",
        np.ndarray: "numpy",
        get_loaded_class("torch", "Tensor"): "torch",
        get_loaded_class("PIL.Image", "Image"): "pil",
    }
    return next(((Type.TENSOR, format_) for base, format_ in tensor_formats.items() if issubclass(class_, base)), None)


def _get_class(annotation: Any) -> type | None:
    class_ = get_origin(annotation) or annotation
    return class_ if isinstance(class_, type) else None


def _get_union_members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _get_element_type(annotation: Any) -> Any:
    """Return the `T` of an iterable type such as `list[T]`, and any other `annotation` unchanged."""
    class_, arguments = _get_class(annotation), get_args(annotation)
    if class_ is None or not arguments or not issubclass(class_, Iterable) or class_ is np.ndarray:
        return annotation
    return annotation if class_ is tuple and arguments[-1] is not ... else arguments[0]


def _get_field_types(answer: Any) -> tuple[Any, ...]:
    """Return the element types of a tuple type. Any other type counts as a tuple of one."""
    return get_args(answer) if get_origin(answer) is tuple else (answer,)
