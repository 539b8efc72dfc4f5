"""Word text extraction.

anydoc parses the document. It ignores hidden text, symbol fonts and superscripts, so the XML is first rewritten to
express those as ordinary text runs.
"""

import io
import re
from collections.abc import Iterable, Iterator
from zipfile import ZipFile

import anydoc
from lxml import etree

from neurodl.errors import DataError
from neurodl.io.read.documents.typography import CHECKBOXES, format_script, format_strikethrough

_MAX_UNCOMPRESSED_BYTES = 1 << 30
_TEXT_PART = r"word/(document|footnotes|endnotes|header|footer)\d*\.xml"
_SYMBOL_FONTS = ("Symbol", "Webdings", "Wingdings", "Wingdings 2", "Wingdings 3")
# The usual code points of glyphs for which mammoth gives rare ones.
_COMMON_SYMBOLS = str.maketrans("μ🞎🞐□❑❒🗹🗷⮽🗸🗶", "µ☐☐☐☐☐☑☒☒✓✗")
# Unicode noncharacters, which carry a tab and a list level's number format through the conversion.
_TAB, _LABEL, _ZERO_PADDED = "\ufdd0", "\ufdd1", "\ufdd2"

type Element = etree._Element


def extract_word_text(data: bytes, origin: str) -> str:
    try:
        document = anydoc.to_document(_rewrite_package(data), "docx")
    except Exception as error:
        raise DataError(f"{origin} is not a readable Word document: {error}") from None
    renderer = _Renderer()
    lines = list(renderer.render_blocks(document.blocks))
    notes = {note.id: note for note in document.notes}
    # Rendering a note may append further references.
    for number, note_id in enumerate(renderer.note_ids, start=1):
        if note_id in notes:
            lines.append(f"[{number}] " + "\n".join(renderer.render_blocks(notes[note_id].blocks)).strip())
    text = re.sub(_ZERO_PADDED + r"(\d*)", lambda match: match[1] and match[1].zfill(2), "\n".join(lines))
    return text.replace(_TAB, "\t").replace(_LABEL, "").replace("\xad", "")


class _Renderer:
    def __init__(self) -> None:
        self.note_ids: list[str] = []

    def render_blocks(self, blocks: Iterable[anydoc.Block]) -> Iterator[str]:
        """Yield a line for each paragraph and for each table row."""
        for block in blocks:
            if block.list:
                for item in block.list.items:
                    lines = list(self.render_blocks(item.blocks))
                    # An item with no label that starts with a list only stands for a skipped level.
                    if item.marker_label or (lines and not item.blocks[0].list):
                        label = "•" if block.list.marker == "bullet" else item.marker_label or ""
                        if item.blocks and item.blocks[0].list:
                            lines.insert(0, "")
                        lines[:1] = [" ".join([label.replace(_LABEL, ""), *lines[:1]]).strip()]
                    yield from lines
            elif block.table:
                for row in block.table.grid:
                    cells = [list(self.render_blocks(slot.cell.blocks if slot.cell else ())) for slot in row]
                    yield from cells[0] if len(cells) == 1 else ["\t".join(map(" ".join, cells))]
            elif block.blocks:
                yield from self.render_blocks(block.blocks)
            elif block.kind == "math":
                yield _format_equation(block.text or "")
            elif text := block.text or self._render_inlines(block.content or ()):
                yield text

    def _render_inlines(self, inlines: Iterable[anydoc.Inline]) -> str:
        text = ""
        for inline in inlines:
            match inline.kind:
                case "text" if inline.style and inline.style.strike:
                    text += format_strikethrough(inline.text or "")
                case "text":
                    text += inline.text or ""
                case "link":
                    text += self._render_inlines(inline.content or ())
                case "line_break":
                    text += "\n"
                case "math":
                    text += " " * text[-1:].isdigit() + _format_equation(inline.text or "")
                case "checkbox":
                    text += CHECKBOXES[bool(inline.checked)]
                case "note_ref" if inline.note_id:
                    if inline.note_id not in self.note_ids:
                        self.note_ids.append(inline.note_id)
                    text += f"[{self.note_ids.index(inline.note_id) + 1}]"
        return text


