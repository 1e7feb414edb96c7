"""The numerical traps of fused attention, each against float64, and the spellings that reach the fused form."""

from dataclasses import replace

import numpy as np
import pytest
from fuzz.chains import NEG, TOLERANCE, Chain, assert_agrees, check_chain, derived

import looprules as lr
from looprules.rules import Attention, Declined, default_rules

Q, K, V, BIAS, OUT = 0, 1, 2, 3, 8
LOWEST = 'T.min_value("float32")'


def fused(chain, arguments=None, fast_math=None, **tiles):
    """The output of the derived loops, and their text."""
    arguments = [array.copy() for array in arguments or chain.arguments()]
    sch = derived(lr.parse(chain.script()), fast_math, **tiles)
    assert not isinstance(sch, Declined), sch
    with np.errstate(all="ignore"):
        lr.evaluate(sch.func, *arguments)
    return arguments[OUT].astype("float64"), sch.func.script()


def exact(arguments, score=lambda dot: dot / 4, visible=True, fill=-np.inf):
    q, k, v = (array.astype("float64") for array in arguments[:3])
    scores = np.where(visible, score(q @ k.transpose(0, 2, 1)), fill)
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(2, keepdims=True))
        return weights / weights.sum(2, keepdims=True) @ v


def positions(chain):
    return np.arange(chain.n)[:, None], np.arange(chain.m)


def test_dividing_last_is_closer_to_float64_than_the_source_on_a_long_row():
    chain = Chain(n=1, m=1 << 17, depth=2, features=2)
    arguments = chain.arguments()
    wanted, (got, _) = exact(arguments), fused(chain, rows=1, keys=1 << 14)
    scores = arguments[Q].astype("float64") @ arguments[K].astype("float64").transpose(0, 2, 1) / 4
    weights = np.exp(scores - scores.max(2, keepdims=True))
    source = (weights / weights.sum(2, keepdims=True)).astype("float16").astype("float64") @ arguments[V]
    assert np.linalg.norm(got - wanted) < min(np.linalg.norm(source - wanted), 1e-3 * np.linalg.norm(wanted))


def test_without_fast_math_nothing_is_rescaled_or_skipped():
    assert "fast_math=False" in derived(lr.parse(Chain().script()), False).reason
    assert isinstance(derived(lr.parse(Chain(style="online").script()), False), Declined)
    chain = Chain(n=8, mask="causal", hide="guard", end="relu")
    arguments = chain.arguments()
    arguments[V][0, -1, 0] = np.nan  # hidden from every row, but the source multiplies it by 0
    assert np.isnan(fused(chain, arguments, False)[0][0, :, 0]).all()
    assert not np.isnan(fused(chain, arguments)[0]).any()
    assert "fast_math=False" in derived(lr.parse(replace(chain, hide="if").script()), False).reason


def test_no_cast_is_invented_and_none_dropped():
    wide = lr.parse(
        Chain(rounds=False).script().replace('pOut, (2, n, 16,), "float16"', 'pOut, (2, n, 16,), "float32"')
    )
    assert 'T.Cast("float16"' not in derived(wide).func.script()
    _, text = fused(Chain(rounds=False, score="rounded"))
    lines = {line.split("[")[0].strip(): line for line in text.splitlines() if "] = " in line}
    assert 'T.Cast("float16", S_' in lines["Top_operand"] and 'T.Cast("float16"' in lines["Acc_weight"]
    assert "float16" not in lines["Sum_step"]


def test_weights_that_may_overflow_float16_keep_their_division():
    text = Chain().script().replace("- Top[h, i]", "")
    assert isinstance(derived(lr.parse(text)), Declined)


def test_weights_that_may_underflow_float16_are_fused_but_not_rounded():
    _, text = fused(Chain(n=4, m=9, rounds=False, start="0.0"))
    assert "float16" not in next(line for line in text.splitlines() if line.strip().startswith("Acc_weight["))


@pytest.mark.parametrize("start", [NEG, LOWEST])
@pytest.mark.parametrize("splits", [1, 3])
def test_a_row_whose_first_tiles_are_hidden(start, splits):
    """A scale above 1 would take the lowest number, were that to stand in for -inf, out of range."""
    chain = Chain(n=24, m=24, mask="window", score="large scale", start=start)
    (i, j), (got, text) = positions(chain), fused(chain, splits=splits, keys=4)
    assert "T.fma(" in text
    assert_agrees([got], [exact(chain.arguments(), lambda dot: dot * 1.5, (j <= i) & (i - 5 < j))], 2e-3)


