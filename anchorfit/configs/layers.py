"""A model's strides, from the graph of the layers that lead to its heads."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Integers, Ints
from anchorfit.errors import ConfigError

STRIDES_HINT = "Give them, finest first, with --strides (such as --strides 8,16,32)."

# The modules of YOLOv5, YOLOv7 and Scaled-YOLOv4. A fork's own may do anything under any name.
_JOINING_MODULES = ("Concat", "Chuncat", "Shortcut", "Sum")
_SIZE_PRESERVING_MODULES = (
    r"(Rep)?(Bottleneck|ResX?)(CSP[ABCF2]?)?|(Ghost|ST2?)CSP[ABC]|C3(x|TR|SPP|Ghost)?"
    r"|SPP(F|CSP)?|(Ghost)?SPPCSPC|Foldcut|Implicit[AM]|(Swin)?Transformer2?Block"
    r"|nn\.(ZeroPad2d|Identity|BatchNorm2d|Dropout(2d)?|(Leaky)?ReLU|SiLU)"
)
_UPSAMPLING_MODULES = r"nn\.Upsample|Expand|(nn\.|DW)ConvTranspose2d"
# Modules -> the index of the argument that gives the stride or scale, and that argument's default.
_STRIDE_ARGUMENTS = {
    r"(DW|Ghost|Rep|Robust|Cross)?Conv|RepConv_OREPA|Ghost(Bottleneck)?|MixConv2d|nn\.Conv2d|Focus"
    r"|(nn\.|DW)ConvTranspose2d": (2, 1),
    "MP|Contract|Expand": (0, 2),
    "SP": (1, 1),
    "DownC": (1, 2),
    r"nn\.(Upsample|MaxPool2d|AvgPool2d)": (1, 0),
}
_FIXED_FACTORS = {"Stem": 4, "GhostStem": 4, "ReOrg": 2}


@dataclass(frozen=True)
class Layer:
    inputs: Sequence[int]  # the indices of earlier layers; -1 is the image
    factor: float | None  # by which it multiplies the stride of its inputs; None if unknown
    location: str


@dataclass(frozen=True)
class FeatureMap:
    stride: float = 1  # After `unknown_layer`, it serves only to put levels in order.
    unknown_layer: str = ""  # the location of the first layer that could not be followed


def trace_strides(layers: Iterable[Layer]) -> list[FeatureMap]:
    """Each layer's output."""
    maps = [FeatureMap()]
    for layer in layers:
        inputs = select_maps(maps, [index + 1 for index in layer.inputs], layer.location)
        known = [feature for feature in inputs if not feature.unknown_layer]
        # Only maps of equal size can be joined, so one known input determines the result.
        source = (known or inputs)[0]
        is_known = layer.factor and all(feature.stride == source.stride for feature in known)
        unknown_layer = source.unknown_layer or ("" if is_known else layer.location)
        maps.append(FeatureMap(source.stride * (layer.factor or 1), unknown_layer))
    return maps[1:]


def select_maps(maps: list[FeatureMap], indices: Sequence[int], location: str) -> list[FeatureMap]:
    """A fork's backbone may count as several layers, so that an index points past `maps`."""
    missing = FeatureMap(1, (maps[-1].unknown_layer if maps else "") or location)
    return [maps[i] if 0 <= i < len(maps) else missing for i in indices] or [missing]


def resolve_strides(
    levels: Sequence[FeatureMap], given: Integers | None, location: str
) -> list[int]:
    """The strides in the order of `levels`. `given` is the --strides option, finest first."""
    traced = [level.stride for level in levels]
    untraced = (
        level.unknown_layer or location
        for level in levels
        if level.unknown_layer or level.stride not in range(1, limits.INPUT_SIDE_PX + 1)
    )
    if not (unknown := next(untraced, None)):
        strides = [*map(int, traced)]
        if given and list(given) != sorted(strides):
            raise ConfigError(
                f"{location} has the strides {sorted(strides)}, but --strides is {list(given)}. "
                "Leave out --strides, or give a --model that has those levels."
            )
        return strides
    if not given:
        raise ConfigError(f"{unknown}: anchorfit cannot follow the strides here. {STRIDES_HINT}")
    if len(given) != len(levels):
        raise ConfigError(f"{location} has {len(levels)} levels, but --strides has {len(given)}.")
    return [given[rank] for rank in rank_levels(traced)]


def rank_levels(strides: Sequence[float]) -> Ints:
    """Each level's index among the levels sorted finest first."""
    return np.argsort(strides, stable=True).argsort()


def compute_yolo_factor(module: str, arguments: list[Any], input_count: int) -> float | None:
    """The factor by which a module of a YOLOv5 or YOLOv7 yaml multiplies the stride, if known."""
    if input_count != 1 or module in _JOINING_MODULES:
        return 1 if module in _JOINING_MODULES else None
    if re.fullmatch(_SIZE_PRESERVING_MODULES, module):
        return 1
    if module in ("GhostBottleneck", "Ghost") and len(arguments) > 3:  # a fork's, of the same name
        return None
    rule = next(
        (rule for key, rule in _STRIDE_ARGUMENTS.items() if re.fullmatch(key, module)), None
    )
    if rule is None:
        return _FIXED_FACTORS.get(module)
    index, value = rule
    if module.endswith("Pool2d") and len(arguments) == 1:  # Its stride defaults to its kernel size.
        index = 0
    value = arguments[index] if index < len(arguments) else value
    if value not in range(1, 100):
        return None
    if re.fullmatch(_UPSAMPLING_MODULES, module):
        return 1 / value
    return 2 * value if module == "Focus" else value
