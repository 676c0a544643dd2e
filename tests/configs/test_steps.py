import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import anchorfit
from anchorfit.detectors.presets import PRESETS
from tests import data, models

pytestmark = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
DATA = "my set/data.yaml"
HYP = "lr0: 0.01\nanchor_t: 4.0  # limit\nscale: 0.5\n"


@pytest.fixture(autouse=True)
def _create_dataset():
    root = data.write_yolo("my set").resolve()
    data.write_file(DATA, f"train: {root}/images\nval: {root}/images\nnc: 2\nnames: [cat, dog]\n")


def list_commands(run, *arguments):
    outcome = run(*arguments, "--json")
    assert outcome.status == 0, outcome.err
    return [step["command"] for step in outcome.json["next"]]


def run_steps(commands):
    """Run all but the trainer's command in a shell, and return that command's words."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in commands[:-1]:
        subprocess.run(["bash", "-ec", command], check=True, env=os.environ | {"PATH": path})
    return shlex.split(commands[-1])


def get_option(words, name):
    return words[words.index(name) + 1]


@pytest.mark.parametrize(
    ("settings", "head", "program", "weights"),
    [
        ("width_multiple: 0.25\n", "Detect", "train.py", "yolov5n.pt"),
        ("width_multiple: 1.0\n", "Segment", "segment/train.py", "yolov5l-seg.pt"),
        ("width_multiple: 0.1\n", "Detect", "train.py", ""),
    ],
)
def test_training_command_has_weights_of_the_model_size(run, settings, head, program, weights):
    model = data.write_file("it's.yaml", settings + models.YOLOV5.replace("Detect", head))
    commands = list_commands(run, "fit", DATA, "--model", model, "--imgsz", 950, "--write")
    expected = ["python", program, "--data", DATA, "--weights", weights, "--cfg", "it's.yaml"]
    assert [*map(shlex.split, commands)] == [[*expected, "--img", "960", "--noautoanchor"]]


@pytest.mark.parametrize(
    ("options", "stock_file", "program", "weights"),
    [
        ([], "models/yolov5s.yaml", "train.py", "yolov5s.pt"),
        (["--strides", "4,8,16,32"], "models/hub/yolov5-p2.yaml", "train.py", "yolov5l.pt"),
        (["--detector", "yolov5-p6"], "models/hub/yolov5s6.yaml", "train.py", "yolov5s6.pt"),
        (["--model", "best.pt"], "models/yolov5m.yaml", "train.py", "best.pt"),
        (
            ["--detector", "yolov7", "--strides", "8,16,32,64"],
            "cfg/training/yolov7-w6.yaml",
            "train_aux.py",
            "yolov7-w6.pt",
        ),
    ],
)
def test_steps_without_a_model_file_copy_the_stock_one(run, options, stock_file, program, weights):
    models.write_checkpoint()
    existing = data.write_file(f"{Path(stock_file).stem}-anchors.yaml", "the user's own")
    fitted = run("fit", DATA, "--force", "-o", "a.yaml", "--json", *options).json
    text = models.build_yolo_yaml(fitted["strides"])
    data.write_file(stock_file, text)
    words = run_steps([step["command"] for step in fitted["next"]])
    assert (words[1], get_option(words, "--weights")) == (program, weights)
    assert anchorfit.compare("a.yaml", get_option(words, "--cfg")).ok
    assert (Path(stock_file).read_text(), existing.read_text()) == (text, "the user's own")


@pytest.mark.parametrize("options", [[], ["--hyp", "own.yaml"]])
def test_steps_write_a_hyp_file_with_the_scored_settings(run, options):
    data.write_file("data/hyps/hyp.scratch-low.yaml", HYP)
    data.write_file("own.yaml", "lr0: 0.5\nanchor_t: 3\nscale: 0.9\n")
    model = data.write_file("m.yaml", models.YOLOV5)
    arguments = "fit", DATA, "--model", model, "--write", "--anchor-t", 2.5, *options
    hyp = get_option(run_steps(list_commands(run, *arguments)), "--hyp")
    expected = {"lr0": 0.5, "scale": 0.9} if options else {"lr0": 0.01, "scale": 0.5}
    assert yaml.safe_load(Path(hyp).read_text()) == expected | {"anchor_t": 2.5}


def test_hyp_file_with_the_scored_settings_is_passed_on(run):
    model, hyp = (
        data.write_file("m.yaml", models.YOLOV5),
        data.write_file("own.yaml", "anchor_t: 3\nscale: 0.9"),
    )
    (command,) = list_commands(run, "fit", DATA, "--model", model, "--write", "--hyp", hyp)
    assert command.endswith(" --hyp own.yaml")


def test_install_step_keeps_the_strides_of_a_fork(run):
    model = data.write_file("-fork.yaml", models.YOLOV5.replace("Focus", "MyStem"))
    outcome = run("fit", DATA, f"--model={model}", "--strides", "8,16,32", "--force", "--json")
    steps = outcome.json["next"]
    run_steps([step["command"] for step in steps])
    assert anchorfit.compare("anchors.yaml", model, strides=(8, 16, 32)).ok
    assert "check --same-as" in steps[-2]["reason"]


def test_darknet_steps_set_the_size_even_if_the_anchors_stay(run):
    images = sorted(Path("my set/images").iterdir())
    for image in images:
        data.write_file(f"obj/{image.name}", image.read_bytes())
        shutil.copy(f"my set/labels/{image.stem}.txt", "obj")
    data.write_file("train.txt", "".join(f"obj/{image.name}\n" for image in images))
    data.write_file("obj.data", "classes=2\ntrain=train.txt\n")
    cfg = data.write_file("m.cfg", models.build_cfg(classes=2, filters=21))
    commands = list_commands(run, "fit", "obj.data", "--model", cfg, "--imgsz", 512, "--auto")
    assert run_steps(commands) == "./darknet detector train obj.data m.cfg -dont_show".split()
    assert "\nwidth=512\nheight=512\n" in cfg.read_text()


def test_anchors_file_is_never_the_target_of_into(run):
    model = data.write_file("a.txt", models.TINY_ANCHORS)
    commands = list_commands(run, "fit", data.write_coco(), "--model", model, "-o", "a.yaml")
    assert commands[0] == "anchorfit export a.yaml --to darknet"


@pytest.mark.parametrize(
    "preset",
    [preset for presets in PRESETS.values() for preset in presets if preset.finer_stride],
    ids=lambda preset: f"{preset.name}-{preset.framework}",
)
def test_every_finer_level_can_be_exported(preset):
    strides = (preset.finer_stride, *preset.strides)
    text = anchorfit.export(
        preset.name, to=preset.framework, framework=preset.framework, strides=strides
    )
    expected = {"yolov5": "# stride 4", "torchvision": "Add P2", "detectron2": '"res2"'}
    assert expected.get(preset.framework, "2") in text


def test_plain_fit_imports_no_other_syntax():
    script = (
        f"import sys, anchorfit; assert anchorfit.fit({DATA!r}).next; "
        "print(*(name for name in sys.modules if name.startswith('anchorfit.configs.')))"
    )
    names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "anchorfit.configs.yolo_yaml" in names
    assert not {name.split(".")[2] for name in names} & {"darknet", "detectron2", "ports"}
