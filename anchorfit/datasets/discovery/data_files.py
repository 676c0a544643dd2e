"""Files that describe a data set: data.yaml, Darknet's .data file, and lists of class names."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from anchorfit import limits
from anchorfit.datasets.discovery.pairing import ImageFinder
from anchorfit.datasets.discovery.splits import LAYOUT_DIRECTORIES, parse_split, select_split_name
from anchorfit.errors import ConfigError, LabelError
from anchorfit.io.files import detect_encoding, read_text
from anchorfit.labels import ClassNames, Issue, RowKind
lazy from anchorfit.io.yaml_document import Document


@dataclass(frozen=True, eq=False)
class Metadata:
    """What a data set declares about itself. All fields from `data_file` on need a data file."""

    class_names: ClassNames = field(default_factory=dict)
    row_kind: RowKind | None = None
    index_files: Sequence[str] = ()  # files of the data set that hold no boxes
    data_file: Path | None = None
    entries: Sequence[str] = ()  # the directories and lists of the chosen split
    split: str | None = None
    class_count: int | None = None
    bases: Sequence[str] = ()  # the trainer's possible working directories
    issues: Sequence[Issue] = ()
    is_darknet: bool = False


def is_absolute(path: str) -> bool:
    return bool(re.match(r"[/\\]|[A-Za-z]:[/\\]", path))


def has_foreign_separators(path: str) -> bool:
    return os.sep == "/" and "\\" in path


def join_paths(*paths: str) -> str:
    """Join and normalise POSIX or Windows paths."""
    joined = ""
    for path in paths:
        joined = path if is_absolute(path) else posixpath.join(joined, path)
    return posixpath.normpath(re.sub(r"[\\\0]", "/", joined))


def resolve_path(
    candidate_groups: Iterable[Sequence[str]], exists: Callable[[str], object], location: str
) -> str | None:
    """Return the existing path of the first group that has one. Two in a group are an error."""
    for paths in candidate_groups:
        found = {os.path.realpath(p): p for p in paths[::-1] if len(p) < 4096 and exists(p)}
        if len(found) > 1:
            raise LabelError(
                f"{location} may mean {' or '.join(sorted(found))}. "
                "Write an absolute path, or name the labels directly."
            )
        if found:
            return found.popitem()[1]
    return None


def list_relocated_paths(path: str, related_paths: Iterable[str], directory: str) -> list[str]:
    """Return `path` as if the root it has in common with `related_paths` had moved.

    That root has either become `directory`, or been moved into it.
    """
    names = path.split("/")
    root = names[:-1]
    for other in (related.split("/") for related in related_paths):
        while other[0] == names[0] and other[:-1][: len(root)] != root:
            root.pop()
    while root and (parse_split(root[-1]) or root[-1].lower() in LAYOUT_DIRECTORIES):
        root.pop()
    suffixes = (names[start:] for start in (len(root), max(len(root) - 1, 0)))
    return [join_paths(directory, *suffix) for suffix in suffixes if ".." not in suffix]


def read_data_yaml(
    path: Path, split: str | None, finder: ImageFinder, *, is_local: bool
) -> Metadata:
    """With `is_local`, the user named the file's directory, so paths below it take precedence."""
    document, directory = Document.read_file(path), str(path.parent)
    splits = {
        key: value if isinstance(value, list) else [value]
        for key in document.keys
        if (parse_split(key) or key == split) and (value := document.get_value(key))
    }
    key, root = select_split_name(splits, split, path), document.get_value("path") or ""
    if not all(isinstance(entry, str) for entry in (root, *splits[key])):
        document.raise_error(
            key if isinstance(root, str) else "path", "must be a path or a list of paths"
        )
    # YOLOv5 and YOLOv7 start from their checkout, where such files are in data/.
    directory_name, location = path.absolute().parent.name, document.format_location(key)
    bases = directory, os.curdir, join_paths(directory, ".." if directory_name == "data" else "")
    roots = [join_paths(base, root) for base in bases]
    all_paths = [join_paths(root, str(entry)) for entries in splits.values() for entry in entries]
    extremes = min(all_paths), max(all_paths)  # Their common prefix is that of all paths.

    def has_data(path: str) -> bool:
        return os.path.exists(path) or bool(finder.find_mirrors(path))

    def list_candidates(entry: str) -> list[list[str]]:
        # Roboflow writes ../train/images for train/images, and YOLOv5 allows for that.
        return [[join_paths(r, e) for r in roots] for e in (entry, entry.removeprefix("../"))]

    entries, issues = [], list[Issue]()
    for entry in splits[key]:
        groups, written = list_candidates(entry), join_paths(root, entry)
        local_groups = [group[:1] for group in groups if is_local]
        if found := resolve_path(local_groups + groups, has_data, location):
            base = bases[[*groups[0], *groups[1]].index(found) % len(bases)]
            issues += _check_yaml_entry(location, base, root, entry, found)
        else:
            moved = [] if any(map(os.path.isdir, roots)) else [join_paths(directory, entry)]
            # A relative path could denote any data set, unless it names this directory.
            if is_absolute(entry) or directory_name in entry.split("/"):
                moved += list_relocated_paths(written, extremes, directory)
            if not (found := resolve_path([moved], has_data, location)):
                document.raise_error(key, f"names {written}, which does not exist. Fix the path")
            issues.append(_describe_moved_path("yaml-path", location, written, found))
        # YOLOv5 resolves a symbolic link to the images before it derives the label path, and
        # YOLOv7 does not. Labels at both ends are ambiguous.
        targets = map(finder.find_label_directory, (found, os.path.realpath(found)))
        resolve_path([[target.path for target in targets if target.has_labels]], bool, location)
        entries.append(found)
    names, row_kind = _read_yaml_classes(document)
    count = _parse_class_count(document.get_value("nc"))
    if count != len(names):
        message = f"the file {path} needs the line `nc: {len(names)}`, the number of `names`"
        issues.append(Issue("quirk", "yaml-nc", message))
    problems = [
        f"has no `{name}:`; add it" for name in ("val", "names") if not document.get_value(name)
    ]
    problems += [
        f"has a `val` path, {entry}, that does not exist; fix that line"
        for entry in map(str, splits.get("val", ()))
        if not any(has_data(path) for group in list_candidates(entry) for path in group)
        and not any(issue.kind == "warning" for issue in issues)  # The data set has not moved.
    ]
    if problems:
        issues.append(Issue("quirk", "yaml-key", f"the file {path} {'. It '.join(problems[:2])}"))
    return Metadata(
        names,
        row_kind,
        index_files=[str(path), *(join_paths(base, p) for base in bases for p in all_paths)],
        data_file=path,
        entries=entries,
        split=parse_split(key) or key,
        class_count=len(names) or count,
        bases=(*bases, *roots),
        issues=list({issue.code: issue for issue in reversed(issues)}.values()),
    )


