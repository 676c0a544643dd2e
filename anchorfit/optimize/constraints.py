"""The gate and the size bands as constraints of a search."""

import numpy as np

from anchorfit.arrays import Bools, Floats, Ints
from anchorfit.evaluation import BAND_NAMES, Evaluation, compute_size_bands
from anchorfit.evaluation.gate import count_allowed_misses

MAX_BAND_LOSS = 0.05  # of trainable boxes, against the current anchors
_MIN_BAND_FRACTION = 0.01  # A size band with fewer of the boxes is not constrained.
_MARGIN = 0.9  # A search sees bins or a sample, so it aims at this fraction of each allowance.


def compute_band_loss(baseline: Evaluation, fitted: Evaluation) -> float:
    """The largest fall in the trainable fraction of a constrained size band."""
    (sizes, before), (_, after) = baseline.band_counts, fitted.band_counts
    constrained = sizes >= _MIN_BAND_FRACTION * len(baseline.boxes)
    return float(((after - before)[constrained] / sizes[constrained]).max())


class Constraints:
    """The misses allowed in each of G groups: all boxes, each size band, and each class.

    Boxes are held as R rows, one for each combination of bin, class and band, in order of bin.
    """

    def __init__(
        self, baseline: Evaluation, selected: Ints | slice, bin_index: Ints, *, keep_bands: bool
    ) -> None:
        """`bin_index` is the bin of each of the `selected` boxes."""
        boxes, band_count = baseline.boxes[selected], len(BAND_NAMES)
        band, class_count = compute_size_bands(boxes), int(boxes.class_index.max()) + 1
        shape = (bin_index.max() + 1, class_count, band_count, 2)
        columns = bin_index, boxes.class_index, band, boxes.drop_reason > 0
        keys, self.counts = np.unique(np.ravel_multi_index(columns, shape), return_counts=True)
        self.bins, class_index, bands, is_dropped = np.unravel_index(keys, shape)
        self.groups = np.array([0 * bands, 1 + bands, 1 + band_count + class_index])  # (3, R)
        self.group_count = 1 + band_count + class_count

        self.sizes, dropped = self.count_misses(np.ones(len(keys))), self.count_misses(is_dropped)
        band_sizes, class_sizes = np.split(self.sizes[1:], [band_count])
        # The margin below must not reduce the misses that the current anchors have already.
        weights = np.where(boxes.drop_reason, 1, ~baseline.trainable[selected] / _MARGIN)
        band_allowed = np.bincount(band, weights, band_count) + MAX_BAND_LOSS * band_sizes
        band_allowed[(band_sizes < _MIN_BAND_FRACTION * len(boxes)) | (not keep_bands)] = np.inf
        pooled, per_class = count_allowed_misses(baseline.detector.gate, class_sizes.astype(int))
        allowed = np.r_[pooled, band_allowed, np.where(per_class < class_sizes, per_class, np.inf)]
        # If the loader alone exceeds an allowance, the anchors get all of it.
        self.allowed = _MARGIN * np.where(dropped > allowed, allowed, allowed - dropped) + 0.25
        self.counts *= 1 - is_dropped

    def count_misses(self, missed: Floats | Ints | Bools, rows: Ints | None = None) -> Floats:
        """(G,) from the missed fraction of each row, or of each of `rows`."""
        nonzero = np.flatnonzero(missed)
        rows = nonzero if rows is None else rows[nonzero]
        weights = np.tile(missed[nonzero] * self.counts[rows], 3)
        groups = self.groups.take(rows, axis=1).ravel()
        return np.bincount(groups, weights, self.group_count).astype(np.float64)
