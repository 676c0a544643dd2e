"""Each detector as its authors or its framework ship it. docs/detectors.md gives the sources."""

from collections.abc import Iterator
from dataclasses import replace

from anchorfit.arrays import Row
from anchorfit.detectors import BoxFilter, Detector, Gate, GridConventions, Resize
from anchorfit.detectors.anchors import (
    FreeAnchors,
    LayerAnchors,
    ProductAnchors,
    PyramidAnchors,
    SsdAnchors,
    compute_octave_scales,
)
from anchorfit.detectors.box_coders import (
    BoxCoder,
    CornerBoxCoder,
    DarknetBoxCoder,
    FcosBoxCoder,
    Yolov5BoxCoder,
)
from anchorfit.detectors.grid_matchers import AtssMatcher, FcosMatcher, IouMatcher
from anchorfit.detectors.yolo_matchers import BestShapeMatcher, RatioMatcher
from anchorfit.errors import OptionError

_V3 = [10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]
_V4 = [12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146], [142, 110, 192, 243, 459, 401]
_TINY = [10, 14, 23, 27, 37, 58], [81, 82, 135, 169, 344, 319]
_P6 = (
    [19, 27, 44, 40, 38, 94],
    [96, 68, 86, 152, 180, 137],
    [140, 301, 303, 264, 238, 542],
    [436, 615, 739, 380, 925, 792],
)
_V2_CELLS = "0.57273 0.677385 1.87446 2.06253 3.33843 5.47434 7.88282 3.52778 9.77052 9.16828"

_YOLOV5 = Detector(
    name="yolov5",
    framework="yolov5",
    resize=Resize("letterbox", (640, 640), is_square=True),
    strides=(8, 16, 32),
    anchors=FreeAnchors.from_rows(_V3),
    matcher=RatioMatcher(),
    box_coder=Yolov5BoxCoder(),
    grid=GridConventions(orders_in_cells=True),
    box_filter=BoxFilter(min_side_px=2, max_aspect=100),
    scale_range=(0.5, 1.5),
    objectives=("training", "shape"),
    was_trained=True,
    finer_stride=4,
    targets=("yolov5", "yolov7"),
    has_hyp=True,
)
_YOLOV3 = Detector(
    name="yolov3",
    framework="darknet",
    resize=Resize("stretch", (416, 416)),
    strides=(8, 16, 32),
    anchors=_YOLOV5.anchors,
    matcher=BestShapeMatcher(),
    box_coder=DarknetBoxCoder(),
    grid=GridConventions(
        equal_counts=False, reorders_levels=False, one_box_per_anchor=True, joins_levels=True
    ),
    box_filter=BoxFilter(min_side_px=0.9999, max_boxes=200),  # It keeps exactly 1 px.
    scale_range=(0.714, 1.4),  # what `random=1` does to the input
    targets=("darknet", "keras-yolo3"),
)
_YOLOV3_TINY = replace(
    _YOLOV3, name="yolov3-tiny", strides=(16, 32), anchors=FreeAnchors.from_rows(_TINY)
)
_KERAS_YOLO3 = replace(
    _YOLOV3,
    framework="keras-yolo3",
    resize=Resize("letterbox", (416, 416)),
    grid=replace(_YOLOV3.grid, fixed_masks=True),
    box_filter=BoxFilter(max_boxes=20),
    scale_range=(0.25, 2.0),
)
_YOLOS = [
    _YOLOV5,
    replace(
        _YOLOV5,
        name="yolov5-p6",
        resize=replace(_YOLOV5.resize, imgsz=(1280, 1280)),
        strides=(8, 16, 32, 64),
        anchors=FreeAnchors.from_rows(_P6),
        was_trained=False,
        finer_stride=None,
    ),
    replace(
        _YOLOV5,
        name="yolov7",
        framework="yolov7",
        grid=GridConventions(),
        anchors=FreeAnchors.from_rows(_V4),
        box_filter=BoxFilter(min_side_px=2, max_aspect=20),
        scale_range=(0.1, 2.0),
        objectives=("shape", "training"),  # Its loss selects positives by the predictions.
        was_trained=False,
        finer_stride=None,
    ),
    replace(
        _YOLOV3,
        name="yolov2",
        strides=(32,),
        gate=Gate(0.92),  # Its five stock anchors reach only 0.95 on COCO val2017.
        anchors=FreeAnchors.from_rows([[round(32 * float(side), 6) for side in _V2_CELLS.split()]]),
        grid=replace(_YOLOV3.grid, sizes_in_cells=True),
    ),
    _YOLOV3,
    _KERAS_YOLO3,
    _YOLOV3_TINY,
    replace(
        _KERAS_YOLO3,
        name="yolov3-tiny",
        strides=(16, 32),
        # It never trains its anchor 0.
        anchors=replace(FreeAnchors.from_rows(_TINY), masks=((1, 2, 3), (3, 4, 5))),
    ),
    replace(
        _YOLOV3,
        name="yolov4",
        resize=Resize("stretch", (608, 608)),
        anchors=FreeAnchors.from_rows(_V4),
        matcher=BestShapeMatcher(iou_thresh=(0.213,)),
    ),
    # With the masks of yolov4-tiny-custom.cfg, the file that people train from.
    replace(_YOLOV3_TINY, name="yolov4-tiny", scale_range=(0.667, 1.5)),
]