def _check_yaml_entry(
    location: str, base: str, root: str, entry: str, found: str
) -> Iterator[Issue]:
    """Yield the reasons for which YOLOv5 or YOLOv7 would not resolve `entry` to `found`."""
    fix = f"write {os.path.abspath(found)}"
    if has_foreign_separators(root + entry):
        yield Issue("quirk", "yaml-path", f"the path at {location} has Windows backslashes; {fix}")
    if is_absolute(entry):
        return
    if not (is_absolute(root) or os.path.isfile(join_paths(base, "train.py"))):
        message = (
            f"the path at {location} is relative, and YOLOv5 resolves it against its own "
            f"repository; set the line `path: {os.path.abspath(join_paths(base, root))}`"
        )
        yield Issue("quirk", "yaml-relative-root", message)
    if os.path.realpath(join_paths(entry)) != os.path.realpath(found):
        if join_paths(root) == os.curdir:
            message = f"the path at {location} is relative to YOLOv7's working directory; {fix}"
            yield Issue("quirk", "yaml-relative-path", message)
        else:
            message = f"the path at {location} relies on `path:`, which YOLOv7 ignores; {fix}"
            yield Issue("quirk", "yaml-root", message)


def _describe_moved_path(code: str, location: str, written: str, found: str) -> Issue:
    """A relative path may exist from the trainer's working directory; an absolute one cannot."""
    message = (
        f"the path {written} at {location} does not exist, so {found} was read; "
        f"write {os.path.abspath(found)}"
    )
    return Issue("warning", code if is_absolute(written) else "moved", message)


def _read_yaml_classes(document: Document) -> tuple[ClassNames, RowKind | None]:
    names = document.get_value("names")
    if isinstance(names, dict):
        items = [(int(key), name) for key, name in names.items() if re.fullmatch("[0-9]{1,9}", key)]
    else:
        items = list(enumerate(names if isinstance(names, list) else ()))
    return {key: str(name) for key, name in items}, "pose" if document.get_value(
        "kpt_shape"
    ) else None


