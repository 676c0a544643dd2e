"""The tables of literal numbers in C or C++ source, found without compiling it."""

import re
from collections.abc import Iterator
from itertools import batched

from anchorfit import limits
from anchorfit.deployment.tables import (
    NUMBER_PATTERN,
    STRIDES,
    SourceFile,
    Table,
    Tree,
    build_number,
)
from anchorfit.detectors import Detector

_NOT_CODE = re.compile(
    r"""//(?:\\\n|.)*|/\*(?s:.*?)(?:\*/|\Z)|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])'|\\(?=\n)"""
)
_DIRECTIVE = re.compile(r"(?m)^([ \t]*#[ \t]*(if|ifdef|ifndef|elif|else|endif)\b(.*))")
_INDEXED_VALUE = rf"\s*((?:\[\s*[0-9]{{1,4}}\s*\])+)\s*=\s*({NUMBER_PATTERN})[fFuUlL]*\s*[;,]"
# Consecutive statements such as `name[0] = 10.f;`, up to the next with index 0.
_ASSIGNMENT_RUN = re.compile(rf"\b(\w++){_INDEXED_VALUE}(?:\s*\1(?!\s*\[\s*0){_INDEXED_VALUE})*")
# Braces around numbers only, or around such tables only: `{8, {10, 13}}` is a record.
_BRACED_LIST = r"\{(?:\s*+(?:%s)\s*+(?:,|(?=\}))){1,%d}+\s*+\}"
_TABLE = _FLAT_TABLE = _BRACED_LIST % (f"(?>{NUMBER_PATTERN})[fFuUlL]*", 2 * limits.ANCHORS)
for _ in range(4):
    _TABLE = f"{_FLAT_TABLE}|{_BRACED_LIST % (_TABLE, limits.ANCHORS)}"
_MAX_DECLARATION_LENGTH = 2000


def _strip_inactive_code(text: str) -> str:
    """Put spaces in place of comments, strings and what `#if 0` or `#if 1` excludes."""
    first, *sections = _DIRECTIVE.split(_NOT_CODE.sub(lambda match: " " * len(match[0]), text))
    parts = [first]
    branches = [(False, False)]  # the open ones: (is excluded, it or an earlier one is certain)
    for directive, keyword, condition, body in batched(sections, 4, strict=True):
        is_resolved = False
        if not keyword.startswith("if") and branches[1:]:
            is_resolved = branches.pop()[1]
        if keyword != "endif":
            is_excluded = branches[-1][0] or is_resolved or condition.strip() == "0"
            branches.append((is_excluded, is_resolved or condition.strip() == "1"))
        parts += [" " * len(directive), " " * len(body) if branches[-1][0] else body]
    return "".join(parts)


def iter_c_tables(file: SourceFile, detector: Detector) -> Iterator[Table]:
    code = _strip_inactive_code(file.text)
    for match in re.finditer(_TABLE, code):
        yield _parse_initializer(code, *match.span(), detector)
    for run in _ASSIGNMENT_RUN.finditer(code):
        matches = list(re.compile(_INDEXED_VALUE).finditer(code, *run.span()))
        tree = [build_number(m[2], m.span(2), m[2].isdigit()) for m in matches]
        is_partial = any(m[1].strip("[ ]") != str(index) for index, m in enumerate(matches))
        stride = _find_call_stride(code, run[1], run.end())
        yield Table(run[1], tree, run.start(), stride, is_computed=is_partial)


def _parse_initializer(code: str, start: int, end: int, detector: Detector) -> Table:
    statement = code[max(start - _MAX_DECLARATION_LENGTH, 0) : start].rpartition(";")[2]
    declaration = re.sub(r"(?s)\A.*[{}]|\[[^\[\]]*\]", "", statement)
    # The name precedes `=`, or else is the last word, except for a method such as push_back.
    target = declaration.rpartition("=")[0] or declaration
    target = re.sub(r"<[^<>]*>|\.(push_back|emplace_back|assign)", "", target)
    name = re.split(r"\W", target.rstrip("( \t\n"))[-1]
    last_line = declaration.rstrip("= \t\n").rpartition("\n")[2]
    truncates = re.match(
        r"(?!.*(float|double)).*\b(u?int(\d+_t)?|short|long|unsigned)\b", last_line
    )
    stack: list[Tree] = [[]]
    for token in re.compile(rf"[{{}}]|{NUMBER_PATTERN}").finditer(code, start, end):
        if token[0] == "{":
            stack.append([])
        elif token[0] == "}":
            stack[-2].append(stack.pop())
        else:
            value = float(token[0])
            stack[-1].append(
                build_number(value // 1 if truncates else value, token.span(), bool(truncates))
            )
    # A YOLO layer's record: `{"output", 8, {10, 13, ...}}` or `{W / 8, H / 8, {10, 13, ...}}`.
    record = re.search(r"(?is)\A(?=.*(?:yolo|anchor)).*\b([0-9]{1,3})\s*,\s*\Z", statement)
    if record and (stride := int(record[1])) in STRIDES:
        # The number may instead be the level's cells per side.
        return Table("anchors", stack[0], start, stride if stride in detector.strides else 0)
    return Table(name, stack[0][0], start, _find_call_stride(code, name, end))


def _find_call_stride(code: str, name: str, offset: int) -> int:
    """The one stride among the later arguments of the next call that takes `name`, or else 0."""
    call = "anch" in name.lower() and re.search(rf"\b{name}\s*(,[^;]{{0,300}});", code[offset:])
    arguments = re.findall(r",\s*([0-9]{1,3})\s*(?=[,)])", call[1]) if call else []
    strides = STRIDES.intersection(map(int, arguments))
    return max(strides) if len(strides) == 1 else 0
