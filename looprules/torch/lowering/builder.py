"""Builds a prim func one block at a time, from tensors that are functions of their indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from looprules.tir.build import as_int, cast, const, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Assert,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    IterKind,
    Load,
    Loop,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import map_accesses
from looprules.torch.lowering.sizes import Sizes

Index: TypeAlias = Sequence[Expr]
Shape: TypeAlias = tuple[Expr, ...]

ZERO = index(0)


@dataclass(frozen=True)
class Tensor:
    """`at` gives an element, perhaps in a wider type than `dtype`. `order` is its dimensions' in memory."""

    shape: Shape
    dtype: DType
    at: Callable[[Index], Expr]
    order: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def broadcast(self, indices: Index) -> Expr:
        own = indices[len(indices) - self.rank :]
        return self.at([ZERO if as_int(n) == 1 else i for n, i in zip(self.shape, own, strict=True)])

    def wide(self, indices: Index) -> Expr:
        return cast(computed_in(self.dtype), self.at(indices))


def computed_in(dtype: DType) -> DType:
    return DType.FLOAT32 if dtype.is_half else dtype


def in_buffer(buffer: Buffer, order: tuple[int, ...], dtype: DType | None = None) -> Tensor:
    """The tensor whose dimensions `buffer` holds in this order."""
    shape = tuple(buffer.shape[order.index(dim)] for dim in range(len(order)))
    return Tensor(shape, dtype or buffer.dtype, lambda i: Load(buffer, tuple(i[dim] for dim in order)), order)


class Builder:
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.buffers: list[Buffer] = []
        self.body: list[Stmt] = []

    def store(self, name: str, value: Tensor, order: tuple[int, ...], dtype: DType) -> Buffer:
        """A block that puts `value` in a new buffer, dense in this order of its dimensions."""
        buffer = self.buffer(name, value.shape, order, dtype)

        def body(i: Index, _: Index) -> tuple[Body, Body]:
            return (), (assign(in_buffer(buffer, order).at(i), value.at(i)),)

        self.nest(name, value.shape, order, (), body)
        return buffer

    def sum(
        self,
        name: str,
        shape: Shape,
        order: tuple[int, ...],
        over: Shape,
        term: Callable[[Index, Index], Expr],
        dtype: DType,
    ) -> Tensor:
        return self.fold(name, shape, order, over, const(0, dtype), lambda total, i, k: total + term(i, k))

    def fold(
        self,
        name: str,
        shape: Shape,
        order: tuple[int, ...],
        over: Shape,
        start: Expr,
        update: Callable[[Expr, Index, Index], Expr],
    ) -> Tensor:
        (total,) = self.reduce(name, shape, order, over, [start], lambda sums, i, k: [update(sums[0], i, k)])
        return total

    def reduce(
        self,
        name: str,
        shape: Shape,
        order: tuple[int, ...],
        over: Shape,
        starts: Sequence[Expr],
        update: Callable[[Sequence[Expr], Index, Index], Sequence[Expr]],
    ) -> list[Tensor]:
        """A block that folds `update(accumulators, indices, steps)` over the steps, from `starts`.

        The accumulators are stored in order, so an update may read only its own and the later ones.
        """
        made = [in_buffer(self.buffer(name, shape, order, start.dtype), order) for start in starts]

        def body(i: Index, k: Index) -> tuple[Body, Body]:
            totals = [tensor.at(i) for tensor in made]
            return tuple(map(assign, totals, starts)), tuple(map(assign, totals, update(totals, i, k)))

        self.nest(name, shape, order, over, body)
        return made

    def nest(
        self,
        name: str,
        shape: Shape,
        order: tuple[int, ...],
        over: Shape,
        make: Callable[[Index, Index], tuple[Body, Body]],
    ) -> None:
        """Adds a block with the init and the body that `make` gives for its indices and reduction steps."""
        iters: list[BlockIter] = []

        def iterator(loop: str, kind: IterKind, extent: Expr) -> Expr:
            if as_int(extent) == 1 and kind == "spatial":
                return ZERO
            iters.append(BlockIter(Var(f"v{loop}", extent.dtype), kind, extent, Var(loop, extent.dtype)))
            return iters[-1].var

        spatial = {dim: iterator(f"i{dim}", "spatial", shape[dim]) for dim in order}
        steps = [iterator(f"k{n}", "reduce", extent) for n, extent in enumerate(over)]
        init, body = make([spatial[dim] for dim in range(len(shape))], steps)
        facts = self.sizes.facts.with_loops({it.var: it.extent for it in iters})

        def tidy(element: Load) -> Load:
            return Load(element.buffer, tuple(map(facts.simplify, element.indices)))

        # A check that the iterators' ranges settle needs no block.
        if all(isinstance(stmt, Assert) and facts.prove(stmt.condition) for stmt in body):
            return
        stmt: Stmt = Block(f"{name}_{len(self.body)}", tuple(iters), map_accesses(body, tidy), init)
        for it in reversed(iters):
            assert isinstance(it.value, Var)
            stmt = Loop(it.value, it.extent, (stmt,))
        self.body.append(stmt)

    def buffer(self, name: str, shape: Shape, order: tuple[int, ...], dtype: DType) -> Buffer:
        physical = tuple(shape[dim] for dim in order)
        self.buffers.append(Buffer(f"{name.title().replace('_', '')}{len(self.buffers)}", physical, dtype))
        return self.buffers[-1]


def assign(target: Expr, value: Expr) -> Store:
    assert isinstance(target, Load)
    return Store(target.buffer, target.indices, cast(target.dtype, value))
