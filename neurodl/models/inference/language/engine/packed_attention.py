"""Attention for packed tokens, in which each token attends to its ancestors in the radix tree of the KV cache.

The tokens are sorted in the order of the tree and divided into *blocks* of equal size. A block reads the union of its
tokens' ancestors once, so its sequences share the reads of a common prefix. Many blocks form the batch of one call of
`scaled_dot_product_attention`.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from msgspec import Struct

from neurodl.models.inference.language.engine.queries import StepLimits
from neurodl.models.inference.language.kv_cache import SCRATCH_SLOT
from neurodl.models.inference.language.model import LanguageModel

IMPLEMENTATION_NAME = "neurodl_packed"
# CUDA's kernel copies a mask whose width is not a multiple of this.
_KEY_ALIGNMENT = 16


class Span(Struct):
    """A sequence with a slot for each token. The step runs the tokens from the position `start` on."""

    tokens: list[int]
    slots: np.ndarray
    start: int
    # The first position whose slot must be written, and the first whose logits are needed.
    write_start: int
    score_start: int

    @property
    def size_class(self) -> tuple[bool, int]:
        """Blocks are padded to equal numbers of keys, so prefill and decoding are kept apart, as are long sequences."""
        return len(self.tokens) - self.start > 8, (len(self.tokens) >> 9).bit_length()


class _BlockBatch:
    """The blocks of one attention call, which cover the packed tokens `token_slice`."""

    def __init__(self, token_slice: slice, key_slots: Any, visible_mask: Any, positions: tuple[Any, Any]) -> None:
        """`visible_mask` has the shape (blocks, queries, keys). The query and key `positions` broadcast to it."""
        self.token_slice, self._key_slots = token_slice, key_slots.flatten()
        self._visible_mask, self._positions = visible_mask, positions
        self._biases: dict[tuple[int | None, int], Any] = {}

    def _get_bias(self, window: int | None, group_size: int, dtype: Any) -> Any:
        if (window, group_size) not in self._biases:
            mask, (query_positions, key_positions) = self._visible_mask, self._positions
            mask = mask & (key_positions > query_positions - window) if window else mask
            bias = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf)
            self._biases[window, group_size] = bias.repeat(1, group_size, 1)[:, None]
        return self._biases[window, group_size]

    def compute_attention(self, queries: Any, keys: Any, values: Any, scale: float | None, window: int | None) -> Any:
        """`queries` and the result have the shape (tokens, heads, size). `keys` and `values` are a layer's storage."""
        block_count, block_size, key_count = self._visible_mask.shape
        token_count, head_count, key_head_count = len(queries), queries.shape[1], keys.shape[1]
        group_size = head_count // key_head_count
        if padding := block_count * block_size - token_count:
            queries = torch.nn.functional.pad(queries, (0, 0, 0, 0, 0, padding))
        # The query heads that share a key head become further queries of that head, so the keys are not repeated.
        queries = queries.reshape(block_count, block_size, key_head_count, group_size, -1).permute(0, 2, 3, 1, 4)
        keys, values = (
            states.index_select(0, self._key_slots).view(block_count, key_count, key_head_count, -1).transpose(1, 2)
            for states in (keys, values)
        )
        bias = self._get_bias(window, group_size, queries.dtype)
        output = torch.nn.functional.scaled_dot_product_attention(
            queries.flatten(2, 3), keys, values, bias, scale=scale
        )
        output = output.unflatten(2, (group_size, block_size)).permute(0, 3, 1, 2, 4)
        return output.reshape(block_count * block_size, head_count, -1)[:token_count]


