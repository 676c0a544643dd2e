import pytest
import yaml

import anchorfit
from anchorfit import ConfigError
from anchorfit.configs import read_config
from tests import data, models

HALVE = "[-1, 1, Conv, [8, 3, 2]]"
OWN = "[-1, 1, MyStage, [8]]"
ROWS = [[5, 6], [30, 40], [100, 200]]


def write_model(layers, inputs, head="Detect", anchors=data.STOCK, arguments="[nc, anchors]"):
    lines = "".join(f"  - {layer}\n" for layer in layers)
    return data.write_file(
        "m.yaml",
        f"anchors: {anchors}\nbackbone:\n{lines}head: [[{inputs}, 1, {head}, {arguments}]]\n",
    )


@pytest.mark.parametrize(
    ("layer", "factor"),
    [
        ("Focus, [8, 3]", 2),
        ("Focus, [8, 3, 2]", 4),
        ("Stem, [8]", 4),
        ("nn.MaxPool2d, [4]", 4),
        ("nn.MaxPool2d, [2, 1, 0]", 1),
        ("DownC, [8]", 2),
        ("C3, [8, False]", 1),
        ("nn.Upsample, [None, 2, nearest]", 0.5),
    ],
)
def test_strides_follow_the_layers(layer, factor):
    path = write_model([HALVE, f"[-1, 1, {layer}]", HALVE, HALVE, HALVE], [2, 3, 4])
    assert read_config(path).strides == (4 * factor, 8 * factor, 16 * factor)


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (OWN, "MyStage"),
        ("[-1, 1, GhostBottleneck, [8, 16, 3, 2]]", "GhostBottleneck"),
        ("[-1, 3, Conv, [8, 3, 2]]", "Conv"),
        ("[-1, 1, nn.Upsample, [40]]", "nn.Upsample"),
    ],
)
def test_an_unknown_layer_stops_with_its_name_and_line(layer, name):
    with pytest.raises(ConfigError, match=f"m.yaml:4: `{name}`.*--strides"):
        read_config(write_model([HALVE, layer, HALVE, HALVE, HALVE], [2, 3, 4]))


@pytest.mark.parametrize("layer", ["[-1, 1, Conv, [8], extra]", "[[-1, 7], 1, Concat, [1]]"])
def test_nonstandard_layer_syntax_needs_only_the_strides(layer):
    path = write_model([OWN, layer, HALVE], [5, 6, 7])
    with pytest.raises(ConfigError, match="--strides"):
        read_config(path)
    assert read_config(path, strides=(4, 8, 16)).anchors.rows == data.STOCK


def test_cfg_stride_past_the_limit_is_refused():
    text = models.build_cfg().replace("[upsample]\n", "[maxpool]\nstride=2\n" * 2000)
    with pytest.raises(ConfigError, match="cannot follow the strides"):
        read_config(data.write_file("a.cfg", text))


@pytest.mark.parametrize(
    ("name", "text", "strides"),
    [
        ("m.yaml", models.YOLOV5, (4, 8, 16)),
        ("m.cfg", models.build_cfg(), (8, 16)),
        ("d2.yaml", models.DETECTRON2, (4, 8, 16, 32, 64)),
    ],
    ids=["yolov5", "darknet", "detectron2"],
)
def test_strides_that_contradict_known_layers_are_refused(name, text, strides):
    with pytest.raises(ConfigError, match=r"has the strides \[(8|16), .* --strides is"):
        read_config(data.write_file(name, text), strides=strides)


def test_strides_reach_the_second_file(run):
    fork = write_model([OWN, HALVE, HALVE], [0, 1, 2])
    other = data.write_file("b.yaml", fork.read_text().replace("[10, 13", "[11, 13"))
    assert run("check", fork, "--same-as", other, "--strides", "8,16,32").status == 1
    assert run("export", fork, "--into", other, "--strides", "8,16,32").status == 0
    assert run("check", fork, "--same-as", other, "--strides", "8,16,32").status == 0


