"""`Gateway`: a read-through cache in front of model backends, which also enforces the limits on calls.

The cache and the dispatcher are imported on first use, so compiling loads neither and a cached run only the cache.
"""

import time
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from neurodl.errors import LimitError, ModelError, UsageError
from neurodl.gateway.backend import Backend, Origin
from neurodl.gateway.lookup import find_hits
from neurodl.gateway.questions import GatewayResults, Questions, count_answers
from neurodl.gateway.request_group import RequestGroup
from neurodl.runtime.execution import Execution
from neurodl.runtime.reporting.stats import ModelStats, format_cost
from neurodl.values.escapes import escape_controls

if TYPE_CHECKING:
    from neurodl.gateway.cache.store import AnswerCache
    from neurodl.gateway.dispatch.congestion_control import AimdLimiter
    from neurodl.gateway.dispatch.costs import TokenForecast

DEFAULT_MAX_REMOTE_CALLS = 10_000


class Gateway:
    """One execution's access to models. Get it with `execution.service(Gateway)`."""

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._origins: dict[Backend, Origin | None] = {}
        # By `Backend.instance_name`.
        self._limiters: dict[str, AimdLimiter] = {}
        # By scope and predicate, because the token counts of one prompt do not predict those of another.
        self._forecasts: dict[tuple[bytes, str], TokenForecast] = {}
        self._remote_call_count = 0
        # By `Backend.model_key` and task digest: the keys that the statistics already count as a hit or a call.
        self._counted_keys: dict[tuple[str, bytes], set[bytes]] = {}

    @cached_property
    def _cache(self) -> AnswerCache | None:
        if self._execution.options.no_cache:
            return None
        from neurodl.gateway.cache.store import AnswerCache, get_cache_directory

        cache = self._execution.enter_context(AnswerCache(get_cache_directory(self._execution.options.cache)))
        if not self._execution.options.dry_run:
            # On a full disk, the old format is read without migration.
            with suppress(LimitError):
                cache.migrate_format()
        return cache

    def ask(self, backend: Backend, questions: Questions) -> GatewayResults:
        """Return one answer for each input, and send only the cache misses to `backend`.

        Raise `ModelError` or `LimitError` if an input gets no answer, except in a dry run and for a `RowFault` under
        `questions.keep_going`.
        """
        start_time = time.perf_counter()
        stats = self._execution.stats.models.setdefault(questions.predicate, ModelStats())
        stats.is_auxiliary = questions.is_auxiliary and not backend.remote
        try:
            group = RequestGroup(self._execution, backend, questions, stats)
            self._collect_answers(group)
            return group.build_results()
        finally:
            stats.seconds += time.perf_counter() - start_time

    def _collect_answers(self, group: RequestGroup) -> None:
        backend, questions, options = group.backend, group.questions, self._execution.options
        self._add_cache_hits(group)
        counted_keys = self._counted_keys.setdefault((backend.model_key, group.task_digest), set())
        group.stats.hits += len(group.answers) - len(counted_keys & group.answers.keys())
        missing_keys = group.get_missing_keys()
        if missing_keys and options.dry_run:
            new_inputs = [group.get_input(key) for key in missing_keys if key not in counted_keys]
            group.stats.calls += len(new_inputs) * group.calls_per_input
            group.stats.input_tokens += (input_tokens := backend.estimate_tokens(questions.task, new_inputs))
            if backend.terms.has_price:
                output_tokens = backend.estimate_output_tokens(questions.task) * len(new_inputs)
                group.stats.cost = (group.stats.cost or 0) + backend.terms.compute_cost(input_tokens, output_tokens)
        elif missing_keys and options.cached_only:
            raise ModelError(
                f"{questions.span}: the cache has no answer from {backend.name} for {len(missing_keys):,} of the "
                f"{len(group.row_by_key):,} inputs of `{questions.predicate}`, and `--cached-only` allows no calls; "
                f"the first is {escape_controls(questions.describe(group.row_by_key[missing_keys[0]]))}"
            )
        elif missing_keys:
            self._send_misses(group, missing_keys)
        counted_keys.update(group.row_by_key)

    def _add_cache_hits(self, group: RequestGroup) -> None:
        """Set `group.origin` and add its cached answers. An unknown origin is resolved only if a request is needed."""
        backend, options = group.backend, self._execution.options
        cache = self._cache if backend.cacheable else None
        if backend not in self._origins:
            self._origins[backend] = backend.origin()
        group.origin, hits = find_hits(group, cache, self._origins[backend])
        miss_count = len(group.row_by_key) - count_answers(hits)
        if miss_count and not (self._origins[backend] or options.dry_run or options.cached_only):
            # Checked first, because `resolve` may download the model.
            self._check_call_limit(group, miss_count)
            self._origins[backend] = backend.resolve()
            group.origin, hits = find_hits(group, cache, self._origins[backend])
        group.add_answers(hits, "cached")

    def _send_misses(self, group: RequestGroup, keys: list[bytes]) -> None:
        from neurodl.gateway.dispatch.congestion_control import AimdLimiter
        from neurodl.gateway.dispatch.costs import TokenForecast
        from neurodl.gateway.dispatch.dispatcher import Dispatcher
        from neurodl.gateway.dispatch.pending_requests import PendingRequests

        execution, backend = self._execution, group.backend
        cache = self._cache if backend.cacheable else None
        self._check_call_limit(group, len(keys))
        if execution.options.max_cost is not None and backend.remote and not backend.terms.has_price:
            raise UsageError(
                f"{group.location} calls {backend.instance_name}, whose price `--max-cost` does not know; use an "
                "endpoint that has `input_price` and `output_price` in the configuration file"
            )
        if cache and not cache.open_for_writing():
            execution.progress.warn_once(f"the cache in {cache.directory} is read-only, so new answers are not kept")
            cache = None
        if execution.options.cluster and (spec := backend.portable(group.questions.task)):
            from neurodl.gateway.dispatch.cluster_backend import ClusterBackend

            assert group.origin
            backend = ClusterBackend(backend, spec, group.origin, execution)
        with PendingRequests(group, keys, cache) as pending:
            limiter = self._limiters.setdefault(backend.instance_name, AimdLimiter())
            forecast = self._forecasts.setdefault((group.scope_digest, group.location), TokenForecast())
            dispatcher = Dispatcher(group, backend, pending, limiter, forecast)
            try:
                dispatcher.run()
            finally:
                group.stats.calls += dispatcher.call_count
                self._remote_call_count += dispatcher.call_count if backend.remote else 0
        if unsent_keys := group.get_missing_keys():
            raise self._create_limit_error(group, len(unsent_keys), dispatcher.has_reached_max_cost)

    def _check_call_limit(self, group: RequestGroup, input_count: int) -> None:
        """Raise `LimitError` if the default limit excludes any of the inputs, or `max_calls` excludes all of them."""
        max_calls = self._execution.options.max_calls
        if max_calls is None or group.stats.is_auxiliary:
            remote_call_count = self._remote_call_count + input_count * group.calls_per_input
            has_default_limit = group.backend.remote and self._execution.options.max_cost is None
            is_over_limit = has_default_limit and remote_call_count > DEFAULT_MAX_REMOTE_CALLS
        else:
            is_over_limit = self._execution.stats.model_calls + group.calls_per_input > max_calls
        if is_over_limit:
            raise self._create_limit_error(group, input_count)

    def _create_limit_error(self, group: RequestGroup, input_count: int, is_cost_limit: bool = False) -> LimitError:
        call_count = input_count * group.calls_per_input
        prefix = f"{group.location} needs {call_count:,} more calls to {group.backend.instance_name}"
        if is_cost_limit:
            spent, limit = (
                format_cost(cost or 0) for cost in (self._execution.stats.cost, self._execution.options.max_cost)
            )
            return LimitError(
                f"{prefix}, but the run has spent {spent}, "
                f"and the next call could exceed its limit of {limit} (`--max-cost`)"
            )
        if (max_calls := self._execution.options.max_calls) is not None:
            return LimitError(f"{prefix}, but the run has reached its limit of {max_calls:,} (`--max-calls`)")
        return LimitError(
            f"{prefix}, and a run makes at most {DEFAULT_MAX_REMOTE_CALLS:,} remote calls by default; allow them with "
            f"`--max-calls {self._execution.stats.model_calls + call_count}`, or try a few rows with `--sample`"
        )
