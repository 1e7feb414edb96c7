"""Real TVM objects as input, TVM's llvm build against ours, and dlight's schedule against `classic=True`."""

import numpy as np
import pytest

import looprules as lr
from looprules.cli.inputs import choose_values, safe_arguments
from looprules.driver.tolerance import compare_outputs, tolerance_for
from looprules.rules import ApplyDefaultSchedule, GeneralReduction

tvm = pytest.importorskip("tvm", reason="needs the tvm extra")
dlight = pytest.importorskip("tvm.s_tir.dlight")
relax, te = pytest.importorskip("tvm.relax"), tvm.te
op, nn = relax.op, relax.op.nn

N, M = tvm.tirx.Var("n", "int64"), tvm.tirx.Var("m", "int64")
H100 = "nvidia/nvidia-h100"


def lowered(operator, *shapes, dtype="float32"):
    """The one prim func that TVM lowers `operator` to. A shape may be a pair with its own dtype."""

    def make():
        types = [shape if shape and isinstance(shape[-1], str) else (shape, dtype) for shape in shapes]
        params = [relax.Var(f"x{i}", relax.TensorType(*kind)) for i, kind in enumerate(types)]
        builder = relax.BlockBuilder()
        with builder.function("main", params):
            builder.emit_func_output(builder.emit(operator(*params)))
        module = relax.transform.LegalizeOps()(builder.get())
        (func,) = [func for func in module.functions.values() if not isinstance(func, relax.Function)]
        return func.with_attr("global_symbol", "main")

    return make


def chunked_logsumexp():
    rows, length, chunks = N, M, tvm.tirx.Var("chunks", "int64")
    x = te.placeholder((rows, length), name="X")
    padded = te.compute(
        (rows, chunks, 512),
        lambda i, c, k: te.if_then_else(c * 512 + k < length, x[i, c * 512 + k], te.min_value("float32")),
    )
    k, r = te.reduce_axis((0, 512), "k"), te.reduce_axis((0, 512), "r")
    top = te.compute((rows, chunks), lambda i, c: te.max(padded[i, c, k], axis=k), "top")
    total = te.compute(
        (rows, chunks), lambda i, c: te.sum(te.exp(padded[i, c, r] - top[i, c]), axis=r), "total"
    )
    out = te.compute((rows, chunks), lambda i, c: top[i, c] + te.log(total[i, c]), "out")
    return te.create_prim_func([x, out])


def layer_norm(*axes):
    return lambda x, scale, shift: nn.layer_norm(x, scale, shift, list(axes))


def group_norm(*axes):
    return lambda x, scale, shift: nn.group_norm(x, scale, shift, 4, 1, list(axes))


ROWS = {
    "softmax": lowered(nn.softmax, (8, 1000)),
    "softmax, symbolic and 16-bit": lowered(nn.softmax, (1, 3, N, M), dtype="float16"),
    "softmax of one row": lowered(nn.softmax, (1, 1000)),
    "softmax over a middle axis": lowered(lambda x: nn.softmax(x, 1), (2, 300, 4)),
    "log-softmax": lowered(nn.log_softmax, (N, 1000)),
    "layer norm": lowered(layer_norm(-1), (1, N, 640), (640,), (640,)),
    "layer norm over two axes": lowered(layer_norm(-2, -1), (2, N, 4, 64), (4, 64), (4, 64), dtype="float16"),
    "RMS norm": lowered(nn.rms_norm, (1, N, 512), (512,), dtype="float16"),
    "group norm": lowered(group_norm(2, 3), (2, 8, 5, 6), (8,), (8,)),
    "group norm of one vector": lowered(group_norm(2), (1, 512, 1), (512,), (512,)),
    "chunked log-sum-exp": chunked_logsumexp,
    "mean with keepdims": lowered(lambda x: op.mean(x, 1, keepdims=True), (8, 300)),
    "argmax": lowered(lambda x: op.argmax(x, 1), (8, 300)),
}
OTHERS = {
    "column sums": lowered(lambda x: op.sum(x, 0), (N, 40)),
    "gelu": lowered(nn.gelu, (N, 33)),
    "cast": lowered(lambda x: op.astype(x, "float16"), (7, 40)),
    "transpose": lowered(op.permute_dims, (N, M), dtype="float16"),
    "concat": lowered(lambda a, b: op.concat([a, b], 1), (N, 5), (N, 12)),
    "take": lowered(lambda x, at: op.take(x, at, 0), (50, 16), ((N,), "int32")),
    "matmul": lowered(op.matmul, (33, 40), (40, 20)),
    "matmul on tensor cores": lowered(
        lambda a, b: op.matmul(a, b, "float32"), (40, 64), (64, 32), dtype="float16"
    ),
    "conv2d": lowered(lambda x, w: nn.conv2d(x, w, padding=1), (1, 3, 9, 9), (4, 3, 3, 3)),
    "max pool": lowered(lambda x: nn.max_pool2d(x, 3, 2, 1), (1, 3, 9, 9)),
}
SIZES = {"n": 5, "m": 700, "chunks": 2}


