"""Ordinary ways to write loops reach the fast rules, and those that only look like them keep their meaning."""

import textwrap

import numpy as np
import pytest
from support.check_kernel import assert_close

import looprules as lr
from looprules.rules import Fallback
from looprules.tir.nodes import Alloc, If
from looprules.tir.visit import blocks, statements

HEADER = """\
@T.prim_func
def f(x: T.handle, h: T.handle, q: T.handle, y: T.handle, s: T.handle, g: T.handle, j: T.handle, on: T.int32):
    n, m = T.int32(), T.int32()
    X, Y, S = T.match_buffer(x, (n, m)), T.match_buffer(y, (n, m)), T.match_buffer(s, (n,))
    H, G = T.match_buffer(h, (n, m), "float16"), T.match_buffer(g, (n,), "float16")
    Q, J = T.match_buffer(q, (n, m), "int32"), T.match_buffer(j, (n,), "int32")
    T.assume(n <= 64 and m <= 4096)
"""


def function(body):
    return lr.parse(HEADER + textwrap.indent(textwrap.dedent(body), "    "))


def normalized(func):
    sch = lr.Schedule(func)
    sch.normalize()
    return sch.func


def arguments(n, m):
    """Values with many ties. Those of `H` make a 16-bit sum round."""
    random = np.random.default_rng(0)
    x, y = (random.integers(-4, 5, (2, n, m)) / 2).astype("float32")
    s, j = np.resize(np.float32([np.nan, -0.0, 3]), n), np.full(n, 77, "int32")
    q = random.integers(-(2**31), 2**31, (n, m), "int32")
    return [x, random.random((n, m)).astype("float16"), q, y, s, np.ones(n, "float16"), j]


def check_values(func, sizes=((5, 131), (3, 1), (3, 0), (0, 2)), flags=(1,)):
    """Normalizing changes no bit, and the kernel agrees."""
    plain, kernel = normalized(func), lr.build(lr.schedule(func), backend="cpu")
    for size in sizes:
        for on in flags:
            expected, same, actual = (arguments(*size) for _ in range(3))
            lr.evaluate(func, *expected, on)
            lr.evaluate(plain, *same, on)
            kernel(*actual, on)
            assert [a.tobytes() for a in same] == [a.tobytes() for a in expected]
            assert_close(actual, expected)


def rules(func):
    return [kernel.rule for kernel in lr.explain(func).kernels]


def is_one_fast_kernel(func):
    (rule,) = rules(func)
    return not isinstance(rule, Fallback)


def cases(**bodies):
    return pytest.mark.parametrize("body", bodies.values(), ids=list(bodies))


@cases(
    straight="""
    for i, k in T.grid(n, m):
        v = X[i, k]
        old = v
        X[i, k] = 1.0
        v = v * 2.0
        Y[i, k] = v + old
    """,
    in_a_sum="""
    for i, k in T.grid(n, m):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                G[vi] = 0.0
            v = H[vi, vk]
            v *= T.float16(2)
            G[vi] += v
    """,
    lazy_arms="""
    for i, k in T.grid(n, m):
        v = T.float32(0)
        if k > 0 and X[i, k - 1] > 0:
            left = X[i, k - 1]
            v = left * left
        elif k + 1 < m:
            v += X[i, k + 1]
        Y[i, k] = v
    """,
    arms_that_store_and_swap="""
    for i, k in T.grid(n, m):
        a = X[i, k]
        b = Y[i, k]
        if Y[i, k] > a:
            Y[i, k] = -9.0
            old = a
            a = b + Y[i, k]
            b = old
        X[i, k] = a - 2.0 * b
    """,
    hash_of_data="""
    for i, k in T.grid(n, m):
        v = Q[i, k] * 1103515245
        v ^= v >> 16
        Q[i, k] = v * 12345 // 7
    """,
    clamped_index="""
    for i, k in T.grid(n, m):
        at = k - 2
        if at < 0:
            at = 0
        Y[i, k] = X[i, at]
    """,
)
def test_a_reassigned_local_becomes_lets(body):
    func = function(body)
    assert is_one_fast_kernel(func)
    check_values(func)


