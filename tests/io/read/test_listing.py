"""`@files`, the text of documents, and `@cmd_arg`."""

import pytest
from PIL import Image

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.errors import DataError, UsageError


def build_pdf(*pages):
    """Return a PDF with one line of text per page. It has no cross-reference table, which readers rebuild."""
    kids = " ".join(f"{4 + 2 * index} 0 R" for index in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for text in pages:
        stream = f"BT /F1 12 Tf 20 100 Td ({text}) Tj ET"
        objects += [
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 300 200] /Resources << /Font << /F1 3 0 R >> >> "
            f"/Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{definition}\nendobj\n" for number, definition in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in" / "deep").mkdir(parents=True)
    return tmp_path / "in"


def read_documents(arguments='"in"', **options):
    return neurodl.compile(f"@files({arguments}) type doc(path: String, text: String)", **options).run()


def test_directory_gives_the_text_of_every_document_format(directory, recwarn):
    import docx
    from docx.oxml import parse_xml
    from docx.oxml.ns import nsdecls

    (directory / "a.TXT").write_bytes("\ufeffplain\r\né".encode())
    (directory / "deep" / "b.pdf").write_bytes(build_pdf("First page", "Second page"))
    (directory / "c.html").write_text(
        "<title>tab</title><style>p {}</style><p>Caf&eacute; <b>op</b>én</p><script charset=koi8-r>x</script>", "utf-8"
    )
    (directory / "d.htm").write_bytes('<meta charset="shift_jis"><p>日本</p>'.encode("shift_jis"))
    (directory / "d.html").write_bytes('<meta charset="iso-8859-1"><p>“é”</p>'.encode("cp1252"))
    document = docx.Document()
    paragraph = document.add_paragraph("Due in ")._p
    paragraph.append(parse_xml(f"<w:del {nsdecls('w')}><w:r><w:delText>May</w:delText></w:r></w:del>"))
    paragraph.append(parse_xml(f"<w:ins {nsdecls('w')}><w:r><w:t>June</w:t></w:r></w:ins>"))
    document.add_table(1, 1).cell(0, 0).text = "a cell"
    document.add_paragraph("End")
    document.save(directory / "e.docx")
    (directory / "tool.exe").write_bytes(b"MZ\0")
    (directory / ".hidden.txt").write_text("no")
    assert dict(read_documents()["doc"]) == {
        "in/a.TXT": "plain\né",
        "in/c.html": "Café opén",
        "in/d.htm": "日本",
        "in/d.html": "“é”",
        "in/deep/b.pdf": "First page\n\nSecond page",
        "in/e.docx": "Due in June\na cell\nEnd",
    }
    assert "skipped 1 file of another kind" in str(recwarn.pop(neurodl.NeurodlWarning).message)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("scan.pdf", build_pdf(""), "no text layer"),
        ("truncated.pdf", b"%PDF-1.4 and no more", "not a readable PDF"),
        ("truncated.docx", b"PK\x03\x04", "not a readable Word document"),
        ("binary.txt", b"\0\1\2", "not text"),
    ],
)
def test_invalid_document_is_an_error_unless_on_error_is_set(directory, recwarn, name, content, reason):
    (directory / name).write_bytes(content)
    (directory / "good.md").write_text("fine")
    with pytest.raises(DataError, match=f"{name}.*{reason}"):
        read_documents()
    result = read_documents('"in", on_error = "failed"')
    assert list(result["doc"]) == [("in/good.md", "fine")]
    assert [path for path, _ in result["failed"]] == [f"in/{name}"]
    assert "recorded in `failed`: 1" in str(recwarn.pop(neurodl.NeurodlWarning).message)


def test_a_named_extension_is_read_as_text_even_if_it_is_a_table(directory):
    (directory / "rows.csv").write_text("a,b\n")
    assert list(read_documents('"in/*.csv"')["doc"]) == [("in/rows.csv", "a,b\n")]
    assert list(read_documents('"in/*.pdf"', input={"doc": "in/rows.csv"})["doc"]) == [("a", "b")]


def test_paths_read_as_the_program_wrote_them(directory):
    Image.new("RGB", (3, 2)).save(directory / "deep" / "x.JPG")
    (directory / "p.ndl").write_text(
        """@files("deep/**/*.jpg") type photo(path: String, img: Tensor)
        @files("../in/deep") type any(path: String)
        rel same(p) = photo(p, _) and photo(_, $load_image(p))"""
    )
    result = neurodl.load("in/p.ndl").run()
    assert list(result["same"]) == [("deep/x.JPG",)]
    assert list(result["any"]) == [("../in/deep/x.JPG",)]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('@files("in") type r(i32)', "needs the columns"),
        ('@files("in", header = true) type r(String)', "no option `header`"),
        ("@files type r(String)", "takes one path"),
        ('@files("in") @file("a.csv") type r(String)', "cannot be combined with `@files`"),
        ('@cmd_arg("n") type r(i32)', "takes a flag"),
        ('@cmd_arg("-n") type r(i32, i32)', "one column"),
        ('@cmd_arg("-n", default = "many") type r(i32)', "does not fit"),
    ],
)
def test_invalid_declarations(source, message):
    with pytest.raises(neurodl.Error, match=message):
        neurodl.compile(source)


ARGUMENT_PROGRAM = """
    @cmd_arg("-w", long = "--width", default = 80) type width(i32)
    @cmd_arg("-k") type key(String)"""


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        ([], 0, "key: {}\nwidth: {(80)}\n"),
        (["-w", "-3", "--quiet"], 0, "key: {}\nwidth: {(-3)}\n"),
        (["--quiet", "--", "--width=7", "-k", "a=b"], 0, 'key: {("a=b")}\nwidth: {(7)}\n'),
        (["--", "-k", "--quiet"], 0, 'key: {("--quiet")}\nwidth: {(80)}\n'),
        (["-w", "wide"], 2, ""),
        (["-w"], 2, ""),
        (["--height", "2"], 2, ""),
    ],
)
def test_command_line_values(directory, capfd, arguments, status, output):
    (directory / "p.ndl").write_text(ARGUMENT_PROGRAM)
    assert execute_command(["run", "in/p.ndl", *arguments]) == status
    assert capfd.readouterr().out == output


def test_command_line_values_from_python():
    program = neurodl.compile(ARGUMENT_PROGRAM)
    assert list(program.run(args=["-w", 5])["width"]) == [(5,)]
    assert list(program.run({"width": [6]})["width"]) == [(6,)]
    with pytest.raises(UsageError, match="did you mean `--width`"):
        program.run(args=["--widht", "5"])
