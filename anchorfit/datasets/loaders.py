"""What each trainer's data loader does with a data set: where it stops, and what it drops."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from anchorfit.arrays import Bools, Floats
from anchorfit.datasets.merging import merge_issues
from anchorfit.findings import Finding, Severity, format_count
from anchorfit.labels import NO_INDICES, DirectoryPair, Issue, Labels

_MAX_BACKGROUND_FRACTION = 0.1  # the most that Ultralytics advises
_ROUNDING_PX = 0.01  # the error of six decimals on a side of 10,000 px
_SEVERITIES: dict[str, Severity] = {"error": "error", "excluded": "info", "info": "info"}

# An issue and an (N,) mask for each kind of box that a loader drops or aborts on.
type _BoxFaults = Iterator[tuple[Issue, Bools]]


@dataclass(frozen=True)
class LabelLookup:
    """How a trainer derives a label file's path from an image's."""

    replaced_pattern: str  # Its first match in the image's directory becomes /labels/.
    suffix_pattern: str  # the image suffixes that the trainer accepts
    description: str
    accepts_directories: bool = True  # Otherwise only a list decides which paths it sees.

    def finds_labels(self, pair: DirectoryPair) -> bool:
        # YOLOv5 resolves symbolic links in a data.yaml's paths, but not in a list's.
        spellings = os.path.abspath(pair.image_directory), os.path.realpath(pair.image_directory)
        expected = (
            re.sub(self.replaced_pattern, "/labels/", f"{Path(path).as_posix()}/", count=1)
            for path in spellings
        )
        return os.path.realpath(pair.label_directory) in map(os.path.realpath, expected)


@dataclass(frozen=True)
class Loader:
    """A trainer's loader. The first three fields are `Issue` codes, separated by spaces."""

    aborts_on: str = ""
    drops_images_on: str = ""
    warns_on: str = ""  # At most one image is lost, or it depends on the working directory.
    drop_effect: str = "drops or misreads the image"
    label_lookup: LabelLookup | None = None
    check_boxes: Callable[[Labels, int | None], _BoxFaults] | None = None


def _check_class_numbers(labels: Labels, model_count: int | None) -> _BoxFaults:
    """`model_count`, if given, overrides the data file's class count."""
    if count := model_count or labels.declared_class_count:
        message = (
            f"a class number above {count - 1}, the last of the classes of "
            f"{'the model' if model_count else labels.data_file}; fix the labels or the class count"
        )
        classes = np.flatnonzero(np.array(labels.class_numbers) >= count)
        yield Issue("quirk", "class-past-nc", message), np.isin(labels.class_index, classes)


def _check_minimum_side(labels: Labels, _: int | None) -> _BoxFaults:
    issue = Issue("quirk", "subpixel-box", "a side under 1 px in the source image")
    yield issue, labels.cxcywh_px.T[2:].min(axis=0) < 1 - _ROUNDING_PX


def _check_mmdet_boxes(labels: Labels, _: int | None) -> _BoxFaults:
    yield from _check_minimum_side(labels, None)
    issue = Issue("quirk", "outside-image", "no overlap with the image")
    yield issue, _measure_overhang_px(labels, -1) >= 0
    for issue in labels.issues:
        if issue.code == "zero-area":
            yield issue, np.isin(labels.image, issue.images) & np.isin(labels.ref, issue.refs)


def _check_keras_retinanet_boxes(labels: Labels, _: int | None) -> _BoxFaults:
    issue = Issue("quirk", "crosses-border", "a corner outside the image; clip the boxes")
    yield issue, _measure_overhang_px(labels, 1) > _ROUNDING_PX


def _measure_overhang_px(labels: Labels, edge: int) -> Floats:
    """Return how far outside its image each box's outer (1) or inner (-1) edge is."""
    half_image, columns = labels.image_wh_px[labels.image].T / 2, labels.cxcywh_px.T
    overhang: Floats = np.abs(columns[:2] - half_image) + edge * columns[2:] / 2 - half_image
    return overhang.max(axis=0)


