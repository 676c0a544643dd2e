"""Anchor generators: the forms in which frameworks take anchors. Levels run finest first."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, islice, pairwise
from math import isqrt, log, prod, sqrt
from typing import Any, ClassVar, Self

import numpy as np

from anchorfit.arrays import Bools, Fields, Floats, Integers, Ints, Pair, Row, Rows, Size
from anchorfit.detectors import Detector
from anchorfit.detectors.box_ops import expand_counts, to_columns
from anchorfit.errors import OptionError

_MIN_ASPECT, _MAX_ASPECT = 0.01, 100.0
# A size may grow to this multiple of its level's largest stock size: a finer level would give
# large boxes a higher IoU, but its receptive field does not cover them.
_MAX_GROWTH = 2.0


@dataclass(frozen=True)
class AnchorShapes:
    """K shapes, level by level. One that two Darknet masks share occurs twice."""

    wh_px: Floats  # (K, 2)
    level: Ints  # (K,)
    slot: Ints  # (K,) index within the cell
    listed_wh_px: Floats  # every anchor once, including those in no Darknet mask
    listed_index: Ints  # (K,) into those
    lists: Sequence[slice] = (slice(None),)  # runs of those; each has a best anchor for a box

    @property
    def columns(self) -> Floats:
        return _to_divisors(self.wh_px)

    def find_best_level(self, table: Floats) -> tuple[Floats, Ints]:
        """The maximum of a (K, N) table, and the finest level that has it."""
        best = table.max(axis=0)  # An argmax along the short axis is slower.
        return best, np.where(table < best, 255, np.uint8(self.level[:, None])).min(axis=0)


@dataclass(frozen=True)
class SearchSpace:
    """The P positive parameters that a framework lets the user set, and their bounds."""

    start: Floats  # (P,)
    low: Floats
    high: Floats
    is_size: Bools  # as opposed to an aspect ratio or a relative scale
    build_anchors: Callable[[Sequence[float]], AnchorGenerator | None]  # None if out of order


class AnchorGenerator(ABC):
    """The parameters of a detector's anchors."""

    syntax: ClassVar[str]  # its keys in a config, for messages

    @property
    @abstractmethod
    def per_cell(self) -> list[int]: ...

    @property
    def count(self) -> int:
        """The number of anchors as `-n` counts them."""
        return max(self.per_cell)

    def to_mapping(self) -> Fields:
        """Its config keys and their values."""
        return dict(vars(self))

    @abstractmethod
    def compute_sizes(self, detector: Detector) -> Floats:
        """The (K, 2) widths and heights that the detector's framework generates."""

    def compute_shapes(self, detector: Detector) -> AnchorShapes:
        wh_px, (level, slot) = self.compute_sizes(detector), expand_counts(np.array(self.per_cell))
        return AnchorShapes(wh_px, level, slot, _to_divisors(wh_px), np.arange(len(wh_px)))

    def with_levels(self, levels: Sequence[int], factors: Sequence[float]) -> Self:
        """Take these levels, each scaled by its factor."""
        raise OptionError("This detector has a fixed number of levels. Leave out --strides.")

    def distribute_count(self, count: int) -> list[int]:
        """The anchors per cell of each level that `-n count` asks for."""
        return [count] * len(self.per_cell)

    def can_distribute(self, count: int, detector: Detector) -> bool:
        per_cell = self.distribute_count(count)
        return min(per_cell) > 0 and (len(set(per_cell)) == 1 or not detector.grid.equal_counts)

    @abstractmethod
    def with_counts(self, per_cell: Sequence[int]) -> Self:
        """A starting point for a search, with these numbers of anchors per cell."""

    def meets_stride_floor(self, detector: Detector) -> bool:
        shapes = self.compute_shapes(detector)
        return bool((shapes.wh_px.max(axis=1) >= np.take(detector.strides, shapes.level)).all())