def _format_equation(latex: str) -> str:
    fraction = re.fullmatch(r"\\frac\{([\w.]+)\}\{(\d[\d.]*|\w)\}", latex)
    return f"{fraction[1]}/{fraction[2]}" if fraction else f"${latex}$"


def _rewrite_package(data: bytes) -> bytes:
    output = io.BytesIO()
    with ZipFile(io.BytesIO(data)) as source, ZipFile(output, "w") as target:
        if sum(member.file_size for member in source.infolist()) > _MAX_UNCOMPRESSED_BYTES:
            raise ValueError(f"its uncompressed size exceeds {_MAX_UNCOMPRESSED_BYTES >> 20:,} MB")
        parser = etree.XMLParser(resolve_entities=False, huge_tree=True)
        trees = {
            name: etree.fromstring(source.read(name), parser)
            for name in source.namelist()
            if re.fullmatch(rf"{_TEXT_PART}|word/(styles|numbering)\d*\.xml|word/_rels/document\d*\.xml\.rels", name)
        }
        roots = {etree.QName(root).localname: root for root in trees.values()}
        styles = {_get_attribute(style, "styleId"): style for style in roots.get("styles", ())}
        for name, root in trees.items():
            if re.fullmatch(_TEXT_PART, name):
                _rewrite_runs(root, styles)
                _remove_invisible_blocks(root, styles)
        if "numbering" in roots:
            _mark_list_labels(roots["numbering"])
        if "document" in roots and "Relationships" in roots:
            _inline_headers_and_footers(roots["document"], roots["Relationships"], trees)
        for name in dict.fromkeys(source.namelist()):
            if name in trees:
                target.writestr(name, etree.tostring(trees[name]))
            else:
                target.writestr(name, b"" if name.startswith("word/media/") else source.read(name))
    return output.getvalue()


def _get_attribute(element: Element | None, name: str = "val") -> str | None:
    return None if element is None else element.get(f"{{{etree.QName(element).namespace}}}{name}")


def _get_run_properties(run: Element, styles: dict[str | None, Element]) -> dict[str, Element]:
    """Return the properties of `run` by name: its own, then those of its style and of its paragraph's style."""
    paragraph = next(run.iterancestors("{*}p"), run)
    sources = [run]
    for reference in (run.find("{*}rPr/{*}rStyle"), paragraph.find("{*}pPr/{*}pStyle")):
        while reference is not None:
            style = styles.get(_get_attribute(reference))
            if style is None or style in sources:
                break
            sources.append(style)
            reference = style.find("{*}basedOn")
    return {
        etree.QName(element).localname: element
        for source in reversed(sources)
        for element in source.iterfind("{*}rPr/{*}*")
    }


def _is_enabled(toggle: Element | None) -> bool:
    return toggle is not None and _get_attribute(toggle) not in ("0", "false", "off")


def _rewrite_runs(root: Element, styles: dict[str | None, Element]) -> None:
    if root.find(".//{*}altChunk") is not None:
        raise ValueError("it embeds another document (`altChunk`); open and save it in Word first")
    namespace = f"{{{etree.QName(root).namespace}}}"
    for run in list(root.iter(f"{namespace}r")):
        properties = _get_run_properties(run, styles)
        if _is_enabled(properties.get("vanish")):
            # The delimiters of a field must stay balanced.
            run[:] = run.findall("{*}fldChar") + run.findall("{*}instrText")
            continue
        if (checkbox := run.find("{*}fldChar/{*}ffData/{*}checkBox")) is not None:
            states = checkbox.findall("{*}checked") + checkbox.findall("{*}default")
            run.addprevious(symbol_run := run.makeelement(run.tag))
            etree.SubElement(symbol_run, f"{namespace}t").text = CHECKBOXES[bool(states) and _is_enabled(states[0])]
        font, script = _get_attribute(properties.get("rFonts"), "ascii"), _get_attribute(properties.get("vertAlign"))
        for child in run.iterchildren("{*}t", "{*}sym", "{*}tab", "{*}ptab", "{*}noBreakHyphen"):
            match etree.QName(child).localname:
                case "tab" | "ptab":
                    text = _TAB
                case "noBreakHyphen":
                    text = "-"
                case "sym":
                    character = chr(int(_get_attribute(child, "char") or "FFFD", 16))
                    text = _decode_symbols(character, _get_attribute(child, "font"))
                case _:
                    text = _decode_symbols(child.text or "", font) if font in _SYMBOL_FONTS else child.text or ""
            child.tag = f"{namespace}t"
            if script in ("superscript", "subscript"):
                text = format_script(text, "superscript" if script == "superscript" else "subscript")
            child.text = text


