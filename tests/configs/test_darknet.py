"""Expected values follow AlexeyAB's parser.c, detector.c and data.c."""

from pathlib import Path

import pytest

import anchorfit
from anchorfit import ConfigError
from tests import data, models

BOXES = [[40, 40]] * 20
CFG = models.build_cfg()
ROWS = [[5, 6, 7, 8], [90, 100, 200, 300]]


def add_head_options(first="", last=""):
    """The first head in the file has stride 32, and the last 16."""
    return CFG.replace("[route]", f"{first}\n[route]") + f"{last}\n"


def check_cfg(text, boxes=BOXES, **options):
    return anchorfit.check(data.write_file("a.cfg", text), boxes, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (add_head_options(last="max=500"), "a.cfg:12: `max` is not the last head's 500"),
        (add_head_options(first="max=500"), "a.cfg:17: `max` is not the last head's 200"),
        ("\ufeff" + CFG, "no byte order mark"),
        (CFG.encode("utf-16"), "UTF-8"),
        (CFG.replace("\n", "\r"), "LF or CRLF"),
        (CFG.replace("[yolo]", "[yolo] # coarse", 1), "a.cfg:12: `[yolo]` has other text"),
        (CFG.replace("3,4,5", "3,4,5,"), "a.cfg:13: `mask` ends in a comma"),
    ],
    ids=["max-last", "max-first", "bom", "utf-16", "cr", "heading-comment", "mask-comma"],
)
def test_cfg_that_breaks_darknet_fails(text, message):
    report = check_cfg(text)
    assert not report.ok
    assert [f.severity for f in report.findings if message in f.message] == ["error"]


@pytest.mark.parametrize(
    "text",
    [
        add_head_options("max=500", "max=500"),
        CFG.replace("[yolo]", " [yolo]\t").replace("\n", "\r\n"),
    ],
    ids=["equal-max", "whitespace"],
)
def test_valid_cfg_passes(text):
    assert check_cfg(text).ok


@pytest.mark.parametrize(("letter_box", "mosaic"), [(1, 1), (1, 0), (0, 1)])
def test_letter_box_with_mosaic_is_a_warning(letter_box, mosaic):
    text = CFG.replace("# size", f"letter_box={letter_box}\nmosaic={mosaic}")
    codes = [finding.code for finding in check_cfg(text).findings]
    assert ("mosaic" in codes) == (letter_box == mosaic == 1)


def test_letterbox_export_disables_mosaic():
    report = anchorfit.check("yolov4", BOXES, resize="letterbox")
    assert "letter_box=1\nmosaic=0\n" in anchorfit.export(report, to="darknet")


def test_iou_thresh_applies_to_its_own_head_only():
    # A 60x60 box's best anchor is 37x58 (IoU 0.60). 81x82 (0.54) is the other above 0.3.
    box = [[100, 100, 160, 160]]
    counts = [
        len(anchorfit.match(data.write_file("a.cfg", add_head_options(*options)), box).anchor)
        for options in (("", "iou_thresh=0.3"), ("iou_thresh=0.3", ""))
    ]
    assert counts == [1, 2]
    anchorfit.save(anchorfit.check("a.cfg", BOXES), "a.yaml")
    assert "also_above: [1, 0.3]\n" in Path("a.yaml").read_text()
    _, fine, coarse = anchorfit.export("a.yaml", to="darknet").split("\n\n")
    assert ("iou_thresh" in fine, "iou_thresh=0.3" in coarse) == (False, True)


@pytest.mark.parametrize(
    ("first", "last", "scale_range"),
    [
        ("random=1\nresize=1.5", "", None),
        ("", "random=1", (0.714, 1.4)),
        ("", "random=2", (0.5, 2)),
        ("", "resize=1.25", (0.8, 1.25)),
        ("", "resize=0.5", (0.5, 1)),
        ("", "random=2\nresize=2", (0.25, 4)),
    ],
)
def test_last_head_sets_the_scale_range(first, last, scale_range):
    assert check_cfg(add_head_options(first, last)).detector.scale_range == scale_range


