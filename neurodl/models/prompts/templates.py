"""Parses prompt templates with `{{column}}` placeholders, and renders them. Inserted values are never parsed."""

import re
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

from msgspec import Struct

from neurodl.foreign.attribute import Column, Rejected
from neurodl.models.prompts.language_task import PromptRequest
from neurodl.values.text import format_constant
from neurodl.values.types import TEXTS, Type

_PLACEHOLDER = r"\{\{\s*(\w+(?:[ .-]\w+)*|)\s*\}\}"

# A string is literal text, and an integer is the index of a bound column.
type Fragments = tuple[str | int, ...]


class PromptTemplate(Struct, frozen=True):
    inputs: tuple[Column, ...]
    # One entry for each of `PromptRequest.segments`.
    segments: tuple[Fragments, ...]
    # The free columns that the template mentions, in order.
    field_names: tuple[str, ...] = ()

    @property
    def has_trailing_inputs(self) -> bool:
        return any(isinstance(fragment, int) for segment in self.segments[2:] for fragment in segment)

    def render_requests(self, columns: Sequence[Sequence[Any]]) -> list[PromptRequest]:
        """Return a request for each row of `columns`, the constants of the inputs. With no input, there is one row."""
        row_count, texts, image_columns = len(columns[0]) if columns else 1, [], []
        for constants, column in zip(columns, self.inputs, strict=True):
            if is_image := column.type is Type.TENSOR:
                image_columns.append(constants)
            texts.append(
                [f"[image {len(image_columns)}]"] * row_count if is_image else format_column(constants, column)
            )
        segments = zip(*(_join_fragments(segment, texts, row_count) for segment in self.segments), strict=True)
        if image_columns:
            return list(map(PromptRequest, segments, zip(*image_columns, strict=True)))
        return list(map(PromptRequest, segments))


def format_column(constants: Sequence[Any], column: Column) -> Sequence[str]:
    if column.type in TEXTS:
        return constants
    names = {value: name for name, value in column.members}
    return [names.get(value) or format_constant(value, column.type, quoted=False) for value in constants]


def _join_fragments(fragments: Fragments, texts: Sequence[Sequence[str]], row_count: int) -> Iterable[str]:
    if all(isinstance(fragment, str) for fragment in fragments):
        return repeat("".join(map(str, fragments)), row_count)
    columns = [repeat(fragment, row_count) if isinstance(fragment, str) else texts[fragment] for fragment in fragments]
    return map("".join, zip(*columns, strict=True))


def find_placeholders(text: str) -> list[str]:
    return re.findall(_PLACEHOLDER, text)


def parse_template(prompt: str, inputs: Sequence[Column], outputs: Sequence[Column]) -> PromptTemplate:
    index_by_name = {column.name: column_index for column_index, column in enumerate(inputs)}
    output_names = [column.name for column in outputs]
    field_names: list[str] = []
    segments: list[list[str | int]] = [[]]
    for index, text in enumerate(re.split(_PLACEHOLDER, prompt.strip())):
        if index % 2 == 0:
            segments[-1].append(text)
        elif text in index_by_name:
            segments[-1].append(index_by_name[text])
        elif text in field_names:
            segments[-1].append(f"<{text}>")
        elif text in output_names:
            field_names.append(text)
            segments.append([])
        else:
            names = ", ".join(f"`{name}`" for name in [*index_by_name, *output_names])
            hint = f"the columns are {names}" if names else None
            raise Rejected(f"the placeholder `{{{{{text}}}}}` names no column", hint)
    opening, last_sentence = _split_last_sentence(segments[0]) if field_names else (segments[0], [])
    return PromptTemplate(tuple(inputs), tuple(map(tuple, [opening, last_sentence, *segments[1:]])), tuple(field_names))


def _split_last_sentence(fragments: list[str | int]) -> tuple[list[str | int], list[str | int]]:
    """Split `fragments` before their last sentence, which becomes the prefilled start of a local model's reply."""
    opening: list[str | int] = []
    last_sentence = fragments
    for index, fragment in enumerate(fragments):
        if isinstance(fragment, str) and (sentence_ends := list(re.finditer(r"""[.?!]["')]*\s+|\n\s*""", fragment))):
            split_index = sentence_ends[-1].end()
            opening = [*fragments[:index], fragment[:split_index]]
            last_sentence = [fragment[split_index:], *fragments[index + 1 :]]
    # In "Translate {{x}}: {{y}}" or "{{x}} {{y}}", the last sentence is the question and is not prefilled.
    last_text = str(last_sentence[-1]).strip()
    if (last_text.endswith(":") or not last_text) and (len(last_sentence) > 1 or not opening):
        return fragments, []
    return opening, last_sentence