@dataclass(frozen=True)
class FreeAnchors(AnchorGenerator):
    """YOLO's form: any shapes, and for each level the indices of those that it trains."""

    syntax = "`anchors`, a row of w, h pairs for each stride"

    wh_px: tuple[Pair, ...]
    masks: tuple[Integers, ...]
    # If each Darknet head has its own list: their lengths. `wh_px` is their concatenation.
    list_lengths: Integers = ()

    @classmethod
    def from_levels(cls, levels: Sequence[Sequence[Sequence[float]]]) -> Self:
        """Build from a list of (w, h) pairs for each level."""
        ends = accumulate(map(len, levels), initial=0)
        return cls(
            tuple((float(w), float(h)) for level in levels for w, h in level),
            tuple(tuple(range(*run)) for run in pairwise(ends)),
        )

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[float]]) -> Self:
        """Build from a flat row of w, h, w, h, ... for each level."""
        return cls.from_levels([list(zip(row[::2], row[1::2], strict=False)) for row in rows])

    @property
    def levels(self) -> list[list[Pair]]:
        return [[self.wh_px[index] for index in mask] for mask in self.masks]

    @property
    def rows(self) -> list[list[float]]:
        return [[*pair for pair in level] for level in self.levels]

    @property
    def lists(self) -> list[slice]:
        """The runs of `wh_px` within each of which anchors compete for a box."""
        ends = accumulate(self.list_lengths or [len(self.wh_px)], initial=0)
        return [slice(*run) for run in pairwise(ends)]

    @property
    def by_head(self) -> list[tuple[tuple[Pair, ...], Integers]]:
        """Each level's list and its mask into that list, as a Darknet cfg gives them."""
        runs = self.lists * (1 if self.list_lengths else len(self.masks))
        return [
            (self.wh_px[run], tuple(index - run.start for index in mask))
            for run, mask in zip(runs, self.masks, strict=True)
        ]

    @property
    def per_cell(self) -> list[int]:
        return [len(mask) for mask in self.masks]

    @property
    def count(self) -> int:
        return len(self.wh_px)

    def to_mapping(self) -> Fields:
        if self == self.from_levels(self.levels):
            return {"anchors": self.rows}
        return {
            "anchors": [[*pair for pair in self.wh_px[run]] for run in self.lists],
            "masks": [mask for _, mask in self.by_head],
        }

    def compute_sizes(self, detector: Detector) -> Floats:
        return np.array([*level for level in self.levels]).reshape(-1, 2)

    def compute_shapes(self, detector: Detector) -> AnchorShapes:
        return replace(
            super().compute_shapes(detector),
            listed_wh_px=_to_divisors(self.wh_px),
            listed_index=np.concatenate(self.masks).astype(np.intp),
            lists=self.lists,
        )

    def with_levels(self, levels: Sequence[int], factors: Sequence[float]) -> Self:
        return self.from_rows(_scale_rows(self.rows, levels, factors))

    def distribute_count(self, count: int) -> list[int]:
        """The finest levels take any remainder."""
        return [len(part) for part in np.array_split(range(count), len(self.masks))]

    def with_counts(self, per_cell: Sequence[int]) -> Self:
        squares = iter(np.geomspace((4, 4), (640, 640), sum(per_cell)).tolist())
        return self.from_levels([[*islice(squares, count)] for count in per_cell])

    def meets_stride_floor(self, detector: Detector) -> bool:
        levels = zip(self.rows, detector.strides, strict=True)
        return all(side >= stride for row, stride in levels for side in row)


class ScaledAnchors(AnchorGenerator):
    """A form whose shapes derive from a few sizes and aspect ratios."""

    @abstractmethod
    def build_search_space(self, detector: Detector, *, stride_floor: bool) -> SearchSpace: ...


