"""The table of frameworks. Each config syntax has a module, which is imported when needed."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from anchorfit import limits
from anchorfit.arrays import Integers
from anchorfit.configs.config import Config, get_matcher_settings
from anchorfit.detectors import Detector, ResizeMode
from anchorfit.errors import ConfigError
from anchorfit.findings import Step
from anchorfit.io.files import check_size, decode_text, read_text
lazy from anchorfit.configs import (
    checkpoint,
    darknet,
    detectron2,
    native,
    ports,
    python_exports,
    yolo_yaml,
)
lazy from anchorfit.configs.trainers import TrainingFiles
lazy from anchorfit.io.yaml_document import Document

type Edit = tuple[int, int, str]  # Replace text[start:stop] with the string.

CHECKPOINT_SUFFIXES = (".pt", ".pth")


class IncompatibleError(ConfigError):
    """A framework cannot express the anchors. The message is a predicate: "has no offset"."""


@dataclass(frozen=True)
class ModelFile:
    """A config file's text, and the options that say how to interpret it."""

    path: Path
    text: str
    strides: Integers | None = None  # finest first
    detector: str | None = None
    framework: str | None = None

    @property
    def name(self) -> str:
        return "standard input" if str(self.path) == "-" else str(self.path)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @cached_property
    def document(self) -> Document:
        return Document(self.text, self.name)

    @cached_property
    def keys(self) -> frozenset[str]:
        """The top-level YAML keys; none if the text is not a YAML mapping."""
        with suppress(ConfigError):
            return frozenset(self.document.keys)
        return frozenset()

    @property
    def is_native(self) -> bool:
        native_keys = {"anchorfit", "detector", "labels", "strides"}
        return "backbone" not in self.keys and bool(self.keys & native_keys)


@dataclass(frozen=True)
class Framework:
    """How anchors get into and out of one framework."""

    name: str  # as in `Detector.framework`, `Detector.targets` and `export --to`
    default_detector: str  # the preset to suggest if a config's own is not in this framework
    # The text that `export --to` prints. It and `list_edits` may raise IncompatibleError.
    format_export: Callable[[Detector], str]
    extra_resize_modes: tuple[ResizeMode, ...] = ()  # besides its preset's
    # The first framework that recognises a file reads it.
    recognize_file: Callable[[ModelFile], bool] | None = None
    read_file: Callable[[ModelFile], Config] | None = None
    # The result is read back, and refused unless it has the detector's anchors and settings.
    list_edits: Callable[[ModelFile, Detector], list[Edit]] | None = None
    stores_input_size: bool = False  # If so, `list_edits` must leave the detector's in the file.
    # All the steps that install the anchors and train. By default: `trainers.list_install_steps`.
    list_steps: Callable[[Detector, TrainingFiles], list[Step]] | None = None


def iter_frameworks() -> Iterator[Framework]:
    """A generator, so that a search imports no module after the one that it finds."""
    yield from yolo_yaml.FRAMEWORKS
    yield from darknet.FRAMEWORKS
    yield from python_exports.FRAMEWORKS
    yield from detectron2.FRAMEWORKS
    yield from ports.FRAMEWORKS


def find_framework(name: str) -> Framework | None:
    return next((framework for framework in iter_frameworks() if framework.name == name), None)


def read_config(
    path: Path,
    *,
    strides: Integers | None = None,
    detector: str | None = None,
    framework: str | None = None,
) -> Config:
    """Read an anchorfit config or a framework's model file; `-` is standard input."""
    if path.suffix.lower() in CHECKPOINT_SUFFIXES:
        return checkpoint.read_checkpoint(path)
    if str(path) == "-":
        data = sys.stdin.buffer.read(limits.CONFIG_FILE_BYTES + 1)
        check_size("standard input", len(data), limits.CONFIG_FILE_BYTES)
        text = decode_text(data)
    else:
        text = read_text(path, limits.CONFIG_FILE_BYTES)
    return parse_config(ModelFile(path, text, strides, detector, framework))


def parse_config(file: ModelFile) -> Config:
    if file.is_native:
        return native.parse_native_config(file.document, file.path.parent)
    if (framework := identify_framework(file)) and framework.read_file:
        return replace(
            framework.read_file(file),
            is_model=True,
            is_editable=bool(framework.list_edits),
            given_strides=file.strides,
        )
    # For a file that is meant to be YAML, `document` raises its syntax error.
    name = file.document.name if file.suffix in ("", ".yaml", ".yml") else file.name
    raise ConfigError(
        f"{name}: has no anchors in a form that anchorfit reads; docs/frameworks.md lists those. "
        "Give an anchorfit config, a model file or a detector's name first, and the labels second. "
        "Python is never run: for an MMDetection config, give a detector and --framework mmdet."
    )


def identify_framework(file: ModelFile) -> Framework | None:
    matches = (f for f in iter_frameworks() if f.recognize_file and f.recognize_file(file))
    return None if file.is_native else next(matches, None)


def require_equivalent(actual: Detector, expected: Detector, *, compare_size: bool) -> None:
    """Raise IncompatibleError at the first difference that a model file can cause."""

    def describe_detector(detector: Detector) -> dict[str, object]:
        return {
            "resize": str(detector.resize) if compare_size else detector.resize.mode,
            **get_matcher_settings(detector),
            "anchor_t": None,  # It is in the hyp file.
            "anchors": detector.shapes.wh_px.round(2).tolist(),
        }

    values = describe_detector(actual)
    for name, value in describe_detector(expected).items():
        if values.get(name) != value:
            raise IncompatibleError(f"would have `{name}` {values.get(name)}, not {value}")
