"""Evaluates type annotations, including those whose names are imported only under `if TYPE_CHECKING:`."""

import ast
import inspect
import operator
import sys
from annotationlib import Format, ForwardRef, call_evaluate_function, get_annotations
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from importlib import import_module
from types import GenericAlias, NoneType
from typing import Annotated, Any, Literal, NewType, TypeAliasType, TypeVar, Union, get_args, get_origin

# Searched for an undefined name if no `if TYPE_CHECKING:` block defines it, as when the source is unavailable.
_STANDARD_MODULES = ("collections.abc", "typing", "datetime", "numpy.typing")
_CONVENTIONAL_IMPORTS = {"np": "numpy", "numpy": "numpy", "torch": "torch"}


class AnnotationScope:
    """The names that the annotations of `owner`, a function or a class, can use.

    `overrides` take precedence over the names of its module.
    """

    def __init__(self, owner: Any, overrides: Mapping[str, Any] = {}) -> None:
        self._owner = owner
        module = sys.modules.get(getattr(owner, "__module__", None) or "")
        self._globals = dict(getattr(owner, "__globals__", None) or getattr(module, "__dict__", {}))
        self._overrides = overrides

    def resolve_annotation(self, annotation: Any, type_arguments: Mapping[Any, Any] = {}) -> Any:
        """Return `annotation` with its strings, aliases, `NewType`s, `Literal`s and named tuples expanded.

        What cannot be evaluated stays a `ForwardRef`. `type_arguments` binds the parameters of a generic alias.
        """

        def resolve_nested(nested: Any) -> Any:
            return self.resolve_annotation(nested, type_arguments)

        origin, arguments = get_origin(annotation), get_args(annotation)
        match origin or annotation:
            case None:
                return NoneType
            case str() as text:
                return resolve_nested(ForwardRef(text))
            case ForwardRef() as reference:
                try:
                    value = self._evaluate_defining_names(
                        lambda: reference.evaluate(globals=self._globals, locals=self._overrides)
                    )
                except NameError, ImportError:
                    return reference
                return resolve_nested(value)
            case TypeVar() as parameter:
                return type_arguments.get(parameter, parameter)
            case NewType() as new_type:
                return resolve_nested(new_type.__supertype__)
            case TypeAliasType() as alias:
                value = call_evaluate_function(alias.evaluate_value, Format.FORWARDREF, owner=alias)
                owner = alias.evaluate_value if inspect.isfunction(alias.evaluate_value) else alias
                bindings = dict(zip(alias.__type_params__, map(resolve_nested, arguments), strict=False))
                return AnnotationScope(owner, self._overrides).resolve_annotation(value, bindings)
            case tuple() as elements:
                return tuple(map(resolve_nested, elements))
            case type() as class_ if issubclass(class_, tuple) and hasattr(class_, "_fields"):
                scope = AnnotationScope(class_, self._overrides)
                fields = get_annotations(class_, format=Format.FORWARDREF).values()
                return GenericAlias(tuple, tuple(map(scope.resolve_annotation, fields))) if fields else class_
        if origin is Literal:
            return reduce(operator.or_, map(type, arguments))
        if origin is Annotated:
            return Annotated[resolve_nested(arguments[0]), *arguments[1:]]
        if origin is Union:
            return Union[*map(resolve_nested, arguments)]
        return GenericAlias(origin, tuple(map(resolve_nested, arguments))) if origin else annotation

    def _evaluate_defining_names(self, evaluate: Callable[[], Any]) -> Any:
        """Call `evaluate` until it raises no `NameError`, defining the missing name each time."""
        while True:
            try:
                return evaluate()
            except NameError as error:
                if not error.name or error.name in self._globals or not self._define_name(error.name):
                    raise

    def _define_name(self, name: str) -> bool:
        """Add `name` to this scope, leaving the user's module unchanged. Return whether that succeeded."""
        for statement in self._find_definitions(name):
            code = compile(ast.Module([statement], []), inspect.getfile(self._owner), "exec")
            self._evaluate_defining_names(lambda code=code: exec(code, self._globals))  # type: ignore[misc]
        if name in _CONVENTIONAL_IMPORTS and name not in self._globals:
            self._globals[name] = import_module(_CONVENTIONAL_IMPORTS[name])
        for module in map(import_module, _STANDARD_MODULES):
            if name in module.__all__:
                self._globals.setdefault(name, getattr(module, name))
        return name in self._globals

    def _find_definitions(self, name: str) -> Iterator[ast.stmt]:
        """Yield the imports and aliases under `if TYPE_CHECKING:` that bind `name`."""
        nodes: list[ast.AST] = []
        with suppress(OSError, TypeError, SyntaxError):
            nodes += ast.walk(ast.parse("".join(inspect.findsource(self._owner)[0])))
        for block in nodes:
            if not (isinstance(block, ast.If) and ast.unparse(block.test).split(".")[-1] == "TYPE_CHECKING"):
                continue
            for statement in block.body:
                match statement:
                    case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                        statement.names = [item for item in aliases if (item.asname or item.name.split(".")[0]) == name]
                        if statement.names:
                            yield statement
                    case (
                        ast.TypeAlias(name=ast.Name(id=target))
                        | ast.Assign(targets=[ast.Name(id=target)])
                        | ast.AnnAssign(target=ast.Name(id=target))
                    ) if target == name:
                        yield statement
