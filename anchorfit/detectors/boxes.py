"""Boxes as the network receives them: tiled, resized, and filtered by the trainer's loader."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
from numpy.typing import NDArray

from anchorfit import limits
from anchorfit.arrays import Floats, Ints, Pair
from anchorfit.detectors import Detector, Resize
from anchorfit.detectors.box_ops import expand_counts, take_rows
from anchorfit.errors import OptionError
from anchorfit.labels import Labels
lazy from anchorfit.detectors.tiles import compute_tiles

_CHUNK_SIZE = 2**14  # boxes; a table of shapes by boxes then stays in the cache
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_COLUMNS = ("cxcy_px", "wh_px", "input_index", "class_index", "label_index", "drop_reason")


class DropReason(IntEnum):
    """Why the trainer's loader drops a box."""

    NONE = 0
    REJECTED = 1  # with its file, image or row
    TOO_SHORT = 2
    TOO_ELONGATED = 3
    OVER_MAX = 4


@dataclass(frozen=True)
class Boxes:
    """N boxes on M network inputs, in input pixels. An input is an image or a tile."""

    cxcy_px: Floats  # (N, 2) column-major, as is the next
    wh_px: Floats  # (N, 2)
    input_index: Ints  # (N,) ascending
    class_index: Ints  # (N,)
    label_index: Ints  # (N,) into the labels
    drop_reason: Ints  # (N,) DropReason
    input_wh_px: Ints  # (M, 2) padding included
    image_count: int = 1  # source images
    resize_factor: float = 1  # input pixels per source pixel, the median over the inputs
    cut_fraction: float = 0  # of the labelled boxes: those that no tile contains entirely

    def __len__(self) -> int:
        return len(self.input_index)

    def __getitem__(self, indices: slice | Ints) -> Self:
        """Some of the boxes, on the same inputs."""
        return replace(self, **{n: take_rows(getattr(self, n), indices) for n in _COLUMNS})  # type: ignore[arg-type]

    @property
    def area_px(self) -> Floats:
        return self.wh_px[:, 0] * self.wh_px[:, 1]

    @property
    def xyxy_px(self) -> Floats:
        """(N, 4) corners in float32, as the frameworks hold them."""
        center, half = self.cxcy_px.T, self.wh_px.T / 2
        return np.concatenate([center - half, center + half], dtype=np.float32).T

    def compute_hashes(self, seed: int = 0) -> NDArray[np.uint64]:
        """Hash each box's geometry, for random choices that do not depend on order or names."""
        hashes = np.full(len(self), seed % 2**64, dtype=np.uint64)
        for column in (*self.cxcy_px.T, *self.wh_px.T):
            hashes += np.asarray(column, dtype=np.float32).view(np.uint32)
            hashes *= _HASH_MULTIPLIER
        hashes ^= hashes >> np.uint64(32)
        return hashes * _HASH_MULTIPLIER

    def compute_input_hashes(self) -> NDArray[np.uint64]:
        """For each box, a hash of all the boxes on its input."""
        hashes = np.zeros(len(self.input_wh_px), dtype=np.uint64)
        np.add.at(hashes, self.input_index, self.compute_hashes())
        return hashes[self.input_index]

    def sample_inputs(self, max_count: int) -> Ints | slice:
        """The indices of about `max_count` boxes, from whole inputs that are chosen by content."""
        if len(self) <= max_count:
            return slice(None)
        hashes = self.compute_input_hashes()
        return np.flatnonzero(hashes <= np.partition(hashes, max_count - 1)[max_count - 1])

    def draw_sample(self, max_count: int, seed: int = 0) -> Ints:
        """The indices of at most `max_count` boxes, in an order that depends on content only."""
        hashes = self.compute_hashes(seed)
        drawn = np.argpartition(hashes, min(max_count, len(self)) - 1)[:max_count]
        return drawn[np.argsort(hashes[drawn], kind="stable")]


def iter_chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK_SIZE) for start in range(0, count, _CHUNK_SIZE))


