"""What an anchor config or a model file says, and the detector that results from it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Fields, Integers, Pair, Row, Size
from anchorfit.detectors import Detector, Resize, ResizeMode
from anchorfit.detectors.anchors import AnchorGenerator, adapt_to_strides
from anchorfit.detectors.matcher import Matcher
from anchorfit.detectors.presets import get_preset
from anchorfit.errors import ConfigError, OptionError
from anchorfit.findings import Finding, Findings
from anchorfit.labels import Source

_MATCHER_SETTINGS = ("anchor_t", "iou_thresh", "iou_thresholds")
_LONG_OVER_SHORT = 1333 / 800
_RANGES = {
    **dict.fromkeys(["min_recall", "min_class_recall", "cell_centre", "iou_thresh"], (0, 1)),
    "tile": (16, limits.IMAGE_SIDE_PX),
    "overlap": (0, 0.9),
    "scale_range": (0, 100),
    "strides": (1, limits.INPUT_SIDE_PX),
}


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """The settings that both a config and the options may give. None leaves the preset's own."""

    imgsz: Size | int | None = None
    resize: ResizeMode | None = None
    strides: Integers | None = None
    anchor_t: float | None = None
    min_recall: float | None = None
    min_class_recall: float | None = None
    tile: int | None = None
    overlap: float | None = None


@dataclass(frozen=True)
class Config(Overrides):
    """A preset's name and the settings that differ from it."""

    detector: str = "yolov5"
    framework: str | None = None
    short_sides: Integers | None = None  # those that Detectron2 draws from in training
    anchors: AnchorGenerator | None = None
    iou_thresh: Row | None = None  # Darknet's; the config's key is `also_above`
    iou_thresholds: Pair | None = None
    cell_centre: float | None = None
    scale_range: Pair | None = None
    max_boxes: int | None = None  # Darknet's `max`
    num_classes: int | None = None  # if the model's count limits the labels' classes
    hyp_file: Path | None = None  # the config's `hyp`, or a --hyp file that has an error
    hyp_values: tuple[tuple[str, Any], ...] = ()  # the settings that come from it, by name
    source: Source | None = None
    is_model: bool = False  # It was read from a framework's own file, whose layers fix the levels.
    is_editable: bool = False  # Anchors can be written into that file.
    given_strides: Integers | None = None  # the --strides with which that file was read
    stock_model: str | None = None  # YOLOv5's or v7's model of the same size, such as "yolov5s"
    is_patched: bool = False  # The anchors had to be completed in order to be scored.
    name: str = "this config"  # for messages, as is the next
    anchors_key: str = "The stock set"
    # New anchors resolve the next two. An error fails the gate.
    anchor_errors: Findings = ()
    anchor_warnings: Findings = ()
    setup_errors: Findings = ()
    setup_warnings: Findings = ()

    @property
    def findings(self) -> Findings:
        return self.setup_errors + self.anchor_errors + self.setup_warnings + self.anchor_warnings

    def with_anchors(self, anchors: AnchorGenerator) -> Self:
        return replace(
            self,
            anchors=anchors,
            anchors_key="The fitted set",
            anchor_errors=(),
            anchor_warnings=(),
            is_patched=False,
        )

    def with_notice(self, code: str, message: str) -> Self:
        """Add a warning that changes the meaning of every figure."""
        notice = Finding("warning", code, message, leads=True)
        return replace(self, setup_warnings=(notice, *self.setup_warnings))


def build_detector(config: Config) -> Detector:
    """Apply the settings to their preset, and refuse those that are out of range."""
    preset = get_preset(config.detector, config.framework)
    _validate_ranges(config)
    strides, scale_range = (
        config.strides or preset.strides,
        config.scale_range or preset.scale_range,
    )
    detector = replace(
        preset,
        resize=_apply_overrides(
            _build_resize(preset, config), tile_px=config.tile or None, tile_overlap=config.overlap
        ),
        strides=strides,
        anchors=config.anchors or adapt_to_strides(preset, strides),
        matcher=_build_matcher(preset, config),
        grid=_apply_overrides(preset.grid, center=config.cell_centre),
        box_filter=_apply_overrides(preset.box_filter, max_boxes=config.max_boxes),
        gate=_apply_overrides(
            preset.gate, min_recall=config.min_recall, min_class_recall=config.min_class_recall
        ),
        scale_range=scale_range if scale_range and scale_range[0] < scale_range[1] else None,
    )
    _validate_anchors(detector, preset, config.anchors_key)
    return detector


