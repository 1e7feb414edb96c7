"""rfactor_chain: split-K for reductions that read one another's results, as in Flash-Decoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.numerics.float_terms import masked
from looprules.analysis.numerics.repair import working_dtype
from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.chain.cut import Cut
from looprules.primitives.chain.new_nests import iterator, new_nest
from looprules.primitives.chain.roll_match import Roll, Rolled, match_roll
from looprules.primitives.chain.shared_axis import first_loop, members_of
from looprules.primitives.chain.stand_ins import exponent_stand_in
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.tir.build import all_of, binary, cast, ceildiv, const, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import FALSE, BlockIter, Body, Expr, Load, PrimFunc, Stmt, Var


def rfactor_chain(
    func: PrimFunc, loops: Sequence[Var], parts: int, factor_axis: int = 0, multiple: int = 1
) -> tuple[PrimFunc, list[str]]:
    """Cuts the loops, which are as for `roll`, into `parts` that each get results of their own.

    The part becomes each block's spatial iterator number `factor_axis`. Its length is a `multiple`. Returns the
    new blocks that combine the parts, with the repair that `roll` would use. Legal when `roll` is, the blocks
    are top-level stages, and those that follow another have a softmax's weights.
    """
    with refusing("factor", first_loop(func, loops)):
        require_positive(parts=parts, multiple=multiple)
        members = members_of(func, loops)
        for member in members:
            if member.outer or factor_axis not in range(member.own.index(member.axis) + 1):
                name = member.block.name
                raise Obstacle(
                    f"Block `{name}` is tiled already, or has no place {factor_axis!r} for the part."
                )
        found, extent = match_roll(members), members[0].axis.extent
        length = function_facts(func).simplify_index(ceildiv(extent, parts * multiple) * multiple)
        cut = Cut(members, found.private, iterator("vpart", parts), iterator("vj", length), factor_axis)
        split = _Split(cut, found)
        return cut.finish((*split.partial, *split.combining.values())), list(split.combining)


class _Split:
    def __init__(self, cut: Cut, found: Roll) -> None:
        self.cut = cut
        self.partial: list[Stmt] = []
        self.combining: dict[str, Stmt] = {}
        for member in found.producers:
            self._each_part(member.block.name, *cut.padded(member))
        results: dict[Rolled, list[Load]] = {}
        for each in found.reductions:
            reduction = each.reduction
            results[each] = [self._temporary(each.spatial, x, "part", x.dtype) for x in reduction.targets]
            if each.leader:
                values = [self._follow(each, results[each][0], results[each.leader][0])]
            else:
                operands = [each.as_leader.only_where(cut.inside)] if found.followers(each) else None
                body = accumulate(reduction.reducer, results[each], operands or reduction.values)
                init = assign_together(results[each], reduction.reducer.identity)
                self._each_part(
                    each.name, (*each.spatial, cut.summed), body if operands else cut.unpadded(body), init
                )
                values = [*results[each]]
            name, own = cut.name(f"{each.name}_combine"), (*each.spatial, replace(cut.piece, kind="reduce"))
            body = accumulate(reduction.reducer, reduction.targets, values)
            self.combining[name] = new_nest(name, (), own, body, each.member.block.init)

    def _follow(self, each: Rolled, total: Load, top: Load) -> Expr:
        """Sums each part's terms below its own maximum. Returns that sum, repaired for the maximum of all."""
        follower, repair, term, target = each.follower, each.repair, each.term, each.target
        assert follower is not None and repair is not None and term is not None and each.leader is not None
        if follower.use != "exponent" or len(repair.basis) > 1:
            raise Obstacle(f"The terms of block `{each.name}` have no softmax's weights.")
        leader, dtype, reducer = each.leader.as_leader, working_dtype(target.dtype), each.reduction.reducer
        # A part's maximum starts from -inf, whatever the whole does.
        own = exponent_stand_in(replace(leader, target=top), replace(follower, shift=top), top)
        weight = masked(term.own, follower.at(leader.only_where(self.cut.inside), own.current), 0)
        value = cast(target.dtype, masked([self.cut.inside, *term.guards], term.of(weight), 0))
        body, init = accumulate(reducer, [total], [value]), assign_together([total], reducer.identity)
        self._each_part(each.name, (*each.spatial, self.cut.summed), body, init)

        whole = exponent_stand_in(leader, follower, top)
        ((factor,),) = repair.at(cast(dtype, top), cast(dtype, whole.current))
        repaired = binary("*", total, cast(target.dtype, factor))
        if whole.undefined == FALSE:
            return repaired
        is_nan = all_of([whole.undefined, self._any_term(each, follower.guards)])
        return select(is_nan, const(math.nan, target.dtype), repaired)

    def _any_term(self, each: Rolled, guards: Sequence[Expr]) -> Expr:
        """Whether the row has a term: in closed form, or else by a reduction that tells it of each part."""
        if (found := self.cut.has_terms(each)) is not None:
            return found
        flag = self._temporary(each.guarded_iterators, each.target, "any", DType.BOOL)
        body = assign_together([flag], [binary("or", flag, all_of([self.cut.inside, *guards]))])
        own = (*each.guarded_iterators, self.cut.summed)
        self._each_part(self.cut.name(f"{each.name}_any"), own, body, assign_together([flag], [FALSE]))
        return flag

    def _with_part(self, iters: Sequence[BlockIter]) -> list[BlockIter]:
        return [*iters[: self.cut.at], self.cut.piece, *iters[self.cut.at :]]

    def _temporary(self, iters: Sequence[BlockIter], like: Load, suffix: str, dtype: DType) -> Load:
        return self.cut.temporary(like, suffix, self._with_part(iters), dtype, "global")

    def _each_part(self, name: str, own: Sequence[BlockIter], body: Body, init: Body) -> None:
        self.partial.append(self.cut.nest(name, (), self._with_part(own), body, init))
