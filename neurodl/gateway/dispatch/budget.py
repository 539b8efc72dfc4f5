"""The accounting behind `--max-calls`: what a request reserves before it is sent, and what it used."""

import threading
from contextvars import ContextVar

from msgspec import Struct


class CallBudgetExceededError(Exception):
    """A follow-up request would exceed the budget."""


class CallBudget:
    """Calls are reserved before they are made, and refunded if the model did not process them."""

    def __init__(self, max_calls: float) -> None:
        self.remaining_calls = max_calls
        self._lock = threading.Lock()

    def reserve_inputs(self, input_count: int, calls_per_input: int) -> int:
        """Reserve the calls for up to `input_count` inputs, and return the number of inputs that fit."""
        with self._lock:
            if input_count * calls_per_input > self.remaining_calls:
                input_count = int(self.remaining_calls // calls_per_input)
            self.remaining_calls -= input_count * calls_per_input
            return input_count

    def refund_calls(self, call_count: int) -> None:
        with self._lock:
            self.remaining_calls += call_count


class Usage(Struct):
    """What one call of `Backend.answer` has used, whether or not it succeeds."""

    budget: CallBudget
    follow_up_count: int = 0
    input_tokens: int = 0
    output_tokens: int = 0


# The usage of the `Backend.answer` call that the current thread runs.
CURRENT_USAGE: ContextVar[Usage] = ContextVar("usage")


def count_follow_up() -> None:
    """Count a request beyond `Backend.calls`. Call this before sending it, and let any exception propagate."""
    usage = CURRENT_USAGE.get()
    if not usage.budget.reserve_inputs(1, 1):
        raise CallBudgetExceededError
    usage.follow_up_count += 1


def record_usage(input_tokens: int, output_tokens: int) -> None:
    """Count tokens that no `Reply` reports. A server charges for them even if its reply turns out to be unusable."""
    usage = CURRENT_USAGE.get()
    usage.input_tokens += input_tokens
    usage.output_tokens += output_tokens
