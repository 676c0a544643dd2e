"""Compare a model's anchors with another model's or a deployed box decoder's, and export them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Bools, Floats
from anchorfit.configs.config import Config, build_detector
from anchorfit.configs.rows import get_free_anchors
from anchorfit.deployment import c_source, literals
from anchorfit.deployment.tables import (
    DecoderAnchors,
    Number,
    SourceFile,
    assign_levels,
    flatten_tree,
    select_anchors,
)
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.errors import AnchorfitError, ConfigError
from anchorfit.findings import Finding
from anchorfit.io.files import read_text
lazy from anchorfit.deployment.onnx_graph import read_onnx_graph

DECODER_TARGETS = ("c", "text")
_FLOAT16_TOLERANCE = 2e-3  # relative; a checkpoint differs by this much from its model yaml
# Relative, on each side. A decoded box then keeps an IoU of 0.9 with the box that was predicted.
_ROUNDING_TOLERANCE = 0.05
_MAX_PATCH_LENGTH = 5000
_MODEL_SUFFIXES = " .yaml .yml .cfg .pt .pth .json .txt".split(" ")  # The first is none.
_READERS: Mapping[str, Any] = frozendict(
    dict.fromkeys(
        ".c .cc .cpp .cxx .h .hh .hpp .hxx .cu .cuh .ino .mm".split(), c_source.iter_c_tables
    )
    | {
        ".py": literals.find_python_tables,
        ".json": literals.find_json_tables,
        ".txt": literals.find_list_tables,
        ".csv": literals.find_list_tables,
        ".cfg": literals.find_cfg_tables,
    }
)


def compare_anchors(
    config: Config, path: Path | None, load_other: Callable[[], Config]
) -> tuple[bool, list[Finding]]:
    """Whether the decoder at `path`, or else the other model, has the anchors of `config`."""
    model, suffix = replace(build_detector(config), name=config.name), ""
    if path and (suffix := path.suffix.lower()) == ".onnx":
        if find_spec("onnx") is None:
            raise ConfigError(f"{path}: reading ONNX needs the onnx package. Run: pip install onnx")
        return _compare_decoder(model, read_onnx_graph(path), None)
    if path and suffix in _READERS:
        text = re.sub("\r\n?", "\n", read_text(path, limits.CONFIG_FILE_BYTES))
        if (tables := _READERS[suffix](file := SourceFile(str(path), text), model)) is not None:
            return _compare_decoder(model, select_anchors(tables, file, model), file)
    try:
        other = load_other()
    except AnchorfitError as error:
        if path and path.is_file() and suffix not in _MODEL_SUFFIXES:
            raise ConfigError(
                f"{path}: anchors cannot be read from a {suffix} file. Give a model file, or a "
                "decoder as C, C++, Python, a list of numbers (.txt, .csv), JSON or ONNX."
            ) from error
        raise
    # Equal sizes and ratios are the same anchors, however each framework rounds them.
    actual = replace(build_detector(other), name=other.name, grid=model.grid)
    is_same, finding = _compare_detectors(model, actual)
    return is_same and not (other.anchor_errors or other.setup_errors), [*other.findings, finding]


def _compare_decoder(
    model: Detector, found: DecoderAnchors, file: SourceFile | None
) -> tuple[bool, list[Finding]]:
    rows, is_reversed = assign_levels(found, model)
    decoder = replace(
        model,
        name=found.location,
        anchors=FreeAnchors.from_rows(
            np.multiply(row, _get_unit_px(model)).tolist() for row in rows
        ),
        strides=tuple(sorted(map(int, found.strides))) or model.strides,
    )
    is_same, finding = _compare_detectors(model, decoder)
    if is_same and is_reversed:
        raise ConfigError(
            f"{decoder.name}: has the anchors of {model.name}, but coarsest level first, and no "
            "strides. Most decoders take the finest first. If this one does not, put an array "
            f"named `strides` beside the anchors: {list(model.strides[::-1])}."
        )
    if file and not is_same:
        patch = not _compare_levels(model, decoder) and _format_patch(rows, file, model)
        finding = replace(finding, message=f"{finding.message}\n{patch or _list_anchors(model)}")
    return is_same, [finding]


def format_decoder_table(detector: Detector, target: str) -> str:
    """Format the anchors as "c" or "text": width then height, finest level first."""
    rows = _get_decoder_rows(detector)
    if len(set(detector.anchors.per_cell)) > 1:
        raise ConfigError(
            f"{target} needs as many anchors on every level, and these levels have "
            f"{detector.anchors.per_cell}. Fit with -n a multiple of {len(rows)}."
        )
    if target == "text":
        return "".join(f"{side:g}\n" for side in flatten_tree(rows))
    body = "".join(
        f"    {{{_format_numbers(row)}}}, /* stride {stride} */\n"
        for row, stride in zip(rows, detector.strides, strict=True)
    )
    unit = "cells" if detector.grid.sizes_in_cells else "input pixels"
    return (
        f"/* Width and height of each anchor, in {unit}. */\n"
        f"static const {'float' if '.' in body else 'int'} anchors[{len(rows)}][{len(rows[0])}] "
        f"= {{\n{re.sub(r'(\.[0-9]+)', r'\1f', body)}}};\n"
    )


def _get_unit_px(detector: Detector) -> int:
    """A decoder uses the unit of the model file: pixels, or cells for YOLOv2."""
    return detector.strides[0] if detector.grid.sizes_in_cells else 1


def _get_decoder_rows(detector: Detector) -> list[list[float]]:
    rows = get_free_anchors(detector).rows
    return [np.divide(row, _get_unit_px(detector)).tolist() for row in rows]


def _compare_levels(expected: Detector, actual: Detector) -> str | None:
    """Describe the difference between their levels, if there is one."""
    if expected.anchors.per_cell != actual.anchors.per_cell:
        return f"anchors per level: {expected.anchors.per_cell} against {actual.anchors.per_cell}"
    if expected.strides != actual.strides:
        return f"strides: {list(expected.strides)} against {list(actual.strides)}"
    return None


def _match_sides(expected_px: Floats, actual_px: Floats) -> Bools:
    """Whether each side is equal in float16, or is rounded to a pixel within the tolerance."""
    error = np.abs(actual_px - expected_px)
    is_rounded = (error <= 0.5 + expected_px * _FLOAT16_TOLERANCE / 4) & (
        (actual_px % 1 == 0) | (expected_px % 1 == 0)
    )
    return error <= expected_px * np.where(is_rounded, _ROUNDING_TOLERANCE, _FLOAT16_TOLERANCE)


def _compare_detectors(expected: Detector, actual: Detector) -> tuple[bool, Finding]:
    names = f"{expected.name} and {actual.name}"
    if difference := _compare_levels(expected, actual):
        return False, Finding("error", "mismatch", f"{names} differ in their {difference}.")
    expected_px, actual_px = expected.shapes.columns, actual.shapes.columns
    factor = actual_px / expected_px
    is_different = ~_match_sides(expected_px, actual_px).all(axis=1)
    if not is_different.any():
        message = f"{names} hold the same anchors"
        if (change := np.abs(factor - 1).max()) > _FLOAT16_TOLERANCE:
            message += (
                ", except for rounding to whole pixels, which changes a decoded side by at most "
                f"{change:.1%}"
            )
        return True, Finding("info", "same", f"{message}.")
    strides = np.repeat(expected.strides, expected.anchors.per_cell)
    index = np.where(is_different, np.abs(np.log(factor)).max(axis=1), 0).argmax()
    effect = (
        "The largest difference is in anchor {} (stride {}): {:.4g}x{:.4g} against {:.4g}x{:.4g}, "
        "which decodes boxes at {:.2f}x their width and {:.2f}x their height."
    ).format(index, strides[index], *expected_px[index], *actual_px[index], *factor[index])
    if np.allclose(factor * strides[:, None], 1, atol=0.01):
        effect = "The second set is the first divided by the strides: in cells, not pixels."
    message = f"{names} differ in {is_different.sum()} of {len(strides)} anchors. {effect}"
    return False, Finding("error", "mismatch", message)


def _format_numbers(values: Sequence[float]) -> str:
    return ", ".join(f"{value:g}" for value in values)


def _list_anchors(detector: Detector) -> str:
    return "The model's anchors, as width and height, are:" + "".join(
        f"\n  stride {stride}: {_format_numbers(row)}"
        for stride, row in zip(detector.strides, _get_decoder_rows(detector), strict=True)
    )


def _format_patch(rows: list[list[Number]], file: SourceFile, detector: Detector) -> str | None:
    """The file's own lines with the model's numbers; None if its masks must change too."""
    sides, unit_px, note = np.concatenate(_get_decoder_rows(detector)), _get_unit_px(detector), ""
    numbers = flatten_tree(rows)
    if all(number.requires_integer for number in numbers):
        if _match_sides(sides * unit_px, sides.round() * unit_px).all():
            sides = sides.round()
        else:
            note = (
                f"Integers would change decoded boxes by over {_ROUNDING_TOLERANCE:.0%}: store "
                "the anchors as floats, or fit with --whole-pixels and train again.\n"
            )
    edits = sorted({(number.span, side) for number, side in zip(numbers, sides, strict=True)})
    text = file.text
    for (start, end), side in reversed(edits):
        digits = f"{side:g}"
        if "." in text[start:end] and "." not in digits:
            digits += ".0"  # C has 10.0f, but no 10f.
        text = text[:start] + digits + text[end:]
    first, last = (file.get_line_number(edits[index][0][0]) for index in (0, -1))
    excerpt = indent("\n".join(text.expandtabs(4).split("\n")[first - 1 : last]), "  ")
    if len(excerpt) > _MAX_PATCH_LENGTH or len(dict(edits)) < len(edits):
        return None
    location = f"lines {first} to {last}" if first < last else f"line {first}"
    return f"{note}Paste this over {location}:\n{excerpt}"
