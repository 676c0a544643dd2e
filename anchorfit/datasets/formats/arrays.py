"""Boxes that a program has in memory."""

from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from anchorfit.arrays import Floats, Ints, Names
from anchorfit.datasets.merging import finalize_labels
from anchorfit.datasets.validation import BoxFilter, convert_corners
from anchorfit.errors import LabelError, OptionError
from anchorfit.labels import BoxFormat, Labels

_SAMPLE_SIZE = 10_000  # boxes on which the format is checked
_MAX_MISFIT_FRACTION = 0.1
# The steps of the R2 low-discrepancy sequence.
_R2_STEPS = np.array([[0.7548776662466927], [0.5698402909980532]])


def read_arrays(
    boxes: ArrayLike,
    *,
    image_wh: ArrayLike,
    box_format: BoxFormat = "xyxy",
    normalized: bool = False,
    classes: ArrayLike | None = None,
    image_ids: ArrayLike | None = None,
    skip_bad: bool = False,
) -> Labels:
    """Read (N, 4) boxes or (N, 2) sizes, on images of (2,) or (N, 2) size.

    The formats are torchvision's. Values are pixels or, if `normalized`, fractions of the image.
    Sizes are distributed evenly over their images. Without `image_ids`, each box has its own
    image. `boxes` may also be a list of one array for each image;
    then `classes` is such a list too, and `image_wh` is one size or one for each image.
    """
    if box_format not in get_args(BoxFormat):
        raise OptionError(f"box_format is {box_format!r}, but must be xyxy, xywh or cxcywh.")
    try:
        rows, sizes, numbers, ids = map(_convert_tensors, (boxes, image_wh, classes, image_ids))
        if _is_per_image(rows):
            ids = np.repeat(np.arange(len(rows)), list(map(len, rows)))
            sizes = np.broadcast_to(sizes, (len(rows), 2))[ids]
            rows = np.concatenate([array for array in rows if len(array)])
            if np.iterable(numbers):
                numbers = np.hstack([array for array in numbers if np.size(array)])
        table: Floats = np.asarray(rows, dtype=np.float64)
        if table.ndim != 2 or table.shape[1] not in (2, 4):
            raise ValueError(f"the boxes have shape {table.shape}")
        image_wh_px = np.broadcast_to(np.asarray(sizes, dtype=np.float64), (len(table), 2))
        class_names, class_index = _factorize_values(0 if numbers is None else numbers, len(table))
        image = np.arange(len(table)) if ids is None else _factorize_values(ids, len(table))[1]
    except (TypeError, ValueError) as error:
        raise LabelError(
            f"arrays: {error}. Pass (N, 2) widths and heights or (N, 4) boxes, "
            "and one class, image id and image size for each box."
        ) from error
    with np.errstate(all="ignore"):
        _check_format(table, image_wh_px, box_format, normalized, skip_bad)
        columns = _convert_to_pixels(table, image_wh_px, normalized)
        if len(columns) == 4:
            columns = _convert_to_centres(columns, box_format)
        else:
            columns = _position_boxes(columns, image_wh_px.T)
    order = np.argsort(image, kind="stable")
    image_wh_px = image_wh_px[order[np.diff(image[order], prepend=-1) > 0]]
    labels = Labels(
        columns.take(order, axis=1).T,
        image[order],
        class_index[order],
        order,
        image_wh_px,
        ["row"] * len(image_wh_px),
        class_names,
        "arrays",
    )
    return finalize_labels(BoxFilter(labels).validate_boxes(), "arrays", skip_bad=skip_bad)


def _convert_tensors(values: Any) -> Any:
    """A torch tensor may be on a GPU, have a gradient, or have a dtype that numpy lacks."""
    if isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        return list(map(_convert_tensors, values))
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    return values


def _is_per_image(boxes: Any) -> bool:
    return np.iterable(boxes) and np.ndim(next((b for b in boxes if np.size(b)), 0)) == 2


