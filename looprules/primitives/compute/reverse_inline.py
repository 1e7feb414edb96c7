"""reverse_compute_inline: doing a consumer's work where its producer stores."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.index_maps.inverse import inverse_of
from looprules.analysis.memory.accesses import accesses_to
from looprules.analysis.memory.ownership import owned_loops, provides
from looprules.analysis.memory.read_write_sets import footprint, joint_footprint
from looprules.analysis.numerics.integer_overflow import as_loaded
from looprules.analysis.patterns.assignments import assign_together
from looprules.primitives.compute.inline import elementwise_updates
from looprules.primitives.support.build_nest import loops_below, plain_nest
from looprules.primitives.support.cleanup import block_facts, tidy_block, within_limits
from looprules.primitives.support.def_use import (
    Window,
    drop_unused,
    name_of,
    outside,
    readers,
    require_no_locals_of,
    require_sole_writer,
    writers,
)
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.reorder_checks import (
    require_any_order,
    require_self_contained,
    visits_domain,
)
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.build import all_of, eq, in_range, index, within_shape
from looprules.tir.nodes import TRUE, Block, Buffer, Expr, If, Let, Load, PrimFunc, Store, Var
from looprules.tir.visit import loads, substitute, swap


def reverse_compute_inline(func: PrimFunc, block: str) -> PrimFunc:
    """Does the work of `block` where its producer stores, and removes the block and the temporary.

    The producer is the writer of the temporary, among those that `block` reads, that is written last. Legal
    when both are elementwise, `block` reads each element at most once and is its only reader, and nothing
    that `block` passes on the way shares a written buffer with it.
    """
    site = find_block(func, block)
    with refusing("reverse-inline", site):
        return _reverse_inlined(site)


def _reverse_inlined(site: Site[Block]) -> PrimFunc:
    func, consumer, updates = site.func, site.stmt, elementwise_updates(site.stmt)
    producer, store = _producer(site)
    buffer, window = store.buffer, Window.between(producer, [site])
    _require_movable(site, window, buffer)
    parts = (part for update in updates.items() for part in update)
    uses = [load for part in parts for load in loads(part) if load.buffer is buffer]
    if len(set(uses)) != 1:
        raise Obstacle(f"It does not read `{buffer.name}` at exactly one place.")
    load, ranges = uses[0], consumer.ranges
    point = inverse_of(load.indices, ranges, window.facts).at(store.indices)
    if len(point) < len(ranges):
        raise Obstacle(f"Several of its instances may read one element of `{load}`.")
    _require_all_produced(site, window, load)

    produced = Var(buffer.name.lower(), buffer.dtype)
    value = as_loaded(store.value, buffer, (consumer,), block_facts(producer.stmt, func))
    stand_in = value if len(uses) == len(updates) == 1 else produced

    def place(expr: Expr) -> Expr:
        return within_limits(substitute(swap(expr, {load: stand_in}), point))

    targets = [Load(target.buffer, tuple(map(place, target.indices))) for target in updates]
    body = assign_together(targets, [place(update) for update in updates.values()])
    body = (Let(produced, value), *body) if stand_in is produced else body
    # The consumer may read only some of the elements.
    wanted = [in_range(point[var], extent) for var, extent in ranges.items()]
    wanted += [eq(substitute(a, point), b) for a, b in zip(load.indices, store.indices, strict=True)]
    condition = block_facts(producer.stmt, func).simplify(all_of(wanted))
    body = body if condition == TRUE else (If(condition, body),)
    fused = tuple(new for stmt in producer.stmt.body for new in (body if stmt is store else (stmt,)))
    func = producer.replace(tidy_block(replace(producer.stmt, body=fused), func))
    return drop_unused(find_block(func, consumer.name).replace(), [buffer])


def _require_movable(site: Site[Block], window: Window, buffer: Buffer) -> None:
    """The consumer's instances are to run earlier, and in the producer's order."""
    block, nest = site.stmt, site.nest
    if window.stmts[-1] is not nest.stmt:
        raise Obstacle("It shares loops with statements other than its producer.")
    loops = loops_below(site, nest)
    require_self_contained(site, loops)
    if not visits_domain(block.iters, loops, block.predicate, window.facts):
        raise Obstacle("Its own loops are not proved to visit its whole domain once.")
    require_any_order(site, nest, index(0))
    require_no_locals_of(nest.stmt, window.stmts[:-1])
    for other in footprint(block).clashes(joint_footprint(window.stmts[:-1])):
        if other is not buffer:
            raise Obstacle(
                f"It would pass a statement that also uses `{other.name}`, and one of them writes it."
            )


def _require_all_produced(site: Site[Block], window: Window, load: Load) -> None:
    """Each instance of the consumer, whether it needs `load` or not, must have one of the producer to run in."""
    (write,) = (access for access in accesses_to(load.buffer, window.stmts[0]) if access.is_write)
    if len(owned_loops([write], list(write.ranges), window.facts)) < len(write.ranges):
        raise Obstacle(f"Its producer may store an element of `{load.buffer.name}` more than once.")
    reader = replace(site.stmt, init=(), body=(Let(Var("element", load.dtype), load),))
    read = accesses_to(load.buffer, plain_nest(reader))[0]
    if not (block_facts(reader, site.func).prove(within_shape(load)) and provides(write, read, window.facts)):
        raise Obstacle(f"Its producer is not proved to store `{load}` for every one of its instances.")


def _producer(site: Site[Block]) -> tuple[Site[Block], Store]:
    func = site.func
    temps = [buffer for buffer in func.temps if buffer in footprint(site.stmt).reads]
    stores = outside(site, (write for buffer in temps for write in writers(func, buffer)))
    if not stores:
        raise Obstacle("It reads no temporary that another block writes, so it has no producer.")
    last = max(stores, key=lambda write: write.route)
    block, store = last.parents[-1] if last.parents else None, last.stmt
    if not isinstance(block, Block) or not isinstance(store, Store) or any(map(loads, store.indices)):
        raise Obstacle(f"Its producer, {name_of(last)}, does not store at a fixed place in every instance.")
    if block.init or any(it.kind == "reduce" for it in block.iters):
        raise Obstacle(f"Its producer, block `{block.name}`, is a reduction. Use reverse_compute_at.")
    require_sole_writer(last, store.buffer)
    for other in outside(site, readers(func, store.buffer)):
        raise Obstacle(f"`{store.buffer.name}` is also read by {name_of(other)}.")
    return find_block(func, block.name), store
