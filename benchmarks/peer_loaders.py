"""Load data sets with YOLOv5 and pycocotools, for loaders.py. It runs in the peers' interpreter.

Each input line is a JSON list of a working directory and a path. Each output line is the list of
box sizes at a long side of 640 px, or null if the loader stops.
"""

import contextlib
import io
import json
import logging
import os
import sys
from pathlib import Path

import numpy as np
import yaml
from pycocotools.coco import COCO
from yolov5.utils import general
from yolov5.utils.dataloaders import LoadImagesAndLabels

SIDE = 640


def load_with_yolov5(path):
    """Return (N, 2) sizes as AutoAnchor gets them. The working directory is the checkout."""
    general.ROOT = Path.cwd()
    if path.suffix == ".data":
        pairs = (line.partition("=") for line in path.read_text().splitlines())
        train, classes = {k.strip(): v.strip() for k, _, v in pairs}["train"], np.inf
    else:
        data = general.check_dataset(yaml.safe_load(path.read_text()), autodownload=False)
        train, classes = data["train"], data["nc"]
    loader = LoadImagesAndLabels(train, SIDE, augment=True)
    assert np.concatenate(loader.labels)[:, 0].max() < classes, "a class exceeds nc"  # as train.py
    shapes = SIDE * loader.shapes / loader.shapes.max(axis=1, keepdims=True)
    sizes = zip(shapes, loader.labels, strict=True)
    return np.concatenate([rows[:, 3:5] * shape for shape, rows in sizes])


def load_with_pycocotools(path):
    """Return sizes as a torchvision data set gets them, without crowds and exact duplicates."""
    coco, sizes = COCO(path), []
    for image_id, image in coco.imgs.items():
        annotations = coco.loadAnns(coco.getAnnIds([image_id], iscrowd=None))
        rows = {(a["category_id"], *a["bbox"]) for a in annotations if not a.get("iscrowd")}
        scale = SIDE / max(image["width"], image["height"])
        sizes += [(w * scale, h * scale) for *_, w, h in rows]
    return np.array(sizes)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    general.check_font = lambda *_, **__: None  # It would download one.
    for directory, name in map(json.loads, sys.stdin):
        os.chdir(directory)
        load_sizes = load_with_pycocotools if name.endswith(".json") else load_with_yolov5
        output = io.StringIO()
        try:
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                sizes = load_sizes(Path(name))
            result = sizes[(np.isfinite(sizes) & (sizes > 0)).all(axis=1)].tolist()
        except Exception:  # YOLOv5 raises Exception itself.
            result = None
        print(json.dumps(result), flush=True)
