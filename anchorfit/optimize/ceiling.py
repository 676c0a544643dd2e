"""A proven upper bound on the fitness of any K anchors.

Give each box any price. A box's score is at most its price plus what anchors score above that
price, so no K anchors exceed mean(price) + K * (the largest mean surplus of any one anchor). The
bound holds for all prices; they are tuned on bins only to make it tight. The largest surplus is
then bounded on the real boxes by branch and bound over (log w, log h).
"""

import numpy as np

from anchorfit.arrays import Floats
from anchorfit.detectors.box_ops import compute_side_ratio, to_columns
from anchorfit.optimize.histogram import Histogram, build_histogram, merge_bins

_BINS, _CANDIDATES, _STEPS = 1500, 1500, 300
# Branching stops when it could lower the bound by no more than this, or has had this many cells.
_TOLERANCE, _MAX_CELLS = 5e-4, 100_000
_FLOAT32_MARGIN = 1e-5
_QUARTERS = np.array([[-1, -1], [-1, 1], [1, -1], [1, 1]], dtype=np.float32)


def compute_fitness_ceiling(wh_px: Floats, count: int, *, anchor_t: float) -> float:
    """Bound the fitness of `count` anchors on (N, 2) boxes."""
    limit = 1 / anchor_t
    finest = build_histogram(wh_px)
    bins = merge_bins(finest, _BINS)
    price = _tune_prices(bins, count, limit)[bins.index][finest.index]
    surplus = _bound_max_surplus(wh_px, price, limit, tolerance=_TOLERANCE / count)
    return min(
        1.0, round(float(price.mean(dtype=np.float64)) + count * surplus + _FLOAT32_MARGIN, 6)
    )


def _tune_prices(bins: Histogram, count: int, limit: float) -> Floats:
    """Descend on the bound, with a soft maximum over a fixed pool of candidate anchors."""
    fractions = bins.fractions
    # The best anchors lie between the boxes as well as on them.
    first, second = bins.wh_px[np.random.default_rng(0).integers(len(bins), size=(2, _CANDIDATES))]
    table = compute_side_ratio(np.vstack([bins.wh_px, np.sqrt(first * second)]), bins.wh_px)
    table *= table > limit
    price, velocity = np.full_like(fractions, 0.7), 0
    for temperature in np.geomspace(0.03, 0.0007, _STEPS).tolist():
        total = count * (np.maximum(table, price) @ fractions)
        odds = np.exp((total - total.max()) / temperature)
        demand = count * odds / odds.sum() @ (table > price)
        velocity = 0.85 * velocity + 0.2 * temperature * (demand - 1).clip(-1, 1)
        price = (price + velocity).clip(0, 1)
    return price


def _bound_max_surplus(wh_px: Floats, price: Floats, limit: float, *, tolerance: float) -> float:
    """An upper bound on any one anchor's mean surplus, within `tolerance` of the truth."""
    log_wh = np.log(to_columns(wh_px).T)
    # An anchor outside the boxes' own range is beaten by one on its edge.
    low, high = log_wh.min(axis=1), log_wh.max(axis=1)
    cells = [
        (np.inf, (low + high) / 2, float((high - low).max()) / 2 + 1e-3, np.vstack([log_wh, price]))
    ]
    lower_bound = upper_bound = 0.0
    visited = 0
    while cells:
        bound, center, radius, columns = cells.pop()
        if bound <= lower_bound + tolerance or radius < 1e-5 or visited >= _MAX_CELLS:
            upper_bound = max(upper_bound, bound)
            continue
        visited += 1
        centers = center + _QUARTERS * np.float32(radius / 2)
        at_centers, bounds, is_relevant = _bound_cells(centers, radius / 2, columns, limit)
        lower_bound = max(lower_bound, float(at_centers.max()) / len(price))
        columns = columns.take(np.flatnonzero(is_relevant), axis=1)
        cells += [
            (float(bounds[i]) / len(price), centers[i], radius / 2, columns)
            for i in np.argsort(bounds)
        ]
    return upper_bound


def _bound_cells(
    centers: Floats, radius: float, columns: Floats, limit: float
) -> tuple[Floats, Floats, Floats]:
    """For square cells: the surplus at each centre, a bound over each, and the relevant boxes.

    A box's score is the least of four exponentials, so it is at most the one that is least at the
    centre. That one is convex, so the total is largest at a corner, where each box's has been
    multiplied or divided by exp(radius).
    """
    dx, dy, price = columns[0] - centers[:, :1], columns[1] - centers[:, 1:], columns[2]
    fit = np.exp(-np.maximum(np.abs(dx), np.abs(dy)))
    growth = np.float32(np.exp(radius))
    fit *= fit * growth > limit * (1 - _FLOAT32_MARGIN)
    nearer, farther = np.maximum(fit * growth - price, 0), np.maximum(fit / growth - price, 0)
    at_centers = (np.maximum(fit - price, 0) * (fit > limit)).sum(axis=1)
    swing = nearer - farther
    halves = np.array([(swing * (dx > -dy)).sum(axis=1), (swing * (dx > dy)).sum(axis=1)])
    best_corner = np.maximum(halves, swing.sum(axis=1) - halves).max(axis=0)
    return at_centers, farther.sum(axis=1) + best_corner, nearer.any(axis=0)
