"""Results as plain data for JSON. docs/config.md lists the keys."""

import math
from dataclasses import asdict
from typing import Any

import numpy as np

from anchorfit.arrays import Fields
from anchorfit.detectors import Detector
from anchorfit.evaluation import CAUSES
from anchorfit.findings import Finding
from anchorfit.labels import Labels
from anchorfit.report import Explanation, Group, Report, Result, Setting, Sweep


def render_json(result: Result) -> Fields:
    match result:
        case Report():
            fields = _list_report_fields(result)
        case Sweep():
            fields = {"ok": result.ok, **vars(result), "labels": _describe_labels(result.labels)}
        case Explanation():
            fields = {"ok": True, "matches": result}
        case _:
            fields = {"ok": result.ok, "findings": result}
    return {key: _to_builtins(value) for key, value in fields.items()}


def _list_report_fields(report: Report) -> Fields:
    levels, statistics = report.evaluation.levels, report.statistics
    cause_counts = np.bincount(report.evaluation.misses.cause, minlength=len(CAUSES)).tolist()
    fields = {
        "ok": report.ok,
        "verdict": report.verdict.code,
        "advice": report.verdict.message,
        "next": report.next,
        **_describe_detector(report.detector),
        "labels": _describe_labels(report.labels)
        | {
            "boxes": len(report.boxes),
            "median_wh": [round(side, 4) for side in statistics.median_wh_px],
            "median_image_wh": statistics.median_image_wh_px,
            "resize_factor": statistics.resize_factor,
            "under_3_px": statistics.tiny_count,
        },
        **report.detector.anchors.to_mapping(),
        "anchors": report.anchors,
        "boxes_per_stride": [level.boxes for level in levels],
        "learns_per_stride": [level.matched_fraction for level in levels],
        "too_small_per_stride": [level.undersized_fraction for level in levels],
        "metrics": report.metrics,
        "classes": report.classes,
        "size_bands": report.size_bands,
        "unmatched": dict(zip(map(str, CAUSES), cause_counts, strict=True)),
        "matching": report.matching,
        "remedies": report.remedies,
        "findings": report.findings,
    }
    if fit := report.fit:
        fields |= {name: value for name, value in vars(fit).items() if name != "before"}
        fields |= {
            "current": fit.current,
            "current_ok": fit.current_ok,
            "current_classes": fit.before.classes,
            "current_size_bands": fit.before.size_bands,
        }
    return fields


def _describe_detector(detector: Detector) -> Fields:
    return {
        "detector": detector.name,
        "framework": detector.framework,
        "imgsz": detector.resize.imgsz,
        "resize": detector.resize.mode,
        "tile": detector.resize.tile_px,
        "strides": detector.strides,
    }


def _describe_labels(labels: Labels) -> Fields:
    return {
        "format": labels.format,
        "images": len(labels.files),
        "boxes": len(labels),
        "read_from": labels.read_from,
        "split": labels.split,
        "unlabelled_images": labels.unlabelled,
        "skipped": labels.skipped,
        "skipped_by_reason": [
            {"code": reason.code, "count": reason.count, "places": reason.locations}
            for reason in labels.skip_reasons
        ],
    }


def _to_builtins(value: Any) -> Any:
    """Lists for tuples, null for what JSON cannot hold, and integral floats without a point."""
    match value:
        case dict():
            return {key: _to_builtins(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_to_builtins, value))
        case float():
            return (
                None
                if not math.isfinite(value)
                else int(value)
                if value.is_integer()
                else float(value)
            )
        case str() | int() | None:
            return value
        case Finding():
            return {"severity": value.severity, "code": value.code, "message": value.message}
        case Group():
            return _to_builtins(vars(value) | {"recall": value.recall})
        case Setting():
            detector = _describe_detector(value.detector)
            return _to_builtins(vars(value) | detector | {"num_anchors": value.num_anchors})
    return _to_builtins(asdict(value))
