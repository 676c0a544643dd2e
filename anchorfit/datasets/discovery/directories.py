"""Directory listings, each read once."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from anchorfit import limits
from anchorfit.arrays import Names
from anchorfit.datasets import images
from anchorfit.errors import LabelError
from anchorfit.io.files import create_read_error, read_head

_MAX_VISITS = 16  # to one directory, through symbolic links
_MAX_INSPECTED = 100  # entries with one label or image suffix
_DATA_SUFFIXES = {"txt", "xml", "npy", *images.SUFFIXES}
# It is matched against names joined by slashes. The lookahead rejects most names quickly.
_NON_LABEL_NAME = re.compile(
    r"(?ai)/(?=[a-z_]+[-.2]|readme)"
    r"((?:(?:predefined_)?classes|labels|licen[cs]e|requirements|readme[^/]*"
    r"|(?:[a-z]+_)?(?:train|val|test)[a-z]*(?:-dev|20\d\d|_list)*)\.txt)(?=/)"
)
_LABEL_CONTENT = r"\A[\s\0]*\Z|\d([ \t\xa0,;\"]+[-+.\de]+){3}|git-lfs"
_YOLO_ROW = r"\s*([-+.\de]+[ \t,;]+){4,}[-+.\de]+[ \t]*([\r\n]|$)"
# Under `train`, a training config has a mapping, where a data.yaml has paths.
_DATA_YAML_KEY = r"(?m)^\W?(train|val|names|nc)\W? *:(?!\s+[a-z_]+:\s)"


class Directory:
    """A directory's entries, without hidden files and __MACOSX. A missing one is empty."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.prefix = "" if path == os.curdir else os.path.join(path, "")
        self.subdirectories: list[str] = []
        self.files_by_suffix: dict[str, list[str]] = {}  # The keys are in lower case.
        self.image_suffixes: list[str] = []  # in their own letter case
        for spelling, names in sorted(_group_by_suffix(path).items(), reverse=True):
            suffix = spelling.lower()
            # A stat call costs as much as reading a label file, so numerous entries are assumed to
            # be files. One that is not is reported as unreadable.
            if len(names) <= _MAX_INSPECTED or suffix not in _DATA_SUFFIXES:
                subdirectories = {name for name in names if os.path.isdir(self.prefix + name)}
                self.subdirectories += subdirectories - {"__MACOSX"}
                names = [name for name in names if name not in subdirectories]
            self.files_by_suffix.setdefault(suffix, []).extend(names)
            if names and suffix in images.SUFFIXES:
                self.image_suffixes.append(spelling)

    def list_names(self, suffix: str) -> list[str]:
        return sorted(self.files_by_suffix.get(suffix, ()))

    def join_names(self, names: Iterable[str]) -> list[str]:
        return [self.prefix + name for name in names]

    def list_paths(self, *suffixes: str) -> list[str]:
        return [*self.join_names(self.list_names(suffix)) for suffix in suffixes]

    def index_by_stem(self, *suffixes: str) -> dict[str, str]:
        """Map stems to names. Of files with one stem, the one with the last suffix is kept."""
        groups = ((self.files_by_suffix.get(suffix, ()), -len(suffix) - 1) for suffix in suffixes)
        return {name[:end]: name for names, end in groups for name in names}

    @cached_property
    def real_path(self) -> str:
        return os.path.realpath(self.path)

    @cached_property
    def texts(self) -> dict[str, str]:
        return self.index_by_stem("txt")

    @cached_property
    def images(self) -> dict[str, str]:
        return self.index_by_stem(*sorted(set(map(str.lower, self.image_suffixes)), reverse=True))

    @cached_property
    def non_label_texts(self) -> list[str]:
        """The names of class lists, READMEs, split lists and the like."""
        names = _NON_LABEL_NAME.findall(f"/{'/'.join(self.files_by_suffix.get('txt', ()))}/")
        return [
            name
            for name in sorted(names)
            if name[:-4] not in self.images
            and not re.match(_YOLO_ROW, read_head(self.prefix + name, 4096))
        ]

    @cached_property
    def has_labels(self) -> bool:
        names = self.files_by_suffix.get("txt", ())
        return len(names) > _MAX_INSPECTED or any(
            re.search(_LABEL_CONTENT, read_head(self.prefix + name))
            for name in names
            if name not in self.non_label_texts
        )

    @cached_property
    def data_files(self) -> list[str]:
        """The YAML files that describe a data set, `data.yaml` first; else the .data files."""
        found = []
        for path in sorted(self.list_paths("yaml", "yml"), key=lambda p: Path(p).stem != "data"):
            keys = re.findall(_DATA_YAML_KEY, read_head(path))
            if "train" in keys and (len(keys) > 1 or Path(path).stem == "data"):
                found.append(path)
        darknet_files = self.list_paths("data")
        return found or [p for p in darknet_files if re.search(r"(?m)^ *train *=", read_head(p))]


class DirectoryCache:
    def __init__(self) -> None:
        self._directories: dict[str, Directory] = {}

    def list_directory(self, path: str) -> Directory:
        key = os.path.abspath(path)
        if key not in self._directories:
            self._directories[key] = Directory(os.path.normpath(path))
        return self._directories[key]

    def walk_tree(self, root: str) -> Iterator[Directory]:
        """Yield `root` and all directories below it in name order, following symbolic links."""
        visits: Counter[str] = Counter()
        pending: list[tuple[str, Names]] = [(root, ())]
        while pending:
            path, ancestors = pending.pop()
            directory = self.list_directory(path)
            real_path = directory.real_path
            visits[real_path] += 1
            if real_path in ancestors or visits[real_path] > _MAX_VISITS:
                raise LabelError(f"{path}: a symbolic link loops back to {real_path}. Remove it.")
            if len(ancestors) > limits.NESTING:
                raise LabelError(f"{root}: directories nest past the limit of {limits.NESTING}.")
            yield directory
            children = sorted(directory.subdirectories, reverse=True)
            pending += [(directory.prefix + name, (*ancestors, real_path)) for name in children]


def _group_by_suffix(path: str) -> dict[str, list[str]]:
    try:
        names = os.listdir(path)
    except FileNotFoundError, NotADirectoryError:
        return {}
    except OSError as error:
        raise create_read_error(path, error) from error
    # Most large directories have one suffix, which two scans of a string can establish.
    joined, suffix = f"/{'/'.join(names)}/", os.path.splitext("".join(names[:1]))[1]
    if suffix and joined.count(f"{suffix}/") == len(names) and "/." not in joined:
        return {suffix[1:]: names}
    groups = defaultdict(list)
    for name in names:
        if name[0] != ".":
            groups[name.rpartition(".")[2] if "." in name else ""].append(name)
    return groups
