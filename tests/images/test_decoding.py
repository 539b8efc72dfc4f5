"""Decoding and normalizing image files, image identity, and prefetching."""

import hashlib
import struct
import subprocess
import sys
import zlib
from contextlib import closing

import numpy as np
import pillow_heif
import pytest
from PIL import Image as Pil
from PIL import ImageCms, PngImagePlugin

from neurodl.errors import DataError
from neurodl.images import Image, as_image, decoding
from neurodl.images.prefetch import ImagePrefetcher
from neurodl.values.tensor import Tensor

RED, BLUE = (200, 30, 30), (30, 30, 200)


def create_flag(size=(96, 64)):
    """Red on the left, blue on the right."""
    pil_image = Pil.new("RGB", size, RED)
    pil_image.paste(BLUE, (size[0] // 2, 0, *size))
    return pil_image


def save_and_decode(pil_image, path, **options):
    if path.suffix == ".heic":
        pillow_heif.from_pillow(pil_image).save(path, **options)
    else:
        pil_image.save(path, **options)
    return Image.from_path(path).array


def is_close(pixel, colour):
    return np.abs(pixel.astype(int) - colour).max() <= 8


@pytest.mark.parametrize("suffix", ["JPG", "png", "webp", "heic", "avif", "tiff", "gif", "bmp"])
def test_formats(tmp_path, suffix):
    pixels = save_and_decode(create_flag(), tmp_path / f"flag.{suffix}")
    assert pixels.shape == (64, 96, 3) and pixels.dtype == np.uint8
    assert is_close(pixels[30, 10], RED) and is_close(pixels[30, 80], BLUE)


@pytest.mark.parametrize("suffix", ["jpg", "heic", "png", "tiff", "webp"])
def test_exif_orientation_is_applied_once(tmp_path, suffix):
    exif = Pil.Exif()
    exif[0x0112] = 6
    path = tmp_path / f"turned.{suffix}"
    pixels = save_and_decode(create_flag(), path, exif=exif.tobytes())
    assert pixels.shape == (96, 64, 3) and is_close(pixels[10, 30], RED)
    with (pillow_heif.HeifImageFile if suffix == "heic" else Pil.open)(path) as pil_image:
        assert np.array_equal(Image.from_pil(pil_image).array, pixels)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_invalid_exif_data_is_ignored(tmp_path, suffix):
    orientation, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (orientation, resolution_as_text))
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert save_and_decode(create_flag(), tmp_path / f"odd.{suffix}", exif=exif).shape == (96, 64, 3)
    assert save_and_decode(create_flag(), tmp_path / f"junk.{suffix}", exif=b"Exif\0\0no tags here").shape == (
        64,
        96,
        3,
    )


def test_grey_cmyk_and_high_bit_depth_images(tmp_path):
    assert is_close(save_and_decode(Pil.new("L", (8, 8), 90), tmp_path / "grey.jpg")[0, 0], (90, 90, 90))
    assert is_close(save_and_decode(create_flag().convert("CMYK"), tmp_path / "print.jpg")[30, 10], RED)
    high_depth = Pil.fromarray(np.full((8, 8), 100 * 257, dtype=np.uint16))
    for name in "deep.png", "deep.tiff":
        assert save_and_decode(high_depth, tmp_path / name)[0, 0].tolist() == [100] * 3
    assert save_and_decode(high_depth, tmp_path / "clear.png", transparency=100 * 257).min() == 255
    assert save_and_decode(Pil.new("I;16", (8, 8), 200), tmp_path / "dark.pgm").max() == 1
    assert is_close(save_and_decode(Pil.new("F", (8, 8), 0.25), tmp_path / "float.tiff")[0, 0], (64, 64, 64))


@pytest.mark.parametrize(("mode", "options"), [("RGBA", {}), ("LA", {}), ("P", {"transparency": 0})])
def test_transparent_pixels_become_white(tmp_path, mode, options):
    assert save_and_decode(Pil.new(mode, (4, 4), 0), tmp_path / "clear.png", **options).min() == 255


def test_an_invalid_colour_profile_is_ignored(tmp_path):
    lab = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    for name, profile in ("lab.jpg", lab), ("junk.jpg", b"junk"):
        assert is_close(save_and_decode(create_flag(), tmp_path / name, icc_profile=profile)[30, 10], RED)


def test_an_image_is_shrunk_but_never_enlarged(tmp_path):
    create_flag((2400, 1600)).save(tmp_path / "large.jpg")
    image = Image.from_path(tmp_path / "large.jpg")
    assert image.pil(100).size == (150, 100)
    assert image.pil(2000).size == (2400, 1600)


def test_a_jpeg_decoded_at_reduced_size_is_not_shifted(tmp_path):
    create_flag((1201, 809)).save(tmp_path / "uneven.jpg", subsampling=0)
    with Pil.open(tmp_path / "uneven.jpg") as original:
        expected = np.asarray(original.resize((95, 64), Pil.Resampling.BICUBIC), dtype=int)
    assert np.abs(np.asarray(Image.from_path(tmp_path / "uneven.jpg").pil(64)) - expected).max() <= 8


def test_images_are_compared_by_content(tmp_path):
    for name in "a.png", "b.png":
        create_flag().save(tmp_path / name)
    first = Image.from_path(tmp_path / "a.png")
    assert first == Image.from_path(tmp_path / "b.png")
    create_flag((10, 10)).save(tmp_path / "a.png")
    assert first != Image.from_path(tmp_path / "a.png")
    with pytest.raises(DataError, match="has changed"):
        first.pil()


def create_png_header(width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(b"IDAT")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "not in a known image format"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not in a known image format"),
        (create_png_header(50, 50), "truncated"),
        (create_png_header(17_500, 10_000), f"{decoding.MAX_PIXELS:,} pixels"),
        (create_png_header(90_000, 90_000), f"{decoding.MAX_PIXELS:,} pixels"),
    ],
)
def test_a_bad_file_is_named_when_it_is_decoded(tmp_path, content, reason):
    (tmp_path / "bad.png").write_bytes(content)
    image = Image.from_path(tmp_path / "bad.png")
    assert repr(image).startswith("image(")
    with pytest.raises(DataError, match=rf"bad\.png: .*{reason}"):
        image.pil()


