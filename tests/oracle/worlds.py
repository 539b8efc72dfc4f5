"""Possible-worlds semantics by enumeration: an uncertain program is evaluated once in every world."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from tests.oracle.naive import Evaluation, UnsupportedProgramError
from tests.oracle.tree import Atom, Not, sort_rows, walk_tree


class World(NamedTuple):
    """A world assigns only the events that its evaluation reaches.

    `score` is its probability with every other event at its most probable outcome, up to a factor that all worlds
    share.
    """

    probability: float
    score: float
    answers: dict


def get_outcomes(probabilities):
    """Return (indices of the members that hold, probability) for each outcome of an event."""
    outcomes = [([index], member_probability) for index, member_probability in enumerate(probabilities)] + [
        ([], 1 - sum(probabilities))
    ]
    return [outcome for outcome in outcomes if outcome[1] > 1e-12]


@functools.lru_cache(maxsize=1)
def evaluate_worlds(program):
    """Return (probability, score, evaluation) for each world."""
    evaluations, pending, budget = [], [{}], 40_000
    while pending:
        decided = pending.pop()

        def choose_members(event, probabilities, decided=decided):
            if event not in decided:
                outcomes = get_outcomes(probabilities)
                max_probability = max(member_probability for _, member_probability in outcomes)
                first, *others = [
                    (members, member_probability, member_probability / max_probability)
                    for members, member_probability in outcomes
                ]
                pending.extend({**decided, event: other} for other in others)
                decided[event] = first
            return decided[event][0]

        evaluation = Evaluation(program, choose_members, budget)
        budget = evaluation.budget - 100
        if budget < 0:
            raise UnsupportedProgramError
        evaluation.budget = math.inf
        probability, score = (math.prod(outcome[index] for outcome in decided.values()) for index in (1, 2))
        evaluations.append((probability, score, evaluation))
    return evaluations


def enumerate_worlds(program):
    """Return the worlds in which the evidence holds."""
    all_evaluations = evaluate_worlds(replace(program, queries=(), evidence=()))
    # A failure that evidence depends on stops the run.
    if program.evidence and any(evaluation.has_failure for _, _, evaluation in all_evaluations):
        raise UnsupportedProgramError
    return [
        World(probability, score, evaluation.get_answers(program.queries))
        for probability, score, evaluation in all_evaluations
        if all(map(evaluation.is_true, program.evidence))
    ]


def compute_marginals(worlds):
    total = sum(world.probability for world in worlds)
    result = {name: {} for name in worlds[0].answers}
    for world in worlds:
        for name, rows in world.answers.items():
            for row in rows:
                result[name][row] = result[name].get(row, 0) + world.probability / total
    return result


def add_evidence(program, rng):
    """Return `program` with up to two of its uncertain results as evidence. It must have such results."""
    uncertain = sort_rows(
        (name.partition("(")[0], *row)
        for name, rows in compute_marginals(enumerate_worlds(program)).items()
        for row, probability in rows.items()
        if probability < 1 - 1e-9
    )
    if not uncertain:
        raise UnsupportedProgramError
    observed = [Atom(answer[0], answer[1:]) for answer in rng.choices(uncertain, k=rng.choice([0, 0, 1, 2]))]
    evidence = tuple(rng.choice([atom, Not(atom)]) for atom in observed)
    return replace(program, evidence=evidence, queries=program.queries[rng.randrange(len(program.queries)) // 2 :])


def get_most_probable_answers(worlds):
    best = max(world.score for world in worlds)
    return [world.answers for world in worlds if math.isclose(world.score, best)]


def compute_bottlenecks(program):
    """For a program without negation, return for each tuple the highest t such that tags >= t derive it."""
    tags = {node for node in walk_tree((program.facts, program.strata)) if isinstance(node, float) and 0 < node < 1}
    result = {}
    for threshold in sorted({*tags, 1.0}):

        def choose_members(event, probabilities, threshold=threshold):
            return [index for index, member_probability in enumerate(probabilities) if member_probability >= threshold]

        for name, rows in Evaluation(program, choose_members).get_answers(program.queries).items():
            result.setdefault(name, {}).update(dict.fromkeys(rows, threshold))
    return result
