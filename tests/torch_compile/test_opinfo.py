"""PyTorch's own samples of each operator that we lower, against eager.

The default run takes a few samples of each through the evaluator. `--all-samples` takes them all, in more
dtypes, through the rules and compiled kernels: on a GPU if there is one.
"""

import pytest

import looprules as lr

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")

from torch._functorch.aot_autograd import aot_function  # noqa: E402
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

from looprules.torch.compiler import compiled_graph  # noqa: E402
from looprules.torch.compiler.decompositions import decompositions  # noqa: E402
from looprules.torch.compiler.options import Options  # noqa: E402
from looprules.torch.compiler.plan import plan_graph  # noqa: E402

VIEWS = """view reshape permute t transpose unsqueeze squeeze squeeze.multiple expand narrow slice select diagonal
    unfold split split_with_sizes unbind chunk flatten"""
COMPUTED = """add sub rsub mul div.no_rounding_mode div.floor_rounding div.trunc_rounding floor_divide remainder neg abs
    reciprocal pow maximum minimum clamp clamp_min clamp_max exp exp2 log log2 log10 log1p sqrt rsqrt erf tanh sigmoid
    sin cos tan asin acos atan sinh cosh asinh acosh atanh atan2 hypot floor ceil trunc round sign eq ne lt le gt ge
    isnan isinf logical_not logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_not where
    masked_fill clone to bool half long tril triu lerp addcmul nn.functional.relu nn.functional.gelu
    nn.functional.silu nn.functional.hardtanh nn.functional.leaky_relu nn.functional.elu nn.functional.hardswish
    cat stack constant_pad_nd slice_scatter select_scatter flip repeat gather index_select __getitem__ scatter
    nn.functional.embedding cumsum sum mean prod any all amax amin argmax argmin
    max.reduction_with_dim max.reduction_no_dim
    min.reduction_with_dim min.reduction_no_dim var var_mean std softmax log_softmax logsumexp
    nn.functional.layer_norm nn.functional.group_norm nn.functional.rms_norm nn.functional.batch_norm
    nn.functional.cross_entropy nn.functional.max_pool2d nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d
    mm bmm addmm matmul nn.functional.linear nn.functional.conv1d nn.functional.conv2d nn.functional.conv3d
    nn.functional.conv_transpose1d nn.functional.conv_transpose2d nn.functional.conv_transpose3d
    __rpow__ nn.functional.interpolate.nearest"""
CONSTANTS = "full arange scalar_tensor"
OPS = {op.full_name: op for op in op_db}
# Operators whose samples are mostly of the forms that stay with PyTorch.
SELDOM_LOWERED = {"div.floor_rounding", "div.trunc_rounding", "floor_divide", "remainder", "scatter"}


class Evaluated:
    """Stands in for a kernel, at a hundredth of the cost of compiling one."""

    def __init__(self, func):
        self.func = func

    def __call__(self, *args):
        lr.evaluate(self.func, *(arg.detach().numpy() for arg in args))


def compiled(function, regions):
    def compile_graph(graph, _):
        plan = plan_graph(graph, library=False)
        regions.extend(plan.lowered)
        return compiled_graph.CompiledGraph(plan, Options(strict=True))

    return aot_function(function, compile_graph, decompositions=decompositions())


def check_sample(op, sample, regions):
    is_view, is_constant = (op.full_name in names.split() for names in (VIEWS, CONSTANTS))
    given = (sample.input, sample.args, sample.kwargs)
    tensors = [leaf for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]

    def function(*tensors):
        new = iter(tensors)
        first, args, kwargs = tree_map(
            lambda leaf: next(new) if isinstance(leaf, torch.Tensor) else leaf, given
        )
        # A view or a constant is lowered as part of what reads it.
        result = op(first + 1 if is_view else first, *args, **kwargs)
        return tree_map(lambda tensor: tensor * 3, result) if is_view or is_constant else result

    expected = function(*(tensor.clone() for tensor in tensors))
    if (
        "conv_transpose" in op.name and expected.dtype is torch.float16
    ):  # On a CPU, eager sums these in 16 bits.
        expected = function(*(tensor.float() for tensor in tensors)).half()
    try:
        actual = compiled(function, regions)(*tensors)
    except (DataDependentOutputException, DynamicOutputShapeException):  # Dynamo breaks the graph there.
        return
    is_half = any(
        tensor.dtype in (torch.float16, torch.bfloat16) for tensor in (*tensors, *tree_leaves(expected))
    )
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if is_half else {"rtol": 1e-4, "atol": 1e-4}
    torch.testing.assert_close(tree_leaves(actual), tree_leaves(expected), equal_nan=True, **tolerance)


@pytest.mark.parametrize("name", f"{VIEWS} {COMPUTED} {CONSTANTS}".split())
def test_samples_match_eager(name, request, monkeypatch):
    op, is_full, regions = OPS[name], request.config.getoption("--all-samples"), []
    device = "cuda" if is_full and torch.cuda.is_available() else "cpu"
    dtypes = [
        d for d in (torch.float32, torch.int64, torch.bool, torch.float16) if op.supports_dtype(d, device)
    ]
    if not is_full:
        monkeypatch.setattr(compiled_graph, "Kernel", Evaluated)
        monkeypatch.setattr(
            compiled_graph, "compile_all", lambda jobs: {job: Evaluated(job.func) for job in jobs}
        )
    for dtype in dtypes if is_full else dtypes[:1]:
        torch.manual_seed(0)
        samples = list(op.sample_inputs(device, dtype))
        for sample in samples if is_full else samples[:: max(1, len(samples) // 2)]:
            check_sample(op, sample, regions)
    assert regions or name in SELDOM_LOWERED
