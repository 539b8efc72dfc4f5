"""`evaluate_relations`: scores relations against a ground truth, with confidence intervals."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, repeat
from numbers import Real
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.api.analysis.ground_truth import GroundTruth, read_ground_truth
from neurodl.api.analysis.report import AnalysisReport, Row, format_cell, get_row_probabilities, render_page
from neurodl.api.analysis.runs import find_predictors, run_without_outputs
from neurodl.api.jobs.job import Job
from neurodl.api.program import Program
from neurodl.errors import DataError, Span, UsageError
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.stats import format_aligned_table
from neurodl.runtime.suggestions import suggest_name
from neurodl.statistics import binomial, metrics
from neurodl.values.python import to_python

_METRIC_NAMES = ("accuracy", "precision", "recall", "calibration_error")
_NO_ANSWER = "(none)"
_MAX_CONFUSION_LABELS = 24
_MAX_CURVE_POINTS = 200


class _Scores(Struct, eq=False):
    """The comparison of one relation with its ground truth. A case is a key to label, or a row to accept or reject."""

    description: str
    # By metric: the number of successes and of trials.
    counts: dict[str, Any]
    # The probability of each case's candidate row, and whether that row is true.
    confidences: np.ndarray
    correct_mask: np.ndarray
    # The number of cases by (true label, predicted label).
    confusion: Counter[tuple[str, str]]


class Evaluation(AnalysisReport, Mapping[str, dict[str, Any]]):
    """The metrics of each scored relation, by name."""

    formats = ("table", "json", "html")

    def __init__(self, job: Job, scores: dict[str, _Scores], min_precision: float | None, paths: Sequence[Any]) -> None:
        super().__init__([job], paths)
        self._scores = scores
        self._metrics = {name: _compute_metrics(item, min_precision, job.options.seed) for name, item in scores.items()}

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)

    def to_dict(self) -> dict[str, Any]:
        return dict(self)

    def _format_metrics(self, name: str) -> tuple[list[tuple[str, str, str]], str]:
        """Return the rows (value, interval, metric), and a sentence on the threshold."""
        values, rows = self[name], []
        for metric in _METRIC_NAMES:
            value, interval = values[metric], "[{:.3f}, {:.3f}]".format(*values[f"{metric}_interval"])
            rows.append(("-" if value is None else f"{value:.3f}", interval, metric.replace("_", " ")))
        if "threshold" not in values:
            return rows, ""
        target = f"a precision of {values['min_precision']:g} with 95% confidence"
        if values["threshold"] is None:
            return rows, f"No threshold reaches {target}; more rows of ground truth may show one."
        return (
            rows,
            f"The threshold {values['threshold']!r} reaches {target}, at a coverage of {values['coverage']:.3f}.",
        )

    def _render_table(self) -> str:
        lines = []
        for name, scores in self._scores.items():
            rows, note = self._format_metrics(name)
            table = format_aligned_table(("value", "95% interval", "metric"), rows)
            lines += [f"{name}: {scores.description}", *(f"  {line}" for line in (*table, note) if line), ""]
        return "\n".join(lines)

    def _render_html(self) -> str:
        sections = []
        for name, scores in self._scores.items():
            label_counts: Counter[str] = Counter()
            for pair, count in sorted(scores.confusion.items()):
                # With too many labels to show, those with the most errors matter most.
                label_counts.update(dict.fromkeys(pair, count * (pair[0] != pair[1])))
            _, counts, correct_counts = metrics.count_by_threshold(scores.confidences, scores.correct_mask)
            curve = np.column_stack([counts / scores.counts["accuracy"][1], correct_counts / counts])
            section = {
                "name": name,
                "scores": scores,
                "metrics": self._format_metrics(name),
                "labels": sorted(label for label, _ in label_counts.most_common(_MAX_CONFUSION_LABELS)),
                "label_count": len(label_counts),
                "bins": np.column_stack(metrics.bin_predictions(scores.confidences, scores.correct_mask)).tolist(),
                "curve": curve[:: -(len(curve) // _MAX_CURVE_POINTS + 1)].tolist(),
            }
            sections.append(section)
        return render_page("evaluation.html", self._jobs[0], "Evaluation", sections=sections)


def evaluate_relations(
    program: Program,
    ground_truth: Mapping[str, Any],
    facts: Mapping[str, Any] | None = None,
    *,
    min_precision: float | None = None,
    **options: Any,
) -> Evaluation:
    """Score the relations or model predicates that `ground_truth` maps to a path or to correct rows.

    `facts` and `options` are those of `Program.run`. No query's file is written.
    """
    if not (isinstance(ground_truth, Mapping) and ground_truth):
        raise UsageError("`ground_truth` must map one or more relation names to paths or rows")
    if min_precision is not None and not (isinstance(min_precision, Real) and 0 < min_precision < 1):
        raise UsageError(f"`min_precision` must be a number between 0 and 1, exclusive, not {min_precision!r}")
    # An iterator of facts must serve two jobs.
    facts = {name: list(rows) if isinstance(rows, Iterator) else rows for name, rows in (facts or {}).items()}
    job, rules, truths = program.create_job(facts, **options), [], {}
    with Execution(job.options) as execution:
        for index, (name, source) in enumerate(ground_truth.items()):
            relation = _find_relation(job, name)
            # An atom has all rows, whereas the bare name would inherit the `limit` of the program's query.
            query = f"{name}({', '.join('_' * len(relation.columns))})"
            truth = read_ground_truth(source, relation, execution)
            if relation.demand:
                # A relation with bound columns is computed for the inputs that the ground truth lists.
                query, variables = f"evaluated_{index}_rows", [f"column_{i}" for i in range(len(relation.columns))]
                inputs, head = ", ".join(compress(variables, relation.demand)), ", ".join(variables)
                types = ", ".join(str(column.type) for column in compress(relation.columns, relation.demand))
                rules.append(
                    f"type {query}_inputs({types})\nrel {query}({head}) = {query}_inputs({inputs}) and {name}({head})"
                )
                facts[f"{query}_inputs"] = _get_inputs(truth, relation, execution)
            truths[name] = relation, truth, query
    queries = [query for _, _, query in truths.values()]
    extended = program.with_text("\n".join([program.source.text, *rules])) if rules else program
    result = run_without_outputs(extended.create_job(facts, **options | {"query": queries, "output_all": False}))
    scores = {
        name: _score_relation(get_row_probabilities(result[query]), truth, relation)
        for name, (relation, truth, query) in truths.items()
    }
    paths = [source for source in ground_truth.values() if isinstance(source, str | os.PathLike)]
    return Evaluation(job, scores, min_precision and float(min_precision), paths)


def _find_relation(job: Job, name: str) -> TypedRelation:
    relations = {name: relation for name, relation in job.program.relations.items() if not is_generated(name)}
    for predicate_name, predictor in find_predictors(job).items():
        assert predictor.header
        columns, span = predictor.header.columns, Span(job.source, 0, 0)
        relations[predicate_name] = TypedRelation(
            predicate_name, columns, span, demand=tuple(bool(c.bound) for c in columns)
        )
    if name not in relations:
        hint = suggest_name(str(name), relations)
        raise UsageError(f"a ground truth for `{name}`, which is not a relation of the program; {hint}")
    return relations[name]


def _get_inputs(truth: GroundTruth, relation: TypedRelation, execution: Execution) -> list[Row]:
    """Return the bound values of the ground truth's rows, as Python values."""
    mask, dictionary = relation.demand or (), execution.dictionary
    rows = [inputs for row in truth.verdict_by_row if None not in (inputs := tuple(compress(row, mask)))]
    types = [column.type for column in compress(relation.columns, mask)]
    columns = map(dictionary.encode_constants, zip(*rows, strict=True), types)
    return list(zip(*map(to_python, repeat(dictionary), columns, types), strict=True)) if types else [()]


