"""`review_answers`: selects the model answers that a person should check, and renders a page for checking them."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.api.analysis.report import AnalysisReport, Row, format_cell, render_page, shorten_text, to_json_row
from neurodl.api.analysis.runs import evaluate_tables, find_predictors
from neurodl.api.jobs.job import Job
from neurodl.api.program import Program
from neurodl.errors import UsageError
from neurodl.foreign.attribute import Column
from neurodl.foreign.prediction_log import Prediction, PredictionLog
from neurodl.io.write import FORMULA_PATTERN
from neurodl.io.write.output import get_default_heading
from neurodl.models.predictors.calibration import CalibrationPredictor
from neurodl.models.predictors.known_answers import get_output_columns
from neurodl.models.predictors.overrides import OverridePredictor
from neurodl.models.predictors.predictor import Predictor, PredictorWrapper
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.stats import format_aligned_table
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.hashing import compute_fingerprints, hash_rows
from neurodl.values.python import to_python
from neurodl.values.types import TEXTS, Type


class ReviewItem(Struct, frozen=True):
    """One input of a model predicate, with the most probable answer. For a yes/no predicate, that is `(bool,)`."""

    predicate: str
    inputs: Row
    # None if the model found no answer.
    answer: Row | None
    # None for an answer to an open column.
    probability: float | None
    # Its share of the influence of all answers. None in a random sample.
    influence: float | None


class _Candidate(Struct, eq=False):
    """Like `ReviewItem`, but with constants, and before the selection."""

    prediction: Prediction
    inputs: Row
    answer: Row | None
    probability: float | None
    influence: float
    content_hash: int

    @property
    def name(self) -> str:
        return self.prediction.header.name

    @property
    def input_columns(self) -> list[Column]:
        return [column for column in self.prediction.header.columns if column.bound]

    @property
    def output_columns(self) -> list[Column]:
        return get_output_columns(self.prediction.header.columns)

    def format_inputs(self) -> list[str]:
        return list(map(format_cell, self.inputs, self.input_columns))

    def format_answer(self) -> list[str]:
        return list(map(format_cell, self.answer or [None] * len(self.output_columns), self.output_columns))

    def get_column_order(self) -> list[int]:
        """Return the index, among the inputs and then the outputs, of each column that `overrides` reads."""
        is_free = [not column.bound for column in self.prediction.header.columns]
        return np.argsort(is_free if any(is_free) else [*is_free, True], kind="stable").argsort().tolist()


class Review(AnalysisReport, Sequence[ReviewItem]):
    """The selected answers, the most influential first."""

    formats = ("table", "json", "csv", "html")

    def __init__(self, job: Job, candidates: list[_Candidate], is_random: bool, dictionary: ValueDictionary) -> None:
        super().__init__([job])
        self._candidates, self._is_random, self._dictionary = candidates, is_random, dictionary

    def __len__(self) -> int:
        return len(self._candidates)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        item, dictionary = self._candidates[index], self._dictionary

        def convert_cell(constant: Any, column: Column) -> Any:
            if constant is None:
                return None
            return to_python(dictionary, dictionary.encode_constants([constant], column.type), column.type)[0]

        inputs = tuple(map(convert_cell, item.inputs, item.input_columns))
        answer = item.answer and tuple(map(convert_cell, item.answer, item.output_columns))
        return ReviewItem(item.name, inputs, answer, item.probability, None if self._is_random else item.influence)

    def to_dict(self) -> dict[str, Any]:
        rows_by_name: dict[str, list[dict[str, Any]]] = {}
        for rank, item in enumerate(self._candidates, 1):
            cells = to_json_row(item.inputs, item.input_columns)
            cells += to_json_row(item.answer or (None,) * len(item.output_columns), item.output_columns)
            row = {"tuple": [cells[index] for index in item.get_column_order()], "probability": item.probability}
            row |= {"rank": rank} | ({} if self._is_random else {"influence": item.influence})
            rows_by_name.setdefault(item.name, []).append(row)
        return rows_by_name

    def _render_table(self) -> str:
        rows = [
            (
                "-" if self._is_random else f"{item.influence:.1%}",
                "-" if item.probability is None else f"{item.probability:.3f}",
                item.name,
                shorten_text(", ".join(item.format_answer()), 60),
                " | ".join(map(shorten_text, item.format_inputs())),
            )
            for item in self._candidates
        ]
        lines = format_aligned_table(("influence", "probability", "predicate", "answer", "input"), rows)
        return "\n".join(lines or ["There is no model answer to review.", ""])

    def _render_csv(self) -> str:
        """The model's answers in the columns of `overrides`, to be corrected in a spreadsheet."""
        if len(names := sorted({item.name for item in self._candidates})) > 1:
            raise UsageError(
                f"CSV holds the answers of one predicate, but there are {', '.join(names)}; use HTML or JSON"
            )
        stream = io.StringIO()
        rows = [self._get_headings(item) for item in self._candidates[:1]]
        for item in self._candidates:
            cells = _escape_formulas(
                item.format_inputs() + item.format_answer(), item.input_columns + item.output_columns
            )
            rows.append([cells[index] for index in item.get_column_order()])
        csv.writer(stream, quoting=csv.QUOTE_ALL, lineterminator="\n").writerows(rows)
        return stream.getvalue()

    def _get_headings(self, item: _Candidate) -> list[str]:
        """Return the column names of the relation that will read the corrections, or else of the predicate."""
        job, columns = self._jobs[0], item.input_columns + item.output_columns
        columns = [columns[index] for index in item.get_column_order()]
        predictor: Predictor = find_predictors(job).get(item.name)  # type: ignore[assignment]
        readers = {}
        while isinstance(predictor, PredictorWrapper):
            if isinstance(predictor, OverridePredictor | CalibrationPredictor):
                reader = job.program.relations[predictor.input_relations[-1]]
                readers[isinstance(predictor, CalibrationPredictor) == self._is_random] = reader.columns
            predictor = predictor.inner
        if readers and len(readers[max(readers)]) == len(columns):
            columns = [
                reader if reader.name else column for reader, column in zip(readers[max(readers)], columns, strict=True)
            ]
        return [column.name or get_default_heading(index) for index, column in enumerate(columns)]

    def _render_html(self) -> str:
        from neurodl.io.write.html.thumbnails import Thumbnails

        thumbnails, cards = Thumbnails(self._dictionary), []
        headings = {item.name: item for item in self._candidates}
        for item in self._candidates:
            [choices] = item.prediction.get_choices([item.inputs]) or [((),) * len(item.output_columns)]
            options = [
                [format_cell(value, column) for value in values]
                for values, column in zip(choices, item.output_columns, strict=True)
            ]
            card = {
                "item": item,
                "inputs": list(
                    zip(item.input_columns, item.format_inputs(), map(thumbnails.get_url, item.inputs), strict=True)
                ),
                "fields": list(zip(item.output_columns, item.format_answer(), options, strict=True)),
                # Display text is truncated and escaped, so the export uses this copy.
                "data": {
                    "name": item.name,
                    "inputs": item.format_inputs(),
                    "answer": item.format_answer(),
                    "options": options,
                },
            }
            cards.append(card)
        layouts = {
            name: {
                "headings": self._get_headings(item),
                "order": item.get_column_order(),
                "isText": [_is_text(column) for column in item.input_columns + item.output_columns],
            }
            for name, item in headings.items()
        }
        data = {"items": [card["data"] for card in cards], "layouts": layouts, "formulaPattern": FORMULA_PATTERN}
        data["suffix"] = "checked" if self._is_random else "overrides"
        script = (Path(__file__).with_name("templates") / "review.js").read_text("utf-8")
        return render_page(
            "review.html", self._jobs[0], "Review", script, cards=cards, data=data, is_random=self._is_random
        )


