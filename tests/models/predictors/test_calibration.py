"""The option `calibration_data`, and the credible intervals that include its sampling error."""

import numpy as np
import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel

SOURCE = """
type item(id: i32, team: i32, text: String), checked(text: String, answer: bool)
@gpt("Is it good? {{text}}", calibration_data = "checked") type good(bound text: String)
rel liked(id) = item(id, _, text) and good(text)
rel total(n) = n := count(id: liked(id))
rel weight(n) = n := sum[id](team: item(id, team, _) and liked(id))
rel per_team(team, n) = n := count(id: item(id, team, _) and liked(id))
rel total_interval(m, l, u) = (m, l, u) := credible_interval<0.95>(n: total(n))
rel weight_interval(m, l, u) = (m, l, u) := credible_interval<0.95>(n: weight(n))
rel team_interval(team, m, l, u) = (m, l, u) := credible_interval<0.95>(n: per_team(team, n))
"""
PROGRAM = neurodl.compile(SOURCE, no_cache=True)
TOPICS = """
type checked(text: String, topic: String)
@gpt("{{text}} is about {{topic}}", choices = ["a", "b", "c"], calibration_data = "checked" OPTIONS)
type topic(bound text: String, free topic: String)
rel answer(c) = topic("new", c)
query answer
"""


def run_items(truth, scores, checked_ids, query, order=1):
    facts = {
        "item": [(index, index % 3, str(index)) for index in range(len(truth))][::order],
        "checked": [(str(index), bool(truth[index])) for index in checked_ids][::order],
    }
    return PROGRAM.run(facts, model=FakeModel(lambda text: float(scores[int(text)])), query=query)[query]


def run_topics(labels, answer, options=""):
    facts = {"checked": [(str(index), label) for index, label in enumerate(labels)]}
    program = neurodl.compile(TOPICS.replace(" OPTIONS", options))
    return program.run(facts, model=FakeModel({}, default=answer))["answer"].probabilities()


def test_overconfident_probabilities_match_the_observed_frequencies():
    truth = np.arange(200) % 10 < np.where(np.arange(200) < 100, 7, 1)
    probabilities = run_items(truth, np.where(np.arange(200) < 100, 0.999, 0.01), range(200), "liked").probabilities()
    assert (probabilities[0,], probabilities[199,]) == pytest.approx((0.7, 0.1), abs=0.02)


def test_a_choice_that_the_model_excludes_gets_its_probability():
    assert run_topics("a" * 30 + "b" * 60 + "c" * 10, "a") == pytest.approx(
        {("a",): 0.3, ("b",): 0.6, ("c",): 0.1}, abs=0.03
    )


@pytest.mark.parametrize("option", [", decide = true", ", top = 1"])
def test_decide_and_top_see_the_calibrated_probabilities(option):
    assert list(run_topics("a" * 5 + "b" * 25, {"a": 0.9, "b": 0.1}, option)) == [("b",)]


@pytest.mark.parametrize(("row_count", "lower", "upper"), [(1, 0.4, 0.8), (40, 0.9, 0.99)])
def test_rows_of_one_class_yield_no_certainty(row_count, lower, upper):
    assert lower < run_topics("a" * row_count, {"a": 0.999, "b": 0.001})["a",] < upper


def test_no_rows_leave_the_probabilities_unchanged_and_the_interval_wide():
    with pytest.warns(neurodl.NeurodlWarning, match="not calibrated"):
        assert run_topics("", {"a": 0.75, "b": 0.25}) == {("a",): 0.75, ("b",): 0.25}
    [(_, lower, upper)] = run_items(np.ones(100), np.full(100, 0.7), [], "total_interval")
    assert lower < 20 and upper > 95


@pytest.mark.parametrize(
    ("rows", "message"), [([("x", "z")], "not among the choices"), ([("x", "a"), ("x", "b")], "two answers")]
)
def test_invalid_rows_are_errors(rows, message):
    with pytest.raises(neurodl.DataError, match=f"`calibration_data` in `checked`.*{message}"):
        neurodl.compile(TOPICS.replace(" OPTIONS", "")).run({"checked": rows}, model=FakeModel({}, default="a"))


def test_an_open_column_is_rejected():
    with pytest.raises(neurodl.CompileError, match="needs a closed column"):
        neurodl.compile(TOPICS.replace(" OPTIONS", "").replace('choices = ["a", "b", "c"], ', ""))


def test_the_examples_of_a_classifier_are_excluded_from_its_calibration():
    source = """type known(f64, bool)
        @classify(examples = "known" OPTIONS) type is_large(bound size: f64)
        rel large() = is_large(20.2)"""
    facts = {"known": [(float(size), size + size * 7 % 11 > 25) for size in range(40)]}
    expected = neurodl.compile(source.replace("OPTIONS", "")).run(facts)["large"].probabilities()
    program = neurodl.compile(source.replace("OPTIONS", ', calibration_data = "known"'))
    with pytest.warns(neurodl.NeurodlWarning, match="usable rows in `known` is 0"):
        assert program.run(facts)["large"].probabilities() == expected


def test_images_are_calibrated():
    images = [Image.new("RGB", (2, 2), (index, 0, 0)) for index in range(21)]
    program = neurodl.compile("""type photo(img: Tensor), checked(img: Tensor, label: String)
        @clip(["cat", "dog"], calibration_data = "checked") type animal(bound img: Tensor, label: String)
        rel seen(label) = photo(img) and animal(img, label) query seen""")
    facts = {"photo": images[:1], "checked": [(image, "dog") for image in images[1:]]}
    result = program.run(facts, model=FakeModel({}, default={"cat": 0.8, "dog": 0.2}))
    assert result["seen"].probabilities()["dog",] > 0.85


