"""What a matcher must provide, and how an anchor that several boxes claim is resolved."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints, Names, Pair
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import AnchorShapes
from anchorfit.detectors.box_ops import compute_shape_iou, compute_side_ratio
from anchorfit.detectors.boxes import Boxes
from anchorfit.detectors.grid import AnchorGrid, build_box_grid, build_grid


@dataclass(frozen=True)
class Scores:
    """How well one set of anchors serves each of N boxes, without competition between boxes."""

    matched: Bools  # The matcher gives it a positive without forcing one.
    learnable: Bools  # It is matched, or has a forced match that is close enough to train.
    similarity: Floats  # the matcher's own measure of its best anchor
    level: Ints  # the level of its best anchor
    # The next three are None for a detector without anchors.
    side_ratio: Floats | None  # AutoAnchor's metric for its best anchor
    ratio_matches: Ints | None  # the number of anchors within `anchor_t`
    iou: Floats | None  # the best IoU: with aligned centres for YOLO, on the grid otherwise
    level_matches: Bools | None = None  # (L, N), if each level trains on all that it matches
    augmented: Floats | None = None  # the fraction of scale augmentation's draws that train it


@dataclass(frozen=True)
class Matches:
    """P positive pairs of a box and an anchor. Anchors are indexed within their input."""

    box: Ints  # (P,)
    anchor: Ints  # (P,)
    level: Ints  # (P,)
    forced: Bools  # (P,) positive only because it is some box's best anchor
    ignored: Ints  # anchors that are neither positive nor negative
    collisions: int  # anchors that more than one box claims


@dataclass(frozen=True)
class Candidates:
    """P pairs of a box and an anchor on its input."""

    box: Ints
    anchor: Ints
    level: Ints
    priority: Floats  # float32, not negative; an anchor goes to its pair of highest priority

    @classmethod
    def from_cells(
        cls, grid: AnchorGrid, shape: int, box: Ints, cell: Ints, priority: Floats | None = None
    ) -> Self:
        """Candidates on one shape, in (2, P) cells."""
        level = np.full(len(box), grid.shapes.level[shape], dtype=np.int16)
        priority = np.ones(len(box), dtype=np.float32) if priority is None else priority
        return cls(box, grid.compute_indices(shape, cell, box), level, priority)

    @classmethod
    def from_parts(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def compute_anchor_keys(input_index: Ints, anchor: Ints) -> Ints:
    """One integer for each anchor of each input."""
    return np.asarray((input_index.astype(np.int64) << 36) + anchor)


class AnchorGroups:
    """Candidates sorted into G groups, one for each anchor that is claimed."""

    def __init__(self, candidates: Candidates, boxes: Boxes) -> None:
        keys = compute_anchor_keys(boxes.input_index[candidates.box], candidates.anchor)
        order = np.argsort(keys)
        self.pairs = Candidates(*(column[order] for column in vars(candidates).values()))
        self.starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        self.anchor, self.level = self.pairs.anchor[self.starts], self.pairs.level[self.starts]

    def find_max(self, values: Ints) -> Ints:
        """The largest of each group's values: (P,) -> (G,)."""
        return np.maximum.reduceat(values, self.starts)

    def find_winners(self) -> tuple[Ints, Floats]:
        """Each group's box of highest priority, and that priority. The first box wins a tie."""
        # Floats that are not negative sort as their bit patterns do.
        bits = self.pairs.priority.view(np.int32).astype(np.int64)
        best = self.find_max((bits << 32) + (2**32 - 1 - self.pairs.box))
        return 2**32 - 1 - (best & (2**32 - 1)), (best >> 32).astype(np.int32).view(np.float32)

    def count_collisions(self, counted: Bools | bool = True) -> int:
        """The anchors that more than one box claims, among the pairs that are `counted`."""
        last = self.find_max(np.where(counted, self.pairs.box, -1))
        first = -self.find_max(np.where(counted, -self.pairs.box, -(2**62)))
        return int(np.count_nonzero(last > first))


