import os

import pytest

from anchorfit import AnchorfitError
from anchorfit.io.files import read_files, read_head, read_lines, read_text
from tests.data import write_file


def test_each_path_yields_its_content_or_its_error():
    content = bytes(range(256)) * 200  # longer than the first read
    large, empty, missing = read_files([str(write_file("a", content)), "", "missing"], 2**20)
    assert (large, empty, type(missing)) == (content, b"", FileNotFoundError)


def test_a_file_past_the_limit_is_refused_or_truncated():
    path = write_file("a", b"x" * (2**20 + 1))
    assert list(read_files(["a"], 3, truncate=True)) == [b"xxx"]
    with pytest.raises(AnchorfitError, match="a: larger than the limit of 1 MiB"):
        list(read_files(["a"], 2**20))
    with pytest.raises(AnchorfitError, match="a: larger than the limit of 1 MiB"):
        read_text(path, 2**20)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_lines_are_numbered_in_any_unicode_encoding(encoding):
    path = write_file("a", "café \r\n\r\n \t\nb".encode(encoding))
    assert list(read_lines(path, 100)) == [(1, "café "), (4, "b")]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_named_pipe_without_a_writer_does_not_block():
    os.mkfifo("pipe")
    assert read_head("pipe") == ""
