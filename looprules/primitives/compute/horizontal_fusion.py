"""Horizontal fusion: joins products that share an operand into one block, so that they read it once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.index_maps.iter_map import covers
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.patterns.contraction.match_contraction import Term, match_product
from looprules.errors import ScheduleError
from looprules.primitives.support.def_use import require_no_locals_of, with_temp
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.refusals import Obstacle, refusing, require_positive
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import as_int, binary, ceildiv, const, flat_index, index, or_zero, product, select
from looprules.tir.nests import ranges_of
from looprules.tir.nodes import (
    TRUE,
    Block,
    BlockIter,
    Body,
    Buffer,
    Expr,
    Load,
    Loop,
    PrimFunc,
    Stmt,
    Store,
    Var,
)
from looprules.tir.visit import substitute, substitute_body, swap, variables


@dataclass(frozen=True)
class _Branch:
    """A product of the `common` operand and its `own`, written over the first branch's common iterators."""

    site: Site[Block]
    term: Term
    common: Expr
    own: Expr
    iters: list[BlockIter]
    features: list[BlockIter]

    @property
    def width(self) -> Expr:
        return product(it.extent for it in self.features)

    def value_with(self, operand: Expr) -> Expr:
        return swap(self.term.value, {self.own: operand})


def concatenate_products(func: PrimFunc, blocks: Sequence[str], multiple: int = 1) -> tuple[PrimFunc, str]:
    """One product over the output features of all `blocks`, each padded to a `multiple`. Returns its name.

    It chooses among their weights as it reads them, and each old block becomes a copy of its own features
    from the result. Legal for products of one type that start from zero, share an operand, and do not
    depend on one another or on the code between them.
    """
    with refusing("concatenate", _first(func, blocks)):
        require_positive(multiple=multiple)
        branches = _branches(func, blocks)
        _require_alike(branches)
    first, facts, starts = branches[0], function_facts(func), [index(0)]
    for branch in branches[:-1]:
        starts.append(facts.simplify_index(starts[-1] + ceildiv(branch.width, multiple) * multiple))
    total = facts.simplify_index(starts[-1] + branches[-1].width)
    feature = BlockIter(Var("v_feature", total.dtype), "spatial", total, total)

    operand = first.own
    for branch, start, end in reversed(list(zip(branches, starts, [*starts[1:], total], strict=True))):
        rest, digits = feature.var - start, dict[Var, Expr]()
        for it in reversed(branch.features[1:]):
            rest, digits[it.var] = rest // it.extent, rest % it.extent
        own = substitute(branch.own, digits | {branch.features[0].var: rest})
        if not facts.equal(start + branch.width, end):
            own = or_zero(feature.var < start + branch.width, own)
        operand = own if end is total else select(feature.var < end, own, operand)

    spatial = [it for it in first.iters if it.kind == "spatial"]
    summed = [it for it in first.iters if it.kind == "reduce"]
    name = new_buffer_name(func, "Combined")
    buffer = Buffer(name, tuple(it.extent for it in (*spatial, feature)), first.term.target.dtype)
    points = tuple(it.var for it in spatial)
    result = Load(buffer, (*points, feature.var))
    update = Store(buffer, result.indices, binary("+", result, first.value_with(operand)))
    init = Store(buffer, result.indices, const(0, buffer.dtype))
    nests = [_nest(new_block_name(func, "combined"), [*spatial, feature, *summed], (update,), (init,))]
    for branch, start in zip(branches, starts, strict=True):
        at = flat_index([it.var for it in branch.features], [it.extent for it in branch.features])
        copy = Store(
            branch.term.target.buffer, branch.term.target.indices, Load(buffer, (*points, at + start))
        )
        nests.append(_nest(branch.site.stmt.name, [*spatial, *branch.features], (copy,)))
    return _replacing(with_temp(func, buffer), branches, nests), new_block_name(func, "combined")


def pair_products(func: PrimFunc, blocks: Sequence[str]) -> PrimFunc:
    """The first of `blocks` takes over the sums of the others, so that one thread holds an element of each.

    Legal for products of one shape that share an operand, and do not depend on one another or on the code
    between them.
    """
    with refusing("pair", _first(func, blocks)):
        branches, facts = _branches(func, blocks), function_facts(func)
        shape, *others = ([it.extent for it in branch.features] for branch in branches)
        if not all(len(other) == len(shape) and all(map(facts.equal, other, shape)) for other in others):
            raise Obstacle("Their output features differ in number: see concatenate_products.")
    first, body, init = branches[0], list[Stmt](), list[Stmt]()
    for branch in branches:
        same: dict[Var, Expr] = {a.var: b.var for a, b in zip(branch.features, first.features, strict=True)}
        target = branch.term.target
        body += substitute_body(
            (Store(target.buffer, target.indices, binary("+", target, branch.term.value)),), same
        )
        init += substitute_body((Store(target.buffer, target.indices, branch.term.init),), same)
    block = first.site.stmt
    return _replacing(func, branches, [_nest(block.name, block.iters, tuple(body), tuple(init))])


