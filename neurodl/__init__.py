"""Datalog whose predicates can be language and vision models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from neurodl import nn as nn
    from neurodl import testing as testing
    from neurodl.api.analysis.diff import diff_runs as diff_runs
    from neurodl.api.analysis.evaluation import evaluate_relations as evaluate_relations
    from neurodl.api.analysis.review import review_answers as review_answers
    from neurodl.api.data.facts import Facts as Facts
    from neurodl.api.data.relation import Relation as Relation
    from neurodl.api.program import Program as Program
    from neurodl.api.program import compile as compile
    from neurodl.api.program import load as load
    from neurodl.api.result import Result as Result
    from neurodl.diagnostics import CompileError as CompileError
    from neurodl.errors import DataError as DataError
    from neurodl.errors import Error as Error
    from neurodl.errors import LimitError as LimitError
    from neurodl.errors import ModelError as ModelError
    from neurodl.errors import NeurodlWarning as NeurodlWarning
    from neurodl.errors import UsageError as UsageError
    from neurodl.library.extensions import function as function
    from neurodl.library.extensions import predicate as predicate
    from neurodl.values.python import Duration as Duration
    from neurodl.values.tensor import Tensor as Tensor

# Each public name is imported on first use, so that a command loads only the modules that it needs.
_MODULE_BY_NAME = {
    **dict.fromkeys(("compile", "load", "Program"), "api.program"),
    "evaluate_relations": "api.analysis.evaluation",
    "review_answers": "api.analysis.review",
    "diff_runs": "api.analysis.diff",
    "Facts": "api.data.facts",
    "Result": "api.result",
    "Relation": "api.data.relation",
    **dict.fromkeys(("function", "predicate"), "library.extensions"),
    "Duration": "values.python",
    "Tensor": "values.tensor",
    "CompileError": "diagnostics",
    **dict.fromkeys(("Error", "DataError", "UsageError", "ModelError", "LimitError", "NeurodlWarning"), "errors"),
}
__all__ = list(_MODULE_BY_NAME)


def __dir__() -> list[str]:
    return [*_MODULE_BY_NAME, "testing"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("nn", "testing"):
            return import_module(f"neurodl.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("neurodl")
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'neurodl' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"neurodl.{_MODULE_BY_NAME[name]}"), name)
        return value
