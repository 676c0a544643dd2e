import numpy as np
import pytest

import anchorfit
from anchorfit.evaluation import CAUSES
from tests import data


@pytest.mark.parametrize(
    ("box", "recall"), [((39.9, 20), 1), ((40, 20), 0), ((10, 5), 0), ((10, 79), 1)]
)
def test_a_box_exactly_at_the_ratio_limit_is_missed(box, recall):
    assert anchorfit.check([[10, 20]] * 3, [box]).metrics.recall == recall


def test_autoanchors_figures():
    metrics = anchorfit.check(
        [[10, 20], [40, 20], [100, 100]], [[20, 20], [80, 50], [600, 4]]
    ).metrics
    # Ratio metrics: .5 .5 .2 / .125 .4 .5 / nothing over .25.
    assert metrics.best_possible_recall == pytest.approx(2 / 3)
    assert metrics.anchors_per_box == pytest.approx(4 / 3)
    assert metrics.fitness == pytest.approx(1 / 3)
    assert metrics.mean_iou == pytest.approx((0.5 + 0.4 + 160 / 3040) / 3)


def test_scale_augmentation_can_lose_boxes_that_plain_recall_keeps():
    hyp, boxes = data.write_file("hyp.yaml", "scale: 0.9"), [[57, 57]] * 10
    alike = anchorfit.check([[57, 57]] * 9, boxes, hyp=hyp)
    assert (alike.metrics.recall, alike.metrics.augmented_recall) == (
        1,
        pytest.approx((1.9 - 0.25) / 1.8),
    )
    assert anchorfit.check("yolov5", boxes, hyp=hyp).metrics.augmented_recall == pytest.approx(1)
    assert "91.67%" in anchorfit.to_text(alike)


def test_recall_under_scale_augmentation_equals_trying_many_scales():
    boxes, anchors = data.generate_box_sizes(300), np.array([[4, 9], [30, 5], [200, 300]])
    ratio = boxes[:, None, None] * np.linspace(0.5, 1.5, 2001)[:, None, None] / anchors
    is_kept = (ratio * anchors).min(axis=-1) > 2
    expected = ((np.maximum(ratio, 1 / ratio).max(axis=-1) < 4) & is_kept).any(axis=-1).mean()
    assert anchorfit.check(anchors, boxes).metrics.augmented_recall == pytest.approx(
        expected, abs=2e-4
    )


@pytest.mark.parametrize(
    ("config", "box", "cause"),
    [
        ("yolov5", (3.2, 3.2), "too small"),
        ([[10, 10]] * 3, (300, 200), "too large"),
        ("yolov5", (213, 5), "too thin"),
        ("yolov7", (213, 5), "dropped by the trainer's loader"),
        ("yolov7", (400, 20), "dropped by the trainer's loader"),
        ("yolov5", (1.5, 30), "dropped by the trainer's loader"),
        ("retinanet", (10, 10), "too small"),
        ("ssd300", (4, 4), "too small"),
    ],
)
def test_each_miss_has_its_cause(config, box, cause):
    misses = anchorfit.check(config, [box] * 50).evaluation.misses
    assert {CAUSES[index] for index in misses.cause} == {cause}


@pytest.mark.parametrize(("short_px", "kept"), [(1.5, 1 / 6), (2.5, 0.7), (3.2, 0.875), (4.1, 1)])
def test_the_side_filter_applies_after_the_random_scale(short_px, kept):
    # A scale from 0.5 to 1.5 keeps the box if it is over 2 / short_px.
    metrics = anchorfit.check([[3, 20]] * 3, [[short_px, 20]]).metrics
    assert (metrics.augmented_recall, metrics.trainable) == (pytest.approx(kept), kept > 0.5)


def test_augmented_recall_counts_a_best_anchor_that_is_in_no_mask():
    # 10x14 is in no mask, and is the best anchor of a 12x16 box until it ties with 23x27.
    tie_scale = (10 * 14 * 23 * 27 / (12 * 16) ** 2) ** 0.25
    metrics = anchorfit.check("yolov3-tiny", [[12, 16]], framework="keras-yolo3").metrics
    assert (metrics.recall, metrics.augmented_recall) == (
        0,
        pytest.approx((2 - tie_scale) / 1.75, abs=1 / 16),
    )


def test_recall_by_size_band():
    bands = anchorfit.check("yolov5", [[3, 3], [3.9, 3.9], [8, 32], [300, 300]]).size_bands
    assert [(band.name, band.boxes, band.missed) for band in bands] == [
        ("under 4 px", 2, 1),
        ("16-32 px", 1, 0),
        ("256 px and up", 1, 0),
    ]


def test_a_box_between_anchors_of_its_own_shape_is_off_the_grid():
    # Anchors of 4 px are 16 px apart, so a 4 px box half way between them overlaps none.
    config = data.write_file(
        "a.yaml", "detector: faster-rcnn\nresize: none\nsizes: [[4]]\naspect_ratios: [[1]]\n"
    )
    misses = anchorfit.check(config, [[6, 6, 10, 10]], image_wh=(64, 64)).evaluation.misses
    assert [CAUSES[index] for index in misses.cause] == ["off the grid"]
