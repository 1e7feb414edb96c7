"""Programs whose CUDA is written by hand, so that the runtime is tested apart from the emitter."""

from __future__ import annotations

from dataclasses import replace

import pytest

from looprules.cuda_emit.program import Launch, Program, ScalarArg, TensorMapArg
from looprules.errors import BackendError
from looprules.runtime.backends import get_backend, present_target
from looprules.runtime.kernel import Kernel
from looprules.runtime.variants import SingleProgram
from looprules.target import Target
from looprules.tir.build import ceildiv, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, Const, Load, PrimFunc, Store, Var

F32, I32 = DType.FLOAT32, DType.INT32
GPU_BACKENDS = ["pycuda", "nvrtc"]
BACKENDS = ["cpu", *GPU_BACKENDS]
n = Var("n")

PRELUDE = """
#include <cuda_fp16.h>
#include <cuda_bf16.h>
#ifndef LR_CPU
struct alignas(64) lr_tensor_map { unsigned long long opaque[16]; };
extern __shared__ __align__(1024) unsigned char lr_memory[];
__device__ inline unsigned char* lr_shared_memory() { return lr_memory; }
__device__ inline void lr_check_aligned(const void*, int) {}
__device__ inline int lr_cluster_rank() { int r; asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(r)); return r; }
__device__ inline void lr_cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}
template <class T> __device__ T* lr_peer(T* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
#endif
"""


def need(name, sm=0):
    """The back end, or a skip that says what is missing."""
    try:
        backend = get_backend(name)
    except BackendError as error:
        pytest.skip(str(error))
    if backend.on_gpu and present_target().sm < sm:
        pytest.skip(f"needs sm_{sm}")
    return backend


def need_torch_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


def array(name, *shape, dtype=F32):
    return Buffer(name, tuple(map(index, shape)), dtype)


def signature(name, inputs, outputs, updated=()):
    """A function whose body only says which parameters are written, and which of those are read first."""

    def store(buffer):
        first = (index(0),) * len(buffer.shape)
        return Store(buffer, first, Load(buffer, first) if buffer in updated else Const(0, buffer.dtype))

    return PrimFunc(name, (*inputs, *outputs), tuple(map(store, outputs)))


def program(func, source, *launches, workspace=(), alignment=None):
    target = Target("sm_90")
    return Program(func, target, target.arch, PRELUDE + source, launches, workspace, alignment or {})


def kernel(program, backend="cpu"):
    return Kernel(program.func, SingleProgram(program), need(backend))


def one_block(body, threads=32, blocks=1, shared=0, cluster=1, length=None):
    """`body` in a kernel from `const float* x` to `float* y`. It has `t`, and `s` for the shared memory."""
    x, y = array("x", length or threads * blocks), array("y", length or threads * blocks)
    dims = f"__cluster_dims__({cluster}, 1, 1)" if cluster > 1 else ""
    source = f"""extern "C" __global__ void {dims} probe(const float* __restrict__ x, float* __restrict__ y) {{
      int t = threadIdx.x;
      float* s = (float*)lr_shared_memory();
      {body}
    }}"""
    launch = Launch("probe", (blocks, 1, 1), (threads, 1, 1), shared, (x, y), cluster)
    return program(signature("probe", [x], [y]), source, launch)


def scale(dtype=F32, names=("x", "y")):
    """y = a * x"""
    x, a, y = array(names[0], n, dtype=dtype), Var("a", F32), array(names[1], n, dtype=dtype)
    c_type = {F32: "float", DType.FLOAT16: "half", DType.BFLOAT16: "__nv_bfloat16"}[dtype]
    source = f"""extern "C" __global__ void scale(const {c_type}* x, float a, {c_type}* y, int n) {{
      int i = blockIdx.x * 256 + threadIdx.x;
      if (i < n) y[i] = {c_type}(a * float(x[i]));
    }}"""
    args = (x, ScalarArg(a, F32), y, ScalarArg(n, I32))
    launch = Launch("scale", (ceildiv(n, 256), 1, 1), (256, 1, 1), 0, args)
    return program(signature("scale", [x, a], [y]), source, launch)


