"""A shorter reciprocal for epilogues, in which every instruction counts."""

from __future__ import annotations

from dataclasses import replace

from looprules.tir.nodes import Binary, Call, Const, Expr


def shorten_reciprocal(expr: Expr) -> Expr:
    """A reciprocal takes four more instructions to get results below 2**-126 right, which a sigmoid can spare."""
    match expr:
        case Call("fast_reciprocal", (Binary("+", Const(1), Call("fast_exp")),)):
            return replace(expr, op="lr_rcp_flushed")
    return expr
