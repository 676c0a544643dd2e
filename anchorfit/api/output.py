"""Results as text, JSON, YAML and files."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from anchorfit.api.inputs import Options, PathLike
from anchorfit.arrays import Fields
from anchorfit.detectors.presets import PRESETS
from anchorfit.errors import OptionError
from anchorfit.io.writing import FileContents, is_stream, require_writable, write_files
from anchorfit.report import Report, Result, Sweep
lazy from anchorfit.configs import native
lazy from anchorfit.report import html, json_data, plots, text, unmatched

_OUTPUT_KINDS = {"output": "yaml", "unmatched": "csv", "html": "html", "plot": ""}
# What the first bytes of an earlier output contain, whatever its name.
_SIGNATURES = {
    "csv": b"place,file,",
    "html": b"anchorfit report",
    "png": b"atplotlib",
    "svg": b"atplotlib",
}


def to_text(result: Result, *, colour: bool = False) -> str:
    """The report that the command line prints."""
    return text.render_text(result, colour=colour)


def to_json(result: Result) -> Fields:
    """The object that `--json` prints."""
    fields = json_data.render_json(result)
    return (
        fields | {"config": to_yaml(result)}
        if isinstance(result, Report) and result.fit
        else fields
    )


def to_yaml(report: Report, folder: PathLike | None = None) -> str:
    """The anchor config, with its paths relative to `folder` if that is given."""
    detector = report.detector
    # These are written even where they are the preset's own, so that the file is self-contained.
    config = replace(
        report.config,
        framework=detector.framework if len(PRESETS[detector.name]) > 1 else None,
        imgsz=detector.resize.imgsz,
        resize=detector.resize.mode,
        strides=detector.strides,
        anchors=detector.anchors,
    )
    return native.format_config(config, None if folder is None else Path(folder))


def save(result: Report | Sweep, path: PathLike) -> None:
    """Write the config (.yaml), the missed boxes (.csv), a plot (.png, .svg) or a page (.html)."""
    names = {".png": "plot", ".svg": "plot", ".html": "html"}
    if isinstance(result, Report):
        names |= {".yaml": "output", ".yml": "output", ".csv": "unmatched"}
    if (name := names.get(Path(path).suffix.lower())) is None:
        raise OptionError(f"{path}: the name must end in one of {', '.join(names)}.")
    options = Options.from_arguments({name: path})
    validate_outputs(options)
    write_files(render_outputs(result, options))


def validate_outputs(options: Options) -> None:
    """Refuse, before any work, an output that cannot be written or would destroy another file."""
    outputs = _list_outputs(options)
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg"):
        raise OptionError(f"{options.plot}: the name of a plot must end in .png or .svg.")
    if len({path.resolve() for path, _ in outputs}) < len(outputs):
        raise OptionError("Two outputs name the same file.")
    for path, kind in outputs:
        require_writable(path)
        if not (is_stream(path) or _is_replaceable(path, kind)):
            description = "an anchorfit config" if kind == "yaml" else f"a {kind} report"
            raise OptionError(
                f"{path}: exists, and is not {description}, so it was not replaced. Write to "
                "another file; --write updates a model file in place."
            )
    _refuse_inputs(outputs, [options.hyp, Options(model=options.same_as).model_file])


def render_outputs(result: Report | Sweep, options: Options) -> FileContents:
    outputs, labels = _list_outputs(options), result.labels
    _refuse_inputs(outputs, labels.index_files)
    if options.plot:  # Only a plot may replace a PNG, and matplotlib may have drawn the images.
        _refuse_inputs(outputs, (f for f in labels.image_files if f.lower().endswith(".png")))
    return {path: _render_output(result, kind, path) for path, kind in outputs}


def _list_outputs(options: Options) -> list[tuple[Path, str]]:
    paths = ((getattr(options, name), kind) for name, kind in _OUTPUT_KINDS.items())
    return [(path, kind or path.suffix.lower()[1:]) for path, kind in paths if path]


def _is_replaceable(path: Path, kind: str) -> bool:
    """Whether the file that `path` resolves to is absent, empty, or an output of this kind."""
    if not os.path.exists(path) or not path.stat().st_size:
        return True
    if kind == "yaml":
        return native.is_native_config(path)
    with path.open("rb") as file:
        has_signature = _SIGNATURES[kind] in file.read(2048)
    # No label or model file has these suffixes, but an image may be a PNG.
    return has_signature or (kind != "png" and path.resolve().suffix.lower() == f".{kind}")


def _refuse_inputs(outputs: list[tuple[Path, str]], inputs: Iterable[PathLike | None]) -> None:
    existing = [path for path, _ in outputs if os.path.isfile(path)]
    for source in filter(None, inputs if existing else ()):
        for path in existing:
            if os.path.exists(source) and os.path.samefile(source, path):
                raise OptionError(f"{path}: is an input of this run. Write to another file.")


def _render_output(result: Report | Sweep, kind: str, path: Path) -> bytes:
    if kind in ("png", "svg"):
        return plots.render_plot(result, kind)
    if isinstance(result, Sweep) or kind == "html":
        content = html.render_page(result)
    elif kind == "csv":
        content = unmatched.render_csv(result)
    else:
        content = to_yaml(result, None if is_stream(path) else path.parent)
    return content.encode(errors="backslashreplace")
