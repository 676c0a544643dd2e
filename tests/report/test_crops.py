import base64
import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anchorfit
from anchorfit.report import unmatched
from tests import data

SIZE = (640, 320)
WIRE = (0, 100, 200, 300, 5)  # class, left, top, width, height; too thin for the stock anchors


def draw_wire(mode="RGB"):
    """Black, and white where the wire is."""
    pixels = np.zeros(SIZE[::-1], dtype=np.uint16 if mode == "I;16" else np.uint8)
    pixels[200:205, 100:400] = 4000 if mode == "I;16" else 255
    pixels += 300 if mode == "I;16" else 0
    return Image.fromarray(pixels) if mode == "I;16" else Image.fromarray(pixels).convert(mode)


def write_dataset(boxes, images=None, name="wire"):
    """A COCO file with one of these boxes on each image."""
    document = {"images": [], "annotations": [], "categories": [{"id": 0, "name": name}]}
    for n, (_, *box) in enumerate(boxes):
        file = f"<i>{n}.png"
        document["images"].append({"id": n, "file_name": file, "width": SIZE[0], "height": SIZE[1]})
        document["annotations"].append({"id": n, "image_id": n, "category_id": 0, "bbox": box})
        (images or draw_wire()).save(file)
    return data.write_file("a.json", json.dumps(document))


def render_page(labels):
    anchorfit.save(anchorfit.check("yolov5", labels), "a.html")
    return Path("a.html").read_text(encoding="utf-8")


def extract_crops(page):
    matches = re.findall(r'data:image/jpeg;base64,([^"]*)', page)
    return [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(text))), dtype=int) for text in matches
    ]


def assert_shows_the_wire(crop):
    # 450 x 320 px about the wire become 200 x 142: it runs from x = 33 to 167, at y = 90.
    assert crop.shape == (142, 200, 3)
    assert crop[89:91, 50:150].mean(axis=(0, 1)).min() > 150
    assert crop[:80].max() < 60
    red = np.argwhere(crop[..., 0] - crop[..., 1] > 120)
    assert red.min(axis=0) == pytest.approx([87, 31], abs=1)
    assert red.max(axis=0) == pytest.approx([92, 168], abs=1)


@pytest.mark.parametrize("mode", ["RGB", "L", "P", "RGBA", "I;16"])
def test_the_box_is_drawn_around_its_object(mode):
    (crop,) = extract_crops(render_page(write_dataset([WIRE], draw_wire(mode))))
    assert_shows_the_wire(crop)


def test_exif_orientation_is_applied():
    exif = Image.Exif()
    exif[274] = 6
    Path("images").mkdir()
    draw_wire().transpose(Image.Transpose.ROTATE_90).save("images/a.jpg", exif=exif)
    data.write_file("labels/a.txt", data.format_box_row(WIRE, SIZE))
    assert_shows_the_wire(*extract_crops(render_page(".")))


def test_crops_are_grouped_by_cause_and_the_worst_come_first():
    wires = [(0, 100, 200, width, 5) for width in range(160, 260, 5)]  # 33 x 23 is nearest
    page = render_page(write_dataset([*wires, (0, 5, 5, 2.2, 2.4), (0, 5, 5, 60, 45)]))
    assert re.findall("<h3>(.*?)<", page) == ["Too thin: 20 boxes", "Too small: 1 box"]
    widths = re.findall(r"<br>([\d.]+) x", page)
    assert widths == [*(f"{width}.0" for width in range(255, 195, -5)), "2.2"]
    assert "<i>" not in page
    assert "&lt;i&gt;19.png" in page


def test_a_missing_corrupt_or_oversized_image_loses_only_its_crop(monkeypatch):
    labels = write_dataset([WIRE] * 4)
    Path("<i>0.png").unlink()
    Path("<i>1.png").write_bytes(Path("<i>1.png").read_bytes()[:200])
    draw_wire().resize((1280, 640)).save("<i>2.png")
    monkeypatch.setattr(unmatched, "_MAX_DECODED_PIXELS", 640 * 320)
    page = render_page(labels)
    assert_shows_the_wire(*extract_crops(page))
    assert page.count("corrupt, or too large") == 2


def test_the_page_stays_under_5_mb():
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 2, (320, 640, 3), "B") * 255)
    path = write_dataset(
        [(0, 100, 200, 200, 5), (0, 9, 9, 130, 1), (0, 5, 5, 2.2, 2.4)] * 13, noise
    )
    document = json.loads(path.read_text())
    for n in range(1, 3000):
        document["categories"].append({"id": n, "name": f"{n}" + "<" * 2000})
        box = {"id": 99 + n, "image_id": 0, "category_id": n, "bbox": [0, 0, 60, 45]}
        document["annotations"].append(box)
    page = render_page(data.write_coco(path, document))
    assert len(extract_crops(page)) == 36
    assert len(page.encode()) < 5_000_000


def test_the_csv_gives_the_image_and_the_coordinates_in_its_pixels():
    data.write_file("labels/a.txt", data.format_box_row((0, 0, 400.5, 601, 10.2), (1280, 640)))
    data.write_file("images/a.jpg", data.encode_image((1280, 640)))
    anchorfit.save(anchorfit.check("yolov5", "."), "u.csv")
    heading, row = csv.reader(Path("u.csv").read_text().splitlines())
    assert heading[8:] == ["cause", "image", "x_min", "y_min", "x_max", "y_max"]
    assert row[4:6] == ["300.5", "5.1"]
    assert Path(row[9]).samefile("images/a.jpg")
    assert row[10:] == ["0.0", "400.5", "601.0", "410.7"]


def test_the_csv_has_no_coordinates_for_an_array_of_sizes():
    anchorfit.save(anchorfit.check("yolov5", [[213, 5]]), "u.csv")
    assert Path("u.csv").read_text().endswith("too thin,,,,,\n")


def test_a_label_on_several_tiles_has_one_crop_and_a_csv_row_for_each_tile():
    # Tiles of 320 px start at x = 0, 256 and 320. The first box is on one; the second is on two.
    boxes = [(0, 10, 10, 30, 30), (0, 330, 200, 200, 2)]
    report = anchorfit.check("yolov5", write_dataset(boxes), tile=320)
    anchorfit.save(report, "u.csv")
    anchorfit.save(report, "a.html")
    rows = list(csv.DictReader(Path("u.csv").read_text().splitlines()))
    assert [(row["line_or_id"], row["width"], row["x_min"]) for row in rows] == [
        ("1", "400.0", "330.0")
    ] * 2
    page = Path("a.html").read_text()
    assert len(extract_crops(page)) == 1
    assert "400.0 x 4.0 px" in page
    assert "&lt;i&gt;1.png" in page
