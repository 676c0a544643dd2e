"""Files in, `Labels` out: discovery, one reader for each format, and the trainers' loaders."""

import os
from dataclasses import replace
from pathlib import Path

from anchorfit.datasets.discovery import discover_parts
from anchorfit.datasets.discovery.pairing import ImageFinder
from anchorfit.datasets.discovery.scan import Part
from anchorfit.datasets.formats.yolo import read_yolo
from anchorfit.datasets.loaders import apply_loader
from anchorfit.datasets.merging import finalize_labels, merge_labels
from anchorfit.labels import Issue, Labels, Source
lazy from anchorfit.datasets.formats.arrays import read_arrays
lazy from anchorfit.datasets.formats.coco import read_coco
lazy from anchorfit.datasets.formats.ndjson import read_ndjson
lazy from anchorfit.datasets.formats.voc import read_voc

__all__ = ["apply_loader", "read_arrays", "read_dataset"]

_EMPTY_PART = "gives no boxes. Fix it, or pass --skip-bad if it has only background images"


def read_dataset(source: Source, *, need_sizes: bool = True) -> Labels:
    """Read every path of a source as one data set.

    Without `need_sizes`, YOLO boxes stay normalised and no image is opened.
    """
    finder = ImageFinder(source.images)
    parts, part_labels = discover_parts(source, finder), []
    for part in parts:
        labels = _read_part(part, finder, source, need_sizes)
        issues = [*labels.issues, *part.issues]
        is_one_image = part.format in ("YOLO", "VOC") and part.label_paths[:2] == [part.path]
        if not (len(labels) or len(parts) == 1 or is_one_image or part.has_duplicates):
            issues.append(Issue("error", "empty-part", f"the path {part.path} {_EMPTY_PART}"))
        is_by_file = is_one_image or part.format in ("COCO", "NDJSON")
        directories = dict.fromkeys(s.directory.path for s in part.selections if s.names)
        part_labels.append(
            replace(
                labels,
                issues=tuple(issues),
                read_from=tuple(part.label_paths if is_by_file else directories),
                split=part.split or labels.split,
                directory_pairs=() if source.images else tuple(part.directory_pairs),
            )
        )
    labels, metadata = merge_labels(part_labels), dict.fromkeys(part.metadata for part in parts)
    files = [*part.index_files for part in parts] + [*entry.index_files for entry in metadata]
    labels = replace(
        labels,
        issues=(*labels.issues, *(issue for entry in metadata for issue in entry.issues)),
        index_files=tuple(map(Path, filter(os.path.isfile, dict.fromkeys(files)))),
        data_file=parts[0].metadata.data_file,
        declared_class_count=max(entry.class_count or 0 for entry in metadata) or None,
    )
    return finalize_labels(labels, ", ".join(map(str, source.paths)), skip_bad=source.skip_bad)


def _read_part(part: Part, finder: ImageFinder, source: Source, need_sizes: bool) -> Labels:
    paths = part.label_paths
    if part.format == "COCO":
        return merge_labels([read_coco(path, finder, source) for path in paths])
    if part.format == "NDJSON":
        return merge_labels([read_ndjson(path, source) for path in paths])
    if part.format == "VOC" and paths:
        return read_voc(paths, finder, source)
    source = replace(source, rows=source.rows or part.metadata.row_kind)
    return read_yolo(paths, part.image_paths, part.metadata.class_names, source, need_sizes)
