"""Time every reader, command, detector and output beside its floor.

Usage: python benchmarks/floors.py YOLO_DIR SCRATCH_DIR [--coco FILE] [--voc DIR] [--runs 3]
           [--only REGEX]

Each row is a whole process, a call of the Python API in a warm process, and the floor.
"""

import argparse
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import inputs
from timing import (
    ANCHORFIT,
    build_python_command,
    build_read_command,
    measure_megabytes,
    measure_seconds,
    print_row,
    time_process,
)

import anchorfit

READ_FILE = (
    "import sys, numpy\nwith open(sys.argv[1], 'rb') as file:\n    while file.read(2**22): pass"
)
# One preset of each size and family.
DETECTORS = """yolov5 yolov5-p6 yolov7 yolov2 yolov3 yolov4 faster-rcnn faster-rcnn-fpn
faster-rcnn-mobilenet retinanet ssd300 ssdlite320 atss efficientdet-d0 ssd-mobilenet ssd-fpnlite
""".split()
# The floor of `tile`: decode each image, and encode it once as `tile` does.
RECODE_IMAGES = """
import io, pathlib, sys
from PIL import Image
for path in pathlib.Path(sys.argv[1]).rglob("*.jpg"):
    Image.open(path).save(io.BytesIO(), "JPEG", quality=95)
"""


def measure(name, arguments, call, floor, floor_name, *, runs, only):
    """`floor` is a command, which is timed alternately with ours."""
    if not re.search(only, name):
        return
    ours = [*ANCHORFIT, *arguments]
    mine, least = measure_seconds(ours, floor, runs=runs)
    times = []
    for _ in range(runs if call else 0):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    print_row(
        name,
        mine,
        min(times, default=""),
        floor_name,
        least,
        f"{mine / least:.1f}",
        f"{measure_megabytes(ours):.0f}",
    )


def time_readers(measure, root, scratch, coco, voc):
    def fit(name, path, floor, floor_name):
        return measure(name, ["fit", path], partial(anchorfit.fit, path), floor, floor_name)

    def yolo(name, directory, then="data"):
        floor = build_read_command(directory / "labels", directory / "images", then=then, head=512)
        return fit(name, directory / "labels", floor, "read" if then == "data" else "read, split")

    yolo("fit, YOLO", root)
    yolo(
        "fit, YOLO with CRLF", inputs.rewrite_labels(root, scratch / "crlf", inputs.convert_to_crlf)
    )
    yolo(
        "fit, YOLO with bad rows", inputs.rewrite_labels(root, scratch / "bad", inputs.add_bad_rows)
    )
    yolo(
        "fit, YOLO with 1,000 classes",
        inputs.rewrite_labels(root, scratch / "classes", inputs.spread_classes),
    )
    yolo(
        "fit, YOLO polygons",
        inputs.rewrite_labels(root, scratch / "polygons", inputs.convert_to_polygons),
        "data.split()",
    )
    if voc:
        fit(
            "fit, VOC",
            voc,
            build_read_command(voc, then="ElementTree.fromstring(data)"),
            "parse XML",
        )
    lines = inputs.write_ndjson(root, scratch / "set.ndjson")
    fit(
        "fit, NDJSON",
        lines,
        build_python_command(
            "import sys, json, numpy\nfor line in open(sys.argv[1]): json.loads(line)", lines
        ),
        "json.loads",
    )
    if coco:
        fit("fit, COCO", coco, build_python_command(READ_FILE, coco), "read")


def time_check(measure, title, detector, path, plain):
    call = partial(anchorfit.check, detector, path)
    measure(title, ["check", detector, path], call, plain, "plain fit")