def review_answers(
    program: Program, facts: Mapping[str, Any] | None = None, *, limit: int = 20, random: bool = False, **options: Any
) -> Review:
    """Return the `limit` model answers whose checking would most change the queries' results.

    With `random`, return a uniform sample that suits `calibration_data`. `facts` and `options` are those of `run`.
    """
    if type(limit) is not int or limit < 1:
        raise UsageError(f"`limit` must be an integer, 1 or more, not {limit!r}")
    job = program.create_job(facts, **options | ({} if random else {"provenance": "exact"}))
    with Execution(job.options) as execution:
        tables, provenance = evaluate_tables(job, execution, is_logged=True)
        log, influences = execution.service(PredictionLog), None
        if not random and log.predictions:
            from neurodl.api.analysis.influence import compute_influences

            assert isinstance(provenance, ExactProvenance)
            influences = compute_influences(job.program, tables, provenance)
        skipped_names = {name for name, predictor in find_predictors(job).items() if predictor.is_multivalued}
        candidates = [
            candidate
            for prediction in log.predictions
            if prediction.header.name not in skipped_names
            for candidate in _iter_candidates(prediction, influences, execution)
        ]
        for name in sorted(skipped_names & {prediction.header.name for prediction in log.predictions}):
            execution.progress.warn_once(f"warning: `{name}` is not reviewed, as it has several answers per input")
        total = sum(sorted(candidate.influence for candidate in candidates)) or 1
        for candidate in candidates:
            # Rounding keeps floating-point error from breaking a tie.
            candidate.influence = float(f"{candidate.influence / total:.9g}")
        candidates.sort(key=lambda item: (-item.influence, 1 if random else item.probability or 1, item.content_hash))
        return Review(job, candidates[:limit], bool(random), execution.dictionary)


