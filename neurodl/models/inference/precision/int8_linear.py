"""A linear layer that multiplies int8 weights by int8 activations with oneDNN, for x86 processors.

Weights have one scale per output channel and activations one per token, so no input affects the scale of another.
Both are first rotated by a block-diagonal Hadamard matrix, which preserves their product and spreads each activation
outlier over a block of channels.
"""

import math
import threading
import weakref
from functools import cache, cached_property
from random import Random
from typing import Any, NamedTuple

import torch

_MAX_BLOCK_SIZE = 64
_MIN_BLOCK_SIZE = 16
# In a narrower layer, quantizing the input costs more than the int8 product saves.
_MIN_WIDTH = 128
# The number of weights that are converted at a time, so that the float32 intermediates stay in the processor's cache.
_CHUNK_SIZE = 1 << 19


class QuantizedWeight(NamedTuple):
    # An int8 matrix, or the result of `pack_levels`.
    levels: Any
    scales: Any
    # The sum of each row of the dequantized weights. It multiplies the offset of a token's activations.
    row_sums: Any
    # The factor of each input channel. It is 0 for the channels whose float32 weights are the rows of `exact_weights`.
    input_scales: Any
    exact_weights: Any


class _QuantizedInput(NamedTuple):
    """A token's rotated activations are `levels * scales + offsets`."""

    levels: Any
    scales: Any
    offsets: Any


def is_supported_shape(output_width: int, input_width: int) -> bool:
    return min(output_width, input_width) >= _MIN_WIDTH and input_width % _MIN_BLOCK_SIZE == 0


@cache
def _create_rotation(input_width: int) -> Any:
    """Return an orthogonal block. Without its random signs, a constant input would concentrate in one channel."""
    size, generator = math.gcd(input_width, _MAX_BLOCK_SIZE), Random(0)
    signs = [1 if generator.random() < 0.5 else -1 for _ in range(size)]
    rows = [[sign * (-1) ** (row & column).bit_count() for column in range(size)] for row, sign in enumerate(signs)]
    return torch.tensor(rows, dtype=torch.float32) / math.sqrt(size)


def _rotate_rows(matrix: Any) -> Any:
    width = matrix.shape[-1]
    rotation = _create_rotation(width)
    return torch.mm(matrix.reshape(-1, len(rotation)).float(), rotation).view(-1, width)


def pack_levels(levels: Any) -> Any:
    """Copy `levels` into the layout of this processor's kernel."""
    return torch.ops.onednn.qlinear_prepack.default(levels, None)


