"""Fit YOLO's free shapes: k-means starts, evolution on coarse bins, refinement on fine ones."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from anchorfit.arrays import Bools, Floats
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.detectors.box_ops import compute_shape_iou
from anchorfit.detectors.yolo_matchers import ShapeMatcher
from anchorfit.evaluation import Evaluation
from anchorfit.io import parallel
from anchorfit.optimize.constraints import Constraints
from anchorfit.optimize.evolution import BinObjective, Population
from anchorfit.optimize.histogram import Histogram, build_histogram, merge_bins
lazy from anchorfit.optimize import SearchOptions

_COARSE_BINS, _MIDDLE_BINS, _FINE_BINS = 500, 1500, 6000
_LINEAGES, _TAIL_WEIGHT = 14, 20
# A violated constraint's first penalty makes its misses cost this much; later ones multiply it.
_INITIAL_PENALTY, _PENALTY_GROWTH, _MAX_PENALTY_UPDATES = 0.004, 4, 8
_DECIMAL_COST = 4e-6  # An integer side is preferred if it costs less of the objective than this.
_INTEGER_PASSES = 4
# A slot that would duplicate an anchor takes one of these multiples of it.
_DISTINCT_FACTORS = np.array([(w, h) for w in (1, 1.5, 2, 3) for h in (1, 1.5, 2, 3)][1:])


def search_free_anchors(
    baseline: Evaluation,
    template: FreeAnchors,
    level_floors_px: Sequence[float],
    options: SearchOptions,
) -> tuple[FreeAnchors, list[float]]:
    """Return anchors in the counts of `template`, and the objective after each generation."""
    search = _ShapeSearch(baseline, np.repeat(level_floors_px, template.per_cell), options)
    has_few_shapes = len(search.fine) <= template.count and max(level_floors_px) == 1
    if has_few_shapes or options.generations == 0:
        wh_px = cluster_shapes(search.fine, np.array(template.wh_px), options.seed)
        history: list[float] = []
    else:
        wh_px, history = search.evolve_shapes(options.generations)
    wh_px = search.round_shapes(wh_px, to_integers=options.whole_pixels)
    return _assign_to_levels(wh_px, template.per_cell, level_floors_px), history


def cluster_shapes(bins: Histogram, spare_wh_px: Floats, seed: int) -> Floats:
    """The best of several k-means runs, with as many centres as there are spare shapes.

    Too few distinct shapes are completed by the spare ones that are least similar to them.
    """
    wh_px, count = bins.wh_px, len(spare_wh_px)
    if len(bins) > count:
        runs = _run_kmeans(
            bins, count, run_count=8, max_rounds=100, rng=np.random.default_rng(seed)
        )
        return np.asarray(
            runs[(compute_shape_iou(runs, wh_px).max(axis=1) * bins.count).sum(1).argmax()]
        )
    while len(wh_px) < count:
        least_similar = compute_shape_iou(wh_px, spare_wh_px).max(axis=0).argmin()
        wh_px = np.vstack([wh_px, spare_wh_px[least_similar]], dtype=np.float32)
    return _sort_by_area(wh_px)


class _ShapeSearch:
    """The objective: each box's similarity to its best anchor, plus weighted recall."""

    def __init__(self, baseline: Evaluation, floor_px: Floats, options: SearchOptions) -> None:
        assert isinstance(baseline.detector.matcher, ShapeMatcher)
        self.matcher, self.floor_px = baseline.detector.matcher, floor_px.astype(np.float32)
        self.rng = np.random.default_rng(options.seed)
        finest = build_histogram(baseline.boxes.wh_px)
        self.fine = merge_bins(finest, _FINE_BINS)
        self.recall_weight = self.matcher.compute_recall_weight(self.fine.wh_px, self.fine.count)
        if self.recall_weight and options.get_objective(baseline.detector) == "shape":
            self.recall_weight += _compute_tail_weight(self.fine)
        keep_bands = options.is_satisfied_by(baseline.detector)
        bin_index = self.fine.index[finest.index]
        self.constraints = Constraints(baseline, slice(None), bin_index, keep_bands=keep_bands)
        # The extra weight on the recall of each group, and their total in each fine bin.
        self.multipliers, self.penalties = (
            np.zeros(self.constraints.group_count),
            np.zeros(len(self.fine)),
        )
        self.updates_left = _MAX_PENALTY_UPDATES

    def evolve_shapes(self, generations: int) -> tuple[Floats, list[float]]:
        """Each child competes with its own parent only, which keeps the lineages distinct."""
        count, rng = len(self.floor_px), self.rng
        coarse = merge_bins(self.fine, max(_COARSE_BINS, 4 * count))
        starts = _run_kmeans(coarse, count, run_count=2 * _LINEAGES, max_rounds=3, rng=rng)
        population = Population(starts, coarse, self._bind_objective(coarse), self.floor_px, 0.1)
        parents, children, history = *np.split(np.arange(2 * _LINEAGES), 2), []
        steps = range(generations + 1 + _MAX_PENALTY_UPDATES)
        for generation in parallel.show_progress(steps, "Evolving"):
            if generation:
                population.copy_sets(parents, children)
                population.relocate_anchors(children, rng)
            for _ in range(3):
                population.mutate_anchors(rng)
            scores = population.compute_scores()
            better = scores[children] > scores[parents]
            population.copy_sets(children[better], parents[better])
            history.append(float(scores.max()))
            if not self._update_penalties(population) and generation >= generations:
                break
        wh_px, scores = population.wh_px[parents], population.compute_scores()[parents]
        for kept, max_bins, sigma in ((8, _MIDDLE_BINS, 0.04), (2, _FINE_BINS, 0.02)):
            bins = merge_bins(self.fine, max(max_bins, 8 * count))
            wh_px = wh_px[np.argsort(-scores, stable=True)[:kept]]
            population = Population(wh_px, bins, self._bind_objective(bins), self.floor_px, sigma)
            sweeps_left = min(generations, 6)
            while sweeps_left:
                population.mutate_anchors(rng)
                sweeps_left = 3 if self._update_penalties(population) else sweeps_left - 1
            wh_px, scores = population.wh_px, population.compute_scores()
        return wh_px[scores.argmax()], history

    def round_shapes(self, wh_px: Floats, *, to_integers: bool) -> Floats:
        """Round each side to an integer or, where that costs objective value, to a tenth."""
        bins = merge_bins(self.fine, _FINE_BINS)
        final = Population(wh_px[None], bins, self._bind_objective(bins), self.floor_px, 0)
        wh_px, values = np.array(final.wh_px[0], dtype=float), final.values[:, 0]
        for slot in [*range(len(wh_px))] * (_INTEGER_PASSES if to_integers else 1):
            widths, heights = (
                np.rint(side) + np.array([0, -1, 1])
                if to_integers
                else (np.rint(side), np.floor(side * 10) / 10, np.ceil(side * 10) / 10)
                for side in wh_px[slot]
            )
            trials = np.maximum([(w, h) for w in widths for h in heights], self.floor_px[slot])
            if _find_duplicates(trials, wh_px[:slot]).all():
                trials = np.rint(trials[0] * _DISTINCT_FACTORS)
            cost = _DECIMAL_COST * (trials % 1 > 0).sum(axis=1)
            cost[_find_duplicates(trials, wh_px[:slot])] = np.inf
            trial_values = final.objective(trials.astype(np.float32))
            others = np.delete(values, slot, axis=0).max(axis=0, initial=0)
            best = (final.average_bins(np.maximum(trial_values, others)) - cost).argmax()
            wh_px[slot], values[slot] = trials[best], trial_values[best]
        return wh_px

    def _bind_objective(self, bins: Histogram) -> BinObjective:
        """The objective with the current penalties, on bins merged from the fine ones."""
        penalty = np.bincount(bins.index, self.penalties) / bins.count
        weight = (self.recall_weight + penalty).astype(np.float32)
        if not weight.any():
            return lambda wh_px: self.matcher.compute_similarity(wh_px, bins.wh_px)

        def compute_values(wh_px: Floats) -> Floats:
            similarity, ratio = self.matcher.compute_search_terms(wh_px, bins.wh_px)
            return self.matcher.compute_objective(
                similarity, self._ramp_matches(ratio, bins), weight
            )

        return compute_values

    def _ramp_matches(self, match_ratio: Floats, bins: Histogram) -> Floats:
        """A bin that straddles the ratio limit is partly matched: a ramp 2.5 deviations wide."""
        matched = match_ratio - np.float32(1 / self.matcher.anchor_t)
        matched *= np.float32(self.matcher.anchor_t / 2.5) / bins.spread
        matched += np.float32(0.5)
        return matched.clip(0, 1, out=matched)

    def _update_penalties(self, population: Population) -> bool:
        """Raise the multiplier of each constraint that the best set violates, if there is any."""
        best_wh_px = population.wh_px[population.compute_scores().argmax()]
        ratio = self.matcher.compute_match_ratio(best_wh_px, self.fine.wh_px).max(axis=0)
        constraints = self.constraints
        misses = constraints.count_misses(
            (1 - self._ramp_matches(ratio, self.fine))[constraints.bins]
        )
        violated = np.flatnonzero(misses > constraints.allowed)
        if not (len(violated) and self.updates_left):
            return False
        self.updates_left -= 1
        initial = _INITIAL_PENALTY * constraints.sizes[0] / misses[violated]
        self.multipliers[violated] = np.maximum(
            _PENALTY_GROWTH * self.multipliers[violated], initial
        )
        row_penalties = self.multipliers[constraints.groups].sum(axis=0) * constraints.counts
        self.penalties[:] = np.bincount(constraints.bins, row_penalties)
        population.set_objective(self._bind_objective(population.bins))
        return True


