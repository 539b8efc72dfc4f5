"""Collects the diagnostics of one compilation, without duplicates and up to a limit."""

from collections.abc import Hashable, Iterable, Sequence

from neurodl.diagnostics import limits
from neurodl.diagnostics.codes import INPUT_DEPENDENT, DiagnosticKind
from neurodl.diagnostics.diagnostic import CompileError, Diagnostic
from neurodl.errors import Source, Span
from neurodl.runtime.suggestions import suggest_correction

_MAX_FIELD_LENGTH = 400


class DiagnosticReport:
    def __init__(self) -> None:
        # Each DNF branch of a rule, and each instance of a module, reports the same problems. So they are keyed by
        # code, location and message.
        self._errors: dict[Hashable, Diagnostic] = {}
        self._warnings: dict[Hashable, Diagnostic] = {}
        self._input_errors: dict[Hashable, Diagnostic] = {}

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def add(
        self,
        kind: DiagnosticKind,
        span: Span,
        *,
        notes: Sequence[str] = (),
        hint: str | None = None,
        candidates: Iterable[str] = (),
        **fields: object,
    ) -> None:
        """Add a diagnostic whose templates are filled with `fields`. Raise `CompileError` at the limit on errors.

        If one of `candidates` resembles the field `name`, the hint suggests that candidate.
        """
        errors = self._input_errors if kind.code in INPUT_DEPENDENT else self._errors
        diagnostics = errors if kind.code.startswith("E") else self._warnings
        if len(diagnostics) >= limits.MAX_DIAGNOSTICS:
            return
        fields = {name: _truncate_field(value) if isinstance(value, str) else value for name, value in fields.items()}
        message = kind.message.format(**fields)
        if (key := (kind.code, span.source.name, span.source.text, span.start, span.end, message)) in diagnostics:
            return
        if candidates:
            hint = suggest_correction(str(fields["name"]), candidates) or hint
        hint = hint or (kind.hint and kind.hint.format(**fields))
        diagnostics[key] = Diagnostic(kind.code, span, message, tuple(notes), hint)
        if len(self._errors) >= limits.MAX_DIAGNOSTICS:
            self.raise_if_errors()

    def raise_if_errors(self) -> list[Diagnostic]:
        """Return the warnings and the `INPUT_DEPENDENT` errors. Raise `CompileError` if there is another error."""
        diagnostics = [*self._errors.values(), *self._warnings.values(), *self._input_errors.values()]
        file_order: dict[Source, int] = {}
        diagnostics.sort(key=lambda item: (file_order.setdefault(item.span.source, len(file_order)), item.span.start))
        if self._errors:
            raise CompileError(diagnostics)
        return diagnostics


def format_count(count: int, noun: str) -> str:
    return f"{count or 'no'} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[str], conjunction: str) -> str:
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)


def _truncate_field(text: str) -> str:
    return text if len(text) <= _MAX_FIELD_LENGTH else text[:_MAX_FIELD_LENGTH] + "..."
