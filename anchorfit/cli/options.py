"""Option types, and the options that several commands share."""

import math
from collections.abc import Callable
from typing import Any

import click

lazy from anchorfit.detectors.presets import PRESETS

type Command = Callable[..., Any]
type Decorator = Callable[[Command], Command]


class _PresetOption(click.Option):
    """Its help lists the presets, which are imported only if the help is shown."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        names = {
            "detector": PRESETS,
            "framework": [*(d.framework for d in ds) for ds in PRESETS.values() if len(ds) > 1],
        }
        self.help = (self.help or "").format(", ".join(dict.fromkeys(names[str(self.name)])))
        return super().get_help_record(ctx)


def build_number_parser(count: int) -> Callable[[str], tuple[float, ...]]:
    def parse_numbers(text: str) -> tuple[float, ...]:
        values = tuple(map(float, text.split(",")))
        if len(values) != count or not all(map(math.isfinite, values)):
            raise click.BadParameter(f"give {count} numbers with commas between them.")
        return values

    return parse_numbers


def parse_counts(text: str) -> list[int]:
    """3,6,9 or 1-15."""
    counts: list[int] = []
    for item in text.split(","):
        first, _, last = item.partition("-")
        if not (span := range(int(first), int(last or first) + 1)):
            raise click.BadParameter(f"the range {item} must be ascending.")
        counts += span[:1000]
    return counts


def _combine_options(*options: Decorator) -> Decorator:
    def apply_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


def build_flag(name: str, description: str) -> Decorator:
    return click.option(name, is_flag=True, help=description)


labels = click.argument("labels", nargs=-1, required=True)
framework = click.option(
    "--framework",
    cls=_PresetOption,
    metavar="NAME",
    help="Whose conventions the detector follows, where there is a choice: {}.",
)
imgsz = click.option(
    "--imgsz", metavar="SIZE", help="The network's input: 640, or 640x384 with the width first."
)
strides = click.option(
    "--strides", metavar="LIST", help="Of each level, finest first, such as 4,8,16,32."
)
anchor_t = click.option("--anchor-t", type=float, help="YOLO's limit on side ratios.  [default: 4]")
json = build_flag("--json", "Print the report as one JSON object.")
overlap = click.option(
    "--overlap",
    type=float,
    help="Of neighbouring tiles, as a fraction of the side.  [default: 0.2]",
)
scoring = _combine_options(
    imgsz,
    click.option(
        "--tile", type=int, metavar="SIDE", help="Score tiles of this many source pixels."
    ),
    overlap,
    build_flag("--ceiling", "Prove a bound on the fitness of any anchors."),
    click.option(
        "--unmatched",
        metavar="FILE.csv",
        help="List every box that will not train, with the cause.",
    ),
)
searching = _combine_options(
    click.option(
        "--model",
        metavar="FILE",
        help="Take the detector and the current anchors from a framework's file, or a config.",
    ),
    click.option("--seed", type=int, help="Seed of the search.  [default: 0]"),
    click.option(
        "--objective",
        type=click.Choice(["training", "shape"]),
        help="What trained best, or what covers the boxes best.  [default: by detector]",
    ),
)
detector = _combine_options(
    click.option(
        "--detector", cls=_PresetOption, metavar="NAME", help="One of {}.  [default: yolov5]"
    ),
    framework,
    click.option(
        "--resize",
        type=click.Choice(["letterbox", "stretch", "short-side"]),
        help="Override the detector's resize rule.",
    ),
    strides,
    anchor_t,
    click.option("--hyp", metavar="FILE", help="A YOLOv5 or YOLOv7 hyperparameter file."),
    click.option(
        "--min-recall", type=float, help="The gate: the trainable fraction must be above this."
    ),
    click.option(
        "--min-class-recall", type=float, help="The gate for each class of 10 boxes or more."
    ),
)
reading = _combine_options(
    click.option("--split", metavar="NAME", help="Which split to read.  [default: train]"),
    click.option("--images", metavar="DIR", help="Where the images are, if not beside the labels."),
    click.option("--source-size", metavar="WxH", help="The size of images that cannot be found."),
    click.option(
        "--rows",
        type=click.Choice(["box", "polygon", "pose"]),
        help="What long YOLO rows are, where that is ambiguous.",
    ),
    build_flag("--difficult", "Keep VOC's difficult boxes."),
    build_flag("--skip-bad", "Continue even if over 5% of the rows are unusable."),
)
reporting = _combine_options(
    click.option("--plot", metavar="FILE", help="Draw the result as .png or .svg."),
    click.option("--html", metavar="FILE", help="Write the report as one self-contained page."),
    json,
)
