"""`Image`: a tensor of RGB pixels, held in memory or decoded on demand from a file or from encoded bytes."""

import hashlib
import io
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, override

import numpy as np

from neurodl.errors import DataError
from neurodl.values.tensor import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage

MAX_FILE_BYTES = 1 << 30


class Image(Tensor):
    """Pixels in memory. `from_path` and `from_bytes` return lazy handles, which are equal if their bytes are."""

    # The path or URL as the user wrote it, if any.
    name: str | None = None
    path: Path | None = None

    @staticmethod
    def from_path(path: str | os.PathLike[str], name: str | None = None) -> Image:
        """Hash the file's content, without decoding it."""
        return _FileImage(Path(path).absolute(), name or os.fspath(path))

    @staticmethod
    def from_bytes(content: bytes, name: str) -> Image:
        return _BytesImage(content, name)

    @staticmethod
    def from_pil(pil_image: PilImage) -> Image:
        from neurodl.images.decoding import normalize_image, translate_read_errors

        name = os.fsdecode(getattr(pil_image, "filename", "")) or None
        with translate_read_errors(name or "that was passed in"):
            image = Image(np.asarray(normalize_image(pil_image)))
        image.name, image.path = name, Path(name) if name else None
        return image

    def pil(self, side: int | None = None) -> PilImage:
        """Return a new RGB PIL image whose shorter side is at most `side`. Raise `DataError` if decoding fails."""
        from PIL.Image import fromarray

        from neurodl.images.decoding import shrink_image

        return shrink_image(fromarray(self.array), side)

    def is_square(self) -> bool:
        return self.array.shape[0] == self.array.shape[1]

    def __repr__(self) -> str:
        # A corrupt image has no size, and equal images may have different names, so only the digest is shown.
        return f"image({self.digest.hex()[:12]})"


class _EncodedImage(Image):
    """An image that is decoded on every access. It keeps no pixels, so a run may hold any number of them."""

    name: str

    def _open_file(self) -> io.BytesIO | io.BufferedReader:
        raise NotImplementedError

    def _compute_digest(self) -> bytes:
        with self._open_file() as file:
            prefix = b"encoded 2" if _is_multi_page_or_32_bit_tiff(file) else b"encoded"
            file.seek(0)
            return hashlib.file_digest(file, lambda: hashlib.sha256(prefix)).digest()

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.pil())

    @override
    def pil(self, side: int | None = None) -> PilImage:
        from neurodl.images.decoding import decode_image, translate_read_errors

        with translate_read_errors(self.name), self._open_file() as file:
            return decode_image(file, side)

    def is_square(self) -> bool:
        """Read only the header, without decoding the pixels."""
        from neurodl.images.decoding import translate_read_errors
        from neurodl.images.file_formats import open_image

        with translate_read_errors(self.name), self._open_file() as file:
            width, height = open_image(file).size
        return width == height


class _BytesImage(_EncodedImage):
    def __init__(self, content: bytes, name: str, digest: bytes | None = None) -> None:
        self._content, self.name = content, name
        self.digest = digest or self._compute_digest()

    def _open_file(self) -> io.BytesIO:
        return io.BytesIO(self._content)


class _FileImage(_EncodedImage):
    path: Path

    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path, name
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise OSError("it is not a file")
            if status.st_size > MAX_FILE_BYTES:
                raise OSError(f"it is over the limit of {MAX_FILE_BYTES >> 20:,} MB")
            self._version = _get_file_version(status)
            self.digest = self._compute_digest()
        except OSError as error:
            raise DataError(f"cannot read the image {name}: {error.strerror or error}") from None

    def _open_file(self) -> io.BufferedReader:
        # Otherwise a model's answer for the new content would be cached under the old content's digest.
        if _get_file_version(self.path.stat()) != self._version:
            raise OSError("the file has changed since it was loaded")
        return self.path.open("rb")

    def to_portable(self) -> Image:
        from neurodl.images.decoding import translate_read_errors

        with translate_read_errors(self.name), self._open_file() as file:
            return _BytesImage(file.read(), self.name, self.digest)


def _is_multi_page_or_32_bit_tiff(file: io.BytesIO | io.BufferedReader) -> bool:
    """Release 0.2.0 decoded such files wrongly, so their digests must not match the answers that it cached."""
    if file.read(2) not in (b"II", b"MM"):
        return False
    from neurodl.images.decoding import translate_read_errors
    from neurodl.images.file_formats import open_image

    # A corrupt file is reported when it is decoded.
    with suppress(DataError), translate_read_errors(""):
        image = open_image(file)
        return getattr(image, "is_animated", False) or image.mode in ("F", "I")
    return False


def _get_file_version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def as_image(tensor: Tensor) -> Image:
    """Convert a grey, RGB or RGBA tensor whose values range from 0 to 255, or from 0 to 1 for fractions."""
    if isinstance(tensor, Image):
        return tensor
    array = tensor.array
    if array.shape[2:] == (1,):
        array = array[..., 0]
    if array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)) or not array.size:
        raise DataError(f"{tensor!r} is not an image: expected the shape height x width x 3")
    if not 0 <= array.min() <= array.max() <= 255:
        raise DataError(f"{tensor!r} is not an image: expected values from 0 to 255")
    if array.dtype != np.uint8:
        # Resampling and sharpening leave fractions slightly above 1.
        has_fractions = array.dtype.kind in "fb" and array.max() < 2
        array = np.rint(array.clip(0, 1) * 255.0 if has_fractions else array).astype(np.uint8)
    from PIL.Image import fromarray

    return Image.from_pil(fromarray(array))
