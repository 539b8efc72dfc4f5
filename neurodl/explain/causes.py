"""Attributes the rows that differ between two runs to the facts, model answers and rules that differ.

The derivations of both runs form one graph, whose nodes are identified by content. A derivation may rely on rows that
only the other run has, through a negation or an aggregate. So each of these is a `_Pattern` that both runs expand.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import compress, repeat
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from neurodl.errors import Span
from neurodl.explain.instrumentation import InstrumentedProgram, Probe
from neurodl.explain.proofs.witnesses import Premise, Witness, WitnessProbes
from neurodl.foreign.rows import InputRows
from neurodl.ir.literals import Atom, Equal, PredicateCall
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedProgram
from neurodl.ir.terms import Apply, Const, Term
from neurodl.runtime.execution import Execution
from neurodl.values.types import Type

type Row = tuple[Any, ...]


class Source(NamedTuple):
    """Something that a derivation uses and that no rule derives. For a rule, `name` is its text."""

    kind: Literal["fact", "model", "call", "rule"]
    name: str
    values: Row = ()


class _Pattern(NamedTuple):
    """The rows of `relation` that have `values` in the columns `mask`."""

    relation: str
    types: tuple[Type, ...]
    mask: tuple[bool, ...]
    values: Row


class Run(Struct, eq=False):
    """One side of a comparison. `states` has the probability of each fact, and the answer to each call."""

    program: TypedProgram
    loaders: Mapping[str, Callable[[], InputRows]]
    execution: Execution
    states: dict[Source, Any]


def find_causes(runs: Sequence[Run], rows: Sequence[tuple[str, Row]], max_count: int) -> list[list[Source]]:
    """For each (relation, stored row) in `rows`, return up to `max_count` sources whose `states` differ.

    It adds the states of facts, functions and rules. The caller supplies those of models.
    """
    graph, targets = _DependencyGraph(), []
    for run in runs:
        run.loaders = {name: cache(loader) for name, loader in run.loaders.items()}
        run.states |= {Source("rule", _normalize_rule(rule.span)): rule.span for rule in run.program.rules}
    for name, row in rows:
        candidates = (run.program.relations[name].types for run in runs if name in run.program.relations)
        targets.append(
            [_Pattern(name, types, (True,) * len(row), row) for types in set(candidates) if len(types) == len(row)]
        )
        graph.patterns.update(targets[-1])
    expanded: set[_Pattern] = set()
    while pending := graph.patterns - expanded:
        expanded |= pending
        for run in runs:
            graph.expand_patterns(run, pending)
    for run in runs:
        _read_facts(run, {source.name for source in graph.sources if source.kind == "fact"})
    old, new = (run.states for run in runs)
    changed = [
        source
        for source in graph.sources
        if (source in old) != (source in new) or (source.kind != "rule" and old.get(source) != new.get(source))
    ]
    changed.sort(key=lambda source: (source.kind != "rule", source.name, repr(source.values)))
    causes = graph.propagate_causes(changed, max_count)
    return [list(dict.fromkeys(cause for node in nodes for cause in causes[node]))[:max_count] for nodes in targets]


class _DependencyGraph:
    def __init__(self) -> None:
        self.patterns: set[_Pattern] = set()
        self.sources: set[Source] = set()
        # The nodes that depend on each source, pattern or derived (relation, row).
        self._users: defaultdict[Hashable, list[Hashable]] = defaultdict(list)

    def expand_patterns(self, run: Run, patterns: Iterable[_Pattern]) -> None:
        """Add the derivations in `run` of the rows that match `patterns`."""
        probes, grouped, selections = (
            InstrumentedProgram(run.program, run.loaders, run.execution),
            defaultdict(list),
            [],
        )
        for pattern in patterns:
            grouped[pattern[:3]].append(pattern.values)
        for (name, types, mask), rows in grouped.items():
            if (relation := run.program.relations.get(name)) and relation.types == types:
                key_types, variables = list(compress(types, mask)), tuple(map(probes.create_variable, types))
                keys = probes.declare_relation(key_types, relation.span, certain=True)
                columns = list(map(probes.dictionary.encode_constants, zip(*rows, strict=True), key_types))
                probes.inputs[keys] = partial(InputRows, columns, len(rows), "")
                body = [
                    Atom(keys, tuple(compress(variables, mask)), relation.span),
                    Atom(name, variables, relation.span),
                ]
                probe = probes.add_probe(variables, body, relation.span, certain=True)
                selections.append((name, types, mask, probe, WitnessProbes(probes, name, selection=probe.relation)))
        if selections:
            probes.evaluate()
        for name, types, mask, probe, witnesses in selections:
            witnesses.check_derivation_count()
            for row in _create_decoder(probes, probe)(probe.variables):
                self._users[name, row].append(_Pattern(name, types, mask, tuple(compress(row, mask))))
            for witness in witnesses.witnesses:
                run.execution.check_limits("searching for causes")
                decode = _create_decoder(probes, witness.probe)
                heads = list(zip(repeat(witness.goal.relation), decode(witness.head)))
                for nodes in self._iter_dependencies(run, witness, decode):
                    for node, head in zip(nodes, heads, strict=False):
                        self._users[node].append(head)
                        if isinstance(node, Source):
                            self.sources.add(node)
                        elif isinstance(node, _Pattern):
                            self.patterns.add(node)

    def _iter_dependencies(
        self, run: Run, witness: Witness, decode: Callable[[Sequence[Term]], list[Row]]
    ) -> Iterator[Iterable[Hashable]]:
        """Yield, for each thing that the derivations of `witness` use, its node in each of them."""

        def build_patterns(name: str, args: Sequence[Term | None]) -> list[_Pattern]:
            types = run.program.relations[name].types
            mask = (*(arg is not None for arg in args), *[False] * (len(types) - len(args)))
            return [_Pattern(name, types, mask, row) for row in decode([arg for arg in args if arg is not None])]

        name = witness.goal.relation
        if witness.rule is None:
            if aggregation := next((item for item in run.program.aggregations if item.relation == name), None):
                for source in filter(None, (aggregation.source, aggregation.groups)):
                    yield build_patterns(source, witness.head[: aggregation.key_count])
            elif not is_generated(name):
                yield (Source("fact", name, row) for row in decode(witness.head))
            return
        if all(query.relation != name for query in run.program.queries if is_generated(name)):
            yield repeat(Source("rule", _normalize_rule(witness.rule.span)))
        for item in witness.items:
            if isinstance(item, Premise):
                yield zip(repeat(item.goal.relation), decode(item.args))
            elif isinstance(literal := item.literal, Atom):
                yield build_patterns(literal.relation, literal.args)
            elif isinstance(literal, PredicateCall):
                inputs = decode([arg for arg in compress(literal.args, literal.predicate.bound) if arg])
                yield (Source("model", literal.predicate.name, row) for row in inputs)
            elif isinstance(literal, Equal) and isinstance(call := literal.right, Apply):
                sources = [Source("call", call.function.name, row) for row in decode(call.args)]  # type: ignore[arg-type]
                run.states.update(zip(sources, decode([literal.left]), strict=True))  # type: ignore[list-item]
                yield sources

    def propagate_causes(self, sources: Sequence[Source], max_count: int) -> dict[Hashable, list[Source]]:
        """Return the first `max_count` of `sources` that each node depends on. The users of a full node are full."""
        causes: dict[Hashable, list[Source]] = defaultdict(list)
        for source in sources:
            stack: list[Hashable] = [source]
            while stack:
                for user in self._users.get(stack.pop(), ()):
                    if len(user_causes := causes[user]) < max_count and user_causes[-1:] != [source]:
                        user_causes.append(source)
                        stack.append(user)
        return causes


def _read_facts(run: Run, names: set[str]) -> None:
    """Add the probability of each fact and input row of the relations `names` to `run.states`."""
    probes, probe_by_name = InstrumentedProgram(run.program, run.loaders, run.execution), {}
    # Evidence would make the facts' probabilities depend on one another.
    probes.program = replace(run.program, evidence=())
    for name in sorted(names & run.program.relations.keys()):
        if base_name := probes.get_base_relation(name):
            relation = run.program.relations[name]
            variables = tuple(map(probes.create_variable, relation.types))
            probe_by_name[name] = probes.add_probe(
                variables, [Atom(base_name, variables, relation.span)], relation.span, certain=False
            )
    if probe_by_name:
        probes.evaluate()
    for name, probe in probe_by_name.items():
        rows, values = _create_decoder(probes, probe)(probe.variables), probes.report_tags(probe.table).values.tolist()
        run.states.update(zip((Source("fact", name, row) for row in rows), values, strict=True))


def _create_decoder(probes: InstrumentedProgram, probe: Probe) -> Callable[[Sequence[Term]], list[Row]]:
    """Return a function from terms to their constants in each row of `probe`."""
    pairs, size = zip(probe.variables, probe.table.columns, strict=True), probe.table.size
    columns: dict[Term, list[Any]] = {
        variable: probes.dictionary.decode_constants(codes, variable.type) for variable, codes in pairs
    }

    def decode_terms(terms: Sequence[Term]) -> list[Row]:
        values = [[term.value] * size if isinstance(term, Const) else columns[term] for term in terms]
        return list(zip(*values, strict=True)) if terms else [()] * size

    return decode_terms


def _normalize_rule(span: Span) -> str:
    """Return the tokens of a rule, so that its layout and its comments do not count as a change."""
    tokens = re.findall(r'"(?:\\.|[^"\\])*"|//.*|/\*(?s:.*?)\*/|\w+|\S', span.text)
    return " ".join(token for token in tokens if not token.startswith(("//", "/*")))
