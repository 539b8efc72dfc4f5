"""The `Predictor` interface, and the wrappers that transform the probability distributions of another predictor."""

from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np
from msgspec import Struct, structs

from neurodl.foreign.attribute import Column, Header
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.prediction_log import Prediction, PredictionLog
from neurodl.foreign.signatures import CallSite
from neurodl.models.predictors.client import ModelClient
from neurodl.models.predictors.known_answers import KnownAnswer, Row, check_choice
from neurodl.values.types import Type


class Predictor(Struct, frozen=True, kw_only=True):
    """Maps a batch of inputs to their outcomes and probabilities. It is the implementation of a model predicate."""

    client: ModelClient
    # The estimated seconds per input.
    cost: float
    # If False, the predicate yields the outcomes as certain tuples.
    is_uncertain: bool = True
    # As in `Predicate`.
    is_calibrated: bool = False
    is_truncated: bool = False
    # The relations whose rows follow the bound columns in the arguments of `predict_outcomes`.
    input_relations: tuple[str, ...] = ()
    # Whether an input can have several true answers.
    is_multivalued: bool = False
    # As in `Predicate.needs_all_inputs`.
    needs_all_inputs: bool = False
    # The declaration of the predicate. Only the outermost predictor has it.
    header: Header | None = None

    @property
    def base(self) -> Predictor:
        """The innermost predictor, which calls the model."""
        return self

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        """Return all outcomes of each input. `arguments` are those of a `Predicate.kernel`."""
        raise NotImplementedError

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        """Describe, for an explanation, what the model receives for the bound values `constants`."""
        raise NotImplementedError

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        """Return, for each input in `rows`, the allowed constants of each output column. An open column has none."""
        return []

    def get_training_inputs(self, call_site: CallSite, *tables: Any) -> set[Row]:
        """Return the inputs that the model was fitted to."""
        return set()

    def check_choices(self, call_site: CallSite, answers: Sequence[KnownAnswer], *tables: Any) -> None:
        """Raise `ValueError` if one of `answers` has a free value that is not among the choices of its input."""
        all_choices = self.get_choices(call_site, [inputs for inputs, _ in answers], *tables)
        for (inputs, outputs), choices in zip(answers, all_choices, strict=False):
            for value, column_choices in zip(outputs, choices, strict=True):
                check_choice(inputs, value, column_choices)

    def split_arguments(self, arguments: Sequence[Any]) -> tuple[Sequence[np.ndarray], Sequence[Any]]:
        """Split the `arguments` of `predict_outcomes` into the bound columns and the rows of `input_relations`."""
        input_count = len(arguments) - len(self.input_relations)
        return arguments[:input_count], arguments[input_count:]

    def compute_answers(self, call_site: CallSite, *arguments: Any) -> Answers:
        answers = self.predict_outcomes(call_site, *arguments)
        if (log := call_site.run.service(PredictionLog)).is_enabled and (header := self.header):
            inputs, tables = self.split_arguments(arguments)
            outputs = decode_outputs(call_site, answers, [column.type for column in header.columns if not column.bound])
            rows = decode_inputs(call_site, inputs, header.columns)
            prediction = Prediction(
                header, rows, outputs, answers, lambda rows: self.get_choices(call_site, rows, *tables)
            )
            log.predictions.append(prediction)
        if self.is_uncertain:
            return answers
        return Answers(answers.rows, answers.columns, keep_mask=answers.keep_mask, failures=answers.failures)

    def build_predicate(self, header: Header, doc: str = "") -> Predicate:
        return Predicate(
            header.name,
            tuple(column.type for column in header.columns),
            tuple(bool(column.bound) for column in header.columns),
            structs.replace(self, header=header).compute_answers,
            doc,
            cost=self.cost,
            uncertain=self.is_uncertain,
            is_calibrated=self.is_calibrated,
            is_truncated=self.is_truncated,
            reads=self.input_relations,
            on_error=self.client.on_error,
            explain=self.describe_call,
            needs_all_inputs=self.needs_all_inputs,
        )


class PredictorWrapper(Predictor, frozen=True, kw_only=True):
    """A wrapper that reads relations appends them to the `input_relations` of `inner`."""

    inner: Predictor

    @classmethod
    def wrap_predictor(cls, inner: Predictor, **fields: Any) -> Self:
        """Create a wrapper that has the `Predictor` fields of `inner`, except for those in `fields`."""
        return cls(inner=inner, **{name: getattr(inner, name) for name in Predictor.__struct_fields__} | fields)

    @property
    def base(self) -> Predictor:
        return self.inner.base

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        return self.inner.describe_call(call_site, constants, *tables[: len(self.inner.input_relations)])

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        return self.inner.get_choices(call_site, rows, *tables[: len(self.inner.input_relations)])

    def check_choices(self, call_site: CallSite, answers: Sequence[KnownAnswer], *tables: Any) -> None:
        self.inner.check_choices(call_site, answers, *tables[: len(self.inner.input_relations)])


