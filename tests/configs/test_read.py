import os
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import anchorfit
from anchorfit import ConfigError
from tests import data, models

BOXES = [[40, 40]] * 20
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 14000000\n"
TRAINED = [[3.27, 4.29, 4.04, 9.02, 8.04, 6.89], *data.STOCK[1:]]
# The mean areas ascend, but the first anchor is larger than the last.
UNEVEN_ROWS = [[60, 60, 10, 13, 16, 30], data.STOCK[1], [373, 326, 156, 198, 50, 50]]


def find_errors(path, boxes=BOXES, **options):
    return {
        f.code: f.message
        for f in anchorfit.check(path, boxes, **options).findings
        if f.severity == "error"
    }


def get_rows(report):
    return [np.ravel(level).tolist() for level in report.anchors]


def test_yolov7_is_identified_by_its_modules():
    assert (
        anchorfit.check(
            data.write_file("a.yaml", models.YOLOV5.replace("Detect", "IDetect")), BOXES
        ).detector.name
        == "yolov7"
    )


def test_reversed_rows_are_restored():
    report = anchorfit.check(data.write_file("a.yaml", f"anchors: {data.STOCK[::-1]}"), BOXES)
    assert (get_rows(report), [f.code for f in report.findings]) == (data.STOCK, ["reversed"])


def test_a_hyp_file_sets_anchor_t_and_scale_range():
    hyp = data.write_file("hyp.yaml", "anchor_t: 2.5\nscale: 0.9\nanchors: 0\n")
    detector = anchorfit.check("yolov7", BOXES, hyp=hyp).detector
    assert (detector.matcher.anchor_t, detector.scale_range) == (2.5, (0.1, 2.0))
    assert anchorfit.check("yolov5", BOXES, hyp=hyp, anchor_t=3).detector.matcher.anchor_t == 3


def test_anchors_in_a_hyp_file_fail_even_after_a_fit():
    model, hyp = (
        data.write_file("a.yaml", models.YOLOV5),
        data.write_file("hyp.yaml", "lr0: 0.01\nanchors: 3\n"),
    )
    assert "hyp.yaml:2: `anchors`" in find_errors(model, hyp=hyp)["hyp-anchors"]
    assert not anchorfit.fit(BOXES, model=model, hyp=hyp).ok


def test_a_hyp_error_reaches_the_written_config_until_the_file_is_fixed():
    hyp = data.write_file("hyp.yaml", "anchor_t: 3\nanchors: 3\n")
    Path("out").mkdir()
    anchorfit.save(anchorfit.check("yolov5", BOXES, hyp=hyp, anchor_t=2.5), "out/a.yaml")
    assert list(find_errors("out/a.yaml")) == ["hyp-anchors"]
    assert not find_errors("out/a.yaml", hyp=data.write_file("valid.yaml", "anchor_t: 4\n"))
    hyp.write_text("anchor_t: 3\n")
    report = anchorfit.check("out/a.yaml", BOXES)
    assert (report.ok, report.detector.matcher.anchor_t) == (True, 2.5)


def test_a_cfgs_max_and_classes_reach_the_written_config():
    path = data.write_file("a.cfg", models.build_cfg(classes=1, filters=18) + "max=30\n")
    anchorfit.save(anchorfit.check(path, BOXES), "a.yaml")
    report = anchorfit.check("a.yaml", BOXES)
    assert (report.detector.box_filter.max_boxes, report.config.num_classes) == (30, 1)


def test_tiles_are_stored_in_the_config():
    path = data.write_file(
        "a.yaml", f"anchorfit: 1\nanchors: {data.STOCK}\ntile: 512\noverlap: 0\n"
    )
    assert "tile: 512\noverlap: 0\n" in anchorfit.to_yaml(anchorfit.check(path, BOXES))


