"""Formats literals in the syntax of the user's program, with the values of a binding substituted."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from neurodl.errors import Span
from neurodl.foreign.nulls import NULL_FLAG_SUFFIX
from neurodl.foreign.predicate import Predicate
from neurodl.ir.literals import Atom, Literal, PredicateCall, get_literal_variables
from neurodl.ir.names import is_generated
from neurodl.ir.program import TypedProgram
from neurodl.ir.terms import Const, Term, Var
from neurodl.library.builtins.operators import MEMBERSHIP
from neurodl.values.text import format_constant

# The value of each bound variable.
type Binding = Mapping[Var, Any]

_MAX_SOURCE_LENGTH = 240


class LiteralFormatter:
    def __init__(self, program: TypedProgram) -> None:
        self._program = program
        # Cached, because `Span.line` scans the source.
        self.format_location = cache(lambda span: f"{span.source.name}:{span.line}")

    def format_atom(
        self, name: str, args: Sequence[Term | None], binding: Binding, predicate: Predicate | None = None
    ) -> str:
        """Return text such as `name(1, "a", x, _, null)`, with enum members by name."""
        relation = self._program.relations.get(name)
        texts = [format_term(arg, binding) for arg in args]
        for index, column in enumerate(relation.columns if relation else ()):
            texts[index] = {str(value): member for member, value in column.members}.get(texts[index], texts[index])
        nullable = owner.nullable_indices if (owner := predicate or relation) else ()
        texts, flags = texts[: len(texts) - len(nullable)], texts[len(texts) - len(nullable) :]
        for index, flag in zip(nullable, flags, strict=True):
            if flag == "true":
                texts[index] = "null"
            elif flag == "false" and texts[index] == "_":
                # `_` would also match a null, and a variable does not.
                texts[index] = (relation and relation.columns[index].name) or "value"
        if name == MEMBERSHIP.name:
            return f"{texts[0]} in [{', '.join(texts[1:])}]"
        if relation and relation.variant:
            return f"case {texts[0]} is {relation.variant}({', '.join(texts[1:])})"
        return f"{name}({', '.join(texts)})"

    def format_literal(self, literal: Literal, binding: Binding) -> str:
        if isinstance(literal, PredicateCall):
            predicate = literal.predicate
            return "not " * literal.negated + self.format_atom(predicate.name, literal.args, binding, predicate)
        if not isinstance(literal, Atom):
            named_terms = [(variable.name, variable) for variable in get_literal_variables(literal)]
            return append_values(format_source(literal.span), named_terms, binding)
        relation = self._program.relations[literal.relation]
        if not is_generated(literal.relation) or relation.variant:
            return "not " * literal.negated + self.format_atom(literal.relation, literal.args, binding)
        names = [column.name for column in relation.columns]
        text = f"not ({format_source(literal.span)})" if literal.negated else format_source(literal.span)
        return append_values(text, list(zip(names, literal.args, strict=False)), binding)

    def format_subgoal(self, relation: str, args: Sequence[Term | None], binding: Binding) -> str:
        """Format a positive atom. The input of an aggregate is described by the aggregate's source text."""
        text = self.format_literal(Atom(relation, tuple(args), self._program.relations[relation].span), binding)
        for aggregation in self._program.aggregations:
            if aggregation.source == relation:
                is_forall = aggregation.aggregator.name == "forall"
                return f"{'a counter-example to' if is_forall else 'the body of'} {text}"
        return text


def format_source(span: Span) -> str:
    """Return the source text of `span` on one line, truncated to `_MAX_SOURCE_LENGTH`."""
    text = span.source.text[span.start : min(span.end, span.start + 8 * _MAX_SOURCE_LENGTH)]
    text = " ".join(line.strip() for line in text.splitlines())
    return text if len(text) <= _MAX_SOURCE_LENGTH else f"{text[:_MAX_SOURCE_LENGTH]}..."


def format_term(arg: Term | None, binding: Binding) -> str:
    if isinstance(arg, Const):
        return format_constant(arg.value, arg.type)
    if arg and arg in binding:
        return format_constant(binding[arg], arg.type)
    return "_" if arg is None or is_generated(arg.name) else arg.name


def append_values(text: str, named_terms: Sequence[tuple[str | None, Term | None]], binding: Binding) -> str:
    """Append "with x = 1, y = 2" to `text`, for the terms that have a value and a name from the source."""
    values = {
        name: format_term(arg, binding)
        for name, arg in named_terms
        if name and not is_generated(name) and (isinstance(arg, Const) or arg in binding)
    }
    for flag_name in [name for name in values if name.endswith(NULL_FLAG_SUFFIX)]:
        if values.pop(flag_name) == "true":
            values[flag_name.removesuffix(NULL_FLAG_SUFFIX)] = "null"
    assignments = [f"{name} = {value}" for name, value in values.items()]
    return f"{text} with {', '.join(assignments)}" if assignments else text


def get_constants(args: Sequence[Term], binding: Binding) -> tuple[Any, ...]:
    return tuple(arg.value if isinstance(arg, Const) else binding[arg] for arg in args)
