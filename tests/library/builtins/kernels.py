"""Helpers that call the kernel of a built-in on lists of constants."""

import numpy as np

from neurodl.errors import Source, Span
from neurodl.foreign.signatures import CallSite
from neurodl.library.builtins import PREDICATES
from neurodl.runtime.execution import Execution
from neurodl.runtime.options import Options
from neurodl.values.dictionary import find_out_of_range


def _call_kernel(kernel, types, columns, execution):
    arguments = []
    for column, type_ in zip(columns, types, strict=False):
        values = execution.dictionary.from_constants(list(column), type_)
        if find_out_of_range(values, type_) is None:  # Match the dtype of a stored column.
            values = execution.dictionary.decode_values(execution.dictionary.encode_values(values, type_), type_)
        values.flags.writeable = False
        arguments.append(values)
    with np.errstate(all="ignore"):
        return kernel(CallSite(execution, tuple(types), Span(Source("test.ndl", "here"), 0, 4)), *arguments)


def call_function(function, types, *columns, execution=None):
    """Return each row's result, or None for a row that fails."""
    execution = execution or Execution(Options())
    values, valid_mask = _call_kernel(function.kernel, types, columns, execution)
    results = execution.dictionary.to_constants(values, types[-1])
    assert len(results) == max(map(len, columns), default=1)
    if valid_mask is None:
        return results
    return [result if is_valid else None for result, is_valid in zip(results, valid_mask, strict=True)]


def call_predicate(predicate, types, *columns, execution=None):
    """Return each input's answers as tuples, which start with the probability if there is one."""
    execution = execution or Execution(Options())
    answers = _call_kernel(PREDICATES.get(predicate, predicate).kernel, types, columns, execution)
    outputs = list(map(execution.dictionary.to_constants, answers.columns, types[len(columns) :]))
    if answers.probabilities is not None:
        outputs.insert(0, answers.probabilities.tolist())
    assert (np.diff(answers.rows) >= 0).all()
    grouped = [[] for _ in range(max(map(len, columns), default=1))]
    for row, *answer in zip(answers.rows, *outputs, strict=True):
        grouped[row].append(tuple(answer))
    return grouped
