"""The base class of the backends for remote models, which owns the server's endpoint and connection."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, override

from neurodl.gateway import Backend, Origin, Reply, RowFault
from neurodl.models.providers.transport.endpoints import Endpoint
from neurodl.runtime.configuration import find_endpoint_settings
from neurodl.runtime.execution import Execution

if TYPE_CHECKING:
    from neurodl.models.providers.connection import ServerConnection
    from neurodl.models.providers.transport.batch_api import BatchClient


class ServerBackend(Backend):
    remote = True
    # They are opened before the first batch, so that a warm run does not import the HTTP client.
    connection: ServerConnection
    _batch_client: BatchClient | None = None

    def __init__(self, name: str, execution: Execution) -> None:
        self.execution, self.endpoint = execution, Endpoint(name, find_endpoint_settings(name, execution))
        # An endpoint's own name is no part of a cache key, so it shares the answers of `provider:NAME` at its address.
        self.name, self.terms = f"{self.endpoint.settings.provider}:{self.endpoint.model}", self.endpoint.get_terms()

    @property
    @override
    def instance_name(self) -> str:
        return self.endpoint.name

    @property
    @override
    def model_key(self) -> str:
        return f"{self.name} {self.endpoint.get_origin(self.execution.options.cached_only)}"

    @override
    def origin(self) -> Origin | None:
        return self.endpoint.get_origin(self.execution.options.cached_only)

    @override
    def resolve(self) -> Origin:
        return self.endpoint.resolve_origin()

    @override
    def batches(self, task: Any, inputs: Sequence[Any]) -> Iterable[Sequence[int]]:
        if not hasattr(self, "connection"):
            from neurodl.models.providers.connection import ServerConnection
            from neurodl.models.providers.transport.batch_api import BatchClient
            from neurodl.models.providers.transport.http_client import HttpClient

            self.endpoint.resolve_origin()
            http = HttpClient(self.endpoint)
            self.execution.callback(http.client.close)
            if self.endpoint.settings.batch_api:
                self._batch_client = BatchClient(http, self.endpoint, self.execution)
            post_request = (self._batch_client or http).post_request
            self.connection = ServerConnection(self.endpoint, post_request, self.execution.progress)
        return super().batches(task, inputs)

    @override
    def answer(self, task: Any, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        with self._batch_client.track_exchange((task, inputs)) if self._batch_client else nullcontext():
            return self.request_replies(task, inputs)

    def request_replies(self, task: Any, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        raise NotImplementedError

    @override
    def wait_for_deferred(self) -> None:
        assert self._batch_client
        self._batch_client.wait_for_results()
