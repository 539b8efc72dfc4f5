"""The option table of a run. It parses Python keywords and the text of command-line flags into `JobSettings`."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from typing import Any

from msgspec import Struct

from neurodl.errors import UsageError
from neurodl.io.write import FORMATS
from neurodl.probability import CANONICAL_NAMES
from neurodl.runtime.option_table import BOOLEAN, PROBABILITY, OptionTable, OptionType, parse_options
from neurodl.runtime.options import PRECISIONS, SCHEDULERS, Options
from neurodl.runtime.policy import PERMISSIONS
from neurodl.runtime.suggestions import suggest_name

type _Parser = Callable[[Any], Any]

_SIZE_SHIFTS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


class JobSettings(Struct, frozen=True, kw_only=True):
    """The evaluation `options`, and the options that select a job's queries, inputs and outputs."""

    options: Options
    query: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    output_all: bool = False
    # The path of each `--input`, by relation.
    input: dict[str, str] = {}
    # Pairs of a query name, or None for all queries, and an output path.
    output: tuple[tuple[str | None, str], ...] = ()
    format: str | None = None
    # The title of an HTML report.
    title: str | None = None
    raw_csv: bool = False
    stats: bool = False
    # The command-line arguments for the program's `@cmd_arg` relations.
    args: tuple[str, ...] = ()


def parse_keywords(keywords: Mapping[str, Any], inherited: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Validate and convert `keywords`, and merge them over the already parsed `inherited`.

    The value None restores an option's default. A dict-valued option, such as `model`, is merged key by key.
    """
    merged = {name: value for name, value in inherited.items() if keywords.get(name, value) is not None}
    specified = {name: value for name, value in keywords.items() if value is not None or name not in KEYWORDS}
    for name, value in parse_options(specified, KEYWORDS, "a run", _create_error, format_name=_format_flag).items():
        merged[name] = merged.get(name, {}) | value if value and isinstance(value, dict) else value
    return merged


def create_settings(keywords: Mapping[str, Any], default_model: str | None = None) -> JobSettings:
    """Build the settings from parsed `keywords`, and reject options that conflict."""
    job_fields = {name: value for name, value in keywords.items() if name in JobSettings.__struct_fields__}
    option_fields = {name: value for name, value in keywords.items() if name not in job_fields}
    option_fields["iteration_limit"] = option_fields.pop("iter_limit", None)
    if default_model:
        option_fields["model"] = {None: default_model} | option_fields.get("model", {})
    settings = JobSettings(options=Options(**option_fields), **job_fields)
    if settings.options.no_cache and settings.options.cached_only:
        raise UsageError("--cached-only needs the cache, which --no-cache disables")
    if list(settings.input.values()).count("-") > 1:
        raise UsageError("--input: only one relation can be read from standard input")
    return settings


def _create_error(message: str, hint: str | None) -> UsageError:
    return UsageError(f"{message}; {hint}" if hint else message)


def _format_flag(name: str) -> str:
    return "-k" if name == "k" else "--" + name.replace("_", "-")


def _parse_value(option_type: OptionType, value: Any) -> Any:
    """Apply `option_type`. A failed conversion, such as that of a flag's text to a number, is an invalid value too."""
    with suppress(TypeError, ValueError, OverflowError):
        return option_type(value)
    raise ValueError(f"must be {option_type.description}, not {value!r}")


def _create_parser(is_valid: Callable[[Any], bool], description: str, convert: _Parser | None = None) -> _Parser:
    return partial(_parse_value, OptionType(is_valid, description, convert))


def _to_integer(value: Any) -> int:
    return int(value) if isinstance(value, str | Integral) and re.fullmatch(r"[0-9]{1,30}", str(value)) else -1


def _to_float(value: Any) -> float | None:
    return float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else None


def _to_dollars(value: Any) -> float | None:
    return _to_float(value.removeprefix("$") if isinstance(value, str) else value)


def _to_byte_count(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,20}(?:\.[0-9]+)?) ?([kmgt]?)(?:i?b)?", str(value).lower())
    return int(float(match[1]) * 2 ** _SIZE_SHIFTS[match[2]]) if match else 0


def _to_text(value: Any) -> str:
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else ""


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set | frozenset) else [value]


def _parse_choice(choices: Collection[str], value: Any) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"does not accept {value!r}; {suggest_name(str(value), choices)}")
    return value


