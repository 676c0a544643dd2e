import os
from pathlib import Path

import numpy as np
import pytest

from anchorfit import AnchorfitError, LabelError
from tests.data import (
    SAMPLE,
    build_coco_document,
    encode_image,
    write_coco,
    write_file,
    write_yolo,
)
from tests.datasets.helpers import (
    assert_standard_boxes,
    get_issues,
    read_paths,
    write_ndjson,
    write_voc,
)


@pytest.fixture
def two_splits():
    write_yolo("set/train")
    write_yolo("set/valid", count=2)


def test_all_formats_give_the_same_boxes():
    for path in (write_yolo("y"), write_coco(), write_voc("v"), write_ndjson()):
        assert_standard_boxes(read_paths(path))
    from_yolo, from_coco = read_paths(SAMPLE / "labels"), read_paths(SAMPLE / "annotations.json")
    np.testing.assert_allclose(from_yolo.cxcywh_px, from_coco.cxcywh_px, atol=1e-3)
    assert from_yolo.class_names == from_coco.class_names


@pytest.mark.parametrize("path", ["set", "set/labels", "set/images", "set/images/../labels/"])
def test_any_directory_of_a_data_set_can_be_named(path):
    write_yolo("set")
    assert_standard_boxes(read_paths(path))


def test_the_working_directory_may_be_the_labels_directory(monkeypatch):
    monkeypatch.chdir(write_yolo() / "labels")
    assert_standard_boxes(read_paths("."))


@pytest.mark.usefixtures("two_splits")
def test_validation_boxes_are_read_only_when_asked():
    assert_standard_boxes(read_paths("set"))
    assert_standard_boxes(read_paths("set", split="val"), images=2)
    assert_standard_boxes(read_paths("set/valid"), images=2)
    with pytest.raises(LabelError, match=r"no `test` split. It has train, val"):
        read_paths("set", split="test")


def test_splits_may_lie_below_the_labels_directory():
    write_yolo(stem="train2017/{}")
    write_yolo(stem="val2017/{}", count=1)
    for path in (".", "labels", "images"):
        assert_standard_boxes(read_paths(path))


def test_a_directory_of_trains_is_not_a_split():
    write_yolo(stem="train/{}", count=4)
    write_yolo(stem="bus/{}", count=6)
    assert_standard_boxes(read_paths("."))


@pytest.mark.usefixtures("two_splits")
@pytest.mark.parametrize(
    "text",
    [
        "train: train/images",
        "train: ../train/images",
        "train: /Users/someone/pets/train/images",
        r"train: C:\Users\someone\pets\train\images",
        "path: ../datasets/gone\ntrain: [train/images]",
        "train: train/images\ndownload: !!python/object/apply:os.system [touch ran]",
    ],
)
def test_data_yaml_paths_resolve_beside_the_file(text):
    write_file("set/data.yaml", f"{text}\nval: valid/images\nnames: [no, 1]\n")
    for path in ("set/data.yaml", "set"):
        labels = read_paths(path)
        assert_standard_boxes(labels)
        assert labels.class_names == ("no", "1")
    assert not Path("ran").exists()


def test_a_missing_split_does_not_resolve_to_all_images():
    write_yolo(stem="val/{}")
    with pytest.raises(AnchorfitError, match=r"data.yaml:1: `train` names /old/train/images"):
        read_paths(write_file("data.yaml", "train: /old/train/images\n"))


def test_lists_select_images_and_count_missing_ones():
    write_yolo("set", count=12)
    write_file("set/train.txt", "".join(f"./images/img_{i}.jpg\r\n" for i in [*range(10), 99]))
    write_file("set/val.txt", "D:\\old\\images\\img_10.jpg\n")
    for path in ("set", "set/train.txt"):
        assert_standard_boxes(read_paths(path), skipped=1)
    assert_standard_boxes(read_paths("set", split="val"), images=1)
    assert_standard_boxes(read_paths("set/labels", split="train"), skipped=1)
    assert "validation labels too" in get_issues(read_paths("set/labels"))["split"].message


