"""Other ways to write a function, which must all get its plans. `python -m tests.fuzz.spellings FIRST COUNT`."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace
from functools import wraps

import looprules as lr
from looprules.tir.build import as_int, flat_index, product
from looprules.tir.nests import loop_chain, unflatten, wrap
from looprules.tir.nodes import TRUE, Block, Load, Loop, Store, Var
from looprules.tir.visit import (
    always_computed,
    blocks,
    buffers_read,
    loads,
    replace_buffers,
    replace_variables,
    substitute_body,
    swap,
    variables,
)

from .cases import make_case


def _plain(nest):
    """The loops and the block, if a nest is just those, with an iterator for each loop."""
    loops, body = loop_chain(nest)
    match body:
        case (Block() as block,) if block.predicate == TRUE and not blocks(block.body):
            if {it.value for it in block.iters} == {loop.var for loop in loops}:
                return loops, block
    return loops, None


def _opened(block, body):
    return substitute_body(body, {it.var: it.value for it in block.iters})


def _each_nest(change):
    """Makes a spelling of functions from one of nests, which gives None for a nest that it leaves alone."""

    @wraps(change)
    def spell(func):
        return replace(func, body=tuple(new for nest in func.body for new in change(nest) or (nest,)))

    return spell


@_each_nest
def bare(nest):
    """No blocks, and an init in a nest of its own. A 16-bit sum would then round otherwise."""
    loops, block = _plain(nest)
    if block is None or (
        block.init and (loads(block.init) or any(b.dtype.is_half for b in buffers_read(block.body)))
    ):
        return None
    steps = {it.value for it in block.iters if it.kind == "reduce"}
    if steps and (not block.init or steps & set(variables(_opened(block, block.init)))):
        return None
    points = [loop for loop in loops if loop.var not in steps]
    fresh = {loop.var: Var(loop.var.name, loop.var.dtype) for loop in points}
    start = replace_variables(wrap(points, _opened(block, block.init)), fresh) if block.init else ()
    return (*start, *wrap(loops, _opened(block, block.body)))


def flat_loops(func):
    """Bare, with one loop for each nest."""

    def fuse(nest):
        loops, body = loop_chain(nest)
        extents = [loop.extent for loop in loops]
        if len(loops) < 2 or blocks(body) or not all((as_int(extent) or 0) > 1 for extent in extents):
            return None
        flat = Var("flat", loops[0].var.dtype)
        values = dict(zip((loop.var for loop in loops), unflatten(flat, extents), strict=True))
        return (Loop(flat, product(extents), substitute_body(body, values)),)

    return _each_nest(fuse)(bare(func))


def flat_buffers(func):
    """Every array has one axis."""
    known = [b for b in (*func.params, *func.temps) if not isinstance(b, Var) and len(b.shape) > 1]
    moved = {b: replace(b, shape=(product(b.shape),)) for b in known if None not in map(as_int, b.shape)}
    body = replace_buffers(func.body, moved, lambda e: (flat_index(e.indices, e.buffer.shape),))
    params, temps = (tuple(moved.get(b, b) for b in part) for part in (func.params, func.temps))
    return replace(func, params=params, temps=temps, body=body)


@_each_nest
def in_place(nest):
    """A result first holds a part of its value, and is then updated."""
    loops, block = _plain(nest)
    match block and block.body:
        case (Store() as store,) if not block.init and store.buffer not in buffers_read(store.value):
            parts = (e for e in always_computed(store.value) if e.dtype is store.value.dtype and loads(e))
            if (part := next((e for e in parts if e is not store.value), None)) is not None:
                update = replace(store, value=swap(store.value, {part: Load(store.buffer, store.indices)}))
                return wrap(loops, (replace(block, body=(replace(store, value=part), update)),))
    return None


@_each_nest
def partly_bound(nest):
    """The outermost loop has thread blocks already, and much is left inside it."""
    loops, block = _plain(nest)
    if block is None or not loops or (as_int(product(loop.extent for loop in loops[1:])) or 0) < 64:
        return None
    spatial = [it.var for it in block.iters if it.value is loops[0].var and it.kind == "spatial"]
    match block.body:
        case (Store() as store,) if spatial and spatial[0] in store.indices:
            if all(e == store.target for e in loads(block.body) if e.buffer is store.buffer):
                return (replace(nest, kind="thread_binding", thread="blockIdx.y"),)
    return None


SPELLINGS = (bare, flat_loops, flat_buffers, in_place, partly_bound)


def plans(func, target):
    return [(type(kernel.rule).__name__, kernel.plan) for kernel in lr.explain(func, target=target).kernels]


def differences(seed):
    """For each spelling that changes the seed's program: its name, its text, and both lists of plans."""
    case = make_case(seed)
    func = lr.parse(case.script)
    respelled = {spell.__name__: other for spell in SPELLINGS if (other := spell(func)).body != func.body}
    wanted = plans(func, case.target) if respelled else None
    for name, other in respelled.items():
        yield name, other.script(), wanted, plans(lr.parse(other.script()), case.target)


if __name__ == "__main__":
    tried, same = Counter(), Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[1]) + int(sys.argv[2])):
        for name, script, wanted, got in differences(seed):
            tried[name] += 1
            same[name] += wanted == got
            if wanted != got:
                print(f"# seed {seed}, {name}\n# {wanted}\n# {got}\n{script}", flush=True)
    print(*(f"{name}: {same[name]} of {count} keep their plans" for name, count in tried.items()), sep="\n")