def _compute_tail_weight(bins: Histogram) -> float:
    """Extra weight on recall if half of the boxes are under 16 px, and more for a longer tail.

    Anchors are so dense among such boxes that one can be spared for the few large ones.
    """
    size_px, fractions = np.sqrt(bins.wh_px.prod(axis=1)), bins.fractions
    relative_variance = (fractions * size_px**2).sum() / (fractions * size_px).sum() ** 2 - 1
    is_mostly_small = fractions[size_px < 16].sum() >= 0.5
    return _TAIL_WEIGHT * min(float(relative_variance), 1.6) ** 2 if is_mostly_small else 0


def _run_kmeans(
    bins: Histogram, count: int, *, run_count: int, max_rounds: int, rng: np.random.Generator
) -> Floats:
    """k-means++ and Lloyd's rounds with 1 - IoU as the distance: (runs, count, 2), by area.

    A centre moves to the geometric mean of its boxes: IoU depends on ratios of sides, and the
    arithmetic mean drifts towards the largest boxes. An empty cluster keeps its centre.
    """
    centers = np.empty((run_count, count, 2), dtype=np.float32)
    distance = np.ones((run_count, len(bins)), dtype=np.float32)
    for slot in range(count):
        odds = np.cumsum(bins.count * distance**2, axis=1)
        centers[:, slot] = bins.wh_px[
            (odds < rng.random((run_count, 1)) * odds[:, -1:]).sum(axis=1)
        ]
        distance = np.minimum(distance, 1 - compute_shape_iou(centers[:, slot], bins.wh_px))
    first_cluster = np.arange(run_count)[:, None] * count
    columns = np.tile(bins.count * [np.ones(len(bins)), *np.log(bins.wh_px.T)], run_count)
    for _ in range(max_rounds):
        cluster = (compute_shape_iou(centers, bins.wh_px).argmax(axis=1) + first_cluster).ravel()
        sizes, *sums = (np.bincount(cluster, column, run_count * count) for column in columns)
        means = np.exp(np.array(sums) / np.maximum(sizes, 1)).T.reshape(centers.shape)
        moved = np.where(sizes.reshape(run_count, count, 1) > 0, means, centers).astype(np.float32)
        if np.array_equal(moved, centers):
            break
        centers = moved
    return _sort_by_area(centers)


