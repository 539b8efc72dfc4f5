"""Constrained decoding of an open field: greedy, by sampling, or by beam search.

Drafts for speculative decoding come from the grammar and from the prompt. Each token is still selected from the model's
scores, so a draft changes only the number of steps.
"""

import itertools
import math
from collections.abc import Callable, Collection
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.gateway import RowFault
from neurodl.models.inference.language.engine.queries import Query, RowCoroutine
from neurodl.models.inference.language.model import LanguageModel
from neurodl.models.inference.language.output_constraints import OutputConstraint
from neurodl.models.prompts.language_task import LanguageTask

_MAX_TOKENS = 512
_BASE_MODEL_MAX_TOKENS = 64
# A weak model may otherwise generate only line breaks.
_MAX_LEADING_SPACES = 3
# The minimum number of next tokens that each beam considers.
_MIN_BEAM_EXPANSIONS = 24
# A beam is pruned if its probability is below this fraction of that of the last answer to be returned.
_BEAM_PRUNING_RATIO = 0.02
_MAX_DRAFT_LENGTH = 16


class FieldValue(Struct):
    text: str
    value: Any
    probability: float
    token_count: int


class _Hypothesis(Struct):
    """An unfinished token sequence."""

    tokens: tuple[int, ...]
    text: str
    probability: float
    # The llguidance matcher of the constraint's grammar, or None.
    matcher: Any


