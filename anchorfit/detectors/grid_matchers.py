"""Matchers that use anchor positions: IoU thresholds, ATSS and FCOS."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints, Pair
from anchorfit.detectors import Detector
from anchorfit.detectors.box_ops import (
    compute_box_iou,
    compute_shape_iou,
    find_overlapping_pairs,
    take_rows,
)
from anchorfit.detectors.boxes import Boxes
from anchorfit.detectors.grid import AnchorGrid, build_box_grid
from anchorfit.detectors.matcher import AnchorGroups, Candidates, Matcher, Matches, Scores
from anchorfit.errors import ConfigError

# A forced match is a positive, but under this IoU it trains badly. docs/training.md has the runs.
_MIN_FORCED_IOU = 0.2
_RAMP_IOU = 0.03  # A search counts recall on a ramp this wide, so that small steps have a slope.
_TOLERANCE = 1e-3  # Windows of cells are computed in closed form, then widened for rounding error.
_PAIRS_PER_TYPICAL_BOX = 500
_ATSS_TOP_K, _ATSS_MARGIN_PX = 9, 0.01
_FCOS_RADIUS, _FCOS_MIN_DISTANCE, _FCOS_MAX_DISTANCE = 1.5, 4.0, 8.0  # in strides


@dataclass(frozen=True)
class IouMatcher(Matcher):
    """IoU thresholds, with each box's best anchors forced positive: RPN, RetinaNet and SSD."""

    settings = ("iou_thresholds",)

    iou_thresholds: Pair = (0.4, 0.5)  # negative under the first, positive from the second
    # ties: every anchor that ties a box's best IoU is positive, for the box that it overlaps most.
    # ties-to-box: each goes to the forcing box. first-to-box: only the first of them does.
    forcing: Literal["ties", "ties-to-box", "first-to-box"] = "ties"
    min_forced_iou: float = 0.0  # MMDetection's `min_pos_iou`; above 1, nothing is forced
    first_box_wins: bool = False  # Of boxes that force one anchor, the first has it, not the last.

    def __post_init__(self) -> None:
        if not 0 < self.iou_thresholds[0] <= self.iou_thresholds[1] <= 1:
            raise ConfigError(
                "iou_thresholds must satisfy 0 < negative <= positive <= 1; "
                f"got {self.iou_thresholds}."
            )

    @property
    def min_learnable_iou(self) -> float:
        return min(max(_MIN_FORCED_IOU, self.min_forced_iou), self.iou_thresholds[1])

    @property
    def match_criterion(self) -> str:
        return f"an anchor at IoU >= {self.iou_thresholds[1]:g}"

    @property
    def learnable_criterion(self) -> str:
        if self.min_learnable_iou == self.iou_thresholds[1]:
            return self.match_criterion
        return f"a positive, forced or not, at IoU >= {self.min_learnable_iou:g}"

    def match_shapes(self, anchor_wh_px: Floats, wh_px: Floats, cell_px: int) -> Bools:
        best_iou = compute_shape_iou(anchor_wh_px, wh_px).max(axis=0)
        return best_iou >= self.min_learnable_iou

    def classify_ious(self, best_iou: Floats) -> tuple[Floats, Bools]:
        """From each box's best IoU: a smoothed `matched` for a search, and `learnable`."""
        ramp = (best_iou - self.iou_thresholds[1]) / _RAMP_IOU + 0.5
        return ramp.clip(0, 1), best_iou >= self.min_learnable_iou

    def _classify_boxes(
        self, boxes: Boxes, detector: Detector, grid: AnchorGrid, ious: Floats, distance_px: Floats
    ) -> tuple[Bools, Bools]:
        best_iou = ious.max(axis=0)
        return best_iou >= self.iou_thresholds[1], best_iou >= self.min_learnable_iou

    def estimate_cost(self, boxes: Boxes, detector: Detector) -> Floats:
        """A box much larger than every anchor ties with all the anchors that lie inside it."""
        largest_px = np.sqrt(detector.shapes.wh_px.prod(axis=1).max())
        columns, rows = np.maximum(boxes.wh_px.T - largest_px, 0) / detector.strides[-1]
        inside_count = columns * rows * detector.anchors.per_cell[-1]
        return np.asarray(np.maximum(inside_count / _PAIRS_PER_TYPICAL_BOX, 1))

    def assign_anchors(self, boxes: Boxes, grid: AnchorGrid) -> Matches:
        low, high = self.iou_thresholds
        groups = AnchorGroups(self.find_candidates(boxes, grid), boxes)
        pairs, (box, iou) = groups.pairs, groups.find_winners()
        best_iou = np.zeros(len(boxes), dtype=np.float32)
        np.maximum.at(best_iou, pairs.box, pairs.priority)
        forces = (pairs.priority == best_iou[pairs.box]) & (pairs.priority >= self.min_forced_iou)
        if self.forcing == "first-to-box":
            ties = np.flatnonzero(forces)
            forces = np.zeros_like(forces)
            forces[ties[np.unique(pairs.box[ties], return_index=True)[1]]] = True
        rank = len(boxes) - 1 - pairs.box if self.first_box_wins else pairs.box
        forcing_rank = groups.find_max(np.where(forces, rank, -1))
        is_forced, is_over = forcing_rank >= 0, iou >= high
        if self.forcing == "ties":
            weak = np.flatnonzero(is_forced & (iou < low))
            box[weak] = _find_max_iou_boxes(boxes, grid, box[weak], groups.anchor[weak])
        else:
            over_rank = groups.find_max(np.where(forces & (pairs.priority >= high), rank, -1))
            is_over = np.where(is_forced, over_rank == forcing_rank, is_over)
            forcing_box = len(boxes) - 1 - forcing_rank if self.first_box_wins else forcing_rank
            box = np.where(is_forced, forcing_box, box)
        positive = is_forced | is_over
        return Matches(
            box[positive],
            groups.anchor[positive],
            groups.level[positive],
            forced=~is_over[positive],
            ignored=groups.anchor[~positive & (iou >= low)],
            collisions=groups.count_collisions(forces | (pairs.priority >= high)),
        )

    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        """Every pair whose IoU reaches the lower threshold or its box's best, and a few more."""
        xyxy_px = boxes.xyxy_px
        box_wh_px = (xyxy_px[:, 2:] - xyxy_px[:, :2]).astype(np.float64)
        peak_iou = grid.compute_best_ious(boxes, grid.compute_distances(boxes))
        # Float32 corners change the sides of a tiny box by a large fraction of their length.
        tolerance = np.minimum(_TOLERANCE + _TOLERANCE / boxes.wh_px.min(axis=1), 0.5)
        min_iou = np.minimum(peak_iou.max(axis=0), self.iou_thresholds[0]) * (1 - tolerance)
        parts = []
        for shape, level in enumerate(grid.shapes.level):
            selected = np.flatnonzero((peak_iou[shape] >= min_iou) & (min_iou > 0))
            wh, anchor_wh = take_rows(box_wh_px, selected).T, grid.shapes.wh_px[shape, :, None]
            min_area = (wh.prod(axis=0) + anchor_wh.prod()) / (1 + 1 / min_iou[selected])
            # The overlap along one axis is at least that area over the other's largest overlap.
            min_overlap = min_area / np.maximum(np.minimum(wh, anchor_wh)[::-1], 1e-9)
            radius = (wh + anchor_wh) / 2 - min_overlap + _TOLERANCE
            center = take_rows(boxes.cxcy_px, selected).T
            box, cell = grid.find_cells_within(level, selected, center, radius)
            iou = compute_box_iou(take_rows(xyxy_px, box), grid.compute_corners(shape, cell, box))
            kept = np.flatnonzero(iou >= min_iou[box])
            cell = cell.take(kept, axis=1)
            parts.append(Candidates.from_cells(grid, shape, box[kept], cell, iou[kept]))
        return Candidates.from_parts(parts)


