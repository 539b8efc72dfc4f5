"""The options `min_accuracy`, `min_recall` and `min_precision`: a proxy answers the inputs that it is certified for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from msgspec import Struct, structs

from neurodl.foreign.approximations import ApproximationLog
from neurodl.foreign.attribute import Column
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.predictors.client import get_shared_backend
from neurodl.models.predictors.known_answers import Row, get_output_columns
from neurodl.models.predictors.predictor import Predictor, PredictorWrapper, decode_inputs, decode_outputs
from neurodl.statistics.cascade import FAILED, Guarantee, ProxyFunction, run_cascade
from neurodl.values.hashing import hash_rows
from neurodl.values.types import Type


class IncompleteDryRunError(Exception):
    """A dry run lacks an answer on which the selection of further inputs depends."""


class LabelTable:
    """Numbers the distinct answers. An answer is a row of free values, or None for "unknown"."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._has_verdict = all(column.bound for column in columns)
        is_yes_no = [column.type for column in get_output_columns(columns)] == [Type.BOOL]
        self.label_by_output: dict[Row | None, int] = {(False,): 0, (True,): 1} if is_yes_no else {}

    def get_label(self, output: Row | None) -> int:
        output = output or ((False,) if self._has_verdict else None)
        return self.label_by_output.setdefault(output, len(self.label_by_output))


class Population(Struct):
    """The inputs of one cascade, in a seeded order that depends only on their content."""

    call_site: CallSite
    inputs: list[np.ndarray]
    rows: list[Row]
    tables: Sequence[Any]
    label_table: LabelTable


class Proxy(Struct, frozen=True):
    """The cheap source of answers. If it `is_trainable`, its predictions depend on the model's labels."""

    # Completes the sentence "... gave this answer".
    description: str
    is_trainable: bool

    def create_function(self, population: Population) -> ProxyFunction:
        raise NotImplementedError


class ModelProxy(Proxy, frozen=True):
    """`proxy_model`. `predictor` has the same prompt as the named model, and a client that tolerates failures."""

    predictor: Predictor
    columns: tuple[Column, ...]

    def create_function(self, population: Population) -> ProxyFunction:
        call_site, row_count = population.call_site, len(population.rows)
        tables = population.tables[: len(self.predictor.input_relations)]
        answers = self.predictor.predict_outcomes(call_site, *population.inputs, *tables)
        check_dry_run(call_site, self.predictor.client.name)
        outputs = decode_outputs(call_site, answers, [column.type for column in get_output_columns(self.columns)])
        probabilities = np.ones(len(outputs)) if answers.probabilities is None else answers.probabilities
        # The probability that the outcomes leave is that of "unknown".
        unknown_masses = 1 - np.bincount(answers.rows, probabilities, row_count)
        rows, probabilities = np.append(answers.rows, np.arange(row_count)), np.append(probabilities, unknown_masses)
        order = np.lexsort([-probabilities, rows])
        starts = rows[order].searchsorted(np.arange(row_count))
        best, second = order[starts], order[np.minimum(starts + 1, len(order) - 1)]
        margins = probabilities[best] - probabilities[second] * ((rows[second] == rows[best]) & (second != best))
        get_label = population.label_table.get_label
        labels = np.array([get_label(outputs[index] if index < len(outputs) else None) for index in best.tolist()])
        labels[[index for index, _ in answers.failures]] = FAILED
        return lambda model_labels: (labels, margins)


def check_dry_run(call_site: CallSite, model_name: str) -> None:
    """Raise `IncompleteDryRunError` if a dry run has missed a cached answer of `model_name`."""
    stats = call_site.run.stats.models.get(model_name)
    if call_site.run.options.dry_run and stats and stats.calls:
        raise IncompleteDryRunError


class _Answer(Struct, frozen=True):
    # None if the answer is "unknown", the call has failed, or a dry run has no answer.
    output: Row | None
    failure: str | None = None
    # The probability that the model gave to `output`.
    probability: float = 1.0
    identity: Any = None


class _RunState(Struct):
    """What the batches of one predicate share during an execution."""

    generator: np.random.Generator
    significance_levels: Iterator[float]
    answers: dict[Row, _Answer] = {}


