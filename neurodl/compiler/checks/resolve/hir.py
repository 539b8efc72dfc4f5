"""The high-level intermediate representation (HIR): nested formulas with resolved names and type variables.

It lies between the syntax tree and the flat, typed IR. Each formula has its free variables in `variables`.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.errors import Span
from neurodl.foreign.aggregator import Aggregator
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.ir.program import Assertion, Evidence, Query
from neurodl.library.builtins.nulls import COALESCE, IS_NULL
from neurodl.values.types import Type

type Expression = HirVariable | HirConstant | HirOperation
type Formula = HirAtom | HirConstraint | HirAggregate | HirNegation | HirJunction
# An ordered set, in source order.
type VariableSet = dict[HirVariable, None]


class HirVariable(Struct, eq=False):
    """A named variable, or a generated one for a `_` or for the entity that a pattern matches."""

    name: str
    type_var: TypeVariable
    # Every occurrence in the source.
    spans: list[Span]
    is_wildcard: bool = False
    is_reported_unbound: bool = False


class HirConstant(Struct, eq=False):
    literal: tree.Literal
    type_var: TypeVariable


class HirOperation(Struct, eq=False):
    """A call of an operator or a function, or a conditional if `function` is None."""

    function: Function | None
    args: list[Expression]
    type_var: TypeVariable
    span: Span


class HirAtom(Struct, eq=False):
    """An atom on a relation or a foreign predicate. A pattern is an atom on its variant's destructor."""

    target: str | Predicate
    args: list[Expression]
    span: Span
    variables: VariableSet
    is_pattern: bool = False


class HirConstraint(Struct, eq=False):
    """A bool expression whose value must equal `truth`."""

    condition: Expression
    span: Span
    variables: VariableSet
    truth: bool = True


class HirAggregate(Struct, eq=False):
    """An aggregation. `results` is None for a quantifier: `exists(...)` or `forall(...)` used as a formula."""

    aggregator: Aggregator
    parameters: dict[str, Any]
    forced: bool
    args: list[HirVariable]
    vars: list[HirVariable]
    body: Formula
    groups: list[HirVariable]
    group_body: Formula | None
    result_types: list[TypeVariable]
    results: list[Expression] | None
    span: Span
    variables: VariableSet

    @property
    def result_names(self) -> list[str]:
        """The names of the result columns: those of `args` and `vars`, or the aggregator's for a computed value."""
        names = []
        for result in self.aggregator.results:
            if isinstance(result, Type):
                names.append(self.aggregator.name)
            else:
                # A variable that collides with a group key has primes in its name.
                names += [variable.name.replace("'", "") for variable in (self.args if result == "args" else self.vars)]
        return names

    def get_explicit_keys(self, keys: list[HirVariable]) -> list[HirVariable]:
        """Return the group keys that the `where` clause binds. The other `keys` are implicit."""
        explicit = collect_variables([*self.groups, self.group_body])
        return [key for key in keys if key in explicit]


class HirNegation(Struct, eq=False):
    operand: Formula
    span: Span

    @property
    def variables(self) -> VariableSet:
        return self.operand.variables


class HirJunction(Struct, eq=False):
    is_conjunction: bool
    operands: list[Formula]
    span: Span
    variables: VariableSet


class HirHead(Struct):
    relation: str
    args: list[Expression]
    tag: Expression | None = None
    # The atoms for the patterns in `args`, which are conjoined with the body.
    patterns: list[Formula] = []


class HirRule(Struct):
    heads: list[HirHead]
    body: Formula
    span: Span
    tag: Expression | None = None
    exclusive: bool = False
    # The variables that occur only once, and so may get a warning.
    singletons: list[HirVariable] = []


class HirFacts(Struct):
    """Rows of literals, stored by column. `weights` and `spans` have one element per row."""

    relation: str
    columns: list[list[tree.Literal]]
    span: Span
    exclusive: bool = False
    weights: list[float | None] = []
    spans: list[Span] = []


class HirProgram(Struct):
    facts: list[HirFacts] = []
    rules: list[HirRule] = []
    queries: list[Query] = []
    evidence: list[Evidence] = []
    assertions: list[Assertion] = []
    # Maps the relation of an atom query to the relation that it selects from, and that of evidence to None.
    generated_relations: dict[str, tuple[str | None, Span]] = {}


def collect_variables(nodes: Iterable[Expression | Formula | None]) -> VariableSet:
    variables: VariableSet = {}
    for node in nodes:
        if isinstance(node, HirVariable):
            variables[node] = None
        elif isinstance(node, HirOperation):
            variables |= collect_variables(node.args)
        elif node is not None and not isinstance(node, HirConstant):
            variables |= node.variables
    return variables


def create_atom(target: str | Predicate, args: Sequence[Expression], span: Span, is_pattern: bool = False) -> HirAtom:
    return HirAtom(target, list(args), span, collect_variables(args), is_pattern)


def join_formulas(operands: list[Formula], span: Span, is_conjunction: bool = True) -> Formula:
    if len(operands) == 1:
        return operands[0]
    return HirJunction(is_conjunction, operands, span, collect_variables(operands))


def walk_formulas(formulas: Sequence[Formula | None]) -> Iterator[Formula]:
    """Yield `formulas` and their subformulas, except for the negations, which share their operand's variables."""
    for formula in filter(None, formulas):
        if isinstance(formula, HirNegation):
            yield from walk_formulas([formula.operand])
            continue
        yield formula
        if isinstance(formula, HirJunction):
            yield from walk_formulas(formula.operands)
        elif isinstance(formula, HirAggregate):
            yield from walk_formulas([formula.body, formula.group_body])


def get_expressions(formula: Formula) -> list[Expression]:
    if isinstance(formula, HirConstraint):
        return [formula.condition]
    return formula.args if isinstance(formula, HirAtom) else []


def find_calls(expressions: Iterable[Expression | None], function: Function) -> Iterator[HirOperation]:
    for node in expressions:
        if isinstance(node, HirOperation):
            yield from [node] if node.function is function else find_calls(node.args, function)


def find_null_handled_variables(expressions: Sequence[Expression | None]) -> VariableSet:
    """Return the variables under a null test or a `$coalesce`."""
    return collect_variables([*find_calls(expressions, IS_NULL), *find_calls(expressions, COALESCE)])
