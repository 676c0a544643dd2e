"""Write files atomically: all are staged first, and then each replaces its target by a rename."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from anchorfit.errors import AnchorfitError

type FileContents = dict[Path, bytes]


@contextmanager
def stage_files(contents: FileContents) -> Iterator[None]:
    """Stage every file, run the body, and only then replace the targets, in their order.

    A symlink is followed. Other hard links to a target keep its old content.
    """
    staged: dict[Path, Path] = {}
    replaced: list[Path] = []
    with ExitStack() as cleanup:
        for path in sorted(contents, key=is_stream):
            if is_stream(path):
                with _translate_errors(path, "It may be incomplete"), path.open("ab") as stream:
                    stream.write(contents[path])
            else:
                staged[path] = cleanup.enter_context(_stage_file(path, contents[path]))
        yield
        for path, temporary in staged.items():
            written = f", unlike {' and '.join(map(str, replaced))}" if replaced else ""
            with _translate_errors(path, f"It was not changed{written}"):
                temporary.replace(path.resolve())
            replaced.append(path)


def write_files(contents: FileContents) -> None:
    with stage_files(contents):
        pass


def require_writable(path: Path) -> None:
    """Raise the error that writing `path` would, before any work is done."""
    if os.path.isdir(path):
        raise AnchorfitError(f"{path}: is a directory. Name a file.")
    if not is_stream(path):
        with _stage_file(path, b""):
            pass


def is_stream(path: Path) -> bool:
    """Whether it is a device, a pipe or an open descriptor, which may lead to a log."""
    with suppress(OSError):  # One call: a failure must not make a regular file count as a stream.
        if not stat.S_ISREG(os.stat(path).st_mode):
            return True
    return bool(re.match(r"/dev/std|/dev/fd/|/proc/\w+/fd/", os.path.abspath(path)))


@contextmanager
def _stage_file(path: Path, data: bytes) -> Iterator[Path]:
    """Write a temporary file beside the target, with the target's mode and, if allowed, owner."""
    temporary = path.resolve().with_name(f".anchorfit-{os.urandom(6).hex()}")
    try:
        with _translate_errors(path, "It was not changed"), temporary.open("xb") as file:
            with suppress(FileNotFoundError):
                old = path.stat()
                # A rename checks only the directory's permissions.
                if not (os.access(path, os.W_OK) and old.st_mode & 0o222):
                    raise AnchorfitError(
                        f"{path}: is read-only. Make it writable, or name another."
                    )
                with suppress(PermissionError, AttributeError):  # Windows has no chown.
                    os.chown(temporary, -1, old.st_gid)
                    os.chown(temporary, old.st_uid, -1)
                temporary.chmod(stat.S_IMODE(old.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def _translate_errors(path: Path, outcome: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise AnchorfitError(
            f"{path}: cannot be written: {error.strerror}. {outcome}. "
            "Check that its directory exists and is writable, and the free space."
        ) from error
