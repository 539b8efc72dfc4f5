"""A mypy plugin that keeps only the general signatures of NumPy's array indexing and ufunc calls.

NumPy 2.6 declares 63 overloads of `ndarray.__getitem__` and up to 79 of a ufunc's `__call__`, one for each rank and
dtype. mypy infers the arguments again for each overload, so the cost is exponential in the nesting depth, and
`np.minimum(a[b[c]], n)` takes minutes. The package annotates neither ranks nor dtypes, so it needs none of those.
"""

from mypy.nodes import ClassDef, Decorator, MypyFile, OverloadedFuncDef, Statement
from mypy.plugin import Plugin


class NumpyOverloadsPlugin(Plugin):
    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        """This is the only hook that sees a module after it is parsed and before it is analysed."""
        if file.fullname == "numpy":
            for body in get_class_bodies(file, "ndarray"):
                for method in find_overloads(body, "__getitem__"):
                    method.items[:] = method.unanalyzed_items[:] = list(filter(accepts_any_rank, method.items))
        elif file.fullname == "numpy._core.umath":
            # Each ufunc then inherits the signature of `numpy.ufunc.__call__`.
            for body in get_class_bodies(file, "_ufunc", "_gufunc"):
                for method in find_overloads(body, "__call__"):
                    body.remove(method)
        return []


def get_class_bodies(file: MypyFile, *name_prefixes: str) -> list[list[Statement]]:
    classes = [node for node in file.defs if isinstance(node, ClassDef)]
    return [node.defs.body for node in classes if node.name.startswith(name_prefixes)]


def find_overloads(class_body: list[Statement], name: str) -> list[OverloadedFuncDef]:
    return [node for node in class_body if isinstance(node, OverloadedFuncDef) and node.name == name]


def accepts_any_rank(overload: Decorator) -> bool:
    self_annotation = overload.func.arguments[0].type_annotation
    return self_annotation is None or self_annotation.name == "NDArray"


def plugin(version: str) -> type[Plugin]:
    return NumpyOverloadsPlugin
