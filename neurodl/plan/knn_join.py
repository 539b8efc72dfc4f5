"""The plan node for a k-nearest-neighbour join of two relations on the cosine similarity of a tensor or text column."""

from neurodl.ir.program import Aggregation


class KnnJoin(Aggregation, frozen=True, kw_only=True):
    """Pairs each row of `source` with at least its `k` nearest rows in each group of `right_relation`.

    A result row has the columns of both. The result may include further pairs that agree in `join_columns`, so the
    aggregator that reads it still makes the final selection. Column indices come as (left, right) pairs.
    """

    right_relation: str
    compared_columns: tuple[int, int]
    join_columns: tuple[tuple[int, int], ...]
    # The columns of `right_relation` that are group keys.
    right_group_columns: tuple[int, ...]
    # Only pairs that satisfy these count towards `k`: (left column, operator, right column).
    comparisons: tuple[tuple[int, str, int], ...]
    # If these columns are not a key of their side, several pairs form one result tuple, so all pairs are kept.
    identity_columns: tuple[tuple[int, ...], tuple[int, ...]]
    # Whether tuples are ranked by the probability of `soft_eq`, rather than by the cosine itself.
    uses_soft_eq: bool
    # For `text_search`: the side whose texts are the corpus, 0 for the left and 1 for the right. None for tensors.
    corpus_side: int | None
    # The columns of `right_relation` that break ties, in the order of the aggregator's `args`.
    right_order_columns: tuple[int, ...]


def get_right_relation(aggregation: Aggregation | None) -> str | None:
    return aggregation.right_relation if isinstance(aggregation, KnnJoin) else None
