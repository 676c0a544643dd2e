"""YOLO's matchers: a box's shape selects the anchors, and its centre selects the cells."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints, Names, Pair, Row
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import AnchorShapes
from anchorfit.detectors.box_ops import compute_shape_iou, compute_side_ratio, take_rows
from anchorfit.detectors.boxes import Boxes
from anchorfit.detectors.grid import AnchorGrid, build_grid
from anchorfit.detectors.matcher import (
    AnchorGroups,
    Candidates,
    Matcher,
    Matches,
    Scores,
)
from anchorfit.errors import OptionError


@dataclass(frozen=True)
class ShapeMatcher(Matcher):
    """What both matchers share. A box is matched if an anchor is within `anchor_t` of it."""

    settings: ClassVar[Names] = ("anchor_t",)
    max_scale: ClassVar[float] = float("inf")  # the largest side that decodes, in anchor sides

    def __post_init__(self) -> None:
        if not 1 < self.anchor_t <= 1000:
            raise OptionError(
                f"anchor-t is {self.anchor_t:g}, but must be above 1 and at most 1000; "
                "YOLOv5 uses 4."
            )

    @property
    def match_criterion(self) -> str:
        criterion = f"an anchor within {self.anchor_t:g}x in width and height"
        if self.anchor_t > self.max_scale:
            return f"{criterion}, and at most {self.max_scale:g}x smaller"
        return criterion

    def assign_anchors(self, boxes: Boxes, grid: AnchorGrid) -> Matches:
        """Every candidate is a positive: several boxes may share an anchor."""
        groups = AnchorGroups(self.find_candidates(boxes, grid), boxes)
        box, anchor, level, _ = vars(groups.pairs).values()
        forced = np.zeros(len(box), dtype=bool)
        return Matches(box, anchor, level, forced, box[:0], groups.count_collisions())

    def locate_anchors(
        self, box: Boxes, detector: Detector, point_px: Pair | None
    ) -> tuple[AnchorGrid, list[Ints]]:
        grid = build_grid(detector, box.input_wh_px)
        point = box.cxcy_px.T if point_px is None else np.c_[list(point_px)]
        return grid, [grid.find_containing_cell(i, point) for i in range(len(grid.per_cell))]

    def compute_match_ratio(
        self, anchor_wh_px: Floats, wh_px: Floats, side_ratios: Floats | None = None
    ) -> Floats:
        """(..., N) values that exceed 1 / `anchor_t` where an anchor matches and can decode."""
        if side_ratios is None:
            side_ratios = compute_side_ratio(anchor_wh_px, wh_px)
        if self.anchor_t <= self.max_scale:
            return side_ratios
        headroom = np.minimum(*(anchor_wh_px[..., i, None] / wh_px[:, i] for i in (0, 1)))
        return np.minimum(side_ratios, headroom * (self.max_scale / self.anchor_t))

    def compute_search_terms(self, anchor_wh_px: Floats, wh_px: Floats) -> tuple[Floats, Floats]:
        """`compute_similarity` and `compute_match_ratio` together."""
        similarity = self.compute_similarity(anchor_wh_px, wh_px)
        return similarity, self.compute_match_ratio(anchor_wh_px, wh_px)

    def match_shapes(self, anchor_wh_px: Floats, wh_px: Floats, cell_px: int) -> Bools:
        best_ratio = self.compute_match_ratio(anchor_wh_px, wh_px).max(axis=0)
        return best_ratio > np.float32(1 / self.anchor_t)

    def compute_recall_weight(self, wh_px: Floats, counts: Floats) -> float:
        """The similarity that a search trades for a unit of recall, on (B, 2) weighted shapes."""
        return 0

    def compute_objective(self, similarity: Floats, matched: Floats, weight: Floats) -> Floats:
        """What a search maximises for each box. `matched` may be fractional, to have a slope."""
        return matched * weight + similarity

    def _compute_augmented(self, wh_px: Floats, detector: Detector, best_ratio: Floats) -> Floats:
        """The fraction of the scale range at which each box is kept and matched, exactly."""
        min_scale, max_scale = detector.scale_range or (1, 1)
        anchors, max_growth = detector.shapes.columns, min(self.anchor_t, self.max_scale)
        min_kept = np.maximum(detector.box_filter.min_side_px / np.minimum(*wh_px.T), min_scale)
        # Most boxes are so close to their best anchor that no scale in the range loses them.
        margin = min(max_growth * min_scale, max_growth / max_scale)
        uncertain = np.flatnonzero((best_ratio * margin <= 1) | (min_kept > min_scale))
        width, height = take_rows(wh_px, uncertain).T
        x_scale, y_scale = anchors[:, :1] / width, anchors[:, 1:] / height
        # Each anchor matches over one interval of scales: (K, n) starts and ends.
        low = (np.maximum(x_scale, y_scale) / self.anchor_t).clip(min_kept[uncertain], max_scale)
        high = (np.minimum(x_scale, y_scale) * max_growth).clip(low, max_scale)
        # Sorting starts and ends separately keeps the union, and leaves no nested interval.
        low, high = np.sort(low.T.copy()).T, np.sort(high.T.copy()).T
        low[1:] = np.maximum(low[1:], high[:-1])
        fraction = np.ones(len(wh_px), dtype=np.float32)
        fraction[uncertain] = (high - low).sum(axis=0) / (max_scale - min_scale)
        return fraction


@dataclass(frozen=True)
class RatioMatcher(ShapeMatcher):
    """YOLOv5 and YOLOv7: every anchor within `anchor_t` of the box, in up to three cells."""

    max_scale = 4.0  # The head predicts (2 * sigmoid) ** 2, whatever `anchor_t` is.
    reported_metrics = ("anchors_per_box", "fitness")

    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        """As YOLOv5 7.0's `build_targets`, which repeats the cell of a centre on a border."""
        matches = compute_side_ratio(grid.shapes.columns, boxes.wh_px) > 1 / self.anchor_t
        cells = [_find_neighbor_cells(boxes, grid, level) for level in range(len(grid.per_cell))]
        parts = []
        for shape, level in enumerate(grid.shapes.level):
            box, cell = cells[level]
            kept = np.flatnonzero(matches[shape][box])
            parts.append(Candidates.from_cells(grid, shape, box[kept], cell.take(kept, axis=1)))
        return Candidates.from_parts(parts)

    def compute_similarity(self, anchor_wh_px: Floats, wh_px: Floats) -> Floats:
        return compute_side_ratio(anchor_wh_px, wh_px)

    def compute_search_terms(self, anchor_wh_px: Floats, wh_px: Floats) -> tuple[Floats, Floats]:
        side_ratios = compute_side_ratio(anchor_wh_px, wh_px)
        return side_ratios, self.compute_match_ratio(anchor_wh_px, wh_px, side_ratios)

    def compute_recall_weight(self, wh_px: Floats, counts: Floats) -> float:
        # A small set's outliers will not recur in new images; a large set's are a real tail.
        return float(1 + counts.sum() / (counts.sum() + 200_000))

    def compute_objective(self, similarity: Floats, matched: Floats, weight: Floats) -> Floats:
        """AutoAnchor's fitness, which counts matched boxes only, plus weighted recall."""
        return (similarity + weight) * matched

    def score_boxes(self, boxes: Boxes, detector: Detector) -> Scores:
        shapes, wh_px = detector.shapes, boxes.wh_px
        side_ratios, match_ratios = self.compute_search_terms(shapes.columns, wh_px)
        matches = match_ratios > np.float32(1 / self.anchor_t)
        levels = range(len(detector.strides))
        level_matches = np.array([matches[shapes.level == level].any(axis=0) for level in levels])
        matched, (best, level) = level_matches.any(axis=0), shapes.find_best_level(side_ratios)
        return Scores(
            matched,
            matched,
            best,
            level,
            *self._reduce_side_ratios(side_ratios),
            iou=compute_shape_iou(shapes.columns, wh_px).max(axis=0),
            level_matches=level_matches,
            augmented=detector.scale_range and self._compute_augmented(wh_px, detector, best),
        )


