"""`Dispatcher`: an event loop that sends batches to a backend through a sliding window, and retries failures.

It ends when every request has an outcome, a budget is spent, or a request fails permanently. A transient error
is retried with backoff, a malformed reply is retried at once, and a batch that raises `RowFault` is bisected.
"""

import heapq
import math
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import Struct

from neurodl.errors import LimitError, ModelError
from neurodl.gateway.backend import Backend, Reply
from neurodl.gateway.dispatch.budget import CURRENT_USAGE, CallBudget, CallBudgetExceededError, Usage
from neurodl.gateway.dispatch.congestion_control import AimdLimiter, get_retry_delay
from neurodl.gateway.dispatch.costs import CostAccount, CostEstimate, TokenForecast
from neurodl.gateway.dispatch.pending_requests import PendingRequests
from neurodl.gateway.faults import BadInput, BadReply, Deferred, RowFault, Transient
from neurodl.gateway.request_group import RequestGroup

# How long requests in flight are still awaited after Ctrl-C or a `LimitError`.
_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.05


class _RequestBatch(Struct, order=True):
    # Before the batch is sent: the earliest time to send it. Afterwards: the time at which it was sent.
    send_time: float
    indices: list[int]
    failure_count: int = 0
    bad_reply_count: int = 0
    outcome: Sequence[Reply | RowFault] | BaseException = ()
    estimate: CostEstimate = CostEstimate()
    usage: Usage | None = None


