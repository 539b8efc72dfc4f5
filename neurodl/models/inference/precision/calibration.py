"""Quantizes linear layers during one forward pass over a fixed input, whose activations show their outliers.

Two corrections use them, and neither changes the exact product. Channels with large activations are scaled down and
their weights up (SmoothQuant). The few channels with massive activations, which form attention sinks, stay in float32.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from neurodl.models.inference.precision.int8_linear import Int8Linear, QuantizedWeight, quantize_weight, split_rows

# Changing this text changes the stored weights.
_SAMPLE_TEXT = """The committee met on Tuesday, 4 March 2021, to discuss why the bridge had failed.
"We don't know," said Dr. Okafor. Das Wetter ist heute schön.
def scale(x): return x * 1.5
Question: Is water wet?
Answer: yes
I would like to order two coffees, please! The last one was cold, and honestly rather disappointing."""
# Siblings with these names usually read the same tensor, and no architecture modifies it between their calls.
_SHARED_INPUT_PATTERN = re.compile(r"[qkv](_proj|_lin)?|query|key|value|(gate|up)_proj|wi_[01]")
# A channel is massive if its peak exceeds the norm of the median token by this factor.
_MASSIVE_RATIO = 4
_MAX_EXACT_CHANNELS = 16


def get_input_group(layer_name: str) -> str:
    """Return a name that is equal for layers that may read the same tensor."""
    parent_name, _, child_name = layer_name.rpartition(".")
    return f"{parent_name}.*" if _SHARED_INPUT_PATTERN.fullmatch(child_name) else layer_name


def quantize_layers(
    network: Any, weights: Mapping[str, Any], release_weight: Callable[[str], None]
) -> dict[str, QuantizedWeight]:
    """Quantize the `weights` of the layers of `network`, by name. `release_weight` follows the last use of each."""
    quantized: dict[str, QuantizedWeight] = {}
    latest_inputs, latest_group, input_scales = None, "", None

    def run_layer(name: str, inputs: Any) -> Any:
        nonlocal latest_inputs, latest_group, input_scales
        bias, group = network.get_submodule(name).bias, get_input_group(name)
        if name in quantized:
            return Int8Linear(quantized[name], bias)(inputs)
        tokens = inputs.reshape(-1, inputs.shape[-1]).float()
        if inputs is not latest_inputs or group != latest_group:
            siblings = [
                weights[other] for other in weights if other not in quantized and get_input_group(other) == group
            ]
            latest_inputs, latest_group, input_scales = inputs, group, _compute_input_scales(tokens, siblings)
        outputs = torch.cat([tokens @ rows.float().T for rows in split_rows(weights[name])], dim=1)
        quantized[name] = quantize_weight(weights[name], input_scales)
        release_weight(name)
        return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], -1).to(inputs.dtype)

    # A layer that the sample does not reach, for example after any failure, gets no correction.
    with ExitStack() as patches, suppress(Exception), torch.no_grad():
        for name in weights:
            patches.enter_context(patch.object(network.get_submodule(name), "forward", partial(run_layer, name)))
        if weights and network.main_input_name == "input_ids":
            _run_sample_text(network)
        elif weights and network.main_input_name == "pixel_values":
            _run_sample_image(network)
    for name in weights:
        if name not in quantized:
            quantized[name] = quantize_weight(weights[name], torch.ones(weights[name].shape[1]))
            release_weight(name)
    return {name: quantized[name] for name in weights}


def _run_sample_text(network: Any) -> None:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(Path(network.name_or_path, "tokenizer.json")))
    tokenizer.no_padding()
    tokens = torch.tensor([tokenizer.encode(_SAMPLE_TEXT).ids])
    decoder_inputs = {"decoder_input_ids": tokens} if network.config.is_encoder_decoder else {}
    network.base_model(input_ids=tokens, **decoder_inputs)


def _run_sample_image(network: Any) -> None:
    """Run two images of seeded noise at several scales, which resemble a photo's spectrum."""
    size, generator = getattr(network, "config", network).image_size, torch.Generator().manual_seed(0)
    octaves = (torch.randn(2, 3, side, side, generator=generator) / side**0.5 for side in (2, 4, 8, 16, 32, 64))
    pixels = torch.stack([torch.nn.functional.interpolate(noise, size, mode="bilinear") for noise in octaves]).sum(0)
    network(pixels.to(next(network.parameters()).dtype))


def _compute_input_scales(tokens: Any, weights: list[Any]) -> Any:
    """Return a factor for each input channel of the layers with `weights`. It is 0 for a massive channel."""
    token_norms = tokens.norm(dim=1, keepdim=True)
    activation_norms = (tokens / token_norms).nan_to_num().norm(dim=0)
    weight_norms = torch.zeros(tokens.shape[1])
    for weight in weights:
        if weight.shape[1] == tokens.shape[1]:
            squares = torch.stack([rows.float().square().sum(0) for rows in split_rows(weight)]).sum(0)
            weight_norms += squares / squares.mean()
    # The added terms bound the factor of a channel that the sample text or the weights happen not to use.
    scales = ((weight_norms.sqrt() + 0.05) / (activation_norms / activation_norms.mean() + 0.5)).sqrt()
    if not (scales.isfinite().all() and scales.all()):
        return torch.ones_like(scales)
    peaks, channels = tokens.abs().amax(0).topk(_MAX_EXACT_CHANNELS)
    return scales.index_fill_(0, channels[peaks > _MASSIVE_RATIO * token_norms.median()], 0)
