"""Maximum-likelihood estimation of a program's tags from observations, with L-BFGS."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from neurodl.api.program import Program
from neurodl.errors import DataError, UsageError
from neurodl.nn.module import Module, to_program
from neurodl.runtime.reporting.progress import Progress

_OUTPUT_RELATION = "observed_formula_number"


class Fitted(Struct, frozen=True):
    """The result of `fit_tags`."""

    program: Program
    # The program's source with the fitted tags. Comments and formatting are preserved.
    text: str
    # The mean over the observations.
    log_likelihood: float


def fit_tags(
    program: Program | str | os.PathLike[str],
    observations: Iterable[str] | Mapping[str, float],
    *,
    relations: Iterable[str] | None = None,
    facts: Mapping[str, Any] | None = None,
    steps: int = 200,
    **options: Any,
) -> Fitted:
    """Return the program with tags that locally maximize the likelihood of `observations`.

    Each observation is a formula that held in one independent trial, such as `wet() and not rain()`. A mapping gives
    each formula's count. Facts that a formula does not determine are marginalized out.
    """
    program = to_program(program)
    if isinstance(observations, str) or not (counts := Counter(observations)) or min(counts.values()) <= 0:
        raise UsageError("`observations` must be a list of formulas, or map each formula to a positive count")
    # Compiling them as evidence checks that each is one formula, and reports errors against its own text.
    program.create_job(facts, evidence=list(counts))
    rules = "".join(f"\nrel {_OUTPUT_RELATION}({index}) = {formula}" for index, formula in enumerate(counts))
    module = Module(
        program.with_text(program.source.text + rules),
        outputs={_OUTPUT_RELATION: range(len(counts))},
        log=True,
        facts=facts,
        learn_tags=True if relations is None else relations,
        **options,
    ).double()
    assert module.tags is not None
    frequencies = torch.tensor(list(counts.values()), dtype=torch.float64) / sum(counts.values())
    for formula, log_probability in zip(counts, module()[0].tolist(), strict=True):
        if log_probability == -torch.inf:
            raise DataError(f"the observation `{formula}` is impossible for all values of the tags")
    optimizer = torch.optim.LBFGS(
        module.parameters(), max_iter=steps, line_search_fn="strong_wolfe", tolerance_change=1e-12
    )
    with Progress(options.get("quiet", False)).track_task("fitting tags", unit="steps") as advance:

        def compute_loss() -> Tensor:
            advance(1)
            optimizer.zero_grad()
            loss = -(module()[0] @ frequencies)
            loss.backward()
            return loss

        optimizer.step(compute_loss)
    text = module.tags.text().removesuffix(rules)
    return Fitted(program.with_text(text), text, (module()[0] @ frequencies).item())
