"""`ClusterBackend`: a proxy that runs a local backend's batches on a pool of Ray actors."""

import copy
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import batched
from typing import Any, override

from msgspec.structs import replace

from neurodl.cluster import ActorPool
from neurodl.errors import DataError, ModelError
from neurodl.gateway.backend import Backend, Origin, PortableSpec, Reply
from neurodl.gateway.faults import BadInput, RowFault
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.values.tensor import Tensor


class ClusterBackend(Backend):
    """Replaces `backend` for one dispatch. The cache and the call budget stay in the driver's gateway."""

    def __init__(self, backend: Backend, spec: PortableSpec, origin: Origin, execution: Execution) -> None:
        self.name, self.batch_size = backend.name, spec.batch_size
        self._spec, self._origin = spec, origin
        # Ray exposes one GPU to each actor, so a device index of the driver does not apply there.
        device = execution.options.device and execution.options.device.partition(":")[0]
        self._options = Options(device=device, precision=execution.options.precision, quiet=True)
        self._actor_pool = ActorPool(execution, f"calling {backend.name}", spec.model_bytes)
        self.workers = self._actor_pool.size

    @override
    def batches(self, task: Any, inputs: Sequence[Any]) -> Iterable[Sequence[int]]:
        indices, sort_key = list(range(len(inputs))), self._spec.sort_key
        if sort_key:
            indices.sort(key=lambda index: sort_key(inputs[index]))
        return batched(indices, self.batch_size, strict=False)

    def answer(self, task: Any, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        try:
            _DetachingPickler(payload := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(inputs)
        except DataError as error:
            raise BadInput(str(error)) from None
        return self._actor_pool(
            _answer_on_worker, self._spec.create_backend, self._options, self._origin, task, payload.getvalue()
        )


class _DetachingPickler(pickle.Pickler):
    """Pickles a file handle together with the file's content, since a worker may not see the driver's files."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor) and (detached := value.to_portable()) is not value:
            return copy.copy, (detached,)
        return NotImplemented


def _answer_on_worker(
    thread_count: int,
    create_backend: Callable[[Execution], Backend],
    options: Options,
    origin: Origin,
    task: Any,
    payload: bytes,
) -> list[Reply | RowFault]:
    """Answer the pickled inputs in `payload`. The loaded model stays in the worker's process for later batches."""
    inputs = pickle.loads(payload)
    outcomes: dict[int, Reply | RowFault] = {}
    with Execution(replace(options, threads=thread_count)) as execution:
        backend = create_backend(execution)
        # The answers will be stored under the driver's revision.
        if (revision := (backend.origin() or backend.resolve()).revision) != origin.revision:
            raise ModelError(f"a cluster worker has model revision {revision}, but this machine has {origin.revision}")
        for indices in backend.batches(task, inputs):
            if torch := sys.modules.get("torch"):
                torch.set_num_threads(thread_count)
            outcomes.update(zip(indices, backend.answer(task, [inputs[index] for index in indices]), strict=True))
    return [outcomes[index] for index in range(len(inputs))]
