"""Resolves the formulas of one item (atoms, connectives, constraints, ranges, `case` and aggregations) to HIR."""

from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.aggregators import check_aggregator_call, resolve_aggregator, resolve_comparator
from neurodl.compiler.checks.resolve.declarations import link_foreign
from neurodl.compiler.checks.resolve.expressions import ExpressionResolver
from neurodl.compiler.checks.resolve.hir import Expression, Formula, HirAggregate, HirConstraint, HirNegation
from neurodl.compiler.checks.resolve.named_arguments import order_arguments
from neurodl.compiler.checks.types.descriptions import SINGLETONS
from neurodl.compiler.checks.types.inference import TypeVariable, instantiate_parameter
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.diagnostics.report import format_count
from neurodl.errors import Span
from neurodl.foreign.predicate import Predicate
from neurodl.library.builtins import BINARY, PREDICATES, UNARY
from neurodl.library.builtins.numeric import INCLUSIVE_RANGE
from neurodl.values.types import Type

_ARITHMETIC_OPERATORS = ("+", "-", "*", "/", "%")
_RANGE_CONTEXTS = ["a range's start", "this range's end", "a member of this range"]


class FormulaResolver(ExpressionResolver):
    def resolve_formula(self, node: tree.SyntaxNode) -> Formula:
        match node:
            case tree.AtomNode():
                return self._resolve_atom(node) or self._skip_formula(node.span, node.args)
            case tree.And() | tree.Or():
                operands = list(map(self.resolve_formula, node.operands))
                return hir.join_formulas(operands, node.span, is_conjunction=isinstance(node, tree.And))
            case tree.Implies():
                premise = HirNegation(self.resolve_formula(node.premise), node.premise.span)
                conclusion = self.resolve_formula(node.conclusion)
                return hir.join_formulas([premise, conclusion], node.span, is_conjunction=False)
            case tree.Not(operand=tree.CallNode() as call):
                return self.resolve_formula(tree.Unary(node.span, "!", call))
            case tree.Not(operand=tree.Membership(_, subject, is_negated, elements)):
                return self._resolve_test(tree.Membership(node.span, subject, not is_negated, elements))
            case tree.Not():
                if not isinstance(node.operand, tree.AtomNode | tree.AggregateNode):
                    self.report.add(codes.NOT_AN_ATOM, node.span)
                return HirNegation(self.resolve_formula(node.operand), node.span)
            case tree.Unary(operator="!", operand=tree.AtomNode() as atom):
                self.report.add(codes.BANG_BEFORE_ATOM, node.span, atom=atom.span.text)
                return HirNegation(self.resolve_formula(atom), node.span)
            case tree.Range():
                predicate = PREDICATES["range"] if node.operator == ".." else INCLUSIVE_RANGE
                atom = tree.AtomNode(node.span, predicate.name, None, [node.low, node.high, node.subject])
                return self._create_foreign_atom(predicate, atom, _RANGE_CONTEXTS)
            case tree.Case():
                return self._resolve_case(node)
            case tree.Assignment():
                return self._resolve_assignment(node)
            case tree.AggregateNode():
                return self.resolve_aggregate(node) or self._skip_formula(node.span, [])
            case tree.Membership():
                return self._resolve_test(node)
            case tree.Binary() if self.is_null_test(node):
                return self._resolve_test(node)
            case tree.Binary(operator="=="):
                left, right = self.resolve_expression(node.left), self.resolve_expression(node.right)
                return self.create_equality(left, right, node.span)
            case tree.Binary() | tree.Unary() if node.operator not in _ARITHMETIC_OPERATORS:
                condition = self.resolve_expression(node)
                return HirConstraint(condition, node.span, hir.collect_variables([condition]))
            case tree.CallNode():
                condition = self.resolve_expression(node)
                if self.inference.restrict_types(condition.type_var, SINGLETONS[Type.BOOL], node.span):
                    return HirConstraint(condition, node.span, hir.collect_variables([condition]))
                hint = "compare its result with `==`"
            case tree.Name() if node.text in self.symbols.defined_relations:
                hint = f"an atom without arguments is written `{node.text}()`"
            case tree.Conditional():
                hint = "a conditional's condition is everything before its `?`, so write `y == (c ? a : b)`"
            case _:
                hint = "test a bool with `== true`"
        self.report.add(codes.NOT_A_FORMULA, node.span, hint=hint)
        return self._skip_formula(node.span, [])

    def _resolve_test(self, node: tree.SyntaxNode) -> Formula:
        """Resolve a membership or null test, with any negation as the constraint's `truth`."""
        test = self.resolve_expression(node)
        assert isinstance(test, hir.HirOperation)
        truth = test.function is not UNARY["!"]
        return HirConstraint(test if truth else test.args[0], node.span, hir.collect_variables([test]), truth)

    def create_equality(self, left: Expression, right: Expression, span: Span) -> Formula:
        """Ignore the signatures of `==`: an equality may bind a Tensor, although the operator cannot compare one."""
        self.inference.unify(left.type_var, right.type_var, span, "the left side of `==`")
        condition = hir.HirOperation(BINARY["=="], [left, right], TypeVariable(Type.BOOL), span)
        return HirConstraint(condition, span, hir.collect_variables(condition.args))

    def _skip_formula(self, span: Span, args: list[tree.SyntaxNode]) -> Formula:
        self.skip_invalid(args, span)
        return hir.join_formulas([], span)

    def _resolve_atom(self, node: tree.AtomNode) -> Formula | None:
        symbols, name, span = self.symbols, node.name, node.span
        if name in symbols.invalid_names or (positional := order_arguments(node, symbols)) is None:
            return None
        node = positional
        may_be_foreign = node.type_args or name not in symbols.relations
        if may_be_foreign and (predicate := symbols.find_predicate(name, node.name_span, bool(node.type_args))):
            return self._resolve_predicate_call(predicate, node)
        if node.type_args:
            self.report.add(codes.TYPE_ARGUMENTS, span, name=name, expected="no type arguments", candidates=PREDICATES)
            return None
        if (relation := symbols.resolve_relation(name, len(node.args), span)) is None:
            return None
        relation.first_use = relation.first_use or node.name_span
        patterns: list[Formula] = []
        args = [
            self.resolve_column(arg, type_var, relation.describe_column(index), patterns, relation.is_nullable(index))
            for index, (arg, type_var) in enumerate(zip(node.args, relation.columns, strict=True))
        ]
        return hir.join_formulas([hir.create_atom(name, args, span), *patterns], span)

    def _resolve_predicate_call(self, predicate: Predicate, node: tree.AtomNode) -> Formula | None:
        name, parameters = node.name, predicate.type_parameters
        if len(node.type_args or ()) != len(parameters):
            expected = format_count(len(parameters), "type argument")
            hint = f"write it like `{name}<{', '.join(parameters)}>(...)`, with real types" if parameters else None
            self.report.add(codes.TYPE_ARGUMENTS, node.span, name=name, expected=expected, hint=hint)
            return None
        if not self.symbols.check_arity(name, len(predicate.columns), len(node.args), node.span):
            return None
        link_foreign(predicate, node.span, self.symbols)
        contexts = [f"column {index + 1} of `{name}`" for index in range(len(node.args))]
        return self._create_foreign_atom(predicate, node, contexts)

    def _create_foreign_atom(self, predicate: Predicate, node: tree.AtomNode, contexts: list[str]) -> Formula:
        """Resolve the arguments of a call to `predicate`. `contexts` describes each column in type errors."""
        generics: dict[str, TypeVariable] = {}
        type_vars = [instantiate_parameter(column, generics, node.span) for column in predicate.columns]
        for name, type_arg in zip(predicate.type_parameters, node.type_args or (), strict=False):
            expected, actual = generics.get(name) or TypeVariable(), self.symbols.create_type_var(type_arg)
            self.inference.unify(expected, actual, type_arg.span, f"the type argument of `{node.name}`")
        patterns: list[Formula] = []
        args: list[Expression] = []
        for arg, type_var, context, is_bound in zip(node.args, type_vars, contexts, predicate.bound, strict=True):
            if is_bound and isinstance(arg, tree.Wildcard):
                self.report_invalid(codes.MISPLACED_WILDCARD, arg.span, position=f"as {context}, which is an input")
            args.append(self.resolve_column(arg, type_var, context, patterns, len(args) in predicate.nullable_indices))
        return hir.join_formulas([hir.create_atom(predicate, args, node.span), *patterns], node.span)

    def _resolve_case(self, node: tree.Case) -> Formula:
        if isinstance(node.subject, tree.Wildcard) and isinstance(node.pattern, tree.AtomNode):
            subject: Expression = self.create_anonymous(TypeVariable(), node.subject.span)
        else:
            subject = self.resolve_expression(node.subject)
        if isinstance(node.pattern, tree.AtomNode):
            self.inference.unify(Type.ENTITY, subject.type_var, node.subject.span, "the subject of `case`")
            return hir.join_formulas(self.resolve_pattern(subject, node.pattern), node.span)
        value = subject if isinstance(node.pattern, tree.Wildcard) else self.resolve_expression(node.pattern)
        return self.create_equality(subject, value, node.span)

    def _resolve_assignment(self, node: tree.Assignment) -> Formula:
        nodes = _unpack_tuple(node.results)
        if (aggregate := self.resolve_aggregate(node.aggregate)) is None:
            return self._skip_formula(node.span, nodes)
        name, span = aggregate.aggregator.name, node.results.span
        if len(nodes) != len(aggregate.result_types):
            expected = format_count(len(aggregate.result_types), "result")
            hint = f"its results are ({', '.join(aggregate.result_names)}); write `_` for one that is not needed"
            self.report.add(codes.AGGREGATOR_SHAPE, span, name=name, expected=expected, actual=len(nodes), hint=hint)
            return self._skip_formula(node.span, nodes)
        aggregate.results = []
        for number, (result, type_var) in enumerate(zip(nodes, aggregate.result_types, strict=True), 1):
            if not isinstance(result, tree.Name | tree.Wildcard):
                self.report.add(codes.NOT_A_VARIABLE, result.span, hint="name the result, and compare it with `==`")
                return self._skip_formula(node.span, [])
            aggregate.results.append(self.resolve_argument(result, type_var, f"result {number} of `{name}`", []))
        aggregate.variables |= hir.collect_variables(aggregate.results)
        return aggregate

    def resolve_aggregate(self, node: tree.AggregateNode) -> HirAggregate | None:
        """Return the aggregation without its `results`, or None after an error."""
        operator = node.operator
        aggregator = resolve_aggregator(operator, self.symbols)
        if aggregator is None and node.vars is None:
            # This is probably an atom, whose arguments would cause more errors if resolved as a formula.
            return None
        group_body = self.resolve_formula(node.group_body) if node.group_body else None
        groups = [self._declare_variable(group, is_local=False) for group in _unpack_tuple(node.groups)]
        outer = hir.collect_variables([*groups, group_body])

        self.scopes = self.scopes.new_child()
        args = list(map(self._declare_variable, operator.args or ()))
        vars_ = list(map(self._declare_variable, _unpack_tuple(node.vars)))
        body = self._resolve_forall_body(node.body) if operator.name == "forall" else self.resolve_formula(node.body)
        local_variables = set(self.scopes.maps[0].values())
        self.scopes = self.scopes.parents

        # Lowering puts the group's variables and the local ones in one rule, so their names must differ.
        outer_names = {variable.name for variable in outer}
        for variable in local_variables:
            if variable.name in outer_names:
                variable.name += "'" * len(self.scopes.maps)
        if not aggregator or (options := check_aggregator_call(aggregator, operator, len(vars_), self.report)) is None:
            return None
        for variable in vars_:
            context = f"the input of `{aggregator.name}`"
            self.inference.unify(aggregator.allowed_types, variable.type_var, variable.spans[0], context)
        if "comparator" in options:
            options["comparator"] = resolve_comparator(options["comparator"], operator, vars_[0].type_var, self.symbols)
        result_types: list[TypeVariable] = []
        for result in aggregator.results:
            if isinstance(result, Type):
                result_types.append(TypeVariable(result, operator.span))
            elif aggregator.fractional:
                result_types.append(self.inference.add_mean(vars_[0].type_var, operator.span))
            else:
                result_types += [variable.type_var for variable in (args if result == "args" else vars_)]
        outer |= {variable: None for variable in body.variables if variable not in local_variables}
        forced = bool(operator.bang)
        return HirAggregate(
            aggregator, options, forced, args, vars_, body, groups, group_body, result_types, None, node.span, outer
        )

    def _resolve_forall_body(self, body: tree.SyntaxNode) -> Formula:
        """Resolve the body `a implies b` of a `forall` as `a and not b`."""
        if not isinstance(body, tree.Implies):
            self.report_invalid(codes.FORALL_WITHOUT_IMPLIES, body.span)
            return self.resolve_formula(body)
        premise, conclusion = self.resolve_formula(body.premise), self.resolve_formula(body.conclusion)
        return hir.join_formulas([premise, HirNegation(conclusion, body.conclusion.span)], body.span)

    def _declare_variable(self, node: tree.SyntaxNode, is_local: bool = True) -> hir.HirVariable:
        """Resolve one of the variables that an aggregation lists as its `args`, `vars` or groups."""
        name = node.name if isinstance(node, tree.TypedName) else node
        if not isinstance(name, tree.Name):
            self.report_invalid(codes.NOT_A_VARIABLE, node.span, hint="name it here, and bind it in the body")
        elif self.symbols.get_literal(name):
            self.report_invalid(codes.CONSTANT_AS_VARIABLE, node.span, name=name.text)
        else:
            variable = self.resolve_variable(name, is_local)
            if isinstance(node, tree.TypedName):
                declared_type = self.symbols.create_type_var(node.type)
                self.inference.unify(declared_type, variable.type_var, name.span, "the declared type")
            return variable
        return self.create_anonymous(TypeVariable(), node.span)


def _unpack_tuple(node: tree.SyntaxNode | None) -> list[tree.SyntaxNode]:
    return node.operands if isinstance(node, tree.And) else [node] if node else []
