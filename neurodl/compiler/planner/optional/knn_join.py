"""Planning of k-nearest-neighbour joins, which replace the cross product under `nearest`, `text_search` and `top`.

    in(a, b, x, y) = query(a, x), corpus(b, y), a != b       #left(a, x) = query(a, x)
    out = nearest<k> of in                                   #right(b, y) = corpus(b, y)
                                                             #pairs = kNN join of #left and #right
                                                             #in(a, b, x, y) = #pairs(a, x, b, y), a != b
                                                             out = nearest<k> of #in

`top<k>` over a body with one `soft_eq` of tensors is rewritten in the same way, and that call stays in `#in`. The
two sides may share up to two variables, and a variable of one may be compared with a variable of the other.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import TypeGuard

from msgspec import Struct
from msgspec.structs import replace

from neurodl.compiler.planner.core.bodies import drop_blocked, exclude_literals, get_joins, get_variable_set
from neurodl.compiler.planner.core.builder import PlanBuilder
from neurodl.compiler.planner.model_calls.semijoin_reduction import get_cheap_literals, restrict_to_groups
from neurodl.ir.literals import Atom, PredicateCall, Test
from neurodl.ir.program import Aggregation
from neurodl.ir.terms import Apply, Const, Expr, Var, get_variables
from neurodl.library.builtins import PREDICATES
from neurodl.plan.knn_join import KnnJoin
from neurodl.plan.nodes import Clause, PlanLiteral, find_connected_variables, get_literal_variables
from neurodl.values.types import Type

_MIRRORED = {"!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_MAX_SHARED_VARIABLES = 2
# Limits the search for shared variables, so that a very large body is planned quickly.
_MAX_CANDIDATES = 12


class _JoinSide(Struct):
    # The tensor or text that is compared.
    operand: Var
    body: list[PlanLiteral]


class _BodyPartition(Struct):
    clause: Clause
    left: _JoinSide
    right: _JoinSide
    shared: tuple[Var, ...]
    # The literals that use variables of both sides.
    cross_literals: list[PlanLiteral]

    def get_columns(self, side: _JoinSide) -> tuple[Var, ...]:
        """Return the variables of `side` that the head, the join or a cross literal needs."""
        needed = [*get_variables(*self.clause.head), *self.shared, *get_literal_variables(*self.cross_literals)]
        return tuple(filter(get_variable_set(*side.body).__contains__, dict.fromkeys(needed)))


def plan_knn_joins(builder: PlanBuilder) -> None:
    for aggregation in list(builder.aggregations.values()):
        source = aggregation.source
        if not (aggregation.aggregator.selects_top_k and builder.is_rewritable(source)):
            continue
        spec, clauses = builder.specs[source], builder.clauses[source]
        shares_corpus = aggregation.aggregator.reads_all_groups
        if shares_corpus:
            # No demand enters such an aggregation, so the join cannot become part of a recursion.
            if aggregation.groups in builder.on_demand:
                continue
            clauses = restrict_to_groups(builder, aggregation)
        elif not builder.can_change_rounds:
            continue
        partitions = [_partition_body(builder, aggregation, clause) for clause in clauses]
        joins = [[partition] for partition in partitions if partition]
        if shares_corpus:
            # The join and the aggregator must see the same corpus, so one join covers all clauses.
            joins = [union] if all(partitions) and _is_cross_product(union := list(filter(None, partitions))) else []
        if joins and not (spec.facts or spec.input or spec.is_certain):
            # The source is copied, because an explanation may read the original.
            name = builder.add_relation(f"{aggregation.relation}.input", source)
            rewritten = [clause for clause, partition in zip(clauses, partitions, strict=True) if not partition]
            for index, join in enumerate(joins):
                rewritten.append(
                    replace(join[0].clause, body=_build_knn_join(builder, aggregation, join, f"{name}{index}"))
                )
            builder.clauses[name] += (replace(clause, relation=name) for clause in rewritten)
            builder.aggregations[aggregation.relation] = replace(aggregation, source=name)


def _is_cross_product(partitions: Sequence[_BodyPartition]) -> bool:
    """Return whether `partitions` pair each left body with each right body, as those of `a and (b or c)` do."""
    pairs = {(frozenset(partition.left.body), frozenset(partition.right.body)) for partition in partitions}
    interfaces = {
        (
            partition.clause.head,
            partition.shared,
            frozenset(partition.cross_literals),
            *(frozenset(partition.get_columns(side)) for side in (partition.left, partition.right)),
        )
        for partition in partitions
    }
    return len(interfaces) == 1 and len(pairs) == len({left for left, _ in pairs}) * len({right for _, right in pairs})


def _partition_body(builder: PlanBuilder, aggregation: Aggregation, clause: Clause) -> _BodyPartition | None:
    """Split the body into two sides with one operand each, by removing as few shared variables as possible."""
    if not all(isinstance(term, Var | Const) for term in clause.head):
        return None
    calls: list[PredicateCall] = []
    operands: Sequence[Expr | None] = clause.head[aggregation.first_var_column :]
    if aggregation.aggregator.ranks_by_probability:
        calls = list(filter(_is_soft_equality, clause.body))
        # Several derivations of one tuple would combine their probabilities, which changes the ranking.
        if len(calls) != 1 or len(builder.clauses[clause.relation]) != 1:
            return None
        operands = calls[0].args
    x, y = operands[:2]
    if not (isinstance(x, Var) and isinstance(y, Var)):
        return None
    comparisons = list(filter(_match_comparison, clause.body))
    others = exclude_literals(clause.body, (*calls, *comparisons))
    joins = [atom for atom in get_joins(others) if atom.relation not in builder.on_demand]
    counts = Counter(variable for atom in joins for variable in get_variables(*atom.args))
    candidates = [variable for variable in counts if counts[variable] > 1 and variable not in (x, y)][:_MAX_CANDIDATES]
    for shared in (subset for size in range(_MAX_SHARED_VARIABLES + 1) for subset in combinations(candidates, size)):
        right_variables = find_connected_variables([y], [get_variable_set(other) - set(shared) for other in others])
        right = [literal for literal in others if right_variables & get_variable_set(literal)]
        left = list(exclude_literals(others, right))
        bound_sets = (get_variable_set(*(atom for atom in joins if atom in side)) for side in (left, right))
        if x not in right_variables and all(bound.issuperset(shared) for bound in bound_sets):
            cross_literals: list[PlanLiteral] = [*calls]
            for literal in comparisons:
                sides = (side for side in (left, right) if get_variable_set(literal) <= get_variable_set(*side))
                next(sides, cross_literals).append(literal)
            return _BodyPartition(clause, _JoinSide(x, left), _JoinSide(y, right), shared, cross_literals)
    return None


def _is_soft_equality(literal: PlanLiteral) -> TypeGuard[PredicateCall]:
    if not isinstance(literal, PredicateCall) or literal.negated:
        return False
    return literal.predicate is PREDICATES["soft_eq"] and literal.types[0] is Type.TENSOR


def _match_comparison(literal: PlanLiteral) -> tuple[Var, str, Var] | None:
    match literal:
        case Test(Apply(function, (Var() as first, Var() as second))) if function.name in _MIRRORED:
            return first, function.name, second
    return None


def _build_knn_join(
    builder: PlanBuilder, aggregation: Aggregation, partitions: Sequence[_BodyPartition], name: str
) -> tuple[PlanLiteral, ...]:
    """Define the relations of both sides and their kNN join, and return the body that reads the join."""
    partition, clause = partitions[0], partitions[0].clause
    head, keys = get_variables(*clause.head), get_variables(*clause.head[: aggregation.key_count])
    shared, is_soft = partition.shared, aggregation.aggregator.ranks_by_probability
    # The side with the group keys goes on the left, where demand for some of the keys can reach it.
    sides = sorted((partition.left, partition.right), key=lambda side: -len(get_variable_set(*side.body) & set(keys)))
    left, right = map(partition.get_columns, sides)
    for relation, columns, is_first in ((f"{name}.left", left, True), (f"{name}.right", right, False)):
        builder.add_relation(relation, clause.relation, [variable.type for variable in columns])
        for index, branch in enumerate(partitions):
            side, other = (branch.left, branch.right)[:: 1 if is_first == (sides[0] is partition.left) else -1]
            guard = _build_semijoin_guard(builder, f"{relation}.filter{index}", clause, other, shared)
            builder.clauses[relation].append(Clause(relation, columns, (*side.body, *guard), clause.span))

    comparisons = [
        (first, operator, second) if first in left else (second, _MIRRORED[operator], first)
        for first, operator, second in filter(None, map(_match_comparison, partition.cross_literals))
    ]
    ordering = get_variables(*clause.head[aggregation.key_count : aggregation.first_var_column])
    pairs = builder.add_relation(f"{name}.pairs", clause.relation, [variable.type for variable in (*left, *right)])
    builder.aggregations[pairs] = KnnJoin(
        relation=pairs,
        aggregator=replace(aggregation.aggregator, name="knn_join", certain=False, reads_marginals=False),
        parameters={"k": aggregation.parameters.get("k", 1)},
        forced=False,
        source=f"{name}.left",
        groups=None,
        key_count=sum(variable in keys for variable in left),
        arg_count=0,
        var_count=0,
        span=aggregation.span,
        right_relation=f"{name}.right",
        compared_columns=(left.index(sides[0].operand), right.index(sides[1].operand)),
        join_columns=tuple((left.index(variable), right.index(variable)) for variable in shared),
        right_group_columns=tuple(right.index(variable) for variable in keys if variable not in left),
        comparisons=tuple((left.index(a), operator, right.index(b)) for a, operator, b in comparisons),
        identity_columns=(
            tuple(index for index, variable in enumerate(left) if variable in head or not is_soft),
            tuple(index for index, variable in enumerate(right) if variable in head or variable in shared),
        ),
        uses_soft_eq=is_soft,
        corpus_side=sides.index(partition.right) if partition.right.operand.type is Type.STRING else None,
        right_order_columns=tuple(right.index(variable) for variable in ordering if variable not in left),
    )
    args = (*left, *(None if variable in left else variable for variable in right))
    return Atom(pairs, args, clause.span), *partition.cross_literals


def _build_semijoin_guard(
    builder: PlanBuilder, name: str, clause: Clause, other: _JoinSide, shared: Sequence[Var]
) -> list[Atom]:
    """Return an atom that restricts a side to the rows that the cheap literals of `other` can match."""
    costs = builder.compute_costs(builder.build_graph())
    if not (body := drop_blocked(get_cheap_literals(builder, other.body, costs))):
        return []
    columns = tuple(variable for variable in shared if variable in get_variable_set(*body))
    builder.define_relation(Clause(name, columns, body, clause.span), clause.relation, certain=True)
    return [Atom(name, columns, clause.span)]
