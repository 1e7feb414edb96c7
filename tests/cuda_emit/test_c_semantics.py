"""Where C++ or a GPU's compiler assumes what the IR does not."""

import numpy as np
import pytest
from support.builders import function, nest
from support.check_kernel import check_kernel

import looprules as lr


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_signed_data_wraps_though_c_takes_it_not_to(dtype, backend):
    func = function(f"X[4]:{dtype} Y[4]:bool", "", nest("sign", "i:4", "Y[i] = X[i] * 3 + 1 > X[i]"))
    kernel, top = lr.build(func, backend=backend), np.iinfo(dtype).max
    assert kernel(np.array([1, top // 2, -1, -top // 2], dtype)).tolist() == [True, False, False, True]
    assert "unsigned" in kernel.source[kernel.source.index("Y_result[element] =") :].splitlines()[0]


def test_a_hash_wraps_inside_a_subscript(backend):
    func = function(
        "K[9]:int32 X[7] Y[9]", "", nest("look", "i:9", "Y[i] = X[(K[i] * 1103515245 + 12345) % 7]")
    )
    arguments = [np.arange(100, 109, dtype="int32"), np.arange(7, dtype="float32"), np.zeros(9, "float32")]
    check_kernel(func, lr.build(func, backend=backend), arguments)


def test_a_buffer_that_threads_exchange_through_is_not_restrict(backend):
    """If it were, the compiler could load from it before the barrier."""
    func = lr.parse("""
        @T.prim_func
        def share(X: T.Buffer((64,)), First: T.Buffer((1,)), Y: T.Buffer((64,))):
            for b in T.thread_binding(1, thread="blockIdx.x"):
                First[0] = X[0]
                for t in T.thread_binding(64, thread="threadIdx.x"):
                    Y[t] = X[t] + First[0]
    """)
    kernel = lr.build(func, backend=backend)
    check_kernel(func, kernel)
    assert "const float* __restrict__ X, float* First" in kernel.source


def test_an_input_that_is_chosen_against_a_stored_value_is_not_restrict(backend):
    """If it were, the compiler could load either through the read-only cache."""
    func = lr.parse("""
        @T.prim_func
        def prepend(X: T.Buffer((64,)), Rest: T.Buffer((63,)), First: T.Buffer((1,)), Y: T.Buffer((64,))):
            for b in T.thread_binding(1, thread="blockIdx.x"):
                First[0] = X[0] * 2.0
                for t in T.thread_binding(64, thread="threadIdx.x"):
                    Y[t] = First[0] if t < 1 else Rest[t - 1]
    """)
    kernel = lr.build(func, backend=backend)
    check_kernel(func, kernel)
    assert "const float* __restrict__ X, const float* Rest" in kernel.source


@pytest.mark.parametrize(("dtype", "header"), [("float16", "cuda_fp16.h"), ("bfloat16", "cuda_bf16.h")])
def test_a_double_that_only_passes_through_16_bits_gets_their_header(dtype, header, backend):
    func = function("X[5]:float64 Y[5]", "", nest("round", "i:5", f'Y[i] = T.Cast("{dtype}", X[i])'))
    kernel = lr.build(func, backend=backend)
    check_kernel(func, kernel)
    assert header in kernel.source


def test_weights_that_are_loaded_beside_a_stored_vector_are_restrict():
    source = lr.emit_cuda(lr.ops.layer_norm(9, 1027), "sm_90").source
    assert "__restrict__ Weight, const half* __restrict__ Bias" in source
