"""Downloading and loading local models, with a mock Hugging Face Hub."""

import json
import logging
import shutil
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import neurodl
from neurodl.errors import ModelError, UsageError
from neurodl.models import hub
from neurodl.models.attributes.embed.tasks import TextEmbeddingTask
from neurodl.models.hub import download
from neurodl.models.inference.precision.selection import Target, select_float_precision
from neurodl.runtime.reporting.progress import Progress

NAME = "maker/tiny"
SNAPSHOT = Path("hub/models--maker--tiny/snapshots/c0ffee")


@pytest.fixture
def repository(save, small, letters, monkeypatch, tmp_path):
    """Serves the directory `remote`, which holds a BERT model, as NAME."""
    import huggingface_hub
    import transformers

    config = transformers.BertConfig(vocab_size=len(letters), initializer_range=0.5, **small)
    model = save("remote", transformers.BertModel(config), letters)
    repository = SimpleNamespace(model=model, requests=[], is_online=True)

    def record_request(name):
        if not repository.is_online:
            raise ConnectionError("no route")
        repository.requests.append(name)

    def list_files(*_, **__):
        record_request("listing")
        paths = sorted(path.relative_to("remote") for path in Path("remote").rglob("*.*"))
        return [huggingface_hub.RepoFile(path=path.as_posix(), size=4_000_000, oid="") for path in paths]

    def download_file(name, file, **options):
        record_request(file)
        repository.progress_class = options["tqdm_class"]
        return copy_to_snapshot(file)

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", list_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return repository


def write_file(path, content=""):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def copy_to_snapshot(file):
    write_file(SNAPSHOT.parents[1] / "refs/main", SNAPSHOT.name)
    write_file(SNAPSHOT / file)
    return shutil.copy(Path("remote", file), SNAPSHOT.absolute() / file)


def download_with_transformers():
    for file in "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json":
        copy_to_snapshot(file)


def add_pooling(mode):
    write_file("remote/modules.json", [{"type": "Pooling", "path": "1_Pooling"}])
    write_file("remote/1_Pooling/config.json", {f"pooling_mode_{mode}": True})


def run_embedder(model=NAME, **options):
    source = f'@embed(model = "{model}") type $f(String) -> Tensor  rel out($f("a cab"))'
    return neurodl.compile(source, **options).run()


def get_vector(result):
    [(vector,)] = result["out"]
    return vector.array


def test_only_needed_files_are_downloaded_and_only_once(repository, capsys):
    for file in "pytorch_model.bin", "modeling.py", "README.md", "onnx/config.json":
        write_file(f"remote/{file}")
    for _ in range(2):
        assert hub.fetch_model(NAME, Progress(quiet=False)) == SNAPSHOT.absolute()
    expected_files = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    assert repository.requests == ["listing", *expected_files]
    assert "maker/tiny (16 MB)" in capsys.readouterr().err
    assert hub.get_revision(NAME) == "c0ffee"


def test_incomplete_snapshot_is_completed(repository):
    add_pooling("cls_token")
    write_file("remote/chat_template.jinja")
    download_with_transformers()
    assert np.array_equal(get_vector(run_embedder()), get_vector(run_embedder("remote")))
    assert repository.requests == ["listing", "1_Pooling/config.json", "chat_template.jinja", "modules.json"]


def test_offline_an_embedder_is_used_only_if_its_pooling_is_known(repository):
    download_with_transformers()
    repository.is_online = False
    assert hub.fetch_model(NAME, Progress(quiet=True)) == SNAPSHOT.absolute()
    with pytest.raises(ModelError, match=r"has no modules\.json.*no route"):
        run_embedder()
    write_file(SNAPSHOT.parents[1] / ".no_exist/c0ffee/modules.json")
    assert np.array_equal(get_vector(run_embedder()), get_vector(run_embedder("remote")))


@pytest.mark.parametrize(("pooling", "expected_calls"), [(None, 0), ("mean_tokens", 0), ("cls_token", 1)])
def test_vectors_cached_with_the_wrong_pooling_are_recomputed(repository, monkeypatch, pooling, expected_calls):
    with monkeypatch.context() as patch:
        patch.setattr(TextEmbeddingTask, "answer_version", 0)
        run_embedder(precision="float32")
    shutil.rmtree("hub")
    download_with_transformers()
    if pooling:
        add_pooling(pooling)
    assert run_embedder().stats.model_calls == expected_calls


