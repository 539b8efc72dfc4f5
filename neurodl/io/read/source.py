"""`FileSource`, the input that `@file`, `@files` or `--input` names: one file, a directory or a glob pattern."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from neurodl.columns.table import Table, concatenate_tables
from neurodl.errors import DataError
from neurodl.foreign.rows import InputRows
from neurodl.io.read.content import STDIN, FileContent
from neurodl.io.read.directories import build_file_matcher, find_files, get_status
from neurodl.io.read.documents.extraction import DOCUMENT_EXTENSIONS
from neurodl.io.read.listing import is_image, is_listed, list_files
from neurodl.io.read.snapshots import DatabaseSnapshots
from neurodl.io.read.table_files import EncodedFile, encode_grid, infer_column_types, is_table_file, read_grid
from neurodl.io.read.tabular.cells import encode_objects
from neurodl.io.read.tabular.grid import CellGrid
from neurodl.io.read.tabular.headers import ReadSpec
from neurodl.io.read.tabular.partitions import read_partitioned_grid
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.runtime.policy import AccessPolicy
from neurodl.values.python import ValueConversionError
from neurodl.values.types import Type

# The valid rows, and the (location, reason) pair of each invalid row.
type _ReadResult = tuple[InputRows, list[tuple[str, str]]]


def _create_result_cache(execution: Execution) -> dict[FileSource, _ReadResult]:
    """An execution service that lets one read serve both `read_rows` and `read_failures`."""
    return {}


class FileSource:
    """If `name` comes from a program, it is looked up in `base_directory` first, and `policy` restricts it."""

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        raw_csv: bool,
        base_directory: Path | None = None,
        policy: AccessPolicy | None = None,
    ) -> None:
        if policy:
            policy.require_file_access(name)
        self._policy = policy
        self.name, self.options, self._raw_csv, self._base_directory = name, options, raw_csv, base_directory
        self._matchers: dict[tuple[Type, ...], Callable[[Path], bool]] = {}
        self._contents: dict[Path, FileContent] = {}

    def find_paths(self) -> list[Path]:
        """Return the files that `name` matches now, without using the cached search."""
        try:
            return FileSource(self.name, self.options, self._raw_csv, self._base_directory, self._policy)._paths
        except DataError, OSError:
            return []

    def would_read(self, relation: TypedRelation, path: Path) -> bool:
        """Return whether `path` is one of the source's files, or would be once it is written."""
        with self._translate_os_errors():
            if relation.types not in self._matchers:
                self._matchers[relation.types] = self._build_matcher(relation)
            return self._matchers[relation.types](Path(os.path.realpath(path)))

    def _build_matcher(self, relation: TypedRelation) -> Callable[[Path], bool]:
        try:
            paths, is_listing = self._paths, self._is_listing(relation)
            directories = self._search_directories[: self._search_directories.index(self._search_result[0]) + 1]
        except DataError, OSError:
            paths, is_listing, directories = [], "listing" in self.options, self._search_directories

        def is_read(path: Path) -> bool:
            return not is_listing or is_listed(path, relation.types, self.name)

        if self.name == STDIN:
            paths, directories = [Path("/dev/stdin")], []
        file_ids = set(map(_get_file_id, filter(is_read, paths))) - {None}
        matchers = [build_file_matcher(directory, os.path.expanduser(self.name)) for directory in directories]
        return lambda path: (
            _get_file_id(path) in file_ids or (is_read(path) and any(is_match(path) for is_match in matchers))
        )

    def get_type_hints(self, relation: TypedRelation, execution: Execution) -> list[Type | None]:
        width = len(relation.columns)
        with self._translate_os_errors():
            if self._is_listing(relation):
                last_type = Type.TENSOR if any(map(is_image, self._paths)) and width > 1 else Type.STRING
                return [last_type if index == width - 1 else Type.STRING for index in range(width)]
            text_columns = tuple(structs.replace(column, type=Type.STRING, members=()) for column in relation.columns)
            spec = self._build_spec(self._paths[0], structs.replace(relation, columns=text_columns), execution)
            spec = structs.replace(spec, options=spec.options | {"infer_types": True})
            with execution.service(DatabaseSnapshots).share_connection():
                hints = infer_column_types(self._read_grid(self._paths[0], spec, execution), spec)
        return [*[None] * (width - len(hints)), *hints]

    def read_rows(self, relation: TypedRelation, execution: Execution) -> InputRows:
        return self._read_source(relation, execution)[0]

    def read_failures(self, relation: TypedRelation, execution: Execution) -> list[tuple[str, str]]:
        """Return the location and the reason of each row that `on_error` rejects."""
        return self._read_source(relation, execution)[1]

    def _read_source(self, relation: TypedRelation, execution: Execution) -> _ReadResult:
        cache = execution.service(_create_result_cache)
        if self in cache:
            return cache[self]
        with self._translate_os_errors(), execution.progress.track_task(f"Reading {self.name}"):
            if is_listing := self._is_listing(relation):
                path_by_name = {self._get_declared_path(path).as_posix(): path for path in self._paths}
                result = list_files(path_by_name, relation, self.name, self.options, execution)
            else:
                result = self._read_tables(relation, execution)
        if is_listing or "on_error" in self.options:
            cache[self] = result
        if count := len(result[1]):
            execution.progress.warn_once(
                f"{self.name}: invalid rows recorded in `{self.options['on_error']}`: {count:,}"
            )
        return result

    def _read_tables(self, relation: TypedRelation, execution: Execution) -> _ReadResult:
        tables, failures, row_count, has_row_numbers = [], [], 0, self.options.get("row_number")
        for path in self._path_by_real_path.values():
            file = self._read_file(path, relation, execution)
            columns = file.table.columns
            if has_row_numbers:
                try:
                    numbers = encode_objects(execution.dictionary, file.row_indices + row_count + 1, relation.types[0])
                except ValueConversionError as error:
                    raise DataError(f"{self.name}: the row number {error}") from None
                columns = [numbers, *columns]
            tables.append(Table(columns, file.table.size, file.table.tags))
            failures += file.failures
            row_count += file.row_count
        if any(table.tags is not None for table in tables):
            tables = [Table(t.columns, t.size, np.full(t.size, np.nan) if t.tags is None else t.tags) for t in tables]
        table = concatenate_tables(tables)
        origin = self._get_content(path).origin if len(tables) == 1 else self.name
        return InputRows(table.columns, table.size, origin, table.tags, are_records=not has_row_numbers), failures

    def _read_file(self, path: Path, relation: TypedRelation, execution: Execution) -> EncodedFile:
        """Read one file. If it is a database, also read the execution's other tables from it in one transaction."""
        snapshots = execution.service(DatabaseSnapshots)
        if (self, path) not in snapshots.results:
            with snapshots.share_connection():
                result = self._encode_file(path, relation, execution)
                if snapshots.connection is None:
                    return result
                snapshots.results[self, path] = result
                real_path = _get_real_path(path)
                for source, source_relation in snapshots.get_planned_inputs().items():
                    source._prefetch_table(real_path, source_relation, execution)
        if isinstance(result := snapshots.results[self, path], DataError):
            raise result
        return result

    def _prefetch_table(self, real_path: str, relation: TypedRelation, execution: Execution) -> None:
        """Read `relation` from an open database. An error is stored, as the execution may never need `relation`."""
        results = execution.service(DatabaseSnapshots).results
        try:
            path = self._path_by_real_path.get(real_path)
        except DataError, OSError:
            return
        if path and (self, path) not in results and not self._is_listing(relation):
            try:
                results[self, path] = self._encode_file(path, relation, execution)
            except DataError as error:
                results[self, path] = error

    def _encode_file(self, path: Path, relation: TypedRelation, execution: Execution) -> EncodedFile:
        spec = self._build_spec(path, relation, execution)
        grid = self._read_grid(path, spec, execution)
        return encode_grid(grid, spec, self._get_content(path), self._raw_csv, execution)

    def _read_grid(self, path: Path, spec: ReadSpec, execution: Execution) -> CellGrid:
        read_file = partial(read_grid, self._get_content(path), execution=execution)
        return read_partitioned_grid(read_file, self._get_declared_path(path), spec)

    def _build_spec(self, path: Path, relation: TypedRelation, execution: Execution) -> ReadSpec:
        columns, origin = relation.columns[self.options.get("row_number", False) :], self._get_content(path).origin
        return ReadSpec(relation.name, columns, self.options, origin, execution.progress.warn_once)

    def _get_content(self, path: Path) -> FileContent:
        if path not in self._contents:
            self._contents[path] = FileContent.from_path(path)
        return self._contents[path]

    def _is_listing(self, relation: TypedRelation) -> bool:
        """Whether the relation gets one row per file, instead of the rows that the files contain."""
        paths = self._paths
        if self.options.get("listing"):
            return True
        if "format" in self.options or all(is_table_file(path.name) for path in paths):
            return False
        if any(is_image(path) or path.suffix.lower() in (".pdf", ".docx") for path in paths):
            return True
        is_collection = len(paths) > 1 or Path(self.name).name != paths[0].name
        is_text = set(relation.types) == {Type.STRING} or len(relation.untyped_columns) == len(relation.columns)
        has_listing_width = len(relation.columns) == 1 or (
            len(relation.columns) == 2 and any(path.suffix.lower() in DOCUMENT_EXTENSIONS for path in paths)
        )
        return is_collection and (Type.TENSOR in relation.types or (is_text and has_listing_width))

    @property
    def _search_directories(self) -> list[Path]:
        return [Path()] if self._base_directory is None else [self._base_directory, Path()]

    def _get_declared_path(self, path: Path) -> Path:
        """Return `path` as the program would write it, which does not depend on the working directory."""
        return path if os.path.isabs(os.path.expanduser(self.name)) else path.relative_to(self._search_result[0])

    @property
    def _paths(self) -> list[Path]:
        return self._search_result[1]

    @cached_property
    def _path_by_real_path(self) -> dict[str, Path]:
        """The first path of each distinct file: a symbolic link must not repeat a table's rows."""
        paths: dict[str, Path] = {}
        for path in self._paths:
            paths.setdefault(_get_real_path(path), path)
        return paths

    @cached_property
    def _search_result(self) -> tuple[Path, list[Path]]:
        """The search directory in which `name` has matches, and the matching files."""
        if self.name == STDIN:
            return Path(), [Path(STDIN)]
        policy, name = self._policy, os.path.expanduser(self.name)
        for directory in self._search_directories if name else ():
            if paths := find_files(directory, name):
                return directory, list(map(policy.check_readable, paths)) if policy else paths
            if get_status(directory / name):
                raise DataError(f"the directory {self.name!r} has no files")
        locations = "" if self._base_directory is None else " beside the program or in the working directory"
        raise DataError(f"cannot find {self.name!r}{locations}")

    @contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DataError(f"cannot read {str(error.filename or self.name)!r}: {error.strerror or error}") from None


def _get_real_path(path: Path) -> str:
    return os.path.normcase(os.path.realpath(path))


def _get_file_id(path: Path) -> tuple[int, int] | None:
    return (status.st_dev, status.st_ino) if (status := get_status(path)) else None
