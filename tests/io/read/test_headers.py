"""Headers, titles, comments and totals rows in CSV files: no data row is lost, and no other row becomes data."""

import csv
from compression import zstd

import pytest

import neurodl

PERSON = "name: String, city: String"
PEOPLE = [("Ann", "Oslo"), ("Bo", "Rome")]
STOCK = "item: String, count: i32"

pytestmark = pytest.mark.filterwarnings("ignore::neurodl.NeurodlWarning")


@pytest.mark.parametrize(
    "header", ["name,city", "Name,City", "\ufeffname,city", '"name","city"', '\ufeff"name","city"', "name,city,"]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_repeated_header_is_skipped(read_file, header, line_end):
    content = line_end.join(["name,city", "Ann,Oslo", header, "Bo,Rome", header])
    with pytest.warns(neurodl.NeurodlWarning, match="repeat the header"):
        assert list(read_file(PERSON, content)) == PEOPLE


@pytest.mark.parametrize("row_count", [1, 20_000])
def test_repeated_header_keeps_row_numbers(read_file, get_read_error, monkeypatch, row_count):
    monkeypatch.setattr("neurodl.io.read.content._BLOCK_BYTES", 10_000)
    export = "a,b\n" + "1,2\n" * row_count
    assert read_file("n: usize, b: i32", export * 2, ", row_number = true")[-1] == (2 * row_count, 2)
    assert f"row {2 * row_count + 3}, column `b`" in get_read_error("b: i32", export * 2 + "1,x\n")


def test_repeated_header_in_another_order_is_an_error(get_read_error):
    assert "row 3: the header is repeated" in get_read_error(PERSON, "name,city\nAnn,Oslo\ncity,name\nRome,Bo\n")


@pytest.mark.parametrize("values", [("Ann", "Bo"), ("a@example.org", "b@example.org"), ("007", "008")])
def test_repeated_header_of_one_text_column_is_skipped(read_file, values):
    assert list(read_file("user: String", "".join(f"user\n{value}\n" for value in values))) == list(zip(values))


def test_data_that_resembles_the_header_is_kept(read_file):
    assert list(read_file("word: String", "word\nred\nword\n")) == [("red",), ("word",)]
    assert list(read_file("a: String, b: String", "a,b\na,b\nb,a\n")) == [("a", "b"), ("b", "a")]
    assert list(read_file("name: String", "name,city\nname,Oslo\n")) == [("name",)]
    assert list(read_file(PERSON, 'name,city\nAnn,"x\nname,city\ny"\n')) == [("Ann", "x\nname,city\ny")]


def test_word_list_is_not_a_title(read_file):
    content = "red\ngreen\n\nword\nblue\n"
    assert list(read_file("word: String", content)) == [("blue",), ("green",), ("red",), ("word",)]
    assert list(read_file("word: String", "colour\n" + content, ", header = true")) == list(
        read_file("String", content)
    )


@pytest.mark.parametrize(
    ("columns", "content"),
    [
        ("city: String", "New York\n\ncity\nRome\n"),
        (PERSON, "Ann,Oslo\n\nname,city\nBo,Rome\n"),
        (PERSON, "Ann,Oslo\nCy,Bern\nname,city\nBo,Rome\n"),
        (STOCK, "nut,3\n\nitem,count\nbolt,4\n"),
    ],
)
def test_possible_data_above_the_header_is_an_error(read_file, get_read_error, columns, content):
    assert "`header = 3`" in get_read_error(columns, content)
    assert len(read_file(columns, content, ", header = 3")) == 1


def test_title_that_cannot_be_data_is_skipped(read_file):
    assert list(read_file("count: i32", "Stock list\n\ncount\n4\n")) == [(4,)]
    assert list(read_file(STOCK, "Details,Values\nitem,count\nbolt,4\n")) == [("bolt", 4)]


@pytest.mark.parametrize(
    ("columns", "header"),
    [
        ("name: String, email: String", "E-mail address,Full name"),
        ("name: String, email: String", "Emails,Names"),
        ("name: String, email: String", "Mail,Username"),
        ("name: String, email: String", "emailaddress,who"),
        ("name: String, email: String", "contact,customerName"),
        ("full_name: String, email_address: String", "Email,Name"),
    ],
)
def test_header_with_similar_names_is_an_error(read_file, get_read_error, columns, header):
    content = f"{header}\nann@example.org,Ann Lee\n"
    message = get_read_error(columns, content)
    assert "header = true" in message and "fields" in message
    fields = ', fields = ["{1}", "{0}"]'.format(*header.split(","))
    assert list(read_file(columns, content, fields)) == [("Ann Lee", "ann@example.org")]
    assert len(read_file(columns, content, ", header = false")) == 2


@pytest.mark.parametrize(
    "content", ["user 1,x\nuser 2,y\n", "Ann,ann@email.org\nBo,bo@example.org\n", "user one,7\nBo,8\n"]
)
def test_data_that_contains_a_column_name_is_no_header(read_file, content):
    assert len(read_file("user: String, email: String", content)) == 2


@pytest.mark.parametrize(
    ("columns", "content", "row_count"),
    [
        ("word: String", "# exported today\nred\n", 1),
        (PERSON, "name,city\nAnn,Oslo\n# moved, see below\nBo,Rome\n", 2),
        (PERSON, "name,city\nAnn,Oslo\n#moved\n", 1),
        (STOCK, "item,count\n#nut,none\nbolt,4\n", 1),
        (STOCK, 'item,count\n#see,"below\nbolt,4\n', 1),
        ("i32, i32", "# a; b\n" * 60 + "1;2\n", 1),
        ("count: i32", "item,count\n# nut,3\nbolt,4\n", 1),
    ],
)
def test_comment_lines_need_the_option(read_file, get_read_error, columns, content, row_count):
    assert '`comment = "#"`' in get_read_error(columns, content)
    assert len(read_file(columns, content, ', comment = "#"')) == row_count


def test_comments_above_the_header_are_a_title(read_file):
    assert list(read_file(PERSON, "# From: a, b, c\n# Who, where\nname,city\nAnn,Oslo\nBo,Rome\n")) == PEOPLE
    assert list(read_file("i32, i32", "# x,y\n1,2\n", ", header = true")) == [(1, 2)]


def test_text_that_starts_with_a_hash_is_kept(read_file):
    assert list(read_file("String", '#ff0000\n"# quoted"\na # b\n')) == [("# quoted",), ("#ff0000",), ("a # b",)]
    assert list(read_file("String", "# title\n", ", comment = false")) == [("# title",)]
    assert list(read_file("String", '# note\n"a\n# b"\n', ', comment = "#"')) == [("a\n# b",)]
    assert list(read_file("String", "// note\n# a\n", ', comment = "//"')) == [("# a",)]


@pytest.mark.parametrize("columns", [STOCK, "count: f64"])
def test_totals_row_needs_the_option(read_file, get_read_error, columns):
    content = "item,count\nnut,3\nbolt,4\nTotal,7\n,\n"
    assert "`footer = true`" in get_read_error(columns, content)
    assert [row[-1] for row in read_file(columns, content, ", footer = true")] in ([3, 4], [4, 3])
    assert len(read_file(columns, content, ", footer = false")) == 3
    assert len(read_file(columns, content.replace("7", "9"))) == 3


def test_footer_may_have_another_width(read_file):
    assert list(read_file(STOCK, "item,count\nnut,3\n(1 row)\n", ", footer = true")) == [("nut", 3)]


def test_long_cells_leave_the_field_size_limit_unchanged(read_file):
    limit = csv.field_size_limit()
    text = "x" * (limit + 1)
    assert list(read_file("String, String", f'"{text}",5" nail\n')) == [(text, '5" nail')]
    assert csv.field_size_limit() == limit < 2**20


def test_zstandard(read_file, get_read_error):
    content = zstd.compress(b"name,city\nAnn,Oslo\n") + zstd.compress(b"Bo,Rome\n")
    assert list(read_file(PERSON, content, name="data.csv.zst")) == PEOPLE
    assert "damaged zstd file" in get_read_error(PERSON, content[:-3], name="data.csv.zst")


def test_probability_columns_as_neurodl_writes_them(read_file, get_read_error):
    estimates = "n,probability,lower,upper\n1,0.25,0.2,0.3\n"
    assert (
        read_file("n: i32", estimates).probabilities() == read_file("i32", estimates, ", header = true").probabilities()
    )
    assert read_file("n: i32", estimates).probabilities() == {(1,): 0.25}
    assert "probability is missing" in get_read_error("n: i32", estimates + "2,,0.2,0.3\n")
    assert read_file("probability: f64", "probability_1,probability\n0.75,0.5\n").probabilities() == {(0.75,): 0.5}


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_probability_header_is_found_for_unnamed_columns(read_file, delimiter):
    content = "id,team,probability\n1,sales,0.5\n".replace(",", delimiter)
    assert read_file("i32, String", content).probabilities() == {(1, "sales"): 0.5}


def test_similar_header_below_a_title_is_an_error(get_read_error):
    assert "fields" in get_read_error(PERSON, "Contacts,\n,\nHome city,Full name\nOslo,Ann\n")


def test_header_row_number_past_the_end_is_an_error(get_read_error):
    assert "`header = 9`" in get_read_error(PERSON, "name,city\nAnn,Oslo\n", ", header = 9")


def test_whitespace_is_a_value_only_in_quotes(read_file):
    assert list(read_file("String", 'red\n   \n" "\n')) == [(" ",), ("red",)]
    assert list(read_file(PERSON, "Ann, Oslo\nBo, Rome\n")) == PEOPLE
    assert list(read_file(PERSON, 'Ann," Oslo"\nBo," Rome"\n')) == [("Ann", " Oslo"), ("Bo", " Rome")]


def test_markdown_fence_is_an_error(get_read_error):
    assert "code fence" in get_read_error("word: String", "```csv\nword\nred\n```\n")


@pytest.mark.parametrize("row_count", [1, 100])
def test_late_decimal_comma_makes_points_ambiguous(get_read_error, row_count):
    assert "'1.200' is ambiguous" in get_read_error("f64, f64", "1.200\t2\n" * row_count + "3\t2,5\n")


def test_image_path_in_a_cell_obeys_no_files(tmp_path):
    (tmp_path / "images.csv").write_text("private.png\n")
    with pytest.raises(neurodl.Error, match="no-files"):
        neurodl.compile("type image(Tensor)", no_files=True).run({"image": tmp_path / "images.csv"})
