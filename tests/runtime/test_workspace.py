"""Temporaries share memory just when no launch needs both."""

import random
from itertools import combinations, pairwise

from support.builders import function, nest
from support.check_kernel import check_kernel

import looprules as lr
from looprules.runtime.sized_program import size_program
from looprules.runtime.workspace import ALIGNMENT, Lifetime, place


def layers(count):
    """Each layer reads the one before across its rows, and so is a launch of its own."""
    names = ["X", *(f"H{i}" for i in range(count)), "Y"]
    temps = " ".join(f"{name}[64,64]" for name in names[1:-1])
    sums = (
        nest(f"to_{new}", "i:64 j:64 k:3:R", f"{new}[i, j] += {old}[(j + k) % 64, i]", f"{new}[i, j] = 0.0")
        for old, new in pairwise(names)
    )
    return function("X[64,64] Y[64,64]", temps, *sums)


def test_a_chain_needs_two_temporaries_at_a_time():
    sized = size_program(lr.emit_cuda(layers(5), "sm_90"), {})
    assert len(sized.workspace) == 5
    assert sized.workspace_bytes == 2 * 64 * 64 * 4


def test_a_chain_is_right(backend):
    check_kernel(layers(3), lr.build(layers(3), backend=backend))


def test_temporaries_that_are_live_together_never_overlap():
    draw = random.Random(0).randrange
    for _ in range(200):
        lives = [Lifetime(draw(2000), first := draw(8), first + draw(4)) for _ in range(draw(12))]
        offsets, total = place(lives)
        placed = list(zip(offsets, lives, strict=True))
        assert all(at % ALIGNMENT == 0 and at + life.nbytes <= total for at, life in placed)
        for (at, ours), (other, theirs) in combinations(placed, 2):
            together = {*range(ours.first, ours.last + 1)} & {*range(theirs.first, theirs.last + 1)}
            assert not (together and max(at, other) < min(at + ours.nbytes, other + theirs.nbytes))


def test_small_temporaries_take_the_place_of_a_large_one():
    assert place([Lifetime(3072, 0, 1), *[Lifetime(1024, 2, 3)] * 3])[1] == 3072
