"""Every verdict ends in commands that run, and a FAIL in a remedy that passes."""

import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

import anchorfit
from anchorfit.detectors.presets import PRESETS
from tests import data, models

ROOT = "my $et; 'a'"
USUAL, SMALL = [(60, 45), (30, 70), (120, 100)], [(3, 5), (5, 3), (20, 24)]


def write_dataset(sizes, side=1280, root=ROOT):
    for index in range(4):
        rows = (
            f"0 {0.2 + n / 20:.3f} {0.3 + index / 11:.3f} {w / side:.6f} {h / side:.6f}\n"
            for n, (w, h) in enumerate(sizes)
        )
        data.write_file(f"{root}/labels/{index}.txt", "".join(rows))
        data.write_file(f"{root}/images/{index}.jpg", data.encode_image((side, side)))
    return root


def follow_steps(run, outcome):
    """Run anchorfit's own commands among the steps, and theirs in turn. Return their outcomes."""
    outcomes = []
    for step in outcome.json["next"]:
        program, *arguments = shlex.split(step["command"])
        if program == "anchorfit":
            outcomes.append(run(*arguments))
            assert outcomes[-1].status == 0, (step, outcomes[-1].err)
            if outcome.status and "--json" in arguments:
                outcomes += follow_steps(run, outcomes[-1])
    return outcomes


@pytest.mark.parametrize("sizes", [USUAL, SMALL], ids=["usual", "small"])
@pytest.mark.parametrize(
    "preset",
    # keras-yolo3's tiny model has no fit: its fixed masks skip an anchor.
    [
        preset
        for presets in PRESETS.values()
        for preset in presets
        if preset.objectives and (preset.name, preset.framework) != ("yolov3-tiny", "keras-yolo3")
    ],
    ids=lambda p: f"{p.name}-{p.framework}",
)
def test_every_command_runs(run, preset, sizes):
    options = ["--detector", preset.name, "--generations", 1, "--json"]
    options += ["--framework", preset.framework] if len(PRESETS[preset.name]) > 1 else []
    outcome = run("fit", write_dataset(sizes), *options)
    assert outcome.json["next"]
    if outcome.status and not any(remedy["ok"] for remedy in outcome.json["remedies"]):
        (step,) = outcome.json["next"]
        assert run(*shlex.split(step["command"])[1:]).status == 1
        assert len(Path("unmatched.csv").read_text().splitlines()) > 1
        return
    outcomes = follow_steps(run, outcome)
    if outcome.status:
        assert (outcomes[0].json["detector"], outcomes[0].json["framework"]) == (
            preset.name,
            preset.framework,
        )


def test_the_remedy_is_the_cheapest_with_a_margin_and_keeps_the_options(run):
    # 3.6 px is 1.8 px at 640. The margin asks for 2 / 0.8 px, which needs 889; the next is 960.
    labels, model = (
        write_dataset([(3.6, 18)] + [(10 + n, 18) for n in range(9)]),
        data.write_file("m.yaml", models.YOLOV5),
    )
    outcome = run("fit", labels, "--model", model, "--anchor-t", 3.5, "-o", "a.yaml", "--json")
    assert shlex.split(outcome.json["next"][0]["command"]) == [
        *("anchorfit", "fit", ROOT, "--imgsz", "960", "--anchor-t", "3.5", "--model", "m.yaml"),
        *("-o", "a.yaml", "--json"),
    ]
    cheapest, *others = outcome.json["remedies"]
    assert (
        cheapest["pixels_per_image"],
        cheapest["resize_factor"],
        cheapest["classes"][0]["recall"],
    ) == (960**2, 0.75, 1)
    assert {key for remedy in others for key in remedy["changes"]} == {"tile", "num_anchors"}


def test_a_finer_level_is_offered_where_the_model_does_not_fix_the_levels():
    report = anchorfit.fit(
        [[4, 5]] * 50, detector="retinanet", image_wh=(400, 400), imgsz=(400, 400)
    )
    finer = next(remedy for remedy in report.remedies if "strides" in remedy.changes)
    assert (finer.detector.strides, finer.ok) == ((4, 8, 16, 32, 64, 128), True)


def test_labels_too_small_to_see_are_to_be_removed_and_not_upscaled(run):
    outcome = run(
        "fit", write_dataset([(0.8, 0.9)] + [(4 + n, 5) for n in range(9)], 320), "--json"
    )
    assert "remove those labels" in outcome.get_finding("tiny-boxes")["message"]
    assert {remedy["resize_factor"] for remedy in outcome.json["remedies"]} == {2}
    assert "--unmatched" in outcome.json["next"][0]["command"]


@pytest.mark.parametrize("source", ["yolov5", "a.yaml", "-"])
def test_a_failed_check_leads_to_a_fit_that_passes(run, source):
    labels, config = (
        write_dataset([(600, 8), (8, 500)]),
        data.write_config(data.STOCK, path="a.yaml"),
    )
    outcome = run("check", source, labels, "--imgsz", 960, "--json", stdin=config.read_text())
    assert (outcome.status, follow_steps(run, outcome)[0].json["imgsz"]) == (1, [960, 960])


def test_a_suggested_output_replaces_no_file(run):
    data.write_file("anchors.yaml", "anchorfit: 1")
    outcome = run("fit", write_dataset(USUAL), "--detector", "ssd300", "--json")
    assert "-o anchors-2.yaml" in outcome.json["next"][0]["command"]


def test_tiles_are_written_and_trained_on(run):
    outcome = run(
        "fit", write_dataset(USUAL), "--tile", 640, "--overlap", 0, "-o", "a.yaml", "--json"
    )
    follow_steps(run, outcome)
    assert "--data tiles/data.yaml" in outcome.json["next"][-1]["command"]
    assert len(list(Path("tiles/images/train").iterdir())) == 4 * 4


def test_a_sweep_keeps_the_configs_overlap_and_recommends_a_fit_that_gives_its_row(run):
    labels, config = (
        write_dataset(USUAL),
        data.write_config(data.STOCK, "yolov7", more="tile: 640\noverlap: 0.5\n"),
    )
    swept = run("sweep", labels, "--model", config, "--imgsz", "320,640", "--json")
    assert swept.json["rows"][1]["metrics"]["anchors_per_image"] == 9 * 25_200
    assert (
        follow_steps(run, swept)[0].json["metrics"]
        == swept.json["rows"][swept.json["recommended"]]["metrics"]
    )
    assert yaml.safe_load(Path("anchors-2.yaml").read_text())["detector"] == "yolov7"


def test_a_sweep_says_why_a_row_fails(run):
    text = run("sweep", write_dataset(SMALL), "--imgsz", "320,1280").out
    assert "fails: boxes dropped by the trainer's loader" in text


def test_a_rare_class_that_fails_gets_a_remedy_although_settings_are_screened_on_a_sample():
    # 1.2 px at 640 is dropped. The margin asks for 2 / 0.8 px, so over twice the size.
    boxes = np.vstack([data.generate_box_sizes(60_000).clip(8) * 4, [[4.8, 12]] * 12])
    classes = ["common"] * 60_000 + ["rare"] * 12
    report = anchorfit.fit(boxes, classes=classes, image_wh=(2560, 2560), generations=1)
    assert report.evaluation.gate.passes_recall
    assert report.remedy.classes[1].recall == 1
    assert report.remedy.resize_factor * 4.8 > 2 / 0.8
