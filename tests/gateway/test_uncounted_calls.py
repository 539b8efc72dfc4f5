"""The report of a dry run on the calls that it cannot count."""

import pytest

import neurodl
from neurodl.gateway.uncounted_calls import describe_uncounted_calls
from neurodl.testing import FakeModel

MODELS = """
@gpt("After {{x}} comes {{y}}") type after(bound x: String, free y: String)
@gpt("{{x}} rhymes with {{y}}") type rhyme(bound x: String, free y: String)
rel word = {"one", "two"}
"""


@pytest.mark.parametrize(
    ("rules", "expected_blocked"),
    [
        ("rel a(y) = word(x) and after(x, y)  rel b(y) = word(x) and rhyme(x, y)", []),
        ("rel a(y) = word(x) and after(x, y)  rel b(z) = a(y) and rhyme(y, z)", ["rhyme"]),
        ("rel a(y) = word(x) and after(x, y)  rel b(z) = a(y) and rhyme(y, z)  query a", []),
        ("rel a(z) = word(x) and rhyme(y, z) and after(x, y)", ["rhyme"]),
        ("rel word(y) = word(x) and after(x, y)", ["after"]),
    ],
)
def test_a_dry_run_reports_calls_that_depend_on_answers(rules, expected_blocked):
    result = neurodl.compile(MODELS + rules, model=FakeModel({}), dry_run=True).run()
    lines = describe_uncounted_calls(result.job.plan, result.stats)
    assert [line.split("`")[1] for line in lines] == expected_blocked
    assert all("answers of `after`" in line for line in lines)


EMBEDDERS = """
@embed type $a(String) -> Tensor
@embed type $b(String) -> Tensor
@gpt("{{x}} matches") type matches(bound x: String)
rel left(i, i as String) = i in 0..20
rel right(i, (i + 100) as String) = i in 0..30
rel pair(s, t) = left(i, s) and right(i, t)
rel left_vector(s, $a(s)) = left(_, s)
rel right_vector(t, $b(t)) = right(_, t)
query out
"""


def compile_embedders(rule):
    embedder = FakeModel(lambda text: [1.0, float(text)])
    return neurodl.compile(EMBEDDERS + rule, model={"a": embedder, "b": embedder, None: FakeModel(lambda x: True)})


def get_call_counts(result):
    return {name: model.calls for name, model in result.stats.models.items()}


@pytest.mark.filterwarnings("error::neurodl.NeurodlWarning")
@pytest.mark.parametrize(
    "rule",
    [
        "rel out(i, j) = (_, j) := nearest<2>[j](x, y: left(i, s) and x == $a(s) and right(j, t) and y == $b(t))",
        "rel out(s, t) = (_, t) := nearest<1>[t](x, y: left_vector(s, x) and right_vector(t, y))",
        "rel out(s, $a(s), $b(t)) = pair(s, t)",
        "rel out(s, $dot($a(s), $b(t))) = pair(s, t)",
        "rel out = count(s, d: pair(s, t) and d == $dot($a(s), $b(t)))",
        "rel out(s) = pair(s, t) and x == $a(s) and y == $b(t) and soft_eq<Tensor>(x, y)",
        "rel out(s, t, $dot(x, y)) = left_vector(s, x) and right_vector(t, y)",
        "rel out(s, t, $dot(x, $b(t))) = left_vector(s, x) and right(_, t)",
        "rel out(s, x) = left_vector(s, x) and matches(s)",
    ],
)
def test_a_dry_run_counts_independent_embedders_in_full(rule):
    program = compile_embedders(rule)
    dry_run = program.run(dry_run=True)
    assert describe_uncounted_calls(dry_run.job.plan, dry_run.stats) == []
    result = program.run()
    assert get_call_counts(dry_run) == get_call_counts(result) and len(result.stats.models) == 2


@pytest.mark.parametrize(
    ("rule", "expected_blockers"),
    [
        (
            "rel out(s) = (_, t) := nearest<1>[t](x, y: left_vector(s, x) and right_vector(t, y)) and matches(t)",
            {"$a", "$b"},
        ),
        ("rel out(s) = left_vector(s, x) and matches($dim(x) as String)", {"$a"}),
        ("rel out(t) = left_vector(s, x) and left_vector(t, x) and matches(s + t)", {"$a"}),
    ],
)
def test_a_dry_run_reports_calls_that_depend_on_the_value_of_a_vector(rule, expected_blockers):
    program = compile_embedders(rule)
    dry_run = program.run(dry_run=True)
    *_, line = describe_uncounted_calls(dry_run.job.plan, dry_run.stats)
    name, *blockers = line.split("`")[1::2]
    assert (name, set(blockers)) == ("matches", expected_blockers) and "matches" not in dry_run.stats.models
    program.run()
    warm_run = program.run(dry_run=True)
    assert describe_uncounted_calls(warm_run.job.plan, warm_run.stats) == [] and warm_run.stats.model_calls == 0


def test_a_dry_run_reports_an_on_demand_relation_that_was_never_evaluated():
    rules = """
        rel next(x, y) = word(x) and after(x, y)  rel sound(x, z) = word(x) and rhyme(x, z)
        rel a(z) = next(_, y) and sound(y, z)  query a
    """
    result = neurodl.compile(MODELS + rules, model=FakeModel({}), dry_run=True).run()
    [line] = describe_uncounted_calls(result.job.plan, result.stats)
    assert line.split("`")[1::2] == ["rhyme", "after"]