@pytest.mark.parametrize(
    ("changes", "hidden"),
    [
        ({}, np.nan),
        ({"start": LOWEST}, np.nan),
        ({"hide": "guard", "divide": "after"}, np.nan),
        ({"hide": "guard"}, 0),
        ({"hide": "if", "style": "loops"}, 0),
        ({"hide": "fill"}, "the mean"),
    ],
)
@pytest.mark.parametrize(("mask", "splits"), [("aligned", 1), ("array", 2)])
def test_a_fully_hidden_row_gives_what_its_source_gives(changes, hidden, mask, splits):
    chain = Chain(n=12, m=9, depth=4, features=4, mask=mask, **changes)
    arguments, (i, j) = chain.arguments(), positions(chain)
    visible = j <= i - 3 if mask == "aligned" else arguments[5] != 0
    wanted = exact(arguments, visible=visible, fill=-1e9 if hidden == "the mean" else -np.inf)
    if hidden != "the mean":
        wanted[:, ~visible.any(1)] = hidden
    assert_agrees([fused(chain, splits=splits)[0]], [wanted], 2e-3)


def test_a_visible_row_of_minus_infinity_is_nan_and_no_keys_give_zero():
    chain = Chain(n=8, m=8, score="bias", mask="causal", hide="guard", symbolic=True)
    arguments = chain.arguments()
    arguments[BIAS][0, 3] = -np.inf
    got, _ = fused(chain, arguments)
    assert np.isnan(got[0, 3]).all() and np.isnan(got).sum() == 16
    assert not fused(replace(chain, m=0, mask="none"))[0].any()


@pytest.mark.parametrize(("dtype", "score"), [("bfloat16", "scale"), ("float16", "bias")])
def test_huge_scores_are_not_folded(dtype, score):
    chain = Chain(n=8, m=16, dtype=dtype, score=score)
    arguments = chain.arguments()
    arguments[BIAS][:] = np.random.default_rng(0).permutation(16) * 1.1e9
    if dtype == "bfloat16":
        arguments[Q], arguments[K] = ((x.astype("float32") * 2**16).astype(x.dtype) for x in arguments[:2])
    got, text = fused(chain, arguments)
    assert "T.fma(" not in text
    assert_agrees(
        [got], [exact(arguments, lambda dot: dot / 4 + arguments[BIAS] * (score == "bias"))], TOLERANCE[dtype]
    )


def test_padded_keys_do_not_score_zero():
    chain = Chain(n=3, m=11)
    arguments = chain.arguments()
    arguments[Q], arguments[K] = abs(arguments[Q]) + 4, -abs(arguments[K]) - 4
    assert_agrees([fused(chain, arguments)[0]], [exact(arguments)], 2e-3)


@pytest.mark.parametrize("style", ["loops", "online"])
def test_what_lies_past_a_loaded_length_may_be_anything(style):
    chain = Chain(n=2, m=20, mask="length", hide="bound", style=style)
    arguments = chain.arguments()
    arguments[6][:] = 3, 13
    wanted = exact(arguments, visible=np.arange(20) < arguments[6][:, None, None])
    for h, length in enumerate(arguments[6]):
        arguments[K][h, length:] = arguments[V][h, length:] = np.nan
    assert_agrees([fused(chain, arguments, splits=2)[0]], [wanted], 2e-3)


@pytest.mark.parametrize("lengths", [(-3, 13), (0, 99)])
def test_steps_that_end_at_a_length_take_any_length(lengths):
    chain = Chain(n=3, m=19, depth=4, features=4, mask="causal length", hide="if")
    arguments = chain.arguments()
    arguments[6][:] = lengths
    got, text = fused(chain, arguments, align=True)
    assert text != fused(chain, arguments)[1]
    lr.evaluate(lr.parse(chain.script()), *arguments)
    assert_agrees([got], [arguments[OUT]], 2e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"hide": "guard", "divide": "after"},
        {"hide": "fill"},
        {"hide": "add"},
        {"hide": "add", "score": "rounded"},
        {"hide": "if"},
        {"hide": "bound", "style": "in place"},
        {"hide": "bound", "style": "online"},
        {"hide": "if", "style": "branching"},
        {"hide": "bound", "style": "normalised"},
        {"divide": "exponent"},
    ],
    ids=str,
)
def test_each_spelling_of_a_causal_mask_skips_the_same_tiles(changes):
    chain = Chain(n=24, m=24, mask="causal", **changes)
    (i, j), (got, text) = positions(chain), fused(chain)
    assert "for step in range(3 - tile % 3)" in text
    assert_agrees([got], [exact(chain.arguments(), visible=j <= i)], 2e-3)


@pytest.mark.parametrize("style", ["loops", "online"])
def test_a_window_may_be_the_bounds_of_a_loop(style):
    chain = Chain(n=24, m=24, depth=4, features=4, mask="window", hide="bound", style=style)
    (i, j), (got, text) = positions(chain), fused(chain)
    assert "for step in range(3)" not in text
    assert_agrees([got], [exact(chain.arguments(), visible=(j <= i) & (i - 5 < j))], 2e-3)


@pytest.mark.parametrize(
    ("mask", "dropout", "splits"),
    [("none", "array", 3), ("causal", "short array", 1), ("causal", "causal keys", 1)],
)
def test_a_test_stays_before_the_load_that_it_guards(mask, dropout, splits):
    chain = Chain(mask=mask, dropout=dropout, divide="after")
    assert lr.verify(derived(lr.parse(chain.script()), splits=splits).func).proved
    wanted = chain.arguments()
    lr.evaluate(lr.parse(chain.script()), *wanted)
    assert_agrees([fused(chain, splits=splits)[0]], [wanted[OUT]], TOLERANCE["float16"])


