"""The primitives that fuse a chain of reductions: their repairs, their refusals, and random uses of each."""

import subprocess
import sys
from random import Random

import numpy as np
import pytest
from support.builders import check, function, nest, refuses

import looprules as lr
from looprules.analysis.numerics.repair import NEW, OLD, derive_repair, known_repair
from looprules.tir.build import binary, const
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Call, Var

F32, NEG = DType.FLOAT32, 'T.float32("-inf")'
x, v, r = (Var(name, F32) for name in "xvr")
GAP, RATIO = binary("-", x, r), binary("/", x, r)


def call(op, argument):
    return Call(op, (argument,), F32)


def matrix(repair):
    return [[str(entry) for entry in row] for row in repair.at(OLD[F32], NEW[F32])]


@pytest.mark.parametrize("op", ["exp", "exp2"])
@pytest.mark.parametrize("rate", [1, 0.25])
def test_sympy_derives_the_known_repairs_again(op, rate):
    weight = call(op, GAP if rate == 1 else binary("*", GAP, const(rate, F32)))
    for term in (weight, binary("*", v, weight)):
        found = (
            repair(term, r, F32).at(const(0.5, F32), const(2, F32))
            for repair in (known_repair, derive_repair)
        )
        values = [eval(str(entry), {"T": np}) for ((entry,),) in found]
        assert values == pytest.approx([getattr(np, op)(-1.5 * rate)] * 2)


def test_the_repairs_that_only_sympy_knows():
    assert matrix(derive_repair(binary("*", RATIO, v), r, F32)) == [["old / new"]]
    assert matrix(derive_repair(binary("*", RATIO, RATIO), r, F32)) == [["old / new * (old / new)"]]
    assert len(derive_repair(binary("*", GAP, GAP), r, F32).basis) == 3
    for term in (
        call("abs", GAP),
        call("tanh", GAP),
        binary("max", GAP, const(0, F32)),
        binary("*", call("exp", GAP), GAP),
    ):
        assert derive_repair(term, r, F32) is None


def test_a_softmax_needs_no_sympy():
    code = (
        "import sys, looprules as lr\n"
        "for op in (lr.ops.softmax(), lr.ops.attention(1, 1, 64, 64, 16)): lr.schedule(op, target='sm_90')\n"
        "assert 'sympy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def pair(leader="T.max(A[i], X[i, k])", start=NEG, term="T.exp(X[i, k] - A[i])", zero="0.0", between=""):
    return function(
        "X[n,m] W[m] Ids[n]:int32 A[n] B[n]",
        "",
        nest("a", "i:n k:m:R", f"A[i] = {leader}", f"A[i] = {start}"),
        between,
        nest("b", "i:n k:m:R", f"B[i] = B[i] + {term}", f"B[i] = {zero}"),
    )


def loops(sch, position=-1):
    return [sch.get_loops(block)[position] for block in sch.get_blocks() if block.name != "between"]


SCALED_NORM = {
    "leader": "T.max(A[i], T.abs(X[i, k]))",
    "start": "0.0",
    "term": "(X[i, k] / A[i]) * (X[i, k] / A[i])",
}
CENTRED = "(X[i, k] - A[i] / T.float32(m))"
VARIANCE = {"leader": "A[i] + X[i, k]", "start": "0.0", "term": f"{CENTRED} * {CENTRED}"}


def rolled_result(changes, data):
    sch = lr.Schedule(pair(**changes))
    sch.roll(loops(sch), 4)
    rows = [np.zeros(len(data), dtype) for dtype in ("int32", "float32", "float32")]
    with np.errstate(all="ignore"):
        lr.evaluate(sch.func, data.astype("float32"), np.ones(data.shape[1], "float32"), *rows)
    return rows[-1]


@pytest.mark.parametrize(
    "changes", [{}, {"term": "T.exp2((X[i, k] - A[i]) * 0.5) * W[k]"}, SCALED_NORM, VARIANCE]
)
def test_roll_keeps_the_values(changes):
    sch = lr.Schedule(func := pair(**changes))
    sch.roll(loops(sch), 3)
    check(sch, func, {"n": 5, "m": 7}, {"n": 2, "m": 0})
    assert lr.verify(sch.func).proved


def test_a_ratio_is_guarded_at_its_pole_and_stays_in_range():
    data = np.array([[0] * 5 + [3, 4], [0] * 7, [1e-30] * 4 + [1e30] * 3])
    np.testing.assert_allclose(rolled_result(SCALED_NORM, data), [25 / 16, np.nan, 3], rtol=1e-6)


def test_a_variance_about_a_running_mean_does_not_cancel():
    data = 4096 + np.random.default_rng(0).integers(-8, 8, (3, 64)) / 4
    np.testing.assert_allclose(rolled_result(VARIANCE, data), data.var(1) * 64, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"zero": "1.0"}, "does not start from 0"),
        ({"term": "T.exp(X[i, k] * 2.0 - A[i])"}, "does not use `A` as in"),
        ({"term": "T.exp(A[i] - X[i, k])"}, "does not use `A` as in"),
        ({"term": "T.exp(X[i, k] - A[0])"}, "another element"),
        ({"term": "T.if_then_else(X[i, k] < A[i], 1.0, 0.0)"}, "Which terms count"),
        (VARIANCE | {"term": f"T.abs{CENTRED}"}, "has no repair"),
        (VARIANCE | {"term": "X[i, k] / A[i]"}, "no polynomial"),
        ({"leader": "A[i] * X[i, k]"}, "no maximum or sum"),
        ({"between": nest("between", "i:n", "A[i] = A[i] + 1.0")}, "cannot make way"),
    ],
)
def test_roll_refuses(changes, why):
    sch = lr.Schedule(pair(**changes))
    refuses(sch, why, "roll", loops(sch), 4)


