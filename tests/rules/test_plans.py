"""Every kind of plan gives a proved, replayable, printable schedule, and a right kernel."""

import shutil
import subprocess
from functools import cache

import pytest
from programs import row_kinds, scan_kinds
from support.check_kernel import check_kernel

import looprules as lr
from looprules.primitives.trace.trace import Trace
from looprules.runtime.cpu import CpuBackend

KINDS = row_kinds.KINDS | scan_kinds.KINDS
every_kind = pytest.mark.parametrize("name", KINDS)


@cache
def explained(name):
    return lr.explain(KINDS[name].func, KINDS[name].rules, "sm_90")


@every_kind
def test_the_plan_is_of_its_kind_and_proved(name):
    kind, explanation = KINDS[name], explained(name)
    program = lr.emit_cuda(explanation.func, "sm_90")
    assert type(explanation.kernels[0].rule).__name__ == kind.rule
    assert len(program.launches) == kind.launches
    assert [mark for mark in kind.marks if mark not in program.source] == []
    assert not [why for kernel in explanation.kernels for _, why in kernel.declined if "refused" in why]
    assert lr.verify(explanation.func).proved


@every_kind
def test_the_trace_replays_and_the_text_emits_the_same_cuda(name):
    explanation = explained(name)
    replayed = lr.Schedule(lr.parse(KINDS[name].func.script()))
    Trace.from_json(explanation.trace.to_json()).apply_to_schedule(replayed)
    lr.assert_structural_equal(replayed.func, explanation.func)
    reparsed = lr.parse(explanation.func.script())
    assert lr.emit_cuda(reparsed, "sm_90").source == lr.emit_cuda(explanation.func, "sm_90").source


@every_kind
def test_the_kernel_is_right(name, backend):
    kernel = lr.build(explained(name).func, target="sm_90", backend=backend)
    check_kernel(KINDS[name].func, kernel, **KINDS[name].sizes)


@every_kind
def test_the_kernel_is_right_with_threads_in_reverse(name):
    kernel = lr.build(explained(name).func, target="sm_90", backend=CpuBackend(reverse=True))
    check_kernel(KINDS[name].func, kernel, **KINDS[name].sizes)


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_89", "sm_90", "sm_100"])
def test_nvcc_compiles_what_each_target_is_given(target, tmp_path):
    funcs = [
        lr.ops.softmax(64, 100_001, "bfloat16"),
        lr.ops.layer_norm(1 << 16, 77),
        lr.ops.argmax(2, 1 << 20),
    ]
    # In one file, since nvcc spends most of its time on its own headers.
    sources = [lr.emit_cuda(func, target).source for func in funcs]
    includes = [line for text in sources for line in text.splitlines() if line.startswith("#include")]
    programs = [f"namespace program{n} {{\n{text}}}" for n, text in enumerate(sources)]
    (source := tmp_path / "all.cu").write_text("\n".join(includes + programs))
    command = ["nvcc", "-cubin", f"-arch={target}", "-o", str(tmp_path / "out.cubin"), str(source)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
