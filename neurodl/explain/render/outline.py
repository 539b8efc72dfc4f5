"""What all output formats share: the labels of steps and stops, and the layout of a proof DAG as a forest."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct

from neurodl.explain.model import ExplanationData, ProofData, Step, Stop
from neurodl.io.write.cells import round_outward

# A deeper subtree becomes a tree of its own, so that indentation does not make the text's size quadratic.
_MAX_DEPTH = 16
_ORIGIN_PREFIXES = {
    "fact": "fact at ",
    "input": "from ",
    "model": "model answer at ",
    "call": "computed at ",
    "entity": "variant at ",
}


class OutlineNode(Struct):
    """An occurrence of a step. If `is_reference`, the step is expanded elsewhere under the same `number`."""

    step: Step
    number: int | None
    children: list[OutlineNode] = []
    is_reference: bool = False


def build_outline(proof: ProofData) -> list[OutlineNode]:
    """Return trees in which each step with premises is expanded once. The first tree has the conclusion."""
    use_counts = Counter(premise for step in proof.steps for premise in step.premises)
    numbers: dict[int, int] = {}
    root_indices = [0]

    def build_node(index: int, depth: int) -> OutlineNode:
        step = proof.steps[index]
        if step.premises and depth and (index in numbers or depth == _MAX_DEPTH):
            if index not in numbers:
                root_indices.append(index)
            return OutlineNode(step, numbers.setdefault(index, len(numbers) + 1), is_reference=True)
        if step.premises and use_counts[index] > 1:
            numbers.setdefault(index, len(numbers) + 1)
        return OutlineNode(step, numbers.get(index), [build_node(premise, depth + 1) for premise in step.premises])

    # `root_indices` grows during the iteration.
    return [build_node(index, 0) for index in root_indices]


def format_headline(explanation: ExplanationData) -> str:
    verdict = "holds" if explanation.holds else "does not hold"
    lower, upper = explanation.lower, explanation.upper
    if explanation.holds and explanation.probability is None and lower is not None and upper is not None:
        verdict += f" with a probability from {_format_bound(lower, -1)} to {_format_bound(upper, 1)}"
    elif explanation.holds and explanation.probability not in (None, 1):
        verdict += f" with probability {explanation.probability:.6g}"
    condition = f", given {' and '.join(explanation.evidence)}" if explanation.evidence else ""
    return f"{explanation.fact} {verdict}{condition}."


def format_probability(subject: Step | ProofData) -> str:
    """Return `0.25`, an interval such as `[0.2, 0.3]`, or an empty string if `subject` has no probability."""
    if subject.lower is None or subject.upper is None:
        return "" if subject.probability is None else f"{subject.probability:.6g}"
    return f"[{_format_bound(subject.lower, -1)}, {_format_bound(subject.upper, 1)}]"


def _format_bound(bound: float, sign: int) -> str:
    return f"{round_outward(np.array([bound]), sign)[0]:.6g}"


def format_label(step: Step) -> str:
    return f"{probability}::{step.text}" if (probability := format_probability(step)) else step.text


def format_origin(step: Step) -> str:
    if step.kind == "rule":
        return f"{step.place}: {step.rule}"
    if step.is_approximate:
        return f"approximate answer at {step.place}"
    if step.members is not None:
        return f"{step.place}, from {step.members:,} tuple{'s' * (step.members != 1)}"
    return _ORIGIN_PREFIXES.get(step.kind, "") + step.place


def iter_stop_lines(stop: Stop) -> Iterator[str]:
    yield f"stops at `{stop.part}`: {stop.reason}"
    shown_elsewhere = {stop.part, *(cause.fact for cause in stop.causes)}
    yield from (f"  {attempt}" for attempt in stop.attempts if attempt not in shown_elsewhere)
    if stop.count > len(stop.attempts):
        yield f"  and {stop.count - len(stop.attempts):,} more"
