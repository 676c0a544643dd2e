import errno
import os
import shlex
import signal
import subprocess
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock, patch

import numpy as np
import pytest
import yaml

import anchorfit
from tests import data, models

ROWS = [[5, 6.5, 7, 8], [30, 40, 50, 60], [100, 200, 300, 400]]
SQUARES = "sizes: [[32], [64], [128], [256], [512]]\naspect_ratios: [[1]]\n"
WRITTEN = """anchors:
  - [5, 6.5, 7, 8]  # finest
  # the middle one
  - [30, 40, 50, 60]
  - [100, 200, 300, 400]  # coarsest
"""


def format_comment(mask):
    return f"# Before anchorfit: mask={mask} anchors={models.TINY_ANCHORS.replace(' ', '')}\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_writing_into_a_yaml_changes_no_other_byte(newline):
    def encode_text(text):
        return (
            b"\xef\xbb\xbf# caf\xe9 \xe5\x86\x99\n".replace(b"\n", newline.encode())
            + text.replace("\n", newline).encode()
        )

    path = data.write_file("model.yaml", encode_text(models.YOLOV5))
    path.chmod(0o640)
    Path("link.yaml").symlink_to(path)
    assert anchorfit.write_into(data.write_config(ROWS), "link.yaml")
    assert path.read_bytes() == encode_text(models.YOLOV5.replace(models.ROWS, WRITTEN))
    assert (path.stat().st_mode & 0o777, Path("link.yaml").is_symlink()) == (0o640, True)


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("name", ["m.yaml", "m.cfg"])
def test_writing_keeps_the_encoding(name, codec, mark):
    def encode_text(text):
        return f"{mark}#  caf\xe9 \U0001f697\n{text}".replace("\n", "\r\n").encode(codec)

    if name == "m.yaml":
        before, after = models.YOLOV5, models.YOLOV5.replace(models.ROWS, WRITTEN)
    else:
        before = models.build_cfg(("3,4,5", "1,2,3"))
        after = models.build_cfg().replace("mask = 0", f"{format_comment('1,2,3')}mask = 0")
    path = data.write_file(name, encode_text(before))
    anchorfit.write_into(data.write_config(ROWS) if name == "m.yaml" else "yolov3-tiny", path)
    assert path.read_bytes() == encode_text(after)


@pytest.mark.parametrize(
    "rows",
    [
        "anchors: [[1, 2], [3, 4], [5, 6]]\n",
        "anchors:\n- - 1\n  - 2\n- [3, 4]\n- - 5\n  - 6  # end\n",
        "anchors:\n  - [1, 2]  # only\n",
        "anchors:\n" + "  - [1, 2]\n" * 5,
    ],
    ids=["flow", "block", "too-few", "too-many"],
)
def test_any_layout_of_rows_can_be_replaced(rows):
    path = data.write_file("model.yaml", models.YOLOV5.replace(models.ROWS, rows))
    anchorfit.write_into(data.write_config(ROWS), path)
    assert yaml.safe_load(path.read_text()) == yaml.safe_load(models.YOLOV5) | {"anchors": ROWS}


def test_writing_into_a_cfg_sets_masks_num_and_filters():
    path = data.write_file(
        "a.cfg", models.build_cfg(("3,4,5", "1,2,3"), classes=1).replace("\n", "\r\n")
    )
    anchorfit.write_into(
        data.write_config([[5, 6, 7, 8], [90, 100, 200, 300]], "yolov3-tiny"), path
    )
    expected = models.build_cfg(
        ("2,3", "0,1"), classes=1, filters=12, anchors="5,6,  7,8,  90,100,  200,300", num=4
    )
    expected = expected.replace("mask = 2", f"{format_comment('3,4,5')}mask = 2")
    expected = expected.replace("mask = 0", f"{format_comment('1,2,3')}mask = 0")
    assert path.read_bytes() == expected.replace("\n", "\r\n").encode()


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("m.yaml", models.YOLOV5, "--cfg m.yaml"),
        ("m.cfg", models.build_cfg(), "train obj.data m.cfg"),
    ],
)
def test_write_then_read_gives_the_same_anchors_and_scores(run, name, text, advice):
    fitted = run("fit", data.SAMPLE, "--model", data.write_file(name, text), "--write", "--json")
    checked = run("check", name, data.SAMPLE, "--json").json
    assert (checked["anchors"], checked["metrics"]) == (
        fitted.json["anchors"],
        fitted.json["metrics"],
    )
    assert advice in fitted.json["next"][-1]["command"]


