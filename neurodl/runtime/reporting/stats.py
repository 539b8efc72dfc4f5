"""Counters and timers of an execution, by rule and by model, and their `--stats` tables."""

import math
import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from msgspec import Struct

from neurodl.errors import Span

_MAX_RULES_SHOWN = 50
_MAX_TEXT_LENGTH = 72
_MODEL_COLUMNS = {
    "seconds": "seconds",
    "calls": "calls",
    "hits": "hits",
    "tokens in": "input_tokens",
    "tokens out": "output_tokens",
    "failures": "failures",
}


class RuleStats(Struct):
    seconds: float = 0.0
    rounds: int = 0
    # The rows derived, before deduplication.
    rows: int = 0


class ModelStats(Struct):
    calls: int = 0
    hits: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    failures: int = 0
    seconds: float = 0.0
    # In dollars. None if the model has no known price.
    cost: float | None = None
    # The inputs whose answers did not come from this model, but from a proxy or from candidate selection.
    approximated: int = 0
    # Whether these are local computations of an approximation, which `model_calls` and `max_calls` exclude.
    is_auxiliary: bool = False


class Stats(Struct):
    seconds: float = 0.0
    rules: dict[Span, RuleStats] = {}
    # By predicate.
    models: dict[str, ModelStats] = {}
    # Derivations dropped by an operation that failed, such as a division by zero.
    failed: dict[Span, int] = {}
    # The number of model batches and recursion partitions that were sent to a cluster.
    remote_tasks: int = 0
    # In a dry run: the locations that dropped rows for a missing tensor, with the functions that would return it.
    missing_tensors: dict[Span, set[str]] = {}
    # In a dry run: how many of `model_calls` early stopping may skip, depending on answers that are not cached.
    optional_calls: int = 0
    paused_seconds: float = 0.0

    def read_rule_clock(self) -> float:
        return time.perf_counter() - self.paused_seconds

    @contextmanager
    def pause_rule_clock(self) -> Iterator[None]:
        """Exclude the block from the enclosing rule's time. Rules that run inside it time themselves."""
        paused_at = self.read_rule_clock()
        yield
        self.paused_seconds = time.perf_counter() - paused_at

    @contextmanager
    def count_optional_calls(self, is_optional: bool = True) -> Iterator[None]:
        """If `is_optional`, record that a real run may skip the calls that a dry run counts in the block."""
        required_count = self.model_calls - self.optional_calls
        yield
        if is_optional:
            self.optional_calls = self.model_calls - required_count

    @property
    def model_calls(self) -> int:
        return sum(model.calls for model in self.models.values() if not model.is_auxiliary)

    @property
    def cache_hits(self) -> int:
        return sum(model.hits for model in self.models.values() if not model.is_auxiliary)

    @property
    def cost(self) -> float | None:
        """The dollars spent on models with known prices, or None if there are none."""
        costs = [model.cost for model in self.models.values() if model.cost is not None]
        return sum(costs) if costs else None

    def format_model_table(self, attribute_by_header: dict[str, str]) -> list[str]:
        """Return a table with these attributes of each `ModelStats`, and its cost if any price is known."""
        formats = {"seconds": "{:.3f}".format, "cost": format_cost}
        attribute_by_header = attribute_by_header | ({} if self.cost is None else {"cost": "cost"})
        if any(model.approximated for model in self.models.values()):
            attribute_by_header["approximated"] = "approximated"
        rows = [
            [
                *(formats.get(field, "{:,}".format)(getattr(model, field)) for field in attribute_by_header.values()),
                name + " (local, not in the total)" * model.is_auxiliary,
            ]
            for name, model in sorted(self.models.items())
        ]
        return format_aligned_table([*attribute_by_header, "model"], rows)

    def __str__(self) -> str:
        slowest = sorted(self.rules.items(), key=lambda item: -item[1].seconds)
        rules = [
            (f"{rule.seconds:.3f}", f"{rule.rounds:,}", f"{rule.rows:,}", _format_span(span))
            for span, rule in slowest[:_MAX_RULES_SHOWN]
        ]
        spans = sorted(self.failed, key=lambda span: (span.source.name, span.start))
        failed = [(f"{self.failed[span]:,}", _format_span(span)) for span in spans]
        lines = format_aligned_table(("seconds", "rounds", "rows", "rule"), rules)
        if len(slowest) > _MAX_RULES_SHOWN:
            lines.append(f"and {len(slowest) - _MAX_RULES_SHOWN:,} faster rules\n")
        lines += self.format_model_table(_MODEL_COLUMNS)
        lines += format_aligned_table(("dropped", "failed operation"), failed)
        total = f"total: {self.seconds:.3f} s, {self.model_calls:,} model calls, {self.cache_hits:,} cache hits"
        remote = f", {self.remote_tasks:,} remote tasks" if self.remote_tasks else ""
        cost = "" if self.cost is None else f", {format_cost(self.cost)}"
        return "\n".join([*lines, total + cost + remote])


class Timed(Protocol):
    """A counter with a mutable `seconds` field, such as `RuleStats`."""

    seconds: float


@contextmanager
def scale_to_elapsed_time(timers: Collection[Timed]) -> Iterator[None]:
    """Scale the seconds that parallel work in the block adds to `timers`, so that their sum is wall-clock time."""
    initial_seconds = {id(timer): timer.seconds for timer in timers}
    start_time = time.perf_counter()
    yield
    elapsed_seconds = time.perf_counter() - start_time
    increments = [timer.seconds - initial_seconds.get(id(timer), 0) for timer in timers]
    if (total_seconds := sum(increments)) > elapsed_seconds:
        for timer, increment in zip(timers, increments, strict=True):
            timer.seconds -= increment * (1 - elapsed_seconds / total_seconds)


def format_aligned_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a table's lines and a blank line, or [] without `rows`. All columns but the last are right-aligned."""
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)][:-1]
    lines = ["  ".join([*map(str.rjust, row, widths), row[-1]]) for row in (headers, *rows)]
    return [*lines, ""] if rows else []


def format_cost(dollars: float | None) -> str:
    """Show cents, and more decimals for an amount that has fewer than three significant digits in cents."""
    if dollars is None:
        return "-"
    decimals = max(2, 2 - math.floor(math.log10(dollars))) if dollars else 2
    return "$" + re.sub(r"(\.\d\d\d*?)0*$", r"\1", f"{dollars:,.{decimals}f}")


def _format_span(span: Span) -> str:
    text = " ".join(span.text[: 4 * _MAX_TEXT_LENGTH].split())
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[: _MAX_TEXT_LENGTH - 3] + "..."
    return f"{span.source.name}:{span.line}  {text}"
