"""Fit several settings of one data set: those that a sweep lists, or the remedies for a FAIL."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anchorfit import limits
from anchorfit.api.inputs import (
    ConfigLike,
    LabelsLike,
    Options,
    PathLike,
    SizeLike,
    load_config,
    load_labels,
)
from anchorfit.api.next_steps import build_fit_step
from anchorfit.api.pipeline import run_fit
from anchorfit.arrays import Fields, Integers, Ints
from anchorfit.configs.config import Config, apply_trained_size, build_detector
from anchorfit.detectors import Gate, Objective, ResizeMode
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.detectors.boxes import apply_box_filter, compute_median, preprocess_boxes
from anchorfit.errors import AnchorfitError, OptionError
from anchorfit.evaluation import count_groups
from anchorfit.evaluation.diagnostics import (
    MAX_CUT_FRACTION,
    MAX_SUB_CELL_FRACTION,
    compute_sub_cell_fraction,
)
from anchorfit.evaluation.gate import evaluate_gate
from anchorfit.io import parallel
from anchorfit.labels import BoxFormat, Labels, RowKind
from anchorfit.optimize.decision import MIN_RECALL_GAIN
from anchorfit.report import Report, Setting, Sweep, list_groups
from anchorfit.report.verdict import describe_failure, describe_sweep

_IOU_PER_ANCHOR = 0.015  # An anchor is worth its cost if it adds this much mean IoU.
_SIZE_FACTORS, _TILE_FACTORS = (1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4), (1.5, 2, 3, 4, 6, 8, 12)
_MAX_UPSCALE = 2.0  # A remedy does not enlarge the source images more than this.
# A remedy's margin: it passes with this fraction of the allowed misses and of the box sizes.
_MARGIN = 0.8
_SCREENING_BOXES, _FAILING_CLASS_BOXES = 8192, 64
_FINER_LEVEL_COST = 2.0  # relative to the cost of the same input without it


def sweep(
    labels: LabelsLike,
    *,
    model: ConfigLike | None = None,
    num_anchors: int | Sequence[int] = (),
    imgsz: SizeLike | Sequence[SizeLike] = (),
    tile: int | Sequence[int] = (),
    overlap: float | None = None,
    seed: int = 0,
    objective: Objective | None = None,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
    min_recall: float | None = None,
    min_class_recall: float | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    source_size: SizeLike | None = None,
    rows: RowKind | None = None,
    difficult: bool = False,
    skip_bad: bool = False,
    image_wh: ArrayLike | None = None,
    classes: ArrayLike | None = None,
    image_ids: ArrayLike | None = None,
    box_format: BoxFormat = "xyxy",
    normalized: bool = False,
) -> Sweep:
    """Fit every combination. A tile is a side in source pixels, and 0 means whole images.

    With no list at all, YOLO is swept over one to five anchors a level. The rest is as for `fit`.
    """
    return run_sweep(locals())


def run_sweep(arguments: Fields) -> Sweep:
    lists = {name: _to_list(arguments[name]) for name in ("tile", "imgsz", "num_anchors")}
    options = Options.from_arguments({**arguments, **dict.fromkeys(lists)})
    base = load_config(replace(options, overlap=None), allows_new_levels=True)
    if not any(lists.values()):
        level_count = len((detector := build_detector(base)).strides)
        if not isinstance(detector.anchors, FreeAnchors):
            raise OptionError("Give something to compare: lists for -n, --imgsz or --tile.")
        lists["num_anchors"] = [level_count * n for n in range(1, 6 if level_count > 1 else 16)]
    if prod(len(values) or 1 for values in lists.values()) > limits.SWEEP_SETTINGS:
        raise OptionError(
            f"That is over the limit of {limits.SWEEP_SETTINGS} settings. Shorten the lists."
        )
    changes = []
    for values in product(*(values or [None] for values in lists.values())):
        parsed = Options.from_arguments(dict(zip(lists, values, strict=True)))
        changes.append({name: v for name in lists if (v := getattr(parsed, name)) is not None})
        config, search = _apply_changes(base, options, changes[-1])
        search.validate_for(build_detector(config))
    tile = max((each.get("tile", 0) for each in changes), default=0) or base.tile
    labels, loaded = load_labels(replace(base, tile=tile), replace(options, overlap=None))
    loaded = replace(loaded, tile=base.tile)
    rows = parallel.map_tasks(
        lambda each: _fit_setting(labels, loaded, options, each), changes, "Fitting"
    )
    recommended = rows[index := _recommend_setting(rows)]
    steps = (
        (build_fit_step(loaded, options, recommended),)
        if recommended.ok and recommended.buildable and loaded.source
        else ()
    )
    findings = loaded.findings + labels.errors + labels.findings
    return Sweep(labels, rows, index, describe_sweep(recommended), findings, steps)


def _to_list(values: Any) -> list[Any]:
    items = values.split(",") if isinstance(values, str) else values
    return list(items) if np.iterable(items) else [items]


def _apply_changes(config: Config, options: Options, changes: Fields) -> tuple[Config, Options]:
    tile = changes.get("tile", config.tile) or None
    overlap = config.overlap if options.overlap is None else options.overlap
    imgsz = changes.get("imgsz", config.imgsz)
    config = replace(config, tile=tile, overlap=tile and overlap, imgsz=imgsz)
    if "strides" in changes:
        config = replace(config, strides=changes["strides"], anchors=None)
    return apply_trained_size(config), replace(options, **changes)


def _fit_setting(labels: Labels, config: Config, options: Options, changes: Fields) -> Setting:
    """What `fit` gives with these changes to its options."""
    config, options = _apply_changes(config, options, changes)
    boxes = preprocess_boxes(labels, build_detector(config))
    result = run_fit(config, labels, boxes, options).select_result()
    evaluation, detector = result.evaluation, result.evaluation.detector
    buildable = "num_anchors" not in changes or detector.anchors.can_distribute(
        detector.anchors.count, detector
    )
    errors = result.setup_errors + (result.anchor_errors if buildable else ())
    ok = evaluation.gate.passes and not errors
    return Setting(
        changes=changes,
        detector=detector,
        metrics=evaluation.metrics,
        classes=list_groups(labels.class_names, evaluation.class_counts),
        pixels_per_image=float(boxes.input_wh_px.prod(axis=1).sum() / boxes.image_count),
        resize_factor=boxes.resize_factor if labels.sized else None,
        sub_cell_share=compute_sub_cell_fraction(boxes, detector),
        cut_share=boxes.cut_fraction,
        ok=ok,
        failure="" if ok else describe_failure(evaluation, labels, errors),
        buildable=buildable,
    )


def _recommend_setting(rows: Sequence[Setting]) -> int:
    """The index of the cheapest row that covers the boxes about as well as any."""
    remaining = list(rows)

    def narrow_rows(predicate: Callable[[Setting], bool]) -> None:
        remaining[:] = list(filter(predicate, remaining)) or remaining

    narrow_rows(lambda row: row.buildable)
    narrow_rows(lambda row: row.ok)
    narrow_rows(lambda row: row.cut_share <= MAX_CUT_FRACTION)
    narrow_rows(lambda row: (row.resize_factor or 0) <= _MAX_UPSCALE)
    min_sub_cell = min(row.sub_cell_share for row in remaining)
    narrow_rows(lambda row: row.sub_cell_share <= max(MAX_SUB_CELL_FRACTION, min_sub_cell))
    max_trainable = max(row.metrics.trainable for row in remaining)
    narrow_rows(lambda row: row.metrics.trainable >= max_trainable - MIN_RECALL_GAIN)
    min_pixels = min(row.pixels_per_image for row in remaining)
    narrow_rows(lambda row: row.pixels_per_image == min_pixels)
    best = max(remaining, key=lambda r: (r.metrics.mean_iou or 0) - _IOU_PER_ANCHOR * r.num_anchors)
    return rows.index(best)


def search_remedies(report: Report, config: Config, options: Options) -> Sequence[Setting]:
    """For each kind of remedy, its cheapest setting that passes with a margin, or else its last.

    Settings are screened by a short fit on a sample. They are then verified by a full fit, cheapest
    first, until one passes.
    """
    labels, gate = report.labels, report.detector.gate
    if labels.errors or config.setup_errors or not report.detector.objectives:
        return ()
    if not _allows_misses(gate, labels.class_index, labels.rejected):
        return ()
    if not labels.sized and config.source:  # A stretching detector needed no image sizes so far.
        with suppress(AnchorfitError):
            labels = load_labels(replace(config, tile=1024), replace(options, model=config))[0]
    sample = _sample_labels(labels, report)
    strict_gate = replace(gate, min_recall=1 - _MARGIN * (1 - gate.min_recall))

    def screen_setting(changes: Fields) -> Setting:
        row = _fit_setting(sample, config, replace(options, generations=1), changes)
        boxes = preprocess_boxes(sample, row.detector)
        smaller = apply_box_filter(replace(boxes, wh_px=boxes.wh_px * _MARGIN), row.detector)
        ok = row.metrics.trainable >= strict_gate.min_recall and _allows_misses(
            strict_gate, boxes.class_index, smaller.drop_reason
        )
        return replace(
            row, ok=ok, failure="" if ok else row.failure or "no margin", is_estimate=True
        )

    rows = []
    for ladder in filter(None, _list_remedies(report, sample, config, options)):
        index = bisect_left(ladder[:-1], True, key=lambda changes: screen_setting(changes).ok)
        rows.append(screen_setting(ladder[index]))
    rows.sort(key=_rank_remedy)
    for index, row in enumerate(rows):
        if row.ok:
            rows[index] = _fit_setting(labels, config, options, row.changes)
            if rows[index].ok:
                break
    return sorted(rows, key=_rank_remedy)


def _sample_labels(labels: Labels, report: Report) -> Labels:
    """Boxes chosen by content, with enough of a rare class that fails for the gate to test it."""
    boxes = preprocess_boxes(labels, report.detector)
    order = boxes.label_index[boxes.draw_sample(len(boxes))]
    failing = order[np.isin(labels.class_index[order], report.evaluation.gate.failing_classes)]
    drawn = np.union1d(order[:_SCREENING_BOXES], failing[:_FAILING_CLASS_BOXES])
    columns = "cxcywh_px", "image", "class_index", "rejected"
    return replace(labels, **{name: getattr(labels, name)[drawn] for name in columns})


def _allows_misses(gate: Gate, class_index: Ints, is_missed: Any) -> bool:
    counts = count_groups(class_index, np.flatnonzero(is_missed))
    return evaluate_gate(gate, *counts).passes


def _rank_remedy(row: Setting) -> tuple[bool, bool, float, int]:
    cost = row.pixels_per_image * (_FINER_LEVEL_COST if "strides" in row.changes else 1)
    return not row.ok, row.cut_share > MAX_CUT_FRACTION, cost, row.num_anchors


def _list_remedies(
    report: Report, labels: Labels, config: Config, options: Options
) -> Iterator[list[Fields]]:
    """For each kind of remedy that the detector allows, its settings by ascending cost."""
    detector, resize = report.detector, report.detector.resize
    max_factor = (
        _MAX_UPSCALE / preprocess_boxes(labels, detector).resize_factor if labels.sized else 2
    )
    if report.fit is None:
        yield [{}]  # new anchors alone
    if not resize.is_fixed and resize.mode != "none":
        step = (
            max(32, detector.strides[-1]) if resize.mode != "short-side" or resize.square_px else 32
        )
        sizes = (
            tuple(step * ceil(side * factor / step) for side in resize.imgsz)
            for factor in _SIZE_FACTORS
            if factor <= max(max_factor, 1)
        )
        yield [
            {"imgsz": h if w == h else (w, h)}
            for w, h in dict.fromkeys(sizes)
            if h > resize.imgsz[1] and w <= limits.INPUT_SIDE_PX
        ]
    if labels.sized and resize.mode != "none":
        side = min(compute_median(labels.image_wh_px.max(axis=1)), resize.tile_px or np.inf)
        tiles = (32 * ceil(side / factor / 32) for factor in _TILE_FACTORS)
        yield [{"tile": tile} for tile in dict.fromkeys(tiles) if 1 < side / tile <= max_factor]
    if (strides := detector.strides_with_finer_level) and not config.is_model:
        yield [{"strides": strides}]
    with suppress(AnchorfitError):  # The detector's number of anchors is fixed.
        count, level_count = detector.anchors.count, len(detector.strides)
        step = 1 if detector.anchors.can_distribute(1, detector) else level_count
        counts = dict.fromkeys(step * ceil(count * factor / step) for factor in (4 / 3, 2))
        replace(options, num_anchors=max(counts)).validate_for(detector)
        yield [] if detector.grid.fixed_masks else [{"num_anchors": n} for n in counts]
