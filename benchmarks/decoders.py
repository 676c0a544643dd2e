"""Read anchors back from real ONNX exports. Needs the peers and onnx; see docs/benchmarks.md.

Usage: python benchmarks/decoders.py

Each graph is an untrained YOLOv5n with made-up anchors. It must pass against those, and fail
against the stock ones. If onnxsim is installed, each is also simplified.
"""

import importlib.util
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import onnx
import torch
import yaml
import yolov5
from yolov5 import export
from yolov5.models.yolo import Model

import anchorfit

ANCHORS = [[7.5, 9, 14, 21, 29, 17], [27, 53, 58.25, 41, 51, 107], [101, 83, 149, 181, 341, 299]]


class SquaredHead(torch.nn.Module):
    """YOLOv7's arithmetic under --grid, which folds the 4 of (2s)^2 into the anchors."""

    def __init__(self, head):
        super().__init__()
        self.convolutions, self.f, self.i = head.m, head.f, head.i

    def forward(self, maps):
        boxes = []
        for level, features in enumerate(maps):
            stride, (rows, columns) = 8 << level, map(int, features.shape[2:])
            scores = self.convolutions[level](features).sigmoid()
            scores = scores.reshape(1, 3, -1, rows, columns).movedim(2, -1)
            cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1)
            corners = (cells.reshape(rows, columns, 2) - 0.5) * stride
            quadrupled = torch.tensor(ANCHORS[level]).reshape(1, 3, 1, 1, 2) * 4
            center, size = scores[..., :2] * (2 * stride) + corners, scores[..., 2:4] ** 2
            boxes.append(torch.cat([center, size * quadrupled], -1).reshape(1, -1, 4))
        return torch.cat(boxes, 1)


def export_graph(output_directory, *, dynamic=False, half=False, opset=12, squared=False):
    layers = yaml.safe_load(Path(yolov5.__path__[0], "models", "yolov5n.yaml").read_text())
    model = Model(layers | {"anchors": ANCHORS})
    head, image = model.model[-1], torch.zeros(1, 3, 128, 192)
    head.inplace, head.dynamic, head.export = False, dynamic, True  # as export.py sets them
    if squared:
        model.model[-1] = SquaredHead(head)
    if half:
        model, image = model.half(), image.half()
    model.eval()(image)
    # YOLOv5 was written for the tracing exporter, which is no longer torch's default.
    with mock.patch("torch.onnx.export", partial(torch.onnx.export, dynamo=False)):
        path, _ = export.export_onnx(
            model, image, Path(output_directory, "m.pt"), opset, dynamic, False
        )
    return path


def verify_graph(name, path):
    matches = [anchorfit.compare(model, path).ok for model in (ANCHORS, "yolov5")]
    is_correct = matches == [True, False]
    print(f"{name}: {'correct' if is_correct else matches}")
    return is_correct


def main():
    cases = {
        "YOLOv5": {},
        "YOLOv5 --dynamic": {"dynamic": True},
        "YOLOv5 --half": {"half": True},
        "YOLOv5 --opset 17": {"opset": 17},
        "YOLOv7's form": {"squared": True},
    }
    results = []
    with tempfile.TemporaryDirectory() as output_directory:
        for name, options in cases.items():
            path = export_graph(output_directory, **options)
            results.append(verify_graph(name, path))
            if importlib.util.find_spec("onnxsim"):
                import onnxsim

                onnx.save(onnxsim.simplify(onnx.load(path))[0], path)
                results.append(verify_graph(f"{name}, simplified", path))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
