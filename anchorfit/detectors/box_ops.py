"""Similarity of shapes and boxes, and the index arithmetic that replaces Python loops.

Unless stated otherwise, a function takes anchors (..., 2) and boxes (N, 2) and returns (..., N).
Boxes are the last axis, so that numpy's inner loops are long.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from anchorfit.arrays import Floats, Ints

_PAIRS_PER_BATCH = 2**18
# Groups are offset along x by this distance, so that one sweep line serves all of them.
GROUP_OFFSET_PX = 2.0**22


def to_columns(wh_px: Floats) -> Floats:
    """Convert (N, 2) sizes to column-major float32: the fastest layout, and the trainers' type."""
    return np.asfortranarray(wh_px, dtype=np.float32)


def take_rows[T: np.generic](table: NDArray[T], indices: Ints | slice) -> NDArray[T]:
    """Return `table[indices]` of a column-major table, faster and still column-major."""
    return table[indices] if isinstance(indices, slice) else table.T.take(indices, axis=-1).T


def compute_side_ratio(anchor_wh_px: Floats, box_wh_px: Floats) -> Floats:
    """AutoAnchor's metric: the worse of the two side ratios, each taken as small over large."""
    width_ratio = box_wh_px[:, 0] / anchor_wh_px[..., :1]
    height_ratio = box_wh_px[:, 1] / anchor_wh_px[..., 1:]
    high = np.maximum(width_ratio, height_ratio)
    low = np.minimum(width_ratio, height_ratio, out=width_ratio)
    return np.minimum(low, np.divide(1, high, out=high), out=low)


def compute_shape_iou(anchor_wh_px: Floats, box_wh_px: Floats) -> Floats:
    """IoU with the centres aligned."""
    intersection = np.minimum(box_wh_px[:, 0], anchor_wh_px[..., :1])
    intersection *= np.minimum(box_wh_px[:, 1], anchor_wh_px[..., 1:])
    return _divide_by_union(intersection, anchor_wh_px, box_wh_px)


def compute_offset_iou(anchor_wh_px: Floats, box_wh_px: Floats, distance_px: Floats) -> Floats:
    """IoU with the centres (2, N) apart.

    Overlap decreases with distance along each axis, so a shape's best IoU on a regular grid is at
    the nearest centre, and no anchors need to be generated to find it.
    """
    overlaps = []
    for axis in (0, 1):
        anchor, box = anchor_wh_px[..., axis, None], box_wh_px[:, axis]
        overlap = (box / 2 - distance_px[axis]) + anchor / 2
        np.minimum(overlap, np.minimum(box, anchor), out=overlap)
        overlaps.append(np.maximum(overlap, 0, out=overlap))
    return _divide_by_union(overlaps[0] * overlaps[1], anchor_wh_px, box_wh_px)


def _divide_by_union(intersection: Floats, anchor_wh_px: Floats, box_wh_px: Floats) -> Floats:
    union = np.multiply(*box_wh_px.T) + anchor_wh_px[..., :1] * anchor_wh_px[..., 1:]
    union -= intersection
    intersection /= union
    return intersection


def compute_box_iou(first_xyxy: Floats, second_xyxy: Floats) -> Floats:
    """IoU of boxes taken in pairs: (..., 4), (..., 4) -> (...).

    The order of operations is torchvision's, so float32 input reproduces its ties.
    """
    x1, y1, x2, y2 = np.moveaxis(first_xyxy, -1, 0)
    u1, v1, u2, v2 = np.moveaxis(second_xyxy, -1, 0)
    intersection = np.maximum(np.minimum(x2, u2) - np.maximum(x1, u1), 0)
    intersection = intersection * np.maximum(np.minimum(y2, v2) - np.maximum(y1, v1), 0)
    union = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1) - intersection
    return np.asarray(intersection / np.maximum(union, 1e-30))


def expand_counts(counts: Ints) -> tuple[Ints, Ints]:
    """Unroll nested loops: [2, 0, 1] -> outer indices [0, 0, 2] and inner indices [0, 1, 0]."""
    outer = np.repeat(np.arange(len(counts)), counts)
    return outer, np.arange(len(outer)) - (np.cumsum(counts) - counts)[outer]


def expand_ranges(first_xy: Ints, last_xy: Ints) -> tuple[Ints, Ints]:
    """List the cells of (2, n) inclusive ranges: each one's range (P,), and the cells (2, P)."""
    columns, rows = np.maximum(last_xy - first_xy + 1, 0)
    outer, inner = expand_counts(columns * rows)
    row, column = np.divmod(inner, columns[outer])
    return outer, np.array([first_xy[0][outer] + column, first_xy[1][outer] + row])


def split_into_batches(pair_counts: Ints) -> list[Ints]:
    """Split the indices of `pair_counts` into runs with a bounded number of pairs."""
    batch = np.cumsum(pair_counts) // _PAIRS_PER_BATCH
    return np.split(np.arange(len(pair_counts)), np.flatnonzero(np.diff(batch)) + 1)


def find_overlapping_pairs(
    first_xyxy: Floats, first_group: Ints, second_xyxy: Floats, second_group: Ints
) -> Iterator[tuple[Ints, Ints]]:
    """Yield a superset of the index pairs that overlap within a group, batched by first box."""
    left = second_xyxy[:, 0] + second_group * GROUP_OFFSET_PX
    order = np.argsort(left)
    max_right = np.maximum.accumulate((second_xyxy[:, 2] + second_group * GROUP_OFFSET_PX)[order])
    start = np.searchsorted(max_right, first_xyxy[:, 0] + first_group * GROUP_OFFSET_PX)
    stop = np.searchsorted(left[order], first_xyxy[:, 2] + first_group * GROUP_OFFSET_PX)
    counts = np.maximum(stop - start, 0)
    for batch in split_into_batches(counts):
        outer, inner = expand_counts(counts[batch])
        first, second = batch[outer], order[start[batch][outer] + inner]
        overlaps = second_xyxy[:, 1][second] < first_xyxy[:, 3][first]
        overlaps &= second_xyxy[:, 3][second] > first_xyxy[:, 1][first]
        yield first[overlaps], second[overlaps]
