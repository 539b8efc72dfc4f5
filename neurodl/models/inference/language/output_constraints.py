"""The constraints on the text of an open field: its decoding grammar, where the text ends, and how it is parsed."""

import json
import re
from typing import Any

from neurodl.gateway import RowFault
from neurodl.models.inference.language.value_patterns import build_extent_pattern, build_start_pattern
from neurodl.models.prompts import prompt_format, reply_parsing
from neurodl.models.prompts.language_task import LanguageTask, OutputField
from neurodl.models.prompts.reply_parsing import UNKNOWN, parse_field_value, truncate_at_stop
from neurodl.values.number_parsing import AmbiguousValueError
from neurodl.values.types import NUMBERS, Type

_SENTENCE_END = r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)(?<!\bInc)(?<!\bLtd)(?<!\bvs)[.!?]"
# A list is ended early if its last items, this many, are all repeats: greedy decoding is then in a loop.
_MAX_REPEATED_ITEMS = 4
_JSON_WHITESPACE = r"( |\n {0,8})?"
_JSON_CHARACTER = r'([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})'
_JSON_STRING = f'"{_JSON_CHARACTER}*"'
_JSON_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
# A number as a model writes it despite JSON's syntax, such as `8,848` or `2.5M`.
_UNQUOTED_NUMBER = r"-?[0-9]+([.,:/ -][0-9]+|[eE][+-]?[0-9]+)*([kKmMbBT]|bn| (thousand|[mb]illion|trillion))?"


class OutputConstraint:
    # A grammar in llguidance's dialect of Lark. None allows any text.
    grammar: str | None = None
    # False if a leading underscore could only be a copy of the prompt's `___` marker.
    allows_underscore = True

    def extract_text(self, text: str, has_ended: bool) -> str | None:
        """Return the field's part of the generated `text`, or None if it may continue. `has_ended` means EOS."""
        raise NotImplementedError

    def parse_value(self, text: str) -> Any:
        """Return the value of `text`, or None for "unknown". Raise `RowFault` if it is invalid."""
        raise NotImplementedError


class TextConstraint(OutputConstraint):
    """A `String` or `Symbol`. `following_text` comes after the field, which is in a sentence if `is_phrase`."""

    def __init__(self, task: LanguageTask, following_text: str, is_phrase: bool, is_single_line: bool) -> None:
        self._task, self._is_phrase = task, is_phrase
        terminators = ["\n"] if is_phrase or is_single_line else []
        if word := re.match(r" +\w+\b| *[^\w\s.]", following_text):
            terminators.append(re.escape(word[0]) + r"(?=\W)" * word[0][-1].isalnum())
        if is_phrase and not following_text.startswith(('"', "'")):
            terminators.append(_SENTENCE_END + r"(?=\s)")
        self._terminator = re.compile("|".join(terminators) or "(?!)")

    def extract_text(self, text: str, has_ended: bool) -> str | None:
        text = text.lstrip()
        content = truncate_at_stop(text, self._task.stop)
        if terminator := self._terminator.search(content + " " * has_ended, 1):
            content = content[: terminator.start()]
        elif not has_ended and content == text:
            return None
        content = content.strip()
        if self._task.kind == "chat":
            return content
        # The full stop after a name or a short phrase is not part of the value.
        if self._is_phrase or len(content.split()) <= 4:
            content = re.sub(f"(?=\\.){_SENTENCE_END}$", "", content) or content
        quoted = re.fullmatch(r'"([^"]+?)\.?"?|\*\*([^*]+)\*\*', content)
        return quoted[1] or quoted[2] if quoted else content

    def parse_value(self, text: str) -> Any:
        if not text:
            raise RowFault("the reply is empty")
        return None if self._task.optional and text.lower() == UNKNOWN else text


