"""Extracts a document's text: selects the method by extension, and handles plain text and HTML itself."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from neurodl.errors import DataError
from neurodl.io.read.content import FileContent
from neurodl.io.read.documents.typography import CHECKBOXES, format_script, format_strikethrough
from neurodl.io.write import get_extension

_HTML_EXTENSIONS = (".html", ".htm", ".xhtml")
DOCUMENT_EXTENSIONS = (".txt", ".text", ".md", ".markdown", ".rst", ".log", *_HTML_EXTENSIONS, ".pdf", ".docx")
_MATHML_TEMPLATES = {
    "mfrac": "({}/{})",
    "msup": "{}^{}",
    "msub": "{}_{}",
    "msubsup": "{}_{}^{}",
    "msqrt": "√{}",
    "mroot": "{}^(1/{})",
}


def read_document(path: Path, options: Mapping[str, Any], warn: Callable[[str], None]) -> str:
    """Return the text of `path`. An unknown extension means plain text. Raises `DataError` or `OSError`."""
    content, suffix = FileContent.from_path(path).decompress_content(), get_extension(path.name)
    if suffix == ".pdf":
        from neurodl.io.read.documents.pdf import extract_pdf_text

        return extract_pdf_text(content.read(), content.origin, options.get("skip_scanned_pages", False), warn)
    if suffix == ".docx":
        from neurodl.io.read.documents.word import extract_word_text

        return extract_word_text(content.read(), content.origin)
    extract_text = _extract_html_text if suffix in _HTML_EXTENSIONS else _extract_plain_text
    return extract_text(content, options.get("encoding"), warn)


def _extract_plain_text(content: FileContent, encoding: str | None, warn: Callable[[str], None]) -> str:
    text = content.decode_text(encoding, warn)
    if "\0" in text:
        raise DataError(f"{content.origin} is not text")
    return re.sub(r"\r\n?", "\n", text)


def _extract_html_text(content: FileContent, encoding: str | None, warn: Callable[[str], None]) -> str:
    from charset_normalizer.utils import any_specified_encoding
    from inscriptis.css_profiles import CSS_PROFILES
    from inscriptis.html_engine import Inscriptis
    from inscriptis.model.config import ParserConfig
    from lxml import etree, html

    declared_encoding = any_specified_encoding(content.read())
    # A page that declares Latin-1, or a UTF that does not decode it, is in Windows-1252.
    if not declared_encoding or declared_encoding.startswith(("latin_1", "ascii", "utf")):
        text = content.decode_text(encoding, warn)
    else:
        text = content.decode_text(encoding, warn, declared_encoding)
    try:
        tree = html.document_fromstring(text.encode(), html.HTMLParser(encoding="utf-8", huge_tree=True))
        _rewrite_html_elements(tree)
        return Inscriptis(tree, ParserConfig(css=CSS_PROFILES["strict"])).get_text().strip()
    except etree.ParserError:
        return ""
    except RecursionError:
        raise DataError(f"{content.origin} nests its elements too deeply") from None
    except MemoryError, OverflowError:
        raise DataError(f"{content.origin} is too large to lay out as text") from None


def _rewrite_html_elements(tree: Any) -> None:
    """Rewrite as text the markup that inscriptis ignores but that changes the meaning."""
    from lxml import etree

    etree.strip_elements(tree, "template", "annotation", "annotation-xml", with_tail=False)
    # In reverse document order, an element's descendants are rewritten before it.
    for element in reversed(list(tree.iter(etree.Element))):
        if element.tag in ("sup", "sub", "del", "s", "strike") or "style" in element.attrib:
            _rewrite_styled_text(element)
        if element.tag == "input":
            element.tag, input_type = "span", element.get("type", "text").lower()
            if input_type in ("checkbox", "radio"):
                element.text = CHECKBOXES["checked" in element.attrib]
            elif input_type not in ("hidden", "password"):
                element.text = element.get("value")
        elif element.tag in _MATHML_TEMPLATES or element.tag == "math":
            element[:], element.text = [], _format_mathml(element)


def _rewrite_styled_text(element: Any) -> None:
    """Replace the content of a superscript, subscript or strikethrough `element` by its plain-text form."""
    style = re.search(r"vertical-align:\s*(sup|sub)|line-through", element.get("style", "").lower())
    kind = element.tag if style is None else style[1] or "s"
    if kind in ("sup", "sub", "del", "s", "strike") and element.find(".//script") is None:
        text = element.text_content()
        element[:] = []
        if kind in ("sup", "sub"):
            element.text = format_script(text, "superscript" if kind == "sup" else "subscript")
        else:
            element.text = format_strikethrough(text)


def _format_mathml(element: Any) -> str:
    """Return a MathML `element` as linear text, such as `(a/b)` for a fraction."""
    operands = [re.sub(r"\s+", "", child.text_content()) for child in element.iterchildren("*")]
    if element.tag in ("math", "msqrt"):
        operands = [re.sub(r"\s+", "", element.text_content())]
    template = _MATHML_TEMPLATES.get(element.tag)
    if template is None or template.count("{") != len(operands):
        return "".join(operands)
    return template.format(*(text if re.fullmatch(r"[\d.]+|.", text) else f"({text})" for text in operands))
