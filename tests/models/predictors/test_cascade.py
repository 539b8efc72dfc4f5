"""`min_accuracy`, `min_recall`, `min_precision` and `proxy_model`, with fake models."""

import pytest

import neurodl
from neurodl.testing import FakeModel

ROW_COUNT = 400
ROWS = [(number,) for number in range(ROW_COUNT)]
EXPECTED = {row for row in ROWS if row[0] >= 280}
QUERY = "rel out(x) = row(x) and large(x) query out"
ACCURACY = "min_accuracy = 0.9"
PROXY = f'{ACCURACY}, proxy_model = "small"'


def is_large(number):
    return number >= 280


def compile_program(options, model, proxy=None, rules=QUERY, **keywords):
    source = f'@gpt("Is {{{{x}}}} large?", decide = true, {options}) type large(bound x: i32) type row(i32) '
    models = {"large": model} | ({"large.proxy": proxy} if proxy else {})
    return neurodl.compile(source + rules, model=models, quiet=True, **keywords)


def get_called_rows(model):
    return {call.inputs for call in model.calls}


def test_classifier_answers_most_inputs_and_a_warm_run_repeats_them():
    model = FakeModel(is_large)
    program = compile_program(ACCURACY, model)
    result = program.run({"row": ROWS}, max_calls=ROW_COUNT // 3)
    assert len(set(result["out"]) ^ EXPECTED) <= 0.1 * ROW_COUNT
    assert result.stats.model_calls == len(model.calls) == ROW_COUNT - result.stats.models["large"].approximated
    assert "approximated" in str(result.stats)
    warm_result = program.run({"row": ROWS[::-1]}, cached_only=True)
    assert set(warm_result["out"]) == set(result["out"])
    assert warm_result.stats.cache_hits == len(model.calls)


def test_result_is_independent_of_the_cache():
    model, proxy = FakeModel(is_large), FakeModel(lambda number: number >= 290)
    cold_rows = set(compile_program(PROXY, model, proxy).run({"row": ROWS})["out"])
    assert set(compile_program("optional = false", model).run({"row": ROWS})["out"]) == EXPECTED != cold_rows
    assert set(compile_program(PROXY, model, proxy).run({"row": ROWS})["out"]) == cold_rows


def test_why_marks_the_answers_of_the_proxy():
    model = FakeModel(is_large)
    result = compile_program(ACCURACY, model, FakeModel(is_large)).run({"row": ROWS})
    called_rows = get_called_rows(model)
    accepted, rejected = (min(rows - called_rows)[0] for rows in (EXPECTED, set(ROWS) - EXPECTED))
    assert "approximate answer at" in str(result.why(f"out({accepted})"))
    assert "The proxy model fake gave this answer" in str(result.why(f"out({rejected})"))
    assert "model answer at" in str(result.why(f"out({min(EXPECTED & called_rows)[0]})"))
    assert get_called_rows(model) == called_rows


@pytest.mark.parametrize("option", ["min_recall", "min_precision"])
def test_one_sided_guarantee_calls_the_model_for_the_other_side(option):
    model, proxy = FakeModel(is_large), FakeModel(lambda number: 0.95 if is_large(number) else 0.05)
    accepted = set(compile_program(f'{option} = 0.8, proxy_model = "small"', model, proxy).run({"row": ROWS})["out"])
    assert (accepted if option == "min_recall" else set(ROWS) - accepted) <= get_called_rows(model) < set(ROWS)


@pytest.mark.parametrize(
    ("row_count", "proxy_function"), [(40, is_large), (ROW_COUNT, lambda number: number % 2 == 0), (100, KeyError)]
)
def test_few_inputs_or_a_useless_proxy_send_all_inputs(row_count, proxy_function):
    model, proxy = FakeModel(is_large), FakeModel(lambda number: proxy_function(number))
    result = compile_program(PROXY, model, proxy).run({"row": ROWS[-row_count:]})
    assert len(model.calls) == row_count
    assert set(result["out"]) == EXPECTED & set(ROWS[-row_count:])


def test_failed_call_is_not_answered_by_the_proxy():
    model = FakeModel(lambda number: ValueError("refused") if number % 25 == 0 else True)
    program = compile_program('min_accuracy = 0.8, on_error = "failed"', model, rules=f"{QUERY} query failed")
    result = program.run({"row": ROWS})
    failed_rows = {row for row in get_called_rows(model) if row[0] % 25 == 0}
    assert {(number,) for number, _ in result["failed"]} == failed_rows == set(ROWS) - set(result["out"]) != set()


def test_recursion_and_several_rules_share_one_answer_per_input():
    rules = """
        rel reached(x) = row(x) and x < 100
        rel reached(x + 100) = reached(x) and x < 300 and not large(x)
        rel accepted(x) = row(x) and large(x)
        rel rejected(x) = row(x) and not large(x)
        query reached query accepted query rejected
    """
    model = FakeModel(is_large)
    result = compile_program(PROXY, model, FakeModel(lambda number: number >= 283), rules).run({"row": ROWS})
    accepted, rejected = set(result["accepted"]), set(result["rejected"])
    assert rejected == set(ROWS) - accepted
    assert set(result["reached"]) == {*ROWS[:100], *((number + 100,) for (number,) in rejected if number < 300)}
    assert len(accepted ^ EXPECTED) <= 0.1 * ROW_COUNT
    assert len(model.calls) < ROW_COUNT


def test_limit_does_not_split_the_population():
    model = FakeModel(is_large)
    result = compile_program(PROXY, model, FakeModel(is_large), f"{QUERY} limit 1").run({"row": ROWS})
    assert len(model.calls) + result.stats.models["large"].approximated == ROW_COUNT


def test_dry_run_gives_a_range_until_the_answers_are_cached():
    model = FakeModel(is_large)
    program = compile_program(ACCURACY, model)
    stats = program.run({"row": ROWS}, dry_run=True).stats
    assert not model.calls
    program.run({"row": ROWS})
    assert 0 < stats.model_calls - stats.optional_calls <= len(model.calls) < stats.model_calls == ROW_COUNT
    assert program.run({"row": ROWS}, dry_run=True).stats.model_calls == 0


def test_text_classifier_uses_the_encoder_and_respects_each_inputs_choices():
    source = """
        @gpt("{{text}} is {{label}}", choices = "options", decide = true, min_accuracy = 0.9)
        type topic(bound text: String, label: String)
        type options(String, String)
        rel out(text, label) = options(text, _) and topic(text, label)
        query out
    """
    labels = {f"{label} {number}": label for label in ("cat", "dog") for number in range(150)}
    labels |= {f"cat number {number}": "bird" for number in range(5)}
    options = [
        (text, option)
        for text, label in labels.items()
        for option in (("bird", "fish") if label == "bird" else ("cat", "dog"))
    ]
    model, encoder = FakeModel(labels), FakeModel(lambda text: [1.0, 0.0] if "cat" in text else [0.0, 1.0])
    result = neurodl.compile(source, model={"topic": model, "topic.encoder": encoder}).run({"options": options})
    assert set(result["out"]) <= set(options)
    assert len(set(result["out"]) & set(labels.items())) >= 0.9 * len(labels)
    assert result.stats.model_calls == len(model.calls) < len(labels) / 2


def test_guarantee_applies_among_the_candidates_of_a_join():
    source = """
        @gpt("{{a}} = {{b}}?", decide = true, max_candidates = 3, min_recall = 0.8, min_precision = 0.8)
        type same(bound a: String, bound b: String)
        type item(String)
        rel out(a, b) = item(a) and item(b) and same(a, b)
        query out
    """
    texts = [f"item {number}" for number in range(120)]
    model, encoder = FakeModel(lambda a, b: a == b), FakeModel(lambda text: [1.0, len(text)])
    result = neurodl.compile(source, model={"same": model, "same.encoder": encoder}).run({"item": list(zip(texts))})
    assert sum(a == b for a, b in result["out"]) >= 0.8 * max(len(texts), len(result["out"]))
    assert len(model.calls) < 2 * len(texts)
    assert result.stats.models["same"].approximated == len(texts) ** 2 - len(model.calls)


@pytest.mark.parametrize(
    ("options", "column", "message"),
    [
        ("min_accuracy = 0.9", "", "`min_accuracy` needs `decide = true`"),
        ("decide = true, min_accuracy = 95", "", "above 0 and at most 1"),
        ("decide = true, min_recall = 0.9, confidence = 1.0", "", "above 0 and below 1"),
        ("decide = true, confidence = 0.9", "", "`confidence` needs `min_accuracy`"),
        ('decide = true, proxy_model = "small"', "", "`proxy_model` needs `min_accuracy`"),
        ('decide = true, min_recall = 0.9, choices = ["a", "b"]', ", y: String", "needs a yes/no predicate"),
        (f'decide = true, {PROXY}, encoder = "other"', "", "`encoder` needs"),
    ],
)
def test_invalid_options_are_compile_errors(options, column, message):
    with pytest.raises(neurodl.CompileError, match=message):
        neurodl.compile(f'@gpt("{{{{x}}}}", {options}) type f(bound x: String{column})')