def _remove_invisible_blocks(root: Element, styles: dict[str | None, Element]) -> None:
    """Remove deleted table rows, and paragraphs whose mark is deleted or hidden, which take no list number."""
    for row_properties in root.findall(".//{*}trPr"):
        if row_properties.find("{*}del") is not None or _is_enabled(row_properties.find("{*}hidden")):
            (row := row_properties.getparent()).getparent().remove(row)
    for paragraph_properties in root.findall(".//{*}p/{*}pPr"):
        mark, paragraph = _get_run_properties(paragraph_properties, styles), paragraph_properties.getparent()
        is_deleted, next_paragraph = "del" in mark or "moveFrom" in mark, paragraph.getnext()
        if is_deleted and next_paragraph is not None and next_paragraph.tag == paragraph.tag:
            index = int(next_paragraph.find("{*}pPr") is not None)
            next_paragraph[index:index] = paragraph[1:]
        if (is_deleted or _is_enabled(mark.get("vanish"))) and paragraph.find(".//{*}t") is None:
            paragraph.getparent().remove(paragraph)


def _decode_symbols(text: str, font: str | None) -> str:
    """Word stores a symbol font's character as its byte, or as that byte plus 0xF000."""
    from mammoth.docx.dingbats import dingbats

    def decode_character(character: str) -> str:
        is_private = 0xF000 <= ord(character) <= 0xF0FF
        code_point = dingbats.get((font, ord(character) - 0xF000 * is_private))
        return chr(code_point) if code_point else "\ufffd" if is_private else character

    return "".join(map(decode_character, text)).translate(_COMMON_SYMBOLS)


def _mark_list_labels(numbering: Element) -> None:
    """Make anydoc report every label as text, and mark the numbers that Word pads, as in `Section 1.01`."""
    for level in numbering.iter("{*}lvl"):
        label = level.find("{*}lvlText")
        if not (text := _get_attribute(label)) or _get_attribute(level.find("{*}numFmt")) == "bullet":
            continue
        for other in level.getparent().iterfind("{*}lvl"):
            if _get_attribute(other.find("{*}numFmt")) == "decimalZero":
                placeholder = f"%{int(_get_attribute(other, 'ilvl') or 0) + 1}"
                text = text.replace(placeholder, _ZERO_PADDED + placeholder)
        label.set(f"{{{etree.QName(label).namespace}}}val", _LABEL + text)


def _inline_headers_and_footers(document: Element, relationships: Element, trees: dict[str, Element]) -> None:
    """Move each page header to the start of the body, and each footer to its end."""
    body = document.find("{*}body")
    part_by_id = {item.get("Id"): "word/" + item.get("Target").rpartition("/")[2] for item in relationships}
    for reference in list(document.iter("{*}headerReference", "{*}footerReference")):
        kind = _get_attribute(reference, "type")
        if kind == "even" or (kind == "first" and not _is_enabled(reference.getparent().find("{*}titlePg"))):
            continue
        part = part_by_id.get(next(value for key, value in reference.items() if key.endswith("}id")))
        index = 0 if reference.tag.endswith("headerReference") else len(body)
        body[index:index] = list(trees.get(part or "", ()))
