"""Reads what calamine does not report about a sheet, such as formulas, totals rows and number formats."""

import io
import posixpath
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import product
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

from neurodl.io.read.formats.sheet_number_formats import format_numbers, is_lossless
from neurodl.runtime.execution import Execution

# Zero-based (row, column) indices, and the first and last cell of a range.
type CellIndex = tuple[int, int]
type CellRange = tuple[CellIndex, CellIndex]

_GENERAL_AND_TEXT_FORMAT_IDS = (0, 49)
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_FORMULA = rb"<f\b([^>]*?)(?:/>|>[^<]*+</f>)\s*+"
_COLUMN_TOTAL = rb"<f>\+?(SUM\(|SUBTOTAL\(\d+,)\$?([A-Z]+)\$?(\d+):\$?\2\$?(\d+)\)</f>"


class SheetMetadata:
    """The defaults, for a file format that has none of these features."""

    def get_merged_ranges(self) -> Iterable[CellRange]:
        """Return the merged ranges, where calamine does not support them."""
        return ()

    def get_table_total_rows(self) -> Iterable[CellRange]:
        return ()

    def find_column_totals(self) -> Iterable[tuple[CellIndex, int, bool]]:
        """Yield each cell that sums cells above it, the first row it sums, and whether it uses `SUBTOTAL`."""
        return ()

    def find_uncomputed_formulas(self) -> Iterable[CellRange]:
        """Yield the cells of each formula that has no stored result."""
        return ()

    def format_column(self, column: int, numbers: dict[int, float]) -> dict[int, str]:
        """Return the displayed text of those `numbers` of `column` that have a lossless format, by row index."""
        return {}


def read_sheet_metadata(data: bytes, name: str, execution: Execution) -> SheetMetadata:
    if not is_zipfile(io.BytesIO(data)):
        return _XlsSheet(data, name)
    archive = ZipFile(io.BytesIO(data))
    if "content.xml" in archive.namelist():
        return _OdsSheet(archive, name, execution)
    is_xlsx = any(member.lower().endswith("workbook.xml") for member in archive.namelist())
    return _XlsxSheet(archive, name, execution) if is_xlsx else SheetMetadata()


class _XlsSheet(SheetMetadata):
    def __init__(self, data: bytes, name: str) -> None:
        self._data, self._name = data, name

    @cached_property
    def _sheet(self) -> Any:
        import xlrd

        try:
            book = xlrd.open_workbook(file_contents=self._data, formatting_info=True, logfile=io.StringIO())
            return book.sheet_by_name(self._name)
        except Exception as error:
            # xlrd reports a damaged file with assertions and index errors too.
            raise ValueError(f"its number formats are damaged: {error!r}") from None

    def format_column(self, column: int, numbers: dict[int, float]) -> dict[int, str]:
        sheet, book = self._sheet, self._sheet.book
        format_ids = {row: book.xf_list[sheet.cell_xf_index(row, column)].format_key for row in numbers}
        codes = {
            row: book.format_map[format_id].format_str or format_id
            for row, format_id in format_ids.items()
            if format_id not in _GENERAL_AND_TEXT_FORMAT_IDS
        }
        return format_numbers(numbers, codes)


