"""Lints over the dependency graph: undefined and always empty relations, and aggregators that misuse probabilities."""

from collections.abc import Iterable

from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.diagnostics import codes
from neurodl.ir.dependencies import Dependencies, find_reachable, get_adjacency_lists
from neurodl.ir.literals import Atom, PredicateCall, RuleEvent
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedProgram
from neurodl.library.builtins import PREDICATES


def run_lints(program: TypedProgram, graph: Dependencies, symbols: SymbolTable, queried_only: bool) -> None:
    """Run all lints. With `queried_only`, an undefined relation is an error only if a query or evidence needs it."""
    linter = _Linter(program, graph, symbols)
    linter.warn_of_empty_relations()
    linter.warn_of_forced_answers()
    # After an error some rules are missing, so these would be false alarms.
    if not symbols.report.has_errors:
        linter.warn_of_missing_base_cases()
        linter.check_undefined_relations(queried_only)
        linter.warn_of_certain_rankings()


class _Linter:
    def __init__(self, program: TypedProgram, graph: Dependencies, symbols: SymbolTable) -> None:
        self.program, self.graph, self.symbols, self.report = program, graph, symbols, symbols.report
        self._known_names = [*symbols.defined_relations, *symbols.inputs, *symbols.predicates, *PREDICATES]
        # The first use of each relation that has no facts, rules or input.
        self._empty_uses = {
            name: entry.first_use
            for name, entry in symbols.relations.items()
            if entry.first_use and not (entry.is_defined or name in symbols.inputs or name in symbols.skipped_names)
        }

    def warn_of_empty_relations(self) -> None:
        for name, first_use in self._empty_uses.items():
            if (relation := self.program.relations[name]).is_declared:
                hint = f"give it facts, rules or `@file`, or pass its rows in, as with `--input {name}=PATH`"
                reason = "it has no facts, rules or input"
                self.report.add(codes.ALWAYS_EMPTY, relation.span, name=name, reason=reason, hint=hint)
            else:
                self.report.add(codes.UNDEFINED_RELATION, first_use, name=name, candidates=self._known_names)

    def warn_of_missing_base_cases(self) -> None:
        """Report the relations that no rule can derive a row for. One without rules has a warning of its own."""
        rules, relations = self.program.rules, self.program.relations
        empty = {rule.relation for rule in rules} - {facts.relation for facts in self.program.facts}
        empty -= {name for name, node in relations.items() if node.file or node.argument or node.collects_failures}
        empty -= self.symbols.inputs.keys()
        # For each rule, the relations in its positive atoms that are not yet known to have rows.
        missing = [
            {atom.relation for atom in rule.body if isinstance(atom, Atom) and not atom.negated} & empty
            for rule in rules
        ]
        rules_by_dependency: dict[str, list[int]] = {}
        for index, names in enumerate(missing):
            for name in names:
                rules_by_dependency.setdefault(name, []).append(index)
        worklist = [rule.relation for rule, names in zip(rules, missing, strict=True) if not names]
        while worklist:
            empty.discard(name := worklist.pop())
            for index in rules_by_dependency.pop(name, ()):
                missing[index].remove(name)
                if not missing[index]:
                    worklist.append(rules[index].relation)
        for rule, names in zip(rules, missing, strict=True):
            if rule.relation in empty and not is_generated(rule.relation):
                empty.remove(rule.relation)
                reason = f"each of its rules needs a relation without a base case, such as `{min(names)}`"
                hint = "add a fact, or a rule that is not recursive"
                self.report.add(codes.ALWAYS_EMPTY, rule.span, name=rule.relation, reason=reason, hint=hint)

    def check_undefined_relations(self, queried_only: bool) -> None:
        """Report each undefined relation below a negation or an aggregation, where its absence changes results."""
        program = self.program
        if not (undefined := {name for name in self._empty_uses if not program.relations[name].is_declared}):
            return
        unvisited = get_adjacency_lists(self.graph)
        roots = [query.relation for query in program.queries] + [item.relation for item in program.evidence]
        roots += [name for assertion in program.assertions for name in assertion.relations]
        checked = find_reachable(unvisited, roots) if queried_only else self.graph.keys()
        aggregators = {aggregation.relation: aggregation.aggregator.name for aggregation in program.aggregations}
        for name, dependencies in self.graph.items():
            # An `on_error` relation has strict dependencies only to fix the order of evaluation.
            if name not in checked or program.relations[name].collects_failures:
                continue
            cause = f"`{aggregators[name]}`" if name in aggregators else "negation"
            for dependency in (dependency for dependency in dependencies if dependency.is_strict):
                descendants = find_reachable(unvisited, [dependency.relation])
                unvisited |= {relation: [] for relation in descendants}
                for missing in sorted(descendants & undefined):
                    undefined.remove(missing)
                    self.report.add(
                        codes.UNDEFINED_UNDER_NEGATION,
                        self._empty_uses[missing],
                        name=missing,
                        dependent=cause if name in aggregators else "a negation",
                        notes=[f"the {cause} is at {dependency.span}"],
                        candidates=self._known_names,
                    )

    def warn_of_certain_rankings(self) -> None:
        """Report rankings by probability whose input cannot be uncertain. Their kernels report the other cases."""
        program = self.program
        if not (rankings := [node for node in program.aggregations if node.aggregator.ranks_by_probability]):
            return
        origins = {*self.symbols.inputs, *self._empty_uses}
        origins |= {name for name, relation in program.relations.items() if relation.file}
        origins |= {facts.relation for facts in program.facts if facts.weights}
        origins |= {node.relation for node in program.aggregations if node.aggregator.creates_events}
        origins |= {rule.relation for rule in program.rules for node in rule.body if isinstance(node, RuleEvent)}
        uncertain = self._find_dependents(origins.union(*self._find_uncertain_callers().values()))
        for ranking in rankings:
            if ranking.source not in uncertain:
                self.report.add(codes.RANKING_OF_CERTAIN_ROWS, ranking.span, name=ranking.aggregator.name)

    def warn_of_forced_answers(self) -> None:
        """Report each `!` aggregator over a model's uncertain answers, since it takes every one of them as true."""
        relations, aggregations = self.program.relations, self.program.aggregations
        if not (forced := [node for node in aggregations if node.forced and not node.aggregator.reads_marginals]):
            return
        certain = {node.relation for node in aggregations if node.forced or node.aggregator.certain}
        certain |= {name for name, relation in relations.items() if relation.certain or relation.collects_failures}
        for name, callers in self._find_uncertain_callers().items():
            uncertain = self._find_dependents(callers, excluded=certain) if name in self.symbols.predicates else ()
            for node in forced:
                if node.source in uncertain:
                    self.report.add(codes.FORCED_ANSWERS, node.span, aggregator=node.aggregator.name, name=name)

    def _find_uncertain_callers(self) -> dict[str, list[str]]:
        """Map each uncertain predicate to the relations whose rules call it."""
        callers: dict[str, list[str]] = {}
        for rule in self.program.rules:
            for call in rule.body:
                if isinstance(call, PredicateCall) and call.predicate.uncertain:
                    callers.setdefault(call.predicate.name, []).append(rule.relation)
        return callers

    def _find_dependents(self, names: Iterable[str], excluded: Iterable[str] = ()) -> set[str]:
        """Return `names` and the relations that depend on them, on paths that avoid `excluded`."""
        dependents: dict[str, list[str]] = {}
        for name in self.graph.keys() - excluded:
            for dependency in self.graph[name]:
                dependents.setdefault(dependency.relation, []).append(name)
        return find_reachable(dependents, names)
