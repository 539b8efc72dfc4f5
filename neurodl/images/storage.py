"""Implements `$load_image`, `$load_image_url` and `$save_image`, subject to the execution's access policy."""

import io
from pathlib import Path

import numpy as np

from neurodl.errors import DataError
from neurodl.foreign.signatures import CallSite
from neurodl.images.image import Image, as_image
from neurodl.runtime.execution import Execution
from neurodl.values.tensor import Tensor

MAX_DOWNLOAD_BYTES = 100 << 20
_DOWNLOAD_TIMEOUT_SECONDS = 30


def load_image(call_site: CallSite, name: str) -> Image:
    return Image.from_path(call_site.run.policy.find_input(name, call_site.directory), name)


def load_image_url(call_site: CallSite, url: str) -> Image:
    from http.client import HTTPException
    from string import punctuation
    from urllib.parse import quote
    from urllib.request import Request, urlopen

    call_site.run.policy.require_permission("network", f"{call_site.span}: cannot load {url!r}")
    if not url.lower().startswith(("http://", "https://")):
        raise DataError(f"cannot load {url!r}: it is not an http or https URL")
    content = bytearray()
    try:
        request = Request(quote(url, safe=punctuation), headers={"User-Agent": "neurodl"})
        with urlopen(request, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
            while chunk := response.read1(1 << 20):
                content += chunk
                call_site.run.check_limits(f"loading {url!r}")
                if len(content) > MAX_DOWNLOAD_BYTES:
                    raise OSError(f"it is over the limit of {MAX_DOWNLOAD_BYTES >> 20} MB")
    except (OSError, ValueError, HTTPException) as error:
        raise DataError(f"cannot load {url!r}: {error}") from None
    return Image.from_bytes(bytes(content), url)


def encode_png(pixels: np.ndarray) -> bytes:
    from PIL.Image import fromarray

    fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def _create_saved_images(execution: Execution) -> dict[Path, Tensor]:
    """An execution service that records the image saved at each path."""
    return {}


def save_image(call_site: CallSite, image: Tensor, name: str | None = None) -> str:
    from PIL.Image import registered_extensions

    from neurodl.images.file_formats import FORMATS, import_pillow_heif

    name = name or f"image-{image.digest.hex()[:12]}"
    name += "" if Path(name).suffix else ".png"
    extension = Path(name).suffix.lower()
    format_, is_heif = registered_extensions().get(extension), extension in (".heic", ".heif", ".hif")
    if format_ not in FORMATS and not is_heif:
        raise DataError(f"cannot write {name!r}: expected an image extension, such as .png or .jpg")
    path = call_site.run.policy.check_writable(name)
    image_by_path = call_site.run.service(_create_saved_images)
    if image_by_path.get(path, image) != image:
        raise DataError(f"two different images would be saved as {name!r}")
    if path not in image_by_path and not call_site.run.options.dry_run:
        content = io.BytesIO()
        try:
            # Encoded first, so that a failure leaves an existing file intact.
            if is_heif:
                import_pillow_heif().from_pillow(as_image(image).pil()).save(content, quality=95)
            else:
                as_image(image).pil().save(content, format_, quality=95)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.getvalue())
        except (OSError, ValueError, RuntimeError) as error:
            raise DataError(f"cannot write {name!r}: {getattr(error, 'strerror', None) or error}") from None
    image_by_path[path] = image
    return name
