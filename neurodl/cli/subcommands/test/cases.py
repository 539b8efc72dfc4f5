"""Parses the test cases of a program file, and compares a run with what a case's comments expect."""

import difflib
import re
import shlex
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any, NoReturn

from msgspec import Struct

from neurodl.errors import DataError, Source

# Strings and block comments are matched too, so that a `//` inside them is not taken for a directive.
_DIRECTIVE_PATTERN = re.compile(
    r"""//(?P<kind>[>!=]|\ ?(?:provenance|options):)\ ?(?P<value>[^\n]*)
    | //[^\n]* | /\*.*?\*/ | "{3}(?:[^\\]|\\.)*?"{3} | "(?:[^"\\\n]|\\.)*+" | '(?:[^'\\\n]|\\.)'
    """,
    re.VERBOSE | re.DOTALL,
)
# A program must not choose a model, a permission, an address or a path, so only these flags are accepted.
_SWITCHES = ("--output-all", "--stop-at-goal")
_VALUE_FLAGS = ("--provenance", "-k", "--seed", "--iter-limit", "--scheduler", "--min-probability", "--format")
_REPEATABLE_FLAGS = ("--query", "--evidence")


class Case(Struct):
    # The text starts with as many empty lines as precede the case in its file, so that locations are right.
    source: Source
    label: str
    # The line number, kind and value of each directive.
    directives: list[tuple[int, str, str]] = []

    def get_values(self, kind: str) -> list[str]:
        return [value for _, other_kind, value in self.directives if other_kind == kind]

    def parse_options(self) -> dict[str, Any]:
        """Return the flags of `// provenance:` and `// options:`, as keywords of `Program`."""
        parser = _OptionParser(add_help=False, allow_abbrev=False)
        for action, flags in (("store_true", _SWITCHES), ("store", _VALUE_FLAGS), ("append", _REPEATABLE_FLAGS)):
            for flag in flags:
                parser.add_argument(flag, action=action, default=None)
        words = [f"--provenance={name}" for value in self.get_values("provenance") for name in value.split()[:1]]
        words += [word for value in self.get_values("options") for word in _split_words(value)]
        return {name: value for name, value in vars(parser.parse_args(words)).items() if value is not None}

    def find_mismatches(self, status: int, output: str, messages: str) -> Iterator[str]:
        """Describe each way in which a run's exit `status`, stdout and stderr differ from what the case expects."""
        expected_status = 0
        for line_number, value in ((number, value) for number, kind, value in self.directives if kind == "!"):
            match _split_words(value):
                case ["status", number, *words] if number.isdecimal():
                    expected_status = int(number)
                case ["error" | "warning" as severity, *words]:
                    words += [f"{self.source.name}:{line_number}:", severity]
                    expected_status = max(expected_status, int(severity == "error"))
                case _:
                    raise DataError(f"line {line_number}: `//!` takes `error`, `warning` or `status N`, and then words")
            for word in words:
                if word not in messages:
                    yield f"line {line_number}: expected a message that contains {word!r}"
        if status != expected_status:
            yield f"expected exit status {expected_status}, got {status}"
        elif expected := self.get_values(">"):
            actual = [line.rstrip() for line in output.removesuffix("\n").split("\n")]
            yield from difflib.unified_diff(expected, actual, "expected", "actual", lineterm="")


class _OptionParser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flags = ", ".join((*_VALUE_FLAGS, *_REPEATABLE_FLAGS, *_SWITCHES))
        raise DataError(f"`// options:` has {message}; it takes {flags}. Pass other flags to `neurodl test`")


def _split_words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise DataError(f"cannot split {text!r} into words: {error}") from None


def split_cases(source: Source) -> Iterator[Case]:
    """Yield a case for each `//= NAME` line, or one for the whole file. The text before the first is part of each."""
    preamble, *sections = re.split(r"(?m)^(?=//= )", source.text)
    skipped_line_count = 0
    for section in sections or [""]:
        name = section.partition("\n")[0].removeprefix("//=").strip()
        text = preamble + "\n" * skipped_line_count + section
        yield _parse_case(Source(source.name, text), f"{source.name}: {name}" if name else source.name)
        skipped_line_count += section.count("\n")


def _parse_case(source: Source, label: str) -> Case:
    directives, fragments, line_number, position = [], [], 1, 0
    for match in _DIRECTIVE_PATTERN.finditer(source.text):
        if match["kind"]:
            fragments.append(source.text[position : match.start()])
            line_number, position = line_number + fragments[-1].count("\n"), match.end()
            directives.append((line_number, match["kind"].strip(" :"), match["value"].rstrip()))
    # Messages quote the source, so the expected words are removed from it.
    return Case(Source(source.name, "".join(fragments) + source.text[position:]), label, directives)
