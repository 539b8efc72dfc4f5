"""Loads transformers checkpoints without running their code or Hub kernels, and runs text models on batches."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from PIL import Image

from neurodl.gateway import RowFault
from neurodl.models.inference.micro_batches import run_micro_batches
from neurodl.models.inference.precision.conversion import convert_network, get_load_precision
from neurodl.models.inference.precision.selection import Target

_REMOTE_CODE_PATTERN = r'"trust_remote_code"|"_?(attn|experts)_implementation(_internal)?": (?!null|"eager"|"sdpa")'
# For these quantization methods, and for these model types on CUDA, transformers downloads kernels from the Hub even
# with `use_kernels=False`.
_KERNEL_QUANTIZATIONS = ("eetq", "fbgemm_fp8", "nvfp4")
_DEQUANTIZABLE = ("fp8", "mxfp8", "mxfp4", "metal")
_KERNEL_MODEL_TYPES = ("rwkv", "yoso", "mra")

_progress_bar_lock = threading.RLock()


@contextmanager
def hide_progress_bars(library: Any) -> Iterator[None]:
    """`library` is transformers or diffusers. Their `disable_progress_bar` would also affect the Hub client."""
    with _progress_bar_lock, patch.object(library.utils.logging, "_tqdm_active", False):
        yield


def load_config(directory: Path) -> Any:
    return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)


def load_network(class_: Any, directory: Path, target: Target, is_pickled: bool = False) -> tuple[Any, list[str]]:
    """Return the network for `convert_network`, and the names of its missing weights, which are random."""
    with hide_progress_bars(transformers):
        network, loading_info = class_.from_pretrained(
            directory,
            use_safetensors=not is_pickled,
            weights_only=True,
            trust_remote_code=False,
            # By default, `train` and `eval` replace layers with kernels from the Hub, which are code.
            use_kernels=False,
            # If unset, these would come from the checkpoint's configuration, which could name a Hub kernel.
            attn_implementation=None,
            experts_implementation=None,
            dtype=get_load_precision(directory, target),
            output_loading_info=True,
            **_get_kernel_free_options(directory),
        )
    return network, sorted(loading_info["missing_keys"])


def _get_kernel_free_options(directory: Path) -> dict[str, Any]:
    """Return options for `from_pretrained`. Raise `ValueError` if the checkpoint needs a Hub kernel."""
    config = json.loads((directory / "config.json").read_bytes())
    quantization = config.get("quantization_config") or {}
    method, model_type = quantization.get("quant_method"), config.get("model_type")
    if method in _KERNEL_QUANTIZATIONS:
        raise ValueError(f"its {method} weights need a kernel from the Hub, which is code")
    utils = transformers.utils
    if model_type in _KERNEL_MODEL_TYPES and utils.is_torch_cuda_available() and utils.is_ninja_available():
        raise ValueError(f"with CUDA, a {model_type} model runs a kernel from the Hub, which is code")
    if method not in _DEQUANTIZABLE:
        return {}
    dequantized = transformers.quantizers.AutoQuantizationConfig.from_dict(quantization | {"dequantize": True})
    return {"quantization_config": dequantized}


def load_pretrained(class_name: str, directory: Path, target: Target, purpose: str, unused_layer: str = "") -> Any:
    """Return the network of `load_trained_network`, converted for inference on `target`."""
    return convert_network(
        load_trained_network(class_name, directory, target, purpose, unused_layer), target, directory
    )


def load_trained_network(class_name: str, directory: Path, target: Target, purpose: str, unused_layer: str = "") -> Any:
    """Load the transformers class `class_name`. Only the weights of `unused_layer` may be missing."""
    # `hub.fetch_model` returns a directory without safetensors only for the allow-listed pickled repositories.
    is_pickled = not any(directory.glob("*.safetensors"))
    model, missing_weights = load_network(getattr(transformers, class_name), directory, target, is_pickled)
    if missing_weights := [key for key in missing_weights if not (unused_layer and unused_layer in key)]:
        raise ValueError(f"it is not trained to {purpose}, as it has no weights for {missing_weights[0]}")
    return model


def reject_remote_code(config: Any) -> None:
    """Raise `ValueError` if `config` enables remote code. It is for libraries that call transformers themselves."""
    if re.search(_REMOTE_CODE_PATTERN, json.dumps(config)):
        raise ValueError("its configuration enables remote code or a Hub kernel")


def load_processor(directory: Path, class_name: str = "AutoProcessor") -> Any:
    processor = getattr(transformers, class_name).from_pretrained(directory, trust_remote_code=False)
    # The name of a control token in a text is tokenized as plain text.
    getattr(processor, "tokenizer", processor).split_special_tokens = True
    return processor


def load_uncropped_processor(directory: Path, class_name: str) -> Callable[[Sequence[Image.Image]], Any]:
    """Return a function from images to pixel values. It scales all of each image to the model's input size."""
    processor = load_processor(directory, class_name)
    sample = processor(Image.new("RGB", (256, 256)), return_tensors="pt").pixel_values
    height, width = sample.shape[-2:]
    options = {"do_center_crop": False, "size": {"height": height, "width": width}}
    # timm and `crop_pct` processors crop as part of resizing, so the images are resized here instead.
    if timm_steps := getattr(getattr(processor, "val_transforms", None), "transforms", None):
        timm_steps[:] = [step for step in timm_steps if not re.search("Resize|Crop", type(step).__name__)]
        options = {}
    elif getattr(processor, "crop_pct", None):
        options = {"do_center_crop": False, "do_resize": False}

    def preprocess_images(images: Sequence[Image.Image]) -> Any:
        if "size" not in options:
            images = [image.resize((width, height)) for image in images]
        return processor(images, return_tensors="pt", **options).pixel_values

    return preprocess_images