def test_arrays_as_images():
    assert as_image(Tensor(np.full((2, 3), 0.2))).array.tolist() == [[[51] * 3] * 3] * 2
    assert as_image(Tensor(np.full((2, 3, 3), 7))).array.tolist() == [[[7] * 3] * 3] * 2
    for array in np.zeros(5), np.full((2, 2, 3), 300):
        with pytest.raises(DataError, match="not an image"):
            as_image(Tensor(array))


def test_prefetching_handles_skipped_and_split_batches():
    images = [Image(np.full((1, 1, 3), level, dtype=np.uint8)) for level in range(200)]
    with closing(ImagePrefetcher(images, 4096, 2)) as prefetch:
        for indices in [0, 1], [150, 151], [150], [20], [198, 199]:
            pil_images = prefetch.take_images([images[index] for index in indices])
            assert [pil_image.getpixel((0, 0))[0] for pil_image in pil_images] == indices


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_the_pages_of_a_tiff_are_stacked(tmp_path, compression):
    pages = [Pil.new("RGB", (20, 10), RED), Pil.new("L", (10, 30), 90), Pil.new("RGB", (20, 10), BLUE)]
    options = {"save_all": True, "append_images": pages[1:], "compression": compression}
    pixels = save_and_decode(pages[0], tmp_path / "pages.tiff", **options)
    assert pixels.shape == (50, 20, 3)
    assert pixels[[5, 25, 45], 5].tolist() == [[*RED], [90] * 3, [*BLUE]] and pixels[25, 15].min() == 255
    assert Image.from_path(tmp_path / "pages.tiff").pil(10).size == (10, 25)


