import numpy as np
import pytest

from anchorfit import LabelError, OptionError
from anchorfit.datasets.formats.arrays import read_arrays
from tests.data import (
    SIZE,
)

_RNG = np.random.default_rng(0)
WH = _RNG.uniform(5, 90, (200, 2))
CORNER = _RNG.uniform(0, SIZE - WH)
FORMS = {
    "xyxy": np.hstack([CORNER, CORNER + WH]),
    "xywh": np.hstack([CORNER, WH]),
    "cxcywh": np.hstack([CORNER + WH / 2, WH]),
}


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_boxes(form, normalized):
    boxes = FORMS[form] / (SIZE * 2 if normalized else 1)
    labels = read_arrays(boxes, image_wh=SIZE, box_format=form, normalized=normalized)
    np.testing.assert_allclose(labels.cxcywh_px, FORMS["cxcywh"])


def test_sizes_may_be_fractions_too():
    labels = read_arrays([[0.5, 0.1]], image_wh=SIZE, normalized=True)
    assert labels.cxcywh_px[0, 2:].tolist() == [200, 20]


@pytest.mark.parametrize(
    ("real", "stated"),
    [
        ("xywh", "xyxy"),
        ("cxcywh", "xyxy"),
        ("xyxy", "xywh"),
        ("xyxy", "cxcywh"),
        ("cxcywh", "xywh"),
        ("xywh", "cxcywh"),
    ],
)
def test_a_format_that_the_values_contradict_is_refused_and_the_likely_one_named(real, stated):
    with pytest.raises(LabelError, match=f"look like box_format='{real}'\\.$"):
        read_arrays(FORMS[real], image_wh=SIZE, box_format=stated)


def test_fractions_are_not_taken_for_pixels_nor_the_reverse():
    with pytest.raises(LabelError, match="normalized=True, box_format='cxcywh'"):
        read_arrays(FORMS["cxcywh"] / (SIZE * 2), image_wh=SIZE)
    with pytest.raises(LabelError, match=r"normalized=False\.$"):
        read_arrays(FORMS["xyxy"], image_wh=SIZE, normalized=True)


def test_a_few_bad_rows_refute_no_format():
    boxes = np.vstack([FORMS["xyxy"], [[50, 50, 10, 10], [np.nan] * 4]])
    assert read_arrays(boxes, image_wh=SIZE).skipped == 2


def test_an_unknown_format_is_refused():
    with pytest.raises(OptionError, match="xyxy, xywh or cxcywh"):
        read_arrays(FORMS["xyxy"], image_wh=SIZE, box_format="yxyx")


def test_a_tensor_need_not_be_detached_first():
    class Tensor:
        """Like torch's with a gradient, which numpy cannot take."""

        def __array__(self, *_, **__):
            raise RuntimeError("requires grad")

        def detach(self):
            return self

        cpu = double = detach

        def is_floating_point(self):
            return True

        def numpy(self):
            return FORMS["xyxy"]

    labels = read_arrays(Tensor(), image_wh=SIZE)
    np.testing.assert_allclose(labels.cxcywh_px, FORMS["cxcywh"])


def test_a_list_may_have_one_array_for_each_image():
    boxes = [np.empty((0, 4)), np.array([[0, 0, 30, 40]]), [], [[5, 5, 65, 55], [10, 0, 90, 20]]]
    sizes = [(9, 9), (100, 50), (9, 9), (200, 80)]
    labels = read_arrays(boxes, image_wh=sizes, classes=[[], [7], [], [3, 7]])
    assert labels.cxcywh_px[:, 2:].tolist() == [[30, 40], [60, 50], [80, 20]]
    assert labels.image.tolist() == [0, 1, 1]
    assert labels.image_wh_px.tolist() == [[100, 50], [200, 80]]
    assert [labels.class_names[index] for index in labels.class_index] == ["7", "3", "7"]
