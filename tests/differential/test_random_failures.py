"""Checks when a failed operation stops the run, against a brute-force evaluation in three-valued logic."""

import itertools
import random
import warnings
from unittest import mock

import pytest

import neurodl
from neurodl import tuning
from tests.differential.test_random_programs import THRESHOLDS
from tests.oracle.naive import divide_truncating
from tests.oracle.trials import get_seeds

DOMAIN = range(4)
TEXTS = ["0", "1", "2", "x"]
HEADER = "type a(i32, i32), b(i32, i32), c(i32), cell(i32, String)"
BINDERS = ["a(x, y)", "derived(z, w)", "cell(z, s)"]
# Each literal's text, and a function that evaluates it on a binding and the facts. A failure raises.
LITERALS = {
    "x / y < w": lambda x, y, w, **_: divide_truncating(x, y) < w,
    "x / y == w": lambda x, y, w, **_: divide_truncating(x, y) == w,
    "x / y == z % w": lambda x, y, z, w, **_: divide_truncating(x, y) == z % w,
    "6 / w > 2": lambda w, **_: divide_truncating(6, w) > 2,
    "s as i32 == x": lambda s, x, **_: int(s) == x,
    "s as i32 <= y": lambda s, y, **_: int(s) <= y,
    "(6 / y > 2 || x > 1) == true": lambda x, y, **_: x > 1 or divide_truncating(6, y) > 2,
    "$try(s as i32) < 2": lambda s, **_: s != "x" and int(s) < 2,
    "y != 0": lambda y, **_: y != 0,
    "w > x": lambda w, x, **_: w > x,
    "x == z": lambda x, z, **_: x == z,
    "z == 1": lambda z, **_: z == 1,
    's != "x"': lambda s, **_: s != "x",
    "c(y)": lambda y, facts, **_: (y,) in facts["c"],
    "not c(z)": lambda z, facts, **_: (z,) not in facts["c"],
    "derived(y, x)": lambda x, y, facts, **_: (y, x) in facts["b"],
}


def evaluate_rule(literals, facts):
    """Return the rows of `out`, and the exception types of the bindings that no literal rejects."""
    rows, failures = set(), set()
    for (x, y), (z, w), (key, s) in itertools.product(facts["a"], facts["b"], facts["cell"]):
        truths, errors = [key == z], set()
        for literal in literals:
            try:
                truths.append(LITERALS[literal](x=x, y=y, z=z, w=w, s=s, facts=facts))
            except (ZeroDivisionError, ValueError) as error:
                errors.add(type(error))
        if all(truths):
            failures |= errors
            rows |= set() if errors else {(x, z)}
    return rows, failures


@pytest.mark.parametrize("seed", get_seeds(150))
def test_failures_do_not_depend_on_the_plan(seed):
    rng = random.Random(seed)
    columns = {"a": (DOMAIN, DOMAIN), "b": (DOMAIN, DOMAIN), "c": (DOMAIN,), "cell": (DOMAIN, TEXTS)}
    facts = {
        name: sorted({tuple(map(rng.choice, domains)) for _ in range(rng.randint(1, 6))})
        for name, domains in columns.items()
    }
    literals = rng.sample(sorted(LITERALS), rng.randint(1, 4))
    rows, failures = evaluate_rule(literals, facts)
    is_aggregated = rng.random() < 0.5
    is_fatal = ValueError in failures or (is_aggregated and failures)
    for variant in range(4):
        body = rng.sample(BINDERS + literals, len(BINDERS + literals))
        rules = [f"rel out(x, z) = {' and '.join(body)}", "rel derived(p, q) = b(p, q)"]
        rules += ["rel size = count(x: out(x, _))"] * is_aggregated
        rules += ["query out", *rng.sample(["query derived", "query out(1, _)"], rng.randint(0, 1))]
        source = "\n".join([HEADER, *rng.sample(rules, len(rules))])
        thresholds = {name: rng.choice(values) for name, values in THRESHOLDS.items()}
        with mock.patch.multiple(tuning, **thresholds), warnings.catch_warnings(record=True) as caught_warnings:
            warnings.simplefilter("always")
            try:
                actual = set(neurodl.compile(source).run(facts, threads=variant + 1)["out"])
            except neurodl.DataError:
                actual = None
        assert actual == (None if is_fatal else rows), (source, facts)
        has_warning = any("dropped" in str(warning.message) for warning in caught_warnings)
        assert has_warning == bool(failures and not is_fatal), (source, facts)
