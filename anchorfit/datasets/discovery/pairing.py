"""Find the image of a label file or annotation, and the label files of a directory of images."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np

from anchorfit.arrays import Floats, Size
from anchorfit.datasets.discovery.directories import Directory, DirectoryCache
from anchorfit.datasets.discovery.splits import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    infer_split,
    parse_split,
    strip_layout_names,
)
from anchorfit.datasets.images import read_image_sizes
from anchorfit.datasets.validation import is_valid_size
from anchorfit.errors import LabelError


class ImageFinder(DirectoryCache):
    """Finds images by stem: below `image_root` (--images), and then near the labels."""

    def __init__(self, image_root: Path | None) -> None:
        super().__init__()
        self.image_root = image_root
        self._by_path_suffix = defaultdict(list)
        for directory in self.walk_tree(str(image_root)) if image_root else ():
            names = strip_layout_names(directory.path)
            for start in range(len(names) + 1 if directory.image_suffixes else 0):
                self._by_path_suffix[names[start:]].append(directory)

    def find_mirrors(
        self,
        path: str,
        old: Sequence[str] = IMAGE_DIRECTORIES,
        new: Sequence[str] = LABEL_DIRECTORIES,
    ) -> list[Directory]:
        """Return the directories at `path` with its last `old` name replaced by a `new` one."""
        pattern = rf"(?ais)(.*[\\/]|)(?:{'|'.join(old)})([\\/].*|)"
        for spell_path in (os.path.normpath, os.path.abspath, os.path.realpath):
            if match := re.fullmatch(pattern, spell_path(path)):
                parent = self.list_directory(match[1])
                siblings = {name.lower(): parent.prefix + name for name in parent.subdirectories}
                paths = (siblings[name] + match[2] for name in new if name in siblings)
                if mirrors := list(map(self.list_directory, filter(os.path.isdir, paths))):
                    return mirrors
        return []

    def find_label_directory(self, path: str, *, prefer_beside: bool = False) -> Directory:
        """Return the directory with the labels of the images in `path`: its mirror, or itself."""
        own, mirrors = self.list_directory(path), self.find_mirrors(path)
        candidates = [own, *mirrors] if prefer_beside else mirrors
        return next((directory for directory in candidates if directory.has_labels), own)

    def list_image_directories(self, path: str) -> list[Directory]:
        mirrors = self.find_mirrors(path, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
        return [*mirrors, self.list_directory(path)]

    def find_images(
        self, path: str, stems: list[str], nearby: list[Directory], split: str | None
    ) -> Iterator[tuple[Directory | None, Sequence[int], list[str]]]:
        """Yield each image directory, the indices of its stems, and their image names.

        `path` is the labels' directory. The stems without an image come with None.
        """
        pending: Sequence[int] = range(len(stems))
        for directory in (*self._search_image_root(path, stems, split), *nearby):
            if stems and directory.image_suffixes:
                names = list(map(directory.images.get, stems, repeat("")))
                if all(names):
                    yield directory, pending, names
                    return
                if found := [index for index, name in zip(pending, names, strict=True) if name]:
                    yield directory, found, list(filter(None, names))
                pending = [index for index, name in zip(pending, names, strict=True) if not name]
                stems = [stem for stem, name in zip(stems, names, strict=True) if not name]
        yield None, pending, [""] * len(pending)

    def _search_image_root(self, path: str, stems: list[str], split: str | None) -> list[Directory]:
        """Return the directories with the longest path suffix in common with `path`."""
        if not self.image_root:
            return []
        names, stem_set, owners = strip_layout_names(path), set(stems), dict[str, Directory]()
        for start in range(len(names) + 1):
            for directory in self._by_path_suffix.get(names[start:], ()):
                relative_path = Path(os.path.relpath(directory.path, self.image_root))
                splits = set(map(parse_split, relative_path.parts))
                if split and split not in splits and splits & {"train", "val", "test"}:
                    continue
                present = directory.images.keys() & stem_set
                if stem := min(filter(owners.__contains__, present), default=None):
                    raise LabelError(
                        f"{path}: the image {stem} is in both {owners[stem].path} and "
                        f"{directory.path}. Point --images at the images of these labels."
                    )
                owners |= dict.fromkeys(present, directory)
            if owners:
                break
        return list(dict.fromkeys(owners.values()))

    def locate_named_images(self, directory: str, names: list[str], split: str | None) -> list[str]:
        """Return the actual or expected paths of images named by annotations in `directory`."""
        parent = os.path.normpath(os.path.join(directory, os.pardir))
        bases = [
            directory,
            os.path.join(directory, "images"),
            os.path.join(parent, "images"),
            parent,
        ]
        # COCO itself has annotations/ beside one image directory for each split.
        if os.path.basename(os.path.abspath(directory)) == "annotations":
            for base in map(self.list_directory, bases[2:]):
                children = base.join_names(sorted(base.subdirectories))
                bases += [p for p in children if infer_split(p) in (split or "train", None)]
        default_prefix = os.path.join(self.image_root or directory, "")
        paths = [name and default_prefix + name for name in names]
        groups = defaultdict[str, dict[int, str]](dict)  # The key is the directory in the name.
        for index, name in enumerate(names):
            subpath, _, name = name.replace("\\", "/").replace("\0", "").rpartition("/")
            groups[subpath][index] = name.rpartition(".")[0] or name
        for subpath, stems in groups.items():
            first, *others = (os.path.join(base, subpath) for base in bases)
            nearby = [*self.list_image_directories(first), *map(self.list_directory, others)]
            indices = list(stems)
            for owner, found, files in self.find_images(first, [*stems.values()], nearby, split):
                for index, name in zip(found, files, strict=True):
                    if owner:
                        paths[indices[index]] = owner.prefix + name
        return paths


def fill_image_sizes(image_wh_px: Floats, paths: Sequence[str], default: Size | None) -> Floats:
    """Replace invalid sizes by those in the images' headers, or else by `default`."""
    missing = np.flatnonzero(~is_valid_size(image_wh_px)).tolist()
    existing = [paths[index] if os.path.isfile(paths[index]) else "" for index in missing]
    filled = image_wh_px.copy()
    filled[missing] = read_image_sizes(existing, default)[0]
    return filled
