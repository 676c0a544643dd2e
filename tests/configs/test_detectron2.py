from pathlib import Path

import pytest
import yaml

import anchorfit
from anchorfit import ConfigError
from tests import data, models

BOXES = [[40, 40]] * 20


def write_config(model="{}", inputs="{}"):
    return data.write_file("d2.yaml", f"MODEL: {model}\nINPUT: {inputs}\n")


def export_config(path, **options):
    report = anchorfit.check(path, BOXES, **options)
    return yaml.safe_load(
        anchorfit.export(data.write_file("a.yaml", anchorfit.to_yaml(report)), to="detectron2")
    )


def test_detectron2_inherits_and_its_stock_expression_is_recognised():
    data.write_file("base.yaml", models.DETECTRON2)
    path = data.write_file(
        "sub/a.yaml", "_BASE_: ../base.yaml\nMODEL:\n  ANCHOR_GENERATOR:\n    OFFSET: 0.5\n"
    )
    assert anchorfit.compare("retinanet", path, framework="detectron2")[-1].code == "same"
    assert anchorfit.tile(path)[3].tolist() == pytest.approx(
        [4 - 28.509, 4 - 14.254, 4 + 28.509, 4 + 14.254], abs=1e-3
    )


def test_detectron2_tags_are_never_evaluated():
    text = (
        "MODEL:\n  ANCHOR_GENERATOR:\n    SIZES: !!python/object/apply:eval [\"open('ran', "
        "'w')\"]\n"
    )
    with pytest.raises(ConfigError, match="never runs"):
        anchorfit.check(data.write_file("a.yaml", text), BOXES)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("model", "inputs", "problem"),
    [
        (
            "{}",
            '{MIN_SIZE_TRAIN: !!python/object/apply:eval ["range(640, 801, 32)"]}',
            "never runs",
        ),
        ("{}", '{MIN_SIZE_TRAIN: [!!python/object/apply:eval ["2 * 400"]]}', "never runs"),
        ("{}", "{MIN_SIZE_TRAIN: '(2 * 400,)'}", "plain values"),
        ("{}", "{CROP: {ENABLED: True}}", "INPUT.CROP"),
        ("{RPN: {IN_FEATURES: [stage3]}}", "{}", "stage3.*--strides"),
        ("{RPN: {BOUNDARY_THRESH: 0}}", "{}", "BOUNDARY_THRESH` is 0"),
        ("{ANCHOR_GENERATOR: {OFFSET: 1.0}}", "{}", "OFFSET` must be at least 0 and under 1"),
        ("{META_ARCHITECTURE: YOLOF}", "{}", "is YOLOF"),
    ],
)
def test_unsupported_setting_is_refused(model, inputs, problem):
    with pytest.raises(ConfigError, match=problem):
        anchorfit.check(write_config(model, inputs), BOXES)


@pytest.mark.parametrize("written", ["[.3, .65]", "'(.3, 6.5e-1)'", "!!python/tuple [0.3, 0.65]"])
def test_tuple_and_list_literals_are_parsed(written):
    report = anchorfit.check(write_config(f"{{RPN: {{IOU_THRESHOLDS: {written}}}}}"), BOXES)
    assert report.detector.matcher.iou_thresholds == (0.3, 0.65)


@pytest.mark.parametrize(
    ("inputs", "factor"),
    [
        ("{MIN_SIZE_TRAIN: [800], MAX_SIZE_TRAIN: 1333}", 2),
        ("{MIN_SIZE_TRAIN: [800], MAX_SIZE_TRAIN: 600}", 1.2),
        ("{MIN_SIZE_TRAIN: [0], MAX_SIZE_TRAIN: 100}", 1),
    ],
)
def test_max_size_limits_the_resize_factor(inputs, factor):
    report = anchorfit.check(write_config(inputs=inputs), [[60, 45]], image_wh=(500, 400))
    again = anchorfit.check(
        data.write_file("a.yaml", anchorfit.to_yaml(report)), [[60, 45]], image_wh=(500, 400)
    )
    for result in (report, again):
        assert result.boxes.wh_px[0].tolist() == pytest.approx([60 * factor, 45 * factor])


def test_an_export_keeps_multi_scale_training_and_other_keys():
    path = write_config(
        "{RPN: {IN_FEATURES: [res5]}, RESNETS: {RES5_DILATION: 2}}",
        "{MIN_SIZE_TRAIN: [480, 544, 640], MIN_SIZE_TEST: 512}",
    )
    written = export_config(path)
    assert written["INPUT"] == {"MIN_SIZE_TRAIN": "(480, 544, 640)", "MAX_SIZE_TRAIN": 1333}
    assert written["MODEL"].keys() == {"ANCHOR_GENERATOR", "RPN"}
    assert written["MODEL"]["RPN"] == {"IOU_THRESHOLDS": [0.3, 0.7]}
    assert export_config(path, imgsz=320)["INPUT"]["MIN_SIZE_TRAIN"] == "(240, 272, 320)"
    assert "INPUT" not in export_config("retinanet", framework="detectron2")


def test_p2_export_adds_res2_to_the_backbone():
    model = export_config("retinanet", framework="detectron2", strides=(4, 8, 16, 32, 64, 128))[
        "MODEL"
    ]
    stages = ["res2", "res3", "res4", "res5"]
    assert (model["RESNETS"]["OUT_FEATURES"], model["FPN"]["IN_FEATURES"]) == (stages, stages)
    assert model["RETINANET"]["IN_FEATURES"] == ["p2", "p3", "p4", "p5", "p6", "p7"]


@pytest.mark.parametrize(
    ("name", "strides"), [("faster-rcnn-fpn", (8, 16, 32, 64, 128)), ("faster-rcnn", (8,))]
)
def test_export_refuses_a_level_that_the_backbone_lacks(name, strides):
    with pytest.raises(ConfigError, match="has no features"):
        anchorfit.export(name, to="detectron2", strides=strides)
