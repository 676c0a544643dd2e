import os
from pathlib import Path

import pytest
import yaml

from anchorfit.detectors.presets import PRESETS
from tests import data, models

CONFIGS = data.ROOT / "configs"


def test_stock_anchors_fail_on_the_sample_and_fitted_ones_pass(run):
    assert run("check", CONFIGS / "stock.yaml").status == 1
    assert run("check", CONFIGS / "fitted.yaml").status == 0


def test_fit_pipes_into_check_with_the_same_figures(run):
    fitted = run("fit", data.SAMPLE)
    assert list(yaml.safe_load(fitted.out)) == [
        "anchorfit",
        "detector",
        "imgsz",
        "resize",
        "strides",
        "anchors",
        "labels",
    ]
    assert "USE the fitted anchors" in fitted.err
    assert len(fitted.err.partition("\nNext:")[0].splitlines()) <= 24
    assert "\x1b" not in fitted.err
    checked = run("check", "-", "--json", stdin=fitted.out)
    assert (checked.status, checked.json["metrics"]) == (
        0,
        run("fit", data.SAMPLE, "--json").json["metrics"],
    )


def test_json_has_the_documented_keys(run):
    report = run("fit", data.write_yolo(), "--json").json
    assert (
        report["labels"].items()
        >= {"images": 10, "boxes": 30, "skipped": 0, "median_wh": [128, 80]}.items()
    )
    assert report["metrics"].keys() >= {
        "recall",
        "best_possible_recall",
        "anchors_per_box",
        "fitness",
        "mean_iou",
    }
    assert (report["ok"], report["strides"], len(report["anchors"][0][0])) == (True, [8, 16, 32], 2)


def test_a_config_finds_its_labels_from_anywhere_and_reads_them_afresh(run, monkeypatch):
    data.write_yolo("my: data #1", images=False)
    os.mkdir("out")
    run("fit", "my: data #1", "--source-size", "400x200", "-o", "out/a.yaml")
    data.write_file("out/b.yaml", run("fit", "my: data #1", "--source-size", "400x200").out)
    assert yaml.safe_load(Path("out/a.yaml").read_text())["labels"] == "../my: data #1"
    assert run("check", "out/b.yaml").status == 0
    data.write_file("my: data #1/labels/new.txt", "0 0.5 0.5 0.99 0.006\n")
    monkeypatch.chdir("out")
    assert run("check", "a.yaml").status == 1


def test_without_images_fit_stretches_and_says_so_first(run):
    data.write_yolo(images=False)
    outcome = run("fit", "labels")
    assert "resize: stretch" in outcome.out
    assert all(
        word in outcome.err.splitlines()[1] for word in ("stretch", "--images", "--source-size")
    )
    assert run("check", "-", stdin=outcome.out).status == 0


@pytest.mark.parametrize(
    "command",
    [
        "fit labels --detector yolov5",
        "fit labels --resize letterbox",
        "check yolov5 labels",
        "sweep labels --tile 64",
    ],
)
def test_a_shape_is_never_guessed(run, command):
    data.write_yolo(images=False)
    outcome = run(*command.split())
    assert outcome.status == 2
    assert "--images DIR or --source-size WxH" in outcome.err


@pytest.mark.parametrize(
    "files", [[], ["labels/a.txt", "labels/b.txt"]], ids=["empty-directory", "empty-files"]
)
def test_no_boxes_is_never_a_pass_and_the_output_stays(run, files):
    os.mkdir("labels")
    for name in files:
        data.write_file(name, "")
    data.write_file("a.yaml", "anchorfit: 1")
    for outcome in (run("fit", "labels", "-o", "a.yaml"), run("check", "yolov5", "labels")):
        assert (outcome.status, outcome.out) == (2, "")
        assert "no boxes" in outcome.err
    assert Path("a.yaml").read_text() == "anchorfit: 1"
    assert run("fit", "labels", "--json").json["ok"] is False


