import codecs
import os
from pathlib import Path

import numpy as np
import pytest

from anchorfit import AnchorfitError, LabelError, limits
from anchorfit.datasets import apply_loader
from anchorfit.datasets.formats import yolo as yolo_reader
from tests.data import (
    BOXES,
    CXCYWH,
    encode_image,
    format_box_row,
    write_file,
    write_yolo,
)
from tests.datasets.helpers import (
    assert_standard_boxes,
    format_polygon_row,
    get_issues,
    read_paths,
)

SPELLINGS = {
    "clean": str,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "tabs": lambda text: text.replace(" ", "\t"),
    "commas": lambda text: text.replace(" ", ","),
    "decimal-commas": lambda text: text.replace(".", ","),
    "spreadsheet": lambda text: text.replace(".", ",").replace(" ", ";"),
    "no-break-spaces": lambda text: text.replace(" ", "\xa0"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no-final-newline": str.rstrip,
    "comment": lambda text: "# cx cy w h\n" + text,
}
CORNERS = ((0, 0), (1, 0), (1, 1), (0, 1))
KINDS = {
    "float-class": lambda box: format_box_row(box).replace(" ", ".0 ", 1),
    "scientific": lambda box: format_box_row(box, form=".6e"),
    "confidence": lambda box: format_box_row(box) + " 0.87",
    "track-id": lambda box: format_box_row(box) + " 12",
    "confidence-and-id": lambda box: format_box_row(box) + " 0.87 12",
    "polygon": format_polygon_row,
    "polygon-and-box": lambda box: format_polygon_row(box) if box[0] else format_box_row(box),
    "ragged-polygons": lambda box: (
        format_polygon_row(box, CORNERS) if box[0] else format_polygon_row(box)
    ),
    "polygon-confidence": lambda box: format_polygon_row(box) + " 0.99",
    "obb": lambda box: format_polygon_row(box, ((0.25, 0), (1, 0.25), (0.75, 1), (0, 0.75))),
    "pose": lambda box: format_box_row(box) + " 0.1 0.2 2 0 0 0" * 2,
}


@pytest.mark.parametrize("encode", SPELLINGS.values(), ids=SPELLINGS)
def test_files_as_people_save_them_give_the_same_boxes(encode):
    assert_standard_boxes(read_paths(write_yolo(encode=encode)))


@pytest.mark.parametrize("row", KINDS.values(), ids=KINDS)
def test_every_kind_of_row_gives_the_same_boxes(row):
    assert_standard_boxes(read_paths(write_yolo(row=row)))


def test_keypoints_without_visibility_are_ambiguous_until_the_kind_is_stated():
    write_yolo(row=lambda box: format_box_row(box) + " 0.1 0.2 0.3 0.9 0.5 0.6")
    with pytest.raises(LabelError, match=r"img_0.txt:1: rows of 11 values.*--rows pose"):
        read_paths(".")
    assert_standard_boxes(read_paths(".", rows="pose"))
    write_file("data.yaml", "train: images\nkpt_shape: [3, 2]\n")
    assert_standard_boxes(read_paths("data.yaml"))
    assert_standard_boxes(read_paths("labels"))


def test_a_confidence_before_the_box_is_refused():
    write_yolo(row=lambda box: format_box_row(box).replace(" ", " 0.97 ", 1))
    with pytest.raises(LabelError, match="confidence before the box"):
        read_paths(".")


def test_the_kind_of_row_is_inferred_across_batches_of_files(monkeypatch):
    monkeypatch.setattr(yolo_reader, "FILES_PER_TASK", 1)
    write_yolo(row=format_polygon_row)
    # Alone, this polygon could as well be a box with keypoints.
    write_file("labels/img_9.txt", "0 0.4 0.4 0.5 0.4 0.5 0.6 0.45 0.6 0.4 0.5\n")
    np.testing.assert_allclose(read_paths(".").cxcywh_px[-1], [180, 100, 40, 40])


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ("0 0.5 0.5 0 0", "empty-box"),
        ("0 0.5 0.5 -0.25 0.1", "negative-size"),
        ("0 0.5 0.5 nan 0.1", "not-finite"),
        ("0 0.5 0.5 1e999 0.1", "out-of-range"),
        ("0 0.5 0.5 1.2 0.1", "out-of-range"),
        ("0 50 50 20 10", "pixel-values"),
        ("0 0.5 0.5 0.2", "short-row"),
        ("0 0.5 0.5 0.2.1 0.1", "not-numbers"),
        ("cat 0.5 0.5 0.2 0.1", "not-numbers"),
        ("1.5 0.5 0.5 0.2 0.1", "bad-class"),
        ("-1 0.5 0.5 0.2 0.1", "bad-class"),
        ("0 0.5 0.5 0.2 0.1 -1.57", "sixth-column"),
        (format_box_row(BOXES[0]), "duplicate"),
    ],
)
def test_an_invalid_row_is_skipped_and_located(row, code):
    write_yolo()
    first, *rest = map(format_box_row, BOXES)
    write_file("labels/img_3.txt", "\r\n".join([first, "", row, *rest]))
    labels = read_paths(".")
    assert_standard_boxes(labels, skipped=1)
    assert get_issues(labels)[code].locations == (os.path.join("labels", "img_3.txt:3"),)


