"""The user's `config.toml`, which names endpoints. It is never read from beside a program or the working directory.

An error message never quotes a value, because a user may paste an API key anywhere in the file.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from neurodl.errors import UsageError
from neurodl.runtime.execution import Execution
from neurodl.runtime.filesystem.change_detection import TrackingPolicy
from neurodl.runtime.option_table import BOOLEAN, NAME, OptionTable, OptionType, number_range, one_of, parse_options

MAX_CONFIGURATION_BYTES = 100_000
# Marks a model name as that of an endpoint. Users may omit it.
ENDPOINT_PREFIX = "endpoint:"
PROVIDERS = ("openai", "ollama", "gemini")


class EndpointSettings(Struct, frozen=True, kw_only=True):
    """One table `[endpoints.NAME]`."""

    base_url: str
    model: str
    provider: str = "openai"
    api_key_env: str = ""
    # The header that carries the bare key, instead of `Authorization: Bearer KEY`.
    api_key_header: str = ""
    # In dollars per million tokens.
    input_price: float | None = None
    output_price: float | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    extra_headers: dict[str, str] = {}
    extra_query: dict[str, str] = {}
    extra_body: dict[str, Any] = {}
    batch_api: bool = False

    def __repr__(self) -> str:
        return f"<endpoint for {self.model}>"


class Configuration(Struct, frozen=True):
    path: Path
    endpoints: dict[str, EndpointSettings] = {}


def is_http_url(text: Any) -> bool:
    from urllib.parse import urlsplit

    with suppress(ValueError):
        parts = urlsplit(text if isinstance(text, str) else "")
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    return False


def _match_pattern(pattern: str, value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(pattern, value, re.ASCII))


def _is_string_table(key_pattern: str, value_pattern: str, table: Any) -> bool:
    return isinstance(table, dict) and all(
        _match_pattern(key_pattern, key) and _match_pattern(value_pattern, value) for key, value in table.items()
    )


_HEADER_NAME_PATTERN, _ENDPOINT_NAME_PATTERN = r"[\w-]+", r"[\w.-]+"
_ENDPOINT_OPTIONS: OptionTable = {
    "base_url": OptionType(is_http_url, "an address such as https://api.openai.com/v1"),
    "model": NAME,
    "provider": one_of(PROVIDERS),
    # Messages show this name. Keys have lower-case letters, so a key that is pasted here is rejected.
    "api_key_env": OptionType(
        lambda name: _match_pattern(r"[A-Z_][A-Z0-9_]*", name),
        "the upper-case name of the environment variable that holds the key, and not the key itself",
    ),
    "api_key_header": OptionType(lambda name: _match_pattern(_HEADER_NAME_PATTERN, name), "the name of an HTTP header"),
    **dict.fromkeys(("input_price", "output_price"), number_range(0, 10**9)),
    **dict.fromkeys(("requests_per_minute", "tokens_per_minute"), number_range(0.1, 10**12)),
    "extra_headers": OptionType(
        lambda table: _is_string_table(_HEADER_NAME_PATTERN, r"([!-~]([ -~]*[!-~])?)?", table),
        "a table of HTTP headers whose values are strings of printable ASCII",
    ),
    "extra_query": OptionType(lambda table: _is_string_table(".+", ".*", table), "a table of strings"),
    "extra_body": OptionType(
        lambda table: isinstance(table, dict) and not table.keys() & {"model", "messages", "input", "stream"},
        "a table of request fields other than `model`, `messages`, `input` and `stream`",
    ),
    "batch_api": BOOLEAN,
}
_SECTIONS: OptionTable = {"endpoints": OptionType(lambda table: isinstance(table, dict), "a table of endpoints")}


def get_configuration_path(option: str | None) -> tuple[Path, bool]:
    """Return the path of the configuration file, and whether the user chose it, in which case it must exist."""
    if name := option or os.environ.get("NEURODL_CONFIG"):
        return Path(os.path.expanduser(name)), True
    import platformdirs

    return platformdirs.user_config_path("neurodl", appauthor=False) / "config.toml", False


def load_configuration(execution: Execution) -> Configuration:
    """Read and validate the file. Call it through `execution.service`, so that a run reads it once."""
    path, is_required = get_configuration_path(execution.options.config)
    if isinstance(execution.policy, TrackingPolicy):
        execution.policy.track_path(path)
    if not (is_required or os.path.exists(path)):
        return Configuration(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIGURATION_BYTES + 1)
    except (OSError, UnicodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise UsageError(f"cannot read the configuration file {path}: {cause}") from None
    if len(text) > MAX_CONFIGURATION_BYTES:
        raise UsageError(f"the configuration file {path} is over the limit of {MAX_CONFIGURATION_BYTES:,} characters")
    return _ConfigurationParser(path, text).parse_configuration()


def is_endpoint_name(name: str, execution: Execution) -> bool:
    return _match_pattern(_ENDPOINT_NAME_PATTERN, name) and name in execution.service(load_configuration).endpoints


def qualify_model_name(name: str, execution: Execution) -> str:
    """Add `ENDPOINT_PREFIX` to the name of an endpoint, which takes precedence over a directory or a repository."""
    return ENDPOINT_PREFIX + name if is_endpoint_name(name, execution) else name


def find_endpoint_settings(name: str, execution: Execution) -> EndpointSettings | None:
    """Return the settings of the model `endpoint:NAME`, or None for a name without that prefix."""
    if not name.startswith(ENDPOINT_PREFIX):
        return None
    configuration, name = execution.service(load_configuration), name.removeprefix(ENDPOINT_PREFIX)
    if name not in configuration.endpoints:
        raise UsageError(f"the configuration file {configuration.path} has no table `[endpoints.{name}]`")
    return configuration.endpoints[name]


class _ConfigurationParser:
    def __init__(self, path: Path, text: str) -> None:
        self._path, self._text = path, text

    def parse_configuration(self) -> Configuration:
        import tomllib

        try:
            document = tomllib.loads(self._text)
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{self._path}:{error.lineno}:{error.colno}: invalid TOML: {error.msg}") from None
        except RecursionError:
            raise UsageError(f"{self._path}: its values are nested too deeply") from None
        tables = self._parse_table((), document, _SECTIONS, "the configuration").get("endpoints", {})
        return Configuration(self._path, {name: self._parse_endpoint(name, table) for name, table in tables.items()})

    def _parse_endpoint(self, name: str, table: Any) -> EndpointSettings:
        keys = "endpoints", name
        if not (isinstance(table, dict) and _match_pattern(_ENDPOINT_NAME_PATTERN, name)):
            message = "an endpoint must be a table `[endpoints.NAME]`, whose name has letters, digits, `_`, `.` or `-`"
            raise self._create_error(keys, message)
        fields = self._parse_table(keys, table, _ENDPOINT_OPTIONS, f"the endpoint `{name}`")
        for required_name in ("base_url", "model", *["input_price"] * ("output_price" in fields)):
            if required_name not in fields:
                raise self._create_error(keys, f"the endpoint `{name}` needs `{required_name}`")
        return EndpointSettings(**fields)

    def _parse_table(
        self, keys: Sequence[str], table: Mapping[str, Any], options: OptionTable, owner: str
    ) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in table.items():

            def create_error(message: str, hint: str | None, key: str = key) -> UsageError:
                return self._create_error((*keys, key), f"{message}; {hint}" if hint else message)

            fields |= parse_options({key: value}, options, owner, create_error)
        return fields

    def _create_error(self, keys: Sequence[str], message: str) -> UsageError:
        """Name the line that defines `keys`. tomllib keeps no positions, so this parses ever longer prefixes."""
        import tomllib

        lines, line_number = self._text.split("\n"), 1
        for index, line in enumerate(lines):
            if keys[-1] in line.partition("#")[0]:
                line_number = index + 1
                # A value may continue on later lines.
                for end in range(line_number, min(line_number + 50, len(lines)) + 1):
                    with suppress(tomllib.TOMLDecodeError):
                        table: Any = tomllib.loads("\n".join(lines[:end]))
                        for key in keys:
                            table = table.get(key) if isinstance(table, dict) else None
                        if table is not None:
                            return UsageError(f"{self._path}:{line_number}: {message}")
                        break
        return UsageError(f"{self._path}:{line_number}: {message}")
