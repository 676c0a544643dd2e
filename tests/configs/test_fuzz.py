"""Mutated files end in a result or a clear error. For a long run: --hypothesis-profile=fuzz."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anchorfit
from tests import data, models

MUTATION_TOKENS = [
    b"",
    *(bytes([byte]) for byte in b"\x00\xff\r\n\t -.,:;#[]{}<>\"'&*!=/\\019e"),
    *b"nan NaN null true [] {} 1e999 1e-300 99999999999999999999 -1 0 \xef\xbb\xbf \\ud800".split(),
]
# Each is a position in ten-thousandths of the file, a length to delete, and bytes to insert.
MUTATIONS = st.lists(
    st.tuples(st.integers(0, 9999), st.integers(0, 3), st.sampled_from(MUTATION_TOKENS)),
    min_size=1,
    max_size=2,
)
BOXES = [[30, 40], [200, 90]]
CONFIGS = {
    "rows.yaml": f"anchorfit: 1\nimgsz: [640, 384]\nanchors: {data.STOCK}\nanchor_t: 4  # limit\n",
    "sizes.yaml": (
        "detector: retinanet\nstrides: [8, 16]\nsizes: [[32, 40], [64, 80]]\n"
        "aspect_ratios: [[0.5, 2]]\niou_thresholds: [0.4, 0.5]  # negative, positive\n"
    ),
    "scales.yaml": (
        "detector: ssd300\nstrides: [8, 300]\nscales: [0.1, 0.5, 1]  # fractions of the input\n"
        "aspect_ratios: [[2], [2, 3]]\n"
    ),
    "masks.yaml": (
        "detector: yolov3-tiny\nanchors: [[10, 14, 23, 27, 37, 58]]\n"
        "masks: [[1], [1, 2]]  # indices into anchors\n"
    ),
    "model.yaml": models.YOLOV5,
    "model.cfg": models.build_cfg(),
    "anchors.txt": models.TINY_ANCHORS + "\n",
    "detectron2.yaml": models.DETECTRON2,
}


def apply_mutations(content, mutations):
    for position, length, token in mutations:
        start = position * len(content) // 10_000
        content = content[:start] + token + content[start + length :]
    return content


def fuzz_content(original, load_content, verify_result):
    """Only `load_content` may refuse. It must accept a changed file, and refuse another."""
    outcomes = set()

    @settings(max_examples=max(settings().max_examples, 200))
    @given(mutations=MUTATIONS)
    def run_example(mutations):
        content = apply_mutations(original, mutations)
        try:
            result = load_content(content)
        except anchorfit.AnchorfitError:
            outcomes.add("refused")
            return
        verify_result(result)
        if content != original:
            outcomes.add("accepted")

    run_example()
    assert outcomes == {"accepted", "refused"}


def verify_round_trip(report):
    json.dumps(anchorfit.to_json(report), allow_nan=False)
    if not report.config.is_patched:
        again = anchorfit.check(data.write_file("out.yaml", anchorfit.to_yaml(report)), BOXES)
        assert again.anchors == report.anchors
        assert again.metrics.trainable == report.metrics.trainable


@pytest.mark.parametrize("name", CONFIGS)
def test_mutated_config_is_refused_or_round_trips(name):
    def load_content(content):
        return anchorfit.check(data.write_file(name, content), BOXES)

    fuzz_content(CONFIGS[name].encode(), load_content, verify_round_trip)


@pytest.mark.parametrize(
    ("name", "preset"), [("model.yaml", "yolov7"), ("model.cfg", "yolov3-tiny")]
)
def test_write_into_mutated_model_succeeds_or_changes_nothing(name, preset):
    original = CONFIGS[name].replace("10,14", "11,15").encode()
    expected = anchorfit.check(preset, BOXES).anchors

    def load_content(content):
        path = data.write_file(name, content)
        try:
            assert anchorfit.write_into(preset, path)
        except anchorfit.AnchorfitError:
            assert path.read_bytes() == content
            raise
        return path

    def verify_result(path):
        assert anchorfit.check(path, BOXES).anchors == expected

    fuzz_content(original, load_content, verify_result)


def test_mutated_checkpoint_is_refused_or_round_trips():
    def load_content(content):
        return anchorfit.check(models.write_checkpoint(pickled=content), BOXES)

    fuzz_content(models.build_checkpoint()[0], load_content, verify_round_trip)
