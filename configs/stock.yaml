# YOLOv5's stock anchors, which fail on the sample labels: anchorfit check configs/stock.yaml
anchorfit: 1
detector: yolov5
imgsz: [640, 640]
resize: letterbox
strides: [8, 16, 32]
anchors:
  - [10, 13, 16, 30, 33, 23]
  - [30, 61, 62, 45, 59, 119]
  - [116, 90, 156, 198, 373, 326]
labels: ../sample_labels
