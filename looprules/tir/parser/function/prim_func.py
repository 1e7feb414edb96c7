"""Reads one prim func: its dialect, symbols and parameters, and then its body."""

from __future__ import annotations

import ast

from looprules.tir.attrs import Attrs
from looprules.tir.dtypes import DType
from looprules.tir.nodes import Buffer, PrimFunc, Var
from looprules.tir.parser.expressions.constructs import BufferSpec, HandleType
from looprules.tir.parser.expressions.interpreter import Interpreter
from looprules.tir.parser.expressions.intrinsics import ScalarType
from looprules.tir.parser.expressions.values import Value, View, describe
from looprules.tir.parser.function.assignments import annotated_type
from looprules.tir.parser.function.buffers import Handle, declared_shape, make_buffer, with_strides
from looprules.tir.parser.function.drafts import BodyDraft, FunctionDraft
from looprules.tir.parser.function.reassigned import reassigned_locals
from looprules.tir.parser.function.statements import read_body
from looprules.tir.parser.function.thread_locals import index_by_thread
from looprules.tir.parser.scope import Budget, Scope, decorator_named
from looprules.tir.parser.source import MISTAKES, Refusal, Source
from looprules.tir.signature import symbols
from looprules.tir.visit import declared_variables, variables


def read_function(node: ast.FunctionDef, source: Source, scope: Scope, budget: Budget) -> PrimFunc:
    python = Interpreter(source, Scope(scope), budget, _is_2026(node, source))
    try:
        return _function(node, python)
    except MISTAKES as error:
        raise source.error(node, str(error)) from error.__cause__
    except RecursionError:
        raise source.error(node, "this function is nested past the limit") from None


def _is_2026(node: ast.FunctionDef, source: Source) -> bool:
    decorator = decorator_named(node, "prim_func")
    if isinstance(decorator, ast.Call) and any(option.arg == "s_tir" for option in decorator.keywords):
        return True
    text = "\n".join(source.lines[node.lineno - 1 : node.end_lineno])
    return ".sblock" in text and any(getattr(part, "attr", "") == "sblock" for part in ast.walk(node))


def _function(node: ast.FunctionDef, python: Interpreter) -> PrimFunc:
    for name in python.source.type_parameters.get(node.lineno, ()):
        python.scope.names[name] = Value(Var(name, DType.INT64))
    draft = FunctionDraft(reassigned=reassigned_locals(node.body))
    body = BodyDraft(draft, python, is_top_level=True)
    # The header may use a symbol that the body declares.
    read_body(body, [stmt for stmt in node.body if _declares_symbols(stmt)])
    params = _parameters(node, python)
    stmts = read_body(body, [stmt for stmt in node.body if not _declares_symbols(stmt)])
    func = PrimFunc(
        node.name,
        tuple(_matched(param, python.source) for param in params),
        stmts,
        tuple(draft.temps),
        tuple(draft.assumptions),
        Attrs(draft.attrs),
    )
    _check_symbols(func, node, python.source)
    return index_by_thread(func)


def _declares_symbols(node: ast.stmt | ast.expr) -> bool:
    match node:
        case ast.Assign(value=ast.Tuple(elts=parts)):
            return all(map(_declares_symbols, parts))
        case ast.Assign():
            return _declares_symbols(node.value)
        case ast.Call(func=ast.Attribute(attr="int32" | "int64"), args=[]):
            return True
        case ast.Call(func=ast.Attribute(attr="var"), args=[ast.Constant()]):
            return True
    return False


def _parameters(node: ast.FunctionDef, python: Interpreter) -> list[Buffer | Var | Handle]:
    spec = node.args
    for extra in (spec.vararg, spec.kwarg, *spec.kwonlyargs, *spec.defaults):
        if extra is not None:
            raise python.source.error(extra, "a prim func takes only positional parameters, without defaults")
    args = [*spec.posonlyargs, *spec.args]
    params: dict[str, Buffer | Var | Handle] = {}
    # Scalars first, since any shape may use them.
    for arg in sorted(args, key=_may_be_a_buffer):
        try:
            if arg.arg in params:
                raise Refusal(f"there are two parameters named `{arg.arg}`")
            param = params[arg.arg] = _parameter(arg, python)
        except MISTAKES as error:
            raise python.source.error(arg, str(error)) from error.__cause__
        if isinstance(param, Var):
            python.scope.names[arg.arg] = Value(param)
    for name, param in params.items():
        if not isinstance(param, Var):
            python.scope.names[name] = View.of(param) if isinstance(param, Buffer) else param
    return [params[arg.arg] for arg in args]


def _may_be_a_buffer(arg: ast.arg) -> bool:
    match arg.annotation:
        case ast.Attribute(attr=name) | ast.Call(func=ast.Attribute(attr=name)):
            return name == "Buffer"
    return True


def _parameter(arg: ast.arg, python: Interpreter) -> Buffer | Var | Handle:
    match annotation := arg.annotation and annotated_type(python.eval(arg.annotation)):
        case ScalarType():
            return Var(arg.arg, annotation.dtype)
        case HandleType():
            return Handle(arg)
        case BufferSpec(construct="Buffer"):
            shape = [extent.expr for extent in declared_shape(annotation, python)]
            return with_strides(
                make_buffer(arg.arg, annotation, shape), annotation, python, lambda expr: expr
            )
    found = "has no annotation" if arg.annotation is None else f"is annotated with {describe(annotation)}"
    raise Refusal(
        f"`{arg.arg}` {found}: use T.Buffer(shape, dtype), T.handle or a scalar type such as T.int32"
    )


def _matched(param: Buffer | Var | Handle, source: Source) -> Buffer | Var:
    if not isinstance(param, Handle):
        return param
    if param.buffer is None:
        name = param.node.arg
        raise source.error(
            param.node, f"`{name}` has no shape: add `X = T.match_buffer({name}, shape, dtype)`"
        )
    return param.buffer


def _check_symbols(func: PrimFunc, node: ast.FunctionDef, source: Source) -> None:
    """Every variable must get its value from somewhere."""
    bound = {*symbols(func), *declared_variables(func.body)}
    outer = (*func.assumptions, *(extent for temp in func.temps for extent in temp.shape))
    for var in (*variables(func.body), *(var for expr in outer for var in variables(expr))):
        if var not in bound:
            mentions = (part for part in ast.walk(node) if isinstance(part, ast.Name) and part.id == var.name)
            raise source.error(
                next(mentions, node),
                f"nothing gives the symbol `{var.name}` a value: "
                "use it in a parameter's shape, or make it a scalar parameter",
            )
