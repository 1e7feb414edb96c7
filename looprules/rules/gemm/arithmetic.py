"""How tensor cores would make a product's sums: from which types, and in parts of how many terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from looprules.analysis.patterns.contraction.match_contraction import Term
from looprules.analysis.patterns.contraction.match_quantized import EXACT_TERMS, MIN_GROUP, split_scale
from looprules.analysis.patterns.contraction.operand_types import OperandTypes, exact_factors
from looprules.analysis.patterns.stage import Stage
from looprules.rules.engine.loop_helpers import Tiling
from looprules.rules.engine.rule import Context
from looprules.tir.build import product, widened
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Cast, Expr, Var
from looprules.tir.visit import substitute, variables

# Tensor cores keep about 14 bits of a sum of 8-bit floats, so one joins a float32 after this many terms.
FLOAT8_PART = 128
# The lengths of the runs of terms that are worth knowing about, of which no step has more than the first.
_RUNS = tuple(MIN_GROUP << n for n in reversed(range(6)))


@dataclass(frozen=True)
class Arithmetic:
    types: OperandTypes
    group: int = 0  # neighbouring terms that are sure to share their scale; 0 if they have none
    whole: int = 0  # with scales, a multiple of `group` that divides the sum's length
    may_overflow: bool = False  # an int32 might not hold the whole of a float sum of integers

    def is_allowed(self, context: Context) -> bool:
        if self.group and context.fast_math is False:
            return False
        return multiplies_float8(context) if self.types.a.is_float8 else context.target.has_async_copy

    def part(self, context: Context) -> int:
        """The most terms that tensor cores may add up by themselves, or 0 for all."""
        is_coarse = self.types.a.is_float8 and not context.fast_math
        return math.gcd(self.group, FLOAT8_PART * is_coarse, EXACT_TERMS * self.may_overflow)


def multiplies_float8(context: Context) -> bool:
    """Where it may not, 8-bit floats are widened to float16."""
    first_sm = OperandTypes(DType.FLOAT8_E4M3FN, DType.FLOAT8_E4M3FN).first_sm
    return context.target.sm >= first_sm and context.fast_math is not False


def arithmetic_of(stage: Stage, terms: Sequence[Term], depth: Sequence[Var]) -> Arithmetic | None:
    """None unless each term is an exact product of its operands, or may become one by contraction."""
    types, scales = OperandTypes(terms[0].a.dtype, terms[0].b.dtype), []
    for term in terms:
        core, scale = split_scale(
            widened(term.value, DType.FLOAT32) if term.value.dtype.is_half else term.value
        )
        if exact_factors(core) != (term.a, term.b) or OperandTypes(term.a.dtype, term.b.dtype) != types:
            return None
        scales += [] if scale is None else [scale]
    length = product(stage.ranges[var] for var in depth)
    if scales:
        group = scale_group(stage, depth, scales)
        whole = next((run for run in _RUNS if stage.outside.divides(run, length)), 0)
        is_quantized = any(term.a.dtype.bits == 8 or _is_code(term.a) or _is_code(term.b) for term in terms)
        return Arithmetic(types, group, whole) if group >= types.depth and is_quantized else None
    in_floats = types.sums.is_integer and terms[0].value.dtype.is_float
    # A last step may reach past the end of the sum.
    return Arithmetic(
        types, may_overflow=in_floats and not stage.outside.prove(length <= EXACT_TERMS - _RUNS[0])
    )


def scale_group(stage: Stage, depth: Sequence[Var], scales: Sequence[Expr]) -> int:
    """The longest runs that the sum is made of, and within which `scales` stay the same. 0 if there are none."""
    ranges = {var: stage.ranges[var] for var in depth}
    for run in _RUNS:
        if stage.outside.divides(run, product(ranges.values())):
            runs = Tiling.of(ranges, run, stage.outside)
            facts = stage.facts.inside(runs.tile).inside(runs.within)
            if not any(
                runs.within.var in variables(facts.simplify(substitute(x, runs.values))) for x in scales
            ):
                return run
    return 0


def _is_code(operand: Expr) -> bool:
    """Whether a 16-bit operand stands for a narrower one."""
    return isinstance(operand, Cast) and (operand.value.dtype.is_integer or operand.value.dtype.is_float8)
