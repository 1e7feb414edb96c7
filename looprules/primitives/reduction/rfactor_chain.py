"""rfactor_chain: split-K for reductions that read one another's results, as in Flash-Decoding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.arith.projection import exists
from looprules.analysis.numerics.float_terms import masked, peel_mask
from looprules.analysis.numerics.repair import working_dtype
from looprules.analysis.patterns.assignments import assign_together
from looprules.analysis.patterns.reducer import Reducer, Slot
from looprules.primitives.reduction.roll_match import Rolled, match_roll
from looprules.primitives.reduction.stand_ins import exponent_stand_in
from looprules.primitives.support.cleanup import tidy_block
from looprules.primitives.support.names import unique_name
from looprules.primitives.support.reduction_nest import accumulate
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.shared_axis import (
    first_loop,
    gather,
    guard_loads,
    iterator,
    members_of,
    new_nest,
    require_positive,
    reshaped,
    stem_of,
    with_buffers,
)
from looprules.primitives.support.sites import handle_keys
from looprules.tir.build import all_of, binary, cast, ceildiv, const, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    FALSE,
    TRUE,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    If,
    Load,
    PrimFunc,
    Stmt,
    Var,
)
from looprules.tir.visit import map_accesses, map_exprs, substitute_body, variables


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
        split = _Split(func, loops, parts, factor_axis, multiple)
        func = gather(split.members, (*split.partial, *split.combining))
    return with_buffers(func, split.moved, split.temps), split.combiners


class _Split:
    def __init__(self, func: PrimFunc, loops: Sequence[Var], parts: int, at: int, multiple: int) -> None:
        self.func, self.at, self.members = func, at, members_of(func, loops)
        found = match_roll(self.members)
        for member in self.members:
            if member.outer or not (isinstance(at, int) and 0 <= at <= member.own.index(member.axis)):
                raise Obstacle(
                    f"Block `{member.block.name}` is tiled already, or has no place {at!r} for the part."
                )
        facts, self.key, self.private = function_facts(func), self.members[0].axis, found.private
        length = facts.simplify_index(ceildiv(self.key.extent, parts * multiple) * multiple)
        self.part, self.column = iterator("vpart", parts), iterator("vj", length)
        self.inside = TRUE if facts.equal(length * parts, self.key.extent) else self.key.var < self.key.extent
        self.moved = {
            buffer: reshaped(reshaped(buffer, place, 1, [length]), min(at, place), 0, [self.part.extent])
            for buffer, place in self.private.items()
        }
        self.partial: list[Stmt] = []
        self.combining: list[Stmt] = []
        self.combiners: list[str] = []
        self.temps: list[Buffer] = []
        self._names = {*handle_keys(func), *(each.name for each in (*func.params, *func.temps))}

        for member in found.producers:
            body, init = (
                map_exprs(part, partial(guard_loads, member=member, inside=self.inside, private=self.private))
                for part in (member.block.body, member.block.init)
            )
            self._each_part(
                member.block.name, [self.column if it is member.axis else it for it in member.own], body, init
            )
        results: dict[Rolled, list[Load]] = {}
        for each in found.reductions:
            results[each] = [
                self._temporary(each, target, "part", target.dtype) for target in each.reduction.targets
            ]
            if each.leader is None:
                is_leader = any(other.leader is each for other in found.reductions)
                self._reduce(each, results[each], is_leader)
            else:
                self._follow(each, results[each][0], results[each.leader][0])

    def _operand(self, each: Rolled) -> Expr:
        conditions, value = peel_mask(each.as_leader.operand, -math.inf)
        return masked([self.inside, *conditions], value, -math.inf)

    def _reduce(self, each: Rolled, results: list[Load], is_leader: bool) -> None:
        reduction, reducer = each.reduction, each.reduction.reducer
        body = accumulate(reducer, results, [self._operand(each)] if is_leader else reduction.values)
        body = body if is_leader or self.inside == TRUE else (If(self.inside, body),)
        self._each_part(each.name, self._own(each), body, assign_together(results, reducer.identity))
        self._combine(each, accumulate(reducer, reduction.targets, results), each.member.block.init)

    def _follow(self, each: Rolled, total: Load, top: Load) -> None:
        follower, repair, term, target = each.follower, each.repair, each.term, each.target
        assert follower is not None and repair is not None and term is not None and each.leader is not None
        if follower.use != "exponent" or len(repair.basis) > 1:
            raise Obstacle(f"The terms of block `{each.name}` have no softmax's weights.")
        leader, dtype = each.leader.as_leader, working_dtype(target.dtype)
        whole = exponent_stand_in(leader, follower, top)
        # A part's maximum starts from -inf, whatever the whole does.
        own = exponent_stand_in(replace(leader, target=top), replace(follower, shift=top), top)
        weight = masked(term.own, follower.at(self._operand(each.leader), own.current), 0)
        value = masked([self.inside, *term.guards], term.of(weight), 0)
        reducer = Reducer((Slot("sum", target.dtype),))
        body = accumulate(reducer, [total], [cast(target.dtype, value)])
        self._each_part(each.name, self._own(each), body, assign_together([total], reducer.identity))

        repaired: Expr = binary(
            "*", total, cast(target.dtype, repair.at(cast(dtype, top), cast(dtype, whole.current))[0][0])
        )
        if whole.undefined != FALSE:
            repaired = select(
                all_of([whole.undefined, self._any_term(each)]), const(math.nan, target.dtype), repaired
            )
        self._combine(each, accumulate(reducer, [target], [repaired]), each.member.block.init)

    def _any_term(self, each: Rolled) -> Expr:
        """Whether the row has a term: in closed form, or else by a reduction that tells it of each part."""
        assert each.follower is not None
        facts = function_facts(self.func).with_loops(
            {it.var: it.extent for it in (*each.rows, *each.features)}
        )
        guards = all_of(each.follower.guards)
        if (found := exists(guards, {self.key.var: self.key.extent}, facts)) is not None:
            return found
        rows = each if {it.var for it in each.features} & {*variables(guards)} else replace(each, features=())
        flag, reducer = (
            self._temporary(rows, each.target, "any", DType.BOOL),
            Reducer((Slot("or", DType.BOOL),)),
        )
        body, init = (
            accumulate(reducer, [flag], [all_of([self.inside, guards])]),
            assign_together([flag], [FALSE]),
        )
        self._each_part(self._name(f"{each.name}_any"), self._own(rows), body, init)
        return flag

    def _own(self, each: Rolled) -> list[BlockIter]:
        return [*each.rows, *each.features, replace(self.column, kind="reduce")]

    def _name(self, name: str) -> str:
        self._names.add(name := unique_name(name, self._names))
        return name

    def _with_part(self, iters: Sequence[BlockIter]) -> list[BlockIter]:
        return [*iters[: self.at], self.part, *iters[self.at :]]

    def _temporary(self, each: Rolled, like: Load, suffix: str, dtype: DType) -> Load:
        iters = self._with_part([*each.rows, *each.features])
        self.temps.append(
            Buffer(self._name(f"{stem_of(like.buffer)}_{suffix}"), tuple(it.extent for it in iters), dtype)
        )
        return Load(self.temps[-1], tuple(it.var for it in iters))

    def _each_part(self, name: str, own: Sequence[BlockIter], body: Body, init: Body) -> None:
        def place(element: Load) -> Load:
            if element.buffer not in self.private:
                return element
            indices = list(element.indices)
            indices[self.private[element.buffer]] = self.column.var
            indices.insert(min(self.at, self.private[element.buffer]), self.part.var)
            return Load(self.moved[element.buffer], tuple(indices))

        key = {self.key.var: self.part.var * self.column.extent + self.column.var}
        body, init = (substitute_body(map_accesses(part, place), key) for part in (body, init))
        block = tidy_block(Block(name, tuple(self._with_part(own)), body, init), self.func)
        self.partial.append(new_nest(name, (), block.iters, block.body, block.init))

    def _combine(self, each: Rolled, body: Body, init: Body) -> None:
        self.combiners.append(self._name(f"{each.name}_combine"))
        own = (*each.rows, *each.features, replace(self.part, kind="reduce"))
        self.combining.append(new_nest(self.combiners[-1], (), own, body, init))
