"""`neurodl.review_answers`: its ranking, and its page in Chromium."""

import numpy as np
import pytest
from PIL import Image

import neurodl
from neurodl.testing import FakeModel
from tests.io.write import test_browser

browser = test_browser.browser

PRELUDE = """
type item(id: i32, team: i32, amount: i32, text: String), fixes(message: String, is_good: bool)
@gpt("Is it good? {{text}}", overrides = "fixes") type good(bound text: String)
rel liked(id, team, amount) = item(id, team, amount, text) and good(text)
"""


def review_items(rules, items, limit=100, prelude=PRELUDE, fixes=(), **options):
    """`items` has (team, amount, probability). Return the ids and their influences, in the order of the review."""
    facts = {"item": [(index, *item[:2], str(index)) for index, item in enumerate(items)], "fixes": list(fixes)}
    model = FakeModel(lambda text: items[int(text)][2])
    review = neurodl.review_answers(
        neurodl.compile(prelude + rules), facts, limit=limit, model=model, query="out", **options
    )
    return {int(item.inputs[0]): item.influence for item in review}


@pytest.mark.parametrize(
    "rules",
    [
        "rel out(n) = n := sum[id](amount: liked(id, _, amount))",
        "rel out(n * 0.5) = n := weighted_sum![id](x: liked(id, _, amount) and x == amount as f64)",
        "rel total(n) = n := sum[id](a: liked(id, _, a)) rel out(l) = (_, l, _) := credible_interval(n: total(n))",
    ],
)
def test_the_influence_on_a_sum_is_the_variance_of_each_term(rules):
    variances = np.array([0.25, 100**2 * 0.09, 10**2 * 0.21])
    influences = review_items(rules, [(0, 1, 0.5), (0, 100, 0.9), (0, 10, 0.3)])
    assert list(influences) == [1, 2, 0]
    assert [influences[index] for index in range(3)] == pytest.approx(variances / variances.sum())


def test_the_influence_on_a_formula_is_the_expected_squared_change():
    influences = review_items(
        "rel some() = liked(id, _, _) and id < 2 rel out() = some() and not liked(2, _, _)",
        [(0, 0, 0.5), (0, 0, 0.8), (0, 0, 0.1)],
    )
    variances = np.array([0.25 * (0.2 * 0.9) ** 2, 0.16 * (0.5 * 0.9) ** 2, 0.09 * 0.9**2])
    assert [influences[index] for index in range(3)] == pytest.approx(variances / variances.sum())


def test_answers_that_decide_a_ranking_precede_more_uncertain_ones_that_do_not():
    items = [(team, 0, 0.9) for team in (0, 1) for _ in range(12)] + [(2, 0, 0.5)] * 3
    rules = "rel likes(team, n) = n := count(id: liked(id, team, _)) rel out(t) = t := argmax[t](n: likes(t, n))"
    assert set(review_items(rules, items, limit=24)) == set(range(24))


SHARE_RULES = """rel size(team, n) = n := count(id: item(id, team, _, _))
    rel likes(team, n) = n := count(id: liked(id, team, _))
    rel out(team, n as f64 / m as f64) = likes(team, n) and size(team, m)"""


def test_the_selection_is_balanced_among_groups_of_similar_influence():
    items = [(team, 0, 0.5) for team, size in enumerate((16, 20, 24)) for _ in range(size)]
    teams = [items[index][0] for index in review_items(SHARE_RULES, items, limit=15)]
    assert np.bincount(teams).tolist() == [4, 5, 6]


def test_a_group_of_much_greater_influence_precedes_the_others():
    items = [(0, 0, 0.5)] * 4 + [(1, 0, 0.5)] * 20
    assert set(review_items(SHARE_RULES, items, limit=4)) == set(range(4))


def test_influence_passes_through_a_cycle():
    rules = """rel link(id, id + 1) = liked(id, _, _) rel link(b, a) = link(a, b)
        rel reach(0) rel reach(b) = reach(a) and link(a, b) rel out() = reach(2)"""
    influences = review_items(rules, [(0, 0, 0.9), (0, 0, 0.6), (0, 0, 0.5)])
    assert list(influences)[:2] == [1, 0] and influences[0] > 0.05


