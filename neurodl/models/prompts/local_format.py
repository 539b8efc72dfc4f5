"""Formats a request for each type of local model, so that the model's next token starts the value of a field.

`field_texts` are the values of the fields that are already filled. Any change here needs a new `FORMAT_VERSION`.
"""

from collections.abc import Sequence
from functools import partial

from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.language_task import VERDICT_FIELD, FewShotExample, LanguageTask, OutputField, PromptRequest
from neurodl.models.prompts.prompt_format import Turn, format_named_prompt, join_paragraphs
from neurodl.models.prompts.reply_parsing import UNKNOWN
from neurodl.values.types import Type

_FIELD_MARKER = "___"
# A longer list would dominate the prompt, and the choices are scored whether or not they are listed.
_MAX_LISTED_CHOICES = 200


def ends_with_field(request: PromptRequest) -> bool:
    """Whether the prompt has no field, or only a final field that is not part of a sentence."""
    _, sentence_start, *later_segments = request.segments
    return later_segments in ([], [""]) and sentence_start.rstrip()[-1:] in ("", ":")


def _is_yes_or_no(task: LanguageTask, request: PromptRequest) -> bool:
    """Whether to prompt for "yes" or "no", which small models answer more accurately than "true" or "false"."""
    is_boolean = len(task.fields) == 1 and len(task.fields[0].values) == 2 and task.fields[0].type is Type.BOOL
    return task.kind == "fill" and is_boolean and ends_with_field(request) and not request.segments[1]


def _get_field_prefixes(task: LanguageTask, request: PromptRequest) -> list[str]:
    """Return the text that precedes each field in a chat model's reply."""
    if task.kind != "fill" or _is_yes_or_no(task, request):
        return ["```json\n" if task.kind == "many" else ""]
    if len(task.fields) == 1:
        # After a label, the model generates only the value instead of a whole sentence.
        return [request.segments[1] or _format_field_label(task.fields[0])]
    prefixes = list(request.segments[1:-1])
    labels = [f"\n{_format_field_label(field)}" for field in task.fields[len(prefixes) :]]
    if labels:
        labels[0] = request.segments[-1] + labels[0] if prefixes else labels[0].lstrip()
    return prefixes + labels


def _format_field_label(field: OutputField) -> str:
    return f"{field.name.replace('_', ' ').capitalize() if len(field.name) > 2 else 'Answer'}: "


def _interleave_texts(prefixes: Sequence[str], field_texts: Sequence[str]) -> str:
    """Concatenate each prefix with its field's text, and stop after the prefix of the first unfilled field."""
    return "".join(prefix + text for prefix, text in zip(prefixes, [*field_texts, ""], strict=False))


def _format_example_fields(task: LanguageTask, example: FewShotExample) -> list[str]:
    if task.kind == "many":
        return [prompt_format.format_json_reply(task, example.tuples, bare_list=True)]
    fields = [VERDICT_FIELD] if _is_yes_or_no(task, example.request) else task.fields
    return list(map(prompt_format.format_value, example.tuples[0], fields))


def _format_example_reply(task: LanguageTask, example: FewShotExample) -> str:
    segments = example.request.segments
    ending = "\n```" if task.kind == "many" else segments[-1] if len(segments) - 2 == len(task.fields) else ""
    return _interleave_texts(_get_field_prefixes(task, example.request), _format_example_fields(task, example)) + ending


def _format_instruction(task: LanguageTask, request: PromptRequest) -> str:
    if task.kind == "many":
        return prompt_format.format_json_instruction(task, bare_list=True)
    rules = []
    for field in task.fields:
        if field.is_closed and len(field.labels) <= _MAX_LISTED_CHOICES and not _is_yes_or_no(task, request):
            subject = "Answer with" if len(task.fields) == 1 else f"The {field.name} is"
            rules.append(f"{subject}{' one of:' * (len(field.labels) > 2)} {prompt_format.format_choices(field)}.")
    if task.optional:
        # With "if you do not know" as the condition, a small model would answer "unknown" for every input.
        rules.append(f'Give the answer, or "{UNKNOWN}" if there is none.')
    return " ".join(rules)


