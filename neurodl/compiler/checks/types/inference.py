"""Whole-program type inference: union-find over sets of allowed types, with a worklist of overloaded calls.

Unifying two type variables intersects their sets. A call is resolved again whenever the set of an operand shrinks,
until one signature remains.
"""

from collections.abc import Sequence

from msgspec import Struct

from neurodl.compiler.checks.types import descriptions
from neurodl.compiler.checks.types.descriptions import SINGLETONS, TypeSet, describe_types, get_allowed_types
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.diagnostics.report import format_list
from neurodl.errors import Span
from neurodl.foreign.function import Function
from neurodl.foreign.signatures import ParameterType, Signature
from neurodl.values.types import ANY, FLOATS, INTEGERS, NUMBERS, Type

_DEFAULT_ORDER = (Type.I32, Type.F64, Type.USIZE, Type.STRING, *Type)


class TypeVariable:
    """The type of a column, a variable or an expression: a union-find node, whose root has the current state."""

    __slots__ = ("allowed_types", "calls", "enum", "origin", "parent")

    def __init__(self, types: Type | TypeSet = ANY, origin: Span | None = None, enum: str | None = None) -> None:
        self.allowed_types = types if isinstance(types, frozenset) else SINGLETONS[types]
        # The source text that last restricted `allowed_types`.
        self.origin = origin
        # The enum of all its values, so that output can show their names. None if unknown, and "" if there is none.
        self.enum = "" if enum is None and len(self.allowed_types) == 1 else enum
        self.parent: TypeVariable | None = None
        self.calls: list[_OverloadedCall] = []

    def find_root(self) -> TypeVariable:
        node = self
        while (parent := node.parent) is not None:
            if parent.parent is not None:
                node.parent = parent.parent
            node = parent
        return node

    @property
    def types(self) -> TypeSet:
        return self.find_root().allowed_types

    @property
    def type(self) -> Type:
        """The inferred type, or the default one if several are allowed."""
        types = self.types
        return next(type_ for type_ in (types if len(types) == 1 else _DEFAULT_ORDER) if type_ in types)


class _OverloadedCall(Struct, eq=False):
    """`type_vars`, and each signature in `candidates`, list the arguments and then the result."""

    function: Function
    candidates: list[tuple[ParameterType, ...]]
    type_vars: Sequence[TypeVariable]
    span: Span