@pytest.mark.parametrize(
    ("arguments", "victim"),
    [
        ("annotations.json -o", "annotations.json"),
        (". -o", "data.yaml"),
        (". --model m.yaml -o", "m.yaml"),
        ("labels --unmatched", "labels/img_0.txt"),
    ],
)
def test_an_output_never_replaces_an_input(run, arguments, victim):
    data.write_yolo()
    data.write_coco()
    data.write_file("data.yaml", "train: images")
    data.write_file("m.yaml", models.YOLOV5)
    before = Path(victim).read_bytes()
    assert run("fit", *arguments.split(), victim).status == 2
    assert Path(victim).read_bytes() == before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit nowhere", "nowhere: cannot be read"),
        ("fit . --detector yolov8", "no detector named 'yolov8'"),
        ("fit . --detector fcos", "no anchors to fit"),
        ("fit . --framework mmdet", "Leave out --framework"),
        ("fit . -n 5", "multiple of 3"),
        ("fit . -n 0", "limit of 256"),
        ("fit . -n 3000", "limit of 256"),
        ("fit . --imgsz 99999", "limit of 16,384"),
        ("fit . --imgsz 64y", "such as 640"),
        ("fit . --source-size 640", "width and a height"),
        ("fit . --anchor-t nan", "above 1"),
        ("fit . --min-recall 98", "from 0 to 1"),
        ("fit . --generations -1", "from 0"),
        ("fit . --seed -1", "negative"),
        ("fit . --write", "--write needs --model"),
        ("fit . --plot a.gif", "must end in"),
        ("fit . -o no/a.yaml", "its directory exists"),
        ("fit . --detector ssd300 --imgsz 512", "one input size"),
        ("fit . --detector retinanet --ceiling", "Leave it out"),
        ("check yolov5", "No labels were given"),
        ("check yolo5 .", "neither a file nor a detector"),
        ("check labels", "cannot be read|neither"),
        ("check -", "is empty"),
        ("export yolov5", "either --to"),
        ("sweep . -n 1-999", "limit of 256"),
        ("explain yolov5 --box 9,9,1,1", "X2 > X1"),
        ("explain yolov5 --box 1,2,3", "4 numbers"),
    ],
)
def test_bad_usage_exits_2_and_says_what_to_do(run, command, message):
    data.write_yolo()
    outcome = run(*command.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert any(option in outcome.err for option in message.split("|"))


def test_explain_labels_the_nine_anchors_of_one_location(run):
    matches = run(
        "explain",
        CONFIGS / "nine-anchors.yaml",
        "--box",
        "160,110,240,290",
        "--at",
        "200,200",
        "--json",
    ).json["matches"]
    labelled = sorted(
        (match["label"], round(match["iou"], 2))
        for match in matches
        if match["label"] != "negative"
    )
    assert (labelled, len(matches)) == (
        [("ignored", 0.31), ("ignored", 0.5), ("positive", 0.88)],
        9,
    )


def test_explain_finds_the_best_place_on_the_grid(run):
    matches = run(
        "explain", "retinanet", "--imgsz", "800x800", "--box", "160,110,240,290", "--json"
    ).json["matches"]
    assert max(match["iou"] for match in matches) == pytest.approx(0.7630, abs=1e-4)


def test_explain_applies_yolov5s_strict_limit(run):
    matches = run("explain", "yolov5", "--box", "160,110,240,290", "--json").json["matches"]
    assert [match["wh"] for match in matches if match["label"] == "positive"] == [
        [30, 61],
        [59, 119],
        [116, 90],
        [156, 198],
    ]


def test_help_names_every_detector(run):
    text = "".join(run("fit", "--help").out.split())
    assert [name for name in PRESETS if name not in text] == []


def test_json_leaves_the_verdict_on_standard_error(run):
    outcome = run("check", "yolov5", data.SAMPLE, "--json")
    assert outcome.err == outcome.json["advice"] + "\n"


@pytest.mark.parametrize("detector", ["yolov5", "yolov4"])
def test_the_report_gives_the_image_size_and_the_resize_factor(run, detector):
    data.write_file("labels/a.txt", "0 0.5 0.5 0.2 0.2")
    data.write_file("images/a.jpg", data.encode_image((1280, 1280)))
    assert (
        "1280x1280 px, is resized by 0.50x" in run("check", detector, "labels", "--imgsz", 640).out
    )
