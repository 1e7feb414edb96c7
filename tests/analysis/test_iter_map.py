"""Inverses and covers of the index maps that splits, fuses and reshapes make."""

import pytest

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import complete, covers, extent_of, invert
from looprules.tir.build import all_of, ceildiv, eq, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, Load, PrimFunc, Var

N, M, C, f, i, j, k, o, r, s, t, v, x, y, z = (Var(name) for name in "nmcfijkorstvxyz")
FACTS = Facts.of(PrimFunc("f", (Buffer("A", (N, M, C), DType.FLOAT32),), ()))
FOUR = index(4)


@pytest.fixture(params=["symbolic", "constant", "sums"])
def sizes(request):
    return {
        "symbolic": (N, M, C),
        "constant": tuple(map(index, (70, 1001, 6))),
        "sums": (N + 1, M + 2, C * 2),
    }[request.param]


def assert_inverse(indices, ranges, expected):
    inverse = invert(indices, ranges, (x, y, z)[: len(indices)], FACTS)
    assert inverse.keys() == expected.keys()
    assert all(FACTS.equal(inverse[var], value) for var, value in expected.items())


def test_split_and_fuse(sizes):
    n, m, c = sizes
    assert_inverse([i * m + j], {i: n, j: m}, {i: x // m, j: x % m})
    assert_inverse([f // m, f % m], {f: n * m}, {f: x * m + y})
    assert covers([i * m + j], {i: n, j: m}, [n * m], FACTS)
    assert covers([(i * m + j) * c + k], {i: n, j: m, k: c}, [n * m * c], FACTS)
    assert covers([f % m, f // m], {f: n * m}, [m, n], FACTS)
    assert covers([f // (m * c), f % (m * c) // c, f % c], {f: n * m * c}, [n, m, c], FACTS)
    assert covers([f % m * n + f // m], {f: n * m}, [n * m], FACTS)
    assert covers([(i * m + j) // n, (i * m + j) % n], {i: n, j: m}, [m, n], FACTS)
    assert not covers([f // m, f % m], {f: n * m}, [n + 1, m], FACTS)
    assert not covers([f // m], {f: n * m}, [n], FACTS)


def test_ragged_splits(sizes):
    n, m, c = sizes
    both = o * 128 + i
    ranges = {o: ceildiv(m, 128), i: index(128)}
    assert covers([both], ranges, [m], FACTS, both < m)
    assert not covers([both], ranges, [m], FACTS)
    assert not covers([both], ranges, [m], FACTS, both < m - 1)
    assert covers([r * m + both], {r: n, **ranges}, [n * m], FACTS, both < m)
    ranges = {o: ceildiv(n * m * c, 128), i: index(128)}
    digits = [both // (m * c), both // c % m, both % c]
    assert covers(digits, ranges, [n, m, c], FACTS, both < n * m * c)
    assert covers(digits, ranges, [n, m, c], FACTS, both // (m * c) < n)


def test_a_split_by_a_size():
    facts = FACTS.assuming(C > 0)
    assert covers([o * C + i], {o: ceildiv(M, C), i: C}, [M], facts, o * C + i < M)
    step = ceildiv(M, 4)
    assert covers([o * step + i], {o: FOUR, i: step}, [M], FACTS, o * step + i < M)


def test_a_predicate_without_the_lane_and_constant_factors():
    facts = FACTS.assuming(eq(M % 8, 0)).assuming(M <= 4096)
    ranges = {s: FOUR, t: index(128), v: index(8)}
    column = s * 1024 + t * 8 + v
    assert covers([column], ranges, [M], facts, s * 1024 + t * 8 < M)
    assert not covers([column], ranges, [M], FACTS.assuming(M <= 4096), s * 1024 + t * 8 < M)
    assert not covers([column], ranges, [M], FACTS, column < M)
    assert covers([column], ranges, [M], facts.assuming(M >= 4096))
    ranges = {s: ceildiv(N * M, 1024), t: index(128), v: index(8)}
    assert covers([column // M, column % M], ranges, [N, M], facts, s * 1024 + t * 8 < N * M)


def test_a_shifted_split(sizes):
    n, m, _ = sizes
    column = (s * 128 + t) * 8 + v - r * m % 8
    predicate = all_of([column >= 0, column < m])
    ranges = {s: ceildiv(m + 7, 1024), t: index(128), v: index(8)}
    assert covers([column], ranges, [m], FACTS, predicate)
    assert covers([r, column], {r: n, **ranges}, [n, m], FACTS, predicate)
    assert covers([r * m + column], {r: n, **ranges}, [n * m], FACTS, predicate)
    assert not covers([column], ranges, [m], FACTS, column < m)
    assert v not in invert([column], {r: n, **ranges}, [x], FACTS, predicate)


def test_offsets_reversal_and_strides(sizes):
    n, m, _ = sizes
    assert_inverse([j + 3], {j: m}, {j: x - 3})
    assert_inverse([j + n], {j: m}, {j: x - n})
    assert_inverse([m - 1 - j], {j: m}, {j: m - 1 - x})
    assert_inverse([j * 2], {j: m}, {j: x // 2})
    assert_inverse([i + j, j], {i: n, j: m}, {i: x - y, j: y})
    assert_inverse([i + j], {i: n, j: m}, {})
    assert covers([m - 1 - j], {j: m}, [m], FACTS)
    assert covers([i * m + (m - 1 - j)], {i: n, j: m}, [n * m], FACTS)
    assert covers([n * m - 1 - (i * m + j)], {i: n, j: m}, [n * m], FACTS)
    assert covers([(j + 1) % m], {j: m}, [m], FACTS)
    assert not covers([j * 2], {j: m}, [m * 2 - 1], FACTS)
    assert not covers([j + 3], {j: m}, [m], FACTS)


def test_constants_unit_loops_repeats_and_loads():
    assert_inverse([index(0), i, i], {o: index(1), i: N, j: M}, {o: index(0), i: y})
    assert covers([index(0), i], {o: index(1), i: N}, [index(1), N], FACTS)
    assert not covers([i, i], {i: N}, [N, N], FACTS)
    assert_inverse([Load(Buffer("rows", (N,), DType.INT32), (i,)), j], {i: N, j: M}, {j: y})
    assert covers([i], {i: N, t: FOUR}, [N], FACTS, eq(t, 0))
    assert covers([i], {i: N, j: N}, [N], FACTS, eq(i, j))


def test_empty_loops():
    assert covers([i], {i: index(0)}, [index(0)], FACTS)
    assert not covers([i], {i: N, j: index(0)}, [N], FACTS)
    assert invert([i], {i: index(0)}, [x], FACTS) == {i: x}


def test_group_norm(sizes):
    n, m, _ = sizes
    indices, ranges = [r // 4, r % 4 * 3 + k // m, k % m], {r: n * 4, k: m * 3}
    assert_inverse(indices, ranges, {r: x * 4 + y // 3, k: y % 3 * m + z})
    assert covers(indices, ranges, [n, index(12), m], FACTS)
    assert_inverse(indices[:2], ranges, {r: x * 4 + y // 3})


def test_complete(sizes):
    n, m, c = sizes
    assert complete([i, k // 3], {i: n, k: index(12), j: m}, FACTS) == [(k % 3, index(3)), (j, m)]
    assert complete([j], {i: n, o: index(1), j: m}, FACTS) == [(i, n)]
    assert complete([i * m + j], {i: n, j: m}, FACTS) == []
    (high, high_extent), (low, low_extent) = complete([f // c % m], {f: n * m * c}, FACTS)
    inside = FACTS.with_loop(f, n * m * c)
    assert inside.equal(high, f // (m * c)) and inside.equal(low, f % c)
    assert FACTS.equal(high_extent, n) and FACTS.equal(low_extent, c)
    assert complete([k // 3], {k: index(10)}, FACTS) is None
    assert complete([i + j], {i: n, j: m}, FACTS) is None


def test_extent_of(sizes):
    n, m, _ = sizes
    ranges = {i: n, j: m, f: n * m}
    for value, extent in [
        (j, m),
        (i * m + j, n * m),
        (f // m, n),
        (f % m, m),
        (m - 1 - j, m),
        (j // 4, ceildiv(m, 4)),
        (index(0), 1),
    ]:
        assert FACTS.equal(extent_of(value, ranges, FACTS), extent)
    for value in (j * 2, j + 1, i * (m + 1) + j, x):
        assert extent_of(value, ranges, FACTS) is None


def test_a_size_that_is_zero_or_one():
    facts = FACTS.assuming(N <= 1)
    for outer, inner in ((N * 8, M), (N, N)):
        ranges = {i: outer, j: inner}
        extent = extent_of(i * inner + j, ranges, facts)
        assert FACTS.equal(extent, outer * inner)
        assert covers([i * inner + j], ranges, [extent], facts)
        assert complete([i * inner + j], ranges, facts) == []
    assert complete([k // 3], {k: N * 12}, facts) == [(k % 3, index(3))]
