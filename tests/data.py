"""Made-up data sets, small enough to work out by hand."""

import io
import json
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "sample_labels"
STOCK = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]

# Class, left, top, width and height on an image of SIZE. Every fraction is exact in six decimals.
SIZE = (400, 200)
BOXES = [(0, 10, 20, 80, 24), (1, 300, 100, 30, 90), (0, 250, 8, 120, 50)]
CXCYWH = [[50, 32, 80, 24], [315, 145, 30, 90], [310, 33, 120, 50]]


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@cache
def encode_image(size=SIZE, form="JPEG", orientation=None):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[274] = orientation or 1
    Image.new("RGB", size).save(buffer, form, **({"exif": exif} if orientation else {}))
    return buffer.getvalue()


def format_box_row(box, size=SIZE, form=".6f"):
    label, x, y, w, h = box
    return " ".join(
        [str(label), *(format(v, form) for v in np.divide((x + w / 2, y + h / 2, w, h), size * 2))]
    )


def write_yolo(root=".", *, count=10, row=format_box_row, encode=str, images=True, stem="img_{}"):
    """`count` images with BOXES on each."""
    for name in map(stem.format, range(count)):
        write_file(f"{root}/labels/{name}.txt", encode("".join(row(box) + "\n" for box in BOXES)))
        if images:
            write_file(f"{root}/images/{name}.jpg", encode_image())
    return Path(root)


def build_coco_document(count=10):
    return {
        "images": [
            {"id": i, "file_name": f"img_{i}.jpg", "width": SIZE[0], "height": SIZE[1]}
            for i in range(count)
        ],
        "annotations": [
            {"id": 3 * i + n, "image_id": i, "category_id": 5 * label + 1, "bbox": list(box)}
            for i in range(count)
            for n, (label, *box) in enumerate(BOXES)
        ],
        "categories": [{"id": 6, "name": "dog"}, {"id": 1, "name": "cat"}],
    }


def write_coco(path="annotations.json", document=None):
    return write_file(path, json.dumps(document or build_coco_document()))


def write_coco_boxes(*groups, size=(640, 640), path="sizes.json"):
    """A COCO file from (count, width, height) groups: a class a group, a centred box an image."""
    boxes = [(index, w, h) for index, (count, w, h) in enumerate(groups) for _ in range(count)]
    return write_coco(
        path,
        {
            "images": [{"id": i, "width": size[0], "height": size[1]} for i in range(len(boxes))],
            "annotations": [
                {
                    "id": i,
                    "image_id": i,
                    "category_id": label,
                    "bbox": [(size[0] - w) / 2, (size[1] - h) / 2, w, h],
                }
                for i, (label, w, h) in enumerate(boxes)
            ],
        },
    )


def write_config(rows, detector="yolov5", path="anchors.yaml", more=""):
    return write_file(path, f"anchorfit: 1\ndetector: {detector}\nanchors: {rows}\n{more}")


def generate_box_sizes(count, seed=0):
    """(count, 2) sizes, spread about as a general data set's are."""
    rng = np.random.default_rng(seed)
    return np.exp(rng.normal(3.8, 0.9, (count, 1)) + rng.normal(0, 0.4, (count, 2))).clip(3, 600)
