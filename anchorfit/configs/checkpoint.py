"""The anchors that a YOLOv5 or YOLOv7 checkpoint really holds, read without torch.

A checkpoint is a zip of a pickle and raw tensors. Whatever the pickle names, it gets an inert
stub that only records its arguments, so nothing in the file is imported or called.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from anchorfit import limits
from anchorfit.arrays import Floats
from anchorfit.configs.config import Config
from anchorfit.configs.rows import build_free_anchors
from anchorfit.configs.yolo_yaml import build_base_config
from anchorfit.errors import ConfigError
from anchorfit.io.files import LFS_POINTER, LFS_START, check_size, create_read_error, read_head

_DTYPES = {
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "LongStorage": "<i8",
}
_MAX_TENSOR_BYTES = 2**20


class _PickleStub(dict[Any, Any]):
    """Replaces any class or function. It is a dict, since modules keep OrderedDicts."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> _PickleStub:
        return _PickleStub(*arguments)

    def append(self, _: Any) -> None:
        """Subclasses of list are filled this way."""


@cache
def _create_stub_class(name: str) -> type:
    return type(name, (_PickleStub,), {})


# The Python unpickler, as the C one sizes its memo by a number that the file gives.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _create_stub_class(name if name in _DTYPES else "Other")

    def get_extension(self, code: int) -> None:
        raise pickle.UnpicklingError("it uses the extension registry")

    def persistent_load(self, pid: Any) -> Any:
        return pid


def read_checkpoint(path: Path) -> Config:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_archive(archive, path)
    except ConfigError:
        raise
    except OSError as error:
        raise create_read_error(path, error) from error
    except Exception as error:  # A broken pickle can raise nearly anything.
        if read_head(path).startswith(LFS_START):
            raise ConfigError(f"{path}: is {LFS_POINTER}.") from error
        raise ConfigError(
            f"{path}: is not a checkpoint that torch 1.6 or later saved from YOLOv5 or YOLOv7 "
            f"({error}). Give the model's yaml instead."
        ) from error


def _read_archive(archive: zipfile.ZipFile, path: Path) -> Config:
    entry = next(info for info in archive.infolist() if info.filename.endswith("/data.pkl"))
    pickled = _read_entry(archive, entry, "its pickle", limits.CHECKPOINT_PICKLE_BYTES)
    # This pass builds nothing, and fails on a length that the pickle claims but does not hold.
    if any(islice(pickletools.genops(pickled), limits.CHECKPOINT_PICKLE_STEPS, None)):
        raise ValueError(f"it is past the limit of {limits.CHECKPOINT_PICKLE_STEPS:,} instructions")
    saved = _Unpickler(io.BytesIO(pickled)).load()
    # Inference loads the averaged weights if there are any.
    model = (
        saved
        if isinstance(saved, _PickleStub) and saved.state
        else next((m for m in (saved.get("ema"), saved.get("model")) if m is not None), None)
    )
    modules = list(_iter_modules(model))
    head = next(
        (module for module in modules if "anchors" in module.state.get("_buffers", {})), None
    )
    if head is None:
        raise ConfigError(
            f"{path}: holds no model with anchors. The `ultralytics` package's models have none, "
            "and a bare state_dict has no strides."
        )

    def read_tensor(value: _PickleStub) -> Floats:
        (_, kind, key, *_), offset, sides, steps = value.arguments[:4]
        shape = [int(side) for side in sides]
        stored = archive.getinfo(entry.filename.replace("data.pkl", f"data/{key}"))
        if len(shape) > 3 or not 0 < min(shape) <= math.prod(shape) <= 2 * limits.ANCHORS:
            raise ValueError("its anchors or strides have a shape that no head has")
        data = _read_entry(archive, stored, "a tensor", _MAX_TENSOR_BYTES)
        index = offset + np.tensordot(steps, np.indices(shape), axes=1)
        return np.array(np.frombuffer(data, _DTYPES[kind.__name__])[index], dtype=np.float64)

    strides = read_tensor(head.state["stride"])
    wh_px = (read_tensor(head.state["_buffers"]["anchors"]) * strides[:, None, None]).round(6)
    key = f"{path}: `anchors`"
    rows: Any = wh_px[np.argsort(strides, stable=True)].reshape(len(strides), -1).tolist()
    state = modules[0].state
    imgsz = (saved.get("opt") or {}).get("imgsz")
    anchor_t, description = (state.get("hyp") or {}).get("anchor_t"), state.get("yaml", {})
    names = [str(layer[2]) for key in ("backbone", "head") for layer in description.get(key, ())]
    config = build_base_config([*map(int, strides)], names, description.get("width_multiple"))
    return replace(
        config,
        imgsz=imgsz if isinstance(imgsz, int) else config.imgsz,
        anchors=build_free_anchors(rows, len(rows), key)[0],
        anchor_t=float(anchor_t) if isinstance(anchor_t, int | float) else None,
        anchors_key=key,
        is_model=True,
    )


def _read_entry(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, description: str, limit: int
) -> bytes:
    check_size(description, entry.file_size, limit)
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("torch does not read its compression")
    with archive.open(entry) as file:
        return file.read(entry.file_size)  # Without a size, it inflates all before it cuts.


def _iter_modules(model: Any) -> Iterator[_PickleStub]:
    pending, seen = [model], set()
    while pending:
        module = pending.pop()
        if (
            isinstance(module, _PickleStub)
            and isinstance(module.state, dict)
            and id(module) not in seen
        ):
            seen.add(id(module))
            yield module
            pending += module.state.get("_modules", {}).values()