def split_rows(weight: Any) -> tuple[Any, ...]:
    return weight.split(max(_CHUNK_SIZE // weight.shape[1], 1))


@cache
def has_saturating_products() -> bool:
    """Whether oneDNN adds the products of two adjacent weights in 16 bits with saturation, as it does without VNNI."""
    return not is_product_exact(127)


@cache
def is_product_exact(weight_level: int) -> bool:
    """Whether the layer computes the largest product of a `weight_level`. It also tests that the operators exist."""
    levels = torch.full((_MIN_WIDTH, _MIN_WIDTH), weight_level, dtype=torch.int8)
    ones = torch.ones(_MIN_WIDTH)
    try:
        layer = Int8Linear(QuantizedWeight(levels, ones, ones * _MIN_WIDTH * weight_level, ones, ones[:0]), None)
        inputs = torch.full((64, _MIN_WIDTH), 255, dtype=torch.uint8)
        # oneDNN selects its kernel by the number of rows.
        return all(
            layer.multiply_levels(_QuantizedInput(rows, ones[:1], ones[:1] * 0))
            .eq(255 * _MIN_WIDTH * weight_level)
            .all()
            for rows in (inputs[:1], inputs)
        )
    except AttributeError, RuntimeError:
        return False


def quantize_weight(weight: Any, input_scales: Any) -> QuantizedWeight:
    """Quantize a matrix of shape `(output_width, input_width)`, for inputs that are multiplied by `input_scales`."""
    levels, scales, row_sums = torch.empty(weight.shape, dtype=torch.int8), [], []
    inverse_scales = torch.where(input_scales == 0, 0, 1 / input_scales)
    for rows, row_levels in zip(split_rows(weight), split_rows(levels), strict=True):
        rotated = _rotate_rows(rows.float() * inverse_scales)
        peaks = rotated.abs().amax(1)
        if has_saturating_products():
            # No uint8 activations saturate if two adjacent levels add up to at most 128, including their rounding.
            peaks = torch.maximum(peaks, (rotated[:, ::2] + rotated[:, 1::2]).abs_().amax(1))
        scales.append(peaks.clamp_(min=1e-20) / 127)
        row_levels.copy_(rotated.div_(scales[-1][:, None]).round_())
        row_sums.append(rotated.sum(1) * scales[-1])
    exact_weights = weight[:, input_scales == 0].T.float().contiguous()
    return QuantizedWeight(levels, torch.cat(scales), torch.cat(row_sums), input_scales.clone(), exact_weights)


def _quantize_input(inputs: Any, input_scales: Any) -> _QuantizedInput:
    rotated = _rotate_rows(inputs if input_scales is None else inputs * input_scales)
    # This operator finds each row's range and rounds the row in one pass. It appends the scale and the minimum.
    rows = torch.ops.quantized.embedding_bag_byte_prepack.default(rotated)
    parameters = rows.view(torch.float32)
    return _QuantizedInput(rows[:, :-8].contiguous(), parameters[:, -2:-1], parameters[:, -1:])


class SharedInputQuantizer(threading.local):
    """Quantizes a tensor once for sibling layers with equal `input_scales`, such as the attention projections."""

    def __init__(self) -> None:
        self._latest: tuple[weakref.ref[Any], _QuantizedInput] | None = None

    def __call__(self, inputs: Any, input_scales: Any) -> _QuantizedInput:
        latest = self._latest
        if latest is None or latest[0]() is not inputs:
            latest = self._latest = weakref.ref(inputs, self._clear_latest), _quantize_input(inputs, input_scales)
        return latest[1]

    def _clear_latest(self, reference: Any) -> None:
        self._latest = None


class Int8Linear(torch.nn.Module):
    def __init__(self, weight: QuantizedWeight, bias: Any, quantizer: SharedInputQuantizer | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = len(weight.scales), len(weight.input_scales)
        self.bias = None if bias is None else bias.detach().to(torch.float32, copy=True)
        self._quantize_input = quantizer or _quantize_input
        self._packed = weight.levels if weight.levels.is_mkldnn else pack_levels(weight.levels)
        self._scales, self._row_sums = weight.scales.clone(), weight.row_sums.clone()
        self._input_scales = None if weight.input_scales.eq(1).all() else weight.input_scales.clone()
        self._exact_channels = weight.input_scales.eq(0).nonzero()[:, 0]
        self._exact_weights = weight.exact_weights.clone() if len(self._exact_channels) else None
        self._weight_zero_points = torch.zeros(self.out_features, dtype=torch.long)
        # With VNNI, the packed weights include a compensation for the input's zero point, and a call with the zero
        # point 0 would repack them. Without it, 0 is faster.
        self._zero_point = 128 if torch.ops.mkldnn._nbytes(self._packed) > self.out_features * self.in_features else 0

    def forward(self, inputs: Any) -> Any:
        shape = (*inputs.shape[:-1], self.out_features)
        if not inputs.numel():
            return inputs.new_empty(shape)
        outputs = self.multiply_levels(self._quantize_input(inputs, self._input_scales))
        if self._exact_weights is not None:
            outputs.addmm_(inputs[..., self._exact_channels].reshape(len(outputs), -1).float(), self._exact_weights)
        return outputs.view(shape).to(inputs.dtype)

    def multiply_levels(self, inputs: _QuantizedInput) -> Any:
        levels, scales, offsets = inputs
        weight = self._packed, self._scales, self._weight_zero_points
        outputs = torch.ops.onednn.qlinear_pointwise.default(
            levels, 1.0, self._zero_point, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        if self.bias is None:
            outputs.mul_(scales)
        else:
            torch.addcmul(self.bias, outputs, scales, out=outputs)
        if self._zero_point:
            offsets = offsets.add(scales, alpha=self._zero_point)
        return outputs.addcmul_(offsets, self._row_sums)

    @cached_property
    def weight(self) -> Any:
        """The dequantized weights, for the few architectures that read them instead of calling the layer."""
        outputs = self.forward(torch.eye(self.in_features))
        return (outputs if self.bias is None else outputs - self.bias).T
