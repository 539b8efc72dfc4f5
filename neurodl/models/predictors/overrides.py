"""The option `overrides`: a relation of correct answers, which replace the model's answers and cause no calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.models.predictors.client import describe_values
from neurodl.models.predictors.known_answers import Row, get_output_columns, parse_known_answers
from neurodl.models.predictors.predictor import PredictorWrapper, decode_inputs, merge_answers


class OverridePredictor(PredictorWrapper, frozen=True, kw_only=True):
    """The last of `input_relations` has the overrides."""

    columns: tuple[Column, ...]

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        outputs_by_input = self._read_overrides(call_site, tables)
        rows = decode_inputs(call_site, inputs, self.columns)
        is_overridden = np.array([row in outputs_by_input for row in rows])
        overridden_indices, model_indices = np.flatnonzero(is_overridden), np.flatnonzero(~is_overridden)
        if not len(overridden_indices):
            return self.inner.predict_outcomes(call_site, *arguments[:-1])
        overridden_rows = [rows[index] for index in overridden_indices]
        batches = [(overridden_indices, self._build_answers(call_site, overridden_rows, outputs_by_input))]
        if len(model_indices):
            model_inputs = [column[model_indices] for column in inputs]
            batches.append((model_indices, self.inner.predict_outcomes(call_site, *model_inputs, *tables[:-1])))
        return merge_answers(batches, len(rows))

    def get_overridden_inputs(self, call_site: CallSite, tables: Sequence[Any]) -> list[Row]:
        return list(self._read_overrides(call_site, tables))

    def describe_call(self, call_site: CallSite, constants: Sequence[Any], *tables: Any) -> str:
        if tuple(constants) in self._read_overrides(call_site, tables):
            return f"The answer is a row of `{self.input_relations[-1]}`, so no model was called."
        return super().describe_call(call_site, constants, *tables)

    def _read_overrides(self, call_site: CallSite, tables: Sequence[Any]) -> dict[Row, list[Row]]:
        """Validate all rows, so that an error does not depend on which inputs the program needs."""
        outputs_by_input: dict[Row, list[Row]] = {}
        try:
            answers = list(dict.fromkeys(parse_known_answers(self.columns, tables[-1])))
            self.check_choices(call_site, answers, *tables)
            for inputs, outputs in answers:
                input_outputs = outputs_by_input.setdefault(inputs, [])
                if input_outputs and not self.is_multivalued:
                    raise ValueError(
                        f"the input ({describe_values(inputs)}) has two answers, "
                        f"({describe_values(input_outputs[0])}) and ({describe_values(outputs)})"
                    )
                input_outputs.append(outputs)
        except ValueError as error:
            location = f"{self.client.span or call_site.span}: `{self.client.name}`"
            raise DataError(f"{location} cannot use the `overrides` in `{self.input_relations[-1]}`: {error}") from None
        return outputs_by_input

    def _build_answers(self, call_site: CallSite, rows: list[Row], outputs_by_input: dict[Row, list[Row]]) -> Answers:
        outputs = [output for row in rows for output in outputs_by_input[row]]
        types = [column.type for column in get_output_columns(self.columns)]
        return Answers(
            np.arange(len(rows)).repeat([len(outputs_by_input[row]) for row in rows]),
            list(map(call_site.run.dictionary.from_constants, zip(*outputs, strict=True), types)),
            np.ones(len(outputs)),
            identities=[(self.client.name, row) for row in rows],
        )
