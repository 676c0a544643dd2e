"""The commands that follow a verdict. Each keeps the user's options."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from anchorfit.api.inputs import Options, parse_paths
from anchorfit.arrays import Fields
from anchorfit.configs.config import Config
from anchorfit.configs.trainers import (
    TrainingFiles,
    find_unused_path,
    format_command,
    list_training_steps,
)
from anchorfit.detectors.presets import get_preset
from anchorfit.findings import Step
from anchorfit.report import Report, Setting
from anchorfit.report.verdict import format_options


def list_next_steps(
    report: Report, options: Options, config_file: Path | None = None, *, was_written: bool = False
) -> Sequence[Step]:
    """`config_file` holds the report's anchors, if a fit wrote one."""
    config, command = report.config, "fit" if report.fit else "check"
    if config.source is None or parse_paths(options.val) is None:  # No command can name an array.
        return ()
    if report.ok and report.verdict.code != "fail":
        return _list_steps_after_pass(report, options, config_file, was_written)
    if report.remedy:
        return (build_fit_step(config, options, report.remedy),)
    reason = "Resolve what the report names, and then run this again."
    if not report.evaluation.gate.passes:
        options = replace(
            options, unmatched=options.unmatched or find_unused_path("unmatched", ".csv")
        )
        reason = (
            f"No setting was found that passes. List the boxes that will not train in "
            f"{options.unmatched}; fix what the warnings name, or remove those labels."
        )
    return (Step(_format_rerun(command, config, options), reason),)


def build_fit_step(config: Config, options: Options, setting: Setting) -> Step:
    output = options.output or find_unused_path("anchors", ".yaml")
    changed = replace(options, **setting.changes, output=output)
    reason = (
        f"With {format_options(setting.changes) or 'fitted anchors'}, "
        f"{setting.metrics.trainable:.2%} of the boxes will train."
    )
    return Step(_format_rerun("fit", config, changed), reason)


def _list_steps_after_pass(
    report: Report, options: Options, config_file: Path | None, was_written: bool
) -> Sequence[Step]:
    config, labels, detector, steps = report.config, report.labels, report.detector, list[Step]()
    is_changed = bool(report.fit and report.fit.adopted)
    if not (config_file or is_changed or config.is_model or options.select_fields(Config)):
        config_file = options.model_file
    data_file = labels.data_file
    if (
        config.tile
        and config.source
        and labels.image_files
        and os.path.isfile(labels.image_files[labels.image[0]])
    ):
        directory = find_unused_path("tiles", "")
        flags: Fields = vars(config.source) | {
            "tile": config.tile,
            "overlap": config.overlap,
            "output": directory,
        }
        command = format_command("anchorfit", "tile", *flags.pop("paths"))
        steps.append(Step(f"{command} {_format_flags(flags)}", "Write the tiles to train on."))
        data_file = directory / "data.yaml"
    if config.is_model:  # Only a square input's size is an argument of the trainer.
        is_current = was_written or not (
            is_changed or (options.imgsz and not detector.resize.is_square)
        )
    else:
        is_current = detector.anchors == get_preset(detector.name, detector.framework).anchors
    files = TrainingFiles(
        config=config_file or find_unused_path("anchors", ".yaml"),
        model=options.model_file if config.is_model else None,
        is_model_current=is_current,
        data=data_file,
        hyp=options.hyp,
    )
    training_steps, needs_config = list_training_steps(detector, config, files)
    if needs_config and not config_file:
        saved = replace(options, output=files.config, auto=options.auto or not report.fit)
        steps.insert(
            0, Step(_format_rerun("fit", config, saved), "Save the config, for the next step.")
        )
    return (*steps, *training_steps)


def _format_rerun(command: str, config: Config, options: Options) -> str:
    """A command with these options, on the config's labels."""
    assert config.source
    flags: Fields = vars(options) | vars(config.source)
    flags |= {"labels": None, "model": options.model_file}
    flags["val"] = next(iter(parse_paths(options.val) or ()), None)
    flags["same_as"] = Options(model=options.same_as).model_file
    if options.model is not None and options.model_file is None:  # a preset, a pipe or an object
        settings = {name: value for name, value in vars(config).items() if name in flags}
        flags = settings | {name: value for name, value in flags.items() if value is not None}
    paths = flags.pop("paths")
    if command == "check":
        paths = flags.pop("model", None) or flags.pop("detector"), *paths
    else:
        flags |= {"same_as": None, "nms_iou": None}
    return f"{format_command('anchorfit', command, *paths)} {_format_flags(flags)}".rstrip()


def _format_flags(flags: Fields) -> str:
    return format_options({k: v for k, v in flags.items() if v not in (None, getattr(Options, k))})
