"""The tuples that each kind of `@gpt` declaration yields, and its number of calls, with a `FakeModel`."""

import datetime
import pickle

import numpy as np
import pytest
from pytest import approx

import neurodl
from neurodl.testing import FakeModel

DEPTH = '@gpt("The depth of {{lake}} is {{metres}} metres") type depth(bound lake: String, free metres: i32)\n'
LAKES = 'rel lake = {"Baikal", "Como", "Tahoe"}\n'
DEPTHS = {"Baikal": "1,642", "Como": 425, "Tahoe": 501}


def run_program(source, model, facts=None, **options):
    return neurodl.compile(source, model=model).run(facts, **options)


def get_probabilities(declaration, options, answer):
    """The probabilities of `f("a", ...)`, by its free columns."""
    variables = ", ".join(f"v{index}" for index in range(declaration.count(":")))
    source = f"""
        type Mood = CALM | CROSS
        @gpt("About {{{{x}}}}", {options}) type f(bound x: String, {declaration})
        rel out({variables}) = f("a", {variables})
    """
    return run_program(source, FakeModel({"a": answer}))["out"].probabilities()


def test_open_columns_give_one_certain_tuple():
    fake = FakeModel(DEPTHS)
    result = run_program(DEPTH + LAKES + "rel out(l, m) = lake(l) and depth(l, m)", fake)
    assert result["out"].probabilities() == {("Baikal", 1642): 1, ("Como", 425): 1, ("Tahoe", 501): 1}
    assert sorted(call.prompt for call in fake.calls)[0] == "The depth of Baikal is <metres> metres"


CHOICES = 'choices = ["x", "y", "z"]'
DISTRIBUTION = {"x": 0.2, "y": 0.5, "z": 0.3}
DAY = datetime.datetime(2031, 4, 5, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    ("declaration", "options", "answer", "expected"),
    [
        ("a: String, b: f32, c: DateTime", "", ("s", 0.5, DAY), {("s", 0.5, DAY): 1}),
        ("a: u8, b: i128", "", {"b": 2**100, "a": 7}, {(7, 2**100): 1}),
        ("a: String", CHOICES, DISTRIBUTION, {("x",): 0.2, ("y",): 0.5, ("z",): 0.3}),
        ("a: String", CHOICES, "z", {("z",): 1}),
        ("a: String", f"{CHOICES}, decide = true", DISTRIBUTION, {("y",): 1}),
        ("a: String", f"{CHOICES}, top = 2", DISTRIBUTION, {("y",): 0.5, ("z",): 0.3}),
        ("a: String", f"{CHOICES}, optional = true", {"x": 0.25, None: 0.75}, {("x",): 0.25}),
        ("a: String", f"{CHOICES}, optional = true, decide = true", {"x": 0.25, None: 0.75}, {}),
        ("a: i32", "choices = [1, 10]", {1: 0.25, 10: 0.75}, {(1,): 0.25, (10,): 0.75}),
        ("a: bool", "", 0.75, {(True,): 0.75, (False,): 0.25}),
        ("a: Mood", "", {"CALM": 0.1, "CROSS": 0.9}, {(0,): 0.1, (1,): 0.9}),
        ("a: i32", "top = 2", {4: 0.5, 5: 0.1, 6: 0.2}, {(4,): 0.5, (6,): 0.2}),
        ("a: i32", "samples = 4", {4: 0.75, 5: 0.25}, {(4,): 0.75, (5,): 0.25}),
        ("a: i32", "samples = 4, decide = true", {4: 0.75, 5: 0.25}, {(4,): 1}),
        ("a: i32", "many = true", [3, 1, 3], {(1,): 1, (3,): 1}),
        ("a: i32", "many = true", [], {}),
        ("a: i32", "optional = true", None, {}),
        ("a: i32", "cot = true", 9, {(9,): 1}),
        ("", "", 0.3, {(): 0.3}),
        ("", "", False, {}),
        ("", "", 1, {(): 1}),
        ("", "", np.float32(0.25), {(): 0.25}),
        ("", "decide = true", 0.6, {(): 1}),
        ("", "decide = true", 0.5, {}),
        ("", "samples = 4", 0.75, {(): 0.75}),
    ],
)
def test_each_answer_type(declaration, options, answer, expected):
    assert get_probabilities(declaration, options, answer) == approx(expected)


