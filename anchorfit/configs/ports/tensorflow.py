"""The TensorFlow Object Detection API's pipeline.config, which is in protobuf's text format.

A setting's key is `block.field`. A block's own name holds the names of the blocks inside it.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Fields
from anchorfit.configs import Edit, Framework, ModelFile
from anchorfit.configs.config import Config
from anchorfit.configs.ports import SettingsReader, build_framework, list_levels
from anchorfit.configs.rows import format_value
from anchorfit.detectors import Detector, ResizeMode
from anchorfit.detectors.anchors import LayerAnchors, PyramidAnchors, compute_octave_scales
from anchorfit.errors import ConfigError

_TOKEN = re.compile(
    r"""(?P<indent> \s*+ ) (?:
        \#[^\r\n]* | \Z | (?P<close> \} )
        | (?P<key> \w++ ) [\s:]*+ (?: \#[^\r\n]*+ \s*+ )*+
          (?: \{ | (?P<value> \[[^][]*\] | [-+.\w]+
                    | (?: \s*+ "(?:[^"\\\n]|\\.)*+" | \s*+ '(?:[^'\\\n]|\\.)*+' )+ ))
        | (?P<invalid> . )
    ) (?: [ \t]*+ [,;] )?""",
    re.VERBOSE,
)
_DEFAULTS = """
ssd_anchor_generator { min_scale: 0.2 max_scale: 0.95 reduce_boxes_in_lowest_layer: true }
multiscale_anchor_generator { min_level: 3 max_level: 7 anchor_scale: 4 scales_per_octave: 2 }
fpn { min_level: 3 max_level: 7 } bifpn { min_level: 3 max_level: 7 }
fixed_shape_resizer { height: 300 width: 300 }
keep_aspect_ratio_resizer { min_dimension: 600 max_dimension: 1024 }
argmax_matcher { matched_threshold: 0.5 unmatched_threshold: 0.5 }
"""
_FRAMEWORK = "a TensorFlow pipeline.config"
_SUPPORTED = {
    "model": "ssd",
    "anchor_generator": "ssd_anchor_generator|multiscale_anchor_generator",
    "image_resizer": "fixed_shape_resizer|keep_aspect_ratio_resizer",
    "similarity_calculator": "iou_similarity",
    "argmax_matcher.force_match_for_each_row": "true",
    "argmax_matcher.negatives_lower_than_unmatched": "true|",
    "argmax_matcher.ignore_thresholds": "false|",
    "feature_extractor.pad_to_multiple": "1|",
    "ssd_anchor_generator.num_layers": "6|",
    "ssd_anchor_generator.height_stride": "",
    "ssd_anchor_generator.height_offset": "",
    "ssd_anchor_generator.base_anchor_height": r"1(\.0*)?|",
    "ssd_anchor_generator.base_anchor_width": r"1(\.0*)?|",
    "ssd_anchor_generator.interpolated_scale_aspect_ratio": r"1(\.0*)?|",
}
# The backbones whose six feature maps have strides of 16 to 512.
_SSD_BACKBONES = r"ssd_(mobilenet_(v[123]|edgetpu)|mobiledet|inception_v2)(?!.*fpn).*"
_RESIZERS = {
    "stretch": ("fixed_shape_resizer", "fixed_shape_resizer.width", "fixed_shape_resizer.height"),
    "letterbox": (
        "keep_aspect_ratio_resizer",
        "keep_aspect_ratio_resizer.min_dimension",
        "keep_aspect_ratio_resizer.max_dimension",
    ),
}
_THRESHOLD_KEYS = ("argmax_matcher.unmatched_threshold", "argmax_matcher.matched_threshold")


def _find_entries(text: str, name: str = "") -> dict[str, list[re.Match[str]]]:
    """The tokens of each key. The key `block.` has the token that opens the block."""
    entries, blocks = defaultdict(list), [""]
    for token in _TOKEN.finditer(text):
        if token["value"]:
            entries[f"{blocks[-1]}.{token['key']}"].append(token)
        elif token["key"]:
            entries[blocks[-1]].append(token)
            entries[f"{token['key']}."].append(token)
            blocks.append(token["key"])
        elif token["close"] and len(blocks) > 1:
            blocks.pop()
        elif token["close"] or token["invalid"] or (token.end() == len(text) and len(blocks) > 1):
            line_number = text.count("\n", 0, token.end()) + 1
            raise ConfigError(
                f"{name}:{line_number}: cannot be read as {_FRAMEWORK}. Check the braces, and the "
                "`key: value` entry on that line."
            )
    return entries


def _parse_pipeline(file: ModelFile) -> Fields:
    settings = {}
    for key, tokens in (_find_entries(_DEFAULTS) | _find_entries(file.text, file.name)).items():
        text = "\n".join(token["value"] or token["key"] for token in tokens)
        settings[key] = " ".join(re.sub(r"""#.*|[][,"']""", " ", text).lower().split())
    reader = SettingsReader(settings, file.name)
    reader.require_supported(_SUPPORTED, _FRAMEWORK)
    is_ssd = settings["anchor_generator"] == "ssd_anchor_generator"
    supported = {"feature_extractor.type": _SSD_BACKBONES if is_ssd else ".*fpn.*"}
    if not is_ssd:
        pyramid = "bifpn" if "bifpn" in settings.get("feature_extractor", "") else "fpn"
        for key in ("min_level", "max_level"):
            supported[f"{pyramid}.{key}"] = re.escape(
                settings[f"multiscale_anchor_generator.{key}"]
            )
    reader.require_supported(supported, _FRAMEWORK)
    return settings


def _build_config(reader: SettingsReader) -> Config:
    settings = reader.settings
    mode: ResizeMode = "stretch" if "fixed" in settings["image_resizer"] else "letterbox"
    width, height = map(reader.read_integer, _RESIZERS[mode][1:])
    if mode == "letterbox":  # Only a square with padding has the same anchors on every image.
        supported = {
            "keep_aspect_ratio_resizer.min_dimension": str(height),
            "keep_aspect_ratio_resizer.pad_to_max_dimension": "true",
        }
        reader.require_supported(supported, _FRAMEWORK)
    negative, positive = (reader.read_numbers(key)[0] for key in _THRESHOLD_KEYS)
    is_ssd = settings["anchor_generator"] == "ssd_anchor_generator"
    return replace(
        _build_ssd_config(reader) if is_ssd else _build_multiscale_config(reader),
        imgsz=(width, height),
        resize=mode,
        iou_thresholds=(negative, positive),
        max_boxes=reader.read_integer("train_input_reader.max_number_of_boxes", default=100),
    )


def _build_ssd_config(reader: SettingsReader) -> Config:
    prefix, settings = "ssd_anchor_generator.", reader.settings
    if f"{prefix}scales" not in settings:
        low, high = (reader.read_numbers(f"{prefix}{end}_scale")[0] for end in ("min", "max"))
        settings[f"{prefix}scales"] = np.linspace(low, high, 6).tolist()
    anchors = LayerAnchors(
        reader.read_numbers(f"{prefix}scales"),
        reader.read_numbers(f"{prefix}aspect_ratios"),
        settings[f"{prefix}reduce_boxes_in_lowest_layer"] in ("true", "t", "1"),
    )
    return Config("ssd-mobilenet", anchors=anchors)


def _build_multiscale_config(reader: SettingsReader) -> Config:
    strides = reader.read_strides("multiscale_anchor_generator.")
    count = reader.read_integer("multiscale_anchor_generator.scales_per_octave", limits.ANCHORS)
    anchors = PyramidAnchors(
        reader.read_numbers("multiscale_anchor_generator.anchor_scale") * len(strides),
        compute_octave_scales(count),
        reader.read_numbers("multiscale_anchor_generator.aspect_ratios"),
    )
    return Config("ssd-fpnlite", strides=strides, anchors=anchors)


def _list_settings(detector: Detector) -> Fields:
    values, levels, resize = detector.anchors.to_mapping(), list_levels(detector), detector.resize
    if "layer_scales" in values:
        settings: Fields = {
            "anchor_generator": "ssd_anchor_generator",
            "ssd_anchor_generator.scales": list(values["layer_scales"]),
            "ssd_anchor_generator.reduce_boxes_in_lowest_layer": format_value(
                values["reduce_boxes_in_lowest_layer"]
            ),
        }
    else:
        settings = {
            "anchor_generator": "multiscale_anchor_generator",
            "multiscale_anchor_generator.min_level": levels[0],
            "multiscale_anchor_generator.max_level": levels[-1],
            "multiscale_anchor_generator.anchor_scale": values["anchor_scale"][0],
            "multiscale_anchor_generator.scales_per_octave": len(values["scales"]),
        }
    resizer, *size_keys = _RESIZERS.get(resize.mode, _RESIZERS["stretch"])
    return {
        **settings,
        f"{settings['anchor_generator']}.aspect_ratios": list(values["aspect_ratios"]),
        "image_resizer": resizer,
        **dict(zip(size_keys, resize.imgsz, strict=True)),
        "keep_aspect_ratio_resizer.pad_to_max_dimension": "true",
        "matcher": "argmax_matcher",
        **dict(zip(_THRESHOLD_KEYS, vars(detector.matcher)["iou_thresholds"], strict=True)),
        "argmax_matcher.force_match_for_each_row": "true",
    }


def _format_blocks(settings: Fields) -> str:
    text = (
        "# These replace the blocks in model { ssd { } }. An `fpn` block needs the same levels.\n"
    )
    for parent in ("anchor_generator", "image_resizer", "matcher"):
        block = settings[parent]
        lines = "".join(
            f"    {key.partition('.')[2]}: {value}\n"
            for key, value in settings.items()
            if key.startswith(block)
        )
        text += f"{parent} {{\n  {block} {{\n{lines}  }}\n}}\n"
    return text


def _edit_entry(file: ModelFile, key: str, value: object) -> list[Edit]:
    """Replace the first value and delete its repeats, or else add the field to its block."""
    entries, (block, _, field) = _find_entries(file.text), key.rpartition(".")
    if block and entries[key]:
        first, *repeats = entries[key]
        return [(*first.span("value"), str(value)), *((*token.span(), "") for token in repeats)]
    return [
        (token.end(), token.end(), f"{token['indent']}  {field}: {value}")
        for token in entries[f"{block}."]
    ]


FRAMEWORKS: list[Framework] = [
    build_framework(
        "tensorflow",
        "ssd-fpnlite",
        _list_settings,
        _build_config,
        _format_blocks,
        "python model_main_tf2.py --pipeline_config_path {path} --model_dir OUTPUT",
        _parse_pipeline,
        _edit_entry,
        recognize_file=lambda file: (
            not file.keys
            and bool(re.search(r"(?m)^[ \t]*(model|train_config)[ \t:]*\{", file.text))
        ),
        extra_resize_modes=("letterbox",),
        stores_input_size=True,
    )
]