_BASES = (32, 64, 128, 256, 512)
_OCTAVES = [tuple(round(base * 2 ** (step / 3), 6) for step in range(3)) for base in _BASES]
_PYRAMID = (8, 16, 32, 64, 128)
_MMDET_GRID = GridConventions(0, pad_to=32, shared_scales=True)
_WEIGHTED_CODER = BoxCoder((10, 10, 5, 5))


def _build_product(*sizes_px: Row, h_over_w: Row = (0.5, 1.0, 2.0)) -> ProductAnchors:
    return ProductAnchors(sizes_px, (h_over_w,) * len(sizes_px))


def _port_to_frameworks(
    torchvision: Detector, mmdet_matcher: IouMatcher, anchors: ProductAnchors | None = None
) -> list[Detector]:
    """The detector in torchvision, Detectron2 and MMDetection."""
    common = replace(
        torchvision,
        resize=replace(torchvision.resize, rounding="nearest"),
        anchors=anchors or torchvision.anchors,
        was_trained=False,
    )
    detectron2 = replace(
        common,
        framework="detectron2",
        resize=replace(common.resize, short_sides=(640, 672, 704, 736, 768, 800)),
        grid=GridConventions(0, pad_to=32, sizes_outermost=True),
    )
    mmdet = replace(
        common,
        framework="mmdet",
        grid=replace(_MMDET_GRID, free_bases=True),
        matcher=mmdet_matcher,
        finer_stride=None,
    )
    return [torchvision, detectron2, mmdet]


