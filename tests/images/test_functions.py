"""The built-in functions that load, edit and save images."""

import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image as Pil

import neurodl

PIXELS = np.random.default_rng(5).integers(0, 256, (40, 60, 3), dtype=np.uint8)
PHOTO = '$load_image("photo.png")'


@pytest.fixture(autouse=True)
def sample_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Pil.fromarray(PIXELS).save("photo.png")
    mask = np.zeros((40, 60), dtype=np.uint8)
    mask[:, :30] = 255
    Pil.fromarray(mask).save("mask.png")


def evaluate_expression(expression, **options):
    rows = list(neurodl.compile(f"rel out({expression})", **options).run()["out"])
    return np.asarray(rows[0][0]) if rows else None


def test_a_missing_file_is_an_error_at_the_call():
    with pytest.raises(neurodl.Error, match=r"1:\d+: `\$load_image`.*absent\.png"):
        evaluate_expression('$load_image("absent.png")')


def test_each_row_gets_its_own_image():
    for number in range(9):
        Pil.new("RGB", (2, 2), (number, 0, 0)).save(f"{number}.png")
    program = neurodl.compile('rel out(n, $load_image($format("{}.png", n % 9))) = n in 0..20')
    assert [np.asarray(image)[0, 0, 0] for _, image in program.run()["out"]] == [n % 9 for n in range(20)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("10, 4, 20, 8", PIXELS[4:12, 10:30]),
        ("50, 30, 99, 99", PIXELS[30:, 50:]),
        ('10, 4, 20, 8, "left"', PIXELS[:, :20]),
        ('10, 4, 20, 8, "right"', PIXELS[:, 20:]),
        ('10, 4, 20, 8, "above"', PIXELS[:8]),
        ('10, 4, 20, 8, "below"', PIXELS[8:]),
        ('10, 4, 20, 8, "enlarge(1.5)"', PIXELS[2:14, 5:35]),
        ('10, 4, 20, 8, "expand(3)"', PIXELS[:20, :50]),
        ("60, 0, 5, 5", None),
    ],
)
def test_crop(arguments, expected):
    assert np.array_equal(evaluate_expression(f"$crop_image({PHOTO}, {arguments})"), expected)


def test_an_unknown_side_or_colour_is_an_error():
    with pytest.raises(neurodl.Error, match="'beside' is not one of"):
        evaluate_expression(f'$crop_image({PHOTO}, 1, 1, 2, 2, "beside")')
    with pytest.raises(neurodl.Error, match="not a colour"):
        evaluate_expression(f'$tag_image({PHOTO}, 1, 1, 2, 2, "", "blurple")')


def test_tag():
    unlabelled = evaluate_expression(f"$tag_image({PHOTO}, 10, 20, 30, 16)")
    assert unlabelled[20:24, 10:40].reshape(-1, 3).tolist() == [[0, 128, 0]] * 120
    assert np.array_equal(unlabelled[:20], PIXELS[:20]) and np.array_equal(
        unlabelled[24:32, 14:36], PIXELS[24:32, 14:36]
    )
    labelled = evaluate_expression(f'$tag_image({PHOTO}, 10, 20, 30, 16, "fox", "red", 1, 12, 1.0)')
    assert labelled[35, 10].tolist() == [255, 0, 0] and not np.array_equal(labelled[:20], PIXELS[:20])


def test_effects_apply_only_outside_the_mask():
    grey, blurred = (
        evaluate_expression(f'{name}({PHOTO}, $load_image("mask.png"))') for name in ("$color_pop", "$bg_blur")
    )
    assert np.array_equal(grey[:, :30], PIXELS[:, :30]) and np.array_equal(blurred[:, :30], PIXELS[:, :30])
    assert np.ptp(grey[:, 30:], axis=2).max() == 0
    assert blurred[:, 30:].std() < PIXELS.std() / 3
    assert evaluate_expression(f"$color_pop({PHOTO}, $crop_image({PHOTO}, 0, 0, 5, 5))") is None


def test_save():
    assert evaluate_expression(f'$save_image({PHOTO}, "out/copy")') == "out/copy.png"
    for path in "out/copy.png", str(evaluate_expression(f"$save_image({PHOTO})")):
        with Pil.open(path) as pil_image:
            assert np.array_equal(pil_image, PIXELS)


@pytest.mark.parametrize(("name", "message"), [("../copy.png", "--allow write"), ("notes.txt", "extension")])
def test_save_is_refused(name, message):
    with pytest.raises(neurodl.Error, match=message):
        evaluate_expression(f'$save_image({PHOTO}, "{name}")')


def test_two_images_cannot_share_a_file():
    with pytest.raises(neurodl.Error, match="two different images"):
        evaluate_expression(f'$save_image({PHOTO}, "one.png"), $save_image($load_image("mask.png"), "one.png")')


def test_a_url_is_loaded_only_if_allowed(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(neurodl.Error, match="--allow network"):
                evaluate_expression(f'$load_image_url("{address}/photo.png")')
            assert np.array_equal(
                evaluate_expression(f'$load_image_url("{address}/photo.png")', allow=["network"]), PIXELS
            )
            Pil.fromarray(PIXELS).save("the café.png")
            for name in "the café.png", "the%20caf%C3%A9.png":
                assert np.array_equal(
                    evaluate_expression(f'$load_image_url("{address}/{name}")', allow=["network"]), PIXELS
                )
            with pytest.raises(neurodl.Error, match="404"):
                evaluate_expression(f'$load_image_url("{address}/absent.png")', allow=["network"])
            with pytest.raises(neurodl.Error, match="not an http"):
                evaluate_expression(f'$load_image_url("{(tmp_path / "photo.png").as_uri()}")', allow=["network"])
        finally:
            server.shutdown()
