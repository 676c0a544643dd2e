import csv
import os
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

import anchorfit
from tests import data

NAMES = ["<script>document.title='ran'</script>", "=1+1", "$x^$", "电线", "\x1b[2J\nwiped"]


@pytest.fixture
def unsafe_names_report():
    """A report in which every class is missed, and so is named everywhere."""
    return anchorfit.check("yolov5", [[213, 5]] * 50, classes=NAMES * 10)


def test_names_cannot_control_the_terminal(unsafe_names_report):
    text = anchorfit.to_text(unsafe_names_report)
    assert "\x1b" not in text
    assert r"\x1b[2J\nwiped" in text


def test_names_stay_text_in_a_spreadsheet(unsafe_names_report):
    anchorfit.save(unsafe_names_report, "u.csv")
    rows = csv.DictReader(Path("u.csv").read_text(encoding="utf-8").splitlines())
    assert [row["class"] for row in rows][:4] == [NAMES[0], "'=1+1", "$x^$", "电线"]


@pytest.mark.filterwarnings("error:Glyph")
def test_names_break_no_plot(unsafe_names_report):
    anchorfit.save(unsafe_names_report, "a.png")
    anchorfit.save(unsafe_names_report, "a.svg")
    with Image.open("a.png") as image:
        assert image.width > 1000
    assert {"$x^$", "电线"} <= set(ElementTree.parse("a.svg").getroot().itertext())


def test_the_page_is_one_file_and_names_stay_text(unsafe_names_report):
    anchorfit.save(unsafe_names_report, "a.html")
    page = Path("a.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert [source[:5] for source in re.findall(r'(?:src|href)="([^"]*)"', page)] == ["data:"] * 4


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_loads_in_a_browser(unsafe_names_report, tmp_path):
    anchorfit.save(unsafe_names_report, "a.html")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        *flags,
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "a.html").as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, timeout=120, check=True).stdout.decode()
    assert "<title>anchorfit report</title>" in dom
    assert "<td>电线</td>" in dom
    assert dom.count("<img") == 4


@pytest.mark.parametrize(
    "command",
    [
        "fit --detector ssd300 --generations 1 --min-recall 0 --min-class-recall 0",
        "check fcos --min-recall 0 --min-class-recall 0",
        "sweep -n 3,6 --imgsz 320,640",
    ],
)
def test_every_command_draws(run, command):
    assert run(*command.split(), data.SAMPLE, "--plot", "a.svg", "--html", "a.html").status == 0
    assert ElementTree.parse("a.svg").getroot().tag.endswith("svg")
    assert "204 boxes" in Path("a.html").read_text(encoding="utf-8")
