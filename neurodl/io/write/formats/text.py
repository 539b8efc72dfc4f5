"""The `text` writer, in Scallop's syntax: `name: {0.5::(1, "a"), ...}`."""

from collections.abc import Sequence
from typing import BinaryIO

from neurodl.io.write import WriteOptions
from neurodl.io.write.cells import build_column_fragment, build_rounded_tag_fragments
from neurodl.io.write.lines import LineFragment, interleave_separator, render_lines
from neurodl.io.write.output import OutputRelation
from neurodl.values.escapes import escape_controls
from neurodl.values.text import format_constant


def write_text(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    for output in outputs:
        cells = [build_column_fragment(output, index, format_constant) for index in range(len(output.schema))]
        fragments: list[LineFragment | str] = ["(", *interleave_separator(cells, ", "), ")"]
        if output.shows_tags:
            tags = list(output.get_tag_columns().values())
            fragments[:0] = [*build_rounded_tag_fragments(tags, output.tag_spec.kind == "probability"), "::"]
        stream.write(f"{escape_controls(output.name)}: {{".encode())
        stream.writelines(render_lines(fragments, len(output), separator=", "))
        stream.write(b"}\n")
