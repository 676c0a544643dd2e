"""Findings that explain the gate's result, and problems that anchors do not cause."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod, sqrt

import numpy as np

from anchorfit.arrays import Floats, Pair
from anchorfit.detectors import Detector
from anchorfit.detectors.boxes import Boxes, DropReason, compute_median
from anchorfit.evaluation import BAND_NAMES, CAUSES, Evaluation, compute_fraction
from anchorfit.evaluation.gate import MIN_CLASS_SIZE
from anchorfit.evaluation.matching import Matching
from anchorfit.findings import Finding, format_count, format_percent, format_truncated_list
from anchorfit.labels import Labels

TINY_PX = 3.0  # AutoAnchor warns about a side under this
MAX_SUB_CELL_FRACTION = 0.25  # With more boxes under one cell, resolution limits the detector.
MAX_CUT_FRACTION = 0.1
_MIN_VISIBLE_SOURCE_PX = 2.0


@dataclass(frozen=True)
class BoxStatistics:
    """The boxes at the input size, whatever the anchors."""

    median_wh_px: Pair
    median_image_wh_px: Pair | None  # in source pixels; None if unknown
    resize_factor: float | None  # input pixels per source pixel
    tiny_count: int  # with a side under TINY_PX
    invisible_count: int  # with a side of under two pixels of the source image
    sub_cell_fraction: float  # with less area than a cell of the finest level


def compute_box_statistics(
    labels: Labels, boxes: Boxes, detector: Detector, image_wh_px: Floats
) -> BoxStatistics:
    """`image_wh_px` (n, 2) is the size of all the images, of a sample of them, or of none."""
    (width, height), image_wh, resize_factor = boxes.wh_px.T, None, None
    if len(image_wh_px):
        image_wh = compute_median(image_wh_px[:, 0]), compute_median(image_wh_px[:, 1])
        # Without sizes, each image was stretched from 1 x 1.
        resize_factor = boxes.resize_factor / (1 if labels.sized else sqrt(prod(image_wh)))
    is_tiny = np.minimum(width, height) < TINY_PX
    source_side = labels.cxcywh_px[boxes.label_index[is_tiny], 2:].min(axis=1)
    return BoxStatistics(
        median_wh_px=(compute_median(width), compute_median(height)),
        median_image_wh_px=image_wh,
        resize_factor=resize_factor,
        tiny_count=len(source_side),
        invisible_count=int((source_side < _MIN_VISIBLE_SOURCE_PX).sum()) if labels.sized else 0,
        sub_cell_fraction=compute_sub_cell_fraction(boxes, detector),
    )


def compute_sub_cell_fraction(boxes: Boxes, detector: Detector) -> float:
    return compute_fraction(boxes.area_px < detector.strides[0] ** 2)


def explain_gate(evaluation: Evaluation, labels: Labels) -> Iterator[Finding]:
    gate, result, boxes = evaluation.detector.gate, evaluation.gate, evaluation.boxes
    if not result.passes_recall:
        counts = np.bincount(evaluation.misses.cause)
        causes = [
            f"{counts[i]:,} {CAUSES[i]}" for i in np.argsort(-counts, stable=True) if counts[i]
        ]
        message = (
            f"{evaluation.metrics.trainable:.2%} of the boxes will train, and min_recall needs "
            f"over {gate.min_recall * 100:g}%. {counts.sum():,} of {len(boxes):,} will not: "
            f"{', '.join(causes)}."
        )
        yield Finding("error", "recall", message)
    if result.failing_classes:
        (sizes, misses), names = evaluation.class_counts, labels.class_names
        failing = sorted(result.failing_classes, key=lambda i: (-misses[i] / sizes[i], names[i]))
        classes = [f"'{names[i]}' {sizes[i] - misses[i]:,} of {sizes[i]:,}" for i in failing]
        example = boxes.label_index[
            (~evaluation.trainable & (boxes.class_index == failing[0])).argmax()
        ]
        message = (
            f"Under {gate.min_class_recall * 100:g}% of the boxes will train in "
            f"{format_count(len(failing), 'class', 'classes')}: {format_truncated_list(classes)}. "
            f"One is {labels.format_location(int(example))}; --unmatched FILE.csv lists all."
        )
        yield Finding("error", "class-recall", message)
    if result.passes and (
        bands := [
            f"{name} ({size - missed:,} of {size:,})"
            for name, size, missed in zip(BAND_NAMES, *evaluation.band_counts, strict=True)
            if size >= max(MIN_CLASS_SIZE, 0.005 * len(boxes)) and missed > size / 2
        ]
    ):
        message = f"Under half of the boxes will train in the size band {' and '.join(bands)}."
        yield Finding("warning", "size-band-recall", message)


def explain_box_filter(evaluation: Evaluation) -> Iterator[Finding]:
    box_filter, drop_reason = evaluation.detector.box_filter, evaluation.boxes.drop_reason
    counts = np.bincount(drop_reason[drop_reason > 0], minlength=len(DropReason)).tolist()
    descriptions = {
        DropReason.REJECTED: "with their file or row (see the other warnings)",
        DropReason.TOO_SHORT: f"with a side of {box_filter.min_side_px:.3g} px or less",
        DropReason.TOO_ELONGATED: (
            f"with an aspect ratio of {box_filter.max_aspect:g} or more "
            "(raise `ar_thr` in its `box_candidates`)"
        ),
        DropReason.OVER_MAX: f"past its `max` of {box_filter.max_boxes} per image (raise that)",
    }
    if parts := [
        f"{format_count(counts[reason], 'box', 'boxes')} {description}"
        for reason, description in descriptions.items()
        if counts[reason]
    ]:
        framework = evaluation.detector.framework
        message = f"Whatever the anchors, the {framework} loader drops {' and '.join(parts)}."
        yield Finding("warning", "loader-drops", message)


def explain_box_sizes(
    statistics: BoxStatistics, boxes: Boxes, detector: Detector
) -> Iterator[Finding]:
    if statistics.sub_cell_fraction > MAX_SUB_CELL_FRACTION:
        options = []
        if strides := detector.strides_with_finer_level:
            options.append(f"a finer level (--strides {','.join(map(str, strides))})")
        if (statistics.resize_factor or 0) < 1:
            options.append("tiles (--tile)" if detector.resize.is_fixed else "a larger --imgsz")
        message = (
            f"{format_percent(statistics.sub_cell_fraction)} of the boxes are smaller than one "
            f"{detector.strides[0]} px cell of the finest level."
        )
        advice = f" That calls for {' or '.join(options)} more than for anchors." if options else ""
        yield Finding("warning", "small-objects", message + advice)
    if statistics.tiny_count:
        message = (
            f"{statistics.tiny_count:,} of {format_count(len(boxes), 'box', 'boxes')} have a side "
            f"under {TINY_PX:g} px at this input size."
        )
        if statistics.invisible_count:
            message += (
                f" {statistics.invisible_count:,} are under {_MIN_VISIBLE_SOURCE_PX:g} px in the "
                "source image itself, too small to see: remove those labels."
            )
        yield Finding("warning", "tiny-boxes", message)
    if boxes.cut_fraction:
        message = (
            f"Tiles cut {format_percent(boxes.cut_fraction)} of the boxes: no tile contains them "
            "entirely, so they train as parts. A larger --tile or --overlap cuts fewer."
        )
        yield Finding("warning" if boxes.cut_fraction > 0.02 else "info", "cut-boxes", message)


def explain_matching(matching: Matching, evaluation: Evaluation) -> Iterator[Finding]:
    """Losses that no recall shows. A few of each are normal."""
    grid, box_count = evaluation.detector.grid, len(evaluation.boxes)
    if grid.one_box_per_anchor and matching.collisions > 0.02 * box_count:
        message = (
            f"{format_count(matching.collisions, 'collision')}: boxes share a cell and an anchor, "
            "and only one of them trains there. A larger input or a finer level separates them."
        )
        yield Finding("warning", "collisions", message)
    if matching.nms_removed > 0.02:
        message = (
            f"NMS at IoU {matching.nms_iou:g} would remove {format_percent(matching.nms_removed)} "
            "of the boxes even from perfect predictions. Raise that threshold, or look for "
            "duplicate labels."
        )
        yield Finding("warning", "nms", message)


def find_validation_leak(
    train: Boxes, train_labels: Labels, val: Boxes, val_labels: Labels
) -> Iterator[Finding]:
    """Validation images that have a training image's boxes, or are augmented copies of one."""
    is_leaked = np.isin(val.compute_input_hashes(), train.compute_input_hashes())
    if val_copies := _find_roboflow_copies(val_labels):
        originals = set(_find_roboflow_copies(train_labels).values())
        images = [image for image, original in val_copies.items() if original in originals]
        is_leaked |= np.isin(val_labels.image[val.label_index], images)
    if is_leaked.any():
        first = val_labels.format_location(int(val.label_index[is_leaked.argmax()]))
        message = (
            f"{is_leaked.sum():,} of {format_count(len(val), 'box', 'boxes')} of --val are "
            f"training boxes too, or on copies of training images (first: {first})."
        )
        yield Finding("warning", "val-seen", message)


def _find_roboflow_copies(labels: Labels) -> dict[int, str]:
    """Image index -> original name. Roboflow names each augmented copy STEM_jpg.rf.HASH.jpg."""
    paths = enumerate(labels.image_files if any(labels.image_files) else labels.files)
    return {i: path.rpartition("/")[2].partition(".rf.")[0] for i, path in paths if ".rf." in path}
