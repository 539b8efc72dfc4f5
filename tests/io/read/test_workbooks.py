"""Formulas, totals, number formats and merged cells in workbooks."""

import re
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import xlsxwriter

import neurodl


@pytest.fixture
def create_sheet(tmp_path):
    """Return a context manager that writes `d.xlsx`. A cell is a value or a (value, number format) pair."""

    @contextmanager
    def open_sheet(rows=(), merged_cells=()):
        with xlsxwriter.Workbook(tmp_path / "d.xlsx") as workbook:
            sheet = workbook.add_worksheet()
            for reference, value in dict(merged_cells).items():
                sheet.merge_range(reference, value, workbook.add_format())
            for row_index, row in enumerate(rows):
                for column, cell in enumerate(row):
                    value, code = cell if isinstance(cell, tuple) else (cell, None)
                    sheet.write(row_index, column, value, code and workbook.add_format({"num_format": code}))
            yield sheet

    return open_sheet


@pytest.fixture
def read_sheet(create_sheet, read_file):
    def read_rows(columns, rows, merged_cells=(), options=""):
        with create_sheet(rows, merged_cells):
            pass
        return list(read_file(columns, None, options, name="d.xlsx"))

    return read_rows


def edit_sheet_xml(path, *substitutions):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    for pattern, replacement in substitutions:
        parts["xl/worksheets/sheet1.xml"] = re.sub(pattern, replacement, parts["xl/worksheets/sheet1.xml"])
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)


XML_DIALECTS = {
    "excel": [],
    "implied references": [(r' r="\w+"', "")],
    "prefixes": [(r"<(/?)(?=\w)", r"<\1x:"), ('xmlns="', 'xmlns:x="')],
}


@pytest.mark.parametrize("dialect", XML_DIALECTS)
@pytest.mark.parametrize("result", ["", "<v/>", "<v></v>", "<v>0</v>"])
def test_a_formula_with_no_stored_result_is_an_error(
    create_sheet, read_file, get_read_error, tmp_path, result, dialect
):
    with create_sheet([["id", "total"], [1, 5], [2, "=B2*2"]]):
        edit = [("</f><v>0</v>", f"</f>{result}"), *XML_DIALECTS[dialect]]
    edit_sheet_xml(tmp_path / "d.xlsx", *edit)
    message = get_read_error("id: i32, total: f64", None, ', missing = [("total", 0.0)]', name="d.xlsx")
    assert "row 3, column `total`: the cell holds a formula with no stored result" in message
    assert "no stored result" in get_read_error("total: String", None, name="d.xlsx")
    assert list(read_file("id: i32", None, name="d.xlsx")) == [(1,), (2,)]


def test_a_formula_with_no_stored_result_outside_the_stored_values(create_sheet, get_read_error, tmp_path):
    with create_sheet([[1, "=A1"], ["=A1", "=A1"]]):
        pass
    edit_sheet_xml(tmp_path / "d.xlsx", ("</f><v>0</v>", "</f>"))
    assert "row 1, column 2: the cell holds a formula" in get_read_error("i32, i32", None, name="d.xlsx")


def test_stored_results_are_read(create_sheet, read_file, tmp_path):
    with create_sheet([["v"]]) as sheet:
        for row, result in enumerate([0, 7, "x"], start=1):
            sheet.write(row, 1, row)
            sheet.write_formula(row, 0, "=C1", None, result)
    edit_sheet_xml(tmp_path / "d.xlsx", ("<v>x</v>", "<v></v>"))
    with pytest.warns(neurodl.NeurodlWarning, match="may be a placeholder"):
        assert list(read_file("v: String", None, name="d.xlsx")) == [("",), ("0",), ("7",)]


@pytest.mark.parametrize(("cell", "formula"), [("B2", "=2+5"), ("A3", "=SUM(A2:A2)")])
def test_a_placeholder_is_detected_beside_a_stored_result(create_sheet, get_read_error, cell, formula):
    with create_sheet([["v", "w"], ["=3+4"]]) as sheet:
        sheet.write_formula(cell, formula, None, 7)
    assert "no stored result" in get_read_error("v: i32", None, name="d.xlsx")


@pytest.mark.parametrize("has_total_row", [True, False])
def test_the_total_row_of_a_table_is_skipped(create_sheet, read_file, has_total_row):
    rows = [["a", 10], ["b", 20], ["Total", 40]]
    columns = [{"header": "item", "total_string": "Sum"}, {"header": "n", "total_function": "sum", "total_value": 70}]
    with create_sheet() as sheet:
        columns = columns if has_total_row else [{"header": "item"}, {"header": "n"}]
        sheet.add_table(0, 0, 3 + has_total_row, 1, {"data": rows, "columns": columns, "total_row": has_total_row})
        sheet.write_column(0, 3, ["other", 1, 2, 5, *[4] * has_total_row])
    assert list(read_file("item: String, n: i32", None, name="d.xlsx")) == sorted(map(tuple, rows))
    assert len(read_file("other: i32", None, name="d.xlsx")) == 3 + has_total_row


