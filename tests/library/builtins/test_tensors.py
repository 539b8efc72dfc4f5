"""Operations on tensors."""

import math

import numpy as np

from neurodl.library.builtins import BINARY, FUNCTIONS
from neurodl.values.tensor import Tensor
from neurodl.values.types import Type
from tests.library.builtins.kernels import call_function, call_predicate

TENSOR = Type.TENSOR


def create_tensor(*numbers, dtype=float):
    return Tensor(np.array(numbers, dtype=dtype))


def test_tensor_arithmetic():
    pair = create_tensor(1, 2)
    assert call_function(BINARY["+"], (TENSOR,) * 3, [pair], [create_tensor(3, 4), create_tensor(1, 2, 3)]) == [
        create_tensor(4, 6),
        None,
    ]
    assert call_function(BINARY["-"], (Type.F64, TENSOR, TENSOR), [1.0], [pair]) == [create_tensor(0, -1)]
    assert call_function(BINARY["*"], (TENSOR, Type.F64, TENSOR), [create_tensor(0, 1)], [math.inf]) == [None]
    assert call_function(BINARY["+"], (TENSOR,) * 3, *[[create_tensor(200, dtype=np.uint8)]] * 2) == [
        create_tensor(400)
    ]
    product, failed = call_function(FUNCTIONS["$dot"], (TENSOR,) * 3, [pair], [create_tensor(3, 4), create_tensor(3)])
    assert product.array.tolist() == 11 and failed is None
    assert call_function(FUNCTIONS["$dim"], (TENSOR, Type.USIZE), [product, pair]) == [0, 1]
    assert call_predicate("tensor_shape", (TENSOR, Type.USIZE, Type.I64), [Tensor(np.ones((4, 9)))]) == [
        [(0, 4), (1, 9)]
    ]


def test_soft_equality_of_tensors():
    others = [
        create_tensor(3, 0),
        create_tensor(0, 2),
        create_tensor(-1, 0),
        create_tensor(0, 0),
        create_tensor(1, 0, 0),
    ]
    actual = call_predicate("soft_eq", (TENSOR, TENSOR), [create_tensor(1, 0)] * 5, others)
    assert actual == [[(1.0,)], [(0.5,)], [(0.0,)], [], []]
