"""Fine-tune YOLOv5n once for each arm of a job, on the same batches, and print each mAP as JSON.

Usage: python train_yolov5.py SETS_DIR < JOB_JSON, or python train_yolov5.py SETS_DIR --self-test

The model, loader, augmentation, NMS and AP are yolov5 7.0.14's, with hyp.scratch-low. The optimizer
steps on every batch of 16, and the warm-up and the moving average are short. The `reference`
trainer uses yolov5's loss, optimizer and moving average. The `graph` trainer restates them with
static shapes, so that a step is one CUDA graph; `--self-test` compares the two losses.
"""

import copy
import json
import math
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(
    YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLOv5_VERBOSE="false", OMP_NUM_THREADS="1"
)

import numpy as np
import torch
import yaml
import yolov5
from cuda_graphs import DEVICE, HAS_BFLOAT16, HAS_CUDA, capture_steps
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits as binary_cross_entropy
from yolov5.models.yolo import Model
from yolov5.utils.dataloaders import LoadImagesAndLabels, seed_worker
from yolov5.utils.general import intersect_dicts, non_max_suppression, scale_boxes, xywh2xyxy
from yolov5.utils.loss import ComputeLoss
from yolov5.utils.metrics import ap_per_class, bbox_iou
from yolov5.utils.torch_utils import ModelEMA, smart_optimizer
from yolov5.val import process_batch

YOLOV5_ROOT = Path(yolov5.__file__).parent
BATCH_SIZE, NOMINAL_BATCH_SIZE, WARMUP_STEPS = 16, 64, 60
STRIDES, OBJECTNESS_BALANCE = (8, 16, 32), (4.0, 1.0, 0.4)
LOSS_SCALE, MAX_CANDIDATES, VAL_BATCH_SIZE = 128.0, 2000, 50
DTYPE = torch.float16 if HAS_CUDA else torch.float32
sys.path.insert(0, str(YOLOV5_ROOT))  # The checkpoint's pickle names `models.yolo`.
vars(np)["trapz"] = np.trapezoid  # yolov5 7.0.14 uses the name that numpy removed.


def encode_targets(targets: Tensor, side: int, capacity: int) -> Tensor:
    """Pad (N, 6) targets to (level, 1, cell, capacity, 8): image, cell index, class, valid, box."""
    targets = targets[:capacity]
    encoded = torch.zeros(len(STRIDES), 1, 3, capacity, 8)
    encoded[..., 0], encoded[..., 6:] = torch.arange(capacity) % BATCH_SIZE, 1
    for level, stride in enumerate(STRIDES):
        grid_size = side // stride
        xy, wh = (targets[:, 2:] * grid_size).chunk(2, 1)
        shift = ((grid_size - xy) % 1 < 0.5) * (grid_size - xy > 1) * 1.0 - (xy % 1 < 0.5) * (
            xy > 1
        ) * 1.0
        for cell_index, axes in enumerate(([0, 0], [1, 0], [0, 1])):
            offset = shift * torch.tensor(axes)
            cell = (xy + offset / 2).floor().clamp(0, grid_size - 1)
            valid = offset.any(1) | (cell_index == 0)
            columns = (targets[:, 0], cell[:, 1] * grid_size + cell[:, 0], targets[:, 1], valid)
            encoded[level, 0, cell_index, : len(targets)] = torch.column_stack(
                [*columns, xy - cell, wh]
            )
    return encoded


