import numpy as np
import pytest
from programs.reductions import (
    ARG_INIT,
    ONLINE_SOFTMAX,
    PLAIN,
    RAGGED,
    SHIFTED,
    TVM_ARGMAX,
    arguments,
    assert_same,
    assert_same_on,
    function,
    nest,
)

from looprules import Schedule, checks
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.errors import ScheduleError
from looprules.primitives.reduction.decompose import decompose_reduction
from looprules.primitives.reduction.order_ties import order_ties
from looprules.primitives.reduction.rfactor import rfactor
from looprules.primitives.reduction.widen_accumulator import widen_accumulator
from looprules.primitives.support.sites import find_block
from looprules.tir.nodes import TRUE, Var

SUM = "A[vi] += X[vi, vk]"
STRICT_ARGMAX = "if X[vi, vk] > A[vi]:\n    A[vi] = X[vi, vk]\n    At[vi] = vk"
TRIANGLE = "for i in range(n):\n  for k in range(i + 1):" + PLAIN.partition("):")[2]
REDUCTIONS = [
    (SUM, "A[vi] = B[vi]"),
    (SUM, None),
    ("A[vi] = T.max(A[vi], X[vi, vk])\nB[vi] *= X[vi, vk]", "A[vi] = 1; B[vi] = 3"),
    (TVM_ARGMAX, ARG_INIT),
    (TVM_ARGMAX.replace("< vk", "> vk"), ARG_INIT),
    (ONLINE_SOFTMAX, 'A[vi] = T.min_value("float32"); B[vi] = 0'),
]


def loop(func, position, block="fold"):
    return find_block(func, block).loops[position].var


def reduction(func, block="fold"):
    site = find_block(func, block)
    return match_reduction(site.stmt, site.facts)


@pytest.mark.parametrize(("update", "init"), REDUCTIONS)
@pytest.mark.parametrize(("loops", "position"), [(PLAIN, 1), (RAGGED, 1), (RAGGED, 2), (SHIFTED, 1)])
def test_rfactor_keeps_the_values(update, init, loops, position):
    func = function(nest(update, init, loops))
    after, name = rfactor(func, loop(func, position), -1 if position == 1 else 0)
    assert_same(func, after)
    assert reduction(after).reducer == reduction(func).reducer
    if loops is not PLAIN:
        assert reduction(after, name).reducer == reduction(func).reducer


def test_rfactor_leaves_plain_nests():
    func = function(nest(SUM, "A[vi] = 0", RAGGED))
    after, name = rfactor(func, loop(func, 1), 1)
    for block, kinds in ((name, ["spatial", "spatial", "reduce"]), ("fold", ["reduce", "spatial"])):
        site = find_block(after, block)
        assert [it.kind for it in site.stmt.iters] == kinds
        assert all(isinstance(it.value, Var) for it in site.stmt.iters)
        assert site.stmt.predicate == TRUE and not site.nest.parents


@pytest.mark.parametrize("init", ["A[vi] = 1", None])
def test_half_sums_keep_their_float32_accumulator(init):
    func = function(nest(SUM + "\nB[vi] = T.max(B[vi], X[vi, vk])", init, RAGGED), dtype="float16")
    args = arguments(func, 2, 12)
    args[0][:] = [60000] * 6 + [-60000] * 5 + [0.5]
    widened, name = widen_accumulator(func, "fold")
    assert name == "fold_round" and [temp.dtype for temp in widened.temps] == ["float32"]
    for after in (widened, rfactor(func, loop(func, 1), 0)[0]):
        assert_same(func, after)
        assert_same_on(func, after, args, rtol=0)


def test_widening_leaves_other_blocks_alone():
    func = function(nest(SUM, "A[vi] = 0"))
    assert widen_accumulator(func, "fold") == (func, None)


