"""The data model of explanations: proof trees, influences, and the stops of rules that fail.

These fields are the JSON format. `explanation.py` adds the rendering methods in subclasses.
"""

from typing import Any, Literal

from msgspec import Struct

type StepKind = Literal["rule", "fact", "input", "model", "call", "chance", "negation", "aggregate", "entity"]


class Step(Struct, kw_only=True):
    """One node of a proof."""

    kind: StepKind
    # The statement that holds, in the syntax of the language.
    text: str
    # The relation or predicate and its row as Python values. Unset for a compiler-generated relation.
    relation: str | None = None
    values: tuple[Any, ...] = ()
    # The `file:line` of the rule, fact or literal, or the file that an input row came from.
    place: str
    # The rule's source text.
    rule: str | None = None
    # Set for an uncertain leaf. `lower` and `upper` replace it if only an interval is known.
    probability: float | None = None
    lower: float | None = None
    upper: float | None = None
    prompt: str | None = None
    # Whether the named model did not give this answer. `prompt` then states its source.
    is_approximate: bool = False
    # The children, as indices into `ProofData.steps`. Several steps may share a child.
    premises: list[int] = []
    # For an aggregate, the number of input tuples that contribute to the result. Only the first few are premises.
    members: int | None = None


class ProofData(Struct):
    """A DAG of steps whose root is `steps[0]`."""

    steps: list[Step]
    # The joint probability of the proof's events. `lower` and `upper` replace it if only an interval is known.
    probability: float | None = None
    lower: float | None = None
    upper: float | None = None


class Influence(Struct):
    """The probability of the explained fact, conditional on the uncertain input `step` being true or false."""

    step: Step
    if_true: float
    if_false: float


class Stop(Struct, kw_only=True):
    """The first literal of a rule, or of one `or` branch, that no binding passes."""

    rule: str
    place: str
    # The literal's source text, and why it fails.
    part: str
    reason: str
    # The literal with its values substituted, for the first few of the `count` bindings that reach it.
    attempts: list[str] = []
    count: int = 0
    # Why the atoms that the literal needs do not hold, or why the atoms that it negates or compares do.
    causes: list[ExplanationData] = []


class ExplanationData(Struct, kw_only=True):
    """The proofs of a fact that holds, or the stops of its rules if it does not."""

    fact: str
    holds: bool
    # None under a provenance without probabilities, or if only the interval from `lower` to `upper` is known.
    probability: float | None = None
    lower: float | None = None
    upper: float | None = None
    evidence: list[str] = []
    # By descending probability.
    proofs: list[ProofData] = []
    # By descending effect on `probability`.
    influences: list[Influence] = []
    stops: list[Stop] = []
    # Why the derived atoms that the proofs negate do not hold.
    causes: list[ExplanationData] = []
    # Remarks for the user, as sentences.
    notes: list[str] = []
