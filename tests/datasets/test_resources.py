"""Reading on several cores, and with little memory or few file descriptors."""

import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from anchorfit import AnchorfitError, LabelError
from tests.data import (
    ROOT,
    write_file,
    write_yolo,
)
from tests.datasets.helpers import (
    assert_standard_boxes,
    read_paths,
    write_ndjson,
)

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks")


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("text", "times", "limit"),
    [("\n", 600_000, "lines"), ("\r", 600_000, "lines"), ("0 " * 999 + "\n", 4100, "values")],
    ids=["blank", "returns", "values"],
)
def test_a_file_of_too_many_lines_or_values_is_refused(text, times, limit):
    with pytest.raises(LabelError, match=f"a.txt: has more than the limit of .* {limit}"):
        read_paths(write_file("a.txt", text * times))


def test_many_files_of_blank_lines_take_no_more_memory_than_a_few():
    write_yolo(count=30, encode=lambda text: text + "\n" * 400_000)
    assert (
        measure_peak_bytes(lambda: assert_standard_boxes(read_paths("."), images=30)) < 100e6
    )  # 12 million lines


def test_blank_lines_in_a_list_or_ndjson_take_no_memory_of_their_own():
    write_yolo()
    blanks = "  \n" * 1_000_000
    write_file("all.txt", f"images/img_0.jpg\n{blanks}")
    write_file("set.ndjson", write_ndjson().read_text() + blanks)
    for path in ("all.txt", "set.ndjson"):
        assert measure_peak_bytes(lambda path=path: read_paths(path)) < 5 * len(blanks)


@pytest.mark.parametrize("form", [".6f", ".17g", ".3e", "+.4f", "09.4f"])
def test_many_numbers_are_read_exactly_as_python_reads_them(form):
    values = np.random.default_rng(0).uniform(0.01, 0.9, (2000, 4)).tolist()
    texts = [[format(value, form) for value in row] for row in values]
    write_file("a.txt", "".join(f"3\t{'  '.join(row)} \n" for row in texts))
    assert read_paths("a.txt").cxcywh_px.tolist() == [list(map(float, row)) for row in texts]


@on_linux
def test_with_few_descriptors_all_files_are_read_or_none():
    write_yolo(count=40)
    script = """
import resource
from anchorfit import AnchorfitError
from anchorfit.datasets.formats import yolo
from anchorfit.io import parallel
from tests.datasets.helpers import read_paths
parallel.enable_processes()
yolo.FILES_PER_TASK = 1
read_paths(".")
for limit in range(3, 32):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 32))
    try:
        print(len(read_paths(".", skip_bad=True)))
    except AnchorfitError as error:
        print("refused" if "ulimit" in str(error) else error)
"""
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=60,
        check=True,
    )
    assert set(done.stdout.splitlines()) == {"refused", "120"}


@pytest.mark.parametrize("class_number", ["0", "17", "305", "007", "1000"])
def test_rows_of_six_decimals_are_read_exactly_as_python_reads_them(class_number):
    values = np.random.default_rng(0).uniform(0.001, 1, (2000, 4)).tolist()
    texts = [[f"{value:.6f}" for value in row] for row in [*values, [1, 0.5, 1, 1]]]
    labels = read_paths(
        write_file("a.txt", "".join(f"{class_number} {' '.join(r)}\n" for r in texts))
    )
    assert labels.cxcywh_px.tolist() == [list(map(float, row)) for row in texts]
    assert labels.class_numbers == (int(class_number),)


@pytest.mark.parametrize(
    ("name", "head", "cause"),
    [
        ("a.json", '{"images": [], "annotations": [{"id": 1', "zero bytes"),
        ("a.ndjson", '{"type": "dataset"}\n', "longer than the limit"),
        ("list.txt", "a.jpg\n", "longer than the limit"),
        ("a.xml", "<annotation>", "larger than the limit"),
        ("a.txt", "0 0.5 0.5 0.1 0.1\n", "larger than the limit"),
    ],
)
def test_a_zero_filled_tail_is_refused_in_bounded_memory(name, head, cause):
    os.truncate(write_file(name, head), 800 * 2**20)

    def expect_refusal():
        with pytest.raises(AnchorfitError, match=cause):
            read_paths(name)

    assert measure_peak_bytes(expect_refusal) < 100e6


@pytest.mark.parametrize(
    ("name", "template", "record"),
    [
        ("a.json", '{{"images": [], "annotations": [{}{{}}]}}', "{},"),
        ("a.json", '{{"images": [], "annotations": [{}{{}}]}}', '{"image_id":1},'),
        ("a.json", '{{"annotations": [], "images": [{}{{}}]}}', "{},"),
        ("a.ndjson", "{}", "{}\n"),
        ("list.txt", "a.jpg\n{}", "x\n"),
    ],
)
def test_records_without_content_are_refused_past_a_limit(name, template, record):
    with pytest.raises(LabelError, match="limit of 100,000"):
        read_paths(write_file(name, template.format(record * 150_000)))
