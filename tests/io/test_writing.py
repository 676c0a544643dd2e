"""No run loses a file: a write is atomic, and an output replaces only an earlier output."""

import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import anchorfit
from tests import data, models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses devices and signals")
COMMAND = [sys.executable, "-m", "anchorfit"]
LINKS = {"plain": os.rename, "hard-linked": os.link, "symlinked": os.symlink}


@pytest.fixture
def run_fit(run):
    labels, model = data.write_coco_boxes((20, 300, 4)), data.write_file("m.yaml", models.YOLOV5)
    return lambda *arguments: run("fit", labels, "--model", model, "--write", *arguments)


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize("kind", LINKS)
def test_a_failure_at_each_step_leaves_the_old_or_the_new_content(run_fit, kind, error):
    """The nth call into the operating system that concerns a staged file fails, for every n."""
    assert run_fit("--generations", 0).status == 0
    new, contents = Path("m.yaml").read_text(), []
    steps = {"open", "stat", "access", "chown", "chmod", "write", "flush", "fsync", "replace"}
    for failing_call in range(1000):
        for name in {"m.yaml", "real.yaml"} & {*os.listdir()}:
            os.unlink(name)
        LINKS[kind](data.write_file("real.yaml", models.YOLOV5), "m.yaml")
        calls = iter(range(failing_call, -1, -1))

        def inject_failure(frame, event, function, calls=calls):
            if event in ("c_call", "c_return") and function.__name__ in steps:
                callers = (frame, frame.f_back, frame.f_back.f_back)
                is_write = any(
                    caller.f_code.co_filename.endswith("io/writing.py") for caller in callers
                )
                # An OSError means that the call failed; an interrupt may also follow a success.
                is_possible = event == "c_call" or isinstance(error, KeyboardInterrupt)
                if is_write and is_possible and not next(calls):
                    raise error

        sys.setprofile(inject_failure)
        try:
            outcome = run_fit("--generations", 0)
        finally:
            sys.setprofile(None)
        contents.append(Path("m.yaml").read_text())
        assert contents[-1] in (models.YOLOV5, new)
        assert "was not changed" not in outcome.err or contents[-1] == models.YOLOV5
        assert outcome.status != 0 or contents[-1] == new
        assert kind != "hard-linked" or Path("real.yaml").read_text() == models.YOLOV5
        assert Path("m.yaml").is_symlink() == (kind == "symlinked")
        assert not [name for name in os.listdir() if name.startswith(".anchorfit")]
        if next(calls, None) is not None:  # There were fewer calls than `failing_call`.
            break
    assert (contents.count(models.YOLOV5) >= 8, contents[-1]) == (True, new)


