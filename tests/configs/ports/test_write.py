import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest

import anchorfit
from anchorfit.detectors.presets import PRESETS
from anchorfit.errors import ConfigError
from tests.configs.ports.samples import (
    FPN_PIPELINE,
    HPARAMS,
    MODEL_FILES,
    PROJECT,
    SSD_PIPELINE,
    write_text,
    write_wide_boxes,
)

FRAMEWORKS = ("keras-retinanet", "automl", "zylo117", "matterport", "tensorflow")
PORTS = [
    (preset.name, preset.framework)
    for presets in PRESETS.values()
    for preset in presets
    if preset.framework in FRAMEWORKS
]
QUICK = "--generations", 1


def run_next_steps(run, result):
    """Run each anchorfit command that a result suggests, and return the last one's result."""
    commands = [shlex.split(step["command"]) for step in result.json["next"]]
    results = [run(*words[1:]) for words in commands if words[0] == "anchorfit"]
    assert results
    assert [each.status for each in results] == [0] * len(results), results[-1].err
    return results[-1]


def write_config(detector, framework, **values):
    values = {"anchor_scale": [4] * 5, "scales": [1], "aspect_ratios": [1, 2]} | values
    lines = (f"{key}: {value}\n" for key, value in values.items())
    return write_text(
        "anchors.yaml", f"detector: {detector}\nframework: {framework}\n{''.join(lines)}"
    )


@pytest.mark.parametrize(("name", "framework"), PORTS)
def test_a_fit_gains_recall_and_survives_a_pipe_and_its_next_steps(run, name, framework):
    arguments = "fit", write_wide_boxes(), "--detector", name, "--framework", framework, *QUICK
    stock = anchorfit.check(name, "boxes.json", framework=framework).metrics
    fitted = run(*arguments, "--json")
    assert fitted.json["metrics"]["mean_iou"] > stock.mean_iou + 0.1
    checked = run("check", "-", "--json", stdin=fitted.json["config"])
    assert checked.status == 0
    assert checked.json["metrics"]["mean_iou"] == fitted.json["metrics"]["mean_iou"]
    assert run_next_steps(run, fitted).out


@pytest.mark.parametrize(
    ("name", "framework", "path", "options"),
    [
        (
            "retinanet",
            "keras-retinanet",
            "config.ini",
            {"strides": (4, 8, 16, 32), "num_anchors": 8},
        ),
        ("efficientdet-lite0", "automl", "hparams.yaml", {"imgsz": (500, 300), "num_anchors": 4}),
        ("efficientdet-d7", "zylo117", "project.yml", {"num_anchors": 2}),
        ("ssd-mobilenet", "tensorflow", "ssd.config", {"imgsz": (500, 300)}),
        ("ssd-fpnlite", "tensorflow", "fpn.config", {"resize": "letterbox", "num_anchors": 9}),
    ],
)
def test_an_export_reads_back_as_the_anchors_that_were_scored(name, framework, path, options):
    report = anchorfit.fit(
        write_wide_boxes(), detector=name, framework=framework, generations=1, force=True, **options
    )
    text = anchorfit.export(report, to=framework)
    if framework == "tensorflow":
        rest = (
            line
            for line in MODEL_FILES[path].splitlines()
            if "similarity" in line or "type" in line
        )
        text = f"model {{ ssd {{\n{text}{''.join(rest)}}} }}"
    exported = anchorfit.tile(write_text(path, text), detector=name)
    np.testing.assert_array_equal(exported, anchorfit.tile(report))


def test_matterport_attributes_are_python_with_one_size_a_level():
    config = write_config(
        "mask-rcnn", "matterport", anchor_scale=[2.5, 4, 8, 8, 8], imgsz=[512, 400]
    )
    attributes = runpy.run_path(write_text("a.py", anchorfit.export(config, to="matterport")))
    assert attributes["RPN_ANCHOR_SCALES"] == [10, 32, 128, 256, 512]
    assert attributes["RPN_ANCHOR_RATIOS"] == [1, 2]
    assert (attributes["IMAGE_MIN_DIM"], attributes["IMAGE_MAX_DIM"]) == (400, 512)


