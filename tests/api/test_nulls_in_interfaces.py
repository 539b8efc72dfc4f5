"""Nulls in explanations, foreign predicates, `neurodl.nn` and scallopy."""

from collections.abc import Iterator

import numpy as np
import pytest

import neurodl
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.values.types import Type

ORDERS = """
type order(id: i32, amount: i32?), copy(i32, i32?), by_amount(i32?, usize), latest(i32?)
rel order = {(1, 0), 0.5::(2, null)}
rel copy(i, a) = order(i, a)
rel paid(i) = order(i, a) and a >= 0
rel unpaid(i) = order(i, a) and a == null
rel listed(i) = i in [1, 2]
rel by_amount(a, n) = n := count(i: order(i, a))
rel latest = argmax[a](i: order(i, a))
"""


@pytest.mark.parametrize(
    ("fact", "holds", "expected_text"),
    [
        ("copy(2, null)", True, "order(2, null)"),
        ("copy(2, _)", True, "copy(2, null)"),
        ("copy(2, 0)", False, "order(2, 0)"),
        ("copy(1, null)", False, "order(1, null)"),
        ("paid(2)", False, "order(2, a)"),
        ("unpaid(1)", False, "a == null"),
        ("listed(3)", False, "3 in [1, 2]"),
        ("by_amount(null, 1)", True, "with a = null"),
        ("latest(null)", True, "with a = null"),
    ],
)
def test_why(fact, holds, expected_text):
    explanation = neurodl.compile(ORDERS).run().why(fact)
    assert explanation.holds == holds
    assert expected_text in str(explanation)
    assert not any(text in str(explanation) for text in ("a?", "true)", "false)"))


def test_an_extension_yields_nulls_and_receives_none():
    arguments = []

    @neurodl.predicate
    def parse_cell(text: str) -> Iterator[tuple[int | None, str]]:
        arguments.append(text)
        yield int(text) if text.isdigit() else None, text

    source = """
    type cell(String?), parsed(String, i32?)
    rel cell = {"0", "x", null}
    rel parsed(s, n) = cell(s) and parse_cell(s, n, _)
    rel invalid(s) = cell(s) and parse_cell(s, null, _)
    rel zero(s) = cell(s) and parse_cell(s, 0, _)
    """
    result = neurodl.compile(source, extensions=[parse_cell]).run()
    assert list(result["parsed"]) == [("0", 0), ("x", None)]
    assert (list(result["invalid"]), list(result["zero"])) == ([("x",)], [("0",)])
    assert sorted(arguments) == ["0", "x"]
    assert 'parse_cell("x", null, "x")' in str(result.why('parsed("x", null)'))


@pytest.mark.parametrize(("nullable_indices", "expected"), [((), [(1, 2)]), ((0,), [(1, 2), (3, None)])])
def test_a_predicate_reads_declared_rows(nullable_indices, expected):
    tables = []

    def record_table(call_site, table):
        tables.append(table)
        return Answers(np.zeros(1, dtype=np.int64), [np.ones(1, dtype=np.int64)])

    reader = Predicate("read", (Type.I32,), (False,), record_table, reads=("r",), nullable_indices=nullable_indices)
    source = "type r(i32, i32?) rel r = {(1, 2), (3, null)} rel out(x) = read(x)"
    assert list(neurodl.compile(source, extensions=[reader]).run()["out"]) == [(1,)]
    assert tables == [expected]


def test_scallopy():
    from neurodl import scallopy

    context = scallopy.ScallopContext(provenance="minmaxprob")
    context.add_relation("order", (int, int | None))
    context.add_relation("copy", ("i32", "i32?"))
    context.add_facts("order", [(0.5, (1, None)), (1.0, (2, 0))])
    context.add_rule("copy(i, a) = order(i, a)")
    context.add_rule("unpaid(i) = order(i, null)")
    context.run()
    assert list(context.relation("copy")) == [(0.5, (1, None)), (1.0, (2, 0))]
    assert list(context.relation("unpaid")) == [(0.5, (1,))]


def test_module():
    import torch

    from neurodl import nn

    source = "type digit(i32?), next(i32?) rel next(d - 1) = digit(d)"
    inputs, weights = {"digit": nn.OneOf([None, 1, 2])}, torch.tensor([[0.5, 0.2, 0.3]])
    fixed = nn.Module(source, inputs=inputs, outputs={"next": [None, 0]})(digit=weights)
    assert fixed[0].tolist() == pytest.approx([0.5, 0.2])
    listed = nn.Module(source, inputs=inputs, outputs={"next": None})(digit=weights)
    assert listed.tuples == [(0,), (1,), (None,)]