def test_choices_are_exclusive_and_shared_between_predicates():
    source = f"""
        @gpt("Sort {{{{t}}}}", {CHOICES}) type f(bound t: String, free l: String)
        @llm("Sort {{{{text}}}}", {CHOICES}, top = 2) type g(bound text: String, free l: String)
        rel any() = f("a", _)
        rel same() = f("a", "z") and g("a", "z")
        rel clash() = f("a", "x") and g("a", "y")
    """
    fake = FakeModel({"a": DISTRIBUTION})
    result = run_program(source, fake)
    assert [result[name].probabilities() for name in ("any", "same", "clash")] == [
        approx({(): 1}),
        approx({(): 0.3}),
        {},
    ]
    assert len(fake.calls) == 1


@pytest.mark.parametrize(
    "rules",
    [
        'rel out(m) = depth(l, m) and lake(l) and l != "Como"',
        'rel out(m) = l != "Como" and lake(l) and depth(l, m) and depth(l, _)',
        'rel skip("Como")\nrel out(m) = lake(l) and depth(l, m) and not skip(l)',
        'rel all(l, m) = lake(l) and depth(l, m)\nrel out(m) = all(l, m) and l != "Como"',
        'rel all(l, m) = lake(l) and depth(l, m)\nrel out(m) = all("Baikal", m) or all("Tahoe", m)',
    ],
)
def test_filtered_and_duplicate_rows_cause_no_calls(rules):
    fake = FakeModel(DEPTHS)
    assert list(run_program(f"{DEPTH}{LAKES}{rules}\nquery out", fake, no_cache=True)["out"]) == [(501,), (1642,)]
    assert sorted(call.inputs for call in fake.calls) == [("Baikal",), ("Tahoe",)]


def test_warm_cache_causes_no_calls_and_is_keyed_by_fake_name():
    source = DEPTH + LAKES + "rel out(m) = lake(l) and depth(l, m)"
    fake = FakeModel(DEPTHS)
    cold, warm = run_program(source, fake), run_program(source, fake)
    assert (cold.stats.model_calls, warm.stats.model_calls, warm.stats.cache_hits) == (3, 0, 3)
    assert list(warm["out"]) == list(cold["out"])
    assert list(run_program(source, FakeModel(lambda lake: 1))["out"]) == [(1,)]
    run_program(source, FakeModel(DEPTHS, name="team"))
    assert list(run_program(source, FakeModel({}, name="team"))["out"]) == list(cold["out"])


@pytest.mark.parametrize(
    "change",
    [("i32", "i64"), ('metres")', 'metres", examples = [("Erie", 64)])'), ('metres")', 'metres", header = "Hi")')],
)
def test_changed_type_example_or_header_is_cache_miss(change):
    source, fake = DEPTH + 'rel out(m) = depth("Como", m)', FakeModel(DEPTHS)
    run_program(source, fake)
    run_program(source.replace(*change), fake)
    assert len(fake.calls) == 2


def test_recursion_negation_and_chained_models():
    source = """
        @gpt("{{river}} flows into {{next}}", optional = true) type flows(bound river: String, next: String)
        @gpt("Is {{water}} salty?") type salty(bound water: String)
        rel reached = {"Aare", "Reuss"}
        rel reached(b) = reached(a) and flows(a, b)
        rel fresh(w) = reached(w) and not salty(w)
    """
    flows = FakeModel({"Reuss": "Aare", "Aare": "Rhine", "Rhine": "North Sea"}, default=None)
    salty = FakeModel(lambda water: 0.9 if "Sea" in water else 0.0)
    freshwater = run_program(source, {"flows": flows, "salty": salty})["fresh"].probabilities()
    assert freshwater == approx({("Aare",): 1, ("Reuss",): 1, ("Rhine",): 1, ("North Sea",): 0.1})
    assert (len(flows.calls), len(salty.calls)) == (4, 4)