def test_a_thumbnail_in_a_tiff_is_not_a_page(tmp_path):
    thumbnail = create_flag((12, 8))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    assert save_and_decode(create_flag(), tmp_path / "a.tiff", save_all=True, append_images=[thumbnail]).shape == (
        64,
        96,
        3,
    )


def test_only_tiffs_that_were_misread_have_new_digests(tmp_path):
    create_flag().save(tmp_path / "plain.tiff")
    create_flag().save(tmp_path / "pages.tiff", save_all=True, append_images=[create_flag()])
    create_flag().convert("F").save(tmp_path / "float.tiff")
    unchanged_names = [
        path.name
        for path in tmp_path.glob("*.tiff")
        if Image.from_path(path).digest == hashlib.sha256(b"encoded" + path.read_bytes()).digest()
    ]
    assert unchanged_names == ["plain.tiff"]


@pytest.mark.parametrize(("low", "high"), [(0, 1.02), (0, 3), (0, 300), (0, 0.001), (-1, 1), (-1000, 3000)])
@pytest.mark.parametrize("outlier", [0, np.nan, np.inf, -3.4e38, 1e6])
def test_a_float_tiff_is_visible(tmp_path, low, high, outlier):
    levels = np.tile(np.linspace(low, high, 101, dtype=np.float32), (100, 1))
    levels[0, 0] = outlier
    pixels = save_and_decode(Pil.fromarray(levels), tmp_path / "float.tiff")
    assert pixels[50, [0, 50, 100], 0].tolist() == pytest.approx([0, 128, 255], abs=1)


def test_32_bit_integers_and_fractions_above_one_are_visible(tmp_path):
    levels = np.array([[0, 500, 1000]], dtype=np.int32)
    assert save_and_decode(Pil.fromarray(levels), tmp_path / "deep.tiff")[0, :, 0].tolist() == [0, 128, 255]
    assert as_image(Tensor(np.array([[0, 0.2, 1.02]]))).array[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize("after_pixels", [False, True])
def test_a_png_with_megabytes_of_xmp_is_read(tmp_path, after_pixels):
    metadata, path = PngImagePlugin.PngInfo(), tmp_path / "edited.png"
    metadata.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 250_000, zip=True)
    create_flag().save(path, pnginfo=metadata)
    if after_pixels:
        content = path.read_bytes()
        start, end = content.index(b"iTXt") - 4, content.index(b"IDAT") - 4
        path.write_bytes(content[:start] + content[end:-12] + content[start:end] + content[-12:])
    assert np.array_equal(Image.from_path(path).array, create_flag())


def test_heic_without_its_extra_names_the_extra(tmp_path, monkeypatch):
    save_and_decode(create_flag(), tmp_path / "photo.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert save_and_decode(create_flag(), tmp_path / "photo.avif").shape == (64, 96, 3)
    with pytest.raises(DataError, match=r"photo\.heic.*neurodl\[heic\]"):
        Image.from_path(tmp_path / "photo.heic").pil()


def test_reading_and_writing_heic_changes_no_global_setting(tmp_path):
    create_flag().save(tmp_path / "a.png")
    script = """
import logging, warnings, numpy, PIL.Image, neurodl
def get_settings():
    return list(warnings.filters), logging.getLogRecordFactory(), set(PIL.Image.OPEN), set(PIL.Image.SAVE)
PIL.Image.init()
expected = get_settings()
neurodl.compile('rel a($save_image($load_image("a.png"), "a.heic"))').run()
assert neurodl.images.Image.from_path("a.heic").array.shape == (64, 96, 3)
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_prefetching_keeps_the_ends_of_a_thin_image():
    pixels = np.array(create_flag((6400, 2)))
    pixels[:, :200] = 255
    image = Image(pixels)
    with closing(ImagePrefetcher([image], 224, 1)) as prefetch:
        [decoded] = prefetch.take_images([image])
    assert decoded.size == (64, 2) and is_close(np.asarray(decoded)[0, 0], (255, 255, 255))
