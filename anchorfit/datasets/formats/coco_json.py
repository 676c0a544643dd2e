"""Decode a COCO file in chunks, in parallel, so that its polygons are never all in memory.

The file is cut between what appear to be two annotations, and each chunk is completed to a JSON
document that ends in a marker annotation. If a chunk starts at a true boundary and its marker is
decoded as the last annotation, then it also ends at a true boundary. By induction all cuts are
valid; a chunk that fails is decoded again together with its successors.
"""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, BinaryIO

import msgspec

from anchorfit import limits
from anchorfit.errors import LabelError
from anchorfit.io.files import check_size, create_read_error, decode_text
from anchorfit.io.parallel import map_tasks

CHUNK_BYTES = 4 * limits.MIB
_WINDOW_BYTES = 2**16
_SAMPLE_STRIDE = 251
_MARKER = "end of chunk"
_OPENING, _CLOSING = b'{"annotations":[', b',{"id":"end of chunk"}]}'
_BETWEEN_OBJECTS = re.compile(rb"\}(\s*,)\s*\{")
# Python writes these, although JSON forbids them. They are replaced by a huge number.
_NON_FINITE = re.compile(rb"(?:NaN|Infinity)(?=\s*[,\]}])")
_CONTENT_KEYS = (b'"bbox"', b'"segmentation"', b'"width"', b'"file_name"')


# The fields are untyped, so that an invalid value loses one annotation and not the file.
class Annotation(msgspec.Struct, gc=False):
    id: Any = None
    image_id: Any = None
    category_id: Any = None
    bbox: Any = None
    area: Any = None
    iscrowd: Any = 0
    ignore: Any = 0
    segmentation: msgspec.Raw = msgspec.Raw()  # decoded only if there is no bbox


class Image(msgspec.Struct, gc=False):
    id: Any = None
    width: Any = None
    height: Any = None
    file_name: Any = None
    coco_url: Any = None  # LVIS has no file_name.


class Category(msgspec.Struct, gc=False):
    id: Any = None
    name: Any = None


class Chunk(msgspec.Struct):
    annotations: list[Annotation] | None = None
    images: list[Image] | None = None
    categories: list[Category] | None = None


class _Failure(msgspec.Struct):
    message: str
    is_final: bool = True  # Otherwise the cause may be the cut at the chunk's end.


def read_chunks[Result](path: str, convert: Callable[[Chunk], Result]) -> list[Result]:
    """Decode the file, and keep only the result of `convert` for each chunk."""
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            check_size(path, size, limits.COCO_FILE_BYTES)
            if not size:
                raise LabelError(f"{path}: is empty, so it has no boxes. Export it again.")
            if decode_text(file.read(256)).lstrip().startswith("["):
                raise LabelError(
                    f"{path}: is a list, like a COCO results file: predictions, without image "
                    "sizes. Name the annotation file, which has `images` and `annotations`."
                )
            offsets = [0, *_find_cuts(file, size), size]
        spans = list(zip(offsets[::2], offsets[1::2], strict=True))
        decode_span = partial(_decode_span, path=path, size=size, convert=convert)
        attempts, results, first = map_tasks(decode_span, spans, "Reading labels"), [], 0
        while first < len(spans):
            result, count = attempts[first], 1
            while isinstance(result, _Failure):
                if result.is_final or first + count == len(spans):
                    raise LabelError(f"{path}: {result.message}")
                count = min(2 * count, len(spans) - first)
                result = decode_span((spans[first][0], spans[first + count - 1][1]))
            results.append(result)
            first += count
    except OSError as error:
        raise create_read_error(path, error) from error
    return results


def _find_cuts(file: BinaryIO, size: int) -> Iterator[int]:
    """Yield the end of each chunk but the last, and the start of the next."""
    for offset in range(CHUNK_BYTES, size, CHUNK_BYTES):
        file.seek(offset)
        window = file.read(min(_WINDOW_BYTES, CHUNK_BYTES))
        if bytes(16) in window:
            raise LabelError(
                f"{file.name}: has zero bytes instead of JSON near byte {offset:,}, as an "
                "interrupted download has. Copy or export it again."
            )
        if b'"image_id"' in window and (gap := _BETWEEN_OBJECTS.search(window)):
            yield from (offset + gap.start(1), offset + gap.end(1))


def _decode_span[Result](
    span: tuple[int, int], *, path: str, size: int, convert: Callable[[Chunk], Result]
) -> Result | _Failure:
    start, stop = span
    opening, closing = _OPENING if start else b"", _CLOSING if stop < size else b""
    with open(path, "rb") as file:
        file.seek(start)
        data = b"".join([opening, file.read(stop - start), closing])
    if b"\0" in data[:4]:  # UTF-16 or UTF-32
        data = decode_text(data).encode()
    if _has_too_many_empty_objects(data):
        raise LabelError(
            f"{path}: over the limit of {limits.INVALID_RECORDS:,} consecutive objects have no "
            "bbox, segmentation, width or file_name. Export it again as COCO."
        )
    try:
        try:
            chunk = msgspec.json.decode(data, type=Chunk)
        except msgspec.DecodeError, UnicodeError:
            data = _NON_FINITE.sub(b"1e308", decode_text(data).encode())
            chunk = msgspec.json.decode(data, type=Chunk)
    except msgspec.ValidationError as error:
        return _Failure(f"is JSON, but not laid out as COCO: {error}. Export it as COCO.", False)
    except msgspec.DecodeError as error:
        problem, _, position = str(error).removeprefix("JSON is malformed: ").partition(" (byte ")
        byte = int(position[:-1] or len(data))
        context = decode_text(data[max(byte - 20, 0) : byte + 20])
        return _Failure(
            f"is not valid JSON: {problem}, at byte {byte + start - len(opening):,}, near "
            f"{context!r}. Fix it, or export it again.",
            is_final=byte < len(data) - len(closing),
        )
    except RecursionError:
        return _Failure("its JSON is nested too deeply. Check that it is a COCO file.")
    if closing and not (chunk.annotations and chunk.annotations.pop().id == _MARKER):
        return _Failure("was cut outside its annotations.", is_final=False)
    return convert(chunk)


def _has_too_many_empty_objects(data: bytes) -> bool:
    """An empty object takes three bytes in the file, and about a hundred when it is decoded."""
    estimate = data[::_SAMPLE_STRIDE].count(b"{") * _SAMPLE_STRIDE  # A full count is slow.
    return estimate > limits.INVALID_RECORDS and (
        data.count(b"{") - 50 * sum(map(data.count, _CONTENT_KEYS)) > limits.INVALID_RECORDS
    )