def _find_max_iou_boxes(boxes: Boxes, grid: AnchorGrid, claiming_box: Ints, anchor: Ints) -> Ints:
    """The box that each anchor overlaps most, among all on the claiming box's input.

    In torchvision and Detectron2 a forced anchor keeps its own best box. If all its IoUs are low,
    that may be a box of which it is no candidate.
    """
    anchor_xyxy, box_xyxy = grid.look_up_corners(anchor, claiming_box), boxes.xyxy_px
    claimed_iou, best_box = (
        compute_box_iou(box_xyxy[claiming_box], anchor_xyxy),
        claiming_box.copy(),
    )
    inputs = boxes.input_index
    for index, box in find_overlapping_pairs(anchor_xyxy, inputs[claiming_box], box_xyxy, inputs):
        iou = compute_box_iou(take_rows(box_xyxy, box), take_rows(anchor_xyxy, index))
        pairs = np.flatnonzero(iou >= claimed_iou[index])
        pairs = pairs[np.lexsort((box[pairs], -iou[pairs], index[pairs]))]
        pairs = pairs[np.diff(index[pairs], prepend=-1) > 0]
        best_box[index[pairs]] = box[pairs]
    return best_box


@dataclass(frozen=True)
class AtssMatcher(Matcher):
    """Adaptive training sample selection (Zhang et al., 2020), as in MMDetection 3.3.

    There is one shape per level, so a shape's index is its level's.
    """

    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        xyxy_px, levels = boxes.xyxy_px, range(len(grid.per_cell))
        cells = [_find_top_k_cells(boxes, grid, level) for level in levels]
        box = np.tile(np.arange(len(boxes)), _ATSS_TOP_K)
        anchors = np.array([grid.compute_corners(level, cells[level], box).T for level in levels])
        # (L, k, N, 4), with each coordinate contiguous.
        anchors = np.moveaxis(anchors.reshape(len(levels), 4, _ATSS_TOP_K, len(boxes)), 1, -1)
        iou = compute_box_iou(xyxy_px, anchors)
        exists = np.arange(_ATSS_TOP_K)[:, None] < grid.map_size.prod(axis=1)[:, None]
        count = exists.sum(axis=(0, 1))
        mean = (iou * exists).sum(axis=(0, 1), dtype=np.float64) / count
        variance = ((iou - mean) ** 2 * exists).sum(axis=(0, 1)) / np.maximum(count - 1, 1)
        positive = exists & (iou >= (mean + np.sqrt(variance)).astype(np.float32))
        for axis in (0, 1):
            center = (anchors[..., axis] + anchors[..., axis + 2]) / 2
            margin = np.minimum(center - xyxy_px[:, axis], xyxy_px[:, axis + 2] - center)
            positive &= margin > _ATSS_MARGIN_PX
        parts = []
        for level in levels:
            kept = np.flatnonzero(positive[level])
            cell, priority = cells[level].take(kept, axis=1), iou[level].ravel()[kept]
            parts.append(Candidates.from_cells(grid, level, box[kept], cell, priority))
        return Candidates.from_parts(parts)

    def _classify_boxes(
        self, boxes: Boxes, detector: Detector, grid: AnchorGrid, ious: Floats, distance_px: Floats
    ) -> tuple[Bools, Bools]:
        """Settle most boxes by bounds, and find the candidates of the others only.

        No candidate's IoU exceeds that of its level's nearest anchor. For n candidates with mean
        square q, mean + standard deviation <= sqrt(q * (1 + n / (n - 1))), by Cauchy-Schwarz.
        """
        counts = np.minimum(grid.map_size[:, 0] * grid.map_size[:, 1], _ATSS_TOP_K)
        total = counts.sum(axis=0)
        mean_square = (counts * ious**2).sum(axis=0) / total
        max_threshold = np.sqrt(mean_square * (1 + total / np.maximum(total - 1, 1))) * 1.001
        margin = (boxes.wh_px.T / 2 - distance_px).min(axis=1)
        matched = ((margin > 2 * _ATSS_MARGIN_PX) & (ious > max_threshold)).any(axis=0)
        uncertain = np.flatnonzero(~matched & (margin > 0).any(axis=0))
        if len(uncertain):
            found = self.find_candidates(
                boxes[uncertain], build_box_grid(detector, boxes[uncertain])
            )
            matched[uncertain[found.box]] = True
        return matched, matched


def _find_top_k_cells(boxes: Boxes, grid: AnchorGrid, level: int) -> Ints:
    """The cells nearest each box's centre, nearest first, ties in anchor order: (2, k * N)."""
    map_size, center = grid.map_size[level], boxes.cxcy_px.T
    # The nine nearest lie in a window of 5 x 5, unless the map is only one or two cells across.
    side = 5 if map_size.min() >= 3 else _ATSS_TOP_K
    corner = grid.find_nearest_cell(level, center) - side // 2
    corner = np.clip(corner, 0, np.maximum(map_size - side, 0))
    window = corner + np.arange(side)[:, None, None]  # (side, 2, N)
    gap = np.where(window < map_size, grid.compute_centers(level, window) - center, np.inf) ** 2
    gap = gap.astype(np.float32)
    squared = (gap[:, None, 1] + gap[None, :, 0]).reshape(side * side, -1)
    # Floats that are not negative sort as their bit patterns do; the low bits carry the index.
    keys = (squared.view(np.int32).astype(np.int64) << 16) + np.arange(side * side)[:, None]
    index = np.sort(keys.T.copy(), axis=1)[:, :_ATSS_TOP_K].T & 0xFFFF
    row = index // side
    return np.array([corner[0] + index - row * side, corner[1] + row]).reshape(2, -1)


