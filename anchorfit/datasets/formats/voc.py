"""Pascal VOC XML: one file for each image. A box's width is xmax - xmin."""

import math
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, groupby
from xml.etree import ElementTree

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Names
from anchorfit.datasets.discovery.pairing import ImageFinder, fill_image_sizes
from anchorfit.datasets.discovery.splits import infer_split
from anchorfit.datasets.merging import LazyPaths, merge_labels
from anchorfit.datasets.validation import BoxFilter, convert_corners, describe_read_error
from anchorfit.errors import LabelError
from anchorfit.io.files import decode_text, read_files
from anchorfit.io.parallel import map_tasks
from anchorfit.labels import Issue, Labels, Source

_FILES_PER_TASK = 500
_DIFFICULT = Issue("excluded", "difficult", "marked difficult; --difficult keeps these")
_NO_BOX = Issue(
    "unusable",
    "no-box",
    "the object has no <bndbox> with the numbers xmin, ymin, xmax and ymax; rotated boxes "
    "(<robndbox>) and <polygon> are not read, so export upright boxes",
)
_NOT_VOC = Issue(
    "warning", "stray-file", "not read, as its root is not <annotation>; export VOC, COCO or YOLO"
)


def read_voc(paths: list[str], finder: ImageFinder, source: Source) -> Labels:
    tasks = list(batched(paths, _FILES_PER_TASK, strict=False))
    batches = map_tasks(_read_batch, tasks, "Reading labels")
    labels = merge_labels([labels for labels, _ in batches])

    def locate_images() -> Iterator[str]:
        # Detectron2 and MMDetection use the XML file's stem, and not its <filename>.
        for directory, files in groupby(paths, os.path.dirname):
            names = [f"{os.path.basename(file)[:-4]}.jpg" for file in files]
            yield from finder.locate_named_images(directory or ".", names, infer_split(directory))

    image_files = LazyPaths(locate_images)
    image_wh_px = fill_image_sizes(labels.image_wh_px, image_files, source.source_size)
    boxes = BoxFilter(replace(labels, image_wh_px=image_wh_px, image_files=image_files))
    if not source.difficult:
        boxes.skip_boxes(_DIFFICULT, np.array([*flags for _, flags in batches], dtype=bool))
    boxes.skip_boxes(_NO_BOX, np.isnan(labels.cxcywh_px.T).all(axis=0))
    return boxes.validate_boxes()


def _read_batch(paths: Names) -> tuple[Labels, list[bool]]:
    """Return every object, valid or not, and its `difficult` flag."""
    corners, names, is_difficult, counts, sizes, issues = [], [], [], [], [], []
    for path, content in zip(paths, read_files(paths, limits.LABEL_FILE_BYTES), strict=True):
        root = _parse_xml(path, content)
        if isinstance(root, Issue):
            issues += root.locate_items([path])
            root = ElementTree.Element("annotation")
        objects = root.findall("object")  # Direct children only: a <part> has its own <bndbox>.
        counts.append(len(objects))
        sizes.append(_parse_numbers(root.find("size"), ("width", "height")))
        for element in objects:
            corners += _parse_numbers(element.find("bndbox"), ("xmin", "ymin", "xmax", "ymax"))
            names.append(unicodedata.normalize("NFC", element.findtext("name", "").strip()))
            is_difficult.append(element.findtext("difficult", "").strip().lower() in ("1", "true"))
    name_index = {name: index for index, name in enumerate(sorted(set(names)))}
    image = np.repeat(np.arange(len(paths)), counts)
    labels = Labels(
        cxcywh_px=np.ascontiguousarray(convert_corners(np.reshape(corners, (-1, 4)).T)).T,
        image=image,
        class_index=np.fromiter(map(name_index.get, names), np.intp),
        ref=np.arange(len(image)) - np.searchsorted(image, image) + 1,
        image_wh_px=np.array(sizes),
        files=paths,
        class_names=tuple(name_index),
        format="VOC",
        issues=tuple(issues),
    )
    return labels, is_difficult


def _parse_xml(path: str, content: bytes | OSError) -> ElementTree.Element | Issue:
    if isinstance(content, OSError):
        return describe_read_error(content)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise LabelError(
            f"{path}: declares XML entities, which can expand without limit. Remove its DOCTYPE."
        )
    if (
        len(content) > limits.XML_TAGS
        and content.count(b"<") + content.count(b"=") > limits.XML_TAGS
    ):
        raise LabelError(
            f"{path}: has more than the limit of {limits.XML_TAGS:,} tags and attributes. "
            "Check that this is one image's label file."
        )
    try:
        try:
            root = ElementTree.fromstring(content)  # in the encoding that it declares
        except ElementTree.ParseError, ValueError, LookupError:
            root = ElementTree.fromstring(decode_text(content).strip())
    except (ElementTree.ParseError, ValueError) as error:
        reason = str(error).partition(":")[0]
        return Issue("unusable", "unreadable-file", f"the file is not XML: {reason}")
    return root if root.tag == "annotation" else _NOT_VOC


def _parse_numbers(parent: ElementTree.Element | None, tags: Names) -> list[float]:
    """Return the numbers in the children with these tags, or NaNs if any is missing."""
    try:
        if parent is not None:
            return [float(parent.findtext(tag, "")) for tag in tags]
    except ValueError:
        pass
    return [math.nan] * len(tags)
