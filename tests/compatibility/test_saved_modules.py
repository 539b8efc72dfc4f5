"""Modules, state dicts and adapters that release 0.2.0 saved still load.

Release 0.2.0 wrote the files in `release_0_2_0/learning/`: never regenerate them. The base models are not stored, so
the tests create random ones of the same size, and compare two saved forms of the same parameters with each other.
"""

import shutil
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch

import neurodl
from neurodl.api.data.legacy_pickles import ALIASES
from neurodl.nn import LinearHead, Lora, Module, OneOf, SoftPrompt
from tests.models.attributes.test_clip_models import IMAGE_PATHS, save_open_clip
from tests.nn.test_adapters import save_tiny_model

SAVED_DIRECTORY = Path(__file__).parent / "release_0_2_0" / "learning"
STATE_DICTS = torch.load(SAVED_DIRECTORY / "state_dicts.pt")
TAGGED_SOURCE = "type a(i32), b(i32)\nrel 0.25::bonus()\nrel total(x + y) = a(x) and b(y) and bonus()"
GPT_SOURCE = """
    @gpt("Note: {{text}}", choices = ["card", "other"], model = "./chat", ADAPTER)
    type topic(bound text: String, kind: String)
    type note(String)
    rel out(k) = note(t) and topic(t, k)
    query out
"""
CLIP_SOURCE = """
    @clip(["cat", "dog"], model = "./clip", ADAPTER) type kind(bound Tensor, String)
    type photo(Tensor)
    rel out(x) = photo(p) and kind(p, x)
    query out
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(SAVED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def assert_module_matches_adapter(module, source, adapter, facts):
    expected = neurodl.compile(source.replace("ADAPTER", f'adapter = "{adapter}"')).run(facts)["out"].probabilities()
    tuples, values = module(**{name: [rows] for name, rows in facts.items()})
    assert dict(zip(tuples, values[0].tolist(), strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("file_name", "log"), [("module.pt", False), ("log_module.pt", True)])
def test_pickled_module_loads(file_name, log):
    module, inputs = torch.load(file_name, weights_only=False), torch.tensor([[0.25, 0.75]])
    outputs = module(inputs.log()).exp() if log else module(inputs)
    assert outputs[0].tolist() == pytest.approx([0.1, 0.4, 0.3])
    assert module.tags.text() == TAGGED_SOURCE.replace("0.25", "0.8")


def test_state_dict_of_tags_loads():
    module = Module(TAGGED_SOURCE, {"a": OneOf(range(2))}, {"total": range(3)}, learn_tags=True)
    module.load_state_dict(STATE_DICTS["tags"])
    assert module.tags.text() == TAGGED_SOURCE.replace("0.25", "0.8")


@pytest.mark.parametrize(("name", "learner_class", "size"), [("lora", Lora, 2), ("soft_prompt", SoftPrompt, 3)])
def test_language_adapter_and_its_state_dict_load(name, learner_class, size):
    save_tiny_model("chat", Path("chat"))
    module = Module(GPT_SOURCE.replace(", ADAPTER", ""), learn={"topic": learner_class(size)})
    assert {key for key, value in module.named_parameters() if value.requires_grad} == STATE_DICTS[name].keys()
    module.load_state_dict(STATE_DICTS[name], strict=False)
    assert_module_matches_adapter(module, GPT_SOURCE, name, {"note": ["Rates?"]})


def test_linear_head_loads_as_adapter_state_dict_and_pickle():
    save_open_clip(Path("clip"), 1)
    module = Module(CLIP_SOURCE.replace(", ADAPTER", ""), learn={"kind": LinearHead()})
    module.load_state_dict(STATE_DICTS["head"])
    for loaded in (module, torch.load("head_module.pt", weights_only=False)):
        assert_module_matches_adapter(loaded, CLIP_SOURCE, "head", {"photo": IMAGE_PATHS[:1]})


@pytest.mark.parametrize(("name", "expected"), [("module", [0, 0.125, 0.375]), ("function", [0, 0, 0.75])])
def test_network_with_scallopy_modules_loads(name, expected):
    module = torch.load("scallopy_network.pt", weights_only=False)[name]
    inputs = torch.tensor([[0.25, 0.75]])
    assert module(a=inputs)[0].tolist() == pytest.approx(expected)
    assert module.ctx.forward_function("total", range(3))(a=inputs)[0].tolist() == pytest.approx(expected)


def test_every_former_import_path_resolves():
    import_module("neurodl.scallopy")
    for former_path, current_path in ALIASES.items():
        module_name, _, name = former_path.rpartition(".")
        assert getattr(sys.modules[module_name], name) is resolve_name(current_path)
