"""The gate, the findings and the verdict, on the troubles that users really report."""

import csv
from pathlib import Path

import numpy as np
import pytest

import anchorfit
from tests import data


def list_codes(report, severity=None):
    return [f.code for f in report.findings if severity in (None, f.severity)]


def test_stock_anchors_that_cover_everything_are_kept():
    report = anchorfit.fit(data.write_coco_boxes((1000, 40, 40)))
    assert (report.fit.current.recall, report.fit.current.anchors_per_box) == (1, 6)
    assert report.verdict.code == "keep"


def test_recall_of_exactly_the_threshold_fails():
    assert not anchorfit.check("yolov5", [[40, 40]] * 98 + [[3, 3]] * 2).ok
    assert anchorfit.check("yolov5", [[40, 40]] * 99 + [[3, 3]] * 2).ok
    assert anchorfit.check("yolov5", [[40, 40]] * 98 + [[3, 3]] * 2, min_recall=0.9).ok


def test_a_verdict_does_not_change_between_runs():
    path = data.write_coco_boxes((97, 40, 40), (3, 2.5, 13))
    assert {
        (report.ok, report.metrics.recall)
        for report in (anchorfit.check("yolov5", path) for _ in range(5))
    } == {(False, 0.97)}


def test_a_lost_class_fails_and_its_boxes_are_listed(run):
    outcome = run(
        "check",
        "yolov5",
        data.write_coco_boxes((990, 40, 40), (10, 213, 5)),
        "--json",
        "--unmatched",
        "u.csv",
    )
    assert (outcome.status, outcome.json["metrics"]["recall"]) == (1, 0.99)
    assert "'1' 0 of 10" in outcome.get_finding("class-recall")["message"]
    rows = list(csv.DictReader(Path("u.csv").read_text().splitlines()))
    assert [row["line_or_id"] for row in rows] == [str(n) for n in range(990, 1000)]
    assert list(rows[0].values())[1:9] == [
        "sizes.json",
        "990",
        "1",
        "213.0",
        "5.0",
        "33.0",
        "23.0",
        "too thin",
    ]


def test_a_class_of_nine_is_not_judged():
    assert anchorfit.check("yolov5", data.write_coco_boxes((990, 40, 40), (9, 213, 5))).ok


def test_no_anchors_save_a_class_that_the_loader_drops():
    path = data.write_coco_boxes((990, 40, 40), (10, 213, 5))
    assert anchorfit.fit(path).ok
    assert list_codes(anchorfit.fit(path, detector="yolov7"), "error") == ["class-recall"]


def test_small_objects_call_for_resolution_before_anchors():
    report = anchorfit.check("yolov5", data.write_coco_boxes((1, 20, 20), size=(4000, 3000)))
    assert (report.metrics.recall, report.statistics.median_wh_px) == (0, pytest.approx((3.2, 3.2)))
    assert "a larger --imgsz" in next(
        f.message for f in report.findings if f.code == "small-objects"
    )


def test_losses_to_the_loader_and_to_the_anchors_add_up():
    # Each loss alone is 1.5%, which passes. The 3 px boxes match no anchor; the others are dropped.
    boxes = [[40, 40]] * 970 + [[3, 3]] * 15 + [[2, 6]] * 15
    report = anchorfit.check([[3, 13], [30, 61], [116, 90]], boxes)
    assert (report.metrics.recall, report.metrics.trainable, report.ok) == (0.985, 0.97, False)


def test_recall_by_class_and_by_size_counts_dropped_boxes():
    boxes, classes = [[40, 40]] * 98 + [[1.5, 1.5], [12, 12]], [0] * 98 + [1, 1]
    report = anchorfit.check([[2, 2], [30, 30], [116, 90]], boxes, classes=classes)
    assert (report.metrics.recall, report.classes[1].recall, report.size_bands[0].recall) == (
        1,
        0.5,
        0,
    )


def test_a_size_band_that_is_missed_is_named_although_the_gate_passes():
    report = anchorfit.check(
        [[8, 12], [14, 12], [24, 24]], [[10, 12]] * 990 + [[300, 320]] * 10, min_class_recall=0
    )
    (message,) = [f.message for f in report.findings if f.code == "size-band-recall"]
    assert (report.ok, "256 px and up (0 of 10)" in message) == (True, True)


@pytest.mark.parametrize(
    ("side", "framework", "trainable"),
    [(25, "torchvision", 1), (16, "torchvision", 1), (14, "torchvision", 0), (16, "mmdet", 0)],
)
def test_a_forced_match_trains_from_an_iou_of_a_fifth(side, framework, trainable):
    # A box inside the 32 px anchor has IoU side² / 1024: 0.61, 0.25 and 0.19. MMDetection's RPN
    # forces no match under 0.3.
    box = [400 - side / 2] * 2 + [400 + side / 2] * 2
    report = anchorfit.check("faster-rcnn-fpn", [box], image_wh=(800, 800), framework=framework)
    assert (report.metrics.recall, report.metrics.trainable) == (0, trainable)


def test_a_few_tiny_boxes_only_warn():
    report = anchorfit.check("yolov5", [[40, 40]] * 99 + [[2.9, 10], [3, 10]])
    assert (report.ok, report.statistics.tiny_count, list_codes(report)) == (
        True,
        1,
        ["tiny-boxes"],
    )


