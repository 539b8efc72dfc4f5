"""`@foreign_attribute`: macros that inspect an item through Scallop's AST interface, and may replace it."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec import Struct

from neurodl.compiler.checks.resolve.attributes import evaluate_arguments
from neurodl.compiler.checks.resolve.symbol_table import BUILTIN_TYPES
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import DiagnosticReport, codes
from neurodl.errors import Span, UsageError
from neurodl.library.extensions import DecoratedFunction, Extension
from neurodl.scallopy.types import DeclaredType


class ForeignAttribute(DecoratedFunction):
    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(function, function, name)
        self.name = name or function.__name__


def foreign_attribute(function: Callable[..., Any] | None = None, *, name: str | None = None) -> Any:
    """Make `function(item, *arguments, **options)` the attribute `@name`, once a context has registered it."""
    return partial(ForeignAttribute, name=name) if function is None else ForeignAttribute(function, name)


class Identifier(str):
    """A string that also has the `name` attribute of Scallop's identifier nodes."""

    @property
    def name(self) -> str:
        return str(self)


class Adornment(Struct, frozen=True):
    mode: str

    def is_bound(self) -> bool:
        return self.mode == "bound"

    def is_free(self) -> bool:
        return self.mode == "free"


class ArgumentBinding(Struct, frozen=True):
    """One column of a declaration, with the field names of Scallop."""

    name: Identifier | None
    ty: DeclaredType
    adornment: Adornment | None


class ScallopDeclaration(Struct, frozen=True):
    """The declaration of a relation or a function. A function's `name` has no `$`."""

    name: Identifier
    arg_bindings: list[ArgumentBinding]
    ret_ty: DeclaredType | None


class ScallopItem:
    """The item that an attribute is attached to. `str(item)` is its source text."""

    def __init__(self, statement: tree.SyntaxNode, aliases: Mapping[str, str]) -> None:
        self._statement, self._aliases = statement, aliases
        self._headers = statement.headers if isinstance(statement, tree.TypeStatement) else []

    def __str__(self) -> str:
        return self._statement.span.text

    def is_relation_decl(self) -> bool:
        return any(not header.result for header in self._headers)

    def is_function_decl(self) -> bool:
        return any(header.result for header in self._headers)

    def relation_decls(self) -> list[ScallopDeclaration]:
        return [self._convert_header(header) for header in self._headers if not header.result]

    def relation_decl(self, index: int = 0) -> ScallopDeclaration:
        return self.relation_decls()[index]

    def function_decl(self) -> ScallopDeclaration:
        if not self.is_function_decl():
            raise UsageError("the item declares no function")
        return self._convert_header(self._headers[0])

    def function_decl_name(self) -> str:
        return self.function_decl().name

    def function_decl_arg_types(self) -> list[DeclaredType]:
        return [binding.ty for binding in self.function_decl().arg_bindings]

    def function_decl_ret_type(self) -> DeclaredType | None:
        return self.function_decl().ret_ty

    def _convert_header(self, header: tree.HeaderNode) -> ScallopDeclaration:
        bindings = [
            ArgumentBinding(
                Identifier(column.name.text) if column.name else None,
                self._resolve_type(column.type.text),
                Adornment(column.mode) if column.mode else None,
            )
            for column in header.columns
        ]
        result = self._resolve_type(header.result.text) if header.result else None
        return ScallopDeclaration(Identifier(header.name.removeprefix("$")), bindings, result)

    def _resolve_type(self, name: str) -> DeclaredType:
        # The number of steps is bounded, because the aliases may form a cycle.
        for _ in self._aliases:
            name = self._aliases.get(name, name)
        if name not in BUILTIN_TYPES:
            raise UsageError(f"unknown type `{name}`")
        return DeclaredType(BUILTIN_TYPES[name])


def expand_attributes(
    items: Sequence[tree.ItemNode], attributes: Mapping[str, ForeignAttribute], texts: dict[str, str]
) -> list[Extension]:
    """Call the foreign `attributes` of `items`, and return the extensions that they generate.

    Each attribute, and each item that it replaces, is erased from `texts`, the source text by file name.
    """
    report, aliases = DiagnosticReport(), _collect_aliases(items)
    extensions: list[Extension] = []
    for item in items:
        for attribute in item.attributes:
            if attribute.name not in attributes or (arguments := evaluate_arguments(attribute, report)) is None:
                continue
            try:
                result = attributes[attribute.name](ScallopItem(item.statement, aliases), *arguments[0], **arguments[1])
                replacements = [] if result is None else result if isinstance(result, list | tuple) else [result]
                if not all(isinstance(replacement, Extension) for replacement in replacements):
                    raise TypeError(f"it must return foreign functions, foreign predicates or None, not {result!r}")
                extensions += replacements
            except Exception as error:
                problem = f"`@{attribute.name}` raised {type(error).__name__}: {error}"
                report.add(codes.REJECTED_DECLARATION, attribute.span, problem=problem)
                continue
            item_span = Span(item.span.source, item.attributes[0].span.start, item.statement.span.end)
            _erase_span(attribute.span if result is None else item_span, texts)
    report.raise_if_errors()
    return extensions


def _collect_aliases(items: Sequence[tree.ItemNode]) -> dict[str, str]:
    aliases = {}
    for item in items:
        match item.statement:
            case tree.Alias(name=name, type=base):
                aliases[name.text] = base.text
            case tree.Enum(name=name):
                aliases[name.text] = "usize"
            case tree.DataType(name=name):
                aliases[name.text] = "Entity"
    return aliases


def _erase_span(span: Span, texts: dict[str, str]) -> None:
    """Overwrite `span` with spaces, so that all other text keeps its line and column."""
    text = texts[span.source.name]
    texts[span.source.name] = text[: span.start] + re.sub(r"[^\n]", " ", span.text) + text[span.end :]
