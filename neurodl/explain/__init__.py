"""Explanations: the proofs of a fact that holds, and the failing literals of one that does not.

Both come from evaluating the program again with added *probe* relations, which record the bindings of its rules.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial

from msgspec.structs import replace

from neurodl.explain.explanation import Explanation, Proof
from neurodl.explain.instrumentation import InstrumentedProgram
from neurodl.explain.model import Influence, Step, Stop
from neurodl.explain.proofs.prover import prove_fact
from neurodl.explain.pruned_relations import bound_program, find_objectives
from neurodl.explain.why_not.cause_search import CauseSearch, DeadlineExecution
from neurodl.explain.why_not.stop_finder import StopFinder
from neurodl.foreign.rows import InputRows
from neurodl.ir.literals import Atom, Equal, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedProgram
from neurodl.ir.terms import Const, Expr, get_variables

__all__ = ["DeadlineExecution", "Explanation", "Influence", "Proof", "Step", "Stop", "explain_query"]


def explain_query(
    program: TypedProgram, loaders: Mapping[str, Callable[[], InputRows]], execution: DeadlineExecution
) -> Explanation:
    """Explain the only query of `program`. If it has wildcards, the explained fact is that some row matches it."""
    [query] = program.queries
    loaders = {name: cache(loader) for name, loader in loaders.items()}
    instrument = partial(InstrumentedProgram, loaders=loaders, execution=execution)
    explanation = Explanation(fact=query.name, holds=False, evidence=[evidence.text for evidence in program.evidence])
    relation, args, open_columns = _get_selection(program, query.relation)
    objectives = find_objectives(instrument(program), relation, open_columns)
    if (objective := objectives.get(relation)) and not open_columns >= {objective.column, *objective.payload}:
        # Pruning may drop some derivations of an uncertain row, so only a certain result is final.
        pruned = replace(explanation, notes=[])
        if prove_fact(instrument(program, objectives=objectives), query.relation, (), pruned).is_certain:
            return pruned
        if isinstance(value := args[objective.column], Const):
            program = bound_program(instrument(program, objectives=objectives), relation, objectives, value)
        objectives = {}
    create_probes = partial(instrument, program, objectives=objectives)
    negated_subgoals = prove_fact(create_probes(), query.relation, (), explanation).negated_subgoals
    if explanation.holds:
        CauseSearch(create_probes, execution).explain_negations(explanation, negated_subgoals)
        return explanation
    stop_finder = StopFinder(probes := create_probes(), relation, args)
    if probes.rules[relation]:
        probes.evaluate()
    CauseSearch(create_probes, execution).explain_stops(explanation, stop_finder.find_stops())
    if relation in loaders or any(facts.relation == relation for facts in program.facts):
        explanation.notes.append(f"It is not among the possible facts and input rows of `{relation}`.")
    if not explanation.stops:
        explanation.notes.append(f"No rule derives `{relation}`.")
    return explanation


def _get_selection(program: TypedProgram, name: str) -> tuple[str, list[Expr | None], set[int]]:
    """Return the relation that the query relation `name` selects from, its arguments, and its unconstrained columns."""
    if not is_generated(name):
        arity = len(program.relations[name].types)
        return name, [None] * arity, set(range(arity))
    body = next(rule.body for rule in program.rules if rule.relation == name)
    atom = next(literal for literal in body if isinstance(literal, Atom) and not is_generated(literal.relation))
    equations = [literal for literal in body if isinstance(literal, Equal) and not get_variables(literal.right)]
    values = {equation.left: equation.right for equation in equations}
    joined = get_literal_variables(*(literal for literal in body if literal is not atom))
    singletons = [arg for arg in get_variables(*atom.args) if arg not in joined and atom.args.count(arg) == 1]
    open_columns = {column for column, arg in enumerate(atom.args) if arg is None or arg in singletons}
    return atom.relation, [arg and values.get(arg, arg) for arg in atom.args], open_columns
