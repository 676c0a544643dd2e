"""Small made-up model files in each framework's syntax."""

import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import numpy as np

from tests.data import STOCK

ROWS = """anchors:
  - [10,13, 16,30, 33,23]  # finest
  # the middle one
  - [30,61, 62,45, 59,119]
  - [116,90, 156,198, 373,326]  # coarsest
"""
YOLOV5 = f"""# a made-up model
nc: 2
{ROWS}
backbone:
  [[-1, 1, Focus, [8, 3]],
   [-1, 1, Conv, [8, 3, 2]],
   [-1, 1, Conv, [8, 3, 2]],
   [-1, 1, Conv, [8, 3, 2]],
   [-1, 1, nn.MaxPool2d, [2, 2, 0]]]
head:
  [[-1, 1, nn.Upsample, [None, 2, 'nearest']],
   [[-1, 3], 1, Concat, [1]],
   [[2, 6, 4], 1, Detect, [nc, anchors]]]
"""
DETECTRON2 = """MODEL:
  META_ARCHITECTURE: "RetinaNet"
  ANCHOR_GENERATOR:
    SIZES: !!python/object/apply:eval
      ["[[x, x * 2**(1.0/3), x * 2**(2.0/3) ] for x in [32, 64, 128, 256, 512]]"]
  RETINANET:
    IOU_THRESHOLDS: [0.4, 0.5]
INPUT:
  MIN_SIZE_TRAIN: (640, 800)
"""
TINY_ANCHORS = "10,14,  23,27,  37,58,  81,82,  135,169,  344,319"


def build_cfg(masks=("3,4,5", "0,1,2"), *, classes=80, filters=255, anchors=TINY_ANCHORS, num=6):
    """Heads of stride 32 and then 16."""
    coarse, fine = (
        f"[convolutional]\nfilters={filters}\n\n[yolo]\nmask = {mask}\nanchors = {anchors}\n"
        f"classes={classes}\nnum={num}\n"
        for mask in masks
    )
    backbone = "[convolutional]\nstride=4\n[maxpool]\nstride=8\n"
    return (
        f"[net]\n# size\nwidth=416\nheight=416\n{backbone}{coarse}[route]\nlayers = -3\n"
        f"[upsample]\n{fine}"
    )


def build_yolo_yaml(strides):
    """A chain of convolutions of stride 2, with placeholder anchors."""
    layers = "  - [-1, 1, Conv, [8, 3, 2]]\n" * (strides[-1].bit_length() - 1)
    inputs = [stride.bit_length() - 2 for stride in strides]
    return f"anchors: 3\nbackbone:\n{layers}head: [[{inputs}, 1, Detect, [nc, anchors]]]\n"


def build_checkpoint(rows=STOCK, extra=None):
    """The pickle and the tensors of a model whose head holds float16 anchors in cells."""
    fake = types.ModuleType("made_up")
    for name in ("Model", "Detect", "HalfStorage", "_rebuild_tensor_v2"):
        setattr(fake, name, type(name, (), {"__module__": "made_up"}))
    stored = {}

    class Tensor:
        def __init__(self, values):
            self.values = np.array(values, dtype="<f2")

        def __reduce__(self):
            steps = tuple(step // 2 for step in self.values.strides)
            return fake._rebuild_tensor_v2, (
                self.values,
                0,
                self.values.shape,
                steps,
                False,
                OrderedDict(),
            )

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, np.ndarray):
                stored[key := str(len(stored))] = value.tobytes()
                return "storage", fake.HalfStorage, key, "cpu", value.size

    head, model, buffer = fake.Detect(), fake.Model(), BytesIO()
    head.stride = Tensor([8, 16, 32])
    head._buffers = OrderedDict(
        anchors=Tensor(np.reshape(rows, (3, -1, 2)) / [[[8]], [[16]], [[32]]])
    )
    model.yaml = {"width_multiple": 0.75, "head": [[[1, 2, 3], 1, "Detect", []]]}
    model._modules = OrderedDict(head=head)
    with patch.dict(sys.modules, made_up=fake):
        Pickler(buffer, 2).dump(
            {"model": model, "ema": None, "opt": {"imgsz": 512}, "extra": extra}
        )
    return buffer.getvalue(), stored


def write_checkpoint(rows=STOCK, *, path="best.pt", extra=None, pickled=None):
    """A zip in the layout of torch.save. `pickled` replaces the model's pickle."""
    original, stored = build_checkpoint(rows, extra)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("best/data.pkl", pickled or original)
        for key, content in stored.items():
            archive.writestr(f"best/data/{key}", content)
    return Path(path)
