"""`diff_runs`: the rows that differ between the results of two runs, each with its causes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, partial
from numbers import Real
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

from neurodl.api.analysis.report import (
    AnalysisReport,
    Row,
    format_cell,
    get_row_probabilities,
    shorten_text,
    to_json_row,
)
from neurodl.api.analysis.runs import find_predictors, run_without_outputs
from neurodl.api.jobs.explanation import replay_approximations
from neurodl.api.jobs.job import Job
from neurodl.api.jobs.settings import parse_keywords
from neurodl.api.program import Program
from neurodl.errors import LimitError, UsageError
from neurodl.explain.causes import Run, Source, find_causes
from neurodl.explain.literal_format import format_source
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_fill_value, get_nullable_indices, restore_nulls
from neurodl.foreign.prediction_log import PredictionLog
from neurodl.models.predictors.client import describe_values
from neurodl.models.predictors.predictor import Predictor
from neurodl.runtime.database import Database
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.progress import Progress
from neurodl.values.text import format_constant
from neurodl.values.types import Type

_MAX_CAUSES = 100
_MAX_PRINTED_CAUSES = 5
_MAX_PRINTED_ANSWERS = 3
_SIGNS = {"inserted": "+", "deleted": "-", "changed": "~"}


class Cause(Struct, frozen=True, omit_defaults=True):
    """A fact, a model's answer, a function's result or a rule that differs between the runs."""

    kind: Literal["fact", "model", "call", "rule"]
    # A sentence that describes the change.
    text: str
    # The relation and the row of a fact, or the predicate and its bound values.
    relation: str | None = None
    tuple: list[Any] | None = None
    # A fact's probability, or a list of a model's {"answer", "probability"}. None if the run does not have it.
    old: Any = None
    new: Any = None


class RowChange(Struct, eq=False):
    """A row, with its values as JSON has them. Its probability is None in a run that does not derive it."""

    tuple: list[Any]
    text: str
    old_probability: float | None
    new_probability: float | None
    causes: list[Cause] = []


class RelationDiff(Struct, eq=False):
    inserted: list[RowChange] = []
    deleted: list[RowChange] = []
    changed: list[RowChange] = []


class Diff(AnalysisReport, Mapping[str, RelationDiff]):
    """The changes of each query, by name."""

    def __init__(self, jobs: list[Job], relations: dict[str, RelationDiff]) -> None:
        super().__init__(jobs)
        self._relations = relations

    def __getitem__(self, name: str) -> RelationDiff:
        return self._relations[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._relations)

    def __len__(self) -> int:
        return len(self._relations)

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self._relations)

    def _render_table(self) -> str:
        lines = []
        for name, relation in self.items():
            counts = ", ".join(f"{len(getattr(relation, kind)):,} {kind}" for kind in _SIGNS)
            lines.append(f"{shorten_text(name)}: {counts}")
            for kind, sign in _SIGNS.items():
                for change in getattr(relation, kind):
                    values = [value for value in (change.old_probability, change.new_probability) if value is not None]
                    suffix = "" if values == [1] else "  " + " -> ".join(f"{value:.6g}" for value in values)
                    lines.append(f"  {sign} {shorten_text(change.text, 400)}{suffix}")
                    lines += [f"      {shorten_text(cause.text, 400)}" for cause in change.causes[:_MAX_PRINTED_CAUSES]]
                    if (omitted_count := len(change.causes) - _MAX_PRINTED_CAUSES) > 0:
                        lines.append(
                            f"      and {'at least ' * (len(change.causes) == _MAX_CAUSES)}{omitted_count} more"
                        )
        return "".join(f"{line}\n" for line in lines)


def diff_runs(
    old: Program,
    new: Program | None = None,
    facts: Mapping[str, Any] | None = None,
    *,
    old_facts: Mapping[str, Any] | None = None,
    old_model: Any = None,
    old_input: Any = None,
    min_change: float = 1e-9,
    **options: Any,
) -> Diff:
    """Run `old` and `new`, which defaults to `old`, with the `facts` and `options` of `Program.run`, and compare them.

    `old_facts`, `old_model` and `old_input` override `facts`, `model` and `input` in the old run, name by name. A row
    counts as changed if its probability differs by more than `min_change`. No query's file is written.
    """
    old_options = {name: value for name, value in (("model", old_model), ("input", old_input)) if value is not None}
    if new is None and not (old_options or old_facts):
        raise UsageError("there is nothing to compare: give a second program, or the old run's model or input")
    if not (isinstance(min_change, Real) and 0 <= min_change <= 1):
        raise UsageError(f"`min_change` must be a number from 0 to 1, not {min_change!r}")
    facts = {name: list(rows) if isinstance(rows, Iterator) else rows for name, rows in (facts or {}).items()}
    keywords = parse_keywords(old_options, parse_keywords(options))
    replaced_names = parse_keywords(old_options).get("input", ())
    old_rows = {name: rows for name, rows in facts.items() if name not in replaced_names} | dict(old_facts or {})
    jobs = [
        old.create_job(old_rows, **options | {name: keywords[name] for name in old_options}),
        (new or old).create_job(facts, **options),
    ]
    # Both runs share the answers, so that no request is repeated even without the cache.
    model_answers: dict[str, Any] = {}
    results, logs = [], []
    for job in jobs:
        execution = Execution(job.options, Database(model_answers=model_answers))
        results.append(run_without_outputs(job, execution))
        logs.append(execution.service(PredictionLog))
    relations, changes = {}, []
    for name in results[1] | results[0]:
        sides = [result.get(name) for result in results]
        old_side, new_side = ({} if side is None else get_row_probabilities(side) for side in sides)
        relations[name] = relation = RelationDiff()
        for row in new_side | old_side:
            before, after = old_side.get(row), new_side.get(row)
            if before is None or after is None or abs(before - after) > min_change:
                columns = sides[after is not None].schema
                change = RowChange(to_json_row(row, columns), _format_row(row, columns), before, after)
                (
                    relation.inserted if before is None else relation.deleted if after is None else relation.changed
                ).append(change)
                query = next(query for query in jobs[after is not None].program.queries if query.name == name)
                changes.append((change, (query.relation, _to_stored_row(row, columns))))
    if changes:
        _attach_causes(changes, jobs, logs, model_answers)
    return Diff(jobs, relations)


def _attach_causes(
    changes: list[tuple[RowChange, tuple[str, Row]]],
    jobs: list[Job],
    logs: list[PredictionLog],
    model_answers: dict[str, Any],
) -> None:
    """Evaluate the derivations of the changed rows, as a dry run, which calls no model."""
    with ExitStack() as stack:
        runs = []
        for job, log in zip(jobs, logs, strict=True):
            options = structs.replace(job.options, dry_run=True, quiet=True)
            execution = stack.enter_context(Execution(options, Database(model_answers=model_answers)))
            replay_approximations(job, execution)
            runs.append(Run(job.program, job.create_loaders(execution), execution, _collect_answers(log)))
        try:
            sources = find_causes(runs, [row for _, row in changes], _MAX_CAUSES)
        except LimitError as error:
            Progress(jobs[1].options.quiet).warn_once(f"warning: the causes of the changes are omitted: {error}")
            return
    describe_cause = cache(partial(_describe_cause, runs, list(map(find_predictors, jobs))))
    for (change, _), row_sources in zip(changes, sources, strict=True):
        change.causes = list(map(describe_cause, row_sources))


def _collect_answers(log: PredictionLog) -> dict[Source, Any]:
    """Map each model call to its answers, as a dict from free values to probabilities."""
    states: dict[Source, Any] = {}
    for prediction in log.predictions:
        answers, probabilities = prediction.answers, [1.0] * len(prediction.outputs)
        distributions: list[dict[Row, float]] = [{} for _ in prediction.inputs]
        if answers.probabilities is not None and answers in log.answer_tags:
            probabilities = answers.probabilities.tolist()
        for row, output, probability in zip(answers.rows.tolist(), prediction.outputs, probabilities, strict=True):
            distributions[row][output] = probability
        sources = (Source("model", prediction.header.name, inputs) for inputs in prediction.inputs)
        states.update(zip(sources, distributions, strict=True))
    return states


def _describe_cause(runs: list[Run], predictors: list[dict[str, Predictor]], source: Source) -> Cause:
    old, new = (run.states.get(source) for run in runs)
    side, verb = int(new is not None), "inserted" if old is None else "deleted"
    if source.kind == "rule":
        span = runs[side].states[source]
        return Cause("rule", f"{verb} rule at {span}: {format_source(span)}")
    if source.kind == "call":
        return Cause("call", f"the result of {source.name}({describe_values(source.values)})", source.name)
    if source.kind == "fact":
        columns = runs[side].program.relations[source.name].columns
        row = restore_nulls(source.values, get_nullable_indices(columns))
        text = f"fact {source.name}{_format_row(row, columns)}"
        text = f"{verb} {text}" if None in (old, new) else f"{text}: {old} -> {new}"
        old, new = (value if isinstance(value, Real | None) else str(value) for value in (old, new))
        return Cause("fact", text, source.name, to_json_row(row, columns), old, new)
    texts: list[str] = []
    states: list[Any] = []
    for distribution, side_predictors in zip((old, new), predictors, strict=True):
        if distribution is None:
            states.append(None)
            continue
        header = side_predictors[source.name].header
        assert header
        columns = header.columns
        outputs = [column for column in columns if not column.bound]
        ranked = sorted(distribution.items(), key=lambda pair: -pair[1])
        states.append([{"answer": to_json_row(row, outputs), "probability": value} for row, value in ranked])
        answers = (
            f"{value:.3g}::" * (value != 1) + (_format_row(row, outputs) if row else "true")
            for row, value in ranked[:_MAX_PRINTED_ANSWERS]
        )
        texts.append("; ".join(answers) or ("no answer" if outputs else "false"))
    inputs = [column for column in columns if column.bound]
    prefix = "" if len(texts) == 2 else "new " if side else "old "
    text = f"{prefix}model answer {source.name}{_format_row(source.values, inputs)}: {' -> '.join(texts)}"
    return Cause("model", text, source.name, to_json_row(source.values, inputs), *states)


def _format_row(row: Row, columns: Sequence[Column]) -> str:
    def format_value(constant: Any, column: Column) -> str:
        if constant is None or column.members or column.type is Type.TENSOR:
            return format_cell(constant, column) or "null"
        return shorten_text(format_constant(constant, column.type), 120)

    return f"({', '.join(map(format_value, row, columns))})"


def _to_stored_row(row: Row, columns: Sequence[Column]) -> Row:
    values = (
        get_fill_value(column.type) if value is None else value for value, column in zip(row, columns, strict=True)
    )
    return *values, *(row[index] is None for index in get_nullable_indices(columns))
