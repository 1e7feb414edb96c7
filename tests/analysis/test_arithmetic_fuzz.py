"""Every answer about index arithmetic, checked against Python's integers at every point of a small domain.

Set LOOPRULES_FUZZ to a number of seeds for a longer run.
"""

import itertools
import os
import random

import pytest

from looprules.analysis.arith.facts import Facts
from looprules.analysis.index_maps.iter_map import complete, covers, extent_of, invert
from looprules.tir.build import INTEGER_OPS, all_of, binary, ceildiv, eq, index, negate, product
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Binary, Buffer, Call, Const, PrimFunc, Select, Var
from looprules.tir.visit import substitute, variables

SEEDS = range(int(os.environ.get("LOOPRULES_FUZZ", "3")))
n, m, p, i, j, k = (Var(name) for name in "nmpijk")
SIZES = Facts.of(PrimFunc("f", (Buffer("A", (n, m), DType.FLOAT32), p), ()))


def value_of(expr, point):
    match expr:
        case Var():
            return point[expr]
        case Const():
            return expr.value
        case Binary(op="and"):
            return value_of(expr.a, point) and value_of(expr.b, point)
        case Binary(op="or"):
            return value_of(expr.a, point) or value_of(expr.b, point)
        case Binary():
            return INTEGER_OPS[expr.op](value_of(expr.a, point), value_of(expr.b, point))
        case Select():
            return value_of(expr.then if value_of(expr.condition, point) else expr.otherwise, point)
        case Call(op="not"):
            return not value_of(expr.args[0], point)
    raise TypeError(expr)


def defined(expr, points):
    """Each point at which `expr` does not divide by zero, with its value there."""
    for point in points:
        try:
            value = value_of(expr, point)
        except ZeroDivisionError:
            continue
        yield point, value


def iterations(points, ranges):
    for var, extent in ranges.items():
        points = [{**point, var: x} for point, count in defined(extent, points) for x in range(count)]
    return points


def random_extent(rng):
    return rng.choice([n, m, n * m, m * 2, m + 1, ceildiv(m, 4), *map(index, (1, 2, 3, 4, 4, 8))])


