"""The predictor of a `@gpt` whose rows have their own choices or examples.

It implements per-row `choices`, `nearest_examples`, and `max_choices`, for which a classifier preselects the choices.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec import Struct, structs

from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.attributes.classify.classifier import Classifier, ExampleIndex, LabelSet, memoize_by_tables
from neurodl.models.attributes.classify.encoder import InputEncoder
from neurodl.models.predictors.client import describe_values
from neurodl.models.predictors.known_answers import Choices, KnownAnswer, Row, parse_known_answers
from neurodl.models.predictors.predictor import decode_inputs, merge_answers, select_outcomes
from neurodl.models.predictors.prompt_predictor import PromptPredictor, RowVariant, keep_top_outcomes
from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.prompt_spec import build_field, report_invalid_rows


class _PromptData(Struct):
    """The parsed choices and examples of one execution."""

    choices: Choices
    # The example rows, in groups that form one reply each; and each group's first row, parsed.
    example_groups: list[list[Any]]
    examples: list[KnownAnswer]
    classifier: Classifier | None


class _Selection(Struct):
    # By row: the choices that its prompt offers, and the indices of its example groups. None for no call.
    choices: list[Any]
    example_indices: list[Sequence[int]]
    # Under `max_choices`: the classifier's outcomes that are not offered.
    remainder: Answers | None = None
    failures: list[tuple[int, str]] = []

    def add_failures(self, rows: Sequence[int], failures: Sequence[tuple[int, str]]) -> None:
        """Record `failures`, whose indices refer to `rows`, and cancel the calls of those rows."""
        for index, reason in failures:
            self.choices[rows[index]] = None
            self.failures.append((rows[index], reason))


class RowPromptPredictor(PromptPredictor, frozen=True, kw_only=True):
    encoder: InputEncoder
    nearest_examples: int | None
    max_choices: int | None

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        if (data := self._get_data(call_site, tables)) is None:
            return super().predict_outcomes(call_site, *arguments)
        rows = decode_inputs(call_site, inputs, self.spec.columns)
        selection = self._select_prompts(call_site, data, rows, tables)
        variants = [
            self._build_variant(data, *pair) for pair in zip(selection.choices, selection.example_indices, strict=True)
        ]
        answers = self.answer_task(call_site, self.spec.base_task, inputs, variants)
        answers.failures = [*selection.failures, *answers.failures]
        return self._add_remainder(call_site, answers, selection.remainder, rows) if selection.remainder else answers

    def get_choices(self, call_site: CallSite, rows: Sequence[Row], *tables: Any) -> list[tuple[Sequence[Any], ...]]:
        if not ((data := self._get_data(call_site, tables)) and data.choices.by_input):
            return super().get_choices(call_site, rows, *tables)
        values, index = [build_field(column).values for column in self.spec.outputs], self.spec.choice_index
        return [(*values[:index], data.choices.get_values(row), *values[index + 1 :]) for row in rows]

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        lines = [super().describe_call(call_site, constants, *tables)]
        if data := self._get_data(call_site, tables):
            selection = self._select_prompts(call_site, data, [tuple(constants)], tables)
            if choices := selection.choices[0]:
                [field] = (
                    field for field in self.spec.build_task(choices, ()).fields if field.name == self.spec.choice_name
                )
                lines.append(f"Choices: {prompt_format.format_choices(field)}")
            if selection.remainder:
                lines.append("The probabilities of the other choices are from a classifier.")
            for index in selection.example_indices[0] if self.nearest_examples else ():
                lines.append(f"Example: {describe_values(sum(data.examples[index], ()))}")
        return "\n".join(lines)

    def _get_data(self, call_site: CallSite, tables: Sequence[Any]) -> _PromptData | None:
        """Return None if all rows have the same choices and examples."""

        def parse_tables() -> _PromptData | None:
            with report_invalid_rows(self.client.span or call_site.span, self.client.name, self.input_relations):
                return self._parse_tables(call_site, tables)

        return memoize_by_tables(call_site, (self.client.name, "prompts"), tables, parse_tables)

    def _parse_tables(self, call_site: CallSite, tables: Sequence[Any]) -> _PromptData | None:
        spec, choices, classifier = self.spec, Choices(), None
        choice_rows, example_rows = spec.get_rows(tables)
        if spec.choice_name:
            choices = Choices.parse_rows(spec.columns, spec.outputs[spec.choice_index], choice_rows)
        if not (self.nearest_examples or self.max_choices or choices.by_input):
            return None
        # Building the tasks validates all choices and examples, whichever rows need them.
        for values in set(choices.by_input.values()):
            spec.build_task(values, ())
        spec.build_task(choices.shared, example_rows)
        groups: dict[Any, list[Any]] = {}
        parsed_examples = parse_known_answers(spec.columns, example_rows)
        examples: dict[Any, KnownAnswer] = {}
        for answer, row in zip(parsed_examples, example_rows, strict=True):
            key = answer[0] if self.is_multivalued else answer
            groups.setdefault(key, []).append(row)
            examples.setdefault(key, answer)
        if self.max_choices:
            labels = LabelSet.build_labels(spec.columns, parsed_examples, choices)
            classifier = Classifier(call_site, self.encoder, labels, is_optional=False)
        return _PromptData(choices, list(groups.values()), list(examples.values()), classifier)

    def _select_prompts(
        self, call_site: CallSite, data: _PromptData, rows: list[Row], tables: Sequence[Any]
    ) -> _Selection:
        """In a dry run, a row that lacks an embedding gets its first choices and examples, so that its call counts."""
        spec = self.spec
        choices: list[Any] = [(data.choices.get_values(row) or None) if spec.choice_name else () for row in rows]
        selection = _Selection(choices, [range(len(data.examples))] * len(rows))
        if data.classifier:
            self._preselect_choices(call_site, data.classifier, rows, selection)
        # An example whose answer is not offered would mislead the model, or have no label.
        if spec.choice_name and (self.max_choices or build_field(spec.outputs[spec.choice_index]).is_closed):
            choice_index, indices_by_label = spec.choice_index, defaultdict(list)
            for example_index, (_, outputs) in enumerate(data.examples):
                indices_by_label[outputs[choice_index]].append(example_index)
            selection.example_indices = [
                sorted(chain.from_iterable(indices_by_label[value] for value in values or ())) for values in choices
            ]
        if self.nearest_examples and data.examples:
            indices = [row for row, row_choices in enumerate(choices) if row_choices is not None]
            inputs = [example_inputs for example_inputs, _ in data.examples]
            index = memoize_by_tables(
                call_site, (self.client.name, "index"), tables, lambda: ExampleIndex(call_site, self.encoder, inputs)
            )
            encoded = self.encoder.encode_rows(call_site, [rows[row] for row in indices])
            candidates = [selection.example_indices[row] for row in indices]
            neighbours = index.find_nearest(encoded, self.nearest_examples, candidates)
            for position, row in enumerate(indices):
                # The nearest example comes last, directly before the row's own prompt.
                nearest = neighbours.get(position, candidates[position])
                selection.example_indices[row] = nearest[: self.nearest_examples][::-1]
            selection.add_failures(indices, encoded.failures)
        return selection

    def _preselect_choices(
        self, call_site: CallSite, classifier: Classifier, rows: list[Row], selection: _Selection
    ) -> None:
        choices, labels, k = selection.choices, classifier.labels, self.max_choices or 0
        indices = [row for row, row_choices in enumerate(choices) if row_choices and len(row_choices) > k]
        if not indices:
            return
        encoded, probabilities = classifier.predict_rows([rows[row] for row in indices])
        classified_rows = np.array(indices)[encoded.indices]
        offered = np.argsort(-probabilities, axis=1, kind="stable")[:, :k]
        np.put_along_axis(probabilities, offered, 0, axis=1)
        for row, label_indices in zip(classified_rows, offered, strict=True):
            # The choices keep their declared order, so that their position reveals no rank.
            values = {labels.values[index] for index in label_indices}
            choices[row] = [value for value in choices[row] if value in values]
        for row in indices:
            choices[row] = choices[row][:k]
        positions, label_indices = probabilities.nonzero()
        codes = call_site.run.dictionary.from_constants(labels.values, labels.column.type)
        selection.remainder = Answers(
            classified_rows[positions], [codes[label_indices]], probabilities[positions, label_indices]
        )
        selection.add_failures(indices, encoded.failures)

    def _build_variant(
        self, data: _PromptData, choices: Sequence[Any] | None, indices: Sequence[int]
    ) -> RowVariant | None:
        if choices is None:
            return None
        example_rows = [row for index in indices for row in data.example_groups[index]]
        return self.spec.build_task(choices, ()).fields, self.spec.build_task((), example_rows).examples

    def _add_remainder(self, call_site: CallSite, answers: Answers, remainder: Answers, rows: list[Row]) -> Answers:
        """The model distributes the probability that the classifier gives to the offered choices."""
        assert answers.probabilities is not None
        all_indices = np.arange(len(rows))
        offered_masses = 1 - np.bincount(remainder.rows, remainder.probabilities, len(rows))[answers.rows]
        answers.probabilities = answers.probabilities * offered_masses
        if answers.bounds is not None:
            answers.bounds = answers.bounds * offered_masses[:, None]
        is_answered = np.isin(all_indices, answers.rows) | (not call_site.run.options.dry_run)
        is_answered[[row for row, _ in answers.failures]] = False
        remainder = select_outcomes(remainder, np.flatnonzero(is_answered[remainder.rows]))
        if answers.bounds is not None:
            # The exact probabilities of the remainder belong to an exclusion group that may have bounds.
            unassigned = np.zeros(len(rows))
            unassigned[answers.rows] = answers.bounds[:, 2]
            remainder.bounds = np.column_stack([*[remainder.probabilities] * 2, unassigned[remainder.rows]])
        merged = merge_answers(
            [(all_indices, structs.replace(answers, keep_mask=None)), (all_indices, remainder)], len(rows)
        )
        assert merged.probabilities is not None
        merged.identities = [(self.client.name, row) for row in rows]
        return keep_top_outcomes(select_outcomes(merged, np.lexsort((-merged.probabilities, merged.rows))), self.top)