class DecisionPredictor(PredictorWrapper, frozen=True, kw_only=True):
    """`decide = true`: keeps the most probable outcome of each exclusion group, and all independent outcomes."""

    # Whether a group with several most probable outcomes yields none of them, instead of the first.
    drops_ties: bool = False

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        answers = self.inner.predict_outcomes(call_site, *arguments)
        rows, probabilities = answers.rows, answers.probabilities
        if not answers.exclusive or probabilities is None or not len(rows):
            return answers
        # The probability that the outcomes leave is that of "unknown", which competes with them.
        maxima = 1 - np.bincount(rows, probabilities)
        np.maximum.at(maxima, rows, probabilities)
        if (log := call_site.run.service(PredictionLog)).is_enabled:
            log.confidences.update(zip(answers.identities or (), maxima.tolist(), strict=False))
        candidates = np.flatnonzero(probabilities == maxima[rows])
        _, first_indices, counts = np.unique(rows[candidates], return_index=True, return_counts=True)
        return select_outcomes(answers, candidates[first_indices[counts == 1] if self.drops_ties else first_indices])


class VerdictPredictor(PredictorWrapper, frozen=True):
    """For a predicate with no free column: keeps the "yes" outcome of a yes/no distribution, without its column."""

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        answers = self.inner.predict_outcomes(call_site, *arguments)
        return structs.replace(select_outcomes(answers, answers.columns[0].nonzero()[0]), columns=[], exclusive=False)


class UnknownClassPredictor(PredictorWrapper, frozen=True, kw_only=True):
    """Moves the probability of the labels below `min_probability` to the label `unknown_class`."""

    min_probability: float
    unknown_class: str

    def check_choices(self, call_site: CallSite, answers: Sequence[KnownAnswer], *tables: Any) -> None:
        super().check_choices(call_site, [answer for answer in answers if answer[1] != (self.unknown_class,)], *tables)

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        answers = self.inner.predict_outcomes(call_site, *arguments)
        assert answers.probabilities is not None and answers.identities is not None
        rows, [labels], is_low = answers.rows, answers.columns, answers.probabilities < self.min_probability
        [unknown_code] = call_site.run.dictionary.intern_objects([self.unknown_class])
        moved_masses = np.bincount(rows, answers.probabilities * is_low)
        probabilities = answers.probabilities * ~is_low
        # An input that has `unknown_class` among its labels needs no additional outcome.
        is_unknown = labels == unknown_code
        probabilities[is_unknown] += moved_masses[rows[is_unknown]]
        moved_masses[rows[is_unknown]] = 0
        [extra_rows] = moved_masses.nonzero()
        answers.rows = np.append(rows, extra_rows)
        answers.columns = [np.append(labels, np.full(len(extra_rows), unknown_code))]
        answers.probabilities = np.minimum(np.append(probabilities, moved_masses[extra_rows]), 1)
        answers.identities = [(identity, self.min_probability, self.unknown_class) for identity in answers.identities]
        order = answers.rows.argsort(kind="stable")
        return select_outcomes(answers, order[answers.probabilities[order] > 0])


def decode_inputs(call_site: CallSite, inputs: Sequence[np.ndarray], columns: Sequence[Column]) -> list[Row]:
    """Return the constants of each row of `inputs`, the bound ones of `columns`. No bound column means one row."""
    types = [column.type for column in columns if column.bound]
    return list(zip(*map(call_site.run.dictionary.to_constants, inputs, types), strict=True)) if inputs else [()]


def decode_outputs(call_site: CallSite, answers: Answers, types: Sequence[Type]) -> list[Row]:
    """Return the constants of each of `answers`, whose columns have `types`."""
    columns = map(call_site.run.dictionary.to_constants, answers.columns, types)
    return list(zip(*columns, strict=True)) if types else [()] * len(answers.rows)


def merge_answers(batches: Sequence[tuple[np.ndarray, Answers]], input_count: int) -> Answers:
    """Merge the answers to disjoint subsets of `input_count` inputs. Each batch has the indices of its inputs."""

    def concatenate_field(name: str, fill_value: np.ndarray) -> np.ndarray | None:
        arrays = [(getattr(answers, name), len(answers.rows)) for _, answers in batches]
        if all(array is None for array, _ in arrays):
            return None
        return np.concatenate([fill_value.repeat(size, axis=0) if array is None else array for array, size in arrays])

    identities: list[Hashable] = [None] * input_count
    for indices, answers in batches:
        # An input without an identity shares its events with no other input.
        for index, identity in zip(indices.tolist(), answers.identities or iter(object, None), strict=False):
            identities[index] = identity
    merged = Answers(
        np.concatenate([indices[answers.rows] for indices, answers in batches]),
        [np.concatenate(columns) for columns in zip(*(answers.columns for _, answers in batches), strict=True)],
        concatenate_field("probabilities", np.ones(1)),
        exclusive=any(answers.exclusive for _, answers in batches),
        identities=identities,
        keep_mask=concatenate_field("keep_mask", np.ones(1, dtype=bool)),
        failures=[(int(indices[row]), reason) for indices, answers in batches for row, reason in answers.failures],
        bounds=concatenate_field("bounds", np.zeros((1, 3))),
    )
    return select_outcomes(merged, merged.rows.argsort(kind="stable"))


def select_outcomes(answers: Answers, indices: np.ndarray) -> Answers:
    arrays = {name: getattr(answers, name) for name in ("rows", "probabilities", "bounds", "keep_mask")}
    selected = {name: array[indices] for name, array in arrays.items() if array is not None}
    return structs.replace(answers, columns=[column[indices] for column in answers.columns], **selected)
