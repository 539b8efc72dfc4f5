"""Splits an expression over nullable variables into two ordinary expressions: its value and its null test.

As in SQL, an operation on a null is null, and `&&` and `||` follow three-valued logic.
"""

from collections.abc import Mapping
from functools import reduce
from typing import Any

from msgspec.structs import replace

from neurodl.compiler.checks.lower.dnf import DnfTooLargeError
from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.hir import Expression, HirConstant, HirConstraint, HirOperation, HirVariable
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.errors import Span
from neurodl.foreign.function import Function
from neurodl.foreign.nulls import get_fill_value
from neurodl.library.builtins import BINARY, TRY, UNARY
from neurodl.library.builtins.nulls import COALESCE, IS_NULL, NULL
from neurodl.values.types import Type

_AND, _OR, _NOT = BINARY["&&"], BINARY["||"], UNARY["!"]
# A null test repeats conditions, so its size can be exponential in their nesting depth.
_MAX_OPERATIONS = 100_000


class NullPropagation:
    """`flags` has the null flag of each variable that may be null. A constant null test is `true` or `false`."""

    def __init__(self, flags: Mapping[HirVariable, HirVariable], span: Span) -> None:
        self._flags, self._span, self._operation_count = flags, span, 0
        self.true, self.false = (create_constant(value, Type.BOOL, span) for value in (True, False))

    def get_value(self, node: Expression) -> Expression:
        """Return the value of `node`. It may be evaluated only where `node` is not null."""
        if not isinstance(node, HirOperation):
            return node
        self._count_operation()
        if node.function is NULL:
            return create_fill_value(node, node.span)
        if node.function is IS_NULL:
            return create_equation(self.get_null_test(node.args[0]), self.true, node.span).condition
        if node.function in (_AND, _OR):
            return self._test_truth(node, True)
        if node.function is COALESCE:
            value = self.get_value(node.args[-1])
            for arg in reversed(node.args[:-1]):
                value = self._create_conditional(self.get_null_test(arg), value, self.get_value(arg))
            return value
        if node.function is TRY:
            return replace(node, args=[self.get_value(node.args[0]), *map(self.get_stored_value, node.args[1:])])
        return replace(node, args=list(map(self.get_value, node.args)))

    def get_stored_value(self, node: Expression) -> Expression:
        """Return the value of `node`, or the fill value where `node` is null."""
        if not isinstance(node, HirOperation):
            return node
        return self._create_conditional(
            self.get_null_test(node), create_fill_value(node, node.span), self.get_value(node)
        )

    def get_null_test(self, node: Expression) -> Expression:
        if not isinstance(node, HirOperation):
            return self._flags.get(node, self.false) if isinstance(node, HirVariable) else self.false
        self._count_operation()
        if node.function in (NULL, IS_NULL):
            return self.true if node.function is NULL else self.false
        tests = list(map(self.get_null_test, node.args))
        if all(test is self.false for test in tests):
            return self.false
        if node.function in (_AND, _OR):
            return self._create_test(
                _NOT, self._create_test(_OR, self._test_truth(node, True), self._test_truth(node, False))
            )
        if node.function is None:
            return self._create_conditional(
                tests[0], self.true, self._create_conditional(self.get_value(node.args[0]), *tests[1:])
            )
        if node.function is TRY and len(tests) > 1 and tests[1] is not self.false:
            # The inner `$try` fails where the operand fails or overflows, and `IS_NULL` is false for any value.
            attempt = self._create_test(IS_NULL, replace(node, args=[self.get_value(node.args[0])]))
            return self._create_conditional(tests[0], self.true, self._create_test(TRY, attempt, tests[1]))
        connective = _AND if node.function is COALESCE else _OR
        return reduce(lambda left, right: self._create_test(connective, left, right), tests)

    def _test_truth(self, node: Expression, truth: bool) -> Expression:
        """Return a test that holds where the bool `node` is not null and equals `truth`."""
        if isinstance(node, HirOperation) and node.function in (_AND, _OR):
            connective = _AND if (node.function is _AND) == truth else _OR
            return self._create_test(connective, *(self._test_truth(arg, truth) for arg in node.args))
        value = self.get_value(node)
        return self._create_conditional(
            self.get_null_test(node), self.false, value if truth else self._create_test(_NOT, value)
        )

    def _create_test(self, function: Function, *args: Expression) -> Expression:
        """Return a call with a bool result. A neutral constant operand of `&&` or `||` is dropped."""
        if function in (_AND, _OR):
            neutral, absorbing = (self.true, self.false) if function is _AND else (self.false, self.true)
            if absorbing in args or neutral in args:
                return absorbing if absorbing in args else args[args[0] is neutral]
        return HirOperation(function, list(args), TypeVariable(Type.BOOL), self._span)

    def _create_conditional(self, condition: Expression, then: Expression, otherwise: Expression) -> Expression:
        if condition in (self.true, self.false) or then is otherwise:
            return then if condition is self.true else otherwise
        return HirOperation(None, [condition, then, otherwise], then.type_var, self._span)

    def _count_operation(self) -> None:
        self._operation_count += 1
        if self._operation_count > _MAX_OPERATIONS:
            raise DnfTooLargeError


def create_constant(value: Any, type_: Type, span: Span) -> HirConstant:
    return HirConstant(tree.Literal(span, value, frozenset({type_})), TypeVariable(type_))


def create_fill_value(node: Expression, span: Span) -> HirConstant:
    return create_constant(get_fill_value(node.type_var.type), node.type_var.type, span)


def create_equation(left: Expression, right: Expression, span: Span) -> HirConstraint:
    condition = HirOperation(BINARY["=="], [left, right], TypeVariable(Type.BOOL), span)
    return HirConstraint(condition, span, hir.collect_variables([condition]))
