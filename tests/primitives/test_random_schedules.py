"""Random primitives on random programs: each either refuses or keeps the values.

Set LOOPRULES_EXAMPLES for a longer run.
"""

import os
from dataclasses import replace

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.builders import assert_same_values, check, function, nest

from looprules.errors import ScheduleError
from looprules.primitives.schedule import Schedule
from looprules.primitives.support.sites import find_loop
from looprules.tir.nodes import Loop
from looprules.tir.visit import loads, statements, substitute_body

CASES = ({"n": 5, "m": 6}, {"n": 2, "m": 0})
SCOPES = ["global", "shared", "local"]


def random_function(random):
    """A chain of blocks over matrices and vectors, each reading only what has been written."""
    n, m = random.choice([("n", "m"), ("n", "n"), ("n", "6"), ("4", "4"), ("5", "6"), ("1", "m")])
    matrices, vectors, nests = ["X", "Y"], ["V"], []
    places = ["i, j"] * 6 + [
        f"i, {m} - 1 - j",
        "i, j // 2",
        f"i, (j + 1) % {m}",
        "i, 0",
        "0, j",
        "i, Ids[i] % " + m,
    ]
    places += ["j, i"] * (n == m)

    def term(has_columns=True):
        if has_columns and random.random() < 0.7:
            name = random.choice(matrices[-3:])
            if random.random() < 0.1:
                return f"T.Select(j > 0, {name}[i, j - 1], 1.0)"
            return f"{name}[{random.choice(places)}]"
        return f"{random.choice(vectors[-2:])}[{random.choice(['i'] * 5 + [f'{n} - 1 - i', 'i // 2'])}]"

    count = random.randint(2, 4)
    for number in range(count):
        kind, is_kept = random.choice("mmmrrv"), number == count - 1 or random.random() < 0.25
        value = f"{term(kind != 'v')} * 0.5 + {term(kind != 'v')}"
        if kind == "m":
            target = random.choice(matrices if number < count - 1 else "XY") if is_kept else f"M{number}"
            place = random.choice(["i, j"] * 4 + [f"i, {m} - 1 - j"])
            nests.append(nest(f"b{number}", f"i:{n} j:{m}", f"{target}[{place}] = {value}"))
            matrices.append(target)
            continue
        target = "V" if is_kept else f"R{number}"
        if kind == "v":
            nests.append(nest(f"b{number}", f"i:{n}", f"{target}[i] = {value}"))
        else:
            form = random.choice(["{} + ({})", "{} + ({})", "T.max({}, {})", "{} * 0.5 + ({})"])
            init = None if is_kept and random.random() < 0.5 else f"{target}[i] = 1.0"
            update = f"{target}[i] = " + form.format(f"{target}[i]", value)
            nests.append(nest(f"b{number}", f"i:{n} j:{m}:R", update, init))
        vectors.append(target)
    temps = [f"{name}[{n},{m}]" for name in dict.fromkeys(matrices) if name[0] == "M"]
    temps += [f"{name}[{n}]" for name in vectors if name[0] == "R"]
    return function(f"X[{n},{m}] Y[{n},{m}] V[{n}] Ids[{n}]:int32", " ".join(temps), *nests)


def random_layout(random, block):
    order, factor = random.sample(range(len(block.iters)), len(block.iters)), random.choice([2, 3])
    form = random.choice(["permute", "fuse", "split", "reverse", "unit"])

    def index_map(*iters):
        values, extents = [iters[n] for n in order], [block.iters[n].extent for n in order]
        if form == "fuse" and len(values) > 1:
            return [values[0] * extents[1] + values[1], *values[2:]]
        if form == "split" and values:
            return [values[0] // factor, *values[1:], values[0] % factor]
        if form == "reverse" and values:
            return [extents[0] - 1 - values[0], *values[1:]]
        return [0, *values] if form == "unit" else values

    return index_map


def random_step(random, sch):
    """The name of a primitive, and arguments that it has a fair chance of accepting."""
    blocks = sch.get_blocks()
    block, other = random.choice(blocks), random.choice(blocks)
    loops, theirs = sch.get_loops(block), sch.get_loops(other)
    later = [each for each in blocks[blocks.index(block) + 1 :] if random.random() < 0.6]
    scope, read = random.choice(SCOPES), loads(sch.get(block))
    steps = [
        ("compute_inline", block),
        ("reverse_compute_inline", block),
        ("remove_dead", block),
        ("move_before", block, other),
        ("transform_block_layout", block, random_layout(random, sch.get(block))),
        ("cache_read", block, random.randint(0, 1), scope, later),
        ("cache_write", block, 0, scope, later),
        ("reindex_cache_write", block, 0, scope, later),
        ("set_scope", block, 0, scope),
        *([("reindex_cache_read", block, random.choice(read), scope, later)] if read else []),
    ]
    if theirs:
        place = (block, random.choice(theirs), random.random() < 0.5)
        steps += [("compute_at", *place), ("reverse_compute_at", *place)] * 4
    if loops:
        depth = random.randrange(len(loops))
        loop, factor = loops[depth], random.randint(1, 4)
        shift = random.choice([None, None, 1, loops[0].var % 3 if depth else None])
        steps += [
            ("split", loop, [None, factor], shift),
            ("split", loop, [factor, None]),
            ("fuse", *loops[depth : depth + 2]),
            ("reorder", *random.sample(loops[depth:], len(loops) - depth)),
            ("reorder", *random.sample(loops, len(loops))),
            ("parallel", loop),
            *[("merge", loop, sibling) for sibling in theirs[depth : depth + 1]] * 4,
        ]
    return random.choice(steps)


def backwards(func, var):
    """`func` with one loop run from its last iteration to its first."""
    site = find_loop(func, var)
    loop = site.stmt
    return site.replace(replace(loop, body=substitute_body(loop.body, {var: loop.extent - 1 - var})))


def run_random_schedule(random):
    func = random_function(random)
    sch = Schedule(func)
    for _ in range(16):
        if not sch.get_blocks() or sum(isinstance(stmt, Loop) for stmt in statements(sch.func.body)) > 16:
            break
        method, *args = random_step(random, sch)
        trial = sch.copy() if method == "parallel" else sch
        before = sch.func
        try:
            getattr(trial, method)(*args)
        except ScheduleError:
            continue
        if trial.func is before:
            continue
        after = backwards(trial.func, args[0].var) if method == "parallel" else trial.func
        try:
            assert_same_values(func, after, *CASES)
        except Exception as error:
            error.add_note(f"{func.script()}\n{trial.trace}\n{after.script()}")
            raise
    check(sch, func, *CASES)


@settings(
    max_examples=int(os.environ.get("LOOPRULES_EXAMPLES", "10")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(st.randoms(use_true_random=True))
def test_a_primitive_refuses_or_keeps_the_values(random):
    run_random_schedule(random)
