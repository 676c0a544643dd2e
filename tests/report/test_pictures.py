import re
from html import unescape
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from PIL import Image

import anchorfit
from anchorfit.report import html, plots
from tests import data


def extract_svg_text(result):
    anchorfit.save(result, "a.svg")
    return [text.strip() for text in ElementTree.parse("a.svg").getroot().itertext()]


def is_banner_red(result):
    anchorfit.save(result, "a.png")
    with Image.open("a.png") as image:
        red, green, *_ = image.getpixel((3, 3))
    return red > green


def draw_panel(panel, result):
    axes = Figure().add_subplot()
    panel(result, axes)
    return axes


@pytest.fixture
def fitted_report():
    """The stock anchors miss the wires, class 1."""
    return anchorfit.fit(data.write_coco_boxes((30, 60, 45), (30, 300, 5)), generations=5)


def test_a_run_that_fails_with_every_box_matched_has_a_red_banner():
    labels = data.write_coco_boxes((20, 60, 45))
    failed = anchorfit.check("yolov5", labels, same_as="yolov7")
    assert failed.metrics.recall == 1
    assert is_banner_red(failed)
    assert not is_banner_red(anchorfit.check("yolov5", labels))
    assert any(text.startswith("FAIL") for text in extract_svg_text(failed))
    assert any(
        text.startswith("error: yolov5 and yolov7 differ") for text in extract_svg_text(failed)
    )


def test_a_fit_shows_both_sets_and_its_verdict(fitted_report):
    assert any(text.startswith("USE") for text in extract_svg_text(fitted_report))
    points = {c.get_label(): c for c in draw_panel(plots.plot_box_sizes, fitted_report).collections}
    assert points["current"].get_offsets().reshape(3, 6).tolist() == data.STOCK
    assert points["fitted, stride 32"].get_offsets().tolist() == list(
        map(list, fitted_report.anchors[2])
    )


def test_a_fit_shows_recall_before_and_after(fitted_report):
    def get_bar_widths(panel):
        return [
            [bar.get_width() for bar in row] for row in draw_panel(panel, fitted_report).containers
        ]

    assert get_bar_widths(plots.plot_classes) == [[0, 1], [1, 1]]
    assert get_bar_widths(plots.plot_size_bands) == [[0.5], [1]]  # Both are of 32 to 96 px.


def test_a_failing_class_is_listed_before_classes_under_the_minimum_size():
    boxes = [[213, 5]] * 36 + [[60, 45]] * 4
    report = anchorfit.check(
        "yolov5", boxes, classes=[f"rare{n}" for n in range(30)] + ["big"] * 10
    )
    assert draw_panel(plots.plot_classes, report).get_yticklabels()[0].get_text() == "big"


def test_a_sweeps_trainable_axis_ends_at_100_percent():
    sweep = anchorfit.sweep(data.write_coco_boxes((20, 60, 45), (20, 30, 70)))
    assert draw_panel(plots.plot_cost_curve, sweep).get_ylim()[1] == 1


def test_the_fragment_does_not_style_its_host_page(fitted_report):
    fragment = html.render_fragment(fitted_report)
    assert [tag for tag in ("<style", "<script", "<html", "class=") if tag in fragment] == []
    assert (fragment.count("<table"), fragment.count("<img")) == (1, 1)
    assert ">USE" in fragment
    assert "50.00%" in fragment


def test_lines_to_paste_stay_lines_on_the_page():
    decoder = data.write_file("a.txt", "9\n" * 18)
    anchorfit.save(anchorfit.check("yolov5", [[60, 45]], same_as=decoder), "a.html")
    assert "\n  10\n  13\n" in Path("a.html").read_text(encoding="utf-8")


def test_names_stay_text_in_the_fragment():
    fragment = html.render_fragment(
        anchorfit.check("yolov5", [[213, 5]] * 10, classes=["<b id=x>"] * 10)
    )
    assert "<b id" not in fragment
    assert "&lt;b id=x&gt;" in fragment


@pytest.mark.parametrize("panel", [plots.plot_classes, plots.plot_size_bands])
def test_boxes_that_the_loader_drops_shorten_the_bar(panel):
    # 3 x 4 px anchors match both sizes, but YOLOv5 drops a side of 2 px or less.
    report = anchorfit.check([[3, 4]] * 9, [[3, 4]] * 30 + [[1.5, 4]] * 10)
    ((bar,),) = draw_panel(panel, report).containers
    assert bar.get_width() == 0.75


def test_a_sweep_plots_the_trainable_fraction():
    sweep = anchorfit.sweep([[3, 4]] * 30 + [[1.5, 4]] * 10, model=[[3, 4]] * 9, imgsz=[640])
    assert sweep.rows[0].metrics.recall == 1
    assert draw_panel(plots.plot_cost_curve, sweep).lines[0].get_ydata().tolist() == [0.75]


@pytest.mark.parametrize("render", [html.render_page, html.render_fragment])
def test_a_failure_shows_its_remedies_and_next_steps(render):
    labels = data.write_coco_boxes((10, 3.6, 18), (40, 20, 18), size=(1280, 1280), path="<b>.json")
    report = anchorfit.fit(labels, generations=5)
    text = render(report)
    assert "--imgsz" in report.next[0].command
    assert all(step.command in unescape(text) for step in report.next)
    assert re.search(r"<td[^>]*>--imgsz \d+", text)
    assert "&lt;- recommended" in text
    assert "<b>.json" not in text
