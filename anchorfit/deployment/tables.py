"""Select the anchors among a source file's tables of numbers, and assign them to levels."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched, chain, islice
from statistics import geometric_mean
from typing import Any

from anchorfit import limits
from anchorfit.configs.rows import get_free_anchors
from anchorfit.detectors import Detector
from anchorfit.errors import ConfigError
from anchorfit.findings import format_truncated_list

NUMBER_PATTERN = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
STRIDES = frozenset({4, 8, 16, 32, 64, 128})
_MAX_TABLES = 10_000
_MAX_LAYER_BIAS = 8  # Darknet calls its anchors `biases`; the largest exceeds this, even in cells.
_MAX_NORMALIZED_SIDE = 1.5  # An anchor may be somewhat larger than the input.
# A name with one of these words is that of other data about the anchors. The words are
# delimited by case or punctuation: "configuration" does not count as "ratio".
_METADATA_NAME = re.compile(
    r"(?i:mask|strides|stride_?$)|(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
    r"(?i:(?:num|count|cnt|ratio|scale|index|indice|idx|offset|point)s?)(?![a-z])"
)
_ANCHOR_MASKS_NAME = re.compile(r"(?i)(\b|anchors?_?|yolo_?)masks(\.\w+)?$")

type Span = tuple[int, int]  # start and stop offsets in a text
type Tree = list[Any]  # nested lists of Numbers


@dataclass(frozen=True)
class SourceFile:
    path: str
    text: str

    def get_line_number(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def format_location(self, offset: int) -> str:
        return f"{self.path}:{self.get_line_number(offset)}"


class Number(float):
    """A literal, with the span of its digits in the source file."""

    span: Span
    requires_integer: bool  # The decoder may accept only an integer here.


def build_number(value: float | str, span: Span, requires_integer: bool) -> Number:
    number = Number(value)
    number.span, number.requires_integer = span, requires_integer
    return number


@dataclass(frozen=True)
class Table:
    """A literal list of numbers, nested or flat."""

    name: str
    tree: Tree
    offset: int
    stride: float = 0  # of its level, if the file gives one beside it
    is_computed: bool = False  # The code uses other values than the literal ones.

    @property
    def values(self) -> tuple[Number, ...]:
        return tuple(flatten_tree(self.tree))


@dataclass(frozen=True)
class DecoderAnchors:
    location: str
    rows: list[list[Any]]  # w, h, w, h for each level, or one row for all levels
    strides: Sequence[float] = ()  # of the rows, if the file gives them


def flatten_tree(tree: Any) -> list[Any]:
    return [*flatten_tree(item) for item in tree] if isinstance(tree, list) else [tree]


def select_anchors(found: Iterable[Table], file: SourceFile, detector: Detector) -> DecoderAnchors:
    """Find the one table of all levels, which the file may repeat, or one table for each level."""
    tables = sorted(islice(found, _MAX_TABLES + 1), key=lambda table: table.offset)
    if len(tables) > _MAX_TABLES:
        raise ConfigError(
            f"{file.path}: has more than the limit of {_MAX_TABLES:,} arrays. Compare a copy "
            "that has only the decoder."
        )
    candidates = _filter_by_name(tables, "anch[oe]r", 0) or _filter_by_name(
        tables, "bias", _MAX_LAYER_BIAS
    )
    if not candidates:
        raise ConfigError(
            f'{file.path}: has no anchors: no list of literal numbers has "anchor" in its name. '
            "They may be in another file, or the model may be anchor-free, as YOLOv8 is."
        )
    locations = [file.format_location(table.offset) for table in candidates]
    if computed := [table.offset for table in candidates if table.is_computed]:
        raise ConfigError(
            f"{file.format_location(computed[0])}: sets only some of the anchors, or computes "
            "them, and the code is not run. List all the final values in one array."
        )
    per_cell, rows = detector.anchors.per_cell, _split_rows(candidates[0].tree)
    strides: Sequence[float] = ()
    # A decoder for another model has 3 or 4 anchors per level.
    is_per_level = all(len(table.values) <= 2 * max(4, *per_cell) for table in candidates)
    if is_per_level and len(candidates) > 1 and len(per_cell) > 1:
        strides = [n if (n := _get_last_number(t)) in STRIDES else t.stride for t in candidates]
        if len({0, *strides}) <= len(strides):  # One is unknown or repeated.
            if len(candidates) != len(per_cell):
                raise _build_ambiguity_error(locations)
            strides, candidates = [], sorted(candidates, key=_get_last_number)
        rows = [flatten_tree(table.tree) for table in candidates]
    elif len({table.values for table in candidates}) > 1:
        raise _build_ambiguity_error(locations)
    elif len(rows) > 1 and len(rows[0]) >= 2 * sum(per_cell):
        raise _build_ambiguity_error([locations[0], "the other rows of that array"])
    strides = strides or _find_strides(tables, len(rows) if rows[1:] else len(per_cell))
    if len(rows) == 1 and (masks := _find_masks(tables, len(rows[0]) // 2, per_cell)):
        if any(".side" in table.name for table in tables):
            strides = detector.strides
        elif not strides:  # The finest level has the first anchors.
            strides, masks = detector.strides, sorted(masks)
        rows = apply_masks(rows[0], masks, locations[0])
    return DecoderAnchors(locations[0], rows, strides)


def _filter_by_name(tables: list[Table], pattern: str, threshold: float) -> list[Table]:
    """The tables that could hold anchors, and have a value above `threshold`."""
    return [
        table
        for table in tables
        if re.search(pattern, table.name, re.IGNORECASE)
        and not _METADATA_NAME.search(table.name)
        and max(table.values) > threshold
        # Other libraries' `anchor=(x, y)` is a point.
        and (len(table.values) >= 4 or table.is_computed or table.name == "anchors")
    ][: limits.ANCHORS]


def _build_ambiguity_error(locations: list[str]) -> ConfigError:
    return ConfigError(
        f"{locations[0]}: is not the only candidate for the anchors; see also "
        f"{format_truncated_list(locations[1:])}. Compare a copy that has only the one in use."
    )


def _split_rows(tree: Tree) -> list[list[Number]]:
    """A row for each level of a nested list. A flat list, or a list of pairs, is one row."""
    while len(tree) == 1 and isinstance(tree[0], list):
        tree = tree[0]
    rows = list(map(flatten_tree, tree))
    return rows if min(map(len, rows)) > 2 else [flatten_tree(tree)]


def _get_last_number(table: Table) -> float:
    return float(["0", *re.findall("[0-9]+", table.name)][-1])


def _find_masks(tables: list[Table], count: int, per_cell: list[int]) -> list[Any]:
    """The distinct masks over `count` anchors. Luxonis's "side80" has 80 cells per side."""
    masks: dict[Any, None] = {}  # an ordered set
    is_certain = False
    for table in sorted(tables, key=lambda t: -_get_last_number(t) if ".side" in t.name else 0):
        values, is_anchor_masks = table.values, bool(_ANCHOR_MASKS_NAME.search(table.name))
        if is_anchor_masks or ("mask" in table.name.lower() and set(values) <= set(range(count))):
            is_certain |= is_anchor_masks
            is_nested = isinstance(table.tree[0], list)
            rows = table.tree if is_nested else batched(values, max(per_cell), strict=False)
            masks |= dict.fromkeys(tuple(flatten_tree([*row])) for row in rows)
    return list(masks) if is_certain or len(masks) == len(per_cell) else []


