"""What each trainer's loader stops at or drops. The outcomes follow the trainers' source."""

import struct
from pathlib import Path

import pytest

from anchorfit.datasets import apply_loader, read_arrays
from anchorfit.datasets.formats import yolo as yolo_reader
from tests.data import (
    BOXES,
    SIZE,
    build_coco_document,
    encode_image,
    format_box_row,
    write_coco,
    write_file,
    write_yolo,
)
from tests.datasets.helpers import assert_standard_boxes, format_polygon_row, read_paths


def load_labels(framework, *paths, num_classes=None, **options):
    return apply_loader(read_paths(*paths, **options), framework, num_classes)


def count_rejected(framework, *paths, **options):
    return load_labels(framework, *paths, **options).rejected.sum()


def get_errors(framework, *paths, **options):
    return {f.code: f.message for f in load_labels(framework, *paths, **options).errors}


def get_warnings(framework, *paths, **options):
    findings = load_labels(framework, *paths, **options).findings
    return {f.code: f.message for f in findings if f.severity == "warning"}


def write_data_yaml(train="images", path="data.yaml", **keys):
    """Write a file that both YOLOv5 and YOLOv7 accept. A value of None omits the key."""
    keys = {"train": train, "val": train, "nc": 2, "names": "[cat, dog]"} | keys
    return write_file(
        path, "".join(f"{k.replace('root', 'path')}: {v}\n" for k, v in keys.items() if v)
    )


def write_darknet_data(directory="obj", classes=2):
    write_file(
        "train.txt", "".join(f"{path.absolute()}\n" for path in Path(directory).glob("*.jpg"))
    )
    return write_file("obj.data", f"classes={classes}\ntrain=train.txt\n")


def write_labels_beside_images(directory="obj"):
    write_yolo()
    Path(directory).mkdir(parents=True)
    for path in [*Path("labels").glob("*.txt"), *Path("images").glob("*.jpg")]:
        path.rename(Path(directory, path.name))


def write_list(line, path="list.txt", encoding="utf-8"):
    return write_file(
        path, "".join(f"{line.format(index)}\n" for index in range(10)).encode(encoding)
    )


def test_darknet_does_not_look_in_labels():
    write_yolo()
    for path in (write_darknet_data("images"), "train.txt", write_data_yaml()):
        assert count_rejected("darknet", path) == 30
    assert count_rejected("yolov5", "train.txt") == 0
    Path("images").rename("JPEGImages")
    assert count_rejected("darknet", write_darknet_data("JPEGImages")) == 0


def test_a_directory_only_gets_a_warning_for_darknet_which_takes_lists():
    write_yolo()
    assert count_rejected("darknet", "labels") == 0
    assert "10 label files" in get_warnings("darknet", "labels")["labels-not-found"]


def test_yolov5_looks_beside_images_only_outside_an_images_directory():
    write_labels_beside_images("images/train")
    assert count_rejected("yolov5", "images/train") == 30
    assert count_rejected("yolov5", write_data_yaml("images/train")) == 30
    Path("images").rename("frames")
    assert count_rejected("yolov5", write_data_yaml("frames/train")) == 0


def test_yolov7_replaces_the_first_images_and_yolov5_the_last():
    write_yolo("images/set")
    assert [count_rejected(name, "images/set") for name in ("yolov5", "yolov7")] == [0, 30]


@pytest.mark.parametrize("framework", ["yolov5", "yolov7"])
@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("ppm", encode_image()),
        ("pfm", b"PF\n400 200\n-1.0\n"),
        ("jpg", encode_image(form="GIF")),
        ("jpg", encode_image(form="AVIF")),
        ("jpg", encode_image((9, 200))),
        ("png", encode_image(form="PNG")[:16] + struct.pack(">II", 14_000, 14_000) + b"IDAT"),
    ],
    ids=["ppm-suffix", "pfm", "gif", "avif", "tiny", "huge"],
)
def test_an_image_that_the_loader_rejects_loses_its_boxes(framework, suffix, content):
    write_yolo()
    Path("images/img_0.jpg").unlink()
    write_file(f"images/img_0.{suffix}", content)
    assert load_labels(framework, ".").rejected.tolist() == [True] * 3 + [False] * 27


