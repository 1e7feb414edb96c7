"""Operators that move elements: gathers, and tensors made of pieces."""

from __future__ import annotations

from collections.abc import Sequence

from looprules.tir.build import all_of, as_int, cast, eq, fold, in_range, index, select
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Assert, Body, Expr
from looprules.torch.lowering.builder import ZERO, Index, Tensor
from looprules.torch.lowering.sizes import Unsupported
from looprules.torch.lowering.table import Scalar, Site, lowers, number, replaced, static, wrap_dim

# Each piece of a concatenation is one more level of conditionals.
MAX_PIECES = 16


def _checked(site: Site, positions: Tensor, extent: Expr, *, wraps: bool = False) -> Tensor:
    """`positions`, after a block that stops the program, as eager does, if one is out of range.

    PyTorch's decompositions use `_unsafe_index` for indices that they have clamped, which need no launch for that.
    """
    if not positions.dtype.is_index:
        raise Unsupported(f"its indices are {positions.dtype}")

    def at(i: Index) -> Expr:
        position = positions.at(i)
        return select(position < 0, position + extent, position) if wraps else position

    def check(i: Index, _: Index) -> tuple[Body, Body]:
        return (), (Assert(in_range(at(i), extent), "index out of range"),)

    if str(site.node.target) != "aten._unsafe_index.Tensor":
        site.builder.nest("check", positions.shape, positions.order, (), check)
    return Tensor(positions.shape, positions.dtype, at, positions.order)


@lowers("gather", "embedding")
def _embedding(
    site: Site,
    table: Tensor,
    ids: Tensor,
    padding: int = -1,
    by_frequency: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The last three arguments only bear on the gradient."""
    rows = _checked(site, ids, table.shape[0])
    return site.tensor(lambda i: table.at([rows.at(i[:-1]), i[-1]]))


@lowers("gather", "index_select")
def _index_select(site: Site, x: Tensor, dim: int, positions: Tensor) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    chosen = _checked(site, positions, x.shape[dim])
    return site.tensor(lambda i: x.at(replaced(i, dim, chosen.broadcast([i[dim]]))))


@lowers("gather", "gather")
def _gather(site: Site, x: Tensor, dim: int, positions: Tensor, *, sparse_grad: bool = False) -> Tensor:
    dim = wrap_dim(dim, min(x.rank, positions.rank))
    chosen = _checked(site, positions, x.shape[dim])
    return site.tensor(lambda i: x.at(replaced(i, dim, chosen.at(i))))


@lowers("gather", "index.Tensor _unsafe_index.Tensor")
def _index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """NumPy's advanced indexing: the broadcast indices stand in place if they are adjacent, and else first."""
    chosen = {
        dim: _checked(site, positions, x.shape[dim], wraps=True)
        for dim, positions in enumerate(indices)
        if positions is not None
    }
    rank = max(positions.rank for positions in chosen.values())
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0

    def at(i: Index) -> Expr:
        shared, rest = i[first : first + rank], iter([*i[:first], *i[first + rank :]])
        return x.at([chosen[dim].broadcast(shared) if dim in chosen else next(rest) for dim in range(x.rank)])

    return site.tensor(at)


@lowers("gather", "scatter.value scatter.src")
def _scatter(site: Site, x: Tensor, dim: int, positions: Tensor, source: Tensor | Scalar) -> Tensor:
    """With one index for each row, as in a loss's gradient, a scatter is a select."""
    dim = wrap_dim(dim, min(x.rank, positions.rank))
    if not all(map(site.builder.sizes.equal, positions.shape, replaced(x.shape, dim, index(1)))):
        raise Unsupported("it does not have one index for each row")
    chosen = _checked(site, positions, x.shape[dim])

    def at(i: Index) -> Expr:
        row = replaced(i, dim, ZERO)
        value = source.at(row) if isinstance(source, Tensor) else number(source, x.dtype)
        return select(eq(chosen.at(row), i[dim]), value, x.at(i))

    return site.tensor(at)


@lowers("gather", "cat")
def _cat(site: Site, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    pieces = [piece for piece in tensors if 0 not in map(as_int, piece.shape)]
    if len(pieces) > MAX_PIECES:
        raise Unsupported(f"it has more than {MAX_PIECES} pieces")

    def at(i: Index, start: Expr = ZERO, n: int = 0) -> Expr:
        axis = wrap_dim(dim, len(i))
        value = cast(site.result.dtype, pieces[n].at(replaced(i, axis, i[axis] - start)))
        end = start + pieces[n].shape[axis]
        return value if n == len(pieces) - 1 else select(i[axis] < end, value, at(i, end, n + 1))

    return site.tensor(at)


@lowers("gather", "constant_pad_nd")
def _pad(site: Site, x: Tensor, pad: Sequence[Expr | int], value: Scalar = 0) -> Tensor:
    padded = {x.rank - 1 - n: before for n, before in enumerate(pad[::2])}

    def at(i: Index) -> Expr:
        inner = [i[dim] - padded.get(dim, 0) for dim in range(x.rank)]
        inside = all_of(in_range(inner[dim], x.shape[dim]) for dim in padded)
        return select(inside, x.at(inner), number(value, x.dtype))

    return site.tensor(at)


@lowers("gather", "slice_scatter")
def _slice_scatter(
    site: Site,
    x: Tensor,
    piece: Tensor,
    dim: int = 0,
    start: Expr | int | None = None,
    end: object = None,
    step: int = 1,
) -> Tensor:
    """The piece's length stands for `end`."""
    dim, step = wrap_dim(dim, x.rank), static(step)
    first = site.builder.sizes.simplify(
        fold("max", _from_the_end(0 if start is None else start, x.shape[dim]), 0)
    )

    def at(i: Index) -> Expr:
        past = i[dim] - first
        inside = all_of((in_range(past, piece.shape[dim] * step), eq(past % step, 0)))
        return select(inside, cast(x.dtype, piece.at(replaced(i, dim, past // step))), x.at(i))

    return site.tensor(at)


@lowers("gather", "select_scatter")
def _select_scatter(site: Site, x: Tensor, piece: Tensor, dim: int, position: Expr | int) -> Tensor:
    dim = wrap_dim(dim, x.rank)
    place = _from_the_end(position, x.shape[dim])
    return site.tensor(
        lambda i: select(eq(i[dim], place), cast(x.dtype, piece.at(replaced(i, dim))), x.at(i))
    )


def _from_the_end(position: Expr | int, extent: Expr) -> Expr:
    signed = cast(DType.INT64, index(position))
    return select(signed < 0, signed + extent, signed)


@lowers("gather", "flip")
def _flip(site: Site, x: Tensor, dims: Sequence[int]) -> Tensor:
    flipped = {wrap_dim(dim, x.rank) for dim in dims}
    return site.tensor(
        lambda i: x.at([x.shape[d] - 1 - i[d] if d in flipped else i[d] for d in range(x.rank)])
    )


@lowers("gather", "repeat")
def _repeat(site: Site, x: Tensor, repeats: Sequence[Expr | int]) -> Tensor:
    return site.tensor(lambda i: x.at([j % n for j, n in zip(i[len(i) - x.rank :], x.shape, strict=True)]))