def _find_strides(tables: list[Table], level_count: int) -> Sequence[float]:
    """The file's one array of strides, which is assumed to be in the order of the levels."""
    arrays = {
        table.values
        for table in tables
        if "stride" in table.name.lower()
        and len(STRIDES.intersection(table.values)) == len(table.values) == level_count
    }
    return arrays.pop() if len(arrays) == 1 else ()


def apply_masks(
    numbers: Sequence[Number], masks: Sequence[Sequence[float]], location: str
) -> list[list[Number]]:
    pairs: dict[float, Any] = dict(enumerate(batched(numbers, 2, strict=False)))
    if not pairs.keys() >= set(chain(*masks)):
        raise ConfigError(
            f"{location}: its masks are out of range for {len(pairs)} anchors. Each mask lists "
            "the indices of a level's anchors, from 0."
        )
    return [[*pairs[index] for index in mask] for mask in masks]


def assign_levels(found: DecoderAnchors, detector: Detector) -> tuple[list[Any], bool]:
    """The rows finest first, and whether only their sizes show that the file reverses them."""
    _validate_sides(found)
    anchors, rows = get_free_anchors(detector), found.rows
    if len(rows) == 1:
        if rows[0] == [*chain(*anchors.wh_px)] != flatten_tree(anchors.rows):
            raise ConfigError(
                f"{found.location}: has the model's anchors but not its masks, which skip, share "
                "or reorder them. Put the masks beside the anchors, or list the anchors level by "
                "level, as `anchorfit export` does."
            )
        if len(rows[0]) == 2 * sum(anchors.per_cell):
            sides = iter(rows[0])
            rows = [list(islice(sides, 2 * count)) for count in anchors.per_cell]
    if len(found.strides) == len(rows):
        return [row for _, row in sorted(zip(found.strides, rows, strict=True))], False
    is_reversed = _is_descending(rows) and not _is_descending(anchors.rows)
    return rows[::-1] if is_reversed else rows, is_reversed


def _validate_sides(found: DecoderAnchors) -> None:
    sides = flatten_tree(found.rows)
    if len(sides) > 2 * limits.ANCHORS:
        problem = f"has more than the limit of {limits.ANCHORS} anchors. Check the file's name"
    elif any(len(row) % 2 for row in found.rows):
        problem = f"has {len(sides)} numbers, but each level needs w, h pairs. Check the commas"
    elif not all(0 < side <= limits.IMAGE_SIDE_PX for side in sides):
        problem = f"anchor sides must be positive and at most {limits.IMAGE_SIDE_PX:,}"
    elif max(sides) <= _MAX_NORMALIZED_SIDE:
        problem = "has fractions. Multiply them by the input's width and height, and compare those"
    else:
        return
    raise ConfigError(f"{found.location}: {problem}.")


def _is_descending(rows: Iterable[Sequence[float]]) -> bool:
    sizes = list(map(geometric_mean, rows))
    return sizes == sorted(sizes, reverse=True) != sorted(sizes)
