"""The option `overrides`, on several attributes."""

import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel

MOODS = {"a": {"glad": 0.7, "sad": 0.3}, "b": {"glad": 0.4, "sad": 0.6}, "c": {"glad": 0.9, "sad": 0.1}}
MOOD = '@gpt("{{text}} is {{mood}}", choices = ["glad", "sad"], overrides = "fixes"%s)'
MOOD += " type f(bound text: String, mood: String)"
YES_NO = '@gpt("Is {{text}} good?", overrides = "fixes"%s) type f(bound text: String)'


def run_program(declaration, fixes, model, outputs=", y"):
    source = f'{declaration} rel fixes = {{{fixes}}} rel row = {{"a", "b", "c"}}'
    return neurodl.compile(f"{source} rel out(x{outputs}) = row(x) and f(x{outputs})", model={"f": model}).run()


def test_override_is_certain_and_causes_no_call():
    model = FakeModel(MOODS)
    result = run_program(MOOD % "", '("b", "glad"), ("unused", "sad")', model)
    assert result["out"].probabilities() == pytest.approx(
        {("a", "glad"): 0.7, ("a", "sad"): 0.3, ("b", "glad"): 1, ("c", "glad"): 0.9, ("c", "sad"): 0.1}
    )
    assert sorted(call.inputs for call in model.calls) == [("a",), ("c",)]
    assert "a row of `fixes`" in str(result.why('out("b", "glad")'))
    assert "a is" in str(result.why('out("a", "glad")'))


@pytest.mark.parametrize("options", [", decide = true", ", top = 1"])
def test_override_replaces_the_most_probable_answer(options):
    result = run_program(MOOD % options, '("a", "sad")', FakeModel(MOODS))
    assert set(result["out"].probabilities()) == {("a", "sad"), ("b", "sad"), ("c", "glad")}


@pytest.mark.parametrize(
    ("options", "fixes", "expected"),
    [
        ("", '("a", false), ("b", true)', {("b",): 1, ("c",): 0.75}),
        ("", '"a"', {("a",): 1, ("b",): 0.75, ("c",): 0.75}),
        (", decide = true", '("a", false), ("b", false), ("c", true)', {("c",): 1}),
    ],
)
def test_yes_no_override_may_have_a_verdict(options, fixes, expected):
    result = run_program(YES_NO % options, fixes, FakeModel(lambda text: 0.75), outputs="")
    assert result["out"].probabilities() == pytest.approx(expected)


@pytest.mark.parametrize(
    "attribute",
    ['@gpt("Numbers in {{text}}: {{n}}", many = true,', '@gpt_extract_info(prompts = ["Numbers in {{text}}?"],'],
)
def test_multivalued_override_replaces_all_answers(attribute):
    declaration = f'{attribute} overrides = "fixes") type f(bound text: String, n: u8)'
    result = run_program(declaration, '("b", 5), ("b", 6)', FakeModel(lambda text: [1]))
    assert set(result["out"].probabilities()) == {("a", 1), ("b", 5), ("b", 6), ("c", 1)}


def test_override_of_a_task_model():
    declaration = '@ner(overrides = "fixes") type f(bound String, String, String)'
    model = FakeModel({"a": [("Ann", "PER", 0.5)]}, default=[])
    result = run_program(declaration, '("b", "Bo", "PER"), ("b", "Oslo", "LOC")', model, outputs=", y, z")
    expected = {("a", "Ann", "PER"): 0.5, ("b", "Bo", "PER"): 1, ("b", "Oslo", "LOC"): 1}
    assert result["out"].probabilities() == pytest.approx(expected)


def test_override_of_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for colour in "red", "blue":
        Image.new("RGB", (4, 4), colour).save(f"{colour}.png")
    source = """
        @clip(["fox", "owl"], overrides = "fixes") type kind(bound Tensor, String)
        rel fixes($load_image("red.png"), "%s")
        rel path = {"red.png", "blue.png"}
        rel out(p, k) = path(p) and kind($load_image(p), k)
    """
    model = FakeModel({"blue": "fox"})
    result = neurodl.compile(source % "owl", model=model).run()
    assert result["out"].probabilities() == {("red.png", "owl"): 1, ("blue.png", "fox"): 1}
    with pytest.raises(neurodl.Error, match=r"'elk' to \(red.png\) is not among the choices"):
        neurodl.compile(source % "elk", model=model).run()


def test_failures_keep_their_inputs():
    model = FakeModel({"b": "glad"})
    result = run_program(MOOD % ', on_error = "failed"', '("a", "sad")', model)
    assert [text for text, _ in result["failed"]] == ["c"]


@pytest.mark.parametrize(
    ("fixes", "message"),
    [
        ('("unused", "angry")', "the answer 'angry' to ('unused') is not among the choices"),
        ('("a", "glad"), ("a", "sad")', "the input ('a') has two answers, ('glad') and ('sad')"),
        ('"a"', "expected the columns (text: String, mood: String), got the row ('a')"),
        ('(1, "sad")', "expected text for the column `text`, got 1"),
        ('0.5::("a", "sad")', "reads `fixes`, which must be certain"),
    ],
)
def test_invalid_overrides(fixes, message):
    model = FakeModel(MOODS)
    with pytest.raises(neurodl.Error) as raised:
        run_program(MOOD % "", fixes, model)
    assert message in str(raised.value) and not model.calls


def test_function_rejects_overrides():
    with pytest.raises(neurodl.Error, match="is a function"):
        neurodl.compile('@embed(overrides = "fixes") type $f(String) -> Tensor  rel fixes = {"a"}')
