"""Reads and parses a program and its imports, by an iterative depth-first search that detects import cycles.

A file is parsed once for each namespace that it is imported into.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from neurodl.compiler.syntax import tree
from neurodl.compiler.syntax.parser import parse_source
from neurodl.compiler.syntax.tokens import iter_tokens
from neurodl.diagnostics import DiagnosticReport, codes, limits
from neurodl.errors import DataError, Source

type ImportReader = Callable[[Path], str]


class LoadedProgram(Struct):
    # The items of a file's imports precede its own.
    items: list[tree.ItemNode] = []
    # The real path of each module, by its namespace, such as `g.` or `g.units.`.
    module_paths: dict[str, str] = {}
    # The names in the rules that have syntax errors. Those rules may define them.
    skipped_names: set[str] = set()
    # The number of characters in all files.
    source_length: int = 0
    # Whether a declaration may be missing because of an error.
    is_incomplete: bool = False

    def parse_items(self, source: Source, report: DiagnosticReport, keyword: str | None = None) -> list[tree.ItemNode]:
        """Return the valid items of `source`, and record what its syntax errors may have hidden."""
        result = parse_source(source, report, keyword)
        skipped = [token for span in result.skipped_spans for token in iter_tokens(span.text)]
        self.skipped_names.update(source.namespace + token.text for token in skipped if token.kind == "NAME")
        self.is_incomplete |= any(token.kind in ("type", "const", "import", "UNCLOSED") for token in skipped)
        self.is_incomplete |= bool(result.skipped_spans) and not result.items
        self.source_length += len(source.text)
        return [
            item for item in result.items if not (source.namespace and isinstance(item.statement, tree.QueryStatement))
        ]


def read_text(path: Path) -> str:
    """Read at most one character more than the size limit, which is enough to report it."""
    with open(path, encoding="utf-8-sig") as file:
        return file.read(limits.MAX_CHARACTERS + 1)


def read_source(path: str | os.PathLike[str]) -> Source:
    try:
        return Source(os.fspath(path), read_text(Path(path)))
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read the program {os.fspath(path)!r}: {_describe_read_error(error)}") from error


def load_program(
    source: Source, queries: Sequence[str], evidence: Sequence[str], read_import: ImportReader, report: DiagnosticReport
) -> LoadedProgram:
    """Parse `source`, its imports, and the texts in `queries` (which replace its own) and `evidence`.

    Raise `CompileError` if a declaration may be missing, since that could be the cause of any later error.
    """
    program = _load_with_imports(source, read_import, report)
    replaced = [item.statement for item in program.items if isinstance(item.statement, tree.QueryStatement)]
    if queries:
        program.items = [item for item in program.items if not isinstance(item.statement, tree.QueryStatement)]
    for keyword, texts in (("query", queries), ("evidence", evidence)):
        for text in texts:
            for item in program.parse_items(Source(f"<{keyword}>", text), report, keyword):
                _inherit_clauses(item.statement, replaced)
                program.items.append(item)
    if program.is_incomplete:
        report.raise_if_errors()
    return program


def _inherit_clauses(query: tree.SyntaxNode, replaced: Sequence[tree.QueryStatement]) -> None:
    """If `query` is only a relation's name, and one of `replaced` has that name, copy its `order by` and `limit`."""
    if isinstance(query, tree.QueryStatement) and isinstance(query.subject, tree.Name):
        matches = [node for node in replaced if node.subject.span.text == query.subject.text]
        if len(matches) == 1 and not (query.order or query.limit):
            query.order, query.limit = matches[0].order, matches[0].limit


def _load_with_imports(source: Source, read_import: ImportReader, report: DiagnosticReport) -> LoadedProgram:
    program = LoadedProgram()
    # By real path, outermost first: the files being imported, each with its items and its remaining imports.
    stack: dict[str, tuple[Source, list[tree.ItemNode], Iterator[tree.Import]]] = {}
    # Pairs of a namespace and a real path.
    loaded_files: set[tuple[str, str]] = set()
    module_file_count = 0

    def push_file(file: Source) -> None:
        items = program.parse_items(file, report)
        imports = (item.statement for item in items if isinstance(item.statement, tree.Import))
        stack[os.path.realpath(file.name)] = file, items, imports

    push_file(source)
    while stack:
        importer, items, imports = next(reversed(stack.values()))
        if (statement := next(imports, None)) is None:
            program.items += items
            loaded_files.add((importer.namespace, stack.popitem()[0]))
            continue
        path = Path(importer.name).parent / statement.path
        namespace = f"{importer.namespace}{statement.alias.text}." if statement.alias else importer.namespace
        try:
            if (real_path := os.path.realpath(path)) in stack:
                cycle = [file.name for file, _, _ in stack.values()][list(stack).index(real_path) :]
                note = " imports ".join([*cycle, cycle[0]])
                report.add(codes.IMPORT_CYCLE, statement.span, path=cycle[0], notes=[note])
                program.is_incomplete |= bool(namespace)
            elif statement.alias and program.module_paths.setdefault(namespace, real_path) != real_path:
                alias = statement.alias
                report.add(codes.DUPLICATE_DECLARATION, alias.span, category="module", name=alias.text)
                program.is_incomplete = True
            elif (namespace, real_path) not in loaded_files:
                if (module_file_count := module_file_count + bool(namespace)) > limits.MAX_MODULE_FILES:
                    report.add(codes.TOO_MANY_IMPORTS, statement.span, limit=limits.MAX_MODULE_FILES)
                    report.raise_if_errors()
                push_file(Source(str(path), read_import(path), namespace))
        except (OSError, ValueError, DataError) as error:
            reason = _describe_read_error(error.__cause__ or error)
            report.add(codes.BAD_IMPORT, statement.span, path=str(path), reason=reason)
            program.is_incomplete = True
    return program


def _describe_read_error(error: BaseException) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it is not UTF-8 text"
    return getattr(error, "strerror", None) or str(error)
