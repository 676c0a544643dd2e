"""Write this made-up data set again: street furniture as flat shapes, in YOLO and COCO form."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

HERE = Path(__file__).parent
# Name -> typical width and height in pixels, boxes an image, and colour.
CLASSES = {
    "car": (150, 90, 4, "#3a6ea5"),
    "sign": (34, 36, 3, "#c8402f"),
    "pole": (12, 210, 3, "#444444"),
    "barrier": (280, 18, 2, "#e0a020"),
}


def main():
    rng = np.random.default_rng(7)
    images, annotations = [], []
    for folder in ("images", "labels"):
        (HERE / folder).mkdir(exist_ok=True)
    for number in range(1, 18):
        size = (540, 960) if number % 4 == 0 else (960, 540)
        picture, rows, stem = Image.new("RGB", size, "#e8e8e8"), [], f"street_{number:02}"
        for index, (width, height, count, colour) in enumerate(CLASSES.values()):
            for _ in range(count):
                zoom = rng.lognormal(sigma=0.25) * rng.lognormal(sigma=0.12, size=2)
                w, h = np.minimum(zoom * (width, height), 500).round().astype(int).tolist()
                x, y = rng.integers(0, np.subtract(size, (w, h))).tolist()
                ImageDraw.Draw(picture).rectangle((x, y, x + w - 1, y + h - 1), colour)
                values = np.divide((x + w / 2, y + h / 2, w, h), size * 2)
                rows.append(f"{index} {' '.join(f'{value:.6f}' for value in values)}\n")
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": index + 1}
                annotations.append(ids | {"bbox": [x, y, w, h], "area": w * h, "iscrowd": 0})
        picture.save(HERE / "images" / f"{stem}.jpg", quality=30, optimize=True)
        (HERE / "labels" / f"{stem}.txt").write_text("".join(rows))
        images.append(
            {"id": number, "file_name": f"{stem}.jpg", "width": size[0], "height": size[1]}
        )
    (HERE / "classes.txt").write_text("".join(f"{name}\n" for name in CLASSES))
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES, start=1)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (HERE / "annotations.json").write_text(json.dumps(coco).replace("}, ", "},\n") + "\n")


if __name__ == "__main__":
    main()