_MMDET_RPN_MATCHER = IouMatcher(
    iou_thresholds=(0.3, 0.7), forcing="ties-to-box", min_forced_iou=0.3
)
# The gates below lie under what the stock anchors score on COCO val2017.
_RPN = Detector(
    name="faster-rcnn-fpn",
    framework="torchvision",
    resize=Resize("short-side", (1333, 800), "floor"),
    strides=(4, 8, 16, 32, 64),
    anchors=_build_product(*zip(_BASES)),
    matcher=IouMatcher(iou_thresholds=(0.3, 0.7)),
    box_coder=BoxCoder(),
    grid=GridConventions(0, pad_to=32, spacing="floor", round_half_sides=True),
    gate=Gate(0.9),
    objectives=("training", "shape"),
    was_trained=True,
    targets=("torchvision", "detectron2", "mmdet"),
    architecture="FasterRCNN",
    builder="fasterrcnn_resnet50_fpn",
    two_stage=True,
)
_RETINANET = replace(
    _RPN,
    name="retinanet",
    strides=_PYRAMID,
    anchors=_build_product(*(tuple(map(int, sizes)) for sizes in _OCTAVES)),
    matcher=IouMatcher(),
    finer_stride=4,
    architecture="RetinaNet",
    builder="retinanet_resnet50_fpn",
    two_stage=False,
)
_MOBILENET = replace(
    _RPN,
    name="faster-rcnn-mobilenet",
    builder="fasterrcnn_mobilenet_v3_large_fpn",
    strides=(32, 32, 64),  # The last two stages of its backbone have the same stride.
    anchors=_build_product(*(_BASES,) * 3),
    objectives=("shape",),
    was_trained=False,
    targets=("torchvision",),
)
_SSD300 = Detector(
    name="ssd300",
    framework="torchvision",
    resize=Resize("stretch", (300, 300), is_fixed=True),
    strides=(8, 16, 32, 64, 100, 300),
    anchors=SsdAnchors(
        (0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05), ((2,), (2, 3), (2, 3), (2, 3), (2,), (2,))
    ),
    matcher=IouMatcher(iou_thresholds=(0.5, 0.5), forcing="first-to-box"),
    box_coder=_WEIGHTED_CODER,
    grid=GridConventions(equal_counts=False, normalized_corners=True),
    gate=Gate(0.82, 0.3),
    targets=("torchvision",),
    architecture="ssd.SSD",
    builder="ssd300_vgg16",
)
_ATSS = Detector(
    name="atss",
    framework="mmdet",
    resize=Resize("short-side", (1333, 800), "nearest"),
    strides=_PYRAMID,
    anchors=_build_product(*((8 * stride,) for stride in _PYRAMID), h_over_w=(1.0,)),
    matcher=AtssMatcher(),
    box_coder=_WEIGHTED_CODER,
    grid=replace(_MMDET_GRID, single_square=True),
    gate=Gate(0.96),
    targets=("mmdet",),
)
_GRID_DETECTORS = [
    *_port_to_frameworks(
        replace(
            _RPN,
            name="faster-rcnn",
            resize=Resize("short-side", (1000, 600), "floor"),
            strides=(16,),
            anchors=_build_product((128, 256, 512)),
            gate=Gate(0.5, 0.05),
            objectives=("shape",),
            was_trained=False,
            builder="",
        ),
        _MMDET_RPN_MATCHER,
    ),
    *_port_to_frameworks(_RPN, _MMDET_RPN_MATCHER),
    *_port_to_frameworks(
        replace(
            _RPN,
            name="mask-rcnn",
            architecture="MaskRCNN",
            builder="maskrcnn_resnet50_fpn",
            was_trained=False,
        ),
        _MMDET_RPN_MATCHER,
    ),
    _MOBILENET,
    replace(
        _MOBILENET,
        name="faster-rcnn-mobilenet-320",
        builder="fasterrcnn_mobilenet_v3_large_320_fpn",
        resize=Resize("short-side", (640, 320), "floor"),
        gate=Gate(0.73, 0.2),
    ),
    *_port_to_frameworks(_RETINANET, IouMatcher(forcing="ties-to-box"), _build_product(*_OCTAVES)),
    _SSD300,
    replace(
        _SSD300,
        name="ssdlite320",
        builder="ssdlite320_mobilenet_v3_large",
        resize=replace(_SSD300.resize, imgsz=(320, 320)),
        strides=(16, 32, 64, 107, 160, 320),  # for maps of 20, 10, 5, 3, 2 and 1
        anchors=SsdAnchors((0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0), ((2, 3),) * 6),
        grid=replace(_SSD300.grid, spacing="exact"),
        gate=Gate(0.5, 0.05),
    ),
    _ATSS,
    replace(
        _ATSS,
        name="fcos",
        framework="torchvision",
        resize=_RPN.resize,
        anchors=_build_product(*zip(_PYRAMID), h_over_w=(1.0,)),
        matcher=FcosMatcher(),
        box_coder=FcosBoxCoder(),
        grid=replace(_RPN.grid, single_square=True),
        objectives=(),
        targets=(),
    ),
]

_OCTAVE_ANCHORS = PyramidAnchors((4.0,) * 5, compute_octave_scales(3), (1.0, 2.0, 0.5))
_UNFORCED_MATCHER = IouMatcher(min_forced_iou=2)
_ARGMAX_MATCHER = IouMatcher(iou_thresholds=(0.5, 0.5), forcing="first-to-box", first_box_wins=True)


# The variant, its input size and anchor_scale, its gate in automl and, if it is there, in zylo117.
_EFFICIENTDETS = """\
d0     512  4  0.81 0.3   0.67 0.15
d1     640  4  0.86 0.4   0.73 0.2
d2     768  4  0.89 0.5   0.77 0.3
d3     896  4  0.9  0.5   0.8  0.35
d4    1024  4  0.92 0.5   0.83 0.4
d5    1280  4  0.93 0.5   0.86 0.5
d6    1280  4  0.93 0.5   0.86 0.5
d7    1536  5  0.93 0.5   0.85 0.5
lite0  320  3  0.77 0.2
lite1  384  3  0.81 0.3
lite2  448  3  0.85 0.35
lite3  512  4  0.81 0.3
lite4  640  4  0.86 0.4
"""