def assert_runs_as_on_llvm(theirs, rules, backend):
    func = lr.parse(theirs)
    values = {var: SIZES[var.name] for var in choose_values(func, {})}
    args = safe_arguments(func, values, seed=0)
    tensors = [tvm.runtime.tensor(arg.copy()) for arg in args]
    tvm.compile(theirs, target="llvm")(*tensors)
    lr.build(theirs, rules, backend=backend)(*args)
    # TVM adds 16-bit floats in 16 bits, so it strays further than a schedule of ours may.
    tolerance = 4 * tolerance_for(func, args, None)
    agreements = compare_outputs(func, args, [tensor.numpy() for tensor in tensors], tolerance)
    assert agreements and all(agreement.ok for agreement in agreements), list(map(str, agreements))


def by_dlight(func):
    with tvm.target.Target(H100):
        return dlight.ApplyDefaultSchedule(dlight.gpu.GeneralReduction())(tvm.IRModule({"main": func}))


@pytest.mark.parametrize("name", [*ROWS, *OTHERS])
def test_the_default_rules_agree_with_llvm(name, backend):
    assert_runs_as_on_llvm((ROWS | OTHERS)[name](), None, backend)


@pytest.mark.parametrize("name", ROWS)
def test_classic_is_dlights_schedule(name):
    func = ROWS[name]()
    with lr.Target(H100):
        ours = ApplyDefaultSchedule(GeneralReduction(classic=True))(tvm.IRModule({"main": func}))
    assert ours["main"].is_scheduled
    lr.assert_structural_equal(ours, by_dlight(func))


@pytest.mark.parametrize("name", ROWS)
def test_classic_agrees_with_llvm(name, backend):
    assert_runs_as_on_llvm(ROWS[name](), [GeneralReduction(classic=True)], backend)


def test_every_entry_point_takes_tvms_objects():
    func = ROWS["softmax"]()
    module = tvm.IRModule({"main": func})
    assert isinstance(lr.parse(func), lr.PrimFunc) and isinstance(lr.parse(module), lr.IRModule)
    lr.assert_structural_equal(lr.schedule(module)["main"], lr.schedule(func))
    assert lr.emit_cuda(module).source == lr.emit_cuda(func).source
    assert len(lr.explain(module).kernels) == 1
    parsed, x = lr.parse(func), np.random.default_rng(0).standard_normal((8, 1000), "float32")
    lr.assert_structural_equal(lr.Schedule(func).func, parsed)
    assert lr.verify(func).proved
    np.testing.assert_array_equal(lr.evaluate(func, x), lr.evaluate(parsed, x))


def test_a_schedule_by_dlight_builds_as_it_is():
    func, x = ROWS["softmax"](), np.random.default_rng(0).standard_normal((8, 1000), "float32")
    kernel = lr.build(by_dlight(func))
    assert kernel.compile_for(x).launches[0].block == (256, 1, 1)
    np.testing.assert_allclose(kernel(x), lr.evaluate(lr.parse(func), x), rtol=1e-4)


def test_a_modules_relax_functions_are_left_out():
    x = relax.Var("x", relax.TensorType((N, 64), "float32"))
    builder = relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(builder.emit(nn.softmax(builder.emit(nn.silu(x)))))
    scheduled = lr.schedule(relax.transform.LegalizeOps()(builder.get()))
    assert {name: func.is_scheduled for name, func in scheduled.items()} == {"silu": True, "softmax": True}


def test_tvms_arrays_are_arguments():
    func, x = ROWS["softmax"](), np.random.default_rng(0).standard_normal((8, 1000), "float32")
    out = tvm.runtime.tensor(np.zeros_like(x))
    lr.build(func, backend="cpu")(tvm.runtime.tensor(x), out)
    np.testing.assert_allclose(out.numpy(), lr.evaluate(lr.parse(func), x), rtol=1e-4)


def test_a_tvm_target_is_a_target():
    a100 = tvm.target.Target("nvidia/nvidia-a100")
    assert lr.emit_cuda(lr.ops.softmax(4, 64), target=a100).target == lr.Target(a100) == lr.Target("sm_80")
    with pytest.raises(lr.Error, match="unknown target"):
        lr.schedule(lr.ops.softmax(4, 64), target=tvm.target.Target("llvm"))
