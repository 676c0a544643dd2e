"""Anchors, matching and offsets for one image. Boxes are x1, y1, x2, y2 in input pixels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anchorfit import limits
from anchorfit.api.inputs import ConfigLike, Options, PathLike, SizeLike, load_config
from anchorfit.arrays import Bools, Fields, Floats, Integers, Ints, Pair, Size
from anchorfit.configs.config import build_detector
from anchorfit.detectors import Detector, ResizeMode
from anchorfit.detectors.box_ops import compute_box_iou
from anchorfit.detectors.boxes import Boxes, pad_input
from anchorfit.detectors.grid import build_box_grid, count_anchors, generate_anchors
from anchorfit.errors import OptionError
from anchorfit.report import AnchorMatch, Explanation


@dataclass(frozen=True)
class Assignment:
    """The matcher's result for one image. Anchors are in the order of `tile`."""

    labels: Ints  # (A,) 1 positive, 0 negative, -1 ignored
    anchor: Ints  # (P,) with the next, the positive pairs; in YOLO, boxes may share an anchor
    box: Ints  # (P,)
    forced: Bools  # (P,) positive only as some box's best
    collisions: int


def tile(
    config: ConfigLike,
    image_wh: Size | None = None,
    *,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    imgsz: SizeLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
) -> Floats:
    """All anchors, (A, 4), in the framework's order, for an input of this size before padding."""
    loaded = _load_detector(locals())
    return generate_anchors(loaded, _compute_input_size(loaded, image_wh))


def match(
    config: ConfigLike,
    boxes: ArrayLike,
    image_wh: Size | None = None,
    *,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    imgsz: SizeLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
) -> Assignment:
    """Assign the anchors of `tile(config, image_wh)` to (N, 4) boxes."""
    loaded = _load_detector(locals())
    parsed = _build_boxes(boxes, _compute_input_size(loaded, image_wh))
    labels = np.zeros(count_anchors(loaded, parsed.input_wh_px), dtype=np.int8)
    if not len(parsed):
        return Assignment(labels, parsed.input_index, parsed.input_index, np.zeros(0, bool), 0)
    found = loaded.matcher.assign_anchors(parsed, build_box_grid(loaded, parsed))
    labels[found.ignored], labels[found.anchor] = -1, 1
    return Assignment(labels, found.anchor, found.box, found.forced, found.collisions)


def encode(
    config: ConfigLike, boxes: ArrayLike, anchors: ArrayLike, *, stride: ArrayLike | None = None
) -> Floats:
    """The offsets that each anchor should predict for its box. YOLO needs each anchor's stride."""
    coder = _load_detector(locals()).box_coder
    return coder.encode_boxes(_parse_corners(boxes), _parse_corners(anchors), _parse_stride(stride))


def decode(
    config: ConfigLike, predicted: ArrayLike, anchors: ArrayLike, *, stride: ArrayLike | None = None
) -> Floats:
    """The boxes that offsets stand for: the inverse of `encode`."""
    coder, offsets = _load_detector(locals()).box_coder, np.asarray(predicted, dtype=np.float64)
    return coder.decode_boxes(offsets, _parse_corners(anchors), _parse_stride(stride))


def explain(
    config: ConfigLike,
    box: ArrayLike,
    *,
    at: Pair | None = None,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    imgsz: SizeLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
) -> Explanation:
    """Each anchor shape against one box: centred `at` a point, or else at its best position."""
    loaded, xyxy = _load_detector(locals()), _parse_corners(box).ravel()
    if len(xyxy) != 4 or not all(0 <= value <= limits.INPUT_SIDE_PX for value in at or ()):
        raise OptionError(
            f"Give one box, and a point with coordinates from 0 to {limits.INPUT_SIDE_PX:,}."
        )
    extent: Any = loaded.resize.imgsz
    if loaded.resize.mode == "short-side":  # Its input may be portrait, so make room for the box.
        extent = np.max([extent, xyxy[2:], at or (0, 0)], axis=0)
    parsed = _build_boxes(xyxy, pad_input(extent, loaded))
    grid, cells = loaded.matcher.locate_anchors(parsed, loaded, at)
    found, rows = loaded.matcher.assign_anchors(parsed, grid), Explanation()
    for shape, level in enumerate(grid.shapes.level.tolist()):
        cell, stride = cells[level], loaded.strides[level]
        index, corners = grid.compute_indices(shape, cell)[0], grid.compute_corners(shape, cell)[0]
        with np.errstate(divide="ignore", invalid="ignore"):  # A placeholder has a side of zero.
            offsets = loaded.box_coder.encode_boxes(
                xyxy, corners.astype(float), _parse_stride(stride)
            )
        rows.append(
            AnchorMatch(
                stride=stride,
                wh=tuple(grid.shapes.wh_px[shape].tolist()),
                centre=tuple(grid.compute_centers(level, cell)[:, 0].tolist()),
                iou=float(compute_box_iou(xyxy, corners)),
                label="positive"
                if index in found.anchor
                else "ignored"
                if index in found.ignored
                else "negative",
                forced=bool(found.forced[found.anchor == index].any()),
                offsets=tuple(offsets.tolist()),
            )
        )
    return rows


def _load_detector(arguments: Fields) -> Detector:
    return build_detector(load_config(Options.from_arguments(arguments)))


def _compute_input_size(detector: Detector, image_wh: Size | None) -> Ints:
    size = detector.resize.imgsz if image_wh is None else image_wh
    if not 1 <= min(size) <= max(size) <= limits.INPUT_SIDE_PX:
        raise OptionError(
            f"image_wh must have sides from 1 to the limit of {limits.INPUT_SIDE_PX:,} px."
        )
    return pad_input(size, detector)


def _parse_corners(boxes: ArrayLike) -> Floats:
    xyxy = np.asarray(boxes, dtype=np.float64)
    if xyxy.size == 0:
        return xyxy.reshape(0, 4)
    if xyxy.shape[-1:] != (4,) or not (
        (np.abs(xyxy) < 1e5).all() and (xyxy[..., 2:] > xyxy[..., :2]).all()
    ):
        raise OptionError(
            "A box is four numbers X1,Y1,X2,Y2 in input pixels, with X2 > X1 and Y2 > Y1."
        )
    return xyxy


def _build_boxes(boxes: ArrayLike, input_wh_px: Ints) -> Boxes:
    low, high = np.split(_parse_corners(boxes).reshape(-1, 4), 2, axis=1)
    zeros = np.zeros(len(low), dtype=np.intp)
    return Boxes((low + high) / 2, high - low, zeros, zeros, zeros, zeros, input_wh_px[None])


def _parse_stride(stride: ArrayLike | None) -> Floats | None:
    return None if stride is None else np.asarray(stride, dtype=np.float64)[..., None]
