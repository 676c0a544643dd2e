"""Tiny graphs with the arithmetic of each exporter's box decoder."""

import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import anchorfit
from tests.data import STOCK, write_file

OWN = [[7.5, 9, 14, 21, 29, 17], [27, 27, 27, 27, 51, 107], [101, 83, 149, 181, 341, 299]]
MAP = (1, 3, 4, 6, 2)


class Graph:
    def __init__(self, dtype):
        self.nodes, self.initializers, self.dtype = [], [], dtype

    def __call__(self, kind, *inputs, **attributes):
        names = [name if isinstance(name, str) else self.add_initializer(name) for name in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def build_tensor(self, values):
        return numpy_helper.from_array(np.array(values, self.dtype), f"c{len(self.initializers)}")

    def add_initializer(self, values):
        self.initializers.append(self.build_tensor(values))
        return self.initializers[-1].name


def square_doubled(g, wh):
    return g("Pow", g("Mul", wh, 2), 2)


# The sigmoid of a size, and anchors of shape (1, 3, 1, 1, 2) -> the size in pixels
FORMS = {
    "yolov5-5.0": lambda g, wh, a: g("Mul", square_doubled(g, wh), a),
    "yolov5-7.0": lambda g, wh, a: g(
        "Mul", square_doubled(g, wh), g("Constant", value=g.build_tensor(np.broadcast_to(a, MAP)))
    ),
    "dynamic": lambda g, wh, a: g("Mul", square_doubled(g, wh), g("Expand", a, g("Shape", wh))),
    "yolov7": lambda g, wh, a: g("Mul", g("Pow", wh, 2), 4 * a),
    "unfolded": lambda g, wh, a: g(
        "Mul", g("Mul", g("Gather", np.stack([a + 1, a / 8]), 1), 8), square_doubled(g, wh)
    ),
    "product": lambda g, wh, a: g("Mul", g("Mul", g("Mul", wh, wh), a), 4),
}


def write_model(
    form, rows=OWN, *, order=(0, 1, 2), strides=(8, 16, 32), dtype="float32", **save_options
):
    g = Graph(dtype)
    g("Mul", "images", g("Sigmoid", "images"))  # SiLU
    for level in order:
        sigmoid = g("Sigmoid", g("Conv", "images", np.ones((1, 1, 1, 1))))
        xy, wh = g("Slice", sigmoid, [0], [2]), g("Slice", sigmoid, [2], [4])
        if form:
            centre = g(
                "Mul", g("Add", g("Mul", xy, 2), np.arange(48).reshape(4, 6, 2)), strides[level]
            )
            size = FORMS[form](g, wh, np.reshape(rows[level], (1, 3, 1, 1, 2)))
            g("Concat", centre, size, axis=4)
    onnx.save(
        helper.make_model(helper.make_graph(g.nodes, "g", [], [], g.initializers)),
        "m.onnx",
        **save_options,
    )
    return "m.onnx"


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_anchors(form, dtype):
    path = write_model(form, dtype=dtype)
    assert anchorfit.compare(OWN, path)[-1].message.endswith("hold the same anchors.")
    assert "62x45 against 27x27" in anchorfit.compare(STOCK, path)[-1].message


def test_the_graphs_strides_order_its_levels():
    assert anchorfit.compare(OWN, write_model("yolov7", order=(2, 0, 1)))[-1].code == "same"
    assert anchorfit.compare(OWN, write_model("yolov7", strides=(32, 16, 8)))[-1].code == "mismatch"


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: write_model(None), "cut before the decoder"),
        (lambda: write_model("yolov7", strides=(1, 1, 1)), "not one constant in pixels"),
        (
            lambda: write_model("yolov7", save_as_external_data=True, size_threshold=0),
            "is not opened",
        ),
        (
            lambda: write_file("m.onnx", Path(write_model("yolov7")).read_bytes()[:-99]),
            "not an ONNX model",
        ),
        (lambda: write_file("m.onnx", ""), "not an ONNX model"),
        (lambda: "missing.onnx", "cannot be read"),
    ],
)
def test_a_graph_without_readable_anchors_exits_2(run, make, reason):
    outcome = run("check", "yolov5", "--same-as", make())
    assert outcome.status == 2
    assert reason in outcome.err


def test_without_the_extra_the_error_names_it(run, monkeypatch):
    path = write_model("yolov7")
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert "pip install onnx" in run("check", "yolov5", "--same-as", path).err
