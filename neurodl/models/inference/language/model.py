"""`LanguageModel`: loads a checkpoint with its adapter, and detects its architecture and cache support."""

import inspect
import math
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from neurodl.errors import ModelError
from neurodl.models.inference.checkpoints import load_config, load_network
from neurodl.models.inference.language.kv_cache import KVCache
from neurodl.models.inference.language.vision_prompts import VisionPromptEncoder
from neurodl.models.inference.language.vocabulary import Vocabulary
from neurodl.models.inference.precision.conversion import convert_network
from neurodl.models.inference.precision.selection import Target
from neurodl.models.prompts.language_task import NO_VISION_MESSAGE

type ModelType = Literal["causal", "encoder-decoder", "masked"]


class SoftEmbedding(torch.nn.Module):
    """An embedding layer in which the token ids after the vocabulary select the vectors of a soft prompt."""

    def __init__(self, word_embeddings: Any, vectors: Any) -> None:
        super().__init__()
        self.words = word_embeddings
        self.vectors = torch.nn.Parameter(vectors.to(word_embeddings.weight.device).float())

    @property
    def weight(self) -> Any:
        return self.words.weight

    def forward(self, tokens: Any) -> Any:
        size = len(self.weight)
        token_embeddings = self.words(tokens.clamp(max=size - 1))
        soft_embeddings = self.vectors[(tokens - size).clamp(min=0)].to(token_embeddings)
        return torch.where((tokens < size)[..., None], token_embeddings, soft_embeddings)


class LanguageModel:
    def __init__(
        self,
        directory: Path,
        target: Target,
        adapter: Path | None = None,
        bits: int | None = None,
        vision: bool = False,
    ) -> None:
        """`bits` is the width to which the weights are quantized, and `vision` is whether prompts contain images."""
        config = load_config(directory)
        self.model_type, architecture, has_vision = _select_architecture(config, vision)
        self.device = target.device
        network, missing_weights = load_network(architecture, directory, target)
        if missing_weights:
            raise ValueError(f"it is not a language model: it has no weights for {missing_weights[0]}")
        network, soft_prompt = _apply_adapter(network, adapter) if adapter else (network, None)
        self.network = convert_network(network, target, None if adapter else directory, bits)
        self.forward_parameters = frozenset(inspect.signature(network.forward).parameters)
        # The name of this parameter differs between model classes.
        self.cache_name = "cache" if "cache" in self.forward_parameters else "past_key_values"

        text_config = config.get_text_config()
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        eos_tokens = getattr(network.generation_config, "eos_token_id", None) if network.can_generate() else None
        eos_tokens = eos_tokens if isinstance(eos_tokens, list) else [eos_tokens]
        self.vocabulary = Vocabulary(tokenizer, text_config.vocab_size, eos_tokens)
        self.vision_encoder: VisionPromptEncoder | None = None
        if has_vision:
            processor = transformers.AutoProcessor.from_pretrained(directory, trust_remote_code=False)
            if not processor.chat_template or soft_prompt is not None:
                raise ValueError("a vision-language model needs a chat template, and supports no soft prompt")
            self.vision_encoder = VisionPromptEncoder(processor, self.vocabulary)
        self.is_chat_model = self.model_type == "causal" and bool(has_vision or tokenizer.chat_template)
        self.is_base_model = self.model_type == "causal" and not self.is_chat_model
        self.context_length: int = getattr(text_config, "max_position_embeddings", None) or tokenizer.model_max_length
        if self.model_type == "masked":
            # Some encoders reserve two of their positions for padding.
            self.context_length = min(self.context_length, tokenizer.model_max_length)
        # RoBERTa's positions start after its padding token's id, so it must compute them itself, without a cache.
        has_position_offset = hasattr(
            getattr(network.base_model, "embeddings", None), "create_position_ids_from_input_ids"
        )
        layers = DynamicCache(config=config).layers if self.model_type == "causal" and not has_position_offset else []
        # The sequence length above which LongRoPE switches to its long frequencies.
        self.short_rope_length = _get_short_rope_length(text_config)
        is_packable = (
            not has_vision
            and {self.cache_name, "position_ids", "logits_to_keep"} <= self.forward_parameters
            and _supports_packed_attention(network, text_config, layers)
        )
        # Longer sequences are padded instead of packed. LongRoPE selects its frequencies for a whole forward pass.
        self.max_packed_length = (self.short_rope_length or math.inf) if is_packable else 0
        self.has_cache = self.model_type == "encoder-decoder" or (
            self.cache_name in self.forward_parameters
            and any(isinstance(layer, DynamicLayer) for layer in layers)
            and (has_vision or is_packable or self._returns_cache())
        )
        windows = [getattr(layer, "sliding_window", None) for layer in layers]
        # One entry per layer, or none if no layer has a window.
        self.sliding_windows: list[int | None] = windows if any(windows) else []
        # The position-wise modules after the last attention, whose output matters only at scored positions.
        self.final_modules = _find_final_modules(network, len(layers))
        self.kv_cache = KVCache()
        # The token tries of recently scored fields.
        self.trie_cache: dict[Any, Any] = {}
        # The ids that select the vectors of the soft prompt. They precede every prompt.
        self.soft_prompt_tokens: list[int] = []
        if soft_prompt is not None:
            self.add_soft_prompt(soft_prompt)

    def _returns_cache(self) -> bool:
        """Some models, such as RecurrentGemma, accept a cache but keep their recurrent state in their layers."""
        with torch.no_grad():
            return self.cache_name in self.network(input_ids=self.to_tensor([[0]]), use_cache=True)

    def add_soft_prompt(self, vectors: Any) -> None:
        word_embeddings = self.network.get_input_embeddings()
        if vectors.shape[1:] != word_embeddings.weight.shape[1:]:
            raise ValueError("its adapter is a soft prompt for a model of another width")
        self.network.set_input_embeddings(SoftEmbedding(word_embeddings, vectors))
        self.soft_prompt_tokens = list(range(len(word_embeddings.weight), len(word_embeddings.weight) + len(vectors)))

    @property
    def dtype(self) -> Any:
        return self.network.get_input_embeddings().weight.dtype

    def to_tensor(self, values: Any) -> Any:
        return torch.as_tensor(values, dtype=torch.long, device=self.device)

    def pad_sequences(self, sequences: list[list[int]], side: Literal["left", "right"]) -> tuple[Any, Any]:
        """Return the padded tokens and their attention mask."""
        pad = torch.nn.utils.rnn.pad_sequence
        rows = [self.to_tensor(tokens) for tokens in sequences]
        pad_token = self.vocabulary.tokenizer.pad_token_id or 0
        mask = pad([torch.ones_like(row) for row in rows], batch_first=True, padding_side=side)
        return pad(rows, batch_first=True, padding_value=pad_token, padding_side=side), mask


