"""The access policy: what an untrusted program cannot read, write or call."""

import os

import pytest
from PIL import Image

import neurodl

MODEL_PROGRAM = '@gpt("Rate {{{{x}}}}: {{{{y}}}}", {}) type f(bound x: String, y: i32) rel out(y) = f("tea", y)'
FILE_ACCESS_PROGRAMS = {
    "import": 'import "lib.ndl"',
    "missing import": 'import "absent.ndl"',
    "table": '@file("rows.csv") type rows(i32)',
    "missing table": '@file("absent.csv") type rows(i32)',
    "listing": '@files("*.csv") type names(path: String)',
    "output": 'rel a(1) @file("out.csv") query a',
    "image": 'rel a($load_image("dot.png"))',
    "saved image": 'type given(Tensor) rel a($save_image(x, "out.png")) = given(x) query a',
    "sound": '@transcribe type t(bound p: String, free s: String) rel a(s) = t("rows.csv", s)',
    "model": MODEL_PROGRAM.format('model = "weights"'),
    "model at home": MODEL_PROGRAM.format('model = "~/absent"'),
    "adapter": MODEL_PROGRAM.format('adapter = "weights"'),
    "clip": '@clip(["a"], model = "weights") type c(bound Tensor, String) rel a(l) = given(x) and c(x, l)',
    "embedding": '@embed(model = "./weights") type $e(String) -> Tensor rel a($e("tea"))',
}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    (working_directory := tmp_path / "working_directory").mkdir()
    (working_directory / "weights").mkdir()
    (working_directory / "lib.ndl").write_text("rel imported(1)")
    (working_directory / "rows.csv").write_text("4\n")
    Image.new("RGB", (2, 2)).save(working_directory / "dot.png")
    monkeypatch.chdir(working_directory)
    return working_directory


@pytest.mark.parametrize("case", FILE_ACCESS_PROGRAMS)
def test_file_access_can_be_switched_off(working_directory, case):
    source, initial_paths = FILE_ACCESS_PROGRAMS[case], set(working_directory.iterdir())
    facts = {"given": [Image.new("RGB", (2, 2))]} if "given" in source else {}
    with pytest.raises(neurodl.Error, match="file access is switched off"):
        neurodl.compile(source, no_files=True).run(facts, cached_only=True)
    assert set(working_directory.iterdir()) == initial_paths


def test_no_files_applies_per_run_and_allows_caller_paths(working_directory):
    with pytest.raises(neurodl.Error, match="switched off"):
        neurodl.compile('import "lib.ndl"').run(no_files=True)
    neurodl.compile(FILE_ACCESS_PROGRAMS["missing table"], no_files=True).run(
        {"rows": working_directory / "rows.csv"}, output="copy.csv"
    )
    assert "4" in (working_directory / "copy.csv").read_text()


@pytest.mark.parametrize("stem", ["../kept", "link", "door/kept", "dangling", ".git/kept"])
@pytest.mark.parametrize(
    ("source", "suffix"),
    [('rel a(1) @file("{}") query a', ".csv"), ('rel a($save_image($load_image("dot.png"), "{}"))', ".png")],
)
def test_nothing_is_written_outside_the_working_directory(working_directory, source, suffix, stem):
    name = stem + suffix
    (existing_path := working_directory.parent / f"kept{suffix}").write_text("mine")
    (working_directory / ".git").mkdir()
    (working_directory / f"link{suffix}").symlink_to(existing_path)
    (working_directory / "door").symlink_to(working_directory.parent)
    (working_directory / f"dangling{suffix}").symlink_to(working_directory.parent / f"new{suffix}")
    program = neurodl.compile(source.format(name))
    with pytest.raises(neurodl.Error, match="--allow write"):
        program.run()
    assert not (working_directory / name).exists() or (working_directory / name).read_text() == "mine"
    program.run(allow="write")
    assert (working_directory / name).read_bytes() not in (b"", b"mine")


@pytest.mark.skipif(not os.path.exists("/proc/self/environ"), reason="needs /proc")
@pytest.mark.parametrize("source", ['import "{}"', '@file("{}") type a(String)'])
def test_the_environment_cannot_be_read(cli, source):
    outcome = cli("run", "-", stdin=source.format("/proc/self/environ"), env={"A_KEY": "hush-hush"})
    assert outcome.status == 1 and "may not read the environment" in outcome.stderr
    assert "hush" not in outcome.stdout + outcome.stderr


@pytest.mark.parametrize("name", [".env", ".env.local", "home/.ssh/id_rsa", "cache/huggingface/token"])
def test_credentials_are_read_only_if_the_caller_names_them(working_directory, name):
    (path := working_directory / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("secret\n")
    (working_directory / "link.csv").symlink_to(path)
    for source in (f'@file("{name}") type a(String)', '@file("link.csv") type a(String)', f'import "{name}"'):
        with pytest.raises(neurodl.Error, match="may not read credentials"):
            neurodl.compile(source).run()
    assert list(neurodl.compile("type a(String)").run({"a": path})["a"]) == [("secret",)]


@pytest.mark.skipif(not os.path.exists("/dev/zero"), reason="needs /dev")
def test_a_device_cannot_be_read():
    with pytest.raises(neurodl.Error, match="may not read a device"):
        neurodl.compile('@file("/dev/zero") type a(String)').run()


def test_no_request_is_made_without_permission(working_directory, server):
    server.set_replies(server.build_completion({"y": 3}))
    for source, permission in {
        MODEL_PROGRAM.format('model = "openai:m"'): "remote",
        MODEL_PROGRAM.format('model = "gpt-4o"'): "remote",
        'rel a($gemini("tea"))': "remote",
        '@gpt_encoder type $e(String) -> Tensor rel a($e("tea"))': "remote",
        f'rel a($load_image_url("{server.url}/dot.png"))': "network",
    }.items():
        # Permission for one model does not extend to another.
        with pytest.raises(neurodl.Error, match=f"--allow {permission}"):
            neurodl.compile(source).run(model=None if "$gemini" in source else "ollama:other")
    assert not server.requests
    assert list(neurodl.compile(MODEL_PROGRAM.format('model = "openai:m"')).run(allow="remote")["out"]) == [(3,)]


def test_pickled_weights_are_rejected(working_directory):
    (working_directory / "weights/config.json").write_text('{"model_type": "gpt2"}')
    (working_directory / "weights/pytorch_model.bin").write_bytes(b"")
    with pytest.raises(neurodl.ModelError, match="only safetensors"):
        neurodl.compile(MODEL_PROGRAM.format('model = "weights"')).run()
