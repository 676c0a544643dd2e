"""Train a torchvision detector once for each arm of a job, on the same batches; print each mAP.

Usage: python train_torchvision.py SETS_DIR < JOB_JSON, or python train_torchvision.py --self-test

The backbone is an ImageNet ResNet-18, the pyramid has 64 channels, and the only augmentation is a
flip. The `reference` trainer uses torchvision's matching, sampling, losses and post-processing.
The `graph` trainer, for RetinaNet only, restates them with static shapes, so that a step is one
CUDA graph; `--self-test` compares the two losses.
"""

import contextlib
import io
import json
import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from cuda_graphs import DEVICE, HAS_BFLOAT16, HAS_CUDA, capture_steps
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision import models, ops
from torchvision.io import decode_image
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, retinanet
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.image_list import ImageList
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

BATCH_SIZE, CHANNELS, LEARNING_RATE, WARMUP_STEPS, MAX_CANDIDATES = 8, 64, 1e-3, 50, 2000
Sample = tuple[Tensor, Tensor]  # An image in 0..1, and (N, 5) rows of class and xyxy_px.


class FusedFrozenNorm(ops.FrozenBatchNorm2d):
    """One operation that keeps bfloat16, where torchvision's takes three in float32."""

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return nn.functional.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class Backbone(BackboneWithFPN):
    """Runs in bfloat16 where the hardware has it, while boxes and anchors stay in float32."""

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16, cache_enabled=False):
            maps = super().forward(x.contiguous(memory_format=torch.channels_last))
        return {name: level.float() for name, level in maps.items()}


def load_split(directory: Path, split: str) -> list[Sample]:
    samples = []
    for path in sorted((directory / "images" / split).glob("*.jpg")):
        image = decode_image(str(path)) / 255
        text = (directory / "labels" / split / f"{path.stem}.txt").read_text()
        rows = torch.tensor([*map(float, text.split())]).reshape(-1, 5)
        xyxy_px = ops.box_convert(rows[:, 1:], "cxcywh", "xyxy") * torch.tensor(
            image.shape[:0:-1] * 2
        )
        samples.append((image, torch.column_stack([rows[:, 0] + 1, xyxy_px])))
    return samples


def flip_sample(image: Tensor, rows: Tensor) -> Sample:
    label, x1, y1, x2, y2 = rows.T
    return image.flip(2), torch.stack([label, image.shape[2] - x2, y1, image.shape[2] - x1, y2], 1)


def convert_targets(rows: Tensor) -> dict[str, Tensor]:
    return {"boxes": rows[:, 1:].to(DEVICE), "labels": rows[:, 0].long().to(DEVICE)}


def build_model(detector: str, anchors: list, weights: dict, class_count: int, side: int) -> Any:
    """`anchors` is AnchorGenerator's [sizes, aspect_ratios]; `class_count` includes background."""
    trunk = models.resnet18(norm_layer=FusedFrozenNorm)
    trunk.load_state_dict(weights)
    for name, parameter in trunk.named_parameters():
        parameter.requires_grad_(name.startswith(("layer2", "layer3", "layer4")))
    stages = [2, 3, 4] if detector == "retinanet" else [1, 2, 3, 4]
    backbone = Backbone(
        trunk,
        {f"layer{stage}": str(index) for index, stage in enumerate(stages)},
        [32 << stage for stage in stages],
        CHANNELS,
        LastLevelP6P7(CHANNELS, CHANNELS) if detector == "retinanet" else None,
    ).to(memory_format=torch.channels_last)
    generator = AnchorGenerator(*(tuple(map(tuple, rows)) for rows in anchors))
    size = {"min_size": side, "max_size": side}
    if detector == "retinanet":
        per_cell = generator.num_anchors_per_location()[0]
        head = retinanet.RetinaNetHead(CHANNELS, per_cell, class_count, partial(nn.GroupNorm, 8))
        return detection.RetinaNet(
            backbone, class_count, anchor_generator=generator, head=head, **size
        )
    return detection.FasterRCNN(
        backbone,
        rpn_anchor_generator=generator,
        box_head=faster_rcnn.TwoMLPHead(CHANNELS * 49, 256),
        box_predictor=faster_rcnn.FastRCNNPredictor(256, class_count),
        rpn_pre_nms_top_n_train=300,
        rpn_post_nms_top_n_train=300,
        rpn_post_nms_top_n_test=300,
        box_batch_size_per_image=64,
        **size,
    )


def build_optimizer(model: nn.Module, rate: Tensor, trunk_rate: Tensor) -> torch.optim.Optimizer:
    trainable = [item for item in model.named_parameters() if item[1].requires_grad]
    groups = [
        {"params": [value for name, value in trainable if "body" in name], "lr": trunk_rate},
        {"params": [value for name, value in trainable if "body" not in name], "lr": rate},
    ]
    return torch.optim.AdamW(groups, fused=True, capturable=HAS_CUDA)


def apply_gradients(model: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 10)
    optimizer.step()
    optimizer.zero_grad()


