"""Time whole processes, and measure their memory with all their workers. Linux only."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

ANCHORFIT = [sys.executable, "-m", "anchorfit"]
_QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def build_python_command(code, *arguments):
    return [sys.executable, "-c", code, *arguments]


def time_process(command, **options):
    start = time.perf_counter()
    status = subprocess.run(command, **_QUIET, **options).returncode
    # Status 1 is a failed gate, which is a finished run.
    if status != 0 and not (status == 1 and command[3:4] in (["check"], ["fit"])):
        raise SystemExit(f"exit status {status}: {command}")
    return time.perf_counter() - start


def measure_seconds(*commands, runs=5, **options):
    """The median time of each command, run alternately after a first round that warms the cache."""
    rounds = [[time_process(command, **options) for command in commands] for _ in range(runs + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def measure_megabytes(command):
    """The peak of the summed proportional set size, sampled in a run that is not timed."""
    peak = 0
    with subprocess.Popen(command, **_QUIET) as process:
        while process.poll() is None:
            with suppress(OSError, IndexError):
                children = (
                    Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                )
                rollups = [
                    Path(f"/proc/{pid}/smaps_rollup").read_text()
                    for pid in (process.pid, *children)
                ]
                peak = max(peak, sum(int(text.split("Pss:")[1].split()[0]) for text in rollups))
            time.sleep(0.005)
    return peak * 1024 / 1e6


def build_read_command(*directories, then="data", head=-1):
    """A floor: import numpy, then read each file's bytes on one core and do `then` with them."""
    code = (
        "import os, sys, numpy\nfrom xml.etree import ElementTree\n"
        "for directory in sys.argv[1:]:\n"
        "    for name in sorted(os.listdir(directory)):\n"
        "        with open(directory + '/' + name, 'rb', buffering=0) as file:\n"
        f"            data = file.read({head} if name.endswith('.jpg') else -1)\n"
        f"        {then}\n"
    )
    return build_python_command(code, *map(os.fspath, directories))


def print_row(*cells):
    print(
        "|",
        " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )
