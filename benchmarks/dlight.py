"""Saves the kernels that TVM's dlight makes of the benchmark's cases. Needs TVM and nvcc, but no GPU.

dlight gets the same loops as looprules, always with constant sizes, and nvcc the options that TVM gives it.
"""

from __future__ import annotations

import argparse
import ast
import base64
import importlib
import json
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import tvm
from tvm.s_tir import dlight
from tvm.script import tirx

from benchmarks.case import Case
from looprules.tir.dtypes import DType
from looprules.tir.nodes import PrimFunc

TARGET, ARCH = "nvidia/nvidia-h100", "sm_90a"
RULES = ("Matmul", "GEMV", "Reduction", "GeneralReduction", "Fallback")


def to_tvm(func: PrimFunc) -> Any:
    text = func.script().replace("T.block(", "T.sblock(").replace("T.alloc_buffer(", "T.sblock_alloc_buffer(")
    text = re.sub(r"@T\.prim_func.*\ndef \w+", "@T.prim_func(s_tir=True)\ndef main", text)
    text = re.sub(r"^(\s+\w+): (T\.\w+) = ", r"\1: T.let[\2] = ", text, flags=re.MULTILINE)
    # TVM knows an argmax only when its locals are written with `Select`.
    text = re.sub(r"(T\.let\[.*?\] = )T\.if_then_else", r"\1T.Select", text)
    return tvm.script.from_source(text, {"T": tirx}).with_attr("tirx.noalias", True)


@tvm.instrument.pass_instrument
class _Lowered:
    """Adds to `hosts` the host function as it is when its kernels have been split off."""

    def __init__(self, hosts: list[str]) -> None:
        self.hosts = hosts

    def run_after_pass(self, module: Any, info: Any) -> None:
        if info.name == "tirx.SplitHostDevice":
            self.hosts.append(module["main"].script())


def program_of(case: Case) -> dict[str, Any]:
    target, hosts = tvm.target.Target(TARGET), list[str]()
    with target:
        schedule = dlight.ApplyDefaultSchedule(*(getattr(dlight.gpu, rule)() for rule in RULES))
        module = schedule(tvm.IRModule({"main": to_tvm(case.constant_func)}))
    with tvm.transform.PassContext(instruments=[_Lowered(hosts)]):
        source = tvm.compile(module, target=target).mod.imports[0].inspect_source()
    cubin = base64.b64encode(_compile(source)).decode()
    return {"sizes": dict(case.sizes), "source": source, "cubin": cubin, **read_host(hosts[0])}


def read_host(script: str) -> dict[str, Any]:
    """The workspace's sizes, and the launches. An argument is a position among parameters, then workspace."""
    host = next(node for node in ast.parse(script).body if isinstance(node, ast.FunctionDef))
    positions = {argument.arg: position for position, argument in enumerate(host.args.args)}
    workspace, launches = [], []
    for stmt in host.body:
        if not isinstance(stmt, ast.Assign | ast.Expr) or not isinstance(call := stmt.value, ast.Call):
            raise ValueError(f"dlight left work on the host: {ast.unparse(stmt).splitlines()[0]}")
        name = ast.unparse(stmt.targets[0]) if isinstance(stmt, ast.Assign) else ""
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        match ast.unparse(call.func):
            case "T.alloc_buffer":
                dtype = DType(_literal(call.args[1]) if call.args[1:] else "float32")
                positions[name] = len(host.args.args) + len(workspace)
                workspace.append(math.prod(_literal(call.args[0])) * dtype.bytes)
            case "T.decl_buffer":
                positions[name] = positions[_buffer_name(keywords["data"])]
            case method if method.endswith(".view"):
                positions[name] = positions[method.removesuffix(".view")]
            case "T.call_ffi_kernel":
                axes = _literal(keywords["launch_params"])
                count = len(call.args) - len(axes)
                extents = dict(zip(axes, map(_literal, call.args[count:]), strict=True))
                launch = {
                    "name": _literal(call.args[0]),
                    "arguments": [positions[_buffer_name(argument)] for argument in call.args[1:count]],
                    "grid": [extents.pop(f"blockIdx.{axis}", 1) for axis in "xyz"],
                    "block": [extents.pop(f"threadIdx.{axis}", 1) for axis in "xyz"],
                    "shared": extents.pop("tirx.use_dyn_shared_memory", 0),
                }
                if extents:
                    raise ValueError(f"unknown launch parameters {extents}")
                launches.append(launch)
    return {"workspace": workspace, "launches": launches}


def _buffer_name(pointer: ast.expr) -> str:
    return ast.unparse(pointer).removesuffix(".data")


def _literal(node: ast.expr) -> Any:
    return ast.literal_eval(re.sub(r"T\.int\d+", "", ast.unparse(node)))


def _compile(source: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.cu").write_text(source)
        command = ["nvcc", "-cubin", "-O3", f"-arch={ARCH}", "--use_fast_math", "kernel.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(
                next((line for line in done.stderr.splitlines() if "error" in line), done.stderr)
            )
        return Path(folder, "kernel.cubin").read_bytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT.json")
    parser.add_argument("--cases", default="memory", metavar="MODULE", help="a benchmark that has `CASES`")
    parser.add_argument(
        "--only", type=re.compile, default="", metavar="PATTERN", help="keep the others as they are"
    )
    options = parser.parse_args()
    programs = json.loads(options.out.read_text()) if options.out.exists() else {}
    for case in importlib.import_module(f"benchmarks.{options.cases}").CASES:
        if case.peer_key is None and options.only.search(case.name):
            try:
                programs[case.name] = program = program_of(case)
                print(case.name, *((k["grid"], k["block"]) for k in program["launches"]), flush=True)
            except Exception as error:  # TVM has no one base class for its errors.
                programs[case.name] = {"error": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
                print(case.name, programs[case.name]["error"], flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps(programs))


if __name__ == "__main__":
    main()
