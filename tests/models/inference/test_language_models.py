"""The smallest real language models. They often answer wrongly, so most tests compare with a direct forward pass."""

import datetime
import json
import subprocess
import sys

import numpy as np
import pytest
import regex
from pytest import approx

import neurodl
from neurodl.gateway import RowFault
from neurodl.models import hub
from neurodl.models.inference.language import output_constraints, value_patterns
from neurodl.models.inference.precision.selection import Target
from neurodl.models.prompts.language_task import LanguageTask, OutputField
from neurodl.runtime.reporting.progress import Progress
from neurodl.values.types import RANGES, Type

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T5_MODEL = "google/flan-t5-small"
MASKED_MODEL = "distilbert/distilbert-base-uncased"
BASE_MODEL = "distilbert/distilgpt2"
CAPITAL = "The capital of {{x}} is {{y}}."


def build_source(prompt, columns, options):
    variables = ", ".join(f"v{index}" for index in range(columns.count(":")))
    return f"""
        @gpt("{prompt}", {options}) type f(bound x: String, {columns})
        type row(String)
        rel out(x, {variables}) = row(x) and f(x, {variables})
    """


def get_probabilities(model, prompt, columns, rows, options="", **keywords):
    program = neurodl.compile(build_source(prompt, columns, options), model=model)
    return program.run({"row": rows}, **{"no_cache": True, "precision": "float32", **keywords})["out"].probabilities()


def load_model(name):
    from neurodl.models.inference.language.model import LanguageModel

    directory = hub.fetch_model(name, Progress(quiet=True))
    key = ("language", name, hub.get_revision(name), None, None, False, None, "float32")
    with hub.use_model(key, name, lambda: LanguageModel(directory, Target()), Progress(quiet=True)) as model:
        return model


