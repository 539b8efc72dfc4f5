"""Resolves the variables, expressions and patterns of one item to HIR, and adds their type constraints."""

from collections import ChainMap
from functools import cache
from typing import Any

from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.hir import Expression, Formula, HirConstant, HirOperation, HirVariable
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.descriptions import SINGLETONS, TypeSet, describe_types
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.checks.types.literals import create_error_literal
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.errors import Span
from neurodl.foreign.function import Function
from neurodl.library.builtins import BINARY, CAST, UNARY, can_cast
from neurodl.library.builtins.nulls import IS_NULL, NULL
from neurodl.library.builtins.operators import MEMBERSHIP
from neurodl.values.types import ANY, INTEGERS, RANGES, Type

_COMPARISONS = frozenset({"<", "<=", ">", ">=", "!="})


class ExpressionResolver:
    def __init__(self, symbols: SymbolTable) -> None:
        self.symbols = symbols
        self.report = symbols.report
        self.inference = symbols.inference
        # The last map has the rule's variables. Each map before it has the local variables of one aggregation.
        self.scopes: ChainMap[str, HirVariable] = ChainMap()
        self.named_variables: list[HirVariable] = []
        # Whether a node was dropped after an error. Binding analysis of the rest would report false errors.
        self.has_errors = False
        self._anonymous_count = 0
        # Whether the current expression is the argument of a nullable column.
        self._allows_null = False

    def report_invalid(self, kind: codes.DiagnosticKind, span: Span, **fields: Any) -> None:
        """Report an error that excludes the item from lowering."""
        self.report.add(kind, span, **fields)
        self.has_errors = True

    def resolve_variable(self, name: tree.Name, is_local: bool = False) -> HirVariable:
        """Return the variable, which its first occurrence creates: in the innermost scope if `is_local`."""
        if name.text not in (self.scopes.maps[0] if is_local else self.scopes):
            if later_constant := self.symbols.find_constant(name):
                notes = [f"it is declared at {later_constant.span}"]
                self.report.add(codes.CONSTANT_TOO_LATE, name.span, name=name.text, notes=notes)
            self.named_variables.append(HirVariable(name.text, TypeVariable(), []))
            self.scopes.maps[0 if is_local else -1][name.text] = self.named_variables[-1]
        variable = self.scopes[name.text]
        variable.spans.append(name.span)
        return variable

    def create_anonymous(self, type_var: TypeVariable, span: Span, is_wildcard: bool = False) -> HirVariable:
        self._anonymous_count += 1
        return HirVariable(f"#{self._anonymous_count}", type_var, [span], is_wildcard)

    def resolve_argument(
        self, node: tree.SyntaxNode, expected: TypeVariable, context: str, patterns: list[Formula]
    ) -> Expression:
        """Resolve an argument of an atom, which may also be `_` or a pattern. A pattern's atoms go to `patterns`."""
        if isinstance(node, tree.Wildcard):
            return self.create_anonymous(expected, node.span, is_wildcard=True)
        if isinstance(node, tree.AtomNode):
            argument: Expression = self.create_anonymous(TypeVariable(Type.ENTITY, node.span), node.span)
            if not (atoms := self.resolve_pattern(argument, node)):
                return argument
            patterns += atoms
        else:
            argument = self.resolve_expression(node)
        self.inference.unify(expected, argument.type_var, node.span, context)
        return argument

    def resolve_column(
        self, node: tree.SyntaxNode, expected: TypeVariable, context: str, patterns: list[Formula], is_nullable: bool
    ) -> Expression:
        """Like `resolve_argument`, but the argument of a nullable column may contain `null`."""
        self._allows_null = is_nullable and not isinstance(node, tree.AtomNode)
        argument = self.resolve_argument(node, expected, context, patterns)
        self._allows_null = False
        return argument

    def resolve_pattern(self, entity: Expression, term: tree.AtomNode) -> list[Formula]:
        """Return the destructor atoms that match `entity` against `term`, outermost first, or [] after an error."""
        if (entry := self.symbols.resolve_variant(term)) is None:
            self.skip_invalid(term.args, term.span)
            return []
        subpatterns: list[Formula] = []
        args = [
            self.resolve_argument(arg, TypeVariable(type_, entry.span), f"argument {n} of `{term.name}`", subpatterns)
            for n, (arg, type_) in enumerate(zip(term.args, entry.variant.types, strict=True), 1)
        ]
        return [hir.create_atom(entry.destructor, [entity, *args], term.span, is_pattern=True), *subpatterns]

    def resolve_expression(self, node: tree.SyntaxNode) -> Expression:
        if literal := self.symbols.get_literal(node):
            return HirConstant(literal, self.symbols.create_literal_type_var(literal))
        match node:
            case tree.Name() if self.symbols.is_null(node):
                if self._allows_null:
                    return HirOperation(NULL, [], TypeVariable(), node.span)
                self.report.add(codes.MISPLACED_NULL, node.span)
            case tree.Name():
                return self.resolve_variable(node)
            case tree.Binary() if self.is_null_test(node):
                operand = self.resolve_expression(node.right if self.symbols.is_null(node.left) else node.left)
                return _create_test(IS_NULL, [operand], node.span, is_negated=node.operator == "!=")
            case tree.Membership():
                return self._resolve_membership(node)
            case tree.Binary():
                return self._resolve_call(BINARY[node.operator], [node.left, node.right], node.span)
            case tree.Unary():
                return self._resolve_call(UNARY[node.operator], [node.operand], node.span)
            case tree.CallNode():
                return self._resolve_call(self.symbols.resolve_function(node), node.args, node.span)
            case tree.New():
                entry = self.symbols.resolve_variant(node.term)
                return self._resolve_call(entry.constructor if entry else None, node.term.args, node.span)
            case tree.Cast():
                return self._resolve_cast(node)
            case tree.Conditional():
                return self._resolve_conditional(node)
            case tree.ArgumentNode():
                self.report.add(codes.NOT_A_VALUE, node.span, hint="only the columns of a relation can be named")
            case tree.Wildcard():
                self.report.add(codes.MISPLACED_WILDCARD, node.span, position="as an operand")
            case tree.AtomNode() if node.name in self.symbols.variants:
                self.report.add(codes.MISPLACED_PATTERN, node.span, name=node.name)
            case tree.AtomNode() if not self.symbols.has_relation(node.name):
                self.symbols.resolve_variant(node)
            case _:
                self.report.add(codes.NOT_A_VALUE, node.span)
        return self.skip_invalid([], node.span)

    def is_null_test(self, node: tree.Binary) -> bool:
        return node.operator in ("==", "!=") and any(map(self.symbols.is_null, (node.left, node.right)))

    def _resolve_membership(self, node: tree.Membership) -> Expression:
        subject, *elements = args = list(map(self.resolve_expression, (node.subject, *node.elements)))
        self.inference.unify(ANY - {Type.TENSOR}, subject.type_var, node.subject.span, "the left side of `in`")
        for element, element_node in zip(elements, node.elements, strict=True):
            self.inference.unify(subject.type_var, element.type_var, element_node.span, "the left side of `in`")
        return _create_test(MEMBERSHIP, args, node.span, node.is_negated)

    def skip_invalid(self, args: list[tree.SyntaxNode], span: Span) -> Expression:
        """Return a placeholder for an invalid node, after checking its `args` for errors of their own."""
        self.has_errors = True
        for arg in args:
            self.resolve_column(arg.value if isinstance(arg, tree.ArgumentNode) else arg, TypeVariable(), "", [], True)
        return self.resolve_expression(create_error_literal(span))

    def _resolve_call(self, function: Function | None, nodes: list[tree.SyntaxNode], span: Span) -> Expression:
        if function is None:
            return self.skip_invalid(nodes, span)
        args = list(map(self.resolve_expression, nodes))
        if function.name in _COMPARISONS:
            self.symbols.comparisons.append(comparison := HirOperation(function, args, TypeVariable(Type.BOOL), span))
            return comparison
        result_type = self.inference.infer_call(function, [arg.type_var for arg in args], span)
        return HirOperation(function, args, result_type, span)

    def _resolve_cast(self, node: tree.Cast) -> Expression:
        operand = self.resolve_expression(node.operand)
        if (target := self.symbols.resolve_type(node.type)) is None:
            return self.skip_invalid([], node.span)
        if isinstance(operand, HirConstant) and operand.literal.allowed_types & INTEGERS:
            self._widen_literal(operand)
        if not self.inference.restrict_types(operand.type_var, _get_castable_types(target), node.span):
            self.report.add(codes.BAD_CAST, node.span, actual=describe_types(operand.type_var.types), target=target)
        return HirOperation(CAST, [operand], TypeVariable(target, node.span), node.span)

    def _widen_literal(self, operand: HirConstant) -> None:
        """Give the literal in `5000000000 as i64` a type that holds it, since nothing else constrains it."""
        for type_ in (Type.I32, Type.I64, Type.I128, Type.U128):
            if RANGES[type_][0] <= (operand.literal.value or 0) <= RANGES[type_][1]:
                if type_ is not Type.I32:
                    self.inference.restrict_types(operand.type_var, SINGLETONS[type_], operand.literal.span)
                return

    def _resolve_conditional(self, node: tree.Conditional) -> Expression:
        condition, then, otherwise = map(self.resolve_expression, (node.condition, node.then, node.otherwise))
        self.inference.unify(Type.BOOL, condition.type_var, node.condition.span, "a condition")
        self.inference.unify(then.type_var, otherwise.type_var, node.otherwise.span, "the other branch")
        return HirOperation(None, [condition, then, otherwise], then.type_var, node.span)


def _create_test(function: Function, args: list[Expression], span: Span, is_negated: bool) -> Expression:
    test = HirOperation(function, args, TypeVariable(Type.BOOL), span)
    return HirOperation(UNARY["!"], [test], TypeVariable(Type.BOOL), span) if is_negated else test


@cache
def _get_castable_types(target: Type) -> TypeSet:
    return frozenset(source for source in ANY if can_cast(source, target))
