"""Print the plan for run.py: each detector's baseline, and the anchors of `anchorfit fit`.

Usage: python benchmarks/training/plan.py SETS_DIR [options] > plan.json

The `baseline` arm is the trainer left alone: stock anchors, or AutoAnchor's where YOLOv5 would run
it. The fit's arm is named after its verdict: `use`, or `keep` or `fail` for a fit that anchorfit
does not recommend. This interpreter needs yolov5 7.0.14; anchorfit is run as a command.
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import yaml
from run import STEPS

with contextlib.redirect_stdout(sys.stderr):  # The first import of ultralytics prints a notice.
    from train_yolov5 import LoadImagesAndLabels
    from yolov5.utils.autoanchor import kmean_anchors

OCTAVES = (32, 64, 128, 256, 512)
STOCK_ANCHORS = {
    "yolov5": [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]],
    "retinanet": [
        [[int(size * 2 ** (i / 3)) for i in range(3)] for size in OCTAVES],
        [[0.5, 1, 2]] * 5,
    ],
    "faster-rcnn-fpn": [[[size] for size in OCTAVES], [[0.5, 1, 2]] * 5],
}


def compute_baseline(detector: str, directory: Path, side: int) -> list:
    if detector != "yolov5":
        return STOCK_ANCHORS[detector]
    dataset = LoadImagesAndLabels(str(directory / "images/train"), side)
    sizes_px = side * dataset.shapes / dataset.shapes.max(1, keepdims=True)
    wh_px = np.concatenate(
        [rows[:, 3:] * size for rows, size in zip(dataset.labels, sizes_px, strict=True)]
    )
    ratio = wh_px[:, None] / np.reshape(STOCK_ANCHORS[detector], (-1, 2))
    if (np.maximum(ratio, 1 / ratio).max(2).min(1) < 4).mean() > 0.98:
        return STOCK_ANCHORS[detector]
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 (AutoAnchor uses the global generator.)
    return (
        kmean_anchors(dataset, 9, side, verbose=False)
        .astype(float)
        .round(1)
        .reshape(3, -1)
        .tolist()
    )


def run_fit(
    command: str, detector: str, directory: Path, side: int, *flags: str
) -> tuple[str, list]:
    """Return the verdict, and the anchors in the config."""
    imgsz = str(side) if detector == "yolov5" else f"{side}x{side}"
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "anchors.yaml")
        arguments = [command, "fit", directory, "--detector", detector, "--imgsz", imgsz, *flags]
        process = subprocess.run(
            [*arguments, "--json", "-o", path], stdout=subprocess.PIPE, check=False
        )
        if process.returncode > 1:
            sys.exit(f"{command} exited with status {process.returncode} on {directory}")
        config = yaml.safe_load(path.read_text())
    anchors = (
        config["anchors"] if detector == "yolov5" else [config["sizes"], config["aspect_ratios"]]
    )
    return json.loads(process.stdout)["verdict"].partition("-")[0], anchors


def build_plan(options: argparse.Namespace) -> list[dict]:
    names = options.sets or sorted(
        path.parent.name for path in options.sets_directory.glob("*/data.yaml")
    )
    plan = []
    for name in names:
        directory = options.sets_directory / name
        side = yaml.safe_load((directory / "data.yaml").read_text())["imgsz"]
        for detector in options.detectors:
            verdict, anchors = run_fit(options.anchorfit, detector, directory, side)
            if verdict != "use":
                if not options.force:
                    continue
                _, anchors = run_fit(options.anchorfit, detector, directory, side, "--force")
            arms = {"baseline": compute_baseline(detector, directory, side), verdict: anchors}
            plan.append({"detector": detector, "set": name, "arms": arms})
    return plan


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets_directory", type=Path)
    parser.add_argument("--sets", nargs="+")
    parser.add_argument("--detectors", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--anchorfit", default="anchorfit", help="the command to run")
    parser.add_argument(
        "--force", action="store_true", help="also train fits whose verdict is not USE"
    )
    with contextlib.redirect_stdout(sys.stderr):  # yolov5 logs to stdout.
        entries = build_plan(parser.parse_args())
    print(json.dumps(entries))
