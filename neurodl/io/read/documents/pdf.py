"""PDF text extraction with PDFium: the text layer and form fields, with paragraphs inferred from line geometry."""

import ctypes
import math
import re
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median
from typing import Any

import pypdfium2
import pypdfium2.raw as pdfium
from msgspec import Struct

from neurodl.errors import DataError
from neurodl.io.read.documents.typography import CHECKBOXES, format_script

# PDFium may be called by only one thread at a time.
_PDFIUM_LOCK = threading.Lock()
# PDFium's code for a hyphen at the end of a line, after which it reports no line break.
_LINE_END_HYPHEN = "\x02"
_LIST_LABEL = re.compile(r"([•◦▪●■☐☒*–-]|\(?(\d{1,3}(\.\d+)*|[A-Za-z]|[ivxIVX]+)[.)])\s")
_FIELD_LABEL = re.compile(r"[A-Z][^:.,]{0,30}:\s")
_SENTENCE_END = re.compile(r"[.:;!?。！？：][\"”’)]?$")
_CLAUSE_END = re.compile(_SENTENCE_END.pattern + r"|[;,] (and|or)$")
# Chinese and Japanese put no spaces between words.
_UNSPACED_CHARACTER = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
# The text that a scanner or a court may stamp on a scanned page is at most this long.
_MAX_STAMP_LENGTH = 40
# A page with no text and more paths than this shows a drawing, or text that was converted to outlines.
_MAX_BLANK_PAGE_PATHS = 20


class _PdfWord(Struct):
    """Coordinates are in points, with `bottom` below `top` as the text is read."""

    text: str
    left: float
    bottom: float
    right: float
    top: float

    @property
    def height(self) -> float:
        return self.top - self.bottom


type _PdfLine = list[_PdfWord]


def extract_pdf_text(data: bytes, origin: str, skip_scanned_pages: bool, warn: Callable[[str], None]) -> str:
    texts, scanned_pages = [], []
    try:
        with _PDFIUM_LOCK, pypdfium2.PdfDocument(data) as document:
            if document.get_formtype() == pdfium.FORMTYPE_XFA_FULL:
                raise DataError(f"{origin} is an XFA form, whose pages hold no content; print it to a PDF first")
            document.init_forms()
            for number, page in enumerate(document, start=1):
                lines = _extract_lines(page.get_textpage())
                for field in _extract_fields(page):
                    _insert_field(lines, field)
                texts.append(_join_lines(lines, page.get_cropbox()))
                if _is_scanned(page, texts[-1], is_cover=number == 1 < len(document)):
                    scanned_pages.append(str(number))
                page.close()
    except pypdfium2.PdfiumError as error:
        raise DataError(f"{origin} is not a readable PDF: {error}") from None
    if not any(texts):
        raise DataError(f"{origin} has no text layer; if it is a scan, run OCR on it first")
    if scanned_pages:
        message = f"{origin} has no text layer on page{'s' * (len(scanned_pages) > 1)} {', '.join(scanned_pages)}"
        if not skip_scanned_pages:
            raise DataError(f"{message}; run OCR on it first, or read the rest with `skip_scanned_pages = true`")
        warn(message)
    return _resolve_hyphens(_join_pages(list(filter(None, texts))))


def _is_scanned(page: Any, text: str, is_cover: bool) -> bool:
    """Whether the page's content is in images or outlines. A blank page, or one with only a logo, is not."""
    if len(text) > _MAX_STAMP_LENGTH or (text and is_cover):
        return False
    path_count, image_area = 0, 0.0
    for item in page.get_objects():
        path_count += item.type == pdfium.FPDF_PAGEOBJ_PATH
        if item.type == pdfium.FPDF_PAGEOBJ_IMAGE:
            bounds = item.get_bounds()
            while item := item.container:
                bounds = item.get_matrix().on_rect(*bounds)
            image_area += (bounds[2] - bounds[0]) * (bounds[3] - bounds[1])
    coverage = image_area / (page.get_width() * page.get_height())
    return coverage > 0.8 if text else coverage > 0.02 or path_count > _MAX_BLANK_PAGE_PATHS


