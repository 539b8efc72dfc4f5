"""`@embed`, `@roberta_encoder`, `@cross_encoder`, `@ner` and `@transcribe`."""

import io
import json
import sys
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import neurodl
from neurodl.errors import DataError, ModelError, UsageError
from neurodl.models.attributes.transcribe.recording import SAMPLE_RATE, Recording
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.testing import FakeModel

TEXTS = ["a cab", "the long way home", "yes"]
EMBED = "type $v(String) -> Tensor\ntype text(String)\nrel out(t, $v(t)) = text(t)"


@pytest.fixture
def bert(save, small, letters):
    import transformers

    def save_bert(class_name, **options):
        config = transformers.BertConfig(
            vocab_size=len(letters), max_position_embeddings=24, initializer_range=0.5, **small, **options
        )
        return save("tiny", getattr(transformers, class_name)(config), letters)

    return save_bert


def run_program(source, texts=TEXTS, **options):
    return neurodl.compile(source, **options).run({"text": texts})


def get_hidden_states(model, tokenizer, text):
    return model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].detach().numpy()


def approx_unit_vector(vector):
    return pytest.approx(vector / np.linalg.norm(vector), abs=1e-5)


def test_plain_encoder_pools_by_mean_or_last_token(bert, letters):
    model = bert("BertModel")
    means = dict(run_program(f'@embed(model = "tiny") {EMBED}')["out"])
    last_states = dict(run_program(f'@roberta_encoder(checkpoint = "tiny") {EMBED}')["out"])
    for text in TEXTS:
        assert means[text].array == approx_unit_vector(get_hidden_states(model, letters, text).mean(axis=0))
        assert last_states[text].array == pytest.approx(get_hidden_states(model, letters, text)[-1], abs=1e-4)


def test_sentence_encoder_applies_configured_modules(bert, letters):
    from safetensors.numpy import save_file

    model, weight = bert("BertModel"), np.random.default_rng(1).random((4, 16), dtype=np.float32)
    modules = {
        "Pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
        "Normalize": {},
        "Dense": {"in_features": 16, "out_features": 4, "bias": False, "activation_function": "torch.Tanh"},
    }
    for name, config in modules.items():
        Path("tiny", name).mkdir()
        Path("tiny", name, "config.json").write_text(json.dumps(config))
    Path("tiny/modules.json").write_text(json.dumps([{"type": f"st.{name}", "path": name} for name in modules]))
    first_state = get_hidden_states(model, letters, "yes")[0]
    for scale in (1, -1):
        save_file({"linear.weight": weight * scale}, "tiny/Dense/model.safetensors")
        [(_, vector)] = run_program(f'@embed(model = "tiny") {EMBED}', ["yes"])["out"]
        assert vector.array == approx_unit_vector(np.tanh(scale * weight @ first_state / np.linalg.norm(first_state)))


def test_sentence_encoder_applies_lower_case_option(bert, letters, save):
    import transformers

    model = bert("BertModel")
    save("tiny", transformers.BertTokenizer(vocab=letters.get_vocab(), do_lower_case=False))
    Path("tiny/sentence_bert_config.json").write_text('{"do_lower_case": true}')
    [(_, vector)] = run_program(f'@embed(model = "tiny") {EMBED}', ["YES"])["out"]
    assert vector.array == approx_unit_vector(get_hidden_states(model, letters, "yes").mean(axis=0))


def test_long_text_is_not_truncated_and_control_tokens_are_escaped(bert, letters):
    model, texts = bert("BertModel"), ["[SEP]", "x" * 30]
    with pytest.raises(ModelError, match="32 tokens, and the model takes at most 24"):
        run_program(f'@embed(model = "tiny") {EMBED}', texts)
    result = run_program(
        f'@embed(model = "tiny", on_error = "failed") {EMBED}\nrel n(c) = c := count(t: failed(t, _))', texts
    )
    assert [text for text, _ in result["failed"]] == ["x" * 30]
    assert list(result["n"]) == [(1,)]
    assert dict(result["out"])["[SEP]"].array == approx_unit_vector(
        get_hidden_states(model, letters, "[ sep ]").mean(axis=0)
    )


def test_padding_positions_are_excluded_from_token_limit(save, small, letters):
    import transformers

    config = transformers.RobertaConfig(vocab_size=len(letters), max_position_embeddings=12, **small)
    save("tiny", transformers.RobertaModel(config), letters)
    result = run_program(f'@embed(model = "tiny", on_error = "failed") {EMBED}', ["x" * 8, "x" * 9])
    assert [text for text, _ in result["failed"]] == ["x" * 9]


def test_configuration_does_not_choose_the_kernels(bert):
    bert("BertModel")
    config = Path("tiny/config.json")
    config.write_text(json.dumps({**json.loads(config.read_text()), "attn_implementation": "absent"}))
    assert len(run_program(f'@embed(model = "tiny") {EMBED}')["out"]) == 3