class StaticLoss:
    """YOLOv5's loss over padded targets: unmatched candidates are masked, not filtered."""

    def __init__(self, anchors: Tensor, anchor_t: float, side: int, hyp: dict[str, float]) -> None:
        self.anchors, self.anchor_t, self.hyp = anchors[:, :, None, None], anchor_t, hyp
        self.per_cell = anchors.shape[1]
        cell_counts = torch.tensor([(side // stride) ** 2 for stride in STRIDES], device=DEVICE)
        row_counts = cell_counts * self.per_cell * BATCH_SIZE
        self.cell_counts = cell_counts.view(-1, 1, 1, 1)
        self.level_offsets = (row_counts.cumsum(0) - row_counts).view(-1, 1, 1, 1)
        self.anchor_indices = torch.arange(self.per_cell, device=DEVICE).view(1, -1, 1, 1)
        self.objectness_weights = (
            torch.tensor(OBJECTNESS_BALANCE, device=DEVICE) / row_counts
        ).repeat_interleave(row_counts)

    def __call__(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        rows = torch.cat([output.flatten(0, 3) for output in outputs]).float()
        image, cell, label, valid = targets[..., :4].long().unbind(-1)
        ratio = targets[..., 6:] / self.anchors
        mask = (torch.maximum(ratio, 1 / ratio).amax(-1) < self.anchor_t) & (valid > 0)
        weights = mask / mask.sum((1, 2, 3), keepdim=True).clamp(min=1)
        indices = (
            self.level_offsets
            + (image * self.per_cell + self.anchor_indices) * self.cell_counts
            + cell
        )
        predicted = rows.index_select(0, indices.flatten()).view(*indices.shape, -1)
        xy, wh = (predicted[..., :4].sigmoid() * 2).chunk(2, -1)
        boxes = torch.cat([xy - 0.5, wh**2 * self.anchors], -1)
        iou = bbox_iou(
            boxes.view(-1, 4), targets[..., 4:].expand_as(boxes).reshape(-1, 4), CIoU=True
        ).view_as(mask)
        objectness = rows.new_zeros(len(rows) + 1)
        objectness.scatter_(
            0, indices.masked_fill(~mask, len(rows)).flatten(), iou.detach().clamp(0).flatten()
        )
        loss = self.hyp["box"] * ((1 - iou) * weights).sum()
        loss = loss + self.hyp["obj"] * binary_cross_entropy(
            rows[:, 4], objectness[:-1], self.objectness_weights, reduction="sum"
        )
        if (class_count := rows.shape[1] - 5) > 1:
            one_hot = (
                (label[..., None] == torch.arange(class_count, device=DEVICE))
                .float()
                .expand(*mask.shape, -1)
            )
            class_loss = binary_cross_entropy(predicted[..., 5:], one_hot, reduction="none").mean(
                -1
            )
            loss = loss + self.hyp["cls"] * (class_loss * weights).sum()
        return loss * BATCH_SIZE


def flatten_tensor(tensor: Tensor) -> Tensor:
    return (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).reshape(-1)


def bind_views(tensors: list[Tensor], storage: Tensor) -> None:
    """Make `tensors` consecutive views of `storage`; 4-D tensors become channels-last."""
    for tensor, chunk in zip(
        tensors, storage.split([tensor.numel() for tensor in tensors]), strict=True
    ):
        if tensor.ndim == 4:
            tensor.data = chunk.view(tensor.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)
        else:
            tensor.data = chunk


class GraphTrainer:
    """One model with Nesterov SGD and a moving average, all over one flat state vector."""

    def __init__(self, model: Model, side: int, hyp: dict[str, float]) -> None:
        self.model, self.weight_decay, head = model, hyp["weight_decay"], model.model[-1]
        self.loss = StaticLoss(head.anchors, hyp["anchor_t"], side, hyp)
        convolutions = [module for module in self.model.modules() if isinstance(module, nn.Conv2d)]
        norms = [module for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)]
        weights, head_biases = (
            [conv.weight for conv in convolutions],
            [conv.bias for conv in head.m],
        )
        self.half_parameters = weights + head_biases
        self.float_parameters = [norm.bias for norm in norms] + [norm.weight for norm in norms]
        statistics = [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var)]
        self.state = torch.cat(
            [
                flatten_tensor(tensor.detach())
                for tensor in self.half_parameters + self.float_parameters + statistics
            ]
        )
        weight_count, self.half_count = (
            sum(map(torch.numel, group)) for group in (weights, self.half_parameters)
        )
        norm_count = sum(norm.num_features for norm in norms)
        self.parameters = self.state[: self.half_count + 2 * norm_count]
        self.half_state = self.state[: self.half_count].to(DTYPE, copy=True)
        bind_views(self.half_parameters, self.half_state)
        bind_views(self.float_parameters + statistics, self.state[self.half_count :])
        positions = torch.arange(len(self.parameters), device=DEVICE)
        self.is_weight = (positions < weight_count).float()
        self.is_bias = (positions >= weight_count) & (positions < self.half_count + norm_count)
        self.velocity, self.average = torch.zeros_like(self.parameters), self.state.clone()

    def run_step(self, images: Tensor, targets: Tensor, schedule: Tensor) -> None:
        loss = self.loss(self.model(images), targets) * (
            NOMINAL_BATCH_SIZE / BATCH_SIZE * LOSS_SCALE
        )
        gradients = [
            *map(
                flatten_tensor,
                torch.autograd.grad(loss, self.half_parameters + self.float_parameters),
            )
        ]
        split = len(self.half_parameters)
        gradient = (
            torch.cat([torch.cat(gradients[:split]).float(), torch.cat(gradients[split:])])
            / LOSS_SCALE
        )
        norm = gradient.norm()
        gradient = (gradient * (10 / (norm + 1e-6)).clamp(max=1)).nan_to_num(0, 0, 0)
        gradient.addcmul_(self.parameters, self.is_weight, value=self.weight_decay)
        bias_rate, rate, momentum, average_weight = schedule
        self.velocity.mul_(momentum).add_(gradient)
        self.parameters.sub_(
            torch.where(self.is_bias, bias_rate, rate) * gradient.addcmul_(self.velocity, momentum)
        )
        self.half_state.copy_(self.state[: self.half_count])
        self.average.lerp_(self.state, average_weight)

    def load_state(self, state: Tensor) -> None:
        self.state.copy_(state)
        self.half_state.copy_(state[: self.half_count])

    def warm_up(self, *inputs: Tensor) -> None:
        """Run one step, which loads the kernels before graph capture, and revert it."""
        initial = self.state.clone()
        self.run_step(*inputs)
        self.load_state(initial)
        self.average.copy_(initial)
        self.velocity.zero_()

    def get_averaged_model(self) -> Model:
        self.load_state(self.average)
        return self.model


class ReferenceTrainer:
    """One model with yolov5's own loss, optimizer and moving average."""

    def __init__(self, model: Model, steps: int, hyp: dict[str, float]) -> None:
        self.model, model.hyp = model.to(memory_format=torch.channels_last), hyp
        self.optimizer = smart_optimizer(
            model, "SGD", hyp["lr0"], hyp["momentum"], hyp["weight_decay"]
        )
        self.loss, self.average = ComputeLoss(model), ModelEMA(model, tau=steps / 3.5)

    def run_step(self, images: Tensor, targets: Tensor, schedule: Tensor) -> None:
        bias_rate, rate, momentum, _ = schedule.tolist()
        for index, group in enumerate(self.optimizer.param_groups):  # Group 0 holds the biases.
            group.update(lr=rate if index else bias_rate, momentum=momentum)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BFLOAT16):
            outputs = self.model(images.float())
        loss, _ = self.loss([output.float() for output in outputs], targets)
        (loss * NOMINAL_BATCH_SIZE / BATCH_SIZE).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 10)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.average.update(self.model)

    def get_averaged_model(self) -> Model:
        return self.average.ema


