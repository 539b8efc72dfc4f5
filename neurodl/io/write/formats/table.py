"""A preview of each relation's first rows: an aligned text table for a terminal, or an HTML table for a notebook."""

import shutil
from collections.abc import Sequence
from typing import BinaryIO

from neurodl.io.write import WriteOptions
from neurodl.io.write.display import format_cells, format_row_count, format_tags, get_probability_bounds
from neurodl.io.write.output import OutputRelation
from neurodl.values.escapes import escape_controls

_MAX_ROWS = 40
_BAR_WIDTH = 10
_MIN_COLUMN_WIDTH = 16


def write_table(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    width = shutil.get_terminal_size().columns if options.is_terminal else None
    stream.write("\n".join(render_text_table(output, width) for output in outputs).encode(errors="backslashreplace"))


def render_text_table(output: OutputRelation, width: int | None = None) -> str:
    """Return an aligned table. Text columns are truncated to fit `width`, down to `_MIN_COLUMN_WIDTH` each."""
    from rich.cells import cell_len, set_cell_size

    columns = _format_columns(output)
    if not columns or not len(output):
        return _format_title(output) + "\n"
    widths, bars = [max(map(cell_len, column)) for column in columns], _format_bars(output)
    is_right_aligned = [*map(output.is_numeric_column, range(len(output.schema))), False]
    if width is not None:
        available_width = width - 2 * len(widths) - (_BAR_WIDTH + 2) * bool(bars)
        text_indices = [index for index in range(len(output.schema)) if not is_right_aligned[index]]
        for limit in range(max(available_width, _MIN_COLUMN_WIDTH), _MIN_COLUMN_WIDTH - 1, -1):
            widths = [min(size, limit) if index in text_indices else size for index, size in enumerate(widths)]
            if sum(widths) <= available_width:
                break

    def fit_cell(text: str, size: int, align_right: bool) -> str:
        if cell_len(text) > size:
            return set_cell_size(text, size - 1) + "…"
        return text.rjust(size) if align_right else set_cell_size(text, size)

    padded_columns = [
        [fit_cell(text, size, align_right) for text in (heading, "─" * size, *cells)]
        for (heading, *cells), size, align_right in zip(columns, widths, is_right_aligned, strict=False)
    ]
    if bars:
        padded_columns.append(["", "", *bars])
    rows = [f"  {'  '.join(row)}".rstrip() for row in zip(*padded_columns, strict=True)]
    footer = [f"  … and {len(output) - _MAX_ROWS:,} more"] if len(output) > _MAX_ROWS else []
    return "\n".join([_format_title(output), *rows, *footer, ""])


def render_html_table(output: OutputRelation) -> str:
    from neurodl.io.write.html.templating import render_template

    headings, *rows = zip(*_format_columns(output), strict=True) if output.schema or output.shows_tags else [()]
    caption = _format_title(output) + (f", of which the first {_MAX_ROWS}" if len(output) > _MAX_ROWS else "")
    return str(render_template("table.html", caption=caption, headings=headings, rows=rows))


def _format_title(output: OutputRelation) -> str:
    return f"{escape_controls(output.name)}: {format_row_count(output)}"


def _format_columns(output: OutputRelation) -> list[list[str]]:
    """Return each column as its heading followed by its first cells. A tag and its interval share one column."""
    rows = slice(_MAX_ROWS)
    columns = [list(map(escape_controls, format_cells(output, index, rows))) for index in range(len(output.schema))]
    if output.shows_tags:
        columns.append(format_tags(output, rows))
    return [[heading, *cells] for heading, cells in zip(output.get_headings(), columns, strict=False)]


def _format_bars(output: OutputRelation) -> list[str]:
    """Return a bar per probability, which is solid up to the lower bound and shaded up to the upper bound."""
    if not output.shows_probabilities:
        return []
    lower, upper = get_probability_bounds(output, slice(_MAX_ROWS))
    return [
        ("█" * (eighths // 8) + " ▏▎▍▌▋▊▉"[eighths % 8].strip()).ljust(round(high * _BAR_WIDTH) * (high > low), "░")
        for low, high in zip(lower.tolist(), upper.tolist(), strict=True)
        for eighths in [round(low * _BAR_WIDTH * 8)]
    ]
