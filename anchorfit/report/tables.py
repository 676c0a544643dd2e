"""The report's sentences and tables, as strings that both the terminal and the page show."""

from collections.abc import Iterable, Iterator, Sequence

from anchorfit.evaluation.gate import MIN_CLASS_SIZE
from anchorfit.findings import (
    Finding,
    escape_control_characters,
    format_count,
    format_truncated_list,
)
from anchorfit.labels import Labels
from anchorfit.report import Explanation, Group, Report, Setting
from anchorfit.report.verdict import format_options

type Table = list[list[str]]  # The first row is the heading.


def sort_by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(
        findings, key=lambda finding: ("error", "warning", "info").index(finding.severity)
    )


def describe_labels(labels: Labels) -> str:
    details = [labels.format, *([f"{labels.split} split"] if labels.split else [])]
    sentence = (
        f"Read {format_count(len(labels), 'box', 'boxes')} of "
        f"{format_count(len(labels.class_names), 'class', 'classes')} on "
        f"{format_count(len(labels.files), 'image')}"
    )
    if labels.read_from:
        sentence += f" from {format_truncated_list(labels.read_from, 3)}"
    sentence += f" ({', '.join(details)})"
    if labels.skipped:
        sentence += f"; skipped {format_count(labels.skipped, 'box', 'boxes')}"
    if labels.unlabelled:
        sentence += f"; {format_count(labels.unlabelled, 'image')} without labels"
    return escape_control_characters(f"{sentence}.")


def describe_input(report: Report) -> str:
    detector, statistics = report.detector, report.statistics
    framework = "" if detector.name.startswith(detector.framework) else f" ({detector.framework})"
    tiles = f" on tiles of {detector.resize.tile_px} px" if detector.resize.tile_px else ""
    sentence = f"For {detector.name}{framework}{tiles}, {detector.resize}: "
    if statistics.median_image_wh_px:
        sentence += "the median image, {:.0f}x{:.0f} px, ".format(*statistics.median_image_wh_px)
        sentence += f"is resized by {statistics.resize_factor:.2f}x, and "
    return sentence + "the median box is then {:.0f}x{:.0f} px.".format(*statistics.median_wh_px)


def tabulate_metrics(report: Report) -> Table:
    """The figures that apply to this detector and this run."""
    detector, fit, matcher = report.detector, report.fit, report.detector.matcher
    columns = (
        {"current": fit.current, "fitted": fit.fitted}
        if fit and fit.fitted is not fit.current
        else {"anchors": report.metrics}
    )
    gate = f"the gate needs over {detector.gate.min_recall * 100:g}%"
    low, high = detector.scale_range or (1, 1)
    rows = {
        "trainable": ("Trainable", ".2%", f"boxes with {matcher.learnable_criterion}; {gate}"),
        "recall": (
            "Recall",
            ".2%",
            f"boxes with {matcher.match_criterion}, before the loader drops any",
        ),
        "augmented_recall": (
            "  with augmentation",
            ".2%",
            f"trainable, over scales of {low:.2g}x to {high:.2g}x",
        ),
        "level_use": (
            "Level utilisation",
            ".2f",
            "0 to 1; 1 if each level matches half of the boxes, none undersized",
        ),
        "anchors_per_box": ("Anchors per box", ".2f", "matching anchors, on average"),
        "fitness": ("Fitness", ".3f", "0 to 1; AutoAnchor's mean best width or height ratio"),
        "mean_iou": ("Mean best IoU", ".3f", "0 to 1; of each box with its best anchor"),
        "anchors_per_image": ("Anchors per image", ",.0f", "on average"),
    }
    if all(metrics.recall == metrics.trainable for metrics in columns.values()):
        del rows["recall"]
    if fit and fit.current.anchors_per_image == fit.fitted.anchors_per_image:
        del rows["anchors_per_image"]
    table = [["", *columns, ""]]
    for key, (name, spec, meaning) in rows.items():
        values = [getattr(metrics, key) for metrics in columns.values()]
        is_optional = key in ("anchors_per_box", "fitness", "mean_iou")
        if None not in values and (not is_optional or key in matcher.reported_metrics):
            table.append([name, *(format(value, spec) for value in values), meaning])
    if fit and (val := fit.held_out):
        values = [f"{metrics.trainable:.2%}" for metrics in (val.current, val.fitted)]
        table.insert(2, ["  on --val", *values, f"of {format_count(val.boxes, 'box', 'boxes')}"])
    if (ceiling := report.metrics.fitness_ceiling) is not None:
        blanks = [""] * (len(columns) - 1)
        table.append(
            ["Fitness ceiling", *blanks, f"{ceiling:.3f}", "proven, for this many anchors"]
        )
    return table


