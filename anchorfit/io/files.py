"""Read files, within size limits."""

import errno
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from anchorfit.errors import AnchorfitError
from anchorfit.limits import LINE_BYTES, MIB

_FIRST_READ_BYTES = 2**14
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# Without O_NONBLOCK (POSIX), opening a named pipe would block. O_BINARY is for Windows.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

LFS_START = "version https://git-lfs.github.com/spec/"
LFS_POINTER = "a Git LFS pointer, and not the file itself; run `git lfs pull`"


def read_files(
    paths: Iterable[str], limit: int, *, truncate: bool = False
) -> Iterator[bytes | OSError]:
    """Yield the content of each of many small files, or its error. An empty path yields b"".

    A file larger than `limit` bytes is refused, unless `truncate` is set.
    """
    first_read = limit if truncate else _FIRST_READ_BYTES
    for path in paths:
        data = b""
        try:
            if path:
                descriptor = os.open(path, _READ_FLAGS)
                try:
                    data = os.read(descriptor, first_read)
                    if len(data) == first_read and not truncate:
                        size = os.fstat(descriptor).st_size
                        check_size(path, size, limit)
                        with open(descriptor, "rb", closefd=False) as file:
                            data += file.read(size)
                finally:
                    os.close(descriptor)
            yield data
        except OSError as error:
            if error.errno in _EXHAUSTED:  # The file is valid, so it must not be skipped.
                raise create_read_error(path, error) from error
            yield error


def check_size(name: str | Path, size: int, limit: int) -> None:
    if size > limit:
        raise AnchorfitError(
            f"{name}: larger than the limit of {limit // MIB:,} MiB for this kind of file. "
            "Check that it is the file you meant."
        )


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32. Invalid bytes become backslash escapes."""
    return data.decode(json.detect_encoding(data), errors="backslashreplace")


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise create_read_error(path, error) from error
    check_size(path, len(data), limit)
    if data.startswith(LFS_START.encode()):
        raise AnchorfitError(f"{path}: is {LFS_POINTER}.")
    return decode_text(data)


def read_head(path: str | Path, size: int = 2**18) -> str:
    """Return the text of the first `size` bytes, or "" if the file cannot be read."""
    [data] = read_files([str(path)], size, truncate=True)
    return decode_text(data) if isinstance(data, bytes) else ""


def detect_encoding(path: str | Path) -> str:
    [data] = read_files([str(path)], 4, truncate=True)
    return json.detect_encoding(data) if isinstance(data, bytes) else "utf-8"


def read_lines(path: str | Path, limit: int) -> Iterator[tuple[int, str]]:
    """Stream the numbers and texts of a file's non-blank lines. Only the line end is stripped."""
    try:
        check_size(path, os.path.getsize(path), limit)
        with open(path, encoding=detect_encoding(path), errors="backslashreplace") as file:
            for number, line in enumerate(iter(lambda: file.readline(LINE_BYTES + 1), ""), 1):
                if len(line) > LINE_BYTES:
                    raise AnchorfitError(
                        f"{path}:{number}: the line is longer than the limit of "
                        f"{LINE_BYTES // MIB} MiB. Check that the file was copied completely."
                    )
                if not line.isspace():
                    yield number, line.removesuffix("\n")
    except OSError as error:
        raise create_read_error(path, error) from error


def create_read_error(path: str | Path, error: OSError) -> AnchorfitError:
    advice = (
        "Raise this process's limits, as with `ulimit -n 256`"
        if error.errno in _EXHAUSTED
        else "Check the path and its permissions"
    )
    return AnchorfitError(f"{path}: cannot be read: {error.strerror}. {advice}.")
