"""The one decision of `fit`. The verdict, the exit status and every output follow from it."""

from dataclasses import dataclass
from typing import Literal

from anchorfit.detectors import Objective
from anchorfit.evaluation import Metrics
from anchorfit.optimize.constraints import MAX_BAND_LOSS

MAX_VAL_LOSS = 0.02
MIN_RECALL_GAIN = 0.01  # New anchors invalidate a pretrained head's offsets, so less is no gain.
# These separate the sets on which a fit trained better from those on which it did not.
_MIN_LEVEL_USE_GAIN, _MIN_IOU_GAIN, _MIN_FITNESS_GAIN, _GOOD_FITNESS = 0.15, 0.05, 0.1, 0.6

type VerdictCode = Literal["pass", "fail", "keep", "use-fitted"]
type Reason = Literal["gate", "malformed", "requested", "gain", "band-loss", "val-loss", "auto"]


@dataclass(frozen=True)
class Gain:
    """The figure by which a fit is expected to be better than anchors that pass."""

    name: str
    before: float
    after: float
    minimum: float

    @property
    def margin(self) -> float:
        return round(self.after - self.before - self.minimum, 9)


@dataclass(frozen=True)
class Comparison:
    """All that the decision depends on."""

    current_passes: bool
    fit_passes: bool
    is_malformed: bool = False  # the current anchors
    is_requested_form: bool = True  # They have the count, levels and form that were asked for.
    trainable_gain: float = 0
    gain_margin: float = 0  # `Gain.margin`
    band_loss: float = 0
    val_loss: float = 0


@dataclass(frozen=True)
class Decision:
    code: VerdictCode
    reason: Reason
    adopts_fit: bool


def decide_verdict(comparison: Comparison) -> Decision:
    c = comparison
    is_current_usable = c.is_requested_form and not c.is_malformed
    if not c.fit_passes and not (c.current_passes and c.is_requested_form):
        return Decision("fail", "gate", not is_current_usable or c.trainable_gain > 0)
    fallback: VerdictCode = "keep" if c.current_passes else "fail"
    if not c.fit_passes:
        return Decision(fallback, "gate", adopts_fit=False)
    if c.val_loss >= MAX_VAL_LOSS and not c.is_malformed:
        return Decision(fallback, "val-loss", adopts_fit=False)
    if not is_current_usable:
        return Decision("use-fitted", "malformed" if c.is_malformed else "requested", True)
    if c.band_loss >= MAX_BAND_LOSS:
        return Decision(fallback, "band-loss", adopts_fit=False)
    if not c.current_passes:
        return Decision("use-fitted", "gate", adopts_fit=True)
    return Decision("use-fitted" if c.gain_margin >= 0 else "keep", "gain", c.gain_margin >= 0)


def measure_gain(before: Metrics, after: Metrics, objective: Objective) -> Gain:
    """Of the figures that apply to the objective and the detector, the one that gains most."""
    if objective == "shape":
        figures = {
            "recall": ("recall", MIN_RECALL_GAIN),
            "augmented_recall": ("recall under scale augmentation", MIN_RECALL_GAIN),
        }
    elif after.level_use is not None:
        figures = {"level_use": ("level utilisation", _MIN_LEVEL_USE_GAIN)}
        if (before.fitness or 0) < _GOOD_FITNESS:
            figures["fitness"] = ("fitness", _MIN_FITNESS_GAIN)
    else:
        figures = {"mean_iou": ("mean best IoU", _MIN_IOU_GAIN)}
    gains = [
        Gain(name, getattr(before, key), getattr(after, key), minimum)
        for key, (name, minimum) in figures.items()
        if getattr(after, key) is not None
    ]
    return max(gains, key=lambda gain: gain.margin)