def tabulate_levels(report: Report) -> Table:
    levels = report.evaluation.levels
    columns = {"Stride": [f"{level.stride} px" for level in levels]}
    if report.metrics.level_use is None:
        columns["Best for"] = [
            f"{level.boxes / len(report.boxes):.0%} of boxes" for level in levels
        ]
    else:
        stages = [each.evaluation.levels for each in list_before_and_after(report)]
        for heading, key in (
            ("Boxes matched", "matched_fraction"),
            ("Undersized", "undersized_fraction"),
        ):
            fractions = [
                [getattr(level, key) for level in row] for row in zip(*stages, strict=True)
            ]
            if any(map(any, fractions)):
                columns[heading] = [
                    " -> ".join(f"{value:4.0%}" for value in row) for row in fractions
                ]
    if report.matching:
        columns["Positives"] = [f"{count:,}" for count in report.matching.positives_per_level]
    columns["Anchors, width x height in input px"] = [
        "  ".join(f"{round(w, 1):g}x{round(h, 1):g}" for w, h in level.wh_px) for level in levels
    ]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def list_before_and_after(report: Report) -> list[Report]:
    return [report.fit.before, report] if report.fit and report.fit.adopted else [report]


def describe_matching(report: Report) -> Iterator[str]:
    """The first sentence is the one for the terminal."""
    if not (matching := report.matching):
        return
    parts = [f"Matching gives {matching.positives_per_box:.1f} positives per box"]
    if matching.boxes < len(report.boxes):
        parts[0] += f" (estimated from {matching.boxes:,} boxes)"
    counts = {
        "have only forced positives": matching.forced_only,
        "have no positive": matching.no_positive,
    }
    parts += [f"{count:,} boxes {description}" for description, count in counts.items() if count]
    if matching.collisions:
        parts.append(f"{matching.collisions:,} anchors are claimed by several boxes")
    yield f"{'; '.join(parts)}."
    if matching.negatives_per_positive is not None:
        yield (
            f"{matching.negatives_per_positive:,.0f} negatives per positive make up "
            f"{matching.negative_share_cross_entropy:.0%} of the initial loss under cross-entropy, "
            f"and {matching.negative_share_focal:.1%} under focal loss."
        )
    yield (
        f"NMS at IoU {matching.nms_iou:g} would remove {matching.nms_removed:.2%} of the boxes "
        "even from perfect predictions."
    )


def tabulate_size_bands(report: Report) -> Table:
    stages = [each.size_bands for each in list_before_and_after(report)]
    return _tabulate_groups("Size", list(zip(*stages, strict=True)))


def tabulate_classes(report: Report) -> Table:
    """The worst first, by the lower of its recalls before and after."""
    rows = zip(*(each.classes for each in list_before_and_after(report)), strict=True)
    return _tabulate_groups(
        "Class", sorted(rows, key=lambda r: (min(c.recall for c in r), r[0].name))
    )


def _tabulate_groups(heading: str, rows: Sequence[Sequence[Group]]) -> Table:
    table = [
        [heading, "Boxes", *(["Trainable before", "after"] if len(rows[0]) > 1 else ["Trainable"])]
    ]
    for row in rows:
        recalls = (f"{group.recall:.1%}" for group in row)
        table.append([escape_control_characters(row[0].name), f"{row[0].boxes:,}", *recalls])
    return table


def tabulate_settings(rows: Sequence[Setting], recommended: int | None) -> Table:
    """A sweep's rows, or the remedies for a FAIL. A column of zeros is left out."""
    table = [
        [
            "Options",
            "Trainable",
            "Worst class",
            "Mean IoU",
            "Under a cell",
            "Cut",
            "Resize",
            "Mpx/image",
            "Anchors/image",
            "",
        ]
    ]
    for index, row in enumerate(rows):
        tested = [group for group in row.classes if group.boxes >= MIN_CLASS_SIZE] or row.classes
        remarks = [
            "<- recommended" if index == recommended else "",
            "" if row.ok else f"fails: {escape_control_characters(row.failure)}",
            "" if row.buildable else "uneven levels",
            "estimate" if row.is_estimate else "",
        ]
        table.append(
            [
                format_options(row.changes) or "(new anchors)",
                f"{row.metrics.trainable:.2%}",
                f"{min(group.recall for group in tested):.1%}",
                f"{row.metrics.mean_iou:.3f}",
                f"{row.sub_cell_share:.1%}",
                f"{row.cut_share:.1%}",
                f"{row.resize_factor:.2f}x" if row.resize_factor else "?",
                f"{row.pixels_per_image / 1e6:.2f}",
                f"{row.metrics.anchors_per_image:,.0f}",
                ", ".join(filter(None, remarks)),
            ]
        )
    columns = [column for column in zip(*table, strict=True) if set(column[1:]) != {"0.0%"}]
    return list(map(list, zip(*columns, strict=True)))


def tabulate_matches(matches: Explanation) -> Table:
    return [["Stride", "Anchor, px", "Centre, px", "IoU", "Label", "Offsets"]] + [
        [
            f"{match.stride} px",
            "{:.1f}x{:.1f}".format(*match.wh),
            "{:g}, {:g}".format(*match.centre),
            f"{match.iou:.2f}",
            f"{match.label} (forced)" if match.forced else match.label,
            " ".join(f"{value:+z.3f}" for value in match.offsets),
        ]
        for match in matches
    ]
