from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorfit
from anchorfit.detectors.presets import PRESETS
from anchorfit.optimize.ceiling import compute_fitness_ceiling
from anchorfit.optimize.histogram import build_histogram, merge_bins
from tests import data

FITTABLE = [name for name in PRESETS if name != "fcos"]
CENTRES = [
    (9, 14),
    (30, 12),
    (20, 45),
    (70, 30),
    (45, 110),
    (160, 70),
    (110, 220),
    (380, 150),
    (300, 420),
]
SIZES = st.lists(st.tuples(*[st.floats(0.5, 640)] * 2), min_size=1, max_size=12).filter(
    lambda sizes: np.max(sizes) >= 2  # Smaller ones would be refused as fractions.
)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"detector": "yolov3", "imgsz": 640},
        {"detector": "yolov3", "imgsz": 640, "generations": 0},
    ],
)
def test_planted_clusters_are_found(options):
    boxes = np.repeat(CENTRES, 200, axis=0) * np.random.default_rng(1).lognormal(
        sigma=0.04, size=(1800, 2)
    )
    np.testing.assert_allclose(
        np.reshape(anchorfit.fit(boxes, force=True, **options).anchors, (9, 2)), CENTRES, rtol=0.02
    )


@pytest.mark.parametrize("detector", ["yolov5", "yolov3", "retinanet"])
def test_the_order_of_the_boxes_does_not_matter(detector):
    corners = np.hstack([np.full((9000, 2), 5.0), 5 + data.generate_box_sizes(9000)])
    first, second = (
        anchorfit.fit(boxes, detector=detector, generations=2, force=True)
        for boxes in (corners, corners[::-1])
    )
    assert (first.anchors, first.metrics) == (second.anchors, second.metrics)


def test_coarse_bins_keep_an_outlier_in_its_place():
    bins = merge_bins(
        build_histogram(np.vstack([data.generate_box_sizes(20_000), [[900, 0.5]]])), 200
    )
    assert len(bins) <= 200
    assert bins.count.sum() == 20_001
    assert np.isclose(bins.wh_px, [900, 0.5], rtol=1e-4).all(axis=1).any()


@pytest.mark.parametrize("detector", FITTABLE)
def test_a_fit_keeps_the_count_and_beats_stock_as_written(detector):
    boxes = data.generate_box_sizes(600) * (0.5, 0.3)
    report = anchorfit.fit(boxes, detector=detector, generations=2, objective="shape", force=True)
    anchorfit.save(report, "a.yaml")
    assert anchorfit.check("a.yaml", boxes).metrics == report.metrics
    assert report.detector.anchors.per_cell == PRESETS[detector][0].anchors.per_cell
    assert report.metrics.recall >= report.fit.current.recall
    assert report.metrics.mean_iou > report.fit.current.mean_iou + 0.005


@given(boxes=SIZES, detector=st.sampled_from(["yolov5", "yolov2", "yolov4-tiny"]))
def test_any_few_boxes_give_valid_anchors_no_worse_than_stock(boxes, detector):
    report = anchorfit.fit(boxes, detector=detector, generations=1, objective="shape", force=True)
    assert (np.array(report.anchors) >= 1).all()
    stock, fitted = report.fit.current, report.metrics
    if detector == "yolov5":
        assert fitted.fitness + fitted.recall >= stock.fitness + stock.recall - 1e-4
    else:
        assert fitted.mean_iou >= stock.mean_iou


def test_anchors_that_cannot_be_bettered_are_kept():
    report = anchorfit.fit(np.reshape(data.STOCK, (9, 2)))
    assert not report.fit.adopted
    assert np.reshape(report.anchors, (3, 6)).tolist() == data.STOCK


@pytest.mark.parametrize(
    "boxes",
    [[[160, 48]] * 210, [[160, 48]], [[20, 10 * n] for n in range(1, 6)]],
    ids=["one-size", "one-box", "one-width"],
)
def test_few_shapes_become_anchors_and_the_rest_are_filled(boxes):
    report = anchorfit.fit(boxes, objective="shape", force=True)
    anchors = {pair for level in report.anchors for pair in level}
    assert len(anchors) == 9
    assert anchors >= set(map(tuple, boxes))


def test_a_decimal_is_kept_only_where_it_matters():
    assert {(2.5, 3.5), (300, 200)} <= {
        pair for level in anchorfit.fit([[2.5, 3.5], [300, 200]]).anchors for pair in level
    }


