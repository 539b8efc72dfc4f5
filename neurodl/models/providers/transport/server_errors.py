"""Parses a server's error response, and classifies it as a row error, a transient error or a fatal error."""

import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from neurodl.errors import ModelError
from neurodl.gateway import RowFault, Transient
from neurodl.models.providers.transport.endpoints import Endpoint

# The statuses with which servers reject an input as well as a parameter, a key or an account.
AMBIGUOUS_STATUSES = (400, 403, 422)
# These patterns only save requests: without them, `ServerConnection` finds the cause with a control request.
_INPUT_TOO_LONG = r"context[ _](length|size|window)|maximum context|too long|too many tokens|input (length|token)"
_INPUT_REJECTED = (
    r"content_filter|content_policy|invalid_prompt|invalid_image|image_parse_error|flagged|higher max_tokens"
)
# For an error in a 200 response that has a type but no numeric code.
_STATUS_BY_ERROR_TYPE = {
    r"rate_?limit|resource_exhausted|too_many_requests": 429,
    r"authentication|invalid_api_key": 401,
    r"invalid_|bad_?request|content_|context_": 400,
}


class ServerError(Exception):
    """An error response. `error` is the `error` member of its body, or the whole body."""

    def __init__(self, status: int, error: Any, headers: Mapping[str, str]) -> None:
        # Google wraps the body in a list.
        if isinstance(error, list) and len(error) == 1:
            error = error[0]
        if isinstance(error, dict):
            error = error.get("error") if isinstance(error.get("error"), dict) else error
        fields = error if isinstance(error, dict) else {}
        self._headers, self._json = headers, json.dumps(error, ensure_ascii=False)
        self._codes = " ".join(str(fields.get(name, "")) for name in ("code", "status", "type"))
        message = fields.get("message") or fields.get("error") or error
        self.message = message if isinstance(message, str) else self._json
        self.parameter = str(fields.get("param") or "")
        self.status = status if status != 200 else _infer_status(self._codes)

    @property
    def is_about_input(self) -> bool:
        """Whether the error itself identifies the input as its cause."""
        is_known = self._matches_pattern(_INPUT_TOO_LONG) or self._matches_pattern(_INPUT_REJECTED)
        return self.status == 413 or (self.status in AMBIGUOUS_STATUSES and is_known)

    def _matches_pattern(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self._codes} {self.message}", re.IGNORECASE))

    def to_row_error(self, endpoint: Endpoint) -> RowFault:
        is_too_long = self.status == 413 or self._matches_pattern(_INPUT_TOO_LONG)
        return RowFault(("the input is too long: " if is_too_long else "") + self._format_message(endpoint))

    def to_model_error(self, endpoint: Endpoint) -> ModelError:
        status, message = self.status, self._format_message(endpoint)
        if "insufficient_quota" in self._json:
            return ModelError(f"{message} (insufficient_quota)")
        if status in (408, 409, 429) or status >= 500:
            return Transient(message, retry_after=self._parse_retry_delay(), throttled=status == 429)
        if status < 400 and "location" in self._headers:
            target = endpoint.redact_secrets(self._headers["location"].partition("?")[0])[:200]
            return ModelError(
                f"the server at {endpoint.address} redirects to {target}; "
                f"if your data may go there, name that server in {endpoint.url_variable}"
            )
        if status in (401, 403):
            return ModelError(f"{message}; check the key in {endpoint.key_variable}")
        if status == 404:
            return ModelError(f"{message}; check {endpoint.url_variable}, or choose another model with `--model`")
        return ModelError(message)

    def _format_message(self, endpoint: Endpoint) -> str:
        return f"the server at {endpoint.address} answered {self.status}: {endpoint.redact_secrets(self.message)[:500]}"

    def _parse_retry_delay(self) -> float | None:
        """Return the delay in seconds that the headers or the body request."""
        if body_delay := re.search(r'"retry_?[dD]elay\\*": ?\\*"(\d+(\.\d+)?)s', self._json):
            return float(body_delay[1])
        for header, units_per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
            text = self._headers.get(header, "")
            try:
                date = email.utils.parsedate_tz(text)
                seconds = email.utils.mktime_tz(date) - time.time() if date else float(text) / units_per_second
            except ValueError, OverflowError:
                continue
            if math.isfinite(seconds):
                return seconds
        return None


class _ErrorEnvelope(msgspec.Struct):
    error: Any = None
    choices: list[_ErrorEnvelope] | None = None


def raise_embedded_error(body: bytes, headers: Mapping[str, str]) -> None:
    """Raise `ServerError` if a 200 response has an `error` member, at the top level or in a choice."""
    if b'"error"' not in body:
        return
    try:
        response = msgspec.json.decode(body, type=_ErrorEnvelope)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return
    for envelope in (response, *(response.choices or ())):
        if envelope.error:
            raise ServerError(200, envelope.error, headers)


def _infer_status(codes: str) -> int:
    if status := re.search(r"\b[45]\d\d\b", codes):
        return int(status[0])
    patterns = _STATUS_BY_ERROR_TYPE.items()
    return next((status for pattern, status in patterns if re.search(pattern, codes, re.IGNORECASE)), 502)
