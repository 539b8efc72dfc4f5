"""`@classify`, with a fake encoder that embeds a text as the sum of fixed random vectors of its words."""

import random
import zlib

import numpy as np
import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel

TOPICS = {"fruit": "apple pear plum fig", "metal": "iron zinc tin gold", "river": "nile rhine volga seine"}
TOPIC_BY_WORD = {word: topic for topic, words in TOPICS.items() for word in [topic, *words.split()]}
EXAMPLES = [(f"{a} {b}", topic) for topic, words in TOPICS.items() for a in words.split() for b in words.split()]
ROWS = ["fig plum apple", "tin gold zinc", "seine nile rhine"]


def get_word_vector(word):
    return np.random.default_rng(zlib.crc32(word.encode())).normal(size=400)


def embed_text(text):
    return sum(get_word_vector(word) + 2 * get_word_vector(TOPIC_BY_WORD.get(word, word)) for word in text.split())


def run_program(options='examples = "known"', known=EXAMPLES, rows=ROWS, model=None, extra="", **keywords):
    source = f"""
        @classify({options}) type f(bound text: String, label: String)
        type known(String, String), row(String)
        rel out(x, y) = row(x) and f(x, y)  {extra}
    """
    program = neurodl.compile(source, model=model or FakeModel(embed_text))
    return program.run({"known": known, "row": rows}, **keywords)


def get_best_labels(result):
    probabilities = result["out"].probabilities()
    return {row[0]: row[-1] for row in sorted(probabilities, key=probabilities.get)}


@pytest.mark.parametrize("options", ['examples = "known"', 'choices = ["river", "metal", "fruit"]'])
def test_labels_form_one_exclusion_group(options):
    result = run_program(options, extra="rel both(x) = out(x, a) and out(x, b) and a != b  rel any(x) = out(x, _)")
    assert get_best_labels(result) == dict(zip(ROWS, TOPICS, strict=True))
    assert not any(result["both"].probabilities().values())
    assert result["any"].probabilities() == pytest.approx({(row,): 1 for row in ROWS})


def test_probabilities_do_not_depend_on_row_order_or_other_rows():
    expected = run_program(rows=ROWS[:1])["out"].probabilities()
    actual = run_program(known=random.Random(1).sample(EXAMPLES, len(EXAMPLES)), rows=ROWS[::-1])["out"].probabilities()
    assert {row: actual[row] for row in expected} == pytest.approx(expected, rel=1e-9)


def test_top_and_decide():
    full = run_program()["out"].probabilities()
    best = dict(zip(ROWS, TOPICS, strict=True)).items()
    assert run_program('examples = "known", top = 1')["out"].probabilities() == {row: full[row] for row in best}
    assert run_program('examples = "known", decide = true')["out"].probabilities() == dict.fromkeys(best, 1)


@pytest.mark.parametrize("options", ['examples = "known"', 'choices = ["fruit", "metal", "river"]'])
def test_optional_leaves_probability_for_an_unrelated_input(options):
    result = run_program(f"{options}, optional = true", rows=["quantum", ROWS[0]], extra="rel any(x) = out(x, _)")
    probabilities = result["any"].probabilities()
    assert probabilities.get(("quantum",), 0) < 0.4 and probabilities[ROWS[0],] > 0.8


def test_optional_leaves_little_probability_for_an_input_among_dense_examples():
    program = neurodl.compile("""
        @classify(examples = "known", optional = true) type size(bound x: f64, free label: String)
        type known(f64, String)  rel out() = size(50.5, _)""")
    known = [(float(x), "large" if x > 30 else "small") for x in range(100)]
    assert program.run({"known": known})["out"].probabilities()[()] > 0.95


def test_fit_is_cached_by_the_content_of_the_examples(tmp_path):
    model = FakeModel(embed_text, name="encoder")
    first = run_program(model=model, cache=tmp_path)
    second = run_program(known=EXAMPLES[::-1], model=model, cache=tmp_path)
    assert second.stats.model_calls == 0 and second["out"].probabilities() == first["out"].probabilities()
    relabelled = [(EXAMPLES[0][0], "metal"), *EXAMPLES[1:]]
    assert run_program(known=relabelled, model=model, cache=tmp_path).stats.model_calls == 1


def test_dry_run_counts_the_embeddings():
    model = FakeModel(embed_text)
    assert run_program(model=model, dry_run=True).stats.model_calls == len(EXAMPLES) + len(ROWS)
    assert not model.calls


def test_why_shows_the_nearest_examples():
    explanation = str(run_program(rows=["iron tin"]).why('out("iron tin", "metal")'))
    assert "fitted to 48 examples" in explanation and "'iron tin': metal" in explanation


def test_each_row_has_its_own_choices():
    extra = 'rel candidate = {("fig", "metal"), ("fig", "fruit"), ("tin", "river")}'
    model = FakeModel(embed_text)
    result = run_program(
        'examples = "known", choices = "candidate"', rows=["fig", "tin", "po"], model=model, extra=extra
    )
    probabilities = result["out"].probabilities()
    assert probabilities.keys() == {("fig", "metal"), ("fig", "fruit"), ("tin", "river")}
    assert probabilities["tin", "river"] == 1 and probabilities["fig", "fruit"] > 0.8
    assert ("po",) not in [call.inputs for call in model.calls]


def test_fake_may_answer_with_labels():
    model = FakeModel({"a": {"fruit": 0.75, "metal": 0.25}, "b": "river"})
    result = run_program('examples = "known", on_error = "failed"', rows=["a", "b", "c"], model=model)
    assert result["out"].probabilities() == {("a", "fruit"): 0.75, ("a", "metal"): 0.25, ("b", "river"): 1}
    assert [text for text, _ in result["failed"]] == ["c"] and len(model.calls) == 3


