"""Reads the code around prim funcs, for the constants, helpers and imports that they use."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from looprules.tir.nodes import PrimFunc, Var
from looprules.tir.parser.expressions.interpreter import Interpreter, augmented, parameter_defaults
from looprules.tir.parser.expressions.values import Value
from looprules.tir.parser.expressions.vocabulary import MODULES, Namespace
from looprules.tir.parser.function.prim_func import read_function
from looprules.tir.parser.scope import Deferred, Scope, decorator_named, define_helper
from looprules.tir.parser.source import Refusal


@dataclass(frozen=True)
class Found:
    func: PrimFunc
    path: tuple[str, ...]  # the classes and functions around it, then its own name
    is_in_module: bool


@dataclass(frozen=True)
class Surroundings:
    """The code around prim funcs. It may be any Python: only what a prim func uses of it must make sense."""

    python: Interpreter
    constants: Mapping[str, object]
    path: tuple[str, ...] = ()
    is_module: bool = False

    def read(self, nodes: Sequence[ast.AST]) -> Iterator[Found]:
        python = self.python
        for node in nodes:
            match node:
                case ast.FunctionDef() if decorator_named(node, "prim_func"):
                    func = read_function(node, python.source, python.scope, python.budget)
                    yield Found(func, (*self.path, node.name), self.is_module)
                    self._unknown(node.name, "is a prim func, which another cannot call: make it a T.macro")
                case ast.FunctionDef():
                    self._define(node.name, define_helper(node, python.source, python.scope))
                    yield from self._inside_function(node).read(node.body)
                case ast.ClassDef():
                    self._unknown(node.name, "is a class, and the text is not executed")
                    is_module = decorator_named(node, "ir_module") is not None
                    yield from self._inside(node.name, is_module).read(node.body)
                case ast.Assign():
                    self._assign(node.targets, node.value)
                case ast.AnnAssign(value=ast.expr() as expr):
                    self._assign([node.target], expr)
                case ast.AugAssign():
                    self._assign([node.target], augmented(node))
                case ast.Import() | ast.ImportFrom():
                    self._import(node)
                case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name)))):
                    if isinstance(python.scope.names.get(name), Assigned):
                        self._unknown(name, "may be changed by a method call, and the text is not executed")
                case ast.Name(ctx=ast.Store()):
                    self._unknown(node.id, "gets its value when the file runs")
                case ast.If() | ast.For() | ast.While() | ast.Try() | ast.Match():
                    yield from self._read_branches(node)
                case ast.With() | ast.withitem() | ast.Tuple():
                    yield from self.read(list(ast.iter_child_nodes(node)))

    def _read_branches(self, node: ast.stmt) -> Iterator[Found]:
        """What an `if`, a loop or a `try` assigns is known in that arm, and unknown after it."""
        arms = [[getattr(node, "target", ast.Pass()), *getattr(node, "body", [])]]
        arms += [[case.pattern, *case.body] for case in getattr(node, "cases", [])]
        arms += [handler.body for handler in getattr(node, "handlers", [])]
        arms += [getattr(node, field, []) for field in ("orelse", "finalbody")]
        changed: dict[str, object] = {}
        for arm in arms:
            inside = replace(self, python=self.python.nested())
            yield from inside.read(arm)
            changed = inside.python.scope.names | changed
        for name, thing in changed.items():
            if isinstance(thing, Namespace):
                self._define(name, thing)
            elif name != "T":
                self._unknown(name, f"depends on what line {node.lineno} does when the file runs")

    def _inside(self, name: str, is_module: bool = False) -> Surroundings:
        return Surroundings(self.python.nested(), self.constants, (*self.path, name), is_module)

    def _inside_function(self, node: ast.FunctionDef) -> Surroundings:
        inside, defaults = self._inside(node.name), parameter_defaults(node.args)
        for arg in (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs):
            if arg.arg in defaults:
                inside._assign([ast.Name(arg.arg, ast.Store())], defaults[arg.arg])
            else:
                inside._unknown(arg.arg, f"is a parameter of `{node.name}`")
        return inside

    def _define(self, name: str, thing: object) -> None:
        if name not in self.constants:
            self.python.scope.names[name] = thing

    def _unknown(self, name: str, reason: str) -> None:
        def refuse() -> NoReturn:
            raise Refusal(f"`{name}` {reason}; to give it a value, pass it in `constants`")

        self._define(name, Deferred(refuse))

    def _assign(self, targets: Sequence[ast.expr], expr: ast.expr) -> None:
        scope = self.python.scope
        # The names that `expr` uses may be assigned again before it is worked out.
        used = {node.id for node in ast.walk(expr) if isinstance(node, ast.Name) and scope.owner(node.id)}
        python = replace(self.python, scope=Scope(scope, {name: scope.get(name) for name in used}))

        def assigned(target: ast.expr, name: str) -> Assigned:
            def compute() -> object:
                inner = python.nested()
                inner.bind(target, python.eval(expr))
                match result := inner.scope.names[name]:
                    case Value(expr=Var(name="", dtype=dtype)):
                        return Value(Var(name, dtype))
                return result

            return Assigned(compute)

        for target in targets:
            for node in ast.walk(target):
                match node:
                    case ast.Name(ctx=ast.Store()):
                        self._define(node.id, assigned(target, node.id))
                    case ast.Subscript(value=ast.Name(id=name)) | ast.Attribute(value=ast.Name(id=name)):
                        if isinstance(scope.get(name), Assigned):
                            self._unknown(name, "is changed in place, and the text is not executed")

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                thing: object = MODULES.get(alias.name if alias.asname else name)
            else:
                thing = MODULES[node.module].members.get(alias.name) if node.module in MODULES else None
            if thing is not None:
                self._define(name, thing)
            elif name != "T":
                self._unknown(name, "is imported, and the text is not executed")


class Assigned(Deferred):
    """A name that the code around a prim func assigns."""
