"""Removes the reasoning block, such as `<think>...</think>`, that some servers leave before a model's answer."""

import re

from neurodl.gateway import BadReply

_TAG_NAME = r"[\w:]*(?:think|thought|reasoning|scratchpad)\w*"
_OPENING_TAG = re.compile(
    rf"\s*(?:<{_TAG_NAME}>|\[THINK\]|◁think▷|<\|(?:begin|start)_\w*(?:thought|thinking)\|>|<\|channel\|?>)",
    re.IGNORECASE,
)
CLOSING_TAG = re.compile(
    rf"</{_TAG_NAME}>|\[/THINK\]|◁/think▷|<\|end_\w*(?:thought|thinking)\|>"
    r"|<\|channel\|>final.{0,40}?<\|message\|>|<channel\|>",
    re.IGNORECASE,
)
_LEADING_ELEMENT = re.compile(r"\s*<(?!answer|output|result|response)([\w:-]+)>.*?</\1>(?=\s*\S)", re.DOTALL)


def remove_reasoning(text: str, prompt: str, *, is_free_text: bool) -> str:
    """Return the part of `text` after the reasoning. Raise `BadReply` if the reasoning does not end.

    The opening tag may be missing, because a chat template can put it in the prompt. A closing tag that also
    occurs in `prompt` may be the user's own text, so it counts only as the end of an opened block.
    """
    is_opened, tags = _OPENING_TAG.match(text), list(CLOSING_TAG.finditer(text))
    if is_opened and not tags:
        raise BadReply("the reply ends inside the model's reasoning")
    if model_tags := [tag for tag in tags if tag[0] not in prompt]:
        return text[model_tags[-1].end() :]
    if is_opened:
        return text[tags[0].end() :]
    # A choice or a JSON value does not begin with an element, so the element's name does not matter.
    if not is_free_text and (element := _LEADING_ELEMENT.match(text)) and element[0].strip() not in prompt:
        return text[element.end() :]
    return text
