"""Group-wise weight-only quantization to 8 or 4 bits. It runs on any device, and saves memory but no time."""

from typing import Any

import torch

# The number of adjacent weights that share a scale.
GROUP_SIZE = 32


class WeightOnlyLinear(torch.nn.Module):
    def __init__(self, weight: Any, bias: Any, bits: int) -> None:
        super().__init__()
        self._bits, self._shape, self.bias = bits, weight.shape, bias
        groups = weight.detach().reshape(-1, GROUP_SIZE)
        scales = groups.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / (2 ** (bits - 1) - 1)
        levels = (groups / scales).round().to(torch.int8)
        if bits == 4:
            first, second = levels.chunk(2, dim=1)
            levels = (first << 4) | (second & 15)
        # T5 casts activations to the dtype of a layer's `weight`, unless that is int8.
        self.register_buffer("weight", levels)
        self.register_buffer("scales", scales.to(weight.dtype))

    def forward(self, inputs: Any) -> Any:
        levels = self.weight
        if self._bits == 4:
            levels = torch.cat([levels >> 4, (levels << 4) >> 4], dim=1)
        return torch.nn.functional.linear(inputs, (levels * self.scales).view(self._shape), self.bias)
