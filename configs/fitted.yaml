# Fitted to the sample labels, and passes: anchorfit check configs/fitted.yaml
anchorfit: 1
detector: yolov5
imgsz: [640, 640]
resize: letterbox
strides: [8, 16, 32]
anchors:  # w, h pairs in input pixels
  - [17, 17.6, 23, 24.4, 6.6, 105]
  - [8.8, 151, 172.8, 10.8, 261.7, 16.9]
  - [76.6, 42.6, 99, 66, 144.3, 75.5]
labels: ../sample_labels
