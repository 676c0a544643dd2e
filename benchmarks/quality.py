"""How good the anchors are, over several seeds, against recorded results of the peers.

Usage: python benchmarks/quality.py TABLES_DIR PEERS.json [--seeds 10] [--ceiling]

TABLES_DIR has a NAME.npz for each key of PEERS.json, with `wh`, `xy` (centres), `image_wh`, `cls`
and `img` for each box. docs/benchmarks.md describes PEERS.json.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from timing import print_row

import anchorfit


def fit_table(table, **options):
    centre, half = table["xy"].astype(float), table["wh"].astype(float) / 2
    boxes = np.hstack([centre - half, centre + half])
    return anchorfit.fit(
        boxes, image_wh=table["image_wh"], classes=table["cls"], image_ids=table["img"], **options
    )


def print_quality(tables, peers, seeds, ceiling):
    print_row(
        "Set",
        "Fitness",
        "AutoAnchor",
        "Missed",
        "AutoAnchor",
        "Missed by default",
        "Verdict",
        "Passes",
        "Mean IoU",
        "Darknet",
        "Best known",
        "RetinaNet recall",
        "Stock",
        "Ceiling",
    )
    missed = np.zeros(seeds, dtype=int)
    for name, peer in peers.items():
        table = dict(np.load(tables / f"{name}.npz"))
        ratio = [
            fit_table(table, seed=seed, objective="shape", force=True).metrics
            for seed in range(seeds)
        ]
        default = [fit_table(table, seed=seed, force=True) for seed in range(seeds)]
        darknet = {"detector": "yolov3", "imgsz": 640, "resize": "letterbox", "force": True}
        iou = min(fit_table(table, seed=seed, **darknet).metrics.mean_iou for seed in range(seeds))
        bound = fit_table(table, ceiling=True).metrics.fitness_ceiling if ceiling else None
        grid = [
            fit_table(table, seed=seed, detector="retinanet", objective="shape", force=True)
            for seed in range(seeds)
        ]
        missed += [report.metrics.missed for report in default]
        print_row(
            name,
            f"{min(metrics.fitness for metrics in ratio):.4f}",
            f"{peer['autoanchor_fitness']:.4f}",
            max(metrics.missed for metrics in ratio),
            peer["autoanchor_missed"],
            max(report.metrics.missed for report in default),
            "/".join({report.verdict.code for report in default}),
            all(report.ok for report in default),
            *(
                f"{value:.4f}"
                for value in (iou, peer["darknet_mean_iou"], peer["best_known_mean_iou"])
            ),
            f"{min(report.metrics.recall for report in grid):.4f}",
            f"{grid[0].fit.current.recall:.4f}",
            f"{bound:.4f}" if bound else "",
        )
    print(
        f"Missed by default, in all: at most {missed.max()}; AutoAnchor "
        f"{sum(peer['autoanchor_missed'] for peer in peers.values())}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--ceiling", action="store_true")
    given = parser.parse_args()
    print_quality(given.tables, json.loads(given.peers.read_text()), given.seeds, given.ceiling)
