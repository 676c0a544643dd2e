"""Skip the boxes that cannot be used, counting and locating each. Every reader ends here."""

from dataclasses import replace

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Bools, Floats, Ints
from anchorfit.labels import NO_INDICES, Issue, Labels

_NOT_FINITE = Issue("unusable", "not-finite", "a value is NaN, infinite or not a number")
_NEGATIVE = Issue("unusable", "negative-size", "the width or height is negative")
_EMPTY = Issue("unusable", "empty-box", "the width or height is zero")
_FAR_OUTSIDE = Issue(
    "unusable", "far-outside", "the box extends 50 image widths or heights outside its image"
)
_DUPLICATE = Issue("excluded", "duplicate", "an exact duplicate of another box on its image")
_NO_SIZE = Issue(
    "unusable",
    "no-image-size",
    "the image's size is missing or zero; pass --images DIR or --source-size WxH",
)
_OUTSIDE = Issue(
    "warning",
    "outside-image",
    "the box lies entirely outside its image, and was kept; check for swapped image sides",
)
_OVERHANG = Issue(
    "warning",
    "overhang",
    "the box extends over 10% of the image side outside its image; check for corners saved as "
    "sizes, swapped image sides or resized images",
)


class BoxFilter:
    """Starts with every labelled object, valid or not. Each is skipped for at most one issue."""

    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.keep = np.ones(len(labels), dtype=bool)
        self.issues = list(labels.issues)

    def skip_boxes(self, issue: Issue, mask: Bools) -> None:
        if mask.any():
            self.report_boxes(issue, mask)
            self.keep &= ~mask

    def report_boxes(self, issue: Issue, mask: Bools) -> None:
        labels, boxes = self.labels, np.flatnonzero(mask & self.keep)
        # Loaders that drop images read YOLO text directly, and other formats through a converter.
        has_images = labels.format == "YOLO" or issue.code in ("repeated-id", "zero-area")
        images = labels.image[boxes] if has_images else NO_INDICES
        self.issues += issue.locate_items(boxes, labels.format_location, images)

    def validate_boxes(self) -> Labels:
        """Apply the checks common to all formats, and return the remaining boxes."""
        labels = self.labels
        columns = labels.cxcywh_px.T
        self.skip_boxes(_NO_SIZE, ~is_valid_size(labels.image_wh_px)[labels.image])
        self.skip_boxes(_NOT_FINITE, ~np.all(np.abs(columns) < 1e300, axis=0))
        self.skip_boxes(_NEGATIVE, np.any(columns[2:] < 0, axis=0))
        with np.errstate(all="ignore"):
            is_outside, overhangs = np.zeros((2, len(labels)), dtype=bool)
            for axis, sides in enumerate(labels.image_wh_px.T):  # One at a time, to save memory.
                offset, half_size = columns[axis::2] / sides.take(labels.image)
                offset, half_size = np.abs(offset - 0.5), half_size / 2
                self.skip_boxes(_EMPTY, half_size < 1e-9)
                self.skip_boxes(_FAR_OUTSIDE, offset + half_size > 50)
                is_outside |= offset - half_size >= 0.5
                overhangs |= offset + half_size > 0.6
        self.report_boxes(_OUTSIDE, is_outside)
        self.report_boxes(_OVERHANG, overhangs)
        self.skip_boxes(_DUPLICATE, _find_duplicates(labels, self.keep))
        kept = np.flatnonzero(self.keep)
        return replace(
            labels,
            cxcywh_px=columns.take(kept, axis=1).T,
            image=labels.image[kept],
            class_index=labels.class_index[kept],
            ref=labels.ref[kept],
            issues=tuple(self.issues),
        )


def is_valid_size(image_wh_px: Floats) -> Bools:
    is_valid: Bools = np.all((image_wh_px.T >= 1) & (image_wh_px.T <= limits.IMAGE_SIDE_PX), axis=0)
    return is_valid


def convert_corners(xyxy: Floats) -> Floats:
    """Convert (4, N) corners to (4, N) centres and sizes."""
    with np.errstate(all="ignore"):
        return np.concatenate([(xyxy[:2] + xyxy[2:]) / 2, xyxy[2:] - xyxy[:2]])


def describe_read_error(error: OSError) -> Issue:
    return Issue("unusable", "unreadable-file", f"the file cannot be read: {error.strerror}")


def _find_duplicates(labels: Labels, keep: Bools) -> Bools:
    """Mark each kept box that equals an earlier one in image, class and coordinates."""
    columns: list[Ints] = [labels.image, labels.class_index, *labels.cxcywh_px.T.view(np.int64)]
    hashes = np.zeros(len(labels), dtype=np.int64)
    for column in columns:
        hashes += column
        hashes *= 0x2545F4914F6CDD1D
    ordered = np.sort(hashes)
    collisions = ordered[1:][ordered[1:] == ordered[:-1]]
    is_duplicate = np.zeros(len(labels), dtype=bool)
    if len(collisions):  # Only boxes with colliding hashes are compared in full.
        collides = collisions.take(np.searchsorted(collisions, hashes), mode="clip") == hashes
        candidates = np.flatnonzero(collides & keep)
        table = np.array([column[candidates] for column in columns])
        order = np.lexsort(table)
        is_duplicate[candidates[order[1:]]] = ~np.diff(table[:, order]).any(axis=0)
    return is_duplicate
