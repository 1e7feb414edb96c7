"""Finds a chain: a product, the stages that work on its rows, and perhaps a second product. None is named."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from looprules.analysis.index_maps.iter_map import complete, covers
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.rules.engine.anchors import nest_name, stages_from
from looprules.rules.engine.rule import Declined
from looprules.rules.gemm.match import Product, as_product, principal_load
from looprules.rules.rows.align_iterators import Member, link_through
from looprules.rules.rows.match import MAX_MEMBERS
from looprules.tir.build import as_int, flat_index, index, product
from looprules.tir.nodes import Binary, Buffer, Expr, PrimFunc, Select, Stmt, Var
from looprules.tir.visit import blocks, buffers_read, loads, subexprs, substitute, variables

ORDERINGS = ("<", "<=", ">", ">=")


@dataclass(frozen=True)
class Link:
    """A stage of a chain. Its member's column is a key, which indexes the first product's columns, or a feature.

    A reduction runs over the keys, and may have a `feature` besides.
    """

    member: Member
    axis: Literal["key", "feature"] | None = None
    feature: Expr | None = None
    features: Expr | None = None

    @property
    def stage(self) -> Stage:
        return self.member.stage

    @property
    def coordinates(self) -> tuple[Expr, ...]:
        """Batch, row, feature and key, as far as it has them."""
        last = (self.feature, self.member.column)
        return (*self.member.row, *(value for value in last if value is not None))


@dataclass(frozen=True)
class Chain:
    """`links` in program order, from `first` on. `second` is the last reduction that has features, as a product."""

    links: tuple[Link, ...]
    first: Product
    second: Product | None
    # The extent of each coordinate of the batch, then the number of rows.
    extents: tuple[Expr, ...]
    # Other stages that may only pick an element of each row, as a mean loss does, and the buffer that each reads.
    pickers: tuple[tuple[str, Buffer], ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(link.stage.name for link in self.links)

    @property
    def elementwise(self) -> list[str]:
        """The stages that compute something for each row and key, after the first product."""
        return [link.stage.name for link in self.links[1:] if _has_elements(link, self.links)]

    @property
    def has_half_scores(self) -> bool:
        return multiplies_halves(self.first)

    @property
    def batch(self) -> Expr:
        return self._simplified(self.extents[:-1])

    @property
    def rows(self) -> Expr:
        return self.extents[-1]

    @property
    def keys(self) -> Expr:
        return _length(self.links[0])

    @property
    def depth(self) -> Expr:
        return self._simplified(list(self.first.stage.reduce.values()))

    @property
    def features(self) -> Expr | None:
        return next((link.features for link in self.links if link.features is not None), None)

    @property
    def group(self) -> int:
        """How many points of the batch have the same keys: by a quotient, or by iterators that the keys lack."""
        shared = _shared(self.first, self.links[0].member)
        others = self.extents[len(self.first.batch) : -1]
        return (shared[1] if shared else 1) * (as_int(self._simplified(others)) or 1)

    @property
    def bounded(self) -> bool:
        """Whether a condition ties the keys to the rows or to memory, so that tiles may differ in their work."""
        for link in self.links:
            if link.axis == "key" and link.member.column is not None:
                key = {*variables(link.member.column)} & link.stage.ranges.keys()
                tests = (
                    e for e in subexprs(link.stage.block.body) if isinstance(e, Binary) and e.op in ORDERINGS
                )
                for test in (test for test in tests if test.a.dtype.is_index):
                    used = {*variables(test)} & link.stage.ranges.keys()
                    if used & key and (used - key or loads(test)):
                        return True
        return False

    @property
    def hides_operands(self) -> bool:
        """Whether a loaded value, such as a length, decides which of the products' terms are read at all."""
        products = [term for each in (self.first, self.second) if each for term in each.terms]
        results = joint_footprint(link.stage.block for link in self.links).writes
        choices = (e for term in products for e in subexprs(term.masked) if isinstance(e, Select))
        inputs = {
            load
            for term in products
            for load in map(principal_load, (term.a, term.b))
            if load.buffer not in results
        }
        return any(loads(choice.condition) and inputs & {*loads(choice)} for choice in choices)

    def _simplified(self, extents: Sequence[Expr]) -> Expr:
        return self.first.stage.outside.simplify_index(product(extents))


