"""Tests of the learners for model predicates, on tiny randomly initialized checkpoints."""

import copy
import os
import pickle
from pathlib import Path

import pytest
import torch

import neurodl
from neurodl.models import hub
from neurodl.nn import LinearHead, Lora, Module, SoftPrompt
from neurodl.runtime.reporting.progress import Progress
from tests.models.attributes.test_clip_models import IMAGE_PATHS, save_open_clip

RULES = """
    @gpt("Note: {{{{text}}}}", {options}) type topic(bound text: String, {columns})
    type note(i32, String)
    rel result(i, {free}) = note(i, t) and topic(t, {free})
"""
NOTES = [[(0, "My card is gone"), (1, "Where is the nearest branch?")], [(0, "Rates?"), (1, "My card is gone")]]
CHOICES = 'choices = ["card", "card lost", "other"]'


def save_tiny_model(model_type, directory):
    """Save a random one-layer model, with the architecture and the tokenizer of a real "chat" or "t5" model."""
    import transformers

    if model_type == "chat":
        name, model_class = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
        sizes = {"hidden_size": 18, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    else:
        name, model_class = "google/flan-t5-small", transformers.AutoModelForSeq2SeqLM
        sizes = {"d_model": 8, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1}
    original = hub.fetch_model(name, Progress(quiet=True))
    config = transformers.AutoConfig.from_pretrained(original, **sizes)
    model_class.from_config(config, dtype=torch.float32).save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(original).save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    torch.manual_seed(0)
    return {name: save_tiny_model(name, tmp_path_factory.mktemp(name)) for name in ("chat", "t5")}


def compile_program(model, options=CHOICES, columns="kind: String"):
    free_variables = ", ".join(f"v{index}" for index in range(columns.count(":")))
    source = RULES.format(options=options, columns=columns, free=free_variables)
    return neurodl.compile(source.replace(", )", ")"), model=str(model), query="result")


def assert_matches_plain_run(module, program, tolerance=1e-4):
    tuples, values = module(note=NOTES)
    for notes, row in zip(NOTES, values.tolist(), strict=True):
        expected = program.run({"note": notes})["result"].probabilities()
        assert dict(zip(tuples, row, strict=True)) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(
    ("model_type", "learner"), [("chat", Lora), ("chat", SoftPrompt), ("t5", Lora), ("t5", SoftPrompt)]
)
def test_adapter_training_bypasses_cache_and_saved_adapter_loads(model_directories, tmp_path, model_type, learner):
    module = Module(compile_program(model_directories[model_type]), learn={"topic": learner(4)})
    optimizer = torch.optim.Adam(module.parameters(), lr=0.05)
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(-module.evaluate({"note": NOTES}, {"result": [(0, "card lost")]})["result"].log().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert not list(Path(os.environ["NEURODL_CACHE"]).iterdir())
    module.learners["topic"].save(tmp_path / "tuned")
    assert_matches_plain_run(
        module, compile_program(model_directories[model_type], f'{CHOICES}, adapter = "{tmp_path / "tuned"}"'), 1e-3
    )


@pytest.mark.parametrize(
    ("options", "columns"),
    [(CHOICES, "kind: String"), (f"{CHOICES}, optional = true", "kind: String, urgent: bool"), ("seed = 1", "")],
)
def test_untrained_adapter_matches_base_model(model_directories, options, columns):
    program = compile_program(model_directories["chat"], options, columns)
    assert_matches_plain_run(Module(program, learn={"topic": Lora(2)}), program)


def test_adapter_has_gradients_under_top_k_proofs(model_directories):
    program = compile_program(model_directories["chat"])
    module = Module(program, learn={"topic": Lora(2, use_dora=True)}, provenance="difftopkproofs")
    assert_matches_plain_run(module, program)
    module(note=NOTES).probabilities[1, 0].backward()
    assert any(parameter.grad is not None and parameter.grad.any() for parameter in module.parameters())


def test_lora_on_tied_embeddings_is_rejected(model_directories):
    with pytest.raises(neurodl.UsageError, match="tied"):
        Module(compile_program(model_directories["chat"]), learn={"topic": Lora(2, target_modules=["embed_tokens"])})


def test_adapter_module_is_copyable_and_peft_loads_saved_adapter(model_directories, tmp_path):
    import peft
    import transformers

    module = Module(compile_program(model_directories["chat"]), learn={"topic": SoftPrompt(3)})
    expected = module(note=NOTES).probabilities
    for module_copy in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)).double()):
        actual = module_copy(note=NOTES).probabilities
        assert torch.allclose(actual.float(), expected, rtol=1e-3)
        actual[0, 0].backward()
        assert any(parameter.grad is not None for parameter in module_copy.parameters())
    module.learners["topic"].save(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(model_directories["chat"])
    [vectors] = (parameter for parameter in module.parameters() if parameter.requires_grad)
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path).get_prompt(1)[0], vectors)


@pytest.mark.parametrize(
    ("options", "learn", "message"),
    [
        ("seed = 1", {"topic": Lora}, "have `choices`"),
        (f"{CHOICES}, decide = true", {"topic": Lora}, "`decide` is not allowed"),
        (CHOICES, {"topik": Lora}, "did you mean `topic`"),
        (CHOICES, {"topic": LinearHead}, "must be a `@clip`"),
        (CHOICES, {"topic": Lora}, "in this process"),
    ],
)
def test_untrainable_predicate_is_rejected(options, learn, message):
    with pytest.raises(neurodl.UsageError, match=message):
        Module(
            compile_program("ollama:any", options),
            learn={name: learner_class() for name, learner_class in learn.items()},
        )


def test_linear_head_learns_from_count_and_saved_head_loads(tmp_path):
    save_open_clip(tmp_path / "tiny", 1)

    def compile_count_program(options='["cat", "dog"]'):
        source = f"""
            @clip({options}, model = "{tmp_path / "tiny"}") type kind(bound Tensor, String)
            type photo(Tensor)
            rel cats(n) = n := count(p: photo(p) and kind(p, "cat"))"""
        return neurodl.compile(source)

    def assert_module_matches(program):
        expected = program.run({"photo": albums[0]}, query="cats")["cats"].probabilities()
        assert module(photo=albums)[0].tolist() == pytest.approx(list(expected.values()), abs=1e-4)

    albums = [IMAGE_PATHS[:2], IMAGE_PATHS[1:3]]
    module = Module(compile_count_program(), outputs={"cats": range(3)}, learn={"kind": LinearHead()})
    assert_module_matches(compile_count_program())
    optimizer = torch.optim.Adam(module.parameters(), lr=0.5)
    for _ in range(60):
        optimizer.zero_grad()
        loss = -module(photo=albums)[[0, 1], [2, 1]].log().sum()
        loss.backward()
        optimizer.step()
    assert loss < 1
    module.learners["kind"].save(tmp_path / "head")
    assert_module_matches(compile_count_program(f'["dog", "cat"], adapter = "{tmp_path / "head"}"'))
    for options, message in [
        (f'["cat", "cow"], adapter = "{tmp_path / "head"}"', "not trained on the label 'cow'"),
        (f'["cat"], adapter = "{tmp_path}"', "cannot read the adapter"),
    ]:
        with pytest.raises(neurodl.DataError, match=message):
            compile_count_program(options).run({"photo": albums[0]})
