"""Two Keras projects: keras-retinanet's config.ini, and matterport Mask R-CNN's attributes."""

import configparser
import re

import numpy as np

from anchorfit.arrays import Fields, Integers
from anchorfit.configs import Edit, Framework, ModelFile
from anchorfit.configs.config import Config
from anchorfit.configs.ports import SettingsReader, build_framework, list_levels
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import PyramidAnchors
from anchorfit.errors import ConfigError

_SECTION = "[anchor_parameters]"
_INI_TEMPLATE = """\
# Give this file to both retinanet-train and retinanet-convert-model, with --config.
[anchor_parameters]
sizes = {sizes}
strides = {strides}
ratios = {ratios}
scales = {scales}

[pyramid_levels]
levels = {levels}
"""
_MATTERPORT_TEMPLATE = """\
# Attributes of your subclass of mrcnn.config.Config, for both training and inference.
RPN_ANCHOR_SCALES = {sizes}
RPN_ANCHOR_RATIOS = {ratios}
RPN_ANCHOR_STRIDE = 1
IMAGE_RESIZE_MODE = "square"
IMAGE_MIN_DIM = {imgsz[1]}
IMAGE_MAX_DIM = {imgsz[0]}
IMAGE_MIN_SCALE = 0
"""


def _parse_ini(file: ModelFile) -> Fields:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(file.text, file.name)
        settings = dict(parser.items("anchor_parameters"))
        if settings.keys() != {"sizes", "strides", "ratios", "scales"}:
            raise configparser.Error(f"{_SECTION} takes exactly sizes, strides, ratios and scales.")
    except configparser.Error as error:
        raise ConfigError(f"{file.name}: is not a valid keras-retinanet config: {error}") from error
    return settings | {"levels": parser.get("pyramid_levels", "levels", fallback="3 4 5 6 7")}


def _build_ini_config(reader: SettingsReader) -> Config:
    """Values have single spaces between them, so a comma or a comment stops the trainer too."""
    reader.require_supported({"levels": "(2 )?3 4 5( 6( 7)?)?"}, "keras-retinanet")
    strides = tuple(2 ** int(level) for level in reader.read_numbers("levels"))
    # The feature maps follow the levels; other strides would misplace the anchors on them.
    if reader.settings["strides"] != (expected := " ".join(map(str, strides))):
        reader.raise_error("strides", f"must be {expected}, the strides of the pyramid levels")
    if not re.fullmatch(re.sub(r"\d+", "[0-9]+", expected), reader.settings["sizes"]):
        reader.raise_error("sizes", "must be an integer for each stride, with one space between")
    anchors = _build_anchors(reader, strides)
    return Config("retinanet", "keras-retinanet", strides=strides, anchors=anchors)


def _build_anchors(reader: SettingsReader, strides: Integers) -> PyramidAnchors:
    bases = tuple(np.divide(reader.read_numbers("sizes"), strides).round(6).tolist())
    return PyramidAnchors(bases, reader.read_numbers("scales"), reader.read_numbers("ratios"))


def _list_settings(detector: Detector) -> Fields:
    values = detector.anchors.to_mapping()
    return {
        "sizes": np.multiply(values["anchor_scale"], detector.strides).round().astype(int).tolist(),
        "strides": detector.strides,
        "ratios": list(values["aspect_ratios"]),
        "scales": values["scales"],
        "levels": list_levels(detector),
    }


def _edit_ini_entry(file: ModelFile, key: str, value: str) -> list[Edit]:
    pattern = re.compile(rf"(?im)^[ \t]*{key}[ \t]*[=:][ \t]*([^\r\n]*)")
    entry = pattern.search(file.text, file.text.index(_SECTION))
    return [(*entry.span(1), value)] if entry else []


FRAMEWORKS: list[Framework] = [
    build_framework(
        "keras-retinanet",
        "retinanet",
        lambda detector: {k: " ".join(map(str, v)) for k, v in _list_settings(detector).items()},
        _build_ini_config,
        _INI_TEMPLATE.format_map,
        "retinanet-train --config {path} --image-min-side {detector.resize.imgsz[1]} "
        "--image-max-side {detector.resize.imgsz[0]}{no_resize} csv ANNOTATIONS CLASSES",
        _parse_ini,
        _edit_ini_entry,
        recognize_file=lambda file: _SECTION in file.text,
        extra_resize_modes=("none",),
    ),
    build_framework(
        "matterport",
        "mask-rcnn",
        lambda detector: _list_settings(detector) | {"scales": 1, "imgsz": detector.resize.imgsz},
        lambda reader: Config(
            "mask-rcnn", "matterport", anchors=_build_anchors(reader, reader.settings["strides"])
        ),
        _MATTERPORT_TEMPLATE.format_map,
    ),
]
