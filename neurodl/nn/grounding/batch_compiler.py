"""Grounds a program for the samples of a batch, and compiles the outputs to circuits, which it caches by layout."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor

from neurodl.api.data.facts import Facts, FactSource
from neurodl.api.jobs.job import Job
from neurodl.api.program import Program
from neurodl.columns.groups import argsort_rows, group_rows
from neurodl.columns.table import Table
from neurodl.compiler.planner import plan_program
from neurodl.evaluator import evaluate_plan
from neurodl.evaluator.base_facts import encode_facts
from neurodl.foreign.nulls import get_comparison_order, restore_nulls
from neurodl.foreign.provenance import Provenance
from neurodl.foreign.rows import InputRows
from neurodl.ir import program as ir
from neurodl.nn.circuit.layered_circuit import ArithmeticCircuit
from neurodl.nn.circuit.shannon_expansion import MAX_EXPANDED_PROOFS
from neurodl.nn.grounding.aggregators import broadcast_group_sums, make_differentiable
from neurodl.nn.grounding.sample_stacking import SAMPLES_RELATION, StackedFacts, add_sample_column, stack_rows
from neurodl.nn.inputs import FactLayout
from neurodl.nn.lru_cache import LruCache
from neurodl.nn.provenances.proofs import DifferentiableTopK
from neurodl.nn.provenances.registry import DEBUG_PROVENANCE, PROOF_PROVENANCES, create_differentiable_provenance
from neurodl.nn.slots import BatchContext, ExtraSlots, SlotTable
from neurodl.plan import Plan
from neurodl.probability import get_provenance_class
from neurodl.runtime.execution import Execution
from neurodl.values.python import to_python

type Tuples = list[tuple[Any, ...]]
type OutputTuples = Mapping[str, Tuples | None]
# The facts of a proof, each as (is_true, relation, tuple).
type InputProof = list[tuple[bool, str | None, Any]]
type Rewrite = Callable[[ir.TypedProgram], ir.TypedProgram]
# The samples of one execution: each group with the job that has its rows.
type Members = list[tuple[SampleGroup, Job]]
type Loaders = dict[str, Callable[[], InputRows]]

# The limits on the slots and samples of one stacked execution, which bound its memory.
_MAX_STACKED_SLOTS, _MAX_STACKED_SAMPLES = 4096, 256


class SampleGroup(Struct, eq=False):
    """Samples with equal fact layouts. `slots` has a row per sample: the learned tags, then the layouts' weights."""

    samples: list[int]
    layouts: Mapping[str, FactLayout]
    slots: Tensor
    # The circuit's cache key, equal for equal layouts and outputs. None if the layouts cannot be compared.
    key: Hashable | None

    def slice_samples(self, indices: slice) -> SampleGroup:
        return replace(self, samples=self.samples[indices], slots=self.slots[indices])


class CompiledCircuit(Struct, eq=False):
    """A circuit whose inputs are the samples' slots, then `extra_slots`. Roots are ordered by output, sample, tuple."""

    circuit: ArithmeticCircuit
    extra_slots: list[ExtraSlots]
    # Per input relation: each row's exclusion group.
    groups: dict[str, np.ndarray | None]
    # Per output: its tuples.
    tuples: list[Tuples]
    # Per root: its proofs, under `difftopkproofsdebug`.
    proofs: list[list[InputProof]] | None
    # Whether the circuit is valid for every sample with the same layouts.
    is_reusable: bool


class CompiledGroup(Struct, eq=False):
    """Samples that share a circuit. `slots` has a row per sample or, if the samples were stacked, a single row."""

    samples: list[int]
    compiled: CompiledCircuit
    slots: Tensor


class _CachedPlan(Struct, eq=False):
    # Keeps the checked program alive, because its `id` is part of the cache key.
    checked: ir.TypedProgram
    plan: Plan
    # None if the samples are not stacked.
    facts: StackedFacts | None