def increment_vectors():
    """y += x, in 16-byte accesses."""
    x, y = array("x", n * 4), array("y", n * 4)
    source = """extern "C" __global__ void increment(const float4* x, float4* y) {
      int i = blockIdx.x;
      lr_check_aligned(x + i, 16), lr_check_aligned(y + i, 16);
      float4 a = x[i], b = y[i];
      y[i] = make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
    }"""
    launch = Launch("increment", (n, 1, 1), (1, 1, 1), 0, (x, y))
    return program(signature("increment", [x], [y], [y]), source, launch, alignment={x: 16, y: 16})


def reverse_and_sum():
    """y = x reversed and total = its sum: two launches, a workspace, and shared memory that grows with n."""
    x, y, total, staged = array("x", n), array("y", n), array("total"), array("staged", n)
    source = """
    extern "C" __global__ void reverse(const float* x, float* staged, long long n) {
      float* s = (float*)lr_shared_memory();
      for (int i = threadIdx.x; i < n; i += 64) s[i] = x[i];
      __syncthreads();
      for (int i = threadIdx.x; i < n; i += 64) staged[i] = s[n - 1 - i];
    }
    extern "C" __global__ void sum(int n, const float* staged, float* y, float* total) {
      float part = 0;
      for (int i = threadIdx.x; i < n; i += 32) part += y[i] = staged[i];
      for (int flip = 16; flip; flip /= 2) part += __shfl_xor_sync(~0u, part, flip);
      if (threadIdx.x == 0) *total = part;
    }"""
    return program(
        signature("reverse_and_sum", [x], [y, total]),
        source,
        Launch("reverse", (1, 1, 1), (64, 1, 1), n * 4, (x, staged, ScalarArg(n, DType.INT64))),
        Launch("sum", (1, 1, 1), (32, 1, 1), 0, (ScalarArg(n, I32), staged, y, total)),
        workspace=(staged,),
    )


def corner_tile():
    """y = the 8 x 32 tile of x at row 2 and column 4, through a tensor map."""
    x, y = array("x", n, 32), array("y", 8, 32)
    source = """extern "C" __global__ void tile(float* y, const __grid_constant__ lr_tensor_map map) {
    #ifdef LR_CPU
      for (int r = 0; r < map.box[1]; ++r) {
        int c = threadIdx.x + 4;
        unsigned char* source = map.base + (r + 2) * map.strides[0] + c * map.element_bytes;
        y[r * 32 + threadIdx.x] = map.rank == 2 && r + 2 < map.shape[1] && c < map.shape[0] ? *(float*)source : 0;
      }
    #else
      unsigned tile = __cvta_generic_to_shared(lr_shared_memory()), barrier = tile + 1024;
      if (threadIdx.x == 0) asm volatile(
        "{ .reg .pred done; mbarrier.init.shared.b64 [%1], 1; fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 1024;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2, {4, 2}], [%1];"
        "again: mbarrier.try_wait.parity.shared.b64 done, [%1], 0; @!done bra again; }"
        :: "r"(tile), "r"(barrier), "l"(&map) : "memory");
      __syncthreads();
      for (int i = threadIdx.x; i < 256; i += 32) y[i] = ((float*)lr_shared_memory())[i];
    #endif
    }"""
    tensor_map = TensorMapArg(x, (32, n), (128,), (32, 8), (1, 1), 0)
    launch = Launch("tile", (1, 1, 1), (32, 1, 1), 1032, (y, tensor_map))
    return program(signature("tile", [x], [y]), source, launch)


def with_launch(program, **changes):
    return replace(program, launches=(replace(program.launches[0], **changes),))
