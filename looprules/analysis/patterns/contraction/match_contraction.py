"""Recognises a block as a contraction: a sum of products, or of any other function of two operands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.numerics.float_terms import refutation, uncast, with_safe_loads
from looprules.analysis.patterns.contraction.match_quantized import match_quantized
from looprules.analysis.patterns.match_reduction import match_reduction
from looprules.tir.build import all_of, conjuncts, const, or_zero, product
from looprules.tir.functions import TF32
from looprules.tir.nodes import TRUE, Binary, Block, Call, Cast, Const, Expr, Load, Select, Var
from looprules.tir.visit import (
    always_computed,
    buffers_read,
    divisors,
    loads,
    operands,
    swap,
    variables,
)

# A mask on both operands must leave each element more outputs to serve than this, or tiles no longer pay.
_FEW_USES = 8


@dataclass(frozen=True, slots=True)
class Term:
    """`target += value` where `mask` holds, which no reduce iterator changes.

    `value` is a function of the operands `a` and `b`. All three can be computed wherever the block runs, even
    where the mask fails. `init` is what the sum starts from: the target itself if the block has no init.
    """

    target: Load
    init: Expr
    value: Expr
    a: Expr
    b: Expr
    mask: Expr = TRUE

    @property
    def masked(self) -> Expr:
        return or_zero(self.mask, self.value)

    @property
    def is_plain(self) -> bool:
        """Whether the value is `a * b`, but for casts."""
        value = uncast(self.value)
        factors = (
            {uncast(value.a), uncast(value.b)} if isinstance(value, Binary) and value.op == "*" else None
        )
        return factors == {uncast(self.a), uncast(self.b)}

    @property
    def vanishes(self) -> bool:
        """Whether operands that are both zero add nothing, whatever the iterators are."""
        return _vanishes(self.value, (self.a, self.b))


def match_product(block: Block, facts: Facts) -> tuple[Term, ...] | str:
    """The sums that `block` computes, or why it is no product."""
    reduction = match_reduction(block, facts)
    if reduction is None or set(reduction.reducer.kinds) != {"sum"}:
        return "it is no sum"
    matcher, terms = _Matcher(block, facts), []
    for target, init, value in zip(
        reduction.targets, reduction.init or reduction.targets, reduction.values, strict=True
    ):
        term = matcher.term(target, init, value)
        if isinstance(term, str):
            return term
        if {other.buffer for other in reduction.targets} & set(buffers_read(value)):
            return "its operands read its result"
        terms.append(term)
    return tuple(terms)


def operands_of(terms: tuple[Term, ...]) -> list[Expr]:
    """Each operand once, in the order of the text."""
    return list(dict.fromkeys(operand for term in terms for operand in (term.a, term.b)))


class _Matcher:
    """Finds the operands of a block's terms, and a place for each condition that leaves terms out."""

    def __init__(self, block: Block, facts: Facts) -> None:
        self.spatial = {it.var: it.extent for it in block.iters if it.kind == "spatial"}
        self.reduce = {it.var: it.extent for it in block.iters if it.kind == "reduce"}
        self.facts = facts.inside(block)
        # Those facts assume that the sum has terms, and a mask is also read where it has none.
        lengths = (it.extent for it in block.iters if it.kind == "reduce")
        self.has_terms = [n > 0 for n in lengths if not facts.prove(n > 0)]

    def term(self, target: Load, init: Expr, whole: Expr) -> Term | str:
        conditions, value = peel_zeros(whole)
        pair = self._operands(value)
        if isinstance(pair, str):  # A condition may hold an operand, as in a count of equal elements.
            conditions, value, pair = [], whole, self._operands(whole)
        if isinstance(pair, str):
            return pair
        vanishes = _vanishes(value, pair)
        mask = [
            c for c in conditions if not (self._is_summed(c) or (vanishes and self._saves_loads(c, *pair)))
        ]
        rest = all_of(c for c in conditions if c not in mask)
        # Zeros in one operand would not do: the other may be infinite.
        by_zeros = vanishes and self._leaves_reuse(rest, *pair)
        if self._may_trap(swap(value, {x: const(0, x.dtype) for x in pair})):
            return "its terms divide by an integer that may be zero"
        if mask or (rest != TRUE and not by_zeros) or not set(pair) <= set(always_computed(value)):
            if self._may_trap(whole):
                return "it divides by an integer that may be zero where a condition skips the division"
            value, rest, mask = self._safe(value), self._safe(rest), list(map(self._safe, mask))
            pair = self._safe(pair[0]), self._safe(pair[1])
        # An operand keeps the conditions on its own iterators: what they exclude may never have been written.
        own = {x: [c for c in (*mask, *conjuncts(rest)) if self._selects(c, x)] for x in pair}
        zeroed = {x: or_zero(all_of([rest, *own[x]] if by_zeros else own[x]), x) for x in pair}
        value = or_zero(TRUE if by_zeros else rest, swap(value, zeroed))
        whole_mask = all_of([*self.has_terms, *mask]) if mask else TRUE
        return Term(target, init, value, zeroed[pair[0]], zeroed[pair[1]], whole_mask)

    def _operands(self, value: Expr) -> tuple[Expr, Expr] | str:
        """A left and a right operand; failing that two tiles that are cached already, or any two factors."""
        summed = [load for load in dict.fromkeys(loads(value)) if self._is_summed(load)]
        everything = {var for load in summed for var in self._outputs(load)}
        largest = list(dict.fromkeys(map(as_stored, self._parts(value, everything))))
        most = 0
        # Scales that are factors of the term itself are read where they lie.
        for parts in (largest, summed, self._codes(value, largest)):
            sides = [x for x in parts if not all(self._outputs(x) <= self._outputs(other) for other in parts)]
            if len(sides) == 2 and all(self._outputs(x) - self._outputs(y) for x, y in (sides, sides[::-1])):
                return sides[0], sides[1]
            most = max(most, len(sides))
        if len(cached := [load for load in summed if load.buffer.scope != "global"]) == 2:
            return cached[0], cached[1]
        while isinstance(value, Cast):
            value = value.value
        if isinstance(value, Binary) and value.op == "*" and loads(value.a) and loads(value.b):
            return as_stored(value.a), as_stored(value.b)
        if most > 2:
            return f"its terms have {most} operands, and tiles are for two"
        return "what it sums is no product of two tensors"

    def _codes(self, value: Expr, parts: list[Expr]) -> list[Expr]:
        """Those of the `parts` of a quantised term that are no scales."""
        found = match_quantized(value, self.reduce, self.facts) if len(parts) > 2 else None
        return [x for x in parts if found and set(loads(x)) <= {*loads(found.a), *loads(found.b)}]

    def _parts(self, expr: Expr, everything: set[Var]) -> Iterator[Expr]:
        """The largest parts of `expr` that read along the sum, and do without one of `everything`."""
        if not any(map(self._is_summed, loads(expr))):
            return
        if isinstance(expr, Load) or not everything <= self._outputs(expr):
            yield expr
        else:
            for operand in operands(expr):
                yield from self._parts(operand, everything)

    def _outputs(self, expr: Expr) -> set[Var]:
        return self.spatial.keys() & variables(expr)

    def _is_summed(self, expr: Expr) -> bool:
        return not self.reduce.keys().isdisjoint(variables(expr))

    def _saves_loads(self, condition: Expr, a: Expr, b: Expr) -> bool:
        """Whether `a` and `b` are still to be fetched, and no element is needed where `condition` fails."""
        return _is_far(a, b) and self._outputs(condition).isdisjoint(self._outputs(a) ^ self._outputs(b))

    def _selects(self, condition: Expr, operand: Expr) -> bool:
        """Whether `condition` tells which elements of `operand` to fetch, without looking at them."""
        is_blind = set(buffers_read(condition)).isdisjoint(buffers_read(operand))
        return _is_far(operand) and is_blind and self._outputs(condition) <= self._outputs(operand)

    def _leaves_reuse(self, condition: Expr, a: Expr, b: Expr) -> bool:
        """Whether `a` and `b` would serve as many outputs as before, or still many, if they held `condition`."""
        own = [self._outputs(x) - self._outputs(y) for x, y in ((a, b), (b, a))]
        lost = self._outputs(condition)
        uses = (product(n for var, n in self.spatial.items() if var in side - lost) for side in own)
        return lost.isdisjoint(own[0] | own[1]) or not any(self.facts.prove(n <= _FEW_USES) for n in uses)

    def _may_trap(self, expr: Expr) -> bool:
        return not all(d.dtype.is_float or self._is_nonzero(d) for d in divisors(expr))

    def _is_nonzero(self, divisor: Expr) -> bool:
        """Tiles take the iterators past their ends, where nothing is known of a divisor that they change."""
        if isinstance(divisor, Const):
            return divisor.value != 0
        return not (self._outputs(divisor) or self._is_summed(divisor)) and self.facts.prove(divisor > 0)

    def _safe(self, expr: Expr) -> Expr:
        return with_safe_loads(expr, self.facts)


