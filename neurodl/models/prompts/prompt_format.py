"""Formats requests as chat messages and JSON schemas. Any change to this text needs a new `FORMAT_VERSION`."""

import itertools
import json
import string
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from neurodl.models.prompts.language_task import VERDICT_FIELD, FewShotExample, LanguageTask, OutputField, PromptRequest
from neurodl.models.prompts.reply_parsing import UNKNOWN
from neurodl.values.text import format_constant
from neurodl.values.times import split_duration
from neurodl.values.types import BITS, DAY, FLOATS, INTEGERS, NUMBERS, RANGES, SECOND, UNSIGNED, Type

# A chat message: its role and its text.
type Turn = tuple[str, str]

REASONING_INSTRUCTION = "Think step by step, briefly."
_EXACT_UNITS = {"day": DAY, "hour": 3600 * SECOND, "minute": 60 * SECOND, "second": SECOND}
_TEXT_SCHEMAS = {
    Type.CHAR: {"pattern": "^.$"},
    Type.DATETIME: {"format": "date-time"},
    Type.DURATION: {"pattern": "^[0-9]{1,6} (second|minute|hour|day|week|month|year)s?$"},
}
_TYPE_DESCRIPTIONS = {
    Type.CHAR: "one character",
    Type.DATETIME: "a date and time in ISO 8601",
    Type.DURATION: 'a duration such as "90 minutes"',
    **dict.fromkeys(INTEGERS, "an integer"),
    **dict.fromkeys(FLOATS, "a number"),
}


def format_prompt(request: PromptRequest, field_texts: Sequence[str]) -> str:
    """Return the whole prompt, with `field_texts` inserted at the positions of its fields."""
    pairs = zip(field_texts, request.segments[2:], strict=False)
    return "".join(request.segments[:2]) + "".join(text + segment for text, segment in pairs)


def format_named_prompt(task: LanguageTask, request: PromptRequest) -> str:
    return format_prompt(request, [f"<{field.name}>" for field in task.fields])


def format_value(value: Any, field: OutputField) -> str:
    # Under per-row choices, the answer of an example need not be among the row's choices.
    if value in field.values:
        return field.labels[field.values.index(value)]
    if field.type is Type.DATETIME:
        return format_constant(value, field.type, quoted=False).removesuffix(" 00:00:00 UTC")
    if field.type is Type.DURATION:
        return _format_duration(value)
    return format_constant(value, field.type, quoted=False)


