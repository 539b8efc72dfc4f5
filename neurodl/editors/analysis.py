"""Checks a document, and looks up the symbol at an offset for hover and go-to-definition."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct, structs

from neurodl.compiler.checks import check_source
from neurodl.compiler.checks.resolve import hir, plugins
from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.checks.types.descriptions import describe_types
from neurodl.compiler.checks.types.inference import TypeVariable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import CompileError
from neurodl.errors import Source, Span
from neurodl.foreign.function import Function
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import ParameterType, Signature
from neurodl.library.aggregators import AGGREGATORS
from neurodl.values.types import Type

# A relation may be written as thousands of separate facts.
_MAX_DEFINITIONS = 100
_TYPE_DEFINITIONS = tree.Alias | tree.Enum | tree.DataType


class SymbolInfo(Struct):
    span: Span
    # In the syntax of a declaration.
    signature: str
    definitions: list[Span]
    doc: str = ""


class DocumentAnalysis:
    """Symbols are available even in a program with errors, unless a declaration has a syntax error."""

    def __init__(self, source: Source, read_import: Callable[[Path], str]) -> None:
        self.source = source
        # The text of each import by its real path, or None if it cannot be read.
        self.imports: dict[str, str | None] = {}
        self._items: Sequence[tree.ItemNode] = ()
        self._rules: list[hir.HirRule] = []

        def read_and_record(path: Path) -> str:
            self.imports[real_path := os.path.realpath(path)] = None
            self.imports[real_path] = text = read_import(path)
            return text

        try:
            self.diagnostics = check_source(source, read_import=read_and_record, on_resolved=self._store_resolution)[1]
        except CompileError as error:
            self.diagnostics = error.diagnostics

    def _store_resolution(self, items: Sequence[tree.ItemNode], symbols: SymbolTable, program: hir.HirProgram) -> None:
        self._items, self._symbols, self._rules = items, symbols, program.rules

    def find_symbol(self, offset: int) -> SymbolInfo | None:
        """Return the symbol whose name contains `offset`, or starts or ends there."""

        def contains_offset(span: Span) -> bool:
            return span.source is self.source and span.start <= offset <= span.end

        for node, _ in _walk_nodes([rule for rule in self._rules if contains_offset(rule.span)]):
            for span in filter(contains_offset, node.spans if isinstance(node, hir.HirVariable) else ()):
                if span.text in (node.name.rstrip("'"), "_"):
                    return SymbolInfo(span, f"{span.text}: {_format_type(node.type_var)}", node.spans[:1])
        for node, parent in _walk_nodes([item for item in self._items if contains_offset(item.span)]):
            if isinstance(node, tree.Import):
                path = Path(self.source.name).parent / node.path
                return SymbolInfo(node.span, f'import "{path}"', [Span(Source(str(path), ""), 0, 0)])
            if isinstance(node, tree.ArgumentNode) and isinstance(parent, tree.AtomNode):  # noqa: SIM102
                if node.name and contains_offset(node.name.span):
                    return self._describe_column(parent.name, node.name)
            if isinstance(node, tree.Name) and contains_offset(node.span):
                return self._describe_name(node, parent)
            if isinstance(node, tree.NamedNode) and contains_offset(node.name_span):
                return self._describe_application(node, parent)
        return None

    def _get_statements(self, kind: Any) -> list[Any]:
        return [item.statement for item in self._items if isinstance(item.statement, kind)]

    def _describe_column(self, relation_name: str, name: tree.Name) -> SymbolInfo | None:
        headers = (header for node in self._get_statements(tree.TypeStatement) for header in node.headers)
        for column in (column for header in headers if header.name == relation_name for column in header.columns):
            if column.name and column.name.text == name.text:
                return SymbolInfo(name.span, column.span.text, [column.name.span])
        return None

    def _describe_name(self, name: tree.Name, parent: Any) -> SymbolInfo | None:
        if isinstance(parent, tree.SortKeyNode):
            statements = self._get_statements(tree.QueryStatement)
            subject = next(node.subject for node in statements if any(key is parent for key in node.order or ()))
            return self._describe_column(subject.text if isinstance(subject, tree.Name) else subject.name, name)
        is_limit = getattr(parent, "limit", None) is name
        if isinstance(parent, tree.SetStatement | tree.AggregateRule | tree.QueryStatement) and not is_limit:
            return self._describe_relation(name.span) if name.text in self._symbols.relations else None
        is_type = getattr(parent, "type", None) is name or getattr(parent, "result", None) is name
        if not is_type and not isinstance(parent, _TYPE_DEFINITIONS):
            if isinstance(parent, tree.ColumnNode | tree.ArgumentNode) and parent.name is name:
                return None
            if constant := self._symbols.constants.get(name.text):
                types, enum = constant.literal.allowed_types, self._symbols.enum_by_member.get(name.text)
                annotation = f": {enum or TypeVariable(types).type.value}" if enum or len(types) == 1 else ""
                value = constant.literal.value if enum else constant.literal.span.text
                return SymbolInfo(name.span, f"const {name.text}{annotation} = {value}", [constant.span])
        for statement in self._get_statements(_TYPE_DEFINITIONS):
            if statement.name.text == name.text:
                return SymbolInfo(name.span, statement.span.text, [statement.name.span])
        return None

    def _describe_application(self, node: tree.NamedNode, parent: Any) -> SymbolInfo | None:
        """Describe the aggregator, variant, relation, predicate or function that `node` names."""
        name, span, symbols = node.name, node.name_span, self._symbols
        if isinstance(node, tree.AggregatorNode):
            return SymbolInfo(span, name, [], AGGREGATORS[name].doc) if name in AGGREGATORS else None
        is_term = isinstance(parent, tree.AtomNode | tree.New | tree.Case | tree.ConstDefinition | tree.DataType)
        if is_term and (variant := symbols.variants.get(name)):
            return SymbolInfo(span, variant.span.text, [variant.span])
        if name in symbols.relations and not getattr(node, "type_args", None):
            return self._describe_relation(span)
        if declaration := self._describe_declaration(span):
            return declaration
        foreign = (
            symbols.functions.get(name)
            or symbols.find_predicate(name, span, has_type_args=True)
            or plugins.load_plugin(plugins.BUILTINS, name, span, symbols.report)
        )
        return SymbolInfo(span, _format_signature(foreign), [], foreign.doc) if foreign else None

    def _describe_declaration(self, span: Span) -> SymbolInfo | None:
        statements = self._get_statements(tree.TypeStatement)
        if headers := [header for node in statements for header in node.headers if header.name == span.text]:
            return SymbolInfo(span, f"type {headers[0].span.text}", [header.name_span for header in headers])
        return None

    def _describe_relation(self, span: Span) -> SymbolInfo:
        """A relation's definition is its declaration or, if it has none, each of its facts and rules."""
        if declaration := self._describe_declaration(span):
            return declaration
        relation = self._symbols.relations[span.text]
        columns = list(map(_format_type, relation.columns))
        for index, name in relation.column_names.items():
            columns[index] = f"{name}: {columns[index]}"
        definitions = (definition for item in self._items for definition in tree.get_definitions(item.statement))
        spans = [name_span for name, name_span in definitions if name == relation.name]
        return SymbolInfo(span, f"type {relation.name}({', '.join(columns)})", spans[:_MAX_DEFINITIONS])