class _OdsSheet(SheetMetadata):
    def __init__(self, archive: ZipFile, name: str, execution: Execution) -> None:
        execution.check_allocation(archive.getinfo("content.xml").file_size)
        self._xml, self._name = archive.read("content.xml"), name

    def get_merged_ranges(self) -> Iterator[CellRange]:
        for (row, column), cell in self._cells.items() if b"covered-table-cell" in self._xml else ():
            height, width = _get_count(cell, "rows-spanned"), _get_count(cell, "columns-spanned")
            if height * width > 1:
                yield (row, column), (row + height - 1, column + width - 1)

    def find_uncomputed_formulas(self) -> Iterator[CellRange]:
        for index, cell in self._cells.items() if b"table:formula" in self._xml else ():
            if (
                f"{_ODS_TABLE}formula" in cell.attrib
                and f"{_ODS_OFFICE}value-type" not in cell.attrib
                and not len(cell)
            ):
                yield index, index

    def format_column(self, column: int, numbers: dict[int, float]) -> dict[int, str]:
        cells = {row: cell for row in numbers if (cell := self._cells.get((row, column))) is not None}
        texts = {row: cell.findtext("{*}p", "").strip() for row, cell in cells.items()}
        # A number with no format is displayed with the locale's decimal mark.
        return {
            row: text
            for row, text in texts.items()
            if is_lossless(numbers[row], text) and text.replace(",", ".") != repr(numbers[row])
        }

    @cached_property
    def _cells(self) -> dict[CellIndex, ElementTree.Element]:
        """The cells that have a value or a formula."""
        tables = ElementTree.fromstring(self._xml).iter(f"{_ODS_TABLE}table")
        table = next(table for table in tables if table.get(f"{_ODS_TABLE}name") == self._name)
        cells: dict[tuple[int, int], ElementTree.Element] = {}
        top = 0
        for row in table.iter(f"{_ODS_TABLE}table-row"):
            left, bottom = 0, top + _get_count(row, "rows-repeated")
            for cell in row:
                right = left + _get_count(cell, "columns-repeated")
                if f"{_ODS_OFFICE}value-type" in cell.attrib or f"{_ODS_TABLE}formula" in cell.attrib:
                    cells |= dict.fromkeys(product(range(top, bottom), range(left, right)), cell)
                left = right
            top = bottom
        return cells


def _get_count(element: ElementTree.Element, name: str) -> int:
    return int(element.get(f"{_ODS_TABLE}number-{name}", 1))