def _is_far(*exprs: Expr) -> bool:
    return any(buffer.scope == "global" for expr in exprs for buffer in buffers_read(expr))


def _vanishes(expr: Expr, zeros: tuple[Expr, ...]) -> bool:
    """Whether `expr` is zero when `zeros` are, and reads nothing else."""

    def is_zero(*parts: Expr) -> bool:
        return all(_vanishes(part, zeros) for part in parts)

    match expr:
        case _ if expr in zeros:
            return True
        case Const():
            return expr.value == 0
        case Binary("*", Const() as scale, other) | Binary("*" | "/", other, Const() as scale):
            return 0 < abs(scale.value) < float("inf") and is_zero(other)
        case Cast() | Binary("+" | "-" | "*" | "min" | "max" | "&" | "|" | "^") | Call("abs" | "tf32"):
            return is_zero(*operands(expr))
        case Select():
            return not loads(expr.condition) and is_zero(expr.then, expr.otherwise)
    return False


def as_stored(factor: Expr) -> Expr:
    """`factor` without the casts that widen it, which cost least when they come last, as a cut to tf32 does.

    One to a 16-bit float stays, since tensor cores multiply those.
    """
    if isinstance(factor, Call) and factor.op == TF32:
        return factor.args[0]
    while isinstance(factor, Cast) and factor.dtype.bits > factor.value.dtype.bits:
        if factor.dtype.is_float != factor.value.dtype.is_float or factor.dtype.is_half:
            break
        factor = factor.value
    return factor


def peel_zeros(value: Expr) -> tuple[list[Expr], Expr]:
    """Conditions and an expression such that `value` is that expression where all hold, and else zero."""
    zero = const(0, value.dtype)
    if not isinstance(value, Select) or zero not in (value.then, value.otherwise):
        return [], value
    kept = value.otherwise == zero
    conditions, inner = peel_zeros(value.then if kept else value.otherwise)
    return (conjuncts(value.condition) if kept else refutation(value.condition)) + conditions, inner
