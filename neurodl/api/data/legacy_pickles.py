"""Lets `pickle` load the objects that version 0.2.0 saved, whose classes and functions have moved since.

A pickle refers to them by import path. Each former path is a module attribute that is resolved on first access.
"""

import sys
from collections.abc import Mapping
from functools import partial
from types import ModuleType
from typing import Any

# Maps each import path of 0.2.0 to the current one.
ALIASES: dict[str, str] = {}


def register_aliases(aliases: Mapping[str, str]) -> None:
    """Add `aliases`, whose paths are relative to `neurodl`.

    If the module of a former path still exists, import it first. Otherwise an empty module would shadow it.
    """
    for former_path, current_path in aliases.items():
        ALIASES[f"neurodl.{former_path}"] = f"neurodl.{current_path}"
        module_name = f"neurodl.{former_path}".rpartition(".")[0]
        module = sys.modules.setdefault(module_name, ModuleType(module_name))
        vars(module)["__getattr__"] = partial(_resolve_alias, module_name)


def _resolve_alias(module_name: str, name: str) -> Any:
    if (path := ALIASES.get(f"{module_name}.{name}")) is None:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    from pkgutil import resolve_name

    return resolve_name(path)


def rename_keys(state: Mapping[str, Any], **current_names: str) -> dict[str, Any]:
    """Return the pickled `state` with each attribute name of 0.2.0, given as a keyword, replaced by its value."""
    return {current_names.get(name, name): value for name, value in state.items()}
