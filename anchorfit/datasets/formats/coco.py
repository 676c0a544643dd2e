"""COCO JSON: boxes as left, top, width and height in pixels, with the images' sizes."""

import math
import os
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorfit.arrays import Bools, Floats, Ints, factorize_integers
from anchorfit.datasets.discovery.pairing import ImageFinder, fill_image_sizes
from anchorfit.datasets.discovery.splits import infer_split
from anchorfit.datasets.formats.coco_json import Chunk, read_chunks
from anchorfit.datasets.merging import LazyPaths, disambiguate_names
from anchorfit.datasets.validation import BoxFilter
from anchorfit.errors import LabelError
from anchorfit.labels import Issue, Labels, Source

type _Ids = NDArray[Any]  # integers, or objects if any id is not an integer

_TRUE = (1, "1", "true")
_CROWD = Issue("excluded", "crowd", "a crowd or ignore region, which is no training target")
_NO_IMAGE = Issue(
    "unusable", "unknown-image", 'its image_id is not in `images`; 1 and "1" are different ids'
)
_TWO_IMAGES = Issue("unusable", "ambiguous-image", "images of different sizes have its image_id")
_NO_BOX = Issue(
    "unusable",
    "no-box",
    "the annotation has no `bbox` of four numbers; a rotated box of five is not read",
)
_FRACTIONS = Issue(
    "unusable",
    "fraction-values",
    "COCO boxes are in pixels, but these run from 0 to 1; multiply them by the image's size",
)
_REPEATED_ID = Issue(
    "warning",
    "repeated-id",
    "a later annotation has the same id, and pycocotools keeps only that one; renumber them",
)
_REPEATED_IMAGE_ID = Issue(
    "warning", "repeated-image-id", "two images have its image_id, so a loader gives both its box"
)
_IGNORE_FLAG = Issue("quirk", "ignore-flag", "an annotation with `ignore` set; use `iscrowd`")
_NO_AREA = Issue("quirk", "no-area", "an annotation without `area`; set it to width x height")
_ZERO_AREA = Issue("quirk", "zero-area", "an `area` of 0 or less; set it to width x height")


class _Columns(NamedTuple):
    """The annotations and images of a chunk. The last axis is the annotation or the image."""

    ids: _Ids
    image_ids: _Ids
    category_ids: _Ids
    ltwh_px: Floats  # (4, N)
    area: Floats  # NaN if there is no `area`
    is_crowd: Bools
    is_ignored: Bools
    listed_ids: _Ids  # This and the next two come from `images`.
    listed_wh_px: Floats  # (2, M)
    file_names: NDArray[Any]


def read_coco(path: str, finder: ImageFinder, source: Source) -> Labels:
    chunks, category_maps, key_sets = zip(*read_chunks(path, _convert_chunk), strict=True)
    if missing_keys := {"annotations", "images"}.difference(*key_sets):
        raise LabelError(
            f"{path}: is JSON, but has no `{min(missing_keys)}` list, so it is not a COCO "
            "annotation file. Export the labels as COCO."
        )
    columns = _Columns(*map(np.hstack, zip(*chunks, strict=True)))
    del chunks  # This halves the memory in use.
    directory, file_names = os.path.dirname(path) or os.curdir, columns.file_names
    listed_files = LazyPaths(
        lambda: finder.locate_named_images(directory, list(file_names), infer_split(path))
    )
    sizes = fill_image_sizes(columns.listed_wh_px.T, listed_files, source.source_size)
    # Each distinct id is an image. Those that are not in `images` have no size.
    distinct_ids, index = _factorize_ids(np.concatenate([columns.listed_ids, columns.image_ids]))
    count, listed, image = len(distinct_ids), index[: len(sizes)], index[len(sizes) :]
    image_wh_px, listing_count = np.zeros((count, 2)), np.bincount(listed, minlength=count)
    image_wh_px[listed] = sizes
    is_ambiguous = np.bincount(listed, (sizes != image_wh_px[listed]).any(axis=1), count) > 0

    def locate_images() -> Iterator[str]:
        by_index = dict(zip(listed.tolist(), listed_files, strict=True))
        return (by_index.get(index, "") for index in range(count))

    order = np.argsort(image, kind="stable")
    image, cxcywh_px = image[order], columns.ltwh_px.take(order, axis=1)
    is_missing = np.isnan(cxcywh_px).all(axis=0)
    with np.errstate(all="ignore"):
        cxcywh_px[:2] += cxcywh_px[2:] / 2
    category_ids, class_index = _factorize_ids(columns.category_ids)
    categories = {**categories for categories in category_maps}
    names = disambiguate_names(
        {key: categories.get(key, str(key)) for key in category_ids.tolist()}
    )
    ids, area = columns.ids[order], columns.area[order]
    boxes = BoxFilter(
        Labels(
            cxcywh_px.T,
            image,
            class_index[order],
            ids,
            image_wh_px,
            [path] * count,
            tuple(names.values()),
            "COCO",
            image_files=LazyPaths(locate_images),
            unlabelled=int((np.bincount(image, minlength=count) == 0).sum()),
        )
    )
    boxes.report_boxes(_REPEATED_ID, _find_shadowed_ids(columns.ids)[order])
    boxes.report_boxes(_REPEATED_IMAGE_ID, ((listing_count > 1) & ~is_ambiguous)[image])
    boxes.report_boxes(_IGNORE_FLAG, columns.is_ignored[order])
    boxes.report_boxes(_NO_AREA, np.isnan(area))
    boxes.report_boxes(replace(_ZERO_AREA, refs=ids[area <= 0]), area <= 0)
    boxes.skip_boxes(_CROWD, (columns.is_crowd | columns.is_ignored)[order])
    boxes.skip_boxes(_NO_IMAGE, listing_count[image] == 0)
    boxes.skip_boxes(_TWO_IMAGES, is_ambiguous[image])
    boxes.skip_boxes(_NO_BOX, is_missing)
    is_fraction = cxcywh_px.max(axis=0) <= 1
    if is_fraction.sum() > 0.9 * len(image) and (image_wh_px > 1).any():
        boxes.skip_boxes(_FRACTIONS, is_fraction)
    del columns
    return boxes.validate_boxes()


