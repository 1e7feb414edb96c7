"""`classic=True` on shapes that dlight's goldens do not cover. The comparison with dlight itself needs TVM."""

import pytest
from support.check_kernel import check_kernel

import looprules as lr
from looprules import ops
from looprules.rules import GeneralReduction

CLASSIC = [GeneralReduction(classic=True)]


def after_a_sum(shape, loops, store):
    """The sums of the rows of X, and a last block over `loops` that does `store`."""
    names = ", ".join("abc"[: len(loops)])
    return lr.parse(f"""
@T.prim_func
def main(X: T.Buffer((6, 6)), Y: T.Buffer({shape})):
    S = T.alloc_buffer((6,))
    for i, k in T.grid(6, 6):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                S[vi] = 0.0
            S[vi] += X[vi, vk]
    for {names}, in T.grid(*{loops}):
        with T.block("last"):
            {store}
""")


PROGRAMS = {
    "a lone reduction": ops.sum(3, 700),
    "one row": ops.softmax(1, 300),
    "keepdims": after_a_sum((6, 1), (6, 1), "Y[a, b] = S[a] * 2"),
    "a leading unit": after_a_sum((1, 6), (1, 6), "Y[a, b] = S[b] * 2"),
    "a transposed store": after_a_sum((6, 6), (6, 6), "Y[b, a] = X[a, b] - S[a]"),
    "transposed loops": after_a_sum((6, 6), (6, 6), "Y[a, b] = X[b, a] - S[b]"),
    "a flattened output": after_a_sum((36,), (36,), "Y[a] = X[a // 6, a % 6] - S[a // 6]"),
    "a reshaped output": after_a_sum((2, 3, 6), (2, 3, 6), "Y[a, b, c] = X[a * 3 + b, c] - S[a * 3 + b]"),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_kernel_of_256_threads_is_proved_and_right(name, backend):
    fast = lr.schedule(PROGRAMS[name], CLASSIC)
    assert [launch.block for launch in lr.emit_cuda(fast).launches] == [(256, 1, 1)]
    assert lr.verify(fast).proved
    check_kernel(PROGRAMS[name], lr.build(fast, backend=backend))


def test_a_second_output_is_declined():
    with pytest.raises(lr.ScheduleError, match="stores only its last block's results"):
        lr.schedule(ops.add_rms_norm(2, 64), CLASSIC)


def test_a_last_block_that_overwrites_the_input_is_declined():
    func = after_a_sum((6, 6), (6, 6), "X[a, b] = X[a, b] - S[a]")
    with pytest.raises(lr.ScheduleError, match="past a store to their input `X`"):
        lr.schedule(func, CLASSIC)
