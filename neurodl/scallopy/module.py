"""`scallopy.Module`: a context as a `torch.nn.Module` with Scallop's calling convention, backed by `neurodl.nn`."""

import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from neurodl import nn
from neurodl.api.data.batches import get_batch_size
from neurodl.api.data.legacy_pickles import rename_keys
from neurodl.errors import DataError, UsageError
from neurodl.nn.inputs import TOLERANCE, flatten_batch
from neurodl.nn.provenances.registry import DEBUG_PROVENANCE
from neurodl.scallopy.base_context import BaseContext
from neurodl.scallopy.evaluation import convert_tensors, to_scallop_rows
from neurodl.scallopy.facts import Disjunctions, TaggedRows
from neurodl.scallopy.input_mapping import as_row

type Tuples = list[tuple[Any, ...]]
# By output relation: the tuples of its mapping, or None for all that are derived.
type OutputTuples = dict[str, Tuples | None]
# By input relation: a (batch, cells) tensor of probabilities, or the facts of each sample.
type Batches = dict[str, Tensor | list[TaggedRows]]
# These select among Scallop's ways of running a batch, and neurodl has only one.
_IGNORED_OPTIONS = frozenset(
    {"dispatch", "jit", "jit_name", "jit_recompile", "recompile", "retain_graph", "sparse_jacobian", "debug_provenance"}
)
_get_context_state = operator.attrgetter("sources", "facts", "mappings", "settings")


class _BatchOutput(Struct):
    tuples: Tuples
    values: Tensor
    # Indexed by sample and by tuple. Only `difftopkproofsdebug` has them.
    proofs: list[Any] | None = None


class _ModuleCache:
    """The compiled `nn.Module`s of a context, which are valid until the context changes."""

    def __init__(self, ctx: BaseContext) -> None:
        self._state = _get_context_state(ctx)
        self.facts = ctx.create_snapshot().facts
        # The relations whose tags are tensors. They may need gradients, so they are passed with each sample.
        self.learned_relations = {name for name, rows in self.facts.items() if rows.has_tensors}
        self._modules: dict[Any, nn.Module] = {}

    def is_current(self, ctx: BaseContext) -> bool:
        return all(map(operator.is_, self._state, _get_context_state(ctx)))

    def get_module(self, ctx: BaseContext, dense_names: list[str], k: int, outputs: Mapping[str, Any]) -> nn.Module:
        if (key := (k, *dense_names)) not in self._modules:
            inputs = {name: nn.AnyOf(ctx.mappings[name].rows) for name in dense_names}
            for name, input_spec in inputs.items():
                input_spec.layout.groups = ctx.mappings[name].groups
            facts = {name: rows.to_facts() for name, rows in self.facts.items() if name not in self.learned_relations}
            options: dict[str, Any] = {"provenance": ctx.provenance, "k": k, "iter_limit": ctx.settings.iter_limit}
            self._modules[key] = nn.Module(ctx.sources.program, inputs, outputs, facts=facts, **options)
        return self._modules[key]


class _ModuleContext(BaseContext):
    """The context that a `Module` creates. It has the methods of `Context`, which imports this module."""

    def forward_function(self, output: str | None = None, output_mapping: Any = None, **options: Any) -> Module:
        return Module(context=self, output_relation=output, output_mapping=output_mapping, **options)


