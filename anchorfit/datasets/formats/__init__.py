"""One reader for each label format. This module names the formats that have no reader."""

import re
from dataclasses import replace

from anchorfit.io.files import LFS_POINTER, LFS_START, read_head
from anchorfit.labels import Issue

SUPPORTED_FORMATS = (
    "YOLO .txt, COCO .json, VOC .xml or NDJSON labels, a data.yaml, a .data file or an image list"
)
_CONVERT = "convert it to YOLO, COCO or VOC"
# A pattern for the start of a file, and its description with a remedy.
_KINDS = {
    re.escape(LFS_START): LFS_POINTER,
    r"PK\x03\x04|\x1f\\x8b|.?7zXZ\0|Rar!|(?s:.{257})ustar": "an archive; unpack it first",
    r"\\x93NUMPY": "a NumPy file or a trainer's cache; name the labels that it was made from",
    r"(?s:.*)image/(object|encoded)": f"a TensorFlow TFRecord file; {_CONVERT}",
    r"(.*\.[A-Za-z]+\s*\n){0,20}.*\.[A-Za-z]+ +(-?[\d.]+,){4}\d": (
        f"a keras-yolo3 label list, with x1,y1,x2,y2,class in pixels; {_CONVERT}"
    ),
    r"(?i:.*\bx_?min\b.*[,;].*\by_?max\b)|.*\.[A-Za-z]+(,[\d.]+){4},": (
        f"a CSV table of boxes, as TensorFlow, keras-retinanet and Open Images use; {_CONVERT}"
    ),
    r"[A-Za-z_]+( -?[\d.]+){14}": f"a KITTI label file; {_CONVERT}",
    r"imagesource:|(-?[\d.]+ ){8}[A-Za-z]": f"a DOTA label file; {_CONVERT}",
    r"(\d+,){5}\d+,[0-2],[0-2],?\r?\n": f"a VisDrone label file; {_CONVERT}",
    r"(?s:.*)<annotations[\s>]": "CVAT's own XML; export the task as YOLO, COCO or Pascal VOC",
    r'\s*\{(?s:.*)"shapes"\s*:': f"a LabelMe file; {_CONVERT}",
    r'(?s:.*)"(_via_|shape_attributes")': "a VGG Image Annotator file; export it as COCO",
    r'\s*\[(?s:.*)"result"\s*:': "a Label Studio file; export the project as YOLO, COCO or VOC",
    r'\s*\[(?s:.*)"coordinates"\s*:': f"a Create ML file; {_CONVERT}",
}


def identify_unsupported_file(path: str) -> str | None:
    head = read_head(path, 8192)[:2048]
    return next((kind for pattern, kind in _KINDS.items() if re.match(pattern, head)), None)


def append_file_kind(issue: Issue) -> Issue:
    """Extend the message if the issue's first location is a file of a known unsupported kind."""
    if issue.locations and issue.kind in ("unusable", "warning"):
        path = re.sub(r":\d+$|\0", "", issue.locations[0])
        if kind := identify_unsupported_file(path):
            return replace(issue, message=f"{issue.message}. The first is {kind}")
    return issue
