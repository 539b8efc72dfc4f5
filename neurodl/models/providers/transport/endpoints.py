"""Determines a server's URL and API key from the environment or the configuration, and redacts them from messages."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import parse_qsl, unquote, urlsplit

from neurodl.errors import ModelError, UsageError
from neurodl.gateway import Origin, UsageTerms, redact_url
from neurodl.gateway.questions import compute_digests
from neurodl.runtime.configuration import EndpointSettings, is_http_url

# By provider: the variable that sets the URL, the default URL, and the variables that may contain the API key.
_PROVIDERS = {
    "openai": ("OPENAI_BASE_URL", "https://api.openai.com/v1", ("OPENAI_API_KEY",)),
    "ollama": ("OLLAMA_HOST", "http://127.0.0.1:11434/v1", ("OLLAMA_API_KEY",)),
    "gemini": (
        "GEMINI_BASE_URL",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    ),
}
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Endpoint:
    """The server of the model `provider:NAME`, or of a named endpoint with its `settings`.

    It is not a Struct, whose `repr` would show the API key.
    """

    def __init__(self, name: str, settings: EndpointSettings | None = None) -> None:
        self.name, self.is_named = name, settings is not None
        if settings:
            # Messages tell the user where to correct the URL and the key.
            self.url_variable, self.key_variable = (
                f"`base_url` of {name}",
                settings.api_key_env or f"`api_key_env` of {name}",
            )
            key_variables: Sequence[str] = [settings.api_key_env]
            self._has_custom_url = True
        else:
            provider, _, model = name.partition(":")
            if not model:
                raise UsageError(f"the model name {name!r} must have the form `provider:NAME`")
            self.url_variable, default_url, key_variables = _PROVIDERS[provider]
            self.key_variable, url = key_variables[0], os.environ.get(self.url_variable, "").strip()
            self._has_custom_url = bool(url)
            url = _parse_ollama_host(url) if url and provider == "ollama" else url or default_url
            if not is_http_url(url):
                raise UsageError(f"{self.url_variable} must be an address such as http://localhost:8080/v1")
            settings = EndpointSettings(base_url=url, model=model, provider=provider)
        self.settings, self.url, self.model = settings, settings.base_url, settings.model
        self.is_ollama, url_parts = settings.provider == "ollama", urlsplit(self.url)
        self.key = next(filter(None, (os.environ.get(variable, "").strip() for variable in key_variables)), "")
        self.address = redact_url(self.url)
        self.is_loopback = bool(re.fullmatch(r"localhost|127(\.\d+){3}|0\.0\.0\.0|::1?", url_parts.hostname or ""))
        # A server listens on the wildcard address, but Windows cannot connect to it. Cache keys use `address`.
        if loopback_host := _LOOPBACK_BY_WILDCARD.get(url_parts.hostname or ""):
            credentials, separator, host = url_parts.netloc.rpartition("@")
            host = host.replace(url_parts.hostname or "", loopback_host, 1)
            self.url = url_parts._replace(netloc=credentials + separator + host).geturl()
        self._secrets = [self.key, url_parts.query, url_parts.password or "", unquote(url_parts.password or "")]
        # A header may hold a credential after a scheme such as `Bearer`.
        values = [*settings.extra_headers.values(), *settings.extra_query.values()]
        values += [value for _, value in parse_qsl(url_parts.query)]
        values += [value for value in settings.extra_body.values() if isinstance(value, str)]
        self._secrets += [word for value in values for word in value.split() if len(word) >= 12]
        # Each of these can select another model or change its answers.
        extras = [settings.extra_body, settings.extra_headers, settings.extra_query]
        revision = (
            compute_digests([json.dumps(extras, sort_keys=True, default=str)])[0].hex()[:12] if any(extras) else ""
        )
        self._origin = Origin(self.address, revision)

    def get_terms(self) -> UsageTerms:
        settings = self.settings
        # The limits per minute do not apply to a Batch API.
        rate_limits = () if settings.batch_api else (settings.requests_per_minute, settings.tokens_per_minute)
        return UsageTerms(settings.input_price, settings.output_price, *rate_limits)

    def get_origin(self, cached_only: bool) -> Origin | None:
        """Return None if the environment selects no server, so that any origin recorded in the cache can be used."""
        return self._origin if self._has_custom_url or (self.key and not cached_only) else None

    def resolve_origin(self) -> Origin:
        if self.settings.api_key_env and not self.key:
            raise ModelError(f"{self.name} needs a key in {self.key_variable}")
        if not (self.key or self._has_custom_url or self.is_ollama):
            raise ModelError(
                f"{self.name} needs a key in {self.key_variable}, "
                f"or the address of a server of your own in {self.url_variable}"
            )
        return self._origin

    def redact_secrets(self, text: str) -> str:
        """Remove the API key and the URL's credentials from `text`. Servers quote them in their errors."""
        for secret in self._secrets:
            if len(secret) >= 5:
                text = text.replace(secret, "[hidden]")
        return re.sub(r"\bsk-[\w*.-]{4,}", "[hidden]", text)

    def clean_model_name(self, field: object) -> str:
        """Return the `model` field of a response in the form that the cache may store."""
        return self.redact_secrets(field) if isinstance(field, str) else ""


def _parse_ollama_host(host: str) -> str:
    """Convert OLLAMA_HOST, in which the scheme and the port are optional, to a URL."""
    host = host.strip("\"'")
    if "://" not in host:
        # The caller rejects a host that stays without a scheme.
        with suppress(ValueError):
            url_parts = urlsplit(f"//[{host}]" if host.count(":") > 1 and "[" not in host else f"//{host}")
            netloc = (
                f"{'' if url_parts.hostname else '127.0.0.1'}{url_parts.netloc}{'' if url_parts.port else ':11434'}"
            )
            host = f"http://{netloc}{url_parts.path}"
    return host.rstrip("/").removesuffix("/v1") + "/v1"
