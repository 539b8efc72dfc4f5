"""Selected rows of a relation as display text, for the terminal table, the notebook table and the report."""

import numpy as np

from neurodl.foreign.nulls import replace_nulls
from neurodl.io.write.cells import build_rounded_tag_fragments, format_for_display
from neurodl.io.write.lines import render_lines
from neurodl.io.write.output import OutputRelation

type RowSelector = slice | list[int] | np.ndarray


def format_row_count(output: OutputRelation) -> str:
    return f"{len(output):,} row{'s' * (len(output) != 1)}"


def format_cells(output: OutputRelation, column_index: int, rows: RowSelector) -> list[str]:
    constants, type_ = output.decode_cells(column_index, output.table.columns[column_index][rows], enum_names=True)
    texts = [format_for_display(constant, type_) for constant in constants]
    return replace_nulls(texts, output.get_null_mask(column_index, rows), "")


def format_tags(output: OutputRelation, rows: RowSelector) -> list[str]:
    """Return the text of each row's tag, with its interval if it has one. Tiny values get an exponent."""
    tags = [values[rows] for values in output.get_tag_columns().values()]
    is_probability = output.tag_spec.kind == "probability"
    fragments = build_rounded_tag_fragments(tags, is_probability, lambda tag: "" if np.isnan(tag) else repr(tag))
    return b"".join(render_lines([*fragments, "\n"], len(tags[0]))).decode().split("\n")[:-1]


def get_probability_bounds(
    output: OutputRelation, rows: RowSelector, prefer_estimates: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of `rows`. With `prefer_estimates`, a row's estimate replaces both."""
    value, *bounds = (values[rows] for values in output.get_tag_columns().values())
    lower, upper = bounds or (value, value)
    if prefer_estimates:
        return np.where(np.isnan(value), lower, value), np.where(np.isnan(value), upper, value)
    return lower, upper


def select_most_probable(output: OutputRelation, rows: RowSelector, count: int) -> np.ndarray:
    """Return the ascending indices, within `rows`, of the `count` rows with the highest upper bounds."""
    return np.sort(np.argsort(-get_probability_bounds(output, rows)[1], kind="stable")[:count])
