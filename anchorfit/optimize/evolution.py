"""A population of anchor sets on binned boxes, and the mutations that improve it."""

from collections.abc import Callable

import numpy as np

from anchorfit.arrays import Floats, Ints
from anchorfit.optimize.histogram import Histogram

# The value of (..., 2) anchors to each bin: (..., B). A set's value is that of its best anchor.
type BinObjective = Callable[[Floats], Floats]

_TRIAL_PAIRS = 3  # mutations of each anchor in each sweep, each with its opposite


class Population:
    """P sets of K anchors. It is mutable: one search owns it."""

    def __init__(
        self,
        wh_px: Floats,
        bins: Histogram,
        objective: BinObjective,
        floor_px: Floats,
        sigma: float,
    ) -> None:
        """Take (P, K, 2) sets. `floor_px` (K,) is the minimum side of each slot."""
        self.bins, self.floor_px = bins, floor_px
        self.fractions = bins.fractions
        self.wh_px = np.maximum(wh_px, floor_px[:, None])
        self.sigma = np.full(wh_px.shape[:2], sigma, dtype=np.float32)  # step size, in logarithms
        self.set_objective(objective)

    def set_objective(self, objective: BinObjective) -> None:
        self.objective = objective
        self.values = objective(self.wh_px.swapaxes(0, 1).copy())  # (K, P, B)

    def average_bins(self, values: Floats) -> Floats:
        # Not a matrix product: BLAS may add in another order on another number of cores.
        return np.asarray(np.einsum("...b,b->...", values, self.fractions))

    def compute_scores(self) -> Floats:
        return self.average_bins(self.values.max(axis=0))

    def copy_sets(self, source: Ints, target: Ints) -> None:
        self.wh_px[target], self.sigma[target] = self.wh_px[source], self.sigma[source]
        self.values[:, target] = self.values[:, source]

    def mutate_anchors(self, rng: np.random.Generator) -> None:
        """Try a few log-normal steps for each anchor in turn, and keep the best."""
        slot_count, set_count, _ = self.values.shape
        sets = np.arange(set_count)
        noise = rng.standard_normal((set_count, slot_count, _TRIAL_PAIRS, 2), dtype=np.float32)
        # Trial 0 is no step. On a slope, one of two opposite steps is an improvement.
        steps = np.concatenate([np.zeros_like(noise[:, :, :1]), noise, -noise], axis=2)
        steps *= self.sigma[..., None, None]
        trials = np.maximum(self.wh_px[:, :, None] * np.exp(steps), self.floor_px[:, None, None])
        later_best = np.zeros_like(self.values)
        for slot in range(slot_count - 2, -1, -1):
            np.maximum(later_best[slot + 1], self.values[slot + 1], out=later_best[slot])
        earlier_best = np.zeros_like(later_best[0])
        chosen = np.empty((set_count, slot_count), dtype=np.intp)
        for slot in range(slot_count):
            others = np.maximum(earlier_best, later_best[slot])[:, None]
            values = self.objective(trials[:, slot])
            chosen[:, slot] = self.average_bins(np.maximum(values, others)).argmax(axis=1)
            self.values[slot] = values[sets, chosen[:, slot]]
            np.maximum(earlier_best, self.values[slot], out=earlier_best)
        selection = sets[:, None], np.arange(slot_count), chosen
        self.sigma = 0.5 * self.sigma + 0.6 * np.abs(steps[selection]).max(axis=-1)
        previous, self.wh_px = self.wh_px, trials[selection]
        # Repeat each set's whole move where that helps: neighbours must often shift together.
        wh_px = np.maximum(self.wh_px * (self.wh_px / previous), self.floor_px[:, None])
        values = self.objective(wh_px.swapaxes(0, 1).copy())
        better = self.average_bins(values.max(axis=0)) > self.average_bins(earlier_best)
        self.wh_px[better], self.values[:, better] = wh_px[better], values[:, better]

    def relocate_anchors(self, sets: Ints, rng: np.random.Generator) -> None:
        """In each set, move an anchor of low marginal value to a bin of high marginal gain."""
        bin_values, values = self.objective(self.bins.wh_px), self.values[:, sets]
        best = values.max(axis=0)
        gain = np.array([self.average_bins(np.maximum(bin_values, row)) for row in best])
        gain -= self.average_bins(best)[:, None]
        # The argmax of p / Exp(1) is a draw with probabilities proportional to p.
        target = (np.maximum(gain, 0) ** 2 / rng.exponential(size=gain.shape)).argmax(axis=1)
        ranked = np.sort(np.concatenate([values, bin_values[None, target]]), axis=0)
        loss = self.average_bins((values == ranked[-1]) * (ranked[-1] - ranked[-2]))
        slot = (loss * rng.lognormal(sigma=0.5, size=loss.shape)).argmin(axis=0)
        wh_px = np.maximum(self.bins.wh_px[target], self.floor_px[slot, None])
        self.wh_px[sets, slot], self.values[slot, sets] = wh_px, self.objective(wh_px)
        self.sigma[sets] = np.maximum(self.sigma[sets], 0.05)
        self.sigma[sets, slot] = 0.15