def _iter_efficientdets() -> Iterator[Detector]:
    for variant, side, anchor_scale, *gates in map(str.split, _EFFICIENTDETS.splitlines()):
        anchors = replace(_OCTAVE_ANCHORS, anchor_scale=(float(anchor_scale),) * 5)
        automl = Detector(
            name=f"efficientdet-{variant}",
            framework="automl",
            resize=Resize("letterbox", (int(side), int(side)), "floor", is_centered=False),
            strides=_PYRAMID,
            anchors=anchors,
            matcher=_ARGMAX_MATCHER,
            box_coder=BoxCoder(),
            grid=GridConventions(spacing="exact", sizes_outermost=True),
            gate=Gate(*map(float, gates[:2])),
            box_filter=BoxFilter(max_boxes=100),
            finer_stride=4,
            targets=("automl",),
        )
        yield automl
        if gates[2:]:
            yield replace(
                automl,
                framework="zylo117",
                resize=replace(automl.resize, rounding="exact", is_fixed=True),
                anchors=replace(anchors, aspect_ratios=((1.0, 1.0), (1.4, 0.7), (0.7, 1.4))),
                matcher=_UNFORCED_MATCHER,
                grid=replace(
                    automl.grid, anchor_scale="fixed", free_scales=True, ratio_form="pair"
                ),
                gate=Gate(*map(float, gates[2:])),
                box_filter=BoxFilter(),
                finer_stride=None,
                targets=("zylo117",),
            )


_SSD_MOBILENET = Detector(
    name="ssd-mobilenet",
    framework="tensorflow",
    resize=Resize("stretch", (300, 300), "nearest", is_centered=False),
    strides=(16, 32, 64, 128, 256, 512),
    anchors=LayerAnchors((0.2, 0.35, 0.5, 0.65, 0.8, 0.95), (1.0, 2.0, 0.5, 3.0, 0.3333)),
    matcher=_ARGMAX_MATCHER,
    box_coder=_WEIGHTED_CODER,
    grid=GridConventions(spacing="exact", equal_counts=False),
    gate=Gate(0.73, 0.2),
    box_filter=BoxFilter(max_boxes=100),
    targets=("tensorflow",),
)
_PORTS = [
    Detector(
        name="retinanet",
        framework="keras-retinanet",
        resize=Resize("short-side", (1333, 800)),
        strides=_PYRAMID,
        anchors=replace(_OCTAVE_ANCHORS, aspect_ratios=(0.5, 1.0, 2.0)),
        matcher=_UNFORCED_MATCHER,
        box_coder=CornerBoxCoder((5, 5, 5, 5)),
        grid=GridConventions(whole_bases=True, free_scales=True, ratio_form="h/w"),
        gate=Gate(0.85),
        finer_stride=4,
        targets=("keras-retinanet",),
    ),
    Detector(
        name="mask-rcnn",
        framework="matterport",
        resize=Resize("short-side", (1024, 800), "nearest", pads_to_square=True),
        strides=_RPN.strides,
        anchors=PyramidAnchors((8.0,) * 5, (1.0,), (0.5, 1.0, 2.0)),
        matcher=_RPN.matcher,
        box_coder=_WEIGHTED_CODER,
        grid=GridConventions(0, whole_bases=True, joins_levels=True),
        gate=_RPN.gate,
        targets=("matterport",),
        two_stage=True,
    ),
    *_iter_efficientdets(),
    _SSD_MOBILENET,
    replace(
        _SSD_MOBILENET,
        name="ssd-fpnlite",
        resize=replace(_SSD_MOBILENET.resize, imgsz=(320, 320)),
        strides=_PYRAMID,
        anchors=replace(_OCTAVE_ANCHORS, scales=compute_octave_scales(2)),
        grid=GridConventions(centers_if_divisible=True, anchor_scale="shared"),
        finer_stride=4,
    ),
]

# Name -> the detector in each framework that has it, the default first.
PRESETS: dict[str, list[Detector]] = {}
for _preset in _YOLOS + _GRID_DETECTORS + _PORTS:
    PRESETS.setdefault(_preset.name, []).append(_preset)


def get_preset(name: str, framework: str | None = None) -> Detector:
    if name not in PRESETS:
        raise OptionError(
            f"There is no detector named {name!r}. Choose from: {', '.join(PRESETS)}."
        )
    for preset in PRESETS[name]:
        if framework in (None, preset.framework):
            return preset
    known = " or ".join(preset.framework for preset in PRESETS[name])
    raise OptionError(
        f"{name} follows the conventions of {known}, not {framework}. Leave out --framework."
    )
