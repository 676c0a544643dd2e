from pathlib import Path

import pytest
import yaml

import anchorfit
from anchorfit.configs import read_config
from anchorfit.configs.native import format_config
from tests import data

# One literal file for each form that earlier releases wrote.
FORMAT_1_CONFIGS = {
    "rows": """anchorfit: 1
detector: yolov4
imgsz: [640, 384]
resize: letterbox
strides: [16, 32]
anchors:  # w, h pairs in input pixels, a row for each stride
  - [10.5, 13]
  - [116, 90, 156, 198]
max_boxes: 300
num_classes: 2
anchor_t: 3
also_above: 0.3
min_recall: 0.9
min_class_recall: 0.4
scale_range: [0.5, 2]
labels: [a, 'no']
split: train
images: pics
source_size: [400, 200]
rows: box
difficult: true
skip_bad: true
""",
    "stretch": """anchorfit: 1
detector: yolov5
imgsz: [640, 640]
resize: stretch
strides: [8, 16, 32]
anchors:  # w, h pairs in input pixels, a row for each stride
  - [10, 13]
  - [30, 61]
  - [116, 90]
labels: '2017'
""",
    "masks": """anchorfit: 1
detector: yolov3-tiny
framework: keras-yolo3
imgsz: [416, 416]
resize: letterbox
strides: [16, 32]
anchors:  # w, h pairs in input pixels
  - [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]
masks:  # the anchors that each stride trains
  - [1, 2, 3]
  - [3, 4, 5]
scale_range: [1, 1]
""",
    "lists-by-head": """anchorfit: 1
detector: yolov3-tiny
framework: darknet
imgsz: [416, 416]
resize: stretch
strides: [16, 32]
anchors:  # w, h pairs in input pixels
  - [10, 14, 23, 27]
  - [81, 82, 135, 169, 344, 319]
masks:  # the anchors that each stride trains
  - [0, 1]
  - [1, 2]
""",
    "tiles-and-hyp": """anchorfit: 1
detector: yolov7
imgsz: [640, 640]
resize: letterbox
strides: [8, 16, 32]
anchors:  # w, h pairs in input pixels, a row for each stride
  - [12, 16]
  - [36, 75]
  - [142, 110]
tile: 512
anchor_t: 3
overlap: 0
hyp: hyp.yaml
labels: a
""",
    "sizes": """anchorfit: 1
detector: retinanet
framework: detectron2
imgsz: [1333, 640]
short_sides: [480, 640]
resize: short-side
strides: [8, 16]
sizes:  # input pixels, a row for each stride
  - [32, 40.317474]
  - [64, 80.634947]
aspect_ratios:  # height over width
  - [0.5, 2]
  - [0.25, 1]
cell_centre: 0.5
iou_thresholds: [0.3, 0.6]
""",
    "scales": """anchorfit: 1
detector: ssd300
imgsz: [300, 300]
resize: stretch
strides: [8, 16, 32, 64, 100, 300]
scales: [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05]  # fractions of the input
aspect_ratios:  # each is used both ways round
  - [2]
  - [2, 3]
  - [2, 3.5]
  - [2, 3]
  - [2]
  - [2]
""",
}


@pytest.mark.parametrize("form", FORMAT_1_CONFIGS)
def test_format_1_config_opens_with_every_key(form):
    text = FORMAT_1_CONFIGS[form]
    for root in ("a", "no", "pics", "2017"):
        data.write_yolo(root)
    data.write_file("hyp.yaml", "anchor_t: 3\nscale: 0.25\n")
    path, expected = data.write_file("old.yaml", text), yaml.safe_load(text)
    assert yaml.safe_load(format_config(read_config(path))) == expected
    report = anchorfit.check(path, None if "labels" in expected else [[40, 40]] * 20)
    assert list(report.detector.strides) == expected["strides"]
    assert len(report.boxes) >= 20


def test_refit_in_place_keeps_added_settings_and_is_idempotent(run):
    data.write_file("settings/hyp.yaml", "anchor_t: 3.5\nscale: 0.25\n")
    path = Path("settings/a.yaml")
    run("fit", data.write_yolo("set"), "-o", path)
    added = {"min_recall": 0.995, "min_class_recall": 0.3, "hyp": "hyp.yaml", "skip_bad": True}
    path.write_text(path.read_text() + yaml.safe_dump(added))
    assert run("fit", "set", "--model", path, "-o", path).status == 0
    text = path.read_text()
    assert yaml.safe_load(text).items() >= added.items()
    assert run("fit", "set", "--model", path, "-o", path).status == 0
    assert path.read_text() == text
    # The hyp file's values were not copied, so a later change to it still applies.
    data.write_file("settings/hyp.yaml", "anchor_t: 2\n")
    assert anchorfit.check(path).detector.matcher.anchor_t == 2


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("imgsz: [640, 0]", "anchors.yaml:4: `imgsz` must be"),
        ("imgsz: [1, 2, 3]", "anchors.yaml:4: `imgsz` must be"),
        ("max_boxes: 2.5", "`max_boxes` must be a positive integer"),
        ("min_recall: .nan", "min_recall is nan"),
        ("skip_bad: perhaps", "`skip_bad` must be true or false"),
        ("rows: circle", "`rows` must be box, polygon or pose"),
        ("labels: {a: b}", "`labels` must be a path"),
        ("hyp: absent.yaml", "does not exist"),
        ("masks: [[0], [1], [3]]", "`masks` holds 3"),
        ("detector: yolov7", "duplicate key"),
    ],
)
def test_invalid_value_names_its_key(line, problem):
    with pytest.raises(anchorfit.ConfigError, match=problem):
        anchorfit.check(data.write_config(data.STOCK, more=line), [[40, 40]])
