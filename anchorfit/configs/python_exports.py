"""Python source for torchvision and MMDetection 3, which have no config file that can be read."""

import numpy as np

from anchorfit.configs import Framework, IncompatibleError
from anchorfit.configs.config import get_matcher_settings
from anchorfit.configs.rows import format_number, format_row
from anchorfit.detectors import Detector
from anchorfit.detectors.presets import get_preset

_TORCHVISION = '''\
# A state_dict holds no anchors. Build the model with this file for inference too.
from torchvision.models.detection.anchor_utils import {generator}

anchor_generator = {generator}(
    {generator_arguments},
)


def build_model(backbone, num_classes, **options):
    """The backbone must give feature maps of strides {strides}."""
    import torch
    from torchvision.models import detection

    {hook}# Most of torchvision's builder functions take no generator, so this uses the class.
    return detection.{architecture}(
        backbone,
        num_classes=num_classes,
        {model_arguments},
        **options,
    )

'''
_PRETRAINED_MODEL = '''
def build_pretrained_model(num_classes, weights="DEFAULT", **options):
    """The COCO model with these anchors. Layers whose shape changes start from random values."""
    import torch
    from torchvision.models import detection

    pretrained = detection.{builder}(weights=weights)
    backbone = pretrained.backbone
{p2_level}    model = build_model(backbone, num_classes, **options)
    shapes = {{name: value.shape for name, value in model.state_dict().items()}}
    state = pretrained.state_dict()
    for name in [name for name in state if state[name].shape != shapes.get(name)]:
        del state[name]
    model.load_state_dict(state, strict=False)
    return model
'''
_P2_LEVEL = """\
    # Add P2, of stride 4, below the pretrained pyramid.
    backbone.body.return_layers = {f"layer{n + 1}": str(n) for n in range(4)}
    for blocks, size in (backbone.fpn.inner_blocks, 1), (backbone.fpn.layer_blocks, 3):
        blocks.insert(0, torch.nn.Sequential(torch.nn.Conv2d(256, 256, size, padding=size // 2)))
"""
_STRIDE_CHECK = """
# torchvision has no pretrained model of this kind with these strides. Pass your own backbone.
def check_strides(_, inputs):
    images, maps = inputs
    cells = [-(-images.tensors.shape[-1] // stride) for stride in {strides}]
    if [level.shape[-1] for level in maps] != cells:
        raise ValueError("These anchors were fitted for a backbone with strides {strides}.")
"""
# What each builder passes to the model's class, which a model made without it would lose.
_BUILDER_ARGUMENTS = {
    "fasterrcnn_mobilenet_v3_large_fpn": "rpn_score_thresh=0.05",
    "fasterrcnn_mobilenet_v3_large_320_fpn": """\
rpn_pre_nms_top_n_test=150,
        rpn_post_nms_top_n_test=150,
        rpn_score_thresh=0.05""",
    "ssd300_vgg16": "image_mean=[0.48235, 0.45882, 0.40784],\n        image_std=[1 / 255] * 3",
    "ssdlite320_mobilenet_v3_large": """\
head=detection.ssdlite.SSDLiteHead(
            detection._utils.retrieve_out_channels(backbone, (320, 320)),
            anchor_generator.num_anchors_per_location(),
            num_classes,
            lambda channels: torch.nn.BatchNorm2d(channels, eps=0.001, momentum=0.03),
        ),
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
        score_thresh=0.001,
        nms_thresh=0.55,
        detections_per_img=300,
        topk_candidates=300""",
}


def _format_torchvision(detector: Detector) -> str:
    preset, anchors = get_preset(detector.name, "torchvision"), detector.anchors.to_mapping()
    if detector.grid.center != preset.grid.center:
        raise IncompatibleError("has no offset for anchor centres")
    strides, (longest, short) = list(detector.strides), detector.resize.imgsz
    low, high = map(format_number, get_matcher_settings(detector)["iou_thresholds"])
    prefix = "rpn_" if detector.two_stage else ""
    arguments = [f"{prefix}anchor_generator=anchor_generator"]
    parameters = [f"{key}={format_row(values)}" for key, values in anchors.items()]
    if "sizes" in anchors:
        generator = "AnchorGenerator"
        arguments += [f"{prefix}bg_iou_thresh={low}", f"{prefix}fg_iou_thresh={high}"]
        arguments += [f"min_size={short}", f"max_size={longest}"]
    elif low == high:
        generator = "DefaultBoxGenerator"
        parameters += [] if detector.grid.spacing == "exact" else [f"steps={strides}"]
        arguments += [f"size={longest, short}", f"iou_thresh={high}"]
    else:
        raise IncompatibleError("has one IoU threshold for SSD, not two")
    if detector.builder in _BUILDER_ARGUMENTS:
        arguments.append(_BUILDER_ARGUMENTS[detector.builder])
    has_p2 = detector.strides == (preset.finer_stride, *preset.strides)
    if detector.builder and (has_p2 or detector.strides == preset.strides):
        hook, template = "", _PRETRAINED_MODEL
    else:
        hook = "anchor_generator.register_forward_pre_hook(check_strides)\n    "
        template = _STRIDE_CHECK
    return (_TORCHVISION + template).format(
        generator=generator,
        generator_arguments=",\n    ".join(parameters),
        strides=strides,
        hook=hook,
        architecture=detector.architecture,
        model_arguments=",\n        ".join(arguments),
        builder=detector.builder,
        p2_level=_P2_LEVEL if has_p2 else "",
    )


def _format_mmdet(detector: Detector) -> str:
    strides, stock_strides = list(detector.strides), list(get_preset(detector.name).strides)
    if strides != stock_strides:  # Its generator takes any strides, whatever maps the neck gives.
        raise IncompatibleError(f"gives {detector.name} strides {stock_strides}, not {strides}")
    sizes, ratios = detector.anchors.to_mapping().values()
    bases, scales = [row[0] for row in sizes], np.divide(sizes[-1], sizes[-1][0])
    if len(set(ratios)) > 1 or not np.allclose(sizes, np.outer(bases, scales)):
        raise IncompatibleError("shares scales and ratios among its levels, unlike this config")
    # `center_offset` would be a fraction of the base size, not of the stride.
    centers = np.outer(strides, [detector.grid.center] * 2)
    training = "allowed_border=-1"  # Anchors that cross the border train too, as scored.
    if thresholds := get_matcher_settings(detector).get("iou_thresholds"):
        low, high = map(format_number, thresholds)
        training = f"assigner=dict(neg_iou_thr={low}, pos_iou_thr={high}), {training}"
    return f"""\
# Fitted for Resize(scale={detector.resize.imgsz}, keep_ratio=True).
model = dict(
    {"rpn_head" if detector.two_stage else "bbox_head"}=dict(
        anchor_generator=dict(
            _delete_=True,  # An inherited octave_base_scale conflicts with scales.
            type='AnchorGenerator',
            strides={strides},
            base_sizes={format_row(bases)},
            scales={format_row(scales)},
            ratios={format_row(ratios[0])},
            centers={format_row(centers)},
        )
    ),
    train_cfg=dict({f"rpn=dict({training})" if detector.two_stage else training}),
)
"""


FRAMEWORKS = [
    Framework("torchvision", default_detector="retinanet", format_export=_format_torchvision),
    Framework("mmdet", default_detector="retinanet", format_export=_format_mmdet),
]
