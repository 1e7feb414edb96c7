"""A cache copies every element, masked or not. That must not read a temporary where nothing has written it."""

from __future__ import annotations

from looprules.analysis.patterns.assignments import always_stored
from looprules.analysis.verify.initialization import is_filled
from looprules.primitives.support.sites import Site, find_block
from looprules.tir.nodes import Block, Buffer, Load, PrimFunc
from looprules.tir.visit import always_computed, own_exprs


def reads_around_holes(func: PrimFunc, block: str, buffer: Buffer) -> bool:
    """Whether `block` loads `buffer` only under a condition, and some of its elements may be unwritten."""
    site = find_block(func, block)
    parts = (part for stmt in site.stmt.body for expr in own_exprs(stmt) for part in always_computed(expr))
    return not any(isinstance(part, Load) and part.buffer is buffer for part in parts) and _has_holes(
        site, buffer
    )


def leaves_holes(func: PrimFunc, block: str, buffer: Buffer) -> bool:
    """Whether `block` stores to `buffer` only under a condition, and nothing has filled it before."""
    site = find_block(func, block)
    stored = always_stored(site.stmt.init) + always_stored(site.stmt.body)
    return not any(element.buffer is buffer for element in stored) and _has_holes(site, buffer)


def _has_holes(site: Site[Block], buffer: Buffer) -> bool:
    is_workspace = buffer.scope == "global" and buffer not in site.func.params
    return is_workspace and not is_filled(buffer, site.func, site.ancestor(0).position)