def compute_loss(logits: Tensor, offsets: Tensor, anchors: Tensor, targets: Tensor) -> Tensor:
    """RetinaNet's loss over (B, N, 5) targets of class and xyxy, padded with class -1."""
    with torch.no_grad():
        boxes, valid = targets[..., 1:], targets[..., :1] >= 0
        iou = (
            ops.box_iou(boxes.flatten(0, 1), anchors)
            .view(*boxes.shape[:2], -1)
            .masked_fill(~valid, -1)
        )
        best_iou, best_index = iou.max(1)
        positive = (best_iou >= 0.5) | ((iou == iou.amax(2, keepdim=True)) & valid).any(1)
        matched = targets.take_along_dim(best_index[..., None], 1)
        one_hot = (matched[..., :1] == torch.arange(logits.shape[-1], device=DEVICE)) & positive[
            ..., None
        ]
        anchor_wh, box_wh = anchors[:, 2:] - anchors[:, :2], matched[..., 3:] - matched[..., 1:3]
        shift = (matched[..., 1:3] + box_wh / 2 - anchors[:, :2] - anchor_wh / 2) / anchor_wh
        expected = torch.cat([shift, (box_wh / anchor_wh).log()], -1).masked_fill(
            ~positive[..., None], 0
        )
    class_loss = ops.sigmoid_focal_loss(logits, one_hot.float()).sum(-1) * (
        positive | (best_iou < 0.4)
    )
    box_loss = (offsets - expected).abs().sum(-1) * positive
    return ((class_loss + box_loss).sum(1) / positive.sum(1).clamp(min=1)).mean()


def pad_samples(samples: list[Sample], model: Any) -> tuple[Tensor, Tensor]:
    """Normalize and pad all images to one size, and all rows to one count with class -1."""
    images = model.transform.batch_images(
        [model.transform.normalize(image) for image, _ in samples]
    )
    targets = torch.tensor([-1.0, 0, 0, 1, 1]).repeat(
        len(samples), max(len(rows) for _, rows in samples), 1
    )
    for padded, (_, rows) in zip(targets, samples, strict=True):
        padded[: len(rows)] = rows
    return images.to(DEVICE), targets.to(DEVICE)


def run_head(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    maps = [*model.backbone(images).values()]
    with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16, cache_enabled=False):
        outputs = model.head(maps)
    return outputs["cls_logits"].float(), outputs["bbox_regression"].float()


@torch.no_grad()
def tile_anchors(model: Any, images: Tensor) -> Tensor:
    maps = [*model.backbone(images[:1]).values()]
    return model.anchor_generator(ImageList(images[:1], [images.shape[2:]]), maps)[0]


def run_static_step(
    model: Any, optimizer: Any, anchors: Tensor, images: Tensor, targets: Tensor
) -> None:
    apply_gradients(model, optimizer, compute_loss(*run_head(model, images), anchors, targets))


@torch.no_grad()
def predict_static(model: Any, images: Tensor) -> list[np.ndarray]:
    """Each image's MAX_CANDIDATES rows of xyxy_px, score and class, before NMS."""
    anchors, parts = tile_anchors(model, images), []
    for chunk in images.split(BATCH_SIZE):
        logits, offsets = run_head(model, chunk)
        boxes = model.box_coder.decode_single(offsets.flatten(0, 1), anchors.repeat(len(chunk), 1))
        scores, labels = logits.sigmoid().max(-1, keepdim=True)
        rows = torch.cat([boxes.view_as(offsets), scores, labels], -1)
        parts.append(
            rows.take_along_dim(scores.topk(min(MAX_CANDIDATES, len(anchors)), 1).indices, 1)
        )
    return [*torch.cat(parts).cpu().numpy()]


@torch.no_grad()
def predict_reference(model: Any, samples: list[Sample]) -> list[np.ndarray]:
    """Each image's detections, as rows of xyxy_px, score and class."""
    predictions = []
    for start in range(0, len(samples), BATCH_SIZE):
        for found in model([image.to(DEVICE) for image, _ in samples[start : start + BATCH_SIZE]]):
            rows = torch.column_stack([found["boxes"], found["scores"], found["labels"]])
            predictions.append(rows.cpu().numpy())
    return predictions


def compute_map(predictions: list[np.ndarray], truths: list[tuple], class_count: int) -> float:
    """COCO mAP50-95 after NMS, which is idempotent. `truths` holds each image's (h, w) and rows."""
    detections, annotations = [], []
    for image_id, (rows, (size, truth)) in enumerate(zip(predictions, truths, strict=True)):
        rows = torch.from_numpy(rows[rows[:, 4] > 0.05])
        rows[:, :4] = ops.clip_boxes_to_image(rows[:, :4], size)
        kept = rows[ops.batched_nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.5)[:100]]
        for x1, y1, x2, y2, score, label in kept.tolist():
            detections.append([image_id, x1, y1, x2 - x1, y2 - y1, score, label])
        for label, x1, y1, x2, y2 in truth:
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            annotations.append(
                box | {"id": len(annotations) + 1, "image_id": image_id, "category_id": int(label)}
            )
    if not detections:
        return 0.0
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": index} for index in range(len(truths))],
            "categories": [{"id": index} for index in range(1, class_count)],
            "annotations": annotations,
        }
        coco.createIndex()
        evaluator = COCOeval(coco, coco.loadRes(np.array(detections)), "bbox")
        evaluator.params.areaRng, evaluator.params.maxDets = [[0, 1e10]], [100]
        evaluator.evaluate()
        evaluator.accumulate()
    precision = evaluator.eval["precision"]
    return round(100 * float(precision[precision >= 0].mean()), 2)


