"""Lays a program's temporaries out in one allocation, where those that are never live together share memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from looprules.cuda_emit.program import Program, TensorMapArg

# Each temporary starts where an allocation of its own would.
ALIGNMENT = 256


@dataclass(frozen=True, slots=True)
class Lifetime:
    """`nbytes` that are in use from the launch numbered `first` to the one numbered `last`."""

    nbytes: int
    first: int
    last: int

    def meets(self, other: Lifetime) -> bool:
        return self.first <= other.last and other.first <= self.last


def lifetimes(program: Program, nbytes: Sequence[int]) -> list[Lifetime]:
    """Those of the program's temporaries, which have these sizes."""
    uses: dict[object, list[int]] = {}
    for number, launch in enumerate(program.launches):
        for arg in launch.args:
            uses.setdefault(arg.buffer if isinstance(arg, TensorMapArg) else arg, []).append(number)
    spans = (uses.get(buffer, [0]) for buffer in program.workspace)
    return [Lifetime(size, span[0], span[-1]) for size, span in zip(nbytes, spans, strict=True)]


def place(lifetimes: Sequence[Lifetime]) -> tuple[tuple[int, ...], int]:
    """An offset for each temporary, and the bytes in all. The largest goes first, into the lowest gap that fits."""
    offsets: dict[int, int] = {}
    for number in sorted(range(len(lifetimes)), key=lambda number: -lifetimes[number].nbytes):
        ours, offset = lifetimes[number], 0
        taken = (
            (at, lifetimes[other].nbytes) for other, at in offsets.items() if lifetimes[other].meets(ours)
        )
        for start, nbytes in sorted(taken):
            if offset + ours.nbytes <= start:
                break
            offset = max(offset, start + nbytes + -nbytes % ALIGNMENT)
        offsets[number] = offset
    total = max((at + lifetimes[number].nbytes for number, at in offsets.items()), default=0)
    return tuple(offsets[number] for number in range(len(lifetimes))), total
