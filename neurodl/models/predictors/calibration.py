"""The option `calibration_data`: recalibrates a model's probabilities on a relation of correct answers."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.foreign.predicate import Answers
from neurodl.foreign.prediction_log import CalibrationSample, PredictionLog
from neurodl.foreign.signatures import CallSite
from neurodl.models.predictors.client import describe_values, get_shared_backend
from neurodl.models.predictors.known_answers import Row, get_output_columns, parse_known_answers
from neurodl.models.predictors.predictor import PredictorWrapper, decode_inputs, decode_outputs, select_outcomes
from neurodl.models.predictors.prompt_predictor import keep_top_outcomes
from neurodl.statistics.calibration import Calibrator, Outcomes

_MIN_RECOMMENDED_ROWS = 20


class CalibrationPredictor(PredictorWrapper, frozen=True, kw_only=True):
    """The last of `input_relations` has the correct answers. The probability of "none of these" is left unchanged."""

    columns: tuple[Column, ...]
    top: int | None = None

    def predict_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        inputs, tables = self.split_arguments(arguments)
        key = CalibrationPredictor, self.client.name
        calibrator = get_shared_backend(call_site, key, lambda: self._fit_calibrator(call_site, tables))
        answers, outcomes, _ = self._predict_all_choices(call_site, inputs, tables)
        if calibrator is None or not len(answers.rows):
            return answers
        masses = np.minimum(np.bincount(answers.rows, answers.probabilities), 1)[answers.rows]
        answers.probabilities = calibrator.calibrate_probabilities(outcomes) * np.where(masses > 1 - 1e-6, 1, masses)
        # The calibrator is fitted to the estimates, so a server's bounds on its raw probabilities do not apply.
        answers.bounds = None
        answers.identities = answers.identities and [(identity, self.client.name) for identity in answers.identities]
        answers = select_outcomes(answers, np.lexsort([-answers.probabilities, answers.rows]))
        return keep_top_outcomes(answers, self.top)

    def _predict_all_choices(
        self, call_site: CallSite, inputs: Sequence[np.ndarray], tables: Sequence[Any]
    ) -> tuple[Answers, Outcomes, list[int]]:
        """Return the inner answers with their omitted choices, the same as `Outcomes`, and the closed columns."""
        answers = self.inner.predict_outcomes(call_site, *inputs, *tables[:-1])
        if not len(answers.rows):
            return answers, Outcomes(answers.rows, [], np.empty(0)), []
        choices = self.get_choices(call_site, decode_inputs(call_site, inputs, self.columns), *tables)
        closed_indices = [index for index, values in enumerate(choices[answers.rows[0]] if choices else ()) if values]
        if not closed_indices or answers.probabilities is None or not answers.exclusive:
            raise self._create_error(call_site, "the model gives no probabilities for a closed column")
        types = [column.type for column in get_output_columns(self.columns)]
        outputs, rows = decode_outputs(call_site, answers, types), answers.rows.tolist()
        if len(closed_indices) == len(types):
            listed = set(zip(rows, outputs, strict=True))
            pairs = ((row, output) for row in dict.fromkeys(rows) for output in itertools.product(*choices[row]))
            for row, output in itertools.filterfalse(listed.__contains__, pairs):
                rows.append(row)
                outputs.append(output)
        order = np.argsort(rows, kind="stable")
        outputs = [outputs[index] for index in order.tolist()]
        columns = list(map(call_site.run.dictionary.from_constants, zip(*outputs, strict=True), types))
        probabilities = np.pad(answers.probabilities, (0, len(rows) - len(answers.rows)))[order]
        if len(rows) > len(answers.rows):
            # The number of an input's answers has changed, so the per-answer options no longer line up.
            answers.bounds = answers.keep_mask = None
        answers = structs.replace(answers, rows=np.array(rows)[order], columns=columns, probabilities=probabilities)
        dense_rows = np.unique(answers.rows, return_inverse=True)[1]
        classes = [tuple(output[index] for index in closed_indices) for output in outputs]
        conditionals = probabilities / np.bincount(dense_rows, probabilities)[dense_rows]
        return answers, Outcomes(dense_rows, classes, conditionals), closed_indices

    def _fit_calibrator(self, call_site: CallSite, tables: Sequence[Any]) -> Calibrator | None:
        """Call the model on the correct answers' inputs. Return None if it has answered none of them."""
        execution, output_by_input = call_site.run, self._read_correct_answers(call_site, tables)
        sample = CalibrationSample([], Outcomes(np.empty(0, dtype=np.int64), [], np.empty(0), np.empty(0, bool)), [])
        if inputs := list(output_by_input):
            types = [column.type for column in self.columns if column.bound]
            columns = list(map(execution.dictionary.from_constants, zip(*inputs, strict=True), types))
            answers, outcomes, indices = self._predict_all_choices(call_site, columns, tables)
            labels = [tuple(output[index] for index in indices) for output in output_by_input.values()]
            pairs = zip(answers.rows.tolist(), outcomes.classes, strict=True)
            outcomes.correct_mask = np.array([labels[row] == key for row, key in pairs], dtype=bool)
            sample = CalibrationSample([inputs[row] for row in np.unique(answers.rows).tolist()], outcomes, indices)
        execution.service(PredictionLog).calibration_samples[self.client.name] = sample
        if len(sample.inputs) < _MIN_RECOMMENDED_ROWS and not execution.options.dry_run:
            effect = "only roughly calibrated" if sample.inputs else "not calibrated"
            execution.progress.warn_once(
                f"{self.client.span or call_site.span}: warning: `{self.client.name}` is {effect}, as the number of "
                f"usable rows in `{self.input_relations[-1]}` is {len(sample.inputs)}; `neurodl review --random` "
                "selects more"
            )
        if not sample.inputs:
            return None
        calibrator = Calibrator(sample.outcomes)
        sample.outcomes.probabilities = calibrator.calibrate_probabilities(sample.outcomes)
        return calibrator

    def _read_correct_answers(self, call_site: CallSite, tables: Sequence[Any]) -> dict[Row, Row]:
        output_by_input: dict[Row, Row] = {}
        try:
            answers = parse_known_answers(self.columns, tables[-1])
            self.check_choices(call_site, answers, *tables)
        except ValueError as error:
            raise self._create_error(call_site, str(error)) from None
        for inputs, outputs in answers:
            if output_by_input.setdefault(inputs, outputs) != outputs:
                raise self._create_error(call_site, f"the input ({describe_values(inputs)}) has two answers")
        if tables[-1] and all(column.bound for column in self.columns) and len(tables[-1][0]) == len(self.columns):
            raise self._create_error(call_site, "its rows need a last column of type `bool`, with the correct verdict")
        # The model's accuracy on its training inputs overstates its accuracy on the others.
        training_inputs = self.base.get_training_inputs(call_site, *tables[: len(self.base.input_relations)])
        return {inputs: outputs for inputs, outputs in output_by_input.items() if inputs not in training_inputs}

    def _create_error(self, call_site: CallSite, problem: str) -> DataError:
        location = f"{self.client.span or call_site.span}: `{self.client.name}`"
        return DataError(f"{location} cannot use the `calibration_data` in `{self.input_relations[-1]}`: {problem}")
