"""A user's own arguments from .npy and .npz files, and outputs saved to them."""

from __future__ import annotations

import io
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from looprules.errors import Error
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.signature import buffer_params, outputs


class ArrayFile(NamedTuple):
    """`X=x.npy`, or a path alone."""

    name: str | None
    path: Path


def read_arguments(func: PrimFunc, files: Sequence[ArrayFile]) -> dict[Buffer | Var, Any]:
    """Arrays without names go to the buffer parameters that no name took, in order."""
    params = {param.name: param for param in func.params}
    listing = f"the parameters of `{func.name}` are {', '.join(params)}"
    found: dict[Buffer | Var, Any] = {}
    for file, name, array in sorted(_arrays(files, params, listing), key=lambda entry: entry[1] is None):
        param = params[name] if name else next((p for p in buffer_params(func) if p not in found), None)
        if param is None:
            raise Error(f"{file.path} has an array too many: {listing}")
        if param in found:
            raise Error(f"`{param.name}` is given twice, the second time by {file.path}")
        found[param] = _converted(array, param, file.path)
    return found


def _arrays(
    files: Sequence[ArrayFile], params: Mapping[str, object], listing: str
) -> Iterator[tuple[ArrayFile, str | None, Any]]:
    for file in files:
        arrays = _load(file.path)
        if file.name:
            if file.name not in params:
                raise Error(f"--input names `{file.name}`, but {listing}")
            if len(arrays) != 1 and file.name not in arrays:
                raise Error(f"{file.path} has no array `{file.name}`, only {', '.join(arrays) or 'none'}")
            yield file, file.name, arrays.get(file.name, next(iter(arrays.values())))
        elif arrays and set(arrays) == {f"arr_{i}" for i in range(len(arrays))}:
            yield from ((file, None, arrays[f"arr_{i}"]) for i in range(len(arrays)))
        else:
            unknown = ", ".join(name for name in arrays if name not in params)
            if params.keys().isdisjoint(arrays):
                raise Error(f"{file.path} holds {unknown or 'nothing'}, but {listing}")
            if unknown:
                warnings.warn(f"{unknown} in {file.path} will not be used: {listing}", stacklevel=2)
            yield from ((file, name, array) for name, array in arrays.items() if name in params)


def _load(path: Path) -> dict[str, Any]:
    try:
        loaded = np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        if all(isinstance(array, np.ndarray) for array in arrays.values()):
            return arrays
    except (EOFError, ValueError, zipfile.BadZipFile):
        pass
    raise Error(
        f"{path} is no whole .npy or .npz file of numbers: write it with numpy.save or numpy.savez, "
        "and a float8_e5m2, which NumPy cannot read back, as float32"
    )


def _converted(array: Any, param: Buffer | Var, path: Path) -> Any:
    """Any byte order or layout will do, and another dtype if that changes no value. A scalar may be rounded."""
    if array.dtype == np.dtype("V2"):  # how NumPy saves a bfloat16
        array = array.view(DType.BFLOAT16.numpy).astype(np.float32)
    if array.dtype == np.dtype("V1") and param.dtype is DType.FLOAT8_E4M3FN:
        array = array.view(param.dtype.numpy).astype(np.float32)
    if array.dtype.kind not in "biuf":
        raise Error(f"`{param.name}` must be {param.dtype}, but {path} has {array.dtype}")
    if isinstance(param, Var):
        if array.size != 1:
            raise Error(f"`{param.name}` is a scalar, but {path} gives it the shape {array.shape}")
        return array.item()
    with np.errstate(all="ignore"):
        result = array.astype(param.dtype.numpy, order="C")
        same = np.array_equal(result.astype(array.dtype), array, equal_nan=True)
        if same and np.array_equal(result < 0, array < 0):
            return result
    raise Error(
        f"`{param.name}` must be {param.dtype}, which cannot hold the {array.dtype} values in {path}: "
        "convert them with .astype before saving"
    )


def plan_outputs(
    func: PrimFunc, files: Sequence[ArrayFile], keep: Sequence[Path]
) -> dict[Path, list[Buffer]]:
    """Which outputs go to which file. Asked before the run, so that a mistake here costs none."""
    written = {buffer.name: buffer for buffer in outputs(func)}
    listing = f"the outputs of `{func.name}` are {', '.join(written) or 'none'}"
    planned: dict[Path, list[Buffer]] = {}
    for name, path in files:
        if name and name not in written:
            raise Error(f"--save names `{name}`, but {listing}")
        if path.suffix.lower() not in (".npy", ".npz") or not path.parent.is_dir() or path.is_dir():
            raise Error(f"cannot save to {path}: name a .npy or .npz file in a folder that exists")
        if path.exists() and any(other.exists() and path.samefile(other) for other in keep):
            raise Error(f"saving to {path} would overwrite an input: choose another file")
        buffers = planned.setdefault(path.resolve(), [])
        buffers += [b for b in ([written[name]] if name else written.values()) if b not in buffers]
        if path.suffix.lower() == ".npy" and len(buffers) != 1:
            raise Error(
                f"{path} holds one array, but {listing}: use a .npz file, or --save NAME=FILE for each"
            )
    return planned


def save_outputs(planned: Mapping[Path, Sequence[Buffer]], arguments: Mapping[Buffer | Var, Any]) -> None:
    """The format has no bfloat16 or 8-bit floats, so those are saved as float32, which holds them exactly."""
    for path, buffers in planned.items():
        arrays = {
            b.name: arguments[b].astype(np.float32)
            if b.dtype is DType.BFLOAT16 or b.dtype.is_float8
            else arguments[b]
            for b in buffers
        }
        if path.suffix.lower() == ".npy":
            with path.open("wb") as file:
                np.save(file, *arrays.values())
            continue
        # numpy.savez takes names as keywords, and an output may well be called `file`.
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
