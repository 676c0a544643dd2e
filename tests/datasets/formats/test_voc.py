import pytest

from anchorfit import LabelError
from tests.data import (
    encode_image,
    write_file,
)
from tests.datasets.helpers import (
    assert_standard_boxes,
    format_voc,
    get_issues,
    read_paths,
    write_voc,
)

PART = (
    "<part><name>head</name>"
    "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
)


def test_parts_and_tag_order_change_nothing():
    labels = read_paths(write_voc(extra=PART))
    assert_standard_boxes(labels)
    assert labels.class_names == ("cat", "dog")


def test_difficult_boxes_are_excluded_unless_requested():
    write_voc()
    write_file("Annotations/img_9.xml", format_voc("<difficult> 1 </difficult>"))
    assert_standard_boxes(read_paths("."), images=9, skipped=3)
    assert_standard_boxes(read_paths(".", difficult=True))


def test_a_size_of_zero_falls_back_on_the_image():
    write_voc(size=(0, 0))
    for index in range(10):
        write_file(f"JPEGImages/img_{index}.jpg", encode_image())
    assert_standard_boxes(read_paths("Annotations"))


def test_image_sets_choose_the_split():
    write_voc()
    write_file("ImageSets/Main/train.txt", "img_0\r\nimg_1\r\nimg_2\r\n")
    write_file("ImageSets/Main/val.txt", "img_3\n")
    write_file("ImageSets/Main/cat_train.txt", "img_4  1\n")
    assert_standard_boxes(read_paths("."), images=3)
    assert_standard_boxes(read_paths("Annotations", split="val"), images=1)
    assert_standard_boxes(read_paths("ImageSets/Main/val.txt"), images=1)
    everything = read_paths("Annotations")
    assert_standard_boxes(everything)
    assert "--split train" in str(get_issues(everything)["split"])


def test_an_invalid_file_is_counted_and_named():
    write_voc()
    write_file("Annotations/z.xml", format_voc()[:50])
    labels = read_paths(".")
    assert_standard_boxes(labels, skipped=1)
    assert "z.xml" in str(get_issues(labels)["unreadable-file"])


def test_names_in_a_legacy_encoding_stay_apart():
    text = '<?xml version="1.0" encoding="GBK"?>' + format_voc().replace("cat", "猫").replace(
        "dog", "狗"
    )
    assert len(read_paths(write_file("a.xml", text.encode("gbk"))).class_names) == 2


@pytest.mark.parametrize("encoding", ["ISO-8859-1", "windows-1252", "UTF-16"])
def test_a_declared_encoding_gives_the_names_of_a_clean_file(encoding):
    text = format_voc().replace("cat", "café")
    write_file(
        "Annotations/a.xml", f'<?xml version="1.0" encoding="{encoding}"?>{text}'.encode(encoding)
    )
    write_file("Annotations/b.xml", text)
    assert read_paths(".").class_names == ("café", "dog")


@pytest.mark.parametrize("name", ["default", "Test", "my_task"])
def test_the_only_image_set_is_read(name):
    write_voc()
    write_file(f"ImageSets/Main/{name}.txt", "img_0\nimg_1\n")
    write_file(
        f"ImageSets/Main/cat_{name.rpartition('_')[2].replace('task', 'train')}.txt", "img_4 1\n"
    )
    labels = read_paths(".")
    assert_standard_boxes(labels, images=2)
    assert labels.split == name


def test_a_file_of_millions_of_tags_is_refused():
    with pytest.raises(LabelError, match="limit of 2,000,000 tags"):
        read_paths(write_file("a.xml", f"<annotation>{'<a/>' * 2_000_000}</annotation>"))


def test_entities_are_refused():
    with pytest.raises(LabelError, match="entities"):
        read_paths(write_file("a.xml", '<!DOCTYPE a [<!ENTITY b "cc">]>' + format_voc()))


@pytest.mark.parametrize("shape", ["<robndbox><cx>3</cx></robndbox>", "<polygon/>", ""])
def test_an_object_without_a_bndbox_is_refused_by_name(shape):
    text = format_voc().replace("<object>", f"<object>{shape}</object><object>")
    with pytest.raises(LabelError, match=r"(?s)3 of 6.*no <bndbox>.*<robndbox>.*<polygon>"):
        read_paths(write_file("a.xml", text))
