"""YOLOv5 and YOLOv7: model and hyperparameter files, and the training command."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
lazy import yaml

from anchorfit import limits
from anchorfit.arrays import Fields, Pair
from anchorfit.configs import Edit, Framework, ModelFile
from anchorfit.configs.config import Config, build_detector, compute_trained_size
from anchorfit.configs.rows import build_free_anchors, format_number, format_row, get_free_anchors
from anchorfit.configs.trainers import (
    TrainingFiles,
    build_install_step,
    find_unused_path,
    format_command,
    list_install_steps,
)
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.errors import ConfigError
from anchorfit.findings import Finding, Findings, Step
lazy from anchorfit.configs import layers
lazy from anchorfit.io.yaml_document import Document, convert_node, find_node_end

_HEADS = r"I?Detect|I?Segment|IBin|IKeypoint|IAuxDetect"
_YOLOV7_MODULES = r"I(Detect|AuxDetect|Bin|Keypoint|Segment)|RepConv|SPPCSPC|MP|SP|ReOrg|DownC"
_STRIDE_COMMENT = r"[^\r\n#]*#\s*(?:stride |P\d/)(\d{1,4})\b"
_YOLOV5_SIZES = {0.25: "n", 0.5: "s", 0.75: "m", 1: "l", 1.25: "x"}  # by `width_multiple`
# By the number of layers.
_YOLOV7_SIZES = {78: "-tiny", 106: "", 122: "x", 123: "-w6", 145: "-e6", 167: "-d6", 266: "-e6e"}
# Framework and strides -> a model file in the checkout, and the default `Config.stock_model`.
_STOCK_FILES = {
    "yolov5 [8, 16, 32]": ("models/{}.yaml", "yolov5s"),
    "yolov5 [8, 16, 32, 64]": ("models/{}.yaml", "hub/yolov5s6"),
    "yolov5 [4, 8, 16, 32]": ("models/hub/yolov5-p2.yaml", "yolov5l"),
    "yolov5 [8, 16]": ("models/hub/yolov5-p34.yaml", "yolov5s"),
    "yolov5 [8, 16, 32, 64, 128]": ("models/hub/yolov5-p7.yaml", "yolov5l6"),
    "yolov7 [8, 16, 32]": ("cfg/training/{}.yaml", "yolov7"),
    "yolov7 [8, 16, 32, 64]": ("cfg/training/{}.yaml", "yolov7-w6"),
}
_PROGRAMS = {"segment/": "segment/train.py", r"yolov7-\w6": "train_aux.py", "": "train.py"}
_DEFAULT_HYPS = {"yolov5": "data/hyps/hyp.scratch-low.yaml", "yolov7": "data/hyp.scratch.p5.yaml"}
_SCALE_OFFSETS = {"yolov7": 1.1}  # The largest scale is this, or 1, plus the hyp file's `scale`.


def _read_model(file: ModelFile) -> Config:
    document = file.document
    location, value = document.format_location("anchors"), document.get_value("anchors")
    if value is None:
        document.raise_error("anchors", "is missing: this model has no anchors to check or fit")
    modules, strides = _read_layers(file)
    width = document.get_number("width_multiple")
    config = build_base_config(strides, modules, width, file.detector)
    warnings = []
    if isinstance(value, str):
        count = round(document.get_number("anchors") or 0)
        if not 1 <= count <= limits.ANCHORS:
            document.raise_error("anchors", f"must be rows, or a count from 1 to {limits.ANCHORS}")
        # These are what the model holds until AutoAnchor replaces them.
        levels = FreeAnchors.from_rows([range(2 * count)] * len(strides)).levels
        message = (
            f"{location} is only a count, so the model holds placeholders and there is nothing to "
            "check; `anchorfit fit LABELS --model FILE --write` fills them in."
        )
        errors: Findings = (Finding("error", "placeholders", message),)
    else:
        anchors, errors = build_free_anchors(document.get_rows("anchors"), len(strides), location)
        levels = anchors.levels
        if len(levels) > 1 and _is_reversed(levels, strides, is_v7=config.detector == "yolov7"):
            levels.reverse()
            message = (
                f"{location} has its end rows in another order of area than the strides, so "
                f"{config.detector} reverses the rows, and they are scored reversed."
            )
            warnings.append(Finding("warning", "reversed", message))
    if document.keys.count("anchors") > 1:
        message = f"{location} is a duplicate key, and only this last one counts."
        warnings.append(Finding("warning", "repeated-key", message))
    return replace(
        config,
        anchors=FreeAnchors.from_levels([levels[row] for row in np.argsort(strides, stable=True)]),
        anchors_key=location,
        anchor_errors=errors,
        anchor_warnings=tuple(warnings),
        is_patched=bool(errors),
    )


def build_base_config(
    strides: list[int], modules: list[str], width: Any, detector: str | None = None
) -> Config:
    """The preset and the stock model that a list of modules belongs to. P6 models train at 1280."""
    is_p6, config = max(strides) >= 64, Config(strides=tuple(sorted(strides)))
    if detector == "yolov7" or any(re.fullmatch(_YOLOV7_MODULES, module) for module in modules):
        size = _YOLOV7_SIZES.get(len(modules))
        name = None if size is None else f"yolov7{size}"
        return replace(config, detector="yolov7", imgsz=1280 if is_p6 else None, stock_model=name)
    pattern = "segment/yolov5{}-seg" if "Segment" in modules else "yolov5{}"
    size = _YOLOV5_SIZES.get(width)
    if is_p6:
        config, pattern = replace(config, detector="yolov5-p6", imgsz=1280), "hub/yolov5{}6"
    return replace(config, stock_model=size and pattern.format(size))


def _is_reversed(levels: list[list[Pair]], strides: list[int], *, is_v7: bool) -> bool:
    """YOLOv5 compares the end levels' mean areas. YOLOv7 compares the end anchors; a tie flips."""
    ends = (levels[0][:1], levels[-1][-1:]) if is_v7 else (levels[0], levels[-1])
    first, last = (sum(w * h for w, h in level) / len(level) for level in ends)
    return (last - first) * (strides[-1] - strides[0]) < 0 or (is_v7 and first == last)