def multiplies_halves(each: Product) -> bool:
    """Whether it suits the tensor cores for 16-bit floats. A chain uses no others."""
    return each.arithmetic is not None and each.arithmetic.types.a.is_half and not each.arithmetic.group


def _length(link: Link) -> Expr:
    assert link.member.length is not None
    return link.member.length


def chain_from(func: PrimFunc, anchor: str, *, share: bool = False) -> Chain | Declined:
    """The chain that starts at the product `anchor`. With `share`, a group that has the same keys counts as rows."""
    first = as_product(func, anchor)
    if isinstance(first, str):
        return Declined(f"block `{anchor}` is no product: {first}")
    if len(first.terms) > 1 or first.slides:
        return Declined(f"`{anchor}` is more than one plain product")
    nests = list(stages_from(func, anchor))[1:]
    keys = _keys(first, [stage for _, stage in nests if isinstance(stage, Stage)])
    if not keys:
        return Declined(f"no reduction runs along one side of `{anchor}`")
    seed, extents = _seed(first, keys, share)
    links, left_out = [Link(seed, "key")], list[Stmt]()
    for nest, stage in nests:
        touched = footprint(nest)
        tied = joint_footprint([*(link.stage.block for link in links), *left_out])
        if not touched.clashes(tied):
            continue  # It can run before the chain.
        movable = not touched.clashes(joint_footprint(left_out)) and len(links) < MAX_MEMBERS
        link = _place(stage, links, extents) if movable and isinstance(stage, Stage) else None
        if link:
            links.append(link)
        else:
            left_out.append(nest)

    elements = joint_footprint(link.stage.block for link in links if _has_elements(link, links)).writes
    names = {link.stage.name for link in links}
    pickers = []
    for nest in func.body:
        read = [buffer for buffer in buffers_read(nest) if buffer in elements]
        if read and names.isdisjoint(block.name for block in blocks(nest)):
            stage = as_stage(nest, facts := first.stage.outside)
            if not (
                isinstance(stage, Stage) and facts.equal(product(stage.ranges.values()), product(extents))
            ):
                return Declined(
                    f"{nest_name(nest)} needs the whole of `{anchor}`, but does not work on its rows"
                )
            pickers += [(stage.name, buffer) for buffer in read]
    if stored := next((buffer for buffer in func.params if buffer in elements), None):
        return Declined(f"`{stored.name}` is as large as `{anchor}`, and has to be stored anyway")
    mixes = [link for link in links if link.feature is not None]
    if len(mixes) > 1:
        return Declined(f"`{mixes[1].stage.name}` is a third product")
    second = as_product(func, mixes[0].stage.name) if mixes else None
    if isinstance(second, str):
        return Declined(f"`{mixes[0].stage.name}` has many results for each row, but is no product: {second}")
    return Chain(tuple(links), first, second, extents, tuple(pickers))


def _has_elements(link: Link, links: Sequence[Link]) -> bool:
    """Whether it stores something for each row and key."""
    return link is links[0] or (link.axis == "key" and not link.stage.reduction)


def _keys(first: Product, later: list[Stage]) -> list[Var]:
    """The side of `first` that the first reduction of its results runs along."""
    for side in filter(None, (first.columns, first.rows)):
        seed, extents = _seed(first, list(side), False)
        links = [Link(seed, "key")]
        for other in later:
            if link := _place(other, links, extents):
                if other.reduction:
                    return list(side)
                links.append(link)
    return []


