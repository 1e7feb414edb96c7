"""`@T.prim_func`, `@T.macro` and `@I.ir_module`: parsing from the source of live Python objects."""

from __future__ import annotations

import ast
import contextlib
import inspect
from collections.abc import Callable
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any, overload

from looprules.errors import ParseError
from looprules.tir.nodes import IRModule, PrimFunc
from looprules.tir.parser.expressions.vocabulary import BUILTINS
from looprules.tir.parser.function.prim_func import read_function
from looprules.tir.parser.scope import Budget, Helper, Scope
from looprules.tir.parser.source import Source


@overload
def prim_func(function: Callable[..., Any], /) -> PrimFunc: ...
@overload
def prim_func(
    *, private: bool = ..., s_tir: bool = ..., check_well_formed: bool = ...
) -> Callable[[Callable[..., Any]], PrimFunc]: ...
def prim_func(
    function: Callable[..., Any] | None = None,
    /,
    *,
    private: bool = False,
    s_tir: bool = False,
    check_well_formed: bool = True,
) -> PrimFunc | Callable[[Callable[..., Any]], PrimFunc]:
    """Parses the decorated function, with the Python names around it visible. The options are TVM's."""
    if function is None:
        return prim_func
    node, source, scope = _definition(function)
    return read_function(node, source, scope, Budget(source))


def macro(function: Callable[..., Any] | None = None, /, *, hygienic: bool = True) -> Any:
    """Makes a template of statements, which a prim func pastes in by calling it."""
    if function is None:
        return lambda function: macro(function, hygienic=hygienic)
    return Helper(*_definition(function), is_macro=True, is_hygienic=hygienic)


@overload
def ir_module(cls: type, /) -> IRModule: ...
@overload
def ir_module(*, s_tir: bool = ..., check_well_formed: bool = ...) -> Callable[[type], IRModule]: ...
def ir_module(
    cls: type | None = None, /, *, s_tir: bool = False, check_well_formed: bool = True
) -> IRModule | Callable[[type], IRModule]:
    """Collects the prim funcs of the decorated class. The options are TVM's."""
    if cls is None:
        return ir_module
    members = vars(cls).items() if isinstance(cls, type) else ()
    functions = {name: replace(func, name=name) for name, func in members if isinstance(func, PrimFunc)}
    if not functions:
        raise ParseError("@I.ir_module takes a class with at least one function marked @T.prim_func")
    return IRModule(functions)


def _definition(function: object) -> tuple[ast.FunctionDef, Source, Scope]:
    if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
        raise ParseError(f"expected a function defined with `def`, got {function!r}")
    code = function.__code__
    try:
        lines, first_line = inspect.getsourcelines(code)
    except OSError:
        lines, first_line = [], 1
    source = Source("".join(lines), code.co_filename, first_line)
    match source.tree.body:
        case [ast.FunctionDef() as node] if node.name == code.co_name:
            return node, source, _visible_names(function)
    raise ParseError(
        f"Python has not kept the source of `{function.__name__}`, as happens at the prompt and in `exec`: "
        "put the function in a file, or give its text to looprules.parse"
    )


def _visible_names(function: FunctionType) -> Scope:
    """What the function's body and annotations can see. A name that only annotations use is in no closure."""
    names: dict[str, object] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            names[name] = cell.cell_contents
    code: CodeType = function.__code__
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if _defines(frame.f_code, code):
            code = frame.f_code
            if frame.f_locals is not function.__globals__:
                names = {**frame.f_locals, **names}
        frame = frame.f_back
    module = Scope(Scope(names=BUILTINS))
    module.names = function.__globals__  # not a copy: a macro may use what is defined after it
    return Scope(module, names)


def _defines(outer: CodeType, inner: CodeType) -> bool:
    return any(c is inner or (isinstance(c, CodeType) and _defines(c, inner)) for c in outer.co_consts)
