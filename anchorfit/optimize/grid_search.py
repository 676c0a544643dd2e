"""Fit sizes and aspect ratios by coordinate search, on a sample of boxes at their positions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints
from anchorfit.detectors.anchors import AnchorGenerator, SearchSpace
from anchorfit.detectors.box_ops import compute_offset_iou, take_rows
from anchorfit.detectors.grid import build_box_grid
from anchorfit.detectors.grid_matchers import IouMatcher
from anchorfit.evaluation import BAND_NAMES, Evaluation, score_boxes
from anchorfit.io import parallel
from anchorfit.optimize.constraints import Constraints
lazy from anchorfit.optimize import SearchOptions

_SAMPLE_SIZE, _ATSS_SAMPLE_SIZE = 16_384, 4096
_RECALL_WEIGHT = 4  # A box without an unforced match costs more than a lower IoU does.
# The cost of exceeding the misses allowed in a group, per fraction of that group.
_GATE_PENALTY, _BAND_PENALTY, _CLASS_PENALTY = 8, 20, 0.2
_DISTANCE_COST = 0.01  # per natural logarithm of a parameter's change
_CELLS_PER_CHUNK = 2**17  # of a table of shapes by boxes, so that it stays in the cache


def search_scaled_anchors(
    baseline: Evaluation,
    template: AnchorGenerator,
    space: SearchSpace,
    options: SearchOptions,
    *,
    maximizes_coverage: bool,
) -> tuple[AnchorGenerator, list[float]]:
    """Return the anchors, and the objective after each generation.

    The objective is weighted recall plus mean IoU or, without `maximizes_coverage`, closeness to
    `space.start`. Either is less the penalties of the constraints.
    """
    rng, scorer = (
        np.random.default_rng(options.seed),
        _Scorer(baseline, template, options, maximizes_coverage),
    )
    best_values, best_score, visited = space.start, -np.inf, set[bytes]()

    def round_values(values: Floats) -> Floats:
        """Three significant figures are all that is written, so they are all that is scored."""
        unit = 10 ** (2 - np.floor(np.log10(values)))
        return (np.rint(values * unit) / unit).clip(space.low, space.high).round(6)

    def try_candidates(candidates: Floats) -> None:
        nonlocal best_values, best_score
        rounded = round_values(candidates)
        new = [values for values in rounded if values.tobytes() not in visited]
        visited.update(values.tobytes() for values in new)
        valid = [(v, anchors) for v in new if (anchors := space.build_anchors(v.tolist()))]
        if not valid:
            return
        scores = scorer.score_candidates([anchors for _, anchors in valid])
        if not maximizes_coverage:
            distances = np.abs(np.log([values for values, _ in valid] / start)).sum(axis=1)
            scores -= _DISTANCE_COST * distances
        if scores.max() > best_score + 1e-6:
            best_score, (best_values, anchors) = float(scores.max()), valid[scores.argmax()]
            scorer.set_anchors(anchors)

    start = round_values(space.start)
    try_candidates(start[None])
    if not maximizes_coverage and best_score == 0:  # The start satisfies every constraint.
        return scorer.detector.anchors, []
    # First scale all sizes and spread all ratios together: no single parameter makes that move.
    for scale in (1, 1.4, 0.7, 0.5, 0.35, 0.25, 0.18, 0.12):
        for power in (1, 1.5, 2.5):
            try_candidates(np.where(space.is_size, space.start * scale, space.start**power)[None])
    history, generations = [best_score], options.generations
    for generation in parallel.show_progress(range(generations), "Searching"):
        for progress in (generation, generation + 0.5):
            sigma = 0.9 * 0.05 ** (progress / generations)  # from 0.9 down to a few percent
            for index in np.flatnonzero(space.low < space.high):
                factors = np.exp(sigma * rng.standard_normal(3))
                values = best_values[index] * np.concatenate([factors, 1 / factors])
                if not space.is_size[index]:  # A ratio that matches no box has no slope to follow.
                    width, height = scorer.boxes.wh_px[rng.integers(len(scorer.boxes))]
                    values = np.append(values, height / width)
                try_candidates(
                    np.where(np.arange(len(best_values)) == index, np.c_[values], best_values)
                )
        history.append(best_score)
    return scorer.detector.anchors, history


class _Scorer:
    """Scores candidates against the best so far, computing only the shapes that differ."""

    def __init__(
        self,
        baseline: Evaluation,
        template: AnchorGenerator,
        options: SearchOptions,
        maximizes_coverage: bool,
    ) -> None:
        self.detector = detector = replace(baseline.detector, anchors=template)
        self.coverage_weight = float(maximizes_coverage)
        sample_size = (
            _SAMPLE_SIZE if isinstance(detector.matcher, IouMatcher) else _ATSS_SAMPLE_SIZE
        )
        sample = baseline.boxes.draw_sample(sample_size, options.seed)
        keep_bands = options.is_satisfied_by(baseline.detector)
        self.constraints = Constraints(
            baseline, sample, np.arange(len(sample)), keep_bands=keep_bands
        )
        self.penalties = np.full(self.constraints.group_count, _CLASS_PENALTY)
        self.penalties[: 1 + len(BAND_NAMES)] = _GATE_PENALTY, *[_BAND_PENALTY] * len(BAND_NAMES)
        if not (maximizes_coverage or baseline.gate.passes_recall):
            self.penalties[0] = 0  # The anchors that trained best are not distorted just to pass.
        self.penalties /= self.constraints.sizes.clip(1)
        self.boxes = boxes = baseline.boxes[sample]
        self.area, self.level = boxes.area_px, detector.shapes.level
        self.distance_px = build_box_grid(detector, boxes).compute_distances(boxes)
        self.wh_px = np.zeros((len(self.level), 2), dtype=np.float32)
        self.ious = np.zeros((len(self.level), len(boxes)), dtype=np.float32)

    def set_anchors(self, anchors: AnchorGenerator) -> None:
        self.detector = replace(self.detector, anchors=anchors)
        wh_px = anchors.compute_sizes(self.detector).astype(np.float32)
        for shape in np.flatnonzero((wh_px != self.wh_px).any(axis=1)):
            distance_px = self.distance_px[self.level[shape]]
            self.ious[shape] = compute_offset_iou(wh_px[shape], self.boxes.wh_px, distance_px)
        self.wh_px = wh_px

    def score_candidates(self, candidates: Sequence[AnchorGenerator]) -> Floats:
        if not isinstance(matcher := self.detector.matcher, IouMatcher):  # There is no closed form.
            scores = (
                score_boxes(self.boxes, replace(self.detector, anchors=a)) for a in candidates
            )
            return self._apply_penalties(
                np.array([self._sum_terms(s.similarity, s.matched, s.learnable) for s in scores])
            )
        wh_px = np.array([a.compute_sizes(self.detector) for a in candidates], dtype=np.float32)
        is_changed = (wh_px != self.wh_px).any(axis=(0, 2))
        other_iou = self.ious[~is_changed].max(axis=0, initial=0)
        # IoU is at most the smaller area over the larger, which excludes most boxes at once.
        areas = wh_px[:, is_changed].prod(axis=-1)
        is_affected = other_iou * self.area < areas.max(initial=0)
        is_affected &= other_iou * areas.min(initial=1e30) < self.area
        affected, unaffected = np.flatnonzero(is_affected), np.flatnonzero(~is_affected)
        box_wh_px = take_rows(self.boxes.wh_px, affected)
        iou = np.tile(other_iou[affected], (len(candidates), 1))
        for level in set(self.level[is_changed].tolist()):
            trials = wh_px[:, is_changed & (self.level == level)]
            distance_px = self.distance_px[level].take(affected, axis=1)
            chunk_size = _CELLS_PER_CHUNK // trials[..., 0].size + 1
            for chunk in (slice(i, i + chunk_size) for i in range(0, len(affected), chunk_size)):
                best = compute_offset_iou(trials, box_wh_px[chunk], distance_px[:, chunk]).max(
                    axis=1
                )
                np.maximum(iou[:, chunk], best, out=iou[:, chunk])
        unchanged = other_iou[unaffected]
        sums = np.array(
            [self._sum_terms(row, *matcher.classify_ious(row), affected) for row in iou]
        )
        sums += self._sum_terms(unchanged, *matcher.classify_ious(unchanged), unaffected)
        # A side that rounds to zero would break the framework's box coder.
        return np.where((wh_px > 0).all(axis=(1, 2)), self._apply_penalties(sums), -np.inf)

    def _sum_terms(
        self, iou: Floats, matched: Floats | Bools, learnable: Bools, rows: Ints | None = None
    ) -> Floats:
        """(1 + G,) what some boxes add to the objective, and to the misses of each group."""
        value = (iou.sum(dtype=float) + _RECALL_WEIGHT * matched.sum(dtype=float)) / len(self.boxes)
        return np.append(value, self.constraints.count_misses(~learnable, rows))

    def _apply_penalties(self, sums: Floats) -> Floats:
        excess = np.maximum(sums[:, 1:] - self.constraints.allowed, 0)
        return np.asarray(self.coverage_weight * sums[:, 0] - (excess * self.penalties).sum(axis=1))
