"""Train the arms of a plan, append the runs to a table, and print the paired gains.

Usage: python benchmarks/training/run.py SETS_DIR PLAN_JSON [options]

PLAN_JSON comes from plan.py, and SETS_DIR from sets.py. This interpreter needs torch, torchvision,
yolov5 7.0.14, pycocotools and safetensors; it uses CUDA if there is a device. A run that the table
already has is not repeated, so an interrupted benchmark resumes.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import product
from pathlib import Path

HERE = Path(__file__).parent
KEY_COLUMNS = ("detector", "set", "arm", "anchors", "seed", "steps", "trainer")
STEPS = {"yolov5": 500, "retinanet": 400, "faster-rcnn-fpn": 400}


def format_anchors(anchors: list) -> str:
    """Levels are separated by `|`, and sizes from aspect ratios by `;`."""
    if isinstance(anchors[0][0], list):
        return " ; ".join(map(format_anchors, anchors))
    return " | ".join(" ".join(f"{value:g}" for value in row) for row in anchors)


def read_runs(table: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(table.read_text().splitlines()))


def describe_run(job: dict, arm: str) -> tuple[str, ...]:
    run = job | {"arm": arm, "anchors": format_anchors(job["arms"][arm])}
    return tuple(str(run[column]) for column in KEY_COLUMNS)


def list_jobs(options: argparse.Namespace) -> list[dict]:
    """The missing runs. A job is one process, whose arms share their batches."""
    recorded = {tuple(run[column] for column in KEY_COLUMNS) for run in read_runs(options.table)}
    jobs = []
    for seed, entry in product(options.seeds, json.loads(options.plan.read_text())):
        if (detector := entry["detector"]) not in options.detectors:
            continue
        trainer = "reference" if detector == "faster-rcnn-fpn" else options.trainer
        job = entry | {"seed": seed, "steps": options.steps or STEPS[detector], "trainer": trainer}
        missing = [
            item for item in job["arms"].items() if describe_run(job, item[0]) not in recorded
        ]
        jobs += [
            job | {"arms": dict(missing[start : start + options.arms_per_job])}
            for start in range(0, len(missing), options.arms_per_job)
        ]
    return jobs


def run_job(job: dict, sets_directory: Path, deadline: float) -> list[tuple]:
    if time.monotonic() > deadline:
        return []
    script = HERE / ("train_yolov5.py" if job["detector"] == "yolov5" else "train_torchvision.py")
    process = subprocess.run(
        [sys.executable, script, sets_directory],
        input=json.dumps(job),
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=False,
    )
    if process.returncode:
        print(
            f"{job['detector']} on {job['set']}: exit status {process.returncode}", file=sys.stderr
        )
    results = [json.loads(line) for line in process.stdout.splitlines() if line.startswith("{")]
    return [(*describe_run(job, result["arm"]), result["map"]) for result in results]


def print_gains(runs: list[dict[str, str]]) -> None:
    """Print each arm's gain over the `baseline` run of the same seed, steps and trainer."""
    pairs, gains = defaultdict(dict), defaultdict(list)
    for run in runs:
        key = tuple(run[column] for column in ("detector", "trainer", "steps", "set", "seed"))
        pairs[key][run["arm"]] = float(run["map"])
    for key, arms in sorted(pairs.items()):
        for arm in arms.keys() - {"baseline"} if "baseline" in arms else ():
            gains[*key[:-1], arm].append(arms[arm] - arms["baseline"])
    print("| Detector | Trainer | Steps | Set | Arm | Mean gain | By seed |\n" + "|---" * 7 + "|")
    for key, values in sorted(gains.items()):
        by_seed = ", ".join(f"{value:+.1f}" for value in values)
        print("|", " | ".join(key), f"| {statistics.mean(values):+.1f} | {by_seed} |")


def run_benchmark(options: argparse.Namespace) -> None:
    if not options.table.exists():
        options.table.write_text(",".join([*KEY_COLUMNS, "map"]) + "\n")
    deadline = time.monotonic() + options.start_timeout
    with ThreadPoolExecutor(options.jobs) as pool:
        futures = [
            pool.submit(run_job, job, options.sets_directory, deadline)
            for job in list_jobs(options)
        ]
        for future in as_completed(futures):
            with options.table.open("a", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(future.result())
    print_gains(read_runs(options.table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets_directory", type=Path)
    parser.add_argument("plan", type=Path)
    parser.add_argument("--table", type=Path, default=HERE / "results.csv")
    parser.add_argument("--detectors", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--trainer", choices=["reference", "graph"], default="reference")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--jobs", type=int, default=2, help="concurrent processes")
    parser.add_argument("--arms-per-job", type=int, default=16)
    parser.add_argument(
        "--start-timeout",
        type=float,
        default=float("inf"),
        help="start no job after this many seconds",
    )
    run_benchmark(parser.parse_args())
