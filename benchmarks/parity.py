"""Compare anchors, matches and metrics with the real frameworks, on a COCO file's first images.

Usage: python benchmarks/parity.py COCO.json [--images 500] [--darknet BINARY]
       [--record tests/detectors/recorded.json]
"""

import argparse
import json
import tempfile
import time
from collections import Counter
from pathlib import Path

import darknet
import frameworks
import numpy as np
import torch
from torchvision.ops import box_iou

import anchorfit

# Made-up boxes for the recorded tests: ordinary, tiny, thin, crowded and large.
RECORDED_BOXES = [
    [163.5, 110.25, 243.75, 293.5],
    [201.25, 51.5, 209.5, 59.25],
    [20.5, 250.75, 270.25, 261.5],
    [31.5, 40.25, 71.75, 90.5],
    [35.25, 44.5, 77.5, 91.75],
    [52.25, 60.5, 55.5, 64.75],
    [10.75, 5.5, 290.25, 230.5],
]

_TINY = "detector: yolov3-tiny\nanchors: "
DARKNET_CONFIGS = {
    **dict.fromkeys(["yolov2", "yolov3", "yolov4"]),
    "masks 123 and 345": _TINY
    + "[[10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]]\nmasks: [[1, 2, 3], [3, 4, 5]]",
    "a list for each head": _TINY
    + "[[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]]\nmasks: [[0, 1, 2], [1, 2]]",
}


def iter_images(report, count):
    """Each image's boxes and input size, as anchorfit resized them."""
    boxes = report.boxes
    for image in np.unique(boxes.input_index)[:count]:
        selected = boxes[np.flatnonzero(boxes.input_index == image)]
        yield torch.tensor(selected.xyxy_px.copy()), tuple(boxes.input_wh_px[image].tolist())


def compute_own_matches(name, framework, boxes, wh):
    found = anchorfit.match(name, boxes.numpy(), wh, framework=framework)
    matched = np.where(found.labels < 0, frameworks.IGNORED, frameworks.NEGATIVE)
    matched[found.anchor] = found.box
    return matched


def is_tie(name, boxes, anchors, anchor, owners):
    """Whether a difference comes from a tie: in IoU, or for ATSS in distance at rank nine."""
    if name != "atss":
        iou = box_iou(boxes.double(), anchors.double())
        return any(iou[box].max() - iou[box, anchor] < 1e-5 for box in range(len(boxes)))
    centres, sides = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2] - anchors[:, 0]
    for box in (boxes[owner] for owner in owners if owner >= 0):
        distance = (centres - (box[:2] + box[2:]) / 2).norm(dim=1)
        ranked = (distance[sides == side].sort().values for side in sides.unique())
        if any(len(level) > 9 and level[9] - level[8] < 1e-3 for level in ranked):
            return True
    return False


def compare_matchers(path, count):
    for (name, framework), real in frameworks.MATCHERS.items():
        counts, gap = Counter(), 0.0
        for boxes, wh in iter_images(anchorfit.check(name, path, framework=framework), count):
            anchors, reference = real(boxes, wh)
            actual = compute_own_matches(name, framework, boxes, wh)
            gap = max(
                gap, np.abs(anchorfit.tile(name, wh, framework=framework) - anchors.numpy()).max()
            )
            counts.update(anchors=len(actual), positives=int((reference >= 0).sum()))
            for anchor in np.flatnonzero(actual != reference.numpy())[:1000]:
                tie = is_tie(name, boxes, anchors, anchor, (actual[anchor], reference[anchor]))
                counts["differ at a tie" if tie else "differ otherwise"] += 1
        print(f"{name} ({framework}): largest corner gap {gap:.1e} px; {dict(counts)}")


def compare_darknet(binary, path, count):
    with tempfile.TemporaryDirectory() as directory:
        for name, text in DARKNET_CONFIGS.items():
            config = name
            if text:
                config = Path(directory, "a.yaml")
                config.write_text(text)
            report, counts = anchorfit.check(config, path), Counter()
            for boxes, wh in iter_images(report, count):
                # Its loader drops sides under 1 px, which `check` reports apart from matching.
                boxes = boxes[(boxes[:, 2:] - boxes[:, :2]).min(dim=1).values > 1].numpy()
                reference = darknet.find_positives(binary, config, report.detector, boxes)
                differ = np.setxor1d(reference, anchorfit.match(config, boxes).anchor)
                counts.update(positives=len(reference))
                centres = (boxes[:, :2] + boxes[:, 2:]) / 2
                for corners in anchorfit.tile(config, wh)[differ] if len(differ) else ():
                    tie = is_on_cell_border(centres, (corners[:2] + corners[2:]) / 2)
                    counts["differ at a tie" if tie else "differ otherwise"] += 1
            print(f"{name} (Darknet): {dict(counts)}")


def is_on_cell_border(centres, cell_centre):
    """Whether a box's centre lies on this cell's edge, where rounding picks the cell."""
    x = int(cell_centre[0])
    half_cell = x & -x  # Centres lie at odd multiples of half a stride.
    return (np.abs(np.abs(centres - cell_centre).max(axis=1) - half_cell) < 1e-3).any()


