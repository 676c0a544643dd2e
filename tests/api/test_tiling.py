import os
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import anchorfit
from anchorfit.datasets import read_arrays
from anchorfit.detectors.tiles import compute_tiles
from tests import data

# Class, left, top, width and height on 1000 x 300. Tiles of 400 at 0.25 start at 0, 300 and 600.
BOXES = [(0, 310, 10, 80, 40), (2, 250, 100, 250, 100), (0, 950, 0, 40, 20), (0, 390, 220, 100, 30)]
OPTIONS = ("--tile", 400, "--overlap", 0.25)


def write_dataset(root="set/train", suffix="png"):
    """One image, black but for its boxes."""
    pixels = np.zeros((300, 1000), np.uint8)
    for _, x, y, w, h in BOXES:
        pixels[y : y + h, x : x + w] = 255
    data.write_file(
        f"{root}/labels/a.txt", "\n".join(data.format_box_row(box, (1000, 300)) for box in BOXES)
    )
    Image.fromarray(pixels).save(data.write_file(f"{root}/images/a.{suffix}", ""))


def test_a_box_is_on_every_tile_that_shows_enough_of_it():
    labels = read_arrays(
        [box[1:] for box in BOXES], box_format="xywh", image_wh=(1000, 300), image_ids=[0] * 4
    )
    tiles = compute_tiles(labels, side_px=400, overlap=0.25)
    assert tiles.origin_px.tolist() == [[0, 0], [300, 0], [600, 0]]
    # The last box has a tenth of its width on the first tile, and only the second is cut by all.
    assert (tiles.tile_index.tolist(), tiles.label_index.tolist()) == (
        [0, 0, 1, 1, 1, 2],
        [0, 1, 0, 1, 3, 2],
    )
    assert tiles.cxcywh_px[:, ::2].tolist() == [
        [350, 80],
        [325, 150],
        [50, 80],
        [100, 200],
        [140, 100],
        [370, 40],
    ]
    assert tiles.cut_count == 1


def test_the_written_set_is_the_one_that_is_scored(run):
    write_dataset()
    scored = run("check", "yolov5", "set", *OPTIONS, "--json")
    assert "Tiles cut 25.0%" in scored.get_finding("cut-boxes")["message"]
    assert "Tiles cut 1 of the 4" in run("tile", "set", *OPTIONS, "-o", "tiles").out
    written = run("check", "yolov5", "tiles/data.yaml", "--json").json
    assert written["labels"]["boxes"] == scored.json["labels"]["boxes"] == 6
    assert written["metrics"]["fitness"] == pytest.approx(
        scored.json["metrics"]["fitness"], abs=1e-5
    )
    assert yaml.safe_load(Path("tiles/data.yaml").read_text())["nc"] == 3


def test_each_label_covers_its_object_in_the_tile():
    write_dataset()
    anchorfit.write_tiles("set", "tiles", tile=400, overlap=0.25)
    areas = []
    for path in sorted(Path("tiles/images/train").iterdir()):
        pixels = np.asarray(Image.open(path))
        for _, x, y, w, h in np.loadtxt(f"tiles/labels/train/{path.stem}.txt", ndmin=2) * [
            1,
            400,
            300,
            400,
            300,
        ]:
            areas.append(
                np.count_nonzero(
                    pixels[round(y - h / 2) : round(y + h / 2), round(x - w / 2) : round(x + w / 2)]
                )
            )
    assert areas == [3200, 15_000, 3200, 20_000, 3000, 800]


def test_the_validation_split_is_tiled_apart():
    write_dataset()
    write_dataset("set/val", "jpg")
    splits = anchorfit.write_tiles("set", "tiles", tile=400, overlap=0.25)
    assert [(split.name, split.tile_count) for split in splits] == [("train", 3), ("val", 3)]
    assert yaml.safe_load(Path("tiles/data.yaml").read_text())["val"] == "images/val"


def test_an_exif_rotation_is_applied():
    data.write_file("set/labels/a.txt", "0 0.5 0.5 0.2 0.2")
    data.write_file("set/images/a.jpg", data.encode_image((400, 200), orientation=6))
    anchorfit.write_tiles("set", "tiles", tile=300, overlap=0)
    assert [Image.open(path).size for path in Path("tiles/images/train").iterdir()] == [
        (200, 300)
    ] * 2


def test_no_file_is_overwritten(run):
    write_dataset()
    data.write_file("tiles/data.yaml", "mine")
    assert (run("tile", "set", *OPTIONS, "-o", "tiles").status, os.listdir("tiles")) == (
        2,
        ["data.yaml"],
    )
    assert Path("tiles/data.yaml").read_text() == "mine"


def test_a_broken_image_is_named_and_leaves_nothing(run):
    write_dataset()
    data.write_file("set/train/images/a.png", Path("set/train/images/a.png").read_bytes()[:100])
    outcome = run("tile", "set", *OPTIONS, "-o", "tiles")
    assert (outcome.status, "a.png: the image cannot be decoded" in outcome.err, os.listdir()) == (
        2,
        True,
        ["set"],
    )


def test_too_many_tiles_are_refused():
    with pytest.raises(anchorfit.OptionError, match="limit of 20,000,000 tiles"):
        anchorfit.check("yolov5", [[40, 40]], image_wh=(10**6, 10**6), tile=16)
