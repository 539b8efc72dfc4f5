"""`neurodl.evaluate_relations` and `neurodl eval`."""

import json
from pathlib import Path

import pandas
import pytest

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.testing import FakeModel

SOURCE = """
rel label = {0.9::(1, "a"); 0.1::(1, "b")}
rel label = {0.6::(2, "a"); 0.4::(2, "b")}
rel label = {(3, "b"), (9, "b")}
type label(id: i32, topic: String), urgent(id: i32)
rel urgent = {0.9::1, 0.8::2, 0.2::3}
@file("written.csv") query label
"""
PROGRAM = neurodl.compile(SOURCE)


@pytest.fixture(autouse=True)
def enter_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_metrics(program, name, truth, **options):
    metrics = neurodl.evaluate_relations(program, {name: truth}, **options)[name]
    return tuple(metrics[key] for key in ("accuracy", "precision", "recall", "count"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "id,topic\n1,a\n2,b\n3,b\n4,a\n"),
        ("t.csv", "1,a\n2,b\n3,b\n4,a\n4,a\n"),
        ("t.csv", "\ufeffTopic;Note;ID\r\na;x;1\r\nb;;2\r\nb;y;3\r\na;z;4\r\n"),
        ("t.csv", "id,category\n1,a\n2,b\n3,b\n4,a\n"),
        ("t.tsv", "ticket\tclass\n1\ta\n2\tb\n3\tb\n4\ta\n"),
        ("t.json", json.dumps([{"topic": topic, "id": index} for index, topic in enumerate("abba", 1)])),
    ],
)
def test_labels_are_scored_for_the_keys_of_the_ground_truth(name, text):
    Path(name).write_text(text, "utf-8")
    assert get_metrics(PROGRAM, "label", name) == (2 / 4, 2 / 3, 2 / 4, 4)
    assert not Path("written.csv").exists()


def test_a_list_of_true_rows_makes_all_others_false():
    assert get_metrics(PROGRAM, "urgent", [1, 3, 4]) == (1 / 4, 1 / 2, 1 / 3, 4)


def test_a_column_of_verdicts_limits_the_score_to_its_rows():
    frame = pandas.DataFrame({"id": [1, 2], "text": ["x", "y"], "is_urgent": [True, False]})
    frame.to_csv("t.csv", index=False)
    for truth in (frame, "t.csv", [(1, True), (2, False)]):
        assert get_metrics(PROGRAM, "urgent", truth) == (1 / 2, 1 / 2, 1, 2)


def test_an_extra_pair_of_a_matching_is_a_false_positive():
    program = neurodl.compile("rel same = {(1, 10), (2, 20), (3, 30)}")
    assert get_metrics(program, "same", [(1, 10), (2, 20)])[1:3] == (2 / 3, 1)


def test_a_null_is_a_label():
    program = neurodl.compile("type age(id: i32, years: i32?) rel age = {(1, null), (2, 0), (3, 0)}")
    Path("t.csv").write_text("id,years\n1,\n2,\n3,0\n")
    assert get_metrics(program, "age", "t.csv")[0] == 2 / 3


def test_a_model_predicate_is_called_on_the_inputs_of_the_ground_truth():
    program = neurodl.compile("""@gpt("{{text}} is {{topic}}", choices = ["a", "b"])
        type topic(bound text: String, free topic: String)""")
    Path("t.csv").write_text("question,category\nx,a\ny,b\n")
    model = FakeModel({}, default={"a": 0.75, "b": 0.25})
    metrics = neurodl.evaluate_relations(program, {"topic": "t.csv"}, model=model)["topic"]
    assert (metrics["accuracy"], metrics["calibration_error"], metrics["count"]) == (0.5, 0.25, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id\n1\n", "does not fit `label\\(id: i32, topic: String\\)`"),
        ("a,1\nb,2\n", "'a' is not a value of type i32"),
        ("1,a,x,y\n", "does not fit"),
        ("70,x\n71,y\n", "none of its values"),
        ("id,topic\n", "has no rows"),
    ],
)
def test_a_ground_truth_that_does_not_fit_is_an_error(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(neurodl.DataError, match=message):
        neurodl.evaluate_relations(PROGRAM, {"label": "t.csv"})


def test_the_command_prints_json_and_writes_a_page(capfd):
    rows = [f'{0.99 if index < 60 else 0.6}::({index}, "<b>")' for index in range(100)]
    Path("p.ndl").write_text(f"rel label = {{{', '.join(rows)}}}")
    Path("t.csv").write_text("".join(f"{index},{'<b>' if index < 80 else 'other'}\n" for index in range(100)))
    command = ["eval", "p.ndl", "--ground-truth", "label=t.csv", "--min-precision", "0.9", "--format", "json"]
    assert execute_command([*command, "--output", "e.html"]) == 0
    metrics = json.loads(capfd.readouterr().out)["label"]
    assert (metrics["accuracy"], metrics["threshold"], metrics["coverage"]) == (0.8, 0.99, 0.6)
    assert metrics["accuracy_interval"] == pytest.approx([0.708, 0.873], abs=1e-3)
    page = Path("e.html").read_text("utf-8")
    assert all(text in page for text in ("Confusion matrix", "Reliability diagram", "Precision-coverage", "&lt;b&gt;"))
    assert execute_command([*command, "--output", "t.csv"]) == execute_command([*command[:3], "lable=t.csv"]) == 2