@pytest.mark.parametrize(
    ("text", "position", "axis", "why"),
    [
        (nest(SUM, "A[vi] = 0"), 0, 0, "not a reduce loop"),
        (nest(SUM, "A[vi] = 0"), 1, 2, "from -2 to 1"),
        (nest("A[vi] = A[vi] * 2 + X[vi, vk]"), 1, 0, "not a reduction"),
        (nest(STRICT_ARGMAX, ARG_INIT), 1, 0, "order_ties"),
        (nest(SUM, "A[vi] = 0", RAGGED.replace("k1 < m", "k1 < m and k1 > 0")), 1, 0, "exactly once"),
        (nest(SUM, "A[vi] = 0", TRIANGLE), 1, 0, "no fixed shape"),
        (nest(SUM, "A[vi] = 0") + "    B[i] = A[i]\n", 1, 0, "not alone"),
    ],
)
def test_rfactor_refuses(text, position, axis, why):
    func = function(text)
    with pytest.raises(ScheduleError, match=why):
        rfactor(func, loop(func, position), axis)


@pytest.mark.parametrize(("update", "init"), [case for case in REDUCTIONS if case[1]])
@pytest.mark.parametrize(("loops", "position"), [(PLAIN, 0), (RAGGED, 1), (SHIFTED, 0), (SHIFTED, 1)])
def test_decompose_keeps_the_values(update, init, loops, position):
    func = function(nest(update, init, loops))
    after, name = decompose_reduction(func, "fold", loop(func, position))
    assert not find_block(after, "fold").stmt.init and len(find_block(after, name).loops) == 1
    assert_same(func, after)


@pytest.mark.parametrize(
    ("text", "position", "why"),
    [
        (nest(SUM), 1, "no init"),
        (nest(SUM, "A[vi] = 0", RAGGED), 2, "more than once"),
        (nest(SUM, "A[vi] = B[vi]") + "    B[i] = 1\n", 0, "uses `B`"),
    ],
)
def test_decompose_refuses(text, position, why):
    func = function(text)
    with pytest.raises(ScheduleError, match=why):
        decompose_reduction(func, "fold", loop(func, position))


@pytest.mark.parametrize(
    ("update", "init"),
    [
        (STRICT_ARGMAX, ARG_INIT),
        (STRICT_ARGMAX, "At[vi] = 0; A[vi] = 2"),
        (STRICT_ARGMAX.replace(">", ">="), "At[vi] = 0; A[vi] = 1"),
        (STRICT_ARGMAX.replace(">", "<"), "At[vi] = -1; A[vi] = 0"),
        (STRICT_ARGMAX.replace("= vk", "= m - 1 - vk"), "At[vi] = m; A[vi] = 1"),
        (STRICT_ARGMAX.replace("if ", "if Keep[vi, vk] and "), ARG_INIT),
    ],
)
def test_order_ties_lets_the_steps_run_in_any_order(update, init):
    func = function(nest(update, init, RAGGED))
    after = order_ties(func, "fold")
    assert not reduction(after).ordered
    interleaved = rfactor(after, loop(after, 2), 0)[0]
    assert_same(func, interleaved)
    args = arguments(func, 3, 9)
    args[0][0], args[0][1, ::2], args[0][2] = np.nan, np.nan, -np.inf
    assert_same_on(func, interleaved, args)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (nest(STRICT_ARGMAX), "no init"),
        (nest(STRICT_ARGMAX, "At[vi] = 3; A[vi] = 0"), "only rise"),
        (nest(STRICT_ARGMAX.replace("= vk", "= vk % 3"), ARG_INIT), "only rise"),
        (
            nest(
                STRICT_ARGMAX,
                ARG_INIT,
                RAGGED.replace(
                    "k0, k1 in T.grid(n, (m + 3) // 4, 4)", "k1, k0 in T.grid(n, 4, (m + 3) // 4)"
                ),
            ),
            "only rise",
        ),
    ],
)
def test_order_ties_refuses(text, why):
    func = function(text)
    assert why in checks.why_not_order_ties(Schedule(func), "fold")
    with pytest.raises(ScheduleError, match=why):
        order_ties(func, "fold")


@pytest.mark.parametrize("position", [0, 1, 2])
def test_rfactor_of_one_of_several_loops_into_a_scalar(position):
    loops = RAGGED.replace("vi = T.axis.spatial", "vi = T.axis.reduce")
    func = function(nest("A[0] += X[vi, vk]", "A[0] = 7", loops))
    after, name = rfactor(func, loop(func, position), 0)
    assert [it.kind for it in find_block(after, name).stmt.iters].count("reduce") == 2
    assert_same(func, after)