def preprocess_boxes(labels: Labels, detector: Detector) -> Boxes:
    """Tile, resize and pad every image, and mark every box that the loader drops."""
    resize, cut_count = detector.resize, 0
    label_index: Ints = np.arange(len(labels))
    cxcywh_px, input_index, source_wh = labels.cxcywh_px, labels.image, labels.image_wh_px
    class_index, rejected = labels.class_index, labels.rejected
    if resize.tile_px:
        tiles = compute_tiles(labels, side_px=resize.tile_px, overlap=resize.tile_overlap)
        cxcywh_px, input_index, source_wh = tiles.cxcywh_px, tiles.tile_index, tiles.wh_px
        label_index, cut_count = tiles.label_index, tiles.cut_count
        class_index, rejected = class_index[label_index], None  # `tile` writes new files.
    source_wh = np.ascontiguousarray(source_wh.T)
    scale = _compute_scale(source_wh, resize)
    canvas = resized = source_wh * scale
    if resize.mode in ("letterbox", "stretch"):
        canvas = np.broadcast_to(np.c_[list(resize.imgsz)], resized.shape)
    elif resize.square_px:
        canvas = np.full_like(resized, resize.square_px)
    margin = (canvas - resized) * (0.5 if resize.is_centered else 0)
    cxcy_px, wh_px = np.empty((2, 2, len(input_index)), dtype=np.float32)
    for chunk in iter_chunks(len(input_index)):
        inputs, (center, size) = input_index[chunk], np.split(cxcywh_px[chunk].T, 2)
        box_scale = scale.take(inputs, axis=1)
        cxcy_px[:, chunk] = center * box_scale + margin.take(inputs, axis=1)
        wh_px[:, chunk] = size * box_scale
    boxes = Boxes(
        cxcy_px.T,
        wh_px.T,
        input_index,
        class_index,
        label_index,
        drop_reason=np.zeros(len(input_index), np.uint8)
        if rejected is None
        else rejected.view("B"),
        input_wh_px=pad_input(canvas, detector).T,
        image_count=len(labels.files),
        resize_factor=compute_median(np.sqrt(scale[0] * scale[1])),
        cut_fraction=cut_count / len(labels),
    )
    return apply_box_filter(boxes, detector)


def apply_box_filter(boxes: Boxes, detector: Detector) -> Boxes:
    """The side limit applies after scale augmentation; a box counts if most draws keep it."""
    box_filter, reason = detector.box_filter, boxes.drop_reason.copy()
    if (
        box_filter.max_boxes
        and (counts := np.bincount(boxes.input_index)).max() > box_filter.max_boxes
    ):
        # The trainer draws the boxes anew each time; this is one draw.
        order = np.lexsort((boxes.compute_hashes(), boxes.input_index))
        reason[order[expand_counts(counts)[1] >= box_filter.max_boxes]] = DropReason.OVER_MAX
    short, long = np.minimum(*boxes.wh_px.T), np.maximum(*boxes.wh_px.T)
    median_scale = sum(detector.scale_range or (1, 1)) / 2
    reason[long >= short * box_filter.max_aspect] = DropReason.TOO_ELONGATED
    reason[short <= box_filter.min_side_px / median_scale] = DropReason.TOO_SHORT
    return replace(boxes, drop_reason=reason)


def pad_input(sides_px: Floats | Pair, detector: Detector) -> Ints:
    multiple, sides_px = detector.grid.pad_to, np.maximum(sides_px, detector.resize.square_px)
    # The tolerance keeps 800.0000001 from being padded to 832.
    return np.asarray(np.ceil(np.divide(sides_px, multiple) - 1e-8).clip(1) * multiple, np.int64)


def compute_median(values: Floats) -> float:
    """As np.median, which imports numpy.ma and is several times slower."""
    ordered = np.sort(values)
    return (float(ordered[len(values) // 2]) + float(ordered[(len(values) - 1) // 2])) / 2


def _compute_scale(source_wh: Floats, resize: Resize) -> Floats:
    """The resize factor along each axis: (2, M) -> (2, M)."""
    if resize.mode == "none":
        if source_wh.max() > limits.INPUT_SIDE_PX:
            raise OptionError(
                f"An image has a side of {source_wh.max():,.0f} px and is not resized, but the "
                f"limit on the input is {limits.INPUT_SIDE_PX:,} px. Resize, or use tiles."
            )
        return np.ones_like(source_wh)
    scale: Floats = np.c_[list(resize.imgsz)] / source_wh
    if resize.mode == "stretch":
        return scale
    if resize.mode == "letterbox":
        factor = scale.min(axis=0)
    else:
        max_long, short = resize.imgsz
        factor = np.maximum(short / source_wh.min(axis=0), 1 if resize.pads_to_square else 0)
        factor = np.minimum(factor, max_long / source_wh.max(axis=0))
    if resize.rounding == "exact":
        return np.tile(factor, (2, 1))
    sides = np.floor(source_wh * factor + (0.5 if resize.rounding == "nearest" else 0))
    return np.maximum(sides, 1) / source_wh