@torch.no_grad()
def predict_boxes(model: Model, images: Tensor) -> np.ndarray:
    """Decode in float32, and keep each image's MAX_CANDIDATES most confident rows."""
    head, parts = model.eval().model[-1].train(), []
    for chunk in images.split(VAL_BATCH_SIZE):
        levels = []
        for level, output in enumerate(model(normalize_images(chunk).to(head.m[0].weight.dtype))):
            values = output.float().sigmoid()
            grid, anchor_grid = head._make_grid(output.shape[3], output.shape[2], level)
            xy, wh = (
                (values[..., :2] * 2 + grid) * STRIDES[level],
                (values[..., 2:4] * 2) ** 2 * anchor_grid,
            )
            levels.append(torch.cat([xy, wh, values[..., 4:]], -1).flatten(1, 3))
        rows = torch.cat(levels, 1)
        top = rows[..., 4].topk(min(MAX_CANDIDATES, rows.shape[1])).indices
        parts.append(rows.take_along_dim(top[..., None], 1))
    return torch.cat(parts).cpu().numpy()


def normalize_images(images: Tensor) -> Tensor:
    return (images.to(DTYPE) / 255).contiguous(memory_format=torch.channels_last)


def build_model(weights_path: Path, per_cell: int, class_count: int, seed: int) -> Model:
    torch.manual_seed(seed)
    pretrained = torch.load(weights_path, weights_only=False)["model"].float()
    model = Model(pretrained.yaml | {"anchors": per_cell}, nc=class_count)
    model.load_state_dict(
        intersect_dicts(pretrained.state_dict(), model.state_dict(), exclude=["anchor"]),
        strict=False,
    )
    for module in model.modules():
        if isinstance(module, nn.SiLU):
            module.inplace = False
        if isinstance(module, nn.BatchNorm2d):
            module.num_batches_tracked = None
    return model.to(DEVICE)


