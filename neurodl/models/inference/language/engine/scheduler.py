"""`Scheduler`: continuous batching. Each step runs the oldest queries, and a finished row is replaced at once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from neurodl.errors import ModelError
from neurodl.models.inference.language.engine.packed_runner import PackedRunner
from neurodl.models.inference.language.engine.padded_runners import MaskedRunner, PaddedRunner, UncachedRunner
from neurodl.models.inference.language.engine.queries import ModelRunner, Query, RowCoroutine, StepLimits
from neurodl.models.inference.language.model import LanguageModel


class Scheduler[Result]:
    def __init__(self, model: LanguageModel, limits: StepLimits, rows: Iterable[RowCoroutine[Result]]) -> None:
        self._model, self._waiting_rows = model, enumerate(rows)
        # Some vision-language networks keep state about the layout of the last image.
        self._max_row_count = 1 if model.vision_encoder else limits.row_count
        self._packed_runner = PackedRunner(model, limits)
        self._fallback_runner = _create_fallback_runner(model, limits)
        # By row index, in order of admission: the coroutine, and its queries that have not run.
        self._running_rows: dict[int, tuple[RowCoroutine[Result], list[Query]]] = {}
        self._results: dict[int, Result] = {}

    def run_steps(self) -> Iterator[dict[int, Result]]:
        """After each step, yield the results of the rows that have finished, by row index."""
        self._admit_rows()
        while self._running_rows or self._results:
            if self._running_rows:
                self._run_step()
            results, self._results = self._results, {}
            yield results
            if len(self._running_rows) <= self._max_row_count // 2:
                self._admit_rows()

    def _admit_rows(self) -> None:
        """Start rows for about one step, so that a GPU does not wait until all rows are tokenized."""
        count = min(self._max_row_count - len(self._running_rows), max(self._max_row_count // 4, 1))
        for index, row in itertools.islice(self._waiting_rows, count):
            self._resume_row(index, row)

    def _resume_row(self, index: int, row: RowCoroutine[Result]) -> None:
        try:
            self._running_rows[index] = row, next(row)
        except StopIteration as stop:
            self._running_rows.pop(index, None)
            self._results[index] = stop.value

    def _run_step(self) -> None:
        queries = [query for _, row_queries in self._running_rows.values() for query in row_queries]
        max_length = self._model.max_packed_length
        is_packed = queries[0].token_count <= max_length
        runner = self._packed_runner if is_packed else self._fallback_runner
        completed, logits = runner.run_step([q for q in queries if (q.token_count <= max_length) == is_packed])
        # A GPU is still computing the step, so the next prompts are tokenized meanwhile.
        self._admit_rows()
        if completed:
            self._store_scores(completed, logits.float().log_softmax(-1))
        for index, (row, row_queries) in list(self._running_rows.items()):
            if pending := [query for query in row_queries if not query.scores]:
                self._running_rows[index] = row, pending
            else:
                self._resume_row(index, row)

    def _store_scores(self, queries: Sequence[Query], scores: Any) -> None:
        """Give each query its rows of `scores`, with a constant number of transfers from the device."""
        if scores[:, 0].isnan().any():
            raise ModelError("the model's output is NaN; its weights or its adapter may be corrupt")
        starts = list(itertools.accumulate((1 + len(query.draft) for query in queries), initial=0))
        rows = [start for start, query in zip(starts, queries, strict=False) for _ in query.candidates]
        tokens = [token for query in queries for token in query.candidates]
        candidate_scores = iter(scores[self._model.to_tensor(rows), self._model.to_tensor(tokens)].tolist())
        needs_vectors = not all(query.candidates for query in queries)
        vectors, best_tokens = (scores.unbind(), scores.max(1).indices.tolist()) if needs_vectors else ((), [])
        for query, (start, stop) in zip(queries, itertools.pairwise(starts), strict=True):
            if query.candidates:
                query.scores = list(itertools.islice(candidate_scores, len(query.candidates)))
            else:
                query.scores, query.best_tokens = vectors[start:stop], best_tokens[start:stop]


def _create_fallback_runner(model: LanguageModel, limits: StepLimits) -> ModelRunner:
    if model.model_type == "masked":
        return MaskedRunner(model, limits)
    return PaddedRunner(model, limits) if model.has_cache or model.vision_encoder else UncachedRunner(model)


def run_rows[Result](model: LanguageModel, limits: StepLimits, rows: Iterable[RowCoroutine[Result]]) -> list[Result]:
    """Run `rows` to completion, and return their results in order."""
    results = dict(item for step in Scheduler(model, limits, rows).run_steps() for item in step.items())
    return [results[index] for index in range(len(results))]