def test_shards_are_those_that_the_index_names(repository):
    expected = get_vector(run_embedder("remote"))
    Path("remote/model.safetensors").unlink()
    repository.model.save_pretrained("remote", max_shard_size=30_000)
    index_path = Path("remote/model.safetensors.index.json")
    index_path.write_text(index_path.read_text().replace('"model-', '"model.safetensors-'))
    for shard in list(Path("remote").glob("model-*")):
        shard.rename(shard.with_name(shard.name.replace("model-", "model.safetensors-")))
    write_file("remote/model-00001-of-00001.safetensors")
    assert get_vector(run_embedder()) == pytest.approx(expected) == get_vector(run_embedder("remote"))
    assert "model-00001-of-00001.safetensors" not in repository.requests


@pytest.mark.parametrize("shard", ["../other.safetensors", "pytorch_model.bin"])
def test_index_names_only_safetensors_files_beside_it(tmp_path, shard):
    write_file(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": shard}})
    with pytest.raises(ModelError, match="not a safetensors file"):
        hub.fetch_model(str(tmp_path), Progress(quiet=True))


def test_stalled_hub_request_times_out(repository, monkeypatch):
    import huggingface_hub

    finished = threading.Event()
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", lambda *_, **__: finished.wait() and [])
    monkeypatch.setattr(download, "LISTING_TIMEOUT_SECONDS", 0.1)
    try:
        with pytest.raises(ModelError, match=r"cannot download the model maker/tiny.*timed out after 0\.1 s"):
            run_embedder()
    finally:
        finished.set()


def test_xet_progress_counts_each_byte_once(repository):
    from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

    megabytes = []
    download._download_file(NAME, None, "config.json", megabytes.append)
    report = SimpleNamespace(
        **dict.fromkeys(["total_bytes", "total_bytes_completed", "total_transfer_bytes_completed"], 10**8),
        total_bytes_completion_rate=1,
        total_transfer_bytes_completion_rate=1,
    )
    with XetDownloadProgressReporter(
        reconstruction_desc="", total=10**8, log_level=0, tqdm_class=repository.progress_class
    ) as reporter:
        reporter.update_progress(report)
    assert sum(megabytes) == 100


def test_device_is_the_one_requested(repository, monkeypatch):
    import torch

    with pytest.raises(UsageError, match="--device: cuda:99 is not available"):
        run_embedder("remote", device="cuda:99")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (hub.select_device(None), hub.select_device("cpu")) == ("cuda", "cpu")


def test_emulated_bfloat16_is_not_used(repository, monkeypatch):
    import torch

    with open("remote/model.safetensors", "ab") as file:
        file.truncate(2**31)
    monkeypatch.setattr(torch.cuda, "device", lambda device: torch.no_grad())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    assert select_float_precision(Path("remote"), "cuda:0") == "float16"


def test_no_kernel_comes_from_the_hub(repository):
    import transformers

    from neurodl.models.inference.checkpoints import load_network

    def load_quantized(quantization_method):
        config = json.loads(Path("remote/config.json").read_text())
        config["quantization_config"] = quantization_method and {"quant_method": quantization_method}
        write_file("remote/config.json", config)
        return load_network(transformers.AutoModel, Path("remote"), Target())[0]

    assert load_quantized(None).train().use_kernels is False
    assert not any("FP8" in type(layer).__name__ for layer in load_quantized("fp8").modules())
    with pytest.raises(ValueError, match="eetq weights need a kernel"):
        load_quantized("eetq")


def test_run_changes_no_global_setting(repository):
    import huggingface_hub
    import torch
    import transformers
    from safetensors.torch import save_file

    def get_settings():
        return (
            torch.get_rng_state().tolist(),
            torch.get_num_threads(),
            list(warnings.filters),
            logging.getLogRecordFactory(),
            transformers.utils.logging.is_progress_bar_enabled(),
            huggingface_hub.utils.are_progress_bars_disabled(),
        )

    # Creating this layer draws random weights.
    write_file("remote/modules.json", [{"type": "Dense", "path": "2_Dense"}])
    layer = {"in_features": 16, "out_features": 2, "bias": False, "activation_function": "Tanh"}
    write_file("remote/2_Dense/config.json", layer)
    save_file({"weight": torch.ones(2, 16)}, "remote/2_Dense/model.safetensors")
    expected = get_settings()
    assert get_vector(run_embedder(threads=1)).shape == (2,)
    assert get_settings() == expected and expected[-2:] == (True, False)
