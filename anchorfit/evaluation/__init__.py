"""Every figure for one set of anchors on one set of boxes."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints, Pair
from anchorfit.detectors import Detector
from anchorfit.detectors.box_ops import take_rows
from anchorfit.detectors.boxes import Boxes, DropReason, iter_chunks
from anchorfit.detectors.grid import count_anchors
from anchorfit.detectors.matcher import Scores
from anchorfit.evaluation.gate import GateResult, evaluate_gate
from anchorfit.io import parallel

_BAND_EDGES_PX = (4, 8, 16, 32, 96, 256)  # of the square root of a box's area
BAND_NAMES = (
    f"under {_BAND_EDGES_PX[0]} px",
    *(f"{low}-{high} px" for low, high in pairwise(_BAND_EDGES_PX)),
    f"{_BAND_EDGES_PX[-1]} px and up",
)
# A box is undersized for a level above the finest if its short side is at most this many strides.
UNDERSIZED_STRIDES = 0.25
_SATURATION_FRACTION = 0.5  # of the boxes: a level gains nothing by matching more
_UNDERSIZED_PENALTY = 0.5


class Cause(StrEnum):
    """Why a box will not train."""

    TOO_SMALL = "too small"
    TOO_LARGE = "too large"
    TOO_THIN = "too thin"
    UNMASKED = "in no mask"
    OFF_GRID = "off the grid"
    DROPPED = "dropped by the trainer's loader"


CAUSES = tuple(Cause)


@dataclass(frozen=True)
class Metrics:
    """docs/detectors.md defines each. None means that it does not apply to the detector."""

    trainable: float
    recall: float
    missed: int
    best_possible_recall: float | None
    anchors_per_box: float | None
    fitness: float | None
    mean_iou: float | None
    anchors_per_image: float
    augmented_recall: float | None
    level_use: float | None
    fitness_ceiling: float | None = None


@dataclass(frozen=True)
class Level:
    stride: int
    wh_px: list[Pair]
    boxes: int  # matched boxes whose best anchor is here
    # If each level trains on all that it matches: the fractions of the boxes that this one does.
    matched_fraction: float | None = None  # not undersized
    undersized_fraction: float | None = None


@dataclass(frozen=True)
class Misses:
    """U boxes that will not train."""

    box: Ints  # (U,)
    nearest_wh_px: Floats  # (U, 2)
    cause: Ints  # (U,) index into CAUSES


@dataclass(frozen=True)
class Evaluation:
    detector: Detector
    boxes: Boxes
    scores: Scores
    trainable: Bools  # (N,) learnable, and not dropped by the loader
    metrics: Metrics
    levels: list[Level]
    gate: GateResult
    # The number of boxes, and of those that will not train: (2, classes) and (2, bands).
    class_counts: Ints
    band_counts: Ints

    @cached_property
    def misses(self) -> Misses:
        box = np.flatnonzero(~self.trainable)
        chunks = [box[chunk] for chunk in iter_chunks(max(len(box), 1))]
        parts = [_explain_misses(self.boxes, chunk, self.detector) for chunk in chunks]
        return Misses(box, *map(np.concatenate, zip(*parts, strict=True)))


def evaluate_anchors(boxes: Boxes, detector: Detector) -> Evaluation:
    """Every figure is for all boxes, and for the anchors as they are written."""
    scores, is_kept = score_boxes(boxes, detector), boxes.drop_reason == 0
    trainable = scores.learnable & is_kept
    missed = np.flatnonzero(~trainable)
    class_counts = count_groups(boxes.class_index, missed)
    band_counts = count_groups(compute_size_bands(boxes), missed, len(BAND_NAMES))
    levels, level_use = _describe_levels(boxes, detector, scores)
    is_too_short = boxes.drop_reason == int(DropReason.TOO_SHORT)  # `augmented` accounts for these.
    within = None if scores.ratio_matches is None else scores.ratio_matches > 0
    metrics = Metrics(
        trainable=compute_fraction(trainable),
        recall=compute_fraction(scores.matched),
        missed=int(np.count_nonzero(~scores.matched)),
        best_possible_recall=None if within is None else compute_fraction(within),
        anchors_per_box=_compute_mean(scores.ratio_matches),
        fitness=_compute_mean(scores.side_ratio, within),
        mean_iou=_compute_mean(scores.iou),
        anchors_per_image=count_anchors(detector, boxes.input_wh_px) / boxes.image_count,
        augmented_recall=_compute_mean(scores.augmented, is_kept | is_too_short),
        level_use=level_use,
    )
    gate = evaluate_gate(detector.gate, *class_counts)
    return Evaluation(
        detector, boxes, scores, trainable, metrics, levels, gate, class_counts, band_counts
    )


def score_boxes(boxes: Boxes, detector: Detector) -> Scores:
    parts = parallel.map_threads(
        lambda chunk: vars(detector.matcher.score_boxes(boxes[chunk], detector)).values(),
        list(iter_chunks(len(boxes))),
    )
    columns = zip(*parts, strict=True)
    return Scores(*(None if c[0] is None else np.concatenate(c, axis=-1) for c in columns))  # type: ignore[arg-type]


def compute_size_bands(boxes: Boxes) -> Ints:
    """(N,) each box's index into BAND_NAMES."""
    area, band = boxes.area_px, np.zeros(len(boxes), dtype=np.uint8)
    for edge in _BAND_EDGES_PX:
        band += area >= edge**2
    return band