def test_cfg_is_scored_and_written_by_the_ratio_rule_on_request():
    text = add_head_options("iou_thresh=0.2", "iou_thresh=0.2")
    detector = check_cfg(text, detector="yolov5").detector
    assert (str(detector.resize), detector.strides) == ("letterbox to 416x416", (16, 32))
    assert detector.scale_range == (0.5, 1.5)
    fitted = anchorfit.fit(data.SAMPLE, model="a.cfg", detector="yolov5", write=True, force=True)
    assert anchorfit.check("a.cfg", BOXES).anchors == fitted.anchors
    assert fitted.next == ()


@pytest.mark.parametrize("layer", ["implicit_mul", "control_channels"])
def test_yolor_cfg_is_refused_by_name_and_not_written(run, layer):
    text = CFG.replace("[yolo]", f"[{layer}]\n[yolo]")
    outcome = run("fit", data.SAMPLE, "--model", data.write_file("a.cfg", text), "--write")
    assert (outcome.status, Path("a.cfg").read_text()) == (2, text)
    assert f"a.cfg:12: `[{layer}]` is a layer of YOLOR" in outcome.err


def test_filters_are_written_into_a_convolution_only():
    path = data.write_file("a.cfg", CFG.replace("[yolo]", "[dropout]\n[yolo]"))
    with pytest.raises(ConfigError, match=r"`\[dropout\]` precedes a head"):
        anchorfit.write_into(data.write_config(ROWS, "yolov3-tiny"), path)


def test_every_write_keeps_the_replaced_anchors_in_a_comment():
    path = data.write_file("a.cfg", models.build_cfg(("3,4,5", "1,2,3")))
    assert anchorfit.write_into(data.write_config(ROWS, "yolov3-tiny"), path)
    assert anchorfit.write_into("yolov3-tiny", path)
    assert not anchorfit.write_into("yolov3-tiny", path)
    stock = models.TINY_ANCHORS.replace(" ", "")
    assert [line for line in path.read_text().splitlines() if "Before" in line] == [
        "# Before anchorfit: mask=2,3 anchors=5,6,7,8,90,100,200,300",
        f"# Before anchorfit: mask=3,4,5 anchors={stock}",
        "# Before anchorfit: mask=0,1 anchors=5,6,7,8,90,100,200,300",
        f"# Before anchorfit: mask=1,2,3 anchors={stock}",
    ]


def test_write_sets_the_input_size():
    path = data.write_file("a.cfg", CFG)
    anchorfit.fit(data.SAMPLE, model=path, imgsz=(640, 384), write=True, force=True)
    expected = "[net]\n# Before anchorfit: width=416 height=416\n# size\nwidth=640\nheight=384\n"
    assert path.read_text().startswith(expected)


@pytest.mark.parametrize(("max_boxes", "expected"), [(500, 500), (100, 300)])
def test_write_raises_max_and_never_lowers_it(max_boxes, expected):
    path = data.write_file("a.cfg", add_head_options("max=300", "max=300"))
    anchorfit.write_into(
        data.write_config(ROWS, "yolov3-tiny", more=f"max_boxes: {max_boxes}\n"), path
    )
    assert path.read_text().count(f"max={expected}\n") == 2


@pytest.mark.parametrize("setting", ["resize: letterbox", "also_above: 0.2"])
def test_write_refuses_anchors_for_other_settings(setting):
    path = data.write_file("a.cfg", CFG)
    with pytest.raises(ConfigError, match=r"a\.cfg would have"):
        anchorfit.write_into(data.write_config(ROWS, "yolov3-tiny", more=setting), path)
    assert path.read_text() == CFG


@pytest.mark.parametrize(
    ("name", "imgsz", "is_valid"),
    [("yolov3-tiny", 600, True), ("yolov3-tiny", 584, False), ("yolov2", 400, False)],
)
def test_joined_feature_maps_must_have_equal_sizes(name, imgsz, is_valid):
    # At stride 16, 600 px gives 38 cells, twice stride 32's 19; 584 px gives 37, and 400 px 25.
    assert anchorfit.check(name, BOXES, imgsz=imgsz).ok == is_valid
