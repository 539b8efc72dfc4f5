"""Builds the flat IR literals of one conjunction, finds its group keys, and checks that its variables are bound."""

from collections.abc import Collection, Iterable, Mapping
from itertools import chain, filterfalse

from msgspec import Struct
from msgspec.structs import replace

from neurodl.compiler.checks.lower.binding_analysis import BindingAnalysis
from neurodl.compiler.checks.lower.dnf import find_shared_variables
from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.hir import Expression, Formula, HirAggregate, HirAtom, HirNegation, HirVariable
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.literals import convert_literal
from neurodl.diagnostics import codes
from neurodl.errors import Span
from neurodl.foreign.attribute import Column
from neurodl.ir.binding import is_solvable
from neurodl.ir.literals import Atom, Equal, Literal, PredicateCall, Test, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.ir.terms import Apply, Const, Expr, If, Term, Var
from neurodl.library.builtins import BINARY, UNARY
from neurodl.library.builtins.operators import MEMBERSHIP, create_element_predicate
from neurodl.values.types import Type


class BodyContext(Struct):
    """What all conjunctions of one formula have in common."""

    symbols: SymbolTable
    relations: dict[str, TypedRelation]
    rule: hir.HirRule
    # The variables that are used outside the formula, such as those of the head and the tags.
    outer_variables: Collection[HirVariable]
    # The result of `find_join_variables` for the conjunctions.
    join_variables: Mapping[HirAggregate, set[HirVariable]]
    # Whether each `_` becomes a variable, so that a total counts every match.
    names_wildcards: bool


