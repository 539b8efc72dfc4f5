"""A dependency graph of relations, with its strongly connected components and transitive maxima."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain

from neurodl.ir.dependencies import find_components


class DependencyGraph:
    """An immutable snapshot. A pass that changes a relation's dependencies must build a new graph."""

    def __init__(self, edges: dict[str, list[str]]) -> None:
        self.edges = edges

    @cached_property
    def components(self) -> list[list[str]]:
        """The strongly connected components, each after all those that it reads."""
        return find_components(self.edges)

    @cached_property
    def recursive(self) -> set[str]:
        cycles = (names for names in self.components if len(names) > 1 or names[0] in self.edges[names[0]])
        return set(chain(*cycles))

    def propagate_max(self, measure: Callable[[str], float]) -> dict[str, float]:
        """Return, for each relation, the maximum of `measure` over the relation and its transitive dependencies."""
        maxima: dict[str, float] = {}
        for component in self.components:
            dependency_maxima = (maxima.get(dependency, 0) for name in component for dependency in self.edges[name])
            maxima.update(dict.fromkeys(component, max(*map(measure, component), *dependency_maxima, 0)))
        return maxima