class PatternConstraint(OutputConstraint):
    """A number, date, duration or character.

    `following_text` comes after the field, `is_last` means that no field does, and `has_space` that a space precedes
    it.
    """

    def __init__(self, field: OutputField, optional: bool, following_text: str, is_last: bool, has_space: bool) -> None:
        import regex

        self._field = field
        unknown = f"|[uU]{UNKNOWN[1:]}" * optional
        start = f" ?({build_start_pattern(field.type)}{unknown})"
        # Where a space is expected, a full stop ends the prompt's sentence, and does not start `.5`.
        exclusion = r" & ~/\.(?s:.*)/" * has_space
        self.grammar = _format_grammar(f"start: VALUE\nVALUE: {_format_regex(f'{start}(?s:.*)')}{exclusion}")
        self._start = regex.compile(start)
        self._extent = regex.compile(f" ?(?:{build_extent_pattern(field.type)}{unknown})")
        # Text from the prompt is not part of the value, as in `{{x}} million` or `{{low}}-{{high}}`.
        word = re.match(r" ?[^\W\d]+", following_text) if field.type in NUMBERS else None
        delimiter = re.escape(word[0]) + r"\b" if word else "" if is_last else re.escape(following_text)
        self._delimiter = re.compile(delimiter or "(?!)")

    def extract_text(self, text: str, has_ended: bool) -> str | None:
        if not has_ended and (text.endswith("\ufffd") or self._extent.fullmatch(text, partial=True)):
            return None
        start, extent = self._start.match(text), self._extent.match(text)
        if not (start and extent):
            return text.strip()
        delimiter = self._delimiter.search(text, start.end())
        return text[: min(extent.end(), delimiter.start() if delimiter else len(text))].strip()

    def parse_value(self, text: str) -> Any:
        if text.lower() == UNKNOWN:
            return None
        try:
            return parse_field_value(text, self._field)
        except ValueError as error:
            reason = f" ({error})" if isinstance(error, AmbiguousValueError) else ""
            raise RowFault(f"the model answers {text!r}, which does not fit {self._field.type}{reason}") from None


class JsonListConstraint(OutputConstraint):
    """A JSON list of tuples. The grammar is wider than JSON's, which would truncate `8,848` or `03:30 PM`."""

    def __init__(self, task: LanguageTask) -> None:
        self._task = task
        schemas = prompt_format.build_json_schema(task, bare_list=True)["items"]["properties"]
        space = _JSON_WHITESPACE
        members = [
            f"{_build_json_literal_pattern(field.name)}{space}:{space}"
            f"({_build_field_pattern(field, schemas[field.name])}){space}"
            for field in task.fields
        ]
        item = rf"\{{{space}{f',{space}'.join(members)}\}}{space}"
        items = rf" ?\[{space}({item}(,{space}{item})*)?\]"
        self.grammar = _format_grammar(f"start: {_format_regex(items)}")

    def extract_text(self, text: str, has_ended: bool) -> str | None:
        text = re.sub(rf"{_JSON_STRING}|(?P<number>{_UNQUOTED_NUMBER})", _quote_invalid_number, text)
        is_complete = has_ended or text.rstrip().endswith("]")
        json_text = text if is_complete else text[: text.rfind("}") + 1] + "]"
        try:
            items = list(map(repr, json.loads(json_text)))
        except ValueError:
            return text if has_ended else None
        return json_text if is_complete or (items and set(items) == set(items[:-_MAX_REPEATED_ITEMS])) else None

    def parse_value(self, text: str) -> Any:
        return tuple(reply_parsing.parse_tuples(reply_parsing.extract_json(text), self._task))


def _format_grammar(rules: str) -> str:
    # Even where the grammar allows only one text, the model chooses its tokenization.
    return f'%llguidance {{"no_forcing": true}}\n{rules}'


def _format_regex(pattern: str) -> str:
    """Format the regular expression `pattern` as a terminal of a Lark grammar."""
    return f"/{pattern.replace('/', r'\/')}/"


def _build_field_pattern(field: OutputField, schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return "|".join(map(_build_json_literal_pattern, schema["enum"]))
    if schema["type"] == "boolean":
        return "true|false"
    if field.type in NUMBERS:
        return _UNQUOTED_NUMBER
    if field.type in (Type.DATETIME, Type.DURATION):
        return f'"{build_start_pattern(field.type)}{_JSON_CHARACTER}*"'
    return f'"{_JSON_CHARACTER}"' if field.type is Type.CHAR else _JSON_STRING


def _build_json_literal_pattern(value: Any) -> str:
    # llguidance does not accept all the escapes of `re.escape`.
    return re.sub(r"[][\\.+*?(){}|^$]", r"\\\g<0>", json.dumps(value, ensure_ascii=False))


def _quote_invalid_number(match: re.Match[str]) -> str:
    is_invalid = match["number"] and not re.fullmatch(_JSON_NUMBER, match[0])
    return f'"{match[0]}"' if is_invalid else match[0]
