"""English descriptions of type sets and signatures, and conversion hints, for type errors."""

from neurodl.diagnostics.report import format_count, format_list
from neurodl.foreign.signatures import ParameterType, Signature
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, SIGNED, TEXTS, UNSIGNED, Type

type TypeSet = frozenset[Type]

SINGLETONS = {type_: frozenset({type_}) for type_ in Type}
_TIME_TYPES = frozenset({Type.DATETIME, Type.DURATION})
_TYPE_SET_NAMES = {
    ANY: "any type",
    ANY - {Type.TENSOR}: "anything but a Tensor",
    NUMBERS: "a number",
    NUMBERS | {Type.BOOL}: "a number or a bool",
    INTEGERS: "an integer",
    SIGNED: "a signed integer",
    UNSIGNED: "an unsigned integer",
    FLOATS: "a float",
    SIGNED | FLOATS: "a signed number",
}


def get_allowed_types(parameter: ParameterType) -> TypeSet:
    return SINGLETONS[parameter] if isinstance(parameter, Type) else parameter.allowed_types


def describe_types(types: TypeSet) -> str:
    if types in _TYPE_SET_NAMES:
        return _TYPE_SET_NAMES[types]
    numbers = types & NUMBERS if types & NUMBERS in _TYPE_SET_NAMES else frozenset()
    others = [f"`{type_}`" for type_ in Type if type_ in types - numbers]
    return format_list([_TYPE_SET_NAMES[numbers], *others] if numbers else others, "or")


def describe_arity(signature: Signature) -> str:
    min_count, max_count = len(signature.parameters) - signature.optional, len(signature.parameters)
    if signature.rest:
        return f"at least {format_count(min_count, 'argument')}"
    return f"{min_count} to {max_count} arguments" if signature.optional else format_count(max_count, "argument")


def describe_signature(signature: Signature) -> str:
    parameters = (*signature.parameters, *filter(None, [signature.rest]))
    descriptions = []
    for index, parameter in enumerate(parameters):
        is_repeated = not isinstance(parameter, Type) and parameter.name and parameter in parameters[:index]
        descriptions.append("the same type" if is_repeated else describe_types(get_allowed_types(parameter)))
    return f"({', '.join(descriptions)}{'...' if signature.rest else ''})"


def get_mismatch_hint(expected: TypeSet, actual: TypeSet) -> str:
    union = expected | actual
    is_convertible = union <= NUMBERS or (union & _TIME_TYPES and Type.STRING in union)
    return get_conversion_hint([expected, actual]) if is_convertible else "each column and each variable has one type"


def get_conversion_hint(operand_types: list[TypeSet], operation: str = "") -> str:
    """Suggest how to get operands that `operation` accepts. No cast converts to a time, or from one to a number."""
    is_time = [types <= _TIME_TYPES for types in operand_types]
    if operation in ("<", "<=", ">", ">=") and all(types <= TEXTS for types in operand_types):
        return "text is ordered as two Strings or two chars; cast with `as String`"
    if is_time and all(is_time):
        return 'a time is not a number: compare it with another time, as in `end - start > d"30 days"`'
    if any(is_time) or operation.startswith("$datetime_"):
        return 'write a DateTime as t"2029-11-02" and a Duration as d"3 days", or declare the column as one'
    return "nothing is converted implicitly; cast with `as`"
