"""JPEG thumbnails of an execution's images, as `data:` URLs for a report."""

import base64
import io
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from markupsafe import Markup

from neurodl.errors import DataError
from neurodl.images import Image
from neurodl.values.dictionary import ValueDictionary

_WIDTH, _HEIGHT = 224, 112


class Thumbnails:
    """A string gets a thumbnail only if it names an image in `dictionary`, so data cannot embed an arbitrary file."""

    max_count = 1000

    def __init__(self, dictionary: ValueDictionary) -> None:
        self._dictionary = dictionary
        self._url_by_image: dict[Image, str] = {}
        self._find_cached = cache(self._find_image)
        # The index of each URL that proofs refer to. The page stores each of them once.
        self.shared_urls: dict[str, int] = {}
        self.is_truncated = False

    def get_url(self, value: Any) -> str:
        """Return the thumbnail of an image or of an image's path, or "" if `value` has none."""
        image = self._find_cached(value) if isinstance(value, str) else value
        if not isinstance(image, Image):
            return ""
        if image not in self._url_by_image:
            if len(self._url_by_image) == self.max_count:
                self.is_truncated = True
                return ""
            self._url_by_image[image] = _encode_data_url(image)
        return self._url_by_image[image]

    def render_reference(self, value: Any) -> str:
        """Return an `<img>` whose source the page's script takes from `shared_urls`, or "" if `value` has none."""
        url = self.get_url(value)
        return url and Markup('<img data-image="%d" alt="">') % self.shared_urls.setdefault(url, len(self.shared_urls))

    @cached_property
    def _image_by_name(self) -> dict[str | None, Image]:
        objects = self._dictionary.get_objects(np.arange(len(self._dictionary)))
        return {item.name: item for item in objects if isinstance(item, Image)}

    @cached_property
    def _image_directories(self) -> set[tuple[str, str]]:
        """The (base directory, extension) pairs of the loaded images."""
        return {
            (str(image.path).removesuffix(str(Path(name))), Path(name).suffix.lower())
            for name, image in self._image_by_name.items()
            if name and image.path
        }

    def _find_image(self, name: str) -> Image | None:
        """Identical files are interned under one of their names, so the other names are matched by content."""
        if name in self._image_by_name:
            return self._image_by_name[name]
        for directory, extension in self._image_directories:
            if extension and name.lower().endswith(extension):
                with suppress(DataError, ValueError):
                    if (copy := Image.from_path(Path(directory, name))) in self._image_by_name.values():
                        return copy
        return None


def _encode_data_url(image: Image) -> str:
    try:
        thumbnail = image.pil(_HEIGHT)
    except DataError:
        return ""
    thumbnail.thumbnail((_WIDTH, _HEIGHT))
    # Pillow would otherwise copy the photo's comment into the thumbnail.
    thumbnail.info.clear()
    stream = io.BytesIO()
    thumbnail.save(stream, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()
