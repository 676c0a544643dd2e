"""Merge the parts of a data set, and decide whether enough of it could be read."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, chain, compress
from typing import Any

import numpy as np

from anchorfit.datasets.formats import append_file_kind
from anchorfit.datasets.validation import is_valid_size
from anchorfit.errors import LabelError
from anchorfit.labels import DirectoryPair, Issue, Labels

MAX_UNUSABLE_FRACTION = 0.05


class LazyPaths(Sequence[str]):
    """A list that is built on first use. Finding images is slow, and most runs need none."""

    def __init__(self, build: Callable[[], Iterable[str]]) -> None:
        self._build = build

    @cached_property
    def _paths(self) -> list[str]:
        return list(self._build())

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: Any) -> Any:
        return self._paths[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._paths,)


def disambiguate_names[Key](names: Mapping[Key, str]) -> dict[Key, str]:
    """Append its key to each repeated class name, as the trainer keeps those classes apart."""
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else f"{name} ({key})" for key, name in names.items()}


def merge_labels(parts: Sequence[Labels]) -> Labels:
    """Concatenate boxes and images. Classes of the same name become one."""
    if len(parts) == 1:
        return parts[0]
    numbers: dict[str, int] = {}
    for part in parts:
        part_numbers = part.class_numbers or [-1] * len(part.class_names)
        for name, number in zip(part.class_names, part_numbers, strict=True):
            numbers[name] = max(number, numbers.get(name, -1))
    names = sorted(numbers, key=lambda name: (numbers[name], name))
    name_index = {name: index for index, name in enumerate(names)}
    offsets = list(zip(parts, accumulate((len(p.files) for p in parts), initial=0), strict=False))
    return Labels(
        cxcywh_px=np.hstack([part.cxcywh_px.T for part in parts]).T,
        image=np.concatenate([part.image + offset for part, offset in offsets]),
        class_index=np.concatenate(
            [
                np.fromiter(map(name_index.get, part.class_names), np.int32).take(part.class_index)
                if names
                else part.class_index  # YOLO class numbers, before they are named
                for part in parts
            ]
        ),
        ref=np.concatenate([part.ref for part in parts]),
        image_wh_px=np.vstack([part.image_wh_px for part in parts]),
        files=[*part.files for part in parts],
        class_names=tuple(names),
        format=" and ".join(dict.fromkeys(part.format for part in parts)),
        sized=all(part.sized or not len(part) for part in parts),
        issues=tuple(
            replace(issue, images=issue.images + offset)
            for part, offset in offsets
            for issue in part.issues
        ),
        image_files=LazyPaths(lambda: chain(*(part.image_files for part in parts))),
        read_from=tuple(dict.fromkeys(*part.read_from for part in parts)),
        split=" and ".join(dict.fromkeys(part.split for part in parts if part.split)) or None,
        unlabelled=sum(part.unlabelled for part in parts),
        class_numbers=tuple(numbers[name] for name in names),
        directory_pairs=tuple(
            replace(pair, images=pair.images + offset)
            for part, offset in offsets
            for pair in part.directory_pairs
        ),
    )


def merge_issues(issues: Iterable[Issue]) -> list[Issue]:
    """Sum the issues that have the same message. The order is independent of the files' order."""
    groups = defaultdict(list)
    for issue in issues:
        groups[issue.code, issue.message].append(issue)
    merged = (
        replace(
            group[0],
            count=sum(issue.count for issue in group),
            locations=tuple(*issue.locations for issue in group)[: group[0].max_locations],
            images=np.concatenate([issue.images for issue in group]),
            refs=np.concatenate([issue.refs for issue in group]),
        )
        for _, group in sorted(groups.items())
    )
    return sorted(merged, key=lambda issue: -issue.count)


def finalize_labels(labels: Labels, name: str, *, skip_bad: bool) -> Labels:
    """Refuse a data set with no boxes, or with so many unusable ones that the rest is biased."""
    issues = list(map(append_file_kind, merge_issues(labels.issues)))
    unusable = [issue for issue in issues if issue.kind == "unusable"]
    count, total = sum(issue.count for issue in unusable), len(labels) + labels.skipped
    if not len(labels):
        others = [issue for issue in issues if issue.kind in ("excluded", "error", "warning")]
        causes = _format_causes(unusable + others)
        advice = " Check the path, and that the labels are not all empty."
        raise LabelError(f"{name}: no boxes found.{causes or advice}")
    if count > MAX_UNUSABLE_FRACTION * total and not skip_bad:
        raise LabelError(
            f"{name}: {count:,} of {total:,} labelled objects are unusable."
            f"{_format_causes(unusable)}\nFix them, or pass --skip-bad to continue without them."
        )
    # Objects truncated by the image border overhang it too, so up to 10% are not reported.
    many_overhang = any(issue.code == "overhang" and issue.count > 0.1 * total for issue in issues)
    issues = [
        replace(issue, kind="warning") if skip_bad and issue.kind == "error" else issue
        for issue in issues
        if issue.code != ("outside-image" if many_overhang else "overhang")
    ]
    return _remove_unsized_images(replace(labels, issues=tuple(issues)))


def _format_causes(issues: list[Issue]) -> str:
    return "".join(f"\n  {issue.count:,}: {issue}" for issue in issues[:4])


def _remove_unsized_images(labels: Labels) -> Labels:
    """Remove the images of unknown size. Their boxes have been skipped already."""
    keep = is_valid_size(labels.image_wh_px)
    if keep.all():
        return labels
    new_index = np.cumsum(keep) - 1

    def reindex_images[Item: (Issue, DirectoryPair)](item: Item) -> Item:
        return replace(item, images=new_index[item.images[keep[item.images]]])

    return replace(
        labels,
        image=new_index[labels.image],
        image_wh_px=labels.image_wh_px[keep],
        files=list(compress(labels.files, keep)),
        image_files=LazyPaths(lambda: compress(labels.image_files, keep)),
        issues=tuple(map(reindex_images, labels.issues)),
        directory_pairs=tuple(map(reindex_images, labels.directory_pairs)),
    )
