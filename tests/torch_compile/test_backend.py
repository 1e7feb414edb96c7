"""`torch.compile(backend="looprules")` does what eager does. On a machine with a GPU, it is tried there."""

import warnings

import pytest

import looprules as lr
from looprules.driver import ahead
from looprules.rules.engine import inlining

torch = pytest.importorskip("torch")

from looprules.torch import explain, trace  # noqa: E402
from looprules.torch.compiler import backend  # noqa: E402
from looprules.torch.compiler.backend import compile_module  # noqa: E402
from looprules.torch.compiler.plan import plan_graph  # noqa: E402

F = torch.nn.functional
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


def randn(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def compiled(function, dynamic=None, **options):
    return torch.compile(
        function, backend=compile_module, dynamic=dynamic, options={"strict": True, **options}
    )


def check(function, *args, **options):
    expected, actual = function(*args), compiled(function, **options)(*args)
    torch.testing.assert_close(actual, expected, equal_nan=True, check_stride=True, rtol=1e-4, atol=1e-5)
    return actual


def test_views_of_inputs_and_of_results_are_no_copies():
    def function(x):
        q, k = (x * 2).view(3, 5, 2, 4).unbind(2)
        return q.transpose(0, 1) + k.permute(1, 0, 2).flip(0) + x[1:2, :, 1::2].transpose(0, 1)

    check(function, randn(3, 5, 8))
    (graph,) = explain(function, randn(3, 5, 8)).graphs
    assert len(graph.kernels) == 1 and not graph.left


def test_inputs_that_are_sliced_broadcast_or_misaligned():
    whole = randn(6, 17)
    function = compiled(lambda a, b: (a + b).softmax(-1))
    for a in (whole[:, :8], whole[:, 1:9], whole[:, 4:12]):
        b = whole[0, 3:11].expand(6, 8)
        torch.testing.assert_close(function(a, b), (a + b).softmax(-1))


def test_channels_last_is_kept():
    x = randn(2, 8, 5, 5).contiguous(memory_format=torch.channels_last)
    y = check(lambda x: F.avg_pool2d(x.relu(), 2), x)
    assert y.is_contiguous(memory_format=torch.channels_last) and not y._is_view()


@pytest.mark.parametrize("compiles", [True, False])
def test_a_run_of_convolutions_is_channels_last_only_inside(compiles, monkeypatch):
    def function(x, w):
        x = y = F.conv2d(x, w[:, :2], padding=1).relu()
        for _ in range(4):
            y = F.conv2d(y, w, padding=1).tanh()
        return F.max_pool2d(x + y, 2).view(2, -1), y.mean((2, 3)), y

    def note(graph, **options):
        plans.append(plan_graph(graph, **options))
        return plans[-1]

    plans, x, w = [], randn(2, 2, 4, 4).half(), randn(8, 8, 3, 3).half() / 8
    monkeypatch.setattr(backend, "plan_graph", note)
    if not compiles:
        monkeypatch.setattr(lr.Kernel, "_compile_ahead", None)
    with warnings.catch_warnings(action="ignore"):
        actual = compiled(function, strict=compiles)(x, w)
    torch.testing.assert_close(actual, function(x, w), rtol=1e-2, atol=1e-2, check_stride=True)
    convolutions = plans[0].module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.convolution.default
    )
    assert [node.meta["val"].stride(1) for node in convolutions] == [1] * 5


def test_mutated_inputs_and_aliased_outputs():
    def function(x):
        x[1].add_(1)
        y = x * 2
        return x[0], y, y.t()

    theirs = randn(3, 4)
    mine = theirs.clone()
    actual, expected = compiled(function)(mine), function(theirs)
    torch.testing.assert_close((mine, *actual), (theirs, *expected))
    assert actual[0].data_ptr() == mine.data_ptr() and actual[1].data_ptr() == actual[2].data_ptr()


