"""The interface of aggregators: a declaration of their properties, and a kernel over grouped columns."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from neurodl.columns.groups import argsort_rows
from neurodl.columns.table import Table
from neurodl.errors import Span
from neurodl.foreign.provenance import Provenance
from neurodl.runtime.execution import Execution
from neurodl.values.types import ANY, Type


class AggregateInput(Struct, eq=False):
    """The distinct tuples to aggregate, as unordered columns of encoded values.

    `groups` holds each tuple's group id, below `group_count`; a group may be empty. `extras` distinguish bindings
    with equal `args` and `vars`. `tags` is None if the tuples are certain or are to be treated as present.
    """

    execution: Execution
    provenance: Provenance
    span: Span
    parameters: dict[str, Any]
    groups: np.ndarray
    group_count: int
    args: list[np.ndarray]
    vars: list[np.ndarray]
    extras: list[np.ndarray]
    arg_types: tuple[Type, ...]
    var_types: tuple[Type, ...]
    tags: np.ndarray | None
    # Whether the aggregator has `!`. In that case `tags` is set only if the aggregator `reads_marginals`.
    forced: bool
    # The encoded group keys, one row per group, and their types. They seed the group's random samples.
    keys: list[np.ndarray]
    key_types: tuple[Type, ...]
    extra_types: tuple[Type, ...] = ()
    result_types: tuple[Type, ...] = ()
    # A negation, aggregate or evidence that depends on the results, which makes an arithmetic failure fatal.
    dependent: Span | None = None

    def take_rows(self, rows: np.ndarray) -> AggregateInput:
        """Return the tuples that `rows` selects, as indices or as a mask."""
        args, vars_, extras = ([column[rows] for column in columns] for columns in (self.args, self.vars, self.extras))
        tags = None if self.tags is None else self.tags[rows]
        return replace(self, groups=self.groups[rows], args=args, vars=vars_, extras=extras, tags=tags)

    def drop_impossible(self) -> AggregateInput:
        """Return the tuples that hold in at least one world."""
        mask = None if self.tags is None else self.provenance.get_possible_mask(self.tags)
        return self if mask is None else self.take_rows(mask)

    def get_arg_keys(self) -> list[np.ndarray]:
        """Return integer columns that sort in the same order as `args`."""
        return list(map(self.execution.dictionary.get_sort_keys, self.args, self.arg_types))

    def get_var_keys(self, descending: bool = False) -> list[np.ndarray]:
        keys = map(self.execution.dictionary.get_sort_keys, self.vars, self.var_types)
        return [~key if descending else key for key in keys]

    def argsort_by(self, keys: Sequence[np.ndarray]) -> np.ndarray:
        """Return the permutation that sorts the tuples by group and then by `keys`."""
        return argsort_rows([self.groups, *keys], len(self.groups))

    def get_canonical_order(self) -> np.ndarray:
        """Return the permutation that sorts the tuples by group, `args`, `vars` and `extras`."""
        extras = map(self.execution.dictionary.get_sort_keys, self.extras, self.extra_types)
        return self.argsort_by([*self.get_arg_keys(), *self.get_var_keys(), *extras])


class AggregateOutput(Struct, eq=False):
    """The encoded results, and the group id of each. The results of one group are distinct."""

    groups: np.ndarray
    results: Table


class AggregatorParameter(Struct, frozen=True):
    """A parameter in angle brackets. A `positional` one may omit its name, and a bool may omit its value."""

    name: str
    type: type
    default: Any
    positional: bool = False
    # The lowest and highest value of a number.
    bounds: tuple[float, float] | None = None


class Aggregator(Struct, frozen=True, eq=False):
    name: str
    kernel: Callable[[AggregateInput], AggregateOutput]
    # The result columns: fixed types, and the types of the `args` or the `vars`.
    results: tuple[Type | Literal["args", "vars"], ...]
    doc: str = ""
    parameters: tuple[AggregatorParameter, ...] = ()
    args: Literal["none", "optional", "required"] = "none"
    # The minimum and maximum number of `vars`, and the types that each may have.
    var_count_range: tuple[int, int | None] = (1, None)
    allowed_types: frozenset[Type] = ANY
    # Whether it is evaluated in each possible world, and therefore accepts `!`.
    over_worlds: bool = False
    # Whether, without `args`, each distinct binding of the whole body counts.
    per_binding: bool = False
    reads_marginals: bool = False
    # Whether its results are certain even if its input is uncertain.
    certain: bool = False
    # Whether its results can be uncertain even if its input is certain.
    creates_events: bool = False
    # Whether it orders its input by probability, so that certain tuples all tie.
    ranks_by_probability: bool = False
    # Whether its result for an integer variable is an f64, unless the program requires another number type.
    fractional: bool = False
    # Set if only the tuples with the minimum or the maximum `vars` affect the result.
    extremum: Literal["min", "max"] | None = None
    # Whether its result depends only on whether its input is empty.
    is_quantifier: bool = False
    # Whether only an empty input gives the result of an empty input.
    identifies_empty_input: bool = False
    # Whether its result is a sum of one amount per tuple.
    is_additive: bool = False
    # Whether it keeps the `k` best tuples by cosine or by probability, so that a kNN join can preselect them.
    selects_top_k: bool = False
    # Whether it keeps the first `k` possible tuples in the order of `get_hash_sort_keys`.
    selects_by_hash: bool = False
    # Whether it needs the `PredictionLog` of the execution.
    reads_predictions: bool = False
    # Whether it draws a random sample, seeded by the group's key.
    is_random: bool = False
    # If it returns only `args`, the name of the equivalent aggregator that also returns `vars`.
    full_form: str | None = None
    # The exact number of `args`, if it is fixed.
    arg_count: int | None = None
    # Whether a group's result depends on the other groups, so that no rewrite may restrict the input to some keys.
    reads_all_groups: bool = False