class PackedBatch:
    """The inputs of one forward pass. `scored_indices` locates the scored tokens, in the original order of `spans`."""

    def __init__(self, model: LanguageModel, limits: StepLimits, spans: Sequence[Span]) -> None:
        self._model, self._limits = model, limits
        order = sorted(range(len(spans)), key=lambda index: (spans[index].size_class, spans[index].tokens))
        tokens: list[int] = []
        offsets = [0] * len(spans)
        for index in order:
            offsets[index] = len(tokens) - spans[index].start
            tokens += spans[index].tokens[spans[index].start :]
        self.scored_indices = [
            offset + position
            for offset, span in zip(offsets, spans, strict=True)
            for position in range(span.score_start, len(span.tokens))
        ]
        self._block_batches: list[_BlockBatch] = []
        groups = itertools.groupby(map(spans.__getitem__, order), lambda span: span.size_class)
        positions, write_slots = np.concatenate([self._add_spans(list(group)) for _, group in groups], axis=1)
        self.tokens, self.positions, self._write_slots = model.to_tensor(np.array([tokens, positions, write_slots]))
        self._tensor_indices = itertools.count()

    def _add_spans(self, spans: Sequence[Span]) -> np.ndarray:
        """Create the blocks of `spans`, which are sorted. Return the position and the slot to write of each token."""
        lengths, starts, write_starts = np.array([(len(s.tokens), s.start, s.write_start) for s in spans]).T
        # The slot at each position of each span. The last column is for padding.
        slot_table = np.full((len(spans), lengths.max() + 1), -1)
        for row, span in zip(slot_table, spans, strict=True):
            row[: len(span.slots)] = span.slots
        span_indices = np.arange(len(spans)).repeat(lengths - starts)
        positions = np.arange(len(span_indices)) + (lengths - (lengths - starts).cumsum())[span_indices]
        to_tensor, device_table = self._model.to_tensor, self._model.to_tensor(slot_table)
        offset = self._block_batches[-1].token_slice.stop if self._block_batches else 0
        for token_indices, keys in _create_blocks(slot_table, span_indices, positions, self._limits):
            query_spans, query_positions = to_tensor(np.array([span_indices, positions])[:, token_indices, None])
            key_slots, key_positions = to_tensor(keys[:, :, None])
            visible_mask = (device_table[query_spans, key_positions] == key_slots) & (key_positions <= query_positions)
            token_slice = slice(offset + token_indices[0, 0], offset + token_indices[-1, -1] + 1)
            batch = _BlockBatch(token_slice, key_slots, visible_mask, (query_positions, key_positions))
            self._block_batches.append(batch)
        is_new = positions >= write_starts[span_indices]
        return np.array([positions, np.where(is_new, slot_table[span_indices, positions], SCRATCH_SLOT)])

    def compute_attention(self, module: Any, query: Any, key: Any, value: Any, scale: float | None) -> Any:
        # The storage is indexed by call, because a layer may compute attention more than once.
        keys, values = (
            self._model.kv_cache.write_states(next(self._tensor_indices), self._write_slots, states[0].transpose(0, 1))
            for states in (key.to(query.dtype), value.to(query.dtype))
        )
        queries, windows = query[0].transpose(0, 1), self._model.sliding_windows
        window = windows[module.layer_idx] if windows else None
        outputs = [
            batch.compute_attention(queries[batch.token_slice], keys, values, scale, window)
            for batch in self._block_batches
        ]
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0])[None]


def _create_blocks(
    slot_table: np.ndarray, span_indices: np.ndarray, positions: np.ndarray, limits: StepLimits
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each attention call, yield its blocks' token indices, and the stacked slots and positions of their keys."""
    token_count, used_mask = len(positions), slot_table >= 0
    # In tree order, the spans that share a slot are adjacent.
    unshared_mask = used_mask & (slot_table != np.roll(slot_table, 1, axis=0))
    # A block of n tokens has about `mean_length + n * keys_per_token` keys, and each costs `key_read_cost + n`.
    mean_length, keys_per_token = positions.mean() + 1, max(unshared_mask[1:].sum() / token_count, 1)
    block_count = math.ceil(token_count / math.sqrt(mean_length * limits.key_read_cost / keys_per_token))
    block_size = math.ceil(token_count / block_count)
    padded_count = math.ceil(token_count / block_size) * block_size
    token_indices = np.arange(padded_count).clip(max=token_count - 1).reshape(-1, block_size)

    block_keys = []
    for first_index, last_index in token_indices[:, [0, -1]].tolist():
        rows = slice(span_indices[first_index], span_indices[last_index] + 1)
        key_mask = unshared_mask[rows].copy()
        key_mask[0] = used_mask[rows.start]
        key_mask[-1, positions[last_index] + 1 :] = False
        block_keys.append((slot_table[rows][key_mask], key_mask.nonzero()[1]))
    batch_count = math.ceil(sum(len(slots) for slots, _ in block_keys) / limits.attention_key_count)
    for blocks in np.array_split(np.arange(len(block_keys)), min(batch_count, len(block_keys))):
        key_count = math.ceil(max(len(block_keys[block][0]) for block in blocks) / _KEY_ALIGNMENT) * _KEY_ALIGNMENT
        keys = np.empty((2, len(blocks), key_count), np.int64)
        keys[0], keys[1] = SCRATCH_SLOT, slot_table.shape[1] - 1
        for row, block in enumerate(blocks):
            keys[:, row, : len(block_keys[block][0])] = block_keys[block]
        yield token_indices[blocks], keys


def _compute_packed_attention(
    module: Any, query: Any, key: Any, value: Any, *_: Any, packed_batch: PackedBatch, **options: Any
) -> tuple[Any, None]:
    return packed_batch.compute_attention(module, query, key, value, options.get("scaling")), None


transformers.AttentionInterface.register(IMPLEMENTATION_NAME, _compute_packed_attention)
