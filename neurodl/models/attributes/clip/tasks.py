"""The two tasks of a CLIP model: embedding images and embedding texts.

An image embedding has norm 1, and a text embedding has the model's logit scale as its norm, so their dot product is a
logit.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from neurodl.errors import DataError, ModelError
from neurodl.images import as_image
from neurodl.models import hub
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import MAX_DECODED_SIDE, ModelTask

OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
OPEN_CLIP_CONFIG = "open_clip_config.json"


class _ClipTask(ModelTask, frozen=True, array_like=True):
    """In a cache key, the task is serialized as `[tag, version]`."""

    answer_type = bytes
    batch_size = 40
    cost = 0.05
    has_variable_precision = True
    half_precision = "float16"
    weights = (OPEN_CLIP_WEIGHTS, *hub.TRANSFORMERS_WEIGHTS)

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.attributes.clip.encoders import load_open_clip, load_transformers

        if all((directory / name).exists() for name in (OPEN_CLIP_CONFIG, OPEN_CLIP_WEIGHTS)):
            return load_open_clip(directory / OPEN_CLIP_WEIGHTS, _read_open_clip_config(directory), target)
        return load_transformers(directory, target)


class ClipImageTask(_ClipTask, frozen=True, tag="image embedding"):
    # Version 0 cropped each image to its central square.
    answer_version = 1

    def is_unversioned_answer_valid(self, model_input: Any, answer: Any) -> bool:
        try:
            return as_image(model_input).is_square()
        except DataError:
            return False

    def are_unversioned_answers_valid(self, snapshot: Path | None) -> bool:
        config = (snapshot and _read_open_clip_config(snapshot)) or {}
        return config.get("preprocess_cfg", {}).get("resize_mode") in ("longest", "squash")

    def get_image_side(self, directory: Path) -> int:
        match _read_open_clip_config(directory):
            case {"model_cfg": {"vision_cfg": {"image_size": int(size)}}} if size > 0:
                return size
        return MAX_DECODED_SIDE

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[Any]:
        return model.embed_images(inputs)


class ClipTextTask(_ClipTask, frozen=True, tag="text embedding"):
    def run_model(self, model: Any, inputs: list[str]) -> Sequence[Any]:
        return model.embed_texts(inputs)


def _read_open_clip_config(directory: Path) -> Any:
    """Return None for a checkpoint in the format of transformers."""
    path = directory / OPEN_CLIP_CONFIG
    try:
        return msgspec.json.decode(path.read_bytes()) if path.exists() else None
    except (OSError, msgspec.DecodeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
