"""A program as a `torch.nn.Module`: parses a batch, groups its samples by layout, and evaluates their circuits.

A layout is the rows and exclusion groups of an input, without its weights. A slot is one weight that a circuit reads.
A template is an empty tensor that only carries a dtype and a device.
"""

import os
from collections.abc import Hashable, Iterable, Mapping
from functools import reduce
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from neurodl.api.data.batches import get_batch_size
from neurodl.api.jobs.job import Job
from neurodl.api.program import Program, compile, load
from neurodl.errors import UsageError
from neurodl.ir import program as ir
from neurodl.nn.adapters.learner import Learner, attach_learners
from neurodl.nn.circuit.arithmetic import LinearArithmetic, LogArithmetic
from neurodl.nn.grounding.batch_compiler import BatchCompiler, SampleGroup
from neurodl.nn.grounding.outputs import CircuitOutputs, Listed, concatenate_tensors
from neurodl.nn.inputs import AnyOf, FactLayout, SampleFacts, check_weights, parse_batches, to_rows, to_vector
from neurodl.nn.legacy_pickles import SavedState, restore_learner
from neurodl.nn.provenances.registry import DEBUG_PROVENANCE, PROVENANCES
from neurodl.nn.slots import BatchContext
from neurodl.nn.tags import LearnedTags
from neurodl.runtime.suggestions import suggest_name

# Per output: its values or tuples, `()` for a fact without columns, or None for all derived tuples.
type OutputSpecs = Mapping[str, Iterable[Any] | None]


