"""Int8 layers, the conversion of networks, the stored weights, and the option `precision`."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import neurodl
from neurodl.errors import UsageError
from neurodl.models.inference.checkpoints import load_network
from neurodl.models.inference.micro_batches import run_micro_batches
from neurodl.models.inference.precision import conversion, int8_linear, weight_store
from neurodl.models.inference.precision.int8_linear import Int8Linear, quantize_weight
from neurodl.models.inference.precision.selection import Target, has_int8_kernels, select_target

requires_int8 = pytest.mark.skipif(not has_int8_kernels("cpu"), reason="needs an x86 processor with AVX2")
INT8 = Target("cpu", "int8")
SIZE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.arange(5, 25)[None]


@pytest.fixture(autouse=True)
def store_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(weight_store, "_MIN_STORED_BYTES", 0)
    return tmp_path / "assets/neurodl/int8"


@pytest.fixture
def save_model(save, letters):
    def save_random_model(model_type="llama", name="tiny", dtype=torch.bfloat16, **options):
        config = transformers.AutoConfig.for_model(model_type, vocab_size=200, **SIZE | options)
        return save(name, get_model_class(config).from_config(config, dtype=dtype), letters)

    return save_random_model


def get_model_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load_model(target=INT8, name="tiny", bits=None):
    class_ = get_model_class(transformers.AutoConfig.from_pretrained(name))
    return conversion.convert_network(load_network(class_, Path(name), target)[0], target, Path(name), bits)


def compute_logits(network):
    return network(input_ids=TOKENS, **{"labels": TOKENS} if network.config.is_encoder_decoder else {}).logits


def get_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@requires_int8
@pytest.mark.parametrize("shape", [(1, 128), (3, 7, 144), (70, 960)])
def test_layer_approximates_product_of_each_token(shape):
    torch.manual_seed(0)
    weight, bias, inputs = torch.randn(130, shape[-1]), torch.randn(130), torch.randn(shape) + 3
    layer = Int8Linear(quantize_weight(weight, torch.rand(shape[-1]) + 1), bias)
    assert get_relative_error(layer(inputs), inputs @ weight.T + bias) < 0.025
    assert get_relative_error(layer.weight, weight) < 0.02
    token = inputs.reshape(-1, shape[-1])[:1]
    assert get_relative_error(layer(torch.cat([token, token * 1e6]))[:1], layer(token)) < 1e-3
    assert torch.allclose(layer(inputs * 0), bias) and layer(inputs[:0]).shape == (0, *shape[1:-1], 130)


@requires_int8
@pytest.mark.parametrize("zero_point", [0, 128])
def test_largest_activations_do_not_saturate(zero_point):
    torch.manual_seed(0)
    weight = quantize_weight(torch.randn(256, 128), torch.ones(128))
    layer = Int8Linear(weight, None)
    layer._zero_point = zero_point
    levels = torch.full((40, 128), 255, dtype=torch.uint8)
    outputs = layer.multiply_levels(int8_linear._QuantizedInput(levels, torch.ones(1), torch.zeros(1)))
    assert torch.equal((outputs / weight.scales).round(), 255.0 * weight.levels.sum(1).expand(40, -1))


@requires_int8
def test_massive_channel_stays_in_float32(save_model, letters, save):
    model = save_model(dtype=torch.float32)
    # One token has a massive activation in a channel that the other tokens do not use.
    model.model.embed_tokens.weight.data[:, 7] = 0
    model.model.embed_tokens.weight.data[letters.cls_token_id, 7] = 1
    model.model.layers[0].input_layernorm.weight.data[7] = 300
    save("tiny", model)
    inputs, expected_layer = torch.randn(4, 128), model.model.layers[0].self_attn.v_proj
    inputs[:, 7] = 3000
    error = load_model().model.layers[0].self_attn.v_proj(inputs) - expected_layer(inputs)
    assert error.abs().max() < 0.05


@requires_int8
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt2", {}),
        ("t5", {"d_ff": 256, "num_decoder_layers": 1, "decoder_start_token_id": 0}),
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 2}),
        ("mamba", {"time_step_rank": 128}),
    ],
)
def test_converted_architecture_matches_float32(save_model, model_type, options):
    save_model(model_type, **options)
    network = load_model()
    assert any(isinstance(layer, Int8Linear) for layer in network.modules()) and network.dtype == torch.float32
    assert 0 < get_relative_error(compute_logits(network), compute_logits(load_model(Target()))) < 0.06


@pytest.mark.parametrize(("bits", "tolerance"), [(None, 0.02), (4, 0.3)])
def test_weights_are_quantized_without_int8_kernels(save_model, monkeypatch, bits, tolerance):
    save_model()
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx")
    assert select_target(Path("tiny"), "cpu", "auto") == Target("cpu", "float32")
    assert (
        0 < get_relative_error(compute_logits(load_model(bits=bits)), compute_logits(load_model(Target()))) < tolerance
    )


@pytest.mark.parametrize(
    ("dtype", "half_precision", "expected"),
    [(torch.bfloat16, None, "bfloat16"), (torch.float32, None, "float32"), (torch.float32, "float16", "float16")],
)
def test_gpu_precision_follows_checkpoint(save_model, monkeypatch, dtype, half_precision, expected):
    save_model(dtype=dtype)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert select_target(Path("tiny"), None, "auto", half_precision) == Target("mps", expected)


@requires_int8
def test_stored_weights_are_reused_until_checkpoint_changes(save_model, store_directory, monkeypatch):
    save_model()
    expected = compute_logits(load_model())
    with monkeypatch.context() as patch:
        patch.delattr(conversion, "quantize_layers")
        assert torch.equal(compute_logits(load_model()), expected)
        with weight_store.preload_weights(Path("tiny")):
            patch.delattr(weight_store, "_read_packed_levels")
            assert torch.equal(compute_logits(load_model()), expected)
    status = os.stat("tiny/model.safetensors")
    save_model()
    os.utime("tiny/model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert get_relative_error(compute_logits(load_model()), compute_logits(load_model(Target()))) < 0.06
    assert len(list(store_directory.iterdir())) == 1


@requires_int8
@pytest.mark.parametrize(
    "corrupt_content",
    [lambda content: b"", lambda content: content[:-9], lambda content: content[:-9] + bytes(9)],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_stored_weights_are_replaced(save_model, store_directory, corrupt_content):
    save_model()
    expected = compute_logits(load_model())
    [path] = store_directory.iterdir()
    corrupted = corrupt_content(path.read_bytes())
    path.write_bytes(corrupted)
    with weight_store.preload_weights(Path("tiny")):
        assert torch.equal(compute_logits(load_model()), expected) and path.read_bytes() != corrupted


@requires_int8
def test_unwritable_store_is_ignored(save_model):
    save_model()
    Path("assets").touch()
    assert get_relative_error(compute_logits(load_model()), compute_logits(load_model(Target()))) < 0.06


@requires_int8
def test_orphaned_files_are_deleted(save_model, store_directory):
    save_model(name="deleted")
    load_model(name="deleted")
    shutil.rmtree("deleted")
    (store_directory / "killed.tmp").touch()
    os.utime(store_directory / "killed.tmp", (0, 0))
    retained_paths = {store_directory / "concurrent.tmp"}
    (store_directory / "concurrent.tmp").touch()
    previous_paths = set(store_directory.iterdir())
    save_model()
    load_model()
    assert previous_paths.intersection(store_directory.iterdir()) == retained_paths


def test_only_auto_reuses_answers_of_another_precision(save, letters):
    model = save("tiny", transformers.BertModel(transformers.BertConfig(vocab_size=len(letters), **SIZE)), letters)
    program = neurodl.compile(
        '@embed(model = "tiny") type $v(String) -> Tensor  type text(String)  rel out($v(t)) = text(t)'
    )

    def embed_text(text, **options):
        result = program.run({"text": [text]}, **options)
        return result.stats.model_calls, next(iter(result["out"]))[0].array

    expected = (
        torch.nn.functional.normalize(model(**letters("cab", return_tensors="pt"))[0].mean(1))[0].detach().numpy()
    )
    for precision, tolerance in ("auto", 0.01), ("float32", 1e-6), ("int8", 0.01), ("bfloat16", 0.01):
        call_count, vector = embed_text("cab", precision=precision)
        assert call_count == 1 and np.abs(vector - expected).max() < tolerance
        assert embed_text("cab", precision=precision)[0] == 0
    assert [embed_text("dog", precision=precision)[0] for precision in ("float32", "auto", "int8")] == [1, 0, 1]
    with pytest.raises(UsageError, match=r"precision.*int8"):
        embed_text("cab", precision="int3")


def test_micro_batches_group_similar_lengths_and_restore_thread_count():
    token_counts, previous_count = {index: 10 + 190 * (index % 2) for index in range(12)}, torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        answers = run_micro_batches(
            lambda indices: [(index, token_counts[indices[0]], torch.get_num_threads()) for index in indices],
            token_counts,
            torch.device("cpu"),
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(previous_count)
    assert answers == {index: (index, count, 1) for index, count in token_counts.items()}
