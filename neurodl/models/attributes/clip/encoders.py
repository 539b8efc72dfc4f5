"""Loads a CLIP checkpoint in the format of open_clip or transformers, and runs its image and text encoders."""

import importlib.util
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from msgspec import Struct
from PIL.Image import Image, Resampling
from safetensors.torch import load_file

from neurodl.gateway import RowFault
from neurodl.models.attributes.clip.standard_clip import StandardClip, is_standard_config
from neurodl.models.inference.micro_batches import run_micro_batches
from neurodl.models.inference.precision.conversion import convert_network, get_load_precision
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import pack_embeddings

_SPECIAL_TOKEN = re.compile(r"<(?=\|?(start|end)_?of_?text)", re.IGNORECASE)
# The token count of an image in ViT-B/32, which has the fewest. It only sets the size of a micro-batch.
_IMAGE_TOKEN_COUNT = 50

type Tower = Callable[[torch.Tensor], torch.Tensor]


class ClipEncoders(Struct):
    # Maps images to their pixel values, on any device.
    preprocess: Callable[[Sequence[Image]], torch.Tensor]
    # Maps texts and a length to their tokens, truncated or padded to that length.
    tokenize: Callable[[list[str], int], torch.Tensor]
    context_length: int
    image_tower: Tower
    text_tower: Tower
    # The logarithm of the scale. It also has the device and the dtype of the towers' inputs.
    logit_scale: torch.Tensor

    def embed_images(self, images: Sequence[Image]) -> list[bytes]:
        def embed_batch(indices: list[int]) -> list[bytes]:
            pixels = self.preprocess([images[index] for index in indices]).to(self.logit_scale)
            return _pack_normalized(self.image_tower(pixels), 1)

        token_counts = dict.fromkeys(range(len(images)), _IMAGE_TOKEN_COUNT)
        vectors = run_micro_batches(embed_batch, token_counts, self.logit_scale.device)
        return [vectors[index] for index in range(len(images))]

    def embed_texts(self, texts: Sequence[str]) -> list[bytes | RowFault]:
        escaped_texts = [_SPECIAL_TOKEN.sub("< ", text) for text in texts]
        tokens = self.tokenize(escaped_texts, self.context_length)
        # Tokenizers truncate silently. With a length of one more token, a truncated text ends differently.
        truncated_mask = (self.tokenize(escaped_texts, self.context_length + 1)[:, :-1] != tokens).any(dim=1).tolist()
        norm = self.logit_scale.float().exp().item()
        vectors = _pack_normalized(self.text_tower(tokens.to(self.logit_scale.device)), norm)
        return [
            RowFault(f"the text is longer than the model's {self.context_length} tokens") if is_truncated else vector
            for vector, is_truncated in zip(vectors, truncated_mask, strict=True)
        ]


def _pack_normalized(vectors: torch.Tensor, norm: float) -> list[bytes]:
    return pack_embeddings((torch.nn.functional.normalize(vectors.float(), dim=-1) * norm).cpu())


