"""Translates `assert formula` to the rules of generated relations whose rows are its counter-examples.

    assert a(x, y) implies b(x)            #assert1(x, y) = a(x, y) and not b(x)
    assert not a(x, _)                     #assert1(x, y) = a(x, y)
    assert a(x, y) and b(y)                #assert1() = not (a(x, y) and b(y))

`forall` is treated as its implication, and `not exists` as the negation of its body.
"""

from collections.abc import Iterable, Iterator

from neurodl.compiler.checks.resolve import hir
from neurodl.compiler.checks.resolve.formulas import FormulaResolver
from neurodl.compiler.checks.resolve.hir import Formula, HirAggregate, HirAtom, HirJunction, HirNegation, HirVariable
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.syntax import tree
from neurodl.ir.names import is_generated

# A premise of None is true, and a conclusion of None is false.
type _Implication = tuple[Formula | None, Formula | None]


def resolve_assertion(node: tree.SyntaxNode, resolver: FormulaResolver, name: str) -> list[hir.HirRule]:
    """Return one rule for each way in which the formula `node` can be false. Their relations start with `name`."""
    symbols, rules = resolver.symbols, []
    if isinstance(node, tree.Not) and isinstance(node.operand, tree.And | tree.Or):
        implications: Iterable[_Implication] = [(resolver.resolve_formula(node.operand), None)]
    else:
        implications = _split_formula(node, resolver.resolve_formula(node))
    for index, (premise, conclusion) in enumerate(implications):
        headings = _find_columns(premise, symbols) if premise else {}
        relation = symbols.resolve_relation(f"{name}.{index}", len(headings), node.span)
        assert relation
        relation.is_defined = relation.is_hidden = True
        relation.type_vars = [variable.type_var for variable in headings]
        relation.column_names = dict(enumerate(headings.values()))
        literals = [*_get_conjuncts(premise), *([HirNegation(conclusion, conclusion.span)] if conclusion else [])]
        expressions = [node for literal in hir.walk_formulas(literals) for node in hir.get_expressions(literal)]
        handled = hir.find_null_handled_variables(expressions)
        for column, variable in enumerate(headings):
            # A counter-example has a null wherever the formula can match one.
            if symbols.has_nulls and (variable.is_wildcard or variable in handled):
                relation.nullable_indices.add(column)
            variable.is_wildcard = False
        head = hir.HirHead(relation.name, list(headings))
        rules.append(hir.HirRule([head], hir.join_formulas(literals, node.span), node.span))
    return rules


def _split_formula(node: tree.SyntaxNode, formula: Formula) -> Iterator[_Implication]:
    """Yield implications (premise, conclusion) that together equal `formula`, the resolved form of `node`."""
    match node, formula:
        case tree.Implies(), HirJunction(operands=[HirNegation() as premise, conclusion]):
            yield premise.operand, conclusion
        case tree.Not(operand=tree.AtomNode()), HirNegation():
            yield formula.operand, None
        case (tree.AggregateNode(), HirAggregate() as quantifier) if _is_quantifier(quantifier, "forall"):
            yield _get_witnesses(quantifier), None
        case (tree.Not(), HirNegation(HirAggregate() as quantifier)) if _is_quantifier(quantifier, "exists"):
            yield _get_witnesses(quantifier), None
        case tree.And(), HirJunction() if _are_separable(node, formula):
            for child, operand in zip(node.operands, formula.operands, strict=True):
                yield from _split_formula(child, operand)
        case _:
            if actual_values := _find_actual_values(formula):
                yield actual_values
            yield None, formula


def _are_separable(node: tree.And, conjunction: HirJunction) -> bool:
    """Return whether the operands can be checked one by one: each is universal, or they share no variable."""
    variable_count = sum(len(operand.variables) for operand in conjunction.operands)
    are_universal = all(isinstance(operand, tree.Implies | tree.Not) for operand in node.operands)
    return are_universal or variable_count == len(conjunction.variables)


def _is_quantifier(aggregate: HirAggregate, name: str) -> bool:
    return aggregate.aggregator.name == name and not aggregate.forced


def _get_witnesses(quantifier: HirAggregate) -> Formula:
    """Return the formula whose solutions make an `exists` true or a `forall` false."""
    return hir.join_formulas(
        [*_get_conjuncts(quantifier.group_body), *_get_conjuncts(quantifier.body)], quantifier.span
    )


def _find_actual_values(formula: Formula) -> tuple[Formula, Formula] | None:
    """For `n := count(...) and n == 3`, return the implication that shows the actual `n`, if there is only one."""
    conjuncts = _get_conjuncts(formula)
    tests: list[Formula] = [node for node in conjuncts if isinstance(node, hir.HirConstraint)]
    totals = [node for node in conjuncts if isinstance(node, HirAggregate) and node.aggregator.is_additive]
    results = hir.collect_variables(result for total in totals for result in total.results or ())
    if not (tests and totals) or len(tests) + len(totals) < len(conjuncts) or any(node.group_body for node in totals):
        return None
    if hir.collect_variables(tests).keys() - results.keys():
        return None
    return hir.join_formulas([*totals], formula.span), hir.join_formulas(tests, formula.span)


def _get_conjuncts(formula: Formula | None) -> list[Formula]:
    if isinstance(formula, HirJunction) and formula.is_conjunction:
        return [conjunct for operand in formula.operands for conjunct in _get_conjuncts(operand)]
    return [formula] if formula else []


def _find_columns(formula: Formula, symbols: SymbolTable) -> dict[HirVariable, str]:
    """Return the variables that every solution of `formula` binds, each with its heading."""
    match formula:
        case HirJunction():
            operands = [_find_columns(operand, symbols) for operand in formula.operands]
            headings = {variable: heading for operand in operands for variable, heading in operand.items()}
            is_bound = any if formula.is_conjunction else all
            return {key: headings[key] for key in headings if is_bound(key in operand for operand in operands)}
        case HirAtom(target=str() as name):
            relation = symbols.relations[name]
            names = [column.name for column in relation.declared or ()] or [None] * len(formula.args)
            return {
                arg: (names[index] or relation.column_names.get(index, "_")) if arg.is_wildcard else arg.spans[0].text
                for index, arg in enumerate(formula.args)
                if isinstance(arg, HirVariable)
            }
        case HirAggregate(results=list() as results):
            variables = hir.collect_variables([*formula.groups, *results])
        case HirAtom() | hir.HirConstraint():
            variables = formula.variables
        case _:
            variables = {}
    return {variable: variable.spans[0].text for variable in variables if not is_generated(variable.name)}