def test_a_level_swamped_by_small_boxes_warns_but_is_in_order():
    rows = [[7, 7, 9, 8, 16, 7], [9, 17, 24, 7, 14, 13], [22, 9, 20, 13, 29, 28]]
    model = data.write_file("model.yaml", f"anchors: {rows}")
    report = anchorfit.check(model, [[12, 8]] * 20)  # 8 px is a quarter of a 32 px cell
    assert (report.ok, report.metrics.recall, list_codes(report)) == (
        True,
        1,
        ["smaller-than-cell"],
    )
    assert "stride 32 " in report.findings[0].message
    assert np.reshape(report.anchors, (3, 6)).tolist() == rows
    assert list_codes(anchorfit.check(model, [[12, 9]] * 20)) == []


@pytest.mark.parametrize(("last", "found"), [([28, 28], ["reversed-by-6.0"]), ([28, 29], [])])
def test_rows_that_old_releases_reverse_are_named(last, found):
    assert list_codes(anchorfit.check([[7, 7], [14, 14], last], [[12, 12]] * 20)) == found
    assert not anchorfit.check([[7, 7], [14, 14], last], [[12, 12]], detector="yolov7").findings


@pytest.mark.parametrize(
    "rows",
    [
        [
            [3.2, 4.9, 3.9, 9.5, 7.7, 6.9],
            [6.4, 13.5, 13, 11, 10.2, 20.4],
            [27, 13, 20.4, 22.7, 25, 29],
        ],
        [[2, 3, 4, 5, 5, 7], [6, 8, 8, 9, 9, 12], [11, 14, 15, 18, 20, 26]],
    ],
)
def test_sound_anchors_for_small_objects_are_not_taken_for_cells(rows):
    assert list_codes(anchorfit.check(data.write_config(rows), [[150, 150]] * 9), "error") == [
        "recall"
    ]


@pytest.mark.parametrize(
    ("divisor", "unit"), [([[8], [16], [32]], "grid cells"), (640, "fractions")]
)
def test_anchors_in_the_wrong_unit_are_recognised(divisor, unit):
    report = anchorfit.check(
        data.write_config(np.divide(data.STOCK, divisor).tolist()), [[100, 100]] * 20
    )
    assert not report.ok
    assert any(
        f"anchors.yaml:3: `anchors` values look like {unit}" in f.message for f in report.findings
    )


def test_auto_keeps_anchors_that_pass_and_refits_those_that_fail():
    kept = anchorfit.fit([[40, 40]] * 50, auto=True)
    assert (kept.fit.adopted, kept.verdict.code, np.ravel(kept.anchors).tolist()) == (
        False,
        "keep",
        np.ravel(data.STOCK).tolist(),
    )
    refitted = anchorfit.fit(data.SAMPLE, auto=True)
    assert (refitted.fit.current_ok, refitted.fit.adopted, refitted.ok) == (False, True, True)


def test_validation_labels_are_scored_but_not_fitted():
    data.write_yolo("train")
    data.write_file("valid/labels/a.txt", "0 0.5 0.5 0.9 0.02\n0 0.5 0.5 0.2 0.12\n")
    data.write_file("valid/images/a.jpg", data.encode_image())
    for val in ("valid", "."):
        report = anchorfit.fit(".", val=val)
        assert (
            len(report.boxes),
            report.fit.held_out.origin,
            report.fit.held_out.fitted.recall,
        ) == (30, "val", 0.5)
    with pytest.raises(anchorfit.LabelError, match="no `val` split"):
        anchorfit.fit("train", val="train")


def test_a_sweep_prefers_the_cheapest_setting_that_resolves_the_boxes():
    path = data.write_coco_boxes((50, 24, 30), (50, 40, 20), size=(2560, 1280))
    result = anchorfit.sweep(path, imgsz=[320, 1280], tile=[0, 1280], overlap=0)
    assert [(row.pixels_per_image, row.metrics.anchors_per_image) for row in result.rows] == [
        (320**2, 6300),
        (1280**2, 100_800),
        (2 * 320**2, 12_600),
        (2 * 1280**2, 201_600),
    ]
    assert [row.cut_share for row in result.rows] == [0, 0, 1, 1]  # The boxes lie on the seam.
    assert result.recommended == 1


def test_a_sweep_over_counts_stops_at_the_elbow(run):
    outcome = run(
        "sweep",
        data.write_coco_boxes((9, 10, 20), (9, 60, 30), (9, 200, 300)),
        "--detector",
        "yolov2",
        "-n",
        "1-4",
        "-n",
        "6",
        "--json",
    )
    rows = outcome.json["rows"]
    assert [row["num_anchors"] for row in rows] == [1, 2, 3, 4, 6]
    assert rows[outcome.json["recommended"]]["num_anchors"] == 3


def test_a_sweep_draws_every_count_but_recommends_one_that_can_be_built():
    result = anchorfit.sweep(data.generate_box_sizes(200), num_anchors=[1, 2, 3, 4])
    assert [row.buildable for row in result.rows] == [False, False, True, False]
    assert result.recommended == 2
