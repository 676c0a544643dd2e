import io
import struct
import zlib

import pytest
from PIL import Image, ImageFile

from anchorfit.datasets import images
from tests.data import (
    encode_image,
    write_file,
)

FORMATS = {"jpg": "JPEG", "JPEG": "JPEG", "png": "PNG", "WebP": "WEBP", "tif": "TIFF"}


def read_sizes(paths, default=None):
    return images.read_image_sizes(paths, default)[0]


@pytest.mark.parametrize(
    ("suffix", "form"),
    {**FORMATS, "bmp": "BMP", "ppm": "PPM", "jp2": "JPEG2000", "dng": "TIFF"}.items(),
)
def test_each_format_gives_its_size(suffix, form):
    assert read_sizes([str(write_file(f"a.{suffix}", encode_image((48, 20), form)))]).tolist() == [
        [48, 20]
    ]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("suffix", "form"), FORMATS.items())
def test_exif_orientations_five_to_eight_swap_the_sides(suffix, form, orientation, monkeypatch):
    path = write_file(f"a.{suffix}", encode_image((48, 20), form, orientation))
    monkeypatch.delattr(ImageFile.ImageFile, "load")  # No pixel may be decoded.
    assert read_sizes([str(path)]).tolist() == [[20, 48] if orientation >= 5 else [48, 20]]


def test_an_mpo_gives_its_first_frame():
    buffer = io.BytesIO()
    Image.new("RGB", (48, 20)).save(
        buffer, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]
    )
    assert read_sizes([str(write_file("a.mpo", buffer.getvalue()))]).tolist() == [[48, 20]]


def test_a_header_is_enough():
    paths = [
        write_file("a.pfm", b"PF\n48 20\n-1.0\n"),
        write_file("b.jpg", encode_image((48, 20))[:-10]),
        write_file("c.png", encode_image((48, 20))),
    ]
    assert read_sizes(list(map(str, paths))).tolist() == [[48, 20]] * 3


def test_a_missing_image_differs_from_an_invalid_one():
    assert read_sizes(["", str(write_file("a.jpg", "text"))], default=(4, 3)).tolist() == [
        [4, 3],
        [0, 0],
    ]


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "pfm"])
def test_the_content_determines_the_format_and_not_the_suffix(form, suffix):
    paths = [
        write_file(f"{orientation}.{suffix}", encode_image((48, 20), form, orientation))
        for orientation in (None, 6)
    ]
    assert read_sizes(list(map(str, paths))).tolist() == [[48, 20], [20, 48]]


@pytest.mark.parametrize(
    "options",
    [{"progressive": True}, {"icc_profile": b"x" * 900}, {"icc_profile": b"x" * 70_000}],
    ids=["progressive", "short-profile", "long-profile"],
)
def test_a_jpeg_s_frame_is_found_behind_other_segments(options):
    # The comment holds a thumbnail, whose own frame must not be taken for the image's.
    Image.new("RGB", (300, 20)).save("a.jpg", comment=encode_image((16, 16)), **options)
    assert read_sizes(["a.jpg"]).tolist() == [[300, 20]]


def encode_exif(value_type):
    """Return little-endian EXIF data with orientation 6, as a SHORT (3) or a LONG (4)."""
    return b"II*\0" + struct.pack("<IHHHIII", 8, 1, 274, value_type, 1, 6, 0)


def test_a_jpeg_orientation_may_be_stored_as_a_long():
    Image.new("RGB", (96, 32)).save("a.jpg", exif=b"Exif\0\0" + encode_exif(4))
    assert read_sizes(["a.jpg"]).tolist() == [[32, 96]]


def test_a_png_orientation_may_follow_the_pixels():
    Image.effect_noise((960, 32), 80).save(buffer := io.BytesIO(), "PNG")
    body = b"eXIf" + encode_exif(3)
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    write_file("a.png", buffer.getvalue()[:-12] + chunk + buffer.getvalue()[-12:])
    assert read_sizes(["a.png"]).tolist() == [[32, 960]]


def test_an_os2_bitmap_has_sides_of_16_bits():
    write_file("a.bmp", b"BM" + struct.pack("<IIIIHHHH", 0, 0, 26, 12, 96, 32, 1, 24) + bytes(9216))
    assert read_sizes(["a.bmp"]).tolist() == [[96, 32]]
