import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorfit
from anchorfit.configs.config import Config
from anchorfit.detectors.presets import PRESETS
from tests import data

# What torchvision 0.29.1, Detectron2 0.6, MMDetection 3.3.0 and yolov5 7.0.14 made of some
# made-up boxes. benchmarks/parity.py --record writes it.
RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())
B = [160, 110, 240, 290]
CORNERS = st.builds(
    lambda x, y, w, h: [x / 4, y / 4, (x + w) / 4, (y + h) / 4],
    *[st.integers(0, 600)] * 2,
    *[st.integers(1, 40) | st.integers(1, 600)] * 2,
).filter(lambda box: max(box) >= 2)  # Within the first pixel, it would be refused as fractions.


@pytest.mark.parametrize(
    "case", RECORDED["cases"], ids=lambda case: f"{case['detector']}-{case['framework']}"
)
def test_anchors_and_labels_equal_the_frameworks(case):
    name, size, framework = case["detector"], case["image_wh"], case["framework"]
    anchors = anchorfit.tile(name, size, framework=framework)
    assert len(anchors) == case["count"]
    for index, corners in case["anchors"]:
        np.testing.assert_allclose(anchors[index], corners, atol=1e-3)
    found = anchorfit.match(name, RECORDED["boxes"], size, framework=framework)
    assert np.column_stack([found.anchor, found.box]).tolist() == case["positives"]
    assert np.flatnonzero(found.labels < 0).tolist() == case["ignored"]


def test_yolov5_positives_equal_build_targets():
    found = anchorfit.match("yolov5", RECORDED["boxes"])
    assert sorted(np.column_stack([found.anchor, found.box]).tolist()) == RECORDED["yolov5"]


@pytest.mark.parametrize(
    ("name", "size", "count"),
    [
        ("ssd300", None, 8732),
        ("yolov2", None, 845),
        ("yolov3", None, 10_647),
        ("yolov3-tiny", None, 2535),
        ("yolov4", None, 22_743),
        ("yolov5", None, 25_200),
        ("faster-rcnn", (1000, 600), 64 * 38 * 9),
        ("atss", (800, 800), 13_343),
        ("faster-rcnn-fpn", (640, 640), 102_300),
        ("faster-rcnn-fpn", (800, 800), 159_882),
        ("mask-rcnn", (1066, 800), 217_413),
        ("faster-rcnn-fpn", (1333, 749), 257_796),
        ("retinanet", (640, 640), 76_725),
        ("retinanet", (800, 800), 120_087),
        ("retinanet", (1066, 800), 163_206),
        ("retinanet", (1333, 749), 193_374),
    ],
)
def test_anchor_counts(name, size, count):
    assert len(anchorfit.tile(name, size)) == count


@pytest.mark.parametrize(
    ("name", "box", "positive", "ignored"),
    [
        ("faster-rcnn-fpn", B, 4, 120),
        ("retinanet", B, 18, 55),
        ("faster-rcnn-fpn", [401, 401, 409, 409], 80, 0),
        ("retinanet", [401, 401, 409, 409], 20, 0),
        ("atss", [163, 110, 243, 293], 9, 0),
        ("atss", [401, 401, 407, 407], 0, 0),
    ],
)
def test_label_counts_equal_those_that_the_frameworks_gave_at_800(name, box, positive, ignored):
    labels = anchorfit.match(name, [box], (800, 800)).labels
    assert ((labels == 1).sum(), (labels == -1).sum()) == (positive, ignored)


@pytest.mark.parametrize(
    ("centre", "per_level"), [((203, 205), [0, 6, 6]), ((200, 200), [0, 2, 6])]
)
def test_yolov5_adds_the_nearer_neighbour_cells(centre, per_level):
    report = anchorfit.check("yolov5", [np.add(centre * 2, [-40, -90, 40, 90])])
    assert report.matching.positives_per_level == per_level


