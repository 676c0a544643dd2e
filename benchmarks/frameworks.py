"""The real frameworks' anchors and matches for one image. Needs the peers; see docs/benchmarks.md.

Each function takes (N, 4) float32 corners and the resized image's size. It returns the anchors,
and for each anchor its box's index, or NEGATIVE or IGNORED.
"""

import math
import os
import sys
import types
from functools import cache, partial
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import torch
from torchvision.models import detection
from torchvision.models.detection.image_list import ImageList
from torchvision.ops import box_iou

os.environ["YOLO_OFFLINE"] = "true"
# MMDetection imports mmcv's compiled operators, though its generators and assigners use none.
sys.modules["mmcv._ext"] = MagicMock()
sys.modules.setdefault("detectron2._C", MagicMock())  # No build is needed.
vars(torch.jit).setdefault("script", lambda function: function)  # fvcore needs this removed name.

NEGATIVE, IGNORED = -1, -2
PYRAMID, RPN_PYRAMID = (8, 16, 32, 64, 128), (4, 8, 16, 32, 64)


@cache
def build_torchvision_model(builder):
    return getattr(detection, builder)(weights=None, weights_backbone=None).eval()


@cache
def _compute_feature_maps(builder, width, height):
    """The backbone's real output sizes, found on the meta device without computing anything."""
    images = torch.zeros(1, 3, height, width, device="meta")
    maps = _build_meta_backbone(builder)(images).values()
    return [torch.zeros(1, 1, *level.shape[-2:]) for level in maps]


@cache
def _build_meta_backbone(builder):
    return build_torchvision_model.__wrapped__(builder).backbone.to("meta")


def pad_size(wh):
    return [math.ceil(side / 32) * 32 for side in wh]


def generate_torchvision_anchors(builder, wh):
    model = build_torchvision_model(builder)
    width, height = wh if builder.startswith("ssd") else pad_size(wh)
    images = ImageList(torch.zeros(1, 0, height, width), [(height, width)])
    maps = _compute_feature_maps(builder, width, height)
    return getattr(model, "rpn", model).anchor_generator(images, maps)[0], maps


def match_torchvision(builder, boxes, wh):
    anchors, _ = generate_torchvision_anchors(builder, wh)
    model = build_torchvision_model(builder)
    return anchors, getattr(model, "rpn", model).proposal_matcher(box_iou(boxes, anchors))


def match_torchvision_fcos(boxes, wh):
    model = build_torchvision_model("fcos_resnet50_fpn")
    anchors, maps = generate_torchvision_anchors("fcos_resnet50_fpn", wh)
    model.head.compute_loss = lambda targets, outputs, anchors, matched: matched[0]
    return anchors, model.compute_loss([{"boxes": boxes}], {}, [anchors], [m.numel() for m in maps])


def compute_map_sizes(wh, strides):
    width, height = pad_size(wh)
    return [(math.ceil(height / stride), math.ceil(width / stride)) for stride in strides]


def match_detectron2(strides, octaves, thresholds, boxes, wh):
    from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
    from detectron2.modeling.matcher import Matcher
    from detectron2.structures import Boxes, pairwise_iou

    sizes = [[base * 2 ** (i / 3) for i in range(octaves)] for base in (32, 64, 128, 256, 512)]
    generator = DefaultAnchorGenerator(
        sizes=sizes, aspect_ratios=[[0.5, 1, 2]], strides=strides, offset=0.0
    )
    anchors = Boxes.cat(
        generator([torch.zeros(1, 1, *size) for size in compute_map_sizes(wh, strides)])
    )
    matcher = Matcher(list(thresholds), [0, -1, 1], allow_low_quality_matches=True)
    box, label = matcher(pairwise_iou(Boxes(boxes), anchors))
    return anchors.tensor, torch.where(label == 1, box, torch.where(label == 0, NEGATIVE, IGNORED))


def load_mmdet_config(name):
    import mmdet
    from mmengine import Config

    return Config.fromfile(Path(mmdet.__file__).parent / ".mim" / "configs" / name)


@cache
def _build_mmdet_parts(name):
    from mmdet.registry import TASK_UTILS
    from mmdet.utils import register_all_modules

    register_all_modules()
    model = load_mmdet_config(name).model
    head, train = (
        (model.rpn_head, model.train_cfg.rpn)
        if "rpn_head" in model
        else (model.bbox_head, model.train_cfg)
    )
    return TASK_UTILS.build(head.anchor_generator), TASK_UTILS.build(train.assigner)