@cases(
    index_that_wraps="""
    for i, k in T.grid(n, m):
        v = k
        v += 1
        wide = v * 1103515245
        Q[i, k] = wide // 7
    """,
    half_sum_that_rounds="""
    for i, k in T.grid(n, m):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            total = G[vi]
            total += H[vi, vk]
            G[vi] = total
    """,
    assigned_in_a_loop="""
    for i, k in T.grid(n, m):
        v = X[i, k]
        while v > 0.25:
            v *= 0.5
        Y[i, k] = v
    """,
    too_large_to_write_out="""
    for i, k in T.grid(n, m):
        v = Q[i, k]
"""
    + "        v ^= v * 3 + 1\n" * 40
    + "        Q[i, k] = v",
)
def test_a_local_stays_a_buffer(body):
    func = function(body)
    assert any(isinstance(stmt, Alloc) for stmt in statements(normalized(func).body))
    check_values(func)


@cases(
    softmax="""
    for i in range(n):
        total = T.float32(0)
        for k in range(m):
            Y[i, k] = T.exp(X[i, k])
            total += Y[i, k]
        for k in range(m):
            Y[i, k] /= total
    """,
    in_place_through_a_local="""
    for i in range(n):
        total = T.float32(1)
        for k in range(m):
            v = X[i, k] + Y[i, k]
            Y[i, k] = v
            total += v * v
        for k in range(m):
            X[i, k] = Y[i, k] * T.rsqrt(total)
    """,
    sum_first_and_input_overwritten="""
    for i in range(n):
        S[i] = 0.0
        for k in range(m):
            v = X[i, k]
            S[i] += v
            X[i, k] = 0.0
            Y[i, k] = v
    """,
    blocks_with_an_init="""
    for i, k in T.grid(n, m):
        with T.block("double"):
            vi, vk = T.axis.remap("SS", [i, k])
            H[vi, vk] += H[vi, vk]
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                G[vi] = 2.0
            G[vi] += H[vi, vk]
    """,
)
def test_a_loop_that_stores_and_sums_is_cut(body):
    func = function(body)
    assert is_one_fast_kernel(func)
    check_values(func)


@cases(
    dependence_that_runs_forwards="""
    for i in range(n):
        S[i] = 0.0
        for k in range(m - 1):
            Y[i, k + 1] = X[i, k]
            S[i] += Y[i, k]
    """,
    sum_of_row_sums="""
    for i in range(n):
        total = T.float32(0)
        for k in range(m):
            total += X[i, k]
        S[i] = total
        Y[0, 0] += total * total
    """,
)
def test_a_loop_is_cut_into_several_kernels(body):
    func = function("    T.assume(n > 0 and m > 0)" + body)
    assert not any(isinstance(rule, Fallback) for rule in rules(func))
    check_values(func, sizes=((5, 131), (1, 1)))


@cases(
    scan="""
    for i, k in T.grid(n, m):
        J[i] += Q[i, k]
        Q[i, k] = J[i]
    """,
    reads_ahead="""
    for i, k in T.grid(n, m - 1):
        Q[i, k] = k
        J[i] += Q[i, k + 1]
    """,
    local_from_the_sum="""
    for i, k in T.grid(n, m):
        v = Q[i, k] - J[i]
        Q[i, k] = v
        J[i] += v // 2
    """,
    result_that_may_not_exist="""
    for i, k in T.grid(n, m):
        X[i, k] = 1.0
        Y[0, 0] += X[i, k]
    """,
    half_sum_in_bare_loops="""
    for i, k in T.grid(n, m):
        Y[i, k] = X[i, k]
        G[i] += H[i, k]
    """,
    half_sum_that_is_read_in_its_loop="""
    for i, k in T.grid(n, m):
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            G[vi] += H[vi, vk]
        Y[i, k] = G[i] if k == m - 1 else T.float16(0)
    """,
)
def test_a_loop_stays_whole(body):
    func = function(body)
    assert len(normalized(func).body) == 1
    check_values(func)


def test_a_local_that_an_init_reads_gets_no_buffer_that_may_be_empty():
    func = function("""
    for i, k in T.grid(n, m):
        start = J[i]
        Y[i, k] = X[i, k]
        with T.block("sum"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                S[vi] = start
            S[vi] += X[vi, vk]
    """)
    assert not normalized(func).temps


