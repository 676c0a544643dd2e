"""Made-up model files and labels."""

import json
from pathlib import Path

import numpy as np

INI = """\
[anchor_parameters]
# sizes = 1 2 3 4 5
sizes   = 16 32 64 128 256
strides = 8 16 32 64 128
Ratios: .25 1
scales  = 1 1.5

[notes]
scales = unrelated
"""
HPARAMS = """\
# three kinds of bolt
num_classes: 4
image_size: 640x384  # the camera's aspect
anchor_scale: 2
aspect_ratios:
  - 1.0
  - 4.0
# This comment follows a block list.
max_instances_per_image: 300
"""
PROJECT = """\
project_name: bolts
anchors_scales: '[2 ** -1, 2 ** (1.0 / 3.0)]'  # two scales
anchors_ratios: "[(1.0, 1.0), (2, 0.25)]"
obj_list: ['bolt']
"""
_PIPELINE = """\
# A brace in a comment: {
model {
  ssd {
    image_resizer { fixed_shape_resizer { height: 320, width: 384 } }
    matcher: {
      argmax_matcher {
        matched_threshold: 0.6
        unmatched_threshold: 0.4
        force_match_for_each_row: true
      }
    }
    similarity_calculator { iou_similarity {} }
    anchor_generator {
      GENERATOR
        aspect_ratios: 1.0,  # square
        # aspect_ratios: 9.0
        aspect_ratios: 4.0  # wide
      }
    }
    feature_extractor { type: 'BACKBONE' }
  }
}
train_config { max_number_of_boxes: 5 }
train_input_reader: {
  label_map_path: "a}#\\"b" '.txt'
  max_number_of_boxes: 250
}
"""
SSD_PIPELINE = _PIPELINE.replace("BACKBONE", "ssd_mobilenet_v2_keras").replace(
    "GENERATOR", "ssd_anchor_generator {\n        min_scale: 0.25\n        max_scale: 0.75"
)
FPN_PIPELINE = _PIPELINE.replace("BACKBONE", "ssd_mobilenet_v2_fpn_keras").replace(
    "GENERATOR", "multiscale_anchor_generator {\n        anchor_scale: 3"
)
MODEL_FILES = {
    "config.ini": INI,
    "hparams.yaml": HPARAMS,
    "project.yml": PROJECT,
    "ssd.config": SSD_PIPELINE,
    "fpn.config": FPN_PIPELINE,
}


def write_text(path, text):
    Path(path).write_bytes(text.encode())
    return path


def write_wide_boxes(width=150, boxes_per_image=4):
    """A COCO file of 60 boxes that are ten times as wide as tall, which no stock anchor is."""
    rng = np.random.default_rng(0)
    images = [{"id": index, "width": 640, "height": 480} for index in range(60)]
    annotations = [
        {
            "id": index + 1,
            "image_id": index // boxes_per_image,
            "category_id": 1,
            "bbox": [*rng.uniform(0, 400, 2), side, side / 10],
        }
        for index, side in enumerate(rng.uniform(width, 1.5 * width, 60))
    ]
    return write_text("boxes.json", json.dumps({"images": images, "annotations": annotations}))