class Module(torch.nn.Module):
    """Maps the probabilities of a batch of input facts to those of the outputs, with gradients.

    `program` is a `Program`, its source text or its path. `facts` are shared by all samples. With `log`, inputs and
    outputs are log-probabilities. `learn` maps model predicates to their learners, and `learn_tags` selects the
    relations whose tags are parameters. Other keywords are options of a run, such as `k`.
    """

    def __init__(
        self,
        program: Program | str | os.PathLike[str],
        inputs: Mapping[str, AnyOf] | None = None,
        outputs: OutputSpecs | None = None,
        *,
        provenance: str = "exact",
        log: bool = False,
        facts: Mapping[str, Any] | None = None,
        learn: Mapping[str, Learner] | None = None,
        learn_tags: bool | Iterable[str] = False,
        **options: Any,
    ) -> None:
        super().__init__()
        program = to_program(program)
        if provenance not in PROVENANCES:
            raise UsageError(f"{provenance!r} is not differentiable; {suggest_name(provenance, PROVENANCES)}")
        self.program, self.inputs = program, dict(inputs or {})
        for name, mapping in self.inputs.items():
            if not isinstance(mapping, AnyOf):
                raise UsageError(f"the input `{name}` must be a `OneOf(...)` or an `AnyOf(...)`, not {mapping!r}")
        if outputs is None:
            outputs = dict.fromkeys(query.name for query in program.create_job().program.queries)
        self.outputs = _normalize_outputs(outputs)
        self._arithmetic = LogArithmetic() if log else LinearArithmetic()
        self._compiler = BatchCompiler(program, provenance, facts or {}, options)
        # `Module.to` updates this buffer, which gives the device and dtype for a call without tensors.
        self.register_buffer("_like", torch.empty(0), persistent=False)
        job = self._create_job()
        self.tags = LearnedTags(program, None if learn_tags is True else learn_tags) if learn_tags else None
        self._learners = torch.nn.ModuleList(attach_learners(learn or {}, job))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for index, learner in enumerate(self._learners):
            if isinstance(learner, SavedState):
                self._learners[index] = restore_learner(learner, self._create_job())

    def _create_job(self) -> Job:
        return self._compiler.prepare_job({name: spec.layout for name, spec in self.inputs.items()}, self.outputs)

    @property
    def learners(self) -> dict[str, Learner]:
        return {learner.predicate: learner for learner in self._learners}

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={list(self.outputs)}, provenance={self._compiler.provenance!r}"

    def forward(self, /, *tensors: Tensor, **batches: Any) -> Any:
        """Evaluate one batch per input, passed by name or position. Several outputs are returned as a dict.

        A batch is a tensor for a declared input. For any relation, it may be a list of each sample's facts: certain
        rows, a `neurodl.Facts` whose probabilities may be a tensor, or a `Tagged`.
        """
        named = dict(zip(self.inputs, tensors, strict=False))
        if len(tensors) > len(self.inputs) or named.keys() & batches.keys():
            raise UsageError(f"the inputs are {', '.join(self.inputs) or 'none'}; pass each exactly once")
        results = self._evaluate_batch(named | batches, self.outputs)
        return results if len(results) > 1 else next(iter(results.values()))

    def evaluate(self, batches: Mapping[str, Any], outputs: OutputSpecs | None = None) -> dict[str, Any]:
        """Like `forward`, but always return a dict. `outputs` overrides the module's outputs for this call.

        Under `difftopkproofsdebug`, each value is a pair of the output and its proofs, indexed by sample and column.
        """
        return self._evaluate_batch(batches, self.outputs if outputs is None else _normalize_outputs(outputs))

    def _evaluate_batch(self, batches: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Any]:
        if torch.compiler.is_compiling():
            # Grounding is not tensor code, and tracing it would take minutes.
            return torch.compiler.disable(self._evaluate_batch)(batches, outputs)
        if missing := [name for name in self.inputs if name not in batches]:
            raise UsageError(f"the input `{missing[0]}` is missing")
        dense, sample_facts = parse_batches(batches, self.inputs)
        size = get_batch_size(dense | sample_facts)
        batch = BatchContext(self._arithmetic, self._get_result_template(dense, sample_facts))
        for name, values in dense.items():
            self._check_weights(name, values, self.inputs[name].layout)
        blocks = [tensor.to(batch.compute_template) for tensor in dense.values()]
        if self.tags is not None:
            blocks.insert(0, self._arithmetic.from_logs(self.tags().to(batch.compute_template)).expand(size, -1))
        dense_slots = concatenate_tensors(blocks or [batch.compute_template.expand(size, -1)], 1)
        output_tuples = {name: [()] if rows == () else rows for name, rows in outputs.items()}
        key = tuple(dense), tuple(sample_facts), None if outputs is self.outputs else repr(outputs)
        sample_groups, deferred_checks = self._group_samples(dense_slots, sample_facts, key, batch)
        groups = self._compiler.compile_groups(sample_groups, output_tuples, batch, self._rewrite_program)
        # The groups of `exclusive_by` are known only after the rows have been read.
        for arguments in deferred_checks:
            self._check_weights(*arguments)
        circuit_outputs, results = CircuitOutputs(groups, batch), {}
        for index, (name, rows) in enumerate(outputs.items()):
            if size:
                output = circuit_outputs.get_output(index, has_fixed_tuples=rows is not None)
            else:
                # The empty result is computed from the inputs, so that it requires gradients if they do.
                tuples = output_tuples[name] or []
                output = Listed(tuples, dense_slots.sum(1)[:, None].to(batch.input_template).repeat(1, len(tuples)))
            result = output if rows is None else output.probabilities[:, 0] if rows == () else output.probabilities
            has_proofs = self._compiler.provenance == DEBUG_PROVENANCE
            results[name] = (result, circuit_outputs.get_proofs(index, output.tuples)) if has_proofs else result
        return results

    def _group_samples(
        self, dense_slots: Tensor, sample_facts: Mapping[str, list[SampleFacts]], key: Hashable, batch: BatchContext
    ) -> tuple[list[SampleGroup], list[tuple[str, Tensor, FactLayout]]]:
        """Return the samples grouped by layout, and the arguments of the weight checks to repeat after grounding."""
        layouts = {name: self.inputs[name].layout for name in sorted(self.inputs) if name not in sample_facts}
        if not len(dense_slots):
            return [], []
        if not sample_facts:
            return [SampleGroup(list(range(len(dense_slots))), layouts, dense_slots, key)], []
        samples_by_layout: dict[Hashable, list[int]] = {}
        for sample in range(len(dense_slots)):
            layout_keys = tuple(facts[sample][0].get_cache_key() for facts in sample_facts.values())
            samples_by_layout.setdefault(sample if None in layout_keys else layout_keys, []).append(sample)
        groups, deferred_checks = [], []
        blocks = dense_slots[list(chain(*samples_by_layout.values()))].split(list(map(len, samples_by_layout.values())))
        for (keys, samples), block in zip(samples_by_layout.items(), blocks, strict=True):
            columns, sample_layouts = [block], {name: facts[samples[0]][0] for name, facts in sample_facts.items()}
            for name, facts in sample_facts.items():
                values = torch.stack([to_vector(name, facts[sample][1], batch.input_template) for sample in samples])
                self._check_weights(name, values, sample_layouts[name])
                columns.append(values.to(batch.compute_template))
                if sample_layouts[name].exclusive_by is not None and self._compiler.provenance == "exact":
                    deferred_checks.append((name, values, sample_layouts[name]))
            cache_key = None if isinstance(keys, int) else (key, keys)
            groups.append(SampleGroup(samples, layouts | sample_layouts, torch.cat(columns, 1), cache_key))
        return groups, deferred_checks

    def _get_result_template(self, dense: dict[str, Tensor], sample_facts: dict[str, list[SampleFacts]]) -> Tensor:
        """Return an empty tensor with the device and the promoted dtype of the inputs."""
        tensors = list(dense.values())
        for _, weights in (sample for facts in sample_facts.values() for sample in facts):
            tensors += [weights] if isinstance(weights, Tensor) else [w for w in weights if isinstance(w, Tensor)]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()} or {self._like.dtype}
        devices = [tensor.device for tensor in tensors or [self._like]]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        if device.type == "mps":
            # MPS has no float64, which is the dtype of probabilities that are passed as a NumPy array.
            dtypes = {torch.float32 if dtype == torch.float64 else dtype for dtype in dtypes}
        return torch.empty(0, dtype=reduce(torch.promote_types, dtypes), device=device)

    def _check_weights(self, name: str, values: Tensor, layout: FactLayout) -> None:
        is_exact = self._compiler.provenance == "exact"
        groups = layout.groups[layout.is_tagged] if is_exact and layout.groups is not None else None
        check_weights(name, values, groups, self._arithmetic)

    def _rewrite_program(self, program: ir.TypedProgram) -> ir.TypedProgram:
        for learner in self._learners:
            program = learner.rewrite_program(program)
        return program if self.tags is None else self.tags.rewrite_program(program)


def to_program(program: Program | str | os.PathLike[str]) -> Program:
    if isinstance(program, Program):
        return program
    return load(program) if isinstance(program, os.PathLike) else compile(program)


def _normalize_outputs(outputs: OutputSpecs) -> dict[str, Any]:
    if not isinstance(outputs, Mapping) or not outputs:
        raise UsageError("`outputs` must map at least one relation to its values or tuples, or to None")
    return {
        name: rows if rows is None or (isinstance(rows, tuple) and not rows) else to_rows(rows)
        for name, rows in outputs.items()
    }
