"""Products of 8-bit, 4-bit and tf32 operands: a kernel of each kind of plan, and what may be approximated."""

from dataclasses import replace

import numpy as np
import pytest
from programs.gemms import matmul, program
from programs.narrow_kinds import E4M3, KINDS, MMA
from programs.quantized import block_scaled, coded_weights, full_range_arguments, scaled
from support.check_kernel import check_kernel

import looprules as lr
from looprules.primitives import checks
from looprules.rules import Matmul, ProductPlan
from looprules.rules.gemm.plan import Shape, why_unfit
from looprules.rules.gemm.planner import nearby_plans, plan_product
from looprules.runtime.backends import present_target

HOPPER = lr.Target("sm_90", multiprocessors=2)


@pytest.mark.parametrize("name", KINDS)
def test_kernels_are_proved_and_right(name, backend):
    kind = KINDS[name]
    if backend.name != "cpu" and present_target().sm != HOPPER.sm:
        pytest.skip("these plans are for sm_90")
    explained = lr.explain(kind.func, kind.rules, HOPPER)
    kernel = lr.build(explained.func, target=HOPPER, backend=backend)
    assert [each.plan for each in explained.kernels] == [kind.forced.plan], explained
    assert [mark for mark in kind.marks if mark not in kernel.source] == []
    assert lr.verify(explained.func).proved
    check_kernel(kind.func, kernel, full_range_arguments(kind.func))


@pytest.mark.parametrize("name", ["int4_weights"])
def test_the_trace_replays_and_the_text_parses(name):
    explained = lr.explain(KINDS[name].func, KINDS[name].rules, HOPPER)
    replayed = (
        type(explained.trace)
        .from_json(explained.trace.to_json())
        .apply_to_schedule(lr.Schedule(KINDS[name].func))
    )
    lr.assert_structural_equal(lr.parse(replayed.func.script()), explained.func)


def test_tma_loads_one_row_with_zeros_below_it():
    func = scaled(1, 24, 64, "int8", "int8")
    kernel = lr.build(func, [Matmul(replace(MMA, bulk=True))], HOPPER, "cpu")
    check_kernel(func, kernel, full_range_arguments(func))
    assert type(lr.explain(scaled(1, 4096, 4096, E4M3, E4M3), target=HOPPER).kernels[0].rule) is Matmul


def scheduled(func, target=HOPPER, **options):
    return lr.schedule(func, target=target, **options).script()


def test_weights_are_rounded_only_for_many_rows_on_their_way_to_16_bits():
    def is_rounded(rows, result="float16", **options):
        params = {"X": ([rows, 64], "float16"), "W": ([256, 64], "int8"), "S": ([256, 2], "float16")}
        term = "Y[i, j] += T.float32(X[i, r]) * (T.float32(W[j, r]) * T.float32(S[j, r // 32]))"
        func = program(
            params | {"Y": ([rows, 256], result)}, {}, ("sum", {"i": rows, "j": 256, "r": 64}, term)
        )
        return "round_weights=True" in str(lr.explain(func, target=HOPPER, **options).trace)

    assert is_rounded(129) and is_rounded(129, "float32", fast_math=True)
    assert not (is_rounded(128) or is_rounded(129, "float32") or is_rounded(129, fast_math=False))


def test_a_scale_is_rounded_into_the_weights_alone():
    sch = lr.Schedule(coded_weights(2, 2, 64, bits=8, rounded=False))
    sch.widen_accumulator("product")
    sch.narrow_factors("product", round_weights=True)
    assert 'T.Cast("float16", Codes[j, r]) * Scale[j, r // 32]' in sch.func.script()
    sch = lr.Schedule(block_scaled(8, 8, 128, "int8", 32))
    sch.widen_accumulator("product")
    assert "its one scale" in checks.why_not_narrow_factors(sch, "product", round_weights=True)


def test_tf32_is_used_only_when_asked_for():
    func = matmul(64, 64, 64, "float32")
    assert "T.tf32" in scheduled(func, tf32=True)
    assert "T.tf32" not in scheduled(func, fast_math=True) + scheduled(func, "sm_75", tf32=True)
    with pytest.raises(lr.Error, match="tf32 must be True or False"):
        lr.build(func, tf32=None)


def test_the_program_cache_tells_tf32_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPRULES_CACHE", str(tmp_path))
    func = matmul(16, 16, 16, "float32")
    sources = [
        lr.build(func, target="sm_80", backend="cpu", tf32=tf32).source for tf32 in (True, False, True)
    ]
    assert ["lr_mma_tf32" in source for source in sources] == [True, False, True]


def test_tf32_reaches_an_operator():
    torch = pytest.importorskip("torch")
    from looprules.torch.operators import custom_op

    func, x = lr.ops.linear(16, 16, 16, "float32"), torch.full((16, 16), 1 + 2**-12)
    cut, whole = (custom_op(func, target="sm_80", backend="cpu", tf32=tf32) for tf32 in (True, False))
    assert torch.equal(cut(x, torch.eye(16)), torch.ones(16, 16))
    assert torch.equal(whole(x, torch.eye(16)), x)