def test_warm_run_imports_no_model_library(bert, cli):
    bert("BertModel")
    source = f'@embed(model = "tiny") {EMBED}\nrel text = {{"yes"}}'
    assert run_program(source, []).stats.model_calls == 1
    outcome = cli("run", "-", "--cached-only", stdin=source, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert 'out: {("yes", tensor(16))}' in outcome.stdout
    assert not outcome.imported & {"torch", "transformers", "huggingface_hub", "openai", "PIL"}


@pytest.mark.parametrize("labels", [1, 2])
def test_cross_encoder_gives_the_log_odds_of_a_pair(bert, letters, labels):
    model = bert("BertForSequenceClassification", num_labels=labels)
    source = """@cross_encoder(model = "tiny") type score(bound String, bound String, f64)
        type text(String)
        rel out(t, s) = text(t) and score("who", t, s)"""
    scores = dict(run_program(source)["out"])
    for text in TEXTS:
        logits = model(**letters("who", text, return_tensors="pt")).logits[0].tolist()
        assert scores[text] == pytest.approx(logits[-1] - (labels - 1) * logits[0], abs=1e-4)


NER = """type name(bound String, String, String)
    type text(String)
    rel out(t, e, k) = text(t) and name(t, e, k)"""


def test_ner_reads_a_long_text_to_its_end(bert, save):
    import torch

    model = bert("BertForTokenClassification", id2label={0: "O", 1: "B-PER"})
    with torch.no_grad():
        model.classifier.weight.zero_()
        model.classifier.bias.copy_(torch.tensor([1.0, 3.0]).log())
    save("tiny", model)
    probabilities = run_program(f'@ner(model = "tiny") {NER}', ["", "a " * 60 + "Zed"])["out"].probabilities()
    assert {entity: p for (_, entity, _), p in probabilities.items()} == pytest.approx({"a": 0.75, "Zed": 0.75})


def test_model_without_task_head_is_rejected(bert):
    bert("BertModel")
    with pytest.raises(ModelError, match="not trained to find names"):
        run_program(f'@ner(model = "tiny") {NER}')


def test_entity_is_one_event_with_its_best_score():
    fake = FakeModel({"t": [("Ada", "PER", 0.5), ("Ada", "PER", 0.8), ("Rye", "LOC", 0.25)]})
    source = f"""@ner {NER}
        @ner(score_threshold = 0.3) type other(bound String, String, String)
        rel both() = name("t", "Ada", _) and other("t", "Ada", _)
        rel two() = name("t", "Ada", _) and name("t", "Rye", _)"""
    result = run_program(source, ["t"], model={"name": fake, "other": fake})
    assert result["both"].probabilities() == {(): 0.8}
    assert result["two"].probabilities() == {(): pytest.approx(0.2)}
    decided = run_program(f"@ner(score_threshold = 0.5, decide = true) {NER}", ["t"], model={"name": fake})
    assert decided["out"].probabilities() == {("t", "Ada", "PER"): 1}


def test_debug_prints_answers_and_dry_run_makes_no_calls(capfd):
    fake = FakeModel(lambda text: [3, 4])
    assert run_program(f"@embed {EMBED}", model={"v": fake}, dry_run=True).stats.model_calls == 3
    assert not fake.calls
    run_program(f"@embed(debug = true) {EMBED}", model={"v": fake})
    assert "[$v] 'yes': 2 numbers, [3. 4.]" in capfd.readouterr().err


def test_only_embeddings_support_remote_models():
    with pytest.raises(UsageError, match="runs its model in this process"):
        run_program(f"@ner {NER}", model={"name": "openai:m"})


def write_tone(name, volume):
    with wave.open(name, "wb") as file:
        file.setparams((2, 2, 8000, 0, "NONE", ""))
        file.writeframes((np.sin(np.arange(4000) / 3) * volume).astype("<i2").repeat(2).tobytes())


def test_recording_is_cached_by_content_and_invalid_file_is_reported(save, small, tmp_path):
    import transformers

    Path("vocab.json").write_text(json.dumps({token: n for n, token in enumerate(["<pad>", "a", "b", "c"])}))
    convolution = {"conv_dim": [16], "conv_stride": [400], "conv_kernel": [400]}
    save(
        "tiny",
        transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(vocab_size=4, **small, **convolution)),
        transformers.Wav2Vec2CTCTokenizer("vocab.json"),
        transformers.Wav2Vec2FeatureExtractor(),
    )
    write_tone("tone.wav", 9000)
    write_tone("same.wav", 9000)
    write_tone("silence.wav", 0)
    Path("noise.mp3").write_text("no sound here")
    Path("list.wav").write_text("ffconcat version 1.0\nfile tone.wav\n")
    rules = "type transcript(bound String, String)\ntype text(String)\nrel out(p, t) = text(p) and transcript(p, t)"
    paths = ["tone.wav", "same.wav", "silence.wav", "noise.mp3", "list.wav", "gone.wav"]
    result = run_program(f'@transcribe(model = "tiny", on_error = "failed") {rules}', paths)
    transcripts = dict(result["out"])
    assert transcripts["tone.wav"] == transcripts["same.wav"] != transcripts["silence.wav"] == ""
    assert [path for path, _ in result["failed"]] == ["gone.wav", "list.wav", "noise.mp3"]
    write_tone("tone.wav", 5000)
    assert run_program(f'@transcribe(model = "tiny") {rules}', paths[:3]).stats.model_calls == 1
    for path in ("noise.mp3", "gone.wav"):
        with pytest.raises(DataError, match=path):
            run_program(f'@transcribe(model = "tiny") {rules}', [path])


