"""`ImagePrefetcher`: decodes a sliding window of images on a thread pool, ahead of the model that consumes them."""

import os
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from PIL.Image import Image as PilImage

from neurodl.errors import DataError
from neurodl.images.image import as_image
from neurodl.values.tensor import Tensor

# The memory for decoded images in the window, assuming that they are square.
_MAX_PREFETCH_BYTES = 96 << 20
# The longer side is scaled down to this multiple of the shorter, which bounds the memory of waiting images.
_MAX_ASPECT_RATIO = 32


class ImagePrefetcher:
    """Decodes `images`, shrunk to a shorter side of at most `side` pixels, starting in the constructor.

    `images` must be distinct, and in the order in which `take_images` will receive them.
    """

    def __init__(self, images: Sequence[Tensor], side: int, threads: int | None) -> None:
        self._images, self._side = images, side
        self._index_by_image = {image: index for index, image in enumerate(images)}
        self._prefetch_count = max(_MAX_PREFETCH_BYTES // (4 * side * side), 64)
        # Each thread may hold a whole photo, at full size, so their number is capped.
        self._executor = ThreadPoolExecutor(min(threads or os.cpu_count() or 1, 8))
        self._futures: dict[int, Future[PilImage | DataError]] = {}
        self._next_index = 0
        self._submit_range(0, self._prefetch_count)

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def has_readable_image(self) -> bool:
        """Return whether any image in the window decodes, waiting only until the first does."""
        return any(not isinstance(future.result(), DataError) for future in self._futures.values())

    def take_images(self, images: Sequence[Tensor]) -> list[PilImage | DataError]:
        indices = [self._index_by_image[image] for image in images]
        # Skipped images have been answered by another process.
        for index in [index for index in self._futures if index < indices[0]]:
            self._futures.pop(index).cancel()
        self._submit_range(indices[0], indices[-1] + self._prefetch_count)
        # An image is taken again when its batch is split.
        futures = self._futures
        return [futures.pop(index).result() if index in futures else self._decode_image(index) for index in indices]

    def _submit_range(self, first: int, end: int) -> None:
        for index in range(max(first, self._next_index), min(end, len(self._images))):
            self._futures[index] = self._executor.submit(self._decode_image, index)
            self._next_index = index + 1
        if self._next_index == len(self._images):
            # Let the threads exit, since a recursion may create thousands of prefetchers in one run.
            self._executor.shutdown(wait=False)

    def _decode_image(self, index: int) -> PilImage | DataError:
        try:
            pil_image = as_image(self._images[index]).pil(self._side)
        except DataError as error:
            return error
        width, height = (min(length, _MAX_ASPECT_RATIO * min(pil_image.size)) for length in pil_image.size)
        return pil_image if (width, height) == pil_image.size else pil_image.resize((width, height))
