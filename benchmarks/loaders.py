"""Compare the boxes that anchorfit expects a loader to yield with YOLOv5's and pycocotools'.

Usage: python benchmarks/loaders.py --peer PYTHON [DATA_YAML | DARKNET_DATA | COCO_JSON ...]

PYTHON is an interpreter that has yolov5 7.0.14 and pycocotools. Made-up layouts are always tested.
YOLOv5 writes a cache into a data set and may rewrite its images, so it gets a copy of the file's
directory. The exit status is 1 if anchorfit accepts a data set and expects other boxes.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import yaml
from PIL import Image
from scipy.spatial import KDTree

from anchorfit import AnchorfitError
from anchorfit.datasets import apply_loader, read_dataset
from anchorfit.labels import Source

SIDE = 640
TOLERANCE_PX = 0.01


def count_unpaired(expected, actual):
    """Count the boxes of each array that have no equal in the other."""
    both = np.vstack([expected, actual])
    first, second = (
        KDTree(sizes).query_ball_point(both, TOLERANCE_PX, p=np.inf, return_length=True)
        for sizes in (expected, actual)
    )
    return (first > second)[: len(expected)].sum(), (second > first)[len(expected) :].sum()


def compare_loaders(peer, title, path):
    expected, codes = None, ""
    with contextlib.suppress(AnchorfitError):
        framework = "torchvision" if path.suffix == ".json" else "yolov5"
        labels = apply_loader(read_dataset(Source((path,))), framework)
        codes = ", ".join(f.code for f in labels.errors + labels.findings if f.severity != "info")
        scale = SIDE / labels.image_wh_px.max(axis=1, keepdims=True)[labels.image]
        if not (labels.errors or labels.rejected.all()):
            expected = (labels.cxcywh_px[:, 2:] * scale)[~labels.rejected]
    print(json.dumps([os.getcwd(), str(path)]), file=peer.stdin, flush=True)
    actual = json.loads(peer.stdout.readline())
    if expected is None:
        outcome = "both stop" if actual is None else "anchorfit stops"
    else:
        missing, extra = count_unpaired(expected, actual) if actual else (len(expected), 0)
        # pycocotools still yields boxes for an image with a repeated id, but the wrong ones.
        if missing or (extra and "repeated-id" not in codes):
            outcome = "DIFFERENT"
        else:
            outcome = "misread" if extra else "equal"
    counts = ("stops" if sizes is None else f"{len(sizes):,}" for sizes in (expected, actual))
    print(f"| {title} | {' | '.join(counts)} | {outcome} | {codes} |", flush=True)
    return outcome


def rewrite_root(path):
    """Point a data.yaml's splits at their last two directories beside it, as a user would."""
    data = yaml.safe_load(path.read_text())
    data |= {key: "/".join(data[key].split("/")[-2:]) for key in ("train", "val")}
    path.write_text(yaml.safe_dump(data | {"path": str(path.parent.resolve()), "test": None}))


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_images_and_labels(
    images, labels, *, count=20, size=(400, 200), orientation=1, form="JPEG", row="{}"
):
    rng, exif = np.random.default_rng([*images.encode(), *size]), Image.Exif()
    exif[274] = orientation
    Path(images).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.new("RGB", size).save(f"{images}/{number}.jpg", form, exif=exif)
        boxes = (f"1 0.5 0.5 {w:.6f} {h:.6f}" for w, h in rng.uniform(0.05, 0.5, (3, 2)))
        write_file(f"{labels}/{number}.txt", row.format("\n".join(boxes)))


