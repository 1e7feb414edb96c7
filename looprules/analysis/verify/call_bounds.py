"""The bounds check of a built kernel: proved once for a class of sizes, or else decided for each call's."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from looprules.analysis.arith.isl_bridge import NoPoint, Point
from looprules.analysis.verify.bounds import hazards
from looprules.analysis.verify.model.counterexamples import Instances, search, valid_sizes
from looprules.analysis.verify.model.events import Events
from looprules.analysis.verify.model.witnesses import with_sizes
from looprules.errors import VerifyError
from looprules.tir.nodes import PrimFunc, Var

# The sizes whose verdicts are kept. A model calls a kernel with far fewer.
MAX_REMEMBERED = 4096


class SizeCheck:
    """Refuses the sizes at which `func` is sure to index out of bounds or to divide by zero."""

    def __init__(self, func: PrimFunc) -> None:
        self._func = func
        valid = valid_sizes(func)
        certain = (h for found in hazards(Events(func)).values() for h in found if h.doubt is None)
        self._hazards = [
            h for h in certain if not isinstance(search(valid, h.runs, try_sizes=False), NoPoint)
        ]
        self._witness = lru_cache(MAX_REMEMBERED)(self._find_witness)

    @property
    def is_needed(self) -> bool:
        """False if `check` passes whatever the sizes."""
        return bool(self._hazards)

    def check(self, values: Mapping[Var, int | float]) -> None:
        """`values` are those of one call's sizes and scalar parameters."""
        if self._hazards:
            witness = self._witness(tuple((var, int(n)) for var, n in values.items() if var.dtype.is_index))
            if witness is not None:
                raise VerifyError(f"`{self._func.name}` cannot run on these arguments. {witness}")

    def _find_witness(self, given: tuple[tuple[Var, int], ...]) -> str | None:
        values = dict(given)
        for hazard in self._hazards:
            runs = hazard.runs.given(values)
            if not runs.parameters and isinstance(answer := search(Instances(), runs), Point):
                return with_sizes(self._func, Point({**values, **answer.values}), hazard.explain)
        return None
