"""What a search is asked for, and which optimiser serves each kind of anchor generator."""

from dataclasses import dataclass

import numpy as np

from anchorfit import limits
from anchorfit.detectors import Detector, Objective
from anchorfit.detectors.anchors import (
    AnchorGenerator,
    FreeAnchors,
    ProductAnchors,
    ScaledAnchors,
    adapt_to_strides,
)
from anchorfit.detectors.presets import get_preset
from anchorfit.errors import OptionError
from anchorfit.evaluation import Evaluation
lazy from anchorfit.optimize.free_search import search_free_anchors
lazy from anchorfit.optimize.grid_search import search_scaled_anchors
lazy from anchorfit.optimize.training import build_finest_space, compute_level_floors

DEFAULT_GENERATIONS = 6

type SearchResult = tuple[AnchorGenerator, list[float]]  # and the objective after each generation


@dataclass(frozen=True)
class SearchOptions:
    num_anchors: int | None = None  # in all for free shapes, per cell for the other forms
    generations: int = DEFAULT_GENERATIONS
    seed: int = 0
    objective: Objective | None = None
    stride_floor: bool = False
    whole_pixels: bool = False

    def get_objective(self, detector: Detector) -> Objective:
        return self.objective or detector.objectives[0]

    def is_satisfied_by(self, detector: Detector) -> bool:
        """Whether a detector's anchors already have the count and the form that are asked for."""
        return (
            self.num_anchors in (None, detector.anchors.count)
            and (not self.stride_floor or detector.anchors.meets_stride_floor(detector))
            and not (self.whole_pixels and (detector.shapes.wh_px % 1).any())
        )

    def validate_for(self, detector: Detector) -> None:
        name, count = detector.name, self.num_anchors
        if not detector.objectives:
            problem = f"{name} has no anchors to fit. `anchorfit check {name} LABELS` scores it"
        elif self.get_objective(detector) not in detector.objectives:
            objectives = " or ".join(detector.objectives)
            problem = f"objective is {self.objective!r}, but for {name} it must be {objectives}"
        elif not 0 <= self.generations <= limits.GENERATIONS:
            problem = f"generations must be from 0 to the limit of {limits.GENERATIONS:,}"
        elif self.seed < 0:
            problem = "seed must not be negative"
        elif self.whole_pixels and not isinstance(detector.anchors, FreeAnchors):
            problem = f"--whole-pixels is for YOLO's anchors, and not for {name}. Leave it out"
        elif detector.grid.single_square and count not in (None, 1):
            problem = f"{name} has one anchor per cell. Leave out -n"
        elif count is not None and not (
            1 <= count <= limits.ANCHORS
            and sum(detector.anchors.distribute_count(count)) <= limits.ANCHORS
        ):
            problem = f"-n is {count}, but must give from 1 to the limit of {limits.ANCHORS} shapes"
        else:
            return
        raise OptionError(f"{problem}.")


def optimize_anchors(baseline: Evaluation, options: SearchOptions) -> SearchResult:
    """Search from the stock anchors, not the current ones, so that a second fit is the same."""
    detector, current = baseline.detector, baseline.detector.anchors
    template = adapt_to_strides(get_preset(detector.name, detector.framework), detector.strides)
    per_cell = current.per_cell
    if options.num_anchors not in (None, current.count):
        per_cell = current.distribute_count(options.num_anchors)
    elif detector.grid.equal_counts:
        per_cell = [max(per_cell)] * len(per_cell)
    if per_cell != template.per_cell:
        template = template.with_counts(per_cell)
    is_shape = options.get_objective(detector) == "shape"
    if isinstance(template, FreeAnchors):
        floors_px = np.where(options.stride_floor, detector.strides, 1)
        if options.generations and not is_shape:
            floors_px = floors_px.clip(compute_level_floors(baseline))
        return search_free_anchors(baseline, template, floors_px.tolist(), options)
    assert isinstance(template, ScaledAnchors)
    if is_shape or not isinstance(template, ProductAnchors):
        space = template.build_search_space(detector, stride_floor=options.stride_floor)
    else:
        space = build_finest_space(baseline, template, options.seed)
    return search_scaled_anchors(baseline, template, space, options, maximizes_coverage=is_shape)
