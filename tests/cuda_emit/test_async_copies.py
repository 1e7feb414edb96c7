"""Wherever "async_copy" stands, it changes no value. The `cpu` back end poisons a copy until its wait."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr

COPY = """
        for t in T.thread_binding(32, thread="threadIdx.x"):
            for v in T.vectorized(4):
                {}
"""
FILL, USE = "S[i, k, t * 4 + v] = X[i, k, t * 4 + v]", "Y[i, k, t * 4 + v] = S[i, k, 127 - t * 4 - v] * 2.0"
BODIES = {
    "a reader in the same loop": [FILL, USE],
    "the source is overwritten": [FILL, "X[i, k, t * 4 + v] = 1.0", USE],
    "the target is overwritten": [FILL, "S[i, k, t * 4 + v] = Y[i, k, t * 4 + v]", USE],
}


def staged(stores, annotated):
    note = {name: ', annotations={"async_copy": 1}' * (name == annotated) for name in "ik"}
    return lr.parse(f"""
@T.prim_func
def staged(X: T.Buffer((2, 3, 128)), Y: T.Buffer((2, 3, 128))):
    T.func_attr({{"tir.is_scheduled": True}})
    S = T.alloc_buffer((2, 3, 128), scope="shared")
    for i in T.thread_binding(2, thread="blockIdx.x"{note["i"]}):
      for k in T.serial(3{note["k"]}):{"".join(map(COPY.format, stores))}""")


@pytest.mark.parametrize(
    ("case", "annotated"), [*((case, "k") for case in BODIES), (next(iter(BODIES)), "i")]
)
def test_the_wait_comes_before_whatever_could_tell(case, annotated):
    func = staged(BODIES[case], annotated)
    kernel = lr.build(func, backend="cpu", target="sm_90")
    assert lr.verify(func).proved and "lr_copy_async<16>" in kernel.source
    check_kernel(func, kernel)


@pytest.mark.parametrize("length", [9, 65, 257])
def test_the_copies_of_short_odd_rows_are_awaited_together(length):
    source = lr.emit_cuda(lr.ops.softmax(1 << 20, length, "float16"), target="sm_90").source
    # At the indentation of the kernel's body, and so in no loop.
    assert "lr_copy_async<16>(&X_shared" in source and "\n  lr_wait_copies<0>();" in source


def test_rows_of_symbolic_length_start_a_cache_line_of_shared_memory():
    func = lr.parse(
        lr.ops.softmax(4).script().replace("\n    Max =", "\n    T.assume(length <= 65536)\n    Max =", 1)
    )
    plan = lr.rules.RowPlan(threads=128, vector=8, hold="shared", steps=2, cluster=2)
    source = lr.emit_cuda(lr.schedule(func, [lr.rules.GeneralReduction(plan)], "sm_90"), "sm_90").source
    assert "X_shared = (half*)(lr_shared_memory() + 128);" in source
