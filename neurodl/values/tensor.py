"""`Tensor`, an array that is hashed and compared by the SHA-256 digest of its content."""

from functools import cached_property

import numpy as np


def _encode_header(dtype: np.dtype, shape: tuple[int, ...]) -> bytes:
    return f"{dtype}{shape}".encode()


class Tensor:
    """An array identified by `digest`. A subclass may compute `array` and `digest` lazily, as an image file does."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array

    @property
    def array(self) -> np.ndarray:
        return self._array

    @cached_property
    def digest(self) -> bytes:
        import hashlib

        array = np.ascontiguousarray(self.array)
        hasher = hashlib.sha256(_encode_header(array.dtype, self.array.shape))
        hasher.update(array.data)
        return hasher.digest()

    @staticmethod
    def from_rows(stack: np.ndarray) -> list[Tensor]:
        """Return a tensor for each row of `stack`. This computes the digests faster than `digest` does."""
        from hashlib import sha256

        header = _encode_header(stack.dtype, stack.shape[1:])
        tensors = list(map(Tensor, stack))
        for tensor in tensors:
            tensor.digest = sha256(header + tensor._array.tobytes()).digest()
        return tensors

    def to_portable(self) -> Tensor:
        """Return an equal tensor that does not refer to a local file. Raises `DataError`."""
        return self

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.array, dtype=dtype, copy=copy)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tensor) and self.digest == other.digest

    def __lt__(self, other: Tensor) -> bool:
        return self.digest < other.digest

    def __repr__(self) -> str:
        return f"tensor({' x '.join(map(str, self.array.shape))})"
