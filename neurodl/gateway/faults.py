"""The errors that a backend can report, each of which the gateway handles in its own way.

Any other `ModelError`, such as for an invalid API key, is not retried and stops the run even under `on_error`.
"""

from neurodl.errors import ModelError


class RowFault(ModelError):
    """One input cannot be answered, as when it is refused or too long. Under `on_error`, the run continues.

    A backend returns it instead of a `Reply`. If a backend raises it for a batch of several inputs, such as when out of
    memory, the gateway bisects the batch until it has isolated the failing input.
    """


class BadReply(RowFault):
    """The reply is malformed. The request is retried up to `Backend.retries` times."""


class BadInput(RowFault):
    """The input never reached the model, as with a corrupt image. It costs no call, and is reported as `DataError`."""


class Deferred(ModelError):
    """The request is queued for a provider's Batch API. It is repeated after `Backend.wait_for_deferred` returns."""


class Transient(ModelError):
    """A server error that is retried with backoff: a timeout, a lost connection, a 5xx or a 429.

    `throttled` marks a 429 or a timeout, which lowers the number of requests in flight. `retry_after` is in seconds.
    """

    def __init__(self, message: str, *, retry_after: float | None = None, throttled: bool = False) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.throttled = throttled
