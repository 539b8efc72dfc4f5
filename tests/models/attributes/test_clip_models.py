"""`@clip` on real libraries: tiny random checkpoints, and the default model."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image as Pil

import neurodl
from neurodl.errors import DataError, ModelError
from neurodl.models.attributes.clip.backend import _resolve_repository, is_clip_model
from neurodl.models.attributes.clip.tasks import ClipImageTask

PROGRAMS = Path(__file__).parents[3] / "programs"
IMAGE_PATHS = [PROGRAMS / "pictures" / f"{name}.jpg" for name in ("chelsea", "retriever", "tabby")]
TINY_CONFIG = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "layers": 1, "width": 64, "patch_size": 16},
    "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 1, "layers": 1},
}


def save_open_clip(directory, seed):
    import open_clip
    import safetensors.torch
    import torch

    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CONFIG}))
    safetensors.torch.save_model(open_clip.CLIP(**TINY_CONFIG), directory / "open_clip_model.safetensors")


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_open_clip(tmp_path / "tiny", 1)
    for image in IMAGE_PATHS:
        shutil.copy(image, tmp_path)


def classify_images(options, paths=tuple(image.name for image in IMAGE_PATHS), **settings):
    source = f"""
        @clip({options}) type kind(bound Tensor, String)
        type path(String)
        rel out(p, l) = path(p) and kind($load_image(p), l)"""
    return neurodl.compile(source, **{"model": {"kind": "tiny"}, **settings}).run({"path": list(paths)})


def test_images_and_labels_are_cached_separately_by_content(tiny, tmp_path):
    def count_calls(labels):
        return classify_images(labels).stats.model_calls

    assert count_calls('["cat", "dog"]') == 3 + 2
    assert count_calls('["dog", "cat"]') == 0
    assert count_calls('["cat", "fox", "owl"]') == 2
    Pil.new("RGB", (40, 40), "teal").save("tabby.jpg")
    assert count_calls('["cat", "dog"]') == 1
    save_open_clip(tmp_path / "tiny", 2)
    assert count_calls('["cat", "dog"]') == 3 + 2
    shutil.rmtree("tiny")
    assert count_calls('["cat", "dog"]') == 0


def test_invalid_image_fails_unless_on_error_is_set(tiny):
    Path("torn.jpg").write_bytes(IMAGE_PATHS[0].read_bytes()[:3000])
    paths = ["torn.jpg", "tabby.jpg"]
    with pytest.raises(DataError, match=r"cannot read the image torn\.jpg"):
        classify_images('["cat", "dog"]', paths)
    result = classify_images('["cat", "dog"], on_error = "failed"', paths)
    assert list(result["out"]) == [("tabby.jpg", "cat"), ("tabby.jpg", "dog")]
    [(_, reason)] = result["failed"]
    assert "torn.jpg" in reason


def test_long_label_is_not_truncated(tiny):
    assert len(classify_images(f'["cat", "{"dog " * 10}"]')["out"]) == 6
    with pytest.raises(ModelError, match="longer than the model's 12 tokens"):
        classify_images(f'["cat", "{"dog " * 11}"]')


def test_image_with_extreme_aspect_ratio_is_classified(tiny):
    Pil.new("RGB", (1, 60_000)).save("strip.png")
    assert len(classify_images('["cat", "dog"]', ["strip.png"])["out"]) == 2


def test_adapter_with_wrong_dimension_is_rejected(tiny):
    Path("head").mkdir()
    head = {"model": "clip:tiny", "labels": ["cat"], "weights": [[1.0, 2.0]], "biases": [0.0]}
    Path("head/head.json").write_text(json.dumps(head))
    with pytest.raises(DataError, match="do not fit clip:tiny"):
        classify_images('["cat"], adapter = "head"')


@pytest.mark.parametrize("name", ["ViT-B/32", "ViT-B-32", "ViT-B-32/openai", "ViT-B-32-quickgelu:openai"])
def test_names_of_the_default_model(name):
    assert _resolve_repository(name) == "timm/vit_base_patch32_clip_224.openai"


def test_all_image_architectures_of_open_clip_are_recognized():
    import open_clip

    names = {name for name, _ in open_clip.list_pretrained() if "clap" not in name.lower()}
    assert {"PE-Core-B-16", "roberta-ViT-B-32"} <= names
    assert [name for name in names if not is_clip_model(name)] == []
    assert is_clip_model("timm/PE-Core-B-16") and not is_clip_model("FacebookAI/roberta-base")


def test_only_embeddings_of_square_images_survive_from_version_0(tiny, monkeypatch):
    Pil.new("RGB", (40, 40), "teal").save("square.png")
    Pil.new("RGB", (90, 30), "teal").save("wide.png")
    with monkeypatch.context() as patch:
        patch.setattr(ClipImageTask, "answer_version", 0)
        patch.setattr(ClipImageTask, "has_variable_precision", False)
        assert classify_images('["cat"]', ["square.png", "wide.png"]).stats.model_calls == 3
    assert [classify_images('["cat"]', [name]).stats.model_calls for name in ("square.png", "wide.png")] == [0, 1]


@pytest.mark.parametrize(("size", "corner"), [((900, 300), (0, 0)), ((300, 900), (0, 600))])
def test_default_model_classifies_object_at_edge_of_long_image(size, corner):
    page = Pil.new("RGB", size, "white")
    with Pil.open(IMAGE_PATHS[0]) as cat:
        page.paste(cat.crop((75, 0, 375, 300)), corner)
    source = """@clip(["cat", "dog", "a blank white page"]) type kind(bound Tensor, String)
        type image(Tensor)  rel out(label) = image(m) and kind(m, label)"""
    assert neurodl.compile(source).run({"image": [page]})["out"].probabilities()["cat",] > 0.8


def test_dry_run_needs_no_model(tiny):
    assert classify_images('["cat", "dog"]', model={"kind": "./absent"}, dry_run=True).stats.model_calls == 5


@pytest.mark.parametrize("name", ["./absent", "ViT-B-32/absent"])
def test_unknown_model(tiny, name):
    with pytest.raises(ModelError, match="unknown model"):
        classify_images('["cat"]', model={"kind": name})


@pytest.fixture
def other(tiny):
    """A transformers checkpoint, and the probabilities of cat and dog that transformers computes for one image."""
    import torch
    import transformers

    torch.manual_seed(3)
    letters = [letter + end for letter in "acdgot" for end in ("", "</w>")]
    vocabulary = {token: i for i, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config={**size, "vocab_size": 14, "bos_token_id": 12, "eos_token_id": 13},
        vision_config={**size, "image_size": 32, "patch_size": 16},
    )
    model = transformers.CLIPModel(config).eval()
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for component in model, tokenizer, images:
        component.save_pretrained("other")
    with Pil.open("tabby.jpg") as image:
        inputs = {**tokenizer(["cat", "dog"], return_tensors="pt"), **images(image, return_tensors="pt")}
    return model, pytest.approx(model(**inputs).logits_per_image.softmax(1)[0].tolist(), abs=1e-4)


def get_cat_and_dog_probabilities(model):
    result = classify_images('["cat", "dog"]', ["tabby.jpg"], model={"kind": model})
    return list(result["out"].probabilities().values())


def test_transformers_checkpoint_matches_library_and_needs_all_weights(other):
    model, expected = other
    assert get_cat_and_dog_probabilities("other") == expected
    del model.visual_projection
    model.save_pretrained("other")
    with pytest.raises(ModelError, match="no weights for visual_projection"):
        get_cat_and_dog_probabilities("other")


def test_only_default_plip_repository_may_be_pickled(other, monkeypatch):
    import torch

    model, expected = other
    Path("other/model.safetensors").unlink()
    torch.save(model.state_dict(), "other/pytorch_model.bin")
    with pytest.raises(ModelError, match="only safetensors"):
        get_cat_and_dog_probabilities("other")
    monkeypatch.setenv("HF_HUB_CACHE", "hub")
    shutil.copytree("other", "hub/models--vinid--plip/snapshots/c0ffee")
    Path("hub/models--vinid--plip/refs").mkdir()
    Path("hub/models--vinid--plip/refs/main").write_text("c0ffee")
    assert get_cat_and_dog_probabilities("vinid/plip") == expected


def test_default_model_classifies_pets_and_cache_export_works_offline(cli, tmp_path):
    program = PROGRAMS / "cat_or_dog.ndl"
    probabilities = neurodl.load(program).run()["cat_or_dog"].probabilities()
    for name, animal in ("chelsea", "cat"), ("retriever", "dog"), ("tabby", "cat"):
        path = f"pictures/{name}.jpg"
        assert probabilities[path, animal] > 0.9
        assert probabilities[path, "cat"] + probabilities[path, "dog"] == pytest.approx(1)

    assert cli("cache", "export", "answers.jsonl").status == 0
    environment = {
        "NEURODL_CACHE": "bare",
        "HF_HUB_CACHE": "none",
        "HF_HUB_OFFLINE": "1",
        "PYTHONPROFILEIMPORTTIME": "1",
    }
    assert cli("cache", "import", "answers.jsonl", env=environment).status == 0
    warm = cli("run", program, "--format", "json", env=environment)
    rows = json.loads(warm.stdout)["cat_or_dog"]
    assert {tuple(row["tuple"]): row["probability"] for row in rows} == pytest.approx(probabilities)
    assert not warm.imported & {"torch", "open_clip", "huggingface_hub", "PIL"}


@pytest.mark.parametrize("has_quick_gelu", [False, True])
def test_standard_architecture_matches_open_clip(tmp_path, monkeypatch, has_quick_gelu):
    import numpy as np
    import open_clip
    import safetensors.torch

    from neurodl.models.attributes.clip import encoders
    from neurodl.models.inference.precision.selection import Target

    config = {
        "embed_dim": 16,
        "quick_gelu": has_quick_gelu,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 128, "patch_size": 16},
        "text_cfg": {"context_length": 12, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 2},
    }
    preprocessing = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))
    safetensors.torch.save_model(open_clip.CLIP(**config), tmp_path / "open_clip_model.safetensors")

    def compute_embeddings(precision, disabled_loader):
        with monkeypatch.context() as patch:
            patch.setattr(encoders, disabled_loader, lambda *_: None)
            model = ClipImageTask().load_model(tmp_path, Target("cpu", precision))
        vectors = model.embed_images(list(map(Pil.open, IMAGE_PATHS))) + model.embed_texts(
            ["a cat", "Two caf&eacute;s!"]
        )
        return np.frombuffer(b"".join(vectors), "<f4")

    expected = compute_embeddings("float32", "_load_standard_clip")
    assert compute_embeddings("float32", "_load_with_open_clip") == pytest.approx(expected, abs=1e-5)
    for disabled_loader in "_load_standard_clip", "_load_with_open_clip":
        assert compute_embeddings("int8", disabled_loader) == pytest.approx(expected, abs=0.02)
