"""The gradient of each operator against PyTorch's in float64."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import looprules as lr
from looprules import ops
from looprules.tir.host import shape_of
from looprules.tir.signature import outputs, sizes
from tests.fuzz.gradients import backward_arguments

torch = pytest.importorskip("torch")
F = torch.nn.functional

ACTIVATIONS = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "hardswish": F.hardswish,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def rms_norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def rope(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def int4_gemv(x, codes, scale):
    nibbles = (codes[..., None] >> torch.arange(0, 32, 4)) & 15
    return x @ ((nibbles.flatten(1) - 8) * scale.repeat_interleave(8, 1)).T


def on_images(function):
    return lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


def conv2d(**options):
    return on_images(lambda x, w, *bias: F.conv2d(x, w.permute(0, 3, 1, 2), *bias, **options))


def attention(q, k, v, lengths=None, slopes=None, window=None, soft_cap=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores, keys = q @ k.mT * q.shape[-1] ** -0.5, torch.arange(k.shape[2])
    ends = len(keys) if lengths is None else lengths[:, None, None, None]
    distance = torch.arange(q.shape[2])[:, None] + ends - q.shape[2] - keys
    scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
    scores = scores if slopes is None else scores - slopes[:, None, None] * distance
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def paged_attention(q, k, v, table, lengths):
    k, v = (x[table.long()].flatten(1, 2).transpose(1, 2) for x in (k, v))
    return attention(q.transpose(1, 2), k, v, lengths)[0].transpose(1, 2)


CASES = {
    "softmax": (ops.softmax, lambda x: x.softmax(1)),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(1)),
    "logsumexp": (ops.logsumexp, lambda x: x.logsumexp(1)),
    "masked_softmax": (
        partial(ops.masked_softmax, scale=0.5),
        lambda x, mask: (x / 2).masked_fill(~mask, -torch.inf).softmax(-1),
    ),
    "cross_entropy": (ops.cross_entropy, partial(F.cross_entropy, reduction="none", ignore_index=-1)),
    "layer_norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
    "rms_norm": (ops.rms_norm, rms_norm),
    "add_rms_norm": (ops.add_rms_norm, lambda x, r, w: (rms_norm(x + r, w), x + r)),
    "rms_norm_int8": (ops.rms_norm_int8, lambda x, w: rms_norm(x, w).abs().amax(1) / 127),
    "group_norm": (partial(ops.group_norm, channels=6, groups=2), lambda x, w, b: F.group_norm(x, 2, w, b)),
    "sum": (ops.sum, lambda x: x.sum(1)),
    "silu_mul": (ops.silu_mul, lambda gate, up: F.silu(gate) * up),
    "gelu": (ops.gelu, F.gelu),
    "rope": (partial(ops.rope, width=6), rope),
    "embedding": (partial(ops.embedding, 20), F.embedding),
    "transpose": (ops.transpose, torch.t),
    "linear": (ops.linear, F.linear),
    **{
        f"linear_{name}": (
            partial(ops.linear, 3, 4, 5, bias=True, activation=name),
            lambda x, w, b, activate=activate: activate(F.linear(x, w, b)),
        )
        for name, activate in ACTIVATIONS.items()
    },
    "int4_gemv": (partial(ops.int4_gemv, in_features=16, group=8), int4_gemv),
    "conv2d": (partial(ops.conv2d, 2, 6, 5, 2, 3, padding=1), conv2d(padding=1)),
    "conv2d_fused": (
        partial(ops.conv2d, 1, None, None, 2, 3, stride=2, padding=1, dilation=2, bias=True, residual=True),
        lambda x, w, b, r: conv2d(stride=2, padding=1, dilation=2)(x, w, b) + r,
    ),
    "max_pool2d": (
        partial(ops.max_pool2d, 1, 6, 7, 2, window=3, stride=2, padding=1),
        on_images(lambda x: F.max_pool2d(x, 3, 2, 1)),
    ),
    "avg_pool2d": (partial(ops.avg_pool2d, 1, padding=1), on_images(lambda x: F.avg_pool2d(x, 2, 2, 1))),
    "cumsum": (ops.cumsum, lambda x: x.cumsum(1)),
    "cumsum_backwards": (
        partial(ops.cumsum, exclusive=True, reverse=True),
        lambda x: x.flip(1).cumsum(1).flip(1) - x,
    ),
    "topk": (partial(ops.topk, k=3), lambda x: x.sort(descending=True, stable=True).values[:, :3]),
    "scatter_add": (
        partial(ops.scatter_add, rows=4),
        lambda at, x: x.new_zeros(4, x.shape[1]).index_add(0, at, x),
    ),
    "segment_sum": (
        ops.segment_sum,
        lambda x, ends: torch.stack([x[a:b].sum(0) for a, b in pairwise(ends)]),
    ),
    "attention": (partial(ops.attention, 1, 2, 3, 5, 4, causal=True), lambda *x: attention(*x)[0]),
    "attention_with_everything": (
        partial(
            ops.attention,
            2,
            4,
            2,
            5,
            4,
            key_heads=2,
            window=3,
            lengths=True,
            alibi=True,
            soft_cap=2.0,
            lse=True,
        ),
        partial(attention, window=3, soft_cap=2.0),
    ),
    "paged_attention": (
        partial(ops.paged_attention, 2, 4, 2, 9, 4, page_size=2, pool=4, key_heads=2),
        paged_attention,
    ),
}
IN_16_BITS = ["softmax", "layer_norm", "linear_gelu", "conv2d", "max_pool2d", "embedding", "attention"]


def arguments(func):
    rng = np.random.default_rng(0)
    values = {var: 5 + 2 * n for n, var in enumerate(sizes(func))}
    draw = {
        "Mask": lambda shape: rng.random(shape) < 0.8,
        "Codes": lambda shape: rng.integers(-(2**31), 2**31, shape),
        "Label": lambda shape: np.arange(-1, shape[0] - 1),
        "Lengths": lambda shape: rng.integers(2, 6, shape),
    }

    def usual(param):
        return rng.standard_normal if param.dtype.is_float else partial(rng.integers, 0, 4)

    return [draw.get(p.name, usual(p))(shape_of(p, values)).astype(p.dtype.numpy) for p in func.params]


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [(name, "float32", 1e-5) for name in CASES]
    + [(name, "float16", 2e-3) for name in IN_16_BITS]
    + [("linear_gelu", "bfloat16", 2e-2)],
)
def test_an_operator(name, dtype, tolerance):
    make, reference = CASES[name]
    func = make(dtype=dtype)
    args, backward = arguments(func), lr.grad(func)
    given, seeds, gradients = backward_arguments(func, backward, args, np.random.default_rng(1))
    lr.evaluate(backward, *given)

    def wide(x):
        return (
            torch.tensor(x)
            if x.dtype.kind in "ib"
            else torch.tensor(x.astype(np.float64), requires_grad=True)
        )

    inputs = [wide(x) for x in args[: -len(outputs(func))]]
    results = reference(*inputs)
    torch.autograd.backward(results, [wide(seed) for seed in seeds.values()])
    assert list(gradients) == [n for n, x in enumerate(inputs) if x.requires_grad]
    for position, gradient in gradients.items():
        want = inputs[position].grad.numpy()
        np.testing.assert_allclose(
            gradient.astype(np.float64), want, rtol=0, atol=tolerance * abs(want).max()
        )


def test_every_operator_is_tested():
    assert set(ops.__all__) - set(CASES) == {"argmax", "histogram"}


def test_it_is_the_backward_of_an_operator():
    from looprules.torch import custom_op

    func = ops.add_rms_norm(dtype="float32")
    op = custom_op(func, backward=lr.grad(func))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 8), (3, 8), (8,))]
    ours, theirs = (
        torch.autograd.grad(f(*inputs)[0].sin().sum(), inputs) for f in (op, CASES["add_rms_norm"][1])
    )
    torch.testing.assert_close(ours, theirs)
