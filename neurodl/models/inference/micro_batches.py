"""Splits an encoder's batch into micro-batches of inputs with similar lengths, and runs them on parallel threads.

On a CPU, one micro-batch per core is faster than all cores on one: its activations stay in that core's cache, and the
cores do not wait for each other after every operator.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from neurodl.runtime.reporting.log_suppression import suppress_library_logs

_CPU_TOKEN_BUDGET = 512
_GPU_TOKEN_BUDGET = 16_384
# While one thread waits for a CUDA device, the others prepare their inputs. Other GPU backends are not thread-safe.
_CUDA_THREAD_COUNT = 4


def run_micro_batches[Answer](
    run: Callable[[list[int]], Sequence[Answer]], token_counts: Mapping[int, int], device: Any
) -> dict[int, Answer]:
    """Return an answer for each key of `token_counts`. `run` maps a list of keys, the longest first, to answers."""
    token_budget = _CPU_TOKEN_BUDGET if device.type == "cpu" else _GPU_TOKEN_BUDGET
    batches: list[list[int]] = []
    for index in sorted(token_counts, key=token_counts.__getitem__, reverse=True):
        if not batches or (len(batches[-1]) + 1) * token_counts[batches[-1][0]] > token_budget:
            batches.append([])
        batches[-1].append(index)
    thread_count = torch.get_num_threads()
    max_workers = {"cpu": thread_count, "cuda": min(thread_count, _CUDA_THREAD_COUNT)}.get(device.type, 1)
    worker_count = min(max_workers, len(batches))

    def limit_threads() -> None:
        # A thread's first call to torch resets its limit to the global one, so that call must come first.
        torch.get_num_threads()
        torch.set_num_threads(thread_count // worker_count)

    def run_batch(indices: list[int]) -> list[tuple[int, Answer]]:
        with torch.inference_mode(), suppress_library_logs():
            return list(zip(indices, run(indices), strict=True))

    if worker_count <= 1:
        return dict(pair for indices in batches for pair in run_batch(indices))
    try:
        with ThreadPoolExecutor(worker_count, initializer=limit_threads) as executor:
            return dict(pair for pairs in executor.map(run_batch, batches) for pair in pairs)
    finally:
        torch.set_num_threads(thread_count)
