"""`sort_by`: its order, its number of comparisons, and its independence of the row order."""

import math
import random

import pytest

import neurodl
from neurodl.testing import FakeModel

HEADER = """
    type joke(topic: String, id: i32, score: i32)
    @gpt("Is {{a}} funnier than {{b}}?") type funnier(bound a: i32, bound b: i32)
"""
JOKES = [("ab"[index % 2], index, score) for index, score in enumerate(random.Random(0).sample(range(1000), 100))]


def run_sort(parameters, jokes=JOKES, compare=lambda a, b: 0.9 if a > b else 0.2, topic="_", **options):
    rule = f"rel out(p, i, s) = (p, i, s) := sort_by<{parameters}>[i](s: joke({topic}, i, s)) query out"
    rule = rule.replace("out(p", "out(t, p") if topic == "t" else rule
    return neurodl.compile(HEADER + rule, model=FakeModel(compare), quiet=True).run({"joke": jokes}, **options)


def rank_jokes(jokes):
    ordered = sorted(jokes, key=lambda joke: (-joke[2], joke[1]))
    return [(position, index, score) for position, (_, index, score) in enumerate(ordered)]


@pytest.mark.parametrize(("count", "k"), [(0, 3), (1, 1), (2, 5), (7, 0), (7, 7), (100, 1), (100, 5)])
def test_finds_the_first_k_in_few_comparisons(count, k):
    result = run_sort(f'{k}, comparator = "funnier"', JOKES[:count])
    assert list(result["out"]) == rank_jokes(JOKES[:count])[:k]
    assert result.stats.model_calls <= (count + (k - 1) * math.log2(count) if count and k else 0)


def test_sorts_each_group_and_keeps_equal_values_together():
    jokes = [(topic, index, score % 7) for topic, index, score in JOKES[:30]]
    expected = [(topic, *row) for topic in "ab" for row in rank_jokes([joke for joke in jokes if joke[0] == topic])]
    assert list(run_sort('comparator = "funnier"', jokes, topic="t")["out"]) == expected


@pytest.mark.parametrize("compare", [lambda a, b: True, lambda a, b: (a - b) % 3 == 1], ids=["biased", "cyclic"])
def test_inconsistent_answers_do_not_depend_on_the_row_order(compare):
    results = [run_sort('4, comparator = "funnier"', jokes, compare)["out"] for jokes in (JOKES, JOKES[::-1])]
    assert list(results[0]) == list(results[1]) and len({index for _, index, _ in results[0]}) == 4


def test_dry_run_bounds_the_comparisons():
    stats = run_sort('5, comparator = "funnier"', dry_run=True).stats
    assert stats.model_calls - stats.optional_calls == 99
    assert 99 < run_sort('5, comparator = "funnier"').stats.model_calls <= stats.model_calls == 99 + 4 * 6


def test_why_repeats_no_comparison():
    model = FakeModel(lambda a, b: a > b)
    source = HEADER + 'rel out = sort_by<1, comparator = "funnier">(s: joke(_, _, s))'
    result = neurodl.compile(source, model={"funnier": model}).run({"joke": JOKES})
    assert result.why("out(0, _)").holds and len(model.calls) == 99


@pytest.mark.parametrize(
    ("aggregation", "message"),
    [
        ("sort_by<2>(s: joke(_, _, s))", "needs the parameter `comparator`"),
        ('sort_by<2, comparator = "funier">(s: joke(_, _, s))', "did you mean `funnier`"),
        ('sort_by<2, comparator = "joke">(s: joke(_, _, s))', "needs a foreign predicate"),
        ('sort_by<2, comparator = "gpt">(t: joke(t, _, _))', "two bound columns"),
        ('sort_by<2, comparator = "funnier">(t: joke(t, _, _))', "column 1 of `funnier`"),
    ],
)
def test_invalid_comparator(aggregation, message):
    with pytest.raises(neurodl.CompileError, match=message):
        neurodl.compile(f"{HEADER} rel out = {aggregation}")


def test_comparator_in_a_module_is_that_of_the_module(tmp_path):
    rule = 'rel out(p, i, s) = (p, i, s) := sort_by<2, comparator = "{}">[i](s: {}(_, i, s))'
    (tmp_path / "jokes.ndl").write_text(HEADER + rule.format("funnier", "joke"))
    source = f"""
        import "{(tmp_path / "jokes.ndl").as_posix()}" as m
        @gpt("Is {{{{a}}}} worse than {{{{b}}}}?") type funnier(bound a: i32, bound b: i32)
        {rule.format("m.funnier", "m.joke")}
        query out query m.out
    """
    result = neurodl.compile(source, model={"m.funnier": FakeModel(lambda a, b: a > b)}, quiet=True).run(
        {"m.joke": JOKES[:9]}
    )
    assert list(result["m.out"]) == list(result["out"]) == rank_jokes(JOKES[:9])[:2]
