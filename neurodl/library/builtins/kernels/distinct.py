"""Adapters that turn scalar Python functions into kernels which run once per distinct row of arguments.

A large relation passes through a rule in chunks that repeat the same strings, so the results for large batches are
also memoized across the execution. For a small batch, the lookup would cost more than the computation.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from neurodl.columns.groups import group_rows
from neurodl.columns.memo_table import MemoTable, OutputRows
from neurodl.columns.table import Table
from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite, Signature
from neurodl.library.builtins.kernels.arithmetic import simplify_mask
from neurodl.runtime.execution import Execution
from neurodl.values.tensor import Tensor
from neurodl.values.types import TEXTS, Type

_MIN_MEMOIZED_BATCH_SIZE = 1024
# A memo table with more rows is discarded, so that a cross product cannot fill the memory.
_MAX_MEMO_ROWS = 2**23


def deduplicate_rows(arguments: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray | None]:
    """Return the distinct rows of `arguments`, and each row's index among them (None if all are distinct)."""
    row_count = max(map(len, arguments), default=1)
    if row_count == 1:
        return list(arguments), None
    inverse, first_rows = group_rows([_get_equality_keys(values) for values in arguments if len(values) > 1], row_count)
    if len(first_rows) == row_count:
        return [np.broadcast_to(values, row_count) for values in arguments], None
    return [np.broadcast_to(values, row_count)[first_rows] for values in arguments], inverse


def _get_equality_keys(values: np.ndarray) -> np.ndarray:
    """Return integers that are equal exactly where `values` are equal. Adding 0.0 turns -0.0 into 0.0."""
    if values.dtype == object:
        return np.unique(values, return_inverse=True)[1]
    return (values + 0.0 if values.dtype.kind == "f" else values).view(f"i{values.itemsize}")


def scatter_results(result: KernelResult, inverse: np.ndarray | None) -> KernelResult:
    """Expand the results of the distinct rows to all rows, using the `inverse` from `deduplicate_rows`."""
    values, valid_mask = result
    return result if inverse is None else (values[inverse], None if valid_mask is None else valid_mask[inverse])


def to_constant_columns(call_site: CallSite, arguments: Sequence[np.ndarray]) -> list[list[Any]]:
    """Convert `arguments`, which have the first types of `call_site`, to lists of constants."""
    dictionary = call_site.run.dictionary
    return [dictionary.to_constants(values, type_) for values, type_ in zip(arguments, call_site.types, strict=False)]


def encode_results(call_site: CallSite, results: list[Any]) -> KernelResult:
    """Convert constants to an array of the call's result type. A None marks a failed row."""
    type_, valid_mask = call_site.types[-1], None
    if None in results:
        valid_mask = np.array([result is not None for result in results])
        fill_value = "" if type_ in TEXTS else Tensor(np.empty(0)) if type_ is Type.TENSOR else 0
        results = [fill_value if result is None else result for result in results]
    return call_site.run.dictionary.from_constants(results, type_), valid_mask


def define_scalar(name: str, types: tuple[Type, ...], compute: Callable[..., Any], doc: str, **flags: Any) -> Function:
    """Define a function by the scalar `compute`. `types` lists the parameter types and then the result type."""
    return Function(name, (Signature(types[:-1], types[-1]),), partial(apply_distinct, compute), doc, **flags)


def apply_distinct(compute: Callable[..., Any], call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    """Run a function on each distinct row. `compute` maps constants to a constant, or to None if it fails."""

    def compute_batch(*columns: list[Any]) -> list[Any]:
        return list(map(compute, *columns)) if columns else [compute()]

    return apply_batch(compute, compute_batch, call_site, arguments)


def apply_batched(compute: Callable[..., list[Any]], call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    """Call `compute(call_site, *columns)` on the distinct rows of `arguments`, as lists of constants."""
    return apply_batch(compute, partial(compute, call_site), call_site, arguments)


def apply_batch(
    kernel_key: Hashable, compute: Callable[..., list[Any]], call_site: CallSite, arguments: Sequence[np.ndarray]
) -> KernelResult:
    """Call `compute` on lists of distinct constants. Its results are memoized under `kernel_key`."""
    if not _is_worth_memoizing(arguments):
        rows, inverse = deduplicate_rows(arguments)
        return scatter_results(encode_results(call_site, compute(*to_constant_columns(call_site, rows))), inverse)

    def compute_outputs(inputs: Sequence[np.ndarray]) -> OutputRows:
        values, valid_mask = encode_results(call_site, compute(*to_constant_columns(call_site, inputs)))
        return np.arange(len(values)), [values, np.ones(len(values), bool) if valid_mask is None else valid_mask]

    values, valid_mask = _call_memoized(kernel_key, call_site, compute_outputs, arguments)[1]
    return values, simplify_mask(valid_mask)


def answer_distinct(compute: Callable[..., Any], call_site: CallSite, *inputs: np.ndarray) -> Answers:
    """Run a predicate on each distinct input. `compute` maps its constants to its columns of answers."""

    def compute_outputs(new_inputs: Sequence[np.ndarray]) -> OutputRows:
        types, counts = call_site.types[len(inputs) :], []
        columns: list[list[Any]] = [[] for _ in types]
        for answers in map(compute, *to_constant_columns(call_site, new_inputs)):
            counts.append(len(answers[0]))
            for column, values in zip(columns, answers, strict=True):
                column.extend(values)
        return np.arange(len(counts)).repeat(counts), list(map(call_site.run.dictionary.from_constants, columns, types))

    is_large = _is_worth_memoizing(inputs)
    rows, columns = _call_memoized(compute, call_site, compute_outputs, inputs) if is_large else compute_outputs(inputs)
    return Answers(rows, list(columns))


def _is_worth_memoizing(inputs: Sequence[np.ndarray]) -> bool:
    # Integers outside int64 have no key that is stable across batches.
    has_stable_keys = all(values.dtype.kind in "ifb" for values in inputs)
    return has_stable_keys and max(map(len, inputs), default=0) >= _MIN_MEMOIZED_BATCH_SIZE


def _create_memo_tables(execution: Execution) -> tuple[dict[Hashable, MemoTable], threading.Lock]:
    """An execution service. One lock is enough, because these kernels hold the GIL anyway."""
    return {}, threading.Lock()


def _call_memoized(
    kernel_key: Hashable, call_site: CallSite, compute: Callable[..., OutputRows], inputs: Sequence[np.ndarray]
) -> OutputRows:
    """Return the outputs for `inputs`. `compute` receives only the distinct rows that are new to `kernel_key`."""

    def compute_from_keys(keys: Table) -> OutputRows:
        columns = iter(keys.columns)
        return compute(
            [
                next(columns).astype(f"i{values.itemsize}", copy=False).view(values.dtype)
                if len(values) > 1
                else values.repeat(keys.size)
                for values in inputs
            ]
        )

    # A constant selects the table instead of widening its keys, so that a single varying column is addressed directly.
    constants = tuple(values.item() if len(values) == 1 else None for values in inputs)
    (tables, lock), table_key = call_site.run.service(_create_memo_tables), (kernel_key, call_site.types, constants)
    keys = [_get_equality_keys(values) for values in inputs if len(values) > 1]
    with lock:
        table = tables.pop(table_key, None) or MemoTable(len(keys))
        outputs = table.gather_outputs(keys, len(keys[0]), compute_from_keys)
        if table.size <= _MAX_MEMO_ROWS:
            tables[table_key] = table
    return outputs
