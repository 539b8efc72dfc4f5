"""The text of Word, HTML and PDF files."""

import gzip
import io
import zipfile
from compression import zstd

import docx
import pytest
from docx.enum.style import WD_STYLE_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

import neurodl

NAMESPACES = (
    nsdecls("w", "m")
    + ' xmlns:v="urn:schemas-microsoft-com:vml"'
    + ' xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    + ' xmlns:wps="http://schemas.microsoft.com/office/word/2010/wordprocessingShape"'
)


@pytest.fixture
def read_text(tmp_path):
    def read_file(name, content, options=""):
        (tmp_path / name).write_bytes(content)
        program = f'@files("{tmp_path.as_posix()}"{options}) type r(path: String, text: String)'
        ((_, text),) = neurodl.compile(program).run()["r"]
        return text

    return read_file


def format_run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def format_symbol(font, code):
    return f'<w:r><w:sym w:font="{font}" w:char="{code}"/></w:r>'


def format_math(tag, **operands):
    children = "".join(f"<m:{name}><m:r><m:t>{text}</m:t></m:r></m:{name}>" for name, text in operands.items())
    return f"<m:oMath><m:{tag}>{children}</m:{tag}></m:oMath>"


def build_docx(*paragraphs, document=None):
    document = document or docx.Document()
    for paragraph in paragraphs:
        document.element.body.sectPr.addprevious(parse_xml(f"<w:p {NAMESPACES}>{paragraph}</w:p>"))
    document.save(file := io.BytesIO())
    return file.getvalue()


SUPERSCRIPT, SUBSCRIPT = '<w:vertAlign w:val="superscript"/>', '<w:vertAlign w:val="subscript"/>'
TEXT_BOX = f"<w:txbxContent><w:p>{format_run('boxed')}</w:p></w:txbxContent>"


