"""Bin box shapes by (log w, log h), so that the cost of a search does not depend on their count."""

from dataclasses import dataclass, replace

import numpy as np

from anchorfit.arrays import Floats, Ints, factorize_integers

_FINEST_STEP = 1 / 128  # Sides within 0.8% of each other count as one shape.
_SIDE_RANGE_PX = (2.0**-3, 2.0**15)  # Sides beyond it share the outer bins.
# Logarithms are summed as integer multiples of this. Such sums are exact, so order has no effect.
_QUANTUM = 2.0**-20
# The ratio test's boundaries run along the axes and the diagonals. On a lattice that does too,
# whole rows of bins have the same error and the search exploits it, so coarse lattices are rotated.
_ROTATION_COS, _ROTATION_SIN = 0.9, 0.436


@dataclass(frozen=True)
class Histogram:
    """Occupied bins, each at the mean of its boxes, so an outlier keeps its exact shape."""

    wh_px: Floats  # (B, 2), float32, column-major
    count: Floats  # (B,) boxes in each
    spread: Floats  # (B,) standard deviation of a side within each, in natural logarithms
    index: Ints  # the bin of each box, or of each bin that these were merged from

    def __len__(self) -> int:
        return len(self.count)

    @property
    def fractions(self) -> Floats:
        return (self.count / self.count.sum()).astype(np.float32)


def build_histogram(wh_px: Floats) -> Histogram:
    """Bin (N, 2) shapes at the finest step."""
    log_wh = np.log(np.clip(np.ascontiguousarray(wh_px.T, dtype=np.float32), *_SIDE_RANGE_PX))
    index = factorize_integers(_find_cells(log_wh, _FINEST_STEP))[1]
    count = np.bincount(index).astype(np.float64)
    sums = [np.bincount(index, np.rint(side * np.float32(1 / _QUANTUM))) for side in log_wh]
    mean_wh = np.exp(np.array(sums) * _QUANTUM / count).astype(np.float32).T
    return Histogram(mean_wh, count, np.full(len(count), _FINEST_STEP / 4, np.float32), index)


def merge_bins(bins: Histogram, max_bins: int) -> Histogram:
    """Merge into at most `max_bins`: half on one lattice, and half by splitting its fullest."""
    if len(bins) <= max_bins:
        return replace(bins, index=np.arange(len(bins)))
    log_w, log_h = log_wh = np.log(bins.wh_px.T)
    rotated = np.array(
        [
            _ROTATION_COS * log_w + _ROTATION_SIN * log_h,
            _ROTATION_COS * log_h - _ROTATION_SIN * log_w,
        ]
    )
    step, bin_count = _FINEST_STEP, len(bins)
    while bin_count > max_bins // 2:
        # The count falls no faster than the step squared, so this never overshoots by much.
        step *= 1.1 * (2 * bin_count / max_bins) ** 0.5
        index = factorize_integers(_find_cells(rotated, step))[1]
        bin_count = int(index.max()) + 1
    for rounds_left in (2, 1):
        step /= 2
        totals = np.bincount(index, bins.count)
        split_count = (max_bins - len(totals)) // 3 // rounds_left  # A split adds up to three bins.
        is_split = np.zeros(len(totals), dtype=bool)
        is_split[np.argsort(-totals, stable=True)[:split_count]] = True
        column, row = (_quantize_axis(axis, step) & 1 for axis in rotated)
        index = factorize_integers(4 * index + (2 * column + row) * is_split[index])[1]
    count = np.bincount(index, bins.count).astype(np.float64)
    mean = np.array([np.bincount(index, side * bins.count) for side in log_wh]) / count
    variance = ((log_wh - mean.take(index, axis=1)) ** 2).mean(axis=0) + bins.spread**2
    spread = np.sqrt(np.bincount(index, variance * bins.count) / count)
    return Histogram(np.exp(mean).astype(np.float32).T, count, spread.astype(np.float32), index)


def _quantize_axis(axis: Floats, step: float) -> Ints:
    return np.asarray((axis - axis.min()) * np.float32(1 / step), dtype=np.int32)


def _find_cells(points: Floats, step: float) -> Ints:
    """The lattice cell of each of (2, N) points."""
    column, row = (_quantize_axis(axis, step) for axis in points)
    return np.asarray(column * (row.max() + 1) + row, dtype=np.intp)
