"""Self-contained HTML, with no script and no external resource: a page, or a notebook fragment."""

from base64 import b64encode
from os.path import basename
from typing import Any

import jinja2

from anchorfit.findings import escape_control_characters, format_count
from anchorfit.report import Report, Sweep, plots, tables
from anchorfit.report.unmatched import collect_crops


def render_page(result: Report | Sweep) -> str:
    panels = plots.select_panels(result)
    causes = collect_crops(result) if isinstance(result, Report) else []
    images = {title: plots.render_panels(result, {title: panels[title]}, "svg") for title in panels}
    return _render_template("page.html", result, causes=causes, images=images)


def render_fragment(result: Report | Sweep) -> str:
    """Its styles are inline, so that they do not affect the host page."""
    image = plots.render_panels(result, plots.select_panels(result), "png")
    return _render_template("fragment.html", result, image=image)


def _render_template(name: str, result: Report | Sweep, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anchorfit.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "base64": lambda data: b64encode(data).decode(),
        "basename": basename,
        "count_of": format_count,
        "one_line": escape_control_characters,
        "text": _sanitize_text,
    }
    template = environment.get_template(name)
    return template.render(values, result=result, is_sweep=isinstance(result, Sweep), tables=tables)


def _sanitize_text(text: str, max_length: int = 6000) -> str:
    """Escape control characters except line breaks, and elide the middle of a long text."""
    text, half = "\n".join(map(escape_control_characters, text.split("\n"))), max_length // 2
    return text if len(text) <= max_length else f"{text[:half]}...{text[-half:]}"