class Module(torch.nn.Module):
    """A call takes a batch for each input relation, as a keyword, and returns the probabilities of the outputs."""

    def __init__(
        self,
        program: str | None = None,
        file: str | os.PathLike[str] | None = None,
        provenance: str = "difftopkproofs",
        *,
        k: int = 3,
        input_mappings: Mapping[str, Any] | None = None,
        output_relation: str | None = None,
        output_mapping: Any = None,
        output_mappings: Mapping[str, Any] | None = None,
        non_probabilistic: Iterable[str] | None = None,
        facts: Mapping[str, Iterable[Any]] | None = None,
        relations: Mapping[str, Any] | None = None,
        rules: Iterable[str] | None = None,
        retain_topk: Mapping[str, int] | None = None,
        iter_limit: int | None = None,
        early_discard: bool | None = None,
        wmc_with_disjunctions: bool = False,
        train_k: int | None = None,
        test_k: int | None = None,
        custom_provenance: Any = None,
        context: BaseContext | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__()
        if unknown := sorted(ignored.keys() - _IGNORED_OPTIONS):
            raise UsageError(f"a `Module` has no option `{unknown[0]}`")
        self.ctx = ctx = context or _ModuleContext(provenance, k, False, train_k, test_k, custom_provenance)
        if file is not None:
            ctx.import_file(file)
        if program is not None:
            ctx.add_program(program)
        for name, types in (relations or {}).items():
            ctx.add_relation(name, types)
        for rule in rules or ():
            ctx.add_rule(rule)
        ctx.set_non_probabilistic(non_probabilistic or ())
        for name, mapping in (input_mappings or {}).items():
            ctx.set_input_mapping(name, mapping)
        for name, count in (retain_topk or {}).items():
            ctx.set_sample_topk_facts(name, count)
        for name, rows in (facts or {}).items():
            ctx.add_facts(name, rows)
        if iter_limit is not None:
            ctx.set_iter_limit(iter_limit)
        if early_discard is not None:
            ctx.set_early_discard(early_discard)
        self._default_mapping = _normalize_output_mapping(output_mapping)
        self._outputs = {name: _normalize_output_mapping(mapping) for name, mapping in (output_mappings or {}).items()}
        if output_relation is not None:
            self._outputs = {output_relation: self._outputs.get(output_relation, self._default_mapping)}
        for name in self._outputs:
            if "(" not in name:
                ctx.get_declaration(name)
        self._module_cache: _ModuleCache | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_module_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(rename_keys(state, _mapping="_default_mapping", _prepared="_module_cache"))

    def forward(
        self,
        /,
        disjunctions: Mapping[str, Sequence[Disjunctions]] | None = None,
        output_relations: Sequence[Any] | None = None,
        output_mappings: Any = None,
        **inputs: Any,
    ) -> Any:
        """For each sample, `disjunctions` has groups of row indices by relation, and `output_relations` has a name."""
        disjunctions = disjunctions or {}
        if unknown := sorted(disjunctions.keys() - inputs.keys()):
            raise UsageError(f"there are disjunctions for `{unknown[0]}`, but no facts")
        size = get_batch_size({**inputs, **{f"{name}'s disjunctions": groups for name, groups in disjunctions.items()}})
        batches = dict(self._parse_input(name, batch, disjunctions.get(name)) for name, batch in inputs.items())
        # For each output: the relation that each sample names, and the output mapping.
        requests = {
            names[0]: (names, self._get_output_mapping(names[0], output_mappings))
            for names in zip(*self._resolve_output_names(output_relations, output_mappings, size), strict=True)
        }
        mappings = {name: mapping for names, mapping in requests.values() for name in names}
        tuples = {name: [mapping] if isinstance(mapping, tuple) else mapping for name, mapping in mappings.items()}
        outputs = (self._evaluate_batched if self._is_batched else self._evaluate_per_sample)(batches, tuples, size)
        formatted = {name: _format_output(outputs, *request) for name, request in requests.items()}
        return formatted if len(formatted) > 1 else next(iter(formatted.values()))

    @property
    def _is_batched(self) -> bool:
        return self.ctx.provenance in nn.PROVENANCES

    def _resolve_output_names(self, relations: Any, mappings: Any, size: int) -> list[list[str]]:
        """Return each sample's output names, or a single list of names that applies to all samples."""
        if relations is None:
            relations = list(self._outputs or (mappings if isinstance(mappings, Mapping) else ()))
        elif isinstance(relations, str):
            relations = [relations]
        elif len(relations) == size:
            names = [[entry] if isinstance(entry, str) else list(entry) for entry in relations]
            if len(set(map(len, names))) == 1 and names[0]:
                return names
        if not relations or not all(isinstance(name, str) for name in relations):
            raise UsageError(
                "name the output with `output_relation`, `output_mappings`, "
                "or `output_relations` with the same number of names for each sample"
            )
        return [list(relations)]

    def _get_output_mapping(self, name: str, overrides: Any) -> Any:
        if overrides is not None and (not isinstance(overrides, Mapping) or name in overrides):
            return _normalize_output_mapping(overrides[name] if isinstance(overrides, Mapping) else overrides)
        if name not in self._outputs and len(self._outputs) == 1:
            return next(iter(self._outputs.values()))
        return self._outputs.get(name, self._default_mapping)

    def _parse_input(self, name: str, batch: Any, disjunctions: Sequence[Disjunctions] | None) -> tuple[str, Any]:
        """Return the relation that receives `batch`, and its value for `Batches`."""
        ctx = self.ctx
        declaration = ctx.get_declaration(name)
        if isinstance(batch, list | tuple) and batch and all(isinstance(sample, Tensor) for sample in batch):
            batch = torch.stack(list(batch))
        groups = [None] * len(batch) if disjunctions is None else disjunctions
        if not isinstance(batch, Tensor | np.ndarray):
            return ctx.parse_batch(name, batch, groups)
        if (mapping := ctx.mappings.get(name)) is None:
            raise DataError(f"`{name}` is given a tensor, but has no input mapping")
        cells, retain_count = flatten_batch(name, torch.as_tensor(batch), mapping.shape), ctx.retain_counts.get(name)
        if ctx.settings.has_gradients:
            cells = _clamp_probabilities(name, cells)
        is_dense = mapping.retains_all and not (retain_count or disjunctions or name in ctx.facts or declaration.file)
        if is_dense and self._is_batched:
            return name, cells
        samples = [rows.select_top_k(retain_count) for rows in mapping.select_facts(name, cells, groups)]
        return ctx.get_input_relation(declaration), samples

    def _evaluate_batched(self, batches: Batches, output_tuples: OutputTuples, size: int) -> dict[str, _BatchOutput]:
        """Evaluate all samples at once, with a cached `nn.Module`."""
        ctx, settings, cache = self.ctx, self.ctx.settings, self._module_cache
        if cache is None or not cache.is_current(ctx):
            cache = self._module_cache = _ModuleCache(ctx)
        inputs: dict[str, Any] = {name: [cache.facts[name].to_facts()] * size for name in cache.learned_relations}
        ids: dict[str | None, Sequence[dict[Any, Any]]] = {}
        for name, batch in batches.items():
            if isinstance(batch, Tensor):
                inputs[name] = batch
                continue
            if ctx.provenance == DEBUG_PROVENANCE:
                pairs = [rows.split_ids() for rows in batch]
                batch, ids[name] = [rows for rows, _ in pairs], [id_by_row for _, id_by_row in pairs]
            shared = [cache.facts[name]] if name in cache.facts else []
            inputs[name] = [TaggedRows.concatenate_all([*shared, sample]).to_facts() for sample in batch]
        dense_names = sorted(name for name, batch in batches.items() if isinstance(batch, Tensor))
        k = (settings.train_k if self.training else settings.test_k) or settings.k
        module = cache.get_module(ctx, dense_names, k, output_tuples)
        outputs = {}
        for name, result in module.evaluate(inputs, output_tuples).items():
            result, proofs = result if ctx.provenance == DEBUG_PROVENANCE else (result, None)
            tuples, values = result if isinstance(result, nn.Listed) else (output_tuples[name] or [], result)
            outputs[name] = _BatchOutput(tuples, values, proofs and _substitute_ids(proofs, ids))
        return outputs

    def _evaluate_per_sample(self, batches: Batches, output_tuples: OutputTuples, size: int) -> dict[str, _BatchOutput]:
        """Run the context once for each sample. Only the tags of a custom provenance can carry gradients here."""
        tags: dict[str, list[dict[Any, Any]]] = {name: [] for name in output_tuples}
        for sample in range(size):
            extra_facts: dict[str, Any] = {name: batch[sample] for name, batch in batches.items()}
            results = self.ctx.create_snapshot(extra_facts).evaluate(list(output_tuples))
            for name, samples in tags.items():
                rows = to_scallop_rows(results[name])
                is_tagged = self.ctx.settings.takes_tags
                samples.append({row: tag for tag, row in rows} if is_tagged else dict.fromkeys(results[name], 1.0))
        return {name: _stack_samples(samples, output_tuples[name]) for name, samples in tags.items()}


def _clamp_probabilities(name: str, cells: Tensor) -> Tensor:
    """Clamp `cells` to [0, 1] with a warning. Scallop accepts any numbers as probabilities, and scripts rely on it."""
    if cells.is_meta or not ((cells < -TOLERANCE) | (cells > 1 + TOLERANCE)).any():
        return cells
    warnings.warn(f"`{name}` has numbers outside 0 to 1, which are clamped; is a softmax missing?", stacklevel=2)
    return cells.clamp(0, 1)


def _substitute_ids(proofs: list[Any], ids: Mapping[str | None, Sequence[dict[Any, Any]]]) -> list[Any]:
    """In `proofs`, replace `(holds, relation, tuple)` by `(holds, id)` for each fact that was passed with an id."""

    def format_fact(sample: int, holds: bool, name: str | None, row: Any) -> tuple[Any, ...]:
        id_by_row = ids[name][sample] if name in ids else {}
        return (holds, id_by_row[row]) if id_by_row and row in id_by_row else (holds, name, row)

    return [
        [[[format_fact(sample, *fact) for fact in proof] for proof in tuple_proofs] for tuple_proofs in by_tuple]
        for sample, by_tuple in enumerate(proofs)
    ]


def _normalize_output_mapping(mapping: Any) -> Any:
    """Return `mapping` as None, one tuple, or a list of tuples."""
    if mapping is None or isinstance(mapping, tuple):
        return mapping
    if isinstance(mapping, str) or not isinstance(mapping, Iterable):
        return (mapping,)
    return list(map(as_row, mapping.tolist() if isinstance(mapping, Tensor | np.ndarray) else mapping))


def _stack_samples(samples: list[dict[Any, Any]], tuples: Tuples | None) -> _BatchOutput:
    """Stack the tags of `samples` into a (batch, tuples) tensor, with 0 where a sample lacks a tuple."""
    if tuples is None:
        tuples = list(dict.fromkeys(row for sample in samples for row in sample))
    cells = [torch.as_tensor(sample.get(row, 0.0)) for sample in samples for row in tuples]
    values = torch.stack(cells) if cells else torch.empty(0)
    return _BatchOutput(tuples, values.reshape(len(samples), len(tuples)))


def _select_outputs(outputs: Mapping[str, _BatchOutput], names: Sequence[str]) -> _BatchOutput:
    """Return, for each sample, its row of the output relation that it names."""
    if len(set(names)) == 1:
        return outputs[names[0]]
    rows = [zip(outputs[name].tuples, outputs[name].values[index], strict=True) for index, name in enumerate(names)]
    has_same_tuples = all(outputs[name].tuples == outputs[names[0]].tuples for name in names)
    return _stack_samples(list(map(dict, rows)), outputs[names[0]].tuples if has_same_tuples else None)


def _format_output(outputs: Mapping[str, _BatchOutput], names: Sequence[str], mapping: Any) -> Any:
    """Return the probabilities, preceded by the tuples if there is no `mapping`, and followed by any proofs."""
    output = _select_outputs(outputs, names)
    values = output.values[:, 0] if isinstance(mapping, tuple) else output.values
    elements = [convert_tensors(output.tuples), values] if mapping is None else [values]
    if output.proofs is not None:
        elements.append(output.proofs)
    return tuple(elements) if len(elements) > 1 else values