def test_tf32_is_tuned_among_tensor_core_plans(monkeypatch):
    func, x = lr.ops.linear(16, 16, 16, "float32"), np.full((16, 16), 1 + 2**-12, np.float32)
    other = ProductPlan("mma", 16, 16, 8, (1, 2), 2, chunk=0)
    monkeypatch.setattr(Matmul, "candidates", lambda *_: [Matmul(other)])
    monkeypatch.setattr(lr.Kernel, "time", lambda kernel, *_: 1.0 if "(64" in kernel.source else 2.0)
    options = {"target": "sm_80", "backend": "cpu", "tf32": True}
    rules = lr.tune(func, x, x, progress=False, **options)
    assert Matmul(other) in rules
    assert (lr.build(func, rules, **options)(x, x) == 16).all()


@pytest.mark.parametrize("item_bytes", [1, 2, 4])
def test_the_tuner_is_offered_rings_that_suit_the_operands(item_bytes):
    shape = Shape(
        1, 4096, 4096, 4096, item_bytes, 4, tensor_cores=True, bulk=True, result_bytes=max(2, item_bytes)
    )
    target = lr.Target("sm_90")
    others = [x for x in nearby_plans(plan_product(shape, target), target) if x.rows * x.columns == 128 * 192]
    assert others and all(why_unfit(x, shape, target) is None and x.stages >= 3 for x in others)


def test_tf32_keeps_eleven_bits():
    func = program(
        {"X": ([2], "float32"), "Y": ([2], "float32")}, {}, ("cut", {"i": 2}, "Y[i] = T.tf32(X[i])")
    )
    x = np.array([1 + 2**-10 + 2**-11, -(2 - 2**-20)], "float32")
    assert check_kernel(func, lr.build(func, backend="cpu"), [x, x])[1].tolist() == [
        1 + 2**-10,
        -(2 - 2**-10),
    ]


def test_fast_math_decides_how_8_bit_floats_are_summed():
    func = scaled(64, 64, 256, E4M3, E4M3)
    fast, exact = (scheduled(func, fast_math=choice) for choice in (True, False))
    assert "_part" in scheduled(func) and "_part" not in fast
    for text in (exact, scheduled(func, "sm_80")):
        assert text.count('"float16", scope="shared"') >= 2 and f'"{E4M3}", scope="shared"' not in text


def test_no_scale_leaves_a_sum_without_float_algebra():
    assert 'tensorize": "wgmma' not in scheduled(block_scaled(64, 64, 128, "int8", 64), fast_math=False)


def test_a_float_sum_of_integers_that_might_overflow_is_made_in_parts():
    short, long = (scaled(16, 16, k, "uint8", "uint8", inside=True) for k in (1024, 1 << 16))
    assert "_part" not in scheduled(short) and "_part_init" in scheduled(long)


def test_the_primitives_refuse_what_they_would_change():
    sch = lr.Schedule(matmul(8, 8, 64, "float16"))
    assert "8-bit float or a small integer" in checks.why_not_narrow_factors(sch, "product")
    assert "two float32s" in checks.why_not_round_to_tf32(
        lr.Schedule(scaled(8, 8, 8, "int8", "int8")), "product"
    )
    assert "no init" in checks.why_not_sum_in_parts(sch, "product", sch.get_loops("product")[-1])

    sch = lr.Schedule(block_scaled(8, 8, 128, "int8", 32))
    assert "wider than 16 bits" in checks.why_not_narrow_factors(sch, "product")
    sch.widen_accumulator("product")
    sch.narrow_factors("product")
    step, half, k = sch.split(sch.get_loops("product")[-1], [None, 2, 32])
    sch.cache_accumulator("product", step)
    assert "no scale that changes" in checks.why_not_sum_in_parts(sch, "product", half)
    assert checks.why_not_sum_in_parts(sch, "product", k) is None


def test_a_16_bit_sum_of_float32_terms_is_tiled():
    half = {name: ([16, 16], "float16") for name in "ABY"}
    term = "Y[i, j] += T.float32(A[i, r]) * T.float32(B[j, r])"
    assert "mma" in scheduled(program(half, {}, ("product", dict.fromkeys("ijr", 16), term)), "sm_80")


@pytest.mark.parametrize("across", [False, True])
def test_a_sum_as_long_as_one_word_of_codes_is_still_tiled(across):
    func = coded_weights(20, 72, 8, group=0, across=across)
    explained = lr.explain(func, target="sm_90")
    assert isinstance(explained.kernels[-1].rule, lr.rules.Matmul) and "refused" not in str(explained)
    check_kernel(func, lr.build(func, target="sm_90", backend="cpu"))