def test_yolov7_rejects_a_file_of_triangles():
    write_yolo(row=format_polygon_row)
    write_file("labels/img_0.txt", format_polygon_row(BOXES[0], ((0, 0), (1, 0), (0.5, 1))))
    assert [count_rejected(name, ".") for name in ("yolov5", "yolov7")] == [0, 1]


@pytest.mark.parametrize("files_per_task", [7, 2000])
def test_the_boxes_of_rejected_files_are_marked_in_a_bare_directory(files_per_task, monkeypatch):
    monkeypatch.setattr(yolo_reader, "FILES_PER_TASK", files_per_task)
    write_yolo()
    write_file("labels/a_file_without_an_image.txt", "")
    text = Path("labels/img_0.txt").read_text()
    write_file("labels/img_8.txt", text + "0 0.5 0.5 -1 1\n")
    write_file("labels/img_9.txt", "\ufeff" + text)
    assert load_labels("yolov5", ".").rejected.tolist() == [False] * 24 + [True] * 6
    assert count_rejected("torchvision", ".") == 0


def test_labels_without_images_only_get_a_warning():
    write_yolo(images=False, row=lambda box: format_box_row(box) + " 0.9")
    assert count_rejected("darknet", "labels") == 0
    assert "extra-columns" in get_warnings("darknet", "labels")


@pytest.mark.parametrize(
    ("line", "encoding", "cause"),
    [
        ("obj/img_{}.jpg", "utf-16", "UTF-16"),
        ('"obj/img_{}.jpg"', "utf-8", "quotes"),
        ("obj/img_{}.jpg ", "utf-8", "spaces"),
        ("obj\\img_{}.jpg", "utf-8", "backslashes"),
        ("/old/machine/obj/img_{}.jpg", "utf-8", "do not exist"),
        ("obj/img_{}.png", "utf-8", "suffix"),
    ],
)
@pytest.mark.parametrize("framework", ["yolov5", "yolov7", "darknet"])
def test_list_lines_that_the_trainer_cannot_open_are_rejected(framework, line, encoding, cause):
    write_labels_beside_images()
    assert count_rejected(framework, write_list("obj/img_{}.jpg")) == 0
    assert not get_warnings(framework, "list.txt")
    labels = load_labels(framework, write_list(line, encoding=encoding))
    assert_standard_boxes(labels)
    assert labels.rejected.all()
    assert any(cause in f.message and "list.txt:1" in f.message for f in labels.findings)


def test_only_the_invalid_lines_of_a_list_are_rejected():
    write_labels_beside_images()
    labels = load_labels("darknet", write_file("list.txt", 'obj/img_0.jpg\n"obj/img_1.jpg"\n'))
    assert labels.rejected.tolist() == [False] * 3 + [True] * 3


def test_a_dependence_on_the_working_directory_is_only_a_warning():
    write_labels_beside_images("data/obj")
    for framework in ("yolov5", "darknet"):
        assert count_rejected(framework, write_list("obj/img_{}.jpg", "data/list.txt")) == 0
        assert "data/list.txt:1" in get_warnings(framework, "data/list.txt")["list-relative-path"]
    write_list("./obj/img_{}.jpg", "data/list.txt")
    assert not get_warnings("yolov5", "data/list.txt")
    assert "list-relative-dot" in get_warnings("darknet", "data/list.txt")


def test_yolov5_needs_dot_paths_from_the_list_and_a_slash_before_images():
    write_yolo()
    assert count_rejected("yolov5", write_list("./images/img_{}.jpg")) == 0
    assert count_rejected("yolov5", write_list("images/img_{}.jpg")) == 30
    assert count_rejected("yolov5", write_list("./images/img_{}.jpg", "lists/a.txt")) == 30


