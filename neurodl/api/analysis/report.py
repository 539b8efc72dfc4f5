"""`AnalysisReport`, the base class of the results of all analyses, and their shared formatting."""

import base64
import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurodl.api.data.relation import Relation
from neurodl.api.jobs.job import Job
from neurodl.api.jobs.output_files import check_conflicts, expand_path
from neurodl.columns.table import Table
from neurodl.errors import UsageError
from neurodl.foreign.attribute import Column
from neurodl.foreign.nulls import get_nullable_indices, get_stored_types, restore_nulls
from neurodl.io.write import get_format_name
from neurodl.io.write.atomic_files import get_write_error, open_output
from neurodl.io.write.cells import format_for_display
from neurodl.io.write.display import get_probability_bounds
from neurodl.values.dictionary import ValueDictionary
from neurodl.values.escapes import escape_controls
from neurodl.values.types import FLOATS, INTEGERS, Type

type Row = tuple[Any, ...]


class AnalysisReport:
    """A subclass defines `to_dict`, and a method `_render_NAME` for each of its `formats` other than `json`."""

    formats: tuple[str, ...] = ("table", "json")

    def __init__(self, jobs: Sequence[Job], input_paths: Sequence[str | os.PathLike[str]] = ()) -> None:
        self._jobs, self._input_paths = jobs, input_paths

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the `json` format."""
        raise NotImplementedError

    def render(self, format: str = "table") -> str:
        """Return the text that the command line prints with `--format format`."""
        return getattr(self, f"_render_{self.check_format(format)}")()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to `path`, in the format of its extension."""
        text, target = self.render(self.check_path(path)), expand_path(path)
        for job in self._jobs:
            check_conflicts(job, [target])
        if target.exists() and any(os.path.exists(other) and target.samefile(other) for other in self._input_paths):
            raise UsageError(f"cannot write {os.fspath(path)!r}: it is also an input, as a ground truth")
        with open_output(target) as stream:
            stream.write(text.encode(errors="backslashreplace"))

    @classmethod
    def check_format(cls, format: str) -> str:
        if (name := "table" if format == "text" else format) not in cls.formats:
            raise UsageError(f"this report has no format {format!r}; choose from {', '.join(cls.formats)}")
        return name

    @classmethod
    def check_path(cls, path: str | os.PathLike[str]) -> str:
        """Return the format of the output `path`, or raise `UsageError` if it cannot be written."""
        name = os.fspath(path)
        if reason := get_write_error(expand_path(path)):
            raise UsageError(f"cannot write {name!r}: {reason}")
        if (format_ := get_format_name(name)) not in (*cls.formats, "text"):
            extensions = ", ".join(f".{format_}".replace("table", "txt") for format_ in cls.formats)
            raise UsageError(f"cannot write {name!r}: use one of the extensions {extensions}")
        return cls.check_format(str(format_))

    def _render_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"

    def __repr__(self) -> str:
        return self.render().rstrip("\n")


def decode_rows(table: Table, columns: Sequence[Column], dictionary: ValueDictionary) -> list[Row]:
    """Return the rows of `table` as tuples of constants, with None for a null."""
    values = list(map(dictionary.decode_constants, table.columns, get_stored_types(columns)))
    rows, nullable_indices = (
        list(zip(*values, strict=True)) if values else [()] * table.size,
        get_nullable_indices(columns),
    )
    return [restore_nulls(row, nullable_indices) for row in rows] if nullable_indices else rows


def get_row_probabilities(relation: Relation) -> dict[Row, float]:
    """Map each row of constants to its probability, which is the midpoint of an interval, in the relation's order."""
    probabilities = [1.0] * len(relation)
    if relation.shows_probabilities:
        probabilities = np.mean(get_probability_bounds(relation, slice(None)), axis=0).tolist()
    return dict(zip(decode_rows(relation.table, relation.schema, relation.dictionary), probabilities, strict=True))


def format_cell(constant: Any, column: Column) -> str:
    """Return the text of `constant` as a CSV file has it."""
    name = next((name for name, value in column.members if value == constant), None)
    return name or ("" if constant is None else format_for_display(constant, column.type))


def to_json_row(row: Row, columns: Sequence[Column]) -> list[Any]:
    def to_json_value(constant: Any, type_: Type) -> Any:
        is_native = constant is None or type_ in INTEGERS or type_ is Type.BOOL
        return (
            constant
            if is_native or (type_ in FLOATS and math.isfinite(constant))
            else format_for_display(constant, type_)
        )

    return list(map(to_json_value, row, (column.type for column in columns)))


def shorten_text(text: str, max_length: int = 200) -> str:
    """Return `text` on one line of a terminal."""
    return escape_controls(text if len(text) <= max_length else text[: max_length - 1] + "…")


def render_page(name: str, job: Job, subject: str, script: str = "", **context: Any) -> str:
    from markupsafe import Markup

    from neurodl.io.write.html.templating import render_template

    title = job.settings.title or (
        subject if job.source.name.startswith("<") else f"{subject} of {Path(job.source.name).name}"
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return str(render_template(name, __package__, title=title, script=Markup(script), script_digest=digest, **context))
