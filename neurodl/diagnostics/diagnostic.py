"""A diagnostic, its rendering with a source excerpt and a caret, and the exception for a program with errors."""

from collections.abc import Sequence

from msgspec import Struct

from neurodl.errors import Error, Span
from neurodl.values.escapes import escape_controls

# The number of characters of a long line that are shown before and after the start of the span.
_CONTEXT_BEFORE, _CONTEXT_AFTER = 70, 90


class Diagnostic(Struct, frozen=True):
    code: str
    span: Span
    message: str
    notes: tuple[str, ...] = ()
    hint: str | None = None

    @property
    def severity(self) -> str:
        return "error" if self.code.startswith("E") else "warning"

    def __str__(self) -> str:
        line_number = str(self.span.line)
        margin = " " * len(line_number)
        before, marked, after = _get_excerpt(self.span)
        lines = [
            f"{self.severity}[{self.code}]: {self.message}",
            f"{margin}--> {self.span}",
            f"{line_number} | {before}{marked}{after}".rstrip(),
            f"{margin} | {' ' * _get_display_width(before)}{'^' * max(1, _get_display_width(marked))}",
            *(f"{margin} = note: {note}" for note in self.notes),
            *([f"{margin} = hint: {self.hint}"] if self.hint else []),
        ]
        return "\n".join(map(escape_controls, lines))


class CompileError(Error):
    """Raised for a program with errors. `diagnostics` has all its errors and warnings, in source order."""

    def __init__(self, diagnostics: Sequence[Diagnostic]) -> None:
        super().__init__(diagnostics)
        self.diagnostics = list(diagnostics)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.diagnostics))


def _get_excerpt(span: Span) -> list[str]:
    """Split the first line of `span` into the text before the span, inside it and after it."""
    text = span.source.text
    before = text[max(0, span.start - _CONTEXT_BEFORE - 1) : span.start].rpartition("\n")[2]
    rest = text[span.start : span.start + _CONTEXT_AFTER + 1].partition("\n")[0].removesuffix("\r")
    if len(before) > _CONTEXT_BEFORE:
        before = "..." + before[-_CONTEXT_BEFORE:]
    ellipsis = "..." if len(rest) > _CONTEXT_AFTER else ""
    length = min(span.end - span.start, _CONTEXT_AFTER)
    segments = before, rest[:length], rest[length:_CONTEXT_AFTER] + ellipsis
    return [escape_controls(segment.replace("\t", " ")) for segment in segments]


def _get_display_width(text: str) -> int:
    if text.isascii():  # Avoids importing rich for most warnings.
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
