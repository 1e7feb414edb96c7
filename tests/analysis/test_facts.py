"""The simplifications and proofs that schedules rely on, with constant and with symbolic sizes."""

import itertools

import pytest

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.tir.build import binary, cast, ceildiv, eq, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, TRUE, Binary, Buffer, Const, Let, Load, PrimFunc, Select, Var
from looprules.tir.visit import substitute

n, m, c, b, f, g, i, j, k, o, r, s, t, v, x = (Var(name) for name in "nmcbfgijkorstvx")
DATA = Buffer("data", (n,), DType.INT32)


def within(*items):
    """Facts about the four sizes, then each (variable, extent) or condition in turn."""
    facts = Facts.of(PrimFunc("f", (Buffer("A", (n, m, c, b), DType.FLOAT32),), ()))
    for item in items:
        facts = facts.with_loop(*item) if isinstance(item, tuple) else facts.assuming(item)
    return facts


@pytest.fixture(params=["symbolic", "constant", "sums"])
def sizes(request):
    return {
        "symbolic": (n, m, c, b),
        "constant": tuple(map(index, (70, 10, 6, 5))),
        "sums": (n + 1, m + 2, c * 2, b),
    }[request.param]


def test_digits_recombine(sizes):
    n, m, c, b = sizes
    facts = within((f, n * m * c * b))
    assert facts.simplify(f // m * m + f % m) == f
    assert facts.simplify((f // m * m + f % m) * 4 + 1) == f * 4 + 1
    digits = f // (m * c * b), f % (m * c * b) // (c * b), f % (c * b) // b, f % b
    assert facts.simplify(((digits[0] * m + digits[1]) * c + digits[2]) * b + digits[3]) == f
    digits = f // b // c // m, f // b // c % m, f // b % c, f % b
    assert facts.simplify(((digits[0] * m + digits[1]) * c + digits[2]) * b + digits[3]) == f
    assert facts.simplify(f // b % c * b + f % b) == facts.simplify(f % (c * b))
    assert facts.simplify(f // c // b) == facts.simplify(f // (c * b))


def test_a_reshape_collapses(sizes):
    n, m, _, _ = sizes
    facts = within((r, n * 4), (k, m * 3))
    flat = (r // 4 * 12 + r % 4 * 3 + k // m) * m + k % m
    assert facts.simplify(flat) == facts.simplify(r * m * 3 + k)
    assert facts.with_loop(g, 4).simplify((g * 3 + k // m) // 3) == g


def test_flattening_is_undone(sizes):
    n, m, c, b = sizes
    facts = within((i, n), (j, m))
    assert facts.simplify((i * m + j) // m) == i
    assert facts.simplify((i * m + j) % m) == j
    assert facts.prove(i * m + j < n * m)
    assert not facts.prove(i * m + j < n * m - 1)
    assert within((f, c * b)).simplify(f % (c * b) // c) == within((f, c * b)).simplify(f // c)
    assert within((f, n * m)).prove(f // m < n)
    assert within((f, n * m), (k, c)).prove(f // m * c + k < n * c)
    assert within((f, n * m)).prove(f % m * n + f // m < n * m)


def test_a_ragged_split_of_a_fused_loop(sizes):
    n, m, c, _ = sizes
    fused = o * 128 + i
    facts = within((o, ceildiv(n * m, 128)), (i, 128))
    assert facts.simplify(fused // m * m + fused % m) == fused
    assert not facts.prove(fused // m < n)
    assert facts.assuming(fused < n * m).prove(fused // m < n)
    assert facts.assuming(fused // m < n).prove(fused < n * m)
    assert facts.assuming(fused < n * m).with_loop(k, c).prove(fused // m * c + k < n * c)


def test_lanes():
    facts = within((t, 128), (v, 8), (o, 1))
    assert facts.simplify((t * 8 + v) // 32) == t // 4
    assert facts.simplify((t * 8 + v) % 8) == v
    assert facts.simplify((t * 8 + v) % 32) == t % 4 * 8 + v
    assert facts.simplify(o * 1024 + t) == t
    assert facts.simplify(t * 8 + v < 512) == (t * 8 < 512)
    assert facts.simplify(t * 8 + v < 513) == (t * 8 + v < 513)
    assert facts.simplify(t * 8 + v < m) == (t * 8 + v < m)
    assert facts.divides(8, x - x % 8)
    assert not facts.divides(16, x - x % 8)


def test_assumed_divisibility():
    facts = within(eq(m % 8, 0), m > 2048, m <= 4096, (r, n), (t, 1024), (v, 8))
    assert facts.bounds(m) == (2056, 4096)
    assert facts.divides(8, r * m + t * 8) and facts.divides(4, m) and not facts.divides(16, m)
    assert facts.simplify(t * 8 + v < m) == (t * 8 < m)
    assert facts.simplify(t * 8 + 7 < m) == (t * 8 < m)
    assert facts.simplify((t * 8 + v) // m) == t * 8 // m
    assert facts.simplify((t * 8 + v) % m) == facts.simplify(t * 8 % m + v)
    assert facts.simplify(r * m % 8) == index(0)
    assert facts.simplify(ceildiv(m, 8) * 8) == m
    assert facts.assuming(t * 8 < m).prove(t * 8 + v < m)


def test_a_shifted_split():
    column = s * 1024 + t * 8 + v - r * m % 8
    facts = within((r, n), (s, ceildiv(m + 7, 1024)), (t, 128), (v, 8))
    assert facts.simplify(column) == column
    assert facts.divides(8, r * m + column - v)
    for guarded in (
        facts.assuming(column < m).assuming(column >= 0),
        facts.assuming(Binary("and", binary("<=", 0, column), column < m)),
    ):
        assert guarded.simplify(column // m) == index(0)
        assert guarded.simplify((r * m + column) // m) == r
        assert guarded.prove(r * m + column < n * m)
        assert guarded.bounds(column)[0] == 0


def test_bounds():
    assert within((t, 128), (v, 8)).bounds(t * 8 + v - 3) == (-3, 1020)
    assert within().bounds(x) == (None, None)
    assert within((k, m * 3)).bounds(k // m) == (0, 2)
    assert within(n <= 100, m <= 4096).bounds(n * m) == (0, 409600)
    facts = within(n * m <= 2**31 - 1, (i, n), (j, m))
    assert facts.bounds(i * m + j) == (0, 2**31 - 2)
    assert facts.bounds(i) == (0, 2**31 - 2)
    assert facts.fits(i * m + j + 1, DType.INT32) and not facts.fits(i * m + j + 2, DType.INT32)
    facts = within(m <= 1000, (o, ceildiv(m, 128)), (i, 128))
    assert facts.bounds(o * 128 + i) == (0, 1023)
    assert facts.assuming(o * 128 + i < m).bounds(o * 128 + i) == (0, 999)


def test_ceildiv_min_and_max():
    assert within().prove(ceildiv(m, 128) * 128 >= m)
    assert within(c > 0).prove(ceildiv(m, c) * c >= m)
    assert within((o, ceildiv(m, 128))).prove(o * 128 < m)
    assert within((o, ceildiv(m, 128)), (i, binary("min", 128, m - o * 128))).prove(o * 128 + i < m)
    assert within((i, n)).simplify(binary("min", i, n)) == i
    assert within(n > 0).prove(binary("max", binary("min", x, n - 1), 0) < n)


def test_a_divisor_that_may_be_zero_is_left_alone():
    assert within().simplify(n * m // m) == n * m // m
    assert not within().prove(x % m >= 0)
    assert within((i, 4), i < n * m).simplify(n * m // m) == n
    guarded = Select(m > 0, (n * m + x) // m, index(0))
    assert within().simplify(guarded) == Select(m > 0, n + x // m, index(0))


def test_conditions_are_simplified_under_their_guards():
    facts = within((i, n))
    assert facts.simplify(Binary("and", i < 4, i < 8)) == (i < 4)
    assert facts.simplify(Binary("and", i < 4, i > 8)) == FALSE
    assert facts.simplify(Binary("or", i < 4, i >= 4)) == TRUE
    assert facts.simplify(Select(i < n, i + 0, x) + 1) == i + 1
    assert facts.simplify(Select(i < 4, i % 4, i)) == i
    assert facts.assuming(negate(i < 4)).prove(n > 4)


def test_loaded_integers_wrap():
    value = Load(DATA, (i,))
    facts = within((i, n))
    assert not is_index(value + 1)
    assert facts.simplify(value * 4 // 4) == value * 4 // 4
    assert not facts.prove(value + 1 > value)
    assert facts.bounds(value % 8) == (0, 7)
    assert facts.bounds(cast(DType.INT32, Load(Buffer("bytes", (n,), DType.UINT8), (i,)))) == (0, 255)
    assert not facts.assuming(value < 4).prove(value < 4)
    named = Facts.of(PrimFunc("f", (DATA,), (Let(x, Load(DATA, (index(0),))), Let(k, x + 1))))
    assert named.simplify(k * 4 // 4) == k * 4 // 4
    assert named.assuming(x < 4).prove(x < 5)


def test_floats_are_untouched():
    value = Load(Buffer("A", (n,), DType.FLOAT32), (i,))
    zero = Const(0.0, DType.FLOAT32)
    assert within().simplify(value * zero + value - value) == value * zero + value - value
    assert not within().prove(binary("==", value, value))


def test_types():
    wide = cast(DType.INT64, i) * 4 + cast(DType.INT64, j)
    assert within().simplify(wide) == wide
    assert within().simplify_index(wide) == i * 4 + j
    assert within().equal(wide, j + i * 4)


def test_terms_come_in_reading_order():
    facts = within((r, n), (t, 128), (s, 4), (v, 8))
    assert facts.simplify(3 + v + 8 * t + m * r + 1024 * s) == r * m + s * 1024 + t * 8 + v + 3
    assert facts.simplify(v * -1 + m - 1) == m - v - 1
    assert facts.simplify(v * -1 + 7) == 7 - v
    assert facts.terms(m * r * 2 + v - 5) == ({r * m: 2, v: 1}, -5)


def test_selects_are_bounded_arm_by_arm():
    mirrored = Select(i < 8, i, 15 - i)
    assert within((i, 16)).bounds(mirrored * 2) == (0, 14)
    assert within((i, n * 2)).prove(Select(i < n, i, i - n) < n)
    assert not within((i, n * 2 + 1)).prove(Select(i < n, i, i - n) < n)


def test_the_result_does_not_depend_on_names_or_addresses():
    def simplified(names):
        n, m, a, b, c = (Var(name) for name in names)
        facts = Facts().with_loop(a, n).with_loop(b, m).with_loop(c, m)
        result = facts.simplify(
            c + binary("min", m, b) * a + binary("max", b, c) + m * n + b + a % m + a // m
        )
        assert facts.simplify(result) == result
        return str(substitute(result, dict(zip((n, m, a, b, c), (f, g, i, j, k), strict=True))))

    assert len({simplified(names) for names in itertools.permutations("abcde")}) == 1


def test_a_guard_on_a_flattened_tile():
    position = s * 2048 + t * 32 + k * 8 + v
    facts = within(m >= 33, m <= 64, (o, ceildiv(n, 64)), (s, 2), (t, 64), (k, 4), (v, 8))
    assert facts.assuming(s * 2048 + t * 32 < m * 64).bounds(position // m) == (0, 63)
    row = o * 64 + position // m
    guard = facts.simplify(row < n)
    assert guard == (position < n * m - o * m * 64)
    assert facts.assuming(guard).prove(row < n)
    assert facts.assuming(guard).prove(row * m + position % m < n * m)
    assert within().simplify(x // m < n) == (x // m < n)


def test_shifts_masks_and_truncating_division():
    facts = within((i, n))
    assert facts.simplify(binary(">>", i, 3) * 8 + binary("&", i, 7)) == i
    assert facts.simplify(binary("truncdiv", i, 4)) == i // 4
    assert facts.simplify(binary("truncmod", x, 4)) == binary("truncmod", x, 4)
    assert facts.simplify(binary("&", i, 6)) == binary("&", i, 6)


def test_an_assumption_about_a_number_and_its_own_digit():
    facts = within((i, n), i + i // 4 < m)
    assert facts.prove(i // 4 < m)
    assert not facts.prove(i // 4 < m - 1)


def test_a_simplified_bound_on_a_quotient_still_proves_it():
    facts, bound = within((f, n * 14), (i, 2)), f // (n * 2) + i + 1 < 7
    assert facts.assuming(facts.simplify(bound)).prove(bound)
    assert not facts.assuming(facts.simplify(bound)).prove(f // (n * 2) + i + 1 < 6)


def test_tiles_of_tiles_round_alike():
    vectors = (n + 1) // 2
    facts = within((i, 8), (j, 2), (x, n))
    position = (i * 2 + j) * vectors + x // 2
    assert facts.prove(position // 128 < ceildiv(vectors * 16, 128))
    assert not facts.prove(position // 128 < ceildiv(vectors * 16, 256))


def test_a_bound_on_a_digit_bounds_those_below_it():
    facts = within((t, 32), t // 2 % 4 < 3)
    assert facts.bounds(t % 8) == (0, 5)
