"""defer_reduction, operand_from_registers, and the caches and pipelines that two products in one loop need."""

import random
import re

import pytest
from programs.attention_kinds import KINDS
from support.builders import check, function, nest, refuses

import looprules as lr
from looprules import checks


def carried(update="L[i] * R[s] + Part[s, i]", start="0.0", inside="", cleared="n"):
    """A total that takes a sum over 8 columns at each of 3 steps."""
    steps = f"""
    for s in range(3):
        for li, lk in T.grid(n, 8):
            with T.block("part"):
                i, k = T.axis.remap("SR", [li, lk])
                with T.init():
                    Part[s, i] = 0.0
                Part[s, i] = Part[s, i] + X[i, s * 8 + k]
        for li in range(n):
            with T.block("carry"):
                i = T.axis.remap("S", [li])
                L[i] = {update}
        {inside}
    """
    return function(
        "X[n,24] R[3] Y[n] Z[3]",
        "Part[3,n] L[n]",
        nest("clear", f"i:{cleared}", f"L[i] = {start}"),
        steps,
        nest("out", "i:n", "Y[i] = L[i]"),
    )


def columns(func, factors=(2, 4)):
    sch = lr.Schedule(func)
    return sch, sch.split(sch.get_loops("part")[-1], factors)


@pytest.mark.parametrize("seed", range(4))
def test_a_deferred_reduction_keeps_the_values(seed):
    choose = random.Random(seed).choice
    func = carried(choose(["L[i] * R[s] + Part[s, i]", "R[s] * L[i] + Part[s, i]", "L[i] + Part[s, i]"]))
    sch, loops = columns(func, choose([(2, 4), (4, 2), (2, 2, 2)]))
    lanes = choose(loops)
    count, (*_, total) = sch.get(lanes).extent, sch.defer_reduction(lanes)
    assert sch.buffer("L_parts").shape[-1] == count and sch.func.body[2].body[0].body[0].name == total.name
    assert lr.verify(sch.func).proved
    check(sch, func, {"n": 3})


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"update": "L[i] * L[i] + Part[s, i]"}, "used only in"),
        ({"update": "L[i] * Part[s, i] + Part[s, i]"}, "used only in"),
        ({"update": "T.max(L[i], Part[s, i])"}, "used only in"),
        ({"start": "1.0"}, "one other block clears"),
        ({"cleared": "n//2"}, "may not have been cleared"),
        ({"inside": "Z[s] = L[0]"}, "read before all its steps"),
        ({"inside": "Z[s] = Part[s, 0]"}, "outside any block"),
    ],
)
def test_defer_reduction_refuses_what_is_not_linear_or_is_seen_early(options, why):
    sch, (_, lanes) = columns(carried(**options))
    refuses(sch, why, "defer_reduction", lanes)


def test_defer_reduction_needs_a_loop_to_share_the_sum_with():
    sch = lr.Schedule(carried())
    for loop in sch.get_loops("part")[1:]:
        refuses(sch, "one of several reduce loops", "defer_reduction", loop)


@pytest.fixture(scope="module")
def ping_pong():
    return lr.schedule(KINDS["ping_pong"].func, KINDS["ping_pong"].rules, lr.Target("sm_90", 1)).script()


def instruction(sch, block):
    return next(loop for loop in sch.get_loops(block) if "tensorize" in sch.get(loop).annotations)


def test_an_operand_stays_in_registers_only_with_its_owners(ping_pong):
    sch = lr.Schedule(ping_pong)
    assert checks.why_not_operand_from_registers(sch, instruction(sch, "mix")) is None
    refuses(sch, "registers of another thread", "operand_from_registers", instruction(sch, "dot"))
    refuses(sch, "must be tensorized", "operand_from_registers", sch.get_loops("mix")[-1])


@pytest.mark.parametrize(
    ("right", "wrong", "why"),
    [
        (r"(_weight_shared\[vtile, vstep, )vi(, vj\] =)", r"\g<1>127 - vi\2", "registers of another thread"),
        (
            r"(_weight_shared\[vtile, vstep, )vi(, vj\] =)",
            r"\1(vi + 16) % 128\2",
            "registers of another thread",
        ),
        (r"(_weight_shared\[vtile, vstep, vi, )vj(\] =)", r"\g<1>31 - vj\2", "registers of another thread"),
        (r'"persistent_blocks": 1', '"persistent_blocks": 1, "teams": 2', "teams need one pipelined loop"),
        (r"Out\[0, ", "Q[0, ", "changes while the pipeline runs"),
    ],
)
def test_the_emitter_checks_a_changed_schedule_again(ping_pong, right, wrong, why):
    changed = re.sub(right, wrong, ping_pong)
    assert changed != ping_pong
    with pytest.raises(lr.Error, match=why):
        lr.emit_cuda(lr.parse(changed), "sm_90")


def test_each_operand_can_be_cached_in_a_loop_of_its_own():
    func = function(
        "A[n,6] B[m,6] C[n,m]",
        "",
        nest("dot", "i:n j:m k:6:R", "C[i, j] = C[i, j] + A[i, k] * B[j, k]", "C[i, j] = 0.0"),
    )
    sch = lr.Schedule(func)
    i, j, k = sch.get_loops("dot")
    (tile, i), (step, j), (k,) = sch.split(i, [None, 2]), sch.split(j, [None, 4]), sch.split(k, [8])
    sch.reorder(step, i)
    refuses(sch, "zeros past the end of the sum", "cache_operands", "dot", step, [None, [j, k]])
    refuses(sch, "ties the loops", "cache_operands", "dot", [step, tile], [[i, k], [j, k]])
    left, right = sch.cache_operands("dot", [tile, step], [[i, k], [j, k]])
    assert step not in sch.get_loops(left) and step in sch.get_loops(right)
    assert lr.verify(sch.func).proved
    check(sch, func, {"n": 3, "m": 5}, {"n": 3, "m": 0})