def test_darknet_lists_are_relative_to_the_directory_above():
    write_file(
        "x/data/obj.data",
        "classes= 1\n# valid = no\ntrain  = data/train.txt\nnames = data/obj.names\n",
    )
    write_file("x/data/train.txt", "data/img/a.jpg\n")
    write_file("x/data/obj.names", "bird\n")
    write_file("x/data/img/a.jpg", encode_image())
    write_file("x/data/img/a.txt", "0 0.5 0.5 0.5 0.5")
    labels = read_paths("x/data/obj.data")
    assert (labels.class_names, labels.cxcywh_px.tolist()) == (("bird",), [[200, 100, 200, 100]])


def test_of_two_formats_one_is_read_and_named():
    write_yolo()
    write_coco()
    labels = read_paths(".")
    assert_standard_boxes(labels)
    assert "using YOLO" in get_issues(labels)["format"].message


def test_a_format_with_sizes_takes_precedence_over_yolo_without_images():
    write_yolo(images=False)
    write_coco()
    assert read_paths(".").format == "COCO"


def test_a_coco_directory_gives_its_training_instances():
    for name in ("instances_train2017", "person_keypoints_train2017"):
        write_coco(f"annotations/{name}.json")
    write_coco("annotations/instances_val2017.json", build_coco_document(2))
    assert_standard_boxes(read_paths("."))
    assert_standard_boxes(read_paths(".", split="val"), images=2)


def test_alternative_coco_files_are_refused():
    write_coco("a.json")
    write_coco("b.json")
    with pytest.raises(LabelError, match=r"several COCO files: a.json, b.json"):
        read_paths(".")


def test_several_sources_merge_classes_by_name():
    labels = read_paths(write_coco(), write_voc("v"))
    assert_standard_boxes(labels, images=20)
    assert labels.class_names == ("cat", "dog")


def test_ndjson_has_splits_and_skips_only_an_invalid_line():
    path = write_ndjson()
    assert_standard_boxes(read_paths(path, split="val"), images=1)
    write_file(path, path.read_text() + '{"type": "image", \n')
    labels = read_paths(path)
    assert_standard_boxes(labels, skipped=1)
    assert get_issues(labels)["bad-record"].locations == ("set.ndjson:25",)


def test_a_link_loop_is_refused():
    write_yolo()
    Path("labels/again").symlink_to("..", target_is_directory=True)
    with pytest.raises(LabelError, match="loops"):
        read_paths(".")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: &a [x, x]\n"
            + "".join(
                f"{b}: &{b} [{f'*{a}, ' * 30}]\n" for a, b in zip("abcde", "bcdef", strict=True)
            ),
            "expands to more than the limit",
        ),
        ("a: &a [*a]", "refers to itself"),
        ("a: " + "[" * 5000, "nested"),
    ],
    ids=["aliases", "cycle", "nesting"],
)
def test_yaml_expansion_past_the_limits_is_refused(text, message):
    with pytest.raises(AnchorfitError, match=message):
        read_paths(write_file("data.yaml", text))


@pytest.mark.parametrize(
    ("name", "row"),
    [("annotations", "406,119,60,45,1,4,0,0"), ("labelTxt", "1 1 9 1 9 9 1 9 plane 0")],
    ids=["VisDrone", "DOTA"],
)
def test_converted_labels_take_precedence_over_their_source(name, row):
    for split in ("DET-train", "DET-val"):
        write_yolo(split)
        for index in range(10):
            write_file(f"{split}/{name}/img_{index}.txt", f"{row}\n")
    assert_standard_boxes(read_paths("."))


def test_file_system_calls_are_linear_in_the_number_of_entries(monkeypatch):
    calls, stat = [], os.stat
    monkeypatch.setattr(
        os.path, "isfile", lambda path, test=os.path.isfile: calls.append(path) or test(path)
    )
    monkeypatch.setattr(os, "stat", lambda *a, **k: calls.append(a) or stat(*a, **k))
    counts = []
    for count in (20, 80):
        entries = [f"{write_yolo(f'{count}/s{n}', count=1).name}/images" for n in range(count)]
        path = write_file(f"{count}/data.yaml", f"train: {entries}\n")
        calls.clear()
        assert_standard_boxes(read_paths(path), images=count)
        counts.append(len(calls))
    assert counts[1] < 4.5 * counts[0]