def test_a_file_size_limit_leaves_a_hard_linked_model_whole(run_fit):
    os.link("m.yaml", "other.yaml")
    command = [*COMMAND, "fit", "sizes.json", "--model", "m.yaml", "--write"]
    limit = (
        "import resource, os, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    done = subprocess.run([sys.executable, "-c", limit, *command], capture_output=True, text=True)
    assert (done.returncode, "It was not changed" in done.stderr) == (2, True)
    assert Path("m.yaml").read_text() == models.YOLOV5


def test_the_model_is_replaced_last(run_fit):
    assert run_fit("-o", "a.yaml", "--unmatched", "/dev/full").status == 2
    assert Path("m.yaml").read_text() == models.YOLOV5
    assert sorted(os.listdir()) == ["m.yaml", "sizes.json"]


def test_a_read_only_file_is_refused(run_fit):
    os.chmod("m.yaml", 0o444)
    outcome = run_fit()
    assert (outcome.status, "read-only" in outcome.err) == (2, True)
    assert Path("m.yaml").read_text() == models.YOLOV5


def test_mode_and_owner_are_kept(run_fit):
    os.chmod("m.yaml", 0o640)
    if os.geteuid() == 0:
        os.chown("m.yaml", 1234, 5678)
    before = os.stat("m.yaml")
    assert run_fit().status == 0
    after = os.stat("m.yaml")
    assert Path("m.yaml").read_text() != models.YOLOV5
    assert (after.st_mode, after.st_uid, after.st_gid) == (0o100640, before.st_uid, before.st_gid)


def test_sigterm_leaves_no_staged_file():
    script = (
        "import os, anchorfit.cli, anchorfit.cli.commands as commands\n"
        "commands.print_text = lambda *_: os.kill(os.getpid(), 15)\n"
        "anchorfit.cli.main()"
    )
    arguments = [
        "check",
        "yolov5",
        data.SAMPLE,
        "--json",
        "--unmatched",
        data.write_file("a.csv", "old"),
    ]
    assert (
        subprocess.run([sys.executable, "-c", script, *arguments]).returncode
        == 128 + signal.SIGTERM
    )
    assert (os.listdir(), Path("a.csv").read_text()) == (["a.csv"], "old")


def test_a_log_given_as_dev_stdout_keeps_its_earlier_lines():
    arguments = [
        "check",
        "yolov5",
        data.write_coco_boxes((2, 300, 4)),
        "--unmatched",
        "/dev/stdout",
    ]
    with data.write_file("log", "earlier\n").open("a") as log:
        subprocess.run([*COMMAND, *arguments], stdout=log)
    assert Path("log").read_text().startswith("earlier\nplace,")


@pytest.mark.parametrize(
    "content",
    [models.YOLOV5, "labels: [cat, dog]\n", "notes", "\0\1"],
    ids=["model", "yaml", "text", "binary"],
)
def test_a_config_replaces_only_a_config(run, content):
    labels, path = data.write_coco_boxes((20, 300, 4)), data.write_file("a.yaml", content)
    assert run("fit", labels, "-o", path).status == 2
    with pytest.raises(anchorfit.OptionError, match="not an anchorfit config"):
        anchorfit.save(anchorfit.fit(labels), path)
    assert path.read_text() == content


def test_a_config_replaces_an_empty_file_and_keeps_its_settings_when_refitted(run):
    labels, path = data.write_coco_boxes((20, 300, 4)), data.write_file("a.yaml", "")
    assert run("fit", labels, "-o", path).status == 0
    path.write_text(path.read_text() + "min_recall: 0.995\n")
    assert run("fit", labels, "--model", path, "-o", path, "--imgsz", 960).status == 0
    assert (
        yaml.safe_load(path.read_text()).items()
        >= {"min_recall": 0.995, "imgsz": [960, 960]}.items()
    )


@pytest.mark.parametrize(
    "target", ["train/labels/img_0.txt", "train/images/img_0.jpg", "other/a.png", "m.yaml"]
)
@pytest.mark.parametrize(
    ("option", "name"),
    [("-o", "o.yaml"), ("--unmatched", "o.csv"), ("--html", "o.html"), ("--plot", "o.png")],
)
def test_a_symlink_to_a_label_an_image_or_a_model_is_refused(run, option, name, target):
    data.write_yolo("train")
    data.write_file("other/a.png", data.encode_image(form="PNG"))
    data.write_file("m.yaml", models.YOLOV5)
    before = Path(target).read_bytes()
    os.symlink(target, name)
    assert (run("fit", "train", option, name).status, Path(target).read_bytes()) == (2, before)


@pytest.mark.parametrize("name", ["o.csv", "o.html", "o.png", "o.svg", "o.yaml"])
def test_an_output_replaces_an_earlier_one(name):
    anchorfit.save(anchorfit.check("yolov5", [[3, 3]]), name)
    before = Path(name).read_bytes()
    anchorfit.save(anchorfit.check("yolov7", [[4, 3]]), name)
    assert Path(name).read_bytes() != before


def test_an_unwritable_directory_is_found_before_the_labels_are_read(run):
    outcome = run("fit", "no-such-labels", "-o", "/proc/a.yaml")
    assert (outcome.status, "/proc/a.yaml: cannot be written" in outcome.err) == (2, True)
