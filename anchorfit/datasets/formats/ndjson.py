"""Ultralytics NDJSON: one record for the data set, then one for each image. No URL is fetched."""

import os
from collections import defaultdict
from contextlib import suppress

import msgspec
import numpy as np

from anchorfit import limits
from anchorfit.datasets.discovery.splits import select_split_name
from anchorfit.datasets.formats.yolo_rows import (
    assign_class_names,
    convert_rows_to_boxes,
    create_rows,
    infer_row_format,
)
from anchorfit.errors import LabelError
from anchorfit.io.files import read_lines
from anchorfit.labels import NO_INDICES, Issue, Labels, RowKind, Source

_POLYGON_KEYS = {"segments", "obb"}
_ROW_KEYS = {"boxes", "pose", *_POLYGON_KEYS}
_BAD_RECORD = Issue("unusable", "bad-record", "the line is not a JSON record of an image")


class _Record(msgspec.Struct, gc=False):
    type: str = "image"
    class_names: dict[int, str | int] | list[str | int] = []
    path: str | None = None
    file: str | None = None
    width: float | None = None
    height: float | None = None
    split: str | None = None
    annotations: dict[str, list[list[float | None] | int]] | None = None


def read_ndjson(path: str, source: Source) -> Labels:
    header, splits, invalid_lines = _read_records(path)
    split = select_split_name(splits, source.split, path) if splits else ""
    records = splits.get(split, {})
    rows, counts, keys = [], [], set()
    for record in records.values():
        annotations = record.annotations or {}
        key = next((key for key in annotations if key in _ROW_KEYS), "")  # The trainer reads one.
        rows += [row if isinstance(row, list) else [row] for row in annotations.get(key, ())]
        counts.append(len(annotations.get(key, ())))
        keys.add(key)
    default_size = source.source_size or (0, 0)
    sizes = [
        (r.width, r.height) if r.width and r.height else default_size for r in records.values()
    ]
    image = np.repeat(np.arange(len(records)), counts)
    directory = source.images or os.path.join(
        os.path.dirname(path), header.path or "", "images", split
    )
    prefix = os.path.join(directory, "")
    locations = Labels(
        np.empty((0, 4)),
        image,
        NO_INDICES,
        np.fromiter(records, np.intp)[image],
        np.array(sizes, dtype=np.float64).reshape(-1, 2),
        [path] * len(records),
        (),
        "NDJSON",
        issues=(*_BAD_RECORD.locate_items(invalid_lines, lambda number: f"{path}:{number}"),),
        image_files=[prefix + record.file if record.file else "" for record in records.values()],
        split=split or None,
        unlabelled=counts.count(0),
    )
    values = np.array([*row for row in rows], dtype=np.float64)
    table = create_rows(values, np.fromiter(map(len, rows), np.intp), locations)
    kind: RowKind = source.rows or ("polygon" if keys & _POLYGON_KEYS else "box")
    labels = convert_rows_to_boxes(table, infer_row_format([table] if table.tails else [], kind, 0))
    names = header.class_names
    items = names.items() if isinstance(names, dict) else enumerate(names)
    return assign_class_names(labels, {number: str(name) for number, name in items})


def _read_records(path: str) -> tuple[_Record, dict[str, dict[int, _Record]], list[int]]:
    """Return the data set's record, the images' by split and line, and the invalid lines."""
    decoder, header = msgspec.json.Decoder(_Record, strict=False), _Record()
    splits, invalid_lines = defaultdict[str, dict[int, _Record]](dict), []
    for number, line in read_lines(path, limits.LIST_FILE_BYTES):
        record = None
        with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
            record = decoder.decode(line)
        if record and record.type == "dataset":
            header = record
        elif record and (record.file or record.width or record.annotations):
            splits[record.split or "train"][number] = record
        else:
            invalid_lines.append(number)
            if len(invalid_lines) > limits.INVALID_RECORDS:
                raise LabelError(
                    f"{path}: over the limit of {limits.INVALID_RECORDS:,} lines are not records "
                    "of an image. Check that it is an Ultralytics NDJSON file."
                )
    return header, splits, invalid_lines