def test_a_value_within_the_tolerance_above_one_is_still_a_box():
    write_file("labels/a.txt", "0 0.5 0.5 1.003 0.25")
    np.testing.assert_allclose(
        read_paths("labels", source_size=(1000, 100)).cxcywh_px, [[500, 50, 1003, 25]]
    )


def test_over_five_percent_unusable_stops_unless_asked():
    write_yolo(count=19)
    write_file("labels/img_0.txt", Path("labels/img_0.txt").read_text() + "0 5 5 2 2\n" * 3)
    assert read_paths(".").skipped == 3  # 3 of 60
    write_file("labels/img_1.txt", Path("labels/img_1.txt").read_text() + "0 5 5 2 2\n")
    with pytest.raises(LabelError, match=r"(?s)4 of 61.*pixels.*img_0.txt:4.*--skip-bad"):
        read_paths(".")
    assert_standard_boxes(read_paths(".", skip_bad=True), images=19, skipped=4)


def test_stray_files_are_not_labels_but_prose_is_reported():
    write_yolo()
    write_file("labels/classes.txt", "cat\ndog\n")
    write_file("labels/README.txt", "0 0.5 0.5 0.1 0.1 is how a row looks\n")
    write_file("labels/notes.txt", "2 images need a second look\n7\n")
    write_file("labels/labels.cache", b"\x93NUMPY\x01\x00")
    write_file("labels/._img_0.txt", b"\x00\x05\x16\x07")
    write_file("__MACOSX/labels/img_0.txt", b"\x00\x05\x16\x07")
    labels = read_paths(".")
    assert_standard_boxes(labels)
    assert labels.class_names == ("cat", "dog")
    assert len(labels.files) == 10
    assert get_issues(labels)["stray-file"].locations == (os.path.join("labels", "notes.txt"),)


def test_a_label_file_that_cannot_be_read_is_counted():
    write_yolo()
    write_file("images/lost.jpg", encode_image())
    Path("labels/lost.txt").symlink_to("nowhere")
    labels = read_paths(".")
    assert_standard_boxes(labels, skipped=1)
    assert "lost.txt" in str(get_issues(labels)["unreadable-file"])


@pytest.mark.parametrize(
    ("image", "named"), [(None, "lost.txt:1"), (encode_image()[:60], "lost.jpg")]
)
def test_a_label_without_a_usable_image_is_skipped(image, named):
    write_yolo()
    write_file("labels/lost.txt", "0 0.5 0.5 0.1 0.1")
    if image:
        write_file("images/lost.jpg", image)
    labels = read_paths(".")
    assert_standard_boxes(labels, skipped=1)
    assert named in str(get_issues(labels)["bad-image" if image else "no-image"])