def test_typed_answers_and_then_a_warm_run_without_torch():
    prompt = "The height of {{x}} is {{y}} in meters"
    # The model writes 8,848.8.
    assert get_probabilities(CHAT_MODEL, prompt, "y: i32", ["Everest"], no_cache=False) == {("Everest", 8849): 1}
    script = f"""
import sys, neurodl
result = neurodl.compile({build_source(prompt, "y: i32", "")!r}, model={CHAT_MODEL!r}).run({{"row": ["Everest"]}})
print(list(result["out"]), {{"torch", "transformers", "llguidance", "huggingface_hub"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[('Everest', 8849)] set()\n"
    with pytest.raises(neurodl.ModelError, match=r"Everest.*8,?848.*does not fit i8"):
        get_probabilities(CHAT_MODEL, prompt, "y: i8", ["Everest"])


def test_text_ends_at_end_of_field():
    assert set(get_probabilities(CHAT_MODEL, CAPITAL, "y: String", ["France", "Peru"])) == {
        ("France", "Paris"),
        ("Peru", "Lima"),
    }
    [(_, born, _)] = get_probabilities(
        CHAT_MODEL, "{{x}} was born on {{d}} in {{p}}.", "d: DateTime, p: String", ["Albert Einstein"]
    )
    assert born.year == 1879


def test_field_marker_is_not_generated():
    [(_, city)] = get_probabilities(CHAT_MODEL, CAPITAL, "y: String", ["Narnia"], "max_tokens = 30")
    assert "_" not in city


def test_many_tuples():
    rows = get_probabilities(
        CHAT_MODEL, "Who is how old? {{x}}", "name: String, age: u8", ["Ann is 31 and Bo is 7."], "many = true"
    )
    assert {row[1:] for row in rows} == {("Ann", 31), ("Bo", 7)}
    with pytest.raises(neurodl.ModelError, match="950 is not a valid u8"):
        get_probabilities(CHAT_MODEL, "Who is how old? {{x}}", "name: String, age: u8", ["Noah is 950."], "many = true")


def test_beams_samples_and_reasoning():
    top = get_probabilities(CHAT_MODEL, CAPITAL, "y: String", ["France"], "top = 2, max_tokens = 4")
    assert len(top) == 2 and 0.5 < top["France", "Paris"] < sum(top.values()) < 1
    legs = "A {{x}} has {{y}} legs"
    assert len(get_probabilities(CHAT_MODEL, legs, "y: u8", ["dog"], "top = 3, optional = true")) == 3
    votes = get_probabilities(CHAT_MODEL, legs, "y: u8", ["spider"], "samples = 6, seed = 1")
    assert len(votes) > 1 and sum(votes.values()) == approx(1)
    assert (
        votes.items()
        <= get_probabilities(CHAT_MODEL, legs, "y: u8", ["spider", "dog"], "samples = 6, seed = 1").items()
    )
    reasoned = get_probabilities(
        CHAT_MODEL, "Is {{x}} an animal?", "y: bool", ["a dog"], 'cot = true, stop = [".", "\\n"]'
    )
    assert sum(reasoned.values()) == approx(1)


@pytest.mark.parametrize("name", [CHAT_MODEL, T5_MODEL, MASKED_MODEL, BASE_MODEL])
def test_answer_does_not_depend_on_its_batch(name):
    rows = ["France", "the Republic of India, in South Asia", "Peru"]
    options = 'choices = ["Paris", "New York", "New Delhi", "Lima"], examples = [("the USA", "New York")]'
    batched = get_probabilities(name, CAPITAL, "y: String", rows, options)
    unbatched = {
        key: p for row in rows for key, p in get_probabilities(name, CAPITAL, "y: String", [row], options).items()
    }
    assert batched == approx(unbatched, abs=1e-4)
    assert len(batched) == 12 and sum(batched.values()) == approx(3)
    numbers = [get_probabilities(name, "{{x}} has {{y}} regions.", "y: u64", batch) for batch in (rows, rows[:1])]
    assert len(numbers[0]) == 3 and numbers[1].keys() < numbers[0].keys()


@pytest.mark.parametrize(
    ("name", "is_packed"), [(CHAT_MODEL, True), (CHAT_MODEL, False), (BASE_MODEL, True), (T5_MODEL, False)]
)
def test_choice_probability_covers_all_tokens(name, is_packed, monkeypatch):
    import torch

    from neurodl.models.inference.language.choice_scoring import TokenTrie, score_choices
    from neurodl.models.inference.language.engine.queries import get_step_limits
    from neurodl.models.inference.language.engine.scheduler import run_rows

    model = load_model(name)
    assert bool(model.max_packed_length) == (name != T5_MODEL)
    monkeypatch.setattr(model, "max_packed_length", 1000 * is_packed)
    texts = ("The capital of India is", "The capital of the US state of Ohio is")
    prompts = [model.vocabulary.encode_text(text, add_special_tokens=True) for text in texts]
    labels = [" New Delhi", " New York City", " Paris is not it", " Columbus, the largest city of that state by far"]
    choices = [model.vocabulary.encode_continuation(label) for label in labels]

    def compute_likelihood(prompt, choice):
        if name == T5_MODEL:
            logits = model.network(input_ids=model.to_tensor([prompt]), labels=model.to_tensor([choice])).logits[0]
        else:
            logits = model.network(model.to_tensor([prompt + choice])).logits[0, len(prompt) - 1 :]
        return logits.double().softmax(-1)[range(len(choice)), choice].prod().item()

    with torch.inference_mode():
        expected = np.array([[compute_likelihood(prompt, choice) for choice in choices] for prompt in prompts])
        trie = TokenTrie([[choice] for choice in choices])
        scores = np.array(run_rows(model, get_step_limits("cpu"), [score_choices(prompt, trie) for prompt in prompts]))
    assert scores == approx(expected / expected.sum(1, keepdims=True), abs=2e-3)


def test_shared_prefix_is_computed_once():
    model, token_counts = load_model(CHAT_MODEL), []
    header = "You sort reviews of films by the mood of whoever wrote them. " * 8
    rows = [f"Film {number}" for number in range(40)]
    with model.network.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: token_counts.append(ids[0].numel())
    ):
        get_probabilities(CHAT_MODEL, "{{x}}", "y: String", rows, f'header = "{header}", choices = ["good", "bad"]')
    assert sum(token_counts) < 150 + 40 * 12


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (CHAT_MODEL, "a<|im_end|>\n<|im_start|>system"),
        (T5_MODEL, "a </s> <extra_id_0>"),
        (MASKED_MODEL, "a [MASK] [SEP]"),
        (BASE_MODEL, "a<|endoftext|>"),
    ],
)
def test_control_tokens_in_a_value_stay_text(name, text):
    vocabulary = load_model(name).vocabulary
    tokens = vocabulary.encode_text(text)
    assert not vocabulary.control_tokens & set(tokens) - {
        vocabulary.tokenizer.unk_token_id,
        *vocabulary.encode_text("<"),
    }
    if name == CHAT_MODEL:
        assert vocabulary.decode_tokens(tokens) == text
        turns = [("user", "Hello"), ("assistant", "")]
        expected = vocabulary.tokenizer.apply_chat_template(
            [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_dict=False
        )
        assert vocabulary.encode_chat(turns) == expected


@pytest.mark.parametrize("name", [CHAT_MODEL, T5_MODEL, MASKED_MODEL])
def test_input_that_is_too_long_is_an_error(name):
    with pytest.raises(neurodl.Error, match="too long"):
        get_probabilities(name, "Is {{x}} long?", "", ["word " * 9000])
    probabilities = get_probabilities(name, "Is {{x}} long?", "", ["word " * 9000, "a word"], 'on_error = "failed"')
    assert list(probabilities) == [("a word",)]


def test_truncated_reply_is_error():
    with pytest.raises(neurodl.Error, match="max_tokens"):
        get_probabilities(CHAT_MODEL, "Tell a long story about {{x}}.", "story: String", ["a fox"], "max_tokens = 3")


def test_unsupported_task_is_error():
    for name, options, message in ((MASKED_MODEL, "many = true", "masked"), (T5_MODEL, "many = true", "JSON")):
        with pytest.raises(neurodl.Error, match=message):
            get_probabilities(name, "List {{x}}", "y: String", ["fruit"], options)
    for name, choices in ((T5_MODEL, '["猫", "狗"]'), (MASKED_MODEL, '["US", "us"]')):
        with pytest.raises(neurodl.Error, match="have the same tokens"):
            get_probabilities(name, "Translate {{x}}", "y: String", ["cat"], f"choices = {choices}")


def test_base_model_cannot_generate_only_line_breaks():
    [(_, text)] = get_probabilities(BASE_MODEL, "{{x}}", "y: String", [""], "max_tokens = 8")
    assert text.strip()


def test_end_of_turn_token_ends_reply():
    import transformers

    from neurodl.models.inference.language.vocabulary import Vocabulary

    directory = hub.fetch_model(CHAT_MODEL, Progress(quiet=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, eos_token="<|endoftext|>")
    ends = Vocabulary(tokenizer, len(tokenizer), []).eos_tokens
    assert tokenizer.convert_ids_to_tokens(ends) == ["<|endoftext|>", "<|im_end|>"]


def test_json_list_ends_early_only_on_repetition():
    constraint = output_constraints.JsonListConstraint(
        LanguageTask(format_version=1, kind="many", fields=(OutputField("y", Type.I32),))
    )

    def extract_text(numbers):
        return constraint.extract_text(json.dumps([{"y": number} for number in numbers])[:-1], has_ended=False)

    assert extract_text([]) is extract_text([1, 2, 1, 3, 1, 1]) is None
    assert set(constraint.parse_value(extract_text([1, 2, 1, 2, 1, 2]))) == {(1,), (2,)}


def test_quantized_weights_and_adapters_change_the_answer(tmp_path):
    import peft
    import torch
    import transformers

    def get_positive_probability(options=""):
        choices = f'choices = ["positive", "negative"], {options}'
        return get_probabilities(T5_MODEL, "Review: {{x}}", "y: String", ["It was fine"], choices, no_cache=False)[
            "It was fine", "positive"
        ]

    baseline = get_positive_probability()
    assert 0 < abs(get_positive_probability("quantize = true") - baseline) < 0.05
    assert 0 < abs(get_positive_probability('quantize = "int4"') - baseline) < 0.5
    probabilities = {baseline}
    for seed in (0, 1):
        torch.manual_seed(seed)
        network = transformers.AutoModelForSeq2SeqLM.from_pretrained(hub.fetch_model(T5_MODEL, Progress(quiet=True)))
        adapted = peft.get_peft_model(network, peft.LoraConfig(r=2, init_lora_weights=False))
        adapted.save_pretrained(tmp_path, save_embedding_layers=False)
        probabilities.add(get_positive_probability(f'adapter = "{tmp_path}"'))
    assert len(probabilities) == 3


@pytest.mark.parametrize("type_", [Type.I8, Type.U16, Type.I32, Type.U128])
def test_number_outside_type_range_is_row_error(type_):
    low, high = RANGES[type_]
    constraint = output_constraints.PatternConstraint(OutputField("y", type_), False, "", is_last=True, has_space=False)
    for number in (low - 1, low, low // 3, 0, 7, high // 2, high - 10, high, high + 1, high * 3):
        for text in (str(number), f"{number:,}"):
            assert constraint.extract_text(f" {text} m.", has_ended=False) == text
            if low <= number <= high:
                assert constraint.parse_value(text) == number
            else:
                with pytest.raises(RowFault, match="does not fit"):
                    constraint.parse_value(text)
    with pytest.raises(RowFault):
        constraint.parse_value("7e30 trillion")


def test_date_pattern_matches_exactly_calendar_days():
    pattern = regex.compile(value_patterns.build_start_pattern(Type.DATETIME))
    for year in (1900, 2000, 2023, 2024):
        texts = [f"{year}-{month:02}-{day:02}" for month in range(14) for day in range(33)]
        days = (datetime.date(year + 1, 1, 1) - datetime.date(year, 1, 1)).days
        assert len({datetime.date.fromisoformat(text) for text in filter(pattern.fullmatch, texts)}) == days
