import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from freeride import FreeRideError
from freeride.tasks.files import images
from freeride.tasks.resize import nvjpeg, resamplers
from tests.helpers import BACKENDS, run_alone, shared_file

pytestmark = pytest.mark.lane("untimed")

FILTERS = list(resamplers.FILTERS)


def noise(mode, width, height):
    """Black or white at random, which makes filters overshoot as much as they can."""
    pixels = np.random.default_rng(0).integers(2, size=width * height * len(mode), dtype=np.uint8) * 255
    return Image.frombytes(mode, (width, height), pixels.tobytes())


def save(image, name, **options):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    image.save(Path("in", name), **options)


def pixels_of(path):
    with Image.open(path) as image:
        return np.asarray(image).astype(int)


def outputs():
    return sorted(str(path.relative_to("out")) for path in Path("out").rglob("*") if path.is_file())


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize(("source", "target"), [(997, 100), (13, 64), (50, 1), (1, 5)])
def test_the_kernels_weights_give_pillows_result(name, source, target):
    image = noise("L", source, 3)
    spans, weights = resamplers.taps(source, target, name)
    sums = [np.asarray(image)[:, first : first + count] @ weights[:count, x] for x, (first, count) in enumerate(spans)]
    found = ((np.transpose(sums) + 2**21) >> 22).clip(0, 255)
    np.testing.assert_allclose(found, np.asarray(image.resize((target, 3), Image.Resampling[name.upper()])), atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FILTERS)
def test_within_two_levels_of_pillow(backend, name):
    sizes = [(1001, 777), (30, 21), (131, 400), (1, 1), (131, 67), (30000, 9)]
    sources = {
        f"{mode}-{width}x{height}.png": noise(mode, width, height)
        for mode in ("L", "LA", "RGB", "RGBA")
        for width, height in sizes
    }
    for file_name, image in sources.items():
        save(image, file_name, compress_level=1)
    run_alone("resize", "in", "--out", "out", "--size", "131x67", "--filter", name, backend=backend)
    for file_name, image in sources.items():
        expected = np.asarray(image.resize((131, 67), Image.Resampling[name.upper()]))
        np.testing.assert_allclose(pixels_of(f"out/{file_name}"), expected, atol=2, err_msg=file_name)


def test_every_kind_of_image_keeps_its_colour():
    orange = Image.new("RGB", (40, 30), (255, 102, 0))
    save(orange.quantize(), "palette.PNG")
    save(orange.convert("CMYK"), "deep/er/cmyk.JPEG", quality=100)
    save(orange, "lossless.webp", lossless=True)
    save(Image.fromarray(np.full((30, 40), 128 * 257, np.uint16)), "sixteen.png")
    save(Image.new("RGBA", (40, 30), (9, 9, 9, 0)), "clear.png")
    Path("in/notes.txt").write_text("not an image")
    Path("in/._palette.PNG").write_text("a resource fork")
    run_alone("resize", "in", "--out", "out", "--size", "8X8", "--format", "jpeg")
    expected = {
        "clear": 255,
        "deep/er/cmyk": (255, 102, 0),
        "lossless": (255, 102, 0),
        "palette": (255, 102, 0),
        "sixteen": 128,
    }
    assert outputs() == [f"{stem}.jpg" for stem in expected]
    for stem, colour in expected.items():
        assert np.abs(pixels_of(f"out/{stem}.jpg") - colour).max() <= 3


def test_exif_orientation_is_applied():
    image, exif = Image.new("L", (40, 20)), Image.Exif()
    image.paste(255, (0, 0, 20, 20))
    exif[0x0112] = 6  # the stored left edge is the top
    save(image, "turned.jpg", exif=exif)
    run_alone("resize", "in", "--out", "out", "--size", "2x4", "--format", "png")
    assert (pixels_of("out/turned.png") > 128).tolist() == [[True, True]] * 2 + [[False, False]] * 2


def test_a_real_photo_comes_out_upright():
    assert images.load(shared_file("photo-exif-6.jpg")).size == (1800, 1200)


def test_the_watermark_is_blended_into_the_bottom_right():
    save(Image.new("L", (40, 40)), "black.png")
    Image.new("RGBA", (4, 2), (255, 0, 0, 128)).save("logo.png")
    run_alone("resize", "in", "--out", "out", "--size", "10x10", "--watermark", "logo.png")
    expected = np.zeros((10, 10, 3))
    expected[8:, 6:, 0] = 128
    np.testing.assert_array_equal(pixels_of("out/black.png"), expected)