@pytest.mark.parametrize(
    ("formula", "is_skipped"),
    [("=SUM(B2:B4)", True), ("=SUBTOTAL(9,B3:B4)", True), ("=SUM(B3:B4)", False), ("=SUM(A2:A4)", False)],
)
def test_a_row_that_sums_the_column_is_skipped(create_sheet, read_file, formula, is_skipped, recwarn):
    with create_sheet([["id", "n"], [1, 10], [2, 20], [3, 40], [4]]) as sheet:
        sheet.write_formula("B5", formula, None, 70)
    assert len(read_file("n: i32", None, name="d.xlsx")) == 4 - is_skipped
    assert any("skipped row 5" in str(warning.message) for warning in recwarn) == is_skipped


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (731, "00000", "00731"),
        (12345678, "000-00-0000", "012-34-5678"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (7, '"INV-"0000', "INV-0007"),
        (1.1, 2, "1.10"),
        (0.25, "0%", "25%"),
        (-1200, "#,##0", "-1,200"),
        (0.256, "0%", "0.256"),
        (7.5, "000", "7.5"),
        (-3, "0;[Red]0", "-3"),
        (5, ";;;", "5"),
        (5, "@", "5"),
    ],
)
def test_a_number_read_as_text_is_what_the_sheet_displays(read_sheet, value, code, expected):
    rows = [["text", "number"], [(value, code), (value, code)]]
    assert read_sheet("text: String, number: f64", rows) == [(expected, value)]


def test_number_formats_with_keys_and_with_undeclared_types(read_sheet, tmp_path):
    rows = [["id", 2029], [(1, "00"), (731, "00000")]]
    assert read_sheet("i32, Symbol, String", rows, options=', keys = "id"') == [(1, "2029", "00731")]
    read_sheet("String, String", [[(731, "00000"), (1200.5, "#,##0.00")]])
    result = neurodl.compile("rel out(a, b) = r(a, b) query out").run({"r": tmp_path / "d.xlsx"})
    assert list(result["out"]) == [("00731", 1200.5)]


def test_a_merged_value_fills_its_range(read_sheet):
    merged_cells = {"A1:C1": "Shifts", "B3:C3": "Ann", "B4:C5": "Bo"}
    rows = [[], ["day", "early", "late"], [1], [2], [3]]
    expected = [(1, "Ann", "Ann"), (2, "Bo", "Bo"), (3, "Bo", "Bo")]
    assert read_sheet("day: i32, early: String, late: String", rows, merged_cells) == expected
    assert read_sheet("String, String", [], {"A1:B1": "Ann"}) == [("Ann", "Ann")]
    assert read_sheet("i32, String", [[1]], {"B1:C1": "Ann"}) == [(1, "Ann")]


def test_a_record_merged_over_two_rows_is_one_record(read_sheet):
    rows = read_sheet("i32, String, i32", [[], [], ["b", 2]], {"A1:A2": "a", "B1:B2": 1}, ", row_number = true")
    assert rows == [(1, "a", 1), (2, "b", 2)]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ("name: String, q1: String, q2: String", ""),
        ("name: String, sales_q1: String, sales_q2: String", ""),
        ("String, String, String", ", header = true"),
    ],
)
def test_a_header_merged_over_two_rows(read_sheet, columns, options):
    rows = [[], [None, "Q1", "Q2"], ["Ann", "a", "b"]]
    assert read_sheet(columns, rows, {"A1:A2": "Name", "B1:C1": "Sales"}, options) == [("Ann", "a", "b")]


def test_headings_that_are_all_merged_down(read_sheet):
    rows, merged_cells = [["Staff"], [], [], ["Ann", "x"]], {"A2:A3": "name", "B2:B3": "team"}
    assert read_sheet("name: String, team: String", rows, merged_cells) == [("Ann", "x")]


def test_a_tall_note_beside_the_header_hides_no_rows(read_sheet):
    assert read_sheet("name: String", [["name"], ["Ann"], ["Bo"]], {"C1:C3": "Draft"}) == [("Ann",), ("Bo",)]


def test_a_repeated_header_and_an_explicit_footer(create_sheet, read_file):
    with create_sheet([["id", "n"], [1, 10], ["id", "n"], [2, 20], [3]]) as sheet:
        sheet.write_formula("B5", "=SUM(B2:B4)", None, 30)
    for footer, row_count in {"true": 2, "false": 3}.items():
        assert len(read_file("id: i32, n: i32", None, f", footer = {footer}", name="d.xlsx")) == row_count


def test_opendocument_formats_merged_cells_and_formulas(read_file, get_read_error, tmp_path):
    def format_cell(value, text, attributes=""):
        value_type = f'"float" office:value="{value}"' if value else '"string"'
        attributes += f" office:value-type={value_type}"
        return f"<table:table-cell {attributes}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        "".join(format_cell(None, name) for name in "abc"),
        format_cell(731, "00731", 'table:number-columns-repeated="2"'),
        format_cell(2.5, "2,5", 'table:number-columns-spanned="2"')
        + '<table:covered-table-cell/><table:table-cell table:formula="of:=1"/>',
    ]
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(tmp_path / "d.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{table}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert list(read_file("a: String, b: String", None, name="d.ods")) == [("00731", "00731"), ("2.5", "2.5")]
    assert "row 3, column `c`: the cell holds a formula" in get_read_error("c: String", None, name="d.ods")


def test_number_formats_in_an_xls_file(read_file):
    # Written with xlwt: 731 formatted as `00000`, 2.5 as `0.00`, and 7 with no format.
    content = (Path(__file__).parent / "fixtures" / "number_formats.xls").read_bytes()
    assert list(read_file("String, String, String", content, name="d.xls")) == [("00731", "2.50", "7")]