def test_the_interval_of_a_biased_model_covers_the_truth_and_is_narrower_than_the_sample_alone():
    from scipy.stats import binom, chi2, norm

    seed_count, results = 20, []
    for generator in map(np.random.default_rng, range(seed_count)):
        truth = generator.random(300) < 0.4
        scores = np.where(truth | (generator.random(300) < 0.2), 0.98, 0.05)
        [interval] = run_items(truth, scores, generator.choice(300, 40, replace=False), "total_interval")
        results.append((truth.sum(), *interval))
    totals, means, lowers, uppers = np.array(results).T
    # A correct 95% interval fails each test with a probability of at most 1%. The second has more power: it rejects
    # an interval of half the correct width with a probability of 98%.
    assert ((lowers <= totals) & (totals <= uppers)).sum() >= binom.ppf(0.01, seed_count, 0.95)
    z_scores = (totals - means) / (uppers - lowers) * 2 * norm.ppf(0.975)
    assert z_scores @ z_scores < chi2.ppf(0.99, seed_count)
    assert np.mean(uppers - lowers) / 300 < 0.85 * 2 * norm.ppf(0.975) * np.sqrt(0.24 / 40)


def test_the_intervals_of_groups_and_sums_follow_a_bias_that_differs_by_group():
    # The model is equally sure of all rows, but is right for team 0 and mostly wrong for team 2.
    teams, generator = np.arange(300) % 3, np.random.default_rng(0)
    truth = generator.random(300) < np.array([0.95, 0.5, 0.15])[teams]
    for team, _, lower, upper in run_items(truth, np.full(300, 0.9), range(60), "team_interval"):
        assert lower <= truth[teams == team].sum() <= upper < lower + 50
    [(_, lower, upper)] = run_items(truth, np.full(300, 0.9), range(60), "weight_interval")
    assert lower <= teams @ truth <= upper


def test_the_interval_is_exact_when_every_row_is_checked():
    assert list(run_items(np.arange(30) < 12, np.full(30, 0.8), range(30), "total_interval")) == [(12, 12, 12)]


def test_the_interval_does_not_depend_on_the_order_of_rows():
    truth, scores = np.arange(90) % 2 == 0, np.linspace(0.1, 0.9, 90).round(1)
    forward, backward = (list(run_items(truth, scores, range(25), "team_interval", order)) for order in (1, -1))
    assert forward == backward


def run_single_item(source, query, **options):
    facts = {"item": [(1, 1, "x")], "checked": [(str(index), True) for index in range(20)]}
    return neurodl.compile(source).run(facts, model=FakeModel({}, default=0.9), query=query, **options)


@pytest.mark.parametrize(
    "source",
    [
        SOURCE.replace('"checked")', '"checked", decide = true)'),
        SOURCE.replace('"checked")', '"checked", decide = true)') + "rel 0.5::liked(7)",
        SOURCE.replace("count(id: liked(id))", "count!(id: liked(id))"),
        SOURCE.replace("count(id: liked(id))", "count(id: score(id, p) and p > 0.5)")
        + "rel score(id, p) = (p, id) := probability(id: liked(id))",
    ],
    ids=["decide", "decide_with_uncertain_fact", "forced_count", "threshold"],
)
def test_an_interval_that_would_omit_the_model_error_is_rejected(source):
    with pytest.raises(neurodl.UsageError, match="cannot include the error of `good`"):
        run_single_item(source, "total_interval")


@pytest.mark.parametrize("option", [", top = 1", ", optional = true"])
def test_an_interval_over_truncated_distributions_is_rejected(option):
    source = (
        TOPICS.replace(" OPTIONS", option)
        + """rel total(n) = n := count(c: answer(c))
        rel interval(m) = (m, _, _) := credible_interval(n: total(n))"""
    )
    facts = {"checked": [(str(index), "a") for index in range(20)]}
    with pytest.raises(neurodl.UsageError, match="cannot include the error of `topic`"):
        neurodl.compile(source).run(facts, model=FakeModel({}, default="a"), query="interval")


def test_a_changed_interval_has_causes():
    facts = {"item": [(1, 1, "x"), (2, 1, "y")], "checked": [(str(index), True) for index in range(20)]}
    options = {"model": FakeModel({}, default=0.9), "query": "total_interval"}
    diff = neurodl.diff_runs(PROGRAM, facts=facts, old_facts={"item": facts["item"][:1]}, **options)
    [change] = diff["total_interval"].inserted
    assert 'inserted fact item(2, 1, "y")' in [cause.text for cause in change.causes]


@pytest.mark.parametrize("provenance", ["unit", "sample"])
def test_only_an_interval_that_depends_on_calibration_data_needs_the_exact_provenance(provenance):
    with pytest.raises(neurodl.UsageError, match="needs the provenance exact"):
        run_single_item(SOURCE, "total_interval", provenance=provenance)
    source = SOURCE + "rel unrelated(m) = (m, _, _) := credible_interval(id: item(id, _, _))"
    assert list(run_single_item(source, ["liked", "unrelated"], provenance=provenance)["unrelated"]) == [(1,)]


def test_an_underconfident_model_is_not_shrunk_towards_its_raw_scores():
    truth = np.arange(200) % 100 < np.where(np.arange(200) < 100, 98, 2)
    probabilities = run_items(truth, np.where(np.arange(200) < 100, 0.6, 0.4), range(200), "liked").probabilities()
    assert (probabilities[0,], probabilities[199,]) == pytest.approx((0.98, 0.02), abs=0.02)