class CascadePredictor(PredictorWrapper, frozen=True, kw_only=True):
    """`inner` gives at most one outcome per input. Each batch is certified separately, and so their union is too."""

    guarantee: Guarantee
    select_proxy: Callable[[CallSite], Proxy]
    columns: tuple[Column, ...]

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        (inputs, tables), execution = self.split_arguments(arguments), call_site.run
        state = get_shared_backend(
            call_site,
            (CascadePredictor, self.client.name),
            lambda: _RunState(
                np.random.default_rng(execution.options.seed % 2**64), self.guarantee.iter_significance_levels()
            ),
        )
        rows = decode_inputs(call_site, inputs, self.columns)
        types = [column.type for column in self.columns if column.bound]
        if len(indices := np.flatnonzero([row not in state.answers for row in rows])):
            encoded = map(execution.dictionary.encode_values, (column[indices] for column in inputs), types)
            indices = indices[
                hash_rows(execution.dictionary, [*encoded], types, len(indices), execution.options.seed).argsort()
            ]
            label_table = LabelTable(self.columns)
            new_rows = [rows[index] for index in indices.tolist()]
            self._answer_population(
                Population(call_site, [column[indices] for column in inputs], new_rows, tables, label_table), state
            )
        return self._build_answers(call_site, [state.answers[row] for row in rows])

    def _answer_population(self, population: Population, state: _RunState) -> None:
        call_site, rows, label_table = population.call_site, population.rows, population.label_table
        proxy = self.select_proxy(call_site)
        get_proxy_function = cache(lambda: proxy.create_function(population))
        get_choices = cache(lambda: self.get_choices(call_site, rows, *population.tables))

        def call_model(indices: np.ndarray) -> np.ndarray:
            answers = self._call_model(population, indices, state)
            check_dry_run(call_site, self.client.name)
            return np.array([FAILED if answer.failure else label_table.get_label(answer.output) for answer in answers])

        def call_proxy(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            predictions, margins = get_proxy_function()(labels)
            return _reject_invalid_labels(predictions, [*label_table.label_by_output], get_choices()), margins

        try:
            labels, is_approximate = run_cascade(
                len(rows),
                self.guarantee,
                call_model,
                call_proxy,
                is_trainable=proxy.is_trainable,
                generator=state.generator,
                significance_levels=state.significance_levels,
            )
        except IncompleteDryRunError:
            if len(indices := np.flatnonzero([row not in state.answers for row in rows])):
                with suppress(IncompleteDryRunError):
                    get_proxy_function()
                with call_site.run.stats.count_optional_calls():
                    self._call_model(population, indices, state)
            return
        outputs = list(label_table.label_by_output)
        proxy_rows = {rows[index]: outputs[labels[index]] for index in np.flatnonzero(is_approximate).tolist()}
        for row, output in proxy_rows.items():
            state.answers[row] = _Answer(output, identity=(self.client.name, row))
        stated = ", ".join(f"{name} = {value}" for name, value in structs.asdict(self.guarantee).items() if value)
        reason = f"{proxy.description} gave this answer in place of the model, under {stated}."
        call_site.run.service(ApproximationLog).record_answers(
            self.client.name, len(proxy_rows), lambda row: reason if row in proxy_rows else None
        )

    def _call_model(self, population: Population, indices: np.ndarray, state: _RunState) -> list[_Answer]:
        call_site = population.call_site
        inputs = [column[indices] for column in population.inputs]
        answers = self.inner.predict_outcomes(call_site, *inputs, *population.tables)
        outputs = decode_outputs(call_site, answers, [column.type for column in get_output_columns(self.columns)])
        probabilities = [1.0] * len(outputs) if answers.probabilities is None else answers.probabilities.tolist()
        outcomes = dict(zip(answers.rows.tolist(), zip(outputs, probabilities, strict=True), strict=True))
        failures, results = dict(answers.failures), []
        for offset, index in enumerate(indices.tolist()):
            output, probability = outcomes.get(offset, (None, 1.0))
            identity = answers.identities[offset] if answers.identities else object()
            results.append(_Answer(output, failures.get(offset), probability, identity))
            state.answers[population.rows[index]] = results[-1]
        return results

    def _build_answers(self, call_site: CallSite, answers: list[_Answer]) -> Answers:
        indices = [index for index, answer in enumerate(answers) if answer.output]
        outputs = [answer.output for answer in answers if answer.output]
        return Answers(
            np.array(indices, dtype=np.int64),
            [
                call_site.run.dictionary.from_constants([output[index] for output in outputs], column.type)
                for index, column in enumerate(get_output_columns(self.columns))
            ],
            np.array([answers[index].probability for index in indices]),
            exclusive=True,
            identities=[answer.identity for answer in answers],
            failures=[(index, answer.failure) for index, answer in enumerate(answers) if answer.failure],
        )


def _reject_invalid_labels(
    labels: np.ndarray, outputs: Sequence[Row | None], all_choices: Sequence[tuple[Sequence[Any], ...]]
) -> np.ndarray:
    """Replace each label that is not among the choices of its input with `FAILED`."""
    labels = labels.copy()
    for index, (label, choices) in enumerate(zip(labels.tolist(), all_choices, strict=False)):
        output = outputs[label] if label != FAILED else None
        if output and any(values and value not in values for value, values in zip(output, choices, strict=True)):
            labels[index] = FAILED
    return labels
