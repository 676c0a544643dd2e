"""anchorfit's own YAML config. docs/config.md describes it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import yaml
lazy import msgspec

from anchorfit.arrays import Fields
from anchorfit.configs.config import Config
from anchorfit.configs.rows import (
    build_free_anchors,
    build_masked_anchors,
    format_value,
    match_level_count,
)
from anchorfit.detectors.anchors import (
    AnchorGenerator,
    LayerAnchors,
    ProductAnchors,
    PyramidAnchors,
    SsdAnchors,
)
from anchorfit.errors import AnchorfitError
from anchorfit.findings import Findings
from anchorfit.io.yaml_document import Document, NonEmpty
from anchorfit.labels import RowKind, Source
lazy from anchorfit.configs.yolo_yaml import apply_hyp

FORMAT_VERSION = 1

type _Count = Annotated[int, msgspec.Meta(ge=1, le=10**12)]
type _Positive = Annotated[float, msgspec.Meta(ge=1e-4, le=1e6)]
type _Path = Annotated[str, msgspec.Meta(pattern=r"\A[^\x00]+\Z")]
# msgspec crashes on a union of a bounded number and tuple[T, T], so this bounds the length.
type _Two[T] = Annotated[tuple[T, ...], msgspec.Meta(min_length=2, max_length=2)]
# Key -> its type and a description of that, in the order in which the keys are written.
type _Schemas = dict[str, tuple[Any, str]]

_NAME, _NUMBER, _FLAG = (str, "a name"), (float, "a number"), (bool, "true or false")
_COUNTS, _FACTORS = (
    (_Count | NonEmpty[_Count], "integers"),
    (NonEmpty[_Positive], "positive numbers"),
)
_INPUT_KEYS: _Schemas = {
    "detector": _NAME,
    "framework": _NAME,
    "imgsz": (_Count | _Two[_Count], "one or two positive integers"),
    "short_sides": _COUNTS,
    "resize": _NAME,
    "strides": _COUNTS,
}
_TRAINING_KEYS: _Schemas = {
    **dict.fromkeys(["max_boxes", "num_classes", "tile"], (_Count, "a positive integer")),
    "anchor_t": _NUMBER,
    "also_above": (float | NonEmpty[float], "a number, or one for each stride"),
    **dict.fromkeys(["cell_centre", "min_recall", "min_class_recall", "overlap"], _NUMBER),
    **dict.fromkeys(["iou_thresholds", "scale_range"], (_Two[float], "two numbers")),
}
_SOURCE_KEYS: _Schemas = {
    "hyp": (_Path, "a path"),
    "labels": (_Path | list[_Path], "a path or a list of paths"),
    "split": _NAME,
    "images": (_Path, "a path"),
    "source_size": (_Two[_Count], "two positive integers"),
    "rows": (RowKind, "box, polygon or pose"),
    "difficult": _FLAG,
    "skip_bad": _FLAG,
}
_COMMENTS = {
    "anchors": "  # w, h pairs in input pixels",
    "masks": "  # the indices of the anchors that each stride trains",
    "sizes": "  # input pixels, a row for each stride; aspect ratios are height over width",
}
# The key that identifies a generator -> its class, and the keys of its fields.
_SCALED_FORMS: dict[str, tuple[type, _Schemas]] = {
    "anchor_scale": (
        PyramidAnchors,
        dict.fromkeys(["anchor_scale", "scales", "aspect_ratios"], _FACTORS),
    ),
    "layer_scales": (
        LayerAnchors,
        {
            "layer_scales": _FACTORS,
            "aspect_ratios": _FACTORS,
            "reduce_boxes_in_lowest_layer": _FLAG,
        },
    ),
    "scales": (
        SsdAnchors,
        {"scales": _FACTORS, "aspect_ratios": (NonEmpty[NonEmpty[_Positive]], "positive rows")},
    ),
}
_ANCHOR_KEYS = "anchors masks sizes aspect_ratios reduce_boxes_in_lowest_layer".split()
_KEYS = ["anchorfit", *_INPUT_KEYS, *_ANCHOR_KEYS, *_SCALED_FORMS, *_TRAINING_KEYS, *_SOURCE_KEYS]


def parse_native_config(document: Document, directory: Path) -> Config:
    """`directory` is the config's own, to which its paths are relative."""
    _validate_keys(document)
    settings = _read_values(document, _INPUT_KEYS | _TRAINING_KEYS, typed=True)
    for key in settings.keys() & {"strides", "short_sides", "also_above"}:
        settings[key] = settings[key] if isinstance(settings[key], tuple) else (settings[key],)
    if "also_above" in settings:
        settings["iou_thresh"] = settings.pop("also_above")
    values = _read_values(document, _SOURCE_KEYS, typed=False)
    for key in values.keys() & {"hyp", "images"}:
        values[key] = _resolve_path(values[key], directory)
    hyp, labels = values.pop("hyp", None), values.pop("labels", [])
    paths = [labels] if isinstance(labels, str) else labels
    key, anchors, errors = _read_anchors(document, len(settings.get("strides", ())))
    config = Config(
        anchors=anchors,
        source=Source(tuple(_resolve_path(path, directory) for path in paths), **values),
        anchors_key=document.format_location(key),
        anchor_errors=errors,
        is_patched=bool(errors),
        hyp_file=hyp,
        **settings,
    )
    if hyp is None:
        return config
    if not os.path.exists(hyp):
        document.raise_error("hyp", f"names {hyp}, which does not exist. Correct or remove it")
    config = apply_hyp(config, Document.read_file(hyp))
    hyp_values = tuple(item for item in config.hyp_values if item[0] not in settings)
    return replace(config, **settings, hyp_values=hyp_values)


