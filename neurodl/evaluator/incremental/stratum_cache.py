"""A cache of computed strata, which the REPL and `--watch` reuse between executions of an edited program.

A stratum is reused if its fingerprint is unchanged and none of its dependencies is recomputed. Strata that share
state are reused together or not at all. Codes belong to one value dictionary and tags to one derivation graph, so the
cache owns both and shares them with each execution.
"""

from collections.abc import Hashable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import Struct

from neurodl.evaluator.base_facts import InputLoaders
from neurodl.evaluator.context import EvaluationContext
from neurodl.evaluator.events import AnswerEventTable
from neurodl.evaluator.incremental.fingerprints import StratumFingerprint, StratumKey, Versions, compute_fingerprints
from neurodl.evaluator.storage.relations import StoredRelation
from neurodl.evaluator.strata import StratumEvaluator
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.ir.names import is_generated
from neurodl.plan.nodes import Stratum
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution
from neurodl.runtime.filesystem.change_detection import FileStamp, TrackingPolicy, has_any_file_changed
from neurodl.runtime.options import Options
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.types import Type

# An entry is evicted after this many consecutive runs that do not use it.
_MAX_IDLE_RUNS = 32
# The dictionary and the graph never shrink, so the cache is reset once their total size exceeds both
# `_MIN_RESET_SIZE` and `_MAX_GROWTH` times their size after the first run.
_MAX_GROWTH, _MIN_RESET_SIZE = 3, 2**21


class _CacheEntry(Struct):
    digest: bytes
    relations: list[StoredRelation]
    # For each relation: the origin of its input, if that had duplicate records.
    merged_origins: list[str | None]
    # Whether the stratum or any of its dependencies has events.
    is_uncertain: bool
    # The numbers of the runs that computed it and that last used it.
    computed_in: int
    last_used_in: int
    # The result of `_CachingEvaluator._get_dependency_versions` when it was computed.
    dependency_versions: Hashable = None


class StratumCache:
    """The relations of earlier executions, by stratum. Only one `open_execution` block may be active at a time."""

    def __init__(self) -> None:
        self.run_count = 0
        # The user's relations that the latest run computed instead of reusing.
        self.computed_names: list[str] = []
        self._options: Options | None = None
        self._input_versions: Versions = {}
        self._declarations: Versions = {}
        self._reset_state()

    def _reset_state(self) -> None:
        self.entries: dict[StratumKey, _CacheEntry] = {}
        # The state of each file that a function or predicate has looked up.
        self.file_stamps: dict[Path, FileStamp] = {}
        self._dictionary = ValueDictionary()
        self._image_versions: dict[str, str | None] = {}
        self._initial_size: int | None = None
        self._discard_events()

    def _discard_events(self) -> None:
        self.entries = {key: entry for key, entry in self.entries.items() if not entry.is_uncertain}
        # The derivation graph, or None if the provenance's tags cannot outlive an execution.
        self.graph: Sized | None = None
        self._answer_events: AnswerEventTable | None = None

    @contextmanager
    def open_execution(
        self, options: Options, input_versions: Versions, declarations: Versions, model_answers: dict[str, Any]
    ) -> Iterator[Execution]:
        """Yield an execution that shares this cache's dictionary. The block must evaluate and report the results.

        `compute_fingerprints` describes `input_versions` and `declarations`.
        """
        if (
            options != self._options
            or self._get_size() > max(_MIN_RESET_SIZE, _MAX_GROWTH * (self._initial_size or 0))
            # The dictionary holds handles to image files, which are invalid once those files change.
            or has_any_file_changed(self.file_stamps)
            or any(input_versions.get(name) != version for name, version in self._image_versions.items())
        ):
            self._reset_state()
        self._options, self._input_versions, self._declarations = options, input_versions, declarations
        self.policy = TrackingPolicy(options, self.file_stamps)
        try:
            yield Execution(options, Database(dictionary=self._dictionary, model_answers=model_answers), self.policy)
        except BaseException:
            # The derivation graph may have been left in an inconsistent state.
            self._discard_events()
            raise
        if self._initial_size is None:
            self._initial_size = self._get_size()

    def _get_size(self) -> int:
        return len(self._dictionary) + len(self.graph or ())

    def create_evaluator(self, context: EvaluationContext, inputs: InputLoaders) -> StratumEvaluator:
        """Return an evaluator that reuses cached strata, for an execution that `open_execution` has yielded."""
        if context.execution.service(PredictionLog).is_enabled:
            # A restored stratum would leave its predictions out of the log.
            return StratumEvaluator(context, inputs)
        for spec in context.specs.values():
            if spec.input and Type.TENSOR in spec.types:
                self._image_versions[spec.input] = self._input_versions.get(spec.input)
        self.run_count, self.computed_names = self.run_count + 1, []
        oldest = self.run_count - _MAX_IDLE_RUNS
        self.entries = {key: entry for key, entry in self.entries.items() if entry.last_used_in >= oldest}
        self.graph = context.provenance.share_tags(self.graph)
        if self.graph is not None:
            context.answer_events = self._answer_events = self._answer_events or context.answer_events
        fingerprints = compute_fingerprints(context.plan, self._input_versions, self._declarations)
        return _CachingEvaluator(context, inputs, self, fingerprints)


