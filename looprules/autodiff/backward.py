"""`grad`: from a function to its backward function."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.autodiff.dataflow import as_equations
from looprules.autodiff.equations import Equation
from looprules.autodiff.opening import prepared
from looprules.autodiff.outputs import copies, with_outputs_computed, with_outputs_given
from looprules.autodiff.reverse import adjoints
from looprules.autodiff.signature import chosen_inputs, gradient_of, with_sizes
from looprules.autodiff.simplify import inlined, is_cheap, only_moves, with_short_cycles
from looprules.autodiff.statements import as_statements
from looprules.errors import GradientError
from looprules.primitives.support.names import unique_name, with_unique_names
from looprules.tir.nodes import Block, Body, Buffer, PrimFunc, Stmt, Var
from looprules.tir.parser import Script, one_function
from looprules.tir.signature import outputs
from looprules.tir.visit import (
    buffers_read,
    buffers_written,
    map_accesses,
    replace_buffers,
    rewrite_stmts,
    variables,
)


def grad(func: Script, wrt: str | Iterable[str] | None = None) -> PrimFunc:
    """The backward function of `func`, by reverse mode.

    It takes those parameters of `func` that it needs, then the gradient `dY` of each float output `Y`, and stores
    the gradient `dX` of each input `X` that `wrt` names: by default, of every float array.
    """
    func = one_function(func)
    facts, results = function_facts(func), outputs(func)
    if not any(result.dtype.is_float for result in results):
        raise GradientError(f"cannot differentiate {func.name}: it has no float output")
    flow = as_equations(prepared(func))
    forward = inlined(flow.equations, results, facts, lambda equation, _: equation.buffer in flow.aliases)
    forward = with_short_cycles(inlined(forward, results, facts, only_moves), facts)

    read = {buffer for equation in forward for buffer in equation.reads}
    # One name cannot stand for an output both before and after the call.
    saved = [result for result in results if flow.before[result] not in read]
    forward = inlined(with_outputs_computed(forward, results, facts), results, facts, only_moves)

    taken = {param.name for param in func.params}
    inputs = chosen_inputs(func, wrt, flow.before, read)
    seeds = {result: gradient_of(result, func, taken) for result in results if result.dtype.is_float}
    old: dict[Buffer | Var, Buffer] = dict(flow.before.items())
    gradients = {old.get(param, param): gradient_of(param, func, taken) for param in inputs}
    roots = list(gradients.values())
    equations = [
        *with_outputs_given(forward, saved, facts),
        *adjoints(forward, seeds, gradients, saved, facts),
    ]
    equations = with_short_cycles(inlined(equations, roots, facts, only_moves), facts)
    for _ in range(2):  # Inlining one equation can leave an earlier one with a single use.
        equations = inlined(equations, roots, facts, is_cheap)
    body, temps = _written_in_place(equations, roots, facts)

    shapes = [extent for buffer in (*temps, *roots) for extent in buffer.shape]
    used: set[Buffer | Var] = {*variables(body), *(b for b in buffers_read(body) if b not in temps)}
    used.update(var for expr in (*shapes, *func.assumptions) for var in variables(expr))
    params = with_sizes([old[p] if old.get(p) in used else p for p in func.params], used, seeds.values())
    backward = PrimFunc(
        f"{func.name}_backward", (*params, *seeds.values(), *roots), body, tuple(temps), func.assumptions
    )
    return _named(backward)


def _written_in_place(
    equations: Sequence[Equation], roots: Sequence[Buffer], facts: Facts
) -> tuple[Body, list[Buffer]]:
    """The nests and their temporaries. One that a gradient only copies is that gradient from the start."""
    found = copies(equations, roots, facts)
    body, buffers = as_statements(
        [e for e in equations if all(e is not c.output for c in found.values())], facts
    )
    body = map_accesses(body, lambda e: found[e.buffer].place(e.indices) if e.buffer in found else e)
    return body, [buffer for buffer in buffers if buffer not in found and buffer not in roots]


def _named(func: PrimFunc) -> PrimFunc:
    """Each temporary with a name of its own, and each new block with that of its result."""
    taken, renamed = {param.name for param in func.params}, {}
    for temp in func.temps:
        renamed[temp] = Buffer(unique_name(temp.name, taken), temp.shape, temp.dtype)
        taken.add(renamed[temp].name)

    def name(stmt: Stmt) -> Body:
        written = buffers_written(stmt) if isinstance(stmt, Block) else []
        return (replace(stmt, name=written[-1].name) if isinstance(stmt, Block) and written else stmt,)

    body = rewrite_stmts(replace_buffers(func.body, renamed), name)
    return with_unique_names(replace(func, body=body, temps=tuple(renamed.values())))