@pytest.mark.parametrize("framework", ["torchvision", "detectron2", "mmdet"])
@pytest.mark.parametrize("detector", ["retinanet", "faster-rcnn-fpn"])
def test_aspect_ratio_is_height_over_width(detector, framework):
    anchors = anchorfit.fit(
        [[8, 160]] * 100, detector=detector, framework=framework, generations=1
    ).detector.anchors
    assert 20 in anchors.h_over_w[0]


def test_the_count_a_cell_changes_when_asked():
    anchors = anchorfit.fit(
        data.generate_box_sizes(200), detector="retinanet", num_anchors=6, generations=1
    ).detector.anchors
    assert anchors.per_cell == [6] * 5


@pytest.mark.parametrize("detector", ["yolov5", "yolov3"])
def test_a_rare_class_is_a_constraint(detector):
    boxes = np.vstack(
        [data.generate_box_sizes(20_000).clip(8, 200), [[400, 4.2]] * 5, [[4.2, 400]] * 5]
    )
    report = anchorfit.fit(
        boxes,
        classes=["common"] * 20_000 + ["wire"] * 10,
        detector=detector,
        min_class_recall=1e-3 + 0.5,
    )
    assert (report.fit.before.classes[1].recall, report.classes[1].recall) == (0, 1)


def test_constraints_that_cannot_be_met_end_in_a_fail():
    boxes, classes = [[5, 5]] * 20 + [[300, 300]] * 20, [0] * 20 + [1] * 20
    assert (
        anchorfit.fit(boxes, classes=classes, detector="yolov2", num_anchors=1).verdict.code
        == "fail"
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_stride_floor_holds(seed):
    report = anchorfit.fit(
        data.generate_box_sizes(500, seed) * (0.1, 0.4), stride_floor=True, force=True
    )
    assert all(
        min(pair) >= level.stride for level in report.evaluation.levels for pair in level.wh_px
    )


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("seed", range(4))
def test_the_ceiling_is_just_above_a_brute_force_optimum(seed, count):
    boxes = data.generate_box_sizes(6, seed)
    # A best anchor is level with a box on one of the axes or diagonals, so try a fine net of those.
    sides = [np.concatenate([side, np.geomspace(side.min(), side.max(), 25)]) for side in boxes.T]
    ratio = boxes / np.stack(np.meshgrid(*sides), axis=-1).reshape(-1, 1, 2)
    fit = np.minimum(ratio, 1 / ratio).min(axis=-1)
    fit *= fit > 0.25
    optimum = (
        fit[np.array(list(combinations(range(len(fit)), count)))].max(axis=1).mean(axis=1).max()
    )
    assert optimum <= compute_fitness_ceiling(boxes, count, anchor_t=4) <= optimum + 0.04


def test_the_ceiling_does_not_depend_on_the_anchors_being_good():
    boxes = data.generate_box_sizes(400)
    fitness = anchorfit.fit(boxes, objective="shape", force=True).metrics.fitness
    assert (
        fitness
        <= anchorfit.check([[3, 3]] * 9, boxes, ceiling=True).metrics.fitness_ceiling
        <= fitness + 0.02
    )


def test_min_recall_is_a_constraint():
    boxes = np.vstack([data.generate_box_sizes(20_000).clip(10, 200), [[400, 4.1]] * 2])
    report = anchorfit.fit(boxes, min_recall=1, detector="yolov3", imgsz=640)
    assert (report.fit.current.missed, report.metrics.missed) == (2, 0)


@pytest.mark.parametrize("options", [{}, {"objective": "shape"}, {"detector": "yolov3"}])
def test_the_stride_floor_repeats_no_anchor(options):
    boxes = np.random.default_rng(0).lognormal(np.log(10), 0.2, (300, 2))
    anchors = anchorfit.fit(boxes, stride_floor=True, **options).anchors
    assert len({pair for level in anchors for pair in level}) == 9


@pytest.mark.parametrize("options", [{}, {"objective": "shape"}, {"detector": "yolov3"}])
def test_whole_pixels_are_searched_and_scored(options):
    boxes = data.generate_box_sizes(300) * 0.1 + 2
    report = anchorfit.fit(boxes, whole_pixels=True, **options)
    anchors = np.reshape(report.anchors, (9, 2))
    ratio = boxes[:, None] / anchors
    fit = np.minimum(ratio, 1 / ratio).min(axis=2).max(axis=1)
    assert (anchors % 1 == 0).all()
    assert report.metrics.fitness == pytest.approx((fit * (fit > 0.25)).mean())


def test_shape_objective_matches_all_boxes_of_long_tailed_distribution():
    rng = np.random.default_rng(2)
    widths = rng.lognormal(np.log(10), 1, 20_000).clip(2, 500)
    boxes = np.column_stack([widths, widths * rng.lognormal(np.log(1.25), 0.15, 20_000)])
    assert anchorfit.fit(boxes, objective="shape").fit.fitted.missed == 0


@pytest.mark.parametrize("framework", ["torchvision", "mmdet"])
def test_sizes_rise_with_the_level_and_stay_over_its_stride(framework):
    boxes = np.random.default_rng(0).lognormal(np.log(9), 0.3, (300, 2))
    fitted = anchorfit.fit(boxes, detector="retinanet", framework=framework, generations=2).detector
    smallest = [min(sizes) for sizes in fitted.anchors.sizes_px]
    assert smallest == sorted(smallest)
    assert all(np.array(smallest[1:]) >= fitted.strides[1:])


@pytest.mark.parametrize("objective", ["training", "shape"])
def test_a_rare_size_band_is_a_constraint(objective):
    # Anchors for the flat boxes alone would leave the tall ones under an IoU of 0.2.
    rng = np.random.default_rng(0)
    ratios = np.repeat([0.02, 0.1, 0.4], 330)[:, None] ** [-0.5, 0.5]
    boxes = np.vstack([60 * ratios * rng.lognormal(0, 0.05, (990, 2)), [[100, 400]] * 15])
    report = anchorfit.fit(boxes, detector="faster-rcnn-fpn", objective=objective)
    assert (report.verdict.code, report.size_bands[-1].name) == ("use-fitted", "96-256 px")
    assert report.size_bands[-1].recall > 0.95


@pytest.mark.parametrize("framework", ["torchvision", "detectron2", "mmdet"])
def test_the_training_objective_fits_the_ratios_and_lowers_only_the_finest_level(framework):
    # Sizes of 10 and 20 px are the 10th and 90th percentiles.
    shapes = [[size / ratio**0.5, size * ratio**0.5] for size in (10, 20) for ratio in (0.25, 1, 3)]
    report = anchorfit.fit(
        shapes * 50, detector="retinanet", framework=framework, image_wh=(800, 800)
    )
    anchors, stock = report.detector.anchors, report.fit.before.detector.anchors
    assert (anchors.h_over_w, anchors.sizes_px[1:]) == (((0.25, 1, 3),) * 5, stock.sizes_px[1:])
    expected = [10, 12.6, 15.87] if framework == "mmdet" else [10, 14.1, 20]  # shared octaves
    assert anchors.sizes_px[0] == pytest.approx(expected, abs=0.01)


def test_no_anchor_is_far_larger_than_every_box():
    boxes = np.random.default_rng(0).uniform(11, 16, (300, 2))
    assert np.max(anchorfit.fit(boxes).anchors) <= 16


@pytest.mark.parametrize("generations", [0, 1, 6])
def test_a_single_thin_shape_goes_to_the_level_without_a_floor(generations):
    assert anchorfit.fit([[300, 4]] * 20, generations=generations).metrics.trainable == 1


def test_floored_levels_keep_ascending_areas():
    boxes = np.random.default_rng(0).lognormal(np.log([400, 5]), 0.15, (300, 2))
    mean_areas = np.prod(anchorfit.fit(boxes, force=True).anchors, axis=2).mean(axis=1).tolist()
    assert mean_areas == sorted(mean_areas)


def test_the_search_margin_applies_to_what_the_loader_leaves_of_the_allowance():
    # The loader drops 1.85% of the boxes, so the gate allows 14 more misses: enough for an outlier.
    boxes = np.random.default_rng(0).lognormal(np.log(40), 0.2, (9814, 2))
    boxes = np.vstack([boxes, [[1.5, 40]] * 185, [[600, 600]]])
    report = anchorfit.fit(boxes, objective="shape", force=True)
    assert report.ok
    assert np.max(report.anchors) < 600 / 4