def test_bound_values_are_formatted_by_type_and_not_expanded():
    source = """
        type Mood = CALM | CROSS
        @gpt("{{a}}|{{b}}|{{c}}|{{d}}|{{y}}")
        type f(bound a: String, bound b: f64, bound c: Mood, y: i32, bound d: bool)
        rel out(y) = f("{{b}} {{y}} \\"{0}\\"", 2.5, CROSS, y, true)
    """
    fake = FakeModel(lambda prompt: 1)
    assert list(run_program(source, fake)["out"]) == [(1,)]
    assert fake.calls[0].prompt == '{{b}} {{y}} "{0}"|2.5|CROSS|true|<y>'


def test_failure_stops_run_unless_on_error_is_set(recwarn):
    fake = FakeModel({**DEPTHS, "Como": RuntimeError("refused")})
    rules = LAKES + "rel out(l) = lake(l) and depth(l, _)"
    with pytest.raises(neurodl.Error, match=r'"Como".*refused') as raised:
        run_program(DEPTH + rules, fake)
    assert raised.value.exit_status == 3
    result = run_program(DEPTH.replace('metres")', 'metres", on_error = "failed")') + rules, fake, quiet=False)
    assert "recorded in `failed`: 1" in str(recwarn.pop(neurodl.NeurodlWarning).message)
    assert list(result["out"]) == [("Baikal",), ("Tahoe",)]
    assert list(result["failed"]) == [("Como", "refused")]


def test_choices_from_a_relation():
    source = """
        @gpt("Sort {{t}}", choices = "label") type f(bound t: String, l: String)
        type label(String)
        rel out(l) = f("a", l)
    """
    fake = FakeModel({"a": {"x": 0.25, "y": 0.75}})
    assert run_program(source, fake, {"label": ["y", "x"]})["out"].probabilities() == {("x",): 0.25, ("y",): 0.75}
    assert list(run_program(source, fake, {"label": []})["out"]) == []
    assert len(fake.calls) == 1


def test_undecided_choices_under_unit_provenance_warn(recwarn):
    source = f'@gpt("{{{{t}}}}", {CHOICES}) type f(bound t: String, l: String)\nrel out(l) = f("a", l)'
    assert len(run_program(source, FakeModel({"a": DISTRIBUTION}), provenance="unit", quiet=False)["out"]) == 3
    assert "decide = true" in str(recwarn.pop(neurodl.NeurodlWarning).message)


def test_builtin_gpt_function_and_predicate():
    fake = FakeModel(lambda prompt: f" {prompt.upper()}\n")
    result = run_program('rel q = {"a", "b"}\nrel f($gpt(p)) = q(p)\nrel g(r) = q(p) and gpt(p, r)', fake)
    assert list(result["f"]) == list(result["g"]) == [("A",), ("B",)]
    assert len(fake.calls) == 2


def test_dry_run_counts_calls_of_unpickled_program():
    fake = FakeModel(DEPTHS)
    program = pickle.loads(pickle.dumps(neurodl.compile(DEPTH + LAKES + "rel out($gpt(l)) = lake(l)")))
    assert program.run(model=fake, dry_run=True).stats.model_calls == 3
    assert not fake.calls


def test_fake_model_answers_clip(tmp_path):
    from PIL import Image

    Image.new("RGB", (4, 4)).save(tmp_path / "tom.png")
    source = f"""
        @clip(["cat", "dog"]) type kind(bound img: Tensor, label: String)
        rel out(l) = kind($load_image("{tmp_path / "tom.png"}"), l)
    """
    fake = FakeModel({"tom.png": {"cat": 0.8, "dog": 0.2}})
    assert run_program(source, {"kind": fake})["out"].probabilities() == approx({("cat",): 0.8, ("dog",): 0.2})
