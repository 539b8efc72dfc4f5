"""The accounting behind prices and `--max-cost`: what a request reserves before it is sent, and what it is charged."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from neurodl.gateway.backend import Backend
from neurodl.gateway.dispatch.budget import Usage
from neurodl.gateway.request_group import RequestGroup


class CostEstimate(Struct, frozen=True):
    """The estimate for one batch. It is all zeros for a backend without prices or a token rate limit."""

    input_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    # In dollars, for the tokens that `TokenForecast` predicts.
    reserved_cost: float = 0

    @property
    def token_count(self) -> int:
        return self.input_tokens + self.output_tokens


class TokenForecast:
    """Predicts the tokens of one predicate's requests: per input, never fewer than an earlier input used."""

    def __init__(self) -> None:
        self.has_observations = False
        self._max_input_tokens = self._max_output_tokens = 0.0
        self._total_input_tokens = self._total_estimated_tokens = 0

    def add_observation(self, estimate: CostEstimate, usage: Usage) -> None:
        self.has_observations = True
        self._max_input_tokens = max(self._max_input_tokens, usage.input_tokens / estimate.input_count)
        self._max_output_tokens = max(self._max_output_tokens, usage.output_tokens / estimate.input_count)
        self._total_input_tokens += usage.input_tokens
        self._total_estimated_tokens += estimate.input_tokens

    def predict_tokens(self, input_count: int, input_tokens: int, output_tokens: int) -> tuple[float, float]:
        """Correct the backend's estimates `input_tokens` and `output_tokens` for `input_count` inputs."""
        # An estimate counts characters, and the tokens per character depend on the script and the tokenizer.
        correction = max(self._total_input_tokens / max(self._total_estimated_tokens, 1), 1)
        return (
            max(input_tokens * correction, self._max_input_tokens * input_count),
            self._max_output_tokens * input_count if self.has_observations else output_tokens,
        )


class CostAccount:
    """The reservations of one dispatch. It adds the settled costs to the statistics of `group`."""

    def __init__(self, group: RequestGroup, backend: Backend, forecast: TokenForecast) -> None:
        self._group, self._backend, self._forecast = group, backend, forecast
        self._reserved_cost = 0.0

    def estimate_cost(self, inputs: Sequence[Any]) -> CostEstimate:
        backend, task = self._backend, self._group.questions.task
        if not (backend.terms.has_price or backend.terms.tokens_per_minute):
            return CostEstimate()
        counts = len(inputs), backend.estimate_tokens(task, inputs), backend.estimate_output_tokens(task) * len(inputs)
        return CostEstimate(*counts, backend.terms.compute_cost(*self._forecast.predict_tokens(*counts)))

    def is_within_budget(self, estimate: CostEstimate, has_outstanding_requests: bool) -> bool:
        """Return whether `--max-cost` allows sending a batch with `estimate` now."""
        execution = self._group.execution
        if execution.options.max_cost is None or not self._backend.terms.compute_cost(1, 1):
            return True
        # The first request is sent alone, because only its reply has the real token counts.
        if has_outstanding_requests and not self._forecast.has_observations:
            return False
        total_cost = (execution.stats.cost or 0) + self._reserved_cost + estimate.reserved_cost
        return round(total_cost, 12) <= execution.options.max_cost

    def reserve_cost(self, estimate: CostEstimate) -> None:
        self._reserved_cost += estimate.reserved_cost

    def settle_cost(self, estimate: CostEstimate, usage: Usage, has_reply: bool) -> None:
        """Replace a reservation by `usage`. If a reply reports no tokens, `usage` is set to those of `estimate`."""
        stats, terms = self._group.stats, self._backend.terms
        stats.input_tokens += usage.input_tokens
        stats.output_tokens += usage.output_tokens
        self._reserved_cost -= estimate.reserved_cost
        if has_reply and not usage.input_tokens:
            usage.input_tokens = estimate.input_tokens
            usage.output_tokens = usage.output_tokens or estimate.output_tokens
        if estimate.input_count and (has_reply or usage.input_tokens):
            self._forecast.add_observation(estimate, usage)
        if terms.has_price:
            stats.cost = (stats.cost or 0) + terms.compute_cost(usage.input_tokens, usage.output_tokens)
