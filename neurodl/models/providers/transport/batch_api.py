"""`BatchClient`: sends requests through a provider's Batch API, behind the interface of `HttpClient.post_request`.

A request that has no result yet is queued, and raises `Deferred`. When the results have arrived, the gateway repeats
the whole exchange, which now reads them. Fallbacks and follow-ups need no code here: they form the next batch.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import batched, count
from typing import Any

import msgspec
from msgspec import Struct

from neurodl.errors import ModelError
from neurodl.gateway import Deferred, Transient
from neurodl.gateway.cache.store import get_cache_directory
from neurodl.gateway.dispatch.congestion_control import get_retry_delay
from neurodl.gateway.questions import compute_digests
from neurodl.models.providers.transport.batch_journal import BatchJournal, Submission
from neurodl.models.providers.transport.endpoints import Endpoint
from neurodl.models.providers.transport.http_client import HttpClient
from neurodl.models.providers.transport.server_errors import ServerError, raise_embedded_error
from neurodl.runtime.execution import Execution

# OpenAI allows 50,000 requests and 200 MB. Fewer requests keep the file of results small.
MAX_BATCH_REQUESTS, _MAX_BATCH_BYTES = 10_000, 100 << 20
INITIAL_POLL_SECONDS, _MAX_POLL_SECONDS = 0.5, 30.0
_FINAL_STATUSES = ("completed", "expired", "cancelled", "failed")
# The status of a result line that has an error but no HTTP response.
_UNKNOWN_STATUS = 0
# Identifies the inputs that the current thread is answering. It is the first part of each request id.
_EXCHANGE_ID: ContextVar[str] = ContextVar("exchange_id")


class _Response(Struct):
    status_code: int
    body: msgspec.Raw = msgspec.Raw(b"null")


class _ResultLine(Struct):
    custom_id: str
    response: _Response | None = None
    error: Any = None

    def get_response(self) -> _Response | None:
        """Return None for a request that the provider did not process before the batch ended."""
        code = self.error.get("code") if isinstance(self.error, dict) else None
        if self.response or not self.error or code in ("batch_expired", "batch_cancelled"):
            return self.response
        return _Response(_UNKNOWN_STATUS, msgspec.Raw(msgspec.json.encode({"error": self.error})))


class BatchClient:
    def __init__(self, http: HttpClient, endpoint: Endpoint, execution: Execution) -> None:
        self._http, self._endpoint, self._execution = http, endpoint, execution
        # Request ids cover only the body, so the directory covers the headers and the query too.
        directory = get_cache_directory(execution.options.cache) / "batches" / _compute_id(endpoint.resolve_origin())
        self._journal = BatchJournal(directory)
        # The lines of the next input file by request id. All have one path, because a backend serves one API.
        self._queued_lines: dict[str, bytes] = {}
        self._path = ""
        # By exchange id and request id.
        self._responses: dict[str, dict[str, _Response]] = {}
        self._collected: list[Submission] = []
        # The times of the submissions that this run has collected, or has found to be gone.
        self._visited_times: set[int] = set()
        execution.push(self._prune_journal)

    @contextmanager
    def track_exchange(self, identity: Any) -> Iterator[None]:
        """Discard the results that the block used, unless it is deferred, so that a retry is a new request."""
        _EXCHANGE_ID.set(exchange_id := _compute_id(identity))
        responses = self._responses.setdefault(exchange_id, {})
        try:
            yield
        except Deferred:
            responses = {}
            raise
        finally:
            responses.clear()

    def post_request(self, path: str, body: dict[str, Any]) -> bytes:
        request_id = f"{_EXCHANGE_ID.get()}-{_compute_id(body)}"
        if not (response := self._responses[_EXCHANGE_ID.get()].get(request_id)):
            self._path = f"/v1{path}"
            line = {"custom_id": request_id, "method": "POST", "url": self._path, "body": body}
            self._queued_lines[request_id] = msgspec.json.encode(line) + b"\n"
            raise Deferred("the request waits for a batch")
        if response.status_code not in (200, _UNKNOWN_STATUS):
            raise ServerError(response.status_code, msgspec.json.decode(response.body), {})
        raise_embedded_error(bytes(response.body), {})
        return bytes(response.body)

    def wait_for_results(self) -> None:
        """Submit the queued requests that no earlier run has submitted, and collect the results of all of them."""
        lines, self._queued_lines = self._queued_lines, {}
        earlier = [
            submission
            for submission in self._journal.load_submissions()
            if submission.time_ns not in self._visited_times and not submission.request_ids.isdisjoint(lines)
        ]
        earlier = [submission for submission in earlier if submission.batch_id or self._find_batch(submission)]
        submitted_ids = {request_id for submission in earlier for request_id in submission.request_ids}
        new_lines = [(request_id, line) for request_id, line in lines.items() if request_id not in submitted_ids]
        batch_size = min(MAX_BATCH_REQUESTS, _MAX_BATCH_BYTES // max(map(len, lines.values()), default=1) or 1)
        new = [self._submit_batch(dict(chunk)) for chunk in batched(new_lines, batch_size, strict=False)]
        for submission in earlier + new:
            self._collect_batch(submission, is_new=submission not in earlier)

    def _submit_batch(self, lines: dict[str, bytes]) -> Submission:
        client, file = self._http.client, ("requests.jsonl", b"".join(lines.values()))
        submission = Submission(
            time.time_ns(), self._call_api(client.files.create, file=file, purpose="batch").id, set(lines)
        )
        self._journal.save_submission(submission)
        attempts = count()

        def create_batch(**options: Any) -> None:
            # A request that timed out may still have created the batch.
            if not (next(attempts) and self._find_batch(submission)):
                options |= {"input_file_id": submission.file_id, "endpoint": self._path, "completion_window": "24h"}
                submission.batch_id = client.batches.create(**options).id

        self._call_api(create_batch)
        self._journal.save_submission(submission)
        return submission

    def _find_batch(self, submission: Submission) -> bool:
        """Set the id of the batch that was created from the submission's file. Return False if there is none."""

        def find_batch_id(**options: Any) -> str:
            batches = self._http.client.batches.list(limit=100, **options)
            return next((batch.id for batch in batches if batch.input_file_id == submission.file_id), "")

        try:
            submission.batch_id = self._call_api(find_batch_id)
        except ModelError as error:
            # A server that cannot list its batches would otherwise fail every run until the record expires.
            if _get_status(error) not in (404, 405):
                raise
        return bool(submission.batch_id)

    def _collect_batch(self, submission: Submission, is_new: bool) -> None:
        """Load the batch's results. Requests without one are submitted again, unless this run's own batch failed."""
        self._visited_times.add(submission.time_ns)
        name = self._endpoint.redact_secrets(f"the batch {submission.batch_id!r} at {self._endpoint.address}")
        self._execution.progress.print_note(
            f"waiting for {name}, which has {len(submission.request_ids):,} requests; "
            "if you stop this run, a later run collects the results"
        )
        try:
            batch = self._poll_batch(submission.batch_id, name)
            results = [
                result
                for file_id in (batch.output_file_id, batch.error_file_id)
                if file_id
                for result in self._download_results(file_id, name)
            ]
        except ModelError as error:
            # The provider has deleted the batch, or it belongs to another account.
            if not is_new and _get_status(error) == 404:
                return
            raise
        responses = {line.custom_id: response for line in results if (response := line.get_response())}
        submission.request_ids &= responses.keys()
        self._collected.append(submission)
        self._journal.save_submission(submission)
        for request_id in submission.request_ids:
            self._responses.setdefault(request_id.partition("-")[0], {})[request_id] = responses[request_id]
        if is_new and (batch.status == "cancelled" or not submission.request_ids):
            causes = [error.message or "" for error in (batch.errors and batch.errors.data) or ()]
            cause = self._endpoint.redact_secrets("; ".join(causes))[:500] or "it has no results for some requests"
            raise ModelError(f"{name} ended as {batch.status}: {cause}")

    def _poll_batch(self, batch_id: str, name: str) -> Any:
        delay_seconds = INITIAL_POLL_SECONDS
        while (
            batch := self._call_api(self._http.client.batches.retrieve, batch_id=batch_id)
        ).status not in _FINAL_STATUSES:
            self._wait_seconds(delay_seconds, f"waiting for {name}")
            delay_seconds = min(delay_seconds * 1.5, _MAX_POLL_SECONDS)
        return batch

    def _download_results(self, file_id: str, name: str) -> list[_ResultLine]:
        content = self._call_api(self._http.client.files.content, file_id=file_id).content
        try:
            return msgspec.json.Decoder(_ResultLine).decode_lines(content)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ModelError(f"the results of {name} are malformed: {error}") from None

    def _call_api(self, method: Callable[..., Any], **arguments: Any) -> Any:
        """Call a method of the client's file or batch API, and retry it after a transient error."""
        for failure_count in count(1):
            try:
                try:
                    with self._http.convert_errors():
                        return method(**arguments, extra_headers=self._http.headers)
                except ServerError as error:
                    raise error.to_model_error(self._endpoint) from error
            except Transient as error:
                if (delay_seconds := get_retry_delay(error, failure_count)) is None:
                    raise ModelError(f"{error} (tried {failure_count} times)") from None
                self._wait_seconds(delay_seconds, f"calling the Batch API at {self._endpoint.address}")

    def _wait_seconds(self, seconds: float, operation_name: str) -> None:
        deadline = time.monotonic() + seconds
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            self._execution.check_limits(operation_name)
            time.sleep(min(remaining_seconds, 0.05))

    def _prune_journal(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Forget the results that were used, whose answers are now cached, and the errors, which may not recur."""
        # After an interruption, a result may have been used and its answer not committed.
        if error_type is None or issubclass(error_type, ModelError):
            responses = (item for responses in self._responses.values() for item in responses.items())
            unused_ids = {request_id for request_id, response in responses if response.status_code == 200}
            for submission in self._collected:
                submission.request_ids &= unused_ids
                self._journal.save_submission(submission)


def _get_status(error: ModelError) -> int | None:
    return error.__cause__.status if isinstance(error.__cause__, ServerError) else None


def _compute_id(value: Any) -> str:
    return compute_digests([value])[0].hex()[:24]