def _iter_candidates(
    prediction: Prediction, influences: np.ndarray | None, execution: Execution
) -> Iterator[_Candidate]:
    """Without `influences`, the sample must be uniform, so it includes the overridden inputs."""
    answers, name, inputs = prediction.answers, prediction.header.name, prediction.inputs
    types = [column.type for column in prediction.header.columns if column.bound]
    if any(column.type is Type.TENSOR and not column.bound for column in prediction.header.columns):
        return
    dictionary, is_verdict = execution.dictionary, len(types) == len(prediction.header.columns)
    columns = list(map(dictionary.encode_constants, zip(*inputs, strict=True), types))
    seed = compute_fingerprints([f"{name} {execution.options.seed}"]).item()
    hashes = hash_rows(dictionary, columns, types, len(inputs), seed).tolist()
    log = execution.service(PredictionLog)
    tags = log.answer_tags.get(answers)
    starts, failed_rows = answers.rows.searchsorted(np.arange(len(inputs) + 1)).tolist(), dict(answers.failures)
    all_probabilities = [1.0] * len(answers.rows) if answers.probabilities is None else answers.probabilities.tolist()
    for row, (start, end) in enumerate(pairwise(starts)):
        is_overridden = answers.identities and answers.identities[row] == (name, inputs[row])
        if row in failed_rows or (is_overridden and influences is not None):
            continue
        probabilities = all_probabilities[start:end]
        outcomes = [(True,) if is_verdict else output for output in prediction.outputs[start:end]]
        pairs: list[tuple[float, Row | None]] = list(zip(probabilities, outcomes, strict=True))
        # Under `decide`, the remaining probability belongs to the rejected choices, and not to "no answer".
        if tags is not None or not pairs:
            pairs.append((1 - sum(probabilities), (False,) if is_verdict else None))
        probability, answer = max(pairs, key=itemgetter(0))
        if tags is None and answers.identities:
            probability = log.confidences.get(answers.identities[row], probability)
        if influences is None:
            influence = 0.0
        elif tags is None:
            # A decided answer has no event. It counts as one queried row.
            influence = probability * (1 - probability)
        else:
            influence = float(influences[tags[start:end] >> 1].max(initial=0))
        yield _Candidate(
            prediction,
            inputs[row],
            answer,
            None if answers.probabilities is None else probability,
            influence,
            hashes[row],
        )


def _is_text(column: Column) -> bool:
    return column.type in TEXTS or column.type is Type.TENSOR


def _escape_formulas(cells: list[str], columns: list[Column]) -> list[str]:
    return [
        "'" * bool(_is_text(column) and re.match(FORMULA_PATTERN, cell)) + cell
        for cell, column in zip(cells, columns, strict=True)
    ]