def test_backgrounds_are_images_without_boxes():
    write_yolo()
    write_file("images/sky.jpg", encode_image())
    write_file("images/wall.jpg", encode_image())
    write_file("labels/wall.txt", "")
    labels = read_paths(".")
    assert_standard_boxes(labels)
    assert len(labels.files) == 12


@pytest.mark.parametrize("stem", ["cam.v1.2.jpg.{}", "Straße 写真/кот {}"])
def test_names_with_dots_and_unicode_are_paired(stem):
    assert_standard_boxes(read_paths(write_yolo(stem=stem)))


def test_one_stem_in_two_directories_keeps_each_image_size():
    for directory, size in (("day", (400, 200)), ("night", (200, 400))):
        write_file(f"labels/{directory}/a.TXT", "0 0.5 0.5 0.5 0.5")
        write_file(f"pics/{directory}/a.JPG", encode_image(size))
    assert read_paths("labels", images=Path("pics")).cxcywh_px[:, 2:].tolist() == [
        [200, 100],
        [100, 200],
    ]


def test_sizes_can_come_from_an_option():
    write_yolo(images=False)
    assert not read_paths("labels").sized
    np.testing.assert_allclose(read_paths("labels", source_size=(400, 200)).cxcywh_px[:3], CXCYWH)


def test_a_line_past_the_limit_is_refused():
    with pytest.raises(LabelError, match="longer than the limit"):
        read_paths(write_file("a.txt", "0" * (limits.LINE_BYTES + 1)))


def test_a_huge_file_is_refused_without_reading_it():
    os.truncate(write_file("labels/a.txt", ""), limits.LABEL_FILE_BYTES + 1)
    with pytest.raises(AnchorfitError, match=r"a\.txt: larger than the limit"):
        read_paths("labels")


@pytest.mark.parametrize(
    ("text", "rejected_by"),
    [
        ("{0}\n{1} 0.9", {"yolov5", "yolov7", "darknet"}),
        ("{0}\n{0}", {"yolov7"}),
        ("{0}\n0 0.5 0.5 1.005 0.1", {"yolov5", "yolov7"}),
        ("{0}\n\n{1}", {"yolov7"}),
        ("{0}\n  \n{1}", {"yolov5", "yolov7"}),
        ("{0}\n1.0 0.5 0.5 0.2 0.1", {"darknet"}),
        ("\ufeff{0}", {"yolov5", "yolov7", "darknet"}),
        ("{0}\n{2}", {"yolov5", "yolov7", "darknet"}),
        ("{2}", {"darknet"}),
        ("{0}\r\n{1}\r\n\r\n", set()),
    ],
)
def test_a_warning_says_when_the_trainer_rejects_a_readable_file(text, rejected_by):
    write_yolo()
    write_file(
        "labels/img_3.txt",
        text.format(
            format_box_row(BOXES[0]),
            format_box_row(BOXES[1]),
            format_polygon_row(BOXES[2], CORNERS),
        ),
    )
    for framework in ("yolov5", "yolov7", "darknet"):
        warnings = [
            f.message
            for f in apply_loader(read_paths("."), framework).findings
            if f.severity == "warning"
        ]
        assert any("loader" in text and "img_3.txt" in text for text in warnings) == (
            framework in rejected_by
        )


@pytest.mark.parametrize("stem", ["license_plate_{}", "train201{}", "readme{}"])
def test_labels_with_the_names_of_other_files_are_still_labels(stem):
    assert_standard_boxes(read_paths(write_yolo(stem=stem, images=False), source_size=(400, 200)))


def test_rotated_boxes_are_reported_and_upright_ones_are_not():
    assert get_issues(read_paths(write_yolo("a", row=KINDS["obb"])))["rotated-box"].count == 30
    upright = write_yolo("b", row=lambda box: format_polygon_row(box, CORNERS))
    assert "rotated-box" not in get_issues(read_paths(upright))
