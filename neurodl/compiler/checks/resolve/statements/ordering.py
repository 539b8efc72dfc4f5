"""Resolves the `order by` and `limit` of a query, and names the queries that differ only in those."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from neurodl.compiler.checks.resolve.symbol_table import RelationEntry, SymbolTable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.diagnostics.report import format_list
from neurodl.ir.program import Query, SortKey
from neurodl.values.types import NUMBERS


def resolve_order(node: tree.QueryStatement, relation: RelationEntry, symbols: SymbolTable) -> Iterator[SortKey]:
    """A key is a variable of the queried atom, else a column's heading, else `probability`."""
    index_by_name: dict[str, int | None] = {}
    for index in range(len(relation.columns)):
        declared_name = relation.declared[index].name if relation.declared else None
        index_by_name.setdefault(declared_name or relation.column_names.get(index) or f"column{index + 1}", index)
    for index, arg in enumerate(node.subject.args if isinstance(node.subject, tree.AtomNode) else ()):
        column, value = (index, arg)
        if isinstance(arg, tree.ArgumentNode) and arg.name:
            column, value = index_by_name.get(arg.name.text) or 0, arg.value
        if isinstance(value, tree.Name) and not symbols.get_literal(value):
            index_by_name[value.text] = column
    index_by_name.setdefault("probability", None)
    for key in node.order or ():
        if (name := key.column.text) in index_by_name:
            yield SortKey(index_by_name[name], key.direction == "desc", key.null_position == "first")
        else:
            hint = "order by " + format_list([f"`{candidate}`" for candidate in index_by_name], "or")
            symbols.report.add(codes.UNKNOWN_SORT_KEY, key.column.span, name=name, relation=relation.name, hint=hint)


def resolve_limit(node: tree.QueryStatement, symbols: SymbolTable) -> int | None:
    if node.limit is None:
        return None
    literal = symbols.get_literal(node.limit)
    if literal and literal.allowed_types & NUMBERS and type(literal.value) is int and literal.value >= 0:
        return literal.value
    symbols.report.add(codes.BAD_LIMIT, node.limit.span)
    return None


def disambiguate_names(queries: Sequence[tuple[Query, tree.QueryStatement]]) -> list[Query]:
    """Append its clauses to the name of each query whose subject is also queried with other clauses."""
    clauses_by_name: dict[str, set[str]] = {}
    for query, node in queries:
        clauses_by_name.setdefault(query.name, set()).add(_format_clauses(node))
    return [
        replace(query, name=query.name + _format_clauses(node)) if len(clauses_by_name[query.name]) > 1 else query
        for query, node in queries
    ]


def _format_clauses(node: tree.QueryStatement) -> str:
    keys = (
        " ".join(filter(None, (key.column.text, key.direction, key.null_position and f"nulls {key.null_position}")))
        for key in node.order or ()
    )
    return f" order by {', '.join(keys)}" * bool(node.order) + (f" limit {node.limit.span.text}" if node.limit else "")
