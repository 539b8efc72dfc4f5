"""The scheduler, the KV cache and the model runners, with tiny random models and a plain forward pass as the oracle."""

import json
import math
import random
import string

import numpy as np
import pytest
from pytest import approx

import neurodl
from neurodl.models.inference.language.kv_cache import SCRATCH_SLOT, KVCache
from tests.models.inference.forks import compute_fork_scores

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {"num_key_value_heads": 1}


def build_longrope_settings(short_length):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    return {
        "pad_token_id": 0,
        "original_max_position_embeddings": short_length,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 10_000.0, **factors},
    }


def save_model(directory, model_type, **settings):
    """Save a random model that has a token for each printable character."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    settings = {"vocab_size": 101, "initializer_range": 0.3, "eos_token_id": 100, **SIZES, **settings}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    kernels = {"attn_implementation": "absent", "experts_implementation": "absent"}
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | kernels))
    characters = [*string.printable.replace(" ", "Ġ").replace("\n", "Ċ")[:97], "ä", "ö", "ü"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(characters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>").save_pretrained(directory)
    return directory


def load_model(directory):
    from neurodl.models.inference.language.model import LanguageModel
    from neurodl.models.inference.precision.selection import Target

    return LanguageModel(directory, Target("cpu", "float32"))


def check_fork_scores(model, prompts, **limits):
    import torch

    with torch.inference_mode():
        for prompt, continuation, scores in compute_fork_scores(model, prompts, **limits):
            logits = model.network(model.to_tensor([[*prompt, *continuation]]), use_cache=False).logits
            torch.testing.assert_close(scores, logits[0, -1].log_softmax(0), atol=1e-4, rtol=0)


@pytest.fixture
def llama_directory(tmp_path):
    return save_model(tmp_path, "llama", **GROUPED)


@pytest.fixture
def step_sizes(monkeypatch):
    """The number of tokens in each forward pass of a Llama model."""
    import transformers

    sizes, forward = [], transformers.LlamaModel.forward

    def record_size(self, input_ids, **options):
        sizes.append(input_ids.numel())
        return forward(self, input_ids, **options)

    monkeypatch.setattr(transformers.LlamaModel, "forward", record_size)
    return sizes


def run_predicate(directory, prompt, columns, rows, options="", **keywords):
    variables = "".join(f", v{index}" for index in range(columns.count(":")))
    source = f"""
        @gpt("{prompt}", {options}) type f(bound x: String, {columns})
        type row(String)
        rel out(x{variables}) = row(x) and f(x{variables})
    """
    return neurodl.compile(source, model=directory).run({"row": rows}, **{"precision": "float32", **keywords})


@pytest.mark.parametrize(
    ("model_type", "settings", "is_packed"),
    [
        ("qwen3", GROUPED, True),
        ("gpt_neox", {}, True),
        ("mistral", {**GROUPED, "sliding_window": 4}, True),
        ("gemma3_text", {**GROUPED, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}, True),
        ("mixtral", {**GROUPED, "num_local_experts": 2}, True),
        ("bloom", {}, False),
        ("mamba", {}, False),
        ("lfm2", {**GROUPED, "layer_types": ["conv", "full_attention"]}, False),
        ("recurrent_gemma", {"lru_width": 32, "block_types": ["recurrent", "attention"]}, False),
        # At 4, the short prompt becomes long while it is continued. At 7, the long one does.
        *(("phi3", build_longrope_settings(length), True) for length in (2, 4, 7)),
        ("roberta", {"is_decoder": True}, False),
        ("openai-gpt", {}, False),
    ],
)
def test_runners_match_uncached_forward_pass(model_type, settings, is_packed, tmp_path):
    model = load_model(save_model(tmp_path, model_type, **settings))
    assert bool(model.max_packed_length) == is_packed
    check_fork_scores(model, [[5, 6, 7], [5, 6, 8, 9, 10, 11, 12]])


@pytest.mark.parametrize("seed", range(4))
def test_scores_do_not_depend_on_limits_or_eviction(llama_directory, seed):
    model, generator, prompts = load_model(llama_directory), random.Random(seed), [[1]]
    for _ in range(8):
        prefix = generator.choice(prompts)[: generator.randint(1, 30)]
        prompts.append(prefix + generator.choices([2, 3, 20], k=generator.randint(0, 20)))
    ranges = {"row_count": 9, "token_count": 40, "query_count": 9, "attention_key_count": 99, "cache_bytes": 20_000}
    check_fork_scores(model, prompts, **{name: generator.randint(1, limit) for name, limit in ranges.items()})


def test_cache_stays_within_budget_and_never_reuses_a_live_slot():
    import torch

    cache, generator = KVCache(), random.Random(0)
    for _ in range(300):
        cache.begin_step(max_bytes=40 * 8)
        for _ in range(generator.randint(1, 2)):
            tokens = generator.choices([1, 2, 3], k=generator.randint(1, 9))
            slots, cached_count = cache.insert_tokens(tokens, 9)
            prefix_ids = torch.tensor([hash(tuple(tokens[: index + 1])) for index in range(len(slots))])
            storage = cache.write_states(0, torch.tensor(slots[cached_count:]), prefix_ids[cached_count:])
            assert len(slots) == len(tokens) and SCRATCH_SLOT not in slots
            assert storage[slots].tolist() == prefix_ids.tolist() and len(storage) <= 45


def test_predicates_share_the_keys_of_a_document(llama_directory, step_sizes):
    documents = [f"{number} is a number. " * 20 for number in range(3)]
    run_predicate(llama_directory, "{{x}} Is it odd?", "", documents)
    first_count = sum(step_sizes)
    run_predicate(llama_directory, "{{x}} Is it big?", "", documents)
    assert first_count > 3 * 300 and sum(step_sizes) - first_count < 3 * 50


def test_last_layer_runs_only_at_scored_positions(llama_directory):
    model, lengths = load_model(llama_directory), []
    for layer in model.network.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda _, inputs, __: lengths.append(inputs[0].shape[1]))
    check_fork_scores(model, [[5] * 30])
    assert lengths[:2] == [30, 1]


@pytest.mark.parametrize("options", ["", "temperature = 0.05, seed = 3", "frequency_penalty = 0.01"])
def test_speculation_saves_steps_and_changes_no_answer(tmp_path, step_sizes, monkeypatch, options):
    from neurodl.models.inference.language.decoding import FieldDecoder

    # With small weights and tied embeddings, a model repeats itself.
    directory = save_model(tmp_path, "llama", initializer_range=0.1, tie_word_embeddings=True)

    def generate_texts():
        step_sizes.clear()
        return list(run_predicate(directory, "{{x}}", "y: String", ["abab", "z"], options, no_cache=True)["out"])

    texts, step_count = generate_texts(), len(step_sizes)
    monkeypatch.setattr(FieldDecoder, "_propose_draft", lambda *_: [])
    assert generate_texts() == texts and step_count < len(step_sizes)


def test_forced_text_takes_one_step(llama_directory, monkeypatch):
    from neurodl.models.inference.language.engine.packed_runner import PackedRunner

    drafts, run_step = [], PackedRunner.run_step

    def record_draft(runner, queries):
        result = run_step(runner, queries)
        drafts.append(runner._model.vocabulary.decode_tokens(queries[0].draft))
        # The model prefers a non-empty list.
        result[1][:, runner._model.vocabulary.encode_text("{")] += 99
        return result

    monkeypatch.setattr(PackedRunner, "run_step", record_draft)
    options = 'many = true, max_tokens = 30, on_error = "failed"'
    run_predicate(llama_directory, "List {{x}}", "population: bool", ["a"], options)
    assert any('opulation"' in draft for draft in drafts) and len(drafts) <= 22


def test_out_of_memory_shrinks_the_steps_and_loses_no_answer(llama_directory, step_sizes, monkeypatch):
    import transformers

    rows = [f"{number} " * 20 for number in range(20)]
    forward = transformers.LlamaForCausalLM.forward

    def fail_large_step(self, input_ids, position_ids=None, logits_to_keep=0, cache=None, **options):
        output = forward(self, input_ids, position_ids=position_ids, logits_to_keep=logits_to_keep, **options)
        if input_ids.numel() > 100:
            raise RuntimeError("CUDA out of memory")
        return output

    with monkeypatch.context() as patch:
        patch.setattr(transformers.LlamaForCausalLM, "forward", fail_large_step)
        result = run_predicate(llama_directory, "{{x}}?", "", rows, no_cache=True)
    assert [size for size in step_sizes if size > 100] == [512, 256, 128] and result.stats.model_calls == 20
    expected = run_predicate(llama_directory, "{{x}}?", "", rows, no_cache=True)["out"].probabilities()
    assert result["out"].probabilities() == approx(expected, rel=1e-3)


def test_row_that_never_fits_in_memory_fails_alone(llama_directory, monkeypatch):
    write_states = KVCache.write_states

    def fail_long_sequence(cache, *arguments):
        if cache._pinned_count > 100:
            raise MemoryError
        return write_states(cache, *arguments)

    monkeypatch.setattr(KVCache, "write_states", fail_long_sequence)
    result = run_predicate(llama_directory, "{{x}}?", "", ["a", "b" * 200, "c"], 'on_error = "failed"')
    assert set(result["out"]) == {("a",), ("c",)} and "not enough memory" in str(list(result["failed"]))


def test_finished_rows_are_cached_before_their_batch_ends(llama_directory, monkeypatch):
    from neurodl.models.inference.language.engine.packed_runner import PackedRunner

    rows, run_step, steps = [f"{number} " * 80 for number in range(30)], PackedRunner.run_step, iter(range(7))

    def interrupt_eighth_step(runner, queries):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return run_step(runner, queries)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PackedRunner, "run_step", interrupt_eighth_step)
        run_predicate(llama_directory, "{{x}}?", "", rows)
    assert 0 < run_predicate(llama_directory, "{{x}}?", "", rows).stats.model_calls < 30


@pytest.mark.parametrize("seed", range(10))
def test_pruning_keeps_the_top_ranks(seed):
    from neurodl.models.inference.language.choice_scoring import EXACT_RANK_COUNT, TokenTrie, score_choices

    generator = np.random.default_rng(seed)
    # The log-probability of each token after each prefix, by their concatenation. They are far from uniform.
    scores = {}
    for prefix in [(), *np.ndindex(6), *np.ndindex(6, 6)]:
        logits = generator.normal(0, 8, 7)
        scores |= {(*prefix, token): score for token, score in enumerate(logits - np.logaddexp.reduce(logits))}
    choices = list(np.ndindex(6, 6, 6))
    expected = np.array([math.exp(sum(scores[choice[:length]] for length in (1, 2, 3))) for choice in choices])
    row, query_count = score_choices([], TokenTrie([[choice] for choice in choices])), 0
    with pytest.raises(StopIteration) as stop:
        while True:
            for query in next(row):
                query.scores, query_count = [scores[*query.continuation, t] for t in query.candidates], query_count + 1
    actual = stop.value.value
    assert np.argsort(-actual)[:EXACT_RANK_COUNT].tolist() == np.argsort(-expected)[:EXACT_RANK_COUNT].tolist()
    assert actual == approx(expected / expected.sum(), abs=1e-3) and query_count < 43


def test_second_predicate_starts_with_the_documents_that_remain_cached(llama_directory, step_sizes, monkeypatch):
    from neurodl.runtime import memory

    # About 2,000 tokens, which is half of the documents.
    monkeypatch.setattr(memory, "get_cache_budget", lambda *_: 2000 * 256)
    source = """
        @gpt("{{x}} Odd?") type odd(bound x: String)
        @gpt("{{x}} Big?") type big(bound x: String)
        type row(String)
        rel first(x) = row(x) and odd(x)
        rel second(x) = row(x) and big(x)
    """
    neurodl.compile(source, model=llama_directory).run({"row": [f"{number} " * 200 for number in range(10)]})
    assert 4000 < sum(step_sizes) < 7500
