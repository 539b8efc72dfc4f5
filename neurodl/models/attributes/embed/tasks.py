"""The tasks that embed a text or an image with a transformers model. An answer is a little-endian float32 vector."""

import re
from binascii import a2b_base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurodl.models import hub
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import MAX_DECODED_SIDE, ModelTask, pack_embeddings
from neurodl.values.tensor import Tensor


class EmbeddingTask(ModelTask, frozen=True):
    answer_type = bytes
    has_variable_precision = True

    def to_tensor(self, answer: bytes) -> Tensor:
        """Return the embedding, normalized to unit length."""
        vector = np.frombuffer(answer, "<f4")
        return Tensor(vector / (np.linalg.norm(vector) or 1))

    def convert_fake_answer(self, answer: Any) -> bytes:
        return pack_embeddings([answer])[0]

    def format_answer(self, answer: bytes) -> str:
        vector = np.frombuffer(answer, "<f4")
        return f"{len(vector)} numbers, {np.array2string(vector, precision=4, threshold=6)}"


class TextEmbeddingTask(EmbeddingTask, frozen=True, tag="TextEmbedding"):
    # Whether to return the unnormalized state of the last token, instead of applying the model's pooling.
    last_token: bool = False

    cost = 0.005
    batch_size = 512
    required_patterns = (
        "modules.json",
        "sentence_*_config.json",
        "*_Pooling/config.json",
        "*_Dense/config.json",
        "*_Dense/model.safetensors",
    )
    # Version 0 used mean pooling for a snapshot that was downloaded without its `modules.json`.
    answer_version = 1

    def is_unversioned_answer_valid(self, model_input: str, answer: str) -> bool:
        """A vector of unit length shows that the normalization module in `modules.json` was applied."""
        vector = np.frombuffer(a2b_base64(answer), "<f4")
        return self.last_token or abs(float(vector @ vector) - 1) < 1e-4

    def are_unversioned_answers_valid(self, snapshot: Path | None) -> bool:
        """Whether the model uses mean pooling and has no further layer."""
        if snapshot is None or hub.is_absent(snapshot, "modules.json"):
            return True
        configs = b"".join(path.read_bytes() for path in snapshot.glob("*_*/config.json"))
        other_layers = rb'_(cls|max|weighted|last)\w+": *true|"pooling_mode": *(?!"mean")\S|"in_features"'
        return bool(configs) and not re.search(other_layers, configs)

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.attributes.embed.sentence_encoder import SentenceEncoder

        return SentenceEncoder(directory, target)

    def to_tensor(self, answer: bytes) -> Tensor:
        return Tensor(np.frombuffer(answer, "<f4")) if self.last_token else super().to_tensor(answer)

    def count_characters(self, model_input: str) -> int:
        return len(model_input)

    def run_model(self, model: Any, inputs: list[str]) -> Sequence[Any]:
        def read_embeddings(output: Any, mask: Any) -> list[bytes]:
            return pack_embeddings(model.pool_states(output.last_hidden_state.float(), mask, self.last_token).cpu())

        return model.run_batch(read_embeddings, [text.lower() for text in inputs] if model.lowercases_input else inputs)


class ImageEmbeddingTask(EmbeddingTask, frozen=True, tag="ImageEmbedding"):
    cost = 0.05
    batch_size = 16
    # Version 0 cropped each image to its centre.
    answer_version = 1

    def load_model(self, directory: Path, target: Target) -> Any:
        from neurodl.models.inference.checkpoints import load_pretrained, load_uncropped_processor

        model = load_pretrained("AutoModel", directory, target, "embed images", unused_layer="pooler.")
        if model.main_input_name != "pixel_values":
            raise ValueError("it does not accept images")
        return model, load_uncropped_processor(directory, "AutoImageProcessor")

    def get_image_side(self, directory: Path) -> int:
        return MAX_DECODED_SIDE

    def run_model(self, model: Any, inputs: list[Any]) -> Sequence[Any]:
        network, processor = model
        states = network(processor(inputs).to(network.device, network.dtype)).last_hidden_state.float()
        # A transformer's first token represents the image. A convolutional network has feature maps, which are
        # averaged.
        return pack_embeddings((states[:, 0] if states.ndim == 3 else states.mean(dim=(2, 3))).cpu())
