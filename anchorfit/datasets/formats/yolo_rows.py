"""Convert YOLO rows to boxes. A long row's meaning is inferred for the entire data set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints
from anchorfit.datasets.merging import disambiguate_names
from anchorfit.datasets.validation import BoxFilter, convert_corners
from anchorfit.errors import LabelError
from anchorfit.labels import ClassNames, Issue, Labels, RowKind

_TOLERANCE = 0.01  # how far outside 0 to 1 a value may be
_MAX_OVERHANG = 0.02  # how far a plausible box extends outside its image
_MAX_CLASS = 999_999
_FLAGS = (0, 1, 2)  # a keypoint's possible visibilities

_SHORT = Issue("unusable", "short-row", "the row has fewer than five values: class cx cy w h")
_ODD = Issue("unusable", "odd-outline", "the polygon has an x without its y")
_BAD_CLASS = Issue("unusable", "bad-class", f"the class is not an integer from 0 to {_MAX_CLASS:,}")
_SIXTH = Issue(
    "unusable",
    "sixth-column",
    "the sixth value is no confidence or track id; "
    "if it is an angle, export corners, or pass --rows box to ignore it",
)
_PIXELS = Issue(
    "unusable",
    "pixel-values",
    "YOLO values run from 0 to 1; if these are pixels, divide them by the image's width and height",
)
_OUT_OF_RANGE = Issue("unusable", "out-of-range", "a value is outside 0 to 1")
_UNNAMED = Issue("warning", "unnamed-class", "the class number is not among the data set's names")
_ROTATED = Issue(
    "warning",
    "rotated-box",
    "a rotated box; the upright box around it was scored, as these detectors predict no angle",
)
_OVER_ONE = Issue("quirk", "over-one", "a value just outside 0 to 1")
_NEGATIVE_CLASS = Issue("quirk", "over-one", "a negative class")
_EXTRA = Issue("quirk", "extra-columns", "values after the box")
_POLYGON = Issue("quirk", "outline", "a polygon instead of a box")
_MIXED = Issue("quirk", "mixed-rows", "a box in a file of polygons")
_TRIANGLES = Issue("quirk", "triangles", "a file whose polygons are all triangles")


class Tails(NamedTuple):
    """Features of the values after the class, for R rows. They are arbitrary in short rows."""

    last: Floats  # (R,) the last value
    has_visibilities: Bools  # (R,) every third value after the box is 0, 1 or 2
    is_parallelogram: Bools  # (R,) there are four points, and they form one
    is_rotated: Bools  # (R,) the first edge is neither horizontal nor vertical
    xyxy: Floats  # (4, R) the bounding box of the values, taken as points


@dataclass(frozen=True)
class Rows:
    """All that any row format needs of R rows."""

    locations: Labels  # without boxes and classes
    length: Ints  # (R,)
    head: Floats  # (5, R) the first five values; arbitrary in a shorter row
    tails: Tails | None  # None if no row has more than five values


@dataclass(frozen=True)
class RowFormat:
    """The meaning of rows with more than six values."""

    is_explicit: bool = False  # The user or the data set stated the kind.
    is_polygon: bool = False  # Otherwise the box comes first, and the rest is ignored.
    has_confidence: bool = False  # Polygons end in one more value.


def create_rows(values: Floats, length: Ints, locations: Labels) -> Rows:
    """`values` holds rows of the lengths in `length`, end to end."""
    values = np.append(values, np.nan)  # This gives clipped indices a target.
    start = np.cumsum(length) - length
    head = values.take(start + np.arange(5)[:, None], mode="clip")
    if length.max(initial=0) <= 5:
        return Rows(locations, length, head, None)
    point_count = np.maximum((length - 1) // 2, 1)  # A short row has one arbitrary point.
    first = np.cumsum(point_count) - point_count
    x_index = np.repeat(start + 1 - 2 * first, point_count) + 2 * np.arange(point_count.sum())
    points = values.take([x_index, x_index + 1], mode="clip")
    has_visibilities = (length % 3 == 2) & np.isin(values.take(start + 7, mode="clip"), _FLAGS)
    for count in set(length[has_visibilities].tolist()):
        rows = np.flatnonzero(has_visibilities & (length == count))
        flags = values[start[rows, None] + np.arange(7, count, 3)]
        has_visibilities[rows] = np.isin(flags, _FLAGS).all(axis=1)
    a, b, c, d = values.take(start + 1 + np.arange(8).reshape(4, 2, 1), mode="clip")
    with np.errstate(all="ignore"):
        tails = Tails(
            values[start + length - 1],
            has_visibilities,
            (length >= 9) & (length <= 11) & (np.abs(a + c - b - d) < 2e-3).all(axis=0),
            (np.abs(a - b) > 1e-3).all(axis=0),
            np.vstack([bound.reduceat(points, first, 1) for bound in (np.minimum, np.maximum)]),
        )
    return Rows(locations, length, head, tails)


def infer_row_format(
    batches: Sequence[Rows], kind: RowKind | None, box_row_count: int
) -> RowFormat:
    """Every batch has long rows. The data set has `box_row_count` more rows of five values."""
    if not batches:
        return RowFormat()
    length = np.concatenate([batch.length for batch in batches])
    last, has_visibilities, is_parallelogram = map(
        np.concatenate, zip(*(batch.tails[:3] for batch in batches if batch.tails), strict=True)
    )
    is_six, is_long = length == 6, length > 6
    is_polygon = kind == "polygon"
    if not kind:
        head = np.hstack([batch.head for batch in batches])
        is_inside = _is_inside_image(head[1:])
        if (
            is_six.any()
            and is_inside[is_six].mean() < 0.8
            and _is_inside_image(np.vstack([head[2:], last])[:, is_six]).mean() > 0.95
        ):
            raise LabelError(
                f"{_locate_row_length(batches, 6)}: rows have six values, and seem to have a "
                "confidence before the box. Remove that column, or pass --rows box."
            )
        mode = int(np.bincount(length[is_long], minlength=1).argmax())
        is_modal = length == mode
        ids = last[is_modal]
        has_track_ids = mode == 7 and ids.max() > 1 and (ids == np.floor(ids)).all()
        if not is_long.any() or is_modal.sum() < 0.9 * ((~is_six).sum() + box_row_count):
            is_polygon = True  # Keypoints have the same count in all rows.
        elif not (has_visibilities[is_modal].mean() > 0.9 or has_track_ids):
            # Taken as a box, a polygon's first two points often extend outside the image.
            is_polygon = is_inside[is_modal].mean() < 0.8 or is_parallelogram[is_modal].mean() > 0.9
            if not is_polygon:
                raise LabelError(
                    f"{_locate_row_length(batches, mode)}: rows of {mode} values could be "
                    "polygons, or boxes followed by keypoints or scores. Pass --rows polygon, "
                    "--rows pose or --rows box."
                )
    has_confidence = (length[is_long] % 2 == 0).sum() > is_long.sum() / 2
    return RowFormat(bool(kind), is_polygon, has_confidence)


def _locate_row_length(batches: Sequence[Rows], length: int) -> str:
    batch = next(batch for batch in batches if length in batch.length)
    return batch.locations.format_location(int(np.argmax(batch.length == length)))


def _is_inside_image(cxcywh_norm: Floats) -> Bools:
    with np.errstate(all="ignore"):
        extent = np.abs(cxcywh_norm[:2] - 0.5) + cxcywh_norm[2:] / 2
    is_inside: Bools = (extent <= 0.5 + _MAX_OVERHANG).all(axis=0)
    return is_inside


def convert_rows_to_boxes(rows: Rows, row_format: RowFormat) -> Labels:
    """Return the valid boxes, with no class names, and class numbers in `class_index`."""
    labels, length, tails = rows.locations, rows.length, rows.tails
    class_number, cxcywh_norm = rows.head[0], rows.head[1:]
    is_polygon = (length > 6) & row_format.is_polygon
    if tails and row_format.is_polygon:
        cxcywh_norm = np.where(is_polygon, convert_corners(tails.xyxy), cxcywh_norm)
    is_valid_class = class_number == np.floor(class_number.clip(0, _MAX_CLASS))
    class_index = np.where(is_valid_class, class_number, 0).astype(np.int32)
    with np.errstate(all="ignore"):
        cxcywh_px = cxcywh_norm * np.tile(labels.image_wh_px, 2).T.take(labels.image, axis=1)
    boxes = BoxFilter(replace(labels, cxcywh_px=cxcywh_px.T, class_index=class_index))
    boxes.skip_boxes(_SHORT, length < 5)
    boxes.report_boxes(_NEGATIVE_CLASS, class_number < 0)
    boxes.skip_boxes(_BAD_CLASS, ~is_valid_class)
    if tails:
        boxes.skip_boxes(_ODD, is_polygon & (length % 2 == 0) & (not row_format.has_confidence))
        is_score = (tails.last >= 0) & ((tails.last <= 1) | (tails.last == np.floor(tails.last)))
        boxes.skip_boxes(_SIXTH, (length == 6) & ~is_score & (not row_format.is_explicit))
        boxes.report_boxes(_EXTRA, (length > 5) & ~(is_polygon & (length % 2 == 1)))
        boxes.report_boxes(_POLYGON, is_polygon)
        boxes.report_boxes(_ROTATED, is_polygon & tails.is_parallelogram & tails.is_rotated)
        longest = np.zeros(len(labels.files), length.dtype)  # each file's longest polygon row
        np.maximum.at(longest, labels.image, length * is_polygon)
        boxes.report_boxes(_MIXED, (length == 5) & (longest[labels.image] > 0))
        boxes.report_boxes(_TRIANGLES, longest[labels.image] == 7)
    highest, lowest = cxcywh_norm.max(axis=0), cxcywh_norm[:2].min(axis=0)
    boxes.skip_boxes(_PIXELS, (highest >= 2) & (highest < np.inf))
    boxes.skip_boxes(_OUT_OF_RANGE, (highest > 1 + _TOLERANCE) | (lowest < -_TOLERANCE))
    boxes.report_boxes(_OVER_ONE, (highest > 1) | (lowest < 0))
    return boxes.validate_boxes()


def assign_class_names(labels: Labels, names: ClassNames) -> Labels:
    """Name the classes that have boxes, and replace class numbers by indices into them."""
    is_used = np.bincount(labels.class_index) > 0
    numbers = tuple(np.flatnonzero(is_used).tolist())
    class_index = (np.cumsum(is_used, dtype=np.int32) - 1).take(labels.class_index)
    is_unnamed = np.array([bool(names) and number not in names for number in numbers], dtype=bool)
    issues = _UNNAMED.locate_items(np.flatnonzero(is_unnamed[class_index]), labels.format_location)
    all_names = disambiguate_names({number: str(number) for number in numbers} | names)
    return replace(
        labels,
        class_index=class_index,
        class_names=tuple(all_names[number] for number in numbers),
        class_numbers=numbers,
        issues=(*labels.issues, *issues),
    )
