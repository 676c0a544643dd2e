"""Text files that list a split's images, one path a line."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from anchorfit import limits
from anchorfit.datasets import images
from anchorfit.datasets.discovery.data_files import (
    Metadata,
    has_foreign_separators,
    is_absolute,
    join_paths,
    list_relocated_paths,
    resolve_path,
)
from anchorfit.datasets.discovery.directories import Directory
from anchorfit.datasets.discovery.pairing import ImageFinder
from anchorfit.errors import LabelError
from anchorfit.io.files import detect_encoding, read_head, read_lines
from anchorfit.labels import Issue

_MISSING = Issue(
    "unusable", "listed-image-missing", "neither the listed image nor its labels exist"
)
_FAULTS = {
    "list-encoding": "has the encoding UTF-16 or UTF-32; save it as UTF-8",
    "list-bom": "starts with a byte order mark, so the trainer cannot open its first image; save "
    "it without one",
    "list-quotes": "has quotes or spaces around its paths; remove them",
    "list-backslash": "has Windows backslashes; replace them by /",
    "list-missing-path": "has absolute paths that do not exist, so the images were found beside "
    "it; correct the paths",
    "list-suffix": "has another suffix than the image files; correct it",
    "list-images-prefix": "has paths that start with images/, which YOLOv5 does not replace by "
    "labels/; write ./images/",
    "list-dot-path": "has ./ paths that do not start from its own directory; write absolute paths",
    "list-relative-dot": "has ./ paths, which Darknet resolves against its working directory, and "
    "they do not exist from the current one; write absolute paths",
    "list-relative-path": "has paths relative to the trainer's working directory, and they do not "
    "exist from the current one; write absolute paths",
}


def is_image_list(path: str) -> bool:
    line = re.search(r"(?m)^\s*([^#\s].*)", read_head(path).strip())
    return bool(line and line[1].strip('" \t\r').rpartition(".")[2].lower() in images.SUFFIXES)


def read_image_list(
    path: str, metadata: Metadata, finder: ImageFinder
) -> Iterator[tuple[Directory | None, list[str], list[Issue]]]:
    """Yield, for each group of like lines, the images' directory, their stems, and the issues."""
    groups, directory = _group_lines(path), os.path.dirname(path)
    bases = directory, os.curdir, join_paths(directory, ".."), *metadata.bases
    written_paths = [join_paths(prefix.lstrip('" \t')) for prefix, _ in groups]
    extremes = min(written_paths, default=""), max(written_paths, default="")
    encoding = detect_encoding(path)
    for written, ((prefix, suffix), lines) in zip(written_paths, groups.items(), strict=True):
        location, find_stems = f"{path}:{min(lines.values())}", partial(_find_stems, finder, lines)
        candidates = list(dict.fromkeys(join_paths(base, written) for base in bases))
        # YOLOv5 resolves a leading ./ against the list's directory.
        is_dotted = prefix.lstrip('" \t').startswith(("./", ".\\"))
        local = candidates[:1] if is_dotted and not metadata.is_darknet else []
        moved = list_relocated_paths(written, extremes, directory)
        found = resolve_path([local, candidates, moved], find_stems, f"{location}: `{written}`")
        stems = find_stems(found) if found else []
        issues = _MISSING.locate_items(
            [f"{prefix}{stem}.{suffix}" for stem in sorted(lines.keys() - stems)]
        )
        if not found:
            yield None, [], issues
            continue
        owner = finder.list_directory(found)
        is_elsewhere = os.path.realpath(written) != owner.real_path
        faults = {
            "list-encoding": encoding not in ("utf-8", "utf-8-sig"),
            "list-bom": encoding == "utf-8-sig" and 1 in lines.values(),
            "list-quotes": re.search(r'^["\s]|["\s]$', prefix + suffix),
            "list-backslash": has_foreign_separators(prefix),
            "list-missing-path": is_absolute(written) and is_elsewhere,
            "list-suffix": owner.image_suffixes
            and suffix.strip('" \t') not in owner.image_suffixes,
            "list-images-prefix": re.match("images/(?!(.*/)?images/)", prefix)
            and not owner.has_labels,
            "list-dot-path": is_dotted and os.path.realpath(candidates[0]) != owner.real_path,
            "list-relative-dot": is_dotted and is_elsewhere,
            "list-relative-path": is_elsewhere and not (is_dotted or is_absolute(written)),
        }
        issues += [
            Issue("quirk", code, f"the image list {_FAULTS[code]}", len(stems), (location,))
            for code in filter(faults.get, faults)
        ]
        yield owner, stems, issues


def _find_stems(finder: ImageFinder, stems: dict[str, int], path: str) -> list[str]:
    """Return the stems that have an image in the directory `path`, or a label file for it."""
    image_files, labels = finder.list_directory(path).images, finder.find_label_directory(path)
    return sorted(stem for stem in stems if stem in image_files or stem in labels.texts)


def _group_lines(path: str) -> dict[tuple[str, str], dict[str, int]]:
    """Map the text before and after a stem to the stems and their line numbers."""
    groups = defaultdict[tuple[str, str], dict[str, int]](dict)
    invalid_count = 0
    for number, line in read_lines(path, limits.LIST_FILE_BYTES):
        body = line.lstrip('" \t')
        start = max(line.rfind("/") + 1, line.rfind("\\") + 1, len(line) - len(body))
        stem, _, suffix = line[start:].rpartition(".")
        if not body.startswith(("#", ";")):
            groups[line[:start], suffix].setdefault(stem, number)
        if not stem and (invalid_count := invalid_count + 1) > limits.INVALID_RECORDS:
            raise LabelError(
                f"{path}: over the limit of {limits.INVALID_RECORDS:,} lines are not file names. "
                "Check that it is a list of images."
            )
    return groups