def test_anchor_count_fails_until_fit_writes_rows(run):
    model = data.write_file("a.yaml", models.YOLOV5.replace(models.ROWS, "anchors: 4  # later\n"))
    assert "placeholders" in find_errors(model, [[4, 5]] * 20)
    assert run("fit", data.SAMPLE, "--model", model, "--auto", "--write").status == 0
    report = anchorfit.check(model, data.SAMPLE)
    assert (report.ok, report.detector.anchors.per_cell) == (True, [4, 4, 4])
    assert "]]  # later\n" in model.read_text()


@pytest.mark.parametrize(
    ("name", "text", "code", "message"),
    [
        ("a.yaml", models.YOLOV5.replace(", 33,23", ""), "unequal-rows", "a.yaml:3: `anchors`"),
        (
            "a.yaml",
            models.YOLOV5.replace("33,23", "33,23, 9"),
            "odd-row",
            "a.yaml:3: `anchors` row 1",
        ),
        (
            "a.yaml",
            models.YOLOV5.replace("[2, 6, 4]", "[6, 4]"),
            "rows-heads",
            "3 rows for 2 levels",
        ),
        (
            "a.yaml",
            "detector: retinanet\nstrides: [8, 16, 32, 64, 128]\naspect_ratios: [[1]]\nsizes: "
            + str([[32]] * 6),
            "rows-heads",
            "`sizes` has 6 rows for 5",
        ),
        (
            "a.yaml",
            "MODEL: {META_ARCHITECTURE: RetinaNet, ANCHOR_GENERATOR: {SIZES: %s}}" % ([[32]] * 6),
            "rows-heads",
            "SIZES` has 6 rows for 5",
        ),
        (
            "a.cfg",
            models.build_cfg(("2,3,4,5", "0,1,2"), classes=5, filters=30),
            "filters",
            "a.cfg:10: `filters` is 30, but should be 40",
        ),
        ("a.cfg", models.build_cfg(num=7), "num", "`num` is 7, but `anchors` has 12"),
        (
            "a.cfg",
            models.build_cfg(anchors=models.TINY_ANCHORS.replace("14,", "14")),
            "num",
            "has 11 values",
        ),
        ("a.cfg", models.build_cfg(("4,5,6", "0,1,2")), "mask", "a.cfg:13: `mask`"),
        ("a.cfg", models.build_cfg(("0,1,2", "3,4,5")), "order", "`mask` is out of order"),
    ],
    ids=range(10),
)
def test_each_lint_names_its_key(name, text, code, message):
    assert message in find_errors(data.write_file(name, text))[code]


def test_a_cfg_gives_its_size_resize_and_heads():
    text = models.build_cfg().replace("height=416", "height=256\nletter_box = 1  # keep the shape")
    report = anchorfit.check(data.write_file("a.cfg", text), BOXES)
    assert (str(report.detector.resize), report.detector.strides) == (
        "letterbox to 416x256",
        (16, 32),
    )
    assert get_rows(report) == [[10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]]


@pytest.mark.parametrize(
    ("name", "text", "framework"),
    [
        ("a.cfg", models.build_cfg(("3,4,5", "1,2,3")), None),
        ("a.txt", models.TINY_ANCHORS, "keras-yolo3"),
    ],
)
def test_boxes_whose_best_anchor_is_in_no_mask_never_train(name, text, framework):
    report = anchorfit.check(data.write_file(name, text), [[12, 16]] * 20, framework=framework)
    assert (report.ok, report.metrics.recall, report.metrics.best_possible_recall) == (False, 0, 1)
    assert "leaves anchor 0 in no mask" in anchorfit.to_text(report)
    anchorfit.save(report, "saved.yaml")
    assert anchorfit.check("saved.yaml", [[12, 16]] * 20).metrics == report.metrics