_LIST_FAULTS = "list-backslash list-encoding list-missing-path list-quotes list-suffix"
_ROW_FAULTS = "comment encoding extra-columns not-numbers separators short-row sixth-column"
_YOLOV5 = Loader(
    aborts_on="class-past-nc yaml-key yaml-path",
    drops_images_on=f"{_LIST_FAULTS} {_ROW_FAULTS} huge-image image-format list-dot-path "
    "list-images-prefix mixed-rows negative-size not-finite odd-outline out-of-range over-one "
    "pixel-values spaces-line tiny-image",
    warns_on="list-bom list-relative-path yaml-relative-root",
    label_lookup=LabelLookup(
        r"/images/(?!(.*/)?images/)",
        r"(?i)bmp|dng|jpe?g|mpo|png|tiff?|webp",  # It lists PFM too, but then rejects the content.
        "it replaces the last /images/ in an image's path by /labels/, and looks beside the image "
        "only if there is none",
    ),
    check_boxes=lambda labels, _: _check_class_numbers(labels, None),  # data.yaml's count wins.
)
LOADERS = frozendict(
    {
        "yolov5": _YOLOV5,
        "yolov7": replace(
            _YOLOV5,
            aborts_on=f"{_YOLOV5.aborts_on} yaml-nc yaml-root",
            drops_images_on=f"{_YOLOV5.drops_images_on} blank-line duplicate triangles",
            warns_on="list-bom list-relative-path yaml-relative-path",
            label_lookup=LabelLookup(
                "/images/",
                r"(?i)bmp|dng|jpe?g|mpo|png|tiff?|webp",
                "it replaces the first /images/ in an image's path by /labels/, and looks beside "
                "the image only if there is none",
            ),
        ),
        # It reads an integer and four floats at a time, and stops silently at the first mismatch.
        "darknet": Loader(
            aborts_on="data-path data-syntax",
            drops_images_on=f"{_LIST_FAULTS} {_ROW_FAULTS} float-class outline",
            warns_on="data-relative-path list-bom list-relative-dot list-relative-path",
            drop_effect="silently loses or misreads the image's boxes",
            label_lookup=LabelLookup(
                r"/JPEGImages/|/images/(?=(train|val)201[47]/)",
                r"jpe?g|png|bmp|ppm|tiff|JPE?G|PNG|BMP|PPM|TIFF",
                "it looks for labels beside each image, unless that is in JPEGImages or in COCO's "
                "own directories",
                accepts_directories=False,
            ),
            check_boxes=_check_class_numbers,
        ),
        "torchvision": Loader(
            drops_images_on="repeated-id", drop_effect="gives the image another image's boxes"
        ),
        "detectron2": Loader(aborts_on="ignore-flag repeated-id"),
        "mmdet": Loader(aborts_on="no-area repeated-id", check_boxes=_check_mmdet_boxes),
        "keras-retinanet": Loader(check_boxes=_check_keras_retinanet_boxes),
        "automl": Loader(aborts_on="too-many-boxes"),
        "zylo117": Loader(check_boxes=_check_minimum_side),
        "matterport": Loader(),
        "keras-yolo3": Loader(),
        "tensorflow": Loader(),
    }
)