def test_decided_answers_are_ranked_by_uncertainty_and_overridden_ones_are_skipped():
    prelude, items = PRELUDE.replace('"fixes")', '"fixes", decide = true)'), [(0, 0, p) for p in (0.9, 0.01, 0.4, 0.5)]
    assert list(review_items("rel out(id) = liked(id, _, _)", items, 3, prelude, [("3", True)])) == [2, 0, 1]


def test_a_decided_answer_below_one_half_is_shown():
    program = neurodl.compile("""
        @gpt("{{text}} is about {{topic}}", choices = ["a", "b", "c"], decide = true)
        type topic(bound text: String, free topic: String)
        rel out(c) = topic("x", c)""")
    [item] = neurodl.review_answers(program, model=FakeModel({"x": {"a": 0.25, "b": 0.4, "c": 0.35}}))
    assert (item.answer, item.probability) == (("b",), pytest.approx(0.4))


def test_a_random_sample_depends_on_the_seed_and_not_on_the_probabilities():
    def draw_sample(probabilities, **options):
        items = [(0, 0, probability) for probability in probabilities]
        return list(review_items("rel out(id) = liked(id, _, _)", items, 10, random=True, **options))

    probabilities = np.linspace(0.01, 0.99, 50).tolist()
    assert draw_sample(probabilities) == draw_sample(probabilities[::-1]) != draw_sample(probabilities, seed=1)


def export_with_keys(browser, review, directory, keys):
    """Press `keys` on the page of `review`, export, and return the path of the download."""
    review.save(directory / "review.html")
    browser.call_method("Page.setDownloadBehavior", behavior="allow", downloadPath=str(directory))
    browser.open_page(directory / "review.html")
    for key in [*keys, "e"]:
        browser.call_method("Input.dispatchKeyEvent", type="keyDown", key=key, **{"text": key} if len(key) == 1 else {})
    while "completed" not in [event["state"] for event in browser.get_events("Page.downloadProgress")]:
        browser.receive_message()
    assert not browser.get_events("Runtime.exceptionThrown", "Log.entryAdded")
    [path] = directory.glob("*.csv")
    return path


@test_browser.pytestmark
def test_the_page_exports_corrections_that_overrides_reads(browser, tmp_path):
    texts = ['=1+1, "q"\r\n</p><script>document.title = 1</script>', "é" * 3000, "skipped", "' undone"]
    facts = {"item": [(index, 0, 0, text) for index, text in enumerate(texts)], "fixes": []}
    program = neurodl.compile(PRELUDE + "rel out(id) = liked(id, _, _) query out")
    model = FakeModel(dict(zip(texts, (0.6, 0.7, 0.8, 0.9), strict=True)))
    path = export_with_keys(
        browser, neurodl.review_answers(program, facts, model=model), tmp_path, ["n", "Enter", *"jnu"]
    )
    assert browser.evaluate_script("[document.title, document.scripts.length]") == ["Review", 1]
    assert texts[1] in browser.map_elements("section p")[1] and "\"'=1+1" in path.read_text("utf-8")
    result = program.run(facts | {"fixes": path}, model=model)
    assert result["out"].probabilities() == {(1,): 1, (2,): 0.8, (3,): 0.9}


@test_browser.pytestmark
def test_the_page_shows_thumbnails_and_exports_their_paths(browser, tmp_path):
    Image.new("RGB", (90, 60), "teal").save(image_path := tmp_path / "a.png")
    program = neurodl.compile("""type photo(img: Tensor), fixes(img: Tensor, label: String)
        @clip(["cat", "dog"], overrides = "fixes") type animal(bound img: Tensor, label: String)
        rel seen(label) = photo(img) and animal(img, label) query seen""")
    facts, model = {"photo": [image_path], "fixes": []}, FakeModel({}, default={"cat": 0.8, "dog": 0.2})
    path = export_with_keys(browser, neurodl.review_answers(program, facts, model=model), tmp_path, "2")
    assert browser.map_elements("img", "e.decode().then(() => e.naturalWidth)") == [90]
    assert program.run(facts | {"fixes": path}, model=model)["seen"].probabilities() == {("dog",): 1}
