"""Parse many YOLO files at once into rows of numbers. Only irregular files go line by line."""

import re
import struct
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
lazy import msgspec

from anchorfit import limits
from anchorfit.arrays import Floats, Ints
from anchorfit.errors import LabelError
from anchorfit.io.files import decode_text
from anchorfit.labels import Issue

_MIN_JSON_VALUES = 5_000  # Fewer are parsed in less time than msgspec takes to import.
_PLAIN_BYTES = b"0123456789.eE+- \t\n"
# Maps separators to a space and all other bytes to x, so that values can be counted.
_VALUE_MASK = bytes(b"x "[byte <= 32 or byte >= 128 or byte in b',;"'] for byte in range(256))
_NUMBER = r"[+-]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|nan|inf(?:inity)?)"
_NUMERIC_ROW = rf"(?ai)\s*(?:(?>{_NUMBER})(?:\s+|$))*+"
# The offsets, from a row's end, of the spaces before four values such as 0.123456.
_FIXED_OFFSETS = np.array([[-36], [-27], [-18], [-9]])

_NOT_NUMBERS = Issue(
    "unusable",
    "not-numbers",
    "the row has text; a YOLO row is a class number, then cx cy w h as fractions of the image",
)
_ENCODING = Issue("quirk", "encoding", "a byte order mark, or characters other than ASCII")
_SEPARATORS = Issue("quirk", "separators", "commas, semicolons or quotes between the values")
_COMMENT = Issue("quirk", "comment", "a # comment")
_BLANK_LINE = Issue("quirk", "blank-line", "an empty line between rows")
_SPACES_LINE = Issue("quirk", "spaces-line", "a line of spaces between rows")
_FLOAT_CLASS = Issue("quirk", "float-class", "a class number with a decimal point")

type _Bytes = NDArray[np.uint8]
# All values; each row's length, file index and line number; and the issues.
type _Parsed = tuple[Floats, Ints, Ints, Ints, list[Issue]]


def parse_texts(texts: list[bytes], paths: list[str]) -> _Parsed:
    for text, path in zip(texts, paths, strict=True):
        if len(text) > limits.LABEL_FILE_LINES:  # No shorter file can exceed a limit.
            _check_limits(text, path)
    if b"\r" in b"".join(texts):
        texts = [
            t if b"\0" in t else t.replace(b"\r\n", b"\n").replace(b"\r", b"\n") for t in texts
        ]
    with suppress(ValueError):
        return _parse_plain_texts(texts, paths, [])
    with suppress(ValueError):
        return _parse_irregular_texts(texts, paths, validate_all=False)
    return _parse_irregular_texts(texts, paths, validate_all=True)  # There is a value like 1.2.3.


def _parse_irregular_texts(texts: list[bytes], paths: list[str], *, validate_all: bool) -> _Parsed:
    texts, issues = list(texts), []
    for index, path in enumerate(paths):
        if validate_all or texts[index].translate(None, _PLAIN_BYTES):
            texts[index], file_issues = _normalize_text(texts[index], path, validate_all)
            issues += [replace(issue, images=np.array([index])) for issue in file_issues]
    return _parse_plain_texts(texts, paths, issues, strict=False)


def _check_limits(text: bytes, path: str) -> None:
    """Memory use is proportional to lines and values, and either takes only a byte or two."""
    max_values = limits.LABEL_FILE_VALUES
    if max(text.count(b"\n"), text.count(b"\r")) > limits.LABEL_FILE_LINES:
        problem = f"has more than the limit of {limits.LABEL_FILE_LINES:,} lines"
    elif max(map(len, text.splitlines()), default=0) > limits.LINE_BYTES:
        problem = f"a line is longer than the limit of {limits.LINE_BYTES // limits.MIB} MiB"
    elif text.translate(_VALUE_MASK, b"\0").count(b"x ") > max_values:
        problem = f"has more than the limit of {max_values:,} values"
    else:
        return
    raise LabelError(f"{path}: {problem}. Check that this is one image's label file.")