def _seed(first: Product, keys: list[Var], share: bool) -> tuple[Member, tuple[Expr, ...]]:
    stage = first.stage
    own = [var for var in (*first.rows, *first.columns) if var not in keys]
    column = flat_index(keys, [stage.ranges[var] for var in keys])
    length = stage.outside.simplify_index(product(stage.ranges[var] for var in keys))
    batch: list[tuple[Expr, Expr]] = [(var, stage.ranges[var]) for var in first.batch]
    rows: list[tuple[Expr, Expr]] = [(var, stage.ranges[var]) for var in own]
    if share and (found := _shared(first, Member(stage, (), column))):
        var, group = found
        batch[first.batch.index(var)] = var // group, stage.outside.simplify_index(stage.ranges[var] // group)
        rows.insert(0, (var % group, index(group)))
    elif not share:
        # Heads that share their keys stay in the batch, so that a tile's rows are a slice of one matrix.
        batch, rows = batch + rows[:-1], rows[-1:]
    values, extents = [value for value, _ in rows], [extent for _, extent in rows]
    batch.append((flat_index(values, extents), stage.outside.simplify_index(product(extents))))
    return Member(stage, tuple(value for value, _ in batch), column, length), tuple(n for _, n in batch)


def _shared(first: Product, seed: Member) -> tuple[Var, int] | None:
    stage = first.stage
    key = {*variables(seed.column)} & stage.ranges.keys() if seed.column is not None else set()
    operand = next(each.value for each in first.operands if key & {*variables(each.value)})
    for var in first.batch:
        quotients = (
            e.b for e in subexprs(operand) if isinstance(e, Binary) and e.op == "//" and var in variables(e.a)
        )
        for group in filter(None, map(as_int, quotients)):
            outer, inner = Var("outer", var.dtype), Var("inner", var.dtype)
            facts = stage.facts.with_loops({outer: stage.ranges[var] // group, inner: index(group)})
            split = facts.simplify(substitute(operand, {var: outer * group + inner}))
            if facts.divides(group, stage.ranges[var]) and inner not in variables(split):
                return var, group
    return None


def _place(stage: Stage, links: list[Link], extents: tuple[Expr, ...]) -> Link | None:
    """`stage` as a link, if each of its instances reads from one row of the chain, and writes none of its buffers."""
    if footprint(stage.block).writes & joint_footprint(link.stage.block for link in links).writes:
        return None
    count, facts = len(extents), stage.facts
    row: list[Expr] = []
    columns: dict[str, tuple[Expr, Expr]] = {}
    for link, place in _origins(stage, links):
        if any(value is None or not facts.is_index(value) for value in place):
            return None
        found = [facts.simplify_index(value) for value in place if value is not None]
        row = row or found[:count]
        if not all(map(facts.equal, row, found)):
            return None
        if len(found) > count:
            axis = "key" if link.axis == "key" and link.feature is None else "feature"
            length = _length(link) if link.features is None else link.features
            if not facts.equal(columns.setdefault(axis, (found[count], length))[0], found[count]):
                return None
    if not row or len(columns) > 1:
        return None
    member = Member(stage, tuple(row), *next(iter(columns.values()), ()))
    if not stage.reduction:
        link = Link(member, "key" if "key" in columns else "feature" if columns else None)
        box = (*extents, *(length for _, length in columns.values()))
        return link if covers(link.coordinates, stage.ranges, box, stage.outside) else None
    if "key" not in columns or not covers(
        [columns["key"][0]], stage.reduce, [columns["key"][1]], stage.outside
    ):
        return None
    if covers(row, stage.spatial, extents, stage.outside):
        return Link(member, "key")
    digits = complete(row, stage.spatial, stage.outside)
    if not digits:
        return None
    values, sizes = zip(*digits, strict=True)
    link = Link(member, "key", flat_index(values, sizes), stage.outside.simplify_index(product(sizes)))
    return (
        link
        if covers(link.coordinates[:-1], stage.spatial, (*extents, product(sizes)), stage.outside)
        else None
    )


def _origins(stage: Stage, links: list[Link]) -> Iterator[tuple[Link, list[Expr | None]]]:
    """For each result of the chain that `stage` reads: its link, and its row and then its key or feature."""
    for link in links:
        member = link.member
        if link is not links[0] and link.stage.reduction:
            member = Member(member.stage, member.row, link.feature)
        for ours in link.stage.writes:
            for theirs in stage.reads:
                if theirs.buffer is ours.buffer:
                    place = list(map(link_through(member, ours, theirs).at, member.coordinates))
                    # A row's block may pick one element, such as its label's logit. That is no column of its own.
                    picks = _has_elements(link, links) and place[-1] is not None and loads(place[-1])
                    yield link, place[:-1] if picks and not stage.reduction else place
