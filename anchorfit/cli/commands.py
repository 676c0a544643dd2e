"""The commands: each calls the library and prints what it returns."""

import os
import sys
from pathlib import Path
from typing import Any
lazy import json

import click

from anchorfit.cli import options
from anchorfit.errors import AnchorfitError
lazy from anchorfit import api
lazy from anchorfit.api import exporting, geometry, output, sweeping, tiling
lazy from anchorfit.api.inputs import Options
lazy from anchorfit.findings import escape_control_characters
lazy from anchorfit.io.writing import stage_files
lazy from anchorfit.report import Report, Result, Sweep, text


@click.command("fit")
@options.labels
@click.option(
    "-o", "--output", metavar="FILE", help="Write the config here, not to standard output."
)
@options.detector
@options.scoring
@options.searching
@click.option(
    "-n",
    "--num-anchors",
    type=int,
    help="The number of anchors: in total for YOLO, per cell otherwise.  [default: unchanged]",
)
@click.option(
    "--generations",
    type=int,
    help="The length of the search; for YOLO, 0 gives IoU k-means.  [default: 6]",
)
@options.build_flag("--stride-floor", "Keep each level's anchors at least a cell large.")
@options.build_flag("--whole-pixels", "Fit integers, for decoders that need them.")
@options.build_flag("--auto", "Keep the current anchors if they pass the gate, as AutoAnchor does.")
@options.build_flag("--force", "Output the fitted anchors whatever the verdict.")
@options.build_flag("--write", "On a verdict of USE, update the --model file.")
@click.option("--val", metavar="LABELS", help="Validation labels to score both sets of anchors on.")
@options.reading
@options.reporting
def run_fit(**arguments: Any) -> None:
    """Fit anchors to LABELS, report, and write the YAML config.

    LABELS is a directory, a data.yaml, a Darknet .data file, an image list, or a COCO, VOC or
    NDJSON file. The config goes to standard output, and the report to standard error. The exit
    status is 1 if no anchors pass the gate.

    \b
      anchorfit fit labels/ > anchors.yaml
      anchorfit fit data.yaml --model yolov5s.yaml --write
    """
    parsed = Options.from_arguments(
        arguments | ({"output": None} if arguments["output"] == "-" else {})
    )
    prints_config = not (parsed.output or parsed.json)
    redirected = Path("/dev/stdout").resolve()
    stdout_file = (
        Path(os.path.relpath(redirected))
        if prints_config and redirected.suffix in (".yaml", ".yml")
        else None
    )
    report, files = api.prepare_fit(parsed, stdout_file)
    with stage_files(files):  # The model file is replaced last.
        if parsed.json:
            _print_result(report, as_json=True)
        elif prints_config:
            print_text(output.to_yaml(report))
    if not parsed.json:
        _print_result(report, as_json=False, to_stderr=True)
    sys.exit(0 if report.ok and report.verdict.code != "fail" else 1)


@click.command("check", short_help="The gate: score anchors on labels, and exit 0 or 1.")
@click.argument("model", metavar="CONFIG")
@click.argument("labels", nargs=-1)
@options.detector
@options.scoring
@click.option(
    "--same-as",
    metavar="OTHER",
    help="Fail unless this model or decoder file has the same anchors.",
)
@click.option(
    "--nms-iou", type=float, help="For the fraction of boxes that NMS would remove.  [default: 0.5]"
)
@options.reading
@options.reporting
def run_check(**arguments: Any) -> None:
    """Score anchors on labels, and exit 0 if they pass the gate or 1 if not.

    CONFIG is an anchorfit config (- reads standard input), a detector's name, or a framework's own
    file, such as a YOLO model yaml or .pt, a Darknet .cfg or a Detectron2 yaml. LABELS defaults to
    those that the config names; with --same-as and no LABELS, only the anchors are compared.

    \b
      anchorfit check anchors.yaml && train
      anchorfit check best.pt --same-as postprocess.cc
    """
    parsed = Options.from_arguments(arguments)
    if parsed.same_as and not (parsed.labels or parsed.unmatched or parsed.plot or parsed.html):
        comparison = api.run_comparison(parsed)
        _print_result(comparison, as_json=parsed.json)
        sys.exit(0 if comparison.ok else 1)
    report, files = api.prepare_check(parsed)
    with stage_files(files):
        _print_result(report, as_json=parsed.json)
    sys.exit(0 if report.ok else 1)


