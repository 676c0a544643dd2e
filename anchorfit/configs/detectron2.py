"""Detectron2 0.6 config files. Their Python tags are matched as text, never evaluated."""

import ast
import os
import re
from typing import Any

import yaml

from anchorfit import limits
from anchorfit.arrays import Fields, Integers, Row, Rows
from anchorfit.configs import Framework, IncompatibleError, ModelFile
from anchorfit.configs.config import Config, get_matcher_settings
from anchorfit.configs.layers import FeatureMap, resolve_strides
from anchorfit.configs.rows import format_row, match_level_count
from anchorfit.detectors import Detector, Resize
from anchorfit.detectors.anchors import ProductAnchors
from anchorfit.detectors.presets import get_preset
from anchorfit.findings import Findings
from anchorfit.io.yaml_document import Document, convert_node

_MAX_BASES = 16
_MAX_LITERAL_CHARS = 4096
# Base-RetinaNet.yaml's expression, without its spaces.
_OCTAVES = r"\['\[\[x,x\*2\*\*\(1\.0/3\),x\*2\*\*\(2\.0/3\)\]forxin(\[[0-9.,]+\])\]'\]"
# Key -> a pattern for the values under which anchors are generated and matched as we score them.
_SUPPORTED_VALUES = {
    "MODEL.ANCHOR_GENERATOR.NAME": "DefaultAnchorGenerator",
    "MODEL.PROPOSAL_GENERATOR.NAME": "RPN",
    "MODEL.META_ARCHITECTURE": r"RetinaNet|\w*GeneralizedRCNN\w*|PanopticFPN|ProposalNetwork",
    "MODEL.RPN.BOUNDARY_THRESH": r"-[\d.]+",
    "INPUT.CROP.ENABLED": "False",
}
_P2_LINES = """\
  RESNETS:
    OUT_FEATURES: ["res2", "res3", "res4", "res5"]
  FPN:
    IN_FEATURES: ["res2", "res3", "res4", "res5"]
"""


class _Settings(Document):
    """A file, and then each that it inherits from. The first that has a key gives its value."""

    def __init__(self, file: ModelFile) -> None:
        self.chain, path = [file.document], file.path
        while base := self.chain[-1].get_value("_BASE_"):
            if not os.path.isfile(path := path.parent / str(base)):
                self.chain[-1].raise_error("_BASE_", "must be a local file, relative to this one")
            if len(self.chain) > _MAX_BASES:
                self.raise_error("_BASE_", f"loops, or goes more than {_MAX_BASES} files deep")
            self.chain.append(Document.read_file(path))

    def _find_document(self, key: str) -> Document:
        return next((d for d in self.chain if d.get_value(key) is not None), self.chain[0])

    def format_location(self, key: str) -> str:
        return self._find_document(key).format_location(key)

    def get_setting(self, key: str, default: Any = None) -> Any:
        entry = self._find_document(key).find_entry(key)
        if entry is None or (value := convert_node(entry[1], typed=True)) is None:
            return default
        if not _is_code(entry[1]):
            return self._parse_literal(key, value)
        if not (octaves := re.fullmatch(_OCTAVES, str(value).replace(" ", ""))):
            self.raise_error(
                key, "is Python code, which anchorfit never runs. Write the values out"
            )
        bases = self.validate_numbers(key, self._parse_literal(key, octaves[1]))
        return [[base * 2 ** (step / 3) for step in range(3)] for base in bases]

    def _parse_literal(self, key: str, value: Any) -> Any:
        """A tuple is a string to YAML, and Detectron2 reads it as a Python literal."""
        if not (isinstance(value, str) and re.match(r"[(\[\d.-]", value)):
            return value
        try:
            return ast.literal_eval(value[:_MAX_LITERAL_CHARS])
        except ValueError, TypeError, SyntaxError, MemoryError, RecursionError:
            self.raise_error(key, "must be a list of plain values")

    def get_items(self, key: str, default: Any) -> list[Any]:
        value = self.get_setting(key, default)
        items = list(value) if isinstance(value, list | tuple) else [value]
        return items or self.raise_error(key, "is empty. Give its values")

    def get_floats(self, key: str, default: Any) -> Row:
        return self.validate_numbers(key, self.get_items(key, default))

    def get_levels(self, key: str, default: Any, count: int) -> tuple[Rows, Findings]:
        items = self.get_items(key, default)
        rows = items if all(isinstance(row, list | tuple) and row for row in items) else [items]
        numbers = tuple(self.validate_numbers(key, row) for row in rows)
        return match_level_count(numbers, count, self.format_location(key), broadcast=True)


def _is_code(node: yaml.Node) -> bool:
    is_tagged = "python" in node.tag and not node.tag.endswith("python/tuple")
    return is_tagged or (isinstance(node, yaml.SequenceNode) and any(map(_is_code, node.value)))


