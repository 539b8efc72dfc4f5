"""The interface of foreign predicates: relations that compute their free columns from their bound columns."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from msgspec import Struct

from neurodl.foreign.signatures import ParameterType


class Answers(Struct, eq=False):
    """The tuples that a predicate returns for a batch of inputs."""

    # The input index of each answer, in ascending order.
    rows: np.ndarray
    # The values of each free column.
    columns: list[np.ndarray]
    # Each answer's probability; None if all are certain.
    probabilities: np.ndarray | None = None
    # Whether the answers to one input are mutually exclusive.
    exclusive: bool = False
    # One key per input. Inputs with equal keys share their events, answer by answer, even across predicates.
    identities: Sequence[Hashable] | None = None
    # A mask of the answers that become rows. The others still have events, which another predicate may share.
    keep_mask: np.ndarray | None = None
    # The index and the error message of each input that failed.
    failures: Sequence[tuple[int, str]] = ()
    # Set if some `probabilities` are estimates. It has one row per answer, as in `Provenance.set_event_bounds`.
    bounds: np.ndarray | None = None
    # By index in `columns`: a mask of the answers that are null in that nullable column, whatever value they hold.
    null_masks: dict[int, np.ndarray] = {}


class Predicate(Struct, frozen=True, eq=False):
    """`kernel(call_site, *inputs, *tables)` returns the `Answers` for one or more distinct inputs.

    `inputs` has one array of values per bound column, all of equal length; without bound columns there is a single
    input. `tables` are the relations in `reads`, each as a sorted list of tuples of constants. If `cost` is
    positive, the kernel receives each input once per execution, in batches that are as large as early
    stopping allows.
    """

    name: str
    columns: tuple[ParameterType, ...]
    bound: tuple[bool, ...]
    kernel: Callable[..., Answers]
    doc: str = ""
    # The names of the generics that a call must specify, as in `range<i32>`.
    type_parameters: tuple[str, ...] = ()
    cost: float = 0.0
    # Whether its answers have probabilities.
    uncertain: bool = False
    # Whether `calibration_data` determines its answers, which therefore have a sampling error.
    is_calibrated: bool = False
    # Whether its answers omit some probability that calibration does not correct, as under `top` or `optional`.
    is_truncated: bool = False
    # Relations that must be complete and certain before it is called.
    reads: tuple[str, ...] = ()
    # The relation (bound columns..., String) that collects its failures.
    on_error: str | None = None
    # `explain(call_site, constants, *tables)` describes the call for one input, for example with its prompt.
    explain: Callable[..., str] | None = None
    # Whether the `failures` of its answers are failed operations, which the evaluator reports.
    can_fail: bool = False
    # The indices of the free columns that may be null. If there are any, a null in `tables` is None. Otherwise
    # `tables` omit each row that has a null.
    nullable_indices: tuple[int, ...] = ()
    # Whether an answer depends on the other inputs of its batch, so that early stopping must not split or skip them.
    needs_all_inputs: bool = False
