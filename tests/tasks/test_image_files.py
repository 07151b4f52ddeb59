"""Sound images with unusual metadata or transparency."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from freeride.tasks.files import images
from freeride.tasks.resize import nvjpeg
from tests.helpers import ROOT, run_alone

pytestmark = pytest.mark.lane("untimed")

ORIENTATION, MAKE, RESOLUTION, RESOLUTION_UNIT, EXIF_POINTER, GPS_POINTER = 0x112, 0x10F, 0x11A, 0x128, 0x8769, 0x8825
BYTE, TEXT, SHORT, LONG, FLOAT = 1, 2, 3, 4, 11
TURNED = (ORIENTATION, SHORT, 1, b"\x06")


def exif_of(*tags):
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in sorted(tags))
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


def red_on_the_left(name, **options):
    image = Image.new("RGB", (128, 64), "blue")
    image.paste("red", (0, 0, 64, 64))
    image.save(name, **options)
    return Path(name)


def has_red_on_top(image):
    red, _, blue = image.getpixel((image.width - 1, 0))
    return image.height > image.width and red > 200 > blue


def test_a_photo_and_a_colour_key_from_bug_reports():
    run_alone("resize", ROOT / "tests/inputs", "--out", "out", "--size", "8x16", "--format", "png")
    assert has_red_on_top(Image.open("out/exif_res_text.png"))
    assert np.asarray(Image.open("out/key_grey16.png").getchannel("A"))[0, [0, -1]].tolist() == [0, 255]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
@pytest.mark.parametrize(
    "tags",
    [
        [TURNED, (RESOLUTION, TEXT, 3, b"72")],
        [TURNED, (RESOLUTION, TEXT, 2, b"7"), (RESOLUTION_UNIT, SHORT, 1, b"\x02")],
        [TURNED, (RESOLUTION, BYTE, 1, b"H"), (RESOLUTION_UNIT, SHORT, 1, b"\x02")],
        [TURNED, (MAKE, FLOAT, 1, b"\0\0\x80?")],
        [TURNED, (EXIF_POINTER, TEXT, 2, b"x"), (GPS_POINTER, LONG, 1, b"\xff\xff")],
        [(ORIENTATION, TEXT, 2, b"6")],
        [(ORIENTATION, BYTE, 1, b"\x06")],
    ],
)
def test_an_oddly_typed_tag_does_not_hide_the_orientation(name, tags):
    path = red_on_the_left(name, exif=exif_of(*tags))
    assert has_red_on_top(images.load(path))
    if name == "photo.jpg":
        assert nvjpeg.read_if_plain(path).orientation == 6


@pytest.mark.parametrize("name", ["photo.jpg", "photo.png", "photo.webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0no TIFF header", exif_of((ORIENTATION, TEXT, 3, b"up"))])
def test_exif_that_cannot_be_read_leaves_the_photo_as_it_is_stored(name, exif):
    assert images.load(red_on_the_left(name, exif=exif)).size == (128, 64)


def test_large_metadata_in_a_png():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>' + " " * 3_000_000, zip=True)
    text.add_text("parameters", "x" * 3_000_000, zip=True)
    assert has_red_on_top(images.load(red_on_the_left("photo.png", pnginfo=text, icc_profile=bytes(3_000_000))))


def png_with_key(bits, key, other):
    """One row of two pixels: the key's colour, and then another."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    row = "".join(f"{sample:0{bits}b}" for sample in (*key, *other)).ljust(8, "0")
    header = chunk(b"IHDR", struct.pack(">IIBB3x", 2, 1, bits, 2 if len(key) == 3 else 0))
    transparency = chunk(b"tRNS", struct.pack(f">{len(key)}H", *key))
    pixels = chunk(b"IDAT", zlib.compress(b"\0" + int(row, 2).to_bytes(len(row) // 8)))
    Path("key.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + transparency + pixels + chunk(b"IEND", b""))
    return Path("key.png")


@pytest.mark.parametrize(
    ("bits", "key", "other"),
    [
        (1, [1], [0]),
        (2, [2], [1]),
        (4, [15], [3]),
        (8, [200], [201]),
        (16, [0x8001], [0x8002]),
        (8, [1, 2, 3], [1, 2, 4]),
        (16, [0x1001, 0x2002, 0x3003], [0x1001, 0x2002, 0x3004]),
    ],
)
def test_a_colour_key_hides_its_colour_alone_at_every_depth(bits, key, other):
    hidden, shown = np.asarray(images.load(png_with_key(bits, key, other)))[0].tolist()
    assert (hidden[-1], shown[-1]) == (0, 255)
    assert shown[:-1] == pytest.approx([sample * 255 / (2**bits - 1) for sample in other], abs=1)