def define_layouts():
    """Each function writes a made-up data set, and returns the start of its data.yaml."""

    def write_standard(root="set", **options):
        write_images_and_labels(f"{root}/images/train", f"{root}/labels/train", **options)
        return f"train: {root}/images/train"

    def write_listed(lines):
        write_standard()
        write_file(
            "set/train.txt", "".join(lines.format(number) + "\n" for number in range(0, 20, 2))
        )
        return "train: set/train.txt"

    def write_without(pattern):
        text = write_standard()
        for path in Path("set").glob(pattern):
            path.unlink()
        return text

    def write_linked():
        write_standard()
        Path("link").symlink_to("set")
        return "train: [set/images/train, link/images/train]"

    def write_at(images, labels):
        write_images_and_labels(images, labels)
        return f"train: {images}"

    return {
        "another set beside the file": lambda: write_standard("data", count=5) and write_standard(),
        "two sets that the path may mean": lambda: (
            write_standard("data/set", count=5) and write_standard()
        ),
        "`path`, absolute": lambda: (
            write_standard() and f"path: {Path.cwd()}/set\ntrain: images/train"
        ),
        "`path`, relative": lambda: write_standard() and "path: set\ntrain: images/train",
        "`path` missing": lambda: write_standard(".") and "path: /no/such/set\ntrain: images/train",
        "Roboflow's ../": lambda: write_standard() and "train: ../set/images/train",
        "two parts": lambda: (
            write_standard("a") and write_standard("b") and "train: [a/images, b/images]"
        ),
        "a part twice": write_linked,
        "a part without labels": lambda: (
            write_standard("a")
            and write_at("b/images", "b/lables")
            and "train: [a/images, b/images]"
        ),
        "splits with equal stems": lambda: (
            write_images_and_labels("set/images/val", "set/labels/val", size=(100, 300))
            or write_standard()
        ),
        "a directory `test_tube` in a split": lambda: (
            write_images_and_labels("set/images/train/test_tube", "set/labels/train/test_tube")
            or write_standard()
        ),
        "a list, from its directory": lambda: write_listed("./images/train/{}.jpg"),
        "a list, from the checkout": lambda: write_listed("set/images/train/{}.jpg"),
        "a list in quotes": lambda: write_listed('"./images/train/{}.jpg"'),
        "a list with backslashes": lambda: write_listed(r".\images\train\{}.jpg"),
        "a list from another machine": lambda: write_listed("/old/set/images/train/{}.jpg"),
        "a list with a trailing space": lambda: write_listed("./images/train/{}.jpg "),
        "a list with another suffix": lambda: write_listed("./images/train/{}.png"),
        "a GIF named .jpg": lambda: write_standard(form="GIF"),
        "labels beside frames": lambda: write_at("frames", "frames"),
        "labels beside images": lambda: write_at("images/train", "images/train"),
        "labels for JPEGImages": lambda: write_at("JPEGImages", "labels"),
        "half of the labels gone": lambda: write_without("labels/train/1?.txt"),
        "EXIF orientation": lambda: write_standard(orientation=6),
        "EXIF orientation, a PNG named .jpg": lambda: write_standard(orientation=8, form="PNG"),
        "a class past nc": lambda: write_standard(row="{}\n2 0.5 0.5 0.1 0.1"),
        "a byte order mark": lambda: write_standard(row="\ufeff{}"),
        "a value of 1.003": lambda: write_standard(row="{}\n0 0.5 0.5 1.003 0.1"),
    }


def write_repeated_ids(path):
    images = [{"id": n, "width": 640, "height": 480} for n in range(9)]
    boxes = [
        {"id": 1, "image_id": n, "category_id": 1, "bbox": [5, 5, 90 + n, 70]} for n in range(9)
    ]
    write_file(path, json.dumps({"images": images, "annotations": boxes}))
    return Path(path)


@contextlib.contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def compare_all(peer, paths):
    for path in paths:
        title = "/".join(path.parts[-3:])
        with enter_temporary_directory():
            if path.suffix != ".json":
                path = shutil.copytree(path.parent, Path(path.parent.name)) / path.name
            if path.suffix == ".yaml":
                rewrite_root(path)
            yield compare_loaders(peer, title, path)
    for title, write_layout in define_layouts().items():
        with enter_temporary_directory():
            write_file("data/set.yaml", f"{write_layout()}\nval: .\nnames: [a, b]\n")
            yield compare_loaders(peer, title, Path("data/set.yaml"))
    with enter_temporary_directory():
        yield compare_loaders(peer, "repeated COCO ids", write_repeated_ids("a.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=lambda text: Path(text).absolute(), nargs="*")
    parser.add_argument("--peer", required=True)
    arguments = parser.parse_args()
    command = [arguments.peer, Path(__file__).with_name("peer_loaders.py")]
    print("| Data set | Expected boxes | The loader's | Outcome | Findings |")
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        outcomes = Counter(compare_all(peer, arguments.paths))
    print(dict(outcomes))
    sys.exit("DIFFERENT" in outcomes)
