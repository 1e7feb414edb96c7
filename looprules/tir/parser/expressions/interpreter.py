"""Evaluates a script's Python expressions, and the helpers that they call, from the syntax tree.

An expression gives either a Python constant or one of the objects of `values` and `constructs`. The only
real code that it can reach is the vocabulary, and what the caller handed over.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from looprules.errors import ParseError
from looprules.tir.dtypes import DType
from looprules.tir.literals import NamedInt
from looprules.tir.nodes import Load
from looprules.tir.operators import Operators
from looprules.tir.parser.expressions import arithmetic, intrinsics
from looprules.tir.parser.expressions.builder import Frame
from looprules.tir.parser.expressions.constructs import Range
from looprules.tir.parser.expressions.values import Alias, Value, View, as_text, binary, describe, value
from looprules.tir.parser.expressions.vocabulary import MODULES, TIR, TIRX, Namespace, items
from looprules.tir.parser.scope import Budget, Deferred, Helper, Mutable, Scope, define_helper
from looprules.tir.parser.source import MISTAKES, Refusal, Source

ITEMS_PER_STEP = 32  # of a large result, which costs more to handle than a small one
ATTRIBUTES: dict[type, tuple[str, ...]] = {
    Value: ("dtype", "astype"),
    View: ("dtype", "shape", "name"),
    str: ("startswith", "endswith", "lower", "upper"),
    **dict.fromkeys((int, NamedInt), ("bit_length",)),
    dict: ("get",),
    **dict.fromkeys((bool, float, tuple, list, slice, type(None)), ()),
}
# fmt: off
CONSTRUCT_NAMES = {
    "NamedExpr": "`:=`", "Starred": "`*` here", "Set": "a set", "SetComp": "a set comprehension",
    "DictComp": "a dict comprehension", "ClassDef": "`class`", "Delete": "`del`", "ImportFrom": "`import`",
    "AsyncFunctionDef": "`async def`", "AsyncFor": "`async for`", "AsyncWith": "`async with`",
    "YieldFrom": "`yield from`", "TryStar": "`try`", "Expr": "a statement that is only an expression",
    "Subscript": "a store", "Attribute": "assigning to an attribute", "AnnAssign": "this annotation",
}
# fmt: on


def construct_name(node: ast.AST) -> str:
    """The syntax of `node` as a user would call it. Most nodes are named after their keyword."""
    kind = type(node).__name__
    return CONSTRUCT_NAMES.get(kind, f"`{kind.lower()}`")


@dataclass(frozen=True)
class Interpreter:
    source: Source
    scope: Scope
    budget: Budget
    is_2026: bool = False

    def nested(self) -> Interpreter:
        return Interpreter(self.source, Scope(self.scope), self.budget, self.is_2026)

    def eval(self, node: ast.expr) -> Any:
        try:
            result = self._eval(node)
            size = result.size if isinstance(result, Value) else arithmetic.weigh(result)
            self.budget.spend(1 + size // ITEMS_PER_STEP)
        except MISTAKES as error:
            raise self.source.error(node, str(error)) from error.__cause__
        except RecursionError:
            raise self.source.error(node, "this expression is nested past the limit") from None
        return result

    def _eval(self, node: ast.expr) -> object:
        match node:
            case ast.Name():
                return self.lookup(node.id)
            case ast.Constant(value=int() | float() | str() | None):
                return node.value
            case ast.Constant():
                raise Refusal(f"a literal of type {type(node.value).__name__} is not supported")
            case ast.Attribute():
                return self._attribute(self.eval(node.value), node.attr)
            case ast.Call():
                return self._call(node)
            case ast.BinOp():
                return arithmetic.apply(node.op, self.eval(node.left), self.eval(node.right))
            case ast.Subscript():
                return self._item(self.eval(node.value), self.eval(node.slice))
            case ast.Tuple():
                return tuple(self._spread(node.elts))
            case ast.List():
                return self._spread(node.elts)
            case ast.UnaryOp():
                return arithmetic.apply_unary(node.op, self.eval(node.operand))
            case ast.BoolOp():
                return self._connect(isinstance(node.op, ast.And), map(self.eval, node.values))
            case ast.Compare():
                return self._connect(True, self._comparisons(node))
            case ast.IfExp():
                test = self.eval(node.test)
                if isinstance(test, Value):
                    return intrinsics.select(test, self.eval(node.body), self.eval(node.orelse))
                return self.eval(node.body if test else node.orelse)
            case ast.Slice():
                return slice(*(part and self.eval(part) for part in (node.lower, node.upper, node.step)))
            case ast.Dict():
                result: dict[object, object] = {}
                for key, entry in zip(node.keys, node.values, strict=True):
                    result.update({self.eval(key): self.eval(entry)} if key else self.eval(entry))
                return result
            case ast.ListComp() | ast.GeneratorExp():
                return list(self.nested()._comprehension(node.elt, node.generators))
            case ast.JoinedStr():
                return "".join(map(self.eval, node.values))
            case ast.FormattedValue(format_spec=None):
                return as_text(self.eval(node.value))
            case ast.FormattedValue():
                raise Refusal("a format specification in an f-string is not supported")
            case ast.Lambda():
                return Helper(node, self.source, self.scope)
        raise Refusal(f"{construct_name(node)} is not supported in a script")

    def lookup(self, name: str) -> object:
        owner = self.scope.owner(name)
        if owner is None:
            raise Refusal(f"`{name}` is not defined here: if it is a constant, pass it in `constants`")
        found = owner.names[name]
        if isinstance(found, Value | View):
            return found
        if isinstance(found, Mutable):
            return Value(Load(found.buffer, ()))
        if isinstance(found, Deferred):
            result = found.compute()
            found.compute = lambda: result
            found = result
        return self._adopt(found)

    def _adopt(self, thing: object) -> object:
        """What a script makes of an object of the caller's."""
        if isinstance(thing, ModuleType) and MODULES.get(thing.__name__) in (TIR, TIRX):
            thing = MODULES[thing.__name__]
        if isinstance(thing, Operators | TypeVar):
            return value(thing)
        if isinstance(thing, np.generic):
            return thing.item()
        return TIRX if thing is TIR and self.is_2026 else thing

    def _attribute(self, base: object, name: str) -> object:
        if isinstance(base, Namespace):
            return base.member(name)
        if isinstance(base, dict) and name in ("keys", "values", "items"):
            return lambda: list(getattr(base, name)())
        if isinstance(base, View) and name in ("data", "access_ptr", "elem_offset", "strides"):
            raise Refusal(
                f"a buffer's `.{name}` is not supported: there are no pointers, so index the buffer"
            )
        if type(base) in ATTRIBUTES:
            allowed = name in ATTRIBUTES[type(base)]
        else:
            allowed = not _is_the_parsers(type(base)) and not name.startswith("_") and hasattr(base, name)
        if not allowed:
            raise Refusal(f"{describe(base)} has no attribute `{name}` in a script")
        return self._adopt(getattr(base, name))

    def _item(self, base: Any, key: object) -> object:
        if not hasattr(base, "__getitem__"):
            raise Refusal(f"cannot index {describe(base)}")
        try:
            return self._adopt(base[key])
        except LookupError:
            raise Refusal(f"there is no item {describe(key)} in {describe(base)}") from None

    def _spread(self, nodes: Sequence[ast.expr]) -> list[object]:
        result: list[object] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                result += self.iterate(node.value)
            else:
                result.append(self.eval(node))
        return result

    def iterate(self, node: ast.expr) -> list[object]:
        return self._listed(self.eval(node))

    def _listed(self, thing: object) -> list[object]:
        result = items(thing)
        self.budget.spend(len(result))
        return result

    def _comparisons(self, node: ast.Compare) -> Iterator[object]:
        left = self.eval(node.left)
        for op, comparator in zip(node.ops, node.comparators, strict=True):
            right = self.eval(comparator)
            yield arithmetic.apply(op, left, right)
            left = right

    def _connect(self, is_and: bool, parts: Iterator[object]) -> object:
        """`and` or `or`. A constant that decides it ends it, as in Python; other constants drop out."""
        result: object = None
        for part in parts:
            is_number = isinstance(part, Value) and part.expr.dtype is not DType.BOOL
            if is_number or (isinstance(result, Value) and not isinstance(part, Value | bool)):
                raise Refusal("`and` and `or` take conditions: compare the number, or use T.if_then_else")
            if isinstance(part, Value):
                result = (
                    binary("and" if is_and else "or", result, part) if isinstance(result, Value) else part
                )
            elif bool(part) != is_and:
                return part
            elif not isinstance(result, Value):
                result = part
        return result

    def _comprehension(self, element: ast.expr, clauses: Sequence[ast.comprehension]) -> Iterator[object]:
        if not clauses:
            yield self.eval(element)
            return
        for item in self.iterate(clauses[0].iter):
            self.bind(clauses[0].target, item)
            if all(self.eval(test) for test in clauses[0].ifs):
                yield from self._comprehension(element, clauses[1:])

    def unpack(self, target: ast.expr, thing: object) -> list[tuple[ast.expr, object]]:
        """Pairs each part of an assignment's target with its part of `thing`."""
        if not isinstance(target, ast.Tuple | ast.List):
            return [(target, thing)]
        if isinstance(thing, Alias):
            thing = [Alias(part) for part in items(thing.target)]
        parts = thing if isinstance(thing, tuple | list) else [thing]
        if (star := starred_position(target.elts)) is not None and len(parts) >= len(target.elts) - 1:
            end = len(parts) - len(target.elts[star + 1 :])
            parts = [*parts[:star], list(parts[star:end]), *parts[end:]]
        if len(parts) != len(target.elts):
            raise self.source.error(
                target, f"there are {len(target.elts)} names here for {len(parts)} values"
            )
        names = (name.value if isinstance(name, ast.Starred) else name for name in target.elts)
        return [pair for name, part in zip(names, parts, strict=True) for pair in self.unpack(name, part)]

    def bind(self, target: ast.expr, thing: object) -> None:
        """An assignment as Python does it, which builds no statement."""
        for name, part in self.unpack(target, thing):
            if not isinstance(name, ast.Name):
                raise self.source.error(
                    name, f"{construct_name(name)} is not supported in a helper: use T.macro"
                )
            self.scope.names[name.id] = part.target if isinstance(part, Alias) else part

    # Calls

    def arguments(self, node: ast.Call) -> tuple[list[object], dict[str, object]]:
        keywords: dict[str, object] = {}
        for keyword in node.keywords:
            given = self.eval(keyword.value)
            keywords.update({keyword.arg: given} if keyword.arg else given)
        return self._spread(node.args), keywords

    def _call(self, node: ast.Call) -> object:
        callee = self.eval(node.func)
        args, keywords = self.arguments(node)
        if isinstance(callee, Helper):
            inside = self.enter(callee, args, keywords)
            with self.budget:
                if isinstance(callee.node, ast.Lambda):
                    return inside.eval(callee.node.body)
                return next(inside._returns(callee.node.body), None)
        if not callable(callee):
            raise Refusal(f"cannot call {describe(callee)}")
        args = [self._listed(arg) if isinstance(arg, Range) else arg for arg in args]
        try:
            return self._adopt(callee(*args, **keywords))
        except (ParseError, RecursionError):
            raise
        except Exception as error:
            name = ast.unparse(node.func)
            if _is_the_parsers(callee):
                # Python's message about wrong arguments starts with a name that the script never sees.
                raise Refusal(f"`{name}`: {str(error).rpartition('() ')[2]}") from None
            raise Refusal(f"`{name}` raised {type(error).__name__}: {error}") from error

    def enter(self, helper: Helper, args: list[object], keywords: dict[str, object]) -> Interpreter:
        """An interpreter for the body of `helper`, with its parameters bound."""
        spec = helper.node.args
        positional = [arg.arg for arg in (*spec.posonlyargs, *spec.args)]
        names = positional + [arg.arg for arg in spec.kwonlyargs]
        bound: dict[str, object] = dict(zip(positional, args, strict=False))
        if spec.vararg:
            bound[spec.vararg.arg] = tuple(args[len(positional) :])
        elif len(args) > len(positional):
            raise Refusal(f"this function takes {len(positional)} arguments, but is given {len(args)}")
        if spec.kwarg:
            bound[spec.kwarg.arg] = {key: keywords.pop(key) for key in list(keywords) if key not in names}
        for key in keywords:
            if key not in names or key in bound:
                raise Refusal(f"this function cannot take `{key}=` here")
        bound |= keywords
        outside = replace(self, source=helper.source, scope=helper.scope)
        defaults = parameter_defaults(spec)
        for name in names:
            if name not in bound and name not in defaults:
                raise Refusal(f"this call lacks the argument `{name}`")
            if name not in bound:
                bound[name] = outside.eval(defaults[name])
        self.budget.spend(len(bound))
        return replace(outside, scope=Scope(helper.scope if helper.is_hygienic else self.scope, bound))

    def _returns(self, body: Sequence[ast.stmt]) -> Iterator[object]:
        """Runs a helper's statements, and yields at each `return`."""
        for node in body:
            try:
                self.budget.spend()
                yield from self._run(node)
            except MISTAKES as error:
                raise self.source.error(node, str(error)) from error.__cause__

    def _run(self, node: ast.stmt) -> Iterator[object]:
        match node:
            case ast.Return():
                yield node.value and self.eval(node.value)
            case ast.Assign():
                result = self.eval(node.value)
                for target in node.targets:
                    self.bind(target, result)
            case ast.AnnAssign(value=ast.expr() as expr):
                self.bind(node.target, self.eval(expr))
            case ast.AugAssign():
                self.bind(node.target, self.eval(augmented(node)))
            case ast.If():
                yield from self._returns(node.body if self.eval(node.test) else node.orelse)
            case ast.For(orelse=[]):
                for item in self.iterate(node.iter):
                    self.bind(node.target, item)
                    yield from self._returns(node.body)
            case ast.While(orelse=[]):
                while self.eval(node.test):
                    yield from self._returns(node.body)
            case ast.Assert():
                if not self.eval(node.test):
                    raise Refusal("this assertion fails")
            case ast.FunctionDef():
                self.scope.names[node.name] = define_helper(node, self.source, self.scope)
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Expr(value=ast.Call()):
                if (result := self.eval(node.value)) is not None:
                    raise Refusal(f"this statement does nothing with {describe(result)}")
            case ast.With(items=[ast.withitem(optional_vars=None) as item]):
                if not isinstance(frame := self.eval(item.context_expr), Frame):
                    raise Refusal("a helper's `with` takes T.If, T.Then or T.Else: for others use T.macro")
                with frame:
                    results = list(islice(self._returns(node.body), 1))
                yield from results
            case _:
                raise Refusal(f"{construct_name(node)} is not supported in a helper")


def _is_the_parsers(definition: object) -> bool:
    """Whether the parser defines this class or function. A built-in method has None for its module."""
    return str(getattr(definition, "__module__", None)).startswith("looprules.tir.parser.")


def starred_position(targets: Sequence[ast.expr]) -> int | None:
    return next((i for i, target in enumerate(targets) if isinstance(target, ast.Starred)), None)


def augmented(node: ast.AugAssign) -> ast.expr:
    """The `x + e` of `x += e`."""
    return ast.copy_location(ast.BinOp(node.target, node.op, node.value), node)


def parameter_defaults(spec: ast.arguments) -> dict[str, ast.expr]:
    positional = zip(reversed([*spec.posonlyargs, *spec.args]), reversed(spec.defaults), strict=False)
    pairs = [*positional, *zip(spec.kwonlyargs, spec.kw_defaults, strict=True)]
    return {arg.arg: default for arg, default in pairs if default is not None}
