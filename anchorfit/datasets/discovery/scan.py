"""Select the label files that a path stands for: one format, and one split."""

import heapq
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from anchorfit import limits
from anchorfit.datasets.discovery.data_files import (
    Metadata,
    list_metadata_files,
    read_nearby_metadata,
)
from anchorfit.datasets.discovery.directories import Directory
from anchorfit.datasets.discovery.image_lists import is_image_list, read_image_list
from anchorfit.datasets.discovery.pairing import ImageFinder
from anchorfit.datasets.discovery.splits import (
    LABEL_DIRECTORIES,
    parse_split,
    select_split_name,
    select_split_paths,
)
from anchorfit.datasets.formats import SUPPORTED_FORMATS, identify_unsupported_file
from anchorfit.errors import LabelError
from anchorfit.io.files import LFS_POINTER, read_head, read_lines
from anchorfit.labels import DirectoryPair, Issue

_FORMATS = {"txt": "YOLO", "json": "COCO", "xml": "VOC", "ndjson": "NDJSON", "jsonl": "NDJSON"}
_SIGNATURES = {  # A dashboard, a log or a project file may have the same suffix.
    "COCO": r'(?s)"(annotations|images|categories)"\s*:\s*\[\s*\{.*?"(image_)?id"',
    "VOC": r"<annotation[\s>]",
    "NDJSON": r'"type"\s*:\s*"(dataset|image)"',
}
_NO_XML = Issue("unusable", "listed-xml-missing", "listed in ImageSets, but has no XML file")
_ALL_SPLITS = Issue("info", "split", "read validation labels too; --split train applies that list")
_UNKNOWN_FORMAT = Issue("warning", "unknown-format", f"not {SUPPORTED_FORMATS}")
_UNCONVERTED = Issue("info", "format", "not read, as the text files there are not YOLO labels")


@dataclass
class Selection:
    """Label files in one directory. The last two fields come from an image list."""

    directory: Directory
    names: list[str]
    image_directory: Directory | None = None
    issues: Sequence[Issue] = ()


@dataclass
class Part:
    """A path that the user or a data file names, and the files to read for it."""

    path: str
    metadata: Metadata
    split: str | None
    format: str = "YOLO"
    selections: list[Selection] = field(default_factory=list)
    # Where to look for images without labels: among these names or, if there are none, all.
    image_directories: dict[Directory, list[str]] = field(default_factory=dict)
    issues: list[Issue] = field(default_factory=list)
    index_files: list[str] = field(default_factory=list)
    # The others are set by `discover_parts`. For YOLO, the two lists of paths are parallel, with
    # "" for a missing file.
    has_duplicates: bool = False  # An earlier part has some of its files.
    label_paths: list[str] = field(default_factory=list)
    image_paths: list[str] = field(default_factory=list)
    directory_pairs: list[DirectoryPair] = field(default_factory=list)


def scan_path(path: str, metadata: Metadata, split: str | None, finder: ImageFinder) -> Part:
    part = Part(path, metadata, metadata.split, index_files=[path])
    scanner, directory = _Scanner(part, split, finder), path
    if os.path.isfile(path):
        scanner.scan_file(path)
        directory = os.path.dirname(path)
    else:
        for root in (*finder.find_mirrors(path), finder.list_directory(path)):
            if not part.selections:
                scanner.scan_directory(root)
        if metadata.data_file and part.format == "YOLO":  # The trainer takes every image below it.
            part.image_directories = {child: [] for child in finder.walk_tree(path)}
    starts = [*(selection.directory.path for selection in part.selections[:1]), directory]
    files = [*list_metadata_files(start, finder) for start in starts]
    part.index_files += files
    if not metadata.data_file:
        part.metadata = read_nearby_metadata(files)
    return part


