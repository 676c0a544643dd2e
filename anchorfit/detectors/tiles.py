"""Cut large images into overlapping tiles, each with the boxes that are visible in it."""

from dataclasses import dataclass

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Floats, Ints
from anchorfit.detectors.box_ops import expand_ranges
from anchorfit.errors import LabelError, OptionError
from anchorfit.labels import Labels

# A tile labels a box if it shows at least this fraction of what the box's best tile shows.
# Without that, an object in the overlap of two tiles would train as background in one of them.
_MIN_VISIBLE_FRACTION = 0.3


@dataclass(frozen=True)
class Tiles:
    """T tiles, and P clipped boxes on them."""

    image_index: Ints  # (T,) ascending
    origin_px: Floats  # (T, 2) the top left corner, in the image
    wh_px: Floats  # (T, 2)
    tile_index: Ints  # (P,) ascending
    label_index: Ints  # (P,) into the labels
    cxcywh_px: Floats  # (P, 4) in the tile
    cut_count: int  # labelled boxes that no tile contains entirely


def compute_tiles(labels: Labels, *, side_px: int, overlap: float) -> Tiles:
    """The last tile of each row and column ends at the image's edge."""
    image_wh = labels.image_wh_px.T
    tile_wh, step = np.minimum(image_wh, side_px), max(round(side_px * (1 - overlap)), 1)
    last_origin = image_wh - tile_wh
    last_tile = np.ceil(last_origin / step).astype(np.int64)
    center, half = labels.cxcywh_px.T[:2], labels.cxcywh_px.T[2:] / 2
    box_image_wh, box_last_tile = image_wh[:, labels.image], last_tile[:, labels.image]
    low, high = (np.clip(edge, 0, box_image_wh) for edge in (center - half, center + half))
    first = np.clip((low - side_px) // step + 1, 0, box_last_tile).astype(np.int64)
    last = np.where(high > last_origin[:, labels.image], box_last_tile, high // step).astype(int)
    tile_counts = (last_tile + 1).prod(axis=0)
    if max(tile_counts.sum(), (last - first + 1).prod(axis=0).sum()) > limits.TILES:
        raise OptionError(
            f"--tile {side_px} with --overlap {overlap:g} gives more than the limit of "
            f"{limits.TILES:,} tiles, or boxes on tiles. Use a larger tile or a smaller overlap."
        )
    image_index, cell = expand_ranges(0 * last_tile, last_tile)
    origin = np.minimum(cell * step, last_origin[:, image_index])

    box, (column, row) = expand_ranges(first, last)
    image = labels.image[box]
    tile = (np.cumsum(tile_counts) - tile_counts)[image] + row * (last_tile[0, image] + 1) + column
    clipped_low, clipped_high = (
        np.clip(edge[:, box] - origin[:, tile], 0, tile_wh[:, image]) for edge in (low, high)
    )
    area, best_area = (clipped_high - clipped_low).prod(axis=0), np.zeros(len(labels))
    np.maximum.at(best_area, box, area)
    kept = np.flatnonzero((area >= _MIN_VISIBLE_FRACTION * best_area[box]) & (area > 0))
    if not len(kept):
        raise LabelError("Every box lies outside its image, so no tile has one. Check the sizes.")
    kept = kept[np.argsort(tile[kept], kind="stable")]
    cxcywh = np.concatenate([(clipped_low + clipped_high) / 2, clipped_high - clipped_low])
    cut_count = int(np.count_nonzero(best_area < (high - low).prod(axis=0) * (1 - 1e-9)))
    wh_px = tile_wh[:, image_index].T
    return Tiles(image_index, origin.T, wh_px, tile[kept], box[kept], cxcywh[:, kept].T, cut_count)
