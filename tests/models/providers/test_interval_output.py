"""An interval from a server's unlisted choices appears as one in explanations and in every format."""

import pytest

import neurodl

PROGRAM = """@gpt("{{x}} is a {{y}}", choices = ["cat", "dog", "eel", "fox"]) type f(bound x: String, y: String)
rel item = {"a", "b"}
rel pet(x, y) = item(x) and f(x, y)
rel likeliest(y) = y := top<1>(z: pet("a", z))
rel total(y, n) = n := count(x: pet(x, y))
rel not_cat(x) = item(x) and not pet(x, "cat")
query pet
"""


@pytest.fixture
def result(server):
    server.set_replies(server.build_completion("cat", tokens=[{"cat": 0.6, "dog": 0.3}]))
    return neurodl.compile(PROGRAM, model="openai:m", quiet=True).run()


@pytest.mark.parametrize(
    ("fact", "expected"),
    [('pet("a", _)', "cat"), ('pet("a", "eel")', "eel"), ("likeliest(_)", "cat"), ('total("dog", 1)', "dog")],
)
def test_model_answer_in_a_proof_has_its_interval(result, fact, expected):
    explanation = result.why(fact)
    answer = next(step for step in explanation.proofs[0].steps if step.kind == "model")
    assert answer.values[1] == expected and answer.probability is None and answer.lower < answer.upper
    assert "]::f(" in str(explanation) and "]::f(" in explanation.render("dot")
    assert "<mark>[" in explanation._repr_html_() and "nan" not in explanation.render("json")


def test_uncertain_negation_has_no_cause(result):
    explanation = result.why('not_cat("a")')
    assert not explanation.causes and explanation.proofs[0].steps[-1].lower == pytest.approx(1 / 3)


@pytest.mark.parametrize("extension", ["csv", "jsonl", "json", "parquet", "xlsx"])
def test_interval_never_reads_back_as_a_certain_row(result, extension, tmp_path):
    result.save(path := tmp_path / f"pet.{extension}")
    with pytest.raises(neurodl.DataError, match="probability"):
        neurodl.compile("type pet(x: String, y: String)").run({"pet": path})


def test_report_and_text_show_the_interval(result):
    assert "[0, 0.100001]" in result.render("text")
    assert "<mark>[0, 0.100001]</mark>" in result.render("html")
