"""Frameworks that take anchors as a few settings, and what their readers and writers share."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from anchorfit.arrays import Fields, Integers
from anchorfit.configs import Edit, Framework, IncompatibleError, ModelFile
from anchorfit.configs.config import Config, build_detector
from anchorfit.configs.trainers import TrainingFiles, format_command, list_install_steps
from anchorfit.detectors import Detector
from anchorfit.findings import Step
from anchorfit.io.yaml_document import Document, NonEmpty
lazy from anchorfit.configs.ports import efficientdet, keras, tensorflow

type _Factors = NonEmpty[Annotated[float, Meta(ge=1e-4, le=1e6)]]


class SettingsReader(Document):
    """Validating accessors for settings in any syntax."""

    def __init__(self, settings: Fields, name: str) -> None:
        self.settings, self.name = settings, name

    def format_location(self, key: str) -> str:
        return f"{self.name}: `{key}`"

    def read_numbers(self, key: str) -> tuple[Any, ...]:
        """Read a list, or text with single spaces between the numbers."""
        value = self.settings.get(key, [])
        items = value if isinstance(value, list) else str(value).split(" ")
        with suppress(ValueError, TypeError):  # msgspec would refuse `.5`; it names any bad item.
            items = list(map(float, items))
        numbers = self.validate_value(key, items, _Factors, "positive numbers")
        return tuple(round(number, 6) for number in numbers)  # as an anchorfit config keeps them

    def read_integer(self, key: str, high: int = 10**6, default: int = 0) -> Any:
        value, schema = self.settings.get(key, default), Annotated[int, Meta(ge=1, le=high)]
        return self.validate_value(key, value, schema, "an integer", strict=False)

    def read_strides(self, prefix: str = "") -> Integers:
        last = self.read_integer(f"{prefix}max_level", 12)
        first = self.read_integer(f"{prefix}min_level", last)
        return tuple(2**level for level in range(first, last + 1))

    def require_supported(self, patterns: dict[str, str], framework: str) -> None:
        """An absent key is the empty string, which is how a pattern allows its default."""
        for key, pattern in patterns.items():
            if not re.fullmatch(pattern, value := str(self.settings.get(key) or "")):
                problem = (
                    f"is {value or 'not set':.80}, which anchorfit cannot model in {framework}"
                )
                self.raise_error(key, f"{problem}. See docs/more-detectors.md for what it supports")


def list_levels(detector: Detector) -> list[int]:
    """Pyramid level n has a stride of 2^n."""
    return [stride.bit_length() - 1 for stride in detector.strides]


def _describe_detector(detector: Detector) -> Fields:
    return (
        detector.anchors.to_mapping()
        | vars(detector.matcher)
        | {"strides": detector.strides, "cell_centre": detector.grid.center}
    )


def build_framework(
    name: str,
    default_detector: str,
    list_settings: Callable[[Detector], Fields],
    build_config: Callable[[SettingsReader], Config],
    format_text: Callable[[Fields], str],
    command: str = "",  # a template of the training command
    parse_file: Any = None,  # ModelFile -> Fields
    edit_entry: Any = None,  # ModelFile, key, value -> list[Edit]
    **fields: Any,
) -> Framework:
    """`build_config` inverts `list_settings`. It finds the preset's name under `name`."""

    def read_file(file: ModelFile) -> Config:
        settings = parse_file(file) | ({"name": file.detector} if file.detector else {})
        return replace(build_config(SettingsReader(settings, file.name)), anchors_key=file.name)

    def list_exact_settings(detector: Detector) -> Fields:
        """Refuse a detector that its own settings would not give back."""
        settings = list_settings(detector)
        config = build_config(SettingsReader(settings | {"name": detector.name}, name))
        actual = _describe_detector(build_detector(config))
        for key, value in _describe_detector(detector).items():
            if actual[key] != value:
                raise IncompatibleError(f"cannot set `{key}` to {value}; it would be {actual[key]}")
        return settings

    def list_edits(file: ModelFile, detector: Detector) -> list[Edit]:
        current = list_settings(build_detector(read_file(file)))
        settings = list_exact_settings(detector).items()
        return [*edit_entry(file, key, new) for key, new in settings if new != current.get(key)]

    def list_steps(detector: Detector, files: TrainingFiles) -> list[Step]:
        model = files.model or Path("CONFIG")
        line = command.format(
            detector=detector,
            path=format_command(model),
            stem=format_command(model.stem),
            coefficient=detector.name[-1],
            no_resize=" --no-resize" if detector.resize.mode == "none" else "",
        )
        train = [Step(line, "Train. Put your own paths for the upper-case words.")] if line else []
        return list_install_steps(detector, files) + train

    return Framework(
        name,
        default_detector,
        lambda detector: format_text(list_exact_settings(detector)),
        read_file=read_file,
        list_edits=edit_entry and list_edits,
        list_steps=list_steps,
        **fields,
    )


FRAMEWORKS: list[Framework] = keras.FRAMEWORKS + efficientdet.FRAMEWORKS + tensorflow.FRAMEWORKS