def test_darknet_trains_the_best_shape_and_in_v4_those_over_the_threshold():
    box = [[84, 70, 120, 145]]  # 36 x 75, centred in cell (6, 6) of stride 16
    assert anchorfit.match("yolov3", box).anchor.tolist() == [52 * 52 * 3 + (6 * 26 + 6) * 3]
    # Shape IoUs with v4's anchors: .07 .25 .36 1 .40 .26 .17 .06 .01
    assert len(anchorfit.match("yolov4", box).anchor) == 5


@pytest.mark.parametrize("name", ["faster-rcnn-fpn", "retinanet", "ssd300"])
@given(boxes=st.lists(CORNERS, min_size=1, max_size=6))
def test_matching_near_cells_equals_trying_every_anchor(name, boxes):
    anchors, corners = anchorfit.tile(name, (300, 300)), np.float32(boxes)[:, None]
    sides = (
        np.minimum(corners[..., 2:], anchors[:, 2:]) - np.maximum(corners[..., :2], anchors[:, :2])
    ).clip(0)
    areas = (corners[..., 2:] - corners[..., :2]).prod(-1) + (anchors[:, 2:] - anchors[:, :2]).prod(
        -1
    )
    iou, matcher = sides.prod(-1) / (areas - sides.prod(-1)), PRESETS[name][0].matcher
    owner, best = iou.argmax(axis=0), iou.max(axis=0)
    expected = np.select(
        [best >= matcher.iou_thresholds[1], best >= matcher.iou_thresholds[0]], [1, -1], 0
    )
    if name == "ssd300":
        expected[iou.argmax(axis=1)], owner[iou.argmax(axis=1)] = 1, np.arange(len(boxes))
    else:
        expected[(iou == iou.max(axis=1, keepdims=True)).any(axis=0)] = 1
    found = anchorfit.match(name, boxes, (300, 300))
    assert np.array_equal(found.labels, expected)
    assert np.array_equal(found.box, owner[found.anchor])
    recall = anchorfit.check(
        name, boxes, image_wh=(300, 300), imgsz=(300, 300)
    ).evaluation.scores.iou
    np.testing.assert_allclose(recall, iou.max(axis=1), atol=1e-4)


@pytest.mark.parametrize(("side", "fraction"), [(4, 0.06), (8, 0.25), (16, 0.85), (32, 1.0)])
def test_a_perfect_shape_is_not_a_match_on_the_grid(side, fraction):
    config = data.write_file(
        "a.yaml", f"detector: retinanet\nstrides: [8]\nsizes: [[{side}]]\naspect_ratios: [[1]]\n"
    )
    report = anchorfit.check(config, [[side, side]] * 20_000)
    assert report.metrics.fitness == 1
    assert report.metrics.recall == pytest.approx(fraction, abs=0.015)


def test_two_boxes_on_one_cell_and_anchor_collide():
    rows = [[7, 7, 9, 8, 16, 7], [9, 17, 24, 7, 14, 13], [22, 9, 20, 13, 18, 17]]
    boxes = [[91, 91.5, 109, 108.5], [111, 91.5, 129, 108.5]]
    config = data.write_config(rows, "yolov3")
    assert anchorfit.check(config, boxes, image_ids=[0, 0]).matching.collisions == 1
    assert anchorfit.check(config, boxes, image_ids=[0, 1]).matching.collisions == 0


def test_forced_and_unmatched_boxes_are_counted_apart():
    # Two tiny boxes tie on the same anchors, which all prefer the larger of them.
    boxes = [B, [401, 401, 409, 409], [402, 402, 408, 408]]
    report = anchorfit.check("retinanet", boxes, image_ids=[0] * 3, image_wh=(800, 800))
    assert report.metrics.recall == pytest.approx(1 / 3)
    assert (report.matching.forced_only, report.matching.no_positive) == (1, 1)