def _validate_keys(document: Document) -> None:
    if document.get_number("anchorfit") not in (None, FORMAT_VERSION):
        document.raise_error(
            "anchorfit", f"is not {FORMAT_VERSION}, the format of this release. Upgrade anchorfit"
        )
    keys = document.keys
    for key in keys:
        if key not in _KEYS:
            document.raise_error(key, f"is not a key of the config. Its keys: {', '.join(_KEYS)}")
        if keys.count(key) > 1:
            document.raise_error(key, "is a duplicate key. Remove one")
        if document.get_value(key) is None:
            document.raise_error(key, "has no value. Give it one, or remove the line")


def _read_values(document: Document, schemas: _Schemas, *, typed: bool) -> Fields:
    return {
        key: document.validate_value(key, value, *schema, strict=False)
        for key, schema in schemas.items()
        if (value := document.get_value(key, typed=typed)) is not None
    }


def _read_anchors(document: Document, level_count: int) -> tuple[str, AnchorGenerator, Findings]:
    """The key that holds the anchors, the anchors, and an error for each patched row."""
    keys, locate = document.keys, document.format_location

    if key := next((key for key in _SCALED_FORMS if key in keys), None):
        form, schemas = _SCALED_FORMS[key]
        if key == "anchor_scale" and "[[" in str(document.get_value("aspect_ratios")):
            schemas = schemas | {"aspect_ratios": (NonEmpty[_Two[_Positive]], "pairs of numbers")}
        values = [
            document.validate_value(name, document.get_value(name, typed=True), *schema)
            for name, schema in schemas.items()
        ]
        if key == "scales" and len(values[0]) != len(values[1]) + 1:
            document.raise_error(key, "needs one more value than `aspect_ratios` has rows")
        return key, form(*values), ()
    rows = document.get_rows("sizes" if "sizes" in keys else "anchors", strict=False)
    level_count = level_count or len(rows)
    if "sizes" in keys:
        sizes, errors = match_level_count(rows, level_count, locate("sizes"))
        ratios, ratio_errors = match_level_count(
            document.get_rows("aspect_ratios", strict=False),
            level_count,
            locate("aspect_ratios"),
            broadcast=True,
        )
        return "sizes", ProductAnchors(sizes, ratios), errors + ratio_errors
    if "masks" not in keys:
        return "anchors", *build_free_anchors(rows, level_count, locate("anchors"))
    # One row of anchors for all the masks or, as a Darknet cfg may have it, a row for each.
    masks = document.get_rows("masks")
    row_count = len(rows) if len(rows) == len(masks) else 1
    anchors, errors = build_free_anchors(rows, row_count, locate("anchors"))
    try:
        return "masks", build_masked_anchors(anchors.rows, masks), errors
    except KeyError as error:
        document.raise_error("masks", f"holds {error}, which is not the index of an anchor")


def _resolve_path(text: str, directory: Path) -> Path:
    # A config that was redirected into another directory has paths from the working directory.
    path = _make_relative(Path(os.path.realpath(directory), text), Path())
    is_verbatim = os.path.isabs(text) or (os.path.exists(text) and not os.path.exists(path))
    return Path(text) if is_verbatim else path


def _make_relative(path: Path, directory: Path) -> Path:
    """The path's own symlinks are not resolved: `labels` may be a symlink beside `images`."""
    target, start = Path(os.path.abspath(path)), Path(os.path.realpath(directory))
    return Path(os.path.relpath(target, start)) if target.drive == start.drive else target


def is_native_config(path: Path) -> bool:
    try:
        keys = set(Document.read_file(path).keys)
    except AnchorfitError:
        return False
    return keys.issubset(_KEYS) and bool(keys & {"anchorfit", "detector"})


def format_config(config: Config, directory: Path | None = None) -> str:
    """The config as YAML, with paths relative to `directory`, or as they were given."""
    assert config.anchors
    thresholds = config.iou_thresh
    values = vars(config) | {
        "tile": config.tile or None,
        "also_above": thresholds[0] if thresholds and len(thresholds) == 1 else thresholds,
    }

    def format_lines(schemas: _Schemas) -> str:
        return "".join(
            f"{key}: {format_value(values[key])}\n"
            for key in schemas
            if values[key] is not None and (key, values[key]) not in config.hyp_values
        )

    return (
        f"anchorfit: {FORMAT_VERSION}\n{format_lines(_INPUT_KEYS)}{_format_anchors(config.anchors)}"
        f"{format_lines(_TRAINING_KEYS)}{_format_source(config, directory)}"
    )


def _format_anchors(anchors: AnchorGenerator) -> str:
    text = ""
    for key, value in anchors.to_mapping().items():
        if isinstance(value, Sequence) and isinstance(value[0], Sequence):
            rows = "".join(f"  - {format_value(row)}\n" for row in value)
            text += f"{key}:{_COMMENTS.get(key, '')}\n{rows}"
        else:
            text += f"{key}: {format_value(value)}\n"
    return text


def _format_source(config: Config, directory: Path | None) -> str:
    def format_path(path: Path | None) -> str | None:
        return (_make_relative(path, directory) if directory else path).as_posix() if path else None

    source = config.source or Source()
    paths = [*map(format_path, source.paths)]
    values = vars(source) | {
        "hyp": format_path(config.hyp_file),
        "labels": paths[0] if len(paths) == 1 else paths,
        "images": format_path(source.images),
    }
    # Paths are the user's text, so PyYAML does the quoting. The slice removes the flow braces.
    return "".join(
        yaml.safe_dump({key: values[key]}, default_flow_style=True, width=2**20)[1:-2] + "\n"
        for key in _SOURCE_KEYS
        if values[key]
    )
