"""The shell commands that install a config's anchors and train with them."""

import os
import shlex
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from anchorfit.configs import find_framework
from anchorfit.configs.config import Config
from anchorfit.detectors import Detector
from anchorfit.findings import Step

DECODER_NOTE = "A decoder outside the model needs them too; `check --same-as` compares the two."


@dataclass(frozen=True)
class TrainingFiles:
    config: Path  # an anchorfit config with the anchors; the caller creates it if it is needed
    model: Path | None  # the user's model file
    is_model_current: bool  # `model` has these anchors, and the input size if it stores one.
    data: Path | None  # a data.yaml or .data file
    hyp: Path | None
    settings: Config = Config()  # noqa: RUF009 (it is frozen); set by `list_training_steps`

    @property
    def editable_model(self) -> Path | None:
        return self.model if self.settings.is_editable else None

    def select_data_file(self, placeholder: str) -> tuple[Path, str]:
        """`data` if it has the placeholder's format; or else the placeholder, and a note."""
        if self.data and (self.data.suffix.lower() == ".data") == placeholder.endswith(".data"):
            return self.data, ""
        return Path(placeholder), f" Replace {placeholder} with the file that lists these images."


def list_training_steps(
    detector: Detector, config: Config, files: TrainingFiles
) -> tuple[list[Step], bool]:
    """The steps, and whether any of them reads `files.config`."""
    framework = find_framework(detector.framework)
    if not (framework and detector.targets):
        return [], False
    steps = (framework.list_steps or list_install_steps)(detector, replace(files, settings=config))
    return steps, any("anchorfit export " in step.command for step in steps)


def list_install_steps(detector: Detector, files: TrainingFiles) -> list[Step]:
    """Write the anchors into `files.model` if it is editable, or else print them."""
    model = files.editable_model
    if model and files.is_model_current:
        return []
    # `export --into` takes a cfg for Darknet's, even if it was scored by YOLOv5's rules.
    if not model or (detector.has_hyp and model.suffix.lower() == ".cfg"):
        command = format_command("anchorfit", "export", files.config, "--to", detector.framework)
        return [Step(command, f"Print the anchors for {detector.framework}. {DECODER_NOTE}")]
    strides = ",".join(map(str, files.settings.given_strides or ()))
    return [build_install_step(files.config, model, *["--strides", strides] if strides else [])]


def build_install_step(config: Path, model: Path, *options: str) -> Step:
    command = format_command("anchorfit", "export", config, "--into", model, *options)
    return Step(command, f"Install the anchors. {DECODER_NOTE}")


def format_command(*words: object) -> str:
    """Quote for the shell. A path that starts with `-` gets `./`, so that it is not an option."""
    return shlex.join(
        f"./{word}" if isinstance(word, Path) and str(word).startswith("-") else str(word)
        for word in words
    )


def find_unused_path(stem: str, suffix: str) -> Path:
    """A suggested command must not replace a file that the user did not name."""
    paths = (Path(f"{stem}{f'-{number}' if number > 1 else ''}{suffix}") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))
