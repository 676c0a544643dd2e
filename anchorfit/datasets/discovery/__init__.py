"""Find the files that a source's paths stand for. A file counts once, however it is reached."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from anchorfit.datasets.discovery.data_files import Metadata, read_darknet_data, read_data_yaml
from anchorfit.datasets.discovery.pairing import ImageFinder
from anchorfit.datasets.discovery.scan import Part, Selection, scan_path
from anchorfit.datasets.discovery.splits import infer_split
from anchorfit.datasets.merging import MAX_UNUSABLE_FRACTION
from anchorfit.errors import LabelError
from anchorfit.io.files import create_read_error
from anchorfit.labels import DirectoryPair, Issue, Source

_MISNAMED = "the label file's name nearly matches an image without labels; use the image's stem"

type _PairedImages = defaultdict[str, list[list[str]]]  # lists of names, by real directory path


def discover_parts(source: Source, finder: ImageFinder) -> list[Part]:
    for path in filter(None, (*source.paths, source.images)):
        try:
            path.stat()
        except OSError as error:
            raise create_read_error(path, error) from error
    parts = _remove_duplicates([*_scan_source_path(p, source.split, finder) for p in source.paths])
    paired: _PairedImages = defaultdict(list)
    for part in parts:
        for selection in part.selections:
            if part.format == "YOLO":
                _pair_images(part, selection, finder, paired)
            else:
                part.label_paths += selection.directory.join_names(selection.names)
    for part in parts:
        _add_backgrounds(part, finder, paired)
    return parts


def _scan_source_path(path: Path, split: str | None, finder: ImageFinder) -> list[Part]:
    """Return one part, or one for each entry of the data file that `path` is or contains."""
    files = [str(path)] if path.suffix.lower() in (".yaml", ".yml", ".data") else []
    if path.is_dir():
        files = finder.list_directory(str(path)).data_files
    if not files:
        return [scan_path(str(path), Metadata(), split, finder)]
    data_file = Path(files[0])
    if len(files) > 1 and data_file.stem != "data":
        raise LabelError(f"{path}: has several data sets: {', '.join(files)}. Name one to read.")
    if data_file.suffix.lower() == ".data":
        metadata = read_darknet_data(data_file, split)
    else:
        metadata = read_data_yaml(data_file, split, finder, is_local=path.is_dir())
    return [scan_path(entry, metadata, None, finder) for entry in metadata.entries]


def _remove_duplicates(parts: list[Part]) -> list[Part]:
    """Remove the files that an earlier selection has, and the parts that have no others."""
    selections = [(part, selection) for part in parts for selection in part.selections]
    seen = defaultdict[str, set[str]](set)
    for part, selection in selections if len(selections) > 1 else ():
        key, names = selection.directory.real_path, selection.names
        if part.format in ("COCO", "NDJSON"):  # A symbolic link to such a file is that file.
            key = os.path.realpath(selection.directory.prefix + names[0])
            selection.names = [] if seen[key] else names
        else:
            selection.names = [name for name in names if name not in seen[key]]
        seen[key].update(names)
        part.has_duplicates |= len(selection.names) < len(names)
    return [p for p in parts if not p.has_duplicates or any(s.names for s in p.selections)]


def _pair_images(
    part: Part, selection: Selection, finder: ImageFinder, paired: _PairedImages
) -> None:
    """Append the selection's label files and their images to the part's paths."""
    directory, names, listed = selection.directory, selection.names, selection.image_directory
    nearby = [listed] if listed else finder.list_image_directories(directory.path)
    split, first = infer_split(directory.path), len(part.label_paths)
    stems = [name[:-4] for name in names]
    for owner, indices, images in finder.find_images(
        directory.path, stems, nearby, part.split or split
    ):
        labels = [names[index] for index in indices]
        if owner:
            paired[owner.real_path].append(images)
            part.directory_pairs.append(
                DirectoryPair(
                    directory.path,
                    owner.path,
                    owner.image_suffixes,
                    is_listed=bool(listed or part.metadata.data_file),
                    images=np.arange(len(labels)) + len(part.label_paths),
                )
            )
            # A directory below --images may serve other splits too.
            is_own = not finder.image_root or infer_split(owner.path) == split
            if is_own and not (listed or os.path.isfile(part.path)):
                part.image_directories.setdefault(owner, [])
            part.image_paths += owner.join_names(images)
        else:
            labels = [name for name in labels if name not in directory.non_label_texts]
            part.image_paths += [""] * len(labels)
        part.label_paths += directory.join_names(labels)
    images_of_list = np.arange(first, len(part.label_paths))
    part.issues += [replace(issue, images=images_of_list) for issue in selection.issues]


def _add_backgrounds(part: Part, finder: ImageFinder, paired: _PairedImages) -> None:
    """Append the images that no label file of any part is paired with."""
    misnamed = []
    for directory, candidates in part.image_directories.items():
        name_lists = paired[directory.real_path]
        if len(directory.images) in (0, *map(len, name_lists)):
            continue
        names = sorted(set(candidates or directory.images.values()).difference(*name_lists))
        name_lists.append(names)
        part.label_paths += [""] * len(names)
        part.image_paths += directory.join_names(names)
        labels = finder.find_label_directory(directory.path)
        stems = {name.rpartition(".")[0].lower() for name in names}
        misnamed += [  # p3.xml.txt or P3.txt, for p3.jpg
            labels.prefix + labels.texts[stem]
            for stem in sorted(labels.texts.keys() - directory.images.keys())
            if {stem.lower(), stem.rpartition(".")[0].lower()} & stems
        ]
    is_common = len(misnamed) > MAX_UNUSABLE_FRACTION * len(part.label_paths)
    issue = Issue("error" if is_common else "warning", "misnamed", _MISNAMED)
    part.issues += issue.locate_items(misnamed)
