"""`fit`, `check` and `compare`: load, run, and build the report."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike

from anchorfit.api.inputs import (
    ConfigLike,
    LabelsLike,
    Options,
    PathLike,
    SizeLike,
    load_config,
    load_labels,
    load_val_labels,
    sample_image_sizes,
)
from anchorfit.api.next_steps import list_next_steps
from anchorfit.api.output import render_outputs, validate_outputs
from anchorfit.api.pipeline import Assessment, assess_anchors, run_fit
from anchorfit.arrays import Integers
from anchorfit.configs.config import Config, build_detector
from anchorfit.detectors import Detector, Objective, ResizeMode
from anchorfit.detectors.boxes import preprocess_boxes
from anchorfit.errors import OptionError
from anchorfit.evaluation import diagnostics
from anchorfit.evaluation.lints import find_anchor_warnings
from anchorfit.evaluation.matching import Matching, compute_matching
from anchorfit.findings import Finding
from anchorfit.io.writing import FileContents, write_files
from anchorfit.labels import BoxFormat, Labels, RowKind
from anchorfit.optimize import DEFAULT_GENERATIONS
from anchorfit.report import Fit, Report, SameAs, Verdict
from anchorfit.report.verdict import describe_check, describe_fit, describe_outputs
lazy from anchorfit.api.exporting import load_writable_model, prepare_model_edits
lazy from anchorfit.api.sweeping import search_remedies
lazy from anchorfit.deployment import compare_anchors
lazy from anchorfit.optimize.ceiling import compute_fitness_ceiling

_FIT_MATCHING_COST = 8192  # typical boxes: enough to estimate the collisions

type Prepared[Result] = tuple[Result, FileContents]  # and the files to write, in order


def fit(
    labels: LabelsLike,
    *,
    model: ConfigLike | None = None,
    output: PathLike | None = None,
    write: bool = False,
    force: bool = False,
    auto: bool = False,
    num_anchors: int | None = None,
    generations: int = DEFAULT_GENERATIONS,
    seed: int = 0,
    objective: Objective | None = None,
    stride_floor: bool = False,
    whole_pixels: bool = False,
    val: LabelsLike | None = None,
    ceiling: bool = False,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    imgsz: SizeLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
    min_recall: float | None = None,
    min_class_recall: float | None = None,
    tile: int | None = None,
    overlap: float | None = None,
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
) -> Report:
    """Fit anchors to labels. The result is a report on the anchors of the verdict, with `.fit`.

    The current anchors are `model`'s, or else the detector's stock ones. The keywords are the
    command line's options, and from `image_wh` on they describe labels given as an array.
    """
    report, files = prepare_fit(Options.from_arguments(locals()))
    write_files(files)
    return report


def check(
    config: ConfigLike,
    labels: LabelsLike | None = None,
    *,
    same_as: ConfigLike | None = None,
    nms_iou: float = 0.5,
    ceiling: bool = False,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    imgsz: SizeLike | None = None,
    resize: ResizeMode | None = None,
    strides: Integers | None = None,
    anchor_t: float | None = None,
    min_recall: float | None = None,
    min_class_recall: float | None = None,
    tile: int | None = None,
    overlap: float | None = None,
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
) -> Report:
    """Score anchors on labels, by default those that the config names. `.ok` is the gate."""
    return prepare_check(Options.from_arguments(locals()))[0]


def compare(
    first: ConfigLike,
    second: ConfigLike,
    *,
    detector: str | None = None,
    framework: str | None = None,
    hyp: PathLike | None = None,
    strides: Integers | None = None,
) -> SameAs:
    """Whether two sources hold the same anchors: a tuple of findings, with `.ok`.

    The second may also be a deployed decoder's source, config or ONNX graph.
    """
    options = Options.from_arguments(locals() | {"model": first, "same_as": second})
    return run_comparison(options)


def prepare_fit(options: Options, stdout_file: Path | None = None) -> Prepared[Report]:
    """`stdout_file` is the file to which the config is being redirected, if any."""
    validate_outputs(options)
    model_file = options.model_file
    if options.write:
        if model_file is None:
            raise OptionError("--write needs --model FILE, the file to write into.")
        load_writable_model(model_file, options)
    config = load_config(options, allows_new_levels=True)
    options.validate_for(detector := build_detector(config))
    _validate_for_detector(detector, options)
    labels, config = load_labels(config, options)
    boxes, val_boxes = preprocess_boxes(labels, detector := build_detector(config)), None
    findings: list[Finding] = []
    if options.val is not None:
        val_labels = load_val_labels(config, options)
        val_boxes = preprocess_boxes(val_labels, detector)
        findings += diagnostics.find_validation_leak(boxes, labels, val_boxes, val_labels)
    auto = options.auto and not options.force
    outcome = run_fit(config, labels, boxes, options, val_boxes=val_boxes, auto=auto)
    result, edits = outcome.select_result(force=options.force), {}
    if model_file and options.write and (outcome.decision.code == "use-fitted" or options.force):
        edits = prepare_model_edits(result.config, model_file, options)[0]
    if result is not outcome.current:
        for error in outcome.current.anchor_errors:
            findings.append(
                Finding("info", f"current-{error.code}", f"Before the fit: {error.message}")
            )
    statistics = diagnostics.compute_box_statistics(
        labels, boxes, detector, sample_image_sizes(labels)
    )
    before = _build_report(outcome.current, labels, statistics, Options())
    candidate = outcome.fitted.evaluation.metrics
    fit = Fit(before, candidate, result is not outcome.current, outcome.held_out, outcome.history)
    verdict = describe_fit(outcome.decision, outcome.gain, fit, options.get_objective(detector))
    # Only where boxes displace each other does full matching show a loss that the gate does not.
    matching = (
        compute_matching(boxes, result.evaluation.detector, max_cost=_FIT_MATCHING_COST)
        if detector.grid.one_box_per_anchor
        else None
    )
    report = _build_report(result, labels, statistics, options, matching, verdict, findings)
    written = model_file if options.write else None
    outputs = describe_outputs(report.ok, fit.adopted, options.output, written, bool(edits))
    report = _add_remedies(replace(report, fit=fit, outputs=outputs), config, options)
    steps = list_next_steps(report, options, options.output or stdout_file, was_written=bool(edits))
    report = replace(report, next=steps)
    return report, render_outputs(report, options) | edits


def prepare_check(options: Options) -> Prepared[Report]:
    validate_outputs(options)
    config = load_config(options)
    _validate_for_detector(build_detector(config), options)
    same_as = run_comparison(options, config) if options.same_as is not None else None
    labels, config = load_labels(config, options)
    boxes = preprocess_boxes(labels, detector := build_detector(config))
    assessment, findings = assess_anchors(config, labels, boxes), list[Finding]()
    if same_as and same_as.ok:
        findings += same_as.differences
    elif same_as:
        assessment = replace(assessment, setup_errors=assessment.setup_errors + same_as.differences)
    statistics = diagnostics.compute_box_statistics(
        labels, boxes, detector, sample_image_sizes(labels)
    )
    matching = compute_matching(boxes, detector, nms_iou=options.nms_iou)
    report = _build_report(assessment, labels, statistics, options, matching, None, findings)
    report = _add_remedies(report, config, options)
    report = replace(report, next=list_next_steps(report, options))
    return report, render_outputs(report, options)


def run_comparison(options: Options, config: Config | None = None) -> SameAs:
    config = config or load_config(options)
    other = Options(model=options.same_as, strides=options.strides, framework=options.framework)
    is_same, differences = compare_anchors(config, other.model_file, lambda: load_config(other))
    result = SameAs([*config.findings, *differences])
    result.differences = tuple(differences)
    result.ok = is_same and not (config.anchor_errors or config.setup_errors)
    return result


def _validate_for_detector(detector: Detector, options: Options) -> None:
    if options.ceiling and "anchor_t" not in detector.matcher.settings:
        raise OptionError(
            f"--ceiling bounds YOLO's fitness, which {detector.name} does not use. Leave it out."
        )
    count = options.num_anchors
    if count and not detector.anchors.can_distribute(count, detector):
        raise OptionError(
            f"-n {count} does not divide among {detector.name}'s levels. Use a multiple of "
            f"{len(detector.strides)}, or --detector yolov2 for any count on one level."
        )


def _build_report(
    assessment: Assessment,
    labels: Labels,
    statistics: diagnostics.BoxStatistics,
    options: Options,
    matching: Matching | None = None,
    verdict: Verdict | None = None,
    more_findings: list[Finding] | None = None,
) -> Report:
    config, evaluation = assessment.config, assessment.evaluation
    boxes, detector = evaluation.boxes, evaluation.detector
    if options.ceiling:
        count, anchor_t = len(detector.shapes.level), detector.matcher.anchor_t
        ceiling = compute_fitness_ceiling(boxes.wh_px, count, anchor_t=anchor_t)
        evaluation = replace(
            evaluation, metrics=replace(evaluation.metrics, fitness_ceiling=ceiling)
        )
    findings = [
        *assessment.setup_errors,
        *assessment.anchor_errors,
        *config.setup_warnings,
        *config.anchor_warnings,
        *(() if assessment.anchor_errors else find_anchor_warnings(evaluation, config.anchors_key)),
        *diagnostics.explain_gate(evaluation, labels),
        *diagnostics.explain_box_filter(evaluation),
        *diagnostics.explain_box_sizes(statistics, boxes, detector),
        *labels.findings,
        *(diagnostics.explain_matching(matching, evaluation) if matching else ()),
        *(more_findings or ()),
    ]
    verdict = verdict or describe_check(evaluation, ok=assessment.passes)
    return Report(
        evaluation,
        config,
        labels,
        statistics,
        assessment.passes,
        verdict,
        tuple(findings),
        matching,
    )


def _add_remedies(report: Report, config: Config, options: Options) -> Report:
    if report.verdict.code == "fail":
        with suppress(OptionError):  # No fit exists for a framework whose masks skip an anchor.
            return replace(report, remedies=search_remedies(report, config, options))
    return report