def apply_loader(
    labels: Labels, framework: str, num_classes: int | None = None, *, max_instances: int = 100
) -> Labels:
    """Set `rejected`, `errors` and `findings` for the framework's data loader.

    `num_classes` is the model's class count, and `max_instances` automl's per-image limit.
    """
    loader, findings = LOADERS[framework], []
    aborts_on = loader.aborts_on.split()
    dropped_images = np.zeros(len(labels.files), dtype=bool)
    issues = list(labels.issues)
    if "too-many-boxes" in aborts_on:
        message = f"an image with {max_instances} boxes or more; raise max_instances_per_image"
        images = np.flatnonzero(np.bincount(labels.image) >= max_instances)
        issues += Issue("quirk", "too-many-boxes", message).locate_items(
            np.searchsorted(labels.image, images), labels.format_location
        )
    for issue in issues:
        # Issues of formats that reach the trainer through a converter affect no image.
        drops = issue.code in loader.drops_images_on.split() and (
            len(issue.images) > 0 or "YOLO" in labels.format
        )
        if drops:
            dropped_images[issue.images] = True
        if issue.code in aborts_on:
            findings.append(_create_finding("error", issue, f" This stops {framework}."))
        elif drops:
            effect = f" For this, the {framework} loader {loader.drop_effect}."
            findings.append(_create_finding("warning", issue, effect))
        elif issue.kind != "quirk" or issue.code in loader.warns_on.split():
            findings.append(_create_finding(_SEVERITIES.get(issue.kind, "warning"), issue))
    for issue in _find_missed_labels(labels, loader.label_lookup) if loader.label_lookup else ():
        dropped_images[issue.images] = True
        count = format_count(issue.count, "label file")
        message = f"The {framework} loader will not find {count}: {issue}."
        findings.append(Finding("warning", issue.code, message))
    rejected = dropped_images[labels.image]
    for kind, mask in loader.check_boxes(labels, num_classes) if loader.check_boxes else ():
        rejected |= mask
        severity: Severity = "error" if kind.code in aborts_on else "warning"
        verb = "stops at" if kind.code in aborts_on else "drops"
        for issue in kind.locate_items(np.flatnonzero(mask), labels.format_location):
            count = format_count(issue.count, "box", "boxes")
            message = f"The {framework} loader {verb} {count} with {issue}."
            findings.append(Finding(severity, issue.code, message))
    findings += _describe_dataset(labels, loader, num_classes)
    return replace(
        labels,
        rejected=rejected,
        errors=tuple(finding for finding in findings if finding.severity == "error"),
        findings=tuple(finding for finding in findings if finding.severity != "error"),
    )


def _create_finding(severity: Severity, issue: Issue, effect: str = "") -> Finding:
    text = str(issue)
    if issue.kind in ("unusable", "excluded"):
        text = f"Skipped {issue.count:,}: {text}"
    elif issue.locations:
        text = f"{format_count(issue.count, 'case')}: {text}"
    return Finding(severity, issue.code, f"{text[0].upper()}{text[1:]}.{effect}")


def _find_missed_labels(labels: Labels, lookup: LabelLookup) -> list[Issue]:
    issues = []
    for pair in labels.directory_pairs:
        missed, message = pair.images, lookup.description
        if lookup.finds_labels(pair):
            suffixes = [
                s for s in pair.image_suffixes if not re.fullmatch(lookup.suffix_pattern, s)
            ]
            if not suffixes:
                continue
            missed = missed[[labels.image_files[i].rpartition(".")[2] in suffixes for i in missed]]
            message = f"it does not accept images with the suffix {' or '.join(sorted(suffixes))}"
        issues += Issue("warning", "labels-not-found", message).locate_items(
            missed,
            labels.files.__getitem__,
            missed if pair.is_listed or lookup.accepts_directories else NO_INDICES,
        )
    return merge_issues(issues)


def _describe_dataset(labels: Labels, loader: Loader, num_classes: int | None) -> Iterator[Finding]:
    declared = labels.declared_class_count
    if loader is LOADERS["darknet"] and num_classes and declared and num_classes != declared:
        message = (
            f"The model has classes={num_classes}, but {labels.data_file} declares {declared}. "
            "Darknet trains with the model's count; make the two equal."
        )
        yield Finding("warning", "class-count", message)
    if labels.unlabelled > _MAX_BACKGROUND_FRACTION * len(labels.files):
        message = (
            f"{labels.unlabelled:,} of {format_count(len(labels.files), 'image')} have no labels, "
            "and train as backgrounds. Check that no label files are missing."
        )
        yield Finding("warning", "unlabelled", message)
