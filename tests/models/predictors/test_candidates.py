"""The option `max_candidates`."""

import random

import numpy as np
import pytest

import neurodl
from neurodl.lexical import TfidfVectorizer, blocking
from neurodl.testing import FakeModel

LEFT = ["adobe photoshop cs3", "microsoft office 2007", "norton antivirus", "sofa"]
RIGHT = ["photoshop cs3 by adobe", "ms office 2007", "norton anti-virus", "couch", "photoshop elements"]
MATCHES = set(zip(LEFT, RIGHT, strict=False))
JOIN = "rel out(a, b) = left(a) and right(b) and same(a, b)"


def embed_text(text):
    return [1.0, 0.0] if text in ("sofa", "couch") else [0.0, 1.0]


def run_join(rules=JOIN, options=", decide = true", columns="", left=LEFT, right=RIGHT, **keywords):
    source = f"""
        @gpt("Are {{{{a}}}} and {{{{b}}}} the same?", max_candidates = 1{options})
        type same(bound a: String, bound b: String{columns})
        type left(String), right(String)
        {rules}
    """
    model = FakeModel(lambda a, b: 0.9 if (a, b) in MATCHES else 0.2)
    program = neurodl.compile(source, model={"same": model, "same.encoder": FakeModel(embed_text)})
    return program.run({"left": left, "right": right}, **keywords), {call.inputs for call in model.calls}


def test_only_lexical_and_semantic_neighbours_are_sent():
    result, sent_pairs = run_join()
    assert set(result["out"]) == MATCHES
    assert sent_pairs == MATCHES | {(LEFT[0], "photoshop elements")}


def test_other_pairs_are_certainly_false():
    result, sent_pairs = run_join("rel out(a, b) = left(a) and right(b) and not same(a, b)", options="")
    expected = {(a, b): 0.8 if (a, b) in sent_pairs else 1 for a in LEFT for b in RIGHT} | dict.fromkeys(MATCHES, 0.1)
    assert result["out"].probabilities() == pytest.approx(expected)


@pytest.mark.parametrize("options", ["", ", decide = true"])
def test_free_verdict_of_other_pairs_is_false(options):
    rules = "rel out(a, b) = left(a) and right(b) and same(a, b, false)"
    result, sent_pairs = run_join(rules, options, ", answer: bool")
    assert len(sent_pairs) == 5
    assert result["out"].probabilities()["sofa", "ms office 2007"] == 1


def test_overrides_win_and_do_not_change_the_candidates():
    fixes = 'rel fixes = {("sofa", "ms office 2007", true), ("sofa", "couch", false)}'
    result, sent_pairs = run_join(f"{JOIN} {fixes}", ', decide = true, overrides = "fixes"')
    assert set(result["out"]) == MATCHES - {("sofa", "couch")} | {("sofa", "ms office 2007")}
    assert sent_pairs == run_join()[1] - {("sofa", "couch")}


def test_ties_do_not_depend_on_row_order():
    left, right = list("abcd"), list("wxyz")
    sent_pairs = run_join(left=left, right=right)[1]
    assert len(sent_pairs) == 7
    assert run_join(left=left[::-1], right=right[::-1])[1] == sent_pairs


def test_candidates_are_among_the_pairs_that_reach_the_predicate():
    assert (LEFT[0], "photoshop elements") in run_join(f'{JOIN} and b != "{RIGHT[0]}"')[1]
    assert len(run_join(left=LEFT[:1])[1]) == len(RIGHT)


def test_dry_run_counts_only_candidates():
    result, sent_pairs = run_join(left=LEFT[:3], right=RIGHT[:3], dry_run=True)
    assert not sent_pairs
    assert result.stats.models["same"].calls == 3


@pytest.mark.parametrize(
    ("prompt", "columns", "count", "message"),
    [
        ("{{a}}", "bound a: String", 1, "exactly two bound columns"),
        ("{{a}} {{b}}", "bound a: String, bound b: i32", 1, "both texts"),
        ("{{a}} {{b}} {{c}}", "bound a: String, bound b: String, c: String", 1, "yes/no predicate"),
        ("{{a}} {{b}}", "bound a: String, bound b: String", 0, "max_candidates"),
    ],
)
def test_invalid_declaration_is_a_compile_error(prompt, columns, count, message):
    with pytest.raises(neurodl.Error, match=message):
        neurodl.compile(f'@gpt("{prompt}", max_candidates = {count}) type same({columns})')


@pytest.mark.parametrize("seed", range(10))
def test_nearest_pairs_equal_a_naive_ranking(seed, monkeypatch):
    monkeypatch.setattr(blocking, "BLOCK_SIZE", 100)
    generator, k = random.Random(seed), seed % 3 + 1
    texts = sorted({"".join(generator.choices("abc ", k=6)) for _ in range(30)})
    ids = range(len(texts))
    pairs = sorted({(a, generator.choice(ids)) for a in ids for _ in range(seed + 1)})
    embeddings = np.eye(3)[generator.choices(range(3), k=len(texts))] * generator.choices([-1, 1], k=3)
    vectors = TfidfVectorizer.fit_transform(texts)[1].toarray()
    scores = (2 * vectors @ vectors.T + embeddings @ embeddings.T).round(7)
    neighbours = [{sum(pair) - a for pair in pairs if a in pair} for a in ids]
    nearest = [sorted(neighbours[a], key=lambda b: (-scores[a, b], b))[:k] for a in ids]
    mask = blocking.PairGraph(texts, *np.array(pairs).T).mark_nearest_pairs(embeddings, k, lambda name: None)
    assert mask.tolist() == [b in nearest[a] or a in nearest[b] for a, b in pairs]


def test_why_and_stats_mark_the_other_pairs():
    result = run_join()[0]
    assert result.stats.model_calls == 5
    assert result.stats.models["same"].approximated == 15
    assert result.why('out("sofa", "couch")').holds
    assert "not a candidate" in str(result.why('out("sofa", "ms office 2007")'))


def test_candidates_do_not_depend_on_rule_order_or_queries():
    rules = [JOIN, 'rel other(b) = right(b) and not same("sofa", b)', 'rel first(b) = out("norton antivirus", b)']
    expected_pairs = run_join()[1]
    for ordered_rules in (rules, rules[::-1]):
        for name, row_count in {"out": 4, "other": 4, "first": 1}.items():
            result, sent_pairs = run_join(f"{' '.join(ordered_rules)} query {name}")
            assert (len(result[name]), sent_pairs) == (row_count, expected_pairs)


def test_uncertain_rows_reach_the_predicate_and_keep_their_probability():
    rules = f'rel 0.5::sold("sofa") {JOIN} and not sold(a) query out'
    probabilities = run_join(rules, options="")[0]["out"].probabilities()
    assert probabilities["sofa", "couch"] == pytest.approx(0.45)


def test_recursion_ranks_the_pairs_of_each_round():
    rules = 'rel out("sofa") rel out(b) = out(a) and right(b) and same(a, b)'
    result = run_join(rules)[0]
    assert set(result["out"]) == {("sofa",), ("couch",)}
    assert result.why('out("couch")').holds
