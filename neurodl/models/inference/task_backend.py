"""The gateway backend that runs a `ModelTask` in this process: it downloads the model and batches the inputs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, override

from neurodl.errors import DataError, ModelError
from neurodl.gateway import Backend, BadInput, Origin, PortableSpec, Reply, RowFault
from neurodl.models import hub
from neurodl.models.inference.precision.selection import select_target
from neurodl.models.inference.task import ModelTask
from neurodl.runtime.execution import Execution

if TYPE_CHECKING:
    from neurodl.images.prefetch import ImagePrefetcher

# Answers are stored, and limits are checked, after each batch, so a batch of long texts has fewer of them.
_MAX_BATCH_CHARACTERS = 32_000
_MAX_BATCH_SCALE = 8
# Smaller batches spread more evenly over the workers.
_MAX_CLUSTER_BATCH_SIZE = 64


def _split_batches(task: ModelTask, inputs: Sequence[Any], order: list[int], scale: int) -> Iterator[list[int]]:
    batch: list[int] = []
    character_count = 0
    for index in order:
        batch.append(index)
        character_count += task.count_characters(inputs[index])
        if len(batch) >= task.batch_size * scale or character_count >= _MAX_BATCH_CHARACTERS * scale:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


class LocalTaskBackend(Backend):
    """It can also answer other tasks that have the same `load_model` method as `task`."""

    def __init__(self, model: str, task: ModelTask, execution: Execution) -> None:
        self.name = f"local:{model}"
        self._model, self._task, self._execution = model, task, execution
        self._prefetcher: ImagePrefetcher | None = None

    @override
    def origin(self) -> Origin | None:
        revision = hub.get_revision(self._model)
        return Origin(revision=revision) if revision else None

    @override
    def resolve(self) -> Origin:
        self._checkpoint  # noqa: B018
        return self.origin() or Origin()

    def get_answer_version(self, task: ModelTask) -> int:
        return task.answer_version

    def get_precision(self, task: ModelTask) -> str:
        return self._execution.options.precision if task.has_variable_precision else "float32"

    def is_unversioned_answer_valid(self, task: ModelTask, model_input: Any, answer: Any) -> bool:
        return task.is_unversioned_answer_valid(model_input, answer) or self._are_unversioned_answers_valid

    @cached_property
    def _are_unversioned_answers_valid(self) -> bool:
        snapshot, options = hub.find_snapshot(self._model), self._execution.options
        if self._task.are_unversioned_answers_valid(snapshot):
            return True
        # The snapshot may lack files that decide this, so it is completed first.
        may_fetch = snapshot and not (options.cached_only or options.dry_run)
        return bool(may_fetch and self._task.are_unversioned_answers_valid(self._checkpoint[0]))

    def estimate_tokens(self, task: ModelTask, inputs: Sequence[Any]) -> int:
        return sum(map(task.count_characters, inputs)) // 4

    def portable(self, task: ModelTask) -> PortableSpec:
        create_backend = partial(LocalTaskBackend, hub.to_absolute_name(self._model), task)
        byte_count = hub.estimate_loaded_bytes(self._checkpoint[0])
        return PortableSpec(
            create_backend, byte_count, min(task.batch_size, _MAX_CLUSTER_BATCH_SIZE), task.get_sort_key
        )

    @override
    def batches(self, task: ModelTask, inputs: Sequence[Any]) -> Iterable[Sequence[int]]:
        order = sorted(range(len(inputs)), key=lambda index: task.get_sort_key(inputs[index]))
        self._prefetcher = None
        if image_side := task.get_image_side(self._checkpoint[0]):
            from neurodl.images.prefetch import ImagePrefetcher

            images = [inputs[index] for index in order]
            self._prefetcher = ImagePrefetcher(images, image_side, self._execution.options.threads)
            self._execution.callback(self._prefetcher.close)
        scale = 1
        # Load the model before the first batch, unless all remaining inputs are unreadable images.
        if not self._prefetcher or self._prefetcher.has_readable_image():
            with self._use_model():
                pass
            scale = self._get_batch_scale() if task.batch_size > 1 else 1
        return _split_batches(task, inputs, order, scale)

    def _get_batch_scale(self) -> int:
        """Return the factor by which a batch on this device exceeds one on two cores."""
        import torch

        options = self._execution.options
        if hub.select_device(options.device) != "cpu":
            return _MAX_BATCH_SCALE
        thread_count = min(options.threads or torch.get_num_threads(), torch.get_num_threads())
        return min((thread_count + 1) // 2, _MAX_BATCH_SCALE)

    def answer(self, task: ModelTask, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        try:
            decoded = self._prefetcher.take_images(inputs) if self._prefetcher else list(map(task.decode_input, inputs))
        except DataError as error:
            raise BadInput(str(error)) from None
        valid_inputs = [item for item in decoded if not isinstance(item, DataError)]
        replies = iter(self._run_batch(task, valid_inputs) if valid_inputs else ())
        return [BadInput(str(item)) if isinstance(item, DataError) else next(replies) for item in decoded]

    def _run_batch(self, task: ModelTask, decoded: list[Any]) -> list[Reply | RowFault]:
        import torch

        with self._use_model() as model, hub.guard_inference(self._execution.options.threads), torch.inference_mode():
            answers = task.run_model(model, decoded)
        return [answer if isinstance(answer, RowFault) else Reply(answer) for answer in answers]

    def _use_model(self) -> AbstractContextManager[Any]:
        task, (directory, revision) = self._task, self._checkpoint
        device, precision = self._execution.options.device, self.get_precision(task)

        def load_model() -> Any:
            return task.load_model(directory, select_target(directory, device, precision, task.half_precision))

        key = type(task).load_model, directory, revision, device, precision
        return hub.use_model(key, self._model, load_model, self._execution.progress)

    @cached_property
    def _checkpoint(self) -> tuple[Path, str | None]:
        """The directory and the revision of the model, which is downloaded if necessary."""
        from importlib.util import find_spec

        model, task = self._model, self._task
        if task.optional_dependency and not find_spec(task.optional_dependency[0]):
            module, extra = task.optional_dependency
            raise ModelError(f"the model {model} needs {module}: pip install 'neurodl[{extra}]'")
        directory = hub.fetch_model(model, self._execution.progress, task.weights, task.required_patterns)
        return directory.resolve(), hub.get_revision(model)
