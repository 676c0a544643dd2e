"""Give anchors to a framework."""

import codecs
import json
import os
from dataclasses import replace
from pathlib import Path

from anchorfit import limits
from anchorfit.api.inputs import ConfigLike, Options, PathLike, load_config, load_labels
from anchorfit.api.pipeline import assess_anchors
from anchorfit.arrays import Integers
from anchorfit.configs import (
    CHECKPOINT_SUFFIXES,
    Framework,
    IncompatibleError,
    ModelFile,
    find_framework,
    identify_framework,
    iter_frameworks,
    parse_config,
    require_equivalent,
)
from anchorfit.configs.config import Config, build_detector
from anchorfit.configs.trainers import TrainingFiles, format_command, list_training_steps
from anchorfit.detectors import Detector
from anchorfit.detectors.boxes import preprocess_boxes
from anchorfit.detectors.presets import PRESETS
from anchorfit.errors import ConfigError, GateError, OptionError
from anchorfit.findings import Finding, Step
from anchorfit.io.files import decode_text, read_text
from anchorfit.io.writing import FileContents, require_writable, write_files
from anchorfit.labels import Source
from anchorfit.report import Report
from anchorfit.report.verdict import format_options
lazy from anchorfit.deployment import DECODER_TARGETS, format_decoder_table


def export(
    config: ConfigLike,
    *,
    to: str,
    framework: str | None = None,
    strides: Integers | None = None,
) -> str:
    """The anchors in a framework's own syntax; `to` is as on the command line."""
    return run_export(Options.from_arguments(locals()), to)[0]


def write_into(
    config: ConfigLike,
    file: PathLike,
    *,
    framework: str | None = None,
    strides: Integers | None = None,
    force: bool = False,
) -> bool:
    """Put the anchors into a framework's model file. Return whether the file changed.

    Unless `force` is set, anchors that fail the gate on the config's own labels are refused.
    """
    edits = prepare_write_into(Options.from_arguments(locals()), Path(file))[0]
    write_files(edits)
    return bool(edits)


def run_export(options: Options, target: str) -> tuple[str, list[Finding]]:
    """The text, and warnings for standard error."""
    config = _require_unpatched(load_config(options))
    detector, warnings = build_detector(config), []
    if target in DECODER_TARGETS:
        return format_decoder_table(detector, target), []
    text, preset = _format_export(detector, target, config.source)
    if target != detector.framework:
        message = (
            f"These anchors are for {detector.framework}, and {target} generates, matches or "
            f"filters differently. Score or fit them with --detector {preset.name} --framework "
            f"{target}."
        )
        warnings.append(Finding("warning", "other-framework", message))
        config = replace(
            config,
            detector=preset.name,
            framework=target,
            imgsz=detector.resize.imgsz,
            strides=detector.strides,
            anchors=detector.anchors,
        )
    if failure := _describe_gate_failure(config, options):
        warnings.append(Finding("warning", "fails-gate", failure))
    return text, warnings


def prepare_write_into(options: Options, path: Path) -> tuple[FileContents, list[Step]]:
    """The files to write, and the steps that train with them."""
    config = load_config(options)
    edits, model = prepare_model_edits(config, path, options)
    if not options.force and (failure := _describe_gate_failure(config, options)):
        raise GateError(f"{failure} {path} was not changed; --force writes them regardless.")
    paths = config.source.paths if config.source else ()
    data = next((p for p in paths if p.suffix.lower() in (".yaml", ".yml", ".data")), None)
    # A config with tiles was scored on images that `anchorfit tile` has yet to write.
    files = TrainingFiles(Path(), path, True, None if config.tile else data, config.hyp_file)
    return edits, list_training_steps(build_detector(config), model, files)[0]


def load_writable_model(path: Path, options: Options) -> tuple[ModelFile, Framework]:
    """Open a model file, and refuse one that anchors cannot be written into."""
    is_checkpoint = path.suffix.lower() in CHECKPOINT_SUFFIXES
    text = "" if is_checkpoint else read_text(path, limits.CONFIG_FILE_BYTES)
    file = ModelFile(path, text, options.strides, options.detector, options.framework)
    framework = identify_framework(file)
    if not (framework and framework.list_edits):
        raise ConfigError(
            f"{path}: is not a valid model file that anchors can be written into, such as a YOLO "
            "model yaml or a Darknet .cfg. For others, use `anchorfit export CONFIG --to TARGET`."
        )
    require_writable(path)
    return file, framework


