"""One decision: the verdict, the exit status, the config and the model file agree."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorfit
from anchorfit.detectors.presets import PRESETS
from tests import data, models

WIRES = ((20, 300, 4), (20, 340, 5))
FITTABLE = [name for name, (preset, *_) in PRESETS.items() if preset.objectives]


def list_codes(report, severity=None):
    return [f.code for f in report.findings if severity in (None, f.severity)]


def write_random_dataset(seed):
    """A few clusters of any size and shape, each a class."""
    rng = np.random.default_rng(seed)
    centres = np.exp(rng.uniform(np.log(3), np.log(500), (rng.integers(1, 5), 2)))
    groups = [
        (int(rng.integers(1, 12)), *(centre * rng.lognormal(0, 0.3, 2)).clip(1, 630).tolist())
        for centre in centres
        for _ in range(4)
    ]
    return data.write_coco_boxes(*groups)


@pytest.mark.parametrize("detector", FITTABLE)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**16))
def test_the_result_is_no_worse_checks_as_reported_and_is_stable(detector, seed, run):
    labels = write_random_dataset(seed)
    before = run("check", detector, labels, "--json")
    fitted = run(
        "fit", labels, "--detector", detector, "--generations", 1, "-o", "a.yaml", "--json"
    )
    after = run("check", "a.yaml", "--json")
    assert fitted.status == after.status == (fitted.json["verdict"] == "fail")
    assert after.status <= before.status
    run("fit", labels, "--model", "a.yaml", "--generations", 1, "-o", "b.yaml")
    assert Path("b.yaml").read_text() == Path("a.yaml").read_text()
    for old, new in zip(before.json["size_bands"], after.json["size_bands"], strict=True):
        if old["boxes"] >= 0.01 * before.json["labels"]["boxes"]:
            assert new["recall"] > old["recall"] - 0.05


@pytest.mark.parametrize(
    ("name", "text"), [("m.yaml", models.YOLOV5), ("m.cfg", models.build_cfg())]
)
def test_only_use_changes_a_model_file(name, text, run):
    verdicts = set()
    for labels in (*range(8), (40, 60, 60), (40, 1, 1)):
        labels = (
            write_random_dataset(labels)
            if isinstance(labels, int)
            else data.write_coco_boxes(labels)
        )
        model = data.write_file(name, text)
        fitted = run("fit", labels, "--model", model, "--write", "--generations", 1, "--json")
        verdicts.add(verdict := fitted.json["verdict"])
        assert (model.read_text() != text) == (verdict == "use-fitted")
        assert run("check", model, labels).status == fitted.status
    assert verdicts == {"use-fitted", "keep", "fail"}


def test_the_report_leads_with_the_verdict_and_ends_with_the_outputs(run):
    model = data.write_file("m.yaml", models.YOLOV5)
    for groups, first, last in (
        (WIRES, "USE", "a.yaml holds the fitted anchors; m.yaml now holds them too."),
        (((9, 1.5, 1.5),), "FAIL", "which fail; m.yaml is unchanged."),
    ):
        lines = run(
            "fit", data.write_coco_boxes(*groups), "--model", model, "--write", "-o", "a.yaml"
        ).err
        assert lines.startswith(first)
        assert lines.partition("\n\nNext:")[0].endswith(last)


def test_level_use_is_the_mean_over_levels():
    # 8 px boxes: strides 8 and 16 learn from them, and stride 32 gets them though too small.
    # 100 px boxes: only stride 32 matches them.
    report = anchorfit.check([[8, 8], [16, 16], [31, 31]], [[8, 8]] * 82 + [[100, 100]] * 18)
    assert [(at.matched_fraction, at.undersized_fraction) for at in report.evaluation.levels] == [
        (0.82, 0),
        (0.82, 0),
        (0.18, 0.82),
    ]
    assert report.metrics.level_use == pytest.approx((1 + 1 + 0.36**0.5 - 0.82 / 2) / 3)


def test_a_level_without_boxes_is_a_reason_to_refit_though_recall_is_full():
    boxes = np.random.default_rng(0).lognormal(np.log(14), 0.1, (500, 2))
    report = anchorfit.fit(boxes)
    assert (report.fit.current.recall, report.verdict.code) == (1, "use-fitted")
    assert "level utilisation" in report.verdict.message
    assert "train better" not in anchorfit.to_text(
        anchorfit.fit(boxes, detector="yolov7", objective="training")
    )
    assert anchorfit.fit(boxes, objective="shape").verdict.code == "keep"


def test_lines_of_text_stay_off_levels_too_coarse_for_them():
    rng = np.random.default_rng(0)
    boxes = np.column_stack([rng.lognormal(np.log(25), 0.7, 2000), rng.uniform(4.5, 7, 2000)])
    training, shape = anchorfit.fit(boxes), anchorfit.fit(boxes, objective="shape")
    assert (
        training.evaluation.levels[2].undersized_fraction
        < 0.05
        < 0.5
        < shape.evaluation.levels[2].undersized_fraction
    )
    assert training.ok


@pytest.mark.parametrize("detector", ["yolov5", "yolov5-p6"])
@pytest.mark.parametrize("seed", range(6))
def test_mean_areas_of_the_fitted_rows_ascend(detector, seed):
    report = anchorfit.fit(write_random_dataset(seed), detector=detector, force=True)
    means = np.prod(report.anchors, axis=2).mean(axis=1)
    assert means.tolist() == sorted(means)


def test_each_seed_gives_its_own_anchors():
    boxes = np.random.default_rng(0).lognormal(np.log(21), 0.4, (200, 2))
    assert len({str(anchorfit.fit(boxes, seed=n, num_anchors=18).anchors) for n in range(4)}) == 4


def test_keep_outputs_the_current_anchors_and_force_the_fit(run):
    labels, model = (
        data.write_coco_boxes((20, 40, 44), (20, 90, 70), (20, 20, 22)),
        data.write_file("m.yaml", models.YOLOV5),
    )
    kept = run("fit", labels, "--model", model, "--write", "-o", "a.yaml", "--json")
    assert (kept.json["verdict"], yaml.safe_load(kept.json["config"])["anchors"]) == (
        "keep",
        data.STOCK,
    )
    assert model.read_text() == models.YOLOV5
    forced = run("fit", labels, "--model", model, "--write", "--force", "-o", "a.yaml", "--json")
    assert (forced.json["verdict"], [90, 70] in sum(forced.json["anchors"], [])) == ("keep", True)  # noqa: RUF017
    assert run("check", "a.yaml", "--same-as", model).status == 0


def test_the_report_on_the_current_anchors_has_its_own_verdict():
    before = anchorfit.fit(data.write_coco_boxes(*WIRES)).fit.before
    assert (before.ok, before.verdict.code, anchorfit.to_json(before)["verdict"]) == (
        False,
        "fail",
        "fail",
    )


def test_the_verdict_names_the_figure_that_decided():
    # The stock anchors match 3.2x3.6 px only from a scale of 0.9; the loader keeps it from 0.625.
    message = anchorfit.fit([[3.2, 3.6]] * 50, objective="shape").verdict.message
    assert "recall under scale augmentation from 0.597 to 0.875" in message


def test_a_size_that_darknet_cannot_build_fails_for_an_assumed_trainer_too(run):
    data.write_yolo(images=False)
    assert (
        run("fit", "labels", "--imgsz", 600, "-o", "a.yaml").status
        == run("check", "a.yaml").status
        == 1
    )


def test_an_assumed_trainer_gets_a_max_that_suits_the_labels(run):
    data.write_file(
        "labels/a.txt", "".join(f"0 {n / 300 + 0.1:.4f} 0.5 0.05 0.06\n" for n in range(260))
    )
    assert run("fit", "labels", "-o", "a.yaml").status == run("check", "a.yaml").status == 0
    assert yaml.safe_load(Path("a.yaml").read_text())["max_boxes"] == 260


def test_fit_reports_darknets_collisions():
    boxes = [[100 + n / 10, 100, 120 + n / 10, 150] for n in range(20)]
    assert "collisions" in list_codes(
        anchorfit.fit(boxes, image_ids=[0] * 20, detector="yolov3-tiny")
    )


@pytest.mark.parametrize(
    ("detector", "strides"), [("yolov5", (4, 8, 16, 32)), ("retinanet", (4, 8, 16, 32, 64, 128))]
)
def test_strides_may_add_a_level(detector, strides):
    report = anchorfit.fit(
        data.generate_box_sizes(200).clip(12), detector=detector, strides=strides
    )
    assert (report.verdict.code, report.detector.strides, len(report.anchors)) == (
        "use-fitted",
        strides,
        len(strides),
    )


def test_boxes_that_the_loader_drops_count_against_the_gate():
    report = anchorfit.fit([[40, 40]] * 97 + [[1.9, 12]] * 3, force=True)
    assert (report.metrics.recall, report.metrics.trainable) == (1, 0.97)
    assert (report.verdict.code, list_codes(report, "error")) == ("fail", ["recall"])


@pytest.mark.parametrize(("count", "trainable"), [(200, 1), (250, 0.8)])
def test_darknet_trains_at_most_max_boxes_an_image(count, trainable):
    boxes = np.random.default_rng(0).uniform(30, 50, (count, 2))
    report = anchorfit.check("yolov4", boxes, image_ids=[0] * count)
    assert (report.metrics.trainable, report.ok) == (trainable, count == 200)


def test_a_match_is_one_that_the_head_can_predict():
    anchors = [[50, 50]] * 3
    report = anchorfit.check(anchors, [[199, 199], [201, 201], [7, 7], [6, 6]], anchor_t=8)
    assert report.evaluation.scores.matched.tolist() == [True, False, True, False]
    assert report.metrics.best_possible_recall == 0.75


def test_the_gate_is_a_constraint_of_the_darknet_search():
    rng = np.random.default_rng(0)
    common = rng.lognormal(np.log(60), 0.3, (970, 2))
    report = anchorfit.fit(
        np.vstack([common, [[400, 3]] * 15, [[3, 400]] * 15]), detector="yolov3-tiny"
    )
    assert (report.fit.current_ok, report.verdict.code) == (False, "use-fitted")


@pytest.mark.parametrize("detector", ["yolov5", "yolov3", "retinanet"])
def test_val_is_scored_but_never_joins_the_search(detector):
    wires = np.random.default_rng(0).lognormal(np.log([240, 6]), 0.2, (300, 2))
    options = {"detector": detector, "generations": 2, "force": True}
    report = anchorfit.fit(wires, val=[[60, 60], [200, 220]] * 5, **options)
    assert report.anchors == anchorfit.fit(wires, **options).anchors
    assert report.fit.held_out.current.trainable == 1 > report.fit.held_out.fitted.trainable
    assert (report.verdict.code, "--val" in report.verdict.message) == ("fail", True)


def test_training_boxes_given_as_val_are_named():
    train = data.write_coco_boxes((5, 40, 40), (5, 90, 30), path="train.json")
    report = anchorfit.fit(
        train, val=data.write_coco_boxes((2, 90, 30), (3, 70, 20), path="b.json")
    )
    (message,) = [f.message for f in report.findings if f.code == "val-seen"]
    assert message.startswith("2 of 5 boxes")
    assert "b.json annotation 0" in message


def test_augmented_copies_of_training_images_in_val_are_named():
    data.write_file("train/labels/a_jpg.rf.01.txt", "0 0.5 0.5 0.2 0.2\n")
    data.write_file("val/labels/a_jpg.rf.02.txt", "0 0.4 0.5 0.2 0.3\n")
    assert "val-seen" in list_codes(anchorfit.fit("train", val="val", source_size=(640, 640)))


def test_auto_keeps_nothing_that_was_not_asked_for():
    boxes = data.generate_box_sizes(200).clip(12, 300)
    assert anchorfit.fit(boxes, auto=True).verdict.code == "keep"
    assert len(np.reshape(anchorfit.fit(boxes, auto=True, num_anchors=12).anchors, (-1, 2))) == 12
    model = data.write_config([[10, 13, 16, 30, 33, 23], [15, 61, 62, 45, 59, 119], data.STOCK[2]])
    assert (
        anchorfit.fit(boxes, model=model, auto=True, stride_floor=True).verdict.code == "use-fitted"
    )


def test_an_error_in_the_hyp_file_reaches_the_config(run):
    hyp, labels = data.write_file("hyp.yaml", "anchors: 3\n"), data.write_coco_boxes(*WIRES)
    assert run("fit", labels, "--hyp", hyp, "-o", "a.yaml").status == 1
    assert run("check", "a.yaml").status == 1


def test_labels_alone_are_fitted_for_a_trainer_that_stretches(run):
    data.write_yolo(images=False)
    config = yaml.safe_load(run("fit", "labels").out)
    assert (config["detector"], config["imgsz"]) == ("yolov4", [640, 640])
    assert run("fit", "labels", "--objective", "training").status == 2


def test_a_stored_stretch_is_scored_as_yolov5_letterboxes(run):
    data.write_file(
        "labels/a.txt", "0 0.5 0.5 0.03125 0.15\n"
    )  # 20 x 96 stretched, 20 x 10 letterboxed
    data.write_config([[20, 96]] * 3, more="resize: stretch\nlabels: labels\n")
    blind, sized = (
        run("check", "anchors.yaml", "--json", *more)
        for more in ((), ("--source-size", "1920x200"))
    )
    assert blind.json["anchors"] == sized.json["anchors"] == [[[20, 96]]] * 3
    assert (blind.status, sized.status, sized.json["labels"]["median_wh"]) == (0, 1, [20, 10])
    assert "yolov4" in blind.get_finding("no-image-sizes")["message"]
    assert run("fit", "labels", "--model", "anchors.yaml").status == 0


@pytest.mark.parametrize(("asked", "side"), [(300, 320), ((640, 384), 640), (20, 64)])
def test_yolov5_trains_at_one_rounded_number(asked, side):
    report = anchorfit.check("yolov5", [[40, 40]], imgsz=asked)
    assert (report.detector.resize.imgsz, list_codes(report)) == ((side, side), ["imgsz"])


def test_an_rpn_is_called_one():
    assert "(RPN)" in anchorfit.check("faster-rcnn-fpn", [[64, 64]]).verdict.message


def test_a_fit_for_tiles_is_the_sweeps_row_and_is_stored(run):
    rng = np.random.default_rng(0)
    low = rng.uniform(0, (3900, 1900), (300, 2))
    corners = np.hstack([low, low + rng.lognormal(3, 0.4, (300, 2))])
    images = {"image_wh": (4000, 2000), "image_ids": np.arange(300) // 30}
    report = anchorfit.fit(corners, tile=640, **images)
    assert report.metrics == anchorfit.sweep(corners, tile=[640], **images).rows[0].metrics
    assert report.metrics.anchors_per_image == 8 * 4 * 25_200  # in steps of 512
    anchorfit.save(report, "a.yaml")
    assert "tile: 640" in Path("a.yaml").read_text()
    assert anchorfit.check("a.yaml", corners, **images).metrics == report.metrics


def test_boxes_in_different_tiles_do_not_collide():
    boxes, image = [[100, 100, 140, 140], [740, 100, 780, 140]], {"image_ids": [0, 0]}
    found = anchorfit.check("yolov3", boxes, image_wh=(1280, 640), tile=640, overlap=0, **image)
    assert (found.matching.collisions, found.matching.nms_removed) == (0, 0)


@pytest.mark.parametrize(("imgsz", "errors"), [(600, ["imgsz"]), (608, []), (607, [])])
def test_darknet_needs_a_size_whose_maps_join(imgsz, errors):
    # 600 gives maps of 75, 38 and 19 cells; 607 and 608 give 76, 38 and 19.
    assert list_codes(anchorfit.check("yolov4", [[40, 40]], imgsz=imgsz), "error") == errors


@pytest.mark.parametrize("box_count", [100_000, 30])
def test_matching_is_bounded_and_says_how_many_boxes_it_matched(box_count):
    sizes = np.linspace(500, 600, 2 * box_count).reshape(-1, 2)
    imgsz = 800 if box_count > 30 else 16384  # At 16,384 px each box ties with 100,000 anchors.
    report = anchorfit.check(
        "retinanet",
        sizes,
        imgsz=(imgsz, imgsz),
        image_wh=(640, 640),
        image_ids=[0] * box_count,
        min_recall=0,
        min_class_recall=0,
    )
    assert 0 < report.matching.boxes < min(box_count, 6000)
    assert f"estimated from {report.matching.boxes:,} boxes" in anchorfit.to_text(report)
