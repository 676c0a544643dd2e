"""A new matcher is one class and one preset."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import anchorfit
from anchorfit.detectors.anchors import ProductAnchors
from anchorfit.detectors.matcher import Candidates, Matcher
from anchorfit.detectors.presets import PRESETS
from tests import data


@dataclass(frozen=True)
class WidthMatcher(Matcher):
    """A toy: in the nearest cell, every anchor whose width is within 10% of the box's."""

    def find_candidates(self, boxes, grid):
        parts = []
        for shape, level in enumerate(grid.shapes.level):
            box = np.flatnonzero(abs(boxes.wh_px[:, 0] / grid.shapes.wh_px[shape, 0] - 1) < 0.1)
            cell = grid.find_nearest_cell(level, boxes.cxcy_px.T)[:, box]
            parts.append(Candidates.from_cells(grid, shape, box, cell))
        return Candidates.from_parts(parts)


@pytest.fixture(autouse=True)
def _add_toy_preset(monkeypatch):
    anchors = ProductAnchors(((100.0,),), ((1.0,),))
    toy = replace(PRESETS["retinanet"][0], name="toy", strides=(16,), anchors=anchors)
    monkeypatch.setitem(
        PRESETS, "toy", [replace(toy, matcher=WidthMatcher(), objectives=("shape",), targets=())]
    )


def test_a_toy_matcher_is_checked_by_its_own_test(run):
    report = anchorfit.check("toy", [[105, 20], [95, 300], [111, 100], [50, 50]])
    assert (report.metrics.recall, report.matching.positives_per_level) == (0.5, [2])
    assert run("explain", "toy", "--box", "10,10,110,40").out.endswith("0 negative.\n")


def test_a_toy_matcher_is_fitted_and_its_config_passes(run):
    labels = data.write_coco_boxes((30, 40, 25), size=(1333, 800))
    assert run("check", "toy", labels).status == 1
    assert run("fit", labels, "--detector", "toy", "-o", "a.yaml", "--html", "a.html").status == 0
    assert run("check", "a.yaml").status == 0
