"""anchorfit against its peers, whole process, in one run.

Usage: python benchmarks/peers.py YOLO_DIR [--coco FILE] [--darknet BINARY] [--autoanchor PYTHON]

YOLO_DIR holds images/ and labels/. PYTHON is an interpreter that has yolov5 7.0.14.
"""

import argparse
import json
import os
import subprocess
import tempfile
import timeit
from pathlib import Path

import numpy as np
from timing import (
    ANCHORFIT,
    build_python_command,
    build_read_command,
    measure_megabytes,
    measure_seconds,
    print_row,
)

import anchorfit

AUTOANCHOR = """
import json, os, sys, time
start = time.perf_counter()
from yolov5.utils.autoanchor import kmean_anchors
from yolov5.utils.dataloaders import LoadImagesAndLabels
data = LoadImagesAndLabels(sys.argv[1], 640)
scanned = time.perf_counter()
kmean_anchors(data, 9, 640, 4.0, 1000, verbose=False)
print(json.dumps([time.perf_counter() - start, time.perf_counter() - scanned]))
"""


def compare_with_darknet(root, binary, scratch):
    """Darknet finds a label beside its image's name, and opens no image."""
    names = (f"{path.with_suffix('.jpg')}\n" for path in sorted((root / "labels").iterdir()))
    (scratch / "train.txt").write_text("".join(names))
    (scratch / "set.data").write_text("classes=80\ntrain=train.txt\n")
    darknet = [
        binary,
        *"detector calc_anchors set.data -num_of_clusters 9 -width 640 -height 640".split(),
    ]
    arguments = {
        "stretched": {"detector": "yolov4", "imgsz": 640},
        "with image headers": {},
    }
    commands = {}
    for name, keywords in arguments.items():
        flags = [f"--{key}={value}" for key, value in keywords.items()]
        code = f"import sys, anchorfit; anchorfit.fit(sys.argv[1], **{keywords})"
        commands[f"YOLO files, {name}"] = [*ANCHORFIT, "fit", root / "labels", *flags]
        commands[f"YOLO files, {name}, Python API"] = build_python_command(code, root / "labels")
    peer_seconds, *times = measure_seconds(darknet, *commands.values(), runs=7, cwd=scratch)
    for (name, command), seconds in zip(commands.items(), times, strict=True):
        ratio, memory = f"{peer_seconds / seconds:.1f}x", f"{measure_megabytes(command):.0f} MB"
        print_row(f"{name} / Darknet calc_anchors", seconds, peer_seconds, ratio, memory)


def compare_with_autoanchor(root, interpreter, scratch):
    # YOLOv5 writes its cache beside the labels, so it gets links to them.
    for name in ("images", "labels"):
        (scratch / name).symlink_to(root / name)
    ours = [*ANCHORFIT, "fit", root / "labels"]
    mine, reading = measure_seconds(
        ours, build_read_command(root / "labels", root / "images", head=512)
    )
    print_row(
        "YOLO files with image headers / only reading", mine, reading, f"{reading / mine:.1f}x", ""
    )
    command = [interpreter, "-c", AUTOANCHOR, scratch / "images"]
    done = subprocess.run(
        command, capture_output=True, check=True, env=os.environ | {"YOLO_OFFLINE": "true"}
    )
    whole, search = json.loads(done.stdout.splitlines()[-1])
    print_row(
        "YOLO files with image headers / AutoAnchor",
        mine,
        whole,
        f"{whole / mine:.0f}x",
        f"{measure_megabytes(ours):.0f} MB",
    )
    sizes = np.array(anchorfit.check("yolov5", root / "labels").boxes.wh_px)
    fit = float(np.median(timeit.repeat(lambda: anchorfit.fit(sizes), number=1, repeat=7)))
    print_row(
        "anchorfit.fit(array) / kmean_anchors", f"{fit:.3f}", search, f"{search / fit:.0f}x", ""
    )


def compare_with_json(path):
    ours = [*ANCHORFIT, "fit", path]
    theirs, mine = measure_seconds(
        build_python_command("import json, sys; json.load(open(sys.argv[1]))", path), ours, runs=3
    )
    print_row(
        "COCO file / json.load",
        mine,
        theirs,
        f"{theirs / mine:.1f}x",
        f"{measure_megabytes(ours):.0f} MB",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("yolo", type=Path)
    for option in ("--coco", "--darknet", "--autoanchor"):
        parser.add_argument(option, type=os.path.abspath)
    arguments = parser.parse_args()
    print_row("Work / peer", "anchorfit, s", "Peer, s", "Ratio", "Memory")
    with tempfile.TemporaryDirectory() as directory:
        if arguments.darknet:
            compare_with_darknet(arguments.yolo.absolute(), arguments.darknet, Path(directory))
        if arguments.coco:
            compare_with_json(arguments.coco)
        if arguments.autoanchor:
            compare_with_autoanchor(
                arguments.yolo.absolute(), arguments.autoanchor, Path(directory)
            )