def _parse_class_count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch("[0-9]{1,9}", str(value)) else None


def read_darknet_data(path: Path, split: str | None) -> Metadata:
    text, directory = read_text(path, limits.CONFIG_FILE_BYTES), str(path.parent)
    # Of a repeated key, Darknet takes the first.
    values = dict(re.findall(r"(?m)^[ \t]*(\w+)[ \t]*=[ \t]*(\S(?:.*\S)?)", text)[::-1])
    key = select_split_name(filter(parse_split, values), split, path)
    bases = os.curdir, join_paths(directory, ".."), directory  # Darknet is usually run above data/.

    def find_file(key: str) -> str | None:
        # Darknet deletes all whitespace, inside paths too.
        spellings = "".join(values[key].split()), values[key].strip('"')
        groups = [[join_paths(base, spelling) for base in bases] for spelling in spellings]
        moved = join_paths(directory, posixpath.basename(groups[1][0]))
        return resolve_path([*groups, [moved]], os.path.isfile, f"{path}: `{key}`")

    list_path, value, location = find_file(key), values[key], f"{path}: `{key}`"
    if not list_path:
        raise LabelError(f"{location} names {value}, which does not exist. Fix the path.")
    issues, encoding = [], detect_encoding(path)
    as_darknet = [os.path.abspath(os.path.join(base, "".join(value.split()))) for base in bases]
    if encoding != "utf-8" and (encoding != "utf-8-sig" or text.startswith(key)):
        message = f"the encoding of {path} is {encoding}; save it as UTF-8 with no byte order mark"
        issues.append(Issue("quirk", "data-syntax", message))
    elif os.path.abspath(list_path) in as_darknet:
        if not os.path.isfile(as_darknet[0]):
            message = f"the path at {location} is relative to Darknet's working directory; write "
            issues.append(
                Issue("quirk", "data-relative-path", message + os.path.abspath(list_path))
            )
    elif re.search(r'[\s"]', value) or has_foreign_separators(value):
        message = (
            f"the path at {location} has a space, a quote or a backslash. Darknet deletes spaces, "
            "and takes the others literally; write a path without them"
        )
        issues.append(Issue("quirk", "data-syntax", message))
    else:
        issues.append(_describe_moved_path("data-path", location, value, list_path))
    names_path = find_file("names") if "names" in values else None
    named_files = (join_paths(base, value) for base in bases for value in values.values())
    return Metadata(
        _read_class_names(names_path) if names_path else {},
        index_files=[str(path), names_path or "", *named_files],
        data_file=path,
        entries=[list_path],
        split=parse_split(key),
        class_count=_parse_class_count(values.get("classes")),
        bases=bases,
        issues=issues,
        is_darknet=True,
    )


def _read_class_names(path: str) -> ClassNames:
    lines = read_text(Path(path), limits.CONFIG_FILE_BYTES).strip().splitlines()
    return dict(enumerate(map(str.strip, lines)))


def list_metadata_files(start: str, finder: ImageFinder) -> Iterator[str]:
    """Yield the files that may name classes, from `start` up to its data set's root."""
    # One letter for each of the last three components: s for a split, l for `labels` or `images`.
    kinds = "".join(
        "s" if parse_split(name) else "l" if name.lower() in LAYOUT_DIRECTORIES else "-"
        for name in Path(os.path.abspath(start)).parts[:-4:-1]
    )
    depth = match.end() if (match := re.match("[-s]*ls?|s", kinds)) else 0
    for level in range(depth + 1):
        if os.access(path := os.path.normpath(Path(start, *[".."] * level)), os.R_OK):
            directory = finder.list_directory(path)
            yield from directory.data_files
            yield from directory.join_names(directory.non_label_texts)
            yield from directory.list_paths("names", "labels")


def read_nearby_metadata(paths: Iterable[str]) -> Metadata:
    """Read class names and the row kind from the first of `paths` that declares them."""
    for path in paths:
        if path.lower().endswith((".yaml", ".yml")):
            with suppress(ConfigError):  # The user did not name this file, so it may be invalid.
                return Metadata(*_read_yaml_classes(Document.read_file(Path(path))))
        if Path(path).name == "classes.txt" or path.endswith((".names", ".labels")):
            return Metadata(_read_class_names(path))
    return Metadata()
