"""Kernels as PyTorch operators."""

import copy
import importlib
import pickle

import pytest
from support import handmade
from support.handmade import BACKENDS, GPU_BACKENDS, kernel, need, need_torch_gpu

from looprules import build, ops
from looprules.errors import Error
from looprules.script import tir as T

torch = pytest.importorskip("torch")
operators = importlib.import_module("looprules.torch.operators")
custom_op = operators.custom_op


def scale_op(backend, backward_names=("dy", "dx")):
    return custom_op(kernel(handmade.scale(), backend), kernel(handmade.scale(names=backward_names), backend))


def random(backend, length, **options):
    if backend != "cpu":
        need_torch_gpu()
    return torch.randn(length, device="cpu" if backend == "cpu" else "cuda", **options)


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck_and_gradients(backend):
    scale, x = scale_op(backend), random(backend, 10, requires_grad=True)
    torch.library.opcheck(scale, (x, 3.0))
    scale(x[::2], 3.0).sum().backward()
    assert x.grad.tolist() == [3, 0] * 5


@pytest.mark.parametrize("backend", BACKENDS)
def test_several_results_and_an_update_in_place(backend):
    reverse = custom_op(kernel(handmade.reverse_and_sum(), backend))
    increment = custom_op(kernel(handmade.increment_vectors(), backend))
    x, y = random(backend, 8), random(backend, 16)
    torch.library.opcheck(reverse, (x,))
    torch.library.opcheck(increment, (x, y[:8]))
    expected = y[::2] + x
    assert increment(x, y[::2]) is None
    assert torch.equal(y[::2], expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_whole_graph_serves_every_size(backend):
    scale, graphs = scale_op(backend), []
    torch.compiler.reset()
    count = lambda graph, inputs: graphs.append(graph) or graph
    compiled = torch.compile(lambda x: scale(x + 1, 2.0).relu(), fullgraph=True, dynamic=True, backend=count)
    for length in (5, 9, 300):
        x = random(backend, length)
        assert torch.equal(compiled(x), (2 * (x + 1)).relu())
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_the_compilers_cuda_graphs(backend):
    scale = scale_op(backend)
    reverse = custom_op(kernel(handmade.reverse_and_sum(), backend))
    torch.compiler.reset()
    compiled = torch.compile(lambda x: reverse(scale(x, 2.0))[0], fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = random(backend, 50)
        assert torch.equal(compiled(x), 2 * x.flip(0))


def test_names_that_do_not_line_up_are_explained():
    with pytest.raises(Error, match=r"input `g` .* \(x, a, y\) .* \(dy\)"):
        scale_op("cpu", ("g", "dx"))
    with pytest.raises(Error, match=r"output `out` .* \(dx\)"):
        scale_op("cpu", ("y_grad", "out"))


def test_an_operators_name_means_one_function():
    scale = kernel(handmade.scale())
    assert custom_op(scale, name="tests::scale") is custom_op(scale, name="tests::scale")
    assert torch.ops.tests.scale(torch.ones(2), 4.0).tolist() == [4, 4]
    with pytest.raises(Error, match="already another function"):
        custom_op(kernel(handmade.reverse_and_sum()), name="tests::scale")
    with pytest.raises(Error, match="namespace::name"):
        custom_op(scale, name="scale")


@T.prim_func
def cube(x: T.Buffer(("n",)), y: T.Buffer(("n",))):
    for i in range(x.shape[0]):
        y[i] = x[i] * x[i] * x[i]


@T.prim_func
def cube_backward(x: T.Buffer(("n",)), y: T.Buffer(("n",)), grad_y: T.Buffer(("n",)), dx: T.Buffer(("n",))):
    for i in range(x.shape[0]):
        dx[i] = 3.0 * y[i] / x[i] * grad_y[i]


@pytest.mark.parametrize("backend", BACKENDS)
def test_prim_funcs_forwards_and_backwards(backend):
    x = random(backend, 64, requires_grad=True)
    operator = custom_op(cube, cube_backward, backend=need(backend).name)
    assert operator is custom_op(cube, cube_backward, backend=backend)
    torch.compile(lambda x: operator(x).sum(), fullgraph=True, backend="aot_eager")(x).backward()
    torch.testing.assert_close(x.grad, 3 * x.detach() ** 2)


def test_options_are_checked_and_arguments_keep_their_names():
    func = ops.sum(dtype="float32")
    with pytest.raises(Error, match="`backnd=`: use rules"):
        custom_op(func, backnd="cpu")
    with pytest.raises(Error, match="built already"):
        custom_op(build(func, backend="cpu"), backend="cpu")
    assert custom_op(func, backend="cpu")(X=torch.ones(2, 3)).tolist() == [3, 3]


@T.prim_func
def two(x: T.Buffer((4,)), y: T.Buffer((4,)), r: T.Buffer((4,))):
    for i in range(4):
        y[i] = 2.0 * x[i]
        r[i] = 3.0 * x[i]


@T.prim_func
def from_y(dy: T.Buffer((4,)), dx: T.Buffer((4,))):
    for i in range(4):
        dx[i] = 2.0 * dy[i]


@T.prim_func
def from_both(dy: T.Buffer((4,)), dr: T.Buffer((4,)), dx: T.Buffer((4,))):
    for i in range(4):
        dx[i] = 2.0 * dy[i] + 3.0 * dr[i]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_the_backward_does_not_take_raises(compiled):
    operator, x = custom_op(two, from_y, backend="cpu"), torch.ones(4, requires_grad=True)
    torch.compiler.reset()
    call = torch.compile(lambda x: operator(x), fullgraph=True, backend="aot_eager") if compiled else operator
    call(x)[0].sum().backward()
    assert x.grad.tolist() == [2] * 4
    with pytest.raises(Error, match=r"reaches the output `r`.* add an input `dr`"):
        sum(call(x)).sum().backward()


def test_an_unused_output_has_a_gradient_of_zeros():
    x = torch.ones(4, requires_grad=True)
    custom_op(two, from_both, backend="cpu")(x)[1].sum().backward()
    assert x.grad.tolist() == [3] * 4


@T.prim_func
def append(K: T.Buffer((2,)), pos: T.int32, Twice: T.Buffer((2,)), Cache: T.Buffer(("n",))):
    for i in range(2):
        Twice[i] = 2.0 * K[i]
        Cache[pos + i] = K[i]


def test_outputs_that_the_caller_passes():
    operator, cache = custom_op(append, mutates=["Cache"], backend="cpu"), torch.zeros(5)
    assert operator(torch.ones(2), 1, cache).tolist() == [2, 2]
    torch.compiler.reset()
    torch.compile(lambda k: operator(k, 3, cache), fullgraph=True, backend="aot_eager")(torch.full((2,), 7.0))
    assert cache.tolist() == [0, 1, 1, 7, 7]
    torch.library.opcheck(operator, (torch.ones(2), 1, cache), test_utils=("test_schema", "test_faketensor"))
    with pytest.raises(Error, match=r"names 'K', but the outputs of append are Twice, Cache"):
        custom_op(append, mutates="K")
    with pytest.raises(Error, match="cannot make `Twice`"):
        custom_op(operator_kernel := build(append, backend="cpu"), mutates="Cache")
    assert (
        custom_op(operator_kernel, mutates=["Twice", "Cache"])(cache[:2], 0, cache[2:4], torch.ones(2))
        is None
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernel_that_overwrites_a_saved_tensor_spoils_the_backward_pass(backend):
    scale, x, w = (
        kernel(handmade.scale(), backend),
        random(backend, 4),
        random(backend, 4, requires_grad=True),
    )
    y = torch.empty_like(x)
    for _ in range(3):  # The later calls take the fast path.
        read, overwritten = (w * x).sum(), (w * y).sum()
        scale(x, 2, y)
        read.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            overwritten.backward()
    with torch.inference_mode():
        scale(x, 2, y := torch.empty_like(x))
    scale(x, 3, y)
    assert torch.equal(y, 3 * x)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_plain_call_warns_that_it_detaches(backend):
    scale, x = kernel(handmade.scale(), backend), random(backend, 4, requires_grad=True)
    scale(x.detach(), 2)
    with torch.no_grad():
        scale(x, 2)
    custom_op(scale)(x, 2.0)
    with pytest.warns(UserWarning, match=r"`x` needs a gradient.*custom_op"):
        scale(x, 2)


@pytest.mark.parametrize("name", [None, "tests::stored"])
def test_a_module_with_an_operator_is_copied_and_pickled(name, monkeypatch):
    module = torch.nn.Module()
    module.operator = custom_op(build(two, backend="cpu"), from_y, name, backend="cpu")
    stored = pickle.dumps(module)
    assert copy.deepcopy(module).operator is pickle.loads(stored).operator is module.operator
    monkeypatch.setattr(operators, "_operators", {})  # as in another process
    x = torch.ones(4, requires_grad=True)
    y, _ = pickle.loads(stored).operator(x)
    y.sum().backward()
    assert y.tolist() == x.grad.tolist() == [2] * 4


def test_a_tensor_whose_storage_is_gone_is_refused():
    scale, whole = kernel(handmade.scale()), torch.ones(16)
    tail = whole[8:]
    for nbytes in (48, 0):
        whole.untyped_storage().resize_(nbytes)
        with pytest.raises(Error, match="freed or shrunk"):
            scale(tail, 2)


def test_a_made_output_that_is_partly_written_warns():
    operator = custom_op(append.script().replace("(n,)", "(6,)"), backend="cpu")
    with pytest.warns(UserWarning, match=r"`Cache`, but writes only a part.*mutates=") as caught:
        operator(torch.ones(2), 1)
    assert len(caught) == 1


def test_a_view_reaches_the_kernel_where_it_lies():
    whole = torch.zeros(5, 3)
    built = build(append, backend="cpu")
    custom_op(built, mutates=["Twice", "Cache"])(torch.ones(2), 1, whole[:2, 0], whole[:, 2])
    assert whole.T.tolist() == [[2, 2, 0, 0, 0], [0] * 5, [0, 1, 1, 0, 0]]
    (program,) = built.variants.values()
    assert [bool(getattr(param, "strides", ())) for param in program.func.params] == [
        False,
        False,
        True,
        True,
    ]


def test_an_operator_checks_indices_on_request():
    take = """
    @T.prim_func
    def take(X: T.Buffer((5,)), At: T.Buffer((2,), "int64"), Y: T.Buffer((2,))):
        for i in range(2):
            Y[i] = X[At[i]]
    """
    with pytest.raises(Error, match="index 5 on axis 0 of `X`"):
        custom_op(take, backend="cpu", check_indices=True)(torch.ones(5), torch.tensor([0, 5]))
