"""keep_last_store: of the items that store under one key, all but the last are skipped."""

from __future__ import annotations

from looprules.analysis.arith.facts import function_facts
from looprules.analysis.patterns.assignments import assign_together, common_guard, reads_any
from looprules.analysis.patterns.indexed.match_scatter import Scatter, as_scatter
from looprules.analysis.patterns.match_scan import Scan
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.primitives.indexed.new_stages import NewStages, iteration, store
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, binary, cast, const, eq, flat_index, in_range, product, select
from looprules.tir.distinct import distinct
from looprules.tir.nests import guarded, loop_chain
from looprules.tir.nodes import Block, Let, Load, PrimFunc, Var
from looprules.tir.visit import substitute, substitute_body


def keep_last_store(func: PrimFunc, block: str, pairwise: bool = False) -> tuple[PrimFunc, list[str]]:
    """Finds the last item of each key first, so that the stores of a scatter are distinct. Returns the new blocks.

    That is a maximum into a table of all keys, or if `pairwise` a comparison of each item with every other.
    Legal for a scatter that does not read what it writes, and for a recurrence that only stores under a condition.
    """
    site = find_block(func, block)
    with refusing("keep the last store of", site):
        if (
            isinstance(stage := as_stage(site.ancestor(0).stmt, function_facts(func), scans=True), Stage)
            and stage.scan
        ):
            return _last_step(site, stage, stage.scan)
        scatter = scatter_at(site)
        if not scatter.overwrites:
            raise Obstacle("It reads what it writes, so each of its items counts.")
    new, dtype = NewStages(site.ancestor(0)), scatter.outside.index_type(scatter.count)
    item, other = Var("item", scatter.count.dtype), Var("other", scatter.count.dtype)
    items, ours = {item: scatter.count}, iteration(scatter.items, item)
    key, guard, name = substitute(scatter.key, ours), substitute(scatter.guard, ours), f"{block}_last"
    if pairwise:
        last, theirs = Load(new.temp(name, [scatter.count], dtype), (item,)), iteration(scatter.items, other)
        meet = all_of((guard, substitute(scatter.guard, theirs), eq(substitute(scatter.key, theirs), key)))
        later = store(last, binary("max", last, select(meet, cast(dtype, other), const(-1, dtype))))
        made = [new.add(name, items, (later,), {other: scatter.count}, (store(last, -1),))]
    else:
        last = Load(new.temp(name, [scatter.keys], dtype), (key,))
        bodies = {f"{name}_clear": store(last, -1), name: store(last, binary("max", last, cast(dtype, item)))}
        made = [new.add(each, items, guarded(guard, (body,))) for each, body in bodies.items()]
    digits = [distinct(digit.value) for digit in scatter.digits]
    stores = tuple(store(scatter.element(target, digits), value) for target, value in scatter.updates.items())
    wins = eq(last, item) if pairwise else all_of((guard, eq(last, item)))
    new.add(block, items | scatter.columns, guarded(wins, substitute_body(stores, ours)))
    return new.done(), made


def _last_step(site: Site[Block], stage: Stage, scan: Scan) -> tuple[PrimFunc, list[str]]:
    """A maximum finds the last step that stores, and a new stage takes that one alone."""
    guard, values = common_guard(scan.steps, scan.targets)
    if scan.outputs or any(reads_any(value, scan.targets) for value in values.values()):
        raise Obstacle("It reads what it writes, or stores at each step, so each of its steps counts.")
    steps, loops = stage.reduce, [loop.var for loop in loop_chain(site.ancestor(0).stmt)[0]]
    order = [it.value for it in stage.block.iters if it.var in steps]
    if order != [var for var in loops if var in order] or not all(
        stage.outside.prove(n >= 0) for n in steps.values()
    ):
        raise Obstacle(
            "Its reduce iterators are not in the order of their loops, or may have a negative extent."
        )
    new = NewStages(site.ancestor(0))
    count = new.facts.simplify_index(product(steps.values()))
    dtype = next(iter(steps)).dtype if len(steps) == 1 else new.facts.index_type(count)
    last = Load(new.temp(f"{stage.name}_last", list(stage.spatial.values()), dtype), tuple(stage.spatial))
    step = select(guard, cast(dtype, flat_index([*steps], [*steps.values()])), const(-1, dtype))
    search = (store(last, binary("max", last, step)),)
    name = new.add(f"{stage.name}_last", stage.spatial, search, steps, (store(last, -1),))
    at = Let(Var("step", dtype), last)
    results = [
        select(in_range(at.var, count), substitute(value, iteration(steps, at.var)), start)
        for value, start in zip(values.values(), scan.init or scan.targets, strict=True)
    ]
    new.add(stage.name, stage.spatial, (at, *assign_together(scan.targets, results)))
    return new.done(), [name]


def scatter_at(site: Site[Block]) -> Scatter:
    scatter = as_scatter(site.ancestor(0).stmt, function_facts(site.func))
    if isinstance(scatter, str):
        raise Obstacle(f"It is no scatter: {scatter}.")
    return scatter