def test_the_other_primitives_refuse():
    sch = lr.Schedule(pair())
    refuses(sch, "positive integer", "roll", loops(sch), 0)
    refuses(sch, "list of loops", "roll", [], 4)
    refuses(sch, "No factor", "hoist_factor", "b", "A")
    refuses(sch, "not a lone sum", "hoist_factor", "a", "X")
    refuses(sch, "no product with a positive", "hoist_scale", "a")
    refuses(sch, "neither chooses", "harden_mask", "a")
    refuses(sch, "no wider weights", "round_weights", "b")
    refuses(sch, "no mask", "unmask_product", "b")
    refuses(sch, "has an init", "split_passes", "b")
    refuses(sch, "also used outside", "tile_rows", loops(sch, 0), 4)
    refuses(sch, "reduces over", "pad_axis", loops(sch), 4)
    refuses(sch, "no place 5", "rfactor_chain", loops(sch), 2, 5)
    refuses(sch, "even where no mask holds", "bound_loop", loops(sch)[0])
    sch = lr.Schedule(pair(**VARIANCE))
    refuses(sch, "no softmax's weights", "rfactor_chain", loops(sch), 2)
    filled = "T.if_then_else(k < i, X[i, k], -1e9)"
    refuses(
        lr.Schedule(pair(f"T.max(A[i], {filled})", term=f"T.exp({filled} - A[i])")),
        "may see no key",
        "harden_mask",
        "a",
    )


@pytest.mark.parametrize(
    ("mask", "count"),
    [
        ("k <= i", lambda i: i + 1),
        ("i - 3 < k and k <= i", lambda i: min(i + 1, 3)),
        ("k <= i or k < 4", lambda i: max(i + 1, 4)),
        ("k <= i and (k < 2 or i - 3 < k)", lambda i: min(i + 1, 5)),
        ("k < Ids[i]", lambda i: 6),
    ],
)
def test_bound_loop_runs_only_the_live_iterations(mask, count):
    func = function(
        "X[9,9] Ids[9]:int32 A[9]",
        "",
        nest("a", "i:9 k:9:R", f"if {mask}:\n    A[i] = A[i] + X[i, k]", "A[i] = 1.0"),
    )
    sch = lr.Schedule(func)
    sch.bound_loop(loop := sch.get_loops("a")[1])
    check(sch, func, {})
    assert "Ids" in mask or lr.verify(sch.func).proved
    names = {
        "T": type("T", (), {"min": min, "max": max, "int64": int, "Cast": lambda _, n: n}),
        "Ids": [6] * 9,
    }
    assert [eval(str(sch.get(loop).extent), names | {"li": i}) for i in range(9)] == list(
        map(count, range(9))
    )


def random_steps(random, sch):
    """Each primitive in its turn, with arguments that it has a fair chance of accepting."""
    for block in sch.get_blocks():
        yield "hoist_factor", block, random.choice("AB")
        yield random.choice(["hoist_scale", "harden_mask", "unmask_product"]), block
        yield "gather_by_sum", block, "X"

    def keys():
        return [sch.get_loops(b)[-1] for b in sch.get_blocks() if sch.get(b).iters[-1].kind == "reduce"]

    if random.random() < 0.25:
        yield "rfactor_chain", keys(), random.randint(1, 3), random.randint(0, 1), random.randint(1, 2)
        return
    step = yield "roll", keys(), random.randint(1, 4)
    for method in ("bound_loop", "unmask_interior") if step else ():
        yield method, step


@pytest.mark.parametrize("seed", range(10))
def test_a_primitive_refuses_or_keeps_the_values(seed):
    random = Random(seed)
    mask = random.choice(
        ["k < 5", "2 <= k and k < m - 1", "k <= i", "k < Ids[i]", "X[i, k] > 3.0", "k % 3 == 1"]
    )
    scale, fill = random.choice([0.5, 2.0, -1.0]), random.choice([NEG, "-1e9", "0.0"])
    score = f"T.if_then_else({mask}, X[i, k] * {scale}, {fill})"
    weight = f"T.exp({score} - A[i])"
    guarded = random.choice(["{}", f"T.if_then_else({mask}, {{}}, 0.0)"]).format
    func = function(
        "X[n,m] W[m] Ids[n]:int32 Y[n]",
        "A[n] B[n] C[n]",
        nest("a", "i:n k:m:R", f"A[i] = T.max(A[i], {score})", f"A[i] = {random.choice([NEG, '-3.0'])}"),
        nest("b", "i:n k:m:R", f"B[i] = B[i] + {guarded(weight)}", "B[i] = 0.0"),
        nest("c", "i:n k:m:R", f"C[i] = C[i] + {guarded(f'{weight} / B[i] * W[k]')}", "C[i] = 0.0"),
        nest("y", "i:n", "Y[i] = C[i] + X[i, Ids[i]]"),
    )
    sch, made = lr.Schedule(func), None
    steps = random_steps(random, sch)
    with np.errstate(all="ignore"):
        while True:
            try:
                method, *arguments = steps.send(made)
            except StopIteration:
                break
            refused = getattr(lr.checks, f"why_not_{method}")(sch, *arguments)
            made = None if refused else getattr(sch, method)(*arguments)
        check(sch, func, {"n": 5, "m": 7}, {"n": 2, "m": 3})
