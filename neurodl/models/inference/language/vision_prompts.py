"""Encodes a chat prompt with images, using the processor and the chat template of a vision-language model."""

import re
from collections.abc import Sequence
from typing import Any

from neurodl.models.inference.language.vocabulary import TEXT_PLACEHOLDER, Vocabulary, choose_reply_prefix
from neurodl.models.prompts.language_task import PromptRequest
from neurodl.models.prompts.prompt_format import Turn, merge_system_turn


class VisionPrompt(list[int]):
    """The tokens of a prompt. `inputs` holds the network's other arguments, such as the pixel values."""

    inputs: Any


class VisionPromptEncoder:
    def __init__(self, processor: Any, vocabulary: Vocabulary) -> None:
        self._processor = processor
        turns = [("user", TEXT_PLACEHOLDER), ("assistant", TEXT_PLACEHOLDER)]
        self._generation_prompt = self._render_turns(turns[:1], True).rpartition(TEXT_PLACEHOLDER)[2]
        self._reply_prefix = choose_reply_prefix(self._generation_prompt, lambda: self._render_turns(turns, False))
        names = processor.tokenizer.convert_ids_to_tokens(sorted(vocabulary.control_tokens))
        self._control_pattern = re.compile("|".join(map(re.escape, names)))

    def encode_turns(self, turns: Sequence[Turn], request: PromptRequest) -> VisionPrompt:
        """The last of `turns` is the prefilled start of the reply. The images are inserted into the first."""
        *turns, (_, reply) = [(role, self._escape_control_tokens(text)) for role, text in merge_system_turn(turns)]
        text = self._render_turns(turns, True, len(request.images))
        if text.endswith(self._generation_prompt):
            text = text.removesuffix(self._generation_prompt) + self._reply_prefix
        # After "Assistant:", a reply begins with a space.
        text += " " * bool(reply and text.endswith(":")) + reply
        bos_token = self._processor.tokenizer.bos_token
        inputs = self._processor(
            text=[text],
            images=[list(map(self._prevent_cropping, request.load_images()))] if request.images else None,
            add_special_tokens=not (bos_token and text.startswith(bos_token)),
            return_tensors="pt",
        )
        prompt = VisionPrompt(inputs.pop("input_ids")[0].tolist())
        del inputs["attention_mask"]
        prompt.inputs = inputs
        return prompt

    def _render_turns(self, turns: Sequence[Turn], add_generation_prompt: bool, image_count: int = 0) -> str:
        messages: list[Any] = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
        messages[0]["content"][:0] = [{"type": "image"}] * image_count
        return self._processor.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, enable_thinking=False
        )

    def _prevent_cropping(self, image: Any) -> Any:
        """Some processors, such as LLaVA's, keep only the central square of an image."""
        if not getattr(self._processor.image_processor, "do_center_crop", False):
            return image
        return image.resize((max(image.size),) * 2)

    def _escape_control_tokens(self, text: str) -> str:
        """Insert a zero-width space into the name of each control token, so that it is tokenized as plain text."""
        return self._control_pattern.sub(lambda name: f"{name[0][0]}\u200b{name[0][1:]}", text)
