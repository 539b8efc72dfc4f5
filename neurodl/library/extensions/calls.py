"""Kernels for extensions: they convert arguments, call the user's function, and validate and encode its results."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from msgspec import Struct

from neurodl.columns.memo_table import MemoTable, OutputRows
from neurodl.columns.table import Table
from neurodl.errors import DataError, Error
from neurodl.foreign.function import KernelResult
from neurodl.foreign.nulls import get_fill_value, replace_nulls
from neurodl.foreign.predicate import Answers
from neurodl.foreign.signatures import CallSite
from neurodl.images import Image, as_image
from neurodl.library.builtins.failures import format_operand
from neurodl.library.builtins.kernels.arithmetic import require_in_range, simplify_mask
from neurodl.library.builtins.kernels.distinct import encode_results, to_constant_columns
from neurodl.library.extensions.signatures import ArgumentFormat, OutputSpec
from neurodl.runtime.execution import Execution
from neurodl.values.escapes import escape_controls
from neurodl.values.python import (
    ValueConversionError,
    format_short_repr,
    from_python,
    is_missing_value,
    values_to_python,
)
from neurodl.values.types import FLOATS, RANGES, Type

_TOLERANCE = 1e-6
_NO_CAUSE = -1


class Callee(Struct, frozen=True, eq=False):
    name: str
    callback: Callable[..., Any]
    # One per parameter. The last also applies to variadic arguments.
    formats: tuple[ArgumentFormat, ...]
    batch: bool


class CallFailure(Struct, frozen=True):
    """Returned by a callee in place of a result, to make the call a failed operation."""

    cause: str


class _CallBatch(Struct):
    """The calls of `callee` at one call site, one per row of `inputs`."""

    callee: Callee
    call_site: CallSite
    inputs: Sequence[np.ndarray]
    row_count: int

    def create_error(self, row: int, problem: str) -> Error:
        values = to_constant_columns(self.call_site, [column[row : row + 1] for column in self.inputs])
        arguments = ", ".join(map(format_operand, (value for (value,) in values), self.call_site.types))
        return DataError(f"{self.call_site.span}: {self.callee.name}({arguments}) {escape_controls(problem)}")

    def run_calls(self, consume: Callable[[Any], Any] = lambda result: result) -> list[Any]:
        """Return each row's result after applying `consume`, whose exceptions count as the callee's."""
        for values, type_ in zip(self.inputs, self.call_site.types, strict=False):
            if type_ is Type.DATETIME or type_ is Type.DURATION:
                require_in_range(self.call_site, values, type_)
        columns = [self._convert_column(index) for index in range(len(self.inputs))]
        return self._call_batched(columns, consume) if self.callee.batch else self._call_per_row(columns, consume)

    def _convert_column(self, index: int) -> Iterable[Any]:
        format_ = self.callee.formats[min(index, len(self.callee.formats) - 1)]
        if format_ == "column":
            return self.inputs[index].copy()
        objects = values_to_python(self.call_site.run.dictionary, self.inputs[index], self.call_site.types[index])
        # Lazy, so that per-row calls hold one decoded image at a time.
        return objects if format_ == "objects" else map(_TENSOR_CONVERTERS[format_], objects)

    def _call_per_row(self, columns: list[Any], consume: Callable[[Any], Any]) -> list[Any]:
        results: list[Any] = []
        operation_name = f"calling {self.callee.name}"
        for arguments in zip(*columns, strict=True) if columns else [()]:
            self.call_site.run.check_limits(operation_name)
            try:
                results.append(consume(self.callee.callback(*arguments)))
            except Exception as error:
                raise self.create_error(len(results), describe_exception(error)) from error
        return results

    def _call_batched(self, lazy_columns: list[Any], consume: Callable[[Any], Any]) -> list[Any]:
        columns = [list(column) if isinstance(column, map) else column for column in lazy_columns]

        def try_slice(start: int, stop: int) -> list[Any] | Exception:
            self.call_site.run.check_limits(f"calling {self.callee.name}")
            try:
                results = self.callee.callback(*(column[start:stop].copy() for column in columns))
                is_vector = getattr(results, "ndim", None) == 1 and hasattr(results, "tolist")
                return list(map(consume, results.tolist() if is_vector else _require_iterable(results)))
            except Exception as error:
                return error

        if isinstance(results := try_slice(0, self.row_count), Exception):
            start, stop, cause = _bisect_failure(try_slice, 0, self.row_count, results)
            prefix = "" if stop - start == 1 else "is the first of a batch that "
            raise self.create_error(start, prefix + describe_exception(cause)) from cause
        if len(results) != self.row_count:
            problem = f"is the first of a batch of {self.row_count:,} that returned {len(results):,} results"
            raise self.create_error(0, problem)
        return results

    def encode_results(self, objects: Sequence[Any], type_: Type, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        """Encode the Python `objects` that the calls of `rows` returned."""
        try:
            return from_python(self.call_site.run.dictionary, objects, type_, Image)
        except ValueConversionError as error:
            raise self.create_error(rows[error.index], f"returned an invalid value: {error.reason}") from error

    def convert_results(self, objects: Sequence[Any], type_: Type, rows: Sequence[int] | np.ndarray) -> np.ndarray:
        return self.call_site.run.dictionary.decode_values(self.encode_results(objects, type_, rows), type_)

    def unzip_answers(self, answers: list[Any], width: int, rows: np.ndarray, expected: str) -> list[list[Any]]:
        """Transpose `answers`, each of which must be a tuple of `width` elements, into columns."""
        for row, answer in zip(rows, answers, strict=True):
            if not isinstance(answer, tuple | list) or len(answer) != width:
                raise self.create_error(row, f"returned {format_short_repr(answer)}, but {expected} is expected")
        return [[answer[index] for answer in answers] for index in range(width)]


def _bisect_failure(
    try_slice: Callable[[int, int], object], start: int, stop: int, error: Exception
) -> tuple[int, int, Exception]:
    """Halve the failing slice `start:stop` while one half still fails. Return the last slice and its error."""
    middle = (start + stop) // 2
    for half in ((start, middle), (middle, stop)) if stop - start > 1 else ():
        if isinstance(outcome := try_slice(*half), Exception):
            return _bisect_failure(try_slice, *half, outcome)
    return start, stop, error


def describe_exception(error: Exception) -> str:
    return str(error) if isinstance(error, _NotIterableError) else f"raised {type(error).__name__}: {error}"


class _NotIterableError(TypeError):
    pass


def _require_iterable(results: Any) -> Iterable[Any]:
    if not isinstance(results, Iterable) or isinstance(results, str | bytes | dict):
        raise _NotIterableError(f"returned {format_short_repr(results)}, but a list or a generator is expected")
    return results


def _to_torch(tensor: Any) -> Any:
    import torch

    return torch.tensor(tensor.array)


# Each returns a copy, which the callee may modify.
_TENSOR_CONVERTERS: dict[ArgumentFormat, Callable[[Any], Any]] = {
    "numpy": lambda tensor: tensor.array.copy(),
    "torch": _to_torch,
    "pil": lambda tensor: as_image(tensor).pil(),
}


def call_function(callee: Callee, may_fail: bool, call_site: CallSite, *arguments: np.ndarray) -> KernelResult:
    """The kernel of a function. If `may_fail`, a result of None drops its row."""
    results, causes = _call_memoized(callee, may_fail, call_site, arguments)
    return call_site.run.dictionary.decode_values(results, call_site.types[-1]), simplify_mask(causes == _NO_CAUSE)


def describe_call_failure(callee: Callee, call_site: CallSite, *arguments: np.ndarray) -> str | None:
    """Return the cause of one failed call, or None if the call returned None."""
    _, causes = _call_memoized(callee, True, call_site, arguments)
    return call_site.run.dictionary.get_objects(causes)[0] or None


def _create_memo_tables(execution: Execution) -> dict[tuple[Callee, tuple[Type, ...]], MemoTable]:
    return {}


def _call_memoized(
    callee: Callee, may_fail: bool, call_site: CallSite, arguments: Sequence[np.ndarray]
) -> Sequence[np.ndarray]:
    """Return the encoded result of each row, and the dictionary code of the cause of its failure or `_NO_CAUSE`."""
    dictionary, (*types, result_type) = call_site.run.dictionary, call_site.types
    # An integer argument may exceed the range of its type, and the encoding of I128 holds any integer.
    key_types = [Type.I128 if type_ in RANGES else type_ for type_ in types]

    def get_cause(result: object) -> str | None:
        if isinstance(result, CallFailure):
            return result.cause
        if result_type in FLOATS and isinstance(result, float | np.floating) and result != result:
            return "it returned NaN"
        return "" if result is None and may_fail else None

    def compute_outputs(keys: Table) -> OutputRows:
        decoded = zip(map(dictionary.decode_values, keys.columns, key_types), arguments, strict=True)
        batch = _CallBatch(callee, call_site, [values.astype(like.dtype) for values, like in decoded], keys.size)
        results, causes = batch.run_calls(), np.full(keys.size, _NO_CAUSE)
        failures = {row: cause for row, result in enumerate(results) if (cause := get_cause(result)) is not None}
        causes[list(failures)] = dictionary.intern_objects(list(failures.values()))
        valid_rows = (causes == _NO_CAUSE).nonzero()[0]
        fill_value = dictionary.encode_values(encode_results(call_site, [None])[0], result_type)
        encoded = np.full(keys.size, fill_value, np.int64)
        encoded[valid_rows] = batch.encode_results([results[row] for row in valid_rows], result_type, valid_rows)
        return np.arange(keys.size), [encoded, causes]

    tables = call_site.run.service(_create_memo_tables)
    if (callee, call_site.types) not in tables:
        tables[callee, call_site.types] = MemoTable(len(arguments))
    keys = list(map(dictionary.encode_values, np.broadcast_arrays(*arguments), key_types))
    return tables[callee, call_site.types].gather_outputs(keys, len(keys[0]) if keys else 1, compute_outputs)[1]


def call_predicate(
    callee: Callee, outputs: OutputSpec, exclusive: bool, call_site: CallSite, *inputs: np.ndarray
) -> Answers:
    """The kernel of a predicate. The evaluator memoizes it, because the predicate has a cost."""
    calls = _CallBatch(callee, call_site, inputs, len(inputs[0]) if inputs else 1)
    if outputs.is_boolean:
        return Answers(calls.convert_results(calls.run_calls(), Type.BOOL, range(calls.row_count)).nonzero()[0], [])
    results = calls.run_calls(lambda value: value if isinstance(value, CallFailure) else list(_require_iterable(value)))
    failures = [(row, result.cause) for row, result in enumerate(results) if isinstance(result, CallFailure)]
    for row, _ in failures:
        results[row] = []
    rows = np.arange(calls.row_count).repeat(list(map(len, results)))
    answers, probabilities = list(chain.from_iterable(results)), None
    if outputs.is_weighted:
        weights, answers = calls.unzip_answers(answers, 2, rows, "a probability and a tuple")
        probabilities = _check_probabilities(calls, weights, rows, exclusive)
    types = call_site.types[len(inputs) :]
    if len(types) == 1:
        answers = [answer if isinstance(answer, tuple) else (answer,) for answer in answers]
    columns = calls.unzip_answers(answers, len(types), rows, f"a tuple of {len(types)}")
    values, null_masks = [], {}
    for index, (column, type_) in enumerate(zip(columns, types, strict=True)):
        if index in outputs.nullable_indices:
            null_masks[index] = np.array(list(map(is_missing_value, column)), dtype=bool)
            fill_values = call_site.run.dictionary.from_constants([get_fill_value(type_)], type_)
            replace_nulls(column, null_masks[index], values_to_python(call_site.run.dictionary, fill_values, type_)[0])
        values.append(calls.convert_results(column, type_, rows))
    return Answers(rows, values, probabilities, exclusive, failures=failures, null_masks=null_masks)


def _check_probabilities(calls: _CallBatch, weights: list[Any], rows: np.ndarray, exclusive: bool) -> np.ndarray:
    probabilities = calls.convert_results(weights, Type.F64, rows)
    if (out_of_range := (probabilities < 0) | (probabilities > 1)).any():
        index = out_of_range.argmax()
        raise calls.create_error(rows[index], f"returned the probability {weights[index]}, which is not from 0 to 1")
    if exclusive and ((totals := np.bincount(rows, probabilities)) > 1 + _TOLERANCE).any():
        raise calls.create_error(int(totals.argmax()), f"returned exclusive answers that add up to {totals.max():g}")
    return probabilities
