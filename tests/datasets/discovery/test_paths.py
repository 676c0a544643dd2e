"""A path leads where it leads for the trainer, and never to another data set."""

import os
from pathlib import Path

import pytest

from anchorfit import AnchorfitError, LabelError
from tests.data import (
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


def test_a_path_from_the_working_directory_takes_precedence_over_a_relocated_one(monkeypatch):
    write_yolo("drones", stem="train/{}")
    write_yolo("data", stem="train/{}", count=3)
    path = write_file(
        "data/drones.yaml", "train: ./drones/images/train\nnames: [a, b]\n"
    ).absolute()
    assert_standard_boxes(read_paths(path))
    monkeypatch.chdir(write_file("elsewhere/a", "").parent)
    assert_standard_boxes(read_paths(path))  # The directory above data/ is the trainer's checkout.
    os.rename("../drones", "../gone")
    with pytest.raises(AnchorfitError, match="drones/images/train, which does not exist"):
        read_paths(path)


def test_a_missing_root_is_not_the_working_directory():
    write_yolo(stem="train/{}")
    with pytest.raises(AnchorfitError, match="/mnt/nas/wires/images/train, which does not exist"):
        read_paths(write_file("cfg/wires.yaml", "path: /mnt/nas/wires\ntrain: images/train\n"))


def test_a_root_that_is_there_is_the_only_base_directory():
    write_yolo("cfg", stem="train/{}")
    root = write_file("wires/README", "").parent.absolute()
    with pytest.raises(AnchorfitError, match="does not exist"):
        read_paths(write_file("cfg/wires.yaml", f"path: {root}\ntrain: images/train\n"))


def test_a_set_that_has_moved_keeps_its_parts_apart_and_is_reported():
    write_yolo("set/day", count=4)
    write_yolo("set/night", count=6)
    write_yolo("set", count=1)
    labels = read_paths(
        write_file("set/data.yaml", "train: [/old/x/day/images, /old/x/night/images]\n")
    )
    assert_standard_boxes(labels)
    assert "/old/x/day/images at set/data.yaml:1" in " ".join(map(str, labels.issues))


def test_a_path_with_two_existing_targets_is_refused():
    write_yolo("train", count=3)
    write_yolo("set/train")
    write_file("set/data.yaml", "train: train/images\n")
    with pytest.raises(LabelError, match=r"may mean .*set.train.images or .*train.images"):
        read_paths("set/data.yaml")
    assert_standard_boxes(read_paths("set"))


def test_linked_images_with_labels_at_both_ends_are_refused():
    write_yolo("old", count=3)
    write_yolo("new", images=False)
    Path("new/images").symlink_to("../old/images")
    with pytest.raises(LabelError, match=r"may mean .*new.labels or .*old.labels"):
        read_paths(write_file("new/data.yaml", "train: images\n"))


def test_cvat_s_darknet_export_names_a_directory_that_it_does_not_have():
    write_file("x/obj.data", "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\n")
    write_file("x/obj.names", "bird\n")
    write_file("x/train.txt", "data/obj_train_data/a.jpg\n")
    write_file("x/obj_train_data/a.txt", "0 0.5 0.5 0.5 0.5")
    assert read_paths("x").class_names == ("bird",)


@pytest.mark.parametrize(
    "others",
    [["d/labels", "link"], ["d/images", "d/labels/img_3.txt"], ["d/all.txt", "link/labels"]],
)
def test_a_file_counts_once_however_it_is_reached(others):
    write_yolo("d")
    write_file("d/all.txt", "./images/img_1.jpg\n" * 2)
    write_file("d/images/sky.jpg", encode_image())
    Path("link").symlink_to("d")
    for paths in (["d", *others], [*others, "d"]):
        labels = read_paths(*paths)
        assert_standard_boxes(labels)
        assert (len(labels.files), labels.unlabelled) == (11, 1)
        assert "empty-part" not in get_issues(labels)


def test_other_formats_count_once_too():
    Path("link.json").symlink_to(write_coco("c/a.json"))
    assert_standard_boxes(read_paths("c", "link.json", "c/a.json"))
    assert_standard_boxes(read_paths(write_voc("v"), "v/Annotations", "v/Annotations/img_1.xml"))


def test_images_pair_within_their_split():
    write_yolo("ann/train", images=False)
    write_yolo("ann/test", images=False)
    for index in range(10):
        write_file(f"pics/test/images/img_{index}.jpg", encode_image((50, 50)))
    assert not read_paths("ann", images=Path("pics")).sized
    for index in range(10):
        write_file(f"pics/training/camera/img_{index}.jpg", encode_image())
    assert_standard_boxes(read_paths("ann", images=Path("pics")))


def test_one_stem_under_two_image_directories_is_refused():
    write_yolo(images=False)
    for directory in ("left", "right"):
        write_file(f"pics/{directory}/img_1.jpg", encode_image())
    with pytest.raises(LabelError, match=r"img_1 is in both pics.left and pics.right"):
        read_paths("labels", images=Path("pics"))


def test_the_images_of_one_directory_of_labels_may_lie_in_many():
    write_yolo(images=False)
    for index in range(10):
        write_file(f"pics/{index % 3}/img_{index}.png", encode_image(form="PNG"))
    labels = read_paths("labels", images=Path("pics"))
    assert_standard_boxes(labels)
    assert [Path(p).stem for p in labels.image_files] == [Path(p).stem for p in labels.files]


def test_coco_sizes_do_not_come_from_another_split():
    document = build_coco_document()
    for image in document["images"]:
        del image["width"]
        write_file(f"test2017/{image['file_name']}", encode_image((50, 50)))
        write_file(f"train2017/{image['file_name']}", encode_image())
    assert_standard_boxes(read_paths(write_coco("annotations/instances_train2017.json", document)))


@pytest.mark.parametrize("name", ["test_tube", "blood_test"])
def test_a_directory_that_may_be_a_class_or_a_split_is_refused(name):
    for directory in ("beaker", name, "train_car"):
        write_yolo(f"d/{directory}")
    with pytest.raises(LabelError, match=f"`{name}` may or may not be held out"):
        read_paths("d")
    assert_standard_boxes(read_paths(*Path("d").iterdir()), images=30)


def test_names_that_differ_only_in_their_split_are_splits():
    for name, count in (("train", 10), ("val", 2), ("test-dev", 1)):
        write_yolo(f"VisDrone2019-DET-{name}", count=count)
    assert_standard_boxes(read_paths("."))
    assert_standard_boxes(read_paths(".", split="test"), images=1)


def test_a_split_that_is_asked_for_is_not_ignored():
    write_yolo(stem="val2017/{}")
    for path in (
        write_coco("instances_val2017.json"),
        write_coco("valid/a.json"),
        "labels/val2017",
    ):
        assert read_paths(path).split == "val"
        with pytest.raises(LabelError, match="no `train` split"):
            read_paths(path, split="train")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.yaml", "train:\n  epochs: 30\nnc: 2\n"),
        ("dashboard.json", '{"annotations": {"list": []}, "panels": [{"id": 1}]}'),
        ("log.jsonl", '{"epoch": 1}\n'),
        ("iris.data", "5.1,3.5,1.4,0.2,setosa\n"),
        ("project.xml", "<annotationProcessing/>"),
    ],
)
def test_unrelated_files_do_not_hide_labels(name, text):
    write_yolo(images=False)
    write_file(name, text)
    assert_standard_boxes(read_paths(".", source_size=(400, 200)))


