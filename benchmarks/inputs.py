"""Write a YOLO data set again in other forms, for floors.py to time."""

import json

import numpy as np

import anchorfit

_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_ELLIPSE = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) / 2


def rewrite_labels(root, out, change):
    """Copy the labels beside a link to the images. `change` takes a file's number and text."""
    if not out.exists():
        (out / "labels").mkdir(parents=True)
        (out / "images").symlink_to(root / "images")
        for number, path in enumerate(sorted((root / "labels").iterdir())):
            (out / "labels" / path.name).write_bytes(change(number, path.read_text()).encode())
    return out


def convert_to_crlf(_, text):
    return text.replace("\n", "\r\n")


def add_bad_rows(number, text):
    kinds = ("0 0.5 0.5 0.1.2 0.1\n", "cat 0.5 0.5 0.1 0.1\n", "0 0.5 0.5 nan 0.1\n", "0 0.5\n")
    return text + kinds[number // 1000 % 4] if number % 1000 == 0 else text


def convert_to_polygons(_, text):
    """An ellipse of 24 points in each box."""
    rows = np.array(text.split(), dtype=float).reshape(-1, 5)
    points = (rows[:, None, 1:3] + _ELLIPSE * rows[:, None, 3:]).reshape(len(rows), -1)
    return "".join(
        ("%d" + " %.6f" * 48 + "\n") % tuple(row)
        for row in np.column_stack([rows[:, 0], points]).tolist()
    )


def spread_classes(number, text):
    return "".join(
        f"{(7 * number + n) % 1000} {row.split(maxsplit=1)[1]}\n"
        for n, row in enumerate(text.splitlines())
    )


def write_ndjson(root, out):
    if not out.exists():
        labels = anchorfit.fit(root, generations=0).labels
        fractions = labels.cxcywh_px / np.tile(labels.image_wh_px[labels.image], 2)
        rows = np.column_stack([labels.class_index, fractions.round(6)])
        groups = np.split(rows, np.searchsorted(labels.image, range(1, len(labels.files))))
        with out.open("w") as file:
            for (width, height), boxes in zip(labels.image_wh_px.tolist(), groups, strict=True):
                record = {"type": "image", "width": width, "height": height, "split": "train"}
                file.write(json.dumps(record | {"annotations": {"boxes": boxes.tolist()}}) + "\n")
    return out


def write_crowd(out):
    """One made-up 8000 x 6000 image with 50,000 boxes."""
    rng = np.random.default_rng(0)
    boxes = np.hstack(
        [rng.uniform(0, (7800, 5800), (50_000, 2)), rng.lognormal(4, 0.3, (50_000, 2))]
    )
    annotations = [
        {"id": n, "image_id": 0, "category_id": n % 3, "bbox": box}
        for n, box in enumerate(boxes.round(1).tolist())
    ]
    out.write_text(
        json.dumps(
            {"images": [{"id": 0, "width": 8000, "height": 6000}], "annotations": annotations}
        )
    )
    return out
