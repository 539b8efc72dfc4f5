"""Early stopping makes few model calls, and gives the results of an evaluation that makes all of them."""

import random

import pytest
from msgspec.structs import force_setattr

import neurodl
from neurodl.cli.dispatch import execute_command
from neurodl.testing import FakeModel

FILM_COUNT, REVIEW_COUNT = 4, 400
DECLARATIONS = """
    type review(film: String, id: i32, day: i32, text: String)
    @gpt("Is it positive? {{text}}", decide = true) type positive(bound text: String)
    @gpt("Is it positive? {{text}}") type maybe_positive(bound text: String)
    @gpt("Is it long? {{text}}", decide = true) type long(bound text: String)
    @gpt("Mood of {{text}}: {{mood}}") type mood(bound text: String, free mood: String)
    rel film(f) = review(f, _, _, _)
    rel hit(f, i, d) = review(f, i, d, t) and positive(t)
    rel label(f, i, m) = review(f, i, _, t) and mood(t, m)
"""
REVIEWS = [(f"film {index % FILM_COUNT}", index, index * 37 % 101, f"text {index}") for index in range(REVIEW_COUNT)]


def answer_prompt(prompt):
    index = int(prompt.partition("text ")[2].partition(":")[0].split()[0])
    is_positive = random.Random(index).random() < 0.4
    if prompt.startswith("Mood"):
        return "good" if is_positive else "bad"
    return index % 3 == 0 if "long" in prompt else is_positive


def run_program(rules, reviews=REVIEWS, answers=answer_prompt, **options):
    model = FakeModel(answers)
    program = neurodl.compile(DECLARATIONS + rules, model=model, quiet=True, no_cache=True)
    return program.run({"review": reviews}, **options), model


