"""The tensor built-ins: elementwise arithmetic, `$dim`, `$dot` and `tensor_shape`."""

from functools import partial
from typing import Any

import numpy as np

from neurodl.foreign.function import KernelResult
from neurodl.foreign.predicate import Predicate
from neurodl.foreign.signatures import CallSite
from neurodl.library.builtins.kernels.distinct import answer_distinct, apply_batch, define_scalar
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type


def _to_float_operand(value: Tensor | float) -> Any:
    """Convert an integer tensor to floats, so that arithmetic on an image's bytes does not wrap around."""
    if not isinstance(value, Tensor):
        return value
    return value.array if value.array.dtype.kind == "f" else value.array.astype(np.float64)


def _to_tensor(array: Any) -> Tensor | None:
    # Adding zero turns -0.0 into 0.0, so that equal tensors have equal digests.
    return None if np.isnan(array).any() else Tensor(np.asarray(array + 0.0))


def apply_elementwise(operation: np.ufunc, call_site: CallSite, left: np.ndarray, right: np.ndarray) -> KernelResult:
    """Apply `operation` to each pair of operands. A row fails if its shapes cannot be broadcast together."""
    apply_to_pair = partial(_apply_to_pair, operation)
    return apply_batch(operation, lambda *columns: list(map(apply_to_pair, *columns)), call_site, [left, right])


def _apply_to_pair(operation: np.ufunc, left: Tensor | float, right: Tensor | float) -> Tensor | None:
    operands = _to_float_operand(left), _to_float_operand(right)
    try:
        return _to_tensor(operation(*operands))
    except ValueError:
        return None


def _compute_dot_product(left: Tensor, right: Tensor) -> Tensor | None:
    if left.array.ndim != 1 or left.array.shape != right.array.shape:
        return None
    return _to_tensor(_to_float_operand(left) @ _to_float_operand(right))


def _enumerate_axes(tensor: Tensor) -> tuple[range, tuple[int, ...]]:
    return range(tensor.array.ndim), tensor.array.shape


FUNCTIONS = (
    define_scalar("$dim", (Type.TENSOR, Type.USIZE), lambda tensor: tensor.array.ndim, "The number of axes"),
    define_scalar(
        "$dot",
        (Type.TENSOR,) * 3,
        _compute_dot_product,
        "The dot product, as a tensor with no axes. Fails unless the arguments are vectors of equal length",
        is_partial=True,
    ),
)

PREDICATES = (
    Predicate(
        "tensor_shape",
        (Type.TENSOR, Type.USIZE, Type.I64),
        (True, False, False),
        partial(answer_distinct, _enumerate_axes),
        "The index and length of each axis",
    ),
)