def _format_user_prompt(task: LanguageTask, request: PromptRequest) -> str:
    if task.kind != "fill":
        return format_named_prompt(task, request)
    text, markers = request.segments[0].rstrip(), [_FIELD_MARKER] * (len(request.segments) - 2)
    if _is_yes_or_no(task, request):
        is_statement = "?" not in text and not text.endswith(":")
        return f"{text}\n{'Is this true? ' * is_statement}Answer yes or no."
    if ends_with_field(request):
        return text
    return f"Fill in the blank{'s' * (len(markers) > 1)}: {prompt_format.format_prompt(request, markers)}"


def build_local_turns(task: LanguageTask, request: PromptRequest, field_texts: Sequence[str] = ()) -> list[Turn]:
    """Return the messages for a chat model. The last is the assistant's reply, prefilled up to the next field."""
    format_reply, final_question = partial(_format_example_reply, task), "So what is the final answer?"
    turns = prompt_format.build_conversation(task, request, _format_user_prompt, format_reply, final_question)
    # In the first message, the instruction is part of the prefix that all rows share. After turns about other
    # topics, it must be in the last message.
    index = -1 if request.history or (request.reasoning and task.kind == "many") else 0
    turns[index] = ("user", join_paragraphs(_format_instruction(task, request), turns[index][1]))
    reply = _interleave_texts(_get_field_prefixes(task, request), field_texts)
    return [*([("system", task.header)] if task.header else []), *turns, ("assistant", reply)]


def format_document(
    task: LanguageTask, request: PromptRequest, field_texts: Sequence[str], *, lists_choices: bool
) -> tuple[str, str]:
    """For a model without a chat template, return the text before the next field and the text after it."""
    examples = [
        _format_passage(task, example.request, _format_example_fields(task, example)) for example in task.examples
    ]
    before, after = _format_passage(task, request, field_texts)
    instruction = _format_instruction(task, request) if lists_choices else ""
    return join_paragraphs(task.header, instruction, *map("".join, examples), before), after


def _format_passage(task: LanguageTask, request: PromptRequest, field_texts: Sequence[str]) -> tuple[str, str]:
    history = "".join(f"{prompt}\n{reply}\n\n" for prompt, reply in request.history)
    history += f"{request.reasoning}\n\n" if request.reasoning else ""
    if task.kind != "fill":
        return history + format_named_prompt(task, request) + "\n" * (task.kind == "many") + "".join(field_texts), ""
    opening, *fragments = request.segments
    if _is_yes_or_no(task, request):
        opening, fragments = _format_user_prompt(task, request), ["\nAnswer: ", ""]
    for field in task.fields[len(fragments) - 1 :]:
        fragments[-1] += f"\n{_format_field_label(field)}"
        fragments.append("")
    after = _FIELD_MARKER.join(fragments[len(field_texts) + 1 :])
    return history + opening + _interleave_texts(fragments, field_texts), after


def format_causal_prompt(task: LanguageTask, request: PromptRequest, field_texts: Sequence[str]) -> str:
    """Return the prompt for a causal model without a chat template. All inputs must precede the field."""
    if not task.has_trailing_inputs:
        return format_document(task, request, field_texts, lists_choices=True)[0]
    turns = [turn for turn in build_local_turns(task, request, field_texts) if turn[0] != "system"]
    return join_paragraphs(task.header, *(f"Answer: {text}" if role == "assistant" else text for role, text in turns))


def format_encoder_input(task: LanguageTask, request: PromptRequest, field_texts: Sequence[str]) -> str:
    """Return the input for an encoder-decoder model, whose whole output is the value of the next field."""
    before, after = format_document(task, request, field_texts, lists_choices=False)
    if len(task.fields) == 1 and len(request.segments) == 2 and not task.examples:
        # A prompt such as "translate English to German: {{text}}" needs no label.
        before = before.removesuffix(_format_field_label(task.fields[0]))
    text = f"{before}{_FIELD_MARKER}{after}" if after.strip(" .") else before.rstrip()
    return join_paragraphs(text, _format_instruction(task, request))
