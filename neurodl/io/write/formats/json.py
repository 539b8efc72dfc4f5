"""The JSON writer, which gives one object with a list of rows per relation, and the JSON Lines writer."""

import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import msgspec
import numpy as np

from neurodl.io.write import WriteOptions, lines
from neurodl.io.write.cells import build_column_fragment, build_tag_fragment, format_for_storage, is_numeric_tensor
from neurodl.io.write.lines import LineFragment, build_float_fragment, mask_fragments
from neurodl.io.write.output import OutputRelation, has_interval
from neurodl.values.types import INTEGERS, Type


def write_json(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    stream.write(b"{")
    for number, output in enumerate(outputs):
        cells = lines.interleave_separator(_build_cell_fragments(output, enum_names=False), ", ")
        tags = _build_tag_fragments(output) if output.tag_spec.kind else []
        stream.write(f"{',' if number else ''}\n  {_encode_string(output.name)}: [".encode())
        stream.writelines(lines.render_lines(['\n    {"tuple": [', *cells, "]", *tags, "}"], len(output), ","))
        stream.write(b"\n  ]" if len(output) else b"]")
    stream.write(b"\n}\n")


def write_jsonl(outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    (output,) = outputs
    fragments: list[LineFragment | str] = []
    for heading, cell in zip(output.get_headings(), _build_cell_fragments(output, options.enum_names), strict=False):
        fragments += [f"{', ' if fragments else ''}{_encode_string(heading)}: ", cell]
    if output.shows_tags:
        fragments += _build_tag_fragments(output, is_first=not fragments)
    stream.writelines(lines.render_lines(["{", *fragments, "}\n"], len(output)))


def _build_cell_fragments(output: OutputRelation, enum_names: bool) -> list[LineFragment]:
    return [
        build_column_fragment(output, index, _encode_value, enum_names, _build_floats)
        for index in range(len(output.schema))
    ]


def _build_tag_fragments(output: OutputRelation, is_first: bool = False) -> list[LineFragment | str]:
    (heading, value), *bounds = output.get_tag_columns().items()
    comma = "" if is_first else ", "
    key = f'{comma}"{heading}": '
    if output.table.tags is None:
        return [key + _encode_tag(output.tag_spec.one)]
    if value.dtype.kind != "f":
        return [key, build_tag_fragment(value, _encode_tag)]
    if not bounds:
        return [key, _build_floats(value)]
    (_, lower), (_, upper) = bounds
    estimate_mask, interval_mask = ~np.isnan(value), has_interval(value, lower, upper)
    return [
        *([comma] if comma else []),
        *mask_fragments(estimate_mask, f'"{heading}": ', _build_floats(value)),
        *mask_fragments(estimate_mask & interval_mask, ", "),
        *mask_fragments(interval_mask, '"lower": ', _build_floats(lower), ', "upper": ', _build_floats(upper)),
    ]


def _build_floats(values: np.ndarray) -> LineFragment:
    """JSON has no infinity, so it is written as the string "inf"."""
    return build_float_fragment(values, lambda x: repr(x) if np.isfinite(x) else f'"{x}"', keep_point=True)


def _encode_tag(tag: Any) -> str:
    return msgspec.json.encode(tag).decode() if isinstance(tag, int | float) else _encode_string(str(tag))


def _encode_value(constant: Any, type_: Type) -> str:
    is_unquoted = type_ in INTEGERS or type_ is Type.BOOL or (type_ is Type.TENSOR and is_numeric_tensor(constant))
    return format_for_storage(constant, type_) if is_unquoted else _encode_string(format_for_storage(constant, type_))


def _encode_string(text: str) -> str:
    if text.isprintable():
        return msgspec.json.encode(text).decode()
    # JSON does not require escapes for all of the characters that a terminal interprets.
    return '"' + re.sub(r"[^ !#-\[\]-~]", _escape_character, text) + '"'


def _escape_character(match: re.Match[str]) -> str:
    import json

    return json.dumps(match[0], ensure_ascii=not match[0].isprintable())[1:-1]
