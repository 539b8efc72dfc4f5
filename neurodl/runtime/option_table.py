"""Table-driven validation of named options: those of a run, of `@file` and of the model attributes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from msgspec import Struct

from neurodl.runtime.suggestions import suggest_name

# Maps each option's name to its parser. A parser returns the converted value, or raises `ValueError` with a message
# that follows the option's name, such as "must be a string".
type OptionTable = Mapping[str, Callable[[Any], Any]]


class OptionType(Struct, frozen=True):
    """A parser that applies `convert` and then requires `is_valid`. `description` completes "must be ..."."""

    is_valid: Callable[[Any], bool]
    description: str
    convert: Callable[[Any], Any] | None = None

    def __call__(self, value: Any) -> Any:
        if not self.is_valid(value := self.convert(value) if self.convert else value):
            raise ValueError(f"must be {self.description}")
        return value


def parse_options(
    options: Mapping[str, Any],
    table: OptionTable,
    owner: str,
    create_error: Callable[[str, str | None], Exception],
    aliases: Mapping[str, str] = {},
    format_name: Callable[[str], str] = "`{}`".format,
) -> dict[str, Any]:
    """Return the converted `options` under their canonical names, or raise `create_error(message, hint)`.

    `owner` names what takes the options, such as "`@gpt`". `aliases` maps alternative names to those of `table`.
    """
    parsed: dict[str, Any] = {}
    for written_name, value in options.items():
        name = aliases.get(written_name, written_name)
        if name not in table:
            raise create_error(f"{owner} has no option `{written_name}`", suggest_name(written_name, table))
        if name in parsed:
            raise create_error(f"{format_name(name)} is given twice", None)
        try:
            parsed[name] = table[name](value)
        except ValueError as error:
            raise create_error(f"{format_name(written_name)} {error}", None) from None
    return parsed


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def is_name(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def integer_range(minimum: int, maximum: int) -> OptionType:
    return OptionType(
        lambda value: type(value) is int and minimum <= value <= maximum, f"an integer from {minimum:,} to {maximum:,}"
    )


def number_range(minimum: float, maximum: float) -> OptionType:
    return OptionType(
        lambda value: type(value) in (int, float) and minimum <= value <= maximum,
        f"a number from {minimum} to {maximum}",
    )


def one_of(choices: Collection[str]) -> OptionType:
    return OptionType(lambda value: isinstance(value, str) and value in choices, f"one of {', '.join(choices)}")


BOOLEAN = OptionType(lambda value: isinstance(value, bool), "`true` or `false`")
STRING = OptionType(lambda value: isinstance(value, str), "a string")
NAME = OptionType(is_name, "a string that is not empty")
PROBABILITY = number_range(0, 1)
