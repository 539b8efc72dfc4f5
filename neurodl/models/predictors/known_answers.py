"""Parses rows of correct answers, such as `overrides`, into the bound values and the free values of a predicate."""

from collections.abc import Container, Iterable, Sequence
from itertools import compress
from typing import Any

from msgspec import Struct, structs

from neurodl.foreign.attribute import Column
from neurodl.models.predictors.client import describe_values
from neurodl.models.prompts.language_task import VERDICT_FIELD
from neurodl.models.prompts.prompt_spec import parse_column_constant
from neurodl.runtime.option_table import is_list
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type

type Row = tuple[Any, ...]
# The bound values and the free values of one row.
type KnownAnswer = tuple[Row, Row]

_VERDICT_COLUMN = Column(VERDICT_FIELD.name, Type.BOOL, False)


class Choices(Struct, frozen=True):
    """The value of the option `choices`: those that all inputs share, or each input's own."""

    shared: tuple[Any, ...] = ()
    by_input: dict[Row, tuple[Any, ...]] = {}

    @classmethod
    def parse_rows(cls, columns: Sequence[Column], column: Column, rows: Sequence[Any]) -> Choices:
        """Parse the choices of `column`. A row is a value, perhaps after a value for each bound one of `columns`."""
        if not (rows and is_list(rows[0]) and len(rows[0]) > 1):
            cells = (row[0] if is_list(row) and len(row) == 1 else row for row in rows)
            return cls(tuple(dict.fromkeys(parse_cell(cell, column) for cell in cells)))
        values_by_input: dict[Row, dict[Any, None]] = {}
        row_columns = [*(other for other in columns if other.bound), structs.replace(column, bound=False)]
        for inputs, (value,) in parse_known_answers(row_columns, rows):
            values_by_input.setdefault(inputs, {})[value] = None
        return cls(by_input={inputs: tuple(values) for inputs, values in values_by_input.items()})

    def get_values(self, inputs: Row) -> tuple[Any, ...]:
        return self.by_input.get(inputs, self.shared)

    def get_all_values(self) -> set[Any]:
        return set(self.shared).union(*self.by_input.values())


def get_output_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the free columns. For a yes/no predicate, which has none, return a `bool` column for its verdict."""
    return [column for column in columns if not column.bound] or [_VERDICT_COLUMN]


def parse_known_answers(columns: Sequence[Column], rows: Iterable[Any]) -> list[KnownAnswer]:
    """Raise `ValueError` unless each of `rows` matches `columns`, the declared columns of a predicate.

    A row of a yes/no predicate may end with its verdict, which is true by default.
    """
    has_verdict = all(column.bound for column in columns)
    all_columns = [*columns, _VERDICT_COLUMN] if has_verdict else columns
    is_bound, is_free = ([bool(column.bound) == flag for column in all_columns] for flag in (True, False))
    answers = []
    for row in rows:
        cells = list(row) if is_list(row) else [row]
        cells += [True] * (has_verdict and len(cells) == len(columns))
        if len(cells) != len(all_columns):
            names = ", ".join(f"{column.name}: {column.type}" for column in all_columns)
            raise ValueError(f"expected the columns ({names}), got the row ({describe_values(cells)})")
        try:
            values = list(map(parse_cell, cells, all_columns))
        except ValueError as error:
            raise ValueError(f"in the row ({describe_values(cells)}), {error}") from None
        answers.append((tuple(compress(values, is_bound)), tuple(compress(values, is_free))))
    return answers


def check_choice(inputs: Row, value: Any, choices: Container[Any]) -> None:
    """Raise `ValueError` if `value`, the answer to `inputs`, is not among `choices`, unless there are none."""
    if choices and value not in choices:
        raise ValueError(f"the answer {value!r} to ({describe_values(inputs)}) is not among the choices")


def parse_cell(cell: Any, column: Column) -> Any:
    """Convert `cell` to a constant of `column`, which may hold images, or raise `ValueError`."""
    if column.type is Type.TENSOR and not isinstance(cell, Tensor):
        raise ValueError(f"expected a Tensor for the column `{column.name}`, got {describe_values([cell])}")
    is_parsed = column.type is Type.TENSOR or (column.type is Type.STRING and isinstance(cell, str))
    return cell if is_parsed else parse_column_constant(cell, column)
