import json
import math

import numpy as np
import pytest

from anchorfit import LabelError
from anchorfit.datasets.formats import coco_json
from tests.data import (
    build_coco_document,
    encode_image,
    write_coco,
    write_file,
)
from tests.datasets.helpers import (
    assert_standard_boxes,
    get_issues,
    read_paths,
)


def add_annotation(**fields):
    document = build_coco_document()
    document["annotations"].insert(
        7, {"id": 9001, "image_id": 2, "category_id": 1, "bbox": [5, 5, 9, 9]} | fields
    )
    return document


def test_boxes_start_at_their_corner_and_classes_have_names():
    labels = read_paths(write_coco())
    assert_standard_boxes(labels)
    assert [labels.class_names[index] for index in labels.class_index[:3]] == ["cat", "dog", "cat"]


@pytest.mark.parametrize(
    "convert_id", [lambda n: f"id-{n:x}", float, lambda n: n + 2**70], ids=["text", "float", "huge"]
)
def test_ids_may_be_of_any_type_and_annotation_ids_may_repeat(convert_id):
    document = build_coco_document()
    for image in document["images"]:
        image["id"] = convert_id(image["id"])
    for annotation in document["annotations"]:
        annotation.update(id=7, image_id=convert_id(annotation["image_id"]))
    assert_standard_boxes(read_paths(write_coco(document=document)))


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"iscrowd": 1}, "crowd"),
        ({"iscrowd": True}, "crowd"),
        ({"ignore": 1}, "crowd"),
        ({"image_id": 777}, "unknown-image"),
        ({"image_id": "2"}, "unknown-image"),
        ({"bbox": [5, 5, 0, 9]}, "empty-box"),
        ({"bbox": [5, 5, math.nan, 9]}, "not-finite"),
        ({"bbox": [math.inf, math.inf, -math.inf, -math.inf]}, "not-finite"),
        ({"bbox": [5, 5, None, 9]}, "not-finite"),
        ({"bbox": [5, 5, 9]}, "no-box"),
        ({"bbox": [5, 5, 9, 9, 30]}, "no-box"),
        ({"bbox": "5599"}, "no-box"),
        ({"bbox": [], "segmentation": []}, "no-box"),
        ({"bbox": [10, 20, 80, 24]}, "duplicate"),
    ],
)
def test_an_invalid_annotation_is_skipped_and_located(fields, code):
    labels = read_paths(write_coco(document=add_annotation(**fields)))
    assert_standard_boxes(labels, skipped=1)
    assert get_issues(labels)[code].locations == ("annotations.json annotation 9001",)


def test_nan_in_a_name_stays_text():
    document = add_annotation(area=math.nan)
    document["categories"][0]["name"] = "NaN Infinity"
    assert "NaN Infinity" in read_paths(write_coco(document=document)).class_names


@pytest.mark.parametrize(
    "segmentation",
    [
        [[10, 5, 11, 5, 11, 9], [12, 20, 13, 25, 12, 25], [0, 0, 99, 99]],
        {"size": [40, 50], "counts": [405, 20, 20, 20, 20, 20, 1495]},
        {"size": [40, 50], "counts": "e<d0d0000S^1"},
    ],
    ids=["polygons", "runs", "packed-runs"],
)
def test_a_segmentation_replaces_a_missing_box(segmentation):
    labels = read_paths(write_coco(document=add_annotation(bbox=None, segmentation=segmentation)))
    assert labels.cxcywh_px[labels.ref == 9001].tolist() == [[11.5, 15, 3, 20]]


def test_missing_sizes_come_from_the_images_or_an_option():
    document = build_coco_document()
    for image in document["images"]:
        del image["width"]
    path = write_coco("set/annotations/instances.json", document)
    with pytest.raises(LabelError, match="--images DIR or --source-size"):
        read_paths(path)
    assert_standard_boxes(read_paths(path, source_size=(400, 200)))
    for index in range(10):
        write_file(f"set/train2017/img_{index}.jpg", encode_image())
    assert_standard_boxes(read_paths(path))


def test_two_images_with_one_id_are_ambiguous():
    document = build_coco_document(40)
    document["images"].append({"id": 39, "width": 50, "height": 50})
    assert_standard_boxes(read_paths(write_coco(document=document)), images=39, skipped=3)


def test_a_box_outside_its_image_is_kept_with_a_warning():
    labels = read_paths(write_coco(document=add_annotation(bbox=[900, 5, 9, 9])))
    assert len(labels) == 31
    assert get_issues(labels)["outside-image"].kind == "warning"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 0.9}]', "results file"),
        (json.dumps(build_coco_document())[:900], "not valid JSON.*truncated"),
        ('{"images": [], "annotations": [],}', "trailing comma.*byte 33"),
        ('{"panels": []}', "no `annotations` list"),
        ('{"images": 3}', "not laid out as COCO"),
        ('{"info": ' + "[" * 100_000, "nested too deeply|not valid JSON"),
        (
            '{"images": [{"id": 1, "width": 9, "height": 9}], "annotations": [{"image_id": '
            '1, "bbox": [0.1, 0.1, 0.2, 0.2]}]}',
            "in pixels",
        ),
    ],
    ids=range(7),
)
def test_what_is_not_coco_is_named(text, message):
    with pytest.raises(LabelError, match=message):
        read_paths(write_file("a.json", text))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_are_read(encoding):
    assert_standard_boxes(
        read_paths(write_file("a.json", json.dumps(build_coco_document()).encode(encoding)))
    )


@pytest.mark.parametrize("chunk_bytes", [97, 211, 500])
@pytest.mark.parametrize("order", [1, -1])
def test_reading_in_chunks_ignores_false_boundaries(chunk_bytes, order, monkeypatch):
    monkeypatch.setattr(coco_json, "CHUNK_BYTES", chunk_bytes)
    document = build_coco_document()
    nested_object = {"image_id": 1, "bbox": [1, 1, 5, 5], "category_id": 1}
    for annotation in document["annotations"][::4]:
        annotation.update(
            note='}, {"image_id": 1}, {', parts=[nested_object, nested_object], area=math.nan
        )
    document["scene_annotations"] = [nested_object] * 30
    text = json.dumps(dict(list(document.items())[::order]), indent=order + 1 or None)
    labels = read_paths(write_file("a.json", text))
    assert_standard_boxes(labels)
    assert np.array_equal(labels.ref, np.arange(30))
