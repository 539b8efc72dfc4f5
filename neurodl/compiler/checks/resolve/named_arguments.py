"""Converts the named arguments of an atom to positional ones: `order(amount = a)` becomes `order(_, a)`."""

from typing import Any

from msgspec.structs import replace

from neurodl.compiler.checks.resolve.symbol_table import SymbolTable
from neurodl.compiler.syntax import tree
from neurodl.diagnostics import codes
from neurodl.errors import Span


def order_arguments(atom: tree.AtomNode, symbols: SymbolTable, is_head: bool = False) -> tree.AtomNode | None:
    """Return `atom` with one positional argument per column, or None after an error. A head omits no column."""
    if not any(isinstance(arg, tree.ArgumentNode) for arg in atom.args):
        return atom
    relation = symbols.relations.get(atom.name)
    names = [column.name for column in (relation and relation.declared) or symbols.predicate_columns.get(atom.name, ())]
    args: dict[int, tree.SyntaxNode] = {}

    def report_problem(span: Span, problem: str, **fields: Any) -> tree.AtomNode | None:
        symbols.report.add(codes.BAD_NAMED_ARGUMENT, span, relation=atom.name, problem=problem, **fields)
        return None

    if not any(names):
        hint = f"name them in a declaration, as in `type {atom.name}(id: i32, ...)`"
        return report_problem(atom.name_span, "has no declared column names", hint=hint)
    for position, arg in enumerate(atom.args):
        if not (isinstance(arg, tree.ArgumentNode) and arg.name):
            if position and isinstance(atom.args[position - 1], tree.ArgumentNode):
                return report_problem(arg.span, "has a positional argument after a named one")
            args[position] = arg
        elif names.count(name := arg.name.text) != 1:
            problem = f"has {'several columns' if name in names else 'no column'} named `{name}`"
            return report_problem(arg.name.span, problem, name=name, candidates=set(filter(None, names)) - {name})
        elif args.setdefault(names.index(name), arg.value) is not arg.value:
            return report_problem(arg.name.span, f"has two arguments for the column `{name}`")
    if is_head and (omitted := [name or str(index + 1) for index, name in enumerate(names) if index not in args]):
        return report_problem(atom.span, f"needs a value for the column `{omitted[0]}`, because this atom is a head")
    wildcard = tree.Wildcard(Span(atom.span.source, atom.span.end - 1, atom.span.end - 1))
    return replace(atom, args=[args.get(index, wildcard) for index in range(len(names))])