def _parse_plain_texts(
    texts: list[bytes], paths: list[str], text_issues: list[Issue], *, strict: bool = True
) -> _Parsed:
    """Raise ValueError unless the texts are numbers and spaces; with `strict`, also on `nan`."""
    joined = b"\n".join([b"", *texts, b""])
    data = np.frombuffer(joined, np.uint8)
    newlines = np.flatnonzero(data == ord("\n"))
    first_line = np.searchsorted(newlines, np.cumsum([0, *map(len, texts)]) + range(len(texts) + 1))
    line_file = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(first_line))
    line_number = (np.arange(len(line_file)) - first_line[line_file] + 1).astype(np.int32)
    is_empty = np.diff(newlines) == 1
    rows = np.flatnonzero(~is_empty)
    if (values := _parse_fixed_width(data, newlines[rows] + 1, newlines[rows + 1])) is not None:
        length, decimal_rows = np.full(len(rows), 5), rows[:0]
    else:
        if strict and joined.translate(None, _PLAIN_BYTES):
            raise ValueError("the text has other bytes than digits, signs and spaces")
        is_space = data <= ord(" ")
        separators = np.flatnonzero(is_space[:-1] > is_space[1:])  # The byte before each value.
        values = _parse_values(data, separators)
        first_value = np.searchsorted(separators, newlines)
        rows = np.flatnonzero(counts := np.diff(first_value))
        length, classes = counts[rows], values[first_value[rows]]
        after_class = separators[first_value[rows]] + 2 + (classes >= 10) + (classes >= 100)
        decimal_rows = rows[(data.take(after_class, mode="clip") == ord(".")) & (classes < 1000)]
    file = line_file[rows]
    gaps = rows[:-1][(np.diff(rows) > 1) & (np.diff(file) == 0)] + 1
    gaps = gaps[data[newlines[gaps] + 1] != ord("\v")]  # See `_normalize_text`.
    issues = list(text_issues)
    for issue, lines in (
        (_BLANK_LINE, gaps[is_empty[gaps]]),
        (_SPACES_LINE, gaps[~is_empty[gaps]]),
        (_FLOAT_CLASS, decimal_rows),
    ):
        issues += issue.locate_items(
            lines, lambda line: f"{paths[line_file[line]]}:{line_number[line]}", line_file[lines]
        )
    return values, length, file, line_number[rows], issues


def _parse_fixed_width(data: _Bytes, starts: Ints, ends: Ints) -> Floats | None:
    """Parse rows of a class under 1,000 and four values with six decimals, or return None.

    labelImg, CVAT and Darknet's tools write such rows. Each value is eight bytes, which are
    converted as one integer. The result is that of `float`: both operands of the division are
    exact, so the quotient is correctly rounded.
    """
    spaces = ends + _FIXED_OFFSETS
    class_widths = spaces[0] - starts
    if not len(starts) or class_widths.min() < 1 or class_widths.max() > 3:
        return None
    powers = np.arange(3)[:, None]
    class_digits = (data.take(spaces[0] - 1 - powers) - ord("0")) * (powers < class_widths)
    words = np.ndarray(len(data) - 8, "<u8", data, offset=1, strides=1)[spaces]
    words ^= int.from_bytes(b"0.000000", "little")  # Each byte becomes its digit, and the point 0.
    # The sum sets the top bit of a digit above 9, and of anything but a point in the second byte.
    is_invalid = (words | words + 0x7676767676767F76) & 0x8080808080808080
    if is_invalid.any() or class_digits.max() > 9 or (data.take(spaces) != ord(" ")).any():
        return None
    words += (words & 0xFF) * 0xFF  # This moves the integer digit over the point.
    # Combine adjacent digits into numbers of 2, 4 and 8 digits.
    words = (words * 10 + (words >> 8)) & 0x00FF00FF00FF00FF
    words = (words * 100 + (words >> 16)) & 0x0000FFFF0000FFFF
    words = (words * 10_000 + (words >> 32)).astype(np.uint32)
    return np.vstack([(class_digits * 10**powers).sum(axis=0), words / 1e6]).ravel("F")


def _parse_values(data: _Bytes, separators: Ints) -> Floats:
    """With commas inserted, most files are JSON, which msgspec parses faster than `float` does."""
    if len(separators) >= _MIN_JSON_VALUES:
        document = data.copy()
        document[separators] = ord(",")
        document[[separators[0], -1]] = ord("["), ord("]")
        with suppress(msgspec.DecodeError):  # JSON forbids .5, +1, 007 and nan.
            values = msgspec.json.decode(document.data, type=list[float])
            return np.frombuffer(struct.Struct(f"{len(values)}d").pack(*values))
    return np.fromiter(map(float, data.tobytes().split()), np.float64)


def _normalize_text(data: bytes, path: str, validate: bool) -> tuple[bytes, list[Issue]]:
    """Rewrite a file as numbers and spaces, keeping its line numbers."""
    text = decode_text(data).replace("\r\n", "\n").replace("\r", "\n")
    quirks = [] if data.isascii() and b"\0" not in data else [_ENCODING]
    if "#" in text:
        text = re.sub(r"#.*", "\v", text)
        quirks.append(_COMMENT)
    if re.search('[,;"]', text):
        text = text.replace(";", " ").replace('"', " ")
        # With no decimal point anywhere, and spaces between the values, a comma is a decimal comma.
        is_decimal = "." not in text and re.search(r"[0-9],[0-9]+[ \t]+[0-9]+,[0-9]", text)
        text = text.replace(",", "." if is_decimal else " ")
        quirks.append(_SEPARATORS)
    issues = [*quirk.locate_items([path]) for quirk in quirks]
    plain_text = text.encode(errors="replace")
    if not (validate or plain_text.translate(None, _PLAIN_BYTES)):
        return plain_text, issues
    lines, invalid_numbers = re.sub(r"[^\S \n\v]", " ", text).split("\n"), []
    for index, line in enumerate(lines):
        if not re.fullmatch(_NUMERIC_ROW, line):
            lines[index] = "\v"  # Whitespace that marks a removed line, as opposed to a blank one.
            invalid_numbers.append(index + 1)
    issues += _NOT_NUMBERS.locate_items(invalid_numbers, lambda number: f"{path}:{number}")
    return "\n".join(lines).encode(), issues