class _CachingEvaluator(StratumEvaluator):
    """Restores the strata whose entries in `cache` are up to date, and computes and stores the others."""

    def __init__(
        self,
        context: EvaluationContext,
        inputs: InputLoaders,
        cache: StratumCache,
        fingerprints: list[StratumFingerprint],
    ) -> None:
        super().__init__(context, inputs)
        self._cache = cache
        self._fingerprints = {fingerprint.key: fingerprint for fingerprint in fingerprints}
        self._keys: dict[str, StratumKey] = {}
        self._uncertain: set[StratumKey] = set()
        self._keys_by_state: dict[Hashable, list[StratumKey]] = {}
        # For each stratum: the strata of the evidence that is observed before it runs.
        self._evidence: dict[StratumKey, tuple[StratumKey, ...]] = {}
        # For each stratum: the number of the run that computed, or will compute, its relations.
        self._versions: dict[StratumKey, int] = {}
        observed: tuple[StratumKey, ...] = ()
        evidence_names = {evidence.relation for evidence in context.plan.evidence}
        for stratum, fingerprint in zip(context.plan.strata, fingerprints, strict=True):
            key = self._keys[stratum.relations[0].name] = fingerprint.key
            entry = cache.entries.get(key)
            self._versions[key] = entry.computed_in if entry and entry.digest == fingerprint.digest else cache.run_count
            for state in fingerprint.shared_state:
                self._keys_by_state.setdefault(state, []).append(key)
            self._evidence[key] = observed if stratum.clauses or stratum.aggregation else ()
            if any(spec.name in evidence_names for spec in stratum.relations):
                observed += (key,)
        while self._mark_outdated():
            pass

    def _mark_outdated(self) -> bool:
        """Mark the strata whose dependencies have changed for recomputation, and return whether there were any."""
        cache, versions, has_changed = self._cache, self._versions, False
        self._state_versions = {
            state: frozenset(enumerate((key, versions[key]) for key in keys))
            for state, keys in self._keys_by_state.items()
        }
        for key in [key for key, version in versions.items() if version < cache.run_count]:
            if cache.entries[key].dependency_versions != self._get_dependency_versions(key):
                versions[key], has_changed = cache.run_count, True
        return has_changed

    def _get_dependency_versions(self, key: StratumKey) -> Hashable:
        """Return the versions of the strata that a stratum reads, is conditioned on, or shares state with."""
        fingerprint, entry = self._fingerprints[key], self._cache.entries[key]
        dependencies = [*fingerprint.dependencies, *(self._evidence[key] if entry.is_uncertain else ())]
        state_versions = tuple(self._state_versions[state] for state in fingerprint.shared_state)
        return tuple((other, self._versions[other]) for other in dependencies), state_versions

    def compute_stratum(self, stratum: Stratum) -> None:
        cache, key = self._cache, self._keys[stratum.relations[0].name]
        if self._versions[key] == cache.run_count:
            cache.entries.pop(key, None)
            super().compute_stratum(stratum)
            cache.computed_names += [spec.name for spec in stratum.relations if not is_generated(spec.name)]
            return self._store_entry(stratum, self._fingerprints[key])
        entry = cache.entries[key]
        entry.last_used_in = cache.run_count
        if entry.is_uncertain:
            self._uncertain.add(key)
        for spec, relation, origin in zip(stratum.relations, entry.relations, entry.merged_origins, strict=True):
            self.context.relations[spec.name] = StoredRelation(relation.get_table())
            if spec.input and origin:
                self.base_facts.merged_origins[spec.input] = origin

    def _store_entry(self, stratum: Stratum, fingerprint: StratumFingerprint) -> None:
        cache, context, key = self._cache, self.context, fingerprint.key
        relations = [context.relations[spec.name] for spec in stratum.relations]
        has_tags = fingerprint.creates_events or any(relation.is_tagged for relation in relations)
        is_uncertain = context.tracks_tags and (has_tags or not self._uncertain.isdisjoint(fingerprint.dependencies))
        if is_uncertain:
            self._uncertain.add(key)
        is_partial = context.stops_early or context.execution.options.dry_run
        # A function that writes or fetches must run each time, even if its result was memoized by another rule.
        has_side_effects = cache.policy.has_side_effects and (fingerprint.has_cost or fingerprint.shared_state)
        if is_partial or has_side_effects or fingerprint.digest is None or (is_uncertain and cache.graph is None):
            return
        # An on-demand relation keeps growing until all its callers are done.
        if not stratum.seed_relations:
            relations = [StoredRelation(relation.get_table()) for relation in relations]
        origins = [self.base_facts.merged_origins.get(spec.input or "") for spec in stratum.relations]
        entry = _CacheEntry(fingerprint.digest, relations, origins, is_uncertain, cache.run_count, cache.run_count)
        cache.entries[key] = entry
        entry.dependency_versions = self._get_dependency_versions(key)
