"""Declared strides, and views that nothing declares."""

import numpy as np
import pytest

import looprules as lr
from looprules import ops
from looprules.cuda_emit.program import TensorMapArg
from looprules.tir.signature import buffer_params

DOUBLE = """
@T.prim_func
def double(x: T.handle, y: T.handle):
    s, t = T.int64(), T.int32()
    X = T.match_buffer(x, ("n", 16), strides={})
    Y = T.match_buffer(y, (n, 16), strides={})
    for i, j in T.grid(n, 16):
        Y[i, j] = X[i, j] * 2.0{}
"""
WHOLE = np.arange(40 * 48, dtype="float32").reshape(40, 48)
VIEWS = {
    "slice": WHOLE[:6, 16:32],
    "odd slice": WHOLE[:, :47].copy()[:6, 1:17],
    "transpose": WHOLE[:16, :6].T,
    "steps, backwards": WHOLE[17::-3, :32:2],
    "broadcast": np.broadcast_to(WHOLE[:6, :1], (6, 16)),
    "windows": np.lib.stride_tricks.sliding_window_view(WHOLE[0, :21], 16),
}


@pytest.mark.parametrize("name", VIEWS)
def test_an_undeclared_view_gets_a_variant(name, backend):
    double, x = lr.build(DOUBLE.format(None, None, ""), backend=backend), VIEWS[name]
    np.testing.assert_array_equal(double(x), 2 * x)
    assert len(double.variants) == 1 and double.compile_for(x) is not double.compile_for(x.copy())


def test_a_slice_keeps_its_vectors_and_its_variant_serves_other_strides():
    double = lr.build(DOUBLE.format(None, None, ""), backend="cpu")
    program = double.compile_for(VIEWS["slice"])
    assert set(program.alignment.values()) == {16} and len(program.alignment) == 2
    x = WHOLE.reshape(-1, 80)[:6, :16]
    assert double.compile_for(x) is program
    np.testing.assert_array_equal(double(x), 2 * x)


@pytest.mark.parametrize("strides", ["(48, 1)", "(s, 1)", '("pitch", t)', "(4 * s, 1)"])
def test_declared_strides(strides):
    func = lr.parse(DOUBLE.format(strides, strides, ""))
    assert lr.parse(func.script()).script() == func.script()
    assert not lr.structural_equal(func, lr.parse(DOUBLE.format(None, None, "")))
    scheduled = lr.schedule(func)
    assert lr.verify(scheduled).proved and "strides=" in scheduled.script()
    x, y = VIEWS["slice"], np.zeros_like(WHOLE)
    lr.build(scheduled if strides == "(48, 1)" else func, backend="cpu")(x, y[:6, :16])
    np.testing.assert_array_equal(y, np.pad(2 * x, ((0, 34), (0, 32))))


def test_a_stride_can_be_computed_with_and_a_made_output_is_dense():
    func, x = lr.parse(DOUBLE.format("(s, 1)", "(64, 1)", " + s")), VIEWS["slice"]
    for y in (lr.evaluate(func, x), lr.build(func, backend="cpu")(x)):
        assert y.flags.c_contiguous and y.tolist() == (2 * x + 48).tolist()


def test_outputs_may_interleave_but_not_overlap(backend):
    swap = lr.build(
        """
        @T.prim_func
        def swap(Q: T.Buffer((4, 8)), K: T.Buffer((4, 8))):
            for i, j in T.grid(4, 8):
                Q[i, j], K[i, j] = K[i, j], Q[i, j]
        """,
        backend=backend,
    )
    packed = WHOLE[:4, :24].copy()
    swap(packed[:, :8], packed[:, 8:16])
    np.testing.assert_array_equal(packed, WHOLE[:4, [*range(8, 16), *range(8), *range(16, 24)]])
    with pytest.raises(lr.ArgumentError, match="overlaps the output"):
        swap(packed[:, :8], packed[:, 7:15])
    with pytest.raises(lr.ArgumentError, match="its elements may overlap"):
        swap(packed[:, :8], np.lib.stride_tricks.as_strided(np.zeros(20, "float32"), (4, 8), (16, 4)))
    with pytest.raises(lr.ArgumentError, match="multiples of 4 bytes"):
        swap(packed[:, :8], np.zeros((4, 8), "f4,u1")["f0"])


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_keeps_tma_on_a_view(transposed):
    func = ops.linear(128, 128, 64, bias=False)
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, (128, 192)).astype("float16")[:, 64:128]
    w = rng.integers(-3, 4, (136, 136)).astype("float16")
    w = (w.T if transposed else w)[:128, :64]
    assert [len(param.shape) for param in buffer_params(func)] == [2, 2, 2]
    linear = lr.build(func, target=lr.Target("sm_90", 1), backend="cpu")
    (launch,) = linear.compile_for(x, w).launches
    assert sum(isinstance(arg, TensorMapArg) and bool(arg.buffer.strides) for arg in launch.args) == 2
    np.testing.assert_array_equal(linear(x, w), x.astype("float32") @ w.T)
    scheduled = lr.build(lr.schedule(func, target=lr.Target("sm_90", 1)), target="sm_90", backend="cpu")
    with pytest.raises(lr.ArgumentError, match="must be contiguous here"):
        scheduled(np.zeros((128, 128), "float16")[:, ::2], w.copy())