@pytest.mark.parametrize("mask", ["causal", "earlier"])
def test_the_scores_may_have_more_room_than_their_loops_reach(mask):
    text = Chain(mask=mask, hide="bound", style="loops").script()
    func = lr.parse(text.replace("T.min(i + 1, m)", "i + 1").replace("T.min(i, m)", "i"))
    assert "AttentionPlan" in repr(lr.explain(func, target="sm_90"))
    assert lr.verify(lr.schedule(func, target="sm_90")).proved


def test_a_mask_array_is_proved_in_bounds_in_parts_of_a_symbolic_length():
    func = lr.parse(Chain(symbolic=True, mask="array", end="lse").script())
    assert lr.verify(derived(func, splits=3, rows=4, keys=4).func).proved


def test_a_scale_on_the_queries_leaves_the_product_to_tensor_cores():
    func = lr.parse(Chain(scales_queries=True).script())
    assert lr.explain(func, target="sm_80").kernels[0].plan.engine == "mma"


def test_a_division_by_the_root_of_a_literal_is_a_scale():
    text = Chain(score="divided").script().replace("/ 4.0", "/ T.sqrt(T.float32(24))")
    assert "T.fma(" in derived(lr.parse(text)).func.script()


def test_a_mean_loss_stores_no_logits():
    chain = Chain(n=5, m=19, depth=4, end="mean label")
    func, got, wanted = lr.parse(chain.script()), chain.arguments(), chain.arguments()
    kernel = lr.build(func, [Attention(), *default_rules()], "sm_80", "cpu")
    kernel(*got)
    lr.evaluate(func, *wanted)
    assert_agrees(got, wanted, 1e-5)
    assert all(len(buffer.shape) < 3 for buffer in lr.emit_cuda(func, "sm_80").workspace)


@pytest.mark.parametrize("seed", range(8))
def test_random_chains(seed):
    outcome = check_chain(seed)
    assert outcome == "fused" or "fast_math=False" in outcome


def test_attention_as_tvm_legalizes_it():
    relax = pytest.importorskip("tvm.relax")
    builder, tensor = relax.BlockBuilder(), getattr(relax, "TensorStructInfo", None) or relax.TensorType
    inputs = [relax.Var(name, tensor((1, 40, 2, 16), "float16")) for name in "qkv"]
    with builder.function("main", inputs):
        builder.emit_func_output(builder.emit(relax.op.nn.attention(*inputs, causal_mask="TopLeft")))
    func = lr.parse(relax.transform.LegalizeOps()(builder.get())["attention"].script())
    assert "for step in range(5 - tile % 5)" in derived(func).func.script()
    arrays = [np.random.default_rng(n).standard_normal((1, 40, 2, 16)).astype("float16") for n in range(4)]
    lr.build(func, [Attention(), *default_rules()], "sm_90", "cpu")(*arrays)
    q, k, v, out = (array[0].transpose(1, 0, 2) for array in arrays)
    assert_agrees([out], [exact([q, k, v], visible=np.tri(40, dtype=bool))], 4e-3)


def test_a_bfloat16_maximum_may_start_as_tvm_prints_it():
    start = "T.bfloat16(-340282346638528859811704183484516925440.0)"
    func = lr.parse(f"@T.prim_func\ndef f(Y: T.Buffer((1,), 'bfloat16')):\n    Y[0] = {start}")
    assert float(lr.evaluate(func)[0]) == -(2.0**127) * (2 - 2.0**-7)


def test_paged_attention_reads_nothing_past_a_length():
    rng, lengths = np.random.default_rng(0), np.array([21, 2, 0], "int32")
    func = lr.ops.paged_attention(3, 4, 2, 4, 16, page_size=8, pool=6, key_heads=2)
    q, k, v = (
        rng.standard_normal(shape).astype("float16") for shape in [(3, 2, 4, 16), *[(6, 8, 2, 16)] * 2]
    )
    table, out = np.array([[4, 0, 2, -1], [5, 99, 99, 99], [99] * 4], "int32"), np.empty_like(q)
    k[2, 5:] = v[2, 5:] = k[5, 2:] = v[5, 2:] = np.nan
    lr.build(func, [Attention(), *default_rules()], "sm_90", "cpu")(q, k, v, table, lengths, out)
    for b, length in enumerate(lengths[:2]):
        keys, values = (
            x[table[b, : -(-length // 8)]].reshape(-1, 2, 16)[:length].repeat(2, 1) for x in (k, v)
        )
        heads = [x.transpose(1, 0, 2) for x in (q[b], keys, values, out[b])]
        assert_agrees(heads[3:], [exact(heads, visible=np.tri(2, length, length - 2, dtype=bool))], 4e-3)
    assert not out[2].any()
