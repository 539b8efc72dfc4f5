"""Computes the probability of each choice as the likelihood of its tokens, without generating any text.

The choices are stored in a token trie, which is traversed with one query per inner node. Improbable branches are
pruned, unless they could change the order of the most probable choices.
"""

import math
from collections.abc import Sequence

import numpy as np

from neurodl.models.inference.language.engine.queries import Query, RowCoroutine

# A prefix with less than this fraction of a row's probability is not expanded, and its choices share its mass equally.
# A threshold ten times as large saves a third of the work, but moves probabilities by several points.
PRUNING_THRESHOLD = 1e-4
# Pruning never changes which choices are the most probable this many, nor their order.
EXACT_RANK_COUNT = 10
# A trie with at most this many inner nodes is never pruned.
_MAX_UNPRUNED_NODES = 12


class TokenTrieNode:
    def __init__(self, tokens: tuple[int, ...] = ()) -> None:
        # The path from the root.
        self.tokens = tokens
        self.children: dict[int, TokenTrieNode] = {}
        # The indices of the choices whose tokens end at this node, and of those whose tokens reach it.
        self.terminal_choices: list[int] = []
        self.descendant_choices: list[int] = []


class TokenTrie:
    def __init__(self, token_sequences: Sequence[Sequence[Sequence[int]]]) -> None:
        """`token_sequences[i]` lists the tokenizations of choice `i`, one for each case variant."""
        self.token_sequences = [list(dict.fromkeys(map(tuple, sequences))) for sequences in token_sequences]
        self.root = TokenTrieNode()
        self.max_length = max(len(tokens) for sequences in token_sequences for tokens in sequences)
        self.inner_node_count = 0
        for choice, sequences in enumerate(self.token_sequences):
            for tokens in sequences:
                node = self.root
                for token in tokens:
                    self.inner_node_count += not node.children and node is not self.root
                    node = node.children.setdefault(token, TokenTrieNode((*node.tokens, token)))
                    if choice not in node.descendant_choices[-1:]:
                        node.descendant_choices.append(choice)
                node.terminal_choices.append(choice)


# An inner node that is not expanded yet, and the probability of its tokens.
type _Branch = tuple[TokenTrieNode, float]


def score_choices(prompt: list[int], trie: TokenTrie, rank_count: int = EXACT_RANK_COUNT) -> RowCoroutine[np.ndarray]:
    """Return the probability of each choice after `prompt`. The first `rank_count` ranks are those without pruning."""
    masses = np.zeros(len(trie.token_sequences))
    selected: list[_Branch] = [(trie.root, 1.0)]
    branches: list[_Branch] = []
    while selected:
        queries = [Query(prompt, node.tokens, list(node.children)) for node, _ in selected]
        yield queries
        for (node, mass), query in zip(selected, queries, strict=True):
            remainder = mass
            for child, score in zip(node.children.values(), query.scores, strict=True):
                child_mass = mass * math.exp(score)
                remainder -= child_mass
                if child.children:
                    branches.append((child, child_mass))
                else:
                    _distribute_mass(masses, child.terminal_choices, child_mass)
            # The choice "card" gets the mass that does not continue to "card lost".
            _distribute_mass(masses, node.terminal_choices, max(remainder, 0))
        is_small = trie.inner_node_count <= _MAX_UNPRUNED_NODES
        selected = branches if is_small else _select_branches(branches, masses, rank_count)
        selected_nodes = {node for node, _ in selected}
        branches = [branch for branch in branches if branch[0] not in selected_nodes]
    for node, mass in branches:
        _distribute_mass(masses, node.descendant_choices, mass)
    return _normalize_masses(masses)


def _select_branches(branches: list[_Branch], masses: np.ndarray, rank_count: int) -> list[_Branch]:
    """Return the `branches` to expand next. `masses` is what each choice has without them, and so a lower bound."""
    threshold = PRUNING_THRESHOLD * (masses.sum() + sum(mass for _, mass in branches))
    if selected := [(node, mass) for node, mass in branches if mass >= threshold]:
        return selected
    upper_bounds = masses.copy()
    for node, mass in branches:
        upper_bounds[node.descendant_choices] += mass
    # A choice is ambiguous if it could overtake one of the first `rank_count` choices.
    order, ambiguous_mask = np.argsort(-masses, kind="stable"), np.zeros(len(masses), bool)
    ambiguous_mask[order[1:]] = (
        upper_bounds[order[1:]] > masses[order[np.arange(len(order) - 1).clip(max=rank_count - 1)]]
    )
    selected = [(node, mass) for node, mass in branches if ambiguous_mask[node.descendant_choices].any()]
    # The largest branches go first, because their results often decide the ranks without the others.
    threshold = max((mass for _, mass in selected), default=0) / 10
    return [(node, mass) for node, mass in selected if mass >= threshold]


def _normalize_masses(masses: np.ndarray) -> np.ndarray:
    masses = np.maximum(masses, 1e-300)
    return masses / masses.sum()


def _distribute_mass(masses: np.ndarray, choice_indices: Sequence[int], mass: float) -> None:
    for choice in choice_indices:
        masses[choice] += mass / len(choice_indices)


def score_masked_choices(prompt: list[int], trie: TokenTrie, mask: int) -> RowCoroutine[np.ndarray]:
    """As `score_choices`, for a masked model. The prompt's `mask` becomes one mask per token, filled from the left."""
    variants = [(choice, tokens) for choice, sequences in enumerate(trie.token_sequences) for tokens in sequences]
    # For each partly filled sequence of masks: the next token of each variant that passes through it.
    followers_by_state: dict[tuple[int, ...], dict[int, int]] = {}
    for index, (_, tokens) in enumerate(variants):
        for filled_count, token in enumerate(tokens):
            state = tokens[:filled_count] + (mask,) * (len(tokens) - filled_count)
            followers_by_state.setdefault(state, {})[index] = token
    before, after = prompt[: prompt.index(mask)], prompt[prompt.index(mask) + 1 :]
    queries = [
        Query([*before, *state, *after], candidates=list(followers.values()))
        for state, followers in followers_by_state.items()
    ]
    yield queries
    log_likelihoods = np.zeros(len(variants))
    for followers, query in zip(followers_by_state.values(), queries, strict=True):
        log_likelihoods[list(followers)] += query.scores
    return _normalize_masses(np.bincount([choice for choice, _ in variants], np.exp(log_likelihoods)))
