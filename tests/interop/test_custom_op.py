"""Kernels as PyTorch operators."""

import importlib

import pytest
from support import handmade
from support.handmade import BACKENDS, GPU_BACKENDS, kernel, need, need_torch_gpu

from looprules import build, ops
from looprules.errors import Error
from looprules.script import tir as T

torch = pytest.importorskip("torch")
custom_op = importlib.import_module("looprules.torch").custom_op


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
