"""The gate: how many boxes, in all and of each class, may fail to train."""

from dataclasses import dataclass

import numpy as np

from anchorfit.arrays import Ints
from anchorfit.detectors import Gate

MIN_CLASS_SIZE = 10  # Smaller classes are not tested.
_EPSILON = 1e-7  # for the rounding error of count * fraction


@dataclass(frozen=True)
class GateResult:
    passes_recall: bool
    failing_classes: list[int]

    @property
    def passes(self) -> bool:
        return self.passes_recall and not self.failing_classes


def count_allowed_misses(gate: Gate, class_sizes: Ints) -> tuple[int, Ints]:
    """The most boxes that may fail to train: in all, and in each class."""
    box_count = int(class_sizes.sum())
    # The fraction must be strictly above `min_recall`, except that 1 allows 1, and 0 allows 0.
    strict = max(int(box_count * (1 - gate.min_recall) - _EPSILON), 0)
    per_class = (class_sizes * (1 - gate.min_class_recall) + _EPSILON).astype(np.int64)
    per_class = np.where(class_sizes < MIN_CLASS_SIZE, class_sizes, per_class)
    return strict if gate.min_recall else box_count, per_class


def evaluate_gate(gate: Gate, class_sizes: Ints, class_misses: Ints) -> GateResult:
    allowed, class_allowed = count_allowed_misses(gate, class_sizes)
    failing_classes = np.flatnonzero(class_misses > class_allowed).tolist()
    return GateResult(int(class_misses.sum()) <= allowed, failing_classes)