@dataclass(frozen=True)
class BestShapeMatcher(ShapeMatcher):
    """Darknet: the anchor of the best shape IoU, in the centre cell of each head that has it.

    Darknet has no limit on side ratios, so the gate borrows AutoAnchor's.
    """

    settings = ("anchor_t", "iou_thresh")

    iou_thresh: Row = (1.0,)  # Anchors over it train too; one value, or one a level.

    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        selected, parts = self._select_shapes(boxes.wh_px, grid.shapes), []
        for shape, level in enumerate(grid.shapes.level):
            box = np.flatnonzero(selected[shape])
            cell = grid.find_containing_cell(level, boxes.cxcy_px.T)
            parts.append(Candidates.from_cells(grid, shape, box, cell.take(box, axis=1)))
        return Candidates.from_parts(parts)

    def find_unmasked(self, wh_px: Floats, shapes: AnchorShapes) -> Bools:
        if _is_fully_masked(shapes):
            return super().find_unmasked(wh_px, shapes)
        return ~self._select_shapes(wh_px, shapes).any(axis=0)

    def score_boxes(self, boxes: Boxes, detector: Detector) -> Scores:
        shapes, wh_px = detector.shapes, boxes.wh_px
        iou, level = shapes.find_best_level(compute_shape_iou(shapes.columns, wh_px))
        best_ratio, count = self._reduce_side_ratios(compute_side_ratio(shapes.columns, wh_px))
        matched = (count > 0) & ~self.find_unmasked(wh_px, shapes)
        scores = Scores(matched, matched, iou, level, best_ratio, count, iou)
        if not detector.scale_range:
            return scores
        if _is_fully_masked(shapes):
            return replace(scores, augmented=self._compute_augmented(wh_px, detector, best_ratio))
        # The best anchor changes with the scale, which has no closed form: use the midpoint rule.
        draws = [
            self.match_shapes(shapes.columns, scaled, 0) & ~self.find_unmasked(scaled, shapes)
            for scaled in (wh_px * s for s in np.linspace(*detector.scale_range, 17)[1::2].tolist())
        ]
        return replace(scores, augmented=np.mean(draws, axis=0))

    def _select_shapes(self, wh_px: Floats, shapes: AnchorShapes) -> Bools:
        """Which shapes train on each box: (N, 2) -> (K, N).

        The best shape is chosen among all listed anchors, so a box may get one that is in no mask.
        """
        iou = compute_shape_iou(shapes.listed_wh_px, wh_px)
        is_best = np.empty(iou.shape, dtype=bool)
        for run in shapes.lists:
            is_best[run] = np.c_[: len(iou[run])] == iou[run].argmax(axis=0)
        threshold = np.take(self.iou_thresh, shapes.level, mode="clip")[:, None]
        return is_best[shapes.listed_index] | (iou[shapes.listed_index] > threshold)


def _is_fully_masked(shapes: AnchorShapes) -> bool:
    return len(set(shapes.listed_index.tolist())) == len(shapes.listed_wh_px)


def _find_neighbor_cells(boxes: Boxes, grid: AnchorGrid, level: int) -> tuple[Ints, Ints]:
    """Each box's own cell and, along each axis, the nearer neighbour: boxes (P,), cells (2, P)."""
    map_size = grid.map_size[level]
    point = (boxes.cxcy_px.T / grid.step_px[level]).astype(np.float32)
    indices, points = [np.arange(len(boxes))], [point]
    for shift, from_edge in ((-0.5, point), (0.5, map_size.astype(np.float32) - point)):
        for axis, is_near in enumerate((from_edge - np.floor(from_edge) < 0.5) & (from_edge > 1)):
            indices.append(np.flatnonzero(is_near))
            points.append(point.take(indices[-1], axis=1))
            points[-1][axis] += shift
    box = np.concatenate(indices)
    return box, np.hstack(points).astype(np.int64).clip(0, map_size.take(box, axis=1) - 1)
