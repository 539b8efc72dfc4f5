"""Fingerprints each stratum by hashing its definition, ignoring source positions and the numbers of generated names."""

from collections import Counter
from collections.abc import Hashable, Mapping
from hashlib import blake2b
from os.path import dirname
from string import digits
from typing import Any

from msgspec import Struct

from neurodl.errors import Span
from neurodl.foreign.aggregator import Aggregator
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.ir.literals import RuleEvent
from neurodl.ir.names import is_generated
from neurodl.ir.program import FactSet
from neurodl.ir.terms import Const, Var
from neurodl.plan.nodes import Plan, RelationSpec, Stratum

# Identifies a stratum across plans: its relation names, and a counter for strata whose names are equal.
type StratumKey = tuple[tuple[str, ...], int]
# By name: a text that changes whenever the named input or declaration may have changed.
type Versions = Mapping[str, str]


class StratumFingerprint(Struct):
    key: StratumKey
    # A hash of everything that determines its rows, apart from its dependencies. None if an input has no version.
    digest: bytes | None
    dependencies: list[StratumKey]
    # The mutable state that it shares with other strata, such as the events of a probabilistic rule.
    shared_state: list[Hashable]
    creates_events: bool
    has_cost: bool


def compute_fingerprints(plan: Plan, input_versions: Versions, declarations: Versions) -> list[StratumFingerprint]:
    """Return each stratum's fingerprint. `declarations` has the versions of plugins' functions and predicates."""
    builder = _FingerprintBuilder(plan, input_versions, declarations)
    return list(map(builder.build_fingerprint, plan.strata))


class _FingerprintBuilder:
    """Normalizes and hashes strata in plan order. Generated names are renumbered from 0 within each stratum."""

    def __init__(self, plan: Plan, input_versions: Versions, declarations: Versions) -> None:
        self._plan, self._input_versions, self._declarations = plan, input_versions, declarations
        self._entities_digest = _compute_digest((plan.entities, plan.variants))
        self._name_counts: Counter[tuple[str, ...]] = Counter()
        # By relation name: its stratum, and its index in that stratum.
        self._locations: dict[str, tuple[StratumKey, int]] = {}
        self._on_demand: set[StratumKey] = set()

    def build_fingerprint(self, stratum: Stratum) -> StratumFingerprint:
        names = tuple(spec.name.rstrip(digits) if is_generated(spec.name) else spec.name for spec in stratum.relations)
        self._name_counts[names] += 1
        key = names, self._name_counts[names]
        self._locations.update({spec.name: (key, index) for index, spec in enumerate(stratum.relations)})
        self._fingerprint = fingerprint = StratumFingerprint(key, None, [], [], False, False)
        self._generated_ids: dict[Hashable, int] = {}
        if stratum.seed_relations:
            self._on_demand.add(key)
        node = stratum.relations, stratum.clauses, stratum.aggregation, stratum.seed_relations
        normalized = self._normalize_node(node)
        if all(spec.input in self._input_versions for spec in stratum.relations if spec.input):
            fingerprint.digest = _compute_digest(normalized)
        # The rows of an on-demand relation depend on all its callers.
        demands = [("demand", other) for other in fingerprint.dependencies if other in self._on_demand]
        fingerprint.shared_state = list(dict.fromkeys([*fingerprint.shared_state, *demands]))
        fingerprint.dependencies = [other for other in dict.fromkeys(fingerprint.dependencies) if other != key]
        return fingerprint

    def _normalize_node(self, node: Any) -> Any:
        match node:
            case tuple():
                return tuple(map(self._normalize_node, node))
            case dict():
                return self._normalize_node(tuple(node.items()))
            case Var():
                return self._get_generated_id(node.name) if is_generated(node.name) else node.name, node.type
            case Const():
                return node
            case Span():
                # Relative paths are resolved against the directory of the source file.
                return dirname(node.source.name)
            case FactSet():
                return node.columns, node.size, node.weights, node.exclusive
            case Function() | Predicate():
                return self._normalize_foreign(node)
            case Aggregator():
                self._fingerprint.creates_events |= node.creates_events
                return node.name
            case RuleEvent():
                self._fingerprint.creates_events = True
                self._fingerprint.shared_state.append(("event", node.event))
                normalized = self._normalize_node((node.key_variables, node.weights))
                return self._get_generated_id(node.event), node.name, node.member, normalized
            case RelationSpec():
                return self._normalize_relation(node)
            case Struct():
                return type(node).__name__, *self._normalize_fields(node)
            case str() if type(node) is str and node in self._locations:
                self._fingerprint.dependencies.append(self._locations[node][0])
                return self._locations[node]
        return node

    def _normalize_fields(self, node: Struct, *excluded: str) -> list[Any]:
        fields = (field for field in node.__struct_fields__ if field not in excluded)
        return [self._normalize_node(getattr(node, field)) for field in fields]

    def _get_generated_id(self, generated: Hashable) -> int:
        return self._generated_ids.setdefault(generated, len(self._generated_ids))

    def _normalize_relation(self, spec: RelationSpec) -> Any:
        if spec.holds_failures:
            self._fingerprint.shared_state.append(("failures", spec.name))
        entities = spec.variant and (spec.variant, self._use_entities())
        fields = self._normalize_fields(spec, "label", "span", "input", "variant")
        return self._input_versions.get(spec.input or ""), entities, *fields

    def _normalize_foreign(self, foreign: Function | Predicate) -> Any:
        fingerprint = self._fingerprint
        fingerprint.has_cost |= foreign.cost > 0
        if foreign.on_error:
            fingerprint.shared_state.append(("failures", foreign.on_error))
        signature = foreign.name, foreign.doc, self._declarations.get(foreign.name)
        if isinstance(foreign, Function):
            return signature, self._use_entities() if foreign.creates else None
        if foreign.uncertain:
            fingerprint.creates_events = True
            fingerprint.shared_state.append(("answers", foreign.name))
        entities = self._use_entities() if foreign.name in self._plan.variants else None
        return signature, foreign.bound, entities, self._normalize_node(foreign.reads)

    def _use_entities(self) -> bytes:
        self._fingerprint.shared_state.append("entities")
        return self._entities_digest


def _compute_digest(normalized: object) -> bytes:
    return blake2b(repr(normalized).encode(errors="surrogatepass"), digest_size=16).digest()