def match_mmdet(name, boxes, wh):
    from mmengine.structures import InstanceData

    generator, assigner = _build_mmdet_parts(name)
    levels = generator.grid_priors(
        compute_map_sizes(wh, [s[0] for s in generator.strides]), device="cpu"
    )
    anchors = torch.cat(levels)
    truth = InstanceData(bboxes=boxes, labels=torch.zeros(len(boxes), dtype=torch.long))
    counts = [[len(level) for level in levels]] if "atss" in name else []
    return anchors, assigner.assign(InstanceData(priors=anchors), *counts, truth).gt_inds - 1


# (Our detector, our framework) -> the framework's matcher.
MATCHERS = {
    ("faster-rcnn-fpn", "torchvision"): partial(match_torchvision, "fasterrcnn_resnet50_fpn"),
    ("retinanet", "torchvision"): partial(match_torchvision, "retinanet_resnet50_fpn"),
    ("ssd300", "torchvision"): partial(match_torchvision, "ssd300_vgg16"),
    ("ssdlite320", "torchvision"): partial(match_torchvision, "ssdlite320_mobilenet_v3_large"),
    ("faster-rcnn-mobilenet", "torchvision"): partial(
        match_torchvision, "fasterrcnn_mobilenet_v3_large_fpn"
    ),
    ("faster-rcnn-mobilenet-320", "torchvision"): partial(
        match_torchvision, "fasterrcnn_mobilenet_v3_large_320_fpn"
    ),
    ("fcos", "torchvision"): match_torchvision_fcos,
    ("atss", "mmdet"): partial(match_mmdet, "atss/atss_r50_fpn_1x_coco.py"),
    ("faster-rcnn-fpn", "mmdet"): partial(
        match_mmdet, "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
    ),
    ("retinanet", "mmdet"): partial(match_mmdet, "retinanet/retinanet_r50_fpn_1x_coco.py"),
    ("faster-rcnn-fpn", "detectron2"): partial(match_detectron2, RPN_PYRAMID, 1, (0.3, 0.7)),
    ("retinanet", "detectron2"): partial(match_detectron2, PYRAMID, 3, (0.4, 0.5)),
}


@cache
def build_yolov5_loss():
    import yaml
    import yolov5
    from yolov5.models.yolo import Model
    from yolov5.utils.loss import ComputeLoss

    package_directory = Path(yolov5.__file__).parent
    model = Model(str(package_directory / "models" / "yolov5n.yaml"))
    model.hyp = yaml.safe_load(
        (package_directory / "data" / "hyps" / "hyp.scratch-low.yaml").read_text()
    )
    return ComputeLoss(model)


def find_yolov5_positives(boxes):
    """Sorted (anchor, box) pairs at 640 x 640, with anchors numbered as anchorfit tiles them."""
    boxes = boxes.double()
    centre, size = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    index = torch.arange(len(boxes))[:, None]  # The class column carries it.
    targets = torch.cat([0 * index, index, centre / 640, size / 640], dim=1).float()
    sides, first, pairs = (80, 40, 20), 0, []
    outputs = [torch.zeros(1, 3, side, side, 0) for side in sides]
    box, _, indices, _ = build_yolov5_loss().build_targets(outputs, targets)
    for side, owner, (_, slot, row, column) in zip(sides, box, indices, strict=True):
        pairs += zip(
            (first + (row * side + column) * 3 + slot).tolist(), owner.tolist(), strict=True
        )
        first += side * side * 3
    return sorted(pairs)


def compute_yolov5_metrics(wh_px, anchor_wh_px):
    """BPR, anchors a box and fitness from AutoAnchor's own inner functions, without its jitter."""
    from yolov5.utils import autoanchor

    def extract_function(outer, name, **free):
        code = next(c for c in outer.__code__.co_consts if getattr(c, "co_name", "") == name)
        cells = tuple(types.CellType(free[variable]) for variable in code.co_freevars)
        return types.FunctionType(code, vars(autoanchor), closure=cells)

    wh = torch.tensor(wh_px, dtype=torch.float32)
    anchors = np.array(anchor_wh_px, dtype=np.float32).reshape(-1, 2)
    recall, above = extract_function(
        autoanchor.check_anchors.__wrapped__, "metric", thr=4.0, wh=wh
    )(torch.tensor(anchors))
    metric = extract_function(autoanchor.kmean_anchors, "metric")
    fitness = extract_function(
        autoanchor.kmean_anchors, "anchor_fitness", metric=metric, thr=0.25, wh=wh
    )
    return float(recall), float(above), float(fitness(anchors))
