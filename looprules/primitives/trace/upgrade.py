"""Replays the steps that the first release took although they change values. Each gets a warning."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress

from looprules.analysis.approximation.sensitivity import Allowance, harmless_approximations
from looprules.errors import ScheduleError
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.support.sites import find_loop
from looprules.primitives.trace.arguments import Replayable
from looprules.tir.nodes import PrimFunc
from looprules.tir.signature import outputs
from looprules.tir.visit import blocks


def relax_for(take: Callable[[Replayable], object], args: Iterable[object], sch: Replayable) -> str | None:
    """Relaxes blocks that `args` name or hold, if the refused step `take` then becomes legal, and says so."""
    names: list[str] = []
    for arg in args:
        if isinstance(arg, LoopRef):
            names += [block.name for block in blocks(find_loop(sch.func, arg.var).stmt)]
        elif isinstance(arg, BlockRef | str):
            names.append(arg.name if isinstance(arg, BlockRef) else arg)
    relaxable = []
    for name in dict.fromkeys(names):
        with suppress(ScheduleError):
            sch.copy().relax(name)
            relaxable.append(name)
    for chosen in (*([name] for name in relaxable), relaxable):
        trial = sch.copy()
        with suppress(ScheduleError):
            for name in chosen:
                trial.relax(name)
            take(trial)
            for name in chosen:
                sch.relax(name)
            listed = " and ".join(f"`{name}`" for name in chosen)
            return (
                f"is no longer legal, and was taken after dropping the NaN tests or the roundings of {listed}"
            )
    return None


class Harm:
    """Judges a trace's approximations, with one analysis for each run of them."""

    def __init__(self) -> None:
        self._latest: PrimFunc | None = None
        self._harmless: dict[str, Allowance] = {}

    def of_approximating(self, block: BlockRef | str, before: PrimFunc, after: PrimFunc) -> str | None:
        """Where all outputs have 16 bits, the first release approximated blocks that now stay exact."""
        if after is before or not all(buffer.dtype.is_half for buffer in outputs(before)):
            return None
        if before is not self._latest:
            self._harmless = harmless_approximations(before)
        self._latest = after
        if self._harmless.get(block.name if isinstance(block, BlockRef) else block) == Allowance():
            return None
        return "can change results by more than their rounding"
