"""scipy's optimisers against anchorfit's searches, on the same objective and boxes. Needs scipy.

Usage: python benchmarks/optimizers.py TABLE.npz...

The tables are those of quality.py. scipy gets anchorfit's bins or sample and its vectorised
scoring, so only the search differs. Times exclude the import of scipy, which is printed first.
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from quality import fit_table
from timing import build_python_command, measure_seconds, print_row

from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.detectors.box_ops import compute_shape_iou
from anchorfit.evaluation import evaluate_anchors
from anchorfit.optimize import SearchOptions, optimize_anchors
from anchorfit.optimize.free_search import cluster_shapes
from anchorfit.optimize.grid_search import _Scorer
from anchorfit.optimize.histogram import build_histogram, merge_bins

OPTIONS = SearchOptions(objective="shape")


def prepare_free_search(baseline):
    """The cost, start and bounds in log space, and a decoder, for nine shapes by mean IoU."""
    bins = merge_bins(build_histogram(baseline.boxes.wh_px), 1500)
    start = cluster_shapes(bins, baseline.detector.shapes.wh_px, 0)

    def compute_cost(values):
        wh_px = np.exp(values, dtype=np.float32).reshape(-1, 2)
        return -float(compute_shape_iou(wh_px, bins.wh_px).max(axis=0) @ bins.fractions)

    def build_anchors(values):
        return FreeAnchors.from_rows(np.exp(values).reshape(3, -1))

    return compute_cost, np.log(start).ravel(), [(0, 7)] * start.size, build_anchors


def prepare_grid_search(baseline):
    """The same for sizes and ratios, by recall and mean IoU on the grid."""
    detector = baseline.detector
    space = detector.anchors.build_search_space(detector, stride_floor=False)
    scorer = _Scorer(baseline, detector.anchors, OPTIONS, True)
    scorer.set_anchors(detector.anchors)

    def build_anchors(values):
        return space.build_anchors(np.exp(values).tolist())

    def compute_cost(values):
        anchors = build_anchors(values)
        return min(-scorer.score_candidates([anchors])[0], 100) if anchors else 100

    bounds = np.log([space.low, space.high]).T
    return compute_cost, np.log(space.start), bounds, build_anchors


def run_scipy(method, prepare_search, baseline):
    from scipy import optimize

    compute_cost, start, bounds, build_anchors = prepare_search(baseline)
    if method == "Powell":
        result = optimize.minimize(
            compute_cost, start, method=method, bounds=bounds, options={"maxfev": 1500}
        )
    else:
        result = optimize.differential_evolution(
            compute_cost, bounds, x0=start, popsize=2, maxiter=25, polish=False, rng=0
        )
    return build_anchors(result.x) or baseline.detector.anchors


if __name__ == "__main__":
    imports = (build_python_command(f"import {name}") for name in ("numpy", "scipy.optimize"))
    print(
        "Import of numpy, and of scipy.optimize: {:.2f} s, {:.2f} s".format(
            *measure_seconds(*imports)
        )
    )
    print_row("Set", "Detector", "Search", "Recall", "Mean IoU", "Seconds")
    for path in map(Path, sys.argv[1:]):
        for name, prepare in (("yolov3", prepare_free_search), ("retinanet", prepare_grid_search)):
            baseline = fit_table(dict(np.load(path)), detector=name).fit.before.evaluation
            for method in ("anchorfit", "Powell", "differential_evolution"):
                start = time.perf_counter()
                if method == "anchorfit":
                    anchors = optimize_anchors(baseline, OPTIONS)[0]
                else:
                    anchors = run_scipy(method, prepare, baseline)
                seconds = time.perf_counter() - start
                detector = replace(baseline.detector, anchors=anchors)
                metrics = evaluate_anchors(baseline.boxes, detector).metrics
                figures = f"{metrics.recall:.4f}", f"{metrics.mean_iou:.4f}"
                print_row(path.stem, name, method, *figures, seconds)
