"""Reads the ground truth of a relation, from a file or from Python, through the readers of ordinary inputs."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct, structs

from neurodl.api.analysis.report import Row, decode_rows
from neurodl.api.data.dataframes import wrap_table
from neurodl.api.data.facts import FactSource
from neurodl.api.jobs.output_files import expand_path
from neurodl.columns.table import Table
from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.io.read.content import FileContent
from neurodl.io.read.source import FileSource
from neurodl.io.read.table_files import read_grid
from neurodl.io.read.tabular.headers import ReadSpec, find_name, normalize_name
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.values.types import TEXTS, Type

_VERDICT_NAMES = ("answer", "verdict", "correct", "truth", "groundtruth", "expected", "gold", "label", "match")


class GroundTruth(Struct):
    verdict_by_row: dict[Row, bool]
    # Whether it lists false rows too, so that a row which it omits is unknown and not false.
    has_verdicts: bool
    # The first row, if it might be a header that has none of the relation's column names.
    suspect_row: Row | None = None


def read_ground_truth(source: Any, relation: TypedRelation, execution: Execution) -> GroundTruth:
    """`source` has the columns of `relation`, by name or by position, and optionally a `bool` column of verdicts."""
    is_path = isinstance(source, str | os.PathLike)
    source = list(source) if isinstance(source, Iterator) else source
    header = _read_header(source, relation, execution) if is_path else getattr(wrap_table(source), "names", ())
    errors = []
    for columns, options in _iter_layouts(relation, list(map(str, header))):
        layout = TypedRelation(relation.name, columns, relation.span, is_declared=True)
        try:
            reader = FileSource(os.fspath(source), options, False) if is_path else FactSource(source, layout)
            rows = reader.read_rows(layout, execution)
        except DataError as error:
            errors += [error] * (columns == relation.columns)
            continue
        values = decode_rows(Table(rows.columns, rows.size), columns, execution.dictionary)
        width, has_verdicts = len(relation.columns), len(columns) > len(relation.columns)
        weights = [1.0] * rows.size if rows.weights is None else rows.weights.tolist()
        truth = GroundTruth({}, has_verdicts)
        for row, weight in zip(values, weights, strict=True):
            verdict = all(row[width:]) and not weight < 0.5
            if truth.verdict_by_row.setdefault(row[:width], verdict) != verdict:
                raise DataError(
                    f"{rows.origin} lists the row {row[:width]} of `{relation.name}` as both true and false"
                )
        if not values:
            raise DataError(f"{rows.origin}: the ground truth of `{relation.name}` has no rows")
        if is_path and all(column.type in TEXTS for column in columns) and values[0] == tuple(header):
            truth.suspect_row = values[0]
        return truth
    expected = ", ".join(f"{column.name or '_'}: {column.type}" for column in relation.columns)
    # The reader's advice on `@file` options does not apply to a ground truth.
    reason = re.split(r"\. (?=[A-Z][^.]*`@file`)", str(errors[0]))[0]
    raise DataError(
        f"the ground truth does not fit `{relation.name}({expected})`: {reason}\n"
        "  hint: give it these columns, by name or in this order, and optionally a last column of true or false"
    )


def _read_header(path: str | os.PathLike[str], relation: TypedRelation, execution: Execution) -> Sequence[str]:
    """Return the first row or the keys of the file `path`. The reader of its rows reports any error."""
    # The detection of a CSV dialect is more reliable with columns, but they may not fit.
    attempts: list[tuple[tuple[Column, ...], dict[str, Any]]] = [
        (relation.columns, {"header": True}),
        ((), {"fields": []}),
    ]
    for columns, options in attempts if os.path.isfile(expand_path(path)) else ():
        with suppress(DataError, OSError):
            spec = ReadSpec(relation.name, columns, options, os.fspath(path), lambda warning: None)
            return read_grid(FileContent.from_path(expand_path(path)), spec, execution).header or ()
    return ()


def _iter_layouts(
    relation: TypedRelation, header: Sequence[str]
) -> Iterator[tuple[tuple[Column, ...], dict[str, Any]]]:
    """Yield the columns and the `@file` options to try, in order. A verdict comes first, or it would be ignored."""
    columns = relation.columns
    used_indices = {index for column in columns for index in find_name(header, column.name or "")}
    other_names = [name for index, name in enumerate(header) if index not in used_indices and name != "probability"]
    verdict_names = (*_VERDICT_NAMES, normalize_name(relation.name))
    if len(used_indices) == len(columns):
        for name in other_names:
            if normalize_name(name).removeprefix("is") in verdict_names or len(columns) == len(other_names) == 1:
                yield (*columns, Column(name, Type.BOOL)), {}
    yield columns, {}
    unnamed_columns = tuple(structs.replace(column, name=None) for column in columns)
    yield (*unnamed_columns, Column(None, Type.BOOL)), {}
    # Headings that differ from the column names are matched by position, if those that agree are in position.
    if len(header) == len(columns):
        yield columns, {"header": True}
    elif len(header) == len(columns) + 1:
        yield (*columns, Column(header[-1], Type.BOOL)), {"header": True}
