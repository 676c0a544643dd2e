"""A detector as data. Each framework's quirk is a field here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from anchorfit.arrays import Integers, Names, Pair, Size

# Lazy, as these modules import this one.
lazy from anchorfit.detectors.anchors import AnchorGenerator, AnchorShapes
lazy from anchorfit.detectors.box_coders import BoxCoder
lazy from anchorfit.detectors.matcher import Matcher

type ResizeMode = Literal["letterbox", "stretch", "short-side", "none"]
type Objective = Literal["training", "shape"]


@dataclass(frozen=True)
class Resize:
    """How an image becomes the network's input."""

    mode: ResizeMode
    imgsz: Size  # width and height; for short-side, the maximum long side and the short side
    rounding: Literal["exact", "floor", "nearest"] = "exact"  # of the sides, if the aspect is kept
    # The short sides of multi-scale training, in proportion: the largest stands for `imgsz`'s.
    short_sides: Integers = ()
    is_square: bool = False  # The trainer always letterboxes, to a square of whole cells.
    is_fixed: bool = False  # The feature maps exist at this `imgsz` only.
    is_centered: bool = True  # Padding is split between opposite edges, not put right and below.
    # With short-side: only the long side's limit shrinks an image, which is padded to that square.
    pads_to_square: bool = False
    tile_px: int | None = None  # Images are first cut into tiles of this side, in source pixels.
    tile_overlap: float = 0.2  # as a fraction of the side

    @property
    def square_px(self) -> int:
        """The side of the square that a short-side image is padded to, or 0."""
        return self.imgsz[0] if self.pads_to_square and self.mode == "short-side" else 0

    def __str__(self) -> str:
        if self.mode == "none":
            return "no resizing"
        if self.mode == "short-side":
            return f"short side {self.imgsz[1]}, long side at most {self.imgsz[0]}"
        return f"{self.mode} to {self.imgsz[0]}x{self.imgsz[1]}"


@dataclass(frozen=True)
class GridConventions:
    """How a framework generates its anchors, and which parameters it lets the user set."""

    center: float = 0.5  # an anchor's position in its cell, in cells
    centers_if_divisible: bool = False  # `center` is 0 where the stride does not divide the input.
    pad_to: int = 1  # The input is padded right and below to a multiple of this.
    # The distance between anchors: the stride, floor(input / map), or input / map.
    spacing: Literal["stride", "floor", "exact"] = "stride"
    round_half_sides: bool = False
    normalized_corners: bool = False  # Corners are computed as float32 fractions of the input.
    sizes_outermost: bool = False  # order within a cell: by size then ratio, not the reverse
    shared_scales: bool = False  # A size is a level's base times a scale; ratios are shared too.
    free_bases: bool = False  # With shared scales: each level's base is a parameter.
    # The next four describe the parameters of PyramidAnchors.
    anchor_scale: Literal["per-level", "shared", "fixed"] = "per-level"
    whole_bases: bool = False  # anchor_scale * stride is an integer.
    free_scales: bool = False  # Scales are listed, and need not divide an octave evenly.
    ratio_form: Literal["h/w", "w/h", "pair"] = "w/h"  # A pair multiplies width and height.
    single_square: bool = False  # There is one square anchor per cell.
    equal_counts: bool = True  # Every level has the same number of anchors per cell.
    sizes_in_cells: bool = False  # The model file gives anchors in cells, not pixels.
    reorders_levels: bool = True  # The trainer corrects levels that are listed in reverse.
    orders_in_cells: bool = False  # Some releases detect that from the end anchors, in cells.
    fixed_masks: bool = False  # The preset's masks are constants in the trainer's code.
    joins_levels: bool = False  # Each map is upsampled and concatenated, with no padding.
    one_box_per_anchor: bool = False  # Of boxes with the same cell and anchor, only one trains.


@dataclass(frozen=True)
class BoxFilter:
    """The boxes that the trainer's loader drops after resizing."""

    min_side_px: float = 0.0  # exclusive
    max_aspect: float = float("inf")  # exclusive
    max_boxes: int | None = None  # per image


@dataclass(frozen=True)
class Gate:
    """The trainable fraction must be above `min_recall`, and no class's under the other."""

    min_recall: float = 0.98
    min_class_recall: float = 0.5


@dataclass(frozen=True)
class Detector:
    """Everything that decides which anchors learn from which boxes."""

    name: str
    framework: str
    resize: Resize
    strides: Integers
    anchors: AnchorGenerator
    matcher: Matcher
    box_coder: BoxCoder
    grid: GridConventions
    gate: Gate = Gate()
    box_filter: BoxFilter = BoxFilter()
    scale_range: Pair | None = None  # of the scale augmentation, taken as uniform
    objectives: tuple[Objective, ...] = ("shape",)  # the default first; none if nothing is fitted
    was_trained: bool = False  # Training runs back the gain of its training objective.
    finer_stride: int | None = None  # of a level that its framework can add below the finest
    targets: Names = ()  # what `export` can write it for
    architecture: str = ""  # the model's class, within torchvision.models.detection
    builder: str = ""  # the function there that builds it
    has_hyp: bool = False  # Its trainer reads a hyperparameter file.
    two_stage: bool = False  # Its anchors are a region proposal network's.

    @property
    def strides_with_finer_level(self) -> Integers | None:
        """None if the framework cannot add a level below the finest."""
        finer = self.finer_stride
        return (finer, *self.strides) if finer and finer < self.strides[0] else None

    @cached_property
    def shapes(self) -> AnchorShapes:
        return self.anchors.compute_shapes(self)
