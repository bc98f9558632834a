"""A picture of any mode becomes upright RGB, within the limits."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support.media import PIXELS, refusal, saved, see


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_animation_is_refused(format):
    data = saved(PIXELS, format, save_all=True, append_images=[Image.fromarray(255 - PIXELS)], loop=0)
    assert "send a video as `video_url`" in refusal(see, data)


@pytest.mark.parametrize(("format", "options"), [("PNG", {}), ("WEBP", {"lossless": True})])
def test_lossless_picture_is_bit_equal(format, options):
    np.testing.assert_array_equal(see(saved(PIXELS, format, **options), format.lower()), PIXELS)


@pytest.mark.parametrize(
    ("mode", "colour", "format", "expected"),
    [
        ("RGB", (200, 100, 50), "JPEG", (200, 100, 50)),
        ("RGB", (200, 100, 50), "WEBP", (200, 100, 50)),
        ("CMYK", (255, 0, 0, 0), "JPEG", (0, 255, 255)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("1", 1, "PNG", (255, 255, 255)),
        ("I;16", 0x4040, "PNG", (64, 64, 64)),
        ("LA", (0, 51), "PNG", (204, 204, 204)),
        ("RGBA", (255, 0, 0, 128), "PNG", (255, 127, 127)),
        ("RGBA", (0, 0, 0, 0), "WEBP", (255, 255, 255)),
    ],
)
def test_every_mode_gives_its_colour_on_white(mode, colour, format, expected):
    pixels = see(saved(Image.new(mode, (16, 8), colour), format))
    np.testing.assert_allclose(pixels, np.broadcast_to(expected, (8, 16, 3)), atol=0 if format == "PNG" else 2)


def test_transparent_palette_entry_or_grey_is_white():
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([10, 20, 30, 40, 50, 60])
    assert see(saved(image, transparency=1)).tolist() == [[[10, 20, 30], [255, 255, 255]]]
    assert see(saved(np.array([[0x1000, 0x1001]], np.uint16), transparency=0x1001)).tolist() == [[[16] * 3, [255] * 3]]


def test_white_lettering_on_nothing_is_put_on_black():
    assert see(saved(np.array([[[255] * 4, [255, 255, 255, 0]]], np.uint8))).tolist() == [[[255] * 3, [0] * 3]]
    assert see(saved(np.zeros((1, 1, 4), np.uint8))).tolist() == [[[255] * 3]]


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = see(saved(PIXELS, format))
    stored = stored.swapaxes(0, 1) if orientation > 4 else stored
    rows, columns = [(1, 1), (1, -1), (-1, -1), (-1, 1)][(orientation - 1) % 4]
    np.testing.assert_array_equal(see(saved(PIXELS, format, exif=exif)), stored[::rows, ::columns])


def test_broken_exif_does_not_spoil_a_picture():
    np.testing.assert_array_equal(see(saved(PIXELS, exif=b"Exif\0\0nonsense")), PIXELS)


def test_picture_is_turned_even_if_its_other_tags_cannot_be_written_back():
    orientation = struct.pack("<HHII", 0x0112, 3, 1, 3)
    resolution_as_text = struct.pack("<HHI4s", 0x011A, 2, 4, b"odd")
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + orientation + resolution_as_text + bytes(4)
    np.testing.assert_array_equal(see(saved(PIXELS, exif=exif)), PIXELS[::-1, ::-1])


def test_phone_photo_with_a_second_picture_is_not_an_animation():
    data = saved(PIXELS, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    np.testing.assert_array_equal(see(data, "jpg"), see(saved(PIXELS, "JPEG")))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_cut_off_picture_is_refused(format):
    data = saved(PIXELS, format)
    for length in (5, 20, len(data) // 2, len(data) - 20):
        assert "cut off" in refusal(see, data[:length]), length


def test_huge_picture_is_refused_from_its_header():
    png, jpeg = bytearray(saved(PIXELS)), bytearray(saved(PIXELS, "JPEG"))
    webp = bytearray(saved(Image.new("RGBA", (8, 8)), "WEBP"))
    struct.pack_into(">II", png, 16, 50_000, 50_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 50_000, 50_000)
    webp[24:30] = (49_999).to_bytes(3, "little") * 2
    for data in (png, jpeg, webp):
        assert "50000 by 50000 pixels, and may have 40 megapixels" in refusal(see, data)
