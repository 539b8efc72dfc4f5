"""`PendingRequests`: the cache misses of one dispatch, coordinated with other runs so that each is sent once.

A request is locked before it is sent, and unlocked after its answer is committed. A request that another run has
locked goes to a queue, and is polled until its lock is released or times out.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from neurodl.gateway.backend import Reply
from neurodl.gateway.cache.single_flight import RequestLocks
from neurodl.gateway.cache.tables import CacheScope
from neurodl.gateway.faults import RowFault
from neurodl.gateway.questions import AnswersByModel
from neurodl.gateway.request_group import RequestGroup

if TYPE_CHECKING:
    from neurodl.gateway.cache.store import AnswerCache

_POLL_SECONDS, _SLOW_POLL_SECONDS = 0.02, 0.25
# After these timeouts, a request is sent although another run has locked it. The first is for a suspended run.
SUSPENDED_LOCK_TIMEOUT_SECONDS, LOCK_TIMEOUT_SECONDS = 1.0, 300.0


class _BlockedBatch(Struct):
    """Requests that other runs have held locked since `start_time`."""

    indices: list[int]
    start_time: float
    next_poll_time: float


class PendingRequests(ExitStack):
    """A context manager that owns the locks and the progress bar. Its methods exchange indices into `keys`.

    If `cache` is None, nothing is locked and the answers are kept in memory, in `group.task_memo`.
    """

    def __init__(self, group: RequestGroup, keys: Sequence[bytes], cache: AnswerCache | None) -> None:
        super().__init__()
        assert group.origin
        self.keys, self._group, self._cache = keys, group, cache
        self._scope = CacheScope(group.backend.name, group.origin, group.task_digest)
        self._locks = self.enter_context(RequestLocks(cache.directory, group.scope_digest)) if cache else None
        progress_task = group.execution.progress.track_task(group.questions.predicate, len(keys))
        self._add_progress = self.enter_context(progress_task)
        self.unfinished_count = len(keys)
        self._blocked_batches: deque[_BlockedBatch] = deque()

    @property
    def is_waiting(self) -> bool:
        return bool(self._blocked_batches) and not self._group.has_model_conflict

    def _advance_progress(self, finished_count: int) -> None:
        self.unfinished_count -= finished_count
        self._add_progress(finished_count)

    def claim_next_batch(self, batches: Iterator[Sequence[int]]) -> list[int]:
        """Lock the next batch and return its indices in `keys`. Return `[]` if none can be locked now."""
        now = time.monotonic()
        # After a conflict the run will fail, so only the requests in flight are completed.
        while not self._group.has_model_conflict:
            if self._blocked_batches and self._blocked_batches[0].next_poll_time <= now:
                blocked = self._blocked_batches.popleft()
                indices = self._claim_indices(blocked.indices, blocked.start_time, now)
            elif batch := next(batches, None):
                indices = self._claim_indices(list(batch), now, now)
            else:
                break
            if indices:
                return indices
        return []

    def _claim_indices(self, indices: list[int], start_time: float, now: float) -> list[int]:
        """Return the `indices` that this run must send, and queue those that another run has locked."""
        if not (self._cache and self._locks):
            return indices
        index_by_key, blocked_indices = {}, []
        is_long_wait = now - start_time > SUSPENDED_LOCK_TIMEOUT_SECONDS
        has_timed_out = now - start_time > LOCK_TIMEOUT_SECONDS
        for index in indices:
            key = self.keys[index]
            if self._locks.try_lock(key) or has_timed_out or (is_long_wait and self._locks.is_owner_suspended(key)):
                index_by_key[key] = index
            else:
                blocked_indices.append(index)
        if blocked_indices:
            next_poll_time = now + (_SLOW_POLL_SECONDS if is_long_wait else _POLL_SECONDS)
            self._blocked_batches.append(_BlockedBatch(blocked_indices, start_time, next_poll_time))
        # These keys were misses at the first lookup, so a second lookup is needed only if another run has written.
        # That run commits its answers before it unlocks their keys.
        if index_by_key and self._cache.has_other_writers():
            hits_by_model = self._cache.find_answers(self._scope, index_by_key)
            self._group.add_answers(hits_by_model, "cached")
            for hits in hits_by_model.values():
                self._locks.unlock_keys(hits)
                self._group.stats.hits += len(hits)
                self._advance_progress(len(hits))
        return [index for key, index in index_by_key.items() if key not in self._group.answers]

    def store_outcomes(self, outcomes: Sequence[tuple[int, Reply | RowFault]]) -> None:
        """Commit the answers among `outcomes`, record the row errors, and unlock their requests."""
        stats, memo = self._group.stats, self._group.task_memo
        answers_by_model: AnswersByModel = {}
        for index, outcome in outcomes:
            if isinstance(outcome, RowFault):
                memo.row_errors[self.keys[index]] = outcome
                stats.failures += 1
            else:
                answers = answers_by_model.setdefault(outcome.response_model, {})
                answers[self.keys[index]] = msgspec.json.encode(outcome.answer)
        for response_model, answers in answers_by_model.items():
            if self._cache:
                self._cache.store_answers(self._scope, response_model, answers.items())
            else:
                memo.answers.setdefault(response_model, {}).update(answers)
        if self._locks:
            self._locks.unlock_keys(self.keys[index] for index, _ in outcomes)
        self._group.add_answers(answers_by_model, "new")
        self._advance_progress(len(outcomes))
