"""The model runners for architectures whose tokens cannot be packed. Each sequence is a row of a padded batch."""

from collections.abc import Sequence
from typing import Any

import torch

from neurodl.models.inference.language.engine.queries import Query, StepLimits
from neurodl.models.inference.language.model import LanguageModel
from neurodl.models.inference.language.vision_prompts import VisionPrompt


def _select_batch(queries: Sequence[Query], limits: StepLimits) -> list[Query]:
    """Return the leading `queries` that fit in one padded batch, and at least one."""
    batch, max_length = list(queries[: limits.padded_sequence_count]), 0
    for index, query in enumerate(batch):
        max_length = max(max_length, query.token_count)
        if index and max_length * (index + 1) > limits.padded_token_count:
            return batch[:index]
    return batch


class PaddedRunner:
    """Keeps transformers' own cache for one batch. The next batch starts when no query extends a sequence of it."""

    def __init__(self, model: LanguageModel, limits: StepLimits) -> None:
        self._model, self._limits = model, limits
        # The query of each row of the batch.
        self._queries: list[Query] = []
        self._cache: Any = None
        self._encoder_states: Any = None
        self._mask: Any = None

    def run_step(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        # LongRoPE changes the frequencies of all positions when a sequence becomes long, so that one restarts.
        rows = {
            (id(query.prompt), query.continuation): row
            for row, query in enumerate(self._queries)
            if query.token_count != self._model.short_rope_length
        }
        keys = ((query, (id(query.prompt), query.continuation[:-1])) for query in queries if query.continuation)
        extensions = [(query, rows[key]) for query, key in keys if key in rows][: self._limits.query_count]
        if not extensions:
            return self._start_batch(queries)
        self._queries = [query for query, _ in extensions]
        tokens = [query.continuation[-1] for query in self._queries]
        return self._queries, self._append_tokens([row for _, row in extensions], tokens)

    def _start_batch(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        model, first = self._model, queries[0]
        self._cache = self._encoder_states = None
        if model.vision_encoder:
            self._queries, self._mask = [first], model.to_tensor([[1] * len(first.prompt)])
            inputs = first.prompt.inputs.to(model.device, model.dtype) if isinstance(first.prompt, VisionPrompt) else {}
            logits = self._run_forward(model.to_tensor([first.prompt]), **inputs)
            for token in first.continuation:
                logits = self._append_tokens([0], [token])
            return self._queries, logits
        key = self._get_batch_key(first)
        self._queries = batch = _select_batch([q for q in queries if self._get_batch_key(q) == key], self._limits)
        if model.model_type == "causal":
            tokens, self._mask = model.pad_sequences([[*query.prompt, *query.continuation] for query in batch], "left")
        else:
            inputs, self._mask = model.pad_sequences([query.prompt for query in batch], "right")
            self._encoder_states = model.network.get_encoder()(input_ids=inputs, attention_mask=self._mask)[0]
            config = model.network.generation_config
            start_tokens = [config.decoder_start_token_id, getattr(config, "forced_bos_token_id", None)]
            start_tokens = [token for token in start_tokens if token is not None]
            tokens = model.to_tensor([[*start_tokens, *query.continuation] for query in batch])
        return batch, self._run_forward(tokens)

    def _get_batch_key(self, query: Query) -> int:
        """A decoder's inputs are not padded, and LongRoPE selects its frequencies by the longest sequence of a pass."""
        if self._model.model_type == "encoder-decoder":
            return len(query.continuation)
        return query.token_count > (self._model.short_rope_length or 0)

    def _append_tokens(self, parents: list[int], tokens: list[int]) -> Any:
        """Replace the rows: the new row `i` is the old row `parents[i]`, followed by `tokens[i]`."""
        if parents != list(range(len(self._mask))):
            parent_indices = self._model.to_tensor(parents)
            self._cache.reorder_cache(parent_indices)
            self._mask = self._mask[parent_indices]
            self._encoder_states = None if self._encoder_states is None else self._encoder_states[parent_indices]
        if self._encoder_states is None:
            self._mask = torch.cat([self._mask, self._mask.new_ones(len(tokens), 1)], dim=1)
        return self._run_forward(self._model.to_tensor(tokens)[:, None])

    def _run_forward(self, tokens: Any, **image_inputs: Any) -> Any:
        inputs = {"input_ids": tokens, "logits_to_keep": 1}
        if self._encoder_states is not None:
            inputs = {"decoder_input_ids": tokens, "encoder_outputs": (self._encoder_states,)}
        # A vision-language model has no padding, and computes its own positions, which may be two-dimensional.
        elif not self._model.vision_encoder:
            inputs["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model.network(
            **{name: value for name, value in inputs.items() if name in self._model.forward_parameters},
            **image_inputs,
            attention_mask=None if self._model.vision_encoder else self._mask,
            **{self._model.cache_name: self._cache},
            use_cache=True,
        )
        self._cache = output[self._model.cache_name]
        return output.logits[:, -1]


class MaskedRunner:
    """Predicts the token at the first mask of each prompt."""

    def __init__(self, model: LanguageModel, limits: StepLimits) -> None:
        self._model, self._limits = model, limits

    def run_step(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        model, batch = self._model, _select_batch(queries, self._limits)
        tokens, mask = model.pad_sequences([query.prompt for query in batch], "right")
        mask_positions = (tokens == model.vocabulary.tokenizer.mask_token_id).int().argmax(1)
        rows = torch.arange(len(tokens), device=model.device)
        # The output layer is the most expensive one, so it is applied only at the mask.
        layer = model.network.get_output_embeddings()
        with layer.register_forward_pre_hook(lambda _, inputs: inputs[0][rows, mask_positions][:, None]):
            logits = model.network(input_ids=tokens, attention_mask=mask).logits
        # Some heads use that layer's weights without calling it.
        return batch, logits[:, 0] if logits.shape[1] == 1 else logits[rows, mask_positions]


class UncachedRunner:
    """Recomputes one sequence from its start in each step, for models with no key-value cache, such as Mamba."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    def run_step(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        model, query = self._model, queries[0]
        options = {"use_cache": False} if "use_cache" in model.forward_parameters else {}
        tokens = model.to_tensor([[*query.prompt, *query.continuation]])
        return [query], model.network(input_ids=tokens, **options).logits[:, -1]