def _score_relation(probabilities: dict[Row, float], truth: GroundTruth, relation: TypedRelation) -> _Scores:
    verdicts, columns = truth.verdict_by_row, relation.columns
    known_values = [{row[index] for row in probabilities} for index in range(len(columns))]
    if (row := truth.suspect_row) and len(verdicts) > 1:
        other_values = {value for other in verdicts if other != row for value in other}
        skipped_count = sum(relation.demand or ())
        if other_values.isdisjoint(row) and not any(
            map(set.__contains__, known_values[skipped_count:], row[skipped_count:])
        ):
            relation_rows = sum(other in probabilities for other in verdicts)
            verdicts = {other: verdict for other, verdict in verdicts.items() if other != row or not relation_rows}
    is_disjoint = [values.isdisjoint(row[index] for row in verdicts) for index, values in enumerate(known_values)]
    if probabilities and len(columns) > 1 and (all(is_disjoint) or (is_disjoint[-1] and len(verdicts) > 9)):
        example = ", ".join(map(format_cell, next(iter(verdicts)), columns))
        raise DataError(
            f"the ground truth does not fit `{relation.name}`: none of its values occurs in the column "
            f"`{columns[-1].name or len(columns)}`; check the order and the spelling in its rows, such as ({example})"
        )
    if not truth.has_verdicts and (
        scores := _score_labels(probabilities, list(compress(verdicts, verdicts.values())), relation)
    ):
        return scores
    rows = list(verdicts if truth.has_verdicts else verdicts | probabilities)
    confidences = np.array([probabilities.get(row, 0.0) for row in rows])
    true_mask, predicted_mask = np.array([verdicts.get(row, False) for row in rows]), confidences > 0.5
    hit_count = (true_mask & predicted_mask).sum()
    counts = {
        "accuracy": ((true_mask == predicted_mask).sum(), len(rows)),
        "precision": (hit_count, predicted_mask.sum()),
        "recall": (hit_count, true_mask.sum()),
    }
    confusion = Counter(
        zip(*(np.where(mask, "true", "false").tolist() for mask in (true_mask, predicted_mask)), strict=True)
    )
    scope = "that the ground truth lists" if truth.has_verdicts else "that are possible or in the ground truth"
    return _Scores(f"{len(rows):,} rows {scope}, accepted above 0.5", counts, confidences, true_mask, confusion)


