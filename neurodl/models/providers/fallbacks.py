"""The sequence of fallbacks for a rejected request: each step lowers or omits some of its optional parameters."""

import re
from typing import Any

from neurodl.models.providers.transport.server_errors import ServerError

# A value of None omits the parameter.
type Parameters = dict[str, Any]

# A pseudo-parameter, never sent. Omitting it merges the system message into the first user message.
SYSTEM_ROLE = "system_role"
# Omitting one of these changes the distribution of replies, so the user is warned.
SAMPLING_PARAMETERS = ("temperature", "top_p", "seed", "frequency_penalty")
_TOKEN_LIMITS = ("max_tokens", "max_completion_tokens")
# Replies are validated against the column types, so a schema works without these.
_VALIDATION_KEYWORDS = ("minimum", "maximum", "pattern", "format")
_COMMON_TOP_LOGPROBS_LIMIT = 5
# How error messages refer to a parameter, if not by its name alone. `stop` and `seed` are also English words.
_NAME_PATTERNS = {
    "response_format": r"response_format|(json_)?schema",
    "reasoning_effort": r"reasoning[_. ]effort",
    "stop": r"(?<=['\"`])stop(?=\\?['\"`])|stop.sequences?",
    "seed": r"(?<=['\"`])seed(?=\\?['\"`])",
}


class ParameterFallbacks:
    """The successive variants of one request's parameters. `overrides` are those known to be necessary."""

    def __init__(self, parameters: Parameters, overrides: Parameters, needs_logprobs: bool) -> None:
        self._parameters, self._needs_logprobs = parameters, needs_logprobs
        self._overrides = dict(overrides)
        self._named_overrides, self._last_guess = dict(overrides), dict[str, Any]()

    @property
    def parameters(self) -> Parameters:
        merged = self._parameters | self._overrides
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def omitted_names(self) -> set[str]:
        return self._parameters.keys() - self.parameters.keys()

    @property
    def necessary_overrides(self) -> Parameters:
        """After a success: the overrides to reuse. Guesses before the last one may have been unnecessary."""
        return {name: self._overrides[name] for name in self._named_overrides | self._last_guess}

    def adjust_parameters(self, error: ServerError) -> bool:
        """Change the parameters in response to `error`. Return False if no change can help."""
        named_parameters = self._find_named_parameters(error)
        if error.is_about_input:
            # An error about the context size usually mentions the token limit.
            named_parameters = [name for name in named_parameters if name not in _TOKEN_LIMITS]
        limits = [int(digits) for digits in re.findall(r"(?<![\w.-])\d{1,9}(?![\w-]|\.\d)", error.message)]
        changes: Parameters = {}
        for name in named_parameters:
            changes |= self._degrade_parameter(name, limits)
        self._named_overrides |= changes
        if not changes and error.status != 403 and not error.is_about_input:
            changes = self._last_guess = self._guess_changes()
        self._overrides |= changes
        return bool(changes)

    def disable_reasoning(self) -> bool:
        """Some models return logprobs only without reasoning. Return False if that has been tried."""
        changes = self._get_no_reasoning_changes()
        self._named_overrides |= changes
        self._overrides |= changes
        return bool(changes)

    def _find_named_parameters(self, error: ServerError) -> list[str]:
        if error.parameter in self.parameters:
            return [error.parameter]
        text = f"'{error.parameter}' {error.message}"
        return [
            name
            for name in self.parameters
            if re.search(rf"\b({_NAME_PATTERNS.get(name, name)})\b", text, re.IGNORECASE)
        ]

    def _guess_changes(self) -> Parameters:
        """Return the next step towards a request with only messages and a token limit, least harmful first."""
        sampling, logprobs = [*SAMPLING_PARAMETERS, "stop", "encoding_format"], ["logprobs"]
        last_steps = (sampling, logprobs) if self._needs_logprobs else (logprobs, sampling)
        for step in ([SYSTEM_ROLE], ["response_format"], *last_steps):
            if names := [name for name in step if name in self.parameters]:
                return {key: value for name in names for key, value in self._degrade_parameter(name, []).items()}
        return {}

    def _degrade_parameter(self, name: str, limits: list[int]) -> Parameters:
        """Return the mildest change to parameter `name`. `limits` are the integers in the error message."""
        current = self.parameters
        if name in _TOKEN_LIMITS:
            if lower_limits := [limit for limit in limits if 1 < limit < current[name]]:
                return {name: max(lower_limits)}
            # The limit caps the user's cost, so it is never omitted.
            return {name: None, "max_completion_tokens": current[name]} if name == "max_tokens" else {}
        if name in ("logprobs", "top_logprobs"):
            limits = limits + [_COMMON_TOP_LOGPROBS_LIMIT] * (name == "top_logprobs")
            if limit := next((limit for limit in limits if 1 < limit < current["top_logprobs"]), None):
                return {"top_logprobs": limit}
            return self._get_no_reasoning_changes() or dict.fromkeys(("logprobs", "top_logprobs", "reasoning_effort"))
        if name == "response_format" and (relaxed := _relax_schema(current[name])) != current[name]:
            return {name: relaxed}
        return {name: None}

    def _get_no_reasoning_changes(self) -> Parameters:
        if not self._needs_logprobs or "reasoning_effort" in self._overrides:
            return {}
        # Without reasoning, the model may accept the parameters that it has rejected so far.
        restored = {name: self._parameters.get(name) for name in ("temperature", "top_p", "top_logprobs")}
        return restored | {"reasoning_effort": "none"}


def _relax_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    # A dict under one of these keys is the schema of a column with that name.
    return {
        key: _relax_schema(value)
        for key, value in schema.items()
        if key not in _VALIDATION_KEYWORDS or isinstance(value, dict)
    }