def _read_config(file: ModelFile) -> Config:
    settings = _Settings(file)
    for key, pattern in _SUPPORTED_VALUES.items():
        if (value := settings.get_setting(key)) is not None and not re.fullmatch(
            pattern, str(value)
        ):
            settings.raise_error(
                key,
                f"is {value}, which changes training in a way that anchorfit does not model. To "
                "score the anchors without it, give a copy of the file without that key",
            )
    # What `export` prints is a part of a config, and names the head but not the architecture.
    is_part = settings.get_setting("MODEL.RETINANET") and not settings.get_setting("MODEL.RPN")
    if settings.get_setting("MODEL.META_ARCHITECTURE", is_part and "RetinaNet") == "RetinaNet":
        name, head, features, stock_thresholds = (
            "retinanet",
            "RETINANET",
            "p3 p4 p5 p6 p7",
            (0.4, 0.5),
        )
    else:
        name, head, features, stock_thresholds = "faster-rcnn", "RPN", "res4", (0.3, 0.7)
    strides = _read_strides(settings, f"MODEL.{head}.IN_FEATURES", features.split(), file.strides)
    key = "MODEL.ANCHOR_GENERATOR.SIZES"
    sizes, errors = settings.get_levels(key, (32, 64, 128, 256, 512), len(strides))
    ratios, ratio_errors = settings.get_levels(
        "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS", (0.5, 1, 2), len(strides)
    )
    thresholds = settings.get_floats(f"MODEL.{head}.IOU_THRESHOLDS", stock_thresholds)
    offset = settings.get_floats("MODEL.ANCHOR_GENERATOR.OFFSET", 0)[0]
    if not 0 <= offset < 1:
        settings.raise_error("MODEL.ANCHOR_GENERATOR.OFFSET", "must be at least 0 and under 1")
    return Config(
        detector="faster-rcnn-fpn" if name == "faster-rcnn" and len(strides) > 1 else name,
        framework="detectron2",
        strides=strides,
        anchors=ProductAnchors(sizes, ratios),
        iou_thresholds=(thresholds[0], thresholds[-1]),
        cell_centre=offset or None,
        anchors_key=settings.format_location(key),
        anchor_errors=errors + ratio_errors,
        is_patched=bool(errors + ratio_errors),
        **_read_resize(settings),
    )


def _read_strides(
    settings: _Settings, key: str, default: list[str], given: Integers | None
) -> Integers:
    location, levels = settings.format_location(key), []
    is_dilated = settings.get_setting("MODEL.RESNETS.RES5_DILATION") == 2
    for name in map(str, settings.get_items(key, default)):
        if re.fullmatch(r"(p|res)[1-9]", name):
            levels.append(FeatureMap(16 if is_dilated and name == "res5" else 2 ** int(name[-1])))
        else:
            levels.append(FeatureMap(unknown_layer=f"{location}: {name}"))
    return tuple(resolve_strides(levels, given, location))


def _read_resize(settings: _Settings) -> Fields:
    """The fields of a Config that say how training images are resized."""
    sides = tuple(map(int, settings.get_floats("INPUT.MIN_SIZE_TRAIN", 800)))
    if not any(sides):  # The maximum does not apply either.
        return {"resize": "none"}
    longest = int(settings.get_floats("INPUT.MAX_SIZE_TRAIN", 1333)[0])
    # Of several sizes the largest, which is the one that it tests at.
    imgsz = min(longest, limits.INPUT_SIDE_PX), min(max(sides), longest)
    return {"imgsz": imgsz, "short_sides": tuple(side for side in sides if side > 0) or None}


def _format_export(detector: Detector) -> str:
    """Only keys that the anchors depend on, to be merged over the model's config."""
    preset, strides = get_preset(detector.name, "detectron2"), detector.strides
    if len({*preset.strides, preset.finer_stride} & {*strides}) < len(strides):
        raise IncompatibleError(f"has no features with the strides {list(strides)}")
    if detector.grid.center >= 1:
        raise IncompatibleError("needs an OFFSET, the config's `cell_centre`, under 1")
    anchors = detector.anchors.to_mapping()
    names = ", ".join(f'"p{stride.bit_length() - 1}"' for stride in strides)
    features = f"IN_FEATURES: [{names}]  # strides {list(strides)}"
    if len(preset.strides) == 1:
        features = "# IN_FEATURES must be one map of stride 16: res4, or a dilated res5."
    return f"""\
MODEL:
{_P2_LINES if preset.finer_stride in strides else ""}\
  ANCHOR_GENERATOR:
    SIZES: {format_row(anchors["sizes"])}
    ASPECT_RATIOS: {format_row(anchors["aspect_ratios"])}
    OFFSET: {float(detector.grid.center)}
  {"RPN" if detector.two_stage else "RETINANET"}:
    IOU_THRESHOLDS: {format_row(get_matcher_settings(detector)["iou_thresholds"])}
    {features}
{_format_input(detector.resize, preset.resize)}
"""


def _format_input(resize: Resize, stock: Resize) -> str:
    if resize.mode == "none":
        return "INPUT:\n  MIN_SIZE_TRAIN: (0,)"
    (longest, short), sides = resize.imgsz, resize.short_sides or stock.short_sides
    if (longest, short, sides) == (1333, 800, stock.short_sides):
        return "# Fitted for a largest MIN_SIZE_TRAIN of 800, and MAX_SIZE_TRAIN 1333."
    # At the limit, `longest` stands for a config that has no maximum.
    text = f"\n  MAX_SIZE_TRAIN: {longest}" if longest < limits.INPUT_SIDE_PX else ""
    if min(max(sides), longest) != short:  # A model must be tested at the size that it trains at.
        sides = tuple(max(round(side * short / max(sides)), 1) for side in sides)
        text += f"\n  MIN_SIZE_TEST: {short}\n  MAX_SIZE_TEST: {longest}"
    return f"INPUT:\n  MIN_SIZE_TRAIN: {sides}{text}"


FRAMEWORKS = [
    Framework(
        "detectron2",
        default_detector="retinanet",
        format_export=_format_export,
        extra_resize_modes=("none",),
        recognize_file=lambda file: bool(file.keys & {"MODEL", "_BASE_"}),
        read_file=_read_config,
    )
]
