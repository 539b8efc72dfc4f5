"""The operations on nulls. The checker rewrites them wherever an operand may be null, so no kernel sees a null."""

import numpy as np

from neurodl.foreign.function import Function, KernelResult
from neurodl.foreign.signatures import CallSite, Generic, Signature
from neurodl.values.types import ANY, Type


def _return_first(call_site: CallSite, first: np.ndarray, *others: np.ndarray) -> KernelResult:
    return first, None


def _return_false(call_site: CallSite, *operands: np.ndarray) -> KernelResult:
    return np.zeros(1, dtype=bool), None


_T = Generic("T", ANY)
COALESCE = Function(
    "$coalesce",
    (Signature((_T,), _T, rest=_T),),
    _return_first,
    "The first argument that is not null",
    never_fails=True,
    can_speculate=True,
)
# `x == null`
IS_NULL = Function("is_null", (Signature((_T,), Type.BOOL),), _return_false, never_fails=True, can_speculate=True)
# The literal `null`, as a call without arguments.
NULL = Function("null", (Signature((), _T),), _return_false)
