"""The manual's commands and examples run as shown."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from anchorfit.cli import cli
from tests.data import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def _copy_examples(_use_empty_directory):
    for name in ("sample_labels", "configs"):
        shutil.copytree(ROOT / name, name)


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if find_blocks(p, "sh")], ids=lambda page: page.name
)
def test_commands_exit_as_the_page_says(page):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for line in "".join(find_blocks(page, "sh")).splitlines():
        command = ["bash", "-o", "pipefail", "-c", line]
        done = subprocess.run(command, capture_output=True, env=os.environ | {"PATH": path})
        assert done.returncode == ("# exits 1" in line), (line, done.stderr)


def test_the_python_examples_run():
    scope = {}
    exec("".join(find_blocks(ROOT / "docs" / "python.md", "python")), scope)
    assert len(scope["anchors"]) == 120_087
    assert scope["poles"].verdict.code == "use-fitted"
    assert [
        len(s) * len(r) for s, r in zip(scope["sizes"], scope["aspect_ratios"], strict=True)
    ] == [9] * 5


def test_the_readme_shows_the_report_of_a_real_run(run):
    shown = find_blocks(ROOT / "README.md", "text")[0].splitlines()
    printed = run("fit", "sample_labels/", "-o", "anchors.yaml").err.splitlines()
    assert shown[1:] == printed


def test_every_option_is_documented():
    manual = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    names = {name for command in cli.commands.values() for p in command.params for name in p.opts}
    assert [name for name in names if name[0] == "-" and f"`{name}" not in manual] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
