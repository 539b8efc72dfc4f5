"""Opens an image file with Pillow, without registering a plugin or changing one of its limits."""

import io
from collections.abc import Iterator
from typing import IO, Any

from PIL import ExifTags, Image

MAX_PIXELS = 170_000_000
# An allowlist, because Pillow reads some formats by running other programs, such as Ghostscript for EPS.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "GIF", "BMP", "PPM", "JPEG2000", "ICO")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The bits of a TIFF's NewSubfileType that mark a reduced-resolution copy and a transparency mask.
_AUXILIARY_SUBFILE = 0b101


def import_pillow_heif() -> Any:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError("HEIC needs pillow-heif: pip install 'neurodl[heic]'") from None
    return pillow_heif


def open_image(file: IO[bytes]) -> Image.Image:
    header = file.read(12)
    file.seek(0)
    try:
        image = Image.open(file, formats=FORMATS)
        # Text chunks may also follow the pixels. An oversized image is left for the caller to reject.
        if image.format == "PNG" and image.width * image.height <= MAX_PIXELS:
            image.load()
        return image
    except Image.UnidentifiedImageError:
        if header[4:8] != b"ftyp" or header[8:] not in _HEIF_BRANDS:
            raise
        file.seek(0)
        return import_pillow_heif().HeifImageFile(file)
    except ValueError:
        if not header.startswith(_PNG_SIGNATURE):
            raise
        # Pillow rejects a PNG whose text, such as XMP, inflates to more than 1 MB.
        return Image.open(_remove_text_chunks(file), formats=["PNG"])


def _remove_text_chunks(file: IO[bytes]) -> io.BytesIO:
    file.seek(0)
    chunks = [file.read(len(_PNG_SIGNATURE))]
    while header := file.read(8):
        data_and_checksum = file.read(int.from_bytes(header[:4]) + 4)
        if header[4:] not in (b"tEXt", b"zTXt", b"iTXt"):
            chunks += header, data_and_checksum
    return io.BytesIO(b"".join(chunks))


def iter_pages(image: Any) -> Iterator[Image.Image]:
    """Seek to each page of a TIFF in turn. Any other format has one page, even if it is animated."""
    if image.format != "TIFF":
        yield image
        return
    page_indices = []
    for index in range(image.n_frames):
        image.seek(index)
        if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _AUXILIARY_SUBFILE:
            page_indices.append(index)
    for index in page_indices or [0]:
        image.seek(index)
        yield image