def _score_labels(probabilities: dict[Row, float], true_rows: list[Row], relation: TypedRelation) -> _Scores | None:
    """Score the most probable label of each key. Return None unless both sides have at most one label per key."""
    columns = relation.columns
    key_mask = relation.demand or [index < len(columns) - 1 for index in range(len(columns))]
    label_mask = [not is_key for is_key in key_mask]
    true_row_by_key = {tuple(compress(row, key_mask)): row for row in true_rows}
    if not (any(key_mask) and any(label_mask) and true_rows) or len(true_row_by_key) < len(true_rows):
        return None
    masses: defaultdict[Row, float] = defaultdict(float)
    best_by_key: dict[Row, Row] = {}
    for row, probability in probabilities.items():
        masses[key := tuple(compress(row, key_mask))] += probability
        if probability > probabilities[best_by_key.setdefault(key, row)]:
            best_by_key[key] = row
    # In a one-to-one relation, such as a matching, a row whose key the ground truth omits is false, and not unknown.
    is_one_to_one = all(len({row[-1] for row in rows}) == len(rows) for rows in (true_rows, probabilities))
    if max(masses.values(), default=0) > 1 + 1e-6 or (
        is_one_to_one and not best_by_key.keys() <= true_row_by_key.keys()
    ):
        return None

    def format_label(row: Row | None) -> str:
        return ", ".join(compress(map(format_cell, row, columns), label_mask)) if row else _NO_ANSWER

    pairs = [(row, best_by_key.get(key)) for key, row in true_row_by_key.items()]
    confidences = np.array([probabilities[best] for _, best in pairs if best])
    correct_mask = np.array([row == best for row, best in pairs if best], dtype=bool)
    hit_count = correct_mask.sum()
    counts = {
        "accuracy": (hit_count, len(pairs)),
        "precision": (hit_count, len(confidences)),
        "recall": (hit_count, len(pairs)),
    }
    confusion = Counter((format_label(row), format_label(best)) for row, best in pairs)
    description = f"the most probable row for each of the {len(pairs):,} keys in the ground truth"
    return _Scores(description, counts, confidences, correct_mask, confusion)


def _compute_metrics(scores: _Scores, min_precision: float | None, seed: int) -> dict[str, Any]:
    """A metric without any trial is None."""
    values: dict[str, Any] = {}
    for name, (success_count, trial_count) in scores.counts.items():
        values[name] = float(success_count / trial_count) if trial_count else None
        values[f"{name}_interval"] = list(binomial.compute_interval(success_count, trial_count))
    predictions, case_count = (scores.confidences, scores.correct_mask), int(scores.counts["accuracy"][1])
    values |= {"calibration_error": None, "calibration_error_interval": [0.0, 1.0], "count": case_count}
    if len(scores.confidences):
        values["calibration_error"] = metrics.compute_calibration_error(*predictions)
        values["calibration_error_interval"] = list(metrics.bootstrap_calibration_error(*predictions, seed))
    if min_precision is not None:
        mask = scores.confidences > 0
        threshold = metrics.find_threshold(scores.confidences[mask], scores.correct_mask[mask], min_precision)
        coverage = 0.0 if threshold is None else float((scores.confidences >= threshold).sum() / case_count)
        values |= {"min_precision": min_precision, "threshold": threshold, "coverage": coverage}
    return values