def test_the_labels_say_what_was_read():
    write_yolo("set", stem="night/{}")
    write_file("set/images/night/deep/sky.jpg", encode_image())
    expected = {
        write_file("set/classes.txt", "a\nb\n"),
        write_file("set/data.yaml", "train: images/night\nval: v.txt\n"),
    }
    expected.add(write_file("set/v.txt", "./images/night/0.jpg\n"))
    labels = read_paths("set")
    assert (labels.read_from, labels.split, labels.unlabelled) == (
        (os.path.join("set", "labels", "night"),),
        "train",
        1,
    )
    assert Path(labels.image_files[0]) == Path("set/images/night/0.jpg")
    assert {path.resolve() for path in labels.index_files} == {path.resolve() for path in expected}
    bare = read_paths("set/labels/night")
    assert {"classes.txt", "data.yaml"} <= {path.name for path in bare.index_files}


def test_class_names_do_not_come_from_another_set():
    write_file("classes.txt", "x\ny\n")
    write_yolo("test/mine")
    assert read_paths("test/mine").class_names == ("0", "1")
    assert read_paths(write_yolo("train") / "labels").class_names == ("x", "y")


def test_every_format_names_its_images():
    write_file("c/train/img_1.jpg", encode_image())
    write_file("v/JPEGImages/img_1.png", encode_image())
    from_coco = read_paths(write_coco("c/annotations/train.json")).image_files
    assert Path(from_coco[1]) == Path("c/train/img_1.jpg")
    assert Path(from_coco[2]).name == "img_2.jpg"
    assert Path(read_paths(write_voc("v")).image_files[1]) == Path("v/JPEGImages/img_1.png")
    assert Path(read_paths(write_yolo("y", images=False)).image_files[1]).stem == "img_1"
    write_file(
        write_ndjson(), Path("set.ndjson").read_text().replace('"url"', '"file": "a.jpg", "url"')
    )
    assert Path(read_paths("set.ndjson", images=Path("c")).image_files[0]) == Path("c/a.jpg")
