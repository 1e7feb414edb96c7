"""make_atomic and cache_atomics: updates that may come in any order, from any threads."""

from __future__ import annotations

from dataclasses import replace

from looprules.analysis.memory.accesses import accesses
from looprules.analysis.patterns.indexed.match_atomic import Atomic, atomic_updates, is_atomic
from looprules.analysis.patterns.reducer import OPERATORS, Slot
from looprules.primitives.indexed.new_stages import nest_of, store
from looprules.primitives.support.names import new_block_name, new_buffer_name
from looprules.primitives.support.refusals import Obstacle, refusing
from looprules.primitives.support.sites import find_block, find_loop
from looprules.tir.annotations import ATOMIC
from looprules.tir.build import binary, product
from looprules.tir.nests import guarded, unflatten
from looprules.tir.nodes import Alloc, Block, Body, Expr, Load, PrimFunc, Stmt, Store, Var
from looprules.tir.visit import rewrite_stmts


def make_atomic(func: PrimFunc, block: str) -> PrimFunc:
    """Has a block update its targets atomically, so that threads may share its loops though they meet there.

    Legal when the result is exactly the same in any order: for sums, extremes and bit operations of 32-bit and
    64-bit integers, extremes of float32, and stores of a literal.
    """
    site = find_block(func, block)
    with refusing("use atomics in", site):
        if isinstance(found := atomic_updates(site.stmt), str):
            raise Obstacle(f"{found[0].upper()}{found[1:]}.")
    return site.replace(_marked(site.stmt))


def cache_atomics(func: PrimFunc, block: str, loop: Var) -> tuple[PrimFunc, list[str]]:
    """Gives each iteration of `loop` its own copy, in shared memory, of the buffer that an atomic block updates.

    Returns the blocks that clear the copy, and that add it to the buffer with an atomic for each element that
    has changed. Legal when the block has one target, and nothing else in the loop touches its buffer.
    """
    site, outer = find_block(func, block), find_loop(func, loop)
    with refusing("cache the atomics of", site):
        found = atomic_updates(site.stmt)
        if not is_atomic(site.stmt) or isinstance(found, str) or not outer.holds(site):
            raise Obstacle(f"It must be atomic, and lie in loop `{loop.name}`. Use make_atomic first.")
        guard, (atomic, *others) = found
        if others or atomic.kind is None or atomic.target.dtype.is_float:
            raise Obstacle("It must combine integers into one buffer.")
        buffer = atomic.target.buffer
        if any(access.buffer is buffer and access.block is not site.stmt for access in accesses(outer.stmt)):
            raise Obstacle(f"Other code in loop `{loop.name}` uses `{buffer.name}`.")
        if outer.facts.bounds(size := outer.facts.simplify_index(product(buffer.shape)))[1] is None:
            raise Obstacle(f"The size of `{buffer.name}` has no constant bound.")

    copy = replace(buffer, name=new_buffer_name(func, f"{buffer.name}_shared"), scope="shared", strides=())
    at, identity = Var("element", size.dtype), Slot(atomic.kind, buffer.dtype).identity
    own, whole = (Load(each, tuple(unflatten(at, buffer.shape))) for each in (copy, buffer))
    names = [new_block_name(func, f"{block}_{part}") for part in ("clear", "flush")]
    clear = nest_of(names[0], {at: size}, (store(own, identity),))
    # Every iteration updates each element, so the iterator is not spatial.
    add = guarded(binary("!=", own, identity), (_update(atomic, whole, own),))
    flush = nest_of(names[1], {}, add, {at: size}, step_kind="opaque")
    body = guarded(guard, (_update(atomic, Load(copy, atomic.target.indices), atomic.value),))
    inner = find_loop(site.replace(replace(site.stmt, body=body)), loop)
    around = (Alloc(copy), clear, *inner.stmt.body, *rewrite_stmts((flush,), _mark_blocks))
    return inner.replace(replace(inner.stmt, body=around)), names


def _update(atomic: Atomic, target: Load, value: Expr) -> Store:
    return store(target, value if atomic.kind is None else binary(OPERATORS[atomic.kind], target, value))


def _marked(block: Block) -> Block:
    return replace(block, annotations=block.annotations.set(ATOMIC, 1))


def _mark_blocks(stmt: Stmt) -> Body:
    return (_marked(stmt) if isinstance(stmt, Block) else stmt,)
