# Three sizes at three aspect ratios, under the RPN's rule: positive from IoU 0.7, negative under 0.3.
#   anchorfit explain configs/nine-anchors.yaml --box 160,110,240,290 --at 200,200
anchorfit: 1
detector: faster-rcnn
strides: [16]
sizes:
  - [64, 128, 256]
aspect_ratios:
  - [0.5, 1, 2]
labels: ../sample_labels
