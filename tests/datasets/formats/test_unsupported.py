import pytest

from anchorfit import AnchorfitError
from tests.data import (
    write_file,
    write_yolo,
)
from tests.datasets.helpers import (
    read_paths,
)

LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1400\n"
FILES = [
    ("boxes.txt", "img/a.jpg 50,100,150,200,0 30,50,200,120,3\n", "keras-yolo3"),
    ("boxes.txt", "img/sky.jpg\nimg/a.jpg 50,100,150,200,0\n", "keras-yolo3"),
    (
        "a.txt",
        "Car 0.00 0 1.85 387.6 181.5 423.8 203.1 1.67 1.87 3.69 -16.5 2.39 58.5 1.57\n",
        "KITTI",
    ),
    ("a.txt", "684,8,273,116,1,4,0,0\n", "VisDrone"),
    ("a.txt", "imagesource:GoogleEarth\n1 1 9 1 9 9 1 9 plane 0\n", "DOTA"),
    ("a.csv", "filename,width,height,class,xmin,ymin,xmax,ymax\n", "CSV table"),
    ("a.xml", "<annotations><version>1.1</version></annotations>", "CVAT"),
    ("a.json", '{"version": "5", "shapes": []}', "LabelMe"),
    ("a.zip", b"PK\x03\x04\xff", "unpack"),
    *((name, LFS, "git lfs pull") for name in ("a.txt", "a.json", "a.xml")),
]


@pytest.mark.parametrize(("name", "content", "kind"), FILES)
def test_a_file_that_is_not_read_is_named_alone_and_in_its_directory(name, content, kind):
    path = write_file(f"d/{name}", content)
    for source in (path, "d"):
        with pytest.raises(AnchorfitError, match=kind):
            read_paths(source)


@pytest.mark.parametrize("name", ["images/img_0.jpg", "data.yaml"])
def test_other_files_may_be_lfs_pointers_too(name):
    write_yolo()
    write_file(name, LFS)
    with pytest.raises(AnchorfitError, match="git lfs pull"):
        read_paths(name if name == "data.yaml" else ".")
