"""Aggregators that sort each group, and then number its tuples or keep the first `k`.

`enumerate`, `sort` and `argsort` sort by value, `rank`, `top` and `unique` by probability, `any` by content hash, and
`nearest` and
`text_search` by cosine.
"""

import numpy as np
from msgspec.structs import replace

from neurodl.columns.groups import get_chunks
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.foreign.aggregator import AggregateInput, AggregateOutput
from neurodl.library.aggregators.core import inputs
from neurodl.values.hashing import get_hash_sort_keys
from neurodl.values.types import Type
from neurodl.values.vectors import compute_cosines, require_equal_shapes

# Further digits of a cosine are rounding noise, which would break ties.
_COSINE_DECIMALS = 12


def aggregate_enumerate(tuples: AggregateInput) -> AggregateOutput:
    tuples = tuples.drop_impossible()
    return _number_rows(tuples, tuples.get_var_keys())


def aggregate_sort(tuples: AggregateInput) -> AggregateOutput:
    tuples = tuples.drop_impossible()
    return _number_rows(tuples, tuples.get_var_keys(_is_descending(tuples)) + tuples.get_arg_keys())


def aggregate_argsort(tuples: AggregateInput) -> AggregateOutput:
    output = aggregate_sort(tuples)
    del output.results.columns[1 + len(tuples.args) :]
    return output


def aggregate_rank(tuples: AggregateInput) -> AggregateOutput:
    return _number_rows(*_get_ranking_keys("rank", tuples, _is_descending(tuples)))


def aggregate_most_probable(name: str, tuples: AggregateInput) -> AggregateOutput:
    """Evaluate `top<k>`, or `unique`, which is `top<1>`."""
    tuples = _select_first_k(*_get_ranking_keys(name, tuples, descending=True))
    return inputs.create_output(tuples.groups, tuples.vars, tuples.tags)


def aggregate_any(tuples: AggregateInput) -> AggregateOutput:
    tuples, execution = tuples.drop_impossible(), tuples.execution
    columns = zip(tuples.vars, tuples.var_types, strict=True)
    keys = [get_hash_sort_keys(execution.dictionary, *column, execution.options.seed) for column in columns]
    tuples = _select_first_k(tuples, keys)
    return inputs.create_output(tuples.groups, tuples.vars, tuples.tags)


def aggregate_nearest(tuples: AggregateInput) -> AggregateOutput:
    """Select the `k` pairs with the highest cosine. A pair with an all-zero vector has no cosine, and is omitted."""
    tuples, dictionary = tuples.drop_impossible(), tuples.execution.dictionary
    require_equal_shapes(dictionary, tuples.vars[0], tuples.vars[1], tuples.span)
    cosines = compute_cosines(dictionary, *tuples.vars).round(_COSINE_DECIMALS)
    return _select_most_similar(tuples, cosines, ~np.isnan(cosines))


def aggregate_text_search(tuples: AggregateInput) -> AggregateOutput:
    """Select the `k` pairs with the highest TF-IDF cosine. A pair without a common feature is omitted."""
    from neurodl.lexical import score_pairs
    from neurodl.lexical.corpus import CorpusCache

    tuples = tuples.drop_impossible()
    (queries, query_rows), (texts, text_rows) = tuples.execution.service(CorpusCache).vectorize_columns(*tuples.vars)
    cosines = np.empty(len(query_rows))
    for chunk in get_chunks(len(cosines)):
        tuples.execution.check_limits("searching texts")
        cosines[chunk] = score_pairs(queries, texts, query_rows[chunk], text_rows[chunk])
    return _select_most_similar(tuples, cosines, cosines > 0)


def _select_most_similar(tuples: AggregateInput, cosines: np.ndarray, defined_mask: np.ndarray) -> AggregateOutput:
    scores = tuples.execution.dictionary.encode_values(cosines[defined_mask], Type.F64)
    tuples = replace(tuples.take_rows(defined_mask), vars=[scores], var_types=(Type.F64,))
    tuples = _select_first_k(tuples, tuples.get_var_keys(descending=True) + tuples.get_arg_keys())
    return inputs.merge_duplicates(tuples, tuples.groups, tuples.vars + tuples.args, None)


def _is_descending(tuples: AggregateInput) -> bool:
    return tuples.parameters["desc"] and not tuples.parameters["asc"]


def _get_ranking_keys(name: str, tuples: AggregateInput, descending: bool) -> tuple[AggregateInput, list[np.ndarray]]:
    """Return the possible tuples, and keys that sort them by probability and then by value."""
    if tuples.tags is None and len(tuples.groups):
        report = DiagnosticReport()
        report.add(codes.RANKING_OF_CERTAIN_ROWS, tuples.span, name=name)
        tuples.execution.progress.warn_once(str(report.raise_if_errors()[0]))
    tuples, marginals = inputs.compute_marginals(tuples, relative=True, allow_bounds=True)
    # Non-negative floats sort in the same order as their bit patterns.
    keys = inputs.round_probabilities(marginals).view(np.int64)
    return tuples, [~keys if descending else keys, *tuples.get_var_keys()]


def _number_rows(tuples: AggregateInput, keys: list[np.ndarray]) -> AggregateOutput:
    tuples = tuples.take_rows(tuples.argsort_by(keys))
    positions = inputs.get_group_positions(tuples.groups)
    return inputs.create_output(tuples.groups, [positions, *tuples.args, *tuples.vars], tuples.tags)


def _select_first_k(tuples: AggregateInput, keys: list[np.ndarray]) -> AggregateInput:
    order = tuples.argsort_by(keys)
    return tuples.take_rows(order[inputs.get_group_positions(tuples.groups[order]) < tuples.parameters.get("k", 1)])
