"""Launches the kernels that `benchmarks.dlight` saved, through the CUDA driver and without TVM."""

from __future__ import annotations

import base64
import ctypes
import json
from functools import cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Case, Tensors
from benchmarks.contenders import Bind, Contender, Launch

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8


def dlight(path: Path) -> Contender:
    programs = json.loads(path.read_text())

    def prepare(case: Case, device: str) -> Bind:
        program = programs.get(case.peer_key or case.name, {"error": f"not in {path}"})
        if "error" in program:
            raise RuntimeError(program["error"])
        if device == "cuda" and program["sizes"] != dict(case.sizes):
            raise RuntimeError(f"{path} was made for other sizes")
        functions = _load(program) if device == "cuda" else []

        def bind(inputs: Tensors, outputs: Tensors) -> Launch:
            # A rehearsal launches nothing, and so needs no workspace.
            sizes = [size if functions else 1 for size in program["workspace"]]
            tensors = [*inputs, *outputs, *(torch.empty(n, dtype=torch.uint8, device=device) for n in sizes)]
            arguments = [[tensors[position] for position in k["arguments"]] for k in program["launches"]]

            def launch() -> Tensors:
                for function, kernel, buffers in zip(functions, program["launches"], arguments, strict=False):
                    _launch(function, kernel, buffers, torch.cuda.current_stream().cuda_stream)
                return outputs

            return launch

        return bind

    return Contender("dlight", prepare)


def _load(program: dict[str, Any]) -> list[ctypes.c_void_p]:
    """Loads into PyTorch's context, which is current once it has made a tensor."""
    module = ctypes.c_void_p()
    _call("cuModuleLoadData", ctypes.byref(module), base64.b64decode(program["cubin"]))
    functions = [ctypes.c_void_p() for _ in program["launches"]]
    for function, kernel in zip(functions, program["launches"], strict=True):
        _call("cuModuleGetFunction", ctypes.byref(function), module, kernel["name"].encode())
        if kernel["shared"]:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, kernel["shared"])
    return functions


def _launch(function: ctypes.c_void_p, kernel: dict[str, Any], buffers: Tensors, stream: int) -> None:
    pointers = [ctypes.c_void_p(buffer.data_ptr()) for buffer in buffers]
    parameters = (ctypes.c_void_p * len(pointers))(*map(ctypes.addressof, pointers))
    shape = (*kernel["grid"], *kernel["block"], kernel["shared"])
    _call("cuLaunchKernel", function, *shape, ctypes.c_void_p(stream), parameters, None)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")
