"""Expected values come from each framework's own code, or from arithmetic on its source."""

import numpy as np
import pytest

import anchorfit

KERAS, ZYLO117 = {"framework": "keras-retinanet"}, {"framework": "zylo117"}
MATTERPORT = {"framework": "matterport"}
SQUARE, WIDE = (-12, -12, 20, 20), (-18.6274, -7.3137, 26.6274, 15.3137)


@pytest.mark.parametrize(
    ("name", "options", "count", "expected"),
    [
        ("retinanet", KERAS, 200_700, {0: WIDE, 1: (-24.5088, -10.2544, 32.5088, 18.2544)}),
        ("retinanet", KERAS | {"image_wh": (1067, 800)}, 160_956, {0: WIDE}),
        ("efficientdet-d0", {}, 49_104, {0: SQUARE, 1: WIDE}),
        ("efficientdet-d7", {}, 441_936, {0: (-16, -16, 24, 24)}),
        (
            "efficientdet-lite0",
            {},
            19_206,
            {0: (-8, -8, 16, 16), -1: (87.0727, -92.5212, 446.2606, 625.8545)},
        ),
        ("efficientdet-d0", ZYLO117, 49_104, {0: SQUARE, 1: (-18.4, -7.2, 26.4, 15.2)}),
        ("mask-rcnn", MATTERPORT, 261_888, {0: (-11.3137, -22.6274, 11.3137, 22.6274)}),
        (
            "ssd-mobilenet",
            {},
            1917,
            {
                0: (-7.1053, -7.1053, 22.8947, 22.8947),
                1: (-34.5317, -13.3185, 50.3211, 29.1079),
                -1: (3.7981, 3.7981, 296.2019, 296.2019),  # a side of 300 * sqrt(0.95 * 1)
            },
        ),
        ("ssd-fpnlite", {}, 12_804, {0: SQUARE, 12_750: (-256, -256, 256, 256)}),
    ],
)
def test_anchors_equal_the_frameworks(name, options, count, expected):
    anchors = anchorfit.tile(name, **options)
    assert len(anchors) == count
    np.testing.assert_allclose(anchors[list(expected)], list(expected.values()), atol=2e-4)


def test_automl_scales_each_axis_by_its_own_fractional_stride():
    # Level 7 has 3 x 2 cells of 320 / 3 by 200 / 2 px; its first anchor is 3 cells wide and tall.
    anchors = anchorfit.tile("efficientdet-lite0", imgsz=(320, 200))
    np.testing.assert_allclose(anchors[-54], (-320 / 3, -100, 640 / 3, 200), atol=1e-3)


def test_tensorflow_centers_the_anchors_only_on_an_axis_that_the_stride_divides():
    anchors = anchorfit.tile("ssd-fpnlite", imgsz=(384, 320))
    np.testing.assert_allclose(anchors[-54], (64 - 256, -256, 64 + 256, 256))


@pytest.mark.parametrize(
    ("name", "options", "image_wh", "expected"),
    [
        ("mask-rcnn", MATTERPORT, (640, 480), (16, 160, 80, 192)),  # by 1.6, under 128 rows
        ("mask-rcnn", MATTERPORT, (1000, 900), (22, 82, 62, 102)),  # not shrunk to 800
        ("efficientdet-d0", ZYLO117, (1024, 501), (5, 10, 25, 20)),  # padded below only
        ("efficientdet-d0", {}, (1024, 501), (5, 20 * 250 / 501, 25, 40 * 250 / 501)),
        ("retinanet", KERAS, (2000, 1000), np.multiply((10, 20, 50, 40), 1333 / 2000)),
    ],
)
def test_boxes_are_resized_and_padded_as_in_the_trainer(name, options, image_wh, expected):
    report = anchorfit.check(name, [[10, 20, 50, 40]], image_wh=image_wh, **options)
    np.testing.assert_allclose(report.boxes.xyxy_px[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "positive_count"),
    [("retinanet", KERAS, 0), ("efficientdet-d0", ZYLO117, 0), ("efficientdet-d0", {}, 1)],
)
def test_a_box_under_the_threshold_trains_only_if_a_match_is_forced(name, options, positive_count):
    box = [[92, 92, 112, 110]]  # Its best IoU is 360 / 1024.
    assert len(anchorfit.match(name, box, **options).anchor) == positive_count
    report = anchorfit.check(
        name, box, image_wh=(800, 800) if options is KERAS else (512, 512), **options
    )
    assert report.metrics.trainable == positive_count


@pytest.mark.parametrize(("name", "winner"), [("efficientdet-d0", 0), ("ssd300", 1)])
def test_the_first_of_two_boxes_keeps_a_forced_anchor_in_tensorflow(name, winner):
    assert anchorfit.match(name, [[0, 0, 4, 3], [0, 0, 4, 3]]).box.tolist() == [winner]


def test_keras_retinanet_encodes_corners():
    report = anchorfit.check("retinanet", [[10, 20, 50, 40]], image_wh=(800, 800), **KERAS)
    box, anchor = [[12, 16, 58, 41]], [[10, 20, 50, 40]]
    offsets = anchorfit.encode(report, box, anchor)
    np.testing.assert_allclose(offsets, [np.divide((2 / 40, -4 / 20, 8 / 40, 1 / 20), 0.2)])
    np.testing.assert_allclose(anchorfit.decode(report, offsets, anchor), box)
