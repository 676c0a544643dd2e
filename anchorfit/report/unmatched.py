"""The boxes that will not train: all of them as CSV, and the worst as crops of their images."""

import csv
import io
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, groupby, islice

import numpy as np
lazy from PIL import ExifTags, Image, ImageDraw, ImageOps

from anchorfit.arrays import Floats
from anchorfit.evaluation import CAUSES
from anchorfit.findings import escape_control_characters
from anchorfit.labels import Labels
from anchorfit.report import Report

_CSV_HEADER = (
    "place,file,line_or_id,class,width,height,nearest_anchor_width,nearest_anchor_height,cause,"
    "image,x_min,y_min,x_max,y_max\n"
)
_MAX_CROPS, _MAX_CROPS_PER_CAUSE, _MAX_LOOKUPS_PER_CAUSE = 36, 12, 2000
_MAX_DECODED_PIXELS = 50_000_000
_CROP_SIDE_PX, _MIN_WINDOW_PX = 200, 48
_WINDOW_FACTOR = 1.5  # A crop shows this multiple of the box's longer side.
# Not every format that Pillow knows: it passes some to other programs.
_IMAGE_FORMATS = "JPEG PNG BMP TIFF WEBP AVIF GIF JPEG2000 PPM".split()

type Crop = tuple[int, bytes | None]  # a box, and its JPEG unless its image cannot be decoded


def render_csv(report: Report) -> str:
    labels, misses, buffer = report.labels, report.evaluation.misses, io.StringIO()
    label_index = report.boxes.label_index[misses.box]
    center, size = np.hsplit(labels.cxcywh_px[label_index].astype(float), 2)
    columns = (
        report.boxes.wh_px[misses.box],
        misses.nearest_wh_px,
        center - size / 2,
        center + size / 2,
    )
    rows = (np.hstack(columns).round(2) + 0).tolist()  # Adding zero turns -0.0 into 0.0.
    # Without image sizes there are no pixel coordinates, and an array of sizes has no positions.
    has_positions = labels.sized and labels.format != "arrays"
    writer = csv.writer(buffer, lineterminator="\n")
    for label, row, cause in zip(label_index.tolist(), rows, misses.cause.tolist(), strict=True):
        image, name = labels.image[label], labels.class_names[labels.class_index[label]]
        texts = labels.format_location(label), labels.files[image], str(labels.ref[label]), name
        path = _escape_cell(labels.image_files[image]) if labels.image_files else ""
        corners = row[4:] if has_positions else [""] * 4
        writer.writerow([*map(_escape_cell, texts), *row[:4], CAUSES[cause], path, *corners])
    return _CSV_HEADER + buffer.getvalue()


