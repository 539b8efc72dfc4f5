"""The SQLite and DuckDB readers. They open a file read-only, and build SQL only from names in its catalog."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from neurodl.errors import DataError
from neurodl.io.read.content import FileContent
from neurodl.io.read.snapshots import DatabaseSnapshots
from neurodl.io.read.tabular.cells import CellColumn
from neurodl.io.read.tabular.grid import CellGrid, transpose_rows
from neurodl.io.read.tabular.headers import ReadSpec, choose_table, find_name, select_columns
from neurodl.runtime.execution import Execution
from neurodl.runtime.filesystem.change_detection import read_stamp

_BATCH_ROWS = 10_000
# Without these settings, a view in the file could read other files or fetch a URL.
_DUCKDB_SANDBOX_CONFIG = dict.fromkeys(
    ("enable_external_access", "autoinstall_known_extensions", "autoload_known_extensions"), False
)
_SQLITE_TABLES = "select 'main', name from sqlite_master where type in ('table', 'view') and name not glob 'sqlite_*'"
_DUCKDB_TABLES = "select table_schema, table_name from information_schema.tables order by all"
# DuckDB's export to Arrow changes the values of these types, or exposes their internal bytes.
_DUCKDB_LOSSY_TYPE = r"\b(UHUGEINT|BIGNUM|VARINT|BIT|VARIANT|GEOMETRY|TIME_NS|TIME WITH TIME ZONE)\b"
_DUCKDB_INTEGER_TYPES = ("UHUGEINT", "BIGNUM", "VARINT")


def read_sqlite(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    import sqlite3

    try:
        connection = execution.service(DatabaseSnapshots).get_connection(partial(_begin_sqlite_transaction, content))
        grid, table, columns = _select_columns(connection, _SQLITE_TABLES, spec)
        rows, cursor = [], connection.execute(f"select {', '.join(columns) or 1} from {table}")
        while batch := cursor.fetchmany(_BATCH_ROWS):
            execution.check_limits(f"reading {content.origin}")
            rows += batch
    except sqlite3.Error as error:
        raise DataError(f"cannot read {content.origin} as an SQLite database: {error}") from None
    grid.columns, grid.row_count = transpose_rows(rows, range(len(columns))), len(rows)
    return grid


@contextmanager
def _begin_sqlite_transaction(content: FileContent) -> Iterator[Any]:
    import sqlite3

    from neurodl.runtime.filesystem.sqlite import build_sqlite_uri, connect_without_writing

    with _get_database_path(content) as path:
        with closing(sqlite3.connect(f"{build_sqlite_uri(path)}?mode=ro", uri=True)) as connection:
            try:
                connection.execute("begin").execute(_SQLITE_TABLES).fetchall()
            except sqlite3.OperationalError as error:
                # These mean that the `-wal` or `-shm` file cannot be created.
                if error.sqlite_errorcode not in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY_DIRECTORY):
                    raise
            else:
                yield connection
                return
        initial_stamp = read_stamp(path)
        with closing(connect_without_writing(path)) as connection:
            connection.execute("begin")
            yield connection
        if read_stamp(path) != initial_stamp:
            raise DataError(
                f"{content.origin} changed while it was being read, and cannot be locked in a read-only directory"
            )


def read_duckdb(content: FileContent, spec: ReadSpec, execution: Execution) -> CellGrid:
    try:
        import duckdb
    except ImportError:
        raise DataError(f"reading {content.origin} needs DuckDB: `pip install 'neurodl[duckdb]'`") from None
    from neurodl.io.read.tabular.arrow import convert_arrow_column

    try:
        connection = execution.service(DatabaseSnapshots).get_connection(partial(_open_duckdb, content))
        grid, table_name, columns = _select_columns(connection, _DUCKDB_TABLES, spec)
        exported = export_duckdb_columns(connection.sql(f"select {', '.join(columns) or 1} from {table_name}"))
    except duckdb.Error as error:
        raise DataError(f"cannot read {content.origin} as a DuckDB database: {error}") from None
    grid.columns = [
        CellColumn(column) if isinstance(column, list) else convert_arrow_column(column)
        for column in exported[: len(columns)]
    ]
    grid.row_count = len(exported[0])
    return grid


def export_duckdb_columns(relation: Any) -> list[Any]:
    """Return each column of a DuckDB relation as an Arrow array, or as a list of integers that Arrow cannot hold."""
    type_names = list(map(str, relation.types))
    expressions = [
        f"#{position}::varchar" if re.search(_DUCKDB_LOSSY_TYPE, type_name) else f"#{position}"
        for position, type_name in enumerate(type_names, start=1)
    ]
    table = relation.project(", ".join(expressions)).to_arrow_table()
    return [
        [text and int(text) for text in column.to_pylist()] if type_name in _DUCKDB_INTEGER_TYPES else column
        for column, type_name in zip(table.columns, type_names, strict=True)
    ]


@contextmanager
def _open_duckdb(content: FileContent) -> Iterator[Any]:
    """A read-only connection locks out writers, so it needs no explicit transaction."""
    import duckdb

    with (
        _get_database_path(content) as path,
        duckdb.connect(path, read_only=True, config=dict(_DUCKDB_SANDBOX_CONFIG)) as connection,
    ):
        yield connection


@contextmanager
def _get_database_path(content: FileContent) -> Iterator[Path]:
    """A database that was decompressed or piped is copied to a temporary file."""
    if content.data is None:
        yield content.path.resolve()
        return
    from tempfile import TemporaryDirectory

    with TemporaryDirectory() as directory:
        (path := Path(directory, "input.db")).write_bytes(content.data)
        yield path


def _select_columns(connection: Any, tables_query: str, spec: ReadSpec) -> tuple[CellGrid, str, list[str]]:
    """Return an empty grid, and the SQL identifiers of its table and columns, all taken from the catalog."""
    tables = connection.execute(tables_query).fetchall()
    table = ".".join(map(_quote_identifier, _choose_qualified_table(tables, spec)))
    header = [column[0] for column in connection.execute(f"select * from {table} limit 0").description]
    selection = select_columns(header, len(header), spec)
    grid = CellGrid(selection=selection, columns=[], row_count=0, header=header)
    return grid, table, [_quote_identifier(header[index]) for index in selection.all_indices]


def _choose_qualified_table(tables: list[tuple[str, str]], spec: ReadSpec) -> tuple[str, str]:
    """Choose among (schema, table) pairs. A name needs no schema if it is in `main` or is unique."""
    display_names = [table if schema == "main" else f"{schema}.{table}" for schema, table in tables]
    for names in (display_names, list(map(".".join, tables)), [table for _, table in tables]):
        if len(indices := find_name(names, spec.options.get("table", spec.relation_name))) == 1:
            return tables[indices[0]]
    return tables[display_names.index(choose_table(display_names, "table", spec))]


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