def _convert_to_pixels(table: Floats, image_wh_px: Floats, normalized: bool) -> Floats:
    """(N, 2 or 4) -> (2 or 4, N)."""
    return (table * np.tile(image_wh_px, table.shape[1] // 2) if normalized else table).T


def _convert_to_centres(columns: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xyxy":
        return convert_corners(columns)
    start, size = columns[:2], columns[2:]
    return np.concatenate([start + size / 2 if box_format == "xywh" else start, size])


def _check_format(
    table: Floats, image_wh_px: Floats, box_format: BoxFormat, normalized: bool, skip_bad: bool
) -> None:
    """Refuse values that cannot be in this format overall. A few invalid rows are only skipped."""
    step = len(table) // _SAMPLE_SIZE + 1
    is_finite = np.isfinite(table[::step]).all(axis=1)
    table, image_wh_px = table[::step][is_finite], image_wh_px[::step][is_finite]
    if not len(table):
        return
    largest = table.max(axis=1)
    are_fractions = bool(np.mean(largest < 2 if normalized else largest <= 1.01) > 0.9)
    are_fractions &= normalized or bool(image_wh_px.max() > 2)  # On 1 x 1, both are the same.

    def measure_misfit(candidate: BoxFormat) -> tuple[float, float]:
        """Return the fractions of boxes with a negative side, and with that or an overhang."""
        columns = _convert_to_pixels(table, image_wh_px, are_fractions)
        centre, size = _convert_to_centres(columns, candidate).reshape(2, 2, -1) / image_wh_px.T
        is_inverted = (size < 0).any(axis=0)
        overhangs = (np.abs(centre - 0.5) + size / 2 > 0.52).any(axis=0)
        return is_inverted.mean(), (is_inverted | overhangs).mean()

    problems, advice = [], []
    if are_fractions != normalized:
        problems.append(f"the values {'run from 0 to 1' if are_fractions else 'are over 1'}")
        advice.append(f"normalized={are_fractions}")
    if table.shape[1] == 4:
        inverted, misfit = measure_misfit(box_format)
        others = {
            name: measure_misfit(name)[1] for name in get_args(BoxFormat) if name != box_format
        }
        best, problem = min(others.values()), ""
        # Boxes may overhang their image, so that refutes a format only if another one fits.
        overhangs = (
            misfit > _MAX_MISFIT_FRACTION and misfit * len(table) >= 10 and best < misfit / 20
        )
        if inverted > 0.5 or (inverted > _MAX_MISFIT_FRACTION and best < misfit and not skip_bad):
            problem = f"{inverted:.0%} of the boxes have a negative side"
        elif overhangs and not skip_bad:
            problem = f"{misfit:.0%} of the boxes extend outside their images"
        # Negative values fit no format, and the common validation reports them.
        if problem and (table[:, 2:] >= 0).mean() > 0.9:
            problems.append(f"as {box_format}, {problem}")
            likely = (repr(name) for name, fraction in others.items() if fraction == best)
            advice.append(f"box_format={' or '.join(likely)}")
    if advice:
        raise LabelError(f"arrays: {', and '.join(problems)}. They look like {', '.join(advice)}.")


def _factorize_values(values: ArrayLike, count: int) -> tuple[Names, Ints]:
    names, index = np.unique(np.asarray(values), return_inverse=True)
    return tuple(map(str, names.tolist())), np.broadcast_to(index.ravel(), count)


def _position_boxes(wh_px: Floats, image_wh_px: Floats) -> Floats:
    """(2, N) -> (4, N) centres and sizes. Positions depend on the sizes' rank, not on row order."""
    offset = (np.argsort(np.lexsort(wh_px)) * _R2_STEPS + 0.5) % 1 - 0.5
    return np.concatenate([image_wh_px / 2 + np.maximum(image_wh_px - wh_px, 0) * offset, wh_px])
