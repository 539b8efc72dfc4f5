"""`HttpClient`: sends requests to one endpoint, and only to it, with limits on each response's size and duration."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2
import openai

from neurodl.errors import ModelError, UsageError
from neurodl.gateway import RowFault, Transient
from neurodl.models.providers.transport.endpoints import Endpoint
from neurodl.models.providers.transport.server_errors import ServerError, raise_embedded_error

MAX_REPLY_BYTES = 64 << 20
# The results of a whole batch, at about 3 KB for a reply with logprobs and 60 KB for a large embedding.
_MAX_FILE_BYTES = 1 << 30
_DEFAULT_TIMEOUT_SECONDS = 600.0


class HttpClient:
    """Requests may be made on many threads at once."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, settings = endpoint, endpoint.settings
        if not (endpoint.key.isascii() and endpoint.key.isprintable()):
            raise ModelError(f"the key in {endpoint.key_variable} contains characters that are not printable ASCII")
        self._timeout_seconds = _read_timeout_seconds()
        key, url = endpoint.key or "none", urlsplit(endpoint.url)
        try:
            self.client = openai.OpenAI(
                api_key=key,
                # The client would otherwise append the request path after the query string.
                base_url=url._replace(query="", fragment="").geturl(),
                default_query=dict(parse_qsl(url.query, keep_blank_values=True)) | settings.extra_query,
                max_retries=0,
                timeout=openai.Timeout(self._timeout_seconds, connect=10),
                http_client=openai.DefaultHttpxClient(
                    event_hooks={"response": [self._limit_response]},
                    # A redirect or a proxy would send the prompts to a host that the user did not name.
                    follow_redirects=False,
                    mounts={"all://": None, "http://": None, "https://": None} if endpoint.is_loopback else None,
                ),
            )
        except Exception as error:
            raise ModelError(
                f"cannot connect to {endpoint.address}: {endpoint.redact_secrets(str(error))}; "
                "check the variables for proxies and certificates"
            ) from None
        self.headers: dict[str, Any] = {}
        if endpoint.is_named or settings.provider != "openai":
            # The client adds OpenAI's account and custom headers from the environment, for any server.
            self.headers = dict.fromkeys(self.client.default_headers.keys() - {"Content-Type"}, openai.omit)
            self.headers |= {"Accept": "application/json", "User-Agent": "neurodl", "Authorization": f"Bearer {key}"}
            if settings.api_key_header:
                self.headers |= {"Authorization": openai.omit, settings.api_key_header: key}
            self.headers |= settings.extra_headers

    def post_request(self, path: str, body: dict[str, Any]) -> bytes:
        """Return the body of a successful response."""
        with self.convert_errors():
            # The client's typed methods would dominate the CPU time of a request.
            response = self.client.post(path, body=body, cast_to=httpx2.Response, options={"headers": self.headers})
        raise_embedded_error(response.content, response.headers)
        return response.content

    @contextmanager
    def convert_errors(self) -> Iterator[None]:
        """Raise `ServerError` for an error response, and `Transient` if there is no response."""
        try:
            yield
        except openai.APIStatusError as error:
            raise ServerError(error.status_code, error.body or str(error), error.response.headers) from None
        except openai.APITimeoutError:
            raise self._build_timeout_error() from None
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, ModelError):
                raise error.__cause__ from None
            cause = self._endpoint.redact_secrets(str(error.__cause__ or error))
            raise Transient(f"cannot reach the server at {self._endpoint.address}: {cause}") from None

    def _build_timeout_error(self) -> Transient:
        # For a server that queues its requests, a timeout is the only sign of overload.
        return Transient(f"the server at {self._endpoint.address} timed out", throttled=True)

    def _limit_response(self, response: Any) -> None:
        """Limit the size and the duration of the response body, which the client would otherwise read without bound."""
        iter_bytes, deadline = response.iter_bytes, time.monotonic() + self._timeout_seconds
        max_bytes = _MAX_FILE_BYTES if response.url.path.endswith("/content") else MAX_REPLY_BYTES

        def iter_limited_bytes(*arguments: Any) -> Iterator[bytes]:
            byte_count = 0
            for chunk in iter_bytes(*arguments):
                if (byte_count := byte_count + len(chunk)) > max_bytes:
                    raise RowFault(f"the server's reply is over the limit of {max_bytes >> 20} MB")
                if time.monotonic() > deadline:
                    raise self._build_timeout_error()
                yield chunk

        response.iter_bytes = iter_limited_bytes


def _read_timeout_seconds() -> float:
    text = os.environ.get("NEURODL_REQUEST_TIMEOUT") or str(_DEFAULT_TIMEOUT_SECONDS)
    if not re.fullmatch(r"\d{1,6}(\.\d+)?", text) or not float(text):
        raise UsageError(f"NEURODL_REQUEST_TIMEOUT must be a number of seconds, not {text!r}")
    return float(text)
