"""How a scatter keeps its sequential meaning on many threads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from looprules.errors import Error
from looprules.primitives.indexed.sort import MAX_DIGIT_BITS
from looprules.rules.engine.rule import short_repr

Method: TypeAlias = Literal["atomic", "shared", "table", "pairwise", "sort"]


@dataclass(frozen=True, repr=False)
class ScatterPlan:
    """The way to deal with items that meet.

    Attributes:
        method: "atomic" for exact atomics, or "shared" for those on each block's own copy of the target.
            "table" or "pairwise" to find the last store of each key. "sort" for any update, in order.
        blocks: how many thread blocks keep a copy, for "shared".
        digit_bits: the widest digit of a radix sort; 0 ranks each item among all others instead.
        sparse: whether, after a sort, threads go only to the keys that occur.
    """

    method: Method
    blocks: int = 0
    digit_bits: int = 0
    sparse: bool = False

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise Error(f"ScatterPlan: method must be one of {get_args(Method)}, got {self.method!r}")
        if type(self.blocks) is not int or self.blocks < (self.method == "shared"):
            raise Error(f"ScatterPlan: blocks must be a positive integer, got {self.blocks!r}")
        if type(self.digit_bits) is not int or not 0 <= self.digit_bits <= MAX_DIGIT_BITS:
            raise Error(
                f"ScatterPlan: digit_bits must be from 0 to {MAX_DIGIT_BITS}, got {self.digit_bits!r}"
            )

    def __repr__(self) -> str:
        return short_repr(self)