def test_nan_is_kept():
    x = randn(4, 9)
    x[1, 3] = x[1, 5] = x[2, 0] = torch.nan
    check(
        lambda x: (x.relu(), x.clamp(-1, 1), x.amax(1), x.argmin(1), x.softmax(1), torch.maximum(x[0], x[1])),
        x,
    )


def test_empty_tensors():
    check(lambda x, y: (x.sum(0), x + 1, torch.cat([x, y]) * 2), randn(0, 3), randn(2, 3))


def test_an_index_out_of_range_is_an_error():
    if DEVICE == "cuda":
        pytest.skip("it would end the CUDA context, as in eager")
    with pytest.raises(lr.EvaluationError, match="assert"):
        compiled(lambda ids, table: F.embedding(ids, table) + 1)(torch.tensor([0, 4]), randn(4, 8))


def test_autocast_and_a_retained_graph():
    layer, x = torch.nn.Linear(16, 32, device=DEVICE), randn(32, 16)

    def gradient(function):
        layer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = function(x)
        assert y.dtype is torch.bfloat16
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        return y, layer.weight.grad

    function = lambda x: F.gelu(layer(x))
    torch.testing.assert_close(gradient(compiled(function)), gradient(function), rtol=2e-2, atol=0.1)


def test_random_numbers_are_pytorchs():
    function, x = lambda x: torch.rand_like(x) + x.exp() * torch.randn_like(x), randn(5, 8)
    results = []
    for one in (function, compiled(function)):
        torch.manual_seed(1)
        results.append(one(x))
    torch.testing.assert_close(*results)


def test_new_sizes_need_few_compiles(monkeypatch):
    kernels = []
    monkeypatch.setattr(lr.Kernel, "__call__", _noting(lr.Kernel.__call__, kernels))
    function = lambda x: F.layer_norm(x[:, 1:].flatten(0, 1) * x.shape[1], (8,))
    ours = compiled(function)
    for batch, length in [(2, 5), *((b, n) for b in (3, 4, 7) for n in (4, 6, 7, 8))]:
        x = randn(batch, length, 8)
        torch.testing.assert_close(ours(x), function(x))
    assert sum(len(kernel.variants) for kernel in set(kernels)) == 2


def _noting(method, owners):
    return lambda owner, *args: (owners.append(owner), method(owner, *args))[1]


def test_what_is_not_known_stays_with_pytorch():
    def function(x):
        return torch.fft.fft(x.exp()).abs().sort().values.div(2, rounding_mode="floor") + 1

    check(function, randn(4, 8))
    text = repr(explain(function, randn(4, 8)))
    assert "sort stays with PyTorch: it has no lowering" in text
    assert "abs stays with PyTorch: torch.complex64 is not lowered" in text


def test_a_region_that_fails_is_left_with_one_warning(monkeypatch):
    def fail(*_):
        raise RuntimeError("no such luck")

    monkeypatch.setattr(lr.Kernel, "_compile_ahead", fail)
    function, x = lambda x: (x.t() * 3).sort().values.cos(), randn(4, 7)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lenient = compiled(function, strict=False)
        torch.testing.assert_close([lenient(x), lenient(x)], [function(x)] * 2)
    assert len([warning for warning in caught if "no such luck" in str(warning.message)]) == 1
    with pytest.raises(RuntimeError, match="no such luck"):
        compiled(function)(x)


def test_a_graph_that_fails_is_left_with_a_warning(monkeypatch):
    monkeypatch.setattr(backend, "plan_graph", None)
    x = randn(4)
    with pytest.warns(UserWarning, match="could not lower a graph"):
        torch.testing.assert_close(compiled(torch.exp, strict=False)(x), x.exp())


def test_an_unknown_option_is_refused():
    with pytest.raises(Exception, match="has no option 'epilogue_fusion'"):
        compiled(torch.exp, epilogue_fusion=True)(randn(3))


