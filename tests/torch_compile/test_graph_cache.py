"""A graph that was lowered once is found again, and only where it would be lowered alike."""

import pytest

import looprules as lr

torch = pytest.importorskip("torch")

from looprules.torch.compiler import backend  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def kept_graphs(no_kept_graphs, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._functorch.config.patch(enable_autograd_cache=True):
        with torch.compiler.config.patch(cache_key_tag=str(tmp_path)):
            yield


def as_a_new_process(function, dynamic=False, **options):
    torch.compiler.reset()
    return torch.compile(
        function, backend=backend.compile_module, dynamic=dynamic, options={"strict": True, **options}
    )


def loss(x):
    return (x + torch.tensor([1.0, 2, 3], device=DEVICE)).sort().values.exp().sum()


def check_gradient(dynamic=False, **options):
    x = torch.randn(5, 3, device=DEVICE, requires_grad=True)
    actual = as_a_new_process(loss, dynamic, **options)(x)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(actual, x, retain_graph=True), torch.autograd.grad(loss(x), x)
        )


@pytest.mark.parametrize(("dynamic", "skipped"), [(False, "through_autograd"), (True, "plan_graph")])
def test_a_kept_graph_is_not_lowered_again_but_for_other_options(dynamic, skipped, monkeypatch):
    check_gradient(dynamic)
    monkeypatch.setattr(backend, skipped, None)
    check_gradient(dynamic)
    with pytest.raises(Exception, match="not callable"):
        check_gradient(dynamic, library=False)


def test_pytorch_runs_a_kept_graph_whose_regions_fail(monkeypatch):
    check_gradient(strict=False)
    monkeypatch.setattr(backend, "through_autograd", None)
    monkeypatch.setattr(lr.Kernel, "_compile_ahead", None)
    with pytest.warns(UserWarning, match="could not compile the region"):
        check_gradient(strict=False)


def test_inputs_that_overlap_do_not_get_the_graph_of_those_that_do_not():
    def function(a, b):
        a.mul_(2)
        return b + 1

    def results(call, shift):
        x = torch.arange(12.0, device=DEVICE)
        return call(x[:8], x[shift : shift + 8] if shift else x[:8].clone()), x

    for shift in (0, 2, 4):
        torch.testing.assert_close(results(as_a_new_process(function), shift), results(function, shift))


def test_a_kept_graph_is_for_one_layout_and_one_autocast_type():
    x = torch.randn(8, 8, device=DEVICE)
    function = lambda x: x @ x
    for given, dtype in [(x, None), (x.t(), None), (x, torch.bfloat16), (x, torch.float16)]:
        with torch.autocast(DEVICE, dtype, enabled=bool(dtype)):
            torch.testing.assert_close(as_a_new_process(function)(given), function(given))
