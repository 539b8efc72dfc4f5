"""Tokenizes prompts and chat templates such that text from a program or its data never becomes a control token."""

import json
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from neurodl.models.prompts.prompt_format import Turn, merge_system_turn

# Replaces the text of each turn while a chat template is rendered.
TEXT_PLACEHOLDER = "\ue000"
_MAX_CACHED_GRAMMARS = 64


def choose_reply_prefix(generation_prompt: str, render_final_turn: Callable[[], str]) -> str:
    """Return the markup between the last prompt and the text of the final answer.

    A `generation_prompt` may open a reasoning block, or stop before the channel of the answer. So the markup
    comes from `render_final_turn`, which renders the conversation with an assistant turn at its end.
    """
    from jinja2 import TemplateError

    try:
        segments = render_final_turn().split(TEXT_PLACEHOLDER)
    except TemplateError:
        segments = []
    prefix = segments[-2] if len(segments) > 2 else generation_prompt
    if generation_prompt.startswith(prefix.rstrip()):
        addition = generation_prompt.removeprefix(prefix.rstrip())
        # Some templates disable reasoning with an empty reasoning block.
        if not addition.strip() or "</" in addition or addition.count("<") == 2:
            prefix = generation_prompt
    return re.sub(r"<(think|thinking|thought)>\s*$", r"<\1>\n\n</\1>\n\n", prefix)


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, eos_tokens: Sequence[int | None]) -> None:
        if not tokenizer.is_fast:
            raise ValueError("its tokenizer is not a fast tokenizer of the `tokenizers` library")
        self.tokenizer = tokenizer
        self._size = size
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
        # Some added tokens, such as `<think>`, control the model although they are not marked as special.
        self.control_tokens = {
            token
            for token, added in tokenizer.added_tokens_decoder.items()
            if added.special or re.fullmatch(r"<.+>|\[.+\]", added.content)
        }
        self._markup_cache: dict[tuple[str, ...], list[str]] = {}
        # The segments before the last user message of the previous chat, and their tokens.
        self._chat_prefix: tuple[list[str], list[int]] = ([], [])
        self._matchers: dict[str, Any] = {}
        candidates = {*eos_tokens, tokenizer.eos_token_id, self._find_end_of_turn_token()}
        self.eos_tokens = sorted(token for token in candidates if token is not None)
        # The tokens that free text never contains. An output layer may have more rows than the tokenizer has tokens.
        self.non_text_tokens = self.control_tokens.union(range(len(tokenizer), size)).difference(self.eos_tokens)

    def _find_end_of_turn_token(self) -> int | None:
        """The configuration of many chat models lists only the end-of-document token."""
        markup = self._get_chat_markup(("user", "assistant", "user")) if self.tokenizer.chat_template else []
        tokens = self.encode_segments([markup[2].lstrip()]) if len(markup) == 4 else []
        return tokens[0] if tokens and tokens[0] in self.control_tokens else None

    def encode_text(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        return self.encode_segments(["", text], add_special_tokens=add_special_tokens)

    def encode_segments(self, segments: Sequence[str], *, add_special_tokens: bool = False) -> list[int]:
        """`segments` alternate between markup and plain text, starting with markup. Only markup has control tokens."""
        text = "".join(segments)
        # The whole text is tokenized at once, so that tokens can span segments as they did in training.
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        text_spans, start = [], 0
        for index, segment in enumerate(segments):
            if index % 2:
                text_spans.append((start + len(segment) - len(segment.lstrip()), start + len(segment.rstrip())))
            start += len(segment)
        tokens = []
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            is_control = token in self.control_tokens
            is_injected = is_control and any(max(start, low) < min(stop, high) for low, high in text_spans)
            # The unknown token is legitimate if it replaces a character that is not in the vocabulary.
            if is_injected and (token != self.tokenizer.unk_token_id or self.tokenizer.unk_token in text[start:stop]):
                tokens += self._encode_literally(text[start:stop])
            else:
                tokens.append(token)
        return tokens

    def _encode_literally(self, text: str) -> list[int]:
        """Tokenize the name of a control token in two parts, so that the tokenizer does not recognize it."""
        split_index = len(text) - len(text.lstrip()) + 1
        if split_index >= len(text):
            return []
        return self.encode_text(text[:split_index]) + self.encode_text(text[split_index:])

    def encode_continuation(self, text: str) -> list[int]:
        """Tokenize `text` as a continuation of other text, so that the tokenizer adds no leading space."""
        anchor = "." if text[:1].isspace() else "\n"
        start, tokens = self.encode_text(anchor), self.encode_text(anchor + text)
        return tokens[len(start) :] if tokens[: len(start)] == start else self.encode_text(text)

    def encode_chat(self, turns: Sequence[Turn]) -> list[int]:
        """The last of `turns` is the prefilled start of the reply."""
        *turns, (_, reply) = turns if self._supports_system_turn else merge_system_turn(turns)
        markup = self._get_chat_markup(tuple(role for role, _ in turns))
        texts = [*(text for _, text in turns), reply]
        segments = [segment for pair in zip(markup, texts, strict=True) for segment in pair]
        # No token spans a control token, so the turns before the last message, which rows share, are tokenized once.
        if not (separator := self._separator_pattern.search(segments[-4])):
            return self.encode_segments(segments)
        prefix = [*segments[:-4], segments[-4][: separator.end()]]
        if prefix != self._chat_prefix[0]:
            self._chat_prefix = prefix, self.encode_segments(prefix)
        prefix_tokens, tokens = (
            self._chat_prefix[1],
            self.encode_segments([segments[-4][separator.start() :], *segments[-3:]]),
        )
        return prefix_tokens + tokens[1:] if prefix_tokens[-1:] == tokens[:1] else self.encode_segments(segments)

    @cached_property
    def _separator_pattern(self) -> re.Pattern[str]:
        """Matches the control tokens at which the tokenizer splits a text before any other processing."""
        tokens = map(self.tokenizer.added_tokens_decoder.get, self.control_tokens)
        names = [token.content for token in tokens if not (token.normalized or token.single_word)]
        return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")

    def _get_chat_markup(self, roles: tuple[str, ...]) -> list[str]:
        """Return the chat template's markup around the turns of `roles`. The template never receives their text."""
        if roles not in self._markup_cache:
            markup = self._render_chat(roles, True).split(TEXT_PLACEHOLDER)
            markup[-1] = choose_reply_prefix(markup[-1], lambda: self._render_chat((*roles, "assistant"), False))
            self._markup_cache[roles] = markup
        return self._markup_cache[roles]

    def _render_chat(self, roles: Sequence[str], add_generation_prompt: bool) -> str:
        return self.tokenizer.apply_chat_template(
            [{"role": role, "content": TEXT_PLACEHOLDER} for role in roles],
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            enable_thinking=False,
        )

    @cached_property
    def _supports_system_turn(self) -> bool:
        from jinja2 import TemplateError

        try:
            return len(self._get_chat_markup(("system", "user"))) == 3
        except TemplateError:
            return False

    def decode_tokens(self, tokens: Sequence[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=True)

    @cached_property
    def whitespace_tokens(self) -> set[int]:
        return {token for token, text in enumerate(self._token_texts) if not text.strip()}

    @cached_property
    def underscore_tokens(self) -> set[int]:
        return {token for token, text in enumerate(self._token_texts) if text.lstrip().startswith("_")}

    @cached_property
    def _token_texts(self) -> list[str]:
        return self._backend.decode_batch([[token] for token in range(min(len(self.tokenizer), self._size))])

    def create_matcher(self, grammar: str) -> Any:
        """Return an llguidance matcher at the start of `grammar`."""
        if grammar not in self._matchers:
            from llguidance import LLMatcher

            if len(self._matchers) >= _MAX_CACHED_GRAMMARS:
                self._matchers.clear()
            self._matchers[grammar] = LLMatcher(self._llguidance_tokenizer, grammar, log_level=0)
        return self._matchers[grammar].deep_copy()

    @cached_property
    def _llguidance_tokenizer(self) -> Any:
        import llguidance
        import tokenizers

        description = self._backend.to_str()
        if isinstance(self._backend.decoder, tokenizers.decoders.Metaspace):
            # llguidance supports only this equivalent form of the Metaspace decoder.
            steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
            description = json.dumps(json.loads(description) | {"decoder": {"type": "Sequence", "decoders": steps}})
        size = max(self._size, len(self.tokenizer))
        return llguidance.LLTokenizer(description, n_vocab=size, eos_token=self.eos_tokens, slices=[])