def test_failed_embedding_goes_to_on_error_unless_it_is_an_example():
    model = FakeModel(lambda text: ValueError("no vector") if text == "zinc zinc" else embed_text(text))
    options, known = 'examples = "known", on_error = "failed"', [row for row in EXAMPLES if row[0] != "zinc zinc"]
    result = run_program(options, known, ["zinc zinc", "fig"], model)
    assert list(result["failed"]) == [("zinc zinc", "no vector")] and get_best_labels(result) == {"fig": "fruit"}
    with pytest.raises(neurodl.Error, match="no vector"):
        run_program(options, model=model)


def test_long_text_is_embedded_in_chunks(server):
    server.script = lambda texts, body: {
        "data": [{"index": index, "embedding": embed_text(text).tolist()} for index, text in enumerate(texts)]
    }
    text = "fig " * 130 + "seine " * 200
    assert get_best_labels(run_program(rows=[text], model={"f": "openai:e"})) == {text: "river"}
    chunks = [chunk for texts in server.prompts for chunk in texts if len(chunk) > 20]
    assert len(chunks) > 2 and {word for chunk in chunks for word in chunk.split()} == {"fig", "seine"}


def test_overrides_must_be_labels():
    options = 'examples = "known", overrides = "fixes"'
    result = run_program(options, rows=["fig"], extra='rel fixes("fig", "river")')
    assert result["out"].probabilities() == {("fig", "river"): 1} and result.stats.model_calls == 0
    with pytest.raises(neurodl.Error, match="not among the choices"):
        run_program(options, extra='rel fixes("fig", "tree")')


def test_one_example_per_label_yields_a_warning_and_no_confidence():
    with pytest.warns(neurodl.NeurodlWarning, match="fewer than 2 examples for 2 of its 2 labels"):
        result = run_program(known=[("fig", "fruit"), ("tin", "metal")], rows=["pear"])
    assert 0.5 < result["out"].probabilities()["pear", "fruit"] < 0.7


@pytest.mark.parametrize(
    ("options", "known", "message"),
    [
        ("", [], "has no examples"),
        ("", EXAMPLES[:3], "all have the label 'fruit'"),
        (', choices = ["fruit", "metal"]', EXAMPLES, "the answer 'river' to ('nile nile') is not among the choices"),
    ],
)
def test_unusable_examples(options, known, message):
    with pytest.raises(neurodl.Error) as raised:
        run_program(f'examples = "known"{options}', known)
    assert message in str(raised.value)


def test_label_depends_on_a_text_an_image_and_a_number(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for colour in "red", "blue":
        Image.new("RGB", (4, 4), colour).save(f"{colour}.png")
    source = """
        type Size = SMALL | BIG | BLUE | METAL
        @classify(examples = "known", decide = true) type f(bound t: String, s: Size, bound Tensor, bound n: f64)
        type labelled(String, String, f64, Size), row(String, String, f64)
        rel known(t, s, $load_image(p), n) = labelled(t, p, n, s)
        rel out(t, p, n, s) = row(t, p, n) and f(t, s, $load_image(p), n)
    """
    generator = random.Random(2)

    def generate_row():
        (text, topic), path = generator.choice(EXAMPLES), generator.choice(["red.png", "red.png", "blue.png"])
        number = generator.choice([1, 100]) * generator.uniform(1, 5)
        return text, path, number, 2 if path == "blue.png" else 3 if topic == "metal" else int(number > 50)

    model = FakeModel(lambda value: embed_text(value if isinstance(value, str) else value.name))
    labelled, expected = [generate_row() for _ in range(150)], {generate_row() for _ in range(30)}
    result = neurodl.compile(source, model=model).run({"labelled": labelled, "row": [row[:3] for row in expected]})
    assert set(result["out"]) == expected


def test_number_needs_a_nonempty_relation_of_examples():
    source = 'type L = A | B  type known(i32, L)  @classify(examples = "known") type f(bound n: i32, L)'
    with pytest.raises(neurodl.Error, match="no examples, which the i32 `n` needs"):
        neurodl.compile(f"{source}  rel out(y) = f(1, y)").run({"known": []})


def test_yes_no_predicate_over_numbers_needs_no_model():
    source = """
        @classify(examples = "known", decide = true) type is_inside(bound x: i32, bound y: i32)
        rel known(x, y, x * x + y * y < 30) = range<i32>(-8, 9, x) and range<i32>(-8, 9, y) and (x + y) % 2 == 0
        rel out(x, y) = point(x, y) and is_inside(x, y)  rel point = {(0, 1), (-3, 2), (7, 6), (0, -7), (900, 1)}
    """
    assert set(neurodl.compile(source).run()["out"]) == {(0, 1), (-3, 2)}


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("@classify type f(bound String, String)", "needs `examples` or `choices`"),
        ('@classify(["a", "b"]) type f(bound n: i32, String)', "needs `examples` to use the i32 `n`"),
        ('@classify(["a", "b"]) type f(bound String, String, String)', "at most one free column"),
        ('@classify(["a", "b"]) type f(bound String)', "`choices` needs a free column"),
        ('@classify(["a", "b"], top = 1, decide = true) type f(String, String)', "cannot be used together"),
        ('@classify(examples = [("x", "a", "b")]) type f(String, String)', "expected the columns"),
        ('@classify(examples = [], choices = ["a"]) type f(bound x: bool, String)', "needs `examples` to use"),
        ('@classify(examples = "r") type f(bound d: Duration, String)', "cannot use the Duration `d`"),
    ],
)
def test_invalid_declarations(declaration, message):
    with pytest.raises(neurodl.Error) as raised:
        neurodl.compile(declaration)
    assert message in str(raised.value)