def _first(func: PrimFunc, blocks: Sequence[str]) -> Site[Block]:
    """Where a refusal points."""
    if not isinstance(blocks, list | tuple) or not blocks:
        raise ScheduleError("expected a list of two or more blocks")
    return find_block(func, blocks[0])


def _branches(func: PrimFunc, blocks: Sequence[str]) -> list[_Branch]:
    sites, facts, terms = [find_block(func, name) for name in blocks], function_facts(func), []
    places = [site.route[0][1] for site in sites]
    if len(sites) < 2 or places != sorted(set(places)):
        raise Obstacle("It takes two or more blocks, in the order of the text.")
    for site, place in zip(sites, places, strict=True):
        block, ranges = site.stmt, ranges_of(site.loops)
        found = match_product(block, facts)
        if isinstance(found, str) or len(found) > 1:
            raise Obstacle(f"`{block.name}` must be one sum of products.")
        whole = covers([it.value for it in block.iters], ranges, [it.extent for it in block.iters], facts)
        plain = (
            all(it.value in ranges or as_int(it.value) == 0 for it in block.iters) and block.predicate == TRUE
        )
        if (
            site.nest.parents
            or not (whole and plain)
            or ranges.keys() & set(variables((*block.init, *block.body)))
        ):
            raise Obstacle(f"`{block.name}` must have an unscheduled nest of its own.")
        for earlier in func.body[places[0] : place]:
            if clashes := footprint(block).clashes(footprint(earlier)):
                raise Obstacle(
                    f"`{block.name}` cannot run as early as `{blocks[0]}`, because of `{clashes[0].name}`."
                )
        require_no_locals_of(block, func.body[places[0] : place])
        terms.append(found[0])
    for common in (terms[0].a, terms[0].b):
        branches = [
            _align(site, term, sites[0].stmt, common) for site, term in zip(sites, terms, strict=True)
        ]
        if all(branches):
            return [branch for branch in branches if branch]
    raise Obstacle("They must share an operand that has all their iterators but the output features.")


def _align(site: Site[Block], term: Term, first: Block, common: Expr) -> _Branch | None:
    def iterators(block: Block, expr: Expr) -> list[BlockIter]:
        return [it for var in variables(expr) for it in block.iters if it.var is var]

    facts, wanted = function_facts(site.func), iterators(first, common)
    for candidate, own in ((term.a, term.b), (term.b, term.a)):
        used = iterators(site.stmt, candidate)
        pairs = list(zip(used, wanted, strict=False))
        names: dict[Var, Expr] = {a.var: b.var for a, b in pairs}
        alike = all(a.kind == b.kind and facts.equal(a.extent, b.extent) for a, b in pairs)
        if not alike or len(used) != len(wanted) or substitute(candidate, names) != common:
            continue
        rest = [it for it in site.stmt.iters if it not in used]
        if rest and all(it.kind == "spatial" and it.var not in variables(it.extent) for it in rest):
            target = Load(term.target.buffer, tuple(substitute(i, names) for i in term.target.indices))
            init, value, own = (substitute(expr, names) for expr in (term.init, term.masked, own))
            iters = [it for it in first.iters if it in wanted]
            return _Branch(site, Term(target, init, value, common, own), common, own, iters, rest)
    return None


def _require_alike(branches: list[_Branch]) -> None:
    first = branches[0]
    for branch in branches:
        name, target = branch.site.stmt.name, branch.term.target
        if branch.term.init != const(0, target.dtype):
            raise Obstacle(f"`{name}` does not start from zero.")
        if {it.var for it in branch.features} & set(variables(branch.value_with(const(0, branch.own.dtype)))):
            raise Obstacle(
                f"The terms of `{name}` depend on its output features through more than one operand."
            )
        if branch.own.dtype is not first.own.dtype or branch.value_with(first.own) != first.term.value:
            raise Obstacle(
                f"`{name}` and `{first.site.stmt.name}` multiply in different types, or sum different terms."
            )


def _nest(name: str, iters: Sequence[BlockIter], body: Body, init: Body = ()) -> Stmt:
    """A block with fresh iterators like `iters`, under a loop for each."""
    loops = [Var(it.var.name.removeprefix("v").lstrip("_") or "i", it.extent.dtype) for it in iters]
    fresh = [
        replace(it, var=Var(it.var.name, it.var.dtype), value=v) for it, v in zip(iters, loops, strict=True)
    ]
    names: dict[Var, Expr] = {old.var: new.var for old, new in zip(iters, fresh, strict=True)}
    stmt: Stmt = Block(name, tuple(fresh), substitute_body(body, names), substitute_body(init, names))
    for var, it in reversed(list(zip(loops, iters, strict=True))):
        stmt = Loop(var, it.extent, (stmt,))
    return stmt


def _replacing(func: PrimFunc, branches: list[_Branch], nests: list[Stmt]) -> PrimFunc:
    """`func` with `nests` in place of the first branch, and without the others."""
    places = [branch.site.route[0][1] for branch in branches]
    rest = (stmt for place, stmt in enumerate(func.body) if place > places[0] and place not in places)
    return replace(func, body=(*func.body[: places[0]], *nests, *rest))
