"""Header detection, and the selection of the file columns that a relation reads, by name or by position.

The heuristics raise an error when a row could be either a header or data, so that no row is silently misread.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from neurodl.errors import DataError
from neurodl.foreign.attribute import Column
from neurodl.io.read.tabular.cell_parsing import parse_cell
from neurodl.io.read.tabular.cells import CellColumn, find_nulls
from neurodl.io.write.output import get_default_heading
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import TEXTS

# The header must be among this many leading rows.
MAX_HEADER_ROW = 50


class ReadSpec(Struct, frozen=True):
    """What to read from one file: a relation's `columns`, without a row-number column, and its `@file` options."""

    relation_name: str
    columns: tuple[Column, ...]
    options: dict[str, Any]
    # The file's name in messages.
    origin: str
    warn: Callable[[str], None]

    @property
    def has_explicit_names(self) -> bool:
        """Whether `keys` or `fields` lists the names, in which case the header must have all of them."""
        return "keys" in self.options or "fields" in self.options

    @property
    def names(self) -> list[str]:
        if self.has_explicit_names:
            return [*self.options.get("keys", ()), *self.options.get("fields", ())]
        return [column.name or get_default_heading(index) for index, column in enumerate(self.columns)]

    @property
    def width(self) -> int:
        """The number of cells in a row that is read by position."""
        return len(self.columns) + self.options.get("has_probability", False)


class ColumnSelection(Struct, frozen=True):
    """The indices of the file columns that hold the relation's values and, if there is one, its tag."""

    value_indices: list[int]
    tag_index: int | None = None
    is_by_name: bool = False

    @property
    def all_indices(self) -> list[int]:
        return self.value_indices if self.tag_index is None else [*self.value_indices, self.tag_index]


def get_used_width(row: Sequence[str]) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def find_name(header: Sequence[str], name: str) -> list[int]:
    """Return the indices of the headings that equal `name`, else of those that equal it after `normalize_name`."""
    exact_indices = [index for index, heading in enumerate(header) if heading == name]
    key = normalize_name(name)
    return exact_indices or [index for index, heading in enumerate(header) if key and normalize_name(heading) == key]


def normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name[:200].casefold()))


def _is_distinctive(names: Sequence[str]) -> bool:
    """Whether a row of data is unlikely to equal `names`, unlike `word` in a word list or the edge `a,b`."""
    return len(names) > 1 and any(len(name.strip()) > 1 for name in names)


def _contains_name(text: str, name: str) -> bool:
    """Whether consecutive words of `text` form `name` or its plural, as in `E-mail address` for `email`."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text[:200]).casefold())
    key = normalize_name(name)
    phrases = {"".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)}
    return len(key) > 1 and not phrases.isdisjoint((key, f"{key}s"))


def find_header(rows: Sequence[Sequence[str]], spec: ReadSpec) -> int | None:
    """Return the index of the best candidate for a header among a file's first `rows`."""
    header_option, names = spec.options.get("header"), spec.names
    cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
    nonempty_indices = [index for index, count in enumerate(cell_counts) if count]
    if not nonempty_indices or header_option is False:
        return None
    if type(header_option) is int:
        return min(header_option, len(rows)) - 1
    best_index, best_match_count, title_width = None, 0, 0
    for index in nonempty_indices:
        match_count = sum(bool(find_name(rows[index], name)) for name in names)
        has_all_names = match_count == len(names) and (_is_distinctive(names) or not cell_counts[index - 1])
        if match_count > best_match_count and (has_all_names or title_width < cell_counts[index]):
            best_index, best_match_count = index, match_count
        if best_match_count == len(names):
            break
        if not _is_comment(rows[index]):
            title_width = max(title_width, cell_counts[index])
    first_row = rows[nonempty_indices[0]]
    if best_index is None and _has_tag_headings(first_row[spec.width : get_used_width(first_row)]):
        return nonempty_indices[0]
    if best_index is None and (spec.has_explicit_names or header_option):
        # A comment as wide as the table is its header, as NumPy writes it.
        table_width = max((len(row) for row in rows if row and not _is_comment(row)), default=0)
        candidates = (
            index for index in nonempty_indices if not _is_comment(rows[index]) or len(rows[index]) == table_width
        )
        return next(candidates, nonempty_indices[0])
    return best_index


def _has_tag_headings(headings: Sequence[str]) -> bool:
    """Whether `headings` are those that neurodl writes after the columns of an uncertain relation."""
    return sorted(headings) in (["probability"], ["lower", "probability", "upper"])


def _is_comment(row: Sequence[str]) -> bool:
    return re.match(r"#+[ \t]+\S", row[0]) is not None


