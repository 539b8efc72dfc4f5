"""The resolution pass for modules: it gives each name in the syntax tree its qualified form, in place.

The loader parses a file once for each namespace that imports it, and records that namespace, such as `g.`, in its
`Source`. After this pass, `reach` in that file and `g.reach` in the importing file are one name. Built-ins and Python
extensions stay global unless the module defines the name. A constant is not renamed where it is used, because only
the symbol table can tell it from a variable.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from neurodl.compiler.checks.resolve import plugins
from neurodl.compiler.checks.resolve.symbol_table import BUILTIN_TYPES, SymbolTable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.ir.names import qualify_name
from neurodl.library import builtins

_MAYBE_QUALIFIED = re.compile(r"\.[A-Za-z]")
_DECLARATIONS = tree.Alias | tree.Enum | tree.DataType | tree.EnumMember | tree.ConstDefinition
# The fields that hold the name of a column or an option, which no namespace applies to.
_LABEL_FIELDS = {(tree.ColumnNode, "name"), (tree.ArgumentNode, "name"), (tree.SortKeyNode, "column")}
_TYPE_FIELDS = ("type", "result", "type_args")

type _Occurrence = tuple[tree.Name | tree.NamedNode, tree.SyntaxNode, str]


def resolve_modules(items: Sequence[tree.ItemNode], namespaces: Collection[str], symbols: SymbolTable) -> None:
    """Qualify the names of `items`. Raise `CompileError` if a name refers to no module, or to nothing in its module."""
    items = [
        item
        for item in items
        if item.span.source.namespace or _MAYBE_QUALIFIED.search(item.span.source.text, item.span.start, item.span.end)
    ]
    resolver = _ModuleResolver(items, symbols)
    for item in items:
        for occurrence in _iter_names(item.statement):
            resolver.qualify_occurrence(*occurrence)
    resolver.check_references(namespaces)
    if resolver.has_errors:
        symbols.report.raise_if_errors()


def _iter_names(root: tree.SyntaxNode) -> Iterator[_Occurrence]:
    """Yield each node under `root` that has a name, with its parent and the parent's field."""
    pending = [root]
    while pending:
        parent = pending.pop()
        for field in parent.__struct_fields__[1:]:
            value: Any = getattr(parent, field)
            for node in value if isinstance(value, list) else [value]:
                if isinstance(node, tree.Name | tree.NamedNode):
                    yield node, parent, field
                if isinstance(node, tree.SyntaxNode) and not isinstance(node, tree.Name | tree.Literal):
                    pending.append(node)


class _ModuleResolver:
    def __init__(self, items: Sequence[tree.ItemNode], symbols: SymbolTable) -> None:
        self.has_errors = False
        self._symbols = symbols
        # The qualified names of the relations, variants and functions that items define.
        self._definitions: set[str] = set()
        # For each namespace, the qualified names that its own items mention, and those of its constants.
        self._members: dict[str, set[str]] = defaultdict(set)
        self._constants: set[str] = set()
        # Each name that is written with a `.`: its node, its qualified form, and whether it must be a constant.
        self._references: list[tuple[tree.SyntaxNode, str, bool]] = []
        for item in items:
            self._collect_definitions(item)

    def _collect_definitions(self, item: tree.ItemNode) -> None:
        statement, namespace = item.statement, item.span.source.namespace
        names = [name for name, _ in tree.get_definitions(statement)]
        if isinstance(statement, tree.DataType):
            names += ["$parse_entity", *(header.name for header in statement.variants)]
        elif isinstance(statement, tree.TypeStatement) and item.attributes:
            names += [header.name for header in statement.headers]
        names = [qualify_name(namespace, name) for name in names]
        self._definitions.update(names)
        # An option such as `on_error = "failed"` may define a relation.
        values = (argument.value for attribute in item.attributes for argument in attribute.arguments)
        names += [f"{namespace}{node.value}" for node in values if isinstance(node, tree.Literal)]
        self._members[namespace].update(names)

    def qualify_occurrence(self, node: tree.Name | tree.NamedNode, parent: tree.SyntaxNode, field: str) -> None:
        name, namespace = node.text if isinstance(node, tree.Name) else node.name, node.span.source.namespace
        qualified = qualify_name(namespace, name)
        for parameter in node.parameters or () if isinstance(node, tree.AggregatorNode) else ():
            if parameter.name and parameter.name.text == "comparator":
                self._qualify_comparator(parameter.value, namespace)
        is_label = (type(parent), field) in _LABEL_FIELDS or isinstance(parent, tree.Import)
        is_declaration = (isinstance(parent, _DECLARATIONS) and field == "name") or field == "variants"
        is_relation = isinstance(parent, tree.SetStatement | tree.AggregateRule | tree.QueryStatement)
        is_relation = is_relation and field in ("name", "subject")
        is_value = isinstance(node, tree.Name) and not (is_declaration or is_relation or field in _TYPE_FIELDS)
        if "." in name and (is_label or is_declaration):
            self._report_error(codes.QUALIFIED_NAME, node, name=name)
        elif "." in name:
            self._references.append((node, qualified, is_value))
        if is_label or is_value or not namespace or self._is_global(node, qualified):
            return
        self._members[namespace].add(qualified)
        if isinstance(parent, tree.EnumMember | tree.ConstDefinition) and is_declaration:
            self._constants.add(qualified)
        if isinstance(node, tree.Name):
            node.text = qualified
        else:
            node.name = qualified

    def _qualify_comparator(self, node: tree.SyntaxNode, namespace: str) -> None:
        """Qualify the predicate that a string names, unless it is a Python extension."""
        if isinstance(node, tree.Literal) and isinstance(name := node.value, str):
            qualified = qualify_name(namespace, name)
            if qualified in self._definitions or name not in self._symbols.predicates:
                node.value = qualified

    def _is_global(self, node: tree.Name | tree.NamedNode, qualified: str) -> bool:
        if isinstance(node, tree.Name):
            return node.text in BUILTIN_TYPES
        if isinstance(node, tree.AggregatorNode) or getattr(node, "type_args", None):
            return True
        if qualified in self._definitions or "." in node.name:
            return False
        is_foreign = node.name.startswith("$") or node.name in self._symbols.predicates
        return is_foreign or node.name in builtins.PREDICATES or node.name in plugins.get_entry_points(plugins.BUILTINS)

    def check_references(self, namespaces: Collection[str]) -> None:
        for node, qualified, is_value in self._references:
            namespace = qualified.lstrip("$").rpartition(".")[0] + "."
            module = namespace.removeprefix(node.span.source.namespace).removesuffix(".")
            members = self._members[namespace] & self._constants if is_value else self._members[namespace]
            if namespace not in namespaces:
                self._report_error(codes.UNKNOWN_MODULE, node, name=module)
            elif qualified not in members and qualified not in self._symbols.skipped_names:
                name, *candidates = (member.replace(namespace, "", 1) for member in (qualified, *sorted(members)))
                category = "constant" if is_value else "name"
                fields = {"module": module, "category": category, "name": name, "candidates": candidates}
                self._report_error(codes.UNKNOWN_MEMBER, node, **fields)

    def _report_error(self, kind: codes.DiagnosticKind, node: tree.SyntaxNode, **fields: Any) -> None:
        self._symbols.report.add(kind, node.name_span if isinstance(node, tree.NamedNode) else node.span, **fields)
        self.has_errors = True
