import inspect
import typing

import numpy as np
import pytest

import anchorfit
from tests import data


@pytest.mark.parametrize(
    ("boxes", "options", "message"),
    [
        ([1, 2, 3], {}, r"shape \(3,\)"),
        ([[1, 2, 3]], {}, r"shape \(1, 3\)"),
        ([["a", "b"]], {}, "could not convert"),
        ([[5, 5]], {"classes": [1, 2]}, "one class"),
        ([[0, 5]], {}, "width or height is zero"),
        (np.empty((0, 2)), {}, "no boxes"),
        ([], {}, "No labels were given"),
    ],
)
def test_bad_arrays_are_explained(boxes, options, message):
    with pytest.raises(anchorfit.LabelError, match=message):
        anchorfit.fit(boxes, **options)


def test_python_accepts_numpy_values_and_the_command_lines_text():
    boxes = [[40, 40], [90, 30]]
    report = anchorfit.fit(
        boxes, detector="yolov4", imgsz="640x384", seed=np.int64(1), strides=np.array([8, 16, 32])
    )
    assert (report.detector.resize.imgsz, report.detector.strides) == ((640, 384), (8, 16, 32))
    for imgsz, expected in (
        (640, [640]),
        (np.array([320, 640]), [320, 640]),
        ("320,640", [320, 640]),
    ):
        assert [
            row.detector.resize.imgsz[0] for row in anchorfit.sweep(boxes, imgsz=imgsz).rows
        ] == expected


def test_the_callers_array_is_not_changed():
    boxes = data.generate_box_sizes(50)
    anchorfit.fit(boxes)
    assert np.array_equal(boxes, data.generate_box_sizes(50))


def test_the_public_functions_have_named_keywords_whose_hints_resolve():
    for function in filter(inspect.isfunction, (getattr(anchorfit, n) for n in anchorfit.__all__)):
        parameters = inspect.signature(function).parameters
        assert typing.get_type_hints(function).keys() == {*parameters, "return"}
        assert all(p.kind != p.VAR_KEYWORD for p in parameters.values())


def test_a_report_is_short_in_a_console_and_whole_in_a_notebook():
    report = anchorfit.check("yolov5", [[40, 40], [500, 3]])
    assert repr(report) == "<Report fail: yolov5 on 2 boxes, 50.00% trainable>"
    assert all(part in report._repr_html_() for part in ("<table", "<img", "50.00%"))


@pytest.mark.parametrize(
    ("box", "options"),
    [
        ([100, 50, 140, 70], {}),
        ([100, 50, 40, 20], {"box_format": "xywh"}),
        ([0.375, 0.375, 0.125, 0.125], {"box_format": "cxcywh", "normalized": True}),
    ],
)
def test_every_box_format_gives_the_same_box(box, options):
    report = anchorfit.check("yolov5", [box], image_wh=(320, 160), **options)
    assert report.boxes.xyxy_px.tolist() == [[200, 260, 280, 300]]