PAIRS = "label(f, a, x) and label(f, b, y) and x != y and a < b"
CASES = {
    "rel out = exists(t: review(_, _, _, t) and positive(t))": 12,
    "rel out = exists(t: review(_, _, _, t) and maybe_positive(t))": 12,
    "rel out = forall(t: review(_, _, _, t) implies positive(t))": 12,
    "rel out() = hit(_, _, _)": 12,
    "rel unsure(i) = review(_, i, _, t) and maybe_positive(t) rel out() = unsure(_)": 12,
    "rel out(f) = hit(f, _, _)": 25,
    "rel out(f) = film(f) and not hit(f, _, _)": 25,
    "rel out(f) = review(f, _, _, t) and not positive(t)": 25,
    "rel out(f) = review(f, i, d, _) and not hit(f, i, d)": 25,
    "rel out(f) = review(f, _, _, t) and positive(t) and long(t)": 90,
    'rel out(f) = review(f, _, _, t) and $gpt("Mood of " + t) == "good"': 25,
    "rel out() = n := count(i: hit(_, i, _)) and n >= 5": 30,
    "rel out() = n := count(i: hit(_, i, _)) and 395 < n": 30,
    "rel out(f, n > 2) = n := count(i: hit(f, i, _) where f: film(f))": 60,
    "rel out(f) = n := count(i: hit(f, i, _)) and n < 99": 40,
    "const K = 4 rel out() = n := count(i: hit(_, i, _)) and n >= K + 1": 30,
    "rel quota(5) rel out() = n := count(i: hit(_, i, _)) and quota(m) and 2 * m - 1 < n": 45,
    'rel quota = {("film 0", 2), ("film 1", 4)} rel out(f) = n := count(i: hit(f, i, _)) and quota(f, m) and n > m': 60,
    "rel total = count(i: hit(_, i, _)) rel out() = not total(3)": 30,
    "rel out() = n := count(f: hit(f, _, _)) and n >= 2": 20,
    "rel out(f, d) = d := max(d: hit(f, _, d))": 30,
    "rel out(f, i, d) = (i, d) := min[i](d: review(f, i, d, t) and positive(t))": 30,
    "rel out(f, i) = d := max(d: hit(f, _, d)) and hit(f, i, d)": 30,
    "rel latest(f, d) = d := max(d: hit(f, _, d)) rel out(f, i) = hit(f, i, d) and latest(f, d)": 30,
    "rel out(t) = review(f, _, d, t) and positive(t) and d := max(e: hit(f, _, e))": 30,
    "rel five = any<5>(i: hit(_, i, _)) rel out(i) = review(_, i, _, t) and long(t) and five(i)": 35,
    "rel out(d / 50) = review(_, _, d, t) and positive(t)": 25,
    'rel out(f + "!", d > 50) = hit(f, _, d)': 50,
    "rel out(i + 1) = hit(_, i, _) query out limit 5": 30,
    "rel out = argmax[i](d: hit(_, i, d))": 16,
    'rel latest(f, d) = d := max(d: hit(f, _, d)) rel out(d) = latest("film 1", d)': 10,
    "rel out = any<5>(i: hit(_, i, _))": 30,
    "rel out = any<0>(i: hit(_, i, _))": 0,
    "rel out = any<5>(i, m: label(_, i, m))": 5,
    "rel out = any<2>(f: hit(f, _, _))": 16,
    "rel out(f, i) = i := any<2>(i: hit(f, i, _))": 45,
    f"rel pair(a, b) = {PAIRS} rel out = any<10>(a, b: pair(a, b))": 60,
    'rel out = any<10>(a, b: label(_, a, "good") and label(_, b, "bad"))': 45,
    "query hit limit 5": 30,
    "query label limit 5": 5,
    "query hit(_, _, 7) limit 1": 4,
    "query hit order by d desc limit 3": 20,
    "query hit order by f desc, d limit 3 query hit order by f desc, d limit 1": 20,
    "query hit limit 3 rel out() = hit(_, _, _)": 30,
    f"rel pair(f, a, b) = {PAIRS} query pair limit 10": 45,
    "rel out(i) = review(_, i, _, t) and positive(t) rel out(i) = review(_, i, _, _) and i >= 10": 10,
    "rel out(i) = hit(_, i, _) rel out(i) = review(_, i, _, _) and i >= 10": 10,
    "rel out(t) = review(_, _, _, t) and positive(t) rel out(t) = review(_, _, _, t) and long(t)": 666,
}


@pytest.mark.parametrize(("rules", "max_calls"), CASES.items())
def test_stops_early_with_the_same_result(rules, max_calls):
    rules += " query out" * ("query" not in rules or rules.endswith("hit(_, _, _)"))
    result, model = run_program(rules)
    assert str(result) == str(run_program(rules, no_early_stopping=True)[0])
    assert len(model.calls) <= max_calls
    shuffled_model = run_program(rules, random.Random(0).sample(REVIEWS, REVIEW_COUNT))[1]
    assert {call.prompt for call in shuffled_model.calls} == {call.prompt for call in model.calls}


@pytest.mark.parametrize("first_hit", [0, 1, 7, 60, 300])
def test_calls_are_within_half_of_a_sequential_search(first_hit):
    rules = "rel out() = hit(_, _, _) query out"
    order = [call.prompt for call in run_program(rules, answers=lambda prompt: False)[1].calls]
    result, model = run_program(rules, answers=lambda prompt: prompt == order[first_hit])
    assert list(result["out"]) == [()]
    assert len(model.calls) <= 1.5 * (first_hit + 1) + 1


def test_batch_count_is_logarithmic():
    program = neurodl.compile(DECLARATIONS + "rel out() = hit(_, _, _) query out", model=FakeModel({}, default=False))
    stats = program.run({"review": REVIEWS}).stats
    assert stats.model_calls == REVIEW_COUNT
    assert max(rule.rounds for rule in stats.rules.values()) <= 15