def _read_layers(file: ModelFile) -> tuple[list[str], list[int]]:
    """The name of each layer's module, and the strides in the order of the rows of `anchors`."""
    graph: list[layers.Layer] = []
    modules, outputs, given = [], list[int](), file.strides
    for node in _list_items(file.document, "backbone") + _list_items(file.document, "head"):
        index, value = len(graph), convert_node(node, typed=True)
        match value:
            case [int() | list() as source, repeats, str(module), list(arguments)]:
                numbers = source if isinstance(source, list) else [source]
            case _:  # A fork's own form of a layer is as unknown as its modules.
                numbers, repeats, module, arguments = [-1], 1, str(value), []
        inputs = [n + index if n < 0 else n for n in numbers if isinstance(n, int)]
        factor = layers.compute_yolo_factor(module, arguments, len(numbers))
        if factor != 1 and repeats != 1:  # How often it runs depends on the module and the fork.
            factor = None
        location = f"{file.name}:{node.start_mark.line + 1}: `{module[:60]}`"
        graph.append(layers.Layer(inputs, factor, location))
        modules.append(module)
        if module == "nn.Conv2d" and "nc" in str(arguments[:1]):
            outputs.insert(0, index)
    if not graph:
        return [], _read_commented_strides(file)
    heads = [index for index, name in enumerate(modules) if re.fullmatch(_HEADS, name)]
    if index in heads and "anchors" not in arguments:
        raise ConfigError(f"{location} is not given `anchors`, so it has none.")
    # Until July 2020, no inputs meant every output convolution, the last first.
    inputs = inputs[: len(inputs) // 2] if module == "IAuxDetect" else inputs or outputs
    levels = layers.select_maps(layers.trace_strides(graph[:-1]), inputs, location)
    if heads != [index]:
        if not given:
            problem = "is a second head" if index in heads else "is not a head that anchorfit knows"
            raise ConfigError(
                f"{location} {problem}, so its strides are unknown. {layers.STRIDES_HINT}"
            )
        if len(levels) != len(given):
            return modules, list(given)
        levels = [replace(level, unknown_layer=location) for level in levels]
    return modules, layers.resolve_strides(levels, given, location)


def _list_items(document: Document, key: str) -> list[yaml.Node]:
    entry = document.find_entry(key)
    return entry[1].value if entry and isinstance(entry[1], yaml.SequenceNode) else []


def _read_commented_strides(file: ModelFile) -> list[int]:
    """A file of anchors alone may give each row's stride in a comment. Three rows need none."""
    rows = _list_items(file.document, "anchors")[: limits.ANCHORS]
    comments = (re.compile(_STRIDE_COMMENT).match(file.text, row.end_mark.index) for row in rows)
    strides = [int(comment[1]) for comment in comments if comment]
    if rows and len(set(strides)) == len(rows) and file.strides in (None, tuple(sorted(strides))):
        return strides
    if not file.strides and (len(rows) not in (0, 3) or "backbone" in file.keys):
        raise ConfigError(
            f"{file.document.format_location('anchors')} has no list of layers beside it, so the "
            f"strides are unknown. {layers.STRIDES_HINT}"
        )
    return list(file.strides or (8, 16, 32))


def apply_hyp(config: Config, hyp: Document) -> Config:
    """Take `anchor_t` and the scale range from a hyp file, and report its `anchors` override."""
    anchor_t, gain = hyp.get_number("anchor_t"), hyp.get_number("scale")
    if anchor_t is None and gain is None and "anchors" not in hyp.keys:
        hyp.raise_error("anchor_t", "and `scale` are missing. Give the file for train.py's --hyp")
    values: Fields = {} if anchor_t is None else {"anchor_t": anchor_t}
    if gain is not None:
        largest = _SCALE_OFFSETS.get(config.detector, 1) + gain
        values["scale_range"] = round(max(1 - gain, 0), 6), round(largest, 6)
    errors = []
    if isinstance(hyp.get_value("anchors"), list) or hyp.get_number("anchors"):
        message = (
            f"{hyp.format_location('anchors')} makes the trainer replace the model's anchors with "
            "placeholders; remove that line."
        )
        errors.append(Finding("error", "hyp-anchors", message))
    config = replace(config, **values, setup_errors=tuple(errors))
    if errors or config.hyp_file:
        return replace(config, hyp_file=Path(hyp.name), hyp_values=tuple(values.items()))
    return config


def _format_export(detector: Detector) -> str:
    heading = f"anchors:  # for training with --img {compute_trained_size(detector)}"
    if (anchor_t := detector.matcher.anchor_t) != 4:
        heading += f", and `anchor_t: {format_number(anchor_t)}` in the hyp file"
    levels = zip(get_free_anchors(detector).rows, detector.strides, strict=True)
    return f"{heading}\n" + "".join(f"  - {format_row(row)}  # stride {s}\n" for row, s in levels)


def _list_edits(file: ModelFile, detector: Detector) -> list[Edit]:
    entry = file.document.find_entry("anchors")
    assert entry is not None
    (key, value), nodes = entry, _list_items(file.document, "anchors")
    levels = get_free_anchors(detector).rows
    rows = [format_row(levels[rank]) for rank in layers.rank_levels(_read_layers(file)[1])]
    if value.start_mark.index < key.end_mark.index:
        file.document.raise_error("anchors", "is an alias. Write the rows out, and run this again")
    if not nodes:
        return [(value.start_mark.index, value.end_mark.index, f"[{', '.join(rows)}]")]
    spans = [(node.start_mark.index, find_node_end(node)) for node in nodes]
    # The last row that both have takes any surplus, each with the line break and dash of a row.
    last = min(len(nodes), len(rows)) - 1
    prefix = re.findall(r"\r?[\r\n][ \t]*-\s+\Z", file.text[: spans[last][0]])
    remainder = (prefix or [", "])[0].join(rows[last:])
    edits = [(*spans[index], rows[index]) for index in range(last)]
    return [*edits, (spans[last][0], spans[-1][1], remainder)]


def _list_steps(detector: Detector, files: TrainingFiles) -> list[Step]:
    model, name = files.editable_model, files.settings.stock_model
    steps = list_install_steps(detector, files)
    stock_file = _STOCK_FILES.get(f"{detector.framework} {list(detector.strides)}")
    if stock_file and not model:
        name = name or stock_file[1]
        source = Path(stock_file[0].format(name))
        model = find_unused_path(f"{source.stem}-anchors", ".yaml")
        install = build_install_step(files.config, model)
        command = f"{format_command('cp', '-n', source, model)} && {install.command}"
        steps = [Step(command, f"Copy the checkout's model file. {install.reason}")]
    if not model or model.suffix.lower() == ".cfg":  # Neither checkout can train this model.
        return steps
    checkpoint = None if files.editable_model else files.model
    weights = checkpoint or (f"{Path(name).name}.pt" if name else "")
    program = next(file for key, file in _PROGRAMS.items() if re.match(key, str(name)))
    data, data_note = files.select_data_file("data.yaml")
    hyp = files.hyp or files.settings.hyp_file
    if script := _format_hyp_script(detector, hyp):
        hyp_command = format_command("sed", script, hyp or _DEFAULT_HYPS[detector.framework])
        hyp = find_unused_path("hyp-anchors", ".yaml")
        steps.append(Step(f"{hyp_command} > {hyp}", "Write a hyp file with the scored settings."))
    reason = f"Train, in the {detector.framework} checkout. Only --cfg sets the anchors."
    if not weights:
        reason += " No stock weights fit this model: name yours, or it trains from scratch."
    words = ["python", program, "--data", data, "--weights", weights, "--cfg", model, "--img"]
    words += [compute_trained_size(detector), "--noautoanchor"]
    command = format_command(*words, *["--hyp", hyp] if hyp else [])
    return [*steps, Step(command, reason + data_note)]


def _format_hyp_script(detector: Detector, hyp: Path | None) -> str | None:
    """A sed script that sets the detector's values, unless `hyp`, or the default file, has them."""
    config, anchor_t = Config(detector.name), detector.matcher.anchor_t
    trained = build_detector(apply_hyp(config, Document.read_file(hyp)) if hyp else config)
    if (trained.matcher.anchor_t, trained.scale_range) == (anchor_t, detector.scale_range):
        return None
    gain = max(detector.scale_range or [0]) - _SCALE_OFFSETS.get(detector.name, 1)
    return f"s/^anchor_t:.*/anchor_t: {anchor_t:g}/; s/^scale:.*/scale: {max(gain, 0):g}/"


FRAMEWORKS = [
    Framework(
        name,
        default_detector=name,
        format_export=_format_export,
        recognize_file=lambda file: bool(file.keys & {"anchors", "backbone"}),
        read_file=_read_model,
        list_edits=_list_edits,
        list_steps=_list_steps,
    )
    for name in _DEFAULT_HYPS
]