class BatchCompiler:
    """Compiles one circuit per layout if the grounding does not depend on the values of the probabilities.

    Otherwise an approximation stacks the samples into one execution. `exact` grounds each sample separately, because
    its BDDs have a size limit.
    """

    def __init__(self, program: Program, provenance: str, facts: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self._program, self.provenance = program, provenance
        self._facts = {name: _materialize_facts(rows) for name, rows in facts.items()}
        self._options = {**options, "provenance": provenance}
        self._plans: LruCache[_CachedPlan] = LruCache()
        self._circuits: LruCache[ArithmeticCircuit] = LruCache()
        self._compiled: LruCache[CompiledCircuit] = LruCache()

    def prepare_job(self, layouts: Mapping[str, FactLayout], outputs: Mapping[str, Any]) -> Job:
        facts = {
            name: layout.rows if layout.exclusive_by is None else Facts(layout.rows, None, layout.exclusive_by)
            for name, layout in layouts.items()
        }
        return self._program.create_job(self._facts | facts, **self._options, query=list(outputs))

    def compile_groups(
        self, groups: Sequence[SampleGroup], outputs: OutputTuples, batch: BatchContext, rewrite: Rewrite
    ) -> list[CompiledGroup]:
        ground_samples, is_exact = partial(self._ground_samples, outputs, batch, rewrite), self.provenance == "exact"
        compiled_groups: list[CompiledGroup] = []
        # The samples that cannot share a circuit, keyed by the checked program, whose types depend on their rows.
        unshared_groups: dict[int, Members] = {}
        for group in groups:
            compiled = self._compiled.get(group.key)
            is_worth_caching = is_exact or len(groups) == 1 or len(group.samples) > 1
            if compiled is None and is_worth_caching and self.provenance not in PROOF_PROVENANCES:
                job = self.prepare_job(group.layouts, outputs)
                first = ground_samples([(group.slice_samples(slice(1)), job)], False)
                compiled = self._cache_compiled(group.key, first.compiled)
                if is_exact and not compiled.is_reusable:
                    compiled_groups.append(first)
                    group = group.slice_samples(slice(1, None))
            if compiled and compiled.is_reusable:
                compiled_groups.append(CompiledGroup(group.samples, compiled, group.slots))
                for name, layout in group.layouts.items():
                    layout.groups = compiled.groups[name]
            elif group.samples:
                job = self.prepare_job(group.layouts, outputs)
                unshared_groups.setdefault(id(job.program), []).append((group, job))
        for members in unshared_groups.values():
            group, job = members[0]
            has_many_proofs = self.provenance in PROOF_PROVENANCES and job.options.k > MAX_EXPANDED_PROOFS
            can_stack = not (is_exact or has_many_proofs)
            is_stacked = can_stack and self._get_plan(job, group, True, rewrite).facts is not None
            chunks = _split_into_executions(members, _MAX_STACKED_SAMPLES if is_stacked else 1)
            compiled_groups += [ground_samples(chunk, is_stacked) for chunk in chunks]
        return compiled_groups

    def _cache_compiled(self, key: Hashable | None, compiled: CompiledCircuit) -> CompiledCircuit:
        """Cache `compiled` under `key`. If it is not reusable, the cached copy omits the tensors of this call."""
        if key is not None:
            cached = compiled if compiled.is_reusable else replace(compiled, extra_slots=[])
            self._compiled.put_entry(key, cached, compiled.circuit.nbytes)
        return compiled

    def _ground_samples(
        self, outputs: OutputTuples, batch: BatchContext, rewrite: Rewrite, members: Members, is_stacked: bool
    ) -> CompiledGroup:
        first, job = members[0]
        samples = [sample for group, _ in members for sample in group.samples]
        values = torch.cat([group.slots.flatten() for group, _ in members])
        cached_plan = self._get_plan(job, first, is_stacked, rewrite)
        with Execution(job.options) as execution:
            slots = execution.service(SlotTable)
            slots.set_inputs(batch, values)
            provenance = create_differentiable_provenance(self.provenance, execution, self._circuits)
            provenance.prunes_by_value = _has_forced_aggregation(cached_plan.plan)
            loaders = _create_loaders(members, cached_plan, execution)
            tables = evaluate_plan(cached_plan.plan, loaders, provenance, execution)
            queries = {_normalize_query_name(query.name): query.relation for query in job.program.queries}
            tuples, tag_chunks = [], []
            for name, output_tuples in outputs.items():
                relation = job.program.relations[queries[_normalize_query_name(name)]]
                selected = _select_tags(tables[relation.name], relation, output_tuples, len(samples), provenance)
                tuples.append(selected[0])
                tag_chunks.append(selected[1])
            tags, proofs = np.concatenate(tag_chunks), None
            if self.provenance == DEBUG_PROVENANCE:
                assert isinstance(provenance, DifferentiableTopK)
                proofs = _resolve_proof_facts(provenance.get_slot_proofs(tags), members)
            groups = {name: layout.groups for name, layout in first.layouts.items()}
            circuit = provenance.compile_circuit(tags)
        compiled = CompiledCircuit(circuit, slots.extra_slots, groups, tuples, proofs, not slots.depends_on_values)
        return CompiledGroup(samples, compiled, values[None])

    def _get_plan(self, job: Job, group: SampleGroup, is_stacked: bool, rewrite: Rewrite) -> _CachedPlan:
        key = id(job.program), tuple(group.layouts), is_stacked
        if (cached_plan := self._plans.get(key)) is None:
            aggregations = tuple(map(make_differentiable, job.program.aggregations))
            # An output has all rows of its relation, so a `limit` must not stop the evaluation early.
            queries = tuple(replace(query, order=(), limit=None) for query in job.program.queries)
            program, facts = rewrite(replace(job.program, aggregations=aggregations, queries=queries)), None
            inputs = set(job.create_loaders(Execution(job.options)))
            if is_stacked:
                program, facts = add_sample_column(program, group.layouts, job.options)
            if facts is not None:
                inputs |= {SAMPLES_RELATION, *(name for name in facts if facts[name])}
            provenance_class = get_provenance_class(job.options.provenance)
            plan = plan_program(program, frozenset(inputs), job.options, provenance=provenance_class)
            self._plans.put_entry(key, cached_plan := _CachedPlan(job.program, plan, facts))
        return cached_plan


def _split_into_executions(members: Members, max_samples: int) -> Iterator[Members]:
    """Split the samples into chunks of about equal size, each for one execution."""
    sample_count = sum(len(group.samples) for group, _ in members)
    slot_count = sum(group.slots.numel() for group, _ in members)
    chunk_size = -(-sample_count // max(-(-sample_count // max_samples), -(-slot_count // _MAX_STACKED_SLOTS), 1))
    chunk, capacity = [], chunk_size
    for group, job in members:
        while group.samples:
            head, group = group.slice_samples(slice(capacity)), group.slice_samples(slice(capacity, None))
            chunk.append((head, job))
            capacity -= len(head.samples)
            if not capacity:
                yield chunk
                chunk, capacity = [], chunk_size
    if chunk:
        yield chunk


def _materialize_facts(rows: Any) -> Any:
    """Convert iterators in `rows` to lists, so that repeated groundings can read them."""
    if isinstance(rows, Facts):
        return replace(rows, rows=_materialize_facts(rows.rows), probabilities=_materialize_facts(rows.probabilities))
    return list(rows) if isinstance(rows, Iterator) else rows


def _normalize_query_name(name: str) -> str:
    """Remove whitespace and parentheses, in which a query's name may differ from the name that the user wrote."""
    return "".join(character for character in name if character not in " \t\n()")


def _has_forced_aggregation(plan: Plan) -> bool:
    aggregations = (stratum.aggregation for stratum in plan.strata if stratum.aggregation)
    return any(aggregation.forced or not aggregation.aggregator.over_worlds for aggregation in aggregations)


def _create_loaders(members: Members, cached_plan: _CachedPlan, execution: Execution) -> Loaders:
    """Return a loader for each input relation, with encoded slots instead of the samples' probabilities."""
    loaders = members[0][1].create_loaders(execution)
    chunks: dict[str, list[tuple[InputRows, np.ndarray]]] = {name: [] for name in members[0][0].layouts}
    sample_count = start = 0
    for group, job in members:
        group_loaders = job.create_loaders(execution)
        weights = SlotTable.encode_slots(start, group.slots.numel()).reshape(group.slots.shape)
        samples, stop = sample_count + np.arange(len(weights)), weights.shape[1]
        for name, layout in reversed(list(group.layouts.items())):
            rows = group_loaders[name]()
            if layout.is_tagged is not None:
                stop -= (size := int(layout.is_tagged.sum()))
                rows = _attach_weights(rows, layout, weights[:, stop : stop + size], execution.service(SlotTable))
            chunks[name].append((rows, samples))
        sample_count, start = sample_count + len(weights), start + weights.size
    if cached_plan.facts is None:
        for name, [(rows, _)] in chunks.items():
            loaders[name] = partial(replace, rows, weights=None if rows.weights is None else rows.weights.ravel())
        return loaders
    all_samples = np.arange(sample_count)
    for name, facts in cached_plan.facts.items():
        types = cached_plan.checked.relations[name].types
        shared = [loaders[name]()] if name in loaders and name not in chunks else []
        shared += [encode_facts(fact_set, types, execution.dictionary, str(fact_set.span)) for fact_set in facts]
        loaders[name] = partial(stack_rows, chunks.get(name, []) + [(rows, all_samples) for rows in shared])
    return loaders | {SAMPLES_RELATION: partial(InputRows, [all_samples], sample_count, "the samples")}


def _attach_weights(rows: InputRows, layout: FactLayout, placeholders: np.ndarray, slots: SlotTable) -> InputRows:
    """Return `rows` with the `placeholders` as weights. Both have a row per sample."""
    is_tagged = layout.is_tagged
    assert is_tagged is not None
    layout.groups = groups = rows.groups if layout.groups is None else layout.groups
    weights = np.full((len(placeholders), rows.size), np.nan)
    weights[:, is_tagged] = placeholders
    if groups is None or is_tagged.all():
        return replace(rows, weights=weights, groups=groups)
    # The untagged members of a group divide its remaining probability equally.
    if len(untagged := (~is_tagged & np.isin(groups, groups[is_tagged])).nonzero()[0]):
        slots.depends_on_values, arithmetic = True, slots.batch.arithmetic
        group_ids = np.unique(groups, return_inverse=True)[1]
        values = arithmetic.to_probabilities(slots.get_values()[slots.decode_slots(placeholders.T)])
        tagged_weights = values.new_zeros(rows.size, len(placeholders))
        tagged_weights[is_tagged.nonzero()[0]] = values
        remainders = (1 - broadcast_group_sums(tagged_weights, group_ids)[untagged]).clamp(min=0)
        member_counts = remainders.new_tensor(np.bincount(group_ids[untagged])[group_ids[untagged], None])
        new_values = arithmetic.from_probabilities((remainders / member_counts).T.flatten())
        weights[:, untagged] = slots.add_slots([new_values], len(new_values)).reshape(len(placeholders), -1)
    return replace(rows, weights=weights, groups=groups)


def _select_tags(
    table: Table, relation: ir.TypedRelation, tuples: Tuples | None, sample_count: int, provenance: Provenance
) -> tuple[Tuples, np.ndarray]:
    """Return `tuples`, or all tuples of `table` in sorted order if it is None, and each sample's tags for them."""
    dictionary, size, types = provenance.execution.dictionary, table.size, relation.types
    false_tag = provenance.negate_tags(provenance.create_true_tags(1))
    if not size:
        # Without facts, columns that the program does not type have no type with which to encode `tuples`.
        return tuples or [], false_tag.repeat(sample_count * len(tuples or []))
    is_stacked = len(table.columns) > len(types)
    samples, columns = table.columns[0] if is_stacked else np.zeros(size, np.int64), table.columns[is_stacked:]
    if tuples is None:
        row_ids, first_rows = group_rows(columns, size)
        distinct = [(column[first_rows], type_) for column, type_ in zip(columns, types, strict=True)]
        sort_keys = [dictionary.get_sort_keys(*distinct[index]) for index in get_comparison_order(relation.columns)]
        output_ids = argsort_rows(sort_keys, len(first_rows))
        values = [to_python(dictionary, column[output_ids], type_) for column, type_ in distinct]
        tuples = list(zip(*values, strict=True)) if values else [()] * len(first_rows)
        if nullable_indices := relation.nullable_indices:
            tuples = [restore_nulls(row, nullable_indices) for row in tuples]
    else:
        requested = FactSource(tuples, relation).read_rows(relation, provenance.execution)
        row_ids = group_rows(list(map(np.append, columns, requested.columns)), size + requested.size)[0]
        row_ids, output_ids = row_ids[:size], row_ids[size:]
    # Join the table with every (sample, output) pair. A pair that is not in the table gets the false tag.
    samples = np.append(samples, np.arange(sample_count).repeat(len(output_ids)))
    pair_ids, first_rows = group_rows([samples, np.append(row_ids, np.tile(output_ids, sample_count))], len(samples))
    tags = provenance.create_true_tags(size) if table.tags is None else table.tags
    return tuples, np.append(tags, false_tag)[np.minimum(first_rows[pair_ids[size:]], size)]


def _resolve_proof_facts(proofs: list[list[list[tuple[bool, int]]]], members: Members) -> list[list[InputProof]]:
    """Replace each slot in `proofs` with its (relation, tuple), or (None, None) if it is not a sample's input."""
    unknown_fact = (None, None)
    facts: list[tuple[str | None, Any]] = []
    for group, _ in members:
        input_facts = [
            (name, row)
            for name, layout in group.layouts.items()
            if layout.is_tagged is not None
            for row, tagged in zip(layout.rows, layout.is_tagged, strict=True)
            if tagged
        ]
        facts += [*[unknown_fact] * (group.slots.shape[1] - len(input_facts)), *input_facts] * len(group.samples)
    by_slot = dict(enumerate(facts))
    return [[[(sign, *by_slot.get(slot, unknown_fact)) for sign, slot in proof] for proof in root] for root in proofs]