@pytest.mark.parametrize(
    ("rules", "options"),
    [
        ("rel out(f) = hit(f, _, _) rel n = count(i: hit(_, i, _)) query out query n", {}),
        ("rel out() = n := count(i: hit(_, i, _)) and m := count(f: film(f)) and n > m * 10 query out", {}),
        ("rel out(n) = n := count(i: hit(_, i, _)) and n > 3 query out", {}),
        ("rel out(f) = review(f, _, _, t) and maybe_positive(t) query out", {"answers": lambda prompt: 0.5}),
        ("rel out(f) = review(f, _, _, t) and maybe_positive(t) query out", {"provenance": "addmultprob"}),
        ("query hit order by probability limit 1", {}),
    ],
)
def test_makes_all_calls_that_affect_the_result(rules, options):
    result, model = run_program(rules, **options)
    assert len(model.calls) == REVIEW_COUNT
    assert str(result) == str(run_program(rules, no_early_stopping=True, **options)[0])


@pytest.mark.parametrize("options", [{}, {"min_probability": 0.8}, {"provenance": "mpe"}, {"provenance": "sample"}])
def test_limit_of_uncertain_rows(options):
    rules = "rel out(i) = review(_, i, _, t) and maybe_positive(t) query out limit 3"
    options = {"answers": lambda prompt: random.Random(prompt).random(), **options}
    result, model = run_program(rules, **options)
    assert len(result["out"]) == 3 and len(model.calls) < 40
    assert str(result) == str(run_program(rules, no_early_stopping=True, **options)[0])


def test_limit_and_any_select_the_same_rows_by_seed():
    rules = "rel out = any<5>(f, i, d: hit(f, i, d)) query out query hit limit 5"
    results = [run_program(rules, seed=seed)[0] for seed in (1, 2)]
    assert all(list(result["out"]) == list(result["hit"]) for result in results)
    assert list(results[0]["out"]) != list(results[1]["out"])


def test_order_by_a_nullable_column():
    source = """
        @gpt("Is it positive? {{text}}", decide = true) type positive(bound text: String)
        type review(id: i32, day: i32?, text: String), out(id: i32, day: i32?)
        rel out(i, d) = review(i, d, t) and positive(t)
        query out order by day limit 3
    """
    reviews = [(index, day + 1 if index % 2 else None, text) for _, index, day, text in REVIEWS]
    program = neurodl.compile(source, model=(model := FakeModel(answer_prompt)))
    rows = list(program.run({"review": reviews})["out"])
    assert len(model.calls) < 20
    assert rows == list(program.run({"review": reviews}, no_early_stopping=True)["out"])


def test_cache_changes_neither_the_result_nor_the_requests():
    model = FakeModel(answer_prompt)
    program = neurodl.compile(DECLARATIONS + "query hit limit 5", model=model)
    cold_result = program.run({"review": REVIEWS})
    assert str(program.run({"review": REVIEWS}, cached_only=True)) == str(cold_result)
    program.run({"review": REVIEWS}, no_early_stopping=True)
    warm_result = program.run({"review": REVIEWS})
    assert str(warm_result) == str(cold_result) and warm_result.stats.cache_hits == cold_result.stats.model_calls


def test_max_calls_allows_a_run_that_a_sequential_search_finishes():
    rules = "rel out() = hit(_, _, _) query out"
    prompts = [call.prompt for call in run_program(rules, answers=lambda prompt: False)[1].calls]
    # A batch ends after 40 calls, and without a limit the next ends after 61.
    hits = set(prompts[40:])
    assert list(run_program(rules, answers=lambda prompt: prompt in hits, max_calls=41)[0]["out"]) == [()]
    with pytest.raises(neurodl.LimitError, match="--max-calls"):
        run_program(rules, answers=lambda prompt: prompt in hits, max_calls=40)


