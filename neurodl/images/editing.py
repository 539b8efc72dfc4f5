"""Implements `$crop_image`, `$tag_image`, `$color_pop` and `$bg_blur`. Each returns a new image, or None to fail."""

import re

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFilter, ImageFont

from neurodl.errors import DataError
from neurodl.values.tensor import Tensor

_SCALE_PATTERN = re.compile(r"(?:enlarge|expand)\(\s*(\d{1,9}(?:\.\d*)?|\.\d+)\s*\)")
_MAX_FONT_SIZE = 1000
# A wider label would not fit on any image.
_MAX_LABEL_PIXELS = 20_000

type Box = tuple[int, int, int, int]


def crop_image(image: Image.Image, x: int, y: int, w: int, h: int, region: str = "") -> Image.Image | None:
    width, height = image.size
    middle_x, middle_y = x + w // 2, y + h // 2
    box_by_region = {
        "": (x, y, x + w, y + h),
        "left": (0, 0, middle_x, height),
        "right": (middle_x, 0, width, height),
        "above": (0, 0, width, middle_y),
        "below": (0, middle_y, width, height),
    }
    if scale_match := _SCALE_PATTERN.fullmatch(region):
        box_by_region[region] = _scale_box(x, y, w, h, float(scale_match[1]))
    if region not in box_by_region:
        raise DataError(f'{region!r} is not one of "left", "right", "above", "below" and "enlarge(1.5)"')
    box = _clip_box(box_by_region[region], image)
    return image.crop(box) if box else None


def tag_image(
    image: Image.Image,
    x: int,
    y: int,
    w: int,
    h: int,
    label: str = "",
    color: str = "green",
    width: int = 4,
    font_size: int = 16,
    enlarge_factor: float = 1.0,
) -> Image.Image | None:
    try:
        red, green, blue = ImageColor.getrgb(color)[:3]
    except ValueError:
        raise DataError(f'{color!r} is not a colour, such as "red" or "#ff8800"') from None
    if font_size > _MAX_FONT_SIZE:
        raise DataError(f"a font size of {font_size} is over the limit of {_MAX_FONT_SIZE}")
    if not 0 < enlarge_factor < 1e9:
        return None
    tagged = image.copy()
    box = _clip_box(_scale_box(x, y, w, h, enlarge_factor), image)
    if not box:
        return tagged
    left, top, right, bottom = box
    draw = ImageDraw.Draw(tagged)
    line_width = min(width, (right - left + 1) // 2, (bottom - top + 1) // 2)
    draw.rectangle((left, top, right - 1, bottom - 1), outline=(red, green, blue), width=line_width)
    if label.strip() and font_size:
        label = " ".join(label.split())[: _MAX_LABEL_PIXELS // font_size]
        font = ImageFont.load_default(font_size)
        _, _, text_width, text_height = draw.textbbox((0, 0), label, font)
        # The label goes above the box if it fits there, and otherwise inside.
        top -= int(text_height) + 2 if top >= text_height + 2 else 0
        draw.rectangle((left, top, left + text_width + 3, top + text_height + 1), fill=(red, green, blue))
        is_bright = 0.299 * red + 0.587 * green + 0.114 * blue > 150
        draw.text((left + 2, top), label, "black" if is_bright else "white", font)
    return tagged


def color_pop(image: Image.Image, mask: Tensor) -> Image.Image | None:
    return _replace_background(mask, image, image.convert("L").convert("RGB"))


def bg_blur(image: Image.Image, mask: Tensor) -> Image.Image | None:
    return _replace_background(mask, image, image.filter(ImageFilter.GaussianBlur(max(max(image.size) / 100, 2))))


def _replace_background(mask: Tensor, image: Image.Image, background: Image.Image) -> Image.Image | None:
    levels = mask.array
    if levels.ndim == 3 and levels.size:
        levels = levels.max(axis=2)
    if levels.shape != (image.height, image.width):
        return None
    foreground_mask = np.asarray(levels > levels.max() / 2)
    return Image.composite(image, background, Image.fromarray(foreground_mask))


def _scale_box(x: int, y: int, w: int, h: int, factor: float) -> Box:
    margin_x, margin_y = w * (factor - 1) / 2, h * (factor - 1) / 2
    return round(x - margin_x), round(y - margin_y), round(x + w + margin_x), round(y + h + margin_y)


def _clip_box(box: Box, image: Image.Image) -> Box | None:
    left, top = max(box[0], 0), max(box[1], 0)
    right, bottom = min(box[2], image.width), min(box[3], image.height)
    return (left, top, right, bottom) if left < right and top < bottom else None
