"""Each operator against NumPy, through the evaluator."""

import math
from functools import partial

import numpy as np
import pytest

from looprules import ops
from looprules.analysis.structural_equal import assert_structural_equal
from looprules.errors import ArgumentError
from looprules.tir.evaluator import evaluate
from looprules.tir.host import shape_of
from looprules.tir.parser import parse
from looprules.tir.signature import outputs, sizes

erf = np.vectorize(math.erf)
ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "gelu": lambda x: x / 2 * (1 + erf(x / 2**0.5)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}


def logsumexp(x):
    return np.log(np.exp(x).sum(-1))


def softmax(x):
    return np.exp(x - logsumexp(x)[..., None])


def rms(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def standardize(x):
    return rms(x - x.mean(-1, keepdims=True))


def cross_entropy(x, label):
    valid = (label >= 0) & (label < x.shape[1])
    return np.where(valid, logsumexp(x) - x[np.arange(len(x)), label * valid], 0)


def rms_norm_int8(x, weight):
    scale = np.abs(rms(x) * weight).max(1) / 127
    return np.rint(rms(x) * weight / scale[:, None]), scale


def group_norm(x, weight, bias):
    return standardize(x.reshape(len(x), 2, -1)).reshape(x.shape) * weight[:, None] + bias[:, None]


def rope(x, cos, sin):
    (a, b), cos, sin = np.split(x, 2, -1), cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def embedding(ids, table):
    return np.array([table[i] if 0 <= i < len(table) else 0 * table[0] for i in ids])


def int4_gemv(x, codes, scale):
    nibbles = (codes[..., None] >> np.arange(0, 32, 4)) & 15
    return x @ ((nibbles.reshape(len(codes), -1) - 8) * scale.repeat(16, 1)).T


def windows(x, span, stride, padding, border=0):
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)], constant_values=border)
    return np.lib.stride_tricks.sliding_window_view(padded, (span, span), (1, 2))[:, ::stride, ::stride]


def conv2d(x, w, stride=1, padding=0, dilation=1):
    pixels = windows(x, 2 * dilation + 1, stride, padding)[..., ::dilation, ::dilation]
    return np.einsum("nyxcrs,frsc->nyxf", pixels, w)


def attention(q, k, v, slopes=None):
    """Heads in pairs share their keys. With `slopes`, the scores are capped and hidden outside a window."""
    (n, m), (k, v) = (q.shape[2], k.shape[2]), (x.repeat(2, 1) for x in (k, v))
    scores, ahead = q @ k.mT / q.shape[3] ** 0.5, np.arange(m) - np.arange(m - n, m)[:, None]
    if slopes is None:
        return softmax(scores) @ v
    scores = np.where(
        (ahead <= 0) & (ahead > -3), 2 * np.tanh(scores / 2) + slopes[:, None, None] * ahead, -np.inf
    )
    return softmax(scores) @ v, logsumexp(scores)


ATTENTION = partial(ops.attention, 2, 4, 3, head_size=6, key_heads=2)
CASES = {
    "attention": (ATTENTION, attention),
    "attention_variant": (partial(ATTENTION, window=3, alibi=True, soft_cap=2, lse=True), attention),
    "softmax": (ops.softmax, softmax),
    "softmax_constant": (partial(ops.softmax, 3, 40, out_dtype="float32"), softmax),
    "log_softmax": (ops.log_softmax, lambda x: np.log(softmax(x))),
    "logsumexp": (ops.logsumexp, logsumexp),
    "masked_softmax": (
        partial(ops.masked_softmax, scale=0.5),
        lambda x, mask: softmax(np.where(mask, x / 2, -np.inf)),
    ),
    "cross_entropy": (partial(ops.cross_entropy, 40), cross_entropy),
    "layer_norm": (ops.layer_norm, lambda x, w, b: standardize(x) * w + b),
    "rms_norm": (ops.rms_norm, lambda x, w: rms(x) * w),
    "add_rms_norm": (ops.add_rms_norm, lambda x, r, w: (rms(x + r) * w, x + r)),
    "rms_norm_int8": (ops.rms_norm_int8, rms_norm_int8),
    "group_norm": (partial(ops.group_norm, channels=6, groups=2), group_norm),
    "argmax": (ops.argmax, lambda x: x.argmax(1)),
    "sum": (ops.sum, lambda x: x.sum(1)),
    "silu_mul": (ops.silu_mul, lambda gate, up: ACTIVATIONS["silu"](gate) * up),
    "gelu": (ops.gelu, ACTIVATIONS["gelu"]),
    "gelu_tanh": (partial(ops.gelu, tanh=True), ACTIVATIONS["gelu_tanh"]),
    "rope": (partial(ops.rope, width=6), rope),
    "embedding": (partial(ops.embedding, 40), embedding),
    "transpose": (ops.transpose, np.transpose),
    "linear": (ops.linear, lambda x, w: x @ w.T),
    "int4_gemv": (partial(ops.int4_gemv, in_features=48, group=16), int4_gemv),
    "conv2d": (partial(ops.conv2d, 2, 6, 5, 4, 3), conv2d),
    "conv2d_fused": (
        partial(ops.conv2d, stride=2, padding=1, dilation=2, bias=True, activation="silu", residual=True),
        lambda x, w, b, r: ACTIVATIONS["silu"](conv2d(x, w, 2, 1, 2) + b) + r,
    ),
    "max_pool2d": (
        partial(ops.max_pool2d, window=3, stride=2, padding=1),
        lambda x: windows(x, 3, 2, 1, -np.inf).max((4, 5)),
    ),
    "avg_pool2d": (partial(ops.avg_pool2d, padding=1), lambda x: windows(x, 2, 2, 1).mean((4, 5))),
}