def compute_map(predictions: np.ndarray, samples: list[tuple[np.ndarray, Any]], side: int) -> float:
    """mAP50-95 as in yolov5's val.py. `samples` holds each image's labels and letterbox shapes."""
    thresholds, statistics = torch.linspace(0.5, 0.95, 10), []
    for rows, (labels, (shape, ratio_pad)) in zip(predictions, samples, strict=False):
        detections = non_max_suppression(
            torch.from_numpy(rows)[None], 0.001, 0.6, multi_label=True
        )[0]
        truth = torch.from_numpy(labels[:, 1:]).clone()
        truth[:, 1:] = scale_boxes((side, side), xywh2xyxy(truth[:, 1:] * side), shape, ratio_pad)
        scale_boxes((side, side), detections[:, :4], shape, ratio_pad)
        statistics.append(
            (
                process_batch(detections, truth, thresholds),
                detections[:, 4],
                detections[:, 5],
                truth[:, 0],
            )
        )
    precision = ap_per_class(
        *(torch.cat(column).numpy() for column in zip(*statistics, strict=True)), names={}
    )[5]
    return round(100 * precision.mean(), 2)


def build_schedule(steps: int, hyp: dict[str, float]) -> Tensor:
    """(steps, 4): bias learning rate, learning rate, momentum, weight in the moving average."""
    rows = []
    for step in range(steps):
        rate = hyp["lr0"] * (1 - 0.99 * step / steps)
        ranges = ([0.1, rate], [0, rate], [0.8, hyp["momentum"]])
        decay = 0.9999 * (1 - math.exp(-(step + 1) / (steps / 3.5)))
        rows.append([*(np.interp(step, [0, WARMUP_STEPS], values) for values in ranges), 1 - decay])
    return torch.tensor(rows, dtype=torch.float32, device=DEVICE)


def load_hyp(class_count: int, side: int) -> dict[str, float]:
    hyp = yaml.safe_load((YOLOV5_ROOT / "data/hyps/hyp.scratch-low.yaml").read_text())
    return hyp | {"cls": hyp["cls"] * class_count / 80, "obj": hyp["obj"] * (side / 640) ** 2}


