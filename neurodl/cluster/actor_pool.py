"""A pool of Ray actors. They live as long as the connection, so the models that they load stay loaded."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from neurodl.cluster.connection import ClusterNode, connect_cluster, list_nodes
from neurodl.cluster.remote_calls import WorkerLostError, call_on_worker, call_with_retries, wait_for_result
from neurodl.runtime.execution import Execution

# An actor's memory use apart from its model: Python, torch and one batch.
_WORKER_OVERHEAD_BYTES = 2**30
_POLL_SECONDS = 0.05


class ActorPlacement(Struct, frozen=True):
    """Identifies one actor. All models share the actors, as they share one process in a local run."""

    node_id: str
    index: int
    uses_gpu: bool


class _ActorState(Struct):
    handle: Any
    # A trivial call that is pending until the actor starts, which it cannot while another job holds its GPU.
    startup_call: Any
    is_busy: bool = False


_lock = threading.Lock()
_actors: dict[ActorPlacement, _ActorState] = {}


def plan_placements(nodes: Sequence[ClusterNode], model_bytes: int) -> dict[ActorPlacement, int]:
    """Map each actor to its thread count. There is one per GPU or, without GPUs, one per core as memory allows."""
    uses_gpu = any(node.gpu_count for node in nodes)
    placements = {}
    for node in nodes:
        max_actors = max(node.memory_bytes // (model_bytes + _WORKER_OVERHEAD_BYTES), 1)
        count = node.gpu_count if uses_gpu else min(node.core_count, max_actors)
        for index in range(count):
            placements[ActorPlacement(node.id, index, uses_gpu)] = max(node.core_count // count, 1)
    return placements


class ActorPool:
    """Calls functions on the actors that can hold a model that needs about `model_bytes` of memory."""

    def __init__(self, execution: Execution, operation_name: str, model_bytes: int) -> None:
        self._execution, self._operation_name, self._model_bytes = execution, operation_name, model_bytes
        self._ray = connect_cluster(execution)
        self._placements = plan_placements(list_nodes(self._ray, execution), model_bytes)
        self.size = len(self._placements)

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(thread_count, *arguments)`, computed on the first idle actor."""
        return call_with_retries(lambda: self._call_once(function, arguments), self._operation_name)

    def _call_once(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        while not (acquired := self._acquire_actor()):
            self._execution.check_limits(self._operation_name)
            time.sleep(_POLL_SECONDS)
        actor, thread_count = acquired
        try:
            reference = actor.handle.call_function.remote(function, thread_count, *arguments)
            return wait_for_result(self._ray, reference, self._execution, self._operation_name)
        except WorkerLostError:
            with _lock:
                # Idle actors may have died too, and each of them would cost this task another attempt.
                for placement, other in list(_actors.items()):
                    if other is actor or not other.is_busy:
                        del _actors[placement]
                self._placements = plan_placements(list_nodes(self._ray, self._execution), self._model_bytes)
            raise
        finally:
            actor.is_busy = False

    def _acquire_actor(self) -> tuple[_ActorState, int] | None:
        with _lock:
            for placement, thread_count in self._placements.items():
                actor = _actors[placement] = _actors.get(placement) or _start_actor(placement)
                if actor.startup_call and self._ray.wait([actor.startup_call], timeout=0)[0]:
                    actor.startup_call = None
                if not (actor.startup_call or actor.is_busy):
                    actor.is_busy = True
                    return actor, thread_count
        return None


class _FunctionActor:
    def call_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return call_on_worker(function, *arguments)


@cache
def _get_actor_class() -> Any:
    import ray

    # An actor reserves no CPU, so that the partitions of a later recursion can still be scheduled.
    return ray.remote(num_cpus=0)(_FunctionActor)


def _start_actor(placement: ActorPlacement) -> _ActorState:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    strategy = NodeAffinitySchedulingStrategy(placement.node_id, soft=False)
    handle = _get_actor_class().options(num_gpus=int(placement.uses_gpu), scheduling_strategy=strategy).remote()
    return _ActorState(handle, handle.call_function.remote(int))
