"""Load what anchorfit writes in the real frameworks. Needs the peers; see docs/benchmarks.md.

Usage: python benchmarks/exports.py [--darknet BINARY] [MODEL_FILE ...]

Each MODEL_FILE is a Darknet .cfg or a Detectron2 .yaml. The yolov5 package's own are always tried.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import frameworks
import numpy as np
import torch
import yolov5
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7
from yolov5.models.yolo import Model
from yolov5.utils.autoanchor import check_anchors
from yolov5.utils.dataloaders import LoadImagesAndLabels

import anchorfit

SAMPLE = Path(__file__).parent.parent / "sample_labels"
THRESHOLDS = (0.27, 0.43)  # no framework's default


def get_thresholds(detector):
    return getattr(detector.matcher, "iou_thresholds", None)


def fit_config(name, **options):
    """Return a fit's config, with IoU thresholds that an export must carry, and its detector."""
    report = anchorfit.fit(SAMPLE, model=name, force=True, **options)
    band = get_thresholds(report.detector)
    thresholds = band and (THRESHOLDS if band[0] < band[1] else THRESHOLDS[1:] * 2)
    config = replace(report.config, iou_thresholds=thresholds)
    return config, anchorfit.check(config, SAMPLE).detector


def write_and_read_back(path, scratch):
    """Fit into a copy of a model file, and check that the copy then scores as the fit did."""
    copy = shutil.copyfile(path, scratch / path.name)
    report = anchorfit.fit(SAMPLE, model=copy, force=True)
    anchorfit.write_into(report, copy)
    again = anchorfit.check(copy, SAMPLE)
    assert (again.anchors, again.metrics) == (report.anchors, report.metrics), path
    return copy, report


def assert_same_head(path, report):
    head = Model(str(path)).model[-1]
    assert sorted(head.stride.tolist()) == list(report.detector.strides), path
    held = (head.anchors * head.stride.view(-1, 1, 1))[head.stride.argsort()]
    np.testing.assert_allclose(held, report.anchors, rtol=1e-5)


def verify_yolov5(scratch):
    paths = [
        p
        for p in sorted((Path(yolov5.__file__).parent / "models").rglob("*.yaml"))
        if p.stem != "anchors"
    ]
    for path in paths:
        assert_same_head(path, anchorfit.check(path, SAMPLE))
        assert_same_head(*write_and_read_back(path, scratch))
    print(
        f"RESULT yolov5 builds {len(paths)} yamls with our strides and anchors, before and after "
        "writing"
    )
    model = Model(str(scratch / "yolov5n.yaml"))
    data = LoadImagesAndLabels(str(shutil.copytree(SAMPLE, scratch / "data") / "images"), 640)
    before = model.model[-1].anchors.clone()
    check_anchors(data, model)  # It logs its own verdict.
    assert torch.equal(before, model.model[-1].anchors)
    torch.save({"model": model.half(), "ema": None, "opt": {"imgsz": 640}}, scratch / "best.pt")
    print(
        "RESULT AutoAnchor kept the fitted anchors;",
        anchorfit.compare(scratch / "best.pt", scratch / "yolov5n.yaml")[-1].message,
    )


def verify_darknet(binary, path, scratch):
    copy, report = write_and_read_back(path, scratch)
    done = subprocess.run([binary, "ops", copy], capture_output=True, text=True, check=True)
    maps = re.findall(r"-> +(\d+) x *\d+ x *\d+ [\d.]+ BF\n *\d+ (?:yolo|detection)", done.stderr)
    assert sorted(report.detector.resize.imgsz[0] // int(side) for side in maps) == list(
        report.detector.strides
    )
    print(f"RESULT Darknet parses our {path.name}, with strides {report.detector.strides}")


