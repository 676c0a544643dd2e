"""The verdict as a sentence, with the figure behind it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anchorfit.arrays import Fields
from anchorfit.detectors import Objective
from anchorfit.evaluation import CAUSES, Evaluation
from anchorfit.findings import Finding, format_truncated_list
from anchorfit.labels import Labels
from anchorfit.optimize.constraints import MAX_BAND_LOSS
from anchorfit.optimize.decision import MAX_VAL_LOSS, Decision, Gain
from anchorfit.report import Fit, Setting, Verdict


def describe_check(evaluation: Evaluation, *, ok: bool) -> Verdict:
    figure = _describe_trainable(evaluation.metrics.trainable, evaluation)
    if ok:
        return Verdict("pass", f"PASS: {figure}.")
    return Verdict(
        "fail", f"FAIL: {_describe_cause(figure, evaluation.metrics.trainable, evaluation)}."
    )


def describe_fit(decision: Decision, gain: Gain | None, fit: Fit, objective: Objective) -> Verdict:
    baseline, reason = fit.before.evaluation, decision.reason
    before, after = fit.current.trainable, fit.fitted.trainable
    current, fitted = (_describe_trainable(value, baseline) for value in (before, after))
    change = f"{gain.name} from {gain.before:.3f} to {gain.after:.3f}" if gain else ""
    is_measured = objective == "training" and baseline.detector.was_trained
    claim = ", and such fits train better" if is_measured else ""
    explanations = {
        "auto": "they pass, so --auto skips the search",
        "gate": "the fit fails the gate",
        "gain": f"a fit gains too little ({change})",
        "band-loss": f"the fit loses {MAX_BAND_LOSS * 100:g} points or more in a size band",
        "val-loss": f"the fit loses {MAX_VAL_LOSS * 100:g} points or more on --val",
    }
    if decision.code == "keep":
        message = f"KEEP the current anchors: {current}, and {explanations[reason]}"
    elif decision.code == "use-fitted":
        why = {
            "gate": f"{fitted}; the current ones fail the gate, at {before:.2%}",
            "malformed": f"{fitted}; the current ones are malformed",
            "requested": f"{fitted}; the current ones lack the count, levels or form asked for",
            "gain": f"they raise {change}{claim}",
        }
        message = f"USE the fitted anchors: {why[reason]}"
    elif reason == "gate":
        best, figure = (after, fitted) if decision.adopts_fit else (before, current)
        message = f"FAIL: with the best anchors found, {_describe_cause(figure, best, baseline)}"
    else:
        message = f"FAIL: the current anchors fail or are not as asked, and {explanations[reason]}"
    return Verdict(decision.code, f"{message}.")


def describe_outputs(
    ok: bool, is_fitted: bool, config_file: Path | None, model_file: Path | None, was_written: bool
) -> str:
    sentence = (
        f"{config_file or 'The config'} holds the {'fitted' if is_fitted else 'current'} anchors"
    )
    if not ok:
        sentence += ", which fail"
    if model_file:
        sentence += f"; {model_file} {'now holds them too' if was_written else 'is unchanged'}"
    return f"{sentence}."


def describe_sweep(row: Setting) -> str:
    setting = format_options(row.changes)
    if not row.buildable:
        level_count = len(row.detector.strides)
        return f"No count here divides among the {level_count} levels; the best is {setting}."
    if not row.ok:
        return f"No setting here passes the gate; {setting} is the closest."
    return (
        f"Recommended: {setting}, the cheapest setting that covers the boxes about as well as any "
        f"({row.metrics.trainable:.2%} will train)."
    )


def describe_failure(evaluation: Evaluation, labels: Labels, errors: Sequence[Finding]) -> str:
    """Why a setting fails, in a few words."""
    if not evaluation.gate.passes_recall:
        return f"boxes {CAUSES[np.bincount(evaluation.misses.cause).argmax()]}"
    if classes := [labels.class_names[index] for index in evaluation.gate.failing_classes]:
        return f"class {format_truncated_list(classes, 2)}"
    return f"error {errors[0].code}"


def format_options(options: Fields) -> str:
    """Options by name as shell-quoted flags."""
    words = []
    for name, value in options.items():
        words.append({"output": "-o", "num_anchors": "-n"}.get(name, f"--{name.replace('_', '-')}"))
        if isinstance(value, tuple):
            words.append(("," if name == "strides" else "x").join(map(str, value)))
        elif value is not True:
            words.append(str(value))
    return shlex.join(words)


def _describe_trainable(fraction: float, evaluation: Evaluation) -> str:
    suffix = " the region proposal network (RPN)" if evaluation.detector.two_stage else ""
    return f"{fraction:.2%} of the boxes will train{suffix}"


def _describe_cause(figure: str, fraction: float, evaluation: Evaluation) -> str:
    min_recall = evaluation.detector.gate.min_recall
    if fraction <= min_recall and fraction < 1:
        return f"{figure}, and the gate needs over {min_recall * 100:g}%"
    return f"{figure}, but see the errors below"