@pytest.mark.parametrize(
    ("paragraph", "expected"),
    [
        (format_run("50 ") + format_symbol("Symbol", "F06D") + format_run("g"), "50 µg"),
        (format_symbol("Symbol", "F0A3") + format_symbol("Symbol", "002D") + format_run("20"), "≤−20"),
        (format_symbol("Wingdings", "F0A8") + format_symbol("Wingdings", "F0FE"), "☐☑"),
        (format_symbol("Unknown", "F041"), "\ufffd"),
        (format_run("W\uf0b3", '<w:rFonts w:ascii="Symbol"/>'), "Ω≥"),
        (format_run("10") + format_run("-6", SUPERSCRIPT), "10⁻⁶"),
        (format_run("CO") + format_run("2", SUBSCRIPT), "CO₂"),
        (format_run("1") + format_run("st", SUPERSCRIPT), "1st"),
        (format_run("2") + format_run("n+1", SUPERSCRIPT), "2^(n+1)"),
        (format_run("2") + format_math("f", num=1, den=3), "2 1/3"),
        (format_math("f", num="a+b", den=2), r"$\frac{a+b}{2}$"),
        (format_run("a") + format_run("b", "<w:vanish/>") + format_run("c", '<w:vanish w:val="0"/>'), "ac"),
        (format_run("30", "<w:strike/>") + format_run("60"), "~~30~~60"),
        (f"<w:moveFrom>{format_run('old')}</w:moveFrom><w:moveTo>{format_run('new')}</w:moveTo>", "new"),
        (f"<w:sdt><w:sdtContent>{format_run('*a* [b] 1.')}</w:sdtContent></w:sdt>", "*a* [b] 1."),
        ("<w:r><w:t>a</w:t><w:tab/><w:t>b</w:t><w:br/><w:t>c</w:t><w:noBreakHyphen/></w:r>", "a\tb\nc-"),
        (
            '<w:r><w:fldChar w:fldCharType="begin"><w:ffData><w:checkBox><w:checked/></w:checkBox></w:ffData>'
            "</w:fldChar></w:r><w:r><w:instrText>FORMCHECKBOX</w:instrText></w:r>"
            '<w:r><w:fldChar w:fldCharType="end"/></w:r>' + format_run(" yes"),
            "☒ yes",
        ),
        (
            f'<w:r><mc:AlternateContent><mc:Choice Requires="wps"><w:drawing><wps:txbx>{TEXT_BOX}</wps:txbx>'
            f"</w:drawing></mc:Choice><mc:Fallback><w:pict><v:textbox>{TEXT_BOX}</v:textbox></w:pict>"
            "</mc:Fallback></mc:AlternateContent></w:r>",
            "boxed",
        ),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_word_paragraph(read_text, paragraph, expected):
    assert read_text("a.docx", build_docx(paragraph)) == expected


def test_word_styles_hide_and_raise_text(read_text):
    document = docx.Document()
    document.styles.add_style("Secret", WD_STYLE_TYPE.PARAGRAPH).font.hidden = True
    document.styles.add_style("Note", WD_STYLE_TYPE.PARAGRAPH).base_style = document.styles["Secret"]
    document.styles.add_style("Raised", WD_STYLE_TYPE.CHARACTER).font.superscript = True
    document.add_paragraph("drafting note", "Note")
    document.add_paragraph("m").add_run("2", "Raised")
    assert read_text("a.docx", build_docx(document=document)) == "m²"


def test_word_list_numbers(read_text):
    document = docx.Document()
    formats = [("upperRoman", "Article %1", ""), ("decimalZero", "%1.%2", "<w:isLgl/>"), ("lowerLetter", "(%3)", "")]
    levels = "".join(
        f'<w:lvl w:ilvl="{index}"><w:start w:val="1"/><w:numFmt w:val="{kind}"/>{legal}<w:lvlText w:val="{label}"/>'
        "</w:lvl>"
        for index, (kind, label, legal) in enumerate(formats)
    )
    numbering = document.part.numbering_part.element
    numbering.insert(0, parse_xml(f'<w:abstractNum {NAMESPACES} w:abstractNumId="90">{levels}</w:abstractNum>'))
    numbering.append(parse_xml(f'<w:num {NAMESPACES} w:numId="90"><w:abstractNumId w:val="90"/></w:num>'))
    document.add_paragraph("first", "List Number")
    document.add_paragraph("point", "List Bullet")
    document.add_paragraph("second", "List Number")

    def format_item(level, text, mark="", run=None):
        number = f'<w:numPr><w:ilvl w:val="{level}"/><w:numId w:val="90"/></w:numPr>'
        return f"<w:pPr>{number}<w:rPr>{mark}</w:rPr></w:pPr>{format_run(text, mark) if run is None else run}"

    paragraphs = [
        format_item(0, "Rent"),
        format_item(1, "Due"),
        format_run("plain"),
        format_item(2, "hidden", "<w:vanish/>"),
        format_item(2, "", "<w:del/>", "<w:del><w:r><w:delText>deleted</w:delText></w:r></w:del>"),
        format_item(2, "monthly"),
        format_item(0, "Pets"),
    ]
    assert read_text("a.docx", build_docx(*paragraphs, document=document)).splitlines() == [
        "1. first",
        "• point",
        "2. second",
        "Article I Rent",
        "1.01 Due",
        "plain",
        "(a) monthly",
        "Article II Pets",
    ]


def test_word_tables_headers_and_footnotes(read_text):
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Draft"
    document.sections[0].footer.paragraphs[0].text = "Acme"
    table = document.add_table(3, 2)
    for cell, text in zip(table._cells, ["item", "price", "", "5", "deleted", "row"], strict=True):
        cell.text = text
    table.rows[2]._tr.get_or_add_trPr().append(parse_xml(f"<w:del {NAMESPACES}/>"))
    reference = '<w:r><w:footnoteReference w:id="7"/></w:r>'
    file = io.BytesIO(build_docx(format_run("$500") + reference, document=document))
    with zipfile.ZipFile(file, "a") as archive:
        note = f'<w:footnote w:id="7"><w:p>{format_run("Plus tax.")}</w:p></w:footnote>'
        archive.writestr("word/footnotes.xml", f"<w:footnotes {NAMESPACES}>{note}</w:footnotes>")
    assert read_text("a.docx", file.getvalue()) == "Draft\nitem\tprice\n\t5\n$500[1]\nAcme\n[1] Plus tax."


@pytest.mark.parametrize(
    ("markup", "expected"),
    [
        ("10<sup><b>6</b></sup> H<sub>2</sub>O 2<sup>nd</sup> x<sub>max</sub>", "10⁶ H₂O 2nd x_(max)"),
        ('m<span style="vertical-align: super">3</span> <del>30</del>60', "m³ ~~30~~60"),
        ('<input type="checkbox" checked> a <input value="42"><input type="hidden" value="b">', "☒ a 42"),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math>", "(1/(x^2))"),
        ("4<span hidden>b</span><template>c</template><span>2</span>", "42"),
        ('<ol start="4"><li>a<li>b</ol>', "4. a\n 5. b"),
    ],
)
def test_html(read_text, markup, expected):
    assert read_text("a.html", markup.encode()) == expected


@pytest.mark.parametrize(("suffix", "codec"), [(".gz", gzip), (".zst", zstd)])
def test_a_compressed_document(read_text, suffix, codec):
    assert read_text(f"a.html{suffix}", codec.compress(b"<p>text</p>")) == "text"


def build_pdf(*pages, annotations=(), has_form=True):
    """Return a PDF with these content streams, whose first page has `annotations`."""
    references = " ".join(f"{4 + index} 0 R" for index in range(len(annotations)))
    page_ids = range(4 + len(annotations), 4 + len(annotations) + 2 * len(pages), 2)
    form = f"/AcroForm << /Fields [{references}] >>" if annotations and has_form else ""
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {form} >>",
        f"<< /Type /Pages /Kids [{' '.join(f'{number} 0 R' for number in page_ids)}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        *(f"<< /Type /Annot {entries} >>" for entries in annotations),
    ]
    for number, stream in zip(page_ids, pages, strict=True):
        objects += [
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Resources << /Font << /F1 3 0 R >> >> "
            f"/Annots [{references * (number == page_ids[0])}] /Contents {number + 1} 0 R >>",
            f"<< /Length {len(stream)} >>\nstream\n{stream}\nendstream",
        ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n".encode()


def format_lines(*lines, left=72):
    """Return a content stream in which a tab moves to the next table column."""
    return " ".join(
        f"BT /F1 12 Tf {left + 200 * column} {700 - 14 * row} Td ({cell}) Tj ET"
        for row, line in enumerate(lines)
        for column, cell in enumerate(line.split("\t"))
    )


FULL_LINE = "The tenant shall pay the rent, and every other sum that is due under this lease, in full."
SCAN = "q 612 0 0 792 0 0 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["Payment is due within 30", "days of delivery."], "Payment is due within 30 days of delivery."),
        (["Give notice within", "30 days."], "Give notice within 30 days."),
        (["It is governed by the law of New", "York."], "It is governed by the law of New York."),
        ([FULL_LINE, "Interest accrues.", "Next."], f"{FULL_LINE} Interest accrues.\nNext."),
        (["Give a full 30-", "day notice of termi-", "nation."], "Give a full 30-day notice of termination."),
        (["A third party has third-", "party rights."], "A third party has third-party rights."),
        (["The terms are as follows", "", "", "rent is due."], "The terms are as follows\nrent is due."),
        ([FULL_LINE, "1. Rent", "2. Pets"], None),
        (["Acme Ltd", "12 High Street", "Leeds"], None),
        (["red apples", "green pears", "plums"], None),
        (["Customer: Acme Tools of North Leeds", "Date: 3 May"], None),
        (["large red bolt\tin stock", "small nut\tsold out"], "large red bolt in stock\nsmall nut sold out"),
    ],
)
def test_pdf_lines_are_joined_only_where_text_wraps(read_text, lines, expected):
    assert read_text("a.pdf", build_pdf(format_lines(*lines))) == (expected or "\n".join(lines))


