"""Converts a loaded network to its `Target`, one layer at a time, without a float32 copy of the whole network."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import torch

from neurodl.models.inference.precision import int8_linear
from neurodl.models.inference.precision.calibration import get_input_group, quantize_layers
from neurodl.models.inference.precision.selection import (
    Target,
    fits_in_memory,
    has_int8_kernels,
    read_stored_precision,
    select_float_precision,
)
from neurodl.models.inference.precision.weight_only import GROUP_SIZE, WeightOnlyLinear
from neurodl.models.inference.precision.weight_store import WeightStore, discard_pages


def get_load_precision(directory: Path, target: Target) -> str:
    """Return the type in which to load a checkpoint. In its stored type, it is memory-mapped and not copied."""
    if target.precision != "int8":
        return target.precision
    if has_int8_kernels(target.device):
        return read_stored_precision(directory)
    return select_float_precision(directory, target.device)


def convert_network(network: Any, target: Target, source: Path | None, bits: int | None = None) -> Any:
    """Quantize `network` if `target` or `bits` requires it, and move it to the device for inference.

    `source` is the checkpoint's directory, or None if the weights differ from it. `bits` is the option `quantize`.
    """
    network.eval().requires_grad_(False)
    is_int8 = target.precision == "int8"
    has_float32_activations = is_int8 and has_int8_kernels(target.device)
    if has_float32_activations and bits != 4:
        _install_int8_layers(network, source)
    elif bits or is_int8:
        for name, layer in _find_linear_layers(network).items():
            if (weight := _get_weight(layer)).shape[1] % GROUP_SIZE == 0:
                network.set_submodule(name, WeightOnlyLinear(weight, layer.bias, bits or 8))
                layer.weight = None
    # The experts of a mixture are not linear layers, so the remaining weights may still be large.
    if has_float32_activations and fits_in_memory(4 * sum(parameter.numel() for parameter in network.parameters())):
        network.float()
        for module in network.modules():
            if hasattr(getattr(module, "config", None), "dtype"):
                module.config.dtype = torch.float32
    return network.to(target.device)


def _find_linear_layers(network: Any) -> dict[str, Any]:
    """Return the layers to quantize, by name. The output layer is excluded, since its errors go into the logits."""
    output_layer = getattr(network, "get_output_embeddings", lambda: None)()
    # A tied weight, or a layer that has several names, is still needed after one use of it is replaced.
    use_counts = Counter(parameter.data_ptr() for _, parameter in network.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in network.named_modules()
        # A subclass, such as a router of experts, may compute something else.
        if (type(layer) is torch.nn.Linear or _is_transposed(layer))
        and layer is not output_layer
        and use_counts[layer.weight.data_ptr()] == 1
    }


def _is_transposed(layer: Any) -> bool:
    """Whether `layer` is GPT-2's linear layer. It is recognized by name, so that transformers is not imported."""
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def _get_weight(layer: Any) -> Any:
    return layer.weight.T if _is_transposed(layer) else layer.weight


def _install_int8_layers(network: Any, source: Path | None) -> None:
    layers = _find_linear_layers(network)
    layers = {
        name: layer for name, layer in layers.items() if int8_linear.is_supported_shape(*_get_weight(layer).shape)
    }
    store = source and WeightStore(source, {name: tuple(_get_weight(layer).shape) for name, layer in layers.items()})
    weights = store.read_weights() if store else None
    if weights is None:
        originals = {name: _get_weight(layer) for name, layer in layers.items()}
        weights = quantize_layers(network, originals, lambda name: discard_pages(layers[name].weight))
        if store:
            store.write_weights(weights)
    quantizers: dict[Hashable, int8_linear.SharedInputQuantizer] = defaultdict(int8_linear.SharedInputQuantizer)
    for name, layer in layers.items():
        weight, group = weights.pop(name), get_input_group(name)
        quantizer = None if group == name else quantizers[group, weight.input_scales.numpy().tobytes()]
        network.set_submodule(name, int8_linear.Int8Linear(weight, layer.bias, quantizer))
