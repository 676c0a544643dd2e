"""A data set as read. Boxes are stored as columns, not as one object each."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from anchorfit.arrays import Bools, Floats, Integers, Ints, Names, Size
from anchorfit.findings import Findings

type ClassNames = dict[int, str]  # by class number

RowKind = Literal["box", "polygon", "pose"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]

NO_INDICES: Ints = np.empty(0, np.intp)
_REF_SEPARATORS = {"json": " annotation ", "xml": " object ", "row": " "}  # `row` is for arrays.


@dataclass(frozen=True, kw_only=True)
class ReadingOptions:
    split: str | None = None
    images: Path | None = None
    source_size: Size | None = None
    rows: RowKind | None = None
    difficult: bool = False
    skip_bad: bool = False


@dataclass(frozen=True)
class Source(ReadingOptions):
    """The paths of a data set, with every option needed to read it again."""

    paths: Sequence[Path] = ()


@dataclass(frozen=True)
class Issue:
    """An irregularity in a data set, with its count and its first locations."""

    # unusable: an invalid object, skipped. excluded: a valid object that is no training target.
    # quirk: read here, and reported only if the trainer's loader cannot read it.
    kind: Literal["unusable", "excluded", "quirk", "error", "warning", "info"]
    code: str
    message: str
    count: int = 1
    locations: Names = ()
    # The indices of the affected images and, if single boxes are affected, their `Labels.ref`.
    images: Ints = field(default_factory=NO_INDICES.copy, compare=False, repr=False)
    refs: NDArray[Any] = field(default_factory=NO_INDICES.copy, compare=False, repr=False)

    @property
    def max_locations(self) -> int:
        return 1000 if self.kind == "unusable" else 3

    def locate_items(
        self,
        items: Sequence[Any] | Ints,
        format_location: Callable[[Any], str] = str,
        images: Ints = NO_INDICES,
    ) -> list[Issue]:
        """Return this issue with the count and locations of `items`, or [] if there are none."""
        if not len(items):
            return []
        locations = tuple(dict.fromkeys(map(format_location, items[: self.max_locations])))
        return [replace(self, count=len(items), locations=locations, images=images)]

    def __str__(self) -> str:
        if not self.locations:
            return self.message
        first, *others = self.locations[:3]
        directory = first[: first.rfind(os.sep) + 1]
        shown = [first, *(location.removeprefix(directory) for location in others)]
        return f"{self.message} ({', '.join(shown)}{', ...' if self.count > len(shown) else ''})"


@dataclass(frozen=True)
class DirectoryPair:
    """A directory of YOLO label files, and the directory in which their images were found."""

    label_directory: str
    image_directory: str
    image_suffixes: Sequence[str]  # in their own letter case
    is_listed: bool  # A data file or an image list names the images.
    images: Ints


@dataclass(frozen=True)
class Labels:
    """N boxes on M images, in source pixels."""

    cxcywh_px: Floats  # (N, 4)
    image: Ints  # (N,) index into the images, ascending
    class_index: Ints  # (N,) index into `class_names`
    ref: NDArray[Any]  # (N,) line, object number or annotation id within the image's file
    image_wh_px: Floats  # (M, 2); 1 x 1 where `sized` is false
    files: Sequence[str]  # (M,) the file that holds each image's labels
    class_names: Names
    format: str
    sized: bool = True
    issues: tuple[Issue, ...] = ()
    index_files: Sequence[Path] = ()  # the data set's data.yaml, lists, class names and so on
    image_files: Sequence[str] = ()  # (M,) or empty: actual or expected path; "" if unknown
    read_from: Names = ()  # the directories or files that the boxes came from
    split: str | None = None  # the split that was read, if the data set has splits
    unlabelled: int = 0  # the number of images that have no label file, or no annotation
    class_numbers: Integers = ()  # each class's number in YOLO files, else -1; or empty
    data_file: Path | None = None  # the data.yaml or .data file that led to the data set
    declared_class_count: int | None = None  # according to `data_file`
    directory_pairs: tuple[DirectoryPair, ...] = ()
    # The next three are set by `datasets.apply_loader`.
    rejected: Bools | None = None  # (N,) boxes that the trainer's loader never yields
    errors: Findings = ()  # Any of these stops the trainer, and fails the gate.
    findings: Findings = ()  # warnings and information

    def __len__(self) -> int:
        return len(self.image)

    @property
    def skip_reasons(self) -> tuple[Issue, ...]:
        return tuple(issue for issue in self.issues if issue.kind in ("unusable", "excluded"))

    @property
    def skipped(self) -> int:
        return sum(reason.count for reason in self.skip_reasons)

    def format_location(self, box: int) -> str:
        file = self.files[self.image[box]]
        return f"{file}{_REF_SEPARATORS.get(file.rpartition('.')[2].lower(), ':')}{self.ref[box]}"
