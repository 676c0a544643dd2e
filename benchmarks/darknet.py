"""The anchors that the real Darknet makes positive, read from one step of its training.

The image shrinks to one cell, and each head's map is unfolded from a convolution on that cell, so
every output has a bias of its own. On a black image the outputs are those biases, all zero. After
one step a positive anchor's objectness is above zero, and no other's is. Inputs must be square.
"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import anchorfit

_NET = """[net]
batch=2
subdivisions=2
channels=3
flip=0
learning_rate=1
momentum=0
decay=0
max_batches=1
"""
_OUTPUTS = 6  # x, y, w, h, objectness and one class
_LEADING_FLOATS = 5 + 4  # the header of a weights file, and the first layer


def probe_cfg(config, detector):
    """The heads as `export` writes them, each on a map of its own size."""
    net, *heads = anchorfit.export(config, to="darknet").split("\n\n")
    side = detector.resize.imgsz[0]
    text = _NET + net.removeprefix("[net]\n")
    text += f"\n[convolutional]\nfilters=1\nstride={side}\nactivation=linear\n"
    for head, stride, count in zip(heads, detector.strides, detector.anchors.per_cell, strict=True):
        cells = side // stride
        text += (
            f"[route]\nlayers=0\n[convolutional]\nfilters={cells * cells * count * _OUTPUTS}\n"
            f"activation=linear\n[reorg]\nreverse=1\nstride={cells}\n"
            f"{head}\nclasses=1\njitter=0\n"
        )
    return text


def find_positives(binary, config, detector, xyxy_px):
    """The positive anchors for (N, 4) boxes on one input, numbered as anchorfit tiles them."""
    wh = np.array(detector.resize.imgsz)
    low, high = np.split(np.asarray(xyxy_px, dtype=np.float64), 2, axis=1)
    rows = np.hstack([np.zeros((len(low), 1)), (low + high) / 2 / wh, (high - low) / wh])
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        Image.new("RGB", detector.resize.imgsz).save(directory / "a.png")
        np.savetxt(directory / "a.txt", rows, fmt="%d %.10f %.10f %.10f %.10f")
        (directory / "train.list").write_text("a.png\n")
        (directory / "a.data").write_text("classes=1\ntrain=train.list\nbackup=.\n")
        (directory / "a.cfg").write_text(probe_cfg(config, detector))
        command = [Path(binary).resolve(), "detector", "train", "a.data", "a.cfg", "-dont_show"]
        subprocess.run(command, cwd=directory, capture_output=True, check=True, timeout=60)
        saved = np.fromfile(directory / "a_final.weights", dtype=np.float32)[_LEADING_FLOATS:]
    levels = []
    for stride, count in zip(detector.strides, detector.anchors.per_cell, strict=True):
        size = count * _OUTPUTS * (wh // stride).prod()
        levels.append(saved[:size].reshape(-1, _OUTPUTS)[:, 4])
        saved = saved[2 * size :]  # The layer's biases, and then as many weights.
    return np.flatnonzero(np.concatenate(levels) > 0)
