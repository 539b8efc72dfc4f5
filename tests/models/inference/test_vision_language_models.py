"""Tiny vision-language models with random weights, compared with an uncached forward pass."""

import pytest
from PIL import Image
from pytest import approx

import neurodl
from neurodl.models import hub
from neurodl.models.inference.precision.selection import Target
from neurodl.models.prompts.language_task import PromptRequest
from neurodl.runtime.reporting.progress import Progress
from tests.models.inference.forks import compute_fork_scores

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
SOURCE = """
    @gpt("Is {{img}} {{shade}}?", on_error = "failed") type f(bound img: Tensor, bound shade: String)
    type photo(i32, Tensor)
    rel out(i) = photo(i, p) and f(p, "red")
"""


def build_llava(transformers, tokenizer):
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), "initializer_range": 0.3, **SIZES},
        vision_config={"image_size": 8, "patch_size": 4, **SIZES},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        vision_feature_layer=-1,
    )
    image_processor = transformers.CLIPImageProcessor(size=8, crop_size=8)
    return config, transformers.LlavaProcessor(
        image_processor, tokenizer, patch_size=4, chat_template=TEMPLATE.replace("IMAGE", "<image>")
    )


def build_qwen(transformers, tokenizer):
    """Qwen2-VL gives the patches of an image two-dimensional positions."""
    special_tokens = ["<|vision_start|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": special_tokens})
    start, image, video = tokenizer.convert_tokens_to_ids(special_tokens)
    config = transformers.Qwen2VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "initializer_range": 0.3,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100, "mrope_section": [2, 3, 3]},
            **SIZES,
        },
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2},
        vision_start_token_id=start,
        image_token_id=image,
        video_token_id=video,
    )
    return config, transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=TEMPLATE.replace("IMAGE", "".join(special_tokens[:2])),
    )


@pytest.fixture(scope="module", params=[build_llava, build_qwen])
def model_directory(request, tmp_path_factory):
    import torch
    import transformers

    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub.fetch_model(CHAT_MODEL, Progress(quiet=True)))
    config, processor = request.param(transformers, tokenizer)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(path)
    processor.save_pretrained(path)
    return path


def test_forked_sequences_attend_to_image_and_control_tokens_are_escaped(model_directory):
    import numpy as np
    import torch

    from neurodl.models.inference.language.model import LanguageModel
    from neurodl.values.tensor import Tensor

    model = LanguageModel(model_directory, Target(), vision=True)
    request = PromptRequest((), (Tensor(np.random.default_rng(0).random((60, 90, 3))),))
    short, long = (
        model.vision_encoder.encode_turns([("user", text), ("assistant", "")], request)
        for text in ("What?", "<image> <|image_pad|> <|im_end|> What?")
    )
    controls = [[token for token in prompt if token in model.vocabulary.control_tokens] for prompt in (short, long)]
    assert controls[0] == controls[1]
    with torch.inference_mode():
        for prompt, continuation, scores in compute_fork_scores(model, [short, long]):
            inputs = {
                name: torch.nn.functional.pad(values, (0, len(continuation))) if "token_type" in name else values
                for name, values in prompt.inputs.items()
            }
            logits = model.network(input_ids=model.to_tensor([[*prompt, *continuation]]), **inputs).logits
            assert scores[:500].tolist() == approx(logits[0, -1].log_softmax(0)[:500].tolist(), abs=1e-4)


def test_each_image_gets_own_answer_and_invalid_image_fails(model_directory, tmp_path):
    (tmp_path / "broken.png").write_bytes(b"\x89PNG")
    photos = [Image.new("RGB", (60, 60), "red"), Image.new("RGB", (60, 120), "blue"), tmp_path / "broken.png"]
    result = neurodl.compile(SOURCE, model=model_directory).run({"photo": list(enumerate(photos))})
    assert len(set(result["out"].probabilities().values())) == 2
    assert len(result["failed"]) == 1


@pytest.mark.parametrize("model", [CHAT_MODEL, None])
def test_text_only_model_rejects_images(model):
    with pytest.raises(neurodl.ModelError, match="cannot see images"):
        neurodl.compile(SOURCE, model=model).run({"photo": [(0, Image.new("RGB", (4, 4)))]})


def test_wide_image_is_not_cropped(model_directory):
    images = [Image.new("RGB", (180, 60), "white") for _ in range(2)]
    images[1].paste("red", (0, 0, 40, 60))
    result = neurodl.compile(SOURCE, model=str(model_directory), no_cache=True).run({"photo": list(enumerate(images))})
    baseline, marked = result["out"].probabilities().values()
    assert baseline != approx(marked, rel=1e-3)
