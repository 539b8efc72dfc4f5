"""The base class of learners, which add trainable parameters to the model behind a predicate."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from neurodl.api.jobs.job import Job
from neurodl.errors import UsageError
from neurodl.foreign.predicate import Answers, Predicate
from neurodl.foreign.signatures import CallSite
from neurodl.ir.literals import Literal, PredicateCall
from neurodl.ir.program import TypedProgram
from neurodl.runtime.execution import Execution
from neurodl.runtime.suggestions import suggest_name


class Learner(torch.nn.Module):
    """Replaces a predicate's kernel, so that its answers bypass the gateway and the cache.

    During grounding, `list_outcomes` only allocates slots. `score_inputs` computes their values for the whole batch.
    """

    # The predicate's name, set when a `Module` attaches this learner.
    predicate = ""

    def attach_predicate(self, call_site: CallSite, owner: Any) -> None:
        """Load the model and create the parameters. `owner` is the predictor that computes the predicate."""
        raise NotImplementedError

    def list_outcomes(self, call_site: CallSite, *arguments: Any) -> Answers:
        raise NotImplementedError

    def score_inputs(self, inputs: list) -> Sequence[Tensor]:
        raise NotImplementedError

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write the trained parameters to `directory`, for the predicate's `adapter` option."""
        raise NotImplementedError

    def create_error(self, reason: str) -> UsageError:
        return UsageError(f"`{self.predicate}` cannot be trained with {type(self).__name__}: {reason}")

    def rewrite_program(self, program: TypedProgram) -> TypedProgram:
        trained: dict[Predicate, Predicate] = {}

        def replace_kernel(literal: Literal) -> Literal:
            if not isinstance(literal, PredicateCall) or literal.predicate.name != self.predicate:
                return literal
            trainable = replace(literal.predicate, kernel=self.list_outcomes)
            return replace(literal, predicate=trained.setdefault(literal.predicate, trainable))

        rules = tuple(replace(rule, body=tuple(map(replace_kernel, rule.body))) for rule in program.rules)
        return replace(program, rules=rules)


def attach_learners(learners: Mapping[str, Learner], job: Job) -> Iterator[Learner]:
    literals = (literal for rule in job.program.rules for literal in rule.body)
    model_calls = (literal for literal in literals if isinstance(literal, PredicateCall) and literal.predicate.cost)
    calls = {call.predicate.name: call for call in model_calls}
    for name, learner in learners.items():
        if name not in calls:
            raise UsageError(f"`learn`: no rule calls a model through `{name}`; {suggest_name(name, calls)}")
        if not isinstance(learner, Learner) or learner.predicate:
            raise UsageError(f"`learn`: `{name}` must be a new `Lora()`, `SoftPrompt()` or `LinearHead()`")
        call, learner.predicate = calls[name], name
        owner: Any = getattr(call.predicate.kernel, "__self__", None)
        if hasattr(owner, "base") and (relations := call.predicate.reads[len(owner.base.input_relations) :]):
            raise learner.create_error(f"its answers cannot be corrected by `{relations[0]}` during training")
        with Execution(job.options) as execution:
            learner.attach_predicate(CallSite(execution, call.types, call.span), owner)
        yield learner
