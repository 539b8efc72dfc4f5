"""`PromptSpec`: a declaration's template, columns, choices and examples, from which its `LanguageTask` is built."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from msgspec import Struct, structs

from neurodl.errors import DataError, Span
from neurodl.foreign.attribute import Column
from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.flat_answers import FlatAnswer, split_tuples
from neurodl.models.prompts.language_task import FewShotExample, LanguageTask, OutputField, PromptRequest
from neurodl.models.prompts.reply_parsing import format_excerpt, parse_field_value
from neurodl.models.prompts.templates import PromptTemplate, format_column
from neurodl.runtime.option_table import is_list
from neurodl.values.types import RANGES, TEXTS, Type

MAX_CHOICES = 10_000


class PromptSpec(Struct, frozen=True):
    template: PromptTemplate
    # The bound and free columns, in declaration order.
    columns: tuple[Column, ...]
    # The task without `choices` and `examples`, which `build_task` adds.
    base_task: LanguageTask
    uses_cot: bool = False
    # The name of the column to which `choices` applies.
    choice_name: str | None = None
    # Each is a list, or the name of a relation.
    choices: Sequence[Any] | str = ()
    examples: Sequence[Any] | str = ()

    @property
    def outputs(self) -> list[Column]:
        return [column for column in self.columns if not column.bound]

    @property
    def input_relations(self) -> tuple[str, ...]:
        return tuple(rows for rows in (self.choices, self.examples) if isinstance(rows, str))

    @property
    def is_closed(self) -> bool:
        return all(field.is_closed or field.name == self.choice_name for field in self.base_task.fields)

    @property
    def choice_index(self) -> int:
        """The index in `outputs` of the column to which `choices` applies."""
        return [column.name for column in self.outputs].index(self.choice_name)

    def get_rows(self, tables: Sequence[Sequence[tuple]]) -> tuple[Sequence[Any], Sequence[Any]]:
        """Return the choices and the examples, given `tables`, the rows of `input_relations`."""
        choices = tables[0] if isinstance(self.choices, str) else self.choices
        return choices, tables[-1] if isinstance(self.examples, str) else self.examples

    def resolve_task(self, name: str, span: Span, tables: Sequence[Sequence[tuple]]) -> LanguageTask | None:
        """Build the task from `tables`. Return None if there are no choices."""
        choices, examples = self.get_rows(tables)
        with report_invalid_rows(span, name, self.input_relations):
            return None if self.choice_name and not choices else self.build_task(choices, examples)

    def build_task(self, choices: Sequence[Any], examples: Sequence[Any]) -> LanguageTask:
        """Raise `ValueError` if one of `choices` or `examples` does not match the columns."""
        fields = self.base_task.fields
        if choices:
            [column] = (column for column in self.columns if column.name == self.choice_name)
            choice_field = build_choice_field(column, choices)
            fields = tuple(choice_field if field.name == column.name else field for field in fields)
        combination_count = math.prod(len(field.values) or 1 for field in fields)
        if combination_count > MAX_CHOICES:
            raise ValueError(f"there are {combination_count:,} choices, and the limit is {MAX_CHOICES:,}")
        tuples_by_request: dict[tuple[PromptRequest, int], list[tuple[Any, ...]]] = {}
        for index, row in enumerate(examples):
            request, values = self._parse_example(fields, list(row) if is_list(row) else [row])
            # Under `many`, the examples that have the same input form one reply.
            tuples_by_request.setdefault((request, 0 if self.base_task.kind == "many" else index), []).append(values)
        few_shot = tuple(FewShotExample(request, tuple(tuples)) for (request, _), tuples in tuples_by_request.items())
        return structs.replace(self.base_task, fields=fields, examples=few_shot or self.base_task.examples)

    def _parse_example(self, fields: Sequence[OutputField], row: list[Any]) -> tuple[PromptRequest, tuple[Any, ...]]:
        row_text, columns = format_excerpt(tuple(row)), self.columns
        # With no free column, an example is positive unless it ends with an extra value, its verdict.
        verdict = row.pop() if not self.outputs and len(row) == len(columns) + 1 else True
        if len(row) != len(columns) or not isinstance(verdict, bool):
            raise ValueError(f"the example {row_text} must have one value for each of the {len(columns)} columns")
        cells = {column.name: parse_column_constant(cell, column) for cell, column in zip(row, columns, strict=True)}
        [request] = self.template.render_requests([[cells[column.name]] for column in self.template.inputs])
        if not self.outputs:
            return request, (verdict,)
        for field in fields:
            if field.is_closed and cells[field.name] not in field.values:
                raise ValueError(f"the `{field.name}` of the example {row_text} is not among the choices")
        return request, tuple(cells[field.name] for field in fields)

    def extend_history(self, request: PromptRequest, answer: FlatAnswer) -> tuple[tuple[str, str], ...]:
        """Return the history of `request`, followed by its own prompt and `answer` as a JSON reply."""
        reply = prompt_format.format_json_reply(self.base_task, split_tuples(answer, len(self.base_task.fields)))
        return (*request.history, (prompt_format.format_named_prompt(self.base_task, request), reply))


@contextmanager
def report_invalid_rows(span: Span, name: str, relations: Sequence[str]) -> Iterator[None]:
    """Convert a `ValueError` about the rows of `relations`, which the predicate `name` reads, to a `DataError`."""
    try:
        yield
    except ValueError as error:
        source = " and ".join(f"`{relation}`" for relation in relations) or "its options"
        raise DataError(f"{span}: `{name}` cannot use the rows of {source}: {error}") from None


def build_field(column: Column) -> OutputField:
    """The field of a `bool` or enum column is closed."""
    if column.type is Type.BOOL:
        return OutputField(str(column.name), column.type, ("true", "false"), (True, False))
    return OutputField(str(column.name), column.type, *map(tuple, zip(*column.members, strict=True)))


def build_fields(outputs: Sequence[Column], template: PromptTemplate) -> tuple[OutputField, ...]:
    """Return the fields of `outputs`, starting with those that `template` mentions, in its order."""
    by_name = {str(column.name): build_field(column) for column in outputs}
    return tuple(by_name[name] for name in dict.fromkeys([*template.field_names, *by_name]))


def build_choice_field(column: Column, choices: Sequence[Any]) -> OutputField:
    if any(is_list(choice) and len(choice) != 1 for choice in choices):
        raise ValueError("a choice is one value, not a tuple of several")
    cells = (choice[0] if is_list(choice) else choice for choice in choices)
    values = tuple(dict.fromkeys(parse_column_constant(cell, column) for cell in cells))
    labels = tuple(label.strip() for label in format_column(values, column))
    if "" in labels or len(set(labels)) < len(labels):
        raise ValueError("a choice is empty, or differs from another only in white space")
    return OutputField(str(column.name), column.type, labels, values)


def parse_column_constant(value: Any, column: Column) -> Any:
    """Convert `value`, from an attribute or a relation, to a constant of `column`, or raise `ValueError`."""
    type_ = column.type
    if type_ is Type.TENSOR:
        raise ValueError("an example cannot contain an image")
    if type_ in (Type.DATETIME, Type.DURATION, Type.ENTITY) and type(value) is int:
        if RANGES[type_][0] <= value <= RANGES[type_][1]:
            return value
    elif type_ in TEXTS and not isinstance(value, str):
        raise ValueError(f"expected text for the column `{column.name}`, got {value!r}")
    return parse_field_value(value, build_field(column), exact=True)