def test_matterport_needs_a_long_side_that_is_a_multiple_of_64(run):
    result = run(
        "check", "mask-rcnn", write_wide_boxes(), "--framework", "matterport", "--imgsz", "1000x800"
    )
    assert result.status == 1
    assert "multiples of 64" in " ".join(result.out.split())


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("path", MODEL_FILES)
def test_a_write_changes_only_the_anchors(run, path, newline):
    before = MODEL_FILES[path].replace("\n", newline)
    arguments = "fit", write_wide_boxes(), "--model", write_text(path, before), *QUICK
    assert run(*arguments, "--write", "--force", "-o", "anchors.yaml").status in (0, 1)
    after = Path(path).read_bytes().decode()
    assert after != before
    np.testing.assert_array_equal(anchorfit.tile(path), anchorfit.tile("anchors.yaml"))
    for line in before.split(newline):
        assert line.partition("#")[2] in after
        words = ("scale", "atios", "sizes ", "  - ")
        assert line + newline in after or any(word in line for word in words)
    assert "scales = unrelated" in after or path != "config.ini"
    assert after.count("\n") == after.count(newline)
    assert not anchorfit.write_into("anchors.yaml", path, force=True)


@pytest.mark.parametrize("path", MODEL_FILES)
def test_writing_a_files_own_anchors_changes_nothing(path):
    assert not anchorfit.write_into(write_text(path, MODEL_FILES[path]), path)


@pytest.mark.parametrize(("path", "text"), [("a.yaml", HPARAMS), ("a.config", FPN_PIPELINE)])
def test_the_next_steps_install_a_changed_input_size(run, path, text):
    arguments = "fit", write_wide_boxes(), "--model", write_text(path, text), "--imgsz", 768
    run_next_steps(run, run(*arguments, *QUICK, "--json"))
    assert anchorfit.check(path, "boxes.json").detector.resize.imgsz == (768, 768)


def test_a_write_keeps_the_files_box_limit():
    anchorfit.write_into("efficientdet-d0", write_text("a.yaml", HPARAMS))
    assert "max_instances_per_image: 300" in Path("a.yaml").read_text()


def test_a_project_file_takes_the_anchors_of_any_model(run):
    arguments = "--model", write_text("bolts.yml", PROJECT), "--detector", "efficientdet-d7"
    result = run("fit", write_wide_boxes(), *arguments, *QUICK, "--write", "--json", "-o", "a.yaml")
    assert result.json["next"][-1]["command"] == "python train.py -c 7 --project=bolts"
    written = anchorfit.tile("bolts.yml", detector="efficientdet-d7")
    np.testing.assert_array_equal(written, anchorfit.tile("a.yaml"))


def test_another_resizer_is_not_written():
    config = write_text(
        "a.yaml",
        anchorfit.to_yaml(anchorfit.check("ssd-mobilenet", write_wide_boxes(), resize="letterbox")),
    )
    with pytest.raises(ConfigError, match="would have `resize` stretch"):
        anchorfit.write_into(config, write_text("a.config", SSD_PIPELINE), force=True)
    assert Path("a.config").read_text() == SSD_PIPELINE


@pytest.mark.parametrize(
    ("name", "framework", "values", "message"),
    [
        ("retinanet", "keras-retinanet", {"anchor_scale": [4.1] * 5}, "`anchor_scale`"),
        ("retinanet", "keras-retinanet", {"aspect_ratios": [[1, 2]]}, "`ratios`"),
        ("retinanet", "keras-retinanet", {"iou_thresholds": [0.3, 0.4]}, "`iou_thresholds`"),
        ("retinanet", "keras-retinanet", {"strides": [16, 32, 64, 128, 256]}, "`levels`"),
        ("efficientdet-d0", "automl", {"scales": [1, 1.5]}, r"`scales`.*1\.414214"),
        (
            "efficientdet-d0",
            "automl",
            {"strides": [8, 16, 32, 64, 100]},
            "`anchor_scale`|`strides`",
        ),
        ("efficientdet-d0", "automl", {"cell_centre": 0}, "`cell_centre`"),
        (
            "efficientdet-d0",
            "zylo117",
            {"anchor_scale": [3] * 5, "aspect_ratios": [[1, 1]]},
            "`anchor_scale`",
        ),
        ("mask-rcnn", "matterport", {"scales": [1, 2]}, "`scales`"),
        ("mask-rcnn", "matterport", {"strides": [8, 16, 32, 64, 128]}, "`strides`"),
        ("ssd-fpnlite", "tensorflow", {"anchor_scale": [2, 4, 4, 4, 4]}, "`anchor_scale`"),
    ],
)
def test_a_config_that_the_framework_cannot_express_is_refused(name, framework, values, message):
    with pytest.raises(ConfigError, match=message):
        anchorfit.export(write_config(name, framework, **values), to=framework)


def test_anchors_for_another_matcher_are_refused_with_the_fit_command():
    with pytest.raises(ConfigError, match="--detector efficientdet-d1 --framework zylo117"):
        anchorfit.export("efficientdet-d1", to="zylo117")
