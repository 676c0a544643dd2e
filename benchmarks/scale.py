"""Time and memory of a plain fit on data sets of different sizes, each against the first.

Usage: python benchmarks/scale.py LABELS LARGER_LABELS ...
"""

import sys

from timing import ANCHORFIT, measure_megabytes, measure_seconds, print_row

if __name__ == "__main__":
    print_row("Labels", "Seconds", "Against the first", "MB")
    commands = [[*ANCHORFIT, "fit", path] for path in sys.argv[1:]]
    times = [measure_seconds(command, runs=3)[0] for command in commands]
    for command, time in zip(commands, times, strict=True):
        print_row(command[-1], time, f"{time / times[0]:.1f}x", f"{measure_megabytes(command):.0f}")