@dataclass(frozen=True)
class FcosMatcher(Matcher):
    """FCOS (Tian et al., 2019), as in torchvision: points near the centre, on a level by size."""

    def find_candidates(self, boxes: Boxes, grid: AnchorGrid) -> Candidates:
        """A level's one shape is a square of its nominal stride, the unit of length."""
        xyxy_px = boxes.xyxy_px
        # The smallest box wins a point. torchvision ranks by 1e8 - area in float32, so areas within
        # 8 px² of each other tie.
        priority = np.maximum(np.float32(1e8) - (xyxy_px.T[2:] - xyxy_px.T[:2]).prod(axis=0), 0)
        half_long, parts = boxes.wh_px.T.max(axis=0) / 2, []
        for level, unit in enumerate(grid.shapes.wh_px[:, 0].tolist()):
            radius = _FCOS_RADIUS * unit
            lower = _FCOS_MIN_DISTANCE * unit if level > 0 else 0
            upper = _FCOS_MAX_DISTANCE * unit if level < len(grid.per_cell) - 1 else np.inf
            selected = np.flatnonzero((half_long + radius + 1 > lower) & (half_long - 1 < upper))
            center, window = take_rows(boxes.cxcy_px, selected).T, np.array(radius + 0.01)
            box, cell = grid.find_cells_within(level, selected, center, window)
            point = grid.compute_centers(level, cell, box).astype(np.float32)
            low, high = np.split(take_rows(xyxy_px, box).T, 2)
            to_edges = np.concatenate([point - low, high - point])
            farthest = to_edges.max(axis=0)
            kept = np.flatnonzero(
                (np.abs(point - (low + high) / 2).max(axis=0) < radius)
                & (to_edges.min(axis=0) > 0)
                & (farthest > lower)
                & (farthest < upper)
            )
            box, cell = box[kept], cell.take(kept, axis=1)
            parts.append(Candidates.from_cells(grid, level, box, cell, priority[box]))
        return Candidates.from_parts(parts)

    def match_shapes(self, anchor_wh_px: Floats, wh_px: Floats, cell_px: int) -> Bools:
        level_cell_px = np.maximum(cell_px, wh_px.max(axis=1) / (2 * _FCOS_MIN_DISTANCE))
        return wh_px.min(axis=1) > level_cell_px

    def score_boxes(self, boxes: Boxes, detector: Detector) -> Scores:
        found = self.find_candidates(boxes, build_box_grid(detector, boxes))
        matched, level = np.zeros(len(boxes), dtype=bool), np.zeros(len(boxes), dtype=np.int16)
        matched[found.box], level[found.box] = True, found.level
        return Scores(matched, matched, matched * 1.0, level, None, None, None)