def test_the_cost_of_negatives():
    matching = anchorfit.check("retinanet", [B], image_wh=(800, 800)).matching
    negatives = 120_087 - 18 - 55
    assert matching.negatives_per_positive == negatives / 18
    easy, hard = negatives * 0.0100503, 18 * 4.60517  # -ln 0.99 and -ln 0.01
    assert matching.negative_share_cross_entropy == pytest.approx(easy / (easy + hard), rel=1e-5)
    easy, hard = easy * 0.75 * 0.01**2, hard * 0.25 * 0.99**2
    assert matching.negative_share_focal == pytest.approx(easy / (easy + hard), rel=1e-4)


@pytest.mark.parametrize(
    ("classes", "nms_iou", "removed"),
    [([0, 0, 0], 0.5, 1), ([0, 0, 0], 0.2, 2), ([0, 0, 0], 0.6, 0), ([0, 1, 0], 0.5, 0)],
)
def test_nms_removes_a_box_only_for_a_kept_one_of_its_class(classes, nms_iou, removed):
    # Neighbours have IoU 75 / 125, and the outer two 50 / 150.
    boxes = [[left, 0, left + 100, 50] for left in (0, 25, 50)]
    report = anchorfit.check(
        "yolov5", boxes, image_ids=[0] * 3, classes=classes, nms_iou=nms_iou + 1e-6
    )
    assert report.matching.nms_removed == removed / 3


@pytest.mark.parametrize("name", PRESETS)
@given(box=CORNERS)
def test_decoding_inverts_encoding(name, box):
    anchor = [100, 80, 140, 150]
    offsets = anchorfit.encode(Config(name), box, anchor, stride=16)
    np.testing.assert_allclose(anchorfit.decode(name, offsets, anchor, stride=16), box, atol=1e-9)


@pytest.mark.parametrize(
    ("name", "offsets"),
    [
        ("retinanet", [4 / 20, -2 / 40, np.log(2), np.log(0.25)]),
        ("ssd300", [2, -0.5, 5 * np.log(2), 5 * np.log(0.25)]),
        ("yolov3", [0.75, 0.375, np.log(2), np.log(0.25)]),
        ("yolov5", [0.625, 0.4375, 0.5**0.5, 0.25]),
        ("fcos", [16 / 20, 7 / 40, 24 / 20, 3 / 40]),
    ],
)
def test_offsets(name, offsets):
    # A 40 x 10 box at (28, 22), and a 20 x 40 anchor at (24, 24).
    np.testing.assert_allclose(
        anchorfit.encode(name, [8, 17, 48, 27], [14, 4, 34, 44], stride=16), offsets
    )


def test_ssdlite_spreads_its_anchors_evenly_over_each_map():
    anchors = anchorfit.tile("ssdlite320")
    assert len(anchors) == 6 * sum(side * side for side in (20, 10, 5, 3, 2, 1))
    # The second cell of the 3 x 3 map is centred at (1/2, 1/6), and its square is 0.65 wide.
    low, high = np.split(anchors[6 * (400 + 100 + 25 + 1)], 2)
    assert [*(low + high) / 2, *(high - low)] == pytest.approx([160, 320 / 6, 208, 208], abs=1e-3)


def test_the_mobilenet_rpn_has_two_levels_of_one_stride():
    anchors = anchorfit.tile("faster-rcnn-mobilenet-320", (448, 320))
    assert len(anchors) == 15 * (2 * 14 * 10 + 7 * 5)
    assert (anchors[:2100] == anchors[2100:4200]).all()


def test_a_short_side_keeps_the_presets_cap_in_proportion():
    report = anchorfit.check("faster-rcnn-mobilenet-320", [[40, 40]], imgsz=480)
    assert report.detector.resize.imgsz == (960, 480)


@pytest.mark.parametrize("image_wh", [(800, 800), (200, 130)])
def test_the_bounds_of_atss_agree_with_its_full_assignment(image_wh):
    rng = np.random.default_rng(0)
    low = rng.uniform(0, image_wh, (3000, 2))
    corners = np.hstack([low, low + data.generate_box_sizes(3000) * rng.uniform(0.1, 1, (3000, 1))])
    report = anchorfit.check("atss", corners, image_wh=image_wh, imgsz=image_wh, skip_bad=True)
    assert report.metrics.missed == report.matching.no_positive > 0