class BodyBuilder:
    """The caller adds each of `formulas`, after replacing its aggregations and complex negations by atoms."""

    def __init__(self, formulas: list[Formula], context: BodyContext) -> None:
        self.literals: list[Literal] = []
        self.bound: set[Var] = set()
        self.positive_variables = hir.collect_variables(chain.from_iterable(map(_get_positive_nodes, formulas)))
        self._formulas, self._context, self._report = formulas, context, context.symbols.report
        self._shared_variables = find_shared_variables(formulas)
        self._temp_count = 0
        self._pattern_indices: list[int] = []
        # By literal index: the subject and the elements of each `x in [...]`.
        self._membership_terms: dict[int, tuple[Term, ...]] = {}
        # By literal index: the positive form of a negated quantifier, which can bind its keys, and its aggregation.
        self._quantifiers: dict[int, tuple[Atom, HirAggregate]] = {}
        self._tensor_equalities: list[Equal] = []
        self._check_shared_variables()

    def _check_shared_variables(self) -> None:
        """Report the variables that are shared only by negations, or only by the bodies of aggregations."""
        aggregates = [formula for formula in self._formulas if isinstance(formula, HirAggregate)]
        intended = {*self._context.outer_variables, *_get_explicit_variables(self._formulas)} if aggregates else set()
        intended.update(*(self._context.join_variables.get(aggregate, ()) for aggregate in aggregates))
        for variable in self._shared_variables:
            if not self.is_visible(variable):
                self._report.add(codes.ONLY_NEGATED, variable.spans[0], name=variable.name)
            elif aggregates and variable not in intended:
                self._report.add(codes.ACCIDENTAL_GROUP_KEY, variable.spans[0], name=variable.spans[0].text)

    def is_visible(self, variable: HirVariable) -> bool:
        """Return whether `variable` occurs outside the negations. If not, it is a wildcard in each negation."""
        return variable in self.positive_variables or variable in self._context.outer_variables

    def lower_expression(self, expression: Expression) -> Expr:
        if isinstance(expression, HirVariable):
            return lower_variable(expression)
        type_ = expression.type_var.type
        if isinstance(expression, hir.HirConstant):
            return Const(convert_literal(expression.literal, type_, self._report), type_)
        args = tuple(map(self.lower_expression, expression.args))
        if expression.function is None:
            return If(args[0], args[1], args[2], type_)
        return Apply(expression.function, args, type_, expression.span)

    def lower_term(self, expression: Expression) -> Term:
        """Lower `expression`. An operation is replaced by a generated variable, which a new equation binds."""
        lowered = self.lower_expression(expression)
        if isinstance(lowered, Var | Const):
            return lowered
        assert isinstance(expression, hir.HirOperation)
        self._temp_count += 1
        self.literals.append(Equal(variable := Var(f"#arg{self._temp_count}", lowered.type), lowered, expression.span))
        return variable

    def add_atom(self, atom: HirAtom, negated: bool = False) -> None:
        args = tuple(None if self._is_ignored(arg, negated) else self.lower_term(arg) for arg in atom.args)
        if atom.is_pattern and not negated:
            self._pattern_indices.append(len(self.literals))
        if isinstance(atom.target, str):
            self.literals.append(Atom(atom.target, args, atom.span, negated))
        else:
            types = tuple(arg.type_var.type for arg in atom.args)
            self.literals.append(PredicateCall(atom.target, args, types, atom.span, negated))

    def _is_ignored(self, arg: Expression, negated: bool) -> bool:
        if not isinstance(arg, HirVariable):
            return False
        return not self.is_visible(arg) if negated else arg.is_wildcard and not self._context.names_wildcards

    def add_constraint(self, constraint: hir.HirConstraint) -> None:
        match constraint:
            case hir.HirConstraint(hir.HirOperation(function, [HirVariable(), *_] as args), truth=True):
                if function is MEMBERSHIP:
                    terms = tuple(map(self.lower_term, args))
                    self._membership_terms[len(self.literals)] = terms
                    self.literals.append(Test(Apply(function, terms, Type.BOOL, constraint.span), constraint.span))
                    return
        condition, span = self.lower_expression(constraint.condition), constraint.span
        assert isinstance(condition, Apply)
        if condition.function is BINARY["==" if constraint.truth else "!="]:
            self.literals.append(Equal(condition.args[0], condition.args[1], span))
        else:
            test = condition if constraint.truth else Apply(UNARY["!"], (condition,), Type.BOOL, span)
            self.literals.append(Test(test, span))
        if condition.function is BINARY["=="] and condition.args[0].type is Type.TENSOR:
            self._tensor_equalities.append(Equal(condition.args[0], condition.args[1], span))

    def add_negated_quantifier(self, aggregate: HirAggregate, atom: Atom, truth: bool) -> None:
        """Add `atom`, whose last argument is `truth`, as the negation of the opposite result."""
        self._quantifiers[len(self.literals)] = atom, aggregate
        self.literals.append(replace(atom, args=(*atom.args[:-1], Const(not truth, Type.BOOL)), negated=True))

    def can_negate_directly(self, atom: HirAtom) -> bool:
        """Return whether each wildcard of `atom` is a whole argument, occurs once, and is not a predicate's input."""
        inputs = () if isinstance(atom.target, str) else atom.target.bound
        wildcards = set()
        for index, arg in enumerate(atom.args):
            for variable in filterfalse(self.is_visible, hir.collect_variables([arg])):
                if variable is not arg or variable in wildcards or (inputs and inputs[index]):
                    return False
                wildcards.add(variable)
        return True

    def get_group_keys(self, aggregate: HirAggregate) -> list[HirVariable]:
        """Return the `where` variables, then those shared between the body, the `where` clause and the rule."""
        results = hir.collect_variables(aggregate.results or ())
        in_body = aggregate.body.variables
        in_groups = aggregate.group_body.variables if aggregate.group_body else {}
        keys = dict.fromkeys(aggregate.groups)
        for variable in aggregate.variables:
            if variable in in_body or variable in in_groups:
                is_shared = variable in self._shared_variables and self.is_visible(variable)
                is_shared |= variable in self._context.join_variables.get(aggregate, ())
                is_join_key = variable in in_body and variable in in_groups
                if is_shared or is_join_key or variable in self._context.outer_variables or variable in results:
                    keys[variable] = None
        return list(keys)

    def warn_of_implicit_groups(self, aggregate: HirAggregate) -> None:
        keys, name = self.get_group_keys(aggregate), aggregate.aggregator.name
        if implicit := [key for key in keys if key not in aggregate.get_explicit_keys(keys)]:
            truth = "true" if name == "forall" else "false"
            self._report.add(codes.NO_EMPTY_GROUPS, aggregate.span, name=name, key=implicit[0].name, truth=truth)

    def can_bind(self, variables: Iterable[HirVariable]) -> bool:
        """Return whether every literal can run and `variables` are then bound, without reporting anything."""
        analysis = BindingAnalysis(self.literals[:], self._context.relations)
        self._enumerate_lists(analysis)
        self._scan_variant_tables(analysis)
        return not analysis.blocked and analysis.bound.issuperset(map(lower_variable, variables))

    def resolve_bindings(self, inputs: Iterable[Var] = (), optional_inputs: Collection[Var] = ()) -> list[Var]:
        """Bind every variable or report it, given the bound `inputs`. Return the `optional_inputs` that it needs."""
        analysis = BindingAnalysis(self.literals, self._context.relations)
        analysis.bind_variables(inputs)
        needed = [variable for variable in optional_inputs if variable not in analysis.bound]
        analysis.bind_variables(needed)
        self._enumerate_lists(analysis)
        self._scan_variant_tables(analysis)
        for index, (atom, aggregate) in self._quantifiers.items():
            if index in analysis.blocked:
                self.warn_of_implicit_groups(aggregate)
                analysis.unblock_literal(index, atom)
        self._check_demand(analysis)
        while analysis.blocked:
            roots = analysis.find_unbound_roots()
            for variable, literal in roots.items():
                is_nested = isinstance(literal, Equal) and variable not in (literal.left, literal.right)
                is_unsolvable = is_nested and is_solvable(literal, {*analysis.bound, variable})
                self._report_unbound(variable.name, literal.span, is_unsolvable)
            analysis.bind_variables(roots)
        self.bound = analysis.bound
        for outer in self._context.outer_variables:
            if lower_variable(outer) not in self.bound:
                self._report_unbound(outer.name, outer.spans[-1])
        self._check_tensor_equalities()
        return needed

    def _enumerate_lists(self, analysis: BindingAnalysis) -> None:
        """Replace each test `x in [...]` whose `x` nothing else binds by a call that binds `x` to each element."""
        for index, terms in self._membership_terms.items():
            if index in analysis.blocked:
                predicate, types = create_element_predicate(len(terms) - 1), tuple(term.type for term in terms)
                analysis.replace_literal(index, PredicateCall(predicate, terms, types, analysis.literals[index].span))

    def _scan_variant_tables(self, analysis: BindingAnalysis) -> None:
        """Replace each blocked pattern, outermost first, by an atom on the table of all entities of its variant."""
        blocked = ((index, analysis.literals[index]) for index in self._pattern_indices if index in analysis.blocked)
        patterns = {index: call for index, call in blocked if isinstance(call, PredicateCall)}
        subterms = {arg for call in patterns.values() for arg in call.args[1:]}
        for index, call in sorted(patterns.items(), key=lambda entry: entry[1].args[0] in subterms):
            if index in analysis.blocked:
                variant = call.predicate.name
                name, entry = f"#case.{variant}", self._context.symbols.variants[variant]
                columns = tuple(Column(None, type_) for type_ in (Type.ENTITY, *entry.variant.types))
                self._context.relations[name] = TypedRelation(name, columns, entry.span, variant=variant, certain=True)
                analysis.unblock_literal(index, Atom(name, call.args, call.span))

    def _check_demand(self, analysis: BindingAnalysis) -> None:
        """Warn about each atom on an on-demand relation that leaves a bound column unbound, and unblock it."""
        for index, atom in enumerate(self.literals):
            if isinstance(atom, Atom) and not is_generated(atom.relation):
                for column in analysis.get_demanded_columns(atom):
                    arg = atom.args[column]
                    if arg is None or (isinstance(arg, Var) and arg not in analysis.bound and not atom.negated):
                        self._report.add(codes.NO_DEMAND, atom.span, name=atom.relation, column=column + 1)
                if index in analysis.blocked and not atom.negated:
                    analysis.unblock_literal(index)

    def _check_tensor_equalities(self) -> None:
        """Report each `==` on tensors that compares them, as opposed to binding a variable."""
        if not self._tensor_equalities:
            return
        stored = get_literal_variables(*(atom for atom in self.literals if isinstance(atom, Atom) and not atom.negated))
        for equal in self._tensor_equalities:
            binds = any(isinstance(side, Var) and side not in stored for side in (equal.left, equal.right))
            if not binds or equal not in self.literals:
                hint = "compare tensors with `soft_eq<Tensor>(a, b)`"
                self._report.add(codes.NO_MATCHING_SIGNATURE, equal.span, name="==", actual="Tensors", hint=hint)

    def _report_unbound(self, name: str, near: Span, is_unsolvable: bool = False) -> None:
        """Report the variable, preferably at an occurrence in `near`. `is_unsolvable`: it is an equation's unknown."""
        spans, rule, notes = [near], self._context.rule, []
        for variable in chain(self._context.outer_variables, *(formula.variables for formula in self._formulas)):
            if variable.name == name:
                spans, variable.is_reported_unbound = variable.spans, True
                break
        span = next((span for span in spans if near.start <= span.start < near.end), spans[0])
        if is_unsolvable:
            notes.append("an equation is solved only for a variable that occurs once, under `+` and `-` alone")
        elif len(spans) > 1 and _has_nested_scopes(rule.body):
            scopes = "each `or` branch must bind it by itself, and so must each aggregation"
            notes.append(f"{scopes}: in its body, or after `where {span.text}:`")
        candidates = [*(variable.spans[0].text for variable in rule.singletons), *self._context.symbols.constants]
        hint = codes.NULL_VARIABLE_HINT if name == "null" else None
        self._report.add(codes.UNBOUND_VARIABLE, span, name=span.text, candidates=candidates, notes=notes, hint=hint)


