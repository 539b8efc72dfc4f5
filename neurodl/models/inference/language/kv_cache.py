"""`KVCache`: the keys and values of token sequences, indexed by a radix tree so that each prefix is stored once.

A *slot* is one row of every layer's storage, and holds one token. The cache outlives a call, so predicates share it.
"""

import math
from typing import Any

import numpy as np

# This slot holds no token. Padding reads it, and a token whose keys are already stored writes to it.
SCRATCH_SLOT = 0
_NO_SLOTS = np.zeros(0, np.int64)


class _RadixNode:
    __slots__ = ("children", "last_step", "slots", "tokens")

    def __init__(self, tokens: list[int], slots: np.ndarray, last_step: int) -> None:
        # `last_step` is never greater than the parent's.
        self.tokens, self.slots, self.last_step = tokens, slots, last_step
        # By their first token.
        self.children: dict[int, _RadixNode] = {}

    def split_tokens(self, index: int) -> None:
        """Move the tokens from `index` on to a new child."""
        child = _RadixNode(self.tokens[index:], self.slots[index:], self.last_step)
        child.children, self.children = self.children, {child.tokens[0]: child}
        self.tokens, self.slots = self.tokens[:index], self.slots[:index]


class KVCache:
    """The sequences of the current step are pinned. The others are evicted, least recently used first."""

    def __init__(self) -> None:
        self._step = self._pinned_count = 0
        self._max_slots = math.inf
        self.clear()

    def clear(self) -> None:
        self._root = _RadixNode([], _NO_SLOTS, 0)
        # Every slot below `_slot_count` is in the tree, in `_free_slots`, or is `SCRATCH_SLOT`.
        self._slot_count, self._free_slots = 1, _NO_SLOTS
        # The keys and the values of each layer in turn, each of shape (capacity, heads, head size).
        self._tensors: list[Any] = []

    def begin_step(self, max_bytes: int) -> None:
        """Unpin all sequences. The storage grows beyond `max_bytes` only for the first sequence of a step."""
        self._step, self._pinned_count = self._step + 1, 0
        if self._tensors:
            slot_bytes = sum(tensor.nbytes // len(tensor) for tensor in self._tensors)
            self._max_slots = max(max_bytes // slot_bytes, len(self._tensors[0]))

    def insert_tokens(self, tokens: list[int], max_new_count: int) -> tuple[np.ndarray, int]:
        """Pin `tokens`, and return their slots and the length of the prefix that was already in the tree.

        The caller must fill the other slots in this step. There are at most `max_new_count` of them, and none if the
        sequence does not fit beside the pinned ones, so the slots may cover only a prefix of `tokens`.
        """
        node, path, cached_count, is_first = self._root, [_NO_SLOTS], 0, not self._pinned_count
        while cached_count < len(tokens) and (child := node.children.get(tokens[cached_count])):
            node, chunk = child, tokens[cached_count : cached_count + len(child.tokens)]
            if chunk != node.tokens:
                node.split_tokens(_get_common_prefix_length(chunk, node.tokens))
            if node.last_step < self._step:
                node.last_step = self._step
                self._pinned_count += len(node.tokens)
            path.append(node.slots)
            cached_count += len(node.tokens)
        fits = is_first or self._pinned_count + len(tokens) - cached_count < self._max_slots
        if fits and (new_tokens := tokens[cached_count : cached_count + max_new_count]):
            path.append(slots := self._allocate_slots(len(new_tokens)))
            self._pinned_count += len(slots)
            if node.children or node is self._root:
                node.children[new_tokens[0]] = _RadixNode(new_tokens, slots, self._step)
            else:
                node.tokens, node.slots = node.tokens + new_tokens, np.concatenate([node.slots, slots])
        return np.concatenate(path), cached_count

    def _allocate_slots(self, count: int) -> np.ndarray:
        if count > len(self._free_slots) + max(self._max_slots - self._slot_count, 0):
            # An eviction traverses the whole tree, so it frees more than is needed now.
            self._evict_nodes(count + self._slot_count // 8)
        slots, self._free_slots = self._free_slots[:count], self._free_slots[count:]
        if len(slots) == count:
            return slots
        start, self._slot_count = self._slot_count, self._slot_count + count - len(slots)
        return np.concatenate([slots, np.arange(start, self._slot_count)])

    def _evict_nodes(self, slot_count: int) -> None:
        edges = [(self._root, child) for child in self._root.children.values()]
        for _, node in edges:
            edges.extend((node, child) for child in node.children.values())
        freed = [self._free_slots]
        # The sort is stable, so each node still follows its descendants.
        edges.reverse()
        for parent, node in sorted(edges, key=lambda edge: edge[1].last_step):
            if slot_count <= 0 or node.last_step == self._step:
                break
            del parent.children[node.tokens[0]]
            freed.append(node.slots)
            slot_count -= len(node.slots)
        self._free_slots = np.concatenate(freed)

    def write_states(self, tensor_index: int, slots: Any, states: Any) -> Any:
        """Write the keys or values `states` to `slots` of a storage tensor, in place, and return that tensor."""
        if tensor_index == len(self._tensors):
            self._tensors.append(states.new_zeros(1, *states.shape[1:]))
        tensor = self._tensors[tensor_index]
        if len(tensor) < self._slot_count:
            capacity = max(min(4 * self._slot_count, self._max_slots), self._slot_count * 9 // 8)
            self._tensors[tensor_index] = tensor.new_empty(capacity, *tensor.shape[1:])
            self._tensors[tensor_index][: len(tensor)] = tensor
        return self._tensors[tensor_index].index_copy_(0, slots, states)


def _get_common_prefix_length(first: list[int], second: list[int]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
