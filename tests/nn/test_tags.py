"""Tests of `fit_tags` and of tags as the parameters of a `Module`."""

import copy

import pytest
import torch

import neurodl
from neurodl.nn import AnyOf, Module, fit_tags

GARDEN = """
const KNOWN = 0.8
rel 0.5::rain()  // an initial value
rel KNOWN::awake()
rel 0.5::wet() = rain()
rel sky = {0.5::"grey"; 0.25::"blue"; 0.25::"red"}
rel bird = {0.2::"crow"; "wren"; "tit"}
rel {0.3::mud(); 0.3::puddle()} = wet()
"""


def query_probability(program, query):
    return next(iter(program.run(query=query)[query].probabilities().values()))


def test_fitted_tags_equal_observed_frequencies():
    observations = {
        "rain() and wet() and mud()": 9,
        "rain() and wet() and puddle()": 3,
        "rain() and wet() and not mud() and not puddle()": 3,
        "rain() and not wet()": 5,
        "not rain()": 60,
        'sky("grey") and bird("crow")': 2,
        'sky("blue") and bird("wren")': 2,
        'sky("red") and not bird("crow")': 1,
    }
    fitted = fit_tags(GARDEN, observations)
    expected = {"rain": 0.25, "wet": 0.25 * 0.75, "mud": 0.25 * 0.75 * 0.6, "awake": 0.8}
    expected |= {'sky("red")': 0.2, 'bird("tit")': 0.3}
    for program in (fitted.program, neurodl.compile(fitted.text)):
        assert {query: query_probability(program, query) for query in expected} == pytest.approx(expected, abs=1e-3)
    assert "::rain()  // an initial value\nrel KNOWN::awake()" in fitted.text
    assert fitted.text.count("\n") == GARDEN.count("\n")


def test_latent_facts_are_marginalized_and_unselected_tags_are_fixed():
    source = "rel coin = {0.5::1, 0.5::2}"
    source += "\nrel 0.9::heard(x) = coin(x)\nrel both() = heard(1) and heard(2)"
    fitted = fit_tags(source, ["both()"] + ["not both()"] * 24, relations=["heard"])
    assert "{0.5::1, 0.5::2}" in fitted.text
    assert query_probability(fitted.program, "heard(1)") == pytest.approx(0.2, abs=1e-3)
    assert fitted.log_likelihood == pytest.approx(-0.167944, abs=1e-5)


@pytest.mark.parametrize("provenance", ["exact", "diffaddmultprob", "difftopkproofs"])
def test_learned_tags_are_module_parameters(provenance):
    source = "type spark(i32)\nrel 0.25::fire(x) = spark(x)"
    module = Module(source, {"spark": AnyOf(range(2))}, {"fire": range(2)}, learn_tags=True, provenance=provenance)
    sparks = torch.tensor([[1.0, 0.5], [0.2, 0]])
    assert torch.allclose(module(sparks), sparks / 4)
    trained = copy.deepcopy(module)
    trained(sparks).sum().backward()
    torch.optim.SGD(trained.parameters(), lr=1, maximize=True).step()
    assert trained(sparks)[0, 0] > 0.3 > module(sparks)[0, 0]
    module.load_state_dict(trained.state_dict())
    assert module.tags.text() == trained.tags.text() != source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("rel a()", ["a()"]), "no tag to learn"),
        (("rel 0.5::a()", []), "list of formulas"),
        (("rel 0.5::a()", ["b()"]), "`b`"),
        (("rel 0.5::a()", ["a() rel c()"]), "<evidence>"),
        (("rel 0.5::a()", ["a() and not a()"]), "impossible"),
        (("rel a = {0.7::1; 0.7::2}", ["a(1)"]), "initial tags"),
    ],
)
def test_invalid_usage_error_messages(arguments, message):
    with pytest.raises(neurodl.Error, match=message):
        fit_tags(*arguments)