def prepare_model_edits(
    config: Config, path: Path, options: Options
) -> tuple[FileContents, Config]:
    """The file's new content, unless it holds these anchors already, and its old settings."""
    detector = build_detector(_require_unpatched(config))
    file, framework = load_writable_model(path, options)
    if framework.name in detector.targets:  # Some files do not name their model.
        file = replace(file, detector=detector.name, framework=detector.framework)
    model, before = parse_config(file), path.read_bytes()
    try:
        _require_compatible(detector, current := build_detector(model))
        if current.strides != detector.strides:
            raise IncompatibleError(f"has strides {[*current.strides]}, not {[*detector.strides]}")
        after = _apply_edits(before, file, framework, detector)
        result = build_detector(parse_config(replace(file, text=decode_text(after))))
        compare_size = framework.stores_input_size and not detector.resize.is_square
        require_equivalent(result, detector, compare_size=compare_size)
    except IncompatibleError as error:
        command = _format_fit_command(config.source, model=path, write=True)
        raise ConfigError(f"{path} {error}. Fit anchors for it:\n  {command}") from error
    except UnicodeError as error:
        raise ConfigError(f"{path}: is damaged text: {error}. Save it again as UTF-8.") from error
    return {} if after == before else {path: after}, model


def _format_export(detector: Detector, target: str, source: Source | None) -> tuple[str, Detector]:
    """The text, and the nearest preset in the target."""
    if not (framework := find_framework(target)):
        names = [*(framework.name for framework in iter_frameworks()), *DECODER_TARGETS]
        raise OptionError(f"There is no target named {target!r}. Choose from: {', '.join(names)}.")
    presets = PRESETS[detector.name] + PRESETS[framework.default_detector]
    preset = next(preset for preset in presets if preset.framework == target)
    modes = preset.resize.mode, *framework.extra_resize_modes
    try:
        _require_compatible(detector, preset)
        if detector.resize.mode not in modes:
            raise IncompatibleError(
                f"resizes by {' or '.join(modes)}, but these anchors are for {detector.resize.mode}"
            )
        return framework.format_export(detector), preset
    except IncompatibleError as error:
        # A fit cannot keep fixed masks that leave an anchor out.
        name = framework.default_detector if preset.grid.fixed_masks else preset.name
        command = _format_fit_command(source, detector=name, framework=target)
        raise ConfigError(f"{target} {error}. Fit anchors for it:\n  {command}") from error


def _require_compatible(detector: Detector, target: Detector) -> None:
    if target.framework not in detector.targets:
        raise IncompatibleError(f"has no model with {detector.name}'s anchors and matching")
    if target.grid.equal_counts and len(set(detector.anchors.per_cell)) > 1:
        raise IncompatibleError("needs as many anchors on every level")


def _apply_edits(data: bytes, file: ModelFile, framework: Framework, detector: Detector) -> bytes:
    """Replace the anchors in `data`, the content of `file`, and keep every other byte."""
    assert framework.list_edits
    codec: str = json.detect_encoding(data).removesuffix("-sig")
    if codec in ("utf-16", "utf-32"):  # With an explicit byte order, the mark stays in the text.
        codec += "-le" if data.startswith(codecs.BOM_LE) else "-be"
    # Invalid bytes go back as they came; the parser sees a `?` for each.
    text = data.decode(codec, errors="surrogateescape")
    offset = int(text.startswith("\ufeff"))
    file = replace(file, text=text[offset:].encode(errors="replace").decode())
    for start, stop, new in sorted(framework.list_edits(file, detector), reverse=True):
        text = text[: offset + start] + new + text[offset + stop :]
    return text.encode(codec, errors="surrogateescape")


def _format_fit_command(source: Source | None, **options: object) -> str:
    flags = {name: value for name, value in vars(source or Source()).items() if value}
    command = format_command("anchorfit", "fit", *flags.pop("paths", ["LABELS"]))
    return f"{command} {format_options(flags | options)}"


def _require_unpatched(config: Config) -> Config:
    """Anchors that had to be completed in order to be scored are not the user's anchors."""
    if config.is_patched:
        raise ConfigError(config.anchor_errors[0].message)
    return config


def _describe_gate_failure(config: Config, options: Options) -> str | None:
    """None if the anchors pass, or if the config names no labels that exist here."""
    if isinstance(options.model, Report) and options.model.config == config:
        ok, metrics = options.model.ok, options.model.metrics
    elif config.source and config.source.paths and all(map(os.path.exists, config.source.paths)):
        labels, config = load_labels(config, options)
        boxes = preprocess_boxes(labels, build_detector(config))
        assessment = assess_anchors(config, labels, boxes)
        ok, metrics = assessment.passes, assessment.evaluation.metrics
    else:
        return None
    message = (
        f"The anchors of {config.name} fail the gate for {build_detector(config).framework}: "
        f"{metrics.trainable:.2%} of the boxes will train. `anchorfit check` says why."
    )
    return None if ok else message