@dataclass(frozen=True)
class ProductAnchors(ScaledAnchors):
    """The R-CNN family's form: on each level, every size at every aspect ratio."""

    syntax = "`sizes` and `aspect_ratios`"

    sizes_px: Rows
    h_over_w: Rows

    @property
    def per_cell(self) -> list[int]:
        return [len(a) * len(b) for a, b in zip(self.sizes_px, self.h_over_w, strict=True)]

    def to_mapping(self) -> Fields:
        return {"sizes": self.sizes_px, "aspect_ratios": self.h_over_w}

    def compute_sizes(self, detector: Detector) -> Floats:
        grid = detector.grid
        return np.concatenate(
            [
                _compute_product(sizes, ratios, grid.round_half_sides, grid.sizes_outermost)
                for sizes, ratios in zip(self.sizes_px, self.h_over_w, strict=True)
            ]
        )

    def with_levels(self, levels: Sequence[int], factors: Sequence[float]) -> Self:
        ratios = tuple(self.h_over_w[level] for level in levels)
        return replace(self, sizes_px=_scale_rows(self.sizes_px, levels, factors), h_over_w=ratios)

    def with_counts(self, per_cell: Sequence[int]) -> Self:
        """As square a table of sizes by ratios as the count allows, with more ratios than sizes."""
        count = max(per_cell)
        size_count = _find_middle_divisor(count)
        sizes = [
            np.geomspace(min(row), max(*row, min(row) * 2 ** (1 - 1 / size_count)), size_count)
            for row in self.sizes_px
        ]
        ratios = _spread_ratios(count // size_count)
        return replace(self, sizes_px=_to_rows(sizes), h_over_w=(ratios,) * len(sizes))

    def build_search_space(self, detector: Detector, *, stride_floor: bool) -> SearchSpace:
        grid, strides = detector.grid, np.array(detector.strides, dtype=float)[:, None]
        sizes, ratios = np.array(self.sizes_px, dtype=float), np.array(self.h_over_w)
        low, high = strides.copy(), np.maximum(_MAX_GROWTH * sizes[:, -1:], strides)
        ratio_bounds = (ratios, ratios) if grid.single_square else (_MIN_ASPECT, _MAX_ASPECT)
        if not grid.shared_scales:
            low[0] = low[0] if stride_floor else 1
            return _join_parameters(
                [(sizes, low, high), (ratios, *ratio_bounds)], self._build_per_level
            )
        scales, base_count = sizes[:1] / sizes[0, 0], len(sizes) if grid.free_bases else 1

        def build_anchors(rows: Rows) -> AnchorGenerator | None:
            *bases, relative_scales, shared_ratios = rows
            steps = 1 if grid.free_bases else strides / strides[0]
            return self._build_per_level(
                _to_rows(np.rint(bases) * steps * relative_scales) + (shared_ratios,) * len(sizes)
            )

        groups = [
            (sizes[:base_count, :1], low[:base_count], high[:base_count] / scales.max()),
            _bound_scales(scales),
            [np.broadcast_to(part, ratios.shape)[:1] for part in (ratios, *ratio_bounds)],
        ]
        return _join_parameters(groups, build_anchors)

    def _build_per_level(self, rows: Rows) -> Self | None:
        sizes, ratios = rows[: len(self.sizes_px)], rows[len(self.sizes_px) :]
        in_order = all(_is_ascending([*map(reduce, sizes)]) for reduce in (min, prod, max))
        return type(self)(sizes, ratios) if in_order else None


@dataclass(frozen=True)
class SsdAnchors(ScaledAnchors):
    """SSD's form: on each level two squares, and each aspect ratio in both orientations."""

    syntax = "`scales` and `aspect_ratios`"

    scales: Row  # fractions of the input; one more than there are levels
    w_over_h: Rows

    @property
    def per_cell(self) -> list[int]:
        return [2 + 2 * len(ratios) for ratios in self.w_over_h]

    def to_mapping(self) -> Fields:
        return {"scales": self.scales, "aspect_ratios": self.w_over_h}

    def compute_sizes(self, detector: Detector) -> Floats:
        return np.concatenate(
            [
                _compute_default_boxes(*scales, ratios, detector.resize.imgsz)
                for scales, ratios in zip(pairwise(self.scales), self.w_over_h, strict=True)
            ]
        )

    def distribute_count(self, count: int) -> list[int]:
        raise OptionError("SSD's number of anchors is part of its design. Leave out -n.")

    def with_counts(self, per_cell: Sequence[int]) -> Self:
        return replace(self, w_over_h=_to_rows(range(2, count // 2 + 1) for count in per_cell))

    def build_search_space(self, detector: Detector, *, stride_floor: bool) -> SearchSpace:
        scales = np.array(self.scales)[:, None]
        low = np.array([*detector.strides, 1])[:, None] / min(detector.resize.imgsz)
        if not stride_floor:  # SSD's last map is one cell, and its stock box is smaller than that.
            low = np.minimum(low, [low[-1], *scales[1:]])

        def build_anchors(rows: Rows) -> AnchorGenerator | None:
            new_scales = tuple(scale for (scale,) in rows[: len(scales)])
            ratios = rows[len(scales) :]
            return type(self)(new_scales, ratios) if _is_ascending(new_scales) else None

        ratio_groups = [(np.array([row]), 1, _MAX_ASPECT) for row in self.w_over_h]
        size_group = scales, low, np.maximum(_MAX_GROWTH * scales, low)
        return _join_parameters([size_group, *ratio_groups], build_anchors)


@dataclass(frozen=True)
class PyramidAnchors(ScaledAnchors):
    """A base size for each level, times scales and aspect ratios that all levels share."""

    syntax = "`anchor_scale`, `scales` and `aspect_ratios`"

    anchor_scale: Row  # each level's base size, in distances between its anchors
    scales: Row
    aspect_ratios: Row | Rows  # numbers in the framework's `ratio_form`, or pairs

    @property
    def per_cell(self) -> list[int]:
        return [len(self.scales) * len(self.aspect_ratios)] * len(self.anchor_scale)

    def compute_multipliers(self, detector: Detector) -> Floats:
        """(R, 2) the factors that each aspect ratio applies to the width and the height."""
        ratios = np.array(self.aspect_ratios)
        exponents = (-0.5, 0.5) if detector.grid.ratio_form == "h/w" else (0.5, -0.5)
        return ratios if ratios.ndim == 2 else ratios[:, None] ** exponents

    def compute_sizes(self, detector: Detector) -> Floats:
        step_px, imgsz = np.c_[list(detector.strides)], detector.resize.imgsz
        if detector.grid.spacing == "exact":
            step_px = imgsz / np.ceil(imgsz / step_px)
        cell = np.multiply.outer(self.scales, self.compute_multipliers(detector))  # (S, R, 2)
        cell = cell if detector.grid.sizes_outermost else cell.swapaxes(0, 1)
        base_px = np.c_[list(self.anchor_scale)] * step_px
        return np.reshape(base_px[:, None, None] * cell, (-1, 2))

    def with_levels(self, levels: Sequence[int], factors: Sequence[float]) -> Self:
        return replace(self, anchor_scale=tuple(self.anchor_scale[level] for level in levels))

    def with_counts(self, per_cell: Sequence[int]) -> Self:
        """A preset with one scale keeps it: its framework has no others."""
        scale_count = _find_middle_divisor(per_cell[0]) if len(self.scales) > 1 else 1
        ratios = _spread_ratios(per_cell[0] // scale_count)
        return replace(self, scales=compute_octave_scales(scale_count), aspect_ratios=ratios)

    def build_search_space(self, detector: Detector, *, stride_floor: bool) -> SearchSpace:
        """No base is under its stride, so `stride_floor` always holds."""
        grid, strides, stock = detector.grid, np.array(detector.strides), self.anchor_scale

        def build_anchors(rows: Rows) -> AnchorGenerator | None:
            *base_rows, scales, h_over_w = rows
            bases = np.resize(base_rows, len(stock))
            if grid.anchor_scale == "fixed":  # The scales take the change in size instead.
                (scales,), bases = _to_rows([bases[0] / stock[0] * np.array(scales)]), np.r_[stock]
            if grid.whole_bases:
                bases = (np.rint(bases * strides) / strides).round(6)
            ratios = _convert_ratios(h_over_w, grid.ratio_form)
            anchors = type(self)(tuple(bases.tolist()), scales, ratios)
            return anchors if _is_ascending(list(bases * strides)) else None

        bases = np.c_[list(stock if grid.anchor_scale == "per-level" else stock[:1])]
        scales, (width, height) = np.array([self.scales]), self.compute_multipliers(detector).T
        groups = [
            (bases, 1, _MAX_GROWTH * bases),
            _bound_scales(scales) if grid.free_scales else (scales,) * 3,
            ([height / width], _MIN_ASPECT, _MAX_ASPECT),
        ]
        return _join_parameters(groups, build_anchors)


@dataclass(frozen=True)
class LayerAnchors(ScaledAnchors):
    """TensorFlow's SSD: each level's scale at every aspect ratio, then one larger square."""

    syntax = "`layer_scales` and `aspect_ratios`"

    layer_scales: Row  # fractions of the input's short side
    aspect_ratios: Row  # width over height
    reduce_boxes_in_lowest_layer: bool = True

    @property
    def per_cell(self) -> list[int]:
        return list(map(len, self._list_levels()))

    def _list_levels(self) -> list[list[Pair]]:
        """The scale and aspect ratio of each anchor."""
        levels = [
            [*((scale, ratio) for ratio in self.aspect_ratios), (sqrt(scale * next_scale), 1)]
            for scale, next_scale in pairwise((*self.layer_scales, 1))
        ]
        if self.reduce_boxes_in_lowest_layer:
            levels[0] = [(0.1, 1), (self.layer_scales[0], 2), (self.layer_scales[0], 0.5)]
        return levels

    def compute_sizes(self, detector: Detector) -> Floats:
        scale, ratio = np.hsplit(np.concatenate(self._list_levels()), 2)
        return np.asarray(min(detector.resize.imgsz) * scale * ratio ** (0.5, -0.5))

    def distribute_count(self, count: int) -> list[int]:
        raise OptionError("SSD's number of anchors follows its `aspect_ratios`. Leave out -n.")

    def with_counts(self, per_cell: Sequence[int]) -> Self:
        return type(self)(self.layer_scales, _spread_ratios(per_cell[-1] - 1), per_cell[0] == 3)

    def build_search_space(self, detector: Detector, *, stride_floor: bool) -> SearchSpace:
        def build_anchors(rows: Rows) -> AnchorGenerator:
            ratios = _convert_ratios(rows[1], "w/h")
            return replace(self, layer_scales=rows[0], aspect_ratios=ratios)

        # The stock boxes of the last levels are smaller than their strides.
        low = np.divide(detector.strides, min(detector.resize.imgsz) * (1 if stride_floor else 4))
        scales = np.array([self.layer_scales])
        groups = [
            (scales, low, _MAX_GROWTH * scales),
            (1 / np.array([self.aspect_ratios]), _MIN_ASPECT, _MAX_ASPECT),
        ]
        return _join_parameters(groups, build_anchors)


def _to_divisors(wh_px: Any) -> Floats:
    """Rounding or a placeholder may leave a side of zero."""
    return to_columns(np.maximum(wh_px, 1e-6))


def compute_octave_scales(count: int) -> Row:
    return tuple(round(2 ** (index / count), 6) for index in range(count))


def _spread_ratios(count: int) -> Row:
    return _to_rows([np.geomspace(0.5, 2, count)])[0] if count > 1 else (1.0,)


def _find_middle_divisor(count: int) -> int:
    return max(n for n in range(1, isqrt(count) + 1) if count % n == 0)


def _bound_scales(scales: Floats) -> tuple[Floats, float, Floats]:
    """The start and bounds of relative scales. The first stays 1."""
    return scales, 1, np.where(scales > 1, 4 * scales, 1)


def _convert_ratios(h_over_w: Sequence[float], form: str) -> Any:
    """A search works in height over width; round to the framework's form."""
    if form == "pair":
        return tuple((round(ratio**-0.5, 3), round(ratio**0.5, 3)) for ratio in h_over_w)
    return h_over_w if form == "h/w" else tuple(float(f"{1 / ratio:.3g}") for ratio in h_over_w)


def adapt_to_strides(preset: Detector, strides: Sequence[int]) -> AnchorGenerator:
    """The preset's anchors. With another number of levels, each copies the nearest stride's."""
    if len(strides) == len(preset.strides):
        return preset.anchors
    levels = [np.argmin([abs(log(s / stock)) for stock in preset.strides]).item() for s in strides]
    factors = np.divide(strides, np.take(preset.strides, levels)).tolist()
    return preset.anchors.with_levels(levels, factors)


def _join_parameters(
    groups: Sequence[Sequence[Any]], build_anchors: Callable[[Rows], AnchorGenerator | None]
) -> SearchSpace:
    """Flatten (start, low, high) tables, sizes first. `build_anchors` gets their sorted rows."""
    tables = [np.array(np.broadcast_arrays(*group), dtype=float) for group in groups]
    row_lengths = [len(row) for table in tables for row in table[0]]

    def build_from_values(values: Sequence[float]) -> AnchorGenerator | None:
        stream = iter(values)
        return build_anchors(tuple(tuple(sorted(islice(stream, n))) for n in row_lengths))

    start, low, high = np.hstack([table.reshape(3, -1) for table in tables])
    is_size = np.arange(len(start)) < tables[0][0].size
    return SearchSpace(start, low, np.maximum(high, low), is_size, build_from_values)


def _scale_rows(
    rows: Sequence[Sequence[float]], levels: Sequence[int], factors: Sequence[float]
) -> Rows:
    return _to_rows(np.multiply(rows[i], f) for i, f in zip(levels, factors, strict=True))


def _to_rows(rows: Iterable[Any]) -> Rows:
    """Convert to the six decimals that a config keeps."""
    return tuple(tuple(np.round(row, 6).tolist()) for row in rows)


def _is_ascending(values: Sequence[float]) -> bool:
    return list(values) == sorted(values)


# A search changes one level at a time, so the others come from these caches.
@lru_cache(maxsize=256)
def _compute_product(sizes_px: Row, h_over_w: Row, round_halves: bool, sizes_first: bool) -> Floats:
    root = np.sqrt(np.array(h_over_w, dtype=np.float32))
    wh_px = np.array([1 / root, root]).T[:, None] * np.array(sizes_px, dtype=np.float32)[:, None]
    if round_halves:
        wh_px = np.rint(wh_px / 2) * 2
    return np.array(wh_px.swapaxes(0, 1) if sizes_first else wh_px, dtype=np.float64).reshape(-1, 2)


@lru_cache(maxsize=256)
def _compute_default_boxes(scale: float, next_scale: float, w_over_h: Row, imgsz: Size) -> Floats:
    mean_scale = sqrt(scale * next_scale)
    pairs = [(scale, scale), (mean_scale, mean_scale)]
    for root in map(sqrt, w_over_h):
        pairs += [(scale * root, scale / root), (scale / root, scale * root)]
    return np.asarray(np.minimum(pairs, 1.0) * imgsz)
