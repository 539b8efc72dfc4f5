"""Soft comparisons such as `soft_eq`, whose probability is a smooth function of their operands."""

from collections.abc import Callable
from functools import partial

import numpy as np

from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite, Generic
from neurodl.values.types import FLOATS, Type
from neurodl.values.vectors import compute_cosines, find_shape_mismatches

type SoftComparison = Callable[[CallSite, np.ndarray, np.ndarray], np.ndarray]


def _subtract_floats(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left - right` in float64. The difference of two equal infinities is 0."""
    return np.where(left == right, 0.0, np.subtract(left, right, dtype=np.float64))


def _score_greater(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(_subtract_floats(right, left)))


def _score_less(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return _score_greater(call_site, right, left)


def _score_equal(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    if call_site.types[0] is Type.TENSOR:
        return (compute_cosines(call_site.run.dictionary, left, right) + 1) / 2
    return 1 / np.cosh(_subtract_floats(left, right) / 2)


def _score_unequal(call_site: CallSite, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return 1 - _score_equal(call_site, left, right)


def _compare_softly(score: SoftComparison, call_site: CallSite, left: np.ndarray, right: np.ndarray) -> Answers:
    probabilities = score(call_site, left, right)
    rows = (probabilities == probabilities).nonzero()[0]
    has_failures = call_site.types[0] is Type.TENSOR and len(rows) < len(left)
    failures = find_shape_mismatches(call_site.run.dictionary, left, right) if has_failures else ()
    return Answers(rows, [], probabilities[rows], failures=failures)


def _define_comparison(name: str, operand: Generic, score: SoftComparison, doc: str) -> Predicate:
    return Predicate(
        name,
        (operand, operand),
        (True, True),
        partial(_compare_softly, score),
        doc,
        type_parameters=(operand.name,),
        uncertain=True,
        can_fail=Type.TENSOR in operand.allowed_types,
    )


def _create_tag_variable(call_site: CallSite) -> Answers:
    return Answers(np.zeros(1, dtype=np.int64), [], np.ones(1))


_F, _T = Generic("F", FLOATS), Generic("T", FLOATS | {Type.TENSOR})

PREDICATES = (
    _define_comparison("soft_gt", _F, _score_greater, "Holds for `a` and `b` with probability 1 / (1 + exp(b - a))"),
    _define_comparison("soft_lt", _F, _score_less, "Holds for `a` and `b` with probability 1 / (1 + exp(a - b))"),
    _define_comparison(
        "soft_eq",
        _T,
        _score_equal,
        "Holds for floats `a` and `b` with probability 1 / cosh((a - b) / 2), and for tensors with "
        "(1 + their cosine) / 2. Fails on tensors of different shapes. An all-zero tensor matches nothing",
    ),
    _define_comparison("soft_neq", _T, _score_unequal, "Holds with 1 minus the probability of `soft_eq`"),
    Predicate(
        "new_tag_variable",
        (),
        (),
        _create_tag_variable,
        "Always holds, and adds a new event to the proofs of each derivation",
        uncertain=True,
    ),
)
