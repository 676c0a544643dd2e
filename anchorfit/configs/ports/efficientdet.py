"""EfficientDet's YAML files: google/automl's hparams, and zylo117's project files."""

import ast
import math
import operator
from dataclasses import replace
from typing import Any

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Fields, Rows
from anchorfit.configs import Edit, Framework, ModelFile
from anchorfit.configs.config import Config, build_detector
from anchorfit.configs.ports import SettingsReader, build_framework, list_levels
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import PyramidAnchors, compute_octave_scales
from anchorfit.io.yaml_document import convert_node, find_node_end

_DEFAULT_MODEL = "efficientdet-d0"  # in both trainers
_AUTOML_KEYS = (
    "anchor_scale aspect_ratios num_scales image_size max_instances_per_image label_map "
    "var_freeze_expr moving_average_decay"
)
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}


def _build_stock_config(reader: SettingsReader, framework: str) -> Config:
    if name := reader.settings.get("name"):
        return Config(str(name), framework)
    message = f"{reader.name} names no model, so this is for {_DEFAULT_MODEL}. See --detector."
    return Config(_DEFAULT_MODEL, framework).with_notice("detector", message)


def _read_pairs(reader: SettingsReader, key: str) -> Rows:
    pairs = reader.validate_value(key, reader.settings[key], list[tuple[Any, Any]], "pairs")
    return tuple(SettingsReader({key: [*pair]}, reader.name).read_numbers(key) for pair in pairs)


def _build_automl_config(reader: SettingsReader) -> Config:
    config = _build_stock_config(reader, "automl")
    reader.settings = settings = _list_automl_settings(build_detector(config)) | reader.settings
    reader.require_supported({"target_size": ""}, "automl")
    # The size is one number, WxH or, in a config that the trainer saved, height and width.
    size = settings["image_size"]
    settings["image_size"] = size[::-1] if isinstance(size, list) else str(size).lower().split("x")
    sides, strides = reader.read_numbers("image_size"), reader.read_strides()
    bases = reader.read_numbers("anchor_scale")
    has_pairs = str(settings["aspect_ratios"]).startswith("[[")
    anchors = PyramidAnchors(
        bases if isinstance(settings["anchor_scale"], list) else bases * len(strides),
        compute_octave_scales(reader.read_integer("num_scales", limits.ANCHORS)),
        _read_pairs(reader, "aspect_ratios") if has_pairs else reader.read_numbers("aspect_ratios"),
    )
    return replace(
        config,
        imgsz=(int(sides[0]), int(sides[-1])),
        strides=strides,
        anchors=anchors,
        max_boxes=reader.read_integer("max_instances_per_image", default=100),
    )


def _list_automl_settings(detector: Detector) -> Fields:
    values, levels = detector.anchors.to_mapping(), list_levels(detector)
    (width, height), bases = detector.resize.imgsz, values["anchor_scale"]
    return {
        "image_size": width if width == height else f"{width}x{height}",
        "min_level": levels[0],
        "max_level": levels[-1],
        "anchor_scale": bases[0] if len(set(bases)) == 1 else list(bases),
        "num_scales": len(values["scales"]),
        "aspect_ratios": np.array(values["aspect_ratios"]).tolist(),
    }


def _compute_arithmetic(node: ast.expr) -> Any:
    """The value of numbers, lists and arithmetic. Any other Python is refused, not run."""
    match node:
        case ast.Constant(int() | float() as value):
            return float(value)
        case ast.List(items) | ast.Tuple(items):
            return list(map(_compute_arithmetic, items))
        case ast.UnaryOp(ast.USub(), operand):
            return -_compute_arithmetic(operand)
        case ast.BinOp(left, symbol, right):
            return _OPERATORS[type(symbol)](_compute_arithmetic(left), _compute_arithmetic(right))
    raise ValueError


def _build_zylo117_config(reader: SettingsReader) -> Config:
    for key in ("anchors_scales", "anchors_ratios"):
        try:
            tree = ast.parse(reader.settings[key].strip(" '"), mode="eval")
            reader.settings[key] = list(_compute_arithmetic(tree.body))
        except Exception:  # The parser and float arithmetic raise many kinds, MemoryError too.
            reader.raise_error(key, "must be a quoted list of numbers, with only + * / and **")
    config = _build_stock_config(reader, "zylo117")
    anchors = PyramidAnchors(
        build_detector(config).anchors.to_mapping()["anchor_scale"],
        reader.read_numbers("anchors_scales"),
        _read_pairs(reader, "anchors_ratios"),
    )
    return replace(config, anchors=anchors)


def _list_zylo117_settings(detector: Detector) -> Fields:
    values = detector.anchors.to_mapping()
    return {
        "anchors_scales": f"'{list(values['scales'])}'",
        "anchors_ratios": f"'{list(values['aspect_ratios'])}'",
    }


def _parse_yaml(file: ModelFile) -> Any:
    return convert_node(file.document.root)


def _format_yaml(settings: Fields) -> str:
    return "".join(f"{key}: {value}\n" for key, value in settings.items())


def _edit_yaml_entry(file: ModelFile, key: str, value: object) -> list[Edit]:
    if entry := file.document.find_entry(key):
        return [(entry[0].end_mark.index, find_node_end(entry[1]), f": {value}")]
    start = file.document.root.start_mark.index
    return [(start, start, f"{key}: {value}" + ("\r\n" if "\r\n" in file.text else "\n"))]


FRAMEWORKS: list[Framework] = [
    build_framework(
        "zylo117",
        _DEFAULT_MODEL,
        _list_zylo117_settings,
        _build_zylo117_config,
        _format_yaml,
        "python train.py -c {coefficient} --project={stem}",
        _parse_yaml,
        _edit_yaml_entry,
        recognize_file=lambda file: "anchors_ratios" in file.keys,
    ),
    build_framework(
        "automl",
        _DEFAULT_MODEL,
        _list_automl_settings,
        _build_automl_config,
        _format_yaml,
        "python -m tf2.train --model_name {detector.name} --hparams {path} "
        "--train_file_pattern TRAIN_TFRECORDS --val_file_pattern VAL_TFRECORDS --model_dir OUTPUT",
        _parse_yaml,
        _edit_yaml_entry,
        recognize_file=lambda file: (
            file.framework == "automl" or not file.keys.isdisjoint(_AUTOML_KEYS.split())
        ),
        stores_input_size=True,
    ),
]