def _select_architecture(config: Any, has_images: bool) -> tuple[ModelType, Any, bool]:
    """Return the model type, the class to load, and whether it accepts images. A text-only class is preferred."""
    vision_classes = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) in vision_classes and not config.is_encoder_decoder:
        if has_images or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            return "causal", vision_classes[type(config)], True
    elif has_images:
        raise ModelError(NO_VISION_MESSAGE)
    is_decoder = "CausalLM" in " ".join(config.architectures or ()) or getattr(config, "is_decoder", False)
    masked_classes = transformers.MODEL_FOR_MASKED_LM_MAPPING
    if config.is_encoder_decoder:
        model_type: ModelType = "encoder-decoder"
        classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    elif type(config) in masked_classes and not is_decoder:
        model_type, classes = "masked", masked_classes
    else:
        model_type, classes = "causal", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        raise ValueError(f"it is a {config.model_type} model, and not a language model")
    return model_type, classes[type(config)], False


def _supports_packed_attention(network: Any, config: Any, cache_layers: list[Any]) -> bool:
    """Whether every layer's only state is causal attention that `scaled_dot_product_attention` can compute."""
    return (
        len(cache_layers) == getattr(config, "num_hidden_layers", None)
        and all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache_layers)
        and not getattr(config, "attention_chunk_size", None)
        and network.is_backend_compatible()
        and network.config._attn_implementation == "sdpa"
    )


def _find_final_modules(network: Any, layer_count: int) -> list[Any]:
    layers = getattr(network.base_model, "layers", ())
    if not layers or len(layers) != layer_count:
        return []
    modules = dict(layers[-1].named_modules())
    # A mixture of experts may return a tuple.
    names = ["self_attn.o_proj", *["mlp"] * ("mlp.down_proj" in modules)]
    return [modules[name] for name in names if name in modules]


def _get_short_rope_length(config: Any) -> int | None:
    parameters = getattr(config, "rope_parameters", None) or {}
    # Some models have parameters for each type of layer.
    for rope in parameters, *parameters.values():
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None


def import_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise ModelError("an adapter needs PEFT: install it with `pip install 'neurodl[adapters]'`") from None
    return peft


def _apply_adapter(network: Any, adapter: Path) -> tuple[Any, Any]:
    """Return the network with the adapter merged into its weights, or else the adapter's soft prompt with it."""
    peft = import_peft()
    if not (adapter / "adapter_model.safetensors").is_file():
        raise ValueError(f"the adapter {adapter} has no adapter_model.safetensors")
    config = peft.PeftConfig.from_pretrained(str(adapter))
    if not config.is_prompt_learning:
        return peft.PeftModel.from_pretrained(network, str(adapter)).merge_and_unload(), None
    if config.peft_type not in ("PROMPT_TUNING", "P_TUNING"):
        raise ValueError(f"the adapter {adapter} has the unsupported type {config.peft_type.value}")
    return network, peft.load_peft_weights(str(adapter))["prompt_embeddings"][: config.num_virtual_tokens]
