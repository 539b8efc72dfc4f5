"""Evaluates the circuits of a batch, and assembles their roots into output tensors in sample order."""

from typing import NamedTuple

import torch
from torch import Tensor

from neurodl.foreign.nulls import get_null_sort_key
from neurodl.nn.circuit.layered_circuit import ArithmeticCircuit
from neurodl.nn.grounding.batch_compiler import CompiledGroup, InputProof, Tuples
from neurodl.nn.slots import BatchContext


class Listed(NamedTuple):
    """An output without a fixed mapping: the tuples that any sample can derive, and a column for each tuple."""

    tuples: Tuples
    probabilities: Tensor


class CircuitOutputs:
    """Evaluates each distinct circuit of `groups` once, on the slots (input weights) of all samples that share it."""

    def __init__(self, groups: list[CompiledGroup], batch: BatchContext) -> None:
        self._batch = batch
        batch.resolve_slots([extra for group in groups for extra in group.compiled.extra_slots])
        by_circuit: dict[ArithmeticCircuit, list[CompiledGroup]] = {}
        for group in groups:
            by_circuit.setdefault(group.compiled.circuit, []).append(group)
        # Each group with, per output, a tensor that has a row for each sample.
        self._results: list[tuple[CompiledGroup, list[Tensor]]] = []
        for circuit, members in by_circuit.items():
            slots = concatenate_tensors([_gather_slots(group, batch) for group in members])
            roots = _split_tensor(circuit(slots.T, batch.arithmetic).T, [len(group.slots) for group in members], 0)
            for group, rows in zip(members, roots, strict=True):
                sample_count, sizes = len(group.samples), list(map(len, group.compiled.tuples))
                values = list(_split_tensor(rows, [size * sample_count // len(rows) for size in sizes], 1))
                # Stacked samples share one row.
                if len(rows) != sample_count:
                    values = [chunk.reshape(sample_count, size) for chunk, size in zip(values, sizes, strict=True)]
                self._results.append((group, values))
        samples = [sample for group, _ in self._results for sample in group.samples]
        device = batch.compute_template.device
        self._sample_order = None if samples == sorted(samples) else torch.tensor(samples, device=device).argsort()

    def get_output(self, output_index: int, has_fixed_tuples: bool) -> Listed:
        """Return an output for all samples. Without fixed tuples, its columns are the union of the groups' tuples."""
        group_tuples = [group.compiled.tuples[output_index] for group, _ in self._results]
        tuples, blocks = list(group_tuples[0]), [values[output_index] for _, values in self._results]
        if not has_fixed_tuples and len(blocks) > 1:
            tuples = sorted(set().union(*group_tuples), key=get_null_sort_key)
            column_by_tuple = {row: column for column, row in enumerate(tuples)}
            for index, (rows, block) in enumerate(zip(group_tuples, blocks, strict=True)):
                columns = torch.tensor([column_by_tuple[row] for row in rows], dtype=torch.int64, device=block.device)
                zeros = block.new_full((len(block), len(tuples)), self._batch.arithmetic.zero)
                blocks[index] = zeros.index_copy(1, columns, block)
        return Listed(tuples, self._restore_sample_order(blocks))

    def get_proofs(self, output_index: int, tuples: Tuples) -> list[list[list[InputProof]]]:
        """Return the proofs of an output, indexed by sample and tuple."""
        proofs_by_sample = {}
        for group, _ in self._results:
            group_tuples, sample_count = group.compiled.tuples[output_index], len(group.samples)
            first_root = sample_count * sum(map(len, group.compiled.tuples[:output_index]))
            proofs = iter((group.compiled.proofs or [])[first_root:])
            for sample in group.samples:
                by_tuple = dict(zip(group_tuples, proofs, strict=False))
                proofs_by_sample[sample] = [by_tuple.get(row, []) for row in tuples]
        return [proofs_by_sample[sample] for sample in sorted(proofs_by_sample)]

    def _restore_sample_order(self, blocks: list[Tensor]) -> Tensor:
        values, template = concatenate_tensors(blocks), self._batch.input_template
        if values.dtype != template.dtype:
            values = self._batch.arithmetic.clamp_rounding_error(values.to(template))
        if self._sample_order is not None:
            return values[self._sample_order]
        # Copy, because torch forbids in-place changes to a view that `split` returned.
        return values.clone(memory_format=torch.contiguous_format)


def _gather_slots(group: CompiledGroup, batch: BatchContext) -> Tensor:
    extras = [values.expand(len(group.slots), -1) for values in batch.resolve_slots(group.compiled.extra_slots)]
    return concatenate_tensors([group.slots, *extras], 1)


def concatenate_tensors(blocks: list[Tensor], dim: int = 0) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim)


def _split_tensor(values: Tensor, sizes: list[int], dim: int) -> tuple[Tensor, ...]:
    return (values,) if len(sizes) == 1 else values.split(sizes, dim)
