"""What the primitives on scans share: finding one, and reading its state from elsewhere."""

from __future__ import annotations

from collections.abc import Mapping

from looprules.analysis.patterns.match_scan import Scan
from looprules.primitives.normalize.ssa import with_named_values
from looprules.primitives.support.cleanup import without_unused_locals
from looprules.primitives.support.refusals import Obstacle
from looprules.primitives.support.sites import Site
from looprules.primitives.support.stages import stage_at
from looprules.tir.nests import loop_chain
from looprules.tir.nodes import Block, Body, Expr, Load, Var


def scan_at(site: Site[Block]) -> Scan:
    """The scan of a block that is alone in a top-level nest, with its loops in the order of its iterators."""
    top, stage = site.ancestor(0), stage_at(site, scans=True)
    if stage.scan is None:
        raise Obstacle(
            "It is not a scan: it needs reduce iterators, and state whose order of updates matters."
        )
    steps = [it.value for it in site.stmt.iters if it.kind == "reduce" and isinstance(it.value, Var)]
    if steps != [loop.var for loop in loop_chain(top.stmt)[0] if loop.var in steps]:
        raise Obstacle("Its reduce iterators are not declared in the order of their loops.")
    return stage.scan


def given_state(body: Body, present: Mapping[Load, Expr]) -> Body:
    """`body` with the state in `present` read from those expressions, and not stored."""
    for element, value in present.items():
        body = with_named_values(body, element, value)
    return without_unused_locals(body)
