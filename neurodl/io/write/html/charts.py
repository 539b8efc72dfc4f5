"""The layout of a report's bar charts, which show the probability distribution of an uncertain count or sum."""

import math

import numpy as np
from msgspec import Struct

from neurodl.columns.groups import group_rows
from neurodl.io.write.display import format_cells, get_probability_bounds, select_most_probable
from neurodl.io.write.output import OutputRelation

_MAX_CHARTS = 12
_MAX_BARS = 48
_MAX_LABELS = 10
_WIDTH = 320


class ChartBar(Struct):
    label: str
    center: float
    lower: float
    upper: float
    shows_label: bool
    shows_probability: bool


class BarChart(Struct):
    """Lengths are in SVG user units."""

    title: str
    bars: list[ChartBar]
    bar_width: float
    max_probability: float
    width: int = _WIDTH
    height: int = 96


def build_charts(output: OutputRelation, column_index: int) -> tuple[list[BarChart], int]:
    """Group the rows by the other columns. Return a chart for each of the first groups, and the number of groups."""
    key_indices = [index for index in range(len(output.schema)) if index != column_index]
    # These include the null flags.
    key_columns = [column for index, column in enumerate(output.table.columns) if index != column_index]
    group_ids, first_rows = group_rows(key_columns, len(output))
    headings, charts = output.get_headings(), []
    for row in np.sort(first_rows)[:_MAX_CHARTS].tolist():
        keys = [f"{headings[index]} = {format_cells(output, index, [row])[0][:60]}" for index in key_indices]
        title = headings[column_index] + (f" for {', '.join(keys)}" if keys else "")
        charts.append(_build_chart(output, column_index, np.flatnonzero(group_ids == group_ids[row]), title))
    return charts, len(first_rows)


def _build_chart(output: OutputRelation, column_index: int, rows: np.ndarray, title: str) -> BarChart:
    # An `order by` must not reorder the axis.
    totals = output.table.columns[column_index][rows]
    rows = rows[output.dictionary.get_sort_keys(totals, output.schema[column_index].type).argsort(kind="stable")]
    if len(rows) > _MAX_BARS:
        title += f": the likeliest {_MAX_BARS} of {len(rows):,} values"
        rows = rows[select_most_probable(output, rows, _MAX_BARS)]
    labels, (lower, upper) = format_cells(output, column_index, rows), get_probability_bounds(output, rows)
    step, peak_index = _WIDTH / len(labels), int(upper.argmax())
    label_interval = math.ceil(max(_WIDTH / _MAX_LABELS, 7 * max(map(len, labels))) / step)
    bars = []
    for index, (label, low, high) in enumerate(zip(labels, lower.tolist(), upper.tolist(), strict=True)):
        shows_label = (index - peak_index) % label_interval == 0
        shows_probability = low == high >= 0.001 and (label_interval == 1 or index == peak_index)
        bars.append(ChartBar(label, step * (index + 0.5), low, high, shows_label, shows_probability))
    return BarChart(title, bars, min(step * 0.8, 44), upper.item(peak_index) or 1)