def test_broken_images_are_named_and_the_rest_are_done(capsys, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 100_000)
    save(noise("RGB", 200, 200), "cut.jpg")
    os.truncate("in/cut.jpg", 2000)
    save(noise("RGB", 20, 20), "good.png")
    save(Image.new("1", (1000, 1000)), "huge.png")
    Path("in/text.png").write_text("hello")
    os.mkfifo("in/pipe.png")
    with pytest.raises(FreeRideError, match="4 broken image"):
        run_alone("resize", "in", "--out", "out", "--size", "8x8")
    assert outputs() == ["good.png"]
    errors = capsys.readouterr().err
    assert all(name in errors for name in ("cut.jpg", "huge.png", "text.png", "pipe.png"))


def test_outputs_never_overwrite_each_other():
    names = ["a.jpg", "a.png", "a.jpg.png", "A.webp", "b.png"]
    for level, name in enumerate(names):
        save(Image.new("L", (8, 8), 50 * level), name)
    run_alone("resize", "in", "--out", "out", "--size", "1x1", "--format", "png")
    assert len({name.casefold() for name in outputs()}) == len(names)
    assert sorted(round(pixels_of(f"out/{name}").mean() / 50) for name in outputs()) == list(range(len(names)))
    assert "b.png" in outputs()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--out", "in"], "is the input folder"),
        (["--out", "in/sub"], "is an input"),
        (["--size", "big"], "such as 960x540"),
        (["--size", "0x5"], "such as 960x540"),
        (["--size", "99999x99999"], "limited to"),
        (["--watermark", __file__], "cannot read the watermark"),
    ],
)
def test_refusals_change_nothing(options, complaint):
    for name in ("a.png", "sub/a.png"):
        save(noise("L", 9, 9), name)
    with pytest.raises(FreeRideError, match=complaint):
        run_alone("resize", "in", "--out", "out", "--size", "4x4", *options)
    assert [pixels_of(path).shape for path in Path().rglob("*.png")] == [(9, 9)] * 2


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_gpus_turning_is_pillows(orientation):
    save(noise("RGB", 70, 64), "turned.jpg", exif=turned(orientation))
    jpeg, expected = nvjpeg.read_if_plain(Path("in/turned.jpg")), images.load(Path("in/turned.jpg"))
    np.testing.assert_array_equal(expected, ImageOps.exif_transpose(Image.open("in/turned.jpg")))
    assert jpeg.size == expected.size
    np.testing.assert_array_equal(nvjpeg.upright(pixels_of("in/turned.jpg"), jpeg.orientation), expected)


def test_only_plain_whole_jpegs_go_to_nvjpeg():
    image = noise("RGB", 200, 200)
    for name in ("plain.jpg", "cut.jpg", "other.png"):
        save(image, name)
    os.truncate("in/cut.jpg", 2000)
    save(image, "progressive.jpg", progressive=True)
    save(image, "not-ycbcr.jpg", keep_rgb=True)
    save(image.convert("CMYK"), "cmyk.jpg")
    assert [path.name for path in Path("in").iterdir() if nvjpeg.read_if_plain(path)] == ["plain.jpg"]


def test_a_colour_profile_is_put_into_nvjpegs_output():
    noise("RGB", 8, 8).save(bare := io.BytesIO(), "JPEG")
    profile = bytes(range(256)) * 600
    assert Image.open(io.BytesIO(nvjpeg.with_profile(bare.getvalue(), profile))).info["icc_profile"] == profile


@pytest.mark.gpu
def test_nvjpeg_gives_what_pillow_gives():
    pytest.importorskip("nvidia.nvimgcodec")
    assert nvjpeg.Codec.find(90).decodes
    for number in range(24):
        options = {"exif": turned(1 + number % 8), "subsampling": number % 3, "icc_profile": b"profile"}
        save(noise("RGB", 403 + number, 301), f"{number}.jpg", **options)
    Image.new("RGBA", (40, 20), (255, 0, 0, 200)).save("logo.png")
    run_alone("resize", "in", "--out", "out", "--size=301x203", "--format=png", backend="cuda")
    for backend in ("cpu", "cuda"):
        run_alone("resize", "in", "--out", backend, "--size=301x203", "--watermark=logo.png", backend=backend)
    for number in range(24):
        expected = ImageOps.exif_transpose(Image.open(f"in/{number}.jpg")).resize((301, 203))
        np.testing.assert_allclose(pixels_of(f"out/{number}.png"), expected, atol=2, err_msg=str(number))
        difference = np.abs(pixels_of(f"cuda/{number}.jpg") - pixels_of(f"cpu/{number}.jpg"))
        assert max(difference.mean(), difference[-20:, -40:].mean()) < 5  # two lossy encoders
        assert Image.open(f"cuda/{number}.jpg").info["icc_profile"] == b"profile"