def test_yolov2_anchors_are_in_cells_both_ways():
    text = (
        "[net]\nwidth=416\nheight=416\n[convolutional]\nstride=32\nfilters=12\n[region]\n"
        "anchors = 1.5, 2, 4,3\nclasses=1\nnum=2\n"
    )
    path = data.write_file("a.cfg", text)
    assert get_rows(anchorfit.check(path, BOXES)) == [[48, 64, 128, 96]]
    anchorfit.write_into(data.write_config([[8, 16, 64, 40, 96, 320]], "yolov2"), path)
    text = text.replace("[region]\n", "[region]\n# Before anchorfit: anchors=1.5,2,4,3\n")
    assert path.read_text() == text.replace("1.5, 2, 4,3", "0.25,0.5,  2,1.25,  3,10").replace(
        "num=2", "num=3"
    ).replace("=12", "=18")


def test_six_anchors_get_no_masks_of_keras_yolo3_by_default():
    report = anchorfit.check(data.write_file("a.txt", models.TINY_ANCHORS), [[12, 16]] * 20)
    assert (report.metrics.recall, report.detector.anchors.masks) == (1, ((0, 1, 2), (3, 4, 5)))


def test_fit_is_refused_if_fixed_masks_differ():
    path = data.write_file("a.txt", models.TINY_ANCHORS)
    with pytest.raises(anchorfit.OptionError, match="fixed in its code"):
        anchorfit.fit(BOXES, model=path, framework="keras-yolo3")
    nine = anchorfit.fit(data.SAMPLE, detector="yolov3", framework="keras-yolo3", generations=1)
    assert anchorfit.export(nine, to="keras-yolo3").count(",") == 17


def test_per_head_anchor_lists_round_trip():
    own = "200,260,  260,300,  320,340"
    text = models.build_cfg(("0,1,2", "0,1,2"), anchors="10,14,  14,18,  20,24", num=3)
    text = text.replace("10,14,  14,18,  20,24", own, 1)
    report = anchorfit.check(data.write_file("a.cfg", text), [[240, 280]] * 20)
    assert get_rows(report) == [[10, 14, 14, 18, 20, 24], [200, 260, 260, 300, 320, 340]]
    assert (report.ok, report.findings[0].code) == (True, "heads-differ")
    anchorfit.save(report, "a.yaml")
    assert anchorfit.check("a.yaml", BOXES).detector.anchors == report.detector.anchors
    assert f"mask = 0,1,2\nanchors = {own}\nnum=3" in anchorfit.export("a.yaml", to="darknet")
    assert not anchorfit.write_into("a.yaml", "a.cfg")


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        (
            "a.data",
            "[name]\nmodel_name=cars\n\n[model]\nanchors=12,19\n",
            "has no anchors in a form",
        ),
        ("a.py", "_base_ = ['b.py']\nmodel = dict(type='RetinaNet')\n", "MMDetection"),
        ("train.txt", "pics/a.jpg 50,100,150,200,0 30,50,200,120,3\n", "keras-yolo3 list"),
        ("train.txt", "C:\\my pics\\a.jpg 50,100,150,200,0\r\n", "keras-yolo3 list"),
        ("best.pt", LFS_POINTER, "git lfs pull"),
        ("a.cfg", LFS_POINTER, "git lfs pull"),
    ],
    ids=range(6),
)
def test_unsupported_file_is_identified(name, text, kind):
    with pytest.raises(anchorfit.AnchorfitError, match=kind):
        anchorfit.check(data.write_file(name, text), BOXES)


@pytest.mark.parametrize(
    ("pickled", "problem"),
    [
        (b"\x96" + (2**50).to_bytes(8, "little") + b".", "only 1 remain"),
        (b"\x8f" * 1_000_001 + b".", "limit of 1,000,000 instructions"),
    ],
    ids=["a huge length", "a million sets"],
)
def test_a_small_checkpoint_cannot_allocate_much_memory(pickled, problem):
    with pytest.raises(ConfigError, match=problem):
        anchorfit.check(models.write_checkpoint(pickled=pickled), BOXES)


def test_a_checkpoint_gives_its_anchors_in_pixels():
    report = anchorfit.check(models.write_checkpoint(), BOXES)
    assert (get_rows(report), report.detector.resize.imgsz) == (data.STOCK, (512, 512))
    assert "made_up" not in sys.modules


