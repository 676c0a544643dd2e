"""Darknet .cfg files, as AlexeyAB's parser reads them, and keras-yolo3's anchors file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import batched, cycle
from pathlib import Path
from typing import NoReturn

from anchorfit import limits
from anchorfit.arrays import Pair, Row
from anchorfit.configs import Edit, Framework, IncompatibleError, ModelFile
from anchorfit.configs.config import Config, get_matcher_settings
from anchorfit.configs.layers import Layer, resolve_strides, trace_strides
from anchorfit.configs.rows import (
    build_masked_anchors,
    format_number,
    get_free_anchors,
    require_positive,
)
from anchorfit.configs.trainers import TrainingFiles, format_command, list_install_steps
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.detectors.presets import get_preset
from anchorfit.errors import ConfigError
from anchorfit.findings import Finding, Step
from anchorfit.io.files import detect_encoding

_HEAD_OUTPUTS = {"yolo": 5, "Gaussian_yolo": 9, "region": 5}  # per anchor, besides the classes
_STRIDED_LAYERS = r"conv(olutional|_lstm)?|crnn|max(pool)?|local_avg(pool)?"
_SIZE_PRESERVING_LAYERS = (
    "yolo|Gaussian_yolo|region|shortcut|dropout|activation|batchnorm|lrn|normalization|empty"
    "|silence|history|route|scale_channels|sam"
)
_SOURCE_KEYS = {"route": "layers", "scale_channels": "from", "sam": "from"}
_YOLOR_LAYERS = r"implicit_(mul|add)|(control|shift)_channels"
_OPTION = r"\s*(\w+)\s*=[ \t]*((?:[^#;\r\n]*[^#;\s])?)"
_UNSET_SIDE = 0.5  # what Darknet leaves in an anchor that the file does not give
_RANDOM_FACTOR = 1.4  # by which `random=1` multiplies and divides the input size
_KERAS_PRESETS = {9: "yolov3", 6: "yolov3-tiny"}  # by the number of anchors


@dataclass(frozen=True)
class _Option:
    value: str  # without whitespace, which Darknet deletes: `10,13 16,30` holds 1316
    line: int
    span: tuple[int, int]


@dataclass(frozen=True)
class _Section:
    kind: str
    file_name: str
    line: int
    heading: re.Match[str]  # its whole line
    options: dict[str, _Option] = field(default_factory=dict)

    def format_location(self, key: str = "") -> str:
        line = self.options[key].line if key in self.options else self.line
        return f"{self.file_name}:{line}: `{key or f'[{self.kind}]'}`"

    def raise_error(self, key: str, problem: str) -> NoReturn:
        raise ConfigError(f"{self.format_location(key)} {problem}.")

    def build_error(self, key: str, problem: str) -> Finding:
        return Finding("error", key or "syntax", f"{self.format_location(key)} {problem}.")

    def get_text(self, key: str) -> str:
        return self.options[key].value if key in self.options else ""

    def get_numbers(self, key: str) -> list[float]:
        items = text.rstrip(",").split(",") if (text := self.get_text(key)) else []
        if not all(re.fullmatch(r"[-+]?([0-9]{1,12}\.?[0-9]*|\.[0-9]+)", item) for item in items):
            self.raise_error(key, "must be numbers with commas between them")
        return [*map(float, items)]

    def get_number(self, key: str, default: float = 0) -> float:
        return next(iter(self.get_numbers(key)), default)

    def get_count(self, key: str, default: int = 0) -> int:
        value = int(self.get_number(key, default))
        return value if value > 0 else self.raise_error(key, "must be set to 1 or more")


@dataclass(frozen=True)
class _Head:
    section: _Section
    previous: _Section  # the layer above, whose `filters` must match the head
    stride: int

    @property
    def unit_px(self) -> float:
        """YOLOv2 measures anchors in cells."""
        return self.stride if self.section.kind == "region" else 1

    def count_filters(self, anchor_count: int) -> int:
        outputs = _HEAD_OUTPUTS[self.section.kind] + self.section.get_count("classes", 20)
        return anchor_count * outputs


def _parse_cfg(file: ModelFile) -> tuple[list[_Section], list[_Head]]:
    """Every section, [net] first, and the heads, finest first."""
    sections: list[_Section] = []
    for number, line in enumerate(re.finditer(r"[^\r\n]*(\r\n|\r|\n|$)", file.text), start=1):
        if heading := re.match(r"[\s\ufeff]*\[(\w+)\]", line[0]):
            sections.append(_Section(heading[1], file.name, number, line))
        elif sections and (option := re.compile(_OPTION).match(file.text, *line.span())):
            value = _Option("".join(option[2].split()), number, option.span(2))
            sections[-1].options.setdefault(option[1], value)
    if not sections or sections[0].kind not in ("net", "network"):
        raise ConfigError(f"{file.name}: does not start with [net], so it is not a Darknet model.")
    maps = trace_strides(_build_layer(layer, index) for index, layer in enumerate(sections[1:]))
    indices = [index for index, layer in enumerate(sections[1:]) if layer.kind in _HEAD_OUTPUTS]
    if not indices:
        raise ConfigError(f"{file.name}: has no [yolo] or [region] section, so it has no anchors.")
    indices.sort(key=lambda index: maps[index].stride)
    strides = resolve_strides([maps[i] for i in indices], file.strides, file.name)
    heads = zip(indices, strides, strict=True)
    return sections, [_Head(sections[i + 1], sections[i], stride) for i, stride in heads]


def _build_layer(section: _Section, index: int) -> Layer:
    kind, key = section.kind, _SOURCE_KEYS.get(section.kind, "")
    if re.fullmatch(_YOLOR_LAYERS, kind):
        section.raise_error(
            "",
            "is a layer of YOLOR, whose cfgs anchorfit neither reads nor writes. YOLOR matches as "
            "YOLOv5 does: fit with --detector yolov5, and copy the anchors into each [yolo]",
        )
    inputs = [int(n + index if n < 0 else n) for n in section.get_numbers(key)]
    if not all(0 <= source < index for source in inputs):
        section.raise_error(key, "points to no earlier layer")
    step = int(section.get_number("stride", 2 if kind == "upsample" else 1))
    factor: float | None = None
    if re.fullmatch(_SIZE_PRESERVING_LAYERS, kind) or section.get_number("maxpool_depth"):
        factor = 1
    elif kind in ("upsample", "reorg", "reorg3d") and step:
        grows = step > 0 if kind == "upsample" else section.get_number("reverse")
        factor = abs(step) ** (-1 if grows else 1)
    elif re.fullmatch(_STRIDED_LAYERS, kind):
        step_x = section.get_number("stride_x", step)
        factor = step_x if step_x == section.get_number("stride_y", step) else None
    return Layer(inputs or [index - 1], factor, section.format_location())


def _read_cfg(file: ModelFile) -> Config:
    sections, heads = _parse_cfg(file)
    net, first = sections[0], heads[0].section
    patches: list[Finding] = []
    lists = tuple(_read_anchor_list(head, patches) for head in heads)
    masks = [
        _read_mask(head.section, len(row) // 2, patches)
        for head, row in zip(heads, lists, strict=True)
    ]
    errors = [*patches, *_find_filter_errors(heads, masks)]
    has_own_lists = len(set(lists)) > 1
    message = (
        f"{first.format_location('anchors')} differs between heads. Each head picks a box's best "
        "anchor from its own list, so a box may train on several heads, or on none."
    )
    config = Config(
        imgsz=(net.get_count("width"), net.get_count("height")),
        strides=tuple(head.stride for head in heads),
        anchors=build_masked_anchors(lists if has_own_lists else lists[:1], masks),
        num_classes=min(head.section.get_count("classes", 20) for head in heads),
        anchors_key=first.format_location("mask" if "mask" in first.options else "anchors"),
        anchor_errors=tuple({error.code: error for error in errors[::-1]}.values()),
        anchor_warnings=(Finding("warning", "heads-differ", message),) if has_own_lists else (),
        is_patched=bool(patches),
    )
    if file.detector and get_preset(file.detector).has_hyp:  # PyTorch ports use YOLOv5's rules.
        return replace(config, detector=file.detector)
    thresholds = tuple(head.section.get_number("iou_thresh", 1) for head in heads)
    is_v4 = min(thresholds) < 1 or "scale_x_y" in first.options
    name = ("yolov4" if is_v4 else "yolov3") + ("-tiny" if len(heads) == 2 else "")
    # The loader takes its settings from the last head in the file.
    last = max((head.section for head in heads), key=lambda section: section.line)
    is_letterbox = net.get_number("letter_box")
    message = (
        f"{net.format_location('mosaic')} with `letter_box=1` stops Darknet since September 2023. "
        "Set one of the two to 0."
    )
    has_conflict = is_letterbox and net.get_number("mosaic")
    return replace(
        config,
        detector="yolov2" if first.kind == "region" else name,
        resize="letterbox" if is_letterbox else "stretch",
        iou_thresh=(thresholds if len(set(thresholds)) > 1 else thresholds[:1]) if is_v4 else None,
        scale_range=_compute_scale_range(last),
        max_boxes=last.get_count("max", 200),
        setup_errors=tuple(_find_setup_errors(file, sections, last)),
        setup_warnings=(Finding("warning", "mosaic", message),) if has_conflict else (),
    )


def _read_anchor_list(head: _Head, errors: list[Finding]) -> Row:
    section = head.section
    values, count = section.get_numbers("anchors"), section.get_count("num", 1)
    if count > limits.ANCHORS:
        section.raise_error("num", f"is past the limit of {limits.ANCHORS}")
    require_positive((tuple(values),), section.format_location("anchors"))
    if len(values) != 2 * count:
        problem = f"is {count}, but `anchors` has {len(values)} values; check both, and the commas"
        errors.append(section.build_error("num", problem))
    sides = (values + [_UNSET_SIDE] * 2 * count)[: 2 * count]
    return tuple(round(side * head.unit_px, 6) for side in sides)


def _find_filter_errors(heads: list[_Head], masks: list[list[int]]) -> Iterator[Finding]:
    for head, mask in zip(heads, masks, strict=True):
        filters, expected = head.previous.get_number("filters", 1), head.count_filters(len(mask))
        if filters != expected and head.previous.kind.startswith("conv"):
            problem = f"is {filters:g}, but should be {expected} for the head's anchors and classes"
            yield head.previous.build_error("filters", problem)


def _read_mask(section: _Section, count: int, errors: list[Finding]) -> list[int]:
    mask = [*map(int, section.get_numbers("mask") or range(count))]
    if section.get_text("mask").endswith(","):
        errors.append(section.build_error("mask", "ends in a comma, which counts as an anchor"))
    if not all(0 <= index < count for index in mask):
        errors.append(section.build_error("mask", f"must hold indices under `num`, {count}"))
    return [min(max(index, 0), count - 1) for index in mask]


def _compute_scale_range(head: _Section) -> Pair:
    """`random` scales the input, and `resize` the crop; a `resize` under 1 only shrinks."""
    factor, resize = head.get_number("random"), head.get_number("resize") or 1
    factor = _RANDOM_FACTOR if factor == 1 else factor or 1
    factor = max(factor, 1 / factor)
    return round(min(resize, 1 / resize) / factor, 3), round(max(resize, 1) * factor, 3)


def _find_setup_errors(
    file: ModelFile, sections: list[_Section], last: _Section
) -> Iterator[Finding]:
    """What crashes Darknet, or corrupts its training, whatever the anchors."""
    if detect_encoding(file.path) != "utf-8" or "\n" not in file.text:
        problem = "crashes Darknet unless the file is UTF-8, with LF or CRLF and no byte order mark"
        yield sections[0].build_error("", f"{problem}. Save it that way")
    max_boxes = last.get_count("max", 200)
    for section in sections:
        if not re.fullmatch(r"\s*\[\w+\]\s*", section.heading[0], re.ASCII):
            yield section.build_error("", "has other text on its line, which crashes Darknet")
        if section.kind in _HEAD_OUTPUTS and section.get_count("max", 200) != max_boxes:
            yield section.build_error(
                "max",
                f"is not the last head's {max_boxes}, so this head reads the labels at wrong "
                "offsets and loses most of its positives. Give every head the same `max`",
            )


def _format_pairs(wh_px: tuple[Pair, ...], unit_px: float = 1) -> str:
    return ",  ".join(
        f"{format_number(w / unit_px)},{format_number(h / unit_px)}" for w, h in wh_px
    )


def _format_cfg(detector: Detector) -> str:
    (width, height), in_cells = detector.resize.imgsz, detector.grid.sizes_in_cells
    # Darknet stops if `letter_box` and `mosaic` are both set.
    letter_box = "1\nmosaic=0" if detector.resize.mode == "letterbox" else "0"
    text = f"[net]\nwidth={width}\nheight={height}\nletter_box={letter_box}\n"
    thresholds = cycle(get_matcher_settings(detector)["iou_thresh"])
    heads = zip(detector.strides, get_free_anchors(detector).by_head, thresholds, strict=False)
    for stride, (wh_px, mask), threshold in heads:
        heading = f"[yolo]\nmask = {','.join(map(str, mask))}"
        text += (
            f"\n# The head of stride {stride}. The layer above it needs filters = {len(mask)} * "
            f"(classes + 5).\n{'[region]\nbias_match=1' if in_cells else heading}\n"
            f"anchors = {_format_pairs(wh_px, stride if in_cells else 1)}\nnum={len(wh_px)}\n"
            f"max={detector.box_filter.max_boxes}\n"
        )
        if threshold < 1:
            text += f"iou_thresh={format_number(threshold)}\n"
    return text


def _list_edits(file: ModelFile, detector: Detector) -> list[Edit]:
    (net, *_), heads = _parse_cfg(file)
    width, height = detector.resize.imgsz
    edits = _set_options(net, {"width": width, "height": height}, ["width", "height"])
    for head, (wh_px, mask) in zip(heads, get_free_anchors(detector).by_head, strict=True):
        section = head.section
        if not head.previous.kind.startswith("conv"):
            head.previous.raise_error("", "precedes a head, so `filters` cannot be set to match it")
        values = {"anchors": _format_pairs(wh_px, head.unit_px), "num": len(wh_px)}
        if section.kind != "region":
            values["mask"] = ",".join(map(str, mask))
        if (max_boxes := detector.box_filter.max_boxes or 0) > section.get_count("max", 200):
            values["max"] = max_boxes
        edits += _set_options(section, values, ["mask", "anchors"])
        edits += _set_options(head.previous, {"filters": head.count_filters(len(mask))}, [])
    return edits


def _set_options(section: _Section, values: dict[str, object], saved_keys: list[str]) -> list[Edit]:
    """If one of `saved_keys` changes, a new comment keeps them: a weights file has no anchors."""
    changes = {
        key: str(value)
        for key, value in values.items()
        if section.get_text(key) != str(value).replace(" ", "")
    }
    lines = [f"{key}={value}" for key, value in changes.items() if key not in section.options]
    if changes.keys() & saved_keys:
        saved = (f"{key}={section.get_text(key)}" for key in saved_keys if key in section.options)
        lines.insert(0, f"# Before anchorfit: {' '.join(saved)}")
    end, newline = section.heading.end(), section.heading[1]
    edits = [(*section.options[key].span, changes[key]) for key in changes.keys() & section.options]
    return [*edits, (end, end, "".join(line + newline for line in lines))]


def _list_steps(detector: Detector, files: TrainingFiles) -> list[Step]:
    data, data_note = files.select_data_file("obj.data")
    cfg = files.editable_model or Path("yolo-obj.cfg")
    command = format_command("./darknet", "detector", "train", data, cfg, "-dont_show")
    reason = f"Train with the anchors in {cfg}. To fine-tune, put a weights file after it."
    return [*list_install_steps(detector, files), Step(command, reason + data_note)]


def _read_keras_anchors(file: ModelFile) -> Config:
    """Three anchors a level, in order. `--framework keras-yolo3` applies that project's masks."""
    try:
        values = tuple(map(float, file.text.splitlines()[0].split(",")))
    except ValueError, IndexError:
        values = ()
    if len(values) / 2 not in _KERAS_PRESETS:
        raise ConfigError(
            f"{file.name}:1: an anchors file starts with 9 or 6 pairs on one line, such as 10,13, "
            "16,30, ... Check the commas. In place of a keras-yolo3 list of labels, give the VOC "
            "or COCO files that it was made from, after the anchors file."
        )
    name, location = _KERAS_PRESETS[len(values) // 2], f"{file.name}:1: the anchor list"
    anchors = FreeAnchors.from_rows(
        require_positive(tuple(batched(values, 6, strict=True)), location)
    )
    if file.framework == "keras-yolo3":
        anchors = replace(get_free_anchors(get_preset(name, file.framework)), wh_px=anchors.wh_px)
    return Config(name, resize="letterbox", anchors=anchors, anchors_key=location)


def _format_keras_anchors(detector: Detector) -> str:
    anchors = get_free_anchors(detector)
    preset = get_preset(_KERAS_PRESETS.get(anchors.count, "yolov3"), "keras-yolo3")
    if (anchors.masks, detector.strides) != (get_free_anchors(preset).masks, preset.strides):
        raise IncompatibleError("has other strides or masks fixed in its code")
    if min(get_matcher_settings(detector)["iou_thresh"]) < 1:
        raise IncompatibleError("trains only a box's best anchor, and has no `iou_thresh`")
    return _format_pairs(anchors.wh_px) + "\n"


FRAMEWORKS = [
    Framework(
        "darknet",
        default_detector="yolov4",
        format_export=_format_cfg,
        extra_resize_modes=("letterbox",),
        recognize_file=lambda file: file.suffix == ".cfg",
        read_file=_read_cfg,
        list_edits=_list_edits,
        stores_input_size=True,
        list_steps=_list_steps,
    ),
    Framework(
        "keras-yolo3",
        default_detector="yolov3",
        format_export=_format_keras_anchors,
        recognize_file=lambda file: file.suffix == ".txt" and not file.keys,
        read_file=_read_keras_anchors,
    ),
]
