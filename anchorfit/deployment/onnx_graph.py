"""ONNX: the constant that scales a squared sigmoid, as YOLOv5 and YOLOv7 decode a box's size.

No tensor is named for the anchors, and exporters fold constants differently: YOLOv5 computes
(2s)^2 * A, and YOLOv7 s^2 * 4A. So the factors are propagated from each Sigmoid. Nothing is run.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from anchorfit import limits
from anchorfit.arrays import Floats
from anchorfit.deployment.tables import STRIDES, DecoderAnchors
from anchorfit.errors import ConfigError
from anchorfit.io.files import check_size, create_read_error

_MAX_FILE_BYTES = 2048 * limits.MIB  # protobuf's own limit
# Operators whose output has all the values of their first input, and those that may select some.
_COPY_OPERATORS = "Cast Expand Identity Reshape Squeeze Tile Unsqueeze".split()
_SELECT_OPERATORS = "Gather ScatterND Slice Split Transpose QuantizeLinear DequantizeLinear".split()

type ConstantLookup = Callable[[str], Floats | None]


@dataclass(frozen=True)
class _Term:
    """A tensor that is `factor` times a Sigmoid's output, or times its square."""

    sigmoid: str
    factor: Floats
    is_squared: bool = False
    is_shifted: bool = False  # by an addend, as a center is by its cell


def read_onnx_graph(path: Path) -> DecoderAnchors:
    try:
        check_size(path, path.stat().st_size, _MAX_FILE_BYTES)
        graph = onnx.load_model_from_string(path.read_bytes()).graph
        if not graph.node:
            raise ValueError("no nodes")
        with np.errstate(all="ignore"):
            rows, stride_by_sigmoid = _trace_decoder(graph, _build_constant_lookup(graph, path))
    except OSError as error:
        raise create_read_error(path, error) from error
    except (DecodeError, LookupError, MemoryError, RecursionError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{path}: is not an ONNX model, or is truncated ({error}). Export it again; if it is "
            "a Git LFS pointer, fetch it."
        ) from error
    if not rows:
        raise ConfigError(
            f"{path}: has no anchors: the graph has no YOLOv5 or YOLOv7 box decoder. If it was cut "
            "before the decoder, compare the source or config file that decodes its outputs."
        )
    strides = [stride_by_sigmoid.get(sigmoid, 0) for sigmoid in rows]
    if 1 in strides or not all(rows.values()):
        raise ConfigError(
            f"{path}: has a box decoder, but its anchors are not one constant in pixels for each "
            "level. Compare the plain export, from before any conversion or quantization."
        )
    has_strides = STRIDES.issuperset(strides)
    return DecoderAnchors(str(path), list(rows.values()), strides if has_strides else ())


def _build_constant_lookup(graph: Any, path: Path) -> ConstantLookup:
    """Fold the tensors that do not depend on the image, without their repetition over the map."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    nodes = {name: node for node in graph.node for name in node.output}

    def load_tensor(tensor: Any) -> Floats:
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ConfigError(
                f"{path}: keeps its decoder's constants in another file, which is not opened. "
                "Save the model as one file, without external data."
            )
        return onnx.numpy_helper.to_array(tensor).astype(float)

    @cache
    def fold_constant(name: str) -> Floats | None:
        if name not in nodes:
            return load_tensor(initializers[name]) if name in initializers else None
        node = nodes[name]
        operator, inputs = node.op_type, node.input
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if operator == "Constant" and "value" in attributes:
            return load_tensor(attributes["value"].t)
        if "value_float" in attributes:
            return np.array(attributes["value_float"].f)
        if operator in _COPY_OPERATORS:
            return fold_constant(inputs[0])
        if operator not in ("Gather", "Mul"):
            return None
        if (left := fold_constant(inputs[0])) is None or (
            right := fold_constant(inputs[1])
        ) is None:
            return None
        if operator == "Mul":
            return left * right
        axis = attributes["axis"].i if "axis" in attributes else 0
        return np.take(left, int(right.item()), axis) if right.size == 1 else None

    return fold_constant


def _trace_decoder(
    graph: Any, get_constant: ConstantLookup
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """For each Sigmoid, the anchors in its square's last factor, and the stride of its centers."""
    terms: dict[str, _Term] = {}
    rows: dict[str, list[float]] = {}
    strides: dict[str, float] = {}
    for node in graph.node:  # ONNX sorts them topologically.
        if term := _propagate_term(node, terms, get_constant):
            terms |= dict.fromkeys(node.output, term)
            if term.is_squared:
                rows[term.sigmoid] = _extract_anchors(term.factor)
            elif term.is_shifted:  # The center is (2s + cell) * stride.
                strides[term.sigmoid] = max(strides.get(term.sigmoid, 0), term.factor.item() / 2)
    return rows, strides


def _propagate_term(
    node: Any, terms: dict[str, _Term], get_constant: ConstantLookup
) -> _Term | None:
    operator, inputs = node.op_type, node.input
    if operator == "Sigmoid":
        return _Term(node.output[0], np.ones(()))
    if operator in _COPY_OPERATORS + _SELECT_OPERATORS:
        return terms.get(inputs[0])
    if operator not in ("Add", "Sub", "Mul", "Pow") or not terms.keys() & inputs:
        return None
    own, other = inputs if inputs[0] in terms else inputs[::-1]
    term = terms[own]
    if operator == "Add" and own == other:
        return replace(term, factor=2 * term.factor)
    if operator in ("Add", "Sub"):
        return None if term.is_squared else replace(term, is_shifted=True)
    is_scaling = operator == "Mul" and own != other
    value = np.array(2.0) if own == other else get_constant(other)  # x * x is x ** 2.
    if value is None:
        return None
    if term.is_squared:
        return replace(term, factor=term.factor * value) if is_scaling else None
    if np.ptp(value):  # Before the square, a factor is a scalar.
        return None
    if is_scaling:
        return replace(term, factor=term.factor * value.flat[0])
    is_square = value.flat[0] == 2 and not term.is_shifted
    return replace(term, factor=term.factor**2, is_squared=True) if is_square else None


def _extract_anchors(factor: Floats) -> list[float]:
    """One level's w, h, w, h from the factor of s^2, which may repeat them for every cell."""
    wh = factor
    for axis, size in enumerate(factor.shape):
        # A map is (batch, anchor, y, x, side). Equal anchors or sides are not a repetition.
        is_side_axis = size == 2 and axis == factor.ndim - 1
        is_anchor_axis = factor.ndim == 5 and axis == 1 and size < 8
        if not (is_side_axis or is_anchor_axis or np.diff(wh, axis=axis).any()):
            wh = wh.take([0], axis)
    if wh.squeeze().shape[-1:] != (2,):
        return []
    wh = wh.reshape(-1, 2)
    if len(wh) > limits.ANCHORS or factor.ndim == 3:  # Anchors and cells share an axis.
        wh = wh[np.diff(wh, axis=0, prepend=0).any(axis=1)]
    return list(wh.ravel() / 4)