class FieldDecoder:
    """Decodes the field that follows `prompt`. `get_generator` returns the row's random generator."""

    def __init__(
        self,
        model: LanguageModel,
        task: LanguageTask,
        prompt: list[int],
        constraint: OutputConstraint,
        get_generator: Callable[[], np.random.Generator],
    ) -> None:
        self._model, self._task, self._vocabulary = model, task, model.vocabulary
        self._prompt, self._constraint, self._get_generator = prompt, constraint, get_generator
        # A base model does not end its text, so reaching the token limit ends the value instead of failing the row.
        self._ends_at_limit = model.is_base_model and task.kind != "many"
        self._max_tokens = task.max_tokens or (_BASE_MODEL_MAX_TOKENS if self._ends_at_limit else _MAX_TOKENS)
        self._candidates: dict[Any, FieldValue] = {}
        self._error = RowFault("the model generated no valid value for the column")

    def decode_values(self) -> RowCoroutine[list[FieldValue] | RowFault]:
        """Return the values in order of descending probability, or the last error if there is none."""
        grammar = self._constraint.grammar
        start = _Hypothesis((), "", 1.0, self._vocabulary.create_matcher(grammar) if grammar else None)
        yield from self._search_beams(start) if self._task.beam_count else self._generate_tokens(start)
        return self._get_best_values() or self._error

    def _generate_tokens(self, hypothesis: _Hypothesis) -> RowCoroutine[None]:
        while True:
            query = Query(self._prompt, hypothesis.tokens, propose_draft=partial(self._propose_draft, hypothesis))
            yield [query]
            for scores, best_token, draft_token in itertools.zip_longest(query.scores, query.best_tokens, query.draft):
                token = self._select_token(hypothesis, scores, best_token)
                if not (extension := self._extend_hypothesis(hypothesis, token, 1.0)):
                    return
                hypothesis = extension
                if hypothesis.matcher:
                    hypothesis.matcher.consume_token(token)
                if token != draft_token:
                    break

    def _search_beams(self, start: _Hypothesis) -> RowCoroutine[None]:
        beams = [start]
        while beams:
            queries, extensions = [Query(self._prompt, beam.tokens) for beam in beams], []
            yield queries
            for beam, query in zip(beams, queries, strict=True):
                scores = self._constrain_scores(beam, query.scores[0])
                count = min(max(_MIN_BEAM_EXPANSIONS, 2 * self._task.beam_count), len(scores))
                probabilities, tokens = torch.from_numpy(scores).softmax(0).topk(count)
                for token, probability in zip(tokens.tolist(), probabilities.tolist(), strict=True):
                    if probability > 0 and (extension := self._extend_hypothesis(beam, token, probability)):
                        extensions.append(extension)
            beams = self._prune_beams(extensions)
            for beam in beams:
                if beam.matcher:
                    beam.matcher = beam.matcher.deep_copy()
                    beam.matcher.consume_token(beam.tokens[-1])

    def _propose_draft(self, hypothesis: _Hypothesis, max_length: int) -> list[int]:
        """Return the text that the grammar forces, and then what followed the longest earlier match of the suffix."""
        max_length, draft = min(max_length, _MAX_DRAFT_LENGTH), []
        # `compute_ff_bytes` commits a matcher to those bytes, so it gets a copy.
        if hypothesis.matcher and (forced_bytes := hypothesis.matcher.deep_copy().compute_ff_bytes()):
            draft = self._vocabulary.encode_continuation(forced_bytes.decode(errors="ignore"))
        text = self._prompt_characters + "".join(map(chr, (*hypothesis.tokens, *draft)))
        match_length = match_end = 0
        while match_length < max_length + 1 and (index := text.rfind(text[-match_length - 1 :], 0, -1)) >= 0:
            match_length += 1
            match_end = index + match_length
        # A longer match predicts more tokens correctly, and a match of one token predicts too few.
        draft += map(ord, text[match_end : match_end + max(match_length - 1, 0)])
        return draft[:max_length]

    @cached_property
    def _prompt_characters(self) -> str:
        """One character per token, for the speed of substring search."""
        return "".join(map(chr, self._prompt))

    def _extend_hypothesis(self, hypothesis: _Hypothesis, token: int, factor: float) -> _Hypothesis | None:
        """Append `token`, whose probability is `factor`. If that completes or invalidates the value, return None."""
        has_ended = token in self._vocabulary.eos_tokens
        tokens, probability = (*hypothesis.tokens, token), hypothesis.probability * factor
        text = hypothesis.text if has_ended else self._vocabulary.decode_tokens(tokens)
        has_ended |= self._ends_at_limit and hypothesis.matcher is None and len(tokens) == self._max_tokens
        try:
            if (field_text := self._constraint.extract_text(text, has_ended)) is None:
                self._check_length(len(tokens))
                return _Hypothesis(tokens, text, probability, hypothesis.matcher)
            value = self._constraint.parse_value(field_text)
            self._candidates.setdefault(value, FieldValue(field_text, value, 0, len(tokens))).probability += probability
        except RowFault as error:
            # The traceback would keep the scores of the whole step in memory.
            self._error = type(error)(str(error))
        return None

    def _check_length(self, token_count: int) -> None:
        limit, context_length = self._max_tokens, self._model.context_length
        # One token beyond the limit is decoded, because it may show that the value has ended.
        if token_count > limit:
            raise RowFault(f"the reply was cut off after {limit:,} tokens; increase `max_tokens`, or set `stop`")
        if self._model.model_type != "causal" and token_count >= context_length:
            raise RowFault(f"the reply was cut off at the model's output limit of {context_length:,} tokens")
        if self._model.model_type == "causal" and token_count + len(self._prompt) >= context_length:
            raise RowFault(f"the input is too long: with its reply, it exceeds the model's {context_length:,} tokens")

    def _get_best_values(self) -> list[FieldValue]:
        return sorted(self._candidates.values(), key=lambda value: -value.probability)[: self._task.candidate_count]

    def _prune_beams(self, beams: list[_Hypothesis]) -> list[_Hypothesis]:
        count, best = self._task.candidate_count, [value.probability for value in self._get_best_values()]
        threshold = _BEAM_PRUNING_RATIO * best[-1] if len(best) == count else 1e-6 * max(best, default=0)
        ranked = sorted(beams, key=lambda beam: -beam.probability)
        return [beam for beam in ranked[: 2 * count + 2] if beam.probability > threshold]

    def _select_token(self, hypothesis: _Hypothesis, scores: Any, best_token: int) -> int:
        if self._task.temperature:
            return sample_index(self._constrain_scores(hypothesis, scores), self._task, self._get_generator())
        # Checking one token needs neither a mask of the vocabulary nor a copy of `scores` from the device.
        if not self._task.frequency_penalty and self._is_allowed(hypothesis, best_token):
            return best_token
        return int(self._constrain_scores(hypothesis, scores).argmax())

    def _is_allowed(self, hypothesis: _Hypothesis, token: int) -> bool:
        if hypothesis.matcher:
            return token not in self._vocabulary.control_tokens and hypothesis.matcher.validate_tokens([token]) == 1
        return not any(token in tokens for tokens in self._get_forbidden_tokens(hypothesis))

    def _get_forbidden_tokens(self, hypothesis: _Hypothesis) -> list[Collection[int]]:
        """Return the sets of tokens that may not come next in a field that has no grammar."""
        vocabulary = self._vocabulary
        forbidden: list[Collection[int]] = [vocabulary.non_text_tokens]
        if not hypothesis.text.strip():
            forbidden.append(vocabulary.eos_tokens)
            if len(hypothesis.tokens) >= _MAX_LEADING_SPACES:
                forbidden.append(vocabulary.whitespace_tokens)
            if not self._constraint.allows_underscore:
                forbidden.append(vocabulary.underscore_tokens)
        return forbidden

    def _constrain_scores(self, hypothesis: _Hypothesis, scores: Any) -> np.ndarray:
        """Return a copy of `scores` with the frequency penalty, and with negative infinity for forbidden tokens."""
        scores, matcher = scores.to("cpu", copy=True).numpy(), hypothesis.matcher
        if matcher:
            forbidden_mask = np.frombuffer(matcher.compute_logit_bias(), dtype=np.uint8)[: len(scores)] == 0
            if matcher.is_error() or forbidden_mask.all():
                reason = matcher.get_error().partition("\n")[0]
                raise ModelError(f"the model's vocabulary cannot represent a value of this column ({reason})")
            scores[forbidden_mask] = -math.inf
        else:
            forbidden = np.fromiter(itertools.chain.from_iterable(self._get_forbidden_tokens(hypothesis)), np.int64)
            scores[forbidden[forbidden < len(scores)]] = -math.inf
        if self._task.frequency_penalty:
            np.subtract.at(scores, list(hypothesis.tokens), self._task.frequency_penalty)
        return scores


def sample_index(scores: np.ndarray, task: LanguageTask, generator: np.random.Generator) -> int:
    """Sample an index of `scores`, which are log-probabilities, with the task's `temperature` and `top_p`."""
    weights = np.exp((scores.astype(np.float64) - scores.max()) / task.temperature)
    if task.top_p is not None:
        ranked = np.sort(weights)[::-1]
        cumulative = ranked.cumsum()
        weights[weights < ranked[cumulative.searchsorted(task.top_p * cumulative[-1])]] = 0
    cumulative = weights.cumsum()
    return int(cumulative.searchsorted(generator.random() * cumulative[-1], side="right"))