def _walk_nodes(roots: Sequence[Struct]) -> Iterator[tuple[Any, Any]]:
    """Yield each syntax tree or HIR node under `roots`, with its parent."""
    stack: list[tuple[Any, Any]] = [(root, None) for root in reversed(roots)]
    while stack:
        node, parent = stack.pop()
        if isinstance(node, list):
            stack += [(child, parent) for child in node]
        elif type(node).__module__ in (tree.__name__, hir.__name__):
            yield node, parent
            stack += [(child, node) for child in structs.astuple(node)]


def _format_type(type_var: TypeVariable) -> str:
    return type_var.find_root().enum or type_var.type.value


def _format_parameter(type_: ParameterType) -> str:
    return type_.value if isinstance(type_, Type) else describe_types(type_.allowed_types).replace("`", "")


def _format_signature(foreign: Function | Predicate) -> str:
    if isinstance(foreign, Function):
        return "\n".join(foreign.name + _format_overload(signature) for signature in foreign.signatures)
    columns = zip(foreign.columns, foreign.bound, strict=True)
    formatted = ", ".join(f"{'bound' if bound else 'free'} {_format_parameter(type_)}" for type_, bound in columns)
    return f"{foreign.name}({formatted})"


def _format_overload(signature: Signature) -> str:
    required = len(signature.parameters) - signature.optional
    formatted = [
        _format_parameter(type_) + "?" * (index >= required) for index, type_ in enumerate(signature.parameters)
    ]
    formatted += [f"{_format_parameter(signature.rest)}..."] if signature.rest else []
    return f"({', '.join(formatted)}) -> {_format_parameter(signature.result)}"