def test_a_checkpoint_runs_nothing_that_it_names():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    assert get_rows(anchorfit.check(models.write_checkpoint(extra=Payload()), BOXES)) == data.STOCK
    assert not Path("ran").exists()


def test_a_deployed_decoder_with_stock_anchors_fails(run):
    outcome = run("check", models.write_checkpoint(TRAINED), "--same-as", "yolov5")
    assert outcome.status == 1
    assert "4.10x their width and 3.34x their height" in outcome.out  # 33 / 8.04, 23 / 6.89


def test_float16_rounding_is_no_mismatch(run):
    assert (
        run(
            "check", models.write_checkpoint(TRAINED), "--same-as", data.write_config(TRAINED)
        ).status
        == 0
    )
    assert (
        run("check", "yolov5", data.write_coco_boxes((5, 40, 40)), "--same-as", "yolov5-p6").status
        == 1
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("anchorfit: 2", "Upgrade"),
        ("anchorfit: 1\nanchor: [[1, 2]]", "a.yaml:2: `anchor` is not a key"),
        ("anchorfit: 1", "`anchors` must be a list of rows"),
        ("anchorfit: 1\nanchors: [[1, x]]", r"rows of numbers.*'x'"),
        ("anchorfit: 1\nanchors: [[1, .nan]]", "rows of numbers.*nan"),
        ("anchorfit: 1\nanchors: [[1, 0]]", "must be positive"),
        ("anchorfit: 1\nanchors: [[1, 2]]", "1 levels for 3 strides"),
        ("detector: retinanet\nanchors: [[1, 2]]", "takes `sizes` and `aspect_ratios`"),
        (f"strides: [8]\nanchors: [{[5] * 600}]", "limit of 256"),
        (f"anchorfit: 1\nanchors: {data.STOCK}\ntile: 15", "tile is 15"),
        (f"anchorfit: 1\nanchors: {data.STOCK}\ntile: 64\noverlap: 0.95", "from 0 to 0.9"),
        ("train: images", "has no anchors"),
        ("", "is empty"),
    ],
)
def test_a_bad_config_is_explained(text, message):
    with pytest.raises(ConfigError, match=message):
        anchorfit.check(data.write_file("a.yaml", text), BOXES)


@pytest.mark.parametrize(
    ("head", "detector", "anchors", "is_reversed"),
    [
        ("Detect", None, UNEVEN_ROWS, False),
        ("Detect", "yolov7", UNEVEN_ROWS, True),
        ("IDetect", None, UNEVEN_ROWS, True),
        ("IDetect", None, [[20, 20, 30, 30], [40, 40, 50, 50], [90, 90, 20, 20]], True),
        ("Detect", None, [[20, 20], [40, 40], [20, 20]], False),
    ],
)
def test_reversal_follows_the_trainer(head, detector, anchors, is_reversed):
    text = models.YOLOV5.replace(models.ROWS, f"anchors: {anchors}\n").replace("Detect", head)
    report = anchorfit.check(data.write_file("a.yaml", text), BOXES, detector=detector)
    assert get_rows(report) == (anchors[::-1] if is_reversed else anchors)
    codes = [finding.code for finding in report.findings]
    assert (codes.count("reversed"), codes.count("order") <= 1) == (is_reversed, True)


@pytest.mark.parametrize("side", ["010", "0x10", "1_0", "1.0e+1", "1e1", "'10'", "yes"])
def test_model_numbers_are_read_as_pyyaml_reads_them(side):
    path = data.write_file("a.yaml", models.YOLOV5.replace("[10,13", f"[{side},13"))
    expected = yaml.safe_load(side)
    if isinstance(expected, str | bool):
        with pytest.raises(ConfigError, match=r"a\.yaml:3: `anchors` must be"):
            anchorfit.check(path, BOXES)
    else:
        assert get_rows(anchorfit.check(path, BOXES))[0][0] == expected