def test_concatenated_recordings_are_decoded_completely(tmp_path):
    import av

    def encode_mp3(rate, layout):
        with av.open(content := io.BytesIO(), "w", format="mp3") as media:
            stream = media.add_stream("mp3", rate, layout=layout)
            tone = np.sin(np.arange(rate * 2, dtype=np.float32) / 9)[None]
            frame = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            frame.sample_rate = rate
            media.mux([*stream.encode(frame), *stream.encode(None)])
        return content.getvalue()

    (tmp_path / "both.mp3").write_bytes(encode_mp3(32_000, "mono") + encode_mp3(48_000, "stereo"))
    call_site = SimpleNamespace(run=Execution(Options()), directory=tmp_path)
    assert len(Recording(call_site, "both.mp3").array) / SAMPLE_RATE == pytest.approx(4, abs=0.2)


def test_corrupt_section_of_recording_is_error(tmp_path):
    import av

    with av.open(tmp_path / "damaged.m4a", "w") as media:
        stream = media.add_stream("aac", SAMPLE_RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.sin(np.arange(SAMPLE_RATE * 40, dtype="f4") / 9)[None], "fltp", "mono")
        frame.sample_rate = SAMPLE_RATE
        packets = [*stream.encode(frame), *stream.encode(None)]
        for packet in packets[160:175]:
            packet.update(b"\x21" * packet.size)
        media.mux(packets)
    call_site = SimpleNamespace(run=Execution(Options()), directory=tmp_path)
    with pytest.raises(DataError, match=r"damaged\.m4a.*damaged at 10\."):
        _ = Recording(call_site, "damaged.m4a").array


@pytest.mark.parametrize("channel_count", [3, 6, 9, 33])
def test_all_channels_are_mixed(tmp_path, channel_count):
    call_site = SimpleNamespace(run=Execution(Options()), directory=tmp_path)
    for channel in range(channel_count):
        samples = np.zeros((8000, channel_count), "<i2")
        samples[:, channel] = np.sin(np.arange(8000) / 3) * 2**14
        with wave.open(str(tmp_path / "array.wav"), "wb") as file:
            file.setparams((channel_count, 2, 8000, 0, "NONE", ""))
            file.writeframes(samples.tobytes())
        mixed = Recording(call_site, "array.wav").array
        assert (len(mixed), mixed.max()) == pytest.approx((SAMPLE_RATE, 0.5 / channel_count), rel=0.1)


def test_transcribing_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "av", None)
    write_tone("tone.wav", 9000)
    with pytest.raises(ModelError, match=r"neurodl\[audio\]"):
        neurodl.compile('@transcribe type f(bound String, String)  rel out(t) = f("tone.wav", t)').run()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@embed type r(String, Tensor)", r"goes on `type \$f\(String\) -> Tensor` or"),
        ("@roberta_encoder type $f(Tensor) -> Tensor", "goes on"),
        ('@embed("tiny") type $f(String) -> Tensor', "need their names"),
        ('@embed(modle = "a") type $f(String) -> Tensor', "did you mean `model`"),
        ('@embed(model = "a", checkpoint = "b") type $f(String) -> Tensor', "given twice"),
        ("@cross_encoder type r(bound String, bound String, f32)", "score: f64"),
        ("@ner type r(free String, String, String)", "bound text: String"),
        ("@vilt(top = 0) type r(Tensor, String, String)", "from 1 to 1,000"),
        ('@vilt(question = "Who?") type r(Tensor, String, String)', r"\(bound img: Tensor, answer: String\)"),
        ('@owl_vit(output_fields = ["mask"]) type r(Tensor, String, u32, Tensor)', "no output field 'mask'"),
        ('@segment_anything(["bbox-x"], prompt_bb = true) type r(Tensor, u32)', "choose from mask, area"),
        ('@face_detection(["bbox-x"]) type r(Tensor, u32, i32)', "bbox_x: u32"),
        ("@stable_diffusion(width = 100) type $f(String) -> Tensor", "multiple of 8"),
        (
            '@embed(on_error = "bad") type $f(String) -> Tensor\nrel r($f(t)) = bad(t, _)',
            r"collects the failures of `\$f`",
        ),
    ],
)
def test_bad_declarations(source, message):
    with pytest.raises(neurodl.Error, match=message):
        neurodl.compile(source)


def test_unnamed_fake_replaces_language_model_but_not_embedding_model():
    fake = FakeModel(lambda prompt: "reply")
    source = f'@gpt_encoder {EMBED}\nrel reply($gpt("hi"))'
    assert list(run_program(f"{source} query reply", model=fake)["reply"]) == [("reply",)]
    with pytest.raises(neurodl.Error, match="--allow remote"):
        run_program(f"{source} query out", model=fake)
    assert len(fake.calls) == 1
