"""`Backend`: the interface that a model plugin implements for the gateway, and the values that it returns."""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from itertools import batched
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from neurodl.gateway.faults import RowFault
from neurodl.runtime.execution import Execution


class Origin(Struct, frozen=True):
    """The server and revision behind a model name. The cache stores both, so pass a URL through `redact_url`."""

    server: str = ""
    revision: str = ""


class Reply(Struct):
    # Any value that msgspec can encode as JSON and decode as `Questions.answer_type`.
    answer: Any
    input_tokens: int = 0
    output_tokens: int = 0
    # The `model` field of a server's response. Empty if the backend reports none.
    response_model: str = ""


class UsageTerms(Struct, frozen=True):
    """A remote model's prices, in dollars per million tokens, and its rate limits. None means unknown or unlimited."""

    input_price: float | None = None
    output_price: float | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    @property
    def has_price(self) -> bool:
        return self.input_price is not None or self.output_price is not None

    def compute_cost(self, input_tokens: float, output_tokens: float) -> float:
        return (input_tokens * (self.input_price or 0) + output_tokens * (self.output_price or 0)) / 1e6

    def compute_interval(self, request_count: int, token_count: float) -> float:
        """Return the seconds that the rate limits allot to these requests and tokens."""
        request_minutes = request_count / (self.requests_per_minute or math.inf)
        return 60 * max(request_minutes, token_count / (self.tokens_per_minute or math.inf))


class PortableSpec(Struct):
    """How to run a backend on cluster workers, so that the driver never loads the model."""

    # Pickled, and called on each worker.
    create_backend: Callable[[Execution], Backend]
    # The approximate memory use of the loaded model.
    model_bytes: int
    # The number of inputs per worker task, and a sort key that groups similar inputs.
    batch_size: int
    sort_key: Callable[[Any], Any] | None = None


class Backend:
    """One model. The constructor must be cheap: import and load nothing before `resolve`, `batches` or `answer`.

    The methods receive `Questions.task`, and the distinct `Questions.inputs` that are not cached.
    """

    # Prefixed with the kind of backend, as in `openai:gpt-4o-mini`.
    name: str
    # A remote backend receives many batches concurrently, on threads. A local one receives one batch at a time.
    remote = False
    # The number of worker processes behind a local backend. Each takes one batch at a time.
    workers = 0
    batch_size = 1
    # If True, the gateway calls `stream_answers` instead of `answer`. It is for a local backend without workers.
    is_streaming = False
    # If False, its answers are neither read from nor written to the answer cache.
    cacheable = True
    terms = UsageTerms()

    @property
    def instance_name(self) -> str:
        """Distinguishes the servers that offer one `name`. Each has its own prices and rate limits."""
        return self.name

    @property
    def model_key(self) -> str:
        """Identifies the model whose answers are kept in memory, even if `instance_name` is redefined between runs."""
        return self.name

    def origin(self) -> Origin | None:
        """Return the origin of `name`, without network access or a slow import.

        Return None if the model is not downloaded or no server is configured. The gateway then uses the origins that
        the cache has recorded for `name`, provided that one of them has every answer.
        """
        return Origin()

    def accepts(self, recorded: Origin) -> bool:
        """Return whether the cached answers of `recorded` may be used when `origin` returns None."""
        return True

    def resolve(self) -> Origin:
        """Return the origin when `origin` returns None and a request must be sent. This may download the model."""
        raise NotImplementedError

    def batches(self, task: Any, inputs: Sequence[Any]) -> Iterable[Sequence[int]]:
        """Partition the indices of `inputs` into batches, in the order in which to send them."""
        return batched(range(len(inputs)), self.batch_size, strict=False)

    def answer(self, task: Any, inputs: Sequence[Any]) -> Sequence[Reply | RowFault]:
        """Return one reply or row error for each input. `neurodl.gateway.faults` lists the errors to raise."""
        raise NotImplementedError

    def stream_answers(self, task: Any, inputs: Sequence[Any]) -> Generator[dict[int, Reply | RowFault]]:
        """As `answer`, but yield the outcomes as they finish, by index in `inputs`. Each is cached at once."""
        raise NotImplementedError

    def portable(self, task: Any) -> PortableSpec | None:
        """Return None to stay in this process under `--cluster`. The gateway calls this after the origin is known."""
        return None

    def get_answer_version(self, task: Any) -> int:
        """Return a part of the cache key, unless 0. Increase it when the cached answers of version 0 may be wrong."""
        return 0

    def get_precision(self, task: Any) -> str:
        """Return the option `precision` if it affects the answers. Any value but float32 is part of the cache key."""
        return "float32"

    def is_unversioned_answer_valid(self, task: Any, model_input: Any, answer: Any) -> bool:
        """Return whether `answer` of version 0, decoded from JSON, is unaffected by the change of version."""
        return False

    def calls(self, task: Any) -> int:
        """Return the number of model calls that one input needs, without retries and follow-ups."""
        return 1

    def may_follow_up(self, task: Any) -> bool:
        """Return whether a reply may require a further request. See `count_follow_up`."""
        return False

    def retries(self, task: Any) -> int:
        """Return how many times an input is retried after a `BadReply`."""
        return 2

    def estimate_tokens(self, task: Any, inputs: Sequence[Any]) -> int:
        """Estimate the total input tokens of `inputs` for a dry run, without loading the model."""
        return 0

    def estimate_output_tokens(self, task: Any) -> int:
        """Estimate the output tokens of one input, for a dry run and for `--max-cost`."""
        return 0

    def wait_for_deferred(self) -> None:
        """Submit the requests for which `answer` raised `Deferred`, and block until `answer` can complete them."""
        raise NotImplementedError


def redact_url(url: str) -> str:
    """Return `url` without the components that may contain a secret: user, password, query and fragment."""
    components = urlsplit(url if "//" in url else f"http://{url}")
    return f"{components.scheme}://{components.netloc.rpartition('@')[2].lower()}{components.path.rstrip('/')}"
