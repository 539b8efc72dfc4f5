"""The language server, on pygls: diagnostics, hover, go-to-definition, formatting and completion."""

import asyncio
import os
import re
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from neurodl.compiler.checks.loader import read_text
from neurodl.compiler.syntax.tokens import iter_tokens
from neurodl.diagnostics import Diagnostic
from neurodl.editors.analysis import DocumentAnalysis, SymbolInfo
from neurodl.editors.completion import collect_completions
from neurodl.editors.formatter import format_source, normalize_newlines
from neurodl.editors.positions import PositionMap
from neurodl.errors import Error, Source, Span

# Seconds without typing before the documents are checked.
_DEBOUNCE_SECONDS = 0.15
_ITEM_KINDS = {
    "keyword": types.CompletionItemKind.Keyword,
    "type": types.CompletionItemKind.Class,
    "attribute": types.CompletionItemKind.Property,
    "name": types.CompletionItemKind.Variable,
    **dict.fromkeys(("function", "predicate", "aggregator"), types.CompletionItemKind.Function),
}


class NeurodlLanguageServer(LanguageServer):
    def __init__(self) -> None:
        super().__init__("neurodl", version("neurodl"), types.TextDocumentSyncKind.Full)
        self.was_shut_down = False
        self._analyses: dict[str, DocumentAnalysis] = {}
        self._published: dict[str, DocumentAnalysis] = {}
        self._publish_timer: asyncio.TimerHandle | None = None
        self._register_handler(types.TEXT_DOCUMENT_DID_OPEN, self._on_change)
        self._register_handler(types.TEXT_DOCUMENT_DID_CHANGE, self._on_change)
        self._register_handler(types.TEXT_DOCUMENT_DID_SAVE, self._on_change)
        self._register_handler(types.WORKSPACE_DID_CHANGE_WATCHED_FILES, self._on_change)
        self._register_handler(types.TEXT_DOCUMENT_DID_CLOSE, self._on_close)
        self._register_handler(types.TEXT_DOCUMENT_HOVER, self._on_hover)
        self._register_handler(types.TEXT_DOCUMENT_DEFINITION, self._on_definition)
        self._register_handler(types.TEXT_DOCUMENT_FORMATTING, self._on_formatting)
        triggers = types.CompletionOptions(trigger_characters=["$", "@"])
        self._register_handler(types.TEXT_DOCUMENT_COMPLETION, self._on_completion, triggers)
        self._register_handler(types.SHUTDOWN, self._on_shutdown)

    def _register_handler(self, method: str, handler: Callable[[Any], Any], options: Any = None) -> None:
        # pygls sets attributes on a handler, which a bound method does not allow.
        self.feature(method, options)(lambda params: handler(params))

    def _on_shutdown(self, _: None) -> None:
        self.was_shut_down = True

    def _read_import(self, path: Path) -> str:
        """Read the editor's buffer if the file is open, and otherwise the file."""
        real_path = os.path.realpath(path)
        # The dictionary's keys are unquoted URIs, in which a `#` or `%` is ambiguous, so use `document.uri`.
        for document in self.workspace.text_documents.values():
            if os.path.realpath(_get_source_name(document.uri)) == real_path:
                return normalize_newlines(document.source)
        return read_text(path)

    def _try_read_import(self, path: str) -> str | None:
        try:
            return self._read_import(Path(path))
        except OSError, ValueError:
            return None

    def _get_analysis(self, uri: str) -> DocumentAnalysis:
        text = normalize_newlines(self.workspace.get_text_document(uri).source)
        analysis = self._analyses.get(uri)
        if (
            analysis is None
            or analysis.source.text != text
            or any(self._try_read_import(path) != cached_text for path, cached_text in analysis.imports.items())
        ):
            analysis = self._analyses[uri] = DocumentAnalysis(Source(_get_source_name(uri), text), self._read_import)
        return analysis

    def _create_position_map(self, source: Source) -> PositionMap:
        return PositionMap(source.text, self.workspace.position_codec)

    def _create_locator(self, uri: str, document_source: Source) -> Callable[[Span], types.Location]:
        positions = cache(self._create_position_map)
        return lambda span: types.Location(
            uri if span.source is document_source else Path(os.path.abspath(span.source.name)).as_uri(),
            positions(span.source).get_range(span.start, span.end),
        )

    def _on_change(self, _: Any) -> None:
        if self._publish_timer:
            self._publish_timer.cancel()
        self._publish_timer = asyncio.get_running_loop().call_later(_DEBOUNCE_SECONDS, self._publish_diagnostics)

    def _on_close(self, params: types.DidCloseTextDocumentParams) -> None:
        uri = params.text_document.uri
        self._analyses.pop(uri, None)
        self._published.pop(uri, None)
        self.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
        self._on_change(params)

    def _publish_diagnostics(self) -> None:
        """Check every open document, since any of them may import the one that changed."""
        for document in list(self.workspace.text_documents.values()):
            uri, analysis = document.uri, self._get_analysis(document.uri)
            if self._published.get(uri) is not analysis:
                self._published[uri] = analysis
                locate = self._create_locator(uri, analysis.source)
                diagnostics = [
                    _convert_diagnostic(diagnostic, analysis.source, locate)
                    for diagnostic in analysis.diagnostics
                    if diagnostic.span.source is analysis.source or diagnostic.severity == "error"
                ]
                params = types.PublishDiagnosticsParams(uri, diagnostics, document.version)
                self.text_document_publish_diagnostics(params)

    def _find_symbol(self, params: types.HoverParams | types.DefinitionParams) -> SymbolInfo | None:
        analysis = self._get_analysis(params.text_document.uri)
        return analysis.find_symbol(self._create_position_map(analysis.source).get_offset(params.position))

    def _on_hover(self, params: types.HoverParams) -> types.Hover | None:
        if (symbol := self._find_symbol(params)) is None:
            return None
        # The fence must be longer than any run of backticks in the program's strings.
        fence = "`" * max([2, *map(len, re.findall("`+", symbol.signature))]) + "`"
        text = f"{fence}neurodl\n{symbol.signature}\n{fence}\n{symbol.doc}".rstrip()
        symbol_range = self._create_position_map(symbol.span.source).get_range(symbol.span.start, symbol.span.end)
        return types.Hover(types.MarkupContent(types.MarkupKind.Markdown, text), symbol_range)

    def _on_definition(self, params: types.DefinitionParams) -> list[types.Location] | None:
        if (symbol := self._find_symbol(params)) is None:
            return None
        return list(map(self._create_locator(params.text_document.uri, symbol.span.source), symbol.definitions))

    def _on_formatting(self, params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
        uri = params.text_document.uri
        text = self.workspace.get_text_document(uri).source
        try:
            formatted = format_source(Source(_get_source_name(uri), text))
        except Error:
            return None
        normalized = Source(uri, normalize_newlines(text))
        document_range = self._create_position_map(normalized).get_range(0, len(normalized.text))
        return [types.TextEdit(document_range, formatted)] if formatted != text else []

    def _on_completion(self, params: types.CompletionParams) -> list[types.CompletionItem]:
        analysis = self._get_analysis(params.text_document.uri)
        text, positions = analysis.source.text, self._create_position_map(analysis.source)
        end = positions.get_offset(params.position)
        reversed_prefix = re.match(r"\w*[$@]?", text[text.rfind("\n", 0, end) + 1 : end][::-1])
        start = end - len(reversed_prefix[0] if reversed_prefix else "")
        completions = collect_completions(text[:start] + text[end:], *filter(None, analysis.imports.values()))
        sigil, edit_range = text[start:end][:1], positions.get_range(start, end)
        return [
            types.CompletionItem(label, kind=_ITEM_KINDS[kind], text_edit=types.TextEdit(edit_range, label))
            for label, kind in sorted(completions.items())
            if sigil not in ("$", "@") or label.startswith(sigil)
        ]


def _get_source_name(uri: str) -> str:
    return to_fs_path(uri) or "<untitled>"


def _convert_diagnostic(
    diagnostic: Diagnostic, document_source: Source, locate: Callable[[Span], types.Location]
) -> types.Diagnostic:
    lines = [diagnostic.message, *(f"note: {note}" for note in diagnostic.notes)]
    message = "\n".join([*lines, f"hint: {diagnostic.hint}"] if diagnostic.hint else lines)
    span, related = diagnostic.span, None
    if span.source is not document_source:
        related = [types.DiagnosticRelatedInformation(locate(span), diagnostic.message)]
        message, span = f"{span}: {message}", _find_import_span(span.source, document_source)
    severity = types.DiagnosticSeverity.Error if diagnostic.severity == "error" else types.DiagnosticSeverity.Warning
    return types.Diagnostic(
        locate(span).range, message, severity, diagnostic.code, source="neurodl", related_information=related
    )


def _find_import_span(imported: Source, document_source: Source) -> Span:
    """Return the span of the path in the `import` that names `imported`, or else in the first `import`."""
    paths = [
        Span(document_source, path.start, path.end)
        for keyword, path in pairwise(iter_tokens(document_source.text))
        if keyword.kind == "import" and path.kind == "STRING"
    ]
    matches = [path for path in paths if Path(path.text.strip('"')).name == Path(imported.name).name]
    return (matches or paths)[0]
