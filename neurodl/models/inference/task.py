"""`ModelTask`: the base class that defines how to load and run a model with one fixed task, such as embedding."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.models import hub
from neurodl.models.inference.precision.selection import Target

# The size to which an image is reduced if the model does its own resizing. It exceeds every model's input size.
MAX_DECODED_SIDE = 768


class ModelTask(Struct, frozen=True, kw_only=True, tag=True):
    """The tag and the fields are hashed into the cache key, so they must include every option that changes an answer.

    A subclass imports torch and transformers only inside `load_model` and `run_model`, so that a warm run does not.
    """

    # A subclass increases this to invalidate all its cached answers.
    version: int = 1

    answer_type: ClassVar[Any]
    # The maximum inputs per batch on two cores. A size above 1 grows with the device.
    batch_size: ClassVar[int] = 1
    # Whether the option `precision` applies. Otherwise the model runs in float32.
    has_variable_precision: ClassVar[bool] = False
    # See `select_target`.
    half_precision: ClassVar[str] = "bfloat16"
    # The estimated seconds per input.
    cost: ClassVar[float]
    # A required module that is not installed by default, and the extra that installs it.
    optional_dependency: ClassVar[tuple[str, str] | None] = None
    # The arguments of `hub.fetch_model`.
    weights: ClassVar[Sequence[str]] = hub.TRANSFORMERS_WEIGHTS
    required_patterns: ClassVar[Sequence[str]] = ()
    # See `Backend.get_answer_version`.
    answer_version: ClassVar[int] = 0

    def is_unversioned_answer_valid(self, model_input: Any, answer: Any) -> bool:
        """See `Backend.is_unversioned_answer_valid`."""
        return False

    def are_unversioned_answers_valid(self, snapshot: Path | None) -> bool:
        """Whether all unversioned answers of a model are valid. `snapshot` is None if it is not downloaded."""
        return False

    def load_model(self, directory: Path, target: Target) -> Any:
        """Return the loaded model. All tasks that have the same implementation of this method share it."""
        raise NotImplementedError

    def count_characters(self, model_input: Any) -> int:
        """Return the length of the text in `model_input`, for batching and for token estimates."""
        return 0

    def get_sort_key(self, model_input: Any) -> Any:
        """Inputs are batched in this order. Batches of texts with similar lengths need little padding."""
        return -self.count_characters(model_input)

    def get_image_side(self, directory: Path) -> int | None:
        """If each input is a single image, return the length to which its shorter side may be reduced.

        Such inputs are decoded on background threads, and `decode_input` is not called.
        """
        return None

    def decode_input(self, model_input: Any) -> Any:
        """Convert `model_input` to the form that `run_model` takes. Raise `DataError` if it is invalid."""
        return model_input

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[Any]:
        """Return an answer or a `RowFault` for each of the decoded `inputs`."""
        raise NotImplementedError

    def convert_fake_answer(self, answer: Any) -> Any:
        """Convert the `answer` of a `FakeModel` to `answer_type`."""
        return answer

    def format_answer(self, answer: Any) -> str:
        """Format `answer` for the option `debug`."""
        return repr(answer)


def pack_embeddings(vectors: Any) -> list[bytes]:
    """Convert each of `vectors` to its cached form, which is little-endian float32."""
    matrix = np.asarray(vectors, dtype="<f4")
    if not (matrix.ndim == 2 and matrix.size and np.isfinite(matrix).all()):
        raise ModelError("its embeddings are not vectors of finite numbers")
    return [vector.tobytes() for vector in matrix]
