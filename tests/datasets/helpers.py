"""Helpers for the data set tests."""

import json
from pathlib import Path

import numpy as np

from anchorfit.datasets import read_dataset
from anchorfit.labels import Source
from tests.data import BOXES, CXCYWH, SIZE, format_box_row, write_file


def format_polygon_row(box, points=((0.5, 0), (1, 0.5), (0.5, 1), (0.25, 1), (0, 0.5))):
    label, x, y, w, h = box
    return " ".join(
        [
            str(label),
            *(f"{(x + u * w) / SIZE[0]:.6f} {(y + v * h) / SIZE[1]:.6f}" for u, v in points),
        ]
    )


def format_voc(extra="", size=SIZE):
    objects = "".join(
        f"<object><name>{('cat', 'dog')[label]}</name>{extra}"
        f"<bndbox><ymax>{y + h}</ymax><xmin>{x}</xmin>"
        f"<ymin>{y}</ymin><xmax>{x + w}</xmax></bndbox></object>\n"
        for label, x, y, w, h in BOXES
    )
    sides = f"<height>{size[1]}</height><width>{size[0]}</width>"
    return f"<annotation>{objects}<size>{sides}</size></annotation>"


def write_voc(root=".", *, count=10, **options):
    for index in range(count):
        write_file(f"{root}/Annotations/img_{index}.xml", format_voc(**options))
    return Path(root)


def write_ndjson(path="set.ndjson"):
    rows = [list(map(float, format_box_row(box).split())) for box in BOXES]
    image = {
        "type": "image",
        "url": "https://example.invalid/a.jpg",
        "width": SIZE[0],
        "height": SIZE[1],
        "annotations": {"boxes": rows},
    }
    records = [
        {"type": "dataset", "class_names": {"0": "cat", "1": "dog"}},
        *[image | {"split": "train"}] * 10,
        image | {"split": "val"},
    ]
    return write_file(path, "".join(json.dumps(record) + "\n\n" for record in records))


def read_paths(*paths, **options):
    return read_dataset(Source(tuple(map(Path, paths)), **options))


def assert_standard_boxes(labels, images=10, skipped=0):
    """Assert that the labels are BOXES on `images` images of SIZE."""
    np.testing.assert_allclose(labels.cxcywh_px, CXCYWH * images, atol=1e-3)
    assert (labels.image_wh_px[labels.image] == SIZE).all()
    assert labels.skipped == skipped


def get_issues(labels):
    return {issue.code: issue for issue in labels.issues}
