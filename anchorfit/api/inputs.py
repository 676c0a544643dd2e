"""The options of every function, and the config and the labels that they name."""

import operator
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from anchorfit import limits
from anchorfit.arrays import Fields, Floats, Size
from anchorfit.configs import read_config
from anchorfit.configs.config import Config, Overrides, apply_trained_size, build_detector
from anchorfit.datasets import apply_loader, read_dataset
from anchorfit.datasets.images import read_image_sizes
from anchorfit.detectors.presets import PRESETS
from anchorfit.errors import ConfigError, LabelError, OptionError, SplitError
from anchorfit.labels import BoxFormat, Labels, ReadingOptions, Source
from anchorfit.optimize import SearchOptions
from anchorfit.report import Report
lazy from anchorfit.configs.rows import build_free_anchors
lazy from anchorfit.configs.yolo_yaml import apply_hyp
lazy from anchorfit.datasets import read_arrays
lazy from anchorfit.io.yaml_document import Document

type PathLike = str | os.PathLike[str]
type LabelsLike = PathLike | Sequence[PathLike] | ArrayLike
# A file, a preset's name, an earlier result, or YOLO anchors as numbers.
type ConfigLike = PathLike | Report | Config | ArrayLike
type SizeLike = int | Size | str

# Without image sizes, only a trainer that stretches can be scored exactly.
_STRETCH_PRESET, _STRETCH_IMGSZ = "yolov4", 640
_SAMPLED_IMAGES = 50
_PATH_OPTIONS = ("hyp", "images", "output", "unmatched", "plot", "html")


@dataclass(frozen=True, kw_only=True)
class Options(SearchOptions, Overrides, ReadingOptions):
    """Each is the command-line option of the same name. None leaves the default."""

    labels: LabelsLike | None = None
    model: ConfigLike | None = None  # also `check`'s CONFIG
    detector: str | None = None
    framework: str | None = None
    hyp: Path | None = None
    auto: bool = False
    force: bool = False
    val: LabelsLike | None = None
    ceiling: bool = False
    same_as: ConfigLike | None = None
    nms_iou: float = 0.5
    output: Path | None = None
    write: bool = False
    unmatched: Path | None = None
    plot: Path | None = None
    html: Path | None = None
    json: bool = False
    # For boxes given as an array:
    image_wh: ArrayLike | None = None
    classes: ArrayLike | None = None
    image_ids: ArrayLike | None = None
    box_format: BoxFormat = "xyxy"
    normalized: bool = False

    @classmethod
    def from_arguments(cls, arguments: Fields) -> Self:
        """Convert and check the arguments that are options. `config` is `model`."""
        arguments = {"model": arguments.get("config"), **arguments}
        values = {f.name: v for f in fields(cls) if (v := arguments.get(f.name)) is not None}
        for name in values.keys() & {"imgsz", "source_size", "strides"}:
            values[name] = _parse_integers(name, values[name], allows_many=True)
        for name in values.keys() & {"tile", "num_anchors", "generations", "seed"}:
            values[name] = _parse_integers(name, values[name], allows_many=False)
        values |= {name: Path(values[name]) for name in values.keys() & _PATH_OPTIONS}
        options = cls(**values)
        size = np.ravel(options.source_size or (1, 1))
        if np.size(options.imgsz or 1) > 2 or isinstance(options.strides, int):
            problem = "imgsz must be one or two integers, and strides a list of them"
        elif len(size) != 2 or not 1 <= min(size) <= max(size) <= limits.IMAGE_SIDE_PX:
            problem = f"source-size must be a width and a height from 1 to {limits.IMAGE_SIDE_PX:,}"
        elif options.rows not in (None, "box", "polygon", "pose"):
            problem = f"rows is {options.rows!r}, but must be box, polygon or pose"
        elif not 0 < options.nms_iou <= 1:
            problem = f"nms-iou is {options.nms_iou:g}, but must be above 0 and at most 1"
        else:
            return options
        raise OptionError(f"{problem}.")

    @property
    def model_file(self) -> Path | None:
        """`model`, if it names a file."""
        is_file = isinstance(self.model, str | os.PathLike) and self.model not in ("-", *PRESETS)
        return Path(self.model) if is_file else None  # type: ignore[arg-type]

    def select_fields(self, kind: type) -> Fields:
        """The options that are set, and are fields of the dataclass `kind`."""
        values = {field.name: getattr(self, field.name, None) for field in fields(kind)}
        return {name: v for name, v in values.items() if v is not None and v is not False}


