"""The tuner. Times are scripted where a test depends on the winner, since a real race has no fixed result."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import looprules as lr
from looprules import ops
from looprules.cuda_emit.emit import emit_program
from looprules.driver.tuning import candidates
from looprules.rules import Claim, Declined, Elementwise, ForBlock, GeneralReduction, RowPlan, Rule
from looprules.runtime.arrays.view import view
from looprules.runtime.host_copies import host_copy

TWO_SUMS = lr.parse("""
@T.prim_func
def two(A: T.Buffer((3, 256)), B: T.Buffer((2, 512)), S: T.Buffer((3,)), U: T.Buffer((2,))):
    for i, k in T.grid(3, 256):
        with T.block("first"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                S[vi] = 0.0
            S[vi] += A[vi, vk]
    for i, k in T.grid(2, 512):
        with T.block("second"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                U[vi] = 0.0
            U[vi] += B[vi, vk]
""")
DOUBLE = lr.parse("""
@T.prim_func
def double(X: T.Buffer((64,))):
    for i in range(64):
        with T.block("double"):
            vi = T.axis.spatial(64, i)
            X[vi] = X[vi] * 2.0
""")


@dataclass(frozen=True)
class Threads(Rule):
    """Declines 0 threads, and takes 1000 as 32."""

    count: int = 8
    others: tuple[int, ...] = ()

    def claim(self, sch, anchor, context):
        if not self.count:
            return Declined("no threads")
        block, thread = sch.split(sch.get_loops(anchor)[0], [None, 32 if self.count == 1000 else self.count])
        sch.bind(block, "blockIdx.x")
        sch.bind(thread, "threadIdx.x")
        return Claim((anchor,), self.count)

    def candidates(self, plan, context):
        return [replace(self, count=count) for count in self.others]


def random(*shape, dtype="float32"):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def pasted(rules):
    names = {}
    exec("from looprules.rules import *", names)
    return eval(repr(rules), names)


def script_times(monkeypatch, cost):
    """Makes a kernel take `cost(threads of each launch)`. Returns the list of those that get timed."""
    timed = []

    def time(kernel, *args):
        timed.append(tuple(launch.block[0] for launch in kernel.compile_for(*args).launches))
        return cost(*timed[-1])

    monkeypatch.setattr(lr.Kernel, "time", time)
    return timed


def test_tuned_rules_paste_into_code_and_are_right_at_other_sizes(backend, capsys):
    func, x = ops.softmax(dtype="float32"), random(4, 64)
    rules = lr.tune(func, x, backend=backend)
    assert "100%" in capsys.readouterr().err
    assert "RowPlan(" in repr(rules)
    assert pasted(rules) == rules
    kernel = lr.build(func, pasted(rules), backend=backend)
    for data in (x, random(2, 5001)):
        np.testing.assert_allclose(kernel(data), lr.evaluate(func, data), rtol=1e-4)


def test_each_kernel_gets_its_own_plan(monkeypatch):
    rules = [GeneralReduction(RowPlan(threads=64, vector=4))]
    monkeypatch.setattr(
        GeneralReduction, "candidates", lambda *_: [GeneralReduction(RowPlan(n, vector=4)) for n in (32, 128)]
    )
    script_times(monkeypatch, lambda first, second: 1000 + first - second)
    tuned = lr.tune(TWO_SUMS, random(3, 256), random(2, 512), rules=rules, backend="cpu", progress=False)
    assert [kernel.plan.threads for kernel in lr.explain(TWO_SUMS, pasted(tuned)).kernels] == [32, 128]


def test_candidates_that_decline_or_repeat_are_not_timed(monkeypatch, capsys):
    timed = script_times(monkeypatch, lambda threads: 1 / threads)
    rule = Threads(8, others=(0, 8, 32, 1000, 16))
    tuned = lr.tune(DOUBLE, random(64), rules=[rule], backend="cpu", progress=False)
    assert timed == [(8,), (32,), (16,)]
    assert tuned == [replace(rule, count=32), rule]
    assert capsys.readouterr().err == ""


def test_a_wrong_candidate_never_wins(monkeypatch):
    script_times(monkeypatch, lambda threads: 1 / threads)

    def miscompile(func, target):
        program = emit_program(func, target)
        is_fastest = program.launches[0].block[0] == 64
        return replace(program, source=program.source.replace("2.0f", "3.0f")) if is_fastest else program

    monkeypatch.setattr("looprules.driver.tuning.emit_program", miscompile)
    rule = Threads(8, others=(64, 16))
    with pytest.warns(UserWarning, match=r"leaves out \[Threads\(count=64.*X: wrong"):
        tuned = lr.tune(DOUBLE, random(64), rules=[rule], backend="cpu", progress=False)
    assert tuned[0].count == 16


def test_arrays_are_left_as_they_were(backend):
    x = random(64)
    lr.tune(DOUBLE, x, rules=[Threads(8, others=(16,))], backend=backend, progress=False)
    np.testing.assert_array_equal(x, random(64))


def test_torch_tensors_on_the_back_ends_device(backend):
    torch = pytest.importorskip("torch", reason="needs PyTorch")
    if backend.on_gpu and not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    x = torch.randn(4, 16, device="cuda" if backend.on_gpu else "cpu").bfloat16()
    before, out = x.clone(), torch.ones_like(x)
    np.testing.assert_array_equal(host_copy(view(x)).astype("float32"), x.float().cpu().numpy())
    rules = lr.tune(ops.softmax(4, 16, "bfloat16"), x, out, backend=backend, progress=False)
    assert "RowPlan(" in repr(rules)
    assert torch.equal(x, before) and bool((out == 1).all())


@pytest.mark.parametrize(
    "func",
    [
        ops.linear(256, 256, 512),
        ops.linear(256, 256, 512, "float32"),
        ops.conv2d(2, 16, 16, 64, 64),
        ops.sum(1, 1 << 22),
    ],
    ids=["tensor cores", "registers", "conv2d", "two kernels"],
)
def test_every_candidate_pastes(func):
    found = candidates(func, {}, "sm_90")
    assert found and all(pasted(rules) == rules for rules in found)


def test_for_block_leaves_other_kernels_to_later_rules():
    plan = RowPlan(threads=32, vector=4)
    first, second = lr.explain(
        TWO_SUMS, [ForBlock("second", GeneralReduction(plan)), GeneralReduction()]
    ).kernels
    assert first.declined[0][1] == "it is only for the kernel of `second`"
    assert first.plan != plan == second.plan


def test_refusals():
    with pytest.raises(lr.ArgumentError, match="must have dtype float32"):
        lr.tune(DOUBLE, random(64, dtype="float16"), backend="cpu")
    with pytest.raises(lr.Error, match="already scheduled"):
        lr.tune(lr.schedule(DOUBLE), random(64), backend="cpu")
    with pytest.raises(lr.Error, match="a block's name and a rule"):
        ForBlock(Elementwise(), "double")