def run_job(sets_directory: Path, job: dict[str, Any]) -> None:
    started, is_graph = time.perf_counter(), job["trainer"] == "graph"
    pool = multiprocessing.get_context("fork").Pool(3 if is_graph else 1)  # Before CUDA starts.
    directory, steps = sets_directory / job["set"], job["steps"]
    data = yaml.safe_load((directory / "data.yaml").read_text())
    class_count, weights = (
        len(data["names"]) + 1,
        load_file(sets_directory / "resnet18.safetensors"),
    )
    samples, val_samples = load_split(directory, "train"), load_split(directory, "val")
    samples += [flip_sample(*sample) for sample in samples]
    rate, trunk_rate, trainers = torch.zeros((), device=DEVICE), torch.zeros((), device=DEVICE), []
    for anchors in job["arms"].values():
        torch.manual_seed(job["seed"])
        model = build_model(job["detector"], anchors, weights, class_count, data["imgsz"]).to(
            DEVICE
        )
        trainers.append((model, build_optimizer(model, rate, trunk_rate)))
    if is_graph:
        images, targets = pad_samples(samples, model)
        inputs = images[:BATCH_SIZE].clone(), targets[:BATCH_SIZE].clone()
        static_steps = [
            partial(run_static_step, model, optimizer, tile_anchors(model, images), *inputs)
            for model, optimizer in trainers
        ]
        for step in static_steps:
            step()  # At a learning rate of 0, to allocate the optimizer's state.
        run_steps = capture_steps(static_steps)
    ready, generator = time.perf_counter(), torch.Generator().manual_seed(job["seed"])
    order = [
        *torch.utils.data.RandomSampler(
            samples, num_samples=steps * BATCH_SIZE, generator=generator
        )
    ]
    for step, indices in enumerate(torch.tensor(order).view(steps, -1)):
        rate.fill_(LEARNING_RATE * min((step + 1) / WARMUP_STEPS, 1) * (1 - step / steps))
        trunk_rate.copy_(rate / 4)
        if is_graph:
            inputs[0].copy_(images[indices])
            inputs[1].copy_(targets[indices])
            run_steps()
            continue
        images = [samples[index][0].to(DEVICE) for index in indices]
        targets = [convert_targets(samples[index][1]) for index in indices]
        for model, optimizer in trainers:
            apply_gradients(model, optimizer, sum(model(images, targets).values()))
    trained = time.perf_counter()
    truths = [(tuple(image.shape[1:]), rows.tolist()) for image, rows in val_samples]
    predict = predict_static if is_graph else predict_reference
    val_inputs = pad_samples(val_samples, model)[0] if is_graph else val_samples
    pending = [
        pool.apply_async(compute_map, (predict(model.eval(), val_inputs), truths, class_count))
        for model, _ in trainers
    ]
    for arm, result in zip(job["arms"], pending, strict=True):
        print(json.dumps({"arm": arm, "map": result.get()}), flush=True)
    seconds = np.diff([started, ready, trained, time.perf_counter()]).round()
    print(
        f"{job['detector']} {job['set']}: setup, training, validation {seconds} s", file=sys.stderr
    )
    pool.terminate()


def compare_losses() -> None:
    """Assert that compute_loss equals torchvision's RetinaNet loss on random outputs."""
    shapes = [[[32 << level, 45 << level] for level in range(5)], [[0.5, 1]] * 5]
    model = build_model("retinanet", shapes, models.resnet18().state_dict(), 3, 256).to(DEVICE)
    anchors = tile_anchors(model, torch.zeros(1, 3, 256, 256, device=DEVICE))
    corners = torch.rand(2, 6, 2, device=DEVICE) * 150
    boxes = torch.cat([corners, corners + 4 + torch.rand_like(corners) * 90], -1)
    targets = torch.cat([torch.randint(3, (2, 6, 1), device=DEVICE), boxes], -1)
    targets[1, 4:, 0] = -1
    logits, offsets = (torch.randn(2, len(anchors), width, device=DEVICE) for width in (3, 4))
    unpadded = [convert_targets(rows[rows[:, 0] >= 0]) for rows in targets]
    outputs = {"cls_logits": logits, "bbox_regression": offsets}
    expected = sum(model.compute_loss(unpadded, outputs, [anchors] * 2).values())
    torch.testing.assert_close(
        compute_loss(logits, offsets, anchors, targets), expected, rtol=1e-4, atol=0
    )
    print("compute_loss equals torchvision's")


if __name__ == "__main__":
    if "--self-test" in sys.argv:
        compare_losses()
    else:
        run_job(Path(sys.argv[1]), json.load(sys.stdin))
