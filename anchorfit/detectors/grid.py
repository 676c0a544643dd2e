"""Anchor positions on an input, ordered by level, then row, then column, then slot in the cell."""

from dataclasses import dataclass

import numpy as np

from anchorfit.arrays import Floats, Ints, Pair
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import AnchorShapes
from anchorfit.detectors.box_ops import compute_offset_iou, expand_ranges, take_rows, to_columns
from anchorfit.detectors.boxes import Boxes

_ALL = slice(None)


@dataclass(frozen=True)
class AnchorGrid:
    """The grids of N inputs. Cells and points are (2, N): a row of x, then a row of y."""

    shapes: AnchorShapes
    per_cell: list[int]
    map_size: Ints  # (L, 2, N) in cells
    step_px: Floats  # (L, 2, N)
    origin: Floats  # (L, 2, N) the first anchor's centre, in steps
    first_index: Ints  # (L + 1, N) the index of each level's first anchor, and then the total
    unit_px: Floats  # (2, 1) the unit in which the framework computes corners

    def find_nearest_cell(self, level: int, point_px: Floats) -> Ints:
        cell = np.rint(point_px / self.step_px[level] - self.origin[level])
        return np.asarray(np.clip(cell, 0, self.map_size[level] - 1), dtype=np.int64)

    def find_containing_cell(self, level: int, point_px: Floats) -> Ints:
        # In float32, as in the trainers: 24.999999999 is in cell 25.
        cell = (point_px / self.step_px[level]).astype(np.float32).astype(np.int64)
        return np.asarray(np.clip(cell, 0, self.map_size[level] - 1))

    def find_cells_within(
        self, level: int, inputs: Ints, center_px: Floats, radius_px: Floats
    ) -> tuple[Ints, Ints]:
        """Find every cell whose centre is within a radius of (2, n) points on `inputs` (n,).

        Return an entry of `inputs` for each cell (P,), and the cells (2, P).
        """
        step, origin = self.step_px[level][:, inputs], self.origin[level][:, inputs]
        first = np.maximum(np.ceil((center_px - radius_px) / step - origin), 0).astype(np.int64)
        last = np.floor((center_px + radius_px) / step - origin).astype(np.int64)
        point, cell = expand_ranges(first, np.minimum(last, self.map_size[level][:, inputs] - 1))
        return inputs[point], cell

    def compute_centers(self, level: int, cell: Ints, inputs: Ints | slice = _ALL) -> Floats:
        """The anchor centres of (2, P) cells, which lie on `inputs` (P,)."""
        origin, step = (take_rows(x[level].T, inputs).T for x in (self.origin, self.step_px))
        return np.asarray((cell + origin) * step)

    def compute_corners(self, shape: int, cell: Ints, inputs: Ints | slice = _ALL) -> Floats:
        """(P, 4) float32 corners, rounded as in the framework so that IoUs tie as they do there."""
        center = self.compute_centers(self.shapes.level[shape], cell, inputs).astype(np.float32)
        half = (self.shapes.wh_px[shape, :, None] / self.unit_px / 2).astype(np.float32)
        center /= self.unit_px
        return np.concatenate([(center - half) * self.unit_px, (center + half) * self.unit_px]).T

    def compute_indices(self, shape: int, cell: Ints, inputs: Ints | slice = _ALL) -> Ints:
        """Each anchor's index within its input."""
        level = self.shapes.level[shape]
        cell_index = cell[1] * self.map_size[level, 0, inputs] + cell[0]
        first = self.first_index[level, inputs] + self.shapes.slot[shape]
        return np.asarray(cell_index * self.per_cell[level] + first)

    def look_up_corners(self, index: Ints, inputs: Ints) -> Floats:
        """The corners of anchors given by index: the inverse of `compute_indices`."""
        level = (index >= self.first_index[1:].take(inputs, axis=1)).sum(axis=0)
        offset = index - self.first_index[level, inputs]
        cell_index, slot = np.divmod(offset, np.take(self.per_cell, level))
        cell = np.array(np.divmod(cell_index, self.map_size[level, 0, inputs])[::-1])
        shapes = np.searchsorted(self.shapes.level, level) + slot
        xyxy_px = np.empty((4, len(index)), dtype=np.float32).T
        for shape in np.flatnonzero(np.bincount(shapes)).tolist():
            selected = shapes == shape
            xyxy_px[selected] = self.compute_corners(shape, cell[:, selected], inputs[selected])
        return xyxy_px

    def compute_distances(self, boxes: Boxes) -> Floats:
        """The distance from each box's centre to each level's nearest anchor: (L, 2, N)."""
        center = boxes.cxcy_px.T
        nearest = (
            self.compute_centers(level, self.find_nearest_cell(level, center))
            for level in range(len(self.per_cell))
        )
        return np.array([np.abs(center - point) for point in nearest], dtype=np.float32)

    def compute_best_ious(self, boxes: Boxes, distance_px: Floats) -> Floats:
        """Each shape's best IoU with each box, anywhere on the grid: (K, N)."""
        anchor_wh_px, wh_px = self.shapes.columns, to_columns(boxes.wh_px)
        return np.concatenate(
            [
                compute_offset_iou(anchor_wh_px[self.shapes.level == level], wh_px, distance)
                for level, distance in enumerate(distance_px)
            ]
        )


def build_grid(detector: Detector, input_wh_px: Ints, through_px: Pair | None = None) -> AnchorGrid:
    """The grids of (N, 2) inputs; with `through_px`, shifted so that a cell is centred there."""
    conventions, per_cell = detector.grid, detector.anchors.per_cell
    sides = input_wh_px.T.astype(np.float64)
    step = np.array(detector.strides, dtype=np.float64)[:, None, None]
    map_size = np.ceil(sides / step)
    if conventions.spacing != "stride":
        step = sides / map_size if conventions.spacing == "exact" else np.floor(sides / map_size)
    origin = conventions.center * (sides % step == 0 if conventions.centers_if_divisible else 1)
    if through_px is not None:
        origin = np.c_[list(through_px)] / step % 1
    step, origin = (np.broadcast_to(x, map_size.shape) for x in (step, origin))
    cells = map_size.astype(np.int64)
    counts = cells[:, 0] * cells[:, 1] * np.c_[per_cell]
    first_index = np.cumulative_sum(counts, axis=0, include_initial=True)
    unit = detector.resize.imgsz if conventions.normalized_corners else (1, 1)
    unit_px = np.array(unit, dtype=np.float32)[:, None]
    return AnchorGrid(detector.shapes, per_cell, cells, step, origin, first_index, unit_px)


def build_box_grid(detector: Detector, boxes: Boxes) -> AnchorGrid:
    """The grid under each box."""
    return build_grid(detector, take_rows(boxes.input_wh_px, boxes.input_index))


def count_anchors(detector: Detector, input_wh_px: Ints) -> int:
    """The total number of anchors on (M, 2) inputs."""
    map_size = np.ceil(input_wh_px.T / np.reshape(detector.strides, (-1, 1, 1)))
    return int(map_size.prod(axis=1).sum(axis=1) @ detector.anchors.per_cell)


def generate_anchors(detector: Detector, input_wh_px: Ints) -> Floats:
    """Every anchor of one input: (A, 4) corners."""
    grid = build_grid(detector, input_wh_px[None])
    index = np.arange(grid.first_index[-1, 0])
    return np.ascontiguousarray(grid.look_up_corners(index, np.zeros_like(index)))