def _format_duration(duration: int) -> str:
    """Format `duration` in the syntax that replies must use: "90 minutes", not "PT5400S"."""
    months, time = split_duration(duration)
    amounts: list[tuple[float, str]] = []
    if months:
        amounts.append((months, "month") if months % 12 else (months // 12, "year"))
    if time or not months:
        exact_amounts = ((time // size, unit) for unit, size in _EXACT_UNITS.items() if time % size == 0)
        amounts.append(next(exact_amounts, (time / SECOND, "second")))
    return " ".join(f"{number} {unit}{'s' * (number != 1)}" for number, unit in amounts)


def format_choices(field: OutputField, optional: bool = False) -> str:
    labels = [*field.labels, UNKNOWN] if optional and UNKNOWN not in field.labels else field.labels
    if len(labels) == 2:
        return " or ".join(labels)
    return ("; " if any("," in label for label in labels) else ", ").join(labels)


def format_reasoning_prompt(task: LanguageTask, request: PromptRequest) -> str:
    choices = [f"The answer is one of: {format_choices(field)}." for field in task.fields if field.is_closed]
    return f"{format_named_prompt(task, request)}\n\n{' '.join([*choices, REASONING_INSTRUCTION])}"


def to_reasoning_request(task: LanguageTask, request: PromptRequest) -> PromptRequest:
    task, request = task.specialize_request(request)
    return structs.replace(request, segments=(format_reasoning_prompt(task, request), ""))


def format_json_reply(task: LanguageTask, tuples: Sequence[Sequence[Any]], *, bare_list: bool = False) -> str:
    """Format `tuples` as the expected reply. Servers need an object around a list, which `bare_list` omits."""
    items = [
        {field.name: _to_json_value(value, field) for value, field in zip(values, task.fields, strict=True)}
        for values in tuples
    ]
    reply = items if bare_list else {"items": items} if task.kind == "many" else items[0]
    return json.dumps(reply, ensure_ascii=False)


def _to_json_value(value: Any, field: OutputField) -> Any:
    return format_value(value, field) if _is_text(field) else value


def _is_text(field: OutputField) -> bool:
    if field.type in NUMBERS:
        # An enum member is written as its name.
        return any(label.isidentifier() for label in field.labels)
    return field.type is not Type.BOOL or field == VERDICT_FIELD


def build_json_schema(task: LanguageTask, *, bare_list: bool = False) -> dict[str, Any]:
    nullable = task.optional and task.kind != "many"
    properties = {field.name: _build_value_schema(field, nullable) for field in task.fields}
    if task.kind != "many":
        return _build_object_schema(properties)
    items = {"type": "array", "items": _build_object_schema(properties)}
    return items if bare_list else _build_object_schema({"items": items})


def _build_object_schema(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _build_value_schema(field: OutputField, nullable: bool) -> dict[str, Any]:
    schema: dict[str, Any]
    if _is_text(field):
        schema = {"type": "string", **({} if field.is_closed else _TEXT_SCHEMAS.get(field.type, {}))}
    elif field.type is Type.BOOL:
        schema = {"type": "boolean"}
    else:
        schema = {"type": "integer" if field.type in INTEGERS else "number"}
    if field.is_closed and schema["type"] != "boolean":
        schema["enum"] = [_to_json_value(value, field) for value in field.values] + [None] * nullable
    elif BITS.get(field.type, 64) < 64:
        schema["minimum"], schema["maximum"] = RANGES[field.type]
    elif field.type in UNSIGNED:
        schema["minimum"] = 0
    if nullable:
        schema["type"] = [schema["type"], "null"]
    return schema


def format_json_instruction(task: LanguageTask, *, bare_list: bool = False) -> str:
    keys = ", ".join(f'"{field.name}" ({_describe_field(field)})' for field in task.fields)
    if bare_list:
        return f"Reply with a JSON list that has one object for each answer, with the keys {keys}."
    if task.kind == "many":
        return (
            'Reply with a JSON object whose "items" list all the answers, and are empty if there is none. '
            f"Each answer is an object with the keys {keys}."
        )
    unknown = " Give null for what you do not know." if task.optional else ""
    return f"Reply with a JSON object that has the keys {keys}.{unknown}"


def _describe_field(field: OutputField) -> str:
    return f"one of: {format_choices(field)}" if field.is_closed else _TYPE_DESCRIPTIONS.get(field.type, "text")


def build_conversation(
    task: LanguageTask,
    request: PromptRequest,
    format_request: Callable[[LanguageTask, PromptRequest], str],
    format_reply: Callable[[FewShotExample], str],
    final_question: str,
) -> list[Turn]:
    """Return the turns of the examples and of `request`. If it has reasoning, `final_question` is the last turn."""
    turns = []
    for example in [*task.examples, None]:
        turn_request = example.request if example else request
        for prompt, reply in turn_request.history:
            turns += [("user", prompt), ("assistant", reply)]
        turns.append(("user", format_request(task, turn_request)))
        if example:
            turns.append(("assistant", format_reply(example)))
    if request.reasoning:
        reasoning_prompt = format_reasoning_prompt(task, request)
        turns[-1:] = [("user", reasoning_prompt), ("assistant", request.reasoning), ("user", final_question)]
    return turns


def needs_json(task: LanguageTask) -> bool:
    """A single choice is requested as plain text, which is shorter and starts with its most informative token."""
    return task.kind != "chat" and not task.is_single_choice


def build_server_turns(task: LanguageTask, request: PromptRequest, *, force_json: bool = False) -> list[Turn]:
    """Return the messages for a server. The system message specifies the reply format, and the prompt comes last."""
    as_json, rules = force_json or needs_json(task), []
    if len(request.segments) > 2:
        rules.append("A name in angle brackets in the user's message is a blank for you to fill in.")
    if task.fields == (VERDICT_FIELD,):
        rules.append("Answer the user's question, or say whether their statement is true.")
    if as_json:
        rules.append(format_json_instruction(task))
    elif task.kind == "fill":
        choices = format_choices(task.fields[0], task.optional)
        rules.append(f"Reply with exactly one of these, and nothing else: {choices}")

    def format_reply(example: FewShotExample) -> str:
        tuples = example.tuples
        return format_json_reply(task, tuples) if as_json else format_value(tuples[0][0], task.fields[0])

    final_question = f"{format_named_prompt(task, request)}\n\nNow give only the final answer."
    turns = build_conversation(task, request, format_named_prompt, format_reply, final_question)
    system_text = join_paragraphs(task.header, " ".join(rules))
    return [("system", system_text), *turns] if system_text else turns


def replace_labels_with_letters(task: LanguageTask, column_index: int) -> LanguageTask:
    """Replace the labels of one closed column with letters, which the header explains."""
    field = task.fields[column_index]
    # Keys of equal length, so that none is a prefix of another.
    key_length = next(length for length in itertools.count(1) if 26**length >= len(field.labels))
    all_keys = map("".join, itertools.product(string.ascii_uppercase, repeat=key_length))
    keys = tuple(itertools.islice(all_keys, len(field.labels)))
    legend = "".join(f"\n{key}: {label}" for key, label in zip(keys, field.labels, strict=True))
    fields = list(task.fields)
    fields[column_index] = structs.replace(field, labels=keys)
    header = join_paragraphs(task.header, f'For "{field.name}", give the key of your choice:{legend}')
    return structs.replace(task, fields=tuple(fields), header=header)


def merge_system_turn(turns: Sequence[Turn]) -> Sequence[Turn]:
    """Merge the system message into the first user message, for a model that has no system role."""
    return [("user", join_paragraphs(turns[0][1], turns[1][1])), *turns[2:]] if turns[0][0] == "system" else turns


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def format_transcript(turns: Sequence[Turn]) -> str:
    return turns[0][1] if len(turns) == 1 else "".join(f"\n  {role}: {text}" for role, text in turns)


def estimate_tokens(task: LanguageTask, requests: Sequence[PromptRequest]) -> int:
    """Estimate the input tokens of `requests` without a tokenizer, at four characters per token."""
    if not requests:
        return 0
    if any(request.fields or request.examples for request in requests):
        return sum(estimate_tokens(row_task, [row]) for row_task, row in map(task.specialize_request, requests))
    first_turns = build_server_turns(task, requests[0])
    shared_length = sum(len(text) + 16 for _, text in first_turns) - count_characters(requests[0])
    return (shared_length * len(requests) + sum(map(count_characters, requests))) // 4


def count_characters(request: PromptRequest) -> int:
    """Count the characters that are specific to `request`, excluding the header and the examples."""
    history_length = sum(len(prompt) + len(reply) for prompt, reply in request.history)
    return sum(map(len, request.segments)) + history_length + len(request.reasoning)
