"""Parses the command-line arguments that a program declares with `@cmd_arg` into the rows of those relations."""

from collections.abc import Iterable, Sequence
from typing import Any

from neurodl.errors import UsageError
from neurodl.foreign.rows import InputRows
from neurodl.io.read.tabular.cell_parsing import parse_cell
from neurodl.ir.program import TypedRelation
from neurodl.runtime.execution import Execution
from neurodl.runtime.suggestions import suggest_name
from neurodl.values.types import Type


class ArgumentSource:
    """The input source of a `@cmd_arg` relation: one column, with one row or none."""

    def __init__(self, constants: list[Any]) -> None:
        self._constants = constants

    def get_type_hints(self, relation: TypedRelation, execution: Execution) -> list[Type | None]:
        return list(relation.types)

    def read_rows(self, relation: TypedRelation, execution: Execution) -> InputRows:
        codes = execution.dictionary.encode_constants(self._constants, relation.types[0])
        return InputRows([codes], len(codes), "the command line")


def create_argument_sources(argv: Sequence[str], relations: Iterable[TypedRelation]) -> dict[str, ArgumentSource]:
    """Return a source for each `@cmd_arg` relation, with the last value of its flags in `argv`, or its default."""
    declarations = [(relation, relation.argument) for relation in relations if relation.argument]
    flags = [flag for _, argument in declarations for flag in argument.flags]
    constants = {relation.name: argument.default for relation, argument in declarations}
    for token in (remaining := iter(argv)):
        flag, separator, inline_value = token.partition("=")
        if flag not in flags:
            raise UsageError(f"the program has no `@cmd_arg` {flag!r}; {suggest_name(flag, flags)}")
        if (text := inline_value if separator else next(remaining, None)) is None:
            raise UsageError(f"{flag} needs a value")
        for relation in (relation for relation, argument in declarations if flag in argument.flags):
            try:
                constants[relation.name] = parse_cell(text, relation.columns[0])
            except ValueError as error:
                raise UsageError(f"{flag}: {error}") from None
    return {name: ArgumentSource([] if constant is None else [constant]) for name, constant in constants.items()}