def _parse_integers(name: str, value: Any, *, allows_many: bool) -> Any:
    """Accept Python and numpy integers, and the command line's text: 640x384, or 8,16,32."""
    try:
        if isinstance(value, str):
            parts = [int(part) for part in value.lower().replace("x", ",").split(",")]
            value = parts if len(parts) > 1 or name == "strides" else parts[0]
        return (
            tuple(map(operator.index, value))
            if allows_many and np.ndim(value)
            else operator.index(value)
        )
    except (TypeError, ValueError) as error:
        expected = "integers, such as 640, 640x384 or 8,16,32" if allows_many else "an integer"
        raise OptionError(
            f"{name.replace('_', '-')} is {value!r}, but must be {expected}."
        ) from error


def load_config(options: Options, *, allows_new_levels: bool = False) -> Config:
    """The config that `options.model` names, with the other options applied over it.

    With `allows_new_levels`, anchors for another number of levels than `strides` are discarded.
    """
    settings = options.select_fields(Config)
    config = replace(_load_base_config(options), **settings)
    if options.tile == 0:
        config = replace(config, tile=None, overlap=None)
    level_count = len(config.anchors.per_cell) if config.anchors else 0
    if allows_new_levels and options.strides and len(options.strides) != level_count:
        config = replace(config, anchors=None)
    if (
        options.model is None
        and options.resize == "stretch"
        and not (options.detector or options.hyp)
    ):
        config = _use_stretch_preset(config)
    detector = build_detector(config)
    if options.resize and detector.resize.is_square and detector.resize.mode != "letterbox":
        raise OptionError(
            f"{config.detector} always letterboxes. Leave out --resize, or name a detector that "
            f"resizes that way, such as {_STRETCH_PRESET} for stretch."
        )
    if options.hyp is None:
        return config
    if not detector.has_hyp:
        raise OptionError(f"--hyp is for YOLOv5 and YOLOv7, not {config.detector}.")
    return replace(apply_hyp(config, Document.read_file(options.hyp)), **settings)


def _load_base_config(options: Options) -> Config:
    model = options.model
    if model is None:
        return Config()
    if isinstance(model, Report | Config):
        return model.config if isinstance(model, Report) else model
    if isinstance(model, str) and model in PRESETS:
        return Config(model, name=model)
    if isinstance(model, str | os.PathLike):
        return _read_config_file(Path(model), options)
    stock = build_detector(Config(options.detector or Config.detector, strides=options.strides))
    level_count = len(stock.strides)
    try:
        rows = (
            np.asarray(model, dtype=np.float64).reshape(level_count, -1, 2).reshape(level_count, -1)
        )
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Anchors given as numbers must be w, h pairs that divide among {stock.name}'s "
            f"{level_count} levels."
        ) from error
    key = "The anchor array"
    anchors, _ = build_free_anchors(tuple(map(tuple, rows.tolist())), level_count, key)
    return Config(anchors=anchors, anchors_key=key)


def _read_config_file(path: Path, options: Options) -> Config:
    if not (path.suffix or os.path.exists(path) or str(path) == "-"):
        raise ConfigError(
            f"{path}: is neither a file nor a detector. The detectors are: {', '.join(PRESETS)}."
        )
    if str(path) == "-" and sys.stdin is None:
        raise ConfigError("Standard input is closed. Pipe a config in, or name its file.")
    config = read_config(
        path, strides=options.strides, detector=options.detector, framework=options.framework
    )
    try:
        build_detector(config)
    except OptionError as error:  # The setting came from the file, so name it.
        raise ConfigError(f"{path}: {error}") from error
    return replace(config, name=str(path))


def _use_stretch_preset(config: Config) -> Config:
    return replace(config, detector=_STRETCH_PRESET, imgsz=config.imgsz or _STRETCH_IMGSZ)


