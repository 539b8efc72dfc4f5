"""The gateway backend for a local language model: downloads and loads it, and streams its answers."""

import itertools
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from neurodl.gateway import Backend, Origin, PortableSpec, Reply, RowFault
from neurodl.models import hub
from neurodl.models.inference.precision.selection import select_target
from neurodl.models.prompts import prompt_format
from neurodl.models.prompts.language_task import LanguageTask, PromptRequest
from neurodl.runtime.execution import Execution
from neurodl.values.types import NUMBERS, Type

if TYPE_CHECKING:
    from neurodl.models.inference.language.model import LanguageModel

# The requests that are locked against other runs at once. The scheduler decides how many of them run together.
_CPU_BATCH_SIZE = 1024
_GPU_BATCH_SIZE = 2048
_CLUSTER_BATCH_SIZE = 32
_MIN_DOCUMENT_CHARACTERS = 1000
_TRUNCATED_TYPES = (*NUMBERS, Type.DATETIME, Type.DURATION)


def _get_sort_key(request: PromptRequest) -> tuple[int, tuple[str, ...]]:
    """Sort by length, and keep the samples of one prompt adjacent so that they share its tokens."""
    return prompt_format.count_characters(request), request.segments


class LocalLanguageBackend(Backend):
    is_streaming = True

    def __init__(self, name: str, adapter: Path | None, execution: Execution) -> None:
        self.name = name
        self._adapter, self._execution = adapter, execution
        self._revision = hub.get_revision(name)
        # The scheduler's limits are divided by this. It is doubled whenever a step runs out of memory.
        self._limit_divisor = 1
        self._is_order_reversed = True

    @override
    def origin(self) -> Origin | None:
        return Origin(revision=self._revision) if self._revision else None

    @override
    def resolve(self) -> Origin:
        self._directory  # noqa: B018
        self._revision = hub.get_revision(self.name)
        return Origin(revision=self._revision or "")

    def get_answer_version(self, task: LanguageTask) -> int:
        return 1

    def get_precision(self, task: LanguageTask) -> str:
        return self._execution.options.precision

    def is_unversioned_answer_valid(self, task: LanguageTask, model_input: PromptRequest, answer: Any) -> bool:
        """Version 0 truncated numbers, dates and durations, cropped images, and had bugs with some models."""
        if any(not field.is_closed and field.type in _TRUNCATED_TYPES for field in task.fields):
            return False
        return not (self._has_version_0_bug or (model_input.images and b'"do_center_crop": true' in self._configs))

    @cached_property
    def _has_version_0_bug(self) -> bool:
        """Whether the model always generates a reasoning block, or uses LongRoPE."""
        always_thinks = re.search(rb"<think>|<thought>|<\|channel\|>", self._configs)
        return bool(always_thinks and b"enable_thinking" not in self._configs) or b'"long_factor"' in self._configs

    @cached_property
    def _configs(self) -> bytes:
        """The concatenated configurations and chat template of the model, or nothing if it is not downloaded."""
        directory = hub.find_snapshot(self.name) or Path(self.name)
        paths = [*directory.glob("*config.json"), *directory.glob("chat_template.*")]
        return b"".join(path.read_bytes() for path in paths if path.exists())

    def retries(self, task: LanguageTask) -> int:
        """Local inference is deterministic, so a retry would get the same reply."""
        return 0

    def estimate_tokens(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> int:
        return prompt_format.estimate_tokens(task, inputs)

    def portable(self, task: LanguageTask) -> PortableSpec:
        adapter, byte_count = self._adapter and self._adapter.absolute(), hub.estimate_loaded_bytes(self._directory)
        create_backend = partial(LocalLanguageBackend, hub.to_absolute_name(self.name), adapter)
        return PortableSpec(create_backend, byte_count, _CLUSTER_BATCH_SIZE, _get_sort_key)

    @override
    def batches(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> Iterator[Sequence[int]]:
        with self._use_model(task, inputs) as model:
            is_packed, batch_size = (
                model.max_packed_length,
                _CPU_BATCH_SIZE if model.device == "cpu" else _GPU_BATCH_SIZE,
            )
        # If nothing is padded, the order that matters is the one that keeps equal prefixes adjacent.
        keys = [(request.history, request.segments) if is_packed else _get_sort_key(request) for request in inputs]
        # The order alternates, so a predicate starts with the documents that the previous one left in the KV cache.
        self._is_order_reversed = not self._is_order_reversed
        indices = sorted(range(len(inputs)), key=keys.__getitem__, reverse=self._is_order_reversed)
        return itertools.batched(indices, batch_size, strict=False)

    def answer(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> Sequence[Reply | RowFault]:
        outcomes = dict(item for step in self.stream_answers(task, inputs) for item in step.items())
        return [outcomes[index] for index in range(len(inputs))]

    def stream_answers(
        self, task: LanguageTask, inputs: Sequence[PromptRequest]
    ) -> Generator[dict[int, Reply | RowFault]]:
        from neurodl.models.inference.language.engine.queries import get_step_limits
        from neurodl.models.inference.language.field_filling import answer_requests

        options = self._execution.options
        has_documents = sum(map(prompt_format.count_characters, inputs)) >= _MIN_DOCUMENT_CHARACTERS * len(inputs)
        unanswered = dict(enumerate(inputs))
        while unanswered:
            indices, requests = list(unanswered), list(unanswered.values())
            with self._use_model(task, inputs) as model:
                limits = get_step_limits(model.device, options.max_memory, has_documents).divide_by(self._limit_divisor)
                try:
                    with hub.guard_inference(options.threads):
                        for outcomes in answer_requests(model, task, requests, limits):
                            for offset in outcomes:
                                del unanswered[indices[offset]]
                            yield {indices[offset]: outcome for offset, outcome in outcomes.items()}
                            self._execution.check_limits(f"calling {self.name}")
                except RowFault as error:
                    # Memory ran out. A row fails only if it ran alone, and the others are not limited because of it.
                    self._limit_divisor = 2 * self._limit_divisor if limits.row_count > 1 else 1
                    if limits.row_count == 1:
                        del unanswered[index := min(unanswered)]
                        yield {index: RowFault(f"{error}; try a smaller model, or `quantize`")}

    @cached_property
    def _directory(self) -> Path:
        return hub.fetch_model(self.name, self._execution.progress)

    def _use_model(self, task: LanguageTask, inputs: Sequence[PromptRequest]) -> AbstractContextManager[LanguageModel]:
        directory, device, has_images = self._directory, self._execution.options.device, bool(inputs[0].images)
        precision = self.get_precision(task)

        def load_model() -> LanguageModel:
            from neurodl.models.inference.precision.weight_store import preload_weights

            target = select_target(directory, device, precision)
            uses_store = target.precision == "int8" and not self._adapter and task.quantize != 4
            with preload_weights(directory) if uses_store else nullcontext():
                from neurodl.models.inference.language.model import LanguageModel

                return LanguageModel(directory, target, self._adapter, task.quantize, has_images)

        key = ("language", self.name, self._revision, task.adapter, task.quantize, has_images, device, precision)
        return hub.use_model(key, self.name, load_model, self._execution.progress)