def run_job(sets_directory: Path, job: dict[str, Any]) -> None:
    started = time.perf_counter()
    directory, seed, steps = sets_directory / job["set"], job["seed"], job["steps"]
    data = yaml.safe_load((directory / "data.yaml").read_text())
    side, class_count = data["imgsz"], len(data["names"])
    hyp = load_hyp(class_count, side)
    train_set = LoadImagesAndLabels(
        str(directory / "images/train"), side, augment=True, hyp=hyp, cache_images="ram"
    )
    val_set = LoadImagesAndLabels(str(directory / "images/val"), side)
    val_items = [val_set[index] for index in range(len(val_set))]
    capacity = round(4 * BATCH_SIZE * np.mean([len(labels) for labels in train_set.labels])) + 200

    is_graph = job["trainer"] == "graph"

    def collate_batch(items: list[Any]) -> tuple[Tensor, Tensor]:
        images, targets, _, _ = train_set.collate_fn(items)
        return images, encode_targets(targets, side, capacity) if is_graph else targets

    generator = torch.Generator().manual_seed(seed)
    sampler = torch.utils.data.RandomSampler(
        train_set, num_samples=steps * BATCH_SIZE, generator=generator
    )
    # Fork all worker processes before CUDA is initialized.
    pool = multiprocessing.get_context("fork").Pool(4 if HAS_CUDA else 1)
    batches = iter(
        torch.utils.data.DataLoader(
            train_set,
            BATCH_SIZE,
            sampler=sampler,
            num_workers=3 if HAS_CUDA else 1,
            collate_fn=collate_batch,
            worker_init_fn=seed_worker,
            generator=generator,
            multiprocessing_context="fork",
        )
    )
    templates, trainers = {}, []
    for rows in job["arms"].values():
        anchors = torch.tensor(rows).view(3, -1, 2) / torch.tensor(STRIDES).view(3, 1, 1)
        if (per_cell := anchors.shape[1]) not in templates:
            templates[per_cell] = build_model(
                sets_directory / "yolov5n.pt", per_cell, class_count, seed
            )
        model = copy.deepcopy(templates[per_cell]).train()
        model.model[-1].anchors = anchors.to(DEVICE)  # Model() may reverse the levels.
        trainers.append(
            GraphTrainer(model, side, hyp) if is_graph else ReferenceTrainer(model, steps, hyp)
        )
    schedule = build_schedule(steps, hyp)
    if is_graph:
        images = normalize_images(torch.randint(255, (BATCH_SIZE, 3, side, side), device=DEVICE))
        inputs = (
            images,
            encode_targets(torch.zeros(0, 6), side, capacity).to(DEVICE),
            schedule[0].clone(),
        )
        for trainer in trainers:
            trainer.warm_up(*inputs)
        run_steps = capture_steps([partial(trainer.run_step, *inputs) for trainer in trainers])
    ready = time.perf_counter()
    for rates, (images, targets) in zip(schedule, batches, strict=True):
        values = (normalize_images(images.to(DEVICE)), targets.to(DEVICE), rates)
        if is_graph:
            for static, value in zip(inputs, values, strict=True):
                static.copy_(value)
            run_steps()
        else:
            for trainer in trainers:
                trainer.run_step(*values)
    trained = time.perf_counter()
    val_images = torch.stack([item[0] for item in val_items]).to(DEVICE)
    val_images = torch.cat(
        [val_images, val_images.new_zeros(-len(val_images) % VAL_BATCH_SIZE, 3, side, side)]
    )
    samples = [(item[1].numpy(), item[3]) for item in val_items]
    pending = [
        pool.apply_async(
            compute_map, (predict_boxes(trainer.get_averaged_model(), val_images), samples, side)
        )
        for trainer in trainers
    ]
    for arm, result in zip(job["arms"], pending, strict=True):
        print(json.dumps({"arm": arm, "map": result.get()}), flush=True)
    seconds = np.diff([started, ready, trained, time.perf_counter()]).round()
    print(f"yolov5 {job['set']}: setup, training, validation {seconds} s", file=sys.stderr)
    pool.terminate()


def compare_losses(sets_directory: Path) -> None:
    """Assert that StaticLoss and ComputeLoss give the same value and gradient on random outputs."""
    for per_cell, class_count, anchor_t in ((3, 1, 4.0), (2, 5, 2.5)):
        model = build_model(sets_directory / "yolov5n.pt", per_cell, class_count, 0)
        model.hyp = load_hyp(class_count, 256) | {"anchor_t": anchor_t}
        anchors = model.model[-1].anchors.uniform_(0.5, 6)
        image_indices, labels = torch.arange(BATCH_SIZE), torch.randint(class_count, (BATCH_SIZE,))
        targets = torch.column_stack(
            [
                image_indices,
                labels,
                torch.rand(BATCH_SIZE, 2),
                torch.rand(BATCH_SIZE, 2) ** 2 / 2 + 0.01,
            ]
        )
        shapes = [
            (BATCH_SIZE, per_cell, 256 // stride, 256 // stride, 5 + class_count)
            for stride in STRIDES
        ]
        outputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]
        expected = ComputeLoss(model)(outputs, targets.to(DEVICE))[0][0]
        actual = StaticLoss(anchors, anchor_t, 256, model.hyp)(
            outputs, encode_targets(targets, 256, 40).to(DEVICE)
        )
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual, outputs),
            torch.autograd.grad(expected, outputs),
            atol=1e-7,
            rtol=1e-3,
        )
    print("StaticLoss equals ComputeLoss")


if __name__ == "__main__":
    if "--self-test" in sys.argv:
        compare_losses(Path(sys.argv[1]))
    else:
        run_job(Path(sys.argv[1]), json.load(sys.stdin))
