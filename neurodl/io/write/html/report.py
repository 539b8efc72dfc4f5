"""The HTML report: one self-contained page of bounded size. This module builds the data for `report.html`."""

import base64
import hashlib
import math
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
from msgspec import Struct

from neurodl.errors import UsageError
from neurodl.io.write import WriteOptions
from neurodl.io.write.cells import format_float
from neurodl.io.write.display import (
    format_cells,
    format_row_count,
    format_tags,
    get_probability_bounds,
    select_most_probable,
)
from neurodl.io.write.html.charts import build_charts
from neurodl.io.write.html.templating import read_asset, render_template
from neurodl.io.write.html.thumbnails import Thumbnails
from neurodl.io.write.output import OutputRelation, ReportSource
from neurodl.values.types import FLOATS, Type

MAX_REPORT_ROWS = 1000
# A float is shown with this many significant digits, but with at least `_MIN_DECIMALS` decimals.
_SIGNIFICANT_DIGITS = 4
_MIN_DECIMALS = 2


class _ReportCell(Struct):
    text: str
    # The page sorts by rank, because JavaScript would round large integers and compare dates as text.
    rank: int
    thumbnail_url: str = ""
    bounds: tuple[float, float] | None = None
    # The tooltip of a number that `text` rounds.
    exact_text: str = ""


def write_html(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    source, thumbnails, sections = outputs[0].report_source if outputs else None, None, []
    if source:
        thumbnails = Thumbnails(outputs[0].dictionary)
        sections = _build_sections(outputs, source, thumbnails)
    elif outputs:
        raise UsageError("a copied or unpickled result has only its rows: run the program to make a report")
    script = read_asset("report.js")
    page = render_template(
        "report.html",
        title=source.title if source else "No results",
        notes=source.iter_notes() if source else (),
        sections=sections,
        thumbnails=thumbnails,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    stream.write(page.encode())


def _build_sections(outputs: Sequence[OutputRelation], source: ReportSource, thumbnails: Thumbnails) -> list[dict]:
    rows_by_output, sections = list(map(_select_rows, outputs)), []
    proofs_by_output = source.render_proofs(outputs, rows_by_output, thumbnails.render_reference)
    for output, rows, (proofs, proof_note) in zip(outputs, rows_by_output, proofs_by_output, strict=True):
        total_index = source.find_total_column(output.name) if len(rows) and output.shows_probabilities else None
        charts, group_count = ([], 0) if total_index is None else build_charts(output, total_index)
        section = {
            "name": output.name,
            "subtitle": format_row_count(output),
            "notes": [_format_truncation_note(output), proof_note],
            "charts": charts,
            "group_count": group_count,
            "row_count": len(rows),
            "columns": _build_columns(output, rows, thumbnails) if len(rows) else [],
            "proofs": proofs if any(proofs) else [],
        }
        sections.append(section)
    return sections


def _select_rows(output: OutputRelation) -> np.ndarray:
    if len(output) > MAX_REPORT_ROWS and output.shows_probabilities and not output.is_ordered:
        return select_most_probable(output, slice(None), MAX_REPORT_ROWS)
    return np.arange(min(len(output), MAX_REPORT_ROWS))


def _format_truncation_note(output: OutputRelation) -> str:
    is_by_probability = output.shows_probabilities and not output.is_ordered
    selection = f"{MAX_REPORT_ROWS:,} most probable" if is_by_probability else f"first {MAX_REPORT_ROWS:,}"
    note = f"This page shows and sorts only the {selection} rows. Write CSV, xlsx or Parquet to get all rows."
    return note if len(output) > MAX_REPORT_ROWS else ""


def _build_columns(output: OutputRelation, rows: np.ndarray, thumbnails: Thumbnails) -> list[dict]:
    headings, columns = output.get_headings(), []
    for index, column in enumerate(output.schema):
        encoded, texts = output.table.columns[index][rows], format_cells(output, index, rows)
        sorts_by_text = column.members or column.type is Type.TENSOR
        keys = np.array(texts, dtype=object) if sorts_by_text else output.dictionary.get_sort_keys(encoded, column.type)
        if (null_mask := output.get_null_mask(index, rows)) is not None:
            keys = np.where(null_mask, len(rows), _compute_ranks(keys))
        urls = map(thumbnails.get_url, output.dictionary.decode_constants(encoded, column.type))
        cells = list(map(_ReportCell, texts, _compute_ranks(keys), urls))
        if column.type in FLOATS:
            cells = list(map(_round_cell, cells))
        css_class = "number" if output.is_numeric_column(index) else ""
        columns.append({"heading": headings[index], "css_class": css_class, "cells": cells})
    if output.shows_tags:
        columns.append({"heading": headings[len(columns)], "css_class": "tag", "cells": _build_tag_cells(output, rows)})
    return columns


def _round_cell(cell: _ReportCell) -> _ReportCell:
    value = float(cell.text or 0)
    if not value or not math.isfinite(value):
        return cell
    rounded = round(value, max(_MIN_DECIMALS, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(abs(value)))))
    return cell if rounded == value else _ReportCell(format_float(rounded), cell.rank, exact_text=cell.text)


def _build_tag_cells(output: OutputRelation, rows: np.ndarray) -> list[_ReportCell]:
    texts, tags = format_tags(output, rows), next(iter(output.get_tag_columns().values()))[rows]
    if not output.shows_probabilities:
        keys = np.array(texts, dtype=object) if output.tag_spec.kind == "proofs" else tags
        return list(map(_ReportCell, texts, _compute_ranks(keys)))
    lower, upper = get_probability_bounds(output, rows, prefer_estimates=False)
    ranks = _compute_ranks(np.where(np.isnan(tags), (lower + upper) / 2, tags))
    return [
        _ReportCell(text, rank, bounds=(low, high))
        for text, rank, low, high in zip(texts, ranks, lower.tolist(), upper.tolist(), strict=True)
    ]


def _compute_ranks(keys: np.ndarray) -> list[int]:
    return np.unique(keys, return_inverse=True)[1].tolist()
