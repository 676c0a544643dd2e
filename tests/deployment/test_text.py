"""Made-up decoders in C, Python, JSON and lists of numbers, in the layouts of real ones."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anchorfit
from anchorfit.configs.config import Config, build_detector
from anchorfit.deployment import format_decoder_table
from anchorfit.detectors.anchors import FreeAnchors
from tests.data import STOCK, write_coco_boxes, write_config, write_file

OWN = [[7, 9, 14, 21, 29, 17], [27, 53, 58, 41, 51, 107], [101, 83, 149, 181, 341, 299]]
FRACTIONAL = [[7.3, 9.2, 13.6, 21, 29, 17], *OWN[1:]]  # OWN, before rounding
TINY = [10, 14, 23, 27, 37, 58, 81, 82, 135, 169, 344, 319]


def flatten_rows(rows):
    return [side for row in rows for side in row]


def split_pairs(row):
    return [row[offset : offset + 2] for offset in range(0, len(row), 2)]


def format_braces(values):
    return json.dumps(values).replace("[", "{").replace("]", "}")


def format_ncnn(rows, order=(0, 1, 2)):
    return "".join(
        "{\n    ncnn::Mat anchors(6);\n"
        + "".join(f"    anchors[{n}] = {side}.f;\n" for n, side in enumerate(rows[level]))
        + f"    propose(anchors, {8 << level}, input, found);\n}}\n"
        for level in order
    )


def format_luxonis(rows):
    masks = {"side20": [0, 1, 2], "side160": [6, 7, 8], "side40": [3, 4, 5]}
    meta = {"classes": 1, "anchors": flatten_rows(rows[::-1]), "anchor_masks": masks}
    return json.dumps({"note": 'a "5", 6', "nn_config": {"NN_specific_metadata": meta}}, indent=2)


def format_hailo(rows, **options):
    levels = [{"h": row[1::2], "w": row[::2], "stride": 8 << n} for n, row in enumerate(rows)]
    return json.dumps({"image_dims": [640, 384], "bbox_decoders": levels[::-1]}, **options)


LAYOUTS = {
    "rows.cc": lambda rows: (
        f"// int anchor[3][6] = {format_braces(STOCK)};\n"
        f"/* int anchor[] = {format_braces(STOCK)}; */\n"
        f'const char *help = "anchors = {format_braces(STOCK)}";\n'
        "int anchor_strides[] = {{8, 16, 32, 64}};\n"
        f"const int anchor[LEVELS][6] = {format_braces(rows)};\n"
    ),
    "flat.h": lambda rows: (
        f"static const float ANCHORS[2 * 9] =\r\n{format_braces(flatten_rows(rows))};\r\n"
    ),
    "pairs.cpp": lambda rows: (
        f"vector<vector<vector<float>>> anchors_{format_braces([*map(split_pairs, rows)])};"
    ),
    "macro.h": lambda rows: f"#define YOLO_ANCHORS \\\n  {format_braces(flatten_rows(rows))}\n",
    "numbered.c": lambda rows: "".join(
        f"const int anchor{n}[6] = {format_braces(rows[n])};\n" for n in (2, 0, 1)
    ),
    "by_stride.c": lambda rows: "".join(
        f"float anchors_stride{8 << n}[] = {format_braces(rows[n])};\n" for n in (2, 1, 0)
    ),
    "coarsest_first.hpp": lambda rows: (
        f"anchors = {format_braces(rows[::-1])};\nstrides = {{32, 16, 8}};"
    ),
    "layers.cpp": lambda rows: (
        "vector<YoloLayer> layers = {\n"
        + "".join(
            f'  {{"out{n}", {8 << n}, {format_braces(split_pairs(rows[n]))}}},\n' for n in (2, 1, 0)
        )
        + "};\n"
    ),
    "map.cpp": lambda rows: (
        "map<int, vector<int>> anchors = {"
        + ", ".join(f"{{{8 << n}, {format_braces(rows[n])}}}" for n in (1, 2, 0))
        + "};"
    ),
    "switched.c": lambda rows: (
        f"#if 0\n#ifdef A\n#endif\nint anchor[] = {format_braces(flatten_rows(STOCK))};\n"
        f"#else\nint anchor[] = {format_braces(flatten_rows(rows))};\n#endif\n"
    ),
    "ncnn.cpp": format_ncnn,
    "ncnn_coarsest_first.cpp": lambda rows: format_ncnn(rows, (2, 1, 0)),
    "one_a_line.txt": lambda rows: "".join(f"{side:.1f}\n" for side in flatten_rows(rows)),
    "keras.txt": lambda rows: ", ".join(map(str, flatten_rows(rows))) + "\n",
    "with_iou.txt": lambda rows: ", ".join(map(str, flatten_rows(rows))) + "\n0.71\n",
    "rows.csv": lambda rows: "# w, h\n" + "\n".join(map(str, rows)),
    "tensorrt.cfg": lambda rows: f"[net]\nwidth=640\nanchors={str(flatten_rows(rows))[1:-1]}\n",
    "luxonis.json": format_luxonis,
    "archive.json": lambda rows: json.dumps(
        {"model": {"heads": [{"metadata": {"anchors": [*map(split_pairs, rows)]}}]}}
    ),
    "sizes.json": lambda rows: json.dumps(
        {"anchors": {"strides": [32, 16, 8], "sizes": rows[::-1]}}
    ),
    "darknet.c": lambda rows: (
        f"float conv_bias[] = {{.5, 1, 2, 1}};\n"
        f"float biases[] = {format_braces(flatten_rows(rows))};"
    ),
    "masks.json": lambda rows: json.dumps(
        [{"anchors": flatten_rows(rows), "masks": [[6, 7, 8], [3, 4, 5], [0, 1, 2]]}]
    ),
    "hailo.json": lambda rows: format_hailo(rows, indent=4),
    "hailo_on_one_line.json": format_hailo,
    "bare.json": lambda rows: f" \n {rows}",
    "configuration.c": lambda rows: (
        "float anchor_ratios[] = {1, 2, 3, 4}, kAnchorScales[] = {2, 3, 4, 5};\n"
        f"int anchor_configuration[3][6] = {format_braces(rows)};"
    ),
    "masks.py": lambda rows: (
        f'"""Décodeur: anchors = {STOCK}"""\nraise SystemExit\n# anchors = {STOCK}\n'
        "def decode(outputs):\n    masks = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]\n"
        f"    name = '锚框'; anchors = {split_pairs(flatten_rows(rows))}\n"
    ),
    "numpy.py": lambda rows: (
        "class Decoder:\n    def __init__(self):\n"
        "        self.anchor_grid = np.zeros((1, 3, 80, 80, 2))\n"
        f"        self.anchors = np.array({rows[::-1]}, dtype='f4').reshape((3, 1, 3, 2))\n"
        "        self.stride = np.array([32., 16., 8.])\n"
    ),
    "normalized.py": lambda rows: (
        f"yolo_anchors = np.array({tuple(flatten_rows(rows))}, np.float32) / 640\n"
        "yolo_anchor_masks = np.array([[6, 7, 8], [3, 4, 5], [0, 1, 2]])\n"
    ),
    "buffer.py": lambda rows: f"self.register_buffer('anchors', torch.tensor({rows}).float())",
    "arguments.py": lambda rows: (
        f"args = {{'yolo_masks': [(6, 7, 8), (3, 4, 5), (0, 1, 2)],\n"
        f"    'yolo_anchors': {split_pairs(flatten_rows(rows))}, 'shape': (1, 255, 20, 20)}}"
    ),
    "by_stride.py": lambda rows: f"ANCHORS: dict = { {8 << n: rows[n] for n in (2, 0, 1)} }",
    "by_level.py": lambda rows: f"anchors = { {f'p{3 + n}': rows[n] for n in (2, 0, 1)} }",
    "records.py": lambda rows: "".join(
        f"heads.append(Head(anchors={rows[n]}, stride={8 << n}))\n" for n in (2, 0, 1)
    ),
    "keyword.py": lambda rows: f"mask_detector = Yolo('m.onnx', anchors={rows}, size=(640, 640))",
    "default.py": lambda rows: f"def decode(outputs, anchors={rows}, *, shape=(1, 3, 8, 8)): ...",
    "option.py": lambda rows: f"parser.add_argument('--anchors', default={flatten_rows(rows)})",
    "generator.py": lambda rows: (
        f"anchor_generator = dict(base_sizes={rows[::-1]}, strides=[32, 16, 8])"
    ),
}


def compare_with_file(model, name, text):
    return anchorfit.compare(model, write_file(name, text))[-1]


def apply_patch(message, path):
    """Replace the lines that the message gives."""
    lines = Path(path).read_text().splitlines()
    steps = re.findall(r"Paste this over lines? (\d+)(?: to (\d+))?:((?:\n  .*)+)", message)
    assert steps
    for top, bottom, new in reversed(steps):
        lines[int(top) - 1 : int(bottom or top)] = [line[2:] for line in new[1:].split("\n")]
    Path(path).write_text("\n".join(lines) + "\n")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_decoder_with_the_models_anchors_passes(name):
    finding = compare_with_file(OWN, name, LAYOUTS[name](OWN))
    assert (finding.severity, finding.message[-22:]) == ("info", "hold the same anchors.")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_stock_decoder_fails_until_its_lines_are_pasted(name):
    finding = compare_with_file(FRACTIONAL, name, LAYOUTS[name](STOCK))
    assert finding.severity == "error"
    assert "differ in 9 of 9 anchors" in finding.message
    apply_patch(finding.message, name)
    assert anchorfit.compare(FRACTIONAL, name)[-1].code == "same"


@pytest.mark.parametrize("name", LAYOUTS)
def test_swapped_sides_fail(name):
    swapped = [OWN[0], [53, 27, *OWN[1][2:]], OWN[2]]
    assert (
        "anchor 3 (stride 16): 27x53 against 53x27"
        in compare_with_file(OWN, name, LAYOUTS[name](swapped)).message
    )


def test_a_mismatch_exits_1_and_gives_the_location(run):
    outcome = run("check", "yolov5", "--same-as", write_file("a.cc", LAYOUTS["rows.cc"](OWN)))
    assert outcome.status == 1
    assert "a.cc:5 differ" in outcome.out
    assert f"const int anchor[LEVELS][6] = {format_braces(STOCK)};" in outcome.out


def test_floats_keep_their_fractions_and_integers_get_none():
    assert (
        "{7.3, 9.2, 13.6," in compare_with_file(FRACTIONAL, "a.h", LAYOUTS["flat.h"](STOCK)).message
    )
    assert "{{7, 9, 14," in compare_with_file(FRACTIONAL, "a.cc", LAYOUTS["rows.cc"](STOCK)).message
    assert (
        "[2] = 13.6f;\n      anchors[3] = 21.0f;"
        in compare_with_file(FRACTIONAL, "a.cc", format_ncnn(STOCK)).message
    )


def test_rounding_to_whole_pixels_passes_and_is_reported():
    finding = compare_with_file(FRACTIONAL, "a.cc", LAYOUTS["rows.cc"](OWN))
    assert finding.severity == "info"
    assert "rounding to whole pixels" in finding.message
    assert "4.1%" in finding.message  # 7 for 7.3


@pytest.mark.parametrize(
    ("exact", "rounded", "status"), [(3.5, 4, 1), (9.5, 10, 1), (7.4, 7, 1), (10.5, 10, 0)]
)
def test_rounding_fails_above_5_percent(run, exact, rounded, status):
    model = write_config([[exact, *OWN[0][1:]], *OWN[1:]])
    rows = [[rounded, *OWN[0][1:]], *OWN[1:]]
    for other in (
        write_file("a.cc", LAYOUTS["rows.cc"](rows)),
        write_config(rows, path="other.yaml"),
    ):
        assert run("check", model, "--same-as", other).status == status


def test_the_patch_does_not_round_beyond_the_tolerance():
    rows = [[3.5, *OWN[0][1:]], *OWN[1:]]
    message = compare_with_file(rows, "a.cc", LAYOUTS["rows.cc"](STOCK)).message
    assert "store the anchors as floats" in message
    assert "{{3.5, 9, 14," in message


def test_a_comparison_does_not_read_the_labels_of_the_config(run):
    assert (
        run("fit", write_coco_boxes((20, 60, 45)), "--generations", 0, "-o", "a.yaml").status == 0
    )
    write_file("a.h", run("export", "a.yaml", "--to", "c").out)
    Path("sizes.json").unlink()
    assert run("check", "a.yaml", "--same-as", "a.h").status == 0


def test_a_python_decoder_is_not_run():
    assert compare_with_file(OWN, "a.py", f"open('ran', 'w')\nanchors = {OWN}").code == "same"
    assert not Path("ran").exists()


@pytest.mark.parametrize("cast", [", dtype=np.int32)", ", int)", ").astype('int64')"])
def test_a_python_integer_array_truncates(cast):
    text = f"anchors = np.array({FRACTIONAL}{cast}"
    assert "13.6x21 against 13x21" in compare_with_file(FRACTIONAL, "a.py", text).message


@pytest.mark.parametrize("first", [8, 7.1])
def test_a_difference_that_is_not_rounding_fails(first):
    rows = [[first, *OWN[0][1:]], *OWN[1:]]
    assert (
        "differ in 1 of 9" in compare_with_file(FRACTIONAL, "a.h", LAYOUTS["flat.h"](rows)).message
    )


def test_an_int_array_drops_fractions_as_c_does():
    assert (
        "13.6x21 against 13x21"
        in compare_with_file(FRACTIONAL, "a.c", LAYOUTS["rows.cc"](FRACTIONAL)).message
    )


def test_levels_on_the_wrong_strides_fail():
    assert compare_with_file(OWN, "a.cpp", format_ncnn(OWN[::-1])).severity == "error"
    assert compare_with_file(OWN, "a.json", format_hailo(OWN[::-1])).severity == "error"
    text = f"int anchors[3][6] = {format_braces(OWN[::-1])}, strides[] = {{8, 16, 32}};"
    assert compare_with_file(OWN, "a.c", text).severity == "error"


def test_other_strides_or_counts_fail_and_list_the_models_anchors():
    message = compare_with_file("yolov5-p6", "a.json", format_hailo(STOCK)).message
    assert "a.json:1 differ in their anchors per level: [3, 3, 3, 3] against [3, 3, 3]" in message
    assert "stride 64: 436, 615, 739, 380, 925, 792" in message
    assert (
        "[3, 3, 3] against [6]" in compare_with_file(OWN, "a.txt", " ".join(map(str, TINY))).message
    )


def test_other_strides_fail():
    text = f"anchors = {OWN}\nstrides = [4, 8, 16]"
    assert "[8, 16, 32] against [4, 8, 16]" in compare_with_file(OWN, "a.py", text).message


def test_anchors_in_cells_are_named():
    cells = [[side / (8 << n) for side in row] for n, row in enumerate(OWN)]
    assert "in cells, not pixels" in compare_with_file(OWN, "a.h", LAYOUTS["flat.h"](cells)).message


@pytest.mark.parametrize(("finest", "code"), [([0, 1, 2], "same"), ([1, 2, 3], "mismatch")])
def test_masks_are_compared(finest, code):
    masks = [[3, 4, 5], finest]
    python = f"anchors = {TINY}\nmasks = {masks}"
    assert compare_with_file("yolov3-tiny", "a.py", python).code == code
    c = f"float anchors[] = {format_braces(TINY)};\nint masks[2][3] = {format_braces(masks)};"
    assert compare_with_file("yolov3-tiny", "a.c", c).code == code
    assert (
        compare_with_file(
            "yolov3-tiny", "a.json", json.dumps({"anchors": TINY, "masks": masks})
        ).code
        == code
    )


def test_masks_that_share_an_anchor_are_assumed_for_a_cfgs_line_but_not_for_code():
    shared = Config(
        "yolov3-tiny", anchors=FreeAnchors(tuple(split_pairs(TINY)), ((1, 2, 3), (3, 4, 5)))
    )
    assert compare_with_file(shared, "a.txt", ",".join(map(str, TINY))).code == "same"
    with pytest.raises(anchorfit.ConfigError, match="but not its masks"):
        compare_with_file(shared, "a.c", f"float anchors[] = {format_braces(TINY)};")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_files_encoding_does_not_matter(encoding):
    text = f"// 锚框\r\nint anchor[3][6] = {format_braces(OWN)};\r\n"
    assert compare_with_file(OWN, "a.c", text.encode(encoding)).code == "same"


TWO_SETS = f"#ifdef V7\nint anchor[] = {format_braces(flatten_rows(OWN))};\n"
TWO_SETS += f"#else\nint anchor[] = {format_braces(flatten_rows(STOCK))};\n#endif"


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("a.c", "float biases[] = {-1.5, 2, 3, 4};", "has no anchors"),
        ("a.c", "int anchor[] = {W0, H0, W1, H1};", "has no anchors"),
        ("a.c", TWO_SETS, "a.c:2: is not the only candidate for the anchors; see also a.c:4"),
        ("a.c", format_ncnn(STOCK) + format_ncnn(OWN), "not the only candidate"),
        ("a.c", f"int anchors[2][3][6] = {format_braces([STOCK, OWN])};", "not the only candidate"),
        (
            "a.c",
            f"int anchor[] = {format_braces(flatten_rows(STOCK))};\nanchor[3] = 5;",
            "a.c:2: sets only some",
        ),
        ("a.c", f"int anchor[3][6] = {format_braces(STOCK[::-1])};", "coarsest level first"),
        ("a.c", "{" * 9999, "has no anchors"),
        ("a.c", "x = {1, 2};" * 10_001, "limit of 10,000"),
        ("a.txt", "", "has no anchors"),
        ("a.txt", "10 13\n16 3O", "a.txt:2: has '3O'"),
        ("a.txt", "10 13 16", "3 numbers"),
        ("a.txt", "10 0", "must be positive"),
        ("a.txt", "0.1 0.2 " * 9, "fractions"),
        ("a.txt", "5 " * 9999, "limit of 256"),
        ("a.json", '{"anchors": [], "anchor_masks": {}}', "has no anchors"),
        ("a.json", '{\n"anchors": [1, 2', "is not valid JSON: Expecting ',' delimiter: line 2"),
        ("a.json", str([1] * 100_001), "limit of 100,000"),
        ("a.json", "[" * 99999, "is not valid JSON"),
        ("a.json", '{"anchors": [10, 13, 16, 30], "masks": [[2]]}', "masks are out of range"),
        ("a.json", '[{"w": [10, 13], "h": [9], "stride": 8}]', "2 widths but 1"),
        ("a.json", json.dumps([{"anchors": OWN}, {"anchors": STOCK}]), "not the only candidate"),
        ("a.py", "anchors = load('anchors.txt')", "has no anchors"),
        ("a.py", f"anchors = {STOCK}\nanchors = {OWN}", "a.py:1: is not the only candidate"),
        ("a.py", f"anchors = np.array({STOCK}) * 2", "computes them"),
        ("a.py", f"anchors = {STOCK}[::-1]", "computes them"),
        ("a.py", f"anchors = {STOCK}\nprint 'done'", "line 2"),
        ("a.py", "anchors = 1" + " + 1" * 9999, "cannot be parsed"),
        ("a.rknn", "RKNN\0\0", "cannot be read from a .rknn file"),
    ],
    ids=lambda value: value[:24],
)
def test_an_unreadable_or_ambiguous_decoder_exits_2_with_the_cause(run, name, text, reason):
    outcome = run("check", "yolov5", "--same-as", write_file(name, text))
    assert outcome.status == 2
    assert reason in outcome.err


@given(
    st.sampled_from(list(LAYOUTS)),
    st.floats(0, 1),
    st.integers(0, 9),
    st.text('{}[],."#-0e\n', max_size=3),
)
def test_a_corrupted_stock_decoder_never_passes_or_crashes(name, position, length, new):
    text, code = LAYOUTS[name](STOCK), "refused"
    offset = int(position * len(text))
    with suppress(anchorfit.AnchorfitError):
        code = compare_with_file(OWN, name, text[:offset] + new + text[offset + length :]).code
    assert code in ("refused", "mismatch")


@pytest.mark.parametrize(("target", "name"), [("c", "a.h"), ("text", "a.txt")])
@pytest.mark.parametrize(
    "model",
    [
        Config(anchors=FreeAnchors.from_rows(FRACTIONAL)),
        Config("yolov2"),
        Config("yolov5-p6"),
        Config(
            "yolov3-tiny", anchors=FreeAnchors(tuple(split_pairs(TINY)), ((1, 2, 3), (3, 4, 5)))
        ),
    ],
    ids=lambda model: model.detector,
)
def test_an_export_round_trips(model, target, name):
    message = compare_with_file(
        model, name, format_decoder_table(build_detector(model), target)
    ).message
    assert message.endswith("hold the same anchors.")


def test_text_is_one_number_a_line():
    assert format_decoder_table(build_detector(Config()), "text").split("\n") == [
        *map(str, flatten_rows(STOCK)),
        "",
    ]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_c_compiles_to_the_anchors():
    write_file(
        "a.h",
        format_decoder_table(
            build_detector(Config(anchors=FreeAnchors.from_rows(FRACTIONAL))), "c"
        ),
    )
    main = 'int main(void) { printf("%g %g", anchors[0][2], anchors[2][5]); }'
    write_file("a.c", f'#include <stdio.h>\n#include "a.h"\n{main}\n')
    subprocess.run(["cc", "-Wall", "-Werror", "a.c", "-o", "a"], check=True)
    assert subprocess.check_output(["./a"], text=True) == "13.6 299"


def test_anchors_without_a_decoder_form_are_refused():
    uneven = Config("yolov3-tiny", anchors=FreeAnchors.from_rows([TINY[:4], TINY[4:]]))
    with pytest.raises(anchorfit.ConfigError, match="as many anchors on every level"):
        format_decoder_table(build_detector(uneven), "c")
    with pytest.raises(anchorfit.ConfigError, match="only YOLO models"):
        format_decoder_table(build_detector(Config("retinanet")), "text")
    with pytest.raises(anchorfit.ConfigError, match="only YOLO models"):
        compare_with_file("retinanet", "a.c", format_ncnn(OWN))
