"""The option `max_candidates`: a yes/no predicate over two texts calls its model only for the most similar pairs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from neurodl.foreign.approximations import ApproximationLog
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.inference.classification.features import normalize_vectors
from neurodl.models.predictors.client import get_shared_backend
from neurodl.models.predictors.overrides import OverridePredictor
from neurodl.models.predictors.predictor import PredictorWrapper, merge_answers

# Returns a matrix with the embedding of each text, or None in a dry run that lacks an embedding.
type TextEmbedder = Callable[[CallSite, Sequence[str]], np.ndarray | None]


class _PairHistory:
    """The packed pairs that one predicate has received in an execution."""

    def __init__(self) -> None:
        self.selected_keys = self.rejected_keys = np.empty(0, np.int64)


class CandidatePredictor(PredictorWrapper, frozen=True, kw_only=True):
    """Passes the candidate pairs and the overridden pairs to `inner`. The verdict of every other pair is false."""

    max_candidates: int
    embed_texts: TextEmbedder
    # Whether the verdict is a free column. If not, a false verdict needs no outcome.
    has_free_verdict: bool

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        is_selected = self._select_pairs(call_site, inputs, tables)
        count = len(other_indices := np.flatnonzero(~is_selected & self.has_free_verdict))
        identities = [(self.client.name, "max_candidates")] * count
        other_answers = Answers(np.arange(count), [np.zeros(count, bool)], np.ones(count), identities=identities)
        batches = [(other_indices, other_answers)]
        if len(indices := np.flatnonzero(is_selected)):
            selected_inputs = [column[indices] for column in inputs]
            batches.append((indices, self.inner.predict_outcomes(call_site, *selected_inputs, *tables)))
        return merge_answers(batches, len(is_selected))

    def _select_pairs(self, call_site: CallSite, inputs: Sequence[np.ndarray], tables: Sequence[Any]) -> np.ndarray:
        """Return a mask of the pairs for `inner`. A pair of an earlier batch, which `why` repeats, keeps its status."""
        name, intern_objects = self.client.name, call_site.run.dictionary.intern_objects
        history = get_shared_backend(call_site, (name, _PairHistory), _PairHistory)
        keys = _pack_pairs(*inputs)
        is_selected = np.isin(keys, history.selected_keys)
        is_new = ~(is_selected | np.isin(keys, history.rejected_keys))
        if not is_new.any():
            return is_selected
        is_selected[is_new] = self._find_candidates(call_site, *(column[is_new] for column in inputs))
        if isinstance(self.inner, OverridePredictor) and (rows := self.inner.get_overridden_inputs(call_site, tables)):
            is_selected |= np.isin(keys, _pack_pairs(*map(intern_objects, zip(*rows, strict=True))))
        rejected_keys = keys[is_new & ~is_selected]
        history.selected_keys = np.append(history.selected_keys, keys[is_new & is_selected])
        history.rejected_keys = np.append(history.rejected_keys, rejected_keys)
        reason = f"The pair is not a candidate under `max_candidates = {self.max_candidates}`, so no model was called."

        def find_reason(pair: tuple[Any, ...]) -> str | None:
            return reason if _pack_pairs(*intern_objects(pair)) in rejected_keys else None

        call_site.run.service(ApproximationLog).record_answers(name, len(rejected_keys), find_reason)
        return is_selected

    def _find_candidates(self, call_site: CallSite, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Return a mask of the candidates among the pairs of dictionary codes `left` and `right`."""
        from neurodl.lexical.blocking import PairGraph

        execution = call_site.run
        codes = np.union1d(np.unique_values(left), np.unique_values(right))
        texts = execution.dictionary.get_objects(codes)
        # Texts are numbered in sorted order, so that ties do not depend on the order of the rows.
        order = texts.argsort()
        text_ids = np.empty(codes[-1] + 1, np.int32)
        text_ids[codes[order]] = np.arange(len(codes))
        graph = PairGraph(texts[order].tolist(), text_ids[left], text_ids[right])
        if graph.keeps_all_pairs(self.max_candidates):
            return np.ones(len(left), bool)
        embeddings = self.embed_texts(call_site, graph.texts)
        embeddings = np.empty((len(codes), 0)) if embeddings is None else normalize_vectors(embeddings)
        return graph.mark_nearest_pairs(embeddings, self.max_candidates, execution.check_limits)


def _pack_pairs(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.astype(np.int64) << 32 | right
