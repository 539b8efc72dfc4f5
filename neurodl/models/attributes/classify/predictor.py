"""The predictor of `@classify`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes.classify.classifier import Classifier, ExampleIndex, LabelSet, memoize_by_tables
from neurodl.models.attributes.classify.encoder import EMBEDDED_TYPES, InputEncoder
from neurodl.models.predictors.client import ValueBackend, describe_values, get_shared_backend
from neurodl.models.predictors.known_answers import Choices, Row, get_output_columns, parse_known_answers
from neurodl.models.predictors.predictor import Predictor, decode_inputs, select_outcomes
from neurodl.models.predictors.prompt_predictor import keep_top_outcomes
from neurodl.models.prompts.language_task import FORMAT_VERSION, LanguageTask, PromptRequest, ScoreMode
from neurodl.models.prompts.prompt_spec import build_choice_field, report_invalid_rows
from neurodl.models.prompts.templates import format_column
from neurodl.values.types import Type

# With fewer examples per label, accuracy depends most on the embeddings, so the default is an ensemble of encoders.
_MIN_EXAMPLES_PER_LABEL = 30
_EXAMPLES_PER_EXPLANATION = 3
_LABELS_PER_DEBUG_LINE = 5


class ClassifyPredictor(Predictor, frozen=True, kw_only=True):
    """If the predicate has no free column, the outcomes have one column with the yes/no verdict."""

    columns: tuple[Column, ...]
    encoder: InputEncoder
    # Each is a list, or the name of a relation.
    choices: Sequence[Any] | str
    examples: Sequence[Any] | str
    top: int | None
    is_optional: bool

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        classifier, rows = self._get_classifier(call_site, tables), decode_inputs(call_site, inputs, self.columns)
        labels = classifier.labels
        if not (labels.examples or self.choices or labels.column.members or call_site.run.options.dry_run):
            raise DataError(f"{call_site.span}: `{self.client.name}` has no examples: `{self.examples}` is empty")
        # A row without choices has no answer, and needs no call.
        has_choices = [bool(choices) for (choices,) in self.get_choices(call_site, rows, *tables)]
        indices, probabilities, failures = self._predict_rows(call_site, classifier, rows, np.flatnonzero(has_choices))
        order = np.argsort(-probabilities, axis=1, kind="stable")
        sorted_probabilities = np.take_along_axis(probabilities, order, axis=1).ravel()
        answers = Answers(
            indices.repeat(len(labels.values)),
            [call_site.run.dictionary.from_constants(labels.values, labels.column.type)[order.ravel()]],
            sorted_probabilities,
            exclusive=True,
            identities=[(self.client.name, row) for row in rows],
            failures=failures,
        )
        if self.client.debug:
            names = format_column(labels.values, labels.column)
            for index, best, scores in zip(indices, order[:, :_LABELS_PER_DEBUG_LINE], probabilities, strict=True):
                text = ", ".join(f"{names[label]!r} {scores[label]:.4f}" for label in best)
                self.client.print_answer(call_site, rows[index], text)
        return keep_top_outcomes(select_outcomes(answers, np.flatnonzero(sorted_probabilities)), self.top)

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        labels = self._get_classifier(call_site, tables).labels
        return [(labels.choices.get_values(row) if self.choices else labels.values,) for row in rows]

    def get_training_inputs(self, call_site: CallSite, *tables: Any) -> set[Row]:
        return {inputs for inputs, _ in self._get_classifier(call_site, tables).labels.examples}

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        classifier, input_text = self._get_classifier(call_site, tables), describe_values(constants)
        labels, encoder = classifier.labels, classifier.encoder
        if fake := self._find_fake_classifier(call_site, labels):
            return f"{fake.name} classified {input_text}"
        if not labels.examples:
            return f"The embedding of {input_text} was compared with those of the labels' names."
        inputs = [example_inputs for example_inputs, _ in labels.examples]
        index = memoize_by_tables(
            call_site, (self.client.name, "index"), tables, lambda: ExampleIndex(call_site, encoder, inputs)
        )
        encoded = encoder.encode_rows(call_site, [tuple(constants)])
        lines = [f"A classifier fitted to {len(inputs):,} examples classified {input_text}. The nearest examples are:"]
        for neighbour in index.find_nearest(encoded, _EXAMPLES_PER_EXPLANATION).get(0, ()):
            [name] = format_column(labels.examples[neighbour][1], labels.column)
            lines.append(f"{describe_values(inputs[neighbour])}: {name}")
        return "\n".join(lines)

    def parse_labels(self, tables: Sequence[Any]) -> LabelSet:
        """Raise `ValueError` if the choices or the examples are invalid. `tables` are the rows of `input_relations`."""
        [column] = get_output_columns(self.columns)
        examples = parse_known_answers(self.columns, tables[-1] if isinstance(self.examples, str) else self.examples)
        choices = Choices.parse_rows(self.columns, column, tables[0] if isinstance(self.choices, str) else self.choices)
        return LabelSet.build_labels(self.columns, examples, choices)

    def _get_classifier(self, call_site: CallSite, tables: Sequence[Any]) -> Classifier:
        def create_classifier() -> Classifier:
            with report_invalid_rows(call_site.span, self.client.name, self.input_relations):
                labels = self.parse_labels(tables)
            has_few_examples = len(labels.examples) < _MIN_EXAMPLES_PER_LABEL * len(labels.values)
            encoder = structs.replace(self.encoder, uses_ensemble=has_few_examples)
            return Classifier(call_site, encoder, labels, self.is_optional)

        return memoize_by_tables(call_site, (self.client.name, "classifier"), tables, create_classifier)

    def _predict_rows(
        self, call_site: CallSite, classifier: Classifier, rows: list[Row], indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, str]]]:
        """Classify the `rows` at `indices`. Return the answered indices, their probabilities, and the failures."""
        labels, rows = classifier.labels, [rows[index] for index in indices]
        if not rows:
            return indices, np.empty((0, len(labels.values))), []
        if fake := self._find_fake_classifier(call_site, labels):
            answered, (probabilities, failures) = indices, self._call_fake(call_site, fake, classifier, rows)
        else:
            encoded, probabilities = classifier.predict_rows(rows)
            answered, failures = indices[encoded.indices], encoded.failures
        return answered, probabilities, [(int(indices[row]), reason) for row, reason in failures]

    def _find_fake_classifier(self, call_site: CallSite, labels: LabelSet) -> ValueBackend | None:
        """Return the user's fake if it answers with labels. One that answers with vectors replaces only the encoder."""
        if not isinstance(model := self.client.find_user_model(call_site), ValueBackend):
            return None
        example = labels.examples[0][0] if labels.examples else labels.names[:1]
        types = [column.type for column in self.encoder.columns] if labels.examples else [Type.STRING]
        values = [value for value, type_ in zip(example, types, strict=True) if type_ in EMBEDDED_TYPES]
        is_encoder = get_shared_backend(
            call_site, (self.client.name, "fake"), lambda: values and model.returns_vector(values[0])
        )
        return None if is_encoder else model

    def _call_fake(
        self, call_site: CallSite, fake: ValueBackend, classifier: Classifier, rows: list[Row]
    ) -> tuple[np.ndarray, list[tuple[int, str]]]:
        labels = classifier.labels
        fields = (build_choice_field(labels.column, labels.values),)
        task = LanguageTask(
            format_version=FORMAT_VERSION,
            kind="fill",
            fields=fields,
            optional=self.is_optional,
            score_mode=ScoreMode.REQUIRED,
        )
        requests = [
            PromptRequest(("", ""), bound_values=row, fields=values and (build_choice_field(labels.column, values),))
            for row in rows
            for values in [labels.choices.by_input.get(row, ())]
        ]
        results = self.client.call_model(call_site, fake, task, requests, lambda row: describe_values(rows[row]), tuple)
        probabilities = np.zeros((len(rows), len(labels.values)))
        for row_probabilities, answer in zip(probabilities, results.answers, strict=True):
            if answer:
                row_probabilities[[classifier.index_by_label[label] for label in answer[::2]]] = answer[1::2]
        return probabilities, results.failures
