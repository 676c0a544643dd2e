"""One pass from boxes to a decision: evaluate, optimise, evaluate, decide."""

from dataclasses import dataclass

from anchorfit.arrays import Row
from anchorfit.configs.config import Config, build_detector, find_size_errors
from anchorfit.detectors.boxes import Boxes
from anchorfit.detectors.presets import get_preset
from anchorfit.evaluation import Evaluation, evaluate_anchors
from anchorfit.evaluation.lints import find_anchor_errors
from anchorfit.findings import Findings
from anchorfit.labels import Labels
from anchorfit.optimize import SearchOptions, optimize_anchors
from anchorfit.optimize.constraints import compute_band_loss
from anchorfit.optimize.decision import Comparison, Decision, Gain, decide_verdict, measure_gain
from anchorfit.report import HeldOut


@dataclass(frozen=True)
class Assessment:
    """One set of anchors: its figures, and the errors that stop the trainer."""

    config: Config
    evaluation: Evaluation
    anchor_errors: Findings  # New anchors resolve these.
    setup_errors: Findings

    @property
    def passes(self) -> bool:
        return self.evaluation.gate.passes and not (self.anchor_errors or self.setup_errors)


@dataclass(frozen=True)
class FitOutcome:
    current: Assessment
    fitted: Assessment  # the current anchors again, if no search ran
    decision: Decision
    gain: Gain | None = None
    held_out: HeldOut | None = None
    history: Row = ()

    def select_result(self, *, force: bool = False) -> Assessment:
        return self.fitted if force or self.decision.adopts_fit else self.current


def assess_anchors(config: Config, labels: Labels, boxes: Boxes) -> Assessment:
    detector = build_detector(config)
    return Assessment(
        config,
        evaluate_anchors(boxes, detector),
        config.anchor_errors or tuple(find_anchor_errors(detector, config.anchors_key)),
        config.setup_errors + find_size_errors(detector) + labels.errors,
    )


def run_fit(
    config: Config,
    labels: Labels,
    boxes: Boxes,
    search: SearchOptions,
    *,
    val_boxes: Boxes | None = None,
    auto: bool = False,
) -> FitOutcome:
    current = assess_anchors(config, labels, boxes)
    baseline, detector = current.evaluation, current.evaluation.detector
    # With another number of levels than the preset's, its stock anchors are only extrapolated.
    has_anchors = config.anchors or len(detector.strides) == len(get_preset(detector.name).strides)
    is_requested_form = bool(has_anchors) and search.is_satisfied_by(detector)
    if auto and current.passes and is_requested_form:
        return FitOutcome(current, current, Decision("keep", "auto", adopts_fit=False))
    anchors, history = optimize_anchors(baseline, search)
    fitted = assess_anchors(config.with_anchors(anchors), labels, boxes)
    before, after, held_out = baseline.metrics, fitted.evaluation.metrics, None
    if val_boxes is not None:
        detectors = detector, fitted.evaluation.detector
        val_metrics = (evaluate_anchors(val_boxes, each).metrics for each in detectors)
        held_out = HeldOut("val", len(val_boxes), *val_metrics)
    gain = measure_gain(before, after, search.get_objective(detector))
    comparison = Comparison(
        current_passes=current.passes,
        fit_passes=fitted.passes,
        is_malformed=bool(current.anchor_errors),
        is_requested_form=is_requested_form,
        trainable_gain=after.trainable - before.trainable,
        gain_margin=gain.margin,
        band_loss=compute_band_loss(baseline, fitted.evaluation),
        val_loss=round(held_out.current.trainable - held_out.fitted.trainable, 9)
        if held_out
        else 0,
    )
    return FitOutcome(current, fitted, decide_verdict(comparison), gain, held_out, tuple(history))
