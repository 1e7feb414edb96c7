"""Reads the statements of a prim func."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from looprules.tir.attrs import Attrs
from looprules.tir.build import negate
from looprules.tir.limits import MAX_BLOCKS
from looprules.tir.nodes import (
    BLOCK_AXES,
    FALSE,
    TRUE,
    Alloc,
    Assert,
    Binary,
    Block,
    Body,
    Const,
    Expr,
    If,
    Let,
    Loop,
    While,
)
from looprules.tir.parser.expressions.builder import Frame, building, current_body
from looprules.tir.parser.expressions.constructs import (
    Annotate,
    Assume,
    Barrier,
    BlockStart,
    Grid,
    Hint,
    InitStart,
    Launch,
    Range,
    Where,
    regions,
)
from looprules.tir.parser.expressions.interpreter import augmented, construct_name, starred_position
from looprules.tir.parser.expressions.values import Value, as_text, condition, describe, value
from looprules.tir.parser.function.assignments import assign, declare, snapshot
from looprules.tir.parser.function.drafts import BlockDraft, BodyDraft
from looprules.tir.parser.function.reassigned import reassigned_locals
from looprules.tir.parser.scope import Helper, define_helper
from looprules.tir.parser.source import MISTAKES, Refusal
from looprules.tir.visit import buffers_read, buffers_written, loads, map_exprs, statements


def read_body(body: BodyDraft, nodes: Sequence[ast.stmt]) -> Body:
    _add_statements(body, nodes)
    return tuple(body.stmts)


def _add_statements(body: BodyDraft, nodes: Sequence[ast.stmt]) -> None:
    with building(body):
        for position, node in enumerate(nodes):
            try:
                body.python.budget.spend()
                if launch := _statement(body, node):
                    target = node.targets[0] if isinstance(node, ast.Assign) else None
                    _launch(body, launch, target, partial(_add_statements, nodes=nodes[position + 1 :]))
                    return
            except MISTAKES as error:
                raise body.python.source.error(node, str(error)) from error.__cause__


def _statement(body: BodyDraft, node: ast.stmt) -> Launch | None:
    """A launch that it gives back holds the statements that follow."""
    python = body.python
    match node:
        case ast.Assign():
            if isinstance(thing := python.eval(node.value), Launch) and len(node.targets) == 1:
                return thing
            assign(body, node.targets, thing)
        case ast.AugAssign():
            assign(body, [node.target], python.eval(augmented(node)))
        case ast.AnnAssign():
            declare(body, node)
        case ast.For(orelse=[_, *_]) | ast.While(orelse=[_, *_]):
            raise Refusal("a loop's `else` is not supported")
        case ast.For():
            _for(body, node)
        case ast.With():
            _with(body, node.items, node.body)
        case ast.If():
            _if(body, node)
        case ast.While():
            test = condition(python.eval(node.test))
            body.emit(While(test.expr, read_body(body.nested(), node.body)))
        case ast.Assert():
            test = condition(python.eval(node.test))
            _assert(body, test.expr, _message(python.eval(node.msg)) if node.msg else "")
        case ast.Pass() | ast.Expr(value=ast.Constant()):
            pass
        case ast.Expr():
            return _expression(body, node.value)
        case ast.FunctionDef():
            python.scope.names[node.name] = define_helper(node, python.source, python.scope)
        case ast.Return():
            raise Refusal("`return` is not supported in a prim func: store the result in an output parameter")
        case ast.Break() | ast.Continue():
            raise Refusal(f"{construct_name(node)} is not supported: put the rest of the loop under an `if`")
        case _:
            raise Refusal(f"{construct_name(node)} is not supported in a prim func")
    return None


def _for(body: BodyDraft, node: ast.For) -> None:
    loops = body.python.eval(node.iter)
    if isinstance(loops, tuple | list):
        for item in loops:
            body.python.bind(node.target, item)
            _add_statements(body, node.body)
        return
    if not isinstance(loops, Range | Grid):
        raise Refusal(f"a loop runs over `range`, `T.grid` or the like, not over {describe(loops)}")
    ranges = loops.ranges if isinstance(loops, Grid) else (loops,)
    # `for axes in T.grid(a, b)` names all the variables at once, as `*axes` does.
    target = node.target
    is_packed = isinstance(target, ast.Name) and len(ranges) != 1
    alone = ast.Starred(target) if is_packed else target
    targets = target.elts if isinstance(target, ast.Tuple | ast.List) else [alone]
    plain = (part.value if isinstance(part, ast.Starred) else part for part in targets)
    names = [part.id for part in plain if isinstance(part, ast.Name)]
    is_named = len(names) == len(targets)
    if is_named and (star := starred_position(targets)) is not None:
        names[star : star + 1] = [f"{names[star]}{i}" for i in range(len(ranges) - len(names) + 1)]
    if not is_named or len(names) != len(ranges):
        raise body.python.source.error(node.target, f"expected {len(ranges)} names here, one for each loop")

    def read(inside: BodyDraft, meanings: list[Value]) -> None:
        inside.python.bind(target, meanings[0] if targets == [target] else tuple(meanings))
        _add_statements(inside, node.body)

    _loops(body, names, ranges, read)


def _loops(
    body: BodyDraft, names: list[str], ranges: Sequence[Range], read: Callable[[BodyDraft, list[Value]], None]
) -> None:
    """Adds a nest of loops. `read` fills the innermost body, given what the loops' names mean."""
    levels, spans = [body], []
    for name, loop in zip(names, ranges, strict=True):
        start = value(snapshot(body, f"{name}_start", loop.start)).expr
        step = value(snapshot(body, f"{name}_step", loop.step)).expr
        spans.append(body.function.ranges.loop(name, loop, start, step))
        levels.append(levels[-1].nested())
        levels[-1].in_thread_loop |= loop.thread in BLOCK_AXES
    read(levels[-1], [Value(span.meaning) for span in spans])
    inner = tuple(levels[-1].stmts)
    for level, span, loop in reversed(list(zip(levels, spans, ranges, strict=False))):
        level.emit(Loop(span.var, span.extent, inner, loop.kind, loop.thread, loop.annotations))
        inner = (level.stmts[-1],)