def test_repeated_layers_are_one_kernel_each():
    def layer():
        return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU(), torch.nn.LayerNorm(64))

    model = torch.nn.Sequential(*(layer() for _ in range(5))).to(DEVICE, torch.float16)
    with torch.no_grad():
        x = randn(128, 64, dtype=torch.float16)
        (graph,) = explain(model, x, target="sm_90", options={"library": False}).graphs
    product, norm = graph.kernels
    assert (product.rule, product.ops, product.count, norm.count) == ("Matmul", ("addmm",), 5, 5)
    assert {"gelu", "var_mean"} < set(norm.ops) and norm.bytes == 2 * (2 * 128 * 64 + 2 * 64)


@pytest.mark.parametrize(
    ("function", "is_ours"),
    [
        (lambda x, w: x @ w, False),
        (lambda x, w: (x @ w + x).softmax(-1), False),
        (lambda x, w: (x @ w).relu(), True),
        (lambda x, w: ((y := x @ w + x), y.softmax(-1)), True),
        (lambda x, w: x @ w[:, :61].contiguous(), True),
    ],
)
def test_a_product_is_ours_where_that_saves_a_pass_or_rows_are_odd(function, is_ours):
    (graph,) = explain(function, randn(128, 64).half(), randn(64, 64).half(), target="sm_90").graphs
    assert [left.op for left in graph.left] == ([] if is_ours else ["mm"])


def test_a_reader_goes_ahead_of_pytorchs_operator_to_join_its_region():
    def function(x):
        y = x.exp()
        return y.sort().values, y * x.sin()

    check(function, randn(4, 8))
    (graph,) = explain(function, randn(4, 8)).graphs
    assert [kernel.ops for kernel in graph.kernels] == [("exp", "sin", "mul")]


def test_the_scales_of_frozen_batch_norms_are_made_in_one_launch(monkeypatch):
    monkeypatch.setattr(inlining, "LARGE_READER", 1 << 10)
    norms = [torch.nn.BatchNorm1d(4, device=DEVICE).eval().requires_grad_(False) for _ in range(3)]
    for norm in norms:
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(1, 2)

    def function(x):
        for norm in norms:
            x = norm(x).sort().values
        return x

    check(function, randn(4096, 4))
    (graph,) = explain(function, randn(4096, 4)).graphs
    assert [kernel.count for kernel in graph.kernels if "rsqrt" in kernel.ops] == [1]


@pytest.mark.parametrize("mask", ["none", "causal", "built", "bias"])
def test_attention_is_one_kernel(mask):
    def function(packed, lengths, bias):
        q, k, v = (x.transpose(1, 2) for x in packed.split([4, 2, 2], 2))
        position = torch.arange(70, device=DEVICE)
        built = (position <= position[:, None]) & (position < lengths[:, None, None, None])
        if mask == "bias":  # As models do that cannot rely on `enable_gqa`.
            k, v = (x[:, :, None].expand(2, 2, 2, 70, 32).reshape(2, 4, 70, 32) for x in (k, v))
        given = {"built": built, "bias": bias}.get(mask)
        return F.scaled_dot_product_attention(q, k, v, given, is_causal=mask == "causal", enable_gqa=True)

    args = randn(2, 70, 8, 32).half(), torch.tensor([0, 50], device=DEVICE), randn(70, 70).half()
    expected = function(args[0].float(), args[1], args[2].float())
    torch.testing.assert_close(compiled(function)(*args).float(), expected, rtol=2e-3, atol=2e-3)
    (graph,) = explain(function, *args, target="sm_90").graphs
    assert [kernel.rule for kernel in graph.kernels] == ["Attention"] and not graph.left


