"""Upright image sizes, from headers. The content determines the format; no pixel is decoded."""

import os
import re
import struct
from collections.abc import Sequence
from itertools import chain

import numpy as np
lazy import imagesize

from anchorfit.arrays import Floats, Size
from anchorfit.io.files import read_files

SUFFIXES = frozenset("avif bmp dng heic heif jp2 jpeg jpg mpo pfm png ppm tif tiff webp".split())
_UNKNOWN = (0, 0)
_HEAD_BYTES, _METADATA_BYTES = 4096, 2**18
_JPEG, _PNG = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_COMMON_SIGNATURES = (_JPEG, _PNG, b"BM", b"II", b"MM", b"RIFF")
# JPEG's tables, its comment, and the application segments other than EXIF's.
_JPEG_SKIPPED_MARKERS = frozenset([0xC4, 0xDB, 0xDD, 0xFE, 0xE0, *range(0xE2, 0xF0)])
_JPEG_FRAME = struct.Struct(">3xHH")  # height and width
# EXIF's orientation entry (tag 0x0112, count 1), little-endian or big-endian, up to its value.
_ORIENTATION = rb"(?s)(?:\x12\x01[\x03\x04]\0\x01\0\0\0|\x01\x12\0\x03\0\0\0\x01\0)(.)"
_TRANSPOSED_AS_LONG = rb"\x12\x01\x04\0\x01\0\0\0[\x05-\x08]"


def read_image_sizes(paths: Sequence[str], default: Size | None) -> tuple[Floats, list[int]]:
    """Return (M, 2) sizes: `default` for an empty path, and zeros for an unreadable image.

    Also return the indices of the images that are not JPEG, PNG, BMP, TIFF or WebP.
    """
    sizes, uncommon, tables = [], [], b""
    for index, head in enumerate(read_files(paths, _HEAD_BYTES, truncate=True)):
        if isinstance(head, OSError) or not head:
            sizes.append(default if default and not paths[index] else _UNKNOWN)
            continue
        # Plain JPEGs are parsed here, three times as fast as by imagesize. Images from one
        # encoder have the same tables, so the previous image's are tried first.
        if not (tables and head.startswith(tables)):
            tables = _find_jpeg_tables(head)
        frame = len(tables)
        if tables and len(head) >= frame + 7 and head.find(b"Exif", frame, frame + 512) < 0:
            sizes.append(_JPEG_FRAME.unpack_from(head, frame)[::-1])
        else:
            sizes.append(_read_image_size(paths[index], head))
            if not head.startswith(_COMMON_SIGNATURES):
                uncommon.append(index)
    return np.fromiter(chain.from_iterable(sizes), float).reshape(-1, 2).clip(min=0), uncommon


def _find_jpeg_tables(head: bytes) -> bytes:
    """Return a JPEG up to the end of its frame marker, or b"" if another segment comes first."""
    offset = 2
    while head[:2] == _JPEG and offset + 4 <= len(head) and head[offset] == 0xFF:
        if head[offset + 1] not in _JPEG_SKIPPED_MARKERS:
            return head[: offset + 2] if 0xC0 <= head[offset + 1] <= 0xC2 else b""
        offset += 2 + 256 * head[offset + 2] + head[offset + 3]
    return b""


def _read_image_size(path: str, head: bytes) -> Size:
    """Call imagesize, except where its result differs from OpenCV's, which the trainers use."""
    if pfm := re.match(rb"P[Ff]\s+(\d{1,9})\s+(\d{1,9})\s", head):
        return int(pfm[1]), int(pfm[2])
    if re.match(rb"(?s)BM.{12}\x0c\0\0\0.{4}", head):  # OS/2
        return struct.unpack_from("<HH", head, 18)
    if re.match(rb"(?s)\x89PNG.{8}IHDR.{8}", head):
        size = struct.unpack_from(">II", head, 16)
        window = _HEAD_BYTES if b"IDAT" in head else _METADATA_BYTES
        is_transposed = _has_transposed_exif_chunk(path, b"eXIf", window)
    else:
        # As bytes, because imagesize would fetch a string that starts with http://.
        size = imagesize.get(os.fsencode(path))
        if head[8:16] == b"WEBPVP8X":
            is_transposed = _has_transposed_exif_chunk(path, b"EXIF", _METADATA_BYTES)
        else:
            is_transposed = head[:2] == _JPEG and bool(re.search(_TRANSPOSED_AS_LONG, head))
    return size[::-1] if is_transposed else size


def _has_transposed_exif_chunk(path: str, chunk_type: bytes, window: int) -> bool:
    """Search `window` bytes at each end of the file: the chunk may precede or follow the pixels."""
    with open(path, "rb", buffering=0) as file:
        data = file.read(window)
        file.seek(max(file.seek(0, os.SEEK_END) - window, len(data)))
        orientation = re.search(_ORIENTATION, (data + file.read(window)).partition(chunk_type)[2])
    return bool(orientation and orientation[1] in b"\x05\x06\x07\x08")