@cases(
    arms="""
    if on > 1:
        scale = T.float32(on) * 2.0
        for i, k in T.grid(n, m):
            Y[i, k] = X[i, k] * scale
    elif on > 0:
        for i, k in T.grid(n, m):
            Y[i, k] += X[i, k]
    """,
    norm="""
    if on > 0:
        for i in range(n):
            total = T.float32(1)
            for k in range(m):
                total += X[i, k] * X[i, k]
            for k in range(m):
                Y[i, k] = X[i, k] * T.rsqrt(total)
    """,
    result_that_must_stay_untouched="""
    if on > 0:
        for i, k in T.grid(n, m):
            with T.block("top"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = -1.0
                S[vi] = T.max(S[vi], X[vi, vk])
    """,
    half_sum_with_no_init="""
    if on > 0:
        for i, k in T.grid(n, m):
            with T.block("sum"):
                vi, vk = T.axis.remap("SR", [i, k])
                G[vi] += H[vi, vk]
    """,
    guards_its_loads="""
    if m > 0 and n > 4:
        for i in range(n):
            S[i] = X[i, m - 1] + X[4, 0]
    """,
    guards_a_gather="""
    if on > 9:
        for i, k in T.grid(n, m):
            J[i] += Q[i, Q[i, k]]
    """,
    guards_its_stores="""
    if m >= n:
        for i, k in T.grid(n, m):
            Y[0, i] += X[i, k]
    """,
    argmax="""
    if on > 0:
        for i in range(n):
            best = T.float32(-5)
            J[i] = -1
            for k in range(m):
                if X[i, k] >= best:
                    best = X[i, k]
                    J[i] = k
    """,
)
def test_a_condition_moves_into_the_blocks(body):
    func = function(body)
    assert is_one_fast_kernel(func)
    check_values(func, flags=(0, 1, 2))


def test_a_temporary_keeps_its_value_when_the_condition_fails():
    func = function("""
    A = T.alloc_buffer((n, m))
    for i, k in T.grid(n, m):
        A[i, k] = X[i, k]
    if on > 0:
        for i, k in T.grid(n, m):
            A[i, k] = Y[i, k] * 2.0
    for i, k in T.grid(n, m):
        Y[i, k] = A[i, k]
    """)
    assert is_one_fast_kernel(func)
    check_values(func, flags=(0, 1))


def test_only_the_arm_that_the_assumptions_allow_is_kept():
    func = function("""
    if m > 4096:
        for i in range(n):
            S[i] = 1.0
    else:
        for i in range(n):
            S[i] = 2.0
    """)
    assert not any(isinstance(stmt, If) for stmt in statements(normalized(func).body))
    check_values(func)


@cases(
    loaded="""
    if n > 0 and J[0] > 0:
        for i in range(n):
            J[i] = -1
    """,
    extent_that_divides="""
    if m > 0:
        for i in range(n // m):
            S[i] = 1.0
    """,
    extent_from_a_scalar="""
    if on <= n:
        for i in range(on):
            S[i] = 1.0
    """,
    extent_from_data="""
    if m > 0:
        for i in range(n):
            for k in range(Q[i, 0] & 1):
                Y[i, k // 2] += Y[0, 0]
    """,
)
def test_a_condition_stays_outside(body):
    func = function(body)
    (block, *_) = blocks(normalized(func).body)
    assert not block.iters and isinstance(block.body[0], If)
    check_values(func, flags=(0, 2, 2**31 - 1))


ARGMAX = """
for i in range(n):
    best = {best}
    at = {at}
    for k in range({first}, m):
        if {input}[i, k] {op} best:
            best = {input}[i, k]
            at = k
    J[i] = at
"""


@cases(
    first_of_ties=ARGMAX.format(input="X", op=">", best='T.float32("-inf")', at=0, first=0),
    last_of_ties=ARGMAX.format(input="X", op="<=", best="T.float32(0)", at=-1, first=0),
    half=ARGMAX.format(input="H", op=">", best="T.float16(0.5)", at=0, first=0),
    from_the_first_element=ARGMAX.format(input="X", op=">", best="X[i, 0]", at=0, first=1),
)
def test_an_argmax_in_plain_loops_is_a_reduction(body):
    func = function(body)
    assert is_one_fast_kernel(func)
    check_values(func, sizes=((5, 2051), (3, 1), (0, 2)))


def test_an_argmax_whose_start_may_win_a_tie_keeps_that_start():
    func = function(ARGMAX.format(input="X", op=">", best="T.float32(2)", at=70, first=0))
    assert not any(isinstance(rule, Fallback) for rule in rules(func))
    check_values(func)
