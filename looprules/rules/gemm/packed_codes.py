"""Recognises an operand that is decoded from a matrix of codes, such as quantised weights."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.patterns.stage import Stage
from looprules.tir.build import as_int
from looprules.tir.nodes import Expr, Load, Var
from looprules.tir.visit import loads, variables

# How many codes an element may hold along one dimension.
_PACKINGS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Codes:
    """`load` reads elements that each hold `per_word` codes: so many down the operand's side, and along the sum."""

    load: Load
    per_word: tuple[int, int]
    along_sum: bool

    @property
    def bits(self) -> int:
        return self.load.dtype.bits // (self.per_word[0] * self.per_word[1])

    @property
    def least_depth(self) -> int:
        """The terms of the shortest step whose codes make a swizzled tile: 32 bytes by 8 rows."""
        return self.per_word[1] * (32 // self.load.dtype.bytes if self.along_sum else 8)

    @property
    def least_side(self) -> int:
        return self.per_word[0] * (8 if self.along_sum else 32 // self.load.dtype.bytes)


def codes_of(operand: Expr, stage: Stage, side: Var, depth: Var) -> Codes | None:
    """The largest matrix that `operand` reads, if that is narrower than it, and read at one place."""
    found = []
    for load in dict.fromkeys(loads(operand)):
        if (
            len(load.indices) < 2
            or 1 in map(as_int, load.buffer.shape[-2:])  # TMA's box needs both dimensions
            or not all(map(is_index, load.indices))
            or _moves(load.indices[:-2], (side, depth))
        ):
            continue
        along_sum = depth in variables(load.indices[-1])
        across, along = load.indices[-2:] if along_sum else load.indices[:-3:-1]
        per_word = _packing(across, side, stage), _packing(along, depth, stage)
        if all(per_word):
            found.append(Codes(load, per_word, along_sum))
    codes = max(found, key=lambda each: each.bits, default=None)
    if codes is None or not 0 < codes.bits < operand.dtype.bits:
        return None
    return codes if {x for x in loads(operand) if x.buffer is codes.load.buffer} == {codes.load} else None


def _moves(indices: tuple[Expr, ...], iterators: Collection[Var]) -> bool:
    return any(var in iterators for subscript in indices for var in variables(subscript))


def _packing(subscript: Expr, var: Var, stage: Stage) -> int:
    return next((count for count in _PACKINGS if stage.facts.equal(subscript, var // count)), 0)
