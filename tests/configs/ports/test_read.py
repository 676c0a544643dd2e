from pathlib import Path

import numpy as np
import pytest

import anchorfit
from anchorfit.configs import read_config
from anchorfit.configs.config import build_detector
from anchorfit.errors import ConfigError
from tests.configs.ports.samples import (
    HPARAMS,
    MODEL_FILES,
    PROJECT,
    SSD_PIPELINE,
    write_text,
    write_wide_boxes,
)

ROOT_2 = 2**0.5


def read_detector(path, text, **options):
    return build_detector(read_config(Path(write_text(path, text)), **options))


@pytest.mark.parametrize(
    ("path", "framework", "imgsz", "first_shapes"),
    [
        ("config.ini", "keras-retinanet", (1333, 800), [(32, 8), (48, 12), (16, 16), (24, 24)]),
        ("hparams.yaml", "automl", (640, 384), [(16, 16), (32, 8), (20.1587, 20.1587)]),
        ("project.yml", "zylo117", (512, 512), [(16, 16), (32, 4), (40.3175, 40.3175)]),
        (
            "ssd.config",
            "tensorflow",
            (384, 320),
            [
                (32, 32),
                (80 * ROOT_2, 80 / ROOT_2),
                (80 / ROOT_2, 80 * ROOT_2),
                (112, 112),
                (224, 56),
            ],
        ),
        ("fpn.config", "tensorflow", (384, 320), [(24, 24), (24 * ROOT_2, 24 * ROOT_2), (48, 12)]),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_model_file_gives_its_anchors_and_input_size(
    path, framework, imgsz, first_shapes, newline
):
    detector = read_detector(path, MODEL_FILES[path].replace("\n", newline))
    assert (detector.framework, detector.resize.imgsz) == (framework, imgsz)
    np.testing.assert_allclose(detector.shapes.wh_px[: len(first_shapes)], first_shapes, atol=1e-4)


def test_a_pipeline_gives_its_thresholds_and_the_input_readers_box_limit():
    detector = read_detector("ssd.config", SSD_PIPELINE)
    assert detector.matcher.iou_thresholds == (0.4, 0.6)
    assert detector.box_filter.max_boxes == 250


def test_a_pipeline_without_a_reduced_lowest_layer_has_its_ratios_there():
    text = SSD_PIPELINE.replace("min_scale", "reduce_boxes_in_lowest_layer: False min_scale")
    side = 320 * (0.25 * 0.35) ** 0.5
    wh_px = read_detector("ssd.config", text).shapes.wh_px
    np.testing.assert_allclose(wh_px[:3], [(80, 80), (160, 40), (side, side)])


def test_a_padding_resizer_keeps_the_aspect():
    resizer = (
        "keep_aspect_ratio_resizer {\n"
        "min_dimension: 512 max_dimension: 512 pad_to_max_dimension: true }"
    )
    text = SSD_PIPELINE.replace("fixed_shape_resizer { height: 320, width: 384 }", resizer)
    report = anchorfit.check(write_text("ssd.config", text), [[8, 8, 40, 24]], image_wh=(1024, 512))
    assert report.boxes.xyxy_px.tolist() == [[4, 4, 20, 12]]


def test_a_config_that_automl_saved_names_its_model_and_has_the_height_first():
    text = (
        "aspect_ratios:\n- - 1.4\n  - 0.7\nimage_size: !!python/tuple\n- 256\n- 512\n"
        "min_level: 2\nname: efficientdet-lite0\ntarget_size: null\n"
    )
    detector = read_detector("config.yaml", text)
    assert (detector.name, detector.resize.imgsz) == ("efficientdet-lite0", (512, 256))
    np.testing.assert_allclose(detector.shapes.wh_px[0], (3 * 4 * 1.4, 3 * 4 * 0.7))


def test_a_project_file_is_for_d0_with_a_notice_unless_the_detector_is_given(run):
    arguments = "check", write_text("project.yml", PROJECT), write_wide_boxes()
    assert "names no model, so this is for efficientdet-d0" in run(*arguments).out
    assert "names no model" not in run(*arguments, "--detector", "efficientdet-d7").out
    detector = read_detector("project.yml", PROJECT, detector="efficientdet-d7")
    assert detector.shapes.wh_px[0].tolist() == [20, 20]


def test_hparams_give_the_box_limit():
    assert read_detector("hparams.yaml", HPARAMS).box_filter.max_boxes == 300


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        ("config.ini", "strides = 8 16 32 64 128", "strides = 4 8 16 32 64", "`strides` must be 8"),
        ("config.ini", "128 256", "128", "`sizes` must be an integer for each"),
        ("config.ini", "= 16 32", "= 16.0 32", "`sizes` must be an integer"),
        ("config.ini", "1 1.5", "1, 1.5", "`scales` must be positive numbers"),
        ("config.ini", "1 1.5", "1  1.5", "`scales` must be positive numbers"),
        ("config.ini", "1 1.5", "1 1.5 # two", "`scales` must be positive numbers"),
        ("config.ini", ".25", "nan", "`ratios` must be positive numbers"),
        ("config.ini", "Ratios", "ratio", "takes exactly sizes, strides, ratios and scales"),
        ("config.ini", "# sizes", "sizes", "not a valid keras-retinanet config"),
        ("config.ini", "[notes]", "[pyramid_levels]\nlevels = 3 4 5 7", "`levels` is 3 4 5 7"),
        ("hparams.yaml", "num_classes", "target_size", "`target_size` is 4"),
        ("hparams.yaml", "num_classes: 4", "min_level: 8", "`min_level` must be an integer"),
        ("hparams.yaml", "num_classes: 4", "num_scales: 0", "`num_scales` must be an integer"),
        ("hparams.yaml", "anchor_scale: 2", "anchor_scale: [2, 3]", "2 levels for 5 strides"),
        ("hparams.yaml", "- 1.0", "- [1, 2, 3]", "`aspect_ratios` must be pairs"),
        ("hparams.yaml", "640x384", "large", "`image_size` must be positive numbers"),
        ("project.yml", "2 ** -1", 'open("ran", "w")', "`anchors_scales` must be a quoted list"),
        ("project.yml", "2 ** -1", "9 ** 9 ** 9", "`anchors_scales` must be a quoted list"),
        ("project.yml", "2 ** -1", "1 / 0", "`anchors_scales` must be a quoted list"),
        ("project.yml", '"[(1.0, 1.0), (2, 0.25)]"', "[[1, 1]]", "must be a quoted list"),
        ("project.yml", "(2, 0.25)", "2", "`anchors_ratios` must be pairs"),
        ("ssd.config", "  ssd {", "  faster_rcnn {", "`model` is faster_rcnn.*TensorFlow"),
        ("ssd.config", "row: true", "row: false", "force_match_for_each_row` is false"),
        ("ssd.config", "force_match_for_each_row: true", "", "each_row` is not set"),
        ("ssd.config", "min_scale", "height_stride: 8 min_scale", "height_stride` is 8"),
        ("ssd.config", "min_scale", "base_anchor_width: 10 min_scale", "base_anchor_width` is 10"),
        ("ssd.config", "min_scale", "scales: [0.1, 0.2] min_scale", "2 levels for 6 strides"),
        ("ssd.config", "mobilenet_v2_keras", "inception_v3", "type` is ssd_inception_v3"),
        ("ssd.config", "fixed_shape", "keep_aspect_ratio", "min_dimension` is 600"),
        ("ssd.config", "train_config {", "train_config {{", "ssd.config:25: cannot be read"),
        ("ssd.config", "250\n}", "250\n", "cannot be read as a TensorFlow"),
        ("fpn.config", "anchor_scale: 3", "min_level: 2", "`fpn.min_level` is 3"),
        ("fpn.config", "aspect_ratios", "# aspect_ratios", "aspect_ratios` must be positive"),
    ],
)
def test_an_invalid_or_unsupported_setting_is_refused_by_name(path, old, new, message):
    with pytest.raises(ConfigError, match=message):
        read_detector(path, MODEL_FILES[path].replace(old, new))
    assert not Path("ran").exists()
