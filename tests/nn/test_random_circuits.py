"""Compares modules with `Program.run` and finite differences, on random programs whose tags are tensor inputs."""

import random
from dataclasses import replace

import pytest
import torch

import neurodl
from neurodl.nn import Module, Tagged
from tests.oracle.generator import generate_program
from tests.oracle.naive import UnsupportedProgramError
from tests.oracle.source import SourceWriter, format_query
from tests.oracle.trials import check_seeds, get_seeds
from tests.oracle.worlds import add_evidence, enumerate_worlds

# A weight that means that the sample does not have the fact.
ABSENT = object()


class ParameterizedProgram:
    """A program whose tagged facts are removed, and passed as inputs with other probabilities."""

    def __init__(self, program, **options):
        self.program = program
        self.input_facts = [facts for facts in program.facts if all(tag is not None for tag, _ in facts.rows)]
        self.fixed_facts = tuple(
            facts for facts in program.facts if not any(facts is fact_set for fact_set in self.input_facts)
        )
        self.tags = [tag for facts in self.input_facts for tag, _ in facts.rows]
        self.outputs = dict.fromkeys(map(format_query, program.queries))
        self.module = Module(
            SourceWriter().format_program(replace(program, facts=self.fixed_facts)), None, self.outputs, **options
        )

    def __call__(self, *samples):
        batches = {}
        for weights in map(iter, samples):
            pairs, groups = {}, {}
            for facts in self.input_facts:
                relation_pairs = pairs.setdefault(facts.relation, [])
                rows = [(weight, row) for _, row in facts.rows if (weight := next(weights)) is not ABSENT]
                if facts.exclusive:
                    groups.setdefault(facts.relation, []).append(
                        range(len(relation_pairs), len(relation_pairs) + len(rows))
                    )
                relation_pairs += rows
            for name in pairs:
                batches.setdefault(name, []).append(Tagged(pairs[name], groups.get(name, ())))
        return self.module.evaluate(batches)

    def evaluate_flat(self, weights):
        return torch.cat([weights[:1] * 0, *(listed.probabilities[0] for listed in self(weights).values())])

    def run_plain(self, weights, **options):
        weights = iter(weights)
        weighted_facts = [
            replace(fact_set, rows=tuple((w, row) for _, row in fact_set.rows if (w := next(weights)) is not ABSENT))
            for fact_set in self.input_facts
        ]
        facts = (*self.fixed_facts, *(fact_set for fact_set in weighted_facts if fact_set.rows))
        source = SourceWriter().format_program(replace(self.program, facts=facts))
        try:
            return neurodl.compile(source).run(**options)
        except neurodl.DataError:
            raise UnsupportedProgramError from None

    def draw_extreme_weights(self, rng):
        weights = []
        for facts in self.input_facts:
            tags = [rng.choice([0.0, tag] if facts.exclusive else [0.0, 1.0, tag]) for tag, _ in facts.rows]
            if facts.exclusive and rng.random() < 0.5:
                tags = rng.sample([1.0] + [0.0] * (len(tags) - 1), len(tags))
            weights += tags
        return weights


def to_tensor(weights):
    return torch.tensor(weights, dtype=torch.float64, requires_grad=True)


def assert_equal(result, actual, log=False, sample=0):
    for name, (tuples, values) in actual.items():
        values = (values.exp() if log else values)[sample].tolist()
        expected = dict.fromkeys(tuples, 0) | result[name].probabilities()
        assert dict(zip(tuples, values, strict=True)) == pytest.approx(expected, abs=1e-9), name


def generate_uncertain_program(seed):
    return generate_program(seed, uncertain=True)


def test_values_and_gradients_are_exact_at_0_and_1_too():
    def compare_results(program, seed):
        parameterized = ParameterizedProgram(program)
        parameterized.module.double()
        for weights in (parameterized.tags, parameterized.draw_extreme_weights(random.Random(seed))):
            assert_equal(parameterized.run_plain(weights), parameterized(to_tensor(weights)))
            if weights:
                assert torch.autograd.gradcheck(parameterized.evaluate_flat, to_tensor(weights), fast_mode=True)

    check_seeds(get_seeds(40), generate_uncertain_program, compare_results)


def test_log_space_matches_and_has_finite_gradients():
    def compare_results(program, seed):
        parameterized = ParameterizedProgram(program, log=True)
        parameterized.module.double()
        for weights in (parameterized.tags, parameterized.draw_extreme_weights(random.Random(seed))):
            logs = to_tensor(weights).detach().log().requires_grad_()
            assert_equal(parameterized.run_plain(weights), parameterized(logs), log=True)
            values = parameterized.evaluate_flat(logs)[1:]
            assert torch.autograd.grad(values, logs, torch.ones_like(values))[0].isfinite().all()

    check_seeds(get_seeds(20), generate_uncertain_program, compare_results)


def test_evidence_conditions_every_output():
    def compare_results(program, seed):
        if enumerate_worlds(program):
            parameterized = ParameterizedProgram(program)
            parameterized.module.double()
            assert_equal(parameterized.run_plain(parameterized.tags), parameterized(to_tensor(parameterized.tags)))
            if parameterized.tags:
                assert torch.autograd.gradcheck(
                    parameterized.evaluate_flat, to_tensor(parameterized.tags), fast_mode=True
                )

    check_seeds(
        get_seeds(15), lambda seed: add_evidence(generate_uncertain_program(seed), random.Random(seed)), compare_results
    )


@pytest.mark.parametrize("name", ["minmaxprob", "addmultprob", "topkproofs", "topbottomkclauses"])
def test_each_approximate_sample_matches_program_run(name):
    def compare_results(program, seed):
        parameterized, rng = ParameterizedProgram(program, provenance=f"diff{name}"), random.Random(seed)
        parameterized.module.double()
        samples = [[tag * rng.uniform(0.7, 0.99) for tag in parameterized.tags] for _ in range(3)]
        is_removable = [index > 0 for facts in parameterized.input_facts for index in range(len(facts.rows))]
        samples[1] = [
            ABSENT if removable and rng.random() < 0.5 else w
            for w, removable in zip(samples[1], is_removable, strict=True)
        ]
        expected = [parameterized.run_plain(weights, provenance=name) for weights in samples]
        actual = parameterized(*samples)
        for sample, result in enumerate(expected if parameterized.tags else expected[:1]):
            assert_equal(result, actual, sample=sample)

    check_seeds(get_seeds(12), generate_uncertain_program, compare_results)