def test_kept_anchors_leave_the_file_untouched(run):
    before = data.write_file("m.yaml", models.YOLOV5).stat()
    outcome = run(
        "fit", data.write_coco_boxes((20, 40, 40)), "--model", "m.yaml", "--auto", "--write"
    )
    assert outcome.err.startswith("KEEP")
    after = Path("m.yaml").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_full_disk_leaves_the_old_file_intact(run):
    path = data.write_file("m.yaml", models.YOLOV5)
    with patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")):
        outcome = run("fit", data.SAMPLE, "--model", path, "--write")
    assert (outcome.status, path.read_text(), os.listdir()) == (2, models.YOLOV5, ["m.yaml"])
    assert "No space left" in outcome.err


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_a_kill_while_writing_leaves_the_old_file_intact():
    path = data.write_file("m.yaml", models.YOLOV5)
    script = (
        "import os, anchorfit; os.fsync = lambda _: os.kill(os.getpid(), 9); "
        "anchorfit.write_into('yolov7', 'm.yaml')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert path.read_text() == models.YOLOV5


@pytest.mark.parametrize("config", ["yolov5", "yolov3", "retinanet"])
def test_a_cfg_refuses_anchors_of_another_rule_or_layout(run, config):
    outcome = run("export", config, "--into", data.write_file("a.cfg", models.build_cfg()))
    assert (outcome.status, Path("a.cfg").read_text()) == (2, models.build_cfg())
    assert "anchorfit fit LABELS --model a.cfg --write" in outcome.err


@pytest.mark.parametrize(
    ("options", "target", "name"),
    [
        ({}, "yolov5", "m.yaml"),
        ({"detector": "yolov7"}, "yolov7", "m.yaml"),
        ({"detector": "yolov3", "resize": "letterbox"}, "keras-yolo3", "m.txt"),
        ({"detector": "retinanet", "framework": "detectron2"}, "detectron2", "m.yaml"),
        ({"detector": "faster-rcnn", "framework": "detectron2"}, "detectron2", "m.yaml"),
    ],
)
def test_an_export_reads_back_the_same(options, target, name):
    report = anchorfit.fit(data.SAMPLE, generations=1, **options)
    again = anchorfit.check(data.write_file(name, anchorfit.export(report, to=target)), data.SAMPLE)
    assert (again.anchors, again.metrics.recall) == (report.anchors, report.metrics.recall)


def test_darknet_export_gives_each_head_its_mask():
    text = anchorfit.export("yolov3-tiny", to="darknet")
    assert f"mask = 0,1,2\nanchors = {models.TINY_ANCHORS}\nnum=6" in text
    assert "anchors = 0.57273,0.677385,  1.87446," in anchorfit.export("yolov2", to="darknet")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        (
            "faster-rcnn-fpn",
            {"sizes": [[32], [64], [128], [256], [512]], "aspect_ratios": [[0.5, 1, 2]] * 5},
        ),
        (
            "ssd300",
            {
                "aspect_ratios": [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
                "scales": [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
                "steps": [8, 16, 32, 64, 100, 300],
            },
        ),
    ],
)
def test_torchvision_export_is_python(name, arguments):
    module, scope = types.SimpleNamespace(AnchorGenerator=dict, DefaultBoxGenerator=dict), {}
    with patch.dict(sys.modules, {"torchvision.models.detection.anchor_utils": module}):
        exec(anchorfit.export(name, to="torchvision"), scope)
    assert scope["anchor_generator"] == arguments


@pytest.mark.parametrize(
    ("name", "target", "expected"),
    [
        ("retinanet", "torchvision", " bg_iou_thresh=0.27,\n        fg_iou_thresh=0.43,"),
        ("mask-rcnn", "torchvision", "rpn_bg_iou_thresh=0.27,\n        rpn_fg_iou_thresh=0.43,"),
        ("retinanet", "detectron2", "RETINANET:\n    IOU_THRESHOLDS: [0.27, 0.43]"),
        ("retinanet", "mmdet", "train_cfg=dict(assigner=dict(neg_iou_thr=0.27, pos_iou_thr=0.43"),
        ("mask-rcnn", "mmdet", "rpn=dict(assigner=dict(neg_iou_thr=0.27, pos_iou_thr=0.43"),
    ],
)
def test_an_export_keeps_the_thresholds(name, target, expected):
    path = data.write_file("a.yaml", f"detector: {name}\n{SQUARES}iou_thresholds: [0.27, 0.43]\n")
    assert expected in anchorfit.export(path, to=target)


def test_strides_that_are_not_the_stock_ones_are_kept_or_refused():
    path = data.write_file("a.yaml", f"detector: retinanet\n{SQUARES}strides: [4, 8, 16, 32, 64]\n")
    assert '["p2", "p3", "p4", "p5", "p6"]' in anchorfit.export(path, to="detectron2")
    assert "for stride in [4, 8, 16, 32, 64]" in anchorfit.export(path, to="torchvision")
    with pytest.raises(anchorfit.ConfigError, match=r"\[8, 16, 32, 64, 128\], not \[4, 8"):
        anchorfit.export(path, to="mmdet")
    with pytest.raises(anchorfit.ConfigError, match="no features"):
        anchorfit.export(path, to="detectron2", strides=(4, 8, 16, 32, 60))


def test_a_yolo_export_keeps_what_matching_depends_on():
    assert anchorfit.export("yolov4", to="darknet").count("iou_thresh=0.213\n") == 3
    path = data.write_file(
        "a.yaml", f"anchorfit: 1\nanchors: {ROWS}\nimgsz: [300, 200]\nanchor_t: 3\n"
    )
    assert "--img 320, and `anchor_t: 3`" in anchorfit.export(path, to="yolov5")


def test_decoder_targets_are_reached():
    assert anchorfit.export(data.write_config(ROWS), to="text").split()[:3] == ["5", "6.5", "7"]


def test_mmdet_export_has_a_base_size_for_each_level():
    sizes = [[12, 18], [64, 96], [128, 192], [256, 384], [512, 768]]
    text = f"detector: retinanet\nsizes: {sizes}\naspect_ratios: [[1]]\ncell_centre: 0.5\n"
    scope = {}
    exec(anchorfit.export(data.write_file("a.yaml", text), to="mmdet"), scope)
    generator = scope["model"]["bbox_head"]["anchor_generator"]
    assert (generator["base_sizes"], generator["scales"]) == ([12, 64, 128, 256, 512], [1, 1.5])
    assert generator["centers"][:2] == [[4, 4], [8, 8]]
    assert scope["model"]["train_cfg"]["allowed_border"] == -1
    with pytest.raises(anchorfit.ConfigError, match="shares scales"):
        anchorfit.export(data.write_file("a.yaml", text.replace("18]", "19]")), to="mmdet")


@pytest.mark.parametrize(("name", "target"), [("retinanet", "detectron2"), ("yolov7", "yolov5")])
def test_export_to_another_framework_warns(run, name, target):
    assert f"--framework {target}" in run("export", name, "--to", target).err
    assert run("export", name, "--to", "yolov7" if name == "yolov7" else "torchvision").err == ""


def test_export_applies_the_gate_of_the_target(run):
    # YOLOv5's loader keeps aspect ratios under 100, and YOLOv7's those under 20.
    run("fit", data.write_coco_boxes((20, 300, 10)), "-o", "a.yaml")
    assert run("export", "a.yaml", "--to", "yolov5").err == ""
    assert "fail the gate for yolov7: 0.00%" in run("export", "a.yaml", "--to", "yolov7").err


def test_torchvision_export_loads_the_pretrained_tensors_that_fit():
    def build_state(**shapes):
        return {name: np.zeros(shape) for name, shape in shapes.items()}

    torchvision, scope = MagicMock(), {}
    builder = torchvision.detection.retinanet_resnet50_fpn
    builder().state_dict.return_value = build_state(backbone=3, tower=2, classifier=91)
    torchvision.detection.RetinaNet().state_dict.return_value = build_state(
        backbone=3, tower=2, classifier=5
    )
    names = "torch", "torchvision.models", "torchvision.models.detection.anchor_utils"
    with patch.dict(sys.modules, dict.fromkeys(names, torchvision)):
        exec(anchorfit.export("retinanet", to="torchvision"), scope)
        model = scope["build_pretrained_model"](5)
    builder.assert_called_with(weights="DEFAULT")
    assert list(model.load_state_dict.call_args.args[0]) == ["backbone", "tower"]


@pytest.mark.parametrize(
    ("options", "target"),
    [
        (["--resize", "stretch"], "yolov5"),
        ([], "darknet"),
        ([], "torchvision"),
        (["--detector", "yolov3"], "keras-yolo3"),
        (["--detector", "yolov3-tiny", "--resize", "letterbox"], "keras-yolo3"),
        (["--detector", "retinanet"], "mmdet"),
        (["--detector", "ssd300"], "detectron2"),
    ],
)
def test_a_refusal_gives_a_fit_command_that_works(run, options, target):
    run("fit", data.SAMPLE, "-o", "a.yaml", "--generations", 1, *options)
    refusal = run("export", "a.yaml", "--to", target)
    assert (refusal.status, refusal.out) == (2, "")
    run(*shlex.split(refusal.err.splitlines()[-1])[1:], "-o", "a.yaml", "--generations", 1)
    assert run("export", "a.yaml", "--to", target).status == 0