def _launch(
    body: BodyDraft, launch: Launch, target: ast.expr | None, read: Callable[[BodyDraft], None]
) -> None:
    """The loop's variable goes by the name `target`, and by those of its `T.env_thread`."""
    if not isinstance(target, ast.Name | None):
        raise Refusal("`T.launch_thread` gives one variable, which only a name can take")
    names = [target.id] if target else []
    scope = body.python.scope if launch.thread else None
    while scope is not None:
        names += [name for name, thing in scope.names.items() if thing is launch.thread]
        scope = scope.parent

    def read_inside(inside: BodyDraft, meanings: list[Value]) -> None:
        inside.python.scope.names |= dict.fromkeys(names, meanings[0])
        read(inside)

    _loops(body, [names[0] if names else "thread"], [launch.loop], read_inside)


def _if(body: BodyDraft, node: ast.If) -> None:
    test = body.python.eval(node.test)
    is_on_host = (
        body.is_top_level and isinstance(test, Value) and not loads(test.expr) and _launches(body, [node])
    )
    if not isinstance(test, Value) or (is_on_host and isinstance(test.expr, Const)):
        _add_statements(body, node.body if test else node.orelse)
        return
    chosen = condition(test).expr
    then, otherwise = (read_body(body.nested(), arm) for arm in (node.body, node.orelse))
    if is_on_host and not any(isinstance(stmt, Let | Alloc) for stmt in then + otherwise):
        body.stmts += [If(chosen, (stmt,)) for stmt in then] + [
            If(negate(chosen), (stmt,)) for stmt in otherwise
        ]
    else:
        body.emit(If(chosen, then, otherwise))


def _launches(body: BodyDraft, nodes: Sequence[ast.stmt]) -> bool:
    """TOPI puts launches under blocks and `if`s that run on the host. Here each is a top-level statement."""
    lines = body.python.source.lines[nodes[0].lineno - 1 : nodes[-1].end_lineno]
    return any(".launch_thread(" in line.partition("#")[0] for line in lines)


def _message(thing: object) -> str:
    match thing:
        case (str(), list() as parts):  # how TVM prints it: `("RuntimeError", ["text"])`
            return "".join(map(as_text, parts))
    return as_text(thing)


def _assert(body: BodyDraft, test: Expr, message: str) -> None:
    if body.is_top_level and test == FALSE:
        raise Refusal(f"this assertion fails{': ' if message else ''}{message}")
    if body.is_top_level and not loads(body.hoisted(test)):
        if test != TRUE:
            body.function.assumptions.append(body.hoisted(test))
    else:
        body.emit(Assert(test, message))