@click.command("export")
@click.argument("model", metavar="CONFIG")
@click.option(
    "--to",
    metavar="TARGET",
    help="Print the anchors for this framework, or as `c` or `text` for a decoder.",
)
@click.option("--into", metavar="FILE", help="Put them into this model file.")
@options.build_flag("--force", "With --into, write anchors that fail the gate too.")
@options.framework
@options.strides
def run_export(to: str | None, into: str | None, **arguments: Any) -> None:
    """Give CONFIG's anchors to a framework, in its own syntax.

    \b
      anchorfit export anchors.yaml --to torchvision
      anchorfit export anchors.yaml --into yolov4-custom.cfg
    """
    parsed = Options.from_arguments(arguments)
    if to and not into:
        exported, findings = exporting.run_export(parsed, to)
        print_text(exported)
        for line in text.format_findings(findings):
            print_text(f"{line}\n", to_stderr=True)
    elif into and not to:
        edits, steps = exporting.prepare_write_into(parsed, Path(into))
        outcome = (
            f"Wrote the anchors into {into}." if edits else f"{into} has these anchors already."
        )
        with stage_files(edits):
            print_text("")  # A closed stream must fail before the file changes.
        print_text("\n".join([escape_control_characters(outcome), *text.format_steps(steps), ""]))
    else:
        raise click.UsageError("Give either --to TARGET or --into FILE.")


@click.command("sweep", short_help="Compare anchor counts, input sizes and tiling.")
@options.labels
@click.option(
    "-n",
    "--num-anchors",
    type=options.parse_counts,
    multiple=True,
    metavar="LIST",
    help="Anchor counts: 6,9,12 or 1-15.",
)
@click.option(
    "--imgsz",
    type=lambda text: text.split(","),
    multiple=True,
    metavar="LIST",
    help="Input sizes: 640,1280.",
)
@click.option(
    "--tile",
    type=options.parse_counts,
    multiple=True,
    metavar="LIST",
    help="Tile sides in source pixels; 0 is the whole image.",
)
@options.overlap
@options.detector
@options.searching
@options.reading
@options.reporting
def run_sweep(**arguments: Any) -> None:
    """Compare anchor counts, input sizes and tiling, and recommend one setting.

    \b
      anchorfit sweep labels/ -n 6,9,12 --imgsz 640,1280 --tile 0,1024
    """
    lists = {
        name: [*part for part in arguments.pop(name)] for name in ("num_anchors", "imgsz", "tile")
    }
    output.validate_outputs(parsed := Options.from_arguments(arguments))
    result = sweeping.run_sweep(arguments | lists)
    with stage_files(output.render_outputs(result, parsed)):
        _print_result(result, as_json=parsed.json)


@click.command("tile", short_help="Write the tiled data set that --tile scores.")
@options.labels
@click.option("--tile", type=int, required=True, metavar="SIDE", help="In source pixels.")
@options.overlap
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty directory.")
@options.reading
def run_tile(**arguments: Any) -> None:
    """Cut the images of LABELS into tiles, and write them with YOLO labels and a data.yaml.

    \b
      anchorfit tile data.yaml --tile 640 -o tiles/
    """
    splits = tiling.write_tiles(**arguments)
    lines = [*map(str, splits), f"Wrote {Path(arguments['output'], 'data.yaml')}."]
    if len(splits) == 1:
        lines.append("There is no validation split, so its `val` names the training tiles.")
    print_text("".join(f"{escape_control_characters(line)}\n" for line in lines))


@click.command("explain")
@click.argument("config")
@click.option(
    "--box",
    type=options.build_number_parser(4),
    required=True,
    metavar="X1,Y1,X2,Y2",
    help="In input pixels.",
)
@click.option(
    "--at",
    type=options.build_number_parser(2),
    metavar="X,Y",
    help="The anchors' centre.  [default: each at its best position]",
)
@options.framework
@options.imgsz
@options.anchor_t
@options.json
def run_explain(**arguments: Any) -> None:
    """Show one box against each anchor: IoU, label and offsets.

    \b
      anchorfit explain retinanet --box 160,110,240,290
    """
    as_json = arguments.pop("json")
    _print_result(geometry.explain(**arguments), as_json=as_json)


COMMANDS = [run_fit, run_check, run_export, run_sweep, run_tile, run_explain]


def print_text(content: str, *, to_stderr: bool = False) -> None:
    """Write and flush. click removes the colours unless the stream is a terminal."""
    name, stream = ("Standard error", sys.stderr) if to_stderr else ("Standard output", sys.stdout)
    try:
        if stream is None:
            raise OSError(None, "it is closed")
        click.echo(
            content, nl=False, err=to_stderr, color=False if os.environ.get("NO_COLOR") else None
        )
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AnchorfitError(f"{name} cannot be written: {error.strerror}.") from error


def _print_result(result: Result, *, as_json: bool, to_stderr: bool = False) -> None:
    if not as_json:
        print_text(output.to_text(result, colour=True), to_stderr=to_stderr)
        return
    print_text(json.dumps(output.to_json(result)) + "\n")
    if isinstance(result, Report | Sweep):  # so that a CI log is not empty
        print_text(text.format_verdict(result.verdict) + "\n", to_stderr=True)