class Dispatcher:
    """Only `Backend.answer` runs on other threads, and only for a server or cluster workers.

    A batch counts as in flight until its outcomes are committed, so a killed run loses at most one window of answers.
    """

    def __init__(
        self,
        group: RequestGroup,
        backend: Backend,
        pending: PendingRequests,
        limiter: AimdLimiter,
        forecast: TokenForecast,
    ) -> None:
        """`backend` is `group.backend`, or a proxy that batches and answers for it."""
        self._group, self._backend, self._pending, self._limiter = group, backend, pending, limiter
        self._costs = CostAccount(group, backend, forecast)
        self._task, self._calls_per_input = group.questions.task, group.calls_per_input
        self._inputs = list(map(group.get_input, pending.keys))
        max_calls = None if group.stats.is_auxiliary else group.execution.options.max_calls
        self._budget = CallBudget(math.inf if max_calls is None else max_calls - group.execution.stats.model_calls)
        self._may_follow_up = backend.may_follow_up(self._task)
        self._unsent_batches = iter(backend.batches(self._task, self._inputs))
        self._retry_heap: list[_RequestBatch] = []
        self._finished_batches: SimpleQueue[_RequestBatch] = SimpleQueue()
        # Batches that wait for a Batch API, and those whose results it has delivered. Both keep their reservations.
        self._deferred_batches: list[_RequestBatch] = []
        self._delivered_batches: list[_RequestBatch] = []
        self._in_flight_count = 0
        self._is_paused = self._is_budget_spent = self.has_reached_max_cost = False
        self._unstored_outcomes: list[tuple[int, Reply | RowFault]] = []
        self._errors: list[tuple[int, ModelError]] = []
        self._unexpected_error: BaseException | None = None
        # The calls that the model processed, without those that a server rejected.
        self.call_count = 0

    def run(self) -> None:
        operation_name = f"calling {self._backend.name} for `{self._group.questions.predicate}`"
        try:
            while True:
                self._group.execution.check_limits(operation_name)
                self._fill_window()
                if not self._in_flight_count:
                    is_delayed = self._is_paused or any(
                        batch.send_time > time.monotonic() for batch in self._retry_heap
                    )
                    if self._deferred_batches and not (self._is_stopping or is_delayed):
                        self._backend.wait_for_deferred()
                        self._delivered_batches, self._deferred_batches = self._deferred_batches[::-1], []
                        continue
                    has_work = self._retry_heap or self._is_paused or self._pending.is_waiting
                    if self._is_stopping or not (has_work and self._pending.unfinished_count):
                        break
                self._collect_results(self._get_wait_seconds())
        except KeyboardInterrupt, LimitError:
            deadline = time.monotonic() + _GRACE_SECONDS
            self._collect_results(0)
            while self._in_flight_count and time.monotonic() < deadline:
                self._collect_results(_POLL_SECONDS)
            raise
        if self._unexpected_error:
            raise self._unexpected_error
        if self._errors:
            index, error = min(self._errors, key=lambda entry: entry[0])
            raise self._group.create_row_error(self._pending.keys[index], error) from error

    @property
    def _is_stopping(self) -> bool:
        return bool(self._errors or self._unexpected_error or self._is_budget_spent)

    @property
    def _outstanding_count(self) -> int:
        return self._in_flight_count + len(self._deferred_batches) + len(self._delivered_batches)

    def _get_wait_seconds(self) -> float:
        """Return the time until a delayed batch may be sent, or until the next check of the limits."""
        retry_time = self._retry_heap[0].send_time if self._retry_heap else 0
        wait_seconds = max(self._limiter.resume_time, retry_time) - time.monotonic()
        return wait_seconds if 0 < wait_seconds < _POLL_SECONDS else _POLL_SECONDS

    def _fill_window(self) -> None:
        window = int(self._limiter.window) if self._backend.remote else max(self._backend.workers, 1)
        while self._in_flight_count < window and not self._is_stopping:
            if self._delivered_batches:
                self._start_batch(self._delivered_batches.pop())
                continue
            self._is_paused = time.monotonic() < self._limiter.resume_time
            if self._is_paused:
                return
            # A reply whose follow-up is over budget is wasted, so each request in flight reserves one more call.
            reserved_calls = self._outstanding_count + 1 if self._may_follow_up and self._outstanding_count else 0
            if self._budget.remaining_calls < self._calls_per_input + reserved_calls:
                # The server may still reject a request in flight, which refunds its calls.
                self._is_budget_spent = not self._outstanding_count
                return
            if self._retry_heap and self._retry_heap[0].send_time <= time.monotonic():
                batch = heapq.heappop(self._retry_heap)
            # Batches that await a retry occupy the window too, or an unreachable server would be sent every input.
            elif self._in_flight_count + len(self._retry_heap) < window and (
                indices := self._pending.claim_next_batch(self._unsent_batches)
            ):
                batch = _RequestBatch(0, indices)
            else:
                return
            batch.estimate = self._costs.estimate_cost([self._inputs[index] for index in batch.indices])
            if self._costs.is_within_budget(batch.estimate, bool(self._outstanding_count)):
                self._send_batch(batch)
            elif len(batch.indices) > 1 and not self._outstanding_count:
                self._bisect_batch(batch)
            else:
                batch.send_time = 0
                heapq.heappush(self._retry_heap, batch)
                self._is_budget_spent = self.has_reached_max_cost = not self._outstanding_count
                return

    def _bisect_batch(self, batch: _RequestBatch) -> None:
        middle = len(batch.indices) // 2
        for half in batch.indices[:middle], batch.indices[middle:]:
            heapq.heappush(self._retry_heap, _RequestBatch(0, half, bad_reply_count=batch.bad_reply_count))

    def _send_batch(self, batch: _RequestBatch) -> None:
        reserved_count = self._budget.reserve_inputs(len(batch.indices), self._calls_per_input)
        if reserved_count < len(batch.indices):
            heapq.heappush(self._retry_heap, _RequestBatch(0, batch.indices[reserved_count:]))
            del batch.indices[reserved_count:]
            if not reserved_count:
                return
            batch.estimate = self._costs.estimate_cost([self._inputs[index] for index in batch.indices])
        self._costs.reserve_cost(batch.estimate)
        self._delay_next_request(1, batch.estimate.token_count)
        self._start_batch(batch)

    def _delay_next_request(self, request_count: int, token_count: int) -> None:
        """Space requests evenly, because providers enforce a limit per minute over shorter periods too."""
        if (interval_seconds := self._backend.terms.compute_interval(request_count, token_count)) > 0:
            self._limiter.resume_time = max(self._limiter.resume_time, time.monotonic()) + interval_seconds

    def _start_batch(self, batch: _RequestBatch) -> None:
        if batch.usage and isinstance(batch.outcome, Deferred):
            # The repeated `answer` counts these follow-ups again.
            self._budget.refund_calls(batch.usage.follow_up_count)
        batch.send_time = time.monotonic()
        if self._backend.remote or self._backend.workers:
            try:
                # A daemon thread, so that a hanging request cannot delay the exit after Ctrl-C.
                threading.Thread(target=self._call_backend, args=(batch,), daemon=True).start()
            except RuntimeError:
                # A container may limit the number of threads.
                self._call_backend(batch)
        else:
            self._call_backend(batch)
        self._in_flight_count += 1

    def _call_backend(self, batch: _RequestBatch) -> None:
        batch.usage = Usage(self._budget)
        CURRENT_USAGE.set(batch.usage)
        try:
            inputs = [self._inputs[index] for index in batch.indices]
            if self._backend.is_streaming:
                self._stream_outcomes(batch, inputs)
            else:
                batch.outcome = self._backend.answer(self._task, inputs)
        except BaseException as error:
            # A copy has no traceback, which would keep the tensors of an oversized batch in memory.
            batch.outcome = type(error)(str(error)) if type(error) is RowFault else error
        self._finished_batches.put(batch)

    def _stream_outcomes(self, batch: _RequestBatch, inputs: Sequence[Any]) -> None:
        """Commit each outcome when it arrives. After an exception, `batch` keeps only its unanswered requests."""
        unanswered = dict(enumerate(batch.indices))
        try:
            with closing(self._backend.stream_answers(self._task, inputs)) as stream:
                for outcomes in filter(None, stream):
                    finished = _RequestBatch(0, list(map(unanswered.pop, outcomes)), 0, batch.bad_reply_count)
                    finished.outcome, finished.usage = list(outcomes.values()), Usage(self._budget)
                    self._handle_result(finished)
                    self._collect_results(0)
                    if self._errors:
                        unanswered.clear()
                        break
        finally:
            batch.indices = list(unanswered.values())

    def _collect_results(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for a batch, handle all finished batches, and commit their outcomes together."""
        with suppress(Empty):
            batch = self._finished_batches.get(timeout=timeout)
            while True:
                self._in_flight_count -= 1
                self._handle_result(batch)
                batch = self._finished_batches.get_nowait()
        if self._unstored_outcomes:
            self._pending.store_outcomes(self._unstored_outcomes)
            self._unstored_outcomes = []

    def _handle_result(self, batch: _RequestBatch) -> None:
        outcome, indices = batch.outcome, batch.indices
        if isinstance(outcome, Deferred):
            self._deferred_batches.append(batch)
            return
        self._settle_usage(batch)
        if isinstance(outcome, RowFault) and len(indices) == 1:
            outcome = [outcome]
        if isinstance(outcome, CallBudgetExceededError):
            self.call_count += self._calls_per_input * len(indices)
            return
        if isinstance(outcome, BaseException):
            self._budget.refund_calls(self._calls_per_input * len(indices))
            self._handle_failure(batch, outcome)
            return
        self._limiter.record_success()
        retry_indices = []
        for index, reply in zip(indices, outcome, strict=True):
            if isinstance(reply, BadInput):
                self._budget.refund_calls(self._calls_per_input)
            else:
                self.call_count += self._calls_per_input
            if isinstance(reply, BadReply) and batch.bad_reply_count < self._group.backend.retries(self._task):
                retry_indices.append(index)
            elif isinstance(reply, RowFault) and not self._group.questions.keep_going:
                self._errors.append((index, reply))
            else:
                self._unstored_outcomes.append((index, reply))
        if retry_indices:
            heapq.heappush(self._retry_heap, _RequestBatch(0, retry_indices, bad_reply_count=batch.bad_reply_count + 1))

    def _settle_usage(self, batch: _RequestBatch) -> None:
        """Replace the reservation of a finished batch by what it used."""
        usage, outcomes = batch.usage, () if isinstance(batch.outcome, BaseException) else batch.outcome
        assert usage
        replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
        usage.input_tokens += sum(reply.input_tokens for reply in replies)
        usage.output_tokens += sum(reply.output_tokens for reply in replies)
        self.call_count += usage.follow_up_count
        has_reply = bool(replies) or any(isinstance(outcome, BadReply) for outcome in outcomes)
        self._costs.settle_cost(batch.estimate, usage, has_reply)
        excess_tokens = usage.input_tokens + usage.output_tokens - batch.estimate.token_count
        self._delay_next_request(usage.follow_up_count, excess_tokens)

    def _handle_failure(self, batch: _RequestBatch, error: BaseException) -> None:
        if isinstance(error, RowFault):
            self._bisect_batch(batch)
        elif isinstance(error, Transient):
            self._schedule_retry(batch, error)
        elif isinstance(error, ModelError):
            self._errors.append((min(batch.indices), error))
        else:
            self._unexpected_error = self._unexpected_error or error

    def _schedule_retry(self, batch: _RequestBatch, error: Transient) -> None:
        # A 429 reflects the server's load, so its failure count is shared by all requests.
        if error.throttled:
            failure_count = self._limiter.record_throttle(batch.send_time, self._in_flight_count + 1)
        else:
            failure_count = batch.failure_count = batch.failure_count + 1
            # Concurrency itself may cause the failures, as when a server's slots share one context window.
            if failure_count > 1:
                self._limiter.halve_window(batch.send_time, self._in_flight_count + 1)
        delay_seconds = get_retry_delay(error, failure_count)
        if delay_seconds is None:
            detail = f"tried {failure_count} times" if failure_count > 1 else f"it asks to wait {error.retry_after:g} s"
            self._errors.append((min(batch.indices), ModelError(f"{error} ({detail})")))
            return
        batch.send_time = time.monotonic() + delay_seconds
        if error.throttled:
            self._limiter.resume_time = max(self._limiter.resume_time, batch.send_time)
        heapq.heappush(self._retry_heap, batch)
