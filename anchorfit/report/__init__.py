"""The results of `fit`, `check`, `sweep`, `compare` and `explain`. Each module renders one form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from anchorfit.arrays import Fields, Ints, Pair, Row
from anchorfit.configs.config import Config
from anchorfit.detectors import Detector
from anchorfit.detectors.boxes import Boxes
from anchorfit.evaluation import BAND_NAMES, Evaluation, Metrics
from anchorfit.evaluation.diagnostics import BoxStatistics
from anchorfit.evaluation.matching import Matching
from anchorfit.findings import Finding, Findings, Step
from anchorfit.labels import Labels
from anchorfit.optimize.decision import VerdictCode
lazy from anchorfit.report.html import render_fragment

type Result = Report | Sweep | Explanation | SameAs


@dataclass(frozen=True)
class Verdict:
    code: VerdictCode
    message: str


@dataclass(frozen=True)
class Group:
    """A class, or a band of sizes. `missed` counts the boxes that will not train."""

    name: str
    boxes: int
    missed: int

    @property
    def recall(self) -> float:
        return 1 - self.missed / self.boxes


def list_groups(names: Sequence[str], counts: Ints) -> list[Group]:
    """The groups that have boxes, from (2, G) numbers of boxes and of misses."""
    return [Group(*row) for row in zip(names, *counts.tolist(), strict=False) if row[1]]


@dataclass(frozen=True)
class HeldOut:
    """The current and the fitted anchors on validation boxes."""

    origin: Literal["val"]
    boxes: int
    current: Metrics
    fitted: Metrics


@dataclass(frozen=True)
class Fit:
    """What `fit` adds to a report."""

    before: Report  # on the current anchors
    fitted: Metrics  # the search's result, adopted or not
    adopted: bool  # If false, the report is on the current anchors.
    held_out: HeldOut | None
    history: Row  # the search's objective after each generation

    @property
    def current(self) -> Metrics:
        return self.before.metrics

    @property
    def current_ok(self) -> bool:
        return self.before.ok


@dataclass(frozen=True)
class Setting:
    """What `fit` gives with other options: a row of a sweep, or a remedy for a FAIL."""

    changes: Fields  # the options that differ
    detector: Detector
    metrics: Metrics
    classes: list[Group]
    pixels_per_image: float  # over all of an image's tiles
    resize_factor: float | None
    sub_cell_share: float
    cut_share: float
    ok: bool
    failure: str  # why it is not `ok`
    buildable: bool  # false if the detector's levels cannot have this many anchors
    is_estimate: bool = False  # from a short fit on a sample

    @property
    def num_anchors(self) -> int:
        return self.detector.anchors.count

    @property
    def tile(self) -> int | None:
        return self.detector.resize.tile_px


@dataclass(frozen=True, repr=False)
class Report:
    """One set of anchors, evaluated on one data set."""

    evaluation: Evaluation
    config: Config
    labels: Labels
    statistics: BoxStatistics
    ok: bool  # Whether these anchors pass the gate.
    verdict: Verdict
    findings: Findings
    matching: Matching | None = None
    fit: Fit | None = None
    outputs: str = ""  # what each output of a fit holds
    remedies: Sequence[Setting] = ()
    next: Sequence[Step] = ()

    @property
    def detector(self) -> Detector:
        return self.evaluation.detector

    @property
    def boxes(self) -> Boxes:
        return self.evaluation.boxes

    @property
    def metrics(self) -> Metrics:
        return self.evaluation.metrics

    @property
    def anchors(self) -> list[list[Pair]]:
        """A list of (w, h) in input pixels for each stride."""
        return [level.wh_px for level in self.evaluation.levels]

    @property
    def classes(self) -> list[Group]:
        return list_groups(self.labels.class_names, self.evaluation.class_counts)

    @property
    def size_bands(self) -> list[Group]:
        return list_groups(BAND_NAMES, self.evaluation.band_counts)

    @property
    def remedy(self) -> Setting | None:
        """The cheapest remedy that a full fit has verified."""
        return next((row for row in self.remedies if row.ok and not row.is_estimate), None)

    def __repr__(self) -> str:
        return (
            f"<Report {self.verdict.code}: {self.detector.name} on {len(self.boxes):,} boxes, "
            f"{self.metrics.trainable:.2%} trainable>"
        )

    def _repr_html_(self) -> str:
        return render_fragment(self)


@dataclass(frozen=True, repr=False)
class Sweep:
    labels: Labels
    rows: list[Setting]
    recommended: int  # index into the rows
    advice: str
    findings: Findings
    next: Sequence[Step]

    @property
    def ok(self) -> bool:
        return self.rows[self.recommended].ok

    @property
    def verdict(self) -> Verdict:
        return Verdict("pass" if self.ok else "fail", self.advice)

    def __repr__(self) -> str:
        return f"<Sweep of {len(self.rows)} settings: {self.advice}>"

    def _repr_html_(self) -> str:
        return render_fragment(self)


class SameAs(tuple[Finding, ...]):
    """The findings of a comparison of two sets of anchors."""

    ok: bool
    differences: Findings  # those that concern the second set


@dataclass(frozen=True)
class AnchorMatch:
    """One anchor against one box."""

    stride: int
    wh: Pair
    centre: Pair
    iou: float
    label: Literal["positive", "ignored", "negative"]
    forced: bool
    offsets: Row


class Explanation(list[AnchorMatch]):
    """Every anchor shape against one box."""
