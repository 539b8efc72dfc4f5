"""`PackedRunner`: runs the uncached tokens of many sequences as one sequence, through transformers' own modules."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel

from neurodl.models.inference.language.engine.packed_attention import IMPLEMENTATION_NAME, PackedBatch, Span
from neurodl.models.inference.language.engine.queries import Query, StepLimits
from neurodl.models.inference.language.model import LanguageModel

# cuDNN is excluded, because it compiles a kernel for each shape, and the shapes differ in every step.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PackedRunner:
    """A query finds its prefix in the model's KV cache. Whatever was evicted is computed again."""

    def __init__(self, model: LanguageModel, limits: StepLimits) -> None:
        self._model, self._limits = model, limits

    def run_step(self, queries: Sequence[Query]) -> tuple[list[Query], Any]:
        model = self._model
        try:
            completed, spans = self._allocate_spans(queries)
            batch = PackedBatch(model, self._limits, spans)
            scored_indices = model.to_tensor(np.array(batch.scored_indices))
            with self._configure_network(scored_indices):
                output = model.network(
                    input_ids=batch.tokens[None],
                    position_ids=batch.positions[None],
                    logits_to_keep=scored_indices,
                    use_cache=False,
                    packed_batch=batch,
                )
        except BaseException:
            # The tree has slots that were not filled. This also frees the storage if memory ran out.
            model.kv_cache.clear()
            raise
        return completed, output.logits[0]

    def _allocate_spans(self, queries: Sequence[Query]) -> tuple[list[Query], list[Span]]:
        """Return the leading `queries` that fit in one step, and their spans. One more span may start a long prompt."""
        model, limits = self._model, self._limits
        model.kv_cache.begin_step(limits.cache_bytes)
        completed, spans, remaining_count = [], [], limits.token_count
        max_draft_length = limits.speculation_token_count // len(queries) - 1
        max_length = int(min(model.max_packed_length, model.context_length))
        for query in queries[: limits.query_count]:
            tokens, length = [*query.prompt, *query.continuation], query.token_count
            if query.propose_draft and (draft_length := min(max_draft_length, max_length - length)) > 0:
                tokens += query.propose_draft(draft_length)
            slots, cached_count = model.kv_cache.insert_tokens(tokens, remaining_count)
            # The last token runs even if it is cached, because its logits are not.
            start = min(cached_count, length - 1)
            if start < len(slots):
                spans.append(Span(tokens[: len(slots)], slots, start, cached_count, length - 1))
                remaining_count -= len(slots) - start
            if len(slots) >= length:
                query.draft = tokens[length : len(slots)]
                completed.append(query)
            if len(slots) < length or remaining_count <= 0:
                break
        return completed, spans

    @contextmanager
    def _configure_network(self, scored_indices: Any) -> Iterator[None]:
        """Select the packed attention, and restrict the modules that follow the last attention to `scored_indices`."""
        config = self._model.network.config
        with ExitStack() as stack:
            stack.enter_context(sdpa_kernel(_ATTENTION_BACKENDS))
            stack.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = IMPLEMENTATION_NAME
            for module in self._model.final_modules:
                stack.enter_context(_restrict_positions(module, scored_indices))
            yield


@contextmanager
def _restrict_positions(module: Any, indices: Any) -> Iterator[None]:
    """Make the position-wise `module` compute only the positions `indices`, and return zeros at the others."""
    lengths = []

    def gather_inputs(_: Any, inputs: tuple[Any, ...]) -> Any:
        lengths.append(inputs[0].shape[1])
        return inputs[0][:, indices]

    def scatter_output(_: Any, __: Any, output: Any) -> Any:
        return output.new_zeros(1, lengths.pop(), output.shape[2]).index_copy_(1, indices, output)

    with module.register_forward_pre_hook(gather_inputs), module.register_forward_hook(scatter_output):
        yield
