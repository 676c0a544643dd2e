"""Readers of Python source, JSON and plain lists of numbers. Nothing is run.

A reader returns None for a file that is a model or a config, not a decoder.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from itertools import accumulate, chain, groupby, islice
from typing import Any

from anchorfit import limits
from anchorfit.configs.rows import get_free_anchors
from anchorfit.deployment.tables import (
    NUMBER_PATTERN,
    Number,
    SourceFile,
    Span,
    Table,
    apply_masks,
    build_number,
)
from anchorfit.detectors import Detector
from anchorfit.errors import ConfigError

_MAX_COMMAS = 100_000  # This bounds the size of the syntax tree.
_ARRAY_CONSTRUCTOR = re.compile(r"(?i)(array|tensor|constant|float32|list|tuple|dict)$")
_INTEGER_CAST = re.compile(r"\s*(,\s*(dtype\s*=\s*)?|\)\s*\.astype\()[\w.\"']*(int|long)")


def find_json_tables(file: SourceFile, detector: Detector) -> list[Table] | None:
    """JSON is also a Python expression, whose syntax tree gives the position of each number."""
    try:
        document = json.loads(file.text, parse_int=float)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file.path}: is not valid JSON: {error}.") from error
    if isinstance(document, dict) and document.keys() & {"anchorfit", "detector", "backbone"}:
        return None
    return find_python_tables(file, detector, is_json=True)


def find_python_tables(file: SourceFile, _: Detector, *, is_json: bool = False) -> list[Table]:
    if file.text.count(",") >= _MAX_COMMAS:
        raise ConfigError(
            f"{file.path}: has more than the limit of {_MAX_COMMAS:,} list items. Compare a copy "
            "that has only the decoder."
        )
    # Column offsets count UTF-8 bytes, so each other character becomes one ASCII character.
    code = re.sub(r"[^\t-~]", "_", file.text)
    # JSON may start with indentation, which Python accepts only after the opening bracket.
    code = re.sub(r"\A(\s+)([\[{])", r"\2\1", code)
    line_starts = list(accumulate((len(line) + 1 for line in code.split("\n")), initial=0))

    def get_span(node: Any) -> Span:
        return (
            line_starts[node.lineno - 1] + node.col_offset,
            line_starts[node.end_lineno - 1] + node.end_col_offset,
        )

    def parse_literal(node: ast.AST | None, truncates: bool = False) -> Any:
        """A Number, a tree of Numbers, or None."""
        match node:
            case ast.Constant(int() | float() as value):
                is_integer = truncates or (is_json and isinstance(value, int))
                return build_number(value // 1 if truncates else value, get_span(node), is_integer)
            case ast.List(items) | ast.Tuple(items) if items:
                tree = [parse_literal(item, truncates) for item in items]
                return None if None in tree else tree
        return None

    def iter_tables(node: Any, name: str, stride: float, is_computed: bool) -> Iterator[Table]:
        if isinstance(node, ast.List | ast.Tuple):
            start, end = get_span(node)
            if tree := parse_literal(node, bool(_INTEGER_CAST.match(code, end))):
                yield Table(name, tree, start, stride, is_computed)
                return
        children = _name_children(node, name)
        fields = {key.rpartition(".")[2]: child for key, child in children}
        if isinstance(number := parse_literal(fields.get("stride")), Number):
            stride, widths, heights = number, *map(parse_literal, map(fields.get, "wh"))
            if isinstance(widths, list) and isinstance(heights, list):  # Hailo's form
                start = get_span(node)[0]
                if len(widths) != len(heights):
                    raise ConfigError(
                        f"{file.format_location(start)}: has {len(widths)} widths but "
                        f"{len(heights)} heights. Give one of each for every anchor."
                    )
                yield Table("anchors", [*chain(*zip(widths, heights, strict=True))], start, stride)
        # A division normalizes by the input size or the stride, and the decoder reverses it.
        is_arithmetic = isinstance(node, ast.BinOp) and not isinstance(node.op, ast.Div)
        is_computed |= is_arithmetic or isinstance(node, ast.Subscript)
        for key, child in children:
            yield from iter_tables(child, key, stride, is_computed)

    try:
        name = "anchors" if is_json and '"' not in code else ""  # A bare list has no name.
        with warnings.catch_warnings(action="ignore"):  # about escape sequences
            return list(iter_tables(ast.parse(code), name, 0, False))
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise ConfigError(
            f"{file.path}: cannot be parsed: {error}. Compare a copy that has only the anchors, "
            "masks and strides, in Python 3 syntax."
        ) from error


def _name_children(node: ast.AST, name: str) -> list[tuple[str, Any]]:
    """Each child node, with the name of the variable, key or parameter that it is a value of."""
    match node:
        case ast.Assign([target, *_], value) | ast.AnnAssign(target, value=ast.expr() as value):
            return [(ast.unparse(target), value)]
        case ast.Dict(keys, values):
            names = [_join_names(name, str(getattr(key, "value", ""))) for key in keys]
            return list(zip(names, values, strict=True))
        case ast.arguments():
            parameters = reversed(node.posonlyargs + node.args + node.kwonlyargs)
            pairs = zip(parameters, reversed(node.defaults + node.kw_defaults), strict=False)
            return [(parameter.arg, default) for parameter, default in pairs if default]
        case ast.Call(function, arguments, keywords):
            # `np.array([...])` passes its name on, and `np.zeros((1, 3, 80, 80))` does not.
            inner = name if _ARRAY_CONSTRUCTOR.search(ast.unparse(function)) else ""
            match arguments:
                case [ast.Constant(str(key)), *_]:  # `add_argument("--anchors", default=[...])`
                    inner = key
            return [
                (name, function),
                *((inner, argument) for argument in arguments),
                *((_join_names(inner, keyword.arg or ""), keyword.value) for keyword in keywords),
            ]
    return [(name, child) for child in ast.iter_child_nodes(node)]


def _join_names(parent: str, key: str) -> str:
    """Keys such as "p3" and "sizes" extend the name of their container."""
    return key if re.search("(?i)anchor|mask", key) else f"{parent}.{key}"


def find_list_tables(file: SourceFile, detector: Detector) -> list[Table] | None:
    if re.search(r"(?m)^\w+:", file.text):  # YAML under another suffix
        return None
    anchors, numbers = get_free_anchors(detector), _parse_numbers(file, 0, len(file.text))
    lines = [list(line) for _, line in groupby(numbers, lambda n: file.get_line_number(n.span[0]))]
    # A cfg's own line, as keras-yolo3 keeps it. Darknet's gen_anchors.py adds the mean IoU below.
    if "," in file.text and len(numbers) - 1 <= len(lines[0]) == 2 * anchors.count:
        lines = apply_masks(lines[0], anchors.masks, file.path)
    is_per_level = [len(line) / 2 for line in lines] == anchors.per_cell
    return [Table("anchors", lines if is_per_level else numbers, numbers[0].span[0])]


def find_cfg_tables(file: SourceFile, _: Detector) -> Iterator[Table] | None:
    """Read the `anchors=` of a cfg that has no detection layer."""
    if re.search(r"(?i)\[[ \t]*(\w*yolo|region)[ \t]*\]", file.text):
        return None
    return (
        Table("anchors", _parse_numbers(file, *setting.span(1)), setting.start())
        for setting in re.finditer(r"(?m)^[ \t]*anchors[ \t]*=(.*)", file.text)
    )


def _parse_numbers(file: SourceFile, start: int, end: int) -> list[Number]:
    tokens = re.compile(r"#.*|([^\s,;\[\](){}#]+)").finditer(file.text, start, end)
    numbers = []
    for token in islice((token for token in tokens if token[1]), 2 * limits.ANCHORS + 2):
        if not re.fullmatch(NUMBER_PATTERN, token[1]):
            raise ConfigError(
                f"{file.format_location(token.start())}: has {token[1][:30]!r}, but a list of "
                "anchors has only numbers: width, height, width, height."
            )
        numbers.append(build_number(token[1], token.span(), token[1].isdigit()))
    if not numbers:
        raise ConfigError(f"{file.path}: has no anchors. List width, height, width, height.")
    return numbers