def test_attention_that_is_spelled_out_is_one_kernel():
    def function(q):
        position = torch.arange(40, device=DEVICE)
        fill = torch.where(position <= position[:, None], q.new_zeros(()), torch.finfo(q.dtype).min)
        return (q @ q.mT * 0.125 + fill).float().softmax(-1).to(q.dtype) @ q

    q = randn(1, 40, 2, 32).half().transpose(1, 2)
    torch.testing.assert_close(compiled(function)(q).float(), function(q.float()), rtol=1e-2, atol=1e-2)
    (graph,) = explain(function, q, target="sm_90").graphs
    assert [kernel.rule for kernel in graph.kernels] == ["Attention"] and not graph.left


def test_a_mask_for_packed_sequences_is_causal_with_the_default_positions():
    def function(q):
        position = torch.arange(40, device=DEVICE)
        sequence = (torch.diff(position, prepend=position[:1] - 1) != 1).cumsum(0)
        i, j = position[:, None], position[None, :]
        mask = (position[j] <= position[i]) & (sequence[i] == sequence[j])
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, q, q, mask), q, q, mask)

    q = randn(1, 1, 40, 32).half()
    torch.testing.assert_close(compiled(function)(q).float(), function(q.float()), rtol=4e-3, atol=4e-3)
    (graph,) = explain(function, q, target="sm_90").graphs
    assert [kernel.rule for kernel in graph.kernels] == ["Attention"] * 2 and not graph.left


def test_regions_compile_in_other_processes(monkeypatch):
    monkeypatch.setattr(ahead, "MIN_CORES", 1)
    check(lambda x: (x * 1.25).sort().values.tanh(), randn(3, 11))


def test_trace_gives_loops_that_print_and_run():
    def gated(x, gate, scale):
        return (F.rms_norm(x, (8,)) * gate.sigmoid() * scale).t()

    x, gate = torch.randn(4, 8), torch.randn(8)
    func = lr.parse(trace(gated, x.to("meta"), gate.to("meta"), 0.5).script())
    assert (func.name, *(param.name for param in func.params[:2])) == ("gated", "x", "gate")
    torch.testing.assert_close(lr.build(func)(x, gate), gated(x, gate, 0.5))


def test_trace_keeps_a_tensor_given_twice_apart():
    x, y = torch.randn(2, 5)
    torch.testing.assert_close(lr.build(trace(lambda a, b: a - b, x, x))(x, y), x - y)


def test_trace_takes_a_modules_parameters_first():
    layer, x = torch.nn.Linear(8, 3), torch.randn(4, 8)
    func, y = trace(layer, x), torch.empty(4, 3)
    assert [param.name for param in func.params[:2]] == ["weight", "bias"]
    lr.evaluate(func, *(tensor.detach().numpy() for tensor in (layer.weight, layer.bias, x, y)))
    torch.testing.assert_close(y, layer(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [(lambda x: x.sort().values, "aten.sort.default"), (lambda x: x.add_(1), "in place")],
)
def test_trace_says_what_it_cannot_take(function, reason):
    with pytest.raises(lr.Error, match=reason):
        trace(function, torch.randn(4))


@needs_gpu
def test_a_side_stream():
    function, x = compiled(lambda x: (x + 1).softmax(-1)), torch.zeros(64, 512, device=DEVICE)
    function(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch.testing.assert_close(function(x.normal_()), (x + 1).softmax(-1))


@needs_gpu
def test_cuda_graphs_overwrite_no_result_and_train(monkeypatch):
    replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", _noting(torch.cuda.CUDAGraph.replay, replays))
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.GELU()).cuda()
    ours = torch.compile(model, backend=compile_module, mode="reduce-overhead")
    inputs = [randn(16, 32) for _ in range(6)]
    with torch.no_grad():
        torch.testing.assert_close([ours(x) for x in inputs], [model(x) for x in inputs])
    for x in inputs:
        replays.clear()
        gradients = [torch.autograd.grad(one(x).square().sum(), model.parameters()) for one in (ours, model)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
        with torch.no_grad():
            model[0].weight.mul_(0.9)
    assert len(replays) == 2