def choose_header(rows: Sequence[Sequence[str]], spec: ReadSpec) -> int | None:
    """Return the index of the header in `rows`, or None. Raises DataError if the choice is ambiguous."""
    header_index, header_option = find_header(rows, spec), spec.options.get("header")
    if type(header_option) is int and 0 < len(rows) < header_option:
        raise DataError(f"{spec.origin} has fewer rows than `header = {header_option}` requires")
    if header_index is None:
        cell_counts = [sum(bool(cell.strip()) for cell in row) for row in rows]
        if header_option is None and any(cell_counts):
            # Narrower rows above the widest may be a title.
            _check_similar_header(rows[cell_counts.index(max(cell_counts)) :], spec)
        return None
    title_rows = [row for row in rows[:header_index] if get_used_width(row)]
    if not title_rows or type(header_option) is int:
        return header_index
    header = rows[header_index]
    if not spec.has_explicit_names and any(_fits_columns(row, header, spec) for row in title_rows):
        # Several single words are a list, and not a title.
        if len(title_rows) > 1 and all(len(" ".join(row).split()) == 1 for row in title_rows):
            spec.warn(f"{spec.origin}: row {header_index + 1} equals the name of the column, and was read as data")
            return rows.index(title_rows[0]) if header_option else None
        raise DataError(
            f"{spec.origin} is ambiguous: row {header_index + 1} has the column names of `{spec.relation_name}`, but "
            f"the rows above it may be data. Set the `@file` option `header = {header_index + 1}` to skip "
            "them as a title, or `header = false` to read every row as data"
        )
    spec.warn(f"{spec.origin}: skipped the rows above row {header_index + 1} as a title")
    return header_index


def _fits_columns(row: Sequence[str], header: Sequence[str], spec: ReadSpec) -> bool:
    """Whether `row` would be valid data under `header`."""
    if _is_comment(row) or get_used_width(row) != get_used_width(header):
        return False
    try:
        for name, column in zip(spec.names, spec.columns, strict=True):
            for index in find_name(header, name):
                # A cell that starts with a digit may be valid under the file's own number or date format.
                is_null = column.nullable and find_nulls(CellColumn([row[index]]), column)[0]
                if not (is_null or row[index][:1].isdigit()):
                    parse_cell(row[index], column)
    except ValueError:
        return False
    return True


def _check_similar_header(rows: Sequence[Sequence[str]], spec: ReadSpec) -> None:
    """Raise DataError if the first of `rows` is a header whose headings only resemble the column names."""
    headings = rows[0][: get_used_width(rows[0])]
    # Numbers, addresses and sentences are data, as is a lone phrase in lower case.
    heading_pattern = r"(?=.*[^\W\d])(?:\s*+[\w()/#%'-]++){1,4}\W*|\s*"
    if not all(len(heading) < 60 and re.fullmatch(heading_pattern, heading) for heading in headings):
        return
    if len(headings) == 1 and headings[0].islower() and " " in headings[0].strip():
        return
    names = [column.name for column in spec.columns if column.name]
    are_abbreviated = len(headings) > 1 and all(
        any(_contains_name(name, heading) for name in names) for heading in headings
    )
    for index, heading in enumerate(headings):
        for name in names:
            is_similar = _contains_name(heading, name) or (are_abbreviated and _contains_name(name, heading))
            # A compound such as `Username` or `emailaddress`. In a single column it is likelier to be data.
            key, compound = normalize_name(name), normalize_name(heading)
            if len(headings) > 1 and len(key) > 3 and (compound.startswith(key) or compound.endswith(key)):
                is_similar |= compound.isalpha() and not any(
                    key in normalize_name(cell) for row in rows[1:] for cell in row[index : index + 1]
                )
            # In `user 1`, `user 2` the name is part of the data.
            other_cells = (row[index] for row in rows[1:] if index < len(row) and row[index] != heading)
            if is_similar and not any(_contains_name(cell, name) for cell in other_cells):
                raise DataError(
                    f"{spec.origin}: a row may be a header, as {heading!r} resembles the column name "
                    f"`{name}`; it is {_format_header(headings)}. List the headings to read with the `@file` "
                    "option `fields = [...]`, or set `header = true` to skip the row and read by position, "
                    "or `header = false` to read it as data"
                )


def is_repeated_header(
    row: Sequence[str], row_number: int, header: Sequence[str], sample_rows: Iterable[Sequence[str]], spec: ReadSpec
) -> bool:
    """Whether `row` repeats `header`, as in concatenated exports. Raises DataError if it reorders the columns."""
    row_names, names = ([normalize_name(cell) for cell in cells[: get_used_width(cells)]] for cells in (row, header))
    if not any(names) or sorted(row_names) != sorted(names):
        return False
    is_ambiguous = not _is_distinctive(names) and all(column.type in TEXTS for column in spec.columns)
    if is_ambiguous and _resembles_data(row, header, sample_rows):
        if row_names == names:
            spec.warn(f"{spec.origin}, row {row_number} equals the header, and was read as data")
        return False
    if row_names != names:
        raise DataError(
            f"{spec.origin}, row {row_number}: the header is repeated with its columns in another order; split the file"
        )
    return True