def test_a_join_with_a_known_map_resolves_an_unknown_layer():
    path = write_model([HALVE, HALVE, OWN, "[[-1, 1], 1, Concat, [1]]", HALVE, HALVE], [3, 4, 5])
    assert read_config(path).strides == (4, 8, 16)


def test_an_unknown_head_stops_unless_strides_are_given():
    path = write_model([HALVE] * 5, [1, 2, 3, 4], "MyDetect")
    with pytest.raises(ConfigError, match=r"`MyDetect`.*--strides"):
        read_config(path)
    assert read_config(path, strides=(8, 16, 32)).anchors.rows == data.STOCK


def test_a_second_head_is_refused():
    path = write_model([*[HALVE] * 5, "[[1, 2, 3], 1, Detect, [nc, anchors]]"], [2, 3, 4])
    with pytest.raises(ConfigError, match="second head"):
        read_config(path)


def test_a_head_that_takes_no_anchors_is_refused():
    with pytest.raises(ConfigError, match="has none"):
        read_config(write_model([HALVE] * 5, [2, 3, 4], anchors=3, arguments="[nc]"))


def test_given_strides_are_finest_first_whatever_the_files_order():
    path = write_model([OWN, HALVE, HALVE], [2, 1, 0], anchors=data.STOCK[::-1])
    config = read_config(path, strides=(8, 16, 32))
    assert (config.anchors.rows, config.findings) == (data.STOCK, ())
    anchorfit.write_into(data.write_config(ROWS), path, strides=(8, 16, 32))
    assert yaml.safe_load(path.read_text())["anchors"] == ROWS[::-1]
    with pytest.raises(anchorfit.OptionError, match="ascending"):
        anchorfit.export(path, to="yolov5", strides=(32, 16, 8))
    with pytest.raises(ConfigError, match="3 levels, but --strides has 2"):
        read_config(path, strides=(8, 16))


def test_an_early_head_takes_every_output_convolution_last_first():
    out, back = "[-1, 1, nn.Conv2d, [na * (nc + 5), 1, 1]]", "[-2, 1, Conv, [8, 3, 2]]"
    config = read_config(
        write_model([*[HALVE] * 3, out, back, out, back, out], [], anchors=ROWS[::-1])
    )
    assert (config.strides, config.anchors.rows, config.findings) == ((8, 16, 32), ROWS, ())


def test_rows_without_layers_need_explicit_strides():
    rows = [*ROWS, [500, 600]]
    path = data.write_file("a.yaml", f"anchors: {rows}")
    with pytest.raises(ConfigError, match="--strides"):
        read_config(path)
    assert read_config(path, strides=(8, 16, 32, 64)).detector == "yolov5-p6"
    path.write_text(anchorfit.export(path, to="yolov5", strides=(4, 8, 16, 32)))
    assert (read_config(path).detector, read_config(path).strides) == ("yolov5", (4, 8, 16, 32))


def test_route_must_join_equal_strides():
    text = models.build_cfg().replace("stride=8", "stride=4\n[maxpool]\nstride=2")
    text = text.replace("[upsample]\n", "[upsample]\n[route]\nlayers=-1,1\n")
    assert read_config(data.write_file("a.cfg", text)).strides == (16, 32)
    with pytest.raises(ConfigError, match=r"a.cfg:22: `\[route\]`"):
        read_config(data.write_file("a.cfg", text.replace("layers=-1,1", "layers=-1,0")))


def test_an_unknown_darknet_layer_stops_unless_strides_are_given():
    path = data.write_file("a.cfg", models.build_cfg().replace("[maxpool]", "[focus]"))
    with pytest.raises(ConfigError, match=r"a.cfg:7: .*\[focus\].*--strides"):
        read_config(path)
    assert read_config(path, strides=(16, 32)).anchors.masks == ((0, 1, 2), (3, 4, 5))
