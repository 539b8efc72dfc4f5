"""A real server: llama.cpp's, with a small model written in its format."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest

import neurodl
from neurodl.models import hub
from neurodl.runtime.reporting.progress import Progress

pytestmark = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")


def write_gguf(directory, path):
    import gguf
    from safetensors.torch import load_file

    config, tokenizer, settings = (
        json.loads((directory / f"{name}.json").read_text()) for name in ("config", "tokenizer", "tokenizer_config")
    )
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    controls = {added["content"] for added in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in controls else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(directory / "model.safetensors").items():
        weights = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring dimensions, where transformers rotates the two halves.
            weights = weights.reshape(count, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture
def llama(tmp_path, monkeypatch):
    path = tmp_path / "model.gguf"
    write_gguf(hub.fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct", Progress(quiet=True)), path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-c", "1024", "-t", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(600):
                assert process.poll() is None
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.1)
            monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{port}/v1")
            yield
        finally:
            process.kill()
            path.unlink()


def test_open_and_closed_columns_and_a_long_input(llama):
    source = """
        @gpt("The capital of {{country}} is {{city}}.", max_tokens = 40, examples = [("Italy", "Rome")])
        type capital(bound country: String, city: String)
        @gpt("Which city is in {{country}}?", choices = ["Paris", "New York", "New Delhi"], max_tokens = 60,
             examples = [("India", "New Delhi")], on_error = "failed")
        type pick(bound country: String, city: String)
        type query_country(String)
        rel named(c) = capital("France", c)
        rel picked(c) = query_country(country) and pick(country, c)
    """
    result = neurodl.compile(source, model="openai:smol").run({"query_country": ["France", "very " * 3000]})
    assert list(result["named"]) == [("Paris",)]
    lowers, uppers = zip(*result["picked"].bounds().values(), strict=True)
    assert len(lowers) == 3 and 0.9 < sum(lowers) <= 1 + 1e-9 and sum(uppers) >= 1 - 1e-9
    [(_, reason)] = result["failed"]
    assert "too long" in reason