def _resembles_data(row: Sequence[str], header: Sequence[str], sample_rows: Iterable[Sequence[str]]) -> bool:
    """Whether a data row has the Unicode categories of `row`, as `red` has those of `word`, and `Ann` has not."""

    def get_categories(cells: Sequence[str]) -> set[str]:
        return set(map(unicodedata.category, "".join(cells))) - {"Zs"}

    data_rows = (other for other in sample_rows if get_used_width(other) and other != row and other != header)
    categories = set(map(frozenset, map(get_categories, data_rows)))
    return not categories or get_categories(row) in categories


def _format_header(header: Sequence[str]) -> str:
    return ", ".join(map(repr, header[:30]))


def select_columns(header: Sequence[str] | None, width: int, spec: ReadSpec) -> ColumnSelection:
    """Select from a table of `width` columns: by name if `header` has all the names, else by position."""
    options, names = spec.options, spec.names
    # When neurodl writes a column that is named like the tag column, it appends the column's number.
    names = [
        f"{name}_{number}" if name == "probability" and f"{name}_{number}" in (header or ()) else name
        for number, name in enumerate(names, start=1)
    ]
    has_probability = options.get("has_probability")
    matches = [find_name(header or (), name) for name in names]
    if header is not None and all(matches) and (names or spec.has_explicit_names):
        for name, indices in zip(names, matches, strict=True):
            if len(indices) > 1:
                raise DataError(f"{spec.origin}: the header has {len(indices)} columns that match `{name}`")
        return _select_by_name([indices[0] for indices in matches], header, spec)

    missing_names = ", ".join(f"`{name}`" for name, indices in zip(names, matches, strict=True) if not indices)
    header_text = _format_header(header or [])
    if spec.has_explicit_names:
        raise DataError(f"{spec.origin} has no column {missing_names}; its header is {header_text or 'missing'}")
    is_in_order = all(indices in ([], [index]) for index, indices in enumerate(matches, start=bool(has_probability)))
    allows_positional = options.get("header") or not all(column.name for column in spec.columns)
    if any(matches) and not (allows_positional and is_in_order and width == spec.width):
        raise DataError(
            f"{spec.origin}: the header has only some of the columns of `{spec.relation_name}`, and lacks "
            f"{missing_names}; it is {header_text}. Name the columns to read with the `@file` option `fields = [...]`, "
            "or set `header = false` if this row is data"
        )
    if header is not None and not options.get("header"):
        _check_column_order(header[bool(has_probability) :], spec)
    if header is not None and has_probability is None and _has_tag_headings(header[spec.width : width]):
        return ColumnSelection(list(range(spec.width)), header.index("probability", spec.width))
    if header is not None and width != spec.width:
        raise DataError(
            f"{spec.origin} has {width} columns, {header_text}, but `{spec.relation_name}` needs {spec.width}. "
            "Give its columns the names that they have in the file, or list those with the `@file` option `fields`"
        )
    return ColumnSelection(list(range(bool(has_probability), spec.width)), 0 if has_probability else None)


def _check_column_order(header: Sequence[str], spec: ReadSpec) -> None:
    """Raise DataError if the headings suggest that reading by position would swap columns."""
    for column_index, name in enumerate(spec.names):
        indices = [index for index, heading in enumerate(header) if _contains_name(heading, name)]
        if indices and column_index not in indices:
            raise DataError(
                f"{spec.origin} has no column `{name}`, and {header[indices[0]]!r} is at another position; its "
                f"columns are {_format_header(header)}. List those to read with the `@file` option `fields = [...]`"
            )


def _select_by_name(value_indices: list[int], header: Sequence[str], spec: ReadSpec) -> ColumnSelection:
    has_probability = spec.options.get("has_probability")
    other_indices = [index for index in range(get_used_width(header)) if index not in value_indices]
    tag_index = None
    if has_probability:
        tag_index = next((index for index in find_name(header, "probability") if index in other_indices), 0)
    elif (
        has_probability is None
        and not spec.has_explicit_names
        and _has_tag_headings([header[index] for index in other_indices])
    ):
        tag_index = next(index for index in other_indices if header[index] == "probability")
    if "keys" in spec.options and "fields" not in spec.options:
        value_indices += [index for index in other_indices if index != tag_index]
    return ColumnSelection(value_indices, tag_index, is_by_name=True)


def choose_table(names: Sequence[str], option: str, spec: ReadSpec) -> str:
    """Return the sheet or table that `option` names, else the one with the relation's name, else the only one."""
    name = spec.options.get(option)
    if len(indices := find_name(names, name or spec.relation_name)) == 1:
        return names[indices[0]]
    if name:
        raise DataError(f"{spec.origin} has no {option} {name!r}; {suggest_name(name, names)}")
    if len(names) != 1:
        choices = f"the {option}s {', '.join(map(repr, names))}: name one with the `@file` option `{option}`"
        raise DataError(f"{spec.origin} has {choices if names else 'no ' + option}")
    return names[0]
