"""Identify a data set's splits by name, so that validation boxes never enter a fit."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from anchorfit.arrays import Names
from anchorfit.errors import LabelError, SplitError
from anchorfit.labels import Issue

LABEL_DIRECTORIES = ("labels", "label", "annotations")
IMAGE_DIRECTORIES = ("images", "jpegimages", "image", "imgs", "img")
LAYOUT_DIRECTORIES = LABEL_DIRECTORIES + IMAGE_DIRECTORIES
_TRAINING = ("train", "trainval")
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<trainval>trainval)|(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<val>(?:mini)?val(?:id(?:ation)?)?))(?:[-_ ]?(?:dev|challenge|set|data|\d))*(?![a-z])",
    re.IGNORECASE,
)


def parse_split(name: str) -> str | None:
    """Return `val` for `valid`, `train` for `train2017`, None for `test_tube`, and so on."""
    return match.lastgroup if (match := _SPLIT.fullmatch(name)) else None


def strip_layout_names(path: str) -> Names:
    """Return a path's components without `images`, `labels` and the like."""
    names = Path(os.path.abspath(path)).parts
    return tuple(parse_split(n) or n for n in names if n.lower() not in LAYOUT_DIRECTORIES)


def infer_split(path: str) -> str | None:
    """Return the split in a directory's name, or in the name of a file or of its directory."""
    if os.path.isfile(path):
        match = _SPLIT.search(Path(path).stem)
        return match.lastgroup if match else infer_split(os.path.dirname(path))
    return parse_split(strip_layout_names(path)[-1])


def select_split_name(names: Iterable[str], split: str | None, location: object) -> str:
    """Return the name that denotes `split`, or the training split if that is None."""
    names = list(names)
    for requested in [split] if split else _TRAINING:
        for name in sorted(names, key=lambda name: name != requested):
            if (parse_split(name) or name) == (parse_split(requested) or requested):
                return name
    known = f"It has {', '.join(sorted(names))}; choose with --split" if names else "It names none"
    raise SplitError(f"{location}: has no `{split or 'train'}` split. {known}.")


def select_split_paths(
    paths: Sequence[str], root: str, split: str | None
) -> tuple[list[str], str | None, list[Issue]]:
    """Select the paths of a split by their names below `root`. Also return the split's name."""
    components = {path: Path(os.path.relpath(path, root)).parts for path in paths}
    hints = {
        n: match for names in components.values() for n in names if (match := _SPLIT.search(n))
    }
    # `x-train` is a split beside `x-val`, or if requested. Otherwise it may be a class name.
    variants = {(_SPLIT.sub("", name), match.lastgroup) for name, match in hints.items()}
    sibling_counts = Counter(remainder for remainder, _ in variants)
    splits = {
        name: match.lastgroup
        for name, match in hints.items()
        if parse_split(Path(name).stem) or sibling_counts[_SPLIT.sub("", name)] > 1
    }
    if split and (requested := parse_split(split) or split) not in splits.values():
        splits |= {name: requested for name, match in hints.items() if match.lastgroup == requested}
    groups = defaultdict(list)
    for path, names in components.items():
        is_named = split in (*names, Path(path).stem) and not parse_split(split or "")
        groups[split if is_named else next(filter(None, map(splits.get, names)), None)].append(path)
    unassigned, chosen = groups.pop(None, []), None
    present = set(filter(None, groups))
    if not present:
        selected, chosen = unassigned, infer_split(root)
        if split:
            select_split_name([chosen or "train"], split, root)
    elif unassigned and not split and (present <= {*_TRAINING} or present.isdisjoint(_TRAINING)):
        selected = unassigned + [*groups.pop(name, []) for name in _TRAINING]
    else:
        chosen = select_split_name(present, split, root)
        selected = groups.pop(chosen)
    for path in sorted({*selected} & {*unassigned}):
        for name in components[path]:
            if name in hints and hints[name].lastgroup not in _TRAINING:
                raise LabelError(
                    f"{root}: `{name}` may or may not be held out of training. "
                    "Name the directories or files to read, or choose with --split."
                )
    unread = Issue("warning", "no-split", f"not read, as not in the {chosen} split")
    issues = unread.locate_items(sorted({*unassigned} - {*selected}))
    if others := " and ".join(sorted(filter(None, groups))):
        issues.append(Issue("info", "split", f"did not read {others}; --split chooses another"))
    return selected, chosen, issues
