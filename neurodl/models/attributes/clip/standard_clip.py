"""OpenAI's CLIP architecture, for inference on the weights of an open_clip checkpoint.

Unlike open_clip's, it needs no library but torch, its attention projections are linear layers that can be quantized,
and it computes neither the padding of a text nor the tokens that the last layer does not pool.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

_VISION_KEYS = {"image_size", "layers", "width", "patch_size", "head_width"}
_TEXT_KEYS = {"context_length", "vocab_size", "width", "heads", "layers"}
_DEFAULT_HEAD_WIDTH = 64


def is_standard_config(config: dict[str, Any]) -> bool:
    """Whether the `model_cfg` of an open_clip checkpoint has only options that `StandardClip` implements."""
    vision, text = config.get("vision_cfg", {}), config.get("text_cfg", {})
    return (
        config.keys() | {"quick_gelu"} == {"embed_dim", "vision_cfg", "text_cfg", "quick_gelu"}
        and vision.keys() | {"head_width"} == _VISION_KEYS
        and text.keys() == _TEXT_KEYS
        and all(type(value) is int for value in (*vision.values(), *text.values()))
    )


def _create_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


class _Block(nn.Module):
    def __init__(self, width: int, head_count: int, has_quick_gelu: bool) -> None:
        super().__init__()
        self._head_count, self._has_quick_gelu = head_count, has_quick_gelu
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict({"in_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)})

    def forward(self, states: Any, is_causal: bool = False, query_count: int | None = None) -> Any:
        """Return the new states of the first `query_count` tokens, by default of all."""
        projections = self.attn["in_proj"](self.ln_1(states)).unflatten(-1, (3, self._head_count, -1))
        queries, keys, values = projections.permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(queries[:, :, :query_count], keys, values, is_causal=is_causal)
        states = self.attn["out_proj"](heads.transpose(1, 2).flatten(2)).add_(states[:, :query_count])
        hidden = self.mlp["c_fc"](self.ln_2(states))
        hidden = hidden.mul_((hidden * 1.702).sigmoid_()) if self._has_quick_gelu else functional.gelu(hidden)
        return self.mlp["c_proj"](hidden).add_(states)


def _create_blocks(config: dict[str, int], head_count: int, has_quick_gelu: bool) -> nn.ModuleList:
    return nn.ModuleList(_Block(config["width"], head_count, has_quick_gelu) for _ in range(config["layers"]))


class _VisionTransformer(nn.Module):
    main_input_name = "pixel_values"

    def __init__(self, config: dict[str, int], output_width: int, has_quick_gelu: bool) -> None:
        super().__init__()
        width, patch_size = config["width"], config["patch_size"]
        self.image_size = config["image_size"]
        self.conv1 = nn.Conv2d(3, width, patch_size, patch_size, bias=False)
        self.class_embedding = _create_parameter(width)
        self.positional_embedding = _create_parameter((config["image_size"] // patch_size) ** 2 + 1, width)
        self.ln_pre, self.ln_post = nn.LayerNorm(width), nn.LayerNorm(width)
        self.blocks = _create_blocks(config, width // config.get("head_width", _DEFAULT_HEAD_WIDTH), has_quick_gelu)
        self.proj = _create_parameter(width, output_width)

    def forward(self, pixels: Any) -> Any:
        # As a matrix product, this avoids the convolution's reordering of its weights in every call.
        size = self.conv1.stride[0]
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2)
        states = functional.linear(patches, self.conv1.weight.flatten(1))
        states = torch.cat([self.class_embedding.expand(len(states), 1, -1), states], dim=1)
        states = self.ln_pre(states + self.positional_embedding)
        for block in self.blocks:
            states = block(states, query_count=1 if block is self.blocks[-1] else None)
        return self.ln_post(states[:, 0]) @ self.proj


class StandardClip(nn.Module):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        text, has_quick_gelu = config["text_cfg"], bool(config.get("quick_gelu"))
        self.visual = _VisionTransformer(config["vision_cfg"], config["embed_dim"], has_quick_gelu)
        self.token_embedding = nn.Embedding(text["vocab_size"], text["width"])
        self.positional_embedding = _create_parameter(text["context_length"], text["width"])
        self.blocks = _create_blocks(text, text["heads"], has_quick_gelu)
        self.ln_final = nn.LayerNorm(text["width"])
        self.text_projection = _create_parameter(text["width"], config["embed_dim"])
        self.logit_scale = _create_parameter()

    def assign_weights(self, weights: dict[str, Any]) -> bool:
        """Use the tensors of `weights` without a copy. Return False if their names or shapes are not the expected."""
        weights = {
            name.replace("transformer.resblocks", "blocks").replace("in_proj_", "in_proj."): tensor
            for name, tensor in weights.items()
        }
        expected_shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        if is_matching := expected_shapes == {name: tensor.shape for name, tensor in weights.items()}:
            self.load_state_dict(weights, assign=True)
        return is_matching

    def encode_image(self, pixels: Any) -> Any:
        return self.visual(pixels)

    def encode_text(self, tokens: Any) -> Any:
        # The end token has the largest id. Attention is causal, so the tokens after it have no effect.
        end_positions = tokens.argmax(1)
        length = int(end_positions.max()) + 1
        states = self.token_embedding(tokens[:, :length]) + self.positional_embedding[:length]
        for block in self.blocks:
            states = block(states, is_causal=True)
        return self.ln_final(states[torch.arange(len(states)), end_positions]) @ self.text_projection
