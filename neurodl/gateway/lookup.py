"""Looks up the existing answers of a `RequestGroup` in the answer cache and in the in-memory memo.

If the backend's origin is unknown, the lookup selects the recorded origin with the most answers. The precision
`auto` falls back to float32 answers. If the backend has an answer version, the last fallback is the answers of version
0 that the backend declares still valid.
"""

from collections.abc import Set
from typing import TYPE_CHECKING

import msgspec

from neurodl.gateway.backend import Origin
from neurodl.gateway.cache.tables import CacheScope
from neurodl.gateway.questions import AnswersByModel, compute_digests, count_answers
from neurodl.gateway.request_group import RequestGroup

if TYPE_CHECKING:
    from neurodl.gateway.cache.store import AnswerCache

type LookupResult = tuple[Origin | None, AnswersByModel]


def find_hits(group: RequestGroup, cache: AnswerCache | None, origin: Origin | None) -> LookupResult:
    """Return `origin`, or the best recorded origin if it is None, with its answers for the keys of `group`."""
    origin, hits = _find_task_answers(group, cache, origin, group.task_digest, group.row_by_key.keys())
    if group.precision not in ("auto", "float32"):
        return origin, hits
    if group.precision == "auto" and (missing_keys := set(group.row_by_key).difference(*hits.values())):
        origin, candidates = _find_task_answers(group, cache, origin, group.float32_task_digest, missing_keys)
        for response_model, answers in candidates.items():
            hits.setdefault(response_model, {}).update(answers)
    if not group.answer_version or count_answers(hits) == len(group.row_by_key):
        return origin, hits
    task, missing_keys = group.questions.task, set(group.row_by_key).difference(*hits.values())
    origin, candidates = _find_task_answers(group, cache, origin, compute_digests([task])[0], missing_keys)
    for response_model, answers in candidates.items():
        for key, answer in answers.items():
            if not group.backend.is_unversioned_answer_valid(task, group.get_input(key), msgspec.json.decode(answer)):
                if not group.execution.options.cached_only:
                    continue
                group.execution.progress.warn_once(
                    f"warning: {group.location} uses answers that an earlier release "
                    "cached and that may be wrong; run without `--cached-only` to recompute them"
                )
            hits.setdefault(response_model, {})[key] = answer
    return origin, hits


def _find_task_answers(
    group: RequestGroup, cache: AnswerCache | None, origin: Origin | None, task_digest: bytes, keys: Set[bytes]
) -> LookupResult:
    model = group.backend.name
    if origin is not None:
        hits = cache.find_answers(CacheScope(model, origin, task_digest), keys, verify_misses=True) if cache else {}
        if memo := group.memo.tasks.get((origin, task_digest)):
            for response_model, answers in memo.answers.items():
                if new_keys := set(keys & answers.keys()).difference(*hits.values()):
                    hits.setdefault(response_model, {}).update((key, answers[key]) for key in new_keys)
        return origin, hits
    best: LookupResult = None, {}
    if not cache:
        return best
    for index, origin in enumerate(filter(group.backend.accepts, cache.list_origins(model, task_digest))):
        if index:
            # A corrupt page may have hidden the answers of the preferred origin.
            cache.verify_structure()
        hits = cache.find_answers(CacheScope(model, origin, task_digest), keys, verify_misses=True)
        if count_answers(hits) > count_answers(best[1]):
            best = origin, hits
        if count_answers(hits) == len(keys):
            break
    return best