def _with(body: BodyDraft, items: Sequence[ast.withitem], nodes: Sequence[ast.stmt]) -> None:
    start, target = body.python.eval(items[0].context_expr), items[0].optional_vars
    rest = (
        [ast.copy_location(ast.With(list(items[1:]), list(nodes)), items[1].context_expr)]
        if items[1:]
        else nodes
    )
    if isinstance(start, Launch):
        _launch(body, start, target, partial(_add_statements, nodes=rest))
    elif target:
        raise Refusal("only `with T.launch_thread(...)` takes an `as`")
    elif isinstance(start, Hint):
        _add_statements(body, rest)
    elif isinstance(start, Frame):
        with start:
            _add_statements(cast(BodyDraft, current_body()), rest)
    elif isinstance(start, BlockStart):
        _block(body, start.name, rest)
    elif isinstance(start, InitStart):
        block = body.enclosing_block("T.init")
        if block.init is not None:
            raise Refusal("a block has only one T.init")
        block.init = _init(body, rest)
    else:
        raise Refusal(f"a `with` takes T.block(...), T.init() or T.launch_thread(...), not {describe(start)}")


def _init(body: BodyDraft, nodes: Sequence[ast.stmt]) -> Body:
    """The init runs before the block's body, so it cannot see the locals that are written above it."""
    init = read_body(body.nested(), nodes)
    above = body.nested()
    for stmt in body.stmts:
        if isinstance(stmt, Let):
            above.emit(stmt)
    return map_exprs(init, above.hoisted) if above.stmts else init


def _block(body: BodyDraft, name: str, nodes: Sequence[ast.stmt]) -> None:
    body.function.blocks += 1
    if body.function.blocks > MAX_BLOCKS:
        raise Refusal(f"the function has more blocks than the limit of {MAX_BLOCKS:,}")
    draft = BlockDraft()
    inside = body.nested(draft)
    is_wrapper = body.is_top_level and _launches(body, nodes)
    inside.is_top_level = is_wrapper or (name == "root" and body.depth == 0)
    if inside.is_top_level:
        inside.definitions = body.definitions
    stmts = read_body(inside, nodes)
    if inside.is_top_level and not (draft.iters or draft.predicates or draft.init):
        body.function.attrs |= draft.attrs
        body.stmts += stmts
        return
    predicate: Expr = TRUE
    for test in draft.predicates:
        predicate = test if predicate == TRUE else Binary("and", predicate, test)
    header = Block(name, tuple(draft.iters), (), draft.init or (), predicate, Attrs(draft.attrs))
    if allocated := {stmt.buffer for stmt in stmts if isinstance(stmt, Alloc)}:
        for buffer in (*buffers_read(header), *buffers_written(header)):
            if buffer in allocated:
                raise Refusal(
                    f"`{buffer.name}` is made in this block's body, but T.init, T.where and T.axis come "
                    "before the body: make it outside the block"
                )
    body.emit(replace(header, body=stmts))


def _expression(body: BodyDraft, node: ast.expr) -> Launch | None:
    python = body.python
    if isinstance(node, ast.Call):
        callee = python.eval(node.func)
        if callee is regions:
            return None
        if isinstance(callee, Helper) and callee.is_macro and isinstance(callee.node, ast.FunctionDef):
            inside = python.enter(callee, *python.arguments(node))
            if callee.node not in body.function.macros:
                body.function.macros.add(callee.node)
                body.function.reassigned |= reassigned_locals(callee.node.body)
            with python.budget:
                _add_statements(replace(body, python=inside), callee.node.body)
            return None
    match result := python.eval(node):
        case Where():
            body.enclosing_block("T.where").predicates.append(body.hoisted(result.condition.expr))
        case Annotate(on_block=True) if not (body.is_top_level and body.block is None):
            body.enclosing_block("T.block_attr").attrs |= result.attrs
        case Annotate():
            body.function.attrs |= result.attrs
        case Assume():
            # Elsewhere it is a hint about values that no call could check, and is safe to forget.
            if body.is_top_level and not loads(body.hoisted(result.condition.expr)):
                _assert(body, result.condition.expr, "")
        case Launch():
            return result
        case Barrier():
            _check_barrier(body)
        case None | Hint():
            pass
        case _:
            raise Refusal(f"this statement does nothing with {describe(result)}")
    return None


def _check_barrier(body: BodyDraft) -> None:
    """Between thread loops a barrier says what their order says already, and lowering puts it back."""
    if body.in_thread_loop and not any(
        isinstance(s, Loop) and s.thread for s in statements(tuple(body.stmts[-1:]))
    ):
        raise Refusal(
            "a barrier (`T.tvm_storage_sync`) inside one thread loop is not supported: end the loop here, "
            "and start another on the same axis"
        )
