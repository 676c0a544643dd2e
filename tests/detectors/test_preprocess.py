import pytest

import anchorfit
from tests import data


@pytest.mark.parametrize(
    ("options", "wh"),
    [
        ({}, (36, 36)),
        ({"imgsz": (640, 384)}, (36, 36)),
        ({"detector": "yolov3", "resize": "letterbox", "imgsz": (640, 180)}, (18, 18)),
        ({"detector": "yolov3", "imgsz": 640}, (36, 64)),
        ({"detector": "yolov3", "resize": "short-side", "imgsz": 800}, (74.98, 74.98)),
        ({"detector": "retinanet"}, (74.98, 74.9)),  # 1080 becomes 749
        ({"detector": "retinanet", "framework": "mmdet"}, (74.98, 75)),
    ],
)
def test_resizing(options, wh):
    path = data.write_file("a.txt", "0 0.5 0.5 0.05625 0.1")
    report = anchorfit.check(
        options.get("detector", "yolov5"), path, source_size=(1920, 1080), **options
    )
    assert report.statistics.median_wh_px == pytest.approx(wh, abs=0.005)


def test_letterbox_centres_the_image():
    report = anchorfit.check("yolov5", [[0, 0, 100, 50]], image_wh=(1280, 640))
    assert report.boxes.xyxy_px.tolist() == [[0, 160, 50, 185]]
