"""A shared axis cut into pieces, as `roll` cuts it into steps and `rfactor_chain` into parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.arith.projection import exists
from looprules.primitives.chain.alignment import Edge
from looprules.primitives.chain.new_nests import stem_of, tidy_nest
from looprules.primitives.chain.roll_match import Rolled
from looprules.primitives.chain.shared_axis import Member, gather, guard_loads, reshaped
from looprules.primitives.support.names import unique_name
from looprules.primitives.support.sites import block_names
from looprules.tir.build import all_of
from looprules.tir.dtypes import DType
from looprules.tir.nodes import TRUE, BlockIter, Body, Buffer, Expr, If, Load, PrimFunc, Scope, Stmt
from looprules.tir.visit import map_accesses, map_exprs, substitute_body, swap


class Cut:
    """Makes nests over `piece` and `column` from statements over `key`, which is `piece * columns + column`.

    The `private` buffers get the piece as their dimension `at`, or just before the column if that comes first.
    With an `edge`, the pieces are moved to end, or to start, there.
    """

    def __init__(
        self,
        members: Sequence[Member],
        private: dict[Buffer, int],
        piece: BlockIter,
        column: BlockIter,
        at: int,
        edge: Edge | None = None,
    ) -> None:
        self.members, self.private, self.piece, self.column, self.at = members, private, piece, column, at
        self.func, self.outer, self.key = members[0].site.func, members[0].outer, members[0].axis
        self.summed = replace(column, kind="reduce")
        is_whole = function_facts(self.func).equal(piece.extent * column.extent, self.key.extent)
        # Where this fails, the last piece has passed the end.
        self.inside = TRUE if is_whole else self.key.var < self.key.extent
        self._key, self._passed = piece.var * column.extent + column.var, dict[Expr, Expr]()
        if edge:
            self.inside = self.key.var >= 0 if edge.is_end else self.key.var < self.key.extent
            self._key += edge.shift(self.key.extent, piece.extent * column.extent)
            self._passed = dict.fromkeys(edge.tests, TRUE)
        self._moved = {
            buffer: reshaped(reshaped(buffer, place, 1, [column.extent]), min(at, place), 0, [piece.extent])
            for buffer, place in private.items()
        }
        self._temps: list[Buffer] = []
        self._names = {
            *block_names(self.func),
            *(each.name for each in (*self.func.params, *self.func.temps)),
        }

    def name(self, name: str) -> str:
        self._names.add(name := unique_name(name, self._names))
        return name

    def temporary(
        self, like: Load, suffix: str, iters: Sequence[BlockIter], dtype: DType, scope: Scope
    ) -> Load:
        name = self.name(f"{stem_of(like.buffer)}_{suffix}")
        self._temps.append(Buffer(name, tuple(it.extent for it in iters), dtype, scope))
        return Load(self._temps[-1], tuple(it.var for it in iters))

    def padded(self, producer: Member) -> tuple[list[BlockIter], Body, Body]:
        """The iterators, body and init with which `producer` computes the padding too, from zeros."""
        guard = partial(guard_loads, member=producer, inside=self.inside, private=self.private)
        own = [self.column if it is producer.axis else it for it in producer.own]
        return own, map_exprs(producer.block.body, guard), map_exprs(producer.block.init, guard)

    def unpadded(self, body: Body) -> Body:
        return body if self.inside == TRUE else (If(self.inside, body),)

    def has_terms(self, each: Rolled) -> Expr | None:
        """Whether a row of a follower has a term that no guard hides, if that has a closed form."""
        assert each.follower is not None
        ranges = {it.var: it.extent for it in (*self.outer, *each.spatial)}
        facts = function_facts(self.func).with_loops(ranges)
        return exists(all_of(each.follower.guards), {self.key.var: self.key.extent}, facts)

    def nest(
        self, name: str, outer: Sequence[BlockIter], own: Sequence[BlockIter], body: Body, init: Body = ()
    ) -> Stmt:
        def place(element: Load) -> Load:
            if element.buffer not in self.private:
                return element
            indices = list(element.indices)
            indices[self.private[element.buffer]] = self.column.var
            indices.insert(min(self.at, self.private[element.buffer]), self.piece.var)
            return Load(self._moved[element.buffer], tuple(indices))

        def convert(part: Body) -> Body:
            part = map_exprs(part, partial(swap, replacements=self._passed))
            return substitute_body(map_accesses(part, place), {self.key.var: self._key})

        return tidy_nest(self.func, name, outer, own, convert(body), convert(init))

    def finish(self, stmts: Body) -> PrimFunc:
        """The function with `stmts` for the members."""
        func = gather(self.members, stmts)
        return replace(func, temps=(*(self._moved.get(temp, temp) for temp in func.temps), *self._temps))
