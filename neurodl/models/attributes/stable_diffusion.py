"""`@stable_diffusion`: generates an image from a text prompt with a diffusers pipeline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurodl.foreign.attribute import Declaration
from neurodl.foreign.function import Function
from neurodl.gateway import RowFault
from neurodl.images import Image
from neurodl.images.storage import encode_png
from neurodl.models.attributes.declarations import SEED, build_client, check_function_header, parse_model_options
from neurodl.models.inference.precision.selection import Target
from neurodl.models.inference.task import ModelTask
from neurodl.models.predictors.task_predictor import TaskPredictor
from neurodl.runtime.option_table import STRING, OptionType, integer_range, number_range
from neurodl.values.types import Type

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"

_SIDE = OptionType(lambda value: type(value) is int and value in range(8, 4097, 8), "a multiple of 8, up to 4,096")
_OPTIONS = {
    "steps": integer_range(1, 500),
    "guidance": number_range(0, 50),
    "width": _SIDE,
    "height": _SIDE,
    "negative_prompt": STRING,
    "seed": SEED,
}


class ImageGenerationTask(ModelTask, frozen=True, tag="Painting"):
    """An answer is a PNG file."""

    steps: int = 30
    guidance: float = 7.5
    # None selects the model's default size.
    width: int | None = None
    height: int | None = None
    negative_prompt: str = ""
    seed: int = 0

    answer_type = bytes
    cost = 60.0
    optional_dependency = ("diffusers", "diffusion")
    required_patterns = ("*/*.json", "*/*.txt", "*/model.safetensors", "*/diffusion_pytorch_model.safetensors")
    weights = ("unet/diffusion_pytorch_model.safetensors",)

    def load_model(self, directory: Path, target: Target) -> Any:
        import diffusers
        import transformers

        from neurodl.models.inference.checkpoints import hide_progress_bars, load_network, reject_remote_code

        for config in directory.glob("*/config.json"):
            reject_remote_code(json.loads(config.read_bytes()))
        # The transformers components are loaded here, because diffusers would load them with Hub kernels enabled.
        components = {}
        for name, entry in json.loads((directory / "model_index.json").read_bytes()).items():
            match entry:
                case [str(library), str(class_name)] if library != "diffusers":
                    module = transformers if library == "transformers" else getattr(diffusers.pipelines, library)
                    if issubclass(class_ := getattr(module, class_name), transformers.PreTrainedModel):
                        components[name], _ = load_network(class_, directory / name, target)
        with hide_progress_bars(diffusers):
            pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(
                directory, use_safetensors=True, **components
            )
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(target.device)

    def count_characters(self, model_input: str) -> int:
        return len(model_input)

    def run_model(self, model: Any, inputs: list[str]) -> Sequence[bytes]:
        import torch

        from neurodl.models.inference.checkpoints import check_token_count

        [prompt], tokenizer = inputs, model.tokenizer
        for description, text in (("the prompt", prompt), ("`negative_prompt`", self.negative_prompt)):
            check_token_count(len(tokenizer(text).input_ids), tokenizer.model_max_length, description)
        output = model(
            prompt,
            negative_prompt=self.negative_prompt or None,
            num_inference_steps=self.steps,
            guidance_scale=self.guidance,
            # diffusers ignores `width` and `height` unless both are set.
            width=self.width or self.height,
            height=self.height or self.width,
            generator=torch.Generator().manual_seed(self.seed),
        )
        if any(getattr(output, "nsfw_content_detected", None) or ()):
            raise RowFault("the model's safety checker blocked the image")
        return [self.convert_fake_answer(output.images[0])]

    def convert_fake_answer(self, answer: Any) -> bytes:
        return encode_png(np.asarray(answer))

    def format_answer(self, answer: bytes) -> str:
        return f"a PNG of {len(answer):,} bytes"


def stable_diffusion(declaration: Declaration) -> list[Function]:
    options = parse_model_options(declaration, _OPTIONS)
    task = ImageGenerationTask(**{name: options[name] for name in _OPTIONS.keys() & options.keys()})
    header = check_function_header(declaration, Type.STRING)
    predictor = TaskPredictor(client=build_client(declaration, options, DEFAULT_MODEL), cost=task.cost, task=task)
    return [predictor.build_function(header, lambda png: Image.from_bytes(png, "a generated image"))]