def _parse_pairs(syntax: str, parse_item: _Parser, value: Any) -> tuple[tuple[str | None, Any], ...]:
    """Parse a mapping, or one or more strings `NAME=VALUE`. The name is optional if `syntax` has it in brackets."""
    pairs = []
    for name, item in value.items() if isinstance(value, Mapping) else map(_split_pair, _to_list(value)):
        if not isinstance(name, str) and (name is not None or not syntax.startswith("[")):
            raise ValueError(f"must be {syntax}, not {item!r}")
        pairs.append((name, parse_item(item)))
    return tuple(pairs)


def _split_pair(item: Any) -> tuple[str | None, Any]:
    match = isinstance(item, str) and re.fullmatch(r"(?s)(\$?[A-Za-z]\w*(?:\.[A-Za-z]\w*)*(?:\(.*?\))?)=(.*)", item)
    return (match[1], match[2]) if match else (None, item)


def _parse_mapping(syntax: str, parse_item: _Parser, value: Any) -> dict[str | None, Any]:
    item_by_name: dict[str | None, Any] = {}
    for name, item in _parse_pairs(syntax, parse_item, value):
        if name is not None and name in item_by_name:
            raise ValueError(f"names `{name}` twice")
        item_by_name[name] = item
    return item_by_name


def _parse_model(value: Any) -> Any:
    if isinstance(value, Real | bytes | list) or value is None:
        raise ValueError(f"must be a model or its name, not {value!r}")
    return _TEXT(value) if isinstance(value, str | os.PathLike) else value


def _parse_permissions(value: Any) -> frozenset[str]:
    names = (name.strip() for item in _to_list(value) for name in _TEXT(item).split(","))
    return frozenset(_parse_choice(PERMISSIONS, name) for name in names)


_BOOLEAN = _create_parser(BOOLEAN.is_valid, "True or False", lambda flag: bool(flag) if flag in (0, 1) else None)
_TEXT = _create_parser(lambda text: bool(text.strip()) and "\0" not in text, "a non-empty string", _to_text)
_COUNT = _create_parser(lambda count: 0 <= count < 2**63, "an integer, 0 or more", _to_integer)
_POSITIVE_COUNT = _create_parser(lambda count: 1 <= count < 2**63, "an integer, 1 or more", _to_integer)
_DEVICE_PATTERN = r"cpu|(cuda|mps|xpu)(:[0-9]{1,3})?"

KEYWORDS: OptionTable = {
    **dict.fromkeys(("query", "evidence"), lambda value: tuple(map(_TEXT, _to_list(value)))),
    "args": lambda value: tuple(map(str, _to_list(value))),
    "input": partial(_parse_mapping, "RELATION=PATH", _TEXT),
    "sample": partial(_parse_mapping, "RELATION=N", _COUNT),
    "model": partial(_parse_mapping, "[PREDICATE=]NAME", _parse_model),
    "output": partial(_parse_pairs, "[RELATION=]PATH", _TEXT),
    "title": _TEXT,
    "format": partial(_parse_choice, FORMATS),
    "provenance": lambda value: CANONICAL_NAMES[_parse_choice(CANONICAL_NAMES, value)],
    "scheduler": partial(_parse_choice, SCHEDULERS),
    "precision": partial(_parse_choice, PRECISIONS),
    "allow": _parse_permissions,
    # The conversion to `str` also accepts a `torch.device`.
    "device": _create_parser(lambda name: bool(re.fullmatch(_DEVICE_PATTERN, name)), "cpu, cuda[:N], mps or xpu", str),
    "max_memory": _create_parser(bool, "a size such as 500M or 4G", _to_byte_count),
    "min_probability": _create_parser(PROBABILITY.is_valid, PROBABILITY.description, _to_float),
    "max_cost": _create_parser(lambda dollars: 0 <= dollars < 2**63, "a number of dollars, 0 or more", _to_dollars),
    "timeout": _create_parser(lambda seconds: seconds > 0, "a number of seconds above 0", _to_float),
    **dict.fromkeys(("cache", "cluster", "config"), _TEXT),
    **dict.fromkeys(("k", "threads"), _POSITIVE_COUNT),
    **dict.fromkeys(("seed", "max_calls", "iter_limit"), _COUNT),
    **dict.fromkeys(("dry_run", "cached_only", "no_cache", "no_early_stopping", "stats", "quiet"), _BOOLEAN),
    **dict.fromkeys(("stop_at_goal", "output_all", "raw_csv", "no_files", "allow_mixed_models"), _BOOLEAN),
}