class _SkipRandomWeights(torch.overrides.TorchFunctionMode):
    """Skips the random initialization of weights, which takes longer than reading the checkpoint that replaces them."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **(kwargs or {}))


def load_open_clip(weights_path: Path, config: Any, target: Target) -> ClipEncoders:
    directory = weights_path.parent
    loaded = _load_standard_clip(weights_path, config, target.device) or _load_with_open_clip(directory, config)
    model, preprocess, tokenize, context_length = loaded
    model = _convert_model(model.to(getattr(torch, get_load_precision(directory, target))), "visual", directory, target)
    return ClipEncoders(preprocess, tokenize, context_length, model.encode_image, model.encode_text, model.logit_scale)


def _convert_model(model: Any, image_tower_name: str, directory: Path, target: Target) -> Any:
    """Quantize only the image tower. Labels are few, and the error of a label would affect every image."""
    image_tower = convert_network(getattr(model, image_tower_name), target, directory)
    return model.to(target.device, next(image_tower.parameters()).dtype).eval().requires_grad_(False)


def _load_standard_clip(weights_path: Path, config: Any, device: str) -> tuple[Any, Any, Any, int] | None:
    """Return the model, its preprocessing, its tokenizer and its context length, or None if it needs open_clip."""
    model_config, options = config["model_cfg"], config.get("preprocess_cfg", {})
    has_standard_preprocessing = (
        {"mean", "std"} <= options.keys()
        and options.get("interpolation", "bicubic") == "bicubic"
        and options.get("resize_mode") != "longest"
    )
    if not (has_standard_preprocessing and is_standard_config(model_config)):
        return None
    with _SkipRandomWeights():
        model = StandardClip(model_config)
    if not model.assign_weights(load_file(weights_path)):
        return None
    mean, deviation = (torch.tensor(options[name], device=device).view(-1, 1, 1) for name in ("mean", "std"))
    return (
        model,
        partial(_preprocess_images, model_config["vision_cfg"]["image_size"], mean, deviation),
        lambda texts, length: _load_standard_tokenizer()(texts, context_length=length),
        model_config["text_cfg"]["context_length"],
    )


def _preprocess_images(size: int, mean: Any, deviation: Any, images: Sequence[Image]) -> torch.Tensor:
    levels = np.stack([np.asarray(image.resize((size, size), Resampling.BICUBIC)) for image in images])
    pixels = torch.from_numpy(levels).to(mean.device).permute(0, 3, 1, 2).contiguous().float()
    return pixels.div_(255).sub_(mean).div_(deviation)


@cache
def _load_standard_tokenizer() -> Any:
    """Import open_clip's tokenizer module without its package, which takes seconds to import."""
    package: Any = importlib.util.find_spec("open_clip")
    spec: Any = importlib.util.spec_from_file_location(
        "open_clip.tokenizer", Path(package.origin).parent / "tokenizer.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.SimpleTokenizer()


def _load_with_open_clip(directory: Path, config: Any) -> tuple[Any, Any, Any, int]:
    import open_clip
    import transformers

    from neurodl.models.inference.checkpoints import reject_remote_code

    reject_remote_code(config)
    # open_clip loads some text encoders with transformers, which would prompt the user to run remote code.
    if tower := config["model_cfg"].get("text_cfg", {}).get("hf_model_name"):
        reject_remote_code(transformers.PreTrainedConfig.get_config_dict(tower)[0])
    name = f"local-dir:{directory}"
    # The default mode crops an image to its central square.
    is_padded = config.get("preprocess_cfg", {}).get("resize_mode") == "longest"
    with patch("transformers.dynamic_module_utils.TIME_OUT_REMOTE_CODE", 0), _SkipRandomWeights():
        model, preprocess = open_clip.create_model_from_pretrained(
            name, image_resize_mode="longest" if is_padded else "squash"
        )
        tokenizer = open_clip.get_tokenizer(name)
    if hasattr(tokenizer, "tokenizer"):
        # The name of a control token in a text is tokenized as plain text.
        tokenizer.tokenizer.split_special_tokens = True
    return (
        model,
        lambda images: torch.stack(list(map(preprocess, images))),
        lambda texts, length: tokenizer(texts, context_length=length),
        tokenizer.context_length,
    )


def load_transformers(directory: Path, target: Target) -> ClipEncoders:
    from neurodl.models.inference import checkpoints

    config = checkpoints.load_config(directory)
    if config.model_type != "clip":
        raise ValueError(f"expected a CLIP model, got {config.model_type}")
    model = checkpoints.load_trained_network("CLIPModel", directory, target, "compare images with texts")
    model = _convert_model(model, "vision_model", directory, target)
    tokenizer = checkpoints.load_processor(directory, "AutoTokenizer")
    return ClipEncoders(
        checkpoints.load_uncropped_processor(directory, "CLIPImageProcessor"),
        lambda texts, length: (
            tokenizer(texts, padding="max_length", truncation=True, max_length=length, return_tensors="pt").input_ids
        ),
        config.text_config.max_position_embeddings,
        lambda pixels: model.get_image_features(pixel_values=pixels).pooler_output,
        lambda tokens: model.get_text_features(input_ids=tokens).pooler_output,
        model.logit_scale,
    )
