"""A mutated file gives valid boxes or a clear error. For a long run: --hypothesis-profile=fuzz."""

import json

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st

from anchorfit import AnchorfitError
from anchorfit.datasets import apply_loader
from anchorfit.datasets.loaders import LOADERS
from tests.data import (
    BOXES,
    build_coco_document,
    encode_image,
    format_box_row,
    write_file,
    write_yolo,
)
from tests.datasets.helpers import format_polygon_row, format_voc, read_paths

MUTATION_TOKENS = [
    b"",
    *(bytes([byte]) for byte in b"\x00\xff\r\n\t -.,:;#[]{}<>\"'&*!=/\\019e"),
    *b"nan NaN null true [] {} 1e999 1e-300 99999999999999999999 -1 0 \xef\xbb\xbf \\ud800".split(),
]
# Each is a position in ten-thousandths of the file, a length to delete, and a token to insert.
MUTATIONS = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 8), st.sampled_from(MUTATION_TOKENS)),
    min_size=1,
    max_size=4,
)


def mutate_content(content, mutations):
    for position, length, token in mutations:
        start = position * len(content) // 10_000
        content = content[:start] + token + content[start + length :]
    return content


def format_coco_with_masks():
    document = build_coco_document(1)
    polygon, mask, _ = document["annotations"]
    polygon.update(bbox=[], segmentation=[[1, 2, 30, 4, 5, 60]])
    mask.update(bbox=None, segmentation={"size": [40, 50], "counts": "e<d0d0000S^1"})
    return json.dumps(document)


FILES = {
    "labels/img_0.txt": "\n".join(map(format_box_row, BOXES)),
    "labels/img_1.txt": "\n".join(map(format_polygon_row, BOXES)),
    "images/img_0.jpg": encode_image((48, 20), orientation=6),
    "images/img_1.jpg": encode_image((48, 20), "PNG", 6),
    "a.json": format_coco_with_masks(),
    "a.xml": format_voc(),
    "a.ndjson": '{"type":"dataset","class_names":{"0":"a"}}\n'
    + '{"width":40,"height":20,"annotations":{"segments":[[0,0.1,0.1,0.9,0.2,0.5,0.8]]}}\n' * 2,
    "data.yaml": "path: .\ntrain: [images]\nval: images\nnames: {0: a, 1: b}\n",
    "a.data": "classes=2\ntrain = list.txt\nnames = list.txt\n",
    "list.txt": "./images/img_0.jpg\nimages/img_1.jpg\n",
}


@pytest.mark.parametrize("name", FILES)
def test_a_mutated_file_gives_valid_boxes_or_an_error(name):
    write_yolo(count=2)
    write_file("list.txt", FILES["list.txt"])
    original, accepted = write_file(name, FILES[name]).read_bytes(), set()

    @given(MUTATIONS)
    @example([(10_000, 0, b"\n")])  # Every format accepts a final newline.
    def check_mutations(mutations):
        content = mutate_content(original, mutations)
        assume(content != original)
        write_file(name, content)
        try:
            labels = read_paths("images" if name.endswith("jpg") else name, skip_bad=True)
        except AnchorfitError:
            return
        accepted.add(content)
        assert np.isfinite(labels.cxcywh_px).all()
        assert (labels.cxcywh_px[:, 2:] > 0).all()
        assert len(labels.files) == len(labels.image_files) == len(labels.image_wh_px)
        for framework in LOADERS:
            assert apply_loader(labels, framework).rejected.shape == (len(labels),)

    check_mutations()
    assert accepted


@given(MUTATIONS)
def test_a_mutated_row_changes_no_other_row(mutations):
    write_yolo(count=1)
    expected = read_paths(".").cxcywh_px
    first, second, third = (format_box_row(box).encode() for box in BOXES)
    write_file("labels/img_0.txt", b"\n".join([first, mutate_content(second, mutations), third]))
    boxes = read_paths(".", skip_bad=True, rows="box").cxcywh_px
    np.testing.assert_array_equal(boxes[[0, -1]], expected[[0, -1]])