def _find_shadowed_ids(ids: _Ids) -> Bools:
    """Mark the annotations whose id a later annotation repeats."""
    index, positions = _factorize_ids(ids)[1], np.arange(len(ids))
    last = np.zeros_like(positions)
    np.maximum.at(last, index, positions)
    return last[index] > positions


def _convert_chunk(chunk: Chunk) -> tuple[_Columns, dict[Any, str], list[str]]:
    """Return a chunk's columns, its category names, and the required keys that it has."""
    annotations, images = chunk.annotations or [], chunk.images or []
    names = [image.file_name or str(image.coco_url or "").rpartition("/")[2] for image in images]
    columns = _Columns(
        _convert_ids([a.id for a in annotations]),
        _convert_ids([a.image_id for a in annotations]),
        _convert_ids([a.category_id for a in annotations]),
        _convert_rows([a.bbox or _bound_segmentation(a.segmentation) for a in annotations], 4),
        _convert_numbers([a.area for a in annotations]),
        np.array([a.iscrowd != 0 and a.iscrowd in _TRUE for a in annotations], dtype=bool),
        np.array([a.ignore != 0 and a.ignore in _TRUE for a in annotations], dtype=bool),
        _convert_ids([image.id for image in images]),
        _convert_rows([[image.width, image.height] for image in images], 2),
        np.array(list(map(str, names)), dtype=object),
    )
    categories = {
        _normalize_id(category.id): unicodedata.normalize("NFC", str(category.name).strip())
        for category in chunk.categories or []
        if category.name not in (None, "")
    }
    keys = [key for key in ("annotations", "images") if getattr(chunk, key) is not None]
    return columns, categories, keys


def _convert_rows(rows: list[Any], width: int) -> Floats:
    """Return (width, N) numbers, with NaNs for any row that is not a list of `width` numbers."""
    nans = [math.nan] * width
    rows = [row if type(row) is list and len(row) == width else nans for row in rows]
    return _convert_numbers(list(chain.from_iterable(rows))).reshape(-1, width).T


def _convert_numbers(values: list[Any]) -> Floats:
    """Return the values as floats, with NaN for any that is not a number."""
    with suppress(TypeError, ValueError, OverflowError):
        return np.fromiter(values, np.float64, len(values))
    numbers = np.full(len(values), math.nan)
    for index, value in enumerate(values):
        with suppress(TypeError, ValueError, OverflowError):
            numbers[index] = float(value)
    return numbers


def _convert_ids(values: list[Any]) -> _Ids:
    with suppress(OverflowError):
        if set(map(type, values)) <= {int}:
            return np.array(values, dtype=np.int64)
    return np.array(list(map(_normalize_id, values)), dtype=object)


def _normalize_id(value: Any) -> int | str:
    """12.0 equals 12, but "12" does not."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int | str) else str(value)


def _factorize_ids(ids: _Ids) -> tuple[_Ids, Ints]:
    """Return the distinct ids in order, and each id's index among them."""
    if ids.dtype != object:
        return factorize_integers(ids)
    distinct_ids = sorted(set(ids), key=lambda key: (isinstance(key, str), key))
    index = {key: index for index, key in enumerate(distinct_ids)}
    return np.array(distinct_ids, dtype=object), np.fromiter(map(index.get, ids), np.intp)


def _bound_segmentation(segmentation: msgspec.Raw) -> list[float] | None:
    """Return the left, top, width and height of polygons or of a run-length mask, if valid."""
    if len(segmentation) < 10:
        return None
    with suppress(ArithmeticError, LookupError, RecursionError, TypeError, ValueError):
        shape = msgspec.json.decode(segmentation)
        if isinstance(shape, dict):
            return _bound_mask(int(shape["size"][0]), shape["counts"])
        polygons = shape if isinstance(shape[0], list) else [shape]  # Some omit the outer list.
        values = [*polygon for polygon in polygons if len(polygon) >= 6 and len(polygon) % 2 == 0]
        left, top = min(values[::2]), min(values[1::2])
        return [left, top, max(values[::2]) - left, max(values[1::2]) - top]
    return None


@np.errstate(all="ignore")
def _bound_mask(height: int, counts: str | list[int]) -> list[Any]:
    """The runs go down the columns, starting with background."""
    ends = np.cumsum(_decode_runs(counts) if isinstance(counts, str) else counts, dtype=np.int64)
    first, last = ends[:-1:2], ends[1::2] - 1
    columns, rows = np.divmod([first[last >= first], last[last >= first]], height)
    wraps = (columns[0] != columns[1]).any()
    top, bottom = (0, height - 1) if wraps else (rows.min(), rows.max())
    return [columns.min(), top, np.ptp(columns) + 1, bottom - top + 1]


def _decode_runs(text: str) -> list[int]:
    """Each character minus 48 has five data bits, low ones first, and a continuation bit."""
    runs: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - 48
        value |= (code & 31) << shift
        shift += 5
        if shift > 64:
            raise ValueError("the run length exceeds 64 bits")
        if not code & 32:
            if code & 16:
                value -= 1 << shift
            runs.append(value + runs[-2] if len(runs) > 2 else value)
            value = shift = 0
    return runs