@dataclass
class _Scanner:
    part: Part
    split: str | None
    finder: ImageFinder

    def scan_file(self, path: str) -> None:
        if kind := identify_unsupported_file(path):
            raise LabelError(f"{path}: is {kind}.")
        label_format = _FORMATS.get(path.rpartition(".")[2].lower())
        if label_format == "YOLO" and Path(path).absolute().parent.parent.name == "ImageSets":
            self._add_voc_set(self.finder.list_directory(f"{path}/../../../Annotations"), path)
        elif is_image_list(path):
            self._add_image_list(path)
        elif label_format:
            self._add_files(label_format, [path])
        else:
            raise LabelError(f"{path}: is not a label file. Name {SUPPORTED_FORMATS}.")
        if label_format != "NDJSON":
            self._filter_by_split([path], path)  # It refuses a file of another split.

    def scan_directory(self, root: Directory) -> None:
        finder = self.finder
        tree = [
            d for d in finder.walk_tree(root.path) if "ImageSets" not in Path(d.path).parts[-2:]
        ]
        yolo = [directory for directory in tree if directory.has_labels]
        voc = [d for d in tree if _filter_by_signature("VOC", d.list_paths("xml")[:8])]
        coco = _filter_by_signature("COCO", [*d.list_paths("json") for d in tree])
        ndjson = _filter_by_signature("NDJSON", [*d.list_paths("ndjson", "jsonl") for d in tree])
        paired = (
            images.images.keys() & directory.texts
            for directory in yolo
            for images in finder.list_image_directories(directory.path)
        )
        # A format that names its splits comes first, and then those that have image sizes.
        ranking = [
            ("VOC", any(map(self._list_voc_sets, voc))),
            ("YOLO", (coco or voc or ndjson) and any(paired)),
            ("COCO", coco),
            ("VOC", voc),
            ("NDJSON", ndjson),
            ("YOLO", any(len(directory.files_by_suffix["txt"]) > 2 for directory in yolo)),
        ]
        best, *others = dict.fromkeys(name for name, is_present in ranking if is_present) or [
            "YOLO"
        ]
        if others:
            message = f"found {' and '.join([best, *others])} labels; using {best}"
            self.part.issues.append(Issue("info", "format", message))
        self.part.index_files += coco + ndjson
        if best == "COCO":
            coco = [path for path in coco if Path(path).name.startswith("instances")] or coco
            self._add_files(best, self._select_unique(coco, root.path, "COCO files"))
        elif best == "NDJSON":
            self._add_files(best, ndjson)
        elif best == "VOC":
            self._add_voc(voc, root)
        else:
            self._add_yolo(yolo, root)
        if not self.part.selections:
            unread = [*d.list_paths("csv", "json", "xml", "tfrecord", "zip") for d in tree]
            self.part.issues += _UNKNOWN_FORMAT.locate_items(unread)

    def _filter_by_split(self, paths: list[str], root: str) -> list[str]:
        if paths and not self.part.metadata.data_file:  # A data file's entry is one split.
            paths, self.part.split, issues = select_split_paths(paths, root, self.split)
            self.part.issues += issues
        return paths

    def _select_unique(self, paths: list[str], root: str, kind: str) -> list[str]:
        """Files in different directories are parts of a data set; in one, they are alternatives."""
        paths = self._filter_by_split(paths, root)
        [(directory, count)] = Counter(map(os.path.dirname, paths)).most_common(1)
        if count > 1:
            names = ", ".join([path for path in paths if os.path.dirname(path) == directory][:5])
            raise LabelError(
                f"{directory or '.'}: has several {kind}: {names}. Name those to read."
            )
        return paths

    def _add_files(self, label_format: str, paths: list[str]) -> None:
        self.part.format = label_format
        for directory, name in map(os.path.split, paths):
            self.part.selections.append(Selection(self.finder.list_directory(directory), [name]))

    def _add_directories(self, directories: list[Directory], suffix: str, root: Directory) -> None:
        paths = self._filter_by_split([directory.path for directory in directories], root.path)
        for directory in map(self.finder.list_directory, paths):
            self.part.selections.append(Selection(directory, directory.list_names(suffix)))

    def _add_yolo(self, directories: list[Directory], root: Directory) -> None:
        if len(directories) > 1:
            # A converter leaves its input, such as VisDrone's annotations/, beside labels/.
            unconverted = dict.fromkeys(filter(_has_unsupported_texts, directories))
            if len(unconverted) < len(directories):
                self.part.issues += _UNCONVERTED.locate_items([d.path for d in unconverted])
                directories = [d for d in directories if d not in unconverted]
        names = {*Path(directory.path).relative_to(root.path).parts for directory in directories}
        splits = set(map(parse_split, names))
        is_label_root = Path(root.real_path).name.lower() in LABEL_DIRECTORIES and not any(splits)
        owner = self.finder.list_directory(f"{root.path}/..") if is_label_root else root
        texts = owner.join_names(owner.non_label_texts)
        lists = [] if self.part.metadata.data_file else list(filter(is_image_list, texts))
        if lists and splits.isdisjoint(("val", "test")) and (self.split or not is_label_root):
            self._add_image_list(*self._select_unique(lists, owner.path, "image lists"))
        else:
            if is_label_root and len(lists) > 1:
                self.part.issues.append(_ALL_SPLITS)
            self._add_directories(directories, "txt", root)

    def _add_image_list(self, path: str) -> None:
        part = self.part
        for images, stems, issues in read_image_list(path, part.metadata, self.finder):
            if not images:
                part.issues += issues
                continue
            directory = self.finder.find_label_directory(
                images.path, prefer_beside=part.metadata.is_darknet
            )
            names = list(filter(None, map(directory.texts.get, stems)))
            part.selections.append(Selection(directory, names, images, issues))
            if len(names) < len(stems):
                listed = filter(None, map(images.images.get, stems))
                part.image_directories.setdefault(images, []).extend(listed)

    def _list_voc_sets(self, annotations: Directory) -> dict[str, str]:
        """Map split names to ImageSets files. `car_train.txt` lists a class, and is no split."""
        sets = self.finder.list_directory(f"{annotations.path}/../ImageSets/Main")
        suffixes = {stem: stem.rpartition("_")[2] for stem in sets.texts if "_" in stem}
        per_class = {
            stem for stem, end in suffixes.items() if end in sets.texts or parse_split(end)
        }
        return {
            stem: sets.prefix + name for stem, name in sets.texts.items() if stem not in per_class
        }

    def _add_voc(self, directories: list[Directory], root: Directory) -> None:
        self.part.format, without_sets = "VOC", []
        for directory in directories:
            sets = self._list_voc_sets(directory)
            self.part.index_files += sets.values()
            if sets and not self.part.metadata.data_file and (self.split or directory is not root):
                # CVAT writes a single set, with the task's own name for it.
                is_single = len(sets) == 1 and (len(directories) == 1 or not parse_split(min(sets)))
                requested = self.split or (min(sets) if is_single else None)
                self.part.split = select_split_name(sets, requested, directory.path)
                self._add_voc_set(directory, sets[self.part.split])
            else:
                without_sets.append(directory)
                if len(sets) > 1:
                    self.part.issues.append(_ALL_SPLITS)
        self._add_directories(without_sets, "xml", root)

    def _add_voc_set(self, directory: Directory, path: str) -> None:
        stems = sorted({line.strip() for _, line in read_lines(path, limits.LABEL_FILE_BYTES)})
        names = directory.index_by_stem("xml")
        self.part.format = "VOC"
        self.part.selections.append(Selection(directory, list(filter(None, map(names.get, stems)))))
        self.part.issues += _NO_XML.locate_items([stem for stem in stems if stem not in names])


def _filter_by_signature(label_format: str, paths: list[str]) -> list[str]:
    return [path for path in paths if re.search(_SIGNATURES[label_format], read_head(path))]


def _has_unsupported_texts(directory: Directory) -> bool:
    names = heapq.nsmallest(3, directory.files_by_suffix["txt"])
    kinds = (identify_unsupported_file(directory.prefix + name) for name in names)
    return any(kind and kind != LFS_POINTER for kind in kinds)
