"""Decodes an image file and normalizes it: EXIF orientation applied, 8-bit sRGB, and composited on white."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from neurodl.errors import DataError
from neurodl.images.file_formats import MAX_PIXELS, iter_pages, open_image
from neurodl.runtime.reporting.log_suppression import suppress_library_logs

# The exact width and height of an image's content. They are fractional for a JPEG decoded at reduced size.
type Extent = tuple[float, float]


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert any exception of Pillow's decoders to a `DataError` that names the file `name`."""
    try:
        # Pillow warns of invalid EXIF data, and of sizes below MAX_PIXELS.
        with suppress_library_logs():
            yield
    except Image.UnidentifiedImageError:
        raise DataError(f"cannot read the image {name}: it is not in a known image format") from None
    except Image.DecompressionBombError:
        raise DataError(f"cannot read the image {name}: it is over the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).strip() or type(error).__name__
        raise DataError(f"cannot read the image {name}: {reason}") from None


def decode_image(file: IO[bytes], side: int | None) -> Image.Image:
    """Return an RGB image whose shorter side is at most `side`. The pages of a TIFF are stacked vertically."""
    image = open_image(file)
    sizes = [page.size for page in iter_pages(image)]
    _check_stacked_size(sizes)
    if len(sizes) > 1:
        return shrink_image(_stack_pages([normalize_image(page) for page in iter_pages(image)]), side)
    image = next(iter_pages(image))
    # The JPEG decoder downscales by powers of two. The factor 2 leaves the last step to a better filter.
    if side and image.format in ("JPEG", "MPO") and (draft_result := image.draft(None, (side * 2,) * 2)):
        return normalize_image(image, side, draft_result[1][2:])
    return normalize_image(image, side)


def _check_stacked_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """Return the size of the stacked pages, or raise `DecompressionBombError` if it exceeds MAX_PIXELS."""
    width, height = max(width for width, _ in sizes), sum(height for _, height in sizes)
    if width * height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return width, height


def _stack_pages(pages: Sequence[Image.Image]) -> Image.Image:
    stack, top = Image.new("RGB", _check_stacked_size([page.size for page in pages]), "white"), 0
    for page in pages:
        stack.paste(page, (0, top))
        top += page.height
    return stack


def normalize_image(image: Image.Image, side: int | None = None, extent: Extent | None = None) -> Image.Image:
    # Loading a TIFF applies its orientation.
    image.load()
    profile, orientation = image.info.get("icc_profile"), 1
    # Invalid EXIF data does not affect the pixels.
    with suppress(Exception):
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    image = shrink_image(image, side, extent)
    if profile:
        image = _to_srgb(image, profile)
    image = image.convert("RGB")
    # Clearing the metadata prevents a second application of the profile. It also keeps `exif_transpose` from rewriting
    # the other EXIF tags, which fails if a camera wrote invalid ones.
    image.info = {}
    image.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(image, in_place=True)
    return image


def shrink_image(image: Image.Image, side: int | None, extent: Extent | None = None) -> Image.Image:
    width, height = extent or image.size
    shorter_side = min(width, height)
    if side is None or shorter_side <= side:
        return image
    size = int(width * side // shorter_side), int(height * side // shorter_side)
    return image.resize(size, Image.Resampling.BICUBIC, (0, 0, width, height), reducing_gap=3)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale the levels to 8 bits. Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    levels = np.array(image, dtype=np.float32)
    is_transparent = levels == image.info.get("transparency", np.nan)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        black, white = 0.0, 65535.0
    else:
        black, white = _find_display_range(levels)
    levels[is_transparent] = white
    levels = np.nan_to_num(levels, nan=black).clip(black, white)
    return Image.fromarray(np.rint((levels - black) * (255 / (white - black))).astype(np.uint8))


def _find_display_range(levels: np.ndarray) -> tuple[float, float]:
    """Return the levels of black and white for floats and 32-bit integers, whose formats do not define them."""
    # Excludes NaN, infinities and the largest floats, which mark missing data.
    valid_levels = levels[np.abs(levels) < 1e30]
    if not valid_levels.size:
        return 0.0, 1.0
    # A few outliers must not leave all other pixels black.
    low, high = np.percentile(valid_levels, (0.1, 99.9), method="nearest").tolist()
    minimum, maximum = float(valid_levels.min()), float(valid_levels.max())
    if low == high:
        low, high = minimum, maximum
    for white in 1.0, 255.0, 65535.0:
        if minimum >= 0 and white / 8 <= high and maximum <= white:
            return 0.0, white
    low = min(low, 0.0)
    return low, high if high > low else low + 1


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    from PIL import ImageCms

    # Like image viewers, ignore a profile that is invalid or is for another colour space.
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(source).startswith("sRGB"):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image