class _XlsxSheet(SheetMetadata):
    """Scans the sheet with regular expressions, as parsing it takes several times as long as calamine does."""

    def __init__(self, archive: ZipFile, name: str, execution: Execution) -> None:
        self._archive, self._name, self._execution = archive, name, execution
        self._workbook_part = self._get_related_parts("", "officeDocument").popitem()[1]
        self._workbook = self._parse_part(self._workbook_part)
        sheet = next(sheet for sheet in self._workbook.iterfind(".//{*}sheet") if sheet.get("name") == name)
        relationship_id = next(value for key, value in sheet.items() if key.endswith("}id"))
        self._part = self._get_related_parts(self._workbook_part, "")[relationship_id]

    def get_table_total_rows(self) -> list[CellRange]:
        tables = map(self._parse_part, self._get_related_parts(self._part, "table").values())
        ranges = [_parse_range(table.attrib["ref"]) for table in tables if int(table.get("totalsRowCount", 0))]
        return [((bottom, left), (bottom, right)) for (_, left), (bottom, right) in ranges]

    def find_column_totals(self) -> Iterator[tuple[CellIndex, int, bool]]:
        for match in re.finditer(_COLUMN_TOTAL, self._xml):
            row, column = self._get_enclosing_cell(match.start())[0]
            if column == _parse_column(match[2].decode()) and int(match[4]) <= row:
                yield (row, column), int(match[3]) - 1, match[1] != b"SUM("

    def find_uncomputed_formulas(self) -> Iterator[CellRange]:
        # XlsxWriter stores 0 for each result, and flags the workbook for recalculation.
        has_placeholders = any(
            settings.get("fullCalcOnLoad") in ("1", "true") for settings in self._workbook.iterfind("{*}calcPr")
        )
        # In a column where the writer supplied other results, 0 may be a result too.
        results = re.finditer(_FORMULA + rb"<v>(?!0?</v>)", self._xml) if has_placeholders else ()
        computed_columns = {
            self._get_enclosing_cell(match.start())[0][1]
            for match in results
            if not re.match(rb"<f>\+?SUBTOTAL\(|" + _COLUMN_TOTAL, match[0])
        }
        no_result = rb"(?:</c>|<v\s*/>|<v>%s</v>)" % (b"0?" if has_placeholders else b"")
        for match in re.finditer(_FORMULA + no_result, self._xml):
            cell, tag = self._get_enclosing_cell(match.start())
            if b't="str"' in tag and not match[0].endswith(b"</c>"):
                continue
            if cell[1] in computed_columns and match[0].endswith(b"<v>0</v>"):
                self._execution.progress.warn_once(
                    f"sheet {self._name!r}, column {cell[1] + 1}: a formula's stored result of 0 may be a "
                    "placeholder, as the workbook has not been recalculated"
                )
                continue
            array = b't="array"' in match[1] and re.search(rb'\bref="([^"]+)"', match[1])
            yield _parse_range(array[1].decode()) if array else (cell, cell)

    def format_column(self, column: int, numbers: dict[int, float]) -> dict[int, str]:
        formats = self._format_by_style_id
        if not formats:
            return {}
        from xlsxwriter.utility import xl_col_to_name

        pattern = rb'<c r="%s(\d+)"[^>]*? s="(%s)"' % (xl_col_to_name(column).encode(), b"|".join(formats))
        codes = {int(row) - 1: formats[style_id] for row, style_id in re.findall(pattern, self._xml)}
        return format_numbers(numbers, codes)

    @cached_property
    def _format_by_style_id(self) -> dict[bytes, str | int]:
        formats: dict[bytes, str | int] = {}
        for styles in map(self._parse_part, self._get_related_parts(self._workbook_part, "styles").values()):
            codes = {
                int(element.attrib["numFmtId"]): element.attrib["formatCode"]
                for element in styles.iterfind("{*}numFmts/{*}numFmt")
            }
            for style_id, style in enumerate(styles.iterfind("{*}cellXfs/{*}xf")):
                if (format_id := int(style.get("numFmtId", 0))) not in _GENERAL_AND_TEXT_FORMAT_IDS:
                    formats[b"%d" % style_id] = codes.get(format_id, format_id)
        return formats

    @cached_property
    def _xml(self) -> bytes:
        """The sheet's XML, in which tags have no namespace prefix and each cell starts with its reference."""
        xml = self._read_part(self._part)
        if b"<sheetData" in xml and not re.search(rb'<c(?! r=")[\s/>]', xml):
            return xml
        return _normalize_sheet(xml)

    def _get_enclosing_cell(self, offset: int) -> tuple[CellIndex, bytes]:
        start = self._xml.rindex(b'<c r="', 0, offset)
        tag = self._xml[start:offset]
        return _parse_range(tag.split(b'"')[1].decode())[0], tag

    def _get_related_parts(self, part: str, kind: str) -> dict[str, str]:
        """Map relationship ids to the parts that `part` refers to, for the types that end in `kind`."""
        directory, name = posixpath.split(part)
        relationships_part = posixpath.join(directory, "_rels", f"{name}.rels")
        if relationships_part.lower() not in self._member_names:
            return {}
        return {
            item.attrib["Id"]: posixpath.normpath(posixpath.join("/", directory, item.attrib["Target"])).lstrip("/")
            for item in self._parse_part(relationships_part)
            if item.attrib["Type"].endswith(kind)
        }

    @cached_property
    def _member_names(self) -> dict[str, str]:
        return {name.lower().replace("\\", "/"): name for name in self._archive.namelist()}

    def _read_part(self, part: str) -> bytes:
        member = self._archive.getinfo(self._member_names[part.lower()])
        self._execution.check_allocation(member.file_size)
        return self._archive.read(member)

    def _parse_part(self, part: str) -> ElementTree.Element:
        return ElementTree.fromstring(self._read_part(part))


def _normalize_sheet(xml: bytes) -> bytes:
    """Rewrite the cells as Excel does. The format also allows prefixes, and references that are implied by order."""
    from xlsxwriter.utility import xl_rowcol_to_cell

    root, row_index = ElementTree.fromstring(xml), -1
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    for row in root.iter("row"):
        row_index, column = int(row.get("r", row_index + 2)) - 1, -1
        for cell in row.iter("c"):
            column = _parse_range(cell.attrib["r"])[0][1] if "r" in cell.attrib else column + 1
            cell.attrib = {"r": xl_rowcol_to_cell(row_index, column)} | cell.attrib
    return ElementTree.tostring(root)


def _parse_column(letters: str) -> int:
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(reversed(letters))) - 1


def _parse_range(reference: str) -> CellRange:
    cells = [(int(row) - 1, _parse_column(letters)) for letters, row in re.findall(r"([A-Z]+)\$?(\d+)", reference)]
    return cells[0], cells[-1]
