"""Writing results: the registry of output formats, and the options that all writers share."""

import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import PurePath
from typing import TYPE_CHECKING, BinaryIO

from msgspec import Struct

if TYPE_CHECKING:
    from neurodl.io.write.output import OutputRelation

# The start of a spreadsheet formula, including the full-width operators of East Asian locales. Leading apostrophes
# match too, so that a reader can always remove exactly one.
FORMULA_PATTERN = r"'*(?:[\t\r\n]| *[=+\-@\uff1d\uff0b\uff0d\uff20])"


class WriteOptions(Struct, frozen=True):
    delimiter: str = ","
    # Whether CSV and xlsx files have a header row. None means: only if they have a tag column.
    header: bool | None = True
    # Whether enum members are written by name rather than by number.
    enum_names: bool = True
    # Whether a CSV cell that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    escape_formulas: bool = True
    is_terminal: bool = False

    def has_header(self, output: OutputRelation) -> bool:
        return output.shows_tags if self.header is None else self.header


class OutputFormat(Struct, frozen=True):
    # The submodule that defines `write_<format name>(outputs, stream, options)`. It is imported on first use.
    module: str
    extensions: tuple[str, ...] = ()
    is_multi_relation: bool = True
    is_binary: bool = False
    # Whether it lists relations in the order of their queries. The other formats sort them by name.
    keeps_query_order: bool = False


TSV_EXTENSIONS = (".tsv", ".tab", ".facts")
FORMATS = {
    "text": OutputFormat("formats.text", (".txt",)),
    "table": OutputFormat("formats.table"),
    "json": OutputFormat("formats.json", (".json",)),
    "jsonl": OutputFormat("formats.json", (".jsonl", ".ndjson"), is_multi_relation=False),
    "csv": OutputFormat("formats.csv", (".csv", *TSV_EXTENSIONS), is_multi_relation=False),
    "parquet": OutputFormat("formats.arrow", (".parquet", ".pq"), is_multi_relation=False, is_binary=True),
    "xlsx": OutputFormat("formats.xlsx", (".xlsx",), is_binary=True, keeps_query_order=True),
    "html": OutputFormat("html.report", (".html", ".htm"), keeps_query_order=True),
}


def get_extension(path: str) -> str:
    """Return the lower-case extension of `path`, ignoring a final `.gz` or `.zst`."""
    return PurePath(re.sub(r"\.(gz|zst)$", "", path.lower())).suffix


def get_format_name(path: str) -> str | None:
    return next((name for name, format_ in FORMATS.items() if get_extension(path) in format_.extensions), None)


def write_outputs(format_name: str, outputs: Sequence[OutputRelation], stream: BinaryIO, options: WriteOptions) -> None:
    module = import_module(f"{__name__}.{FORMATS[format_name].module}")
    if not FORMATS[format_name].keeps_query_order:
        outputs = sorted(outputs, key=lambda output: output.name)
    getattr(module, f"write_{format_name}")(outputs, stream, options)