@dataclass(frozen=True)
class Matcher(ABC):
    """Which anchors train on a box. The defaults suit a matcher that uses anchor positions."""

    settings: ClassVar[Names] = ()  # the fields that a config may set
    reported_metrics: ClassVar[Names] = ("mean_iou",)  # beside the recalls

    anchor_t: float = 4.0  # the side ratio that AutoAnchor's figures allow

    @property
    def match_criterion(self) -> str:
        return "a positive"

    @property
    def learnable_criterion(self) -> str:
        return self.match_criterion

    @abstractmethod
    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        """The anchors that each box would take without competition; `grid` has an entry a box."""

    def assign_anchors(self, boxes: Boxes, grid: AnchorGrid) -> Matches:
        """Match the boxes of whole inputs. An anchor serves one box."""
        groups = AnchorGroups(self.find_candidates(boxes, grid), boxes)
        box, forced = groups.find_winners()[0], np.zeros(len(groups.anchor), dtype=bool)
        return Matches(box, groups.anchor, groups.level, forced, box[:0], groups.count_collisions())

    def estimate_cost(self, boxes: Boxes, detector: Detector) -> Floats:
        """(N,) the memory that `assign_anchors` needs for each box, in typical boxes."""
        return np.ones(len(boxes))

    def locate_anchors(
        self, box: Boxes, detector: Detector, point_px: Pair | None
    ) -> tuple[AnchorGrid, list[Ints]]:
        """A grid for one box, and each level's cell at `point_px` or nearest to the box."""
        grid = build_grid(detector, box.input_wh_px, point_px)
        point = box.cxcy_px.T if point_px is None else np.c_[list(point_px)]
        return grid, [grid.find_nearest_cell(level, point) for level in range(len(grid.per_cell))]

    def match_shapes(self, anchor_wh_px: Floats, wh_px: Floats, cell_px: int) -> Bools:
        """Which of (N, 2) shapes would be learnable at an ideal position."""
        # A cell's centre must lie inside the box, which a side of one cell ensures.
        return wh_px.min(axis=1) > cell_px

    def compute_similarity(self, anchor_wh_px: Floats, wh_px: Floats) -> Floats:
        """The similarity of (..., 2) anchors and (N, 2) shapes, from 0 to 1: (..., N)."""
        return compute_shape_iou(anchor_wh_px, wh_px)

    def find_unmasked(self, wh_px: Floats, shapes: AnchorShapes) -> Bools:
        """Which of (N, 2) shapes go only to an anchor that no level has."""
        return np.zeros(len(wh_px), dtype=bool)

    def score_boxes(self, boxes: Boxes, detector: Detector) -> Scores:
        grid = build_box_grid(detector, boxes)
        distance_px = grid.compute_distances(boxes)
        ious = grid.compute_best_ious(boxes, distance_px)
        best_iou, level = grid.shapes.find_best_level(ious)
        side_ratios = compute_side_ratio(grid.shapes.columns, boxes.wh_px)
        matched, learnable = self._classify_boxes(boxes, detector, grid, ious, distance_px)
        ratio_scores = self._reduce_side_ratios(side_ratios)
        return Scores(matched, learnable, best_iou, level, *ratio_scores, best_iou)

    def _classify_boxes(
        self, boxes: Boxes, detector: Detector, grid: AnchorGrid, ious: Floats, distance_px: Floats
    ) -> tuple[Bools, Bools]:
        """`matched` and `learnable`, from each shape's best IoU (K, N) and distances (L, 2, N)."""
        matched = np.bincount(self.find_candidates(boxes, grid).box, minlength=len(boxes)) > 0
        return matched, matched

    def _reduce_side_ratios(self, side_ratios: Floats) -> tuple[Floats, Ints]:
        within = side_ratios > np.float32(1 / self.anchor_t)
        return side_ratios.max(axis=0), within.view(np.uint8).sum(axis=0, dtype=np.uint16)