class TypeInference:
    def __init__(self, report: DiagnosticReport) -> None:
        self.report = report
        self._overloaded_calls: list[_OverloadedCall] = []
        self._worklist: list[_OverloadedCall] = []
        # The operand and the result of each mean whose result type is undecided.
        self._means: list[tuple[TypeVariable, TypeVariable, Span]] = []

    def restrict_types(self, type_var: TypeVariable, types: TypeSet, span: Span | None) -> bool:
        """Intersect the allowed types with `types`. If that would leave none, change nothing and return False."""
        root = type_var.find_root()
        if root.allowed_types <= types:
            return True
        if not (common := root.allowed_types & types):
            return False
        root.allowed_types, root.origin = common, span
        self._worklist += root.calls
        return True

    def unify(self, expected: TypeVariable | Type | TypeSet, actual: TypeVariable, span: Span, context: str) -> None:
        """Unify, or report a mismatch. `actual` is the type of the text at `span`; `context` describes `expected`."""
        expected = expected.find_root() if isinstance(expected, TypeVariable) else TypeVariable(expected)
        if self._merge_roots(expected, actual := actual.find_root()):
            return
        origins = [root for root in (expected, actual) if root.origin and root.origin != span]
        self.report.add(
            codes.TYPE_MISMATCH,
            span,
            context=context,
            expected=describe_types(expected.types),
            actual=describe_types(actual.types),
            notes=[f"{describe_types(root.types)} comes from {root.origin}" for root in origins],
            hint=descriptions.get_mismatch_hint(expected.types, actual.types),
        )

    def infer_call(self, function: Function, args: Sequence[TypeVariable], span: Span) -> TypeVariable:
        """Constrain `args` by the signatures of `function`, and return the type of its result."""
        result = TypeVariable(enum="")
        candidates = list(filter(None, (_expand_signature(signature, len(args)) for signature in function.signatures)))
        if not candidates:
            expected = descriptions.describe_arity(function.signatures[0])
            self.report.add(codes.WRONG_ARITY, span, name=function.name, expected=expected, actual=len(args))
            return result
        call = _OverloadedCall(function, candidates, [*args, result], span)
        self._resolve_overload(call)
        if call.candidates:
            self._overloaded_calls.append(call)
            for type_var in call.type_vars:
                type_var.find_root().calls.append(call)
        return result

    def add_mean(self, operand: TypeVariable, span: Span) -> TypeVariable:
        """Return the type of the mean of `operand`."""
        self._means.append((operand, result := TypeVariable(NUMBERS, span, enum=""), span))
        return result

    def is_mean(self, type_var: TypeVariable) -> bool:
        """Return whether `type_var` is the type of a mean of integers that can still be an f64."""
        root = type_var.find_root()
        return Type.F64 in root.allowed_types and any(result.find_root() is root for _, result, _ in self._means)

    def propagate_constraints(self) -> None:
        """Run the worklist to a fixpoint, without applying any default."""
        while self._worklist or self._unify_means():
            if self._worklist and (call := self._worklist.pop()).candidates:
                self._resolve_overload(call)

    def apply_defaults(self) -> None:
        """Make each undecided mean an f64, and give each ambiguous call its first remaining signature."""
        self.propagate_constraints()
        means, self._means = self._means, []
        for _, result, span in means:
            self.restrict_types(result, SINGLETONS[Type.F64], span)
            self.propagate_constraints()
        for call in self._overloaded_calls:
            self.propagate_constraints()
            if call.candidates:
                del call.candidates[1:]
                self._resolve_overload(call)

    def _unify_means(self) -> bool:
        """Give a mean the type of its operand if that is a float, or if the mean's required type allows it.

        Return whether any mean was unified.
        """
        means, self._means = self._means, []
        for operand, result, span in means:
            is_required = result.types <= FLOATS or result.types <= INTEGERS
            if operand.types <= FLOATS or (is_required and operand.types & result.types):
                self.unify(result, operand, span, "the result of this mean")
            else:
                self._means.append((operand, result, span))
        return len(self._means) < len(means)

    def _resolve_overload(self, call: _OverloadedCall) -> None:
        call.candidates = [candidate for candidate in call.candidates if matches_parameters(candidate, call.type_vars)]
        if len(call.candidates) > 1 or (call.candidates and self._apply_signature(call.candidates.pop(), call)):
            return
        *arg_types, result_types = (type_var.types for type_var in call.type_vars)
        actual = format_list(list(map(describe_types, arg_types)), "and")
        if result_types != ANY:
            actual += f", to give {describe_types(result_types)}"
        name, signatures = call.function.name, list(map(descriptions.describe_signature, call.function.signatures))
        notes, hint = [f"it takes {format_list(signatures, 'or')}"], descriptions.get_conversion_hint(arg_types, name)
        self.report.add(codes.NO_MATCHING_SIGNATURE, call.span, name=name, actual=actual, notes=notes, hint=hint)

    def _apply_signature(self, parameters: Sequence[ParameterType], call: _OverloadedCall) -> bool:
        generics: dict[str, TypeVariable] = {}
        for parameter, type_var in zip(parameters, call.type_vars, strict=True):
            if not self.restrict_types(type_var, get_allowed_types(parameter), call.span):
                return False
            if not self._merge_roots(_bind_generic(parameter, type_var, generics).find_root(), type_var.find_root()):
                return False
        return True

    def _merge_roots(self, first: TypeVariable, second: TypeVariable) -> bool:
        if first is second:
            return True
        if not self.restrict_types(first, second.allowed_types, second.origin):
            return False
        self.restrict_types(second, first.allowed_types, first.origin)
        if len(first.calls) < len(second.calls):
            first.calls, second.calls = second.calls, first.calls
        first.calls += second.calls
        if second.enum is not None:
            first.enum = second.enum if first.enum in (None, second.enum) else ""
        second.parent = first
        return True


def instantiate_parameter(parameter: ParameterType, generics: dict[str, TypeVariable], span: Span) -> TypeVariable:
    """Return a type variable for one use of `parameter`. A named generic has one, which is kept in `generics`."""
    return _bind_generic(parameter, TypeVariable(get_allowed_types(parameter), span), generics)


def matches_parameters(parameters: Sequence[ParameterType], type_vars: Sequence[TypeVariable]) -> bool:
    generics: dict[str, TypeSet] = {}
    for parameter, type_var in zip(parameters, type_vars, strict=True):
        types = get_allowed_types(parameter) & type_var.types
        if not isinstance(parameter, Type) and parameter.name:
            types = generics[parameter.name] = types & generics.get(parameter.name, types)
        if not types:
            return False
    return True


def _bind_generic(parameter: ParameterType, type_var: TypeVariable, generics: dict[str, TypeVariable]) -> TypeVariable:
    if isinstance(parameter, Type) or not parameter.name:
        return type_var
    return generics.setdefault(parameter.name, type_var)


def _expand_signature(signature: Signature, arg_count: int) -> tuple[ParameterType, ...] | None:
    """Return the types of `arg_count` arguments and of the result, or None if `signature` has another arity."""
    extra_count = arg_count - len(signature.parameters)
    if extra_count <= 0:
        return (*signature.parameters[:arg_count], signature.result) if -extra_count <= signature.optional else None
    return (*signature.parameters, *[signature.rest] * extra_count, signature.result) if signature.rest else None
