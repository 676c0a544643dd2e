"""The training objective: the anchors that trained best. docs/training.md has the runs."""

from collections.abc import Sequence
from math import ceil

import numpy as np

from anchorfit.detectors.anchors import ProductAnchors, SearchSpace
from anchorfit.evaluation import UNDERSIZED_STRIDES, Evaluation, compute_fraction
from anchorfit.optimize.free_search import cluster_shapes
from anchorfit.optimize.histogram import build_histogram

_MAX_UNDERSIZED_FRACTION = 0.1
_MAX_SHRINK = 4  # of the finest level's smallest size
_MAX_ASPECT = 100


def compute_level_floors(baseline: Evaluation) -> list[int]:
    """For YOLO: each level's minimum anchor side.

    If many boxes are undersized for a level, its anchors must be too large to match any of them.
    """
    detector, short_px = baseline.detector, np.minimum(*baseline.boxes.wh_px.T)
    limits_px = [UNDERSIZED_STRIDES * stride for stride in detector.strides[1:]]
    return [1] + [
        ceil(limit * detector.matcher.anchor_t)
        if compute_fraction(short_px <= limit) > _MAX_UNDERSIZED_FRACTION
        else 1
        for limit in limits_px
    ]


def build_finest_space(baseline: Evaluation, stock: ProductAnchors, seed: int) -> SearchSpace:
    """For IoU matchers: k-means ratios on every level, and only the finest level's sizes lowered.

    Smaller sizes on a coarse level would move large boxes to it, where they get fewer positives.
    """
    width, height = baseline.boxes[baseline.boxes.draw_sample(2**15)].wh_px.T
    root_ratio, stock_root = np.sqrt(height / width), np.sqrt(stock.h_over_w[0])
    unit_shapes = build_histogram(np.column_stack([1 / root_ratio, root_ratio]))
    centers = cluster_shapes(unit_shapes, np.column_stack([1 / stock_root, stock_root]), seed)
    stock_sizes, is_shared = np.array(stock.sizes_px[0]), baseline.detector.grid.shared_scales
    scales, min_size = stock_sizes / stock_sizes[0], stock_sizes[0] / _MAX_SHRINK
    # The sizes span the boxes from the 10th to the 90th percentile; a single one is the median.
    low, high = np.percentile(np.sqrt(width * height), [10 if len(scales) > 1 else 50, 90])
    low = np.clip(low, min_size, stock_sizes[0])
    sizes = np.geomspace(low, np.clip(high, low * scales[-1], stock_sizes[-1]), len(scales))
    size_count, ratio_count = 1 if is_shared else len(scales), len(centers)

    def build_anchors(values: Sequence[float]) -> ProductAnchors:
        finest = (round(values[0]) * scales).round(6).tolist() if is_shared else values[:size_count]
        ratios = (tuple(sorted(values[size_count:])),) * len(stock.sizes_px)
        return ProductAnchors((tuple(sorted(finest)), *stock.sizes_px[1:]), ratios)

    counts = [size_count, ratio_count]
    return SearchSpace(
        start=np.r_[sizes[:size_count], centers[:, 1] / centers[:, 0]],
        low=np.repeat([min_size, 1 / _MAX_ASPECT], counts),
        high=np.r_[stock_sizes[:size_count], [_MAX_ASPECT] * ratio_count],
        is_size=np.repeat([True, False], counts),
        build_anchors=build_anchors,
    )
