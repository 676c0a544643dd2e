"""The trainer's full assignment, in which boxes compete for anchors, and what NMS removes."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import log

import numpy as np

from anchorfit.arrays import Ints
from anchorfit.detectors import Detector
from anchorfit.detectors.box_ops import (
    GROUP_OFFSET_PX,
    compute_box_iou,
    expand_counts,
    split_into_batches,
    take_rows,
)
from anchorfit.detectors.boxes import Boxes
from anchorfit.detectors.grid import build_box_grid, count_anchors
from anchorfit.detectors.matcher import compute_anchor_keys
from anchorfit.io import parallel

# Bounds on time and memory, in typical boxes: in all, on one input, and in one batch.
_MAX_COST, _MAX_INPUT_COST, _BATCH_COST = 40_000, 5000, 3072
# RetinaNet's initialisation and focal loss: every anchor predicts an object with probability 0.01.
_PRIOR, _ALPHA, _GAMMA = 0.01, 0.25, 2


@dataclass(frozen=True)
class Matching:
    """docs/detectors.md defines each. Counts are scaled from the `boxes` matched to all boxes."""

    boxes: int
    positives_per_box: float
    positives_per_level: list[int]
    forced_only: int
    no_positive: int
    collisions: int
    ignored: int
    negatives_per_positive: float | None
    negative_share_cross_entropy: float
    negative_share_focal: float
    nms_iou: float
    nms_removed: float


def compute_matching(
    boxes: Boxes, detector: Detector, *, nms_iou: float = 0.5, max_cost: int = _MAX_COST
) -> Matching:
    batches = _select_batches(boxes, detector, max_cost)
    count_batch = partial(_count_matches, detector=detector, nms_iou=nms_iou)
    totals = np.sum(parallel.map_threads(count_batch, batches), axis=0)
    box_count = sum(map(len, batches))
    scaled = np.rint(totals * len(boxes) / box_count).astype(np.int64).tolist()
    positives, forced_only, no_positive, collisions, ignored, nms_removed, *per_level = scaled
    negatives = max(count_anchors(detector, boxes.input_wh_px) - positives - ignored, 0)
    negative_loss, positive_loss = -log(1 - _PRIOR) * negatives, -log(_PRIOR) * positives
    focal_negative = (1 - _ALPHA) * _PRIOR**_GAMMA * negative_loss
    focal_positive = _ALPHA * (1 - _PRIOR) ** _GAMMA * positive_loss
    return Matching(
        boxes=box_count,
        positives_per_box=sum(per_level) / len(boxes),
        positives_per_level=per_level,
        forced_only=forced_only,
        no_positive=no_positive,
        collisions=collisions,
        ignored=ignored,
        negatives_per_positive=negatives / positives if positives else None,
        negative_share_cross_entropy=negative_loss / ((negative_loss + positive_loss) or 1),
        negative_share_focal=focal_negative / ((focal_negative + focal_positive) or 1),
        nms_iou=nms_iou,
        nms_removed=nms_removed / len(boxes),
    )


def _select_batches(boxes: Boxes, detector: Detector, max_cost: int) -> list[Boxes]:
    """Batches of whole inputs: all of them or, past the bounds, a sample chosen by content."""
    sample = boxes[boxes.sample_inputs(max_cost)]
    cost = detector.matcher.estimate_cost(sample, detector)
    input_cost = np.bincount(sample.input_index, cost)[sample.input_index]
    kept_fraction = np.minimum(_MAX_INPUT_COST / input_cost, 2 * max_cost / cost.sum())
    is_kept = sample.compute_hashes() / 2.0**64 <= kept_fraction
    is_kept[sample.draw_sample(1)] = True
    sample, batch_index = sample[np.flatnonzero(is_kept)], np.cumsum(cost[is_kept]) // _BATCH_COST
    first_boxes = np.flatnonzero(np.diff(batch_index, prepend=-1))
    starts = np.searchsorted(sample.input_index, sample.input_index[first_boxes]).tolist()
    return [sample[start:stop] for start, stop in pairwise([*dict.fromkeys(starts), len(sample)])]


def _count_matches(boxes: Boxes, *, detector: Detector, nms_iou: float) -> Ints:
    matches = detector.matcher.assign_anchors(boxes, build_box_grid(detector, boxes))
    with_positive = np.count_nonzero(np.bincount(matches.box))
    with_unforced = np.count_nonzero(np.bincount(matches.box[~matches.forced]))
    keys = compute_anchor_keys(boxes.input_index[matches.box], matches.anchor)  # already sorted
    return np.array(
        [
            np.count_nonzero(np.diff(keys, prepend=-1)),
            with_positive - with_unforced,
            len(boxes) - with_positive,
            matches.collisions,
            len(matches.ignored),
            _count_suppressed(boxes, nms_iou),
            *np.bincount(matches.level, minlength=len(detector.strides)),
        ]
    )


def _count_suppressed(boxes: Boxes, nms_iou: float) -> int:
    """The boxes that per-class NMS removes from perfect predictions, taken from left to right."""
    xyxy_px, keys = boxes.xyxy_px, compute_anchor_keys(boxes.input_index, boxes.class_index)
    left = xyxy_px[:, 0] + np.unique(keys, return_inverse=True)[1] * GROUP_OFFSET_PX
    order = np.lexsort((*xyxy_px.T[1:], left))
    left, xyxy_px = left[order], take_rows(xyxy_px, order)
    # IoU is at most the fraction of the first box's width that the second covers.
    max_left = left + (1 - nms_iou) * (xyxy_px[:, 2] - xyxy_px[:, 0])
    counts = np.searchsorted(left, max_left, side="right") - np.arange(len(left)) - 1
    is_removed = np.zeros(len(left), dtype=bool)
    for batch in split_into_batches(counts):
        remaining = batch[~is_removed[batch]]
        outer, inner = expand_counts(counts[remaining])
        first, second = remaining[outer], remaining[outer] + 1 + inner
        overlaps = compute_box_iou(take_rows(xyxy_px, first), take_rows(xyxy_px, second)) > nms_iou
        for kept, suppressed in zip(
            first[overlaps].tolist(), second[overlaps].tolist(), strict=True
        ):
            if not is_removed[kept]:
                is_removed[suppressed] = True
    return int(is_removed.sum())