@pytest.mark.parametrize(
    ("rules", "expected_calls"),
    [
        ("query hit", "400"),
        ("query hit limit 5", "5 to 400"),
        ("rel out(f) = review(f, _, _, t) and not positive(t) query out", "4 to 400"),
    ],
)
def test_dry_run_prints_a_range(rules, expected_calls, tmp_path, capfd):
    (tmp_path / "program.ndl").write_text(f"{DECLARATIONS} {rules}")
    (tmp_path / "reviews.csv").write_text("".join(f"{','.join(map(str, row))}\n" for row in REVIEWS))
    arguments = ["run", str(tmp_path / "program.ndl"), "--input", f"review={tmp_path / 'reviews.csv'}", "--dry-run"]
    assert execute_command(arguments) == 0
    assert capfd.readouterr().out.splitlines()[-1].startswith(f"dry run: {expected_calls} model calls")


def test_plan_shows_the_stop_condition():
    plan = neurodl.compile(DECLARATIONS + "rel out(f, d) = d := max(d: hit(f, _, d)) query out", quiet=True).plan()
    assert "stop for each (f): once 1 certain row(s) precede the remaining inputs, in the order of d desc" in plan


@pytest.mark.parametrize(
    ("rules", "fact"),
    [
        ("rel out() = hit(_, _, _)", "out()"),
        ("rel out(f) = review(f, _, _, t) and positive(t)", 'out("film 1")'),
        ("rel out = exists(i: hit(_, i, _))", "out(true)"),
        ("rel out(f, d) = d := max(d: hit(f, _, d))", 'out("film 1", _)'),
        ("rel out = any<3>(i: hit(_, i, _))", "out(_)"),
    ],
)
def test_why_makes_few_further_calls(rules, fact):
    result, model = run_program(f"{rules} query out")
    call_count = len(model.calls)
    assert "positive(" in str(result.why(fact))
    assert len(model.calls) <= call_count + 8


def test_predicate_that_needs_all_inputs_gets_one_batch():
    program = neurodl.compile(DECLARATIONS + "query hit limit 1", model=FakeModel(answer_prompt))
    job = program.create_job({"review": REVIEWS})
    [rule] = [rule for rule in job.program.rules if rule.relation == "hit"]
    force_setattr(rule.body[-1].predicate, "needs_all_inputs", True)
    assert program.run({"review": REVIEWS}).stats.model_calls == REVIEW_COUNT


def test_queried_failures_do_not_depend_on_early_stopping():
    rules = """
        @gpt("Is it positive? {{text}}", decide = true, on_error = "failed") type risky(bound text: String)
        rel out() = review(_, _, _, t) and risky(t) query out query failed
    """
    result, _ = run_program(rules, answers=lambda prompt: "7" not in prompt or ValueError("refused"))
    assert len(result["failed"]) == sum("7" in text for *_, text in REVIEWS)


@pytest.mark.parametrize("stop_at_goal", [False, True])
@pytest.mark.parametrize(("target", "expected_rows", "max_calls"), [(3, [()], 150), (1000, [], 1200)])
def test_recursion_stops_at_its_goal(stop_at_goal, target, expected_rows, max_calls):
    source = f"""
        @gpt("Does {{{{a}}}} lead to {{{{b}}}}?", decide = true) type leads(bound a: i32, bound b: i32)
        rel edge(a, (a * 7 + step) % 300) = a in 0..300 and step in 1..5
        rel reach(0)
        rel reach(b) = reach(a) and edge(a, b) and leads(a, b)
        @goal rel found() = reach({target})
        query found
    """
    result = neurodl.compile(source, model=FakeModel(lambda a, b: (a + b) % 5 > 0)).run(stop_at_goal=stop_at_goal)
    assert list(result["found"]) == expected_rows
    assert result.stats.model_calls <= max_calls


def test_cross_product_with_an_empty_side_tries_no_pair():
    rules = 'rel out(a, b) = label(_, a, "good") and label(_, b, "bad") query out limit 10'
    result, _ = run_program(rules, answers=lambda prompt: "good")
    assert not list(result["out"]) and result.stats.model_calls == REVIEW_COUNT
    assert sum(rule.rounds for rule in result.stats.rules.values()) < 100