def lower_variable(variable: HirVariable) -> Var:
    return Var(variable.name, variable.type_var.type)


def find_join_variables(conjunctions: list[list[Formula]]) -> dict[HirAggregate, set[HirVariable]]:
    """Return the variables that each aggregation with results shares with another literal in any conjunction.

    They are its group keys in every conjunction, so that it has one meaning in `n := count(...) and (f or g)`.
    """
    join_variables: dict[HirAggregate, set[HirVariable]] = {}
    for formulas in conjunctions:
        if aggregates := [node for node in formulas if isinstance(node, HirAggregate) and node.results is not None]:
            shared = find_shared_variables(formulas).keys() & _get_explicit_variables(formulas)
            for aggregate in aggregates:
                join_variables.setdefault(aggregate, set()).update(shared.intersection(aggregate.variables))
    return join_variables


def denies_witness(quantifier: HirAggregate, truth: bool) -> bool:
    """Return whether the result `truth` means that the body has no match. A `forall` matches counterexamples."""
    return truth == (quantifier.aggregator.name == "forall")


def _get_explicit_variables(formulas: list[Formula]) -> hir.VariableSet:
    """Return the variables that occur anywhere but in the body of an aggregation."""
    nodes: list[Expression | Formula | None] = []
    for formula in formulas:
        node = formula.operand if isinstance(formula, HirNegation) else formula
        nodes += [*node.groups, node.group_body, *(node.results or ())] if isinstance(node, HirAggregate) else [node]
    return hir.collect_variables(nodes)


def _get_positive_nodes(formula: Formula) -> list[Expression | Formula | None]:
    """Return the nodes of a literal that must match for it to hold, as opposed to those that must not."""
    operand, truth = (formula.operand, False) if isinstance(formula, HirNegation) else (formula, True)
    if isinstance(operand, HirAggregate) and operand.results is None:
        return [*operand.groups, operand.group_body] if denies_witness(operand, truth) else [operand]
    return [formula] if truth else []


def _has_nested_scopes(formula: Formula) -> bool:
    if isinstance(formula, hir.HirJunction):
        return not formula.is_conjunction or any(map(_has_nested_scopes, formula.operands))
    if isinstance(formula, HirNegation):
        return _has_nested_scopes(formula.operand)
    return isinstance(formula, HirAggregate)