def random_index(rng, names, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(names) if rng.random() < 0.8 else index(rng.randint(-4, 9))
    a, b = (random_index(rng, names, rng.randrange(depth) if second else depth - 1) for second in (0, 1))
    unit = rng.choice([random_extent(rng)] * 6 + [b, index(-2)])
    match rng.randrange(13):
        case 0 | 1:
            return binary("+", a * unit, b)
        case 2 | 3:
            return binary("//", a, unit)
        case 4 | 5:
            return binary("%", a, unit)
        case 6:
            return binary("//", a, unit) * rng.choice([unit, unit, b]) + binary("%", a, unit)
        case 7:
            return a - binary("%", rng.choice([a, b]), unit)
        case 8:
            return Select(random_condition(rng, names, depth - 1), a, b)
    return binary(rng.choice(["+", "-", "-", "*", "min", "max"]), a, b)


def random_condition(rng, names, depth):
    if depth and rng.random() < 0.2:
        a, b = (random_condition(rng, names, depth - 1) for _ in range(2))
        return rng.choice([Binary("and", a, b), Binary("or", a, b), negate(a)])
    bound = rng.choice([random_extent(rng), index(0), random_index(rng, names, 1)])
    op = rng.choice(["<", "<", "<=", ">", ">=", "==", "!="])
    return binary(op, random_index(rng, names, depth), bound)


def assume(rng, facts, points, condition):
    """Seldom takes a condition that leaves no points, since nothing can be checked then."""
    left = [point for point, holds in defined(condition, points) if holds]
    return (facts.assuming(condition), left) if left or rng.random() < 0.1 else (facts, points)


def random_domain(rng):
    """Facts, points at which they hold, and the expressions to build others from."""
    facts, names = SIZES, [n, m, p]
    grid = itertools.product((0, 1, 2, 3), (0, 1, 2, 3, 4, 5, 8, 12), (-5, -1, 0, 2))
    points = [dict(zip(names, values, strict=True)) for values in grid]
    for var in (i, j, k):
        if rng.random() < 0.6:
            usual = [eq(m % 4, 0), eq(n * m % 2, 0), m <= 8, m > 2, n * m <= 12]
            condition = rng.choice([rng.choice(usual), random_condition(rng, names, 2)])
            facts, points = assume(rng, facts, points, condition)
        extent = rng.choice([random_extent(rng)] * 5 + [random_index(rng, names, 1)])
        facts, points = facts.with_loop(var, extent), iterations(points, {var: extent})
        points = rng.sample(points, min(len(points), 80))
        names += [var, var]
    for _ in range(rng.randrange(3)):
        names += [random_index(rng, names, 2)] * 2
        condition = rng.choice([names[-1] < random_extent(rng), names[-1] >= 0, eq(names[-1] % 4, 0)])
        facts, points = assume(rng, facts, points, condition)
    return facts, points, names


@pytest.mark.parametrize("seed", SEEDS)
def test_answers_hold_at_every_point(seed):
    rng = random.Random(seed)
    for _ in range(12):
        facts, points, names = random_domain(rng)
        for _ in range(10):
            expr = random_index(rng, names, 3)
            simple, (low, high) = facts.simplify(expr), facts.bounds(expr)
            divisors = [d for d in (2, 4) if facts.divides(d, expr)]
            values = list(defined(expr, points))
            for point, value in values:
                assert value_of(simple, point) == value, (str(expr), str(simple))
                assert (low is None or low <= value) and (high is None or value <= high), str(expr)
                assert all(value % d == 0 for d in divisors), str(expr)
            if values:
                # The false statements nearest to the truth.
                assert not facts.prove(expr > min(value for _, value in values)), str(expr)
                assert not facts.prove(expr < max(value for _, value in values)), str(expr)
            condition = random_condition(rng, names, 2)
            simple, proved = facts.simplify(condition), facts.prove(condition)
            for point, holds in defined(condition, points):
                assert value_of(simple, point) == holds, (str(condition), str(simple))
                assert holds or not proved, str(condition)


def random_schedule(rng, facts):
    """The indices, loops, box and predicate left by some splits, fuses and reorders: always a cover."""
    box = [rng.choice([n, m, m, index(6), index(4), index(5)]) for _ in range(rng.randint(1, 3))]
    loops = [(Var(f"x{at}"), extent) for at, extent in enumerate(box)]
    indices, guards = [var for var, _ in loops], []
    for step in range(rng.randint(1, 4)):
        rng.shuffle(loops)
        var, extent = loops.pop()
        outer, inner = Var(f"a{step}"), Var(f"b{step}")
        if loops and rng.random() < 0.5:
            other, other_extent = loops.pop()
            values = {var: outer // other_extent, other: outer % other_extent}
            loops.append((outer, facts.simplify(extent * other_extent)))
        else:
            factor = rng.choice([2, 3, 4])
            values = {var: outer * factor + inner}
            loops += [(outer, facts.simplify(ceildiv(extent, factor))), (inner, index(factor))]
            if not facts.divides(factor, extent):
                guards.append(var < extent)
        indices, guards = ([substitute(e, values) for e in exprs] for exprs in (indices, guards))
    return indices, dict(loops), box, all_of(guards)


def check_map(indices, ranges, box, predicate, facts, sizes):
    results = [Var(f"y{at}") for at in range(len(indices))]
    inverse = invert(indices, ranges, results, facts, predicate)
    covered = covers(indices, ranges, box, facts, predicate)
    digits, extent = complete(indices, ranges, facts), extent_of(indices[0], ranges, facts)
    for size in sizes:
        points = iterations([size], ranges)
        hit = []
        for point in (point for point in points if value_of(predicate, point)):
            hit.append(tuple(value_of(e, point) for e in indices))
            given = {**size, **dict(zip(results, hit[-1], strict=True))}
            assert all(value_of(value, given) == point[var] for var, value in inverse.items())
        if covered:
            assert sorted(hit) == list(itertools.product(*(range(value_of(e, size)) for e in box)))
        if extent is not None and points:
            assert {value_of(indices[0], point) for point in points} == set(range(value_of(extent, size)))
        if digits is not None and points:
            full = {tuple(value_of(e, point) for e in (*indices, *dict(digits))) for point in points}
            counts = [max(column) + 1 for column in zip(*full, strict=True)]
            assert len(full) == len(points) == product(counts).value
            assert counts[len(indices) :] == [value_of(count, size) for _, count in digits]


@pytest.mark.parametrize("seed", SEEDS)
def test_iter_maps_hold_at_every_point(seed):
    rng = random.Random(seed)
    for _ in range(12):
        step = rng.choice([1, 1, 4])
        facts = SIZES.assuming(eq(m % step, 0))
        sizes = [{n: a, m: b * step} for a, b in ((0, 1), (2, 0), (1, 1), (3, 2), (2, 5 // step))]
        indices, ranges, box, predicate = random_schedule(rng, facts)
        check_map(indices, ranges, box, predicate, facts, sizes)
        # A near miss.
        at, var = rng.randrange(len(indices)), rng.choice(list(ranges))
        old = indices[at]
        wrong = [old + var, old - var, old * 2 + var, old // 2, old % 3, old + 1, box[at] - 1 - old, var]
        indices[at] = rng.choice([*wrong, substitute(old, {variables(old)[0]: var})])
        check_map(indices, ranges, box, rng.choice([predicate, all_of([])]), facts, sizes)
