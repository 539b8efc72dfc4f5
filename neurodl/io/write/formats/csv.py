"""The CSV writer. It quotes only the cells that need quotes, and escapes cells that look like formulas."""

import re
from collections.abc import Sequence
from typing import Any, BinaryIO

from neurodl.io.write import FORMULA_PATTERN, WriteOptions
from neurodl.io.write.cells import (
    build_column_fragment,
    build_tag_fragment,
    format_float,
    format_for_storage,
    format_tag,
)
from neurodl.io.write.lines import build_float_fragment, interleave_separator, render_lines
from neurodl.io.write.output import OutputRelation
from neurodl.values.escapes import escape_controls
from neurodl.values.types import TEXTS, Type


def write_csv(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    (output,) = outputs
    is_formula = re.compile(FORMULA_PATTERN).match
    # Every common delimiter is quoted, since a reader may have to detect the delimiter. A leading `#` could start a
    # comment, and a leading space could be padding.
    needs_quotes = re.compile(f'^[# ]|[",;\t\r\n\ufeff{re.escape(options.delimiter)}]').search

    def quote_cell(text: str) -> str:
        if options.is_terminal:
            text = escape_controls(text)
        # Without quotes, a row of blank strings would be read as an empty row.
        return '"' + text.replace('"', '""') + '"' if needs_quotes(text) or not text.strip() else text

    def format_value(constant: Any, type_: Type) -> str:
        text = format_for_storage(constant, type_)
        needs_escape = options.escape_formulas and (type_ in TEXTS or type_ is Type.TENSOR) and is_formula(text)
        return quote_cell("'" + text if needs_escape else text)

    # Without quotes, a null in the only column would be an empty line.
    null_text = '""' if len(output.get_headings()) == 1 else ""
    cells = [
        build_column_fragment(output, index, format_value, options.enum_names, null_text=null_text)
        for index in range(len(output.schema))
    ]
    for tags in output.get_tag_columns().values() if output.shows_tags else ():
        if tags.dtype.kind == "f":
            cells.append(build_float_fragment(tags, format_float))
        else:
            cells.append(build_tag_fragment(tags, lambda tag: quote_cell(format_tag(tag))))
    if options.has_header(output) and cells:
        stream.write((options.delimiter.join(map(quote_cell, output.get_headings())) + "\n").encode())
    stream.writelines(render_lines([*interleave_separator(cells, options.delimiter), "\n"], len(output)))
