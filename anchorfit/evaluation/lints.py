"""Faults in a set of anchors itself. `key` names the key or line that holds them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.evaluation import CAUSES, Cause, Evaluation, score_boxes
from anchorfit.findings import Finding, format_count, format_truncated_list

_MAX_UNDERSIZED_FRACTION = 0.25
# Anchors in pixels are seldom smaller than this area, and a set in cells nearly always has one.
_MAX_AREA_IN_CELLS = 9
_ORDER_MESSAGE = "{} is out of order against the strides: larger anchors belong on larger strides."


def find_anchor_errors(detector: Detector, key: str) -> Iterator[Finding]:
    """Faults with which the trainer stops, or trains the wrong levels. Each fails the gate."""
    per_cell, mean_areas = detector.anchors.per_cell, _compute_mean_areas(detector)
    if detector.grid.equal_counts and len(set(per_cell)) > 1:
        message = (
            f"{key} gives the levels {per_cell} anchors per cell; "
            f"{detector.framework} needs the same number on each."
        )
        yield Finding("error", "unequal-rows", message)
    if not detector.grid.reorders_levels and mean_areas[0] > 1.001 * mean_areas[-1]:
        yield Finding("error", "order", _ORDER_MESSAGE.format(key))


def find_anchor_warnings(evaluation: Evaluation, key: str) -> Iterator[Finding]:
    detector, shapes = evaluation.detector, evaluation.detector.shapes
    if any(finer > 1.001 * coarser for finer, coarser in pairwise(_compute_mean_areas(detector))):
        yield Finding("warning", "order", _ORDER_MESSAGE.format(key))
    if unmasked := sorted({*range(len(shapes.listed_wh_px))} - {*shapes.listed_index.tolist()}):
        count = int(np.count_nonzero(evaluation.misses.cause == CAUSES.index(Cause.UNMASKED)))
        message = (
            f"{key} leaves anchor {format_truncated_list([*map(str, unmasked)])} in no mask, so "
            f"the {format_count(count, 'box', 'boxes')} whose best anchor it is never train. "
            "Change the masks for new training; released weights need the old ones."
        )
        yield Finding("warning", "no-mask", message)
    if not evaluation.gate.passes_recall:
        yield from _detect_wrong_unit(evaluation, key)
    if strides := [
        str(level.stride)
        for level in evaluation.levels
        if (level.undersized_fraction or 0) > _MAX_UNDERSIZED_FRACTION
    ]:
        message = (
            f"Over {_MAX_UNDERSIZED_FRACTION:.0%} of the boxes train stride "
            f"{' and '.join(strides)} although their short side is at most a quarter of it. "
            "`fit --objective training` avoids that."
        )
        yield Finding("warning", "smaller-than-cell", message)
    areas_px, area_ratio = (
        shapes.wh_px.prod(axis=1),
        (detector.strides[-1] / detector.strides[0]) ** 2,
    )
    if (
        detector.grid.orders_in_cells
        and area_ratio > 1
        and areas_px[-1] <= area_ratio * areas_px[0]
    ):
        message = (
            f"YOLOv5 6.0 and 6.1 reverse these rows, as the last anchor's area is not over "
            f"{area_ratio:g} times the first's. Train with 6.2 or later."
        )
        yield Finding("warning", "reversed-by-6.0", message)


def _compute_mean_areas(detector: Detector) -> list[float]:
    """The mean anchor area of each level that has anchors."""
    areas, levels = detector.shapes.wh_px.prod(axis=1), detector.shapes.level
    return [areas[levels == level].mean() for level in dict.fromkeys(levels)]


def _detect_wrong_unit(evaluation: Evaluation, key: str) -> Iterator[Finding]:
    """Explain rows of anchors that fail as pixels, but would match in another unit."""
    detector, shapes = evaluation.detector, evaluation.detector.shapes
    if not isinstance(detector.anchors, FreeAnchors):
        return
    imgsz, strides = detector.resize.imgsz, np.take(detector.strides, shapes.level)[:, None]
    largest, in_cells = shapes.wh_px.max(), detector.grid.sizes_in_cells
    if largest <= 1.5:
        advice, wh_px = (
            "fractions of the image; multiply them by the input size",
            shapes.wh_px * imgsz,
        )
    elif in_cells and largest > 2 * max(imgsz):
        advice, wh_px = "pixels, not grid cells; divide them by the stride", shapes.wh_px / strides
    elif (
        shapes.wh_px.prod(axis=1).min() <= _MAX_AREA_IN_CELLS
        and (shapes.wh_px % 1).any()
        and largest * detector.strides[-1] <= 1.5 * max(imgsz)
        and not in_cells
    ):
        advice, wh_px = "grid cells; multiply each row by its stride", shapes.wh_px * strides
    else:
        return
    levels = np.split(wh_px, np.cumsum(detector.anchors.per_cell)[:-1])
    converted = replace(detector, anchors=FreeAnchors.from_levels([x.tolist() for x in levels]))
    recall = score_boxes(evaluation.boxes, converted).matched.mean()
    if recall > max(evaluation.metrics.recall + 0.25, 0.8):
        yield Finding("error", "units", f"{key} values look like {advice}.")