@pytest.mark.parametrize(
    ("keys", "stopped", "cause"),
    [
        ({}, "", ""),
        ({"nc": None}, "yolov7", "`nc: 2`"),
        ({"nc": 3}, "yolov7", "`nc: 2`"),
        ({"root": "set", "train": "images"}, "yolov7", "ignores"),
        ({"val": None}, "yolov5 yolov7", "no `val:`"),
        ({"val": "gone"}, "yolov5 yolov7", "gone"),
        ({"names": None}, "yolov5 yolov7", "no `names:`"),
        ({"train": "set\\images"}, "yolov5 yolov7", "backslashes"),
        ({"train": "/old/set/images"}, "yolov5 yolov7", "/old/set/images"),
    ],
)
def test_a_data_yaml_on_which_the_trainer_stops_is_an_error(keys, stopped, cause):
    write_yolo("set")
    write_data_yaml(**{"train": "set/images"} | keys)
    for framework in ("yolov5", "yolov7", "torchvision"):
        errors = " ".join(get_errors(framework, "data.yaml").values())
        assert cause in errors if framework in stopped else not errors


def test_a_data_yaml_without_a_root_gets_the_line_to_add():
    root = write_yolo("set").absolute()
    path = write_data_yaml(path="set/data.yaml")
    assert f"`path: {root}`" in get_warnings("yolov5", path)["yaml-relative-root"]
    assert f"write {root / 'images'}" in get_warnings("yolov7", path)["yaml-relative-path"]
    assert not get_warnings("yolov5", write_data_yaml(path=path, root=root))
    write_file("train.py", "")
    assert not get_warnings("yolov5", write_data_yaml("set/images", "data/set.yaml"))


def test_a_drive_path_is_absolute():
    write_yolo("pets/train")
    path = write_data_yaml("C:/me/pets/train/images", "pets/data.yaml", root="C:/me/pets")
    assert "path C:/me/pets/train/images at" in get_errors("yolov5", path)["yaml-path"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train=My Drive/train.txt", "space"),
        ("train=lists\\train.txt", "backslash"),
        ("train=/old/train.txt", "/old/train.txt"),
        ("\ufefftrain=train.txt", "byte order mark"),
        ("train=train.txt".encode("utf-16"), "utf-16"),
    ],
)
def test_a_data_file_on_which_darknet_stops_is_an_error(text, cause):
    write_labels_beside_images()
    assert not get_errors("darknet", write_darknet_data())
    for directory in ("My Drive", "lists"):
        write_file(f"{directory}/train.txt", Path("train.txt").read_text())
    assert cause in " ".join(get_errors("darknet", write_file("obj.data", text)).values())


def test_the_first_of_a_repeated_data_key_counts():
    write_labels_beside_images()
    write_darknet_data()
    write_file("one.txt", "obj/img_0.jpg\n")
    assert_standard_boxes(read_paths(write_file("obj.data", "train=train.txt\ntrain=one.txt\n")))


def test_one_class_past_the_data_yaml_count_stops_yolov5():
    write_yolo()
    assert not get_errors("yolov5", write_data_yaml(), num_classes=1)
    write_file("labels/img_5.txt", format_box_row((2, *BOXES[0][1:])))
    assert "img_5.txt:1" in get_errors("yolov5", "data.yaml")["class-past-nc"]
    assert not get_errors("yolov5", "labels")
    assert not get_errors("torchvision", "data.yaml")


def test_darknet_skips_classes_past_the_model_count():
    write_labels_beside_images()
    assert count_rejected("darknet", write_darknet_data()) == 0
    assert not get_warnings("darknet", "obj.data", num_classes=2)
    assert count_rejected("darknet", "obj.data", num_classes=1) == 10
    assert count_rejected("darknet", write_darknet_data(classes=1)) == 10
    assert count_rejected("darknet", "obj.data", num_classes=80) == 0
    assert "classes=80" in get_warnings("darknet", "obj.data", num_classes=80)["class-count"]


def test_a_part_without_boxes_is_an_error():
    write_yolo("a")
    Path(write_yolo("b"), "labels").rename("b/lables")
    write_data_yaml("[a/images, b/images]")
    assert "b/images gives no boxes" in get_errors("yolov5", "data.yaml")["empty-part"]
    assert get_errors("yolov5", "a", "b/images")
    assert not get_errors("yolov5", "data.yaml", skip_bad=True)
    assert "10 of 20 images" in get_warnings("yolov5", "data.yaml")["unlabelled"]