def _escape_cell(text: str) -> str:
    """A leading quote keeps a spreadsheet from evaluating the text as a formula."""
    text = escape_control_characters(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def collect_crops(report: Report) -> list[tuple[str, int, list[Crop]]]:
    """Each cause, its number of boxes, and crops of the worst of those whose image exists."""
    labels, misses, label_index = report.labels, report.evaluation.misses, report.boxes.label_index
    codes, counts = np.unique(misses.cause, return_counts=True)

    @cache
    def has_file(image: int) -> bool:
        return bool(labels.image_files) and os.path.isfile(labels.image_files[image])

    selections = []
    for code in codes:
        boxes = misses.box[misses.cause == code]
        order = np.argsort(report.evaluation.scores.similarity[boxes], kind="stable")
        # A label may be on several tiles, and is shown once.
        by_label = {label_index[box]: box for box in boxes[order[:_MAX_LOOKUPS_PER_CAUSE]]}
        visible = (box for label, box in by_label.items() if has_file(labels.image[label]))
        selections.append(
            list(islice(visible, min(_MAX_CROPS_PER_CAUSE, _MAX_CROPS // len(codes))))
        )
    jpegs: dict[int, bytes] = {}
    for image, indices in groupby(sorted(label_index[[*chain(*selections)]]), labels.image.item):
        with suppress(Exception):  # Pillow's decoders raise many types; the page notes the failure.
            jpegs.update(_iter_crops(labels, image, list(indices)))
    return [
        (CAUSES[code], count, [(box, jpegs.get(label_index[box])) for box in boxes])
        for code, count, boxes in zip(codes, counts.tolist(), selections, strict=True)
    ]


def open_labelled_image(
    path: str, labelled_wh_px: Floats, *, min_box_fraction: float = 0, max_pixels: float = np.inf
) -> Image.Image:
    """Decode an image in the orientation in which it was labelled. Pillow's errors propagate.

    A JPEG is downscaled while a box with `min_box_fraction` of its side still fills a crop.
    """
    Image.init()
    with (
        warnings.catch_warnings(action="ignore"),  # about large images and malformed EXIF
        Image.open(path, formats=[f for f in _IMAGE_FORMATS if f in Image.OPEN]) as image,
    ):
        # Labels are drawn on the upright image, unless they give its size as it is stored.
        is_stored_size = tuple(labelled_wh_px) == image.size != image.size[::-1]
        divisor = int(min_box_fraction * min(image.size) * _WINDOW_FACTOR / _CROP_SIDE_PX)
        if divisor > 1:
            image.draft("RGB", (image.width // divisor, image.height // divisor))
        if image.width * image.height > max_pixels:
            raise MemoryError
        image.load()  # This also transposes a TIFF, and removes its orientation tag.
        if not (is_stored_size and image.getexif().get(ExifTags.Base.Orientation, 1) >= 5):
            ImageOps.exif_transpose(image, in_place=True)
        return image


def _iter_crops(
    labels: Labels, image_index: int, indices: list[int]
) -> Iterator[tuple[int, bytes]]:
    wh_px = labels.image_wh_px[image_index]
    boxes_norm = labels.cxcywh_px[indices].reshape(-1, 2, 2) / wh_px
    image = open_labelled_image(
        labels.image_files[image_index],
        wh_px,
        min_box_fraction=boxes_norm[:, 1].max(axis=1).min(),
        max_pixels=_MAX_DECODED_PIXELS,
    )
    for index, box_norm in zip(indices, boxes_norm, strict=True):
        yield index, _render_crop(image, *box_norm * image.size)


def _render_crop(image: Image.Image, center_px: Floats, wh_px: Floats) -> bytes:
    window = np.ceil(wh_px.max() * _WINDOW_FACTOR).clip(_MIN_WINDOW_PX, image.size)
    corner = np.rint(center_px - window / 2).clip(0, image.size - window)
    crop, zoom = image.crop((*corner, *corner + window)), _CROP_SIDE_PX / window.max()
    if crop.mode[0] in "IF":  # `convert` would clip more than 8 bits to white.
        values = np.nan_to_num(np.asarray(crop, dtype=np.float32))
        crop = Image.fromarray((values - values.min()) * (255 / (np.ptp(values) or 1)))
    # Enlarged pixels stay square, to show how few of them a small box has.
    method = Image.Resampling.NEAREST if zoom > 2 else Image.Resampling.BICUBIC
    size = np.rint(window * zoom).clip(1).astype(int).tolist()
    crop = crop.convert("RGBA").convert("RGB").resize(size, method)
    low, high = (center_px - corner + np.outer([-0.5, 0.5], wh_px)) * zoom
    # The outline is outside the box, and has two colors to contrast with any background.
    for margin, color, width in ((3, "white", 1), (2, "#E0001B", 2)):
        corners = np.r_[low - margin, high + margin - 1].round().tolist()
        ImageDraw.Draw(crop).rectangle(corners, outline=color, width=width)
    crop.info.clear()  # The page must not carry the image's metadata.
    crop.save(buffer := io.BytesIO(), "JPEG", quality=80, subsampling=0)
    return buffer.getvalue()