def _assign_to_levels(
    wh_px: Floats, per_cell: Sequence[int], floors_px: Sequence[float]
) -> FreeAnchors:
    """Give the largest shapes to the coarsest level, and so on down, within each level's floor.

    If floors leave a level with a smaller mean area than a finer one, it is scaled up: YOLOv5
    reverses levels whose areas descend.
    """
    remaining, levels = _sort_by_area(wh_px), list[Floats]()
    for count, floor_px in zip(per_cell[::-1], floors_px[::-1], strict=True):
        taken = np.flatnonzero(remaining.min(axis=1) >= floor_px)[::-1][:count][::-1]
        levels.insert(0, remaining[taken])
        remaining = np.delete(remaining, taken, axis=0)
    for finer, coarser in pairwise(level for level in levels if len(level)):
        if (area_ratio := finer.prod(axis=1).mean() / coarser.prod(axis=1).mean()) > 1:
            coarser[:] = np.ceil(coarser * np.sqrt(area_ratio) * 1.01)
    return FreeAnchors.from_levels([level.tolist() for level in levels])


def _sort_by_area(wh_px: Floats) -> Floats:
    order = np.argsort(wh_px.prod(axis=-1), axis=-1, stable=True)
    return np.take_along_axis(wh_px, order[..., None], axis=-2)


def _find_duplicates(trials: Floats, others: Floats) -> Bools:
    """Which of (C, 2) shapes are within half a percent of one of the others."""
    return (np.abs(trials[:, None] / others - 1) < 0.005).all(axis=2).any(axis=1)
