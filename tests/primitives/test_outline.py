"""The index of a long function's nests gives what a search of them all would."""

import random

import looprules as lr
from looprules.analysis.memory.read_write_sets import footprint
from looprules.primitives.support.def_use import readers
from looprules.primitives.support.outline import FEW_NESTS, candidates
from looprules.primitives.support.sites import find_block
from looprules.tir.visit import blocks

NEST = """    for i in range(8):
        with T.block("b{0}"):
            vi = T.axis.remap("S", [i])
            W{0}[vi] = X[vi] + {0}.0
"""


def test_the_index_follows_schedules_that_take_turns():
    count, rng = FEW_NESTS + 8, random.Random(0)
    params = "".join(f", W{n}: T.Buffer((8,))" for n in range(count))
    first = lr.Schedule(
        f"@T.prim_func\ndef f(X: T.Buffer((8,)){params}):\n" + "".join(map(NEST.format, range(count)))
    )
    schedules = [first, first.copy()]
    for _ in range(40):
        sch = rng.choice(schedules)
        name, other = (f"b{n}" for n in rng.sample(range(count), 2))
        match rng.randrange(3):
            case 0:
                sch.cache_write(name, 0, "global")
            case 1:
                sch.split(sch.get_loops(name)[-1], [None, 2])
            case _ if lr.checks.why_not_move_before(sch, name, other) is None:
                sch.move_before(name, other)
        func = sch.func
        assert [block.name for block in sch.get_blocks()] == [block.name for block in blocks(func.body)]
        for position, nest in enumerate(func.body):
            (block,) = blocks(nest)
            assert find_block(func, block.name).stmt is block
            assert list(candidates(func.body, block.name)) == [position]
        for buffer in (*func.params, *func.temps):
            expected = [
                position for position, nest in enumerate(func.body) if buffer in footprint(nest).reads
            ]
            assert [site.route[0][1] for site in readers(func, buffer)] == expected
