"""Compares each inference inference_method, separately and in combination, with the enumeration of all worlds."""

from itertools import islice

import numpy as np
import pytest

from neurodl.errors import DataError
from neurodl.probability.inference import (
    anytime_bounds,
    budget,
    component_solver,
    convolution,
    frontier_dp,
    independence,
)
from neurodl.probability.inference.component_solver import ComponentSolver
from neurodl.probability.provenances.exact import ExactProvenance
from neurodl.probability.provenances.monte_carlo import MonteCarloProvenance
from neurodl.probability.provenances.mpe import MpeProvenance
from tests.probability.random_graphs import RandomGraph, instantiate_provenance

SEED_COUNT = 120


def exceed_budget(*arguments, **options):
    raise budget.BudgetExceededError


@pytest.fixture(params=["tables", "small tables", "junction tree", "frontier DP", "wide states", "BDD"])
def inference_method(request, monkeypatch):
    if request.param != "tables":
        monkeypatch.setattr(budget, "QUICK_TABLE_BITS", 0)
        monkeypatch.setattr(budget, "TABLE_BITS", 4 if request.param == "small tables" else 0)
        monkeypatch.setattr(component_solver, "MIN_NODES_PER_FACTOR", 0)
    if request.param in ("frontier DP", "wide states", "BDD"):
        monkeypatch.setattr(component_solver, "JunctionTree", exceed_budget)
    if request.param == "wide states":
        monkeypatch.setattr(frontier_dp, "WORD_BITS", 2)
        monkeypatch.setattr(independence, "MAX_DEPTH", 2)
        monkeypatch.setattr(convolution, "MIN_DENSE_PAIRS", 0)
    if request.param == "BDD":
        monkeypatch.setattr(frontier_dp, "_run_forward_pass", exceed_budget)
        monkeypatch.setattr(independence, "BASE_RANGE_LIMIT", 8)
        monkeypatch.setattr(independence, "RANGES_PER_EDGE", 0)


def iter_consistent_graphs(provenance, count=SEED_COUNT):
    for seed in range(count):
        graph = RandomGraph(instantiate_provenance(provenance, seed=seed), seed)
        if graph.weights.any():
            yield graph
        else:
            with pytest.raises(DataError, match=r"the evidence `fact\d` is impossible"):
                graph.provenance.report_tags(graph.tags)


def test_probabilities(inference_method):
    for graph in iter_consistent_graphs(ExactProvenance):
        expected, possible = graph.compute_probabilities(), graph.truths[:, graph.weights > 0]
        # The second query reuses the marginals that the first one cached.
        for rows in (graph.random.integers(len(graph.tags), size=2), slice(None)):
            report = graph.provenance.report_tags(graph.tags[rows])
            np.testing.assert_allclose(report.values, expected[rows], rtol=1e-9)
            assert (report.present == possible.any(axis=1)[rows]).all()
            assert (report.values[possible.all(axis=1)[rows]] == 1).all()
            assert report.lower is None


def test_most_probable_world(inference_method):
    for graph in iter_consistent_graphs(MpeProvenance):
        report = graph.provenance.report_tags(graph.tags)
        assert (report.present == graph.truths[:, graph.weights.argmax()]).all()


@pytest.mark.parametrize("attempts", [0, 1, 4])
def test_bounds_contain_exact_probability(monkeypatch, attempts):
    all_bounds = ComponentSolver.iter_bounds
    monkeypatch.setattr(budget, "QUICK_TABLE_BITS", 0)
    monkeypatch.setattr(budget, "TABLE_BITS", 0)
    monkeypatch.setattr(ComponentSolver, "compute_marginals", exceed_budget)
    monkeypatch.setattr(ComponentSolver, "iter_bounds", lambda solver: islice(all_bounds(solver), attempts))
    widths = []
    for seed in range(SEED_COUNT // 4):
        graph = RandomGraph(instantiate_provenance(ExactProvenance), seed, steps=8)
        if graph.weights.any():
            report, expected = graph.provenance.report_tags(graph.tags), graph.compute_probabilities()
            is_bounded = np.isnan(report.values)
            np.testing.assert_allclose(report.values[~is_bounded], expected[~is_bounded], rtol=1e-9)
            assert report.present[expected > 0].all()
            if is_bounded.any():
                assert (report.lower[is_bounded] <= expected[is_bounded]).all()
                assert (report.upper[is_bounded] >= np.minimum(expected[is_bounded], 1)).all()
                widths += list((report.upper - report.lower)[is_bounded])
    assert min(widths) < 0.5


def test_acyclic_bounds_contain_exact_probability(monkeypatch):
    monkeypatch.setattr(budget, "QUICK_TABLE_BITS", 0)
    monkeypatch.setattr(budget, "TABLE_BITS", 0)
    monkeypatch.setattr(ComponentSolver, "compute_marginals", exceed_budget)
    monkeypatch.setattr(anytime_bounds, "_iter_partial_bdd_bounds", lambda *arguments: iter(()))
    for seed in range(SEED_COUNT // 2):
        graph = RandomGraph(instantiate_provenance(ExactProvenance), seed, evidence=False)
        report, expected = graph.provenance.report_tags(graph.tags), graph.compute_probabilities()
        if report.lower is not None:
            assert (report.lower <= expected + 1e-12).all() and (expected <= report.upper + 1e-12).all()


def test_sampling_accuracy_and_interval_coverage():
    covered = []
    for graph in iter_consistent_graphs(MonteCarloProvenance, SEED_COUNT // 3):
        report, expected = graph.provenance.report_tags(graph.tags), graph.compute_probabilities()
        np.testing.assert_allclose(report.values, expected, atol=0.02)
        assert (report.present == (expected > 0)).all()
        is_covered = (report.lower <= expected) & (expected <= report.upper)
        covered += list(is_covered[(expected > 0) & (expected < 0.999)])
    assert 0.9 < np.mean(covered) < 0.995


def test_influence_equals_difference_of_conditionals():
    for graph in iter_consistent_graphs(ExactProvenance, SEED_COUNT // 2):
        events, effects = graph.provenance.compute_influence(graph.tags[-1])
        for event, effect in zip(events, effects, strict=True):
            truth = graph.truths[list(graph.tags).index(event)]
            sides = [graph.weights * side for side in (truth, ~truth)]
            conditionals = [graph.truths[-1] @ side / side.sum() for side in sides if side.any()]
            assert effect == pytest.approx(conditionals[0] - conditionals[-1], abs=1e-9)
