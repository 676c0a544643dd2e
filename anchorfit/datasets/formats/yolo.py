"""YOLO text labels: one file for each image, with image sizes from the images' headers."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Floats
from anchorfit.datasets.formats.yolo_rows import (
    RowFormat,
    Rows,
    assign_class_names,
    convert_rows_to_boxes,
    create_rows,
    infer_row_format,
)
from anchorfit.datasets.formats.yolo_text import parse_texts
from anchorfit.datasets.images import read_image_sizes
from anchorfit.datasets.merging import LazyPaths, merge_labels
from anchorfit.datasets.validation import describe_read_error, is_valid_size
from anchorfit.io.files import decode_text, read_files
from anchorfit.io.parallel import map_tasks
from anchorfit.labels import NO_INDICES, ClassNames, Issue, Labels, Source

FILES_PER_TASK = 2000
_BYTES_PER_BATCH = limits.MIB  # Parsing takes many times the size of the text in memory.
_PILLOW_MAX_PIXELS = 178_956_970

_NO_IMAGE = Issue(
    "unusable",
    "no-image",
    "the label file has no image; pass --images DIR or --source-size WxH",
)
_BAD_IMAGE = Issue("unusable", "bad-image", "the image's size cannot be read from its header")
_STRAY = Issue("warning", "stray-file", "not read, as it has no image and no row of numbers")
_TINY_IMAGE = Issue("quirk", "tiny-image", "an image side under 10 px")
_HUGE_IMAGE = Issue("quirk", "huge-image", "an image above Pillow's limit of 179 megapixels")
_IMAGE_FORMAT = Issue(
    "quirk", "image-format", "an image whose content is not JPEG, PNG, BMP, TIFF or WebP"
)


def read_yolo(
    label_paths: list[str],
    image_paths: list[str],
    class_names: ClassNames,
    source: Source,
    need_sizes: bool,
) -> Labels:
    """The two lists of paths are parallel, with "" for a missing file."""
    has_images = any(image_paths)
    sized = need_sizes and (has_images or source.source_size is not None)
    files = [label or image for label, image in zip(label_paths, image_paths, strict=True)]

    def read_task(start: int) -> list[Labels | Rows]:
        batches: list[Labels | Rows] = []
        for contents in _read_batches(label_paths[start : start + FILES_PER_TASK]):
            stop = start + len(contents)
            paths, images, start = files[start:stop], image_paths[start:stop], stop
            if sized:
                image_wh_px, issues = _measure_images(images, source)
            else:
                image_wh_px, issues = np.ones((len(images), 2)), []
                if has_images and not (source.source_size or all(images)):
                    image_wh_px[[not path for path in images]] = 0
            rows = _parse_batch(contents, paths, images, image_wh_px, issues)
            if rows.tails:  # The meaning of long rows depends on the entire data set.
                batches.append(rows)
            else:  # The parent process has the paths already, so they are not sent back.
                labels = convert_rows_to_boxes(rows, RowFormat())
                batches.append(replace(labels, files=[""] * len(paths)))
        return batches

    starts = range(0, max(len(label_paths), 1), FILES_PER_TASK)
    batches = [*task for task in map_tasks(read_task, starts, "Reading labels")]
    box_row_count = sum(len(batch) for batch in batches if isinstance(batch, Labels))
    pending = [batch for batch in batches if isinstance(batch, Rows)]
    row_format = infer_row_format(pending, source.rows, box_row_count)
    labels = merge_labels(
        [convert_rows_to_boxes(b, row_format) if isinstance(b, Rows) else b for b in batches]
    )
    issues = labels.issues
    if not (has_images or sized):  # No trainer reads labels alone, so none loses an image.
        issues = tuple(replace(issue, images=NO_INDICES) for issue in issues)
    labels = replace(
        labels,
        sized=sized,
        files=files,
        image_files=LazyPaths(
            lambda: (path or f"{files[index][:-4]}.jpg" for index, path in enumerate(image_paths))
        ),
        unlabelled=label_paths.count(""),
        issues=issues,
    )
    return assign_class_names(labels, class_names)


def _read_batches(paths: list[str]) -> Iterator[list[bytes | OSError]]:
    """Yield the contents of consecutive files. There is always at least one batch."""
    contents: list[bytes | OSError] = []
    size = 0
    for content in read_files(paths, limits.LABEL_FILE_BYTES):
        if size > _BYTES_PER_BATCH:
            yield contents
            contents, size = [], 0
        contents.append(content)
        if isinstance(content, bytes):
            size += len(content)
    yield contents


def _measure_images(paths: list[str], source: Source) -> tuple[Floats, list[Issue]]:
    image_wh_px, uncommon = read_image_sizes(paths, source.source_size)
    is_known, (widths, heights) = is_valid_size(image_wh_px), image_wh_px.T
    masks = {
        _TINY_IMAGE: np.minimum(widths, heights) < 10,
        _HUGE_IMAGE: widths * heights > _PILLOW_MAX_PIXELS,
        _IMAGE_FORMAT: np.bincount(uncommon, minlength=len(paths)) > 0,
    }
    issues = []
    for issue, mask in masks.items():
        indices = np.flatnonzero(mask & is_known)
        issues += issue.locate_items(indices, lambda i: paths[i] or "--source-size", indices)
    return image_wh_px, issues


def _parse_batch(
    contents: list[bytes | OSError],
    files: list[str],
    image_paths: list[str],
    image_wh_px: Floats,
    issues: list[Issue],
) -> Rows:
    texts, issues = list[bytes](), list(issues)
    for content, file, image_path in zip(contents, files, image_paths, strict=True):
        if isinstance(content, OSError):
            issues += describe_read_error(content).locate_items([file])
            content = b""
        elif not image_path and _is_prose(content):
            issues += _STRAY.locate_items([file])
            image_wh_px[len(texts)], content = 0, b""
        texts.append(content)
    values, length, image, line, text_issues = parse_texts(texts, files)
    issues += text_issues
    if not (is_known := is_valid_size(image_wh_px)[image]).all():
        has_image = np.array(list(map(bool, image_paths)))[image]
        issues += _NO_IMAGE.locate_items(
            np.flatnonzero(~is_known & ~has_image), lambda row: f"{files[image[row]]}:{line[row]}"
        )
        issues += _BAD_IMAGE.locate_items(image[~is_known & has_image], image_paths.__getitem__)
        values = values[np.repeat(is_known, length)]
        length, image, line = length[is_known], image[is_known], line[is_known]
    locations = Labels(
        np.empty((0, 4)), image, NO_INDICES, line, image_wh_px, files, (), "YOLO", issues=(*issues,)
    )
    return create_rows(values, length, locations)


def _is_prose(content: bytes) -> bool:
    """Return whether a file has letters, but not four consecutive numbers as any label file has."""
    if b" 0." in content[:6]:  # This saves decoding most label files.
        return False
    text = re.sub("#.*", "", decode_text(content[:65536]))
    return bool(re.search(r"[^\W\d]", text)) and not re.search(
        r"[0-9]([\s,;\"]+-?[0-9.e-]+){3}", text
    )
