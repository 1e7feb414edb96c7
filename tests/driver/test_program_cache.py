"""A second process finds the program on disk, and never one that was made for anything else."""

import os
import shutil
import subprocess
import sys
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

import looprules as lr
from looprules.cuda_emit.text.anonymous import without_twins
from looprules.driver import building
from looprules.rules import Elementwise, Fallback, ForBlock, RowPlan

SCALE = """
@T.prim_func
def scale(X: T.Buffer(("n",)), Y: T.Buffer(("n",))):
    for i in range(X.shape[0]):
        with T.block("scale"):
            vi = T.axis.remap("S", [i])
            Y[vi] = X[vi] * 2.0
"""
LAYERS = """
@T.prim_func
def layers(X: T.Buffer((4, 4)), Y: T.Buffer((4, 4))):
    A = T.alloc_buffer((4, 4))
    B = T.alloc_buffer((4, 4))
    C = T.alloc_buffer((4, 4))
""" + "".join(
    f"""    for i, j, k in T.grid(4, 4, 4):
        with T.block("{new}"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                {new}[vi, vj] = 0.0
            {new}[vi, vj] += {old}[vi, vk] * {old}[vk, vj]
"""
    for old, new in ("XA", "AB", "BC", "CY")
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPRULES_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """Whether building, for a call with this many elements, has to schedule."""
    calls, apply_rules = [], building.apply_rules
    monkeypatch.setattr(building, "apply_rules", lambda *args: calls.append(1) or apply_rules(*args))

    class NoCompiler:
        name, on_gpu = "none", False

        def compile(self, program):
            return self

    def build(source=SCALE, *, size=64, offset=0, target="sm_90", **options):
        calls.clear()
        kernel = lr.build(source, target=target, backend=NoCompiler(), **options)
        kernel.compile_for(np.zeros(size + offset, "float32")[offset:])
        return bool(calls)

    return build


def test_each_part_of_the_key_counts(compiles):
    changes = [
        {},
        {"source": SCALE.replace("2.0", "2.0000002")},
        {"source": SCALE.replace("Y", "Z")},
        {"size": 4096},
        {"size": 63},
        {"offset": 1},
        {"target": "sm_80"},
        {"target": lr.Target("sm_90", 7)},
        {"fast_math": False},
        {"rules": [Fallback()]},
        {"rules": [Elementwise()]},
        {"rules": [Elementwise(RowPlan(threads=32))]},
        {"rules": [Elementwise(RowPlan(threads=64))]},
        {"rules": [ForBlock("scale", Fallback())]},
    ]
    assert [change for change in changes if not compiles(**change)] == []
    assert [change for change in changes if compiles(**change)] == []
    assert not compiles(size=60)


class Subclass(Fallback):
    pass


@dataclass(frozen=True)
class OwnPlan(RowPlan):
    pass


@pytest.mark.parametrize(
    "rule", [Subclass(), ForBlock("scale", Subclass()), Elementwise(OwnPlan(threads=32))]
)
def test_nothing_is_kept_of_a_users_own_rule(compiles, rule, folder):
    assert compiles(rules=[rule]) and compiles(rules=[rule])
    assert not any(b"__global__" in path.read_bytes() for path in folder.rglob("*.pickle"))


def test_a_damaged_entry_is_a_miss(compiles, folder):
    assert compiles()
    for path in folder.rglob("*.pickle"):
        path.write_bytes(path.read_bytes().replace(b"2.0f", b"3.0f"))
    assert compiles() and not compiles()


def test_a_kept_program_runs_warns_and_checks_its_calls_as_a_new_one_does():
    beyond = SCALE.replace("X[vi] * 2.0", "X[vi] * X[5]").replace(
        "range(X.shape[0])", "range(X.shape[0] - 1)"
    )
    x, said = np.arange(7, dtype="float32"), []
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lr.build(lr.ops.sum(2, 4096), [Fallback()], "sm_90", "cpu")
            kernel = lr.build(beyond, target="sm_90", backend="cpu")
            np.testing.assert_array_equal(kernel(x)[:-1], x[:-1] * 5)
        said.append([str(warning.message) for warning in caught])
        with pytest.raises(lr.VerifyError, match="cannot run on these arguments"):
            kernel(x[:5].copy(), x[:5].copy())
    assert said[0] == said[1] and "large reduction" in said[0][0] and "uninitialised" in said[0][1]


def test_another_process_finds_it_until_the_package_changes(tmp_path):
    package = tmp_path / "copy" / "looprules"
    shutil.copytree(Path(lr.__file__).parent, package)
    script = """
import looprules as lr
from looprules.driver import building
emit = building.emit_program
building.emit_program = lambda *args: print("emitted") or emit(*args)
print("EDITED" in lr.build(lr.ops.gelu(4, 64), target="sm_90", backend="cpu").source)"""

    def run():
        environment = os.environ | {"PYTHONPATH": str(package.parent)}
        command = [sys.executable, "-P", "-c", script]
        return subprocess.run(
            command, env=environment, capture_output=True, text=True, check=True
        ).stdout.split()

    assert [run(), run()] == [["emitted", "False"], ["False"]]
    header = package / "cuda_emit/text/include/memory.cuh"
    header.write_text(header.read_text().replace("{\n", "{  // EDITED\n"))
    assert run() == ["emitted", "True"]


def test_no_rule_or_pass_warns_by_itself():
    """Its warning would be lost on a hit. `slow_kernels.py` is the place."""
    rooms = (Path(lr.__file__).parent / room for room in ("analysis", "rules", "cuda_emit"))
    assert not [path for room in rooms for path in room.rglob("*.py") if "warnings.warn" in path.read_text()]


def test_kernels_that_differ_only_in_names_compile_once(folder):
    x = np.random.default_rng(0).random((4, 4), "float32") / 2
    renamed = LAYERS.replace("layers", "other").replace("X", "x").replace("A", "y").replace("vk", "unroll")
    counts = []
    for source in (LAYERS, renamed):
        kernel = lr.build(source, [Fallback()], "sm_90", "cpu")
        np.testing.assert_allclose(kernel(x), np.linalg.matrix_power(x, 16), rtol=1e-4)
        counts.append(len(list(folder.glob("*.cpu"))))
    assert counts[0] == counts[1] > 0
    (program,) = kernel.variants.values()
    distinct, _, positions = without_twins(program)
    # The last layer takes its output first, since that is a parameter.
    assert list(positions.values()) == [0, 0, 0, 1] and distinct.source.count("__global__") == 2


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("const int x = threadIdx.x;", "const int y = threadIdx.y;"),
        ("const int i = 0; const int j = 1; Y[i] = j;", "const int j = 0; const int i = 1; Y[i] = j;"),
        ("const unsigned char c = 1;", "const unsigned short c = 1;"),
        ("const long long c = 1;", "const long c = 1;"),
        ("float f = 1.f;", "float L = 1.L;"),
        ("Y[0] = expf(1);", "Y[0] = logf(1);"),
    ],
)
def test_other_differences_count(a, b):
    program = lr.emit_cuda(SCALE, "sm_90")
    head = f'extern "C" __global__ void __launch_bounds__(1)\n{program.launches[0].name}(float* Y) {{\n  '
    first, second = (without_twins(replace(program, source=f"{head}{line}\n}}\n"))[1] for line in (a, b))
    assert first != second and "Y" not in first
