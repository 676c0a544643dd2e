"""The most that anchorfit accepts. Each is far above real use; docs/limits.md lists them."""

MIB = 2**20

LABEL_FILE_BYTES = 32 * MIB  # one image's YOLO or VOC file
LABEL_FILE_LINES = 500_000
LABEL_FILE_VALUES = 4_000_000
XML_TAGS = 2_000_000  # tags and attributes in one VOC file
INVALID_RECORDS = 100_000  # lines of a list or an NDJSON file; consecutive objects of a COCO file
LIST_FILE_BYTES = 16 * 1024 * MIB  # an image list or an NDJSON file
COCO_FILE_BYTES = 64 * 1024 * MIB
CONFIG_FILE_BYTES = 4 * MIB  # any YAML, .data or .cfg file
CHECKPOINT_PICKLE_BYTES = 64 * MIB  # the pickle inside a checkpoint, without the weights
CHECKPOINT_PICKLE_STEPS = 1_000_000  # its instructions, each of which may build an object
LINE_BYTES = 16 * MIB  # a YOLO row, a line of a list or an NDJSON record
NESTING = 64  # levels of YAML, or of directories
YAML_VALUES = 250_000  # with aliases expanded
ANCHORS = 256  # shapes in one detector
TILES = 20_000_000  # in one data set; also the boxes on them
INPUT_SIDE_PX = 16_384
IMAGE_SIDE_PX = 10_000_000
GENERATIONS = 10_000
SWEEP_SETTINGS = 256