def check(func, reference, tolerance):
    rng = np.random.default_rng(0)
    values = {var: 5 + 2 * i for i, var in enumerate(sizes(func))}
    draw = {
        "bool": lambda shape: rng.random(shape) < 0.8,
        "int64": lambda shape: rng.integers(-1, 7, shape),
        "int32": lambda shape: rng.integers(-(2**31), 2**31, shape),
    }
    inputs = [
        draw.get(param.dtype, rng.standard_normal)(shape_of(param, values)).astype(param.dtype.numpy)
        for param in func.params[: -len(outputs(func))]
    ]
    got = evaluate(func, *inputs)
    want = reference(*(x if x.dtype.kind in "ib" else x.astype(np.float64) for x in inputs))
    for a, b in zip(*(r if isinstance(r, tuple) else (r,) for r in (got, want)), strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a.astype(np.float64), b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 2e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("name", CASES)
def test_values(name, dtype, tolerance):
    make, reference = CASES[name]
    check(make(dtype=dtype), reference, tolerance)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    func = ops.linear(dtype="float32", bias=True, activation=activation)
    check(func, lambda x, w, b: ACTIVATIONS[activation](x @ w.T + b), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_printed_script_stands_alone(name):
    func = CASES[name][0]()
    assert_structural_equal(parse(func.script()), func)


def test_every_operator_is_tested():
    assert set(ops.__all__) <= {
        *CASES,
        "paged_attention",
        "histogram",
        "scatter_add",
        "segment_sum",
        "cumsum",
        "topk",
    }


def test_operators_with_loaded_indices():
    x, index = np.arange(12, dtype=np.float16).reshape(6, 2), np.int64([3, 0, 3, 1, 3, 0])
    assert evaluate(ops.scatter_add(rows=4), index, x).tolist() == [[12, 14], [6, 7], [0, 0], [12, 15]]
    assert evaluate(ops.histogram(bins=3, dtype="int64"), index - 1).tolist() == [1, 0, 3]
    assert evaluate(ops.segment_sum(), x, np.int32([1, 3, 3, 6])).tolist() == [[6, 8], [0, 0], [24, 27]]


def test_paged_attention():
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal(shape, np.float32) for shape in [(1, 1, 2, 4), *[(3, 2, 1, 4)] * 2])
    func = ops.paged_attention(heads=2, head_size=4, dtype="float32", page_size=2, key_heads=1)
    got = evaluate(func, q, k, v, np.int32([[2, 0, 99]]), np.int32([3]))
    keys, values = (x[[2, 0]].reshape(1, 1, 4, 4)[:, :, :3] for x in (k, v))
    np.testing.assert_allclose(got.swapaxes(1, 2), attention(q.swapaxes(1, 2), keys, values), atol=1e-5)


def test_running_totals():
    x = np.int32([[1, 2, 3]])
    assert evaluate(ops.cumsum(dtype="int32"), x).tolist() == [[1, 3, 6]]
    assert evaluate(ops.cumsum(dtype="int32", exclusive=True, reverse=True), x).tolist() == [[5, 3, 0]]
    ones = np.ones((1, 3000), np.float16)  # A float16 total would stop at 2048.
    assert evaluate(ops.cumsum(dtype="float16"), ones)[0, -1] == 3000


def test_the_best_of_a_row():
    x = np.float32([[1, 5, np.nan, 5, 2], [-np.inf, np.nan, 7, -np.inf, -np.inf]])
    best, at = evaluate(ops.topk(k=3), x)
    assert best.tolist() == [[5, 5, 2], [7, -np.inf, -np.inf]]
    assert at.tolist() == [[1, 3, 4], [2, -1, -1]]
    assert evaluate(ops.topk(k=2, largest=False), x)[1].tolist() == [[0, 4], [0, 3]]


def test_extreme_rows():
    x = np.float32([[-np.inf, -np.inf], [1e30, 1e30]])
    assert evaluate(ops.logsumexp(dtype="float32"), x).tolist() == [-np.inf, x[1, 0]]
    assert evaluate(ops.argmax(dtype="float32"), x).tolist() == [0, 0]
    codes, _ = evaluate(ops.rms_norm_int8(), np.zeros((1, 4), np.float16), np.ones(4, np.float16))
    assert not codes.any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ops.softmax(-1), "`rows` must be an integer of at least 0"),
        (lambda: ops.softmax(4, "float16"), "`length` must be an integer"),
        (lambda: ops.rms_norm(dtype="int8"), "dtype must be one of"),
        (lambda: ops.linear(activation="swish"), "`activation` must be one of"),
        (lambda: ops.group_norm(channels=48), "`channels` must be a multiple of 32"),
        (lambda: ops.conv2d(1, 2, 2), "does not fit"),
        (lambda: ops.topk(k=65), "`k` must be at most 64"),
        (lambda: ops.softmax(True), "`rows` must be an integer"),
        (lambda: ops.cumsum(dtype="int8"), "'int32', 'int64', got 'int8'"),
        (lambda: ops.max_pool2d(stride=0), "`stride`"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises(ArgumentError, match=message):
        make()
