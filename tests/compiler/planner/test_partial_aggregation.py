"""Splitting a long sum into partial sums changes no result."""

import random
from itertools import product

import pytest

import neurodl

NOTE = "split into partial sums"


def build_sum_program(count, term, type_name="i32"):
    body = " and ".join(f"d({index}, x{index})" for index in range(count))
    return f"type d(i32, {type_name})\nrel total({' + '.join(map(term, range(count)))}) = {body}\nquery total"


def test_fifteen_dice():
    program = neurodl.compile(build_sum_program(15, "x{}".format))
    faces = neurodl.Facts(list(product(range(15), range(1, 7))), 1 / 6, exclusive_by=0)
    probabilities = program.run({"d": faces}, timeout=30)["total"].probabilities()
    assert len(probabilities) == 76
    assert probabilities[(16,)] == pytest.approx(15 / 6**15)


def test_two_numbers_of_four_digits():
    program = neurodl.compile(build_sum_program(8, lambda index: f"{10 ** (index % 4)} * x{index}"))
    totals = program.run({"d": list(product(range(8), range(10)))}, timeout=10)["total"]
    assert list(totals) == [(total,) for total in range(19_999)]


@pytest.mark.parametrize("type_name", ["u8", "u64"])
def test_only_the_whole_sum_must_fit_its_type(type_name):
    max_value = 2 ** int(type_name[1:]) - 1
    source = f"type a({type_name}), b({type_name})\nrel r(x + y - z - w) = a(x) and a(y) and b(z) and b(w)"
    program = neurodl.compile(source)
    assert NOTE in program.plan()
    assert list(program.run({"a": [max_value], "b": [max_value - 1]})["r"]) == [(2,)]
    with pytest.raises(neurodl.DataError, match="overflow"):
        program.run({"a": [max_value], "b": [1]})


@pytest.mark.parametrize(
    ("rule", "is_split"),
    [
        ("r(x + y + z) = a(_, x) and b(_, y) and c(_, z)", True),
        ("r(k, 10 * (10 * x + y) - z + 1) = a(k, x) and b(k, y) and c(k, z)", True),
        ("r(-x - y - z) = a(k, x) and b(k, y) and c(k, z) and not a(k, 0) and k > 0 and y != 1", True),
        ("r(s) = a(0, x) and a(1, y) and a(0, z) and b(s, _) and s == x + y + z", True),
        ("r(w) = a(0, x) and b(1, y) and c(0, z) and x + y + z + w == 4", True),
        ("r(u) = a(0, x) and b(1, y) and c(0, z) and c(u, v) and x + y + z * z + v > 3", True),
        ("r((x + y + z) % 2, u + v + w) = a(0, x), b(0, y), c(0, z), a(1, u), b(1, v), w in 0..2", True),
        ("r(x + y + (if z > 1 then 5 else 0)) = a(0, x) and b(j, y) and c(j, 1) and c(0, z)", True),
        ("r(x + y + z) = a(0, x) and b(0, y) and c(0, z) and x < y", False),
        ("r(x, x + y + z) = a(0, x) and b(0, y) and c(0, z)", False),
        ("r(if u > 0 then x + y + z else 7) = a(0, x) and b(0, y) and c(0, z) and a(1, u)", False),
        ("0.5::r(x + y + z) = a(0, x) and b(0, y) and c(0, z)", False),
        ("r(s) = s := sum(t: a(0, x) and b(0, y) and c(0, z) and t == x + y + z)", False),
    ],
)
def test_results_match_the_original_rule(rule, is_split):
    program = neurodl.compile(f"type a(i32, i32), b(i32, i32), c(i32, i32)\nrel {rule}\nquery r")
    assert (NOTE in program.plan()) == is_split
    rng = random.Random(rule)
    for _ in range(3):
        facts = {
            name: neurodl.Facts(rng.sample(list(product(range(2), range(3))), 4), [rng.random() for _ in range(4)])
            for name in "abc"
        }
        # An iteration limit disables the rewrite.
        expected = program.run(facts, iter_limit=100)["r"].probabilities()
        assert program.run(facts)["r"].probabilities() == pytest.approx(expected)
