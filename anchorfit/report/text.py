"""The terminal report: one screen, and beyond the figures only what needs attention."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from anchorfit.findings import Finding, Step, escape_control_characters
from anchorfit.report import Explanation, Report, Result, Sweep, Verdict, tables
from anchorfit.report.tables import Table

_MAX_CLASSES_SHOWN = 4
_ANSI_STYLES = {"error": "31", "warning": "33", "info": "2", "fail": "1;31", "heading": "1"}


def render_text(result: Result, *, colour: bool) -> str:
    text = "\n\n".join("\n".join(block) for block in _list_blocks(result) if block) + "\n"
    # The data's own control characters are escaped, so every sequence here is a style.
    return text if colour else re.sub("\x1b\\[[0-9;]*m", "", text)


def _list_blocks(result: Result) -> Iterator[list[str]]:
    match result:
        case Report():
            yield from _list_report_blocks(result)
        case Sweep():
            yield [*format_findings(result.findings), tables.describe_labels(result.labels)]
            table = tables.tabulate_settings(result.rows, result.recommended)
            yield _align_table(table, has_labels=True)
            yield [format_verdict(result.verdict)]
            yield format_steps(result.next)
        case Explanation():
            counts = Counter(match.label for match in result)
            yield _align_table(tables.tabulate_matches(result))
            yield [", ".join(f"{counts[k]} {k}" for k in ("positive", "ignored", "negative")) + "."]
        case _:
            yield format_findings(result)


def _list_report_blocks(report: Report) -> Iterator[list[str]]:
    yield [format_verdict(report.verdict), *format_findings(f for f in report.findings if f.leads)]
    yield [tables.describe_labels(report.labels), tables.describe_input(report)]
    yield _align_table(tables.tabulate_metrics(report), has_labels=True)
    yield _align_table(tables.tabulate_levels(report))
    yield [
        *_summarize_groups("size", tables.tabulate_size_bands(report), None),
        *_summarize_groups("class", tables.tabulate_classes(report), _MAX_CLASSES_SHOWN),
        *islice(tables.describe_matching(report), 1),
    ]
    yield format_findings(finding for finding in report.findings if not finding.leads)
    if remedies := report.remedies:
        recommended = 0 if report.remedy else None
        yield _align_table(tables.tabulate_settings(remedies, recommended), has_labels=True)
    yield [escape_control_characters(report.outputs)] if report.outputs else []
    yield format_steps(report.next)


def format_verdict(verdict: Verdict) -> str:
    return _apply_style(escape_control_characters(verdict.message), verdict.code)


def format_findings(findings: Iterable[Finding]) -> list[str]:
    """Later lines are indented, so that none in a user's name can pass for one of the report's."""
    return [
        f"{_apply_style(f'{finding.severity}:', finding.severity)} "
        + "\n    ".join(map(escape_control_characters, finding.message.split("\n")))
        for finding in tables.sort_by_severity(findings)
    ]


def format_steps(steps: Iterable[Step]) -> list[str]:
    """A block that can be pasted into a shell: each reason is a comment."""
    lines = [*(f"  # {step.reason}", f"  {step.command}") for step in steps]
    return (
        [_apply_style("Next:", "heading"), *map(escape_control_characters, lines)] if lines else []
    )


def _summarize_groups(kind: str, table: Table, max_shown: int | None) -> Iterator[str]:
    """The groups that have misses, on one line."""
    groups = [f"{name} {' -> '.join(row)}" for name, _, *row in table[1:] if set(row) != {"100.0%"}]
    if groups and len(table) > 2:
        ellipsis = "; ..." if groups[:max_shown] != groups else ""
        yield f"Trainable by {kind}: {'; '.join(groups[:max_shown])}{ellipsis}"


def _apply_style(text: str, style: str) -> str:
    return f"\x1b[{_ANSI_STYLES.get(style, '1;32')}m{text}\x1b[0m"


def _align_table(table: Table, *, has_labels: bool = False) -> list[str]:
    """Right-align all columns but the last and, with `has_labels`, the first."""
    widths, lines = [max(map(len, column)) for column in zip(*table, strict=True)], []
    for *cells, last in table:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=False)]
        if has_labels:
            padded[0] = cells[0].ljust(widths[0])
        lines.append("  ".join([*padded, last]).rstrip())
    return [_apply_style(lines[0], "heading"), *lines[1:]]
