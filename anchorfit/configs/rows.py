"""What the syntaxes share: rows of numbers, one for each level."""

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import cast

from anchorfit.arrays import Rows
from anchorfit.detectors import Detector
from anchorfit.detectors.anchors import FreeAnchors
from anchorfit.errors import ConfigError
from anchorfit.findings import Finding, Findings

_MIN_VALUE, _MAX_VALUE = 1e-4, 1e6


def format_number(value: float) -> str:
    """Format with no trailing zeros, and no exponent, which YAML 1.1 would read as a string."""
    return f"{value:.6f}".rstrip("0").rstrip(".")


def format_row(values: Iterable[object]) -> str:
    return f"[{', '.join(map(format_value, values))}]"


def format_value(value: object) -> str:
    """Format a name, a boolean, a number or nested lists of them, in YAML's flow style."""
    if isinstance(value, str | bool):
        return str(value).lower()
    return format_row(value) if isinstance(value, Iterable) else format_number(cast("float", value))


def require_positive(rows: Rows, location: str) -> Rows:
    if invalid := [value for row in rows for value in row if not _MIN_VALUE <= value <= _MAX_VALUE]:
        raise ConfigError(
            f"{location} holds {invalid[0]:g}, but its values must be positive and at most "
            f"{_MAX_VALUE:,.0f}."
        )
    return rows


def match_level_count(
    rows: Rows, level_count: int, location: str, *, broadcast: bool = False
) -> tuple[Rows, Findings]:
    """Truncate or pad the rows so that they can be scored, and return an error if that was needed.

    With `broadcast`, a single row is valid for all levels.
    """
    result = (require_positive(rows, location) + rows[-1:] * level_count)[:level_count]
    if len(rows) == level_count or (broadcast and len(rows) == 1):
        return result, ()
    message = f"{location} has {len(rows)} rows for {level_count} levels; give one row for each."
    return result, (Finding("error", "rows-heads", message),)


def build_free_anchors(rows: Rows, level_count: int, location: str) -> tuple[FreeAnchors, Findings]:
    """Build anchors from flat rows of w, h, w, h, with an error for each row that was patched."""
    rows, errors = match_level_count(rows, level_count, location)
    for number, row in enumerate(rows, start=1):
        if len(row) % 2:
            message = f"{location} row {number} has {len(row)} values; anchors are w, h pairs."
            errors += (Finding("error", "odd-row", message),)
    return FreeAnchors.from_rows(row if len(row) > 1 else row * 2 for row in rows), errors


def build_masked_anchors(
    lists: Sequence[Sequence[float]], masks: Iterable[Iterable[float]]
) -> FreeAnchors:
    """Build from one flat list of w, h, or from one for each mask. A bad index is a KeyError."""
    every = FreeAnchors.from_rows(lists)
    runs: list[dict[float, int]] = [dict(enumerate(run)) for run in every.masks]
    indices = tuple(tuple(run[i] for i in mask) for mask, run in zip(masks, cycle(runs)))
    return FreeAnchors(every.wh_px, indices, tuple(every.per_cell) if len(lists) > 1 else ())


def get_free_anchors(detector: Detector) -> FreeAnchors:
    if not isinstance(detector.anchors, FreeAnchors):
        raise ConfigError(
            f"{detector.name} has no list of anchors for a decoder; only YOLO models do. "
            "Use its framework's own config."
        )
    return detector.anchors