def test_pdf_columns_pages_and_rotated_text(read_text):
    lines = ["Payment is due within 30", "days of delivery."]
    columns = format_lines(*lines) + " " + format_lines("Either party may end it with 60", left=330)
    pages = [columns, format_lines("days of notice."), "0 1 -1 0 792 0 cm " + format_lines(*lines)]
    assert read_text("a.pdf", build_pdf(*pages)) == (
        f"{' '.join(lines)}\nEither party may end it with 60 days of notice.\n\n{' '.join(lines)}"
    )


def test_pdf_superscripts_and_subscripts(read_text):
    stream = "BT /F1 12 Tf 72 700 Td (10) Tj /F1 8 Tf 5 Ts (-12) Tj /F1 12 Tf 0 Ts ( g of H) Tj "
    stream += "/F1 8 Tf -3 Ts (2) Tj /F1 12 Tf 0 Ts (O) Tj ET"
    assert read_text("a.pdf", build_pdf(stream)) == "10⁻¹² g of H₂O"


def test_pdf_form_fields(read_text):
    annotations = [
        "/Subtype /Widget /FT /Tx /T (a) /V (4200) /Rect [150 695 250 715]",
        "/Subtype /Widget /FT /Ch /Ff 131072 /T (b) /V (DE) /Opt [[(DE) (Germany)]] /Rect [150 667 250 683]",
        "/Subtype /Widget /FT /Btn /T (c) /V /Yes /AS /Yes /AP << /N << /Yes 3 0 R >> >> /Rect [55 642 67 654]",
        "/Subtype /Widget /FT /Tx /T (d) /V (hidden) /F 2 /Rect [150 642 250 654]",
        "/Subtype /FreeText /Contents (Ann) /Rect [72 500 200 520]",
    ]
    page = format_lines("Amount due:", "", "Country:", "", "Paid")
    text = read_text("a.pdf", build_pdf(page, annotations=annotations))
    assert text == "Amount due: 4200\nCountry: Germany\n☒ Paid\nAnn"
    assert "Amount due: 4200" in read_text("a.pdf", build_pdf(page, annotations=annotations[:1], has_form=False))


def test_scanned_pdf_pages(read_text):
    content = build_pdf(format_lines("Cover"), SCAN, "", f"{SCAN} {format_lines('Page 4')}")
    with pytest.raises(neurodl.DataError, match=r"a\.pdf has no text layer on pages 2, 4;"):
        read_text("a.pdf", content)
    with pytest.warns(neurodl.NeurodlWarning, match="pages 2, 4"):
        assert read_text("a.pdf", content, ", skip_scanned_pages = true") == "Cover\n\nPage 4"


def test_blank_and_recognized_pdf_pages_are_not_scans(read_text):
    content = build_pdf(f"{SCAN} {format_lines('Cover')}", "", f"{SCAN} {format_lines(FULL_LINE)}")
    assert read_text("a.pdf", content) == f"Cover\n\n{FULL_LINE}"
