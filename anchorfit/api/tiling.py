"""Write the tiled data set that `--tile` scores, as YOLO labels with a data.yaml."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from anchorfit.api.inputs import Options, PathLike, SizeLike, load_config, load_labels
from anchorfit.arrays import Floats, Integers
from anchorfit.configs.config import build_detector
from anchorfit.detectors.tiles import Tiles, compute_tiles
from anchorfit.errors import AnchorfitError, LabelError, OptionError, SplitError
from anchorfit.findings import format_count, format_percent
from anchorfit.io import parallel
from anchorfit.labels import Labels, RowKind
from anchorfit.report.unmatched import open_labelled_image

_IMAGES_PER_TASK, _JPEG_QUALITY = 8, 95


@dataclass(frozen=True)
class TiledSplit:
    name: str
    image_count: int
    tile_count: int
    box_count: int  # on the tiles: a box in an overlap is on several
    cut_count: int  # labelled boxes that no tile contains entirely
    labelled_count: int

    def __str__(self) -> str:
        return (
            f"{self.name}: {format_count(self.image_count, 'image')} became "
            f"{format_count(self.tile_count, 'tile')} with "
            f"{format_count(self.box_count, 'box', 'boxes')}. "
            f"Tiles cut {self.cut_count:,} of the {self.labelled_count:,} labelled boxes "
            f"({format_percent(self.cut_count / self.labelled_count)})."
        )


def write_tiles(
    labels: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tile: int,
    overlap: float | None = None,
    split: str | None = None,
    images: PathLike | None = None,
    source_size: SizeLike | None = None,
    rows: RowKind | None = None,
    difficult: bool = False,
    skip_bad: bool = False,
) -> list[TiledSplit]:
    """Write the training split and, if there is one, the validation split, into a new directory."""
    options = Options.from_arguments(locals())
    directory, config = Path(os.path.realpath(output)), load_config(options)
    resize = build_detector(config).resize
    if not resize.tile_px:
        raise OptionError("tile must be a side in source pixels, such as 640.")
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OptionError(
            f"{output}: exists and is not empty, and no file is overwritten. Name a new directory."
        )
    splits = {"train": load_labels(config, options)[0]}
    try:
        val = load_labels(config, replace(options, split="val"))[0]
        splits |= {"val": val} if val.read_from != splits["train"].read_from else {}
    except SplitError:
        pass
    class_ids, names = _number_classes(list(splits.values()))
    index = {"path": str(directory), "train": "images/train", "val": f"images/{[*splits][-1]}"}
    # A directory that is renamed into place is either complete or absent.
    staging = directory.with_name(f".anchorfit-{os.urandom(6).hex()}")
    try:
        results = [
            _write_split(
                staging,
                name,
                split_labels,
                compute_tiles(split_labels, side_px=resize.tile_px, overlap=resize.tile_overlap),
                class_ids,
            )
            for name, split_labels in splits.items()
        ]
        text = yaml.safe_dump(index | {"nc": len(names), "names": names}, sort_keys=False)
        (staging / "data.yaml").write_text(text)
        staging.rename(directory)
    except OSError as error:
        raise AnchorfitError(
            f"{output}: cannot be written: {error.strerror}. Nothing was kept."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return results


def _number_classes(splits: list[Labels]) -> tuple[dict[str, int], list[str]]:
    """Each class name's number, and the name of each number. YOLO's own numbers are kept."""
    ids = {
        name: n
        for s in splits
        for name, n in zip(s.class_names, s.class_numbers, strict=False)
        if n >= 0
    }
    for name in (name for split in splits for name in split.class_names):
        ids.setdefault(name, max(ids.values(), default=-1) + 1)
    names = {number: name for name, number in ids.items()}
    return ids, [names.get(number, str(number)) for number in range(max(names) + 1)]


def _write_split(
    root: Path, name: str, labels: Labels, tiles: Tiles, class_ids: dict[str, int]
) -> TiledSplit:
    for kind in ("images", "labels"):
        (root / kind / name).mkdir(parents=True)
    image_count, paths = len(labels.files), list(labels.image_files)
    first_tile = np.searchsorted(tiles.image_index, np.arange(image_count + 1)).tolist()
    first_box = np.searchsorted(tiles.tile_index, np.arange(len(tiles.wh_px) + 1)).tolist()
    class_id = np.take(
        [class_ids[n] for n in labels.class_names], labels.class_index[tiles.label_index]
    )
    rows = np.column_stack([class_id, tiles.cxcywh_px / np.tile(tiles.wh_px[tiles.tile_index], 2)])
    crops = np.hstack([tiles.origin_px, tiles.origin_px + tiles.wh_px]).round().astype(int)

    def write_images(indices: Integers) -> None:
        for index in indices:
            image, is_lossy = _open_image(
                paths[index] if paths else "", labels.image_wh_px[index], labels.files[index]
            )
            for tile in range(first_tile[index], first_tile[index + 1]):
                left, top, right, bottom = crops[tile].tolist()
                # The index keeps images with the same name in different directories apart.
                stem = f"{name}/{index}_{Path(paths[index]).stem[:100]}_{left}_{top}"
                suffix = "jpg" if is_lossy else "png"
                image.crop((left, top, right, bottom)).save(
                    root / f"images/{stem}.{suffix}", quality=_JPEG_QUALITY, compress_level=1
                )
                tile_rows = rows[first_box[tile] : first_box[tile + 1]].tolist()
                text = "".join(
                    "{:.0f} {:.7f} {:.7f} {:.7f} {:.7f}\n".format(*row) for row in tile_rows
                )
                (root / f"labels/{stem}.txt").write_text(text)

    parallel.map_tasks(
        write_images, list(batched(range(image_count), _IMAGES_PER_TASK, strict=False)), "Tiling"
    )
    return TiledSplit(name, image_count, len(crops), len(rows), tiles.cut_count, len(labels))


def _open_image(path: str, labelled_wh_px: Floats, label_file: str) -> tuple[Image.Image, bool]:
    """Decode an image in the orientation that it was labelled in, and tell whether it is a JPEG."""
    try:
        image = open_labelled_image(path, labelled_wh_px)
    except Exception as error:  # Pillow's decoders raise many types.
        raise LabelError(
            f"{path or label_file}: the image cannot be decoded ({error}). "
            "Fix it, or give --images DIR."
        ) from error
    if image.size != tuple(labelled_wh_px):
        raise LabelError(
            "{}: is {}x{} px, but its labels are for {:g}x{:g}. Fix the labels' size.".format(
                path, *image.size, *labelled_wh_px
            )
        )
    is_jpeg = image.format in ("JPEG", "MPO")
    is_supported = image.mode in (("L", "RGB") if is_jpeg else ("L", "RGB", "RGBA", "P", "I;16"))
    return image if is_supported else image.convert("RGB"), is_jpeg