def time_features(measure, path, scratch):
    """Everything else, against a plain fit of the same file."""
    plain = [*ANCHORFIT, "fit", path]

    def fit(name, arguments, call):
        measure(name, ["fit", path, *arguments], call, plain, "plain fit")

    for name in DETECTORS:
        fit(f"fit, {name}", ["--detector", name], partial(anchorfit.fit, path, detector=name))
    fit("fit, 30 anchors", ["-n", "30"], partial(anchorfit.fit, path, num_anchors=30))
    fit("fit --stride-floor", ["--stride-floor"], partial(anchorfit.fit, path, stride_floor=True))
    for option, keywords in (
        ("--objective shape", {"objective": "shape"}),
        ("--whole-pixels", {"whole_pixels": True}),
        ("--tile 320", {"tile": 320}),
        ("--seed 1", {"seed": 1}),
        ("--imgsz 128", {"imgsz": 128}),  # On COCO this fails, and searches for remedies.
    ):
        fit(f"fit {option}", option.split(), partial(anchorfit.fit, path, **keywords))
    fit("fit --ceiling", ["--ceiling"], partial(anchorfit.fit, path, ceiling=True))
    fit("fit --json", ["--json"], lambda: anchorfit.to_json(anchorfit.fit(path)))
    for option, name in (("--unmatched", "a.csv"), ("--plot", "a.png"), ("--html", "a.html")):
        fit(
            f"fit {option}",
            [option, scratch / name],
            lambda name=name: anchorfit.save(anchorfit.fit(path), scratch / name),
        )
    for name in (*DETECTORS, "fcos"):
        time_check(measure, f"check, {name}", name, path, plain)
    call = partial(anchorfit.sweep, path, num_anchors=[6, 9, 12], imgsz=[640, 1280], tile=[0, 320])
    measure(
        "sweep, 12 settings",
        ["sweep", path, *"-n 6,9,12 --imgsz 640,1280 --tile 0,320".split()],
        call,
        plain,
        "plain fit",
    )


def time_tiling(root, scratch, runs):
    """`tile` never overwrites a file, so each run gets a new directory."""
    floor = build_python_command(RECODE_IMAGES, root / "images")
    times = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory(dir=scratch) as directory:
            command = [*ANCHORFIT, "tile", root, "--tile", "320", "-o", f"{directory}/cli"]
            start = time.perf_counter()
            anchorfit.write_tiles(root, f"{directory}/api", tile=320)
            api_seconds = time.perf_counter() - start
            times.append((time_process(command), api_seconds, time_process(floor)))
    seconds, api_seconds, floor_seconds = map(statistics.median, zip(*times, strict=True))
    ratio = f"{seconds / floor_seconds:.1f}"
    print_row("tile --tile 320", seconds, api_seconds, "decode, encode", floor_seconds, ratio, "")


def time_other_commands(measure, scratch):
    numpy = build_python_command("import numpy")
    measure("--help", ["--help"], None, numpy, "import numpy")
    measure(
        "export",
        "export yolov5 --to yolov5".split(),
        partial(anchorfit.export, "yolov5", to="yolov5"),
        numpy,
        "import numpy",
    )
    call = partial(anchorfit.explain, "retinanet", [160, 110, 240, 290])
    measure(
        "explain", "explain retinanet --box 160,110,240,290".split(), call, numpy, "import numpy"
    )
    crowd = inputs.write_crowd(scratch / "crowd.json")
    plain = [*ANCHORFIT, "fit", crowd]
    measure(
        "fit, one image of 50,000 boxes",
        ["fit", crowd],
        partial(anchorfit.fit, crowd),
        numpy,
        "import numpy",
    )
    for name in ("yolov5", "retinanet"):
        time_check(measure, f"check {name}, the same", name, crowd, plain)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("yolo", "scratch", "--coco", "--voc"):
        parser.add_argument(argument, type=lambda text: Path(text).absolute())
    parser.add_argument("--only", default="", help="a pattern for the rows to time, or `readers`")
    parser.add_argument("--runs", type=int, default=3)
    given = parser.parse_args()
    given.scratch.mkdir(exist_ok=True)
    timed = partial(measure, runs=given.runs, only=given.only)
    print_row("Work", "Process, s", "API, s", "Floor", "Floor, s", "Ratio", "MB")
    if re.search(given.only, "readers"):
        time_readers(partial(timed, only=""), given.yolo, given.scratch, given.coco, given.voc)
    time_features(timed, given.coco or given.yolo, given.scratch)
    time_other_commands(timed, given.scratch)
    if re.search(given.only, "tile"):
        time_tiling(given.yolo, given.scratch, given.runs)
