"""The plots of a report or a sweep, as PNG or SVG."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import attrgetter
from textwrap import fill
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager, rcsetup, ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from anchorfit.evaluation.gate import MIN_CLASS_SIZE
from anchorfit.findings import escape_control_characters, format_percent
from anchorfit.report import Group, Report, Setting, Sweep
from anchorfit.report.tables import list_before_and_after
from anchorfit.report.verdict import format_options

type Panel = Callable[[Any, Axes], None]

_PANEL_WIDTH_INCHES, _PANEL_HEIGHT_INCHES, _LINE_INCHES = 5.6, 4.4, 0.2
_MAX_BARS, _MAX_MARKERS, _MAX_ERRORS = 20, 20_000, 3
_FAILING_COLOR, _PASSING_COLOR, _CURRENT_COLOR = "#D62728", "#56B4E9", "#BFC4CA"
_DENSITY_COLORS = LinearSegmentedColormap.from_list("density", ["#C9CDD2", "#1B1F24"])
_FONTS = (
    "DejaVu Sans,Noto Sans CJK SC,Noto Sans CJK JP,WenQuanYi Zen Hei,Microsoft YaHei,PingFang SC,"
    "Arial Unicode MS"
).split(",")
_STYLE: Any = {
    # Okabe and Ito's palette, which is safe for color vision deficiency.
    "axes.prop_cycle": rcsetup.cycler(
        color="#0072B2 #E69F00 #009E73 #CC79A7 #56B4E9 #8C6D1F k".split()
    ),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 9,
    "text.parse_math": False,  # Class names may contain dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",  # The viewer's fonts cover more scripts.
    "svg.hashsalt": "anchorfit",
}


def select_panels(result: Report | Sweep) -> dict[str, Panel]:
    if isinstance(result, Sweep):
        return {
            "Mean IoU by anchor count": plot_iou_curve,
            "Trainable boxes by cost": plot_cost_curve,
        }
    return {
        "Box sizes and anchors; matched sizes are shaded": plot_box_sizes,
        "Anchors to scale, by stride": plot_anchors_to_scale,
        "Trainable boxes by size": plot_size_bands,
        "Trainable boxes by class": plot_classes,
    }


def render_plot(result: Report | Sweep, image_format: str) -> bytes:
    # A run can fail for a reason that no panel shows, such as labels that the trainer rejects.
    errors = [
        f"error: {f.message.splitlines()[0]}" for f in result.findings if f.severity == "error"
    ]
    banner = "\n".join(
        fill(escape_control_characters(message), 124, max_lines=3, placeholder="...")
        for message in (result.verdict.message, *errors[:_MAX_ERRORS])
    )
    return render_panels(result, select_panels(result), image_format, banner)


def render_panels(
    result: Report | Sweep, panels: Mapping[str, Panel], image_format: str, banner: str = ""
) -> bytes:
    """Draw one figure, at most two panels wide, under a banner in the verdict's color."""
    columns, rows, buffer = min(len(panels), 2), (len(panels) + 1) // 2, io.BytesIO()
    heights = _LINE_INCHES * (banner.count("\n") + 2) if banner else 0, rows * _PANEL_HEIGHT_INCHES
    installed = font_manager.get_font_names()
    with (
        matplotlib.rc_context(_STYLE | {"font.family": [f for f in _FONTS if f in installed]}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(
            (columns * _PANEL_WIDTH_INCHES, sum(heights)), dpi=110, layout="constrained"
        )
        body: Any = figure
        if banner:
            header, body = body.subfigures(2, height_ratios=heights)
            header.set_facecolor("#FDE7E7" if result.verdict.code == "fail" else "#E3F5EE")
            header.text(0.012, 0.5, banner, va="center", size=10, weight="bold")
        for index, (title, draw_panel) in enumerate(panels.items(), start=1):
            axes = body.add_subplot(rows, columns, index)
            draw_panel(result, axes)
            axes.set_title(title, loc="left", fontweight="bold", pad=9)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(
                    loc="upper center",
                    bbox_to_anchor=(0.5, -0.14),
                    ncols=3,
                    frameon=False,
                    fontsize=8,
                )
        figure.savefig(buffer, format=image_format, metadata={"Date": None})
    return buffer.getvalue()


def plot_box_sizes(report: Report, axes: Axes) -> None:
    *before, _ = stages = list_before_and_after(report)
    wh_px, detector = report.boxes.wh_px, report.detector
    all_px = np.vstack([wh_px, *(stage.detector.shapes.wh_px for stage in stages)])
    high = all_px.max() * 1.5
    low = max(all_px.min() / 1.5, high / 1e4)
    wh_px = wh_px.clip(low)
    edges = np.geomspace(low, high, int(np.clip(len(wh_px) ** 0.3 * 6, 48, 140)))
    density = np.histogram2d(wh_px[:, 1], wh_px[:, 0], edges)[0]  # LogNorm masks its zeros.
    norm = LogNorm(1, max(density.max(), 10))
    mesh = axes.pcolormesh(edges, edges, density, cmap=_DENSITY_COLORS, norm=norm, rasterized=True)
    axes.figure.colorbar(mesh, label="boxes", shrink=0.7, format="{x:,g}").minorticks_off()
    # Shade the sizes that some anchor matches at its best position.
    sides = np.geomspace(low, high, 500)
    is_matched = [
        detector.matcher.match_shapes(detector.shapes.columns, row, detector.strides[0])
        for row in np.dstack(np.meshgrid(sides, sides))
    ]
    axes.contourf(sides, sides, np.float32(is_matched), [0.5, 2], colors="#DCEEFB", zorder=0)
    if len(missed := wh_px[~report.evaluation.trainable]):
        x, y = missed[:: len(missed) // _MAX_MARKERS + 1].T
        axes.scatter(
            x,
            y,
            s=22 if len(missed) < 100 else 6,
            marker="x",
            linewidths=0.7,
            color=_FAILING_COLOR,
            label=f"{len(missed):,} will not train",
            rasterized=True,
        )
    for stage in before:
        x, y = stage.detector.shapes.wh_px.clip(low).T
        axes.scatter(x, y, s=20, marker="D", color="w", edgecolors="k", label="current")
    for index, level in enumerate(report.evaluation.levels):
        label = f"{'fitted, ' if before else ''}stride {level.stride}"
        x, y = np.maximum(level.wh_px, low).T
        axes.scatter(x, y, s=40, color=f"C{index}", edgecolors="w", label=label)
    axes.set(xscale="log", yscale="log", xlabel="width, input px", ylabel="height, input px")
    axes.axis((low, high, low, high))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter("")


def plot_anchors_to_scale(report: Report, axes: Axes) -> None:
    """Draw each level's anchors around one of its cells; a row for each set of anchors."""
    stages = [stage.evaluation.levels for stage in list_before_and_after(report)]
    extents = np.array(  # (set, level, side)
        [[np.max(level.wh_px, axis=0).clip(level.stride) for level in levels] for levels in stages]
    )
    widths, heights = extents[..., 0].max(axis=0), extents[..., 1].max(axis=1)
    gap = 0.06 * max(widths.sum(), heights.sum())
    xs, ys = np.cumsum(widths + gap) - widths / 2, heights / 2 - np.cumsum(heights + gap)
    for levels, y in zip(stages, ys, strict=True):
        for index, (level, x) in enumerate(zip(levels, xs, strict=True)):
            for slot, (w, h) in enumerate([(level.stride, level.stride), *level.wh_px]):
                style: Any = {"fill": False} if slot else {"alpha": 0.35, "linewidth": 0}
                axes.add_patch(Rectangle((x - w / 2, y - h / 2), w, h, color=f"C{index}", **style))
    axes.set_xticks(xs, map(str, report.detector.strides))
    axes.set_yticks(ys, ["current", "fitted"] if stages[1:] else [""])
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
    axes.set_xlabel("stride, input px; the filled square is one cell")
    axes.axis("equal")


def plot_classes(report: Report, axes: Axes) -> None:
    threshold = report.detector.gate.min_class_recall

    def is_failing(group: Group) -> bool:
        return group.boxes >= MIN_CLASS_SIZE and group.recall < threshold

    # Failing classes come first: a class too small for the gate may have a lower fraction.
    rows = sorted(
        zip(*(stage.classes for stage in list_before_and_after(report)), strict=True),
        key=lambda row: (not is_failing(row[-1]), min(g.recall for g in row), -row[0].boxes),
    )
    shown = rows[: _MAX_BARS // len(rows[0])]
    _plot_bars(axes, shown, is_failing)
    axes.axvline(threshold, color="#666666", linestyle=":")
    subset = f"worst {len(shown)} of {len(rows):,} classes; " if shown != rows else ""
    axes.set_xlabel(f"{subset}the dotted line is min_class_recall")


def plot_size_bands(report: Report, axes: Axes) -> None:
    rows = list(zip(*(stage.size_bands for stage in list_before_and_after(report)), strict=True))
    _plot_bars(axes, rows, lambda group: group.recall < report.detector.gate.min_recall)
    axes.set_xlabel("a box's size is the square root of its area, in input px")


def _plot_bars(
    axes: Axes, rows: Sequence[tuple[Group, ...]], is_low: Callable[[Group], bool]
) -> None:
    """Each row is one group: under the current anchors if they were replaced, then the result."""
    *before, groups = zip(*rows, strict=True)
    ys, height = np.arange(len(rows)), 0.4 if before else 0.8
    for current in before:
        fractions = [group.recall for group in current]
        bars = axes.barh(ys - 0.2, fractions, height, color=_CURRENT_COLOR, label="current anchors")
        axes.bar_label(bars, fmt=format_percent, padding=3, fontsize=8, color="#666666")
        axes.fill([], color=_PASSING_COLOR, label="fitted anchors")  # a legend entry only
    colors = [_FAILING_COLOR if is_low(group) else _PASSING_COLOR for group in groups]
    bars = axes.barh(ys + 0.2 * len(before), [g.recall for g in groups], height, color=colors)
    labels = [f"{format_percent(group.recall)} of {group.boxes:,}" for group in groups]
    axes.bar_label(bars, labels, padding=3, fontsize=8)
    names = (escape_control_characters(group.name) for group in groups)
    axes.set_yticks(ys, [name if len(name) <= 22 else f"{name[:19]}..." for name in names])
    axes.set(xlim=(0, 1.42), ylim=(max(len(rows), 6) - 0.4, -0.6), xticks=np.linspace(0, 1, 5))
    axes.spines["bottom"].set_bounds(0, 1)
    axes.xaxis.set_major_formatter("{x:.0%}")


def plot_iou_curve(sweep: Sweep, axes: Axes) -> None:
    _plot_settings(sweep, axes, attrgetter("num_anchors", "metrics.mean_iou"))
    axes.set(xlabel="number of anchors", ylabel="mean best IoU")
    axes.locator_params("x", integer=True, min_n_ticks=1)


def plot_cost_curve(sweep: Sweep, axes: Axes) -> None:
    _plot_settings(sweep, axes, attrgetter("metrics.anchors_per_image", "metrics.trainable"))
    threshold = sweep.rows[0].detector.gate.min_recall
    axes.axhline(threshold, color="#666666", linestyle=":", label="min_recall")
    axes.set(xlabel="anchors per image", ylabel="trainable boxes", ylim=(None, 1))
    axes.locator_params("x", nbins=5)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def _plot_settings(sweep: Sweep, axes: Axes, get_point: Callable[[Setting], Any]) -> None:
    """Draw a line for each input size and tile size."""

    def get_label(row: Setting) -> str:
        return format_options({k: v for k, v in row.changes.items() if k != "num_anchors"})

    def plot_rows(rows: Any, spec: str, **style: Any) -> None:
        # Markers at 100% are on the edge of the axes, so they are not clipped.
        axes.plot(*zip(*sorted(map(get_point, rows)), strict=True), spec, clip_on=False, **style)

    for label, rows in groupby(sweep.rows, get_label):
        plot_rows(rows, "o-", label=label)
    if failing := [row for row in sweep.rows if not row.ok]:
        plot_rows(failing, "x", markersize=10, color=_FAILING_COLOR, label="fails the gate")
    recommended = [sweep.rows[sweep.recommended]]
    plot_rows(recommended, "ko", markersize=13, fillstyle="none", label="recommended")