def _extract_lines(text_page: Any) -> list[_PdfLine]:
    lines: list[_PdfLine] = []
    for separator, token in _extract_tokens(text_page):
        if not lines:
            lines.append([token])
            continue
        word = lines[-1][-1]
        gap = (token.left - word.right) / (word.height or 1)
        # PDFium may report a line break around a superscript, and reports none after a hyphen.
        is_beside = -0.2 < gap < 1 and _overlaps_vertically(word, token)
        if word.text.endswith(_LINE_END_HYPHEN) or ("\n" in separator and not is_beside):
            lines.append([token])
        elif separator and not (gap < 0.15 and "\n" in separator):
            lines[-1].append(token)
        else:
            word.text += _format_token(token, word)
            word.right = max(word.right, token.right)
    return lines


def _extract_tokens(text_page: Any) -> Iterator[tuple[str, _PdfWord]]:
    """Yield each word with the whitespace before it. Digits are tokens of their own, as they may be raised."""
    handle, rect = text_page.raw, pdfium.FS_RECTF()
    text = "".join([chr(pdfium.FPDFText_GetUnicode(handle, index)) for index in range(text_page.count_chars())])
    quarter_turns = round(pdfium.FPDFText_GetCharAngle(handle, len(text) // 2) / (math.pi / 2)) % 4

    def get_box(index: int) -> tuple[float, float, float, float]:
        pdfium.FPDFText_GetLooseCharBox(handle, index, rect)
        box = rect.left, rect.bottom, rect.right, rect.top
        for _ in range(quarter_turns):
            box = -box[3], box[0], -box[1], box[2]
        return box

    for match in re.finditer(r"(\s*+)([-−+]?\d|[^\s\d\x02]*+\x02|(?:[^\s\d\x02−+-]|[-−+](?!\d))++)", text):
        left, bottom, right, top = get_box(match.start(2))
        last_box = get_box(match.end() - 1) if len(match[2]) > 1 else (left, bottom, right, top)
        yield match[1], _PdfWord(match[2], min(left, last_box[0]), bottom, max(right, last_box[2]), top)


def _format_token(token: _PdfWord, word: _PdfWord) -> str:
    """Return the text of `token`, as a superscript or subscript if it is a small digit off the baseline of `word`."""
    offset = (token.top + token.bottom - word.top - word.bottom) / 2
    if token.text[-1].isdigit() and token.height < 0.85 * word.height and abs(offset) > 0.12 * word.height:
        return format_script(token.text, "superscript" if offset > 0 else "subscript")
    return token.text


def _overlaps_vertically(first: _PdfWord, second: _PdfWord) -> bool:
    return min(first.top, second.top) - max(first.bottom, second.bottom) > 0.4 * min(first.height, second.height)


def _extract_fields(page: Any) -> Iterator[_PdfWord]:
    """Yield the visible value of each form field, and each text that was typed over the page."""
    for index in range(pdfium.FPDFPage_GetAnnotCount(page)):
        annotation, rect = pdfium.FPDFPage_GetAnnot(page, index), pdfium.FS_RECTF()
        try:
            hidden_flags = pdfium.FPDF_ANNOT_FLAG_HIDDEN | pdfium.FPDF_ANNOT_FLAG_NOVIEW
            if not pdfium.FPDFAnnot_GetFlags(annotation) & hidden_flags and (
                text := _get_annotation_text(page.formenv, annotation).strip()
            ):
                pdfium.FPDFAnnot_GetRect(annotation, rect)
                (left, right), (bottom, top) = (sorted((rect.left, rect.right)), sorted((rect.bottom, rect.top)))
                yield _PdfWord(re.sub(r"\r\n?", "\n", text), left, bottom, right, top)
        finally:
            pdfium.FPDFPage_CloseAnnot(annotation)


def _get_annotation_text(form: Any, annotation: Any) -> str:
    subtype = pdfium.FPDFAnnot_GetSubtype(annotation)
    if subtype == pdfium.FPDF_ANNOT_FREETEXT:
        return _get_string(pdfium.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if subtype != pdfium.FPDF_ANNOT_WIDGET:
        return ""
    match pdfium.FPDFAnnot_GetFormFieldType(form, annotation):
        case -1:
            # The document has no form dictionary, as happens when PDFs are merged.
            return _get_string(pdfium.FPDFAnnot_GetStringValue, annotation, b"V")
        case pdfium.FPDF_FORMFIELD_CHECKBOX | pdfium.FPDF_FORMFIELD_RADIOBUTTON:
            return CHECKBOXES[bool(pdfium.FPDFAnnot_IsChecked(form, annotation))]
        case pdfium.FPDF_FORMFIELD_PUSHBUTTON | pdfium.FPDF_FORMFIELD_SIGNATURE:
            return ""
        case pdfium.FPDF_FORMFIELD_TEXTFIELD if (
            pdfium.FPDFAnnot_GetFormFieldFlags(form, annotation) & pdfium.FPDF_FORMFLAG_TEXT_PASSWORD
        ):
            return ""
    labels = [
        _get_string(pdfium.FPDFAnnot_GetOptionLabel, form, annotation, index)
        for index in range(pdfium.FPDFAnnot_GetOptionCount(form, annotation))
        if pdfium.FPDFAnnot_IsOptionSelected(form, annotation, index)
    ]
    return ", ".join(labels) or _get_string(pdfium.FPDFAnnot_GetFormFieldValue, form, annotation)


def _get_string(getter: Callable[..., int], *arguments: Any) -> str:
    byte_count = getter(*arguments, None, 0)
    buffer = ctypes.create_string_buffer(byte_count)
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(pdfium.FPDF_WCHAR)), byte_count)
    return buffer.raw[:-2].decode("utf-16-le", "replace")


def _insert_field(lines: list[_PdfLine], field: _PdfWord) -> None:
    """Insert `field` into the nearest line at its height, else as a line below the text that is above it."""
    if candidates := [line for line in lines if _overlaps_vertically(line[0], field)]:
        line = min(
            candidates, key=lambda line: (max(0, line[0].left - field.right, field.left - line[-1].right), -line[0].top)
        )
        field.bottom, field.top = line[0].bottom, line[0].top
        line.insert(sum(word.left < field.left for word in line), field)
        return
    above = [index for index, line in enumerate(lines) if line[0].bottom > field.bottom]
    nearest_index = min(above, key=lambda index: (lines[index][0].bottom, -index), default=-1)
    lines.insert(nearest_index + 1, [field])


def _join_lines(lines: list[_PdfLine], page_box: tuple[float, float, float, float]) -> str:
    if not lines:
        return ""
    line_spacing = median([first[0].bottom - second[0].bottom for first, second in pairwise(lines)] or [0])
    blocks = [[lines[0]]]
    for line, next_line in pairwise(lines):
        if _is_directly_below(line, next_line, line_spacing):
            blocks[-1].append(next_line)
        else:
            blocks.append([next_line])
    # Margins are taken to be symmetric.
    page_margin = page_box[2] + page_box[0] - min(line[0].left for line in lines)
    text = "\n".join(_join_block(block, page_margin) for block in blocks)
    # PDFium gives a character outside the Basic Multilingual Plane as two surrogates.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _is_directly_below(line: _PdfLine, next_line: _PdfLine, line_spacing: float) -> bool:
    last, first = line[-1], next_line[0]
    max_spacing = min(max(1.3 * last.height, 1.15 * line_spacing), 2.6 * last.height)
    return (
        0.5 * last.height < last.bottom - first.bottom < max_spacing
        and abs(last.height - first.height) < 0.2 * last.height
        and first.left < last.right
        and line[0].left < next_line[-1].right + 6 * last.height
    )


def _join_block(block: list[_PdfLine], page_margin: float) -> str:
    """Join the evenly spaced lines of `block`, with a line break only where the text does not wrap."""
    right_edge = max(line[-1].right for line in block)
    fragments = [_get_text(block[0])]
    for line, next_line in pairwise(block):
        if not _is_wrapped(line, next_line, right_edge, page_margin):
            separator = "\n"
        else:
            separator = "" if _is_unspaced(line, next_line) or re.search(r"\w[-–]$", line[-1].text) else " "
        fragments += [separator, _get_text(next_line)]
    return "".join(fragments)


def _get_text(line: _PdfLine) -> str:
    return " ".join([word.text for word in line])


def _is_unspaced(line: _PdfLine, next_line: _PdfLine) -> bool:
    return bool(_UNSPACED_CHARACTER.match(line[-1].text[-1]) and _UNSPACED_CHARACTER.match(next_line[0].text))


def _is_wrapped(line: _PdfLine, next_line: _PdfLine, right_edge: float, page_margin: float) -> bool:
    """Whether `next_line` continues `line`, judged by punctuation and by whether its first word would have fit."""
    if _is_table_row(line) or _is_table_row(next_line):
        return False
    text, next_text, is_unspaced = _get_text(line), _get_text(next_line), _is_unspaced(line, next_line)
    required_right = line[-1].right + line[-1].height + (0 if is_unspaced else next_line[0].right - next_line[0].left)
    is_full = required_right > right_edge and (len(text) > 15 if is_unspaced else len(line) > 4)
    # The longest line of a block is always full, so only the page's margin is conclusive.
    reaches_margin = is_full and required_right > page_margin
    if _LIST_LABEL.match(next_text):
        return reaches_margin and not _CLAUSE_END.search(text)
    if _SENTENCE_END.search(text) or _FIELD_LABEL.match(next_text):
        return reaches_margin
    if next_text[0].islower():
        return len(line) > 2 or (len(line) > 1 and bool(_SENTENCE_END.search(next_text)))
    if text[-1].isdigit():
        return reaches_margin
    return is_full or (len(line) > 2 and line[-1].text.islower() and next_text[0].isdigit())


def _is_table_row(line: _PdfLine) -> bool:
    # A tab stop often follows a list label or a section number.
    words = line[1:] if _LIST_LABEL.match(f"{line[0].text} ") or re.fullmatch(r"\d+(\.\d+)+", line[0].text) else line
    return any(second.left - first.right > 2.5 * first.height for first, second in pairwise(words))


def _join_pages(texts: list[str]) -> str:
    """Separate pages with an empty line, unless a sentence continues on the next page."""
    fragments = texts[:1]
    for text, next_text in pairwise(texts):
        last_line = text.rpartition("\n")[2]
        continues = next_text[0].islower() and last_line.count(" ") > 3 and not _SENTENCE_END.search(last_line)
        fragments += [" " if continues and not _LIST_LABEL.match(next_text) else "\n\n", next_text]
    return "".join(fragments)


def _resolve_hyphens(text: str) -> str:
    """Rejoin each word that a hyphen splits over two lines. A compound such as `third-party` keeps its hyphen."""
    pattern = rf"\b(\w*){_LINE_END_HYPHEN}\s*(\w*)"
    if _LINE_END_HYPHEN not in text:
        return text
    other_text = re.sub(pattern, "", text).lower()
    words = set(re.findall(r"\w+", other_text))

    def join_fragments(match: re.Match[str]) -> str:
        prefix, suffix = match[1].lower(), match[2].lower()
        is_compound = prefix + suffix not in words and (
            f"{prefix}-{suffix}" in other_text
            or {prefix, suffix} <= words
            or prefix in ("non", "self")
            or not (match[1].isalpha() and match[2].islower())
        )
        return match[1] + "-" * is_compound + match[2]

    return re.sub(pattern, join_fragments, text).replace(_LINE_END_HYPHEN, "-")