def load_labels(config: Config, options: Options) -> tuple[Labels, Config]:
    """Read the labels. The config gets how to read them again, and the size that is trained at.

    If no detector is named, labels without image sizes switch it to a trainer that needs none.
    """
    trained = apply_trained_size(config)
    resize, paths = build_detector(trained).resize, parse_paths(options.labels)
    needs_sizes = resize.mode != "stretch" or resize.is_square or bool(config.tile)
    # Release 0.1 wrote `yolov5` with `resize: stretch` for labels without images.
    needs_migration = resize.is_square and resize.mode != "letterbox"
    if needs_migration:
        message = (
            f"{config.name} says `resize: {config.resize}`, but {config.detector} always "
            "letterboxes, so it is scored that way. Fit again to get anchors for it."
        )
        trained = replace(trained, resize=None).with_notice("resize", message)
    if paths is None:
        if (
            options.normalized
            and needs_sizes
            and options.image_wh is None
            and not options.source_size
        ):
            raise OptionError("normalized boxes need image_wh, the size of their images.")
        source, labels = (
            None,
            read_arrays(
                options.labels,  # type: ignore[arg-type]
                image_wh=(options.source_size or resize.imgsz)
                if options.image_wh is None
                else options.image_wh,
                classes=options.classes,
                image_ids=options.image_ids,
                box_format=options.box_format,
                normalized=options.normalized,
                skip_bad=options.skip_bad,
            ),
        )
    else:
        source = _build_source(paths, config.source or Source(), options)
        labels = read_dataset(source, need_sizes=needs_sizes)
    if source and needs_sizes and not labels.sized:
        is_named = (
            options.detector or options.resize or options.hyp or options.objective == "training"
        )
        if config.tile or is_named or (options.model is not None and not needs_migration):
            raise LabelError(
                f"{', '.join(map(str, source.paths))}: YOLO labels hold no image size, no images "
                f"were found, and {'tiling' if config.tile else f"{config.detector}'s resizing"} "
                "needs their shapes. Give --images DIR or --source-size WxH."
            )
        trained = _assume_stretch_preset(config, labels)
    detector = build_detector(trained)
    max_instances = detector.box_filter.max_boxes or 100
    labels = apply_loader(
        labels, detector.framework, trained.num_classes, max_instances=max_instances
    )
    return labels, replace(trained, source=source)


def _assume_stretch_preset(config: Config, labels: Labels) -> Config:
    """The user did not choose this trainer, so its own limits are set to suit the labels."""
    config = replace(_use_stretch_preset(config), framework=None)
    detector, max_boxes = build_detector(config), int(np.bincount(labels.image).max())
    if max_boxes > (detector.box_filter.max_boxes or max_boxes):
        config = replace(config, max_boxes=max_boxes)
    message = (
        f"No images were found, so this is for {_STRETCH_PRESET}, which stretches them and needs "
        "no sizes. YOLOv5 and v7 letterbox: for them, give --images DIR or --source-size WxH."
    )
    return config.with_notice("no-image-sizes", message)


def load_val_labels(config: Config, options: Options) -> Labels:
    """The validation split of `options.val` or, if it names no splits, all of it."""
    options = replace(options, labels=options.val, model=config, classes=None, image_ids=None)
    try:
        return load_labels(config, replace(options, split="val"))[0]
    except SplitError:
        if config.source and parse_paths(options.val) == config.source.paths:
            raise
        return load_labels(replace(config, source=None), replace(options, split=None))[0]


def sample_image_sizes(labels: Labels) -> Floats:
    """(n, 2) all the sizes if they were read, or else those of a few images that are found."""
    if labels.sized:
        return labels.image_wh_px
    files = labels.image_files
    paths = [files[index] for index in range(0, len(files), len(files) // _SAMPLED_IMAGES + 1)]
    sizes = read_image_sizes(paths, None)[0]
    return sizes[sizes.min(axis=1) > 0]


def parse_paths(labels: LabelsLike | None) -> Sequence[Path] | None:
    """None if the labels are an array."""
    items = [] if labels is None else [labels] if isinstance(labels, str | os.PathLike) else labels
    if not isinstance(items, list | tuple) or not all(
        isinstance(i, str | os.PathLike) for i in items
    ):
        return None
    if "" in items:  # An unset shell variable must not mean the working directory.
        raise LabelError("The path of the labels is empty.")
    return tuple({os.path.abspath(item): Path(item) for item in items}.values())


def _build_source(paths: Sequence[Path], recorded: Source, options: Options) -> Source:
    """A config's reading options apply to its own labels only."""
    if paths and list(map(os.path.realpath, paths)) != list(map(os.path.realpath, recorded.paths)):
        recorded = Source(paths)
    if not recorded.paths:
        raise LabelError(
            "No labels were given, and the config names none. Give their path: "
            "anchorfit check CONFIG LABELS."
        )
    return replace(recorded, **options.select_fields(ReadingOptions))