def _get_token_limit(tokenizer: Any, model: Any) -> int:
    position_count = getattr(model.config, "max_position_embeddings", None) or tokenizer.model_max_length
    # In RoBERTa-style models, position ids start after the padding token's id.
    position_embeddings = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = getattr(position_embeddings, "padding_idx", None)
    return min(tokenizer.model_max_length, position_count - (0 if padding_index is None else padding_index + 1))


def check_token_count(token_count: int, limit: int, description: str) -> None:
    if token_count > limit:
        raise RowFault(f"{description} has {token_count:,} tokens, and the model takes at most {limit:,}")


def _pad_rows(rows: list[list[int]], pad_value: int) -> Any:
    length = max(map(len, rows))
    return torch.from_numpy(np.array([row + [pad_value] * (length - len(row)) for row in rows], dtype=np.int64))


class TextModel:
    """A model with its tokenizer, which rejects a too long text instead of truncating it."""

    def __init__(self, model: Any, directory: Path) -> None:
        self.model = model
        self.tokenizer = load_processor(directory, "AutoTokenizer")
        self.tokenizer.padding_side = "right"
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.token_limit = _get_token_limit(self.tokenizer, model)

    def run_batch(self, read_output: Callable[[Any, Any], Sequence[Any]], *texts: Sequence[str]) -> list[Any]:
        """Return an item of `read_output(output, attention_mask)`, or a `RowFault`, for each text or pair of texts."""
        encodings = self.tokenizer(*map(list, texts), truncation=False, return_attention_mask=True)
        lengths, device = list(map(len, encodings["input_ids"])), self.model.device
        pad_values = {"input_ids": self.tokenizer.pad_token_id, "token_type_ids": self.tokenizer.pad_token_type_id}

        def run_micro_batch(indices: list[int]) -> Sequence[Any]:
            batch = {
                name: _pad_rows([rows[index] for index in indices], pad_values.get(name) or 0).to(device)
                for name, rows in encodings.items()
            }
            return read_output(self.model(**batch), batch["attention_mask"])

        errors = list(map(self._find_length_error, lengths))
        valid_lengths = {index: lengths[index] for index, error in enumerate(errors) if error is None}
        answers = run_micro_batches(run_micro_batch, valid_lengths, device)
        return [answers.get(index, error) for index, error in enumerate(errors)]

    def _find_length_error(self, token_count: int) -> RowFault | None:
        if token_count > self.token_limit:
            return RowFault(
                f"the text is too long: it has {token_count:,} tokens, and the model takes at most "
                f"{self.token_limit:,}; split it with `chunks`"
            )
        return None if token_count else RowFault("the text is empty")