def test_a_background_among_named_files_is_no_empty_part():
    write_yolo()
    write_file("labels/img_0.txt", "")
    assert not get_errors("yolov5", *Path("labels").iterdir())


def test_misnamed_label_files_are_counted():
    write_labels_beside_images()
    for index in range(7):
        Path(f"obj/img_{index}.txt").rename(f"obj/img_{index}.xml.txt")
    message = get_errors("darknet", write_darknet_data())["misnamed"]
    assert message.startswith("7 cases")
    assert "img_0.xml.txt" in message


def test_a_tenth_of_the_images_may_be_backgrounds():
    write_yolo()
    write_file("images/sky.jpg", encode_image())
    assert not get_warnings("yolov5", ".")


def write_coco_with_areas(**fields):
    """Write the standard boxes, with `fields` set on the last annotation."""
    document = build_coco_document()
    for annotation in document["annotations"]:
        annotation["area"] = 100
    document["annotations"][-1] |= fields
    return write_coco(document=document)


def test_a_repeated_annotation_id_stops_some_trainers_and_corrupts_an_image_for_others():
    path = write_coco_with_areas(id=0)
    for framework in ("mmdet", "detectron2"):
        assert "annotation 0" in get_errors(framework, path)["repeated-id"]
    assert load_labels("torchvision", path).rejected.tolist() == [True] * 3 + [False] * 27
    assert count_rejected("yolov5", path) == 0  # Its converter does not use the ids.


@pytest.mark.parametrize(
    "fields", [{"area": 0}, {"bbox": [5, 5, 0.9, 9]}, {"bbox": [400, 5, 9, 9]}], ids=str
)
def test_mmdet_drops_boxes_without_area_or_overlap(fields):
    labels = load_labels("mmdet", write_coco_with_areas(**fields))
    assert (labels.ref[labels.rejected].tolist(), labels.errors) == ([29], ())
    assert count_rejected("detectron2", "annotations.json") == 0


def test_mmdet_needs_an_area_and_detectron2_refuses_the_ignore_flag():
    assert "annotation 0" in get_errors("mmdet", write_coco())["no-area"]
    assert not get_errors("detectron2", "annotations.json")
    assert "ignore-flag" in get_errors("detectron2", write_coco_with_areas(ignore=1))
    assert not get_errors("mmdet", "annotations.json")


@pytest.mark.parametrize(
    ("framework", "expected"),
    [("keras-retinanet", [0, 1, 1, 0]), ("zylo117", [0, 0, 0, 1]), ("tensorflow", [0, 0, 0, 0])],
)
def test_boxes_are_dropped_by_their_source_coordinates(framework, expected):
    boxes = [[0, 0, 400, 200], [-0.5, 9, 30, 40], [9, 9, 30, 200.5], [9, 9, 9.9, 40]]
    assert apply_loader(read_arrays(boxes, image_wh=SIZE), framework).rejected.tolist() == expected


@pytest.mark.parametrize(("count", "limit", "stops"), [(99, 100, 0), (100, 100, 1), (100, 101, 0)])
def test_automl_stops_at_max_instances_per_image(count, limit, stops):
    labels = read_arrays([[[x, 0, x + 9, 9] for x in range(count)]], image_wh=SIZE)
    assert len(apply_loader(labels, "automl", max_instances=limit).errors) == stops


@pytest.mark.parametrize("files_per_task", [1, 2000])
def test_classes_of_one_name_stay_apart_however_the_files_are_batched(files_per_task, monkeypatch):
    monkeypatch.setattr(yolo_reader, "FILES_PER_TASK", files_per_task)
    for number in (0, 1, 2, 10):
        write_file(f"labels/{number}.txt", f"{number} 0.5 0.5 0.1 0.1")
    write_file("labels/classes.txt", "car\n10\ncar\n")
    labels = read_paths("labels")
    assert labels.class_names == ("car (0)", "10 (1)", "car (2)", "10 (10)")
    assert labels.class_index.tolist() == [0, 1, 3, 2]