def compute_trained_size(detector: Detector) -> int:
    """YOLOv5 trains at one number: two or more whole cells, of its largest stride or of 32."""
    cell = max(32, detector.strides[-1])
    return max(-(-max(detector.resize.imgsz) // cell), 2) * cell


def apply_trained_size(config: Config) -> Config:
    """Replace a size that the trainer rounds by the one that it trains at."""
    detector = build_detector(config)
    (width, height), side = detector.resize.imgsz, compute_trained_size(detector)
    if not detector.resize.is_square or width == height == side:
        return config
    message = (
        f"{detector.framework} trains at one size, a multiple of its stride, so this is for "
        f"{side}x{side} and not {width}x{height}."
    )
    return replace(config, imgsz=side).with_notice("imgsz", message)


def find_size_errors(detector: Detector) -> Findings:
    """An error if the network would concatenate feature maps of different sizes."""
    (width, height), square_px = detector.resize.imgsz, detector.resize.square_px
    # Each of these maps is joined with one of half its size. YOLOv2's is not a level.
    strides = detector.strides[:-1] or [detector.strides[0] / 2]
    sides = [square_px] if square_px else [width, height]
    if not (detector.grid.joins_levels and any(-side // s % 2 for side in sides for s in strides)):
        return ()
    message = (
        f"{detector.name} cannot be built at {width}x{height}: the feature maps that it "
        f"concatenates would differ in size. Use multiples of {detector.strides[-1]}."
    )
    return (Finding("error", "imgsz", message),)


def _apply_overrides(value: Any, **changes: float | None) -> Any:
    return replace(value, **{name: new for name, new in changes.items() if new is not None})


def _validate_ranges(config: Config) -> None:
    for name, (low, high) in _RANGES.items():
        setting = getattr(config, name) or ()  # A lone 0 is in range, or turns tiles off.
        if not all(low <= value <= high for value in np.ravel(setting)):
            raise OptionError(f"{name} is {setting}, but must be from {low} to {high:,}.")
    for name, values in (("scale_range", config.scale_range), ("strides", config.strides)):
        if values and (list(values) != sorted(values) or not values[-1]):
            raise OptionError(f"{name} is {values}, but must be positive and ascending.")
    if config.overlap is not None and config.tile is None:
        raise OptionError("overlap is for tiles. Give tile too, or remove it.")


def _build_resize(preset: Detector, config: Config) -> Resize:
    stock = preset.resize
    mode, imgsz = config.resize or stock.mode, config.imgsz
    if mode not in (modes := get_args(ResizeMode.__value__)):
        raise OptionError(f"resize is {mode!r}, but must be one of: {', '.join(modes)}.")
    if mode == "none":
        if stock.mode != "short-side":
            raise OptionError(f"{preset.name} always resizes its images. Remove `resize: none`.")
        if imgsz not in (None, stock.imgsz):
            raise OptionError("imgsz means nothing without resizing. Add --resize short-side.")
        return replace(stock, mode=mode)
    is_short_side = mode == "short-side"
    if imgsz is None:
        imgsz = stock.imgsz if is_short_side == (stock.mode == "short-side") else min(stock.imgsz)
    if isinstance(imgsz, int):
        long, short = stock.imgsz
        long_over_short = long / short if long > short else _LONG_OVER_SHORT
        imgsz = round(imgsz * long_over_short) if is_short_side else imgsz, imgsz
    if is_short_side:
        imgsz = max(imgsz), min(imgsz)
    if not 1 <= min(imgsz) <= max(imgsz) <= limits.INPUT_SIDE_PX:
        raise OptionError(
            f"imgsz is {imgsz[0]}x{imgsz[1]}, but each side must be from 1 to the limit of "
            f"{limits.INPUT_SIDE_PX:,} px."
        )
    if stock.is_fixed and imgsz != stock.imgsz:
        raise OptionError(
            f"{preset.name}'s maps exist at one input size only. Leave out --imgsz and --resize."
        )
    short_sides = config.short_sides or stock.short_sides
    return replace(stock, mode=mode, imgsz=imgsz, short_sides=short_sides)


def get_matcher_settings(detector: Detector) -> Fields:
    return {name: getattr(detector.matcher, name) for name in detector.matcher.settings}


def _build_matcher(preset: Detector, config: Config) -> Matcher:
    settings = {name: getattr(config, name) for name in _MATCHER_SETTINGS}
    for name, value in settings.items():
        if value is not None and name not in preset.matcher.settings:
            raise OptionError(f"{preset.name} does not match by {name}. Remove that setting.")
    matcher: Matcher = _apply_overrides(preset.matcher, **settings)
    return matcher


def _validate_anchors(detector: Detector, preset: Detector, key: str) -> None:
    per_cell, level_count = detector.anchors.per_cell, len(detector.strides)
    masks, stock_masks = (getattr(each.anchors, "masks", None) for each in (detector, preset))
    if type(detector.anchors) is not type(preset.anchors):
        problem = f"{preset.name} takes {preset.anchors.syntax}. Fit with --detector {preset.name}"
    elif len(per_cell) != level_count:
        problem = f"has {len(per_cell)} levels for {level_count} strides. Give a row for each"
    elif not 1 <= sum(per_cell) <= limits.ANCHORS:
        problem = f"gives {sum(per_cell)} anchor shapes, outside 1 to the limit of {limits.ANCHORS}"
    elif detector.grid.single_square and set(per_cell) != {1}:
        problem = f"{preset.name} has one anchor per cell. Give each level one size and one ratio"
    elif detector.grid.fixed_masks and masks != stock_masks:
        raise OptionError(
            f"{preset.framework}'s {preset.name} has other masks fixed in its code. Use --resize "
            "letterbox instead of --framework, and change the masks there."
        )
    else:
        return
    raise ConfigError(f"{key}: {problem}.")