def verify_torchvision(name, backbone=None, **options):
    (config, detector), scope, seen = fit_config(name, **options), {}, []
    exec(anchorfit.export(config, to="torchvision"), scope)
    scope["anchor_generator"].register_forward_hook(
        lambda _, inputs, outputs: seen.append((inputs[0], outputs[0]))
    )
    backbone = backbone or getattr(detection, detector.builder)(weights_backbone=None).backbone
    model = scope["build_model"](backbone, 3).train()
    matcher = getattr(model, "rpn", model).proposal_matcher
    assert (matcher.low_threshold, matcher.high_threshold) == get_thresholds(detector)
    target = {
        "boxes": torch.tensor([[20.0, 30, 200, 90]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 300, 400, dtype=torch.uint8),
    }
    loss = sum(model([torch.rand(3, 300, 400)] * 2, [target] * 2).values())
    loss.backward()
    images, anchors = seen[0]
    gap = np.abs(anchorfit.tile(config, tuple(images.tensors.shape[-2:])[::-1]) - anchors.numpy())
    print(
        f"RESULT torchvision trains {name} at strides {detector.strides}: loss {loss.item():.2f}, "
        f"largest corner gap {gap.max():.1e} px"
    )


def verify_torchvision_models():
    for name in ("ssd300", "ssdlite320"):
        verify_torchvision(name)
    for name in ("faster-rcnn-mobilenet", "faster-rcnn-mobilenet-320", "mask-rcnn", "retinanet"):
        verify_torchvision(name, imgsz=128)

    def build_fpn(*layers):
        extra = LastLevelP6P7(256, 256)
        return resnet_fpn_backbone(
            backbone_name="resnet18", weights=None, returned_layers=layers, extra_blocks=extra
        )

    finer = {"imgsz": 128, "strides": (4, 8, 16, 32, 64)}
    verify_torchvision("retinanet", build_fpn(1, 2, 3), **finer)
    try:
        verify_torchvision("retinanet", build_fpn(2, 3, 4), **finer)
    except ValueError as error:
        print("RESULT a backbone with other strides is refused:", error)
    else:
        raise AssertionError("a backbone with other strides was accepted")


def load_detectron2_config(*paths):
    from detectron2.config import get_cfg

    config = get_cfg()
    for path in paths:
        config.merge_from_file(str(path))
    config.MODEL.DEVICE = "cpu"
    return config


def generate_detectron2_anchors(config):
    """Return the built model's anchors, at its own backbone's strides."""
    from detectron2.modeling import build_model

    model = build_model(config)
    generator = getattr(model, "proposal_generator", model).anchor_generator
    sizes = frameworks.compute_map_sizes((416, 320), generator.strides)
    levels = generator([torch.zeros(1, 1, *size) for size in sizes])
    return torch.cat([level.tensor for level in levels]).numpy()


def list_changed_keys(before, after, prefix=""):
    for key, value in after.items():
        if isinstance(value, dict):
            yield from list_changed_keys(before[key], value, f"{prefix}{key}.")
        elif value != before[key]:
            yield prefix + key


def verify_detectron2(path, scratch):
    fitted, detector = fit_config(path)
    (scratch / "d2.yaml").write_text(anchorfit.export(fitted, to="detectron2"))
    before, after = load_detectron2_config(path), load_detectron2_config(path, scratch / "d2.yaml")
    head = "RPN" if detector.two_stage else "RETINANET"
    assert tuple(after.MODEL[head].IOU_THRESHOLDS) == THRESHOLDS
    changed = {key for key in list_changed_keys(before, after) if "ANCHOR_GENERATOR" not in key}
    assert changed == {f"MODEL.{head}.IOU_THRESHOLDS"}, changed
    gap = max(
        np.abs(generate_detectron2_anchors(built) - anchorfit.tile(config, (416, 320))).max()
        for config, built in ((path, before), (fitted, after))
    )
    print(
        f"RESULT Detectron2 on {path.name}, as shipped and with our export: no other key changes, "
        f"largest corner gap {gap:.1e} px"
    )


def verify_mmdet():
    from mmdet.registry import MODELS
    from mmdet.utils import register_all_modules

    register_all_modules()
    for name, base, head in (
        ("faster-rcnn-fpn", "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", "rpn_head"),
        ("faster-rcnn", "faster_rcnn/faster-rcnn_r50-caffe_c4-1x_coco.py", "rpn_head"),
        ("retinanet", "retinanet/retinanet_r50_fpn_1x_coco.py", "bbox_head"),
        ("atss", "atss/atss_r50_fpn_1x_coco.py", "bbox_head"),
    ):
        (fitted, detector), scope = fit_config(name, framework="mmdet"), {}
        exec(anchorfit.export(fitted, to="mmdet"), scope)
        config = frameworks.load_mmdet_config(base)
        config.merge_from_dict({"model": scope["model"]})
        model = MODELS.build(config.model).eval()
        if band := get_thresholds(detector):
            assigner = getattr(model, head).assigner
            assert (assigner.neg_iou_thr, assigner.pos_iou_thr) == band
        with torch.no_grad():
            sizes = [level.shape[-2:] for level in model.extract_feat(torch.zeros(1, 3, 320, 416))]
        anchors = torch.cat(getattr(model, head).prior_generator.grid_priors(sizes, device="cpu"))
        print(
            f"RESULT MMDetection {name}: largest corner gap "
            f"{np.abs(anchors.numpy() - anchorfit.tile(fitted, (416, 320))).max():.1e} px"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="*")
    parser.add_argument("--darknet")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        for model_file in arguments.models:
            if model_file.suffix == ".cfg":
                verify_darknet(arguments.darknet, model_file, Path(directory))
            else:
                verify_detectron2(model_file, Path(directory))
        verify_torchvision_models()
        verify_mmdet()
        verify_yolov5(Path(directory))
