"""A record-by-record CSV parser over Python's `csv` reader, for header detection and for locating errors."""

from collections.abc import Iterable, Iterator
from importlib.util import find_spec, module_from_spec
from typing import Any

from msgspec import Struct


def _load_private_csv_module() -> Any:
    """Load a second instance of `_csv`, so that raising its field size limit does not affect other users of `csv`."""
    spec: Any = find_spec("_csv")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


_csv = _load_private_csv_module()
CsvError: type[Exception] = _csv.Error


class CsvSyntax(Struct, frozen=True):
    delimiter: str
    has_quotes: bool = True
    # Whether a space follows each delimiter.
    has_padding: bool = False
    comment_prefix: str | None = None

    def split_records(self, lines: Iterable[str], strict: bool = False) -> Iterator[tuple[list[str], str]]:
        """Yield each record's cells and source text. A comment has no cells. With `strict`, raises CsvError."""
        record_lines: list[str] = []

        def feed_lines() -> Iterator[str]:
            for line in lines:
                # A line inside a quoted cell is never a comment.
                is_comment = not record_lines and self.comment_prefix and line.startswith(self.comment_prefix)
                record_lines.append(line)
                yield "" if is_comment else line

        quote = '"' if self.has_quotes else None
        for cells in _csv.reader(
            feed_lines(), delimiter=self.delimiter, quotechar=quote, skipinitialspace=self.has_padding, strict=strict
        ):
            yield cells, "".join(record_lines)
            record_lines.clear()