def compare_resizing(path, count):
    for name, builder in (
        ("retinanet", "retinanet_resnet50_fpn"),
        ("faster-rcnn-mobilenet-320", "fasterrcnn_mobilenet_v3_large_320_fpn"),
    ):
        compare_transform(anchorfit.check(name, path), builder, count)


def compare_transform(report, builder, count):
    labels, transform = (
        report.labels,
        frameworks.build_torchvision_model(builder).transform,
    )
    gap, sizes_differ = 0.0, 0
    for image, (actual, wh) in zip(
        np.unique(labels.image), iter_images(report, count), strict=False
    ):
        centre, size = np.split(labels.cxcywh_px[labels.image == image], 2, axis=1)
        boxes = torch.tensor(np.hstack([centre - size / 2, centre + size / 2]), dtype=torch.float32)
        blank_image = torch.zeros(3, *labels.image_wh_px[image, ::-1].astype(int))
        batch, (target,) = transform([blank_image], [{"boxes": boxes}])
        gap = max(gap, float((target["boxes"] - actual).abs().max()))
        sizes_differ += tuple(batch.tensors.shape[-2:])[::-1] != wh
    print(
        f"resizing ({builder}): largest corner gap {gap:.1e} px; {sizes_differ} input sizes differ"
    )


def compare_yolov5(path, count):
    report, counts = anchorfit.check("yolov5", path), Counter()
    for boxes, _ in iter_images(report, count):
        found = anchorfit.match("yolov5", boxes.numpy())
        actual = Counter(zip(found.anchor.tolist(), found.box.tolist(), strict=True))
        reference = Counter(frameworks.find_yolov5_positives(boxes))
        counts.update(positives=reference.total())
        for (_, box), times in ((actual - reference) + (reference - actual)).items():
            half_cells = (boxes[box, :2] + boxes[box, 2:]) / 2 / 4
            ratios = (boxes[box, 2:] - boxes[box, :2]) / torch.tensor(report.anchors).view(-1, 2)
            on_border = (half_cells - half_cells.round()).abs().min() < 1e-4
            on_limit = (ratios.log2().abs() - 2).abs().min() < 1e-5
            counts["differ at a tie" if on_border or on_limit else "differ otherwise"] += times
    print(f"yolov5: {dict(counts)}")
    for result in (report, anchorfit.fit(path, force=True)):
        actual = (
            result.metrics.best_possible_recall,
            result.metrics.anchors_per_box,
            result.metrics.fitness,
        )
        reference = frameworks.compute_yolov5_metrics(result.boxes.wh_px, result.anchors)
        print(
            f"yolov5 metrics: {np.round(reference, 4)}, largest gap "
            f"{np.abs(np.subtract(actual, reference)).max():.1e}"
        )


def time_matching(path, count):
    """torchvision is timed on the first images only, and scaled up by the count of boxes."""
    start = time.perf_counter()
    report = anchorfit.check("retinanet", path)
    actual, reference, seen = time.perf_counter() - start, 0.0, 0
    matcher = frameworks.build_torchvision_model("retinanet_resnet50_fpn").proposal_matcher
    for boxes, wh in iter_images(report, count):
        anchors, _ = frameworks.generate_torchvision_anchors("retinanet_resnet50_fpn", wh)
        start = time.perf_counter()
        matcher(box_iou(boxes, anchors))
        reference, seen = reference + time.perf_counter() - start, seen + len(boxes)
    reference *= len(report.boxes) / seen
    print(
        f"check retinanet {actual:.2f} s; box_iou and Matcher {reference:.0f} s: "
        f"{reference / actual:.0f}x"
    )


def record_results(path):
    boxes, cases = torch.tensor(RECORDED_BOXES), []
    for (name, framework), real in frameworks.MATCHERS.items():
        wh = {"ssd300": (300, 300), "ssdlite320": (320, 320)}.get(name, (416, 300))
        anchors, matched = real(boxes, wh)
        positive, picks = torch.where(matched >= 0)[0], [0, 7, len(anchors) // 2, len(anchors) - 1]
        cases.append(
            {
                "detector": name,
                "framework": framework,
                "image_wh": wh,
                "count": len(anchors),
                "anchors": [
                    [pick, anchors[pick].double().round(decimals=3).tolist()] for pick in picks
                ],
                "positives": list(zip(positive.tolist(), matched[positive].tolist(), strict=True)),
                "ignored": torch.where(matched == frameworks.IGNORED)[0].tolist(),
            }
        )
    recorded = {
        "boxes": RECORDED_BOXES,
        "yolov5": frameworks.find_yolov5_positives(boxes),
        "cases": cases,
    }
    path.write_text(
        json.dumps(recorded, separators=(",", ":")).replace('{"detector"', '\n{"detector"') + "\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", type=Path)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--darknet", help="the binary of AlexeyAB's Darknet")
    parser.add_argument("--record", type=Path, help="write the frameworks' answers for the tests")
    arguments = parser.parse_args()
    if arguments.record:
        record_results(arguments.record)
    for step in (time_matching, compare_resizing, compare_yolov5, compare_matchers):
        step(arguments.coco, arguments.images)
    if arguments.darknet:
        compare_darknet(arguments.darknet, arguments.coco, arguments.images)