def compute_fraction(mask: Bools) -> float:
    return int(np.count_nonzero(mask)) / len(mask)


def count_groups(group: Ints, missed: Ints, min_length: int = 0) -> Ints:
    """(2, G) the size of each group, and how many of the indices `missed` are in it."""
    sizes = np.bincount(group, minlength=min_length)
    return np.array([sizes, np.bincount(group[missed], minlength=len(sizes))])


def _compute_mean(values: Floats | Ints | None, counted: Bools | None = None) -> float | None:
    """The mean over all boxes, in which those that are not `counted` are zero."""
    if values is None:
        return None
    terms = values if counted is None else values * counted
    # The last digits of a float sum depend on the order of its terms.
    return round(float(terms.mean(dtype=np.float64)), 8)


def _describe_levels(
    boxes: Boxes, detector: Detector, scores: Scores
) -> tuple[list[Level], float | None]:
    """The levels and, if each trains on all that it matches, the level utilisation."""
    shapes, short_px = detector.shapes, np.minimum(*boxes.wh_px.T)
    levels, uses = [], []
    for index, stride in enumerate(detector.strides):
        wh_px = list(map(tuple, shapes.wh_px[shapes.level == index].tolist()))
        best_count = int(np.count_nonzero(scores.matched & (scores.level == index)))
        fractions = []
        if scores.level_matches is not None:
            is_undersized = short_px <= (UNDERSIZED_STRIDES * stride if index else 0)
            fractions = matched, undersized = [
                compute_fraction(scores.level_matches[index] & selected)
                for selected in (~is_undersized, is_undersized)
            ]
            saturation = min(matched / _SATURATION_FRACTION, 1) ** 0.5
            uses.append(saturation - _UNDERSIZED_PENALTY * undersized)
        levels.append(Level(stride, wh_px, best_count, *fractions))
    return levels, sum(uses) / len(uses) if uses else None


def _explain_misses(boxes: Boxes, missed: Ints, detector: Detector) -> tuple[Floats, Ints]:
    """The nearest anchor shape (n, 2) and the cause (n,) for boxes that will not train."""
    matcher, shapes, cell_px = detector.matcher, detector.shapes, detector.strides[0]
    wh_px, listed = take_rows(boxes.wh_px, missed), shapes.listed_wh_px
    nearest = listed[matcher.compute_similarity(listed, wh_px).argmax(axis=0)]
    area = np.multiply(*wh_px.T)
    square_wh_px = np.tile(np.sqrt(area), (2, 1)).T
    conditions = {
        Cause.DROPPED: boxes.drop_reason[missed] > 0,
        Cause.UNMASKED: matcher.find_unmasked(wh_px, shapes),
        Cause.OFF_GRID: matcher.match_shapes(shapes.columns, wh_px, cell_px),
        Cause.TOO_THIN: matcher.match_shapes(shapes.columns, square_wh_px, cell_px),
        Cause.TOO_LARGE: (area > nearest.prod(axis=1)) & (not detector.grid.single_square),
    }
    codes = list(map(CAUSES.index, conditions))
    return nearest, np.select(list(conditions.values()), codes, CAUSES.index(Cause.TOO_SMALL))
