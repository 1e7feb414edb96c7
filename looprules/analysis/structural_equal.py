"""Whether two functions are the same program, for tests that compare a schedule with a golden one.

The second function is read in terms of the first: its variables and buffers are paired with the first's as
they are declared, and each of its expressions is translated before it is compared.
"""

from __future__ import annotations

import difflib
from collections.abc import Sequence, Sized
from dataclasses import replace
from typing import NoReturn

from looprules.analysis.arith.facts import Facts
from looprules.errors import Error
from looprules.tir.attrs import Attrs
from looprules.tir.build import as_int, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    Alloc,
    Assert,
    Binary,
    Block,
    Body,
    Buffer,
    Call,
    Cast,
    Effect,
    Expr,
    If,
    IRModule,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Store,
    Var,
    While,
)
from looprules.tir.parser import parse
from looprules.tir.parser.files import HasScript
from looprules.tir.signature import buffer_params, sizes
from looprules.tir.strides import strides_of
from looprules.tir.visit import buffers_read, buffers_written, loads, operands, rewrite, substitute


class NotEqualError(Error, AssertionError):
    """Two functions or modules differ. Test runners show it as a failed assertion."""


def structural_equal(a: HasScript | str, b: HasScript | str) -> bool:
    """Whether two functions, or two modules, are the same program.

    Names, the order of temporaries and the width of index arithmetic do not count. Index expressions and
    conditions are equal if they are proved so within the ranges of the loops around them.
    """
    return _first_difference(parse(a), parse(b)) is None


def assert_structural_equal(a: HasScript | str, b: HasScript | str) -> None:
    """Unless `structural_equal(a, b)`, raises an error that shows the first difference and a diff."""
    first, second = parse(a), parse(b)
    if (difference := _first_difference(first, second)) is not None:
        lines = (first.script().splitlines(), second.script().splitlines())
        diff = "\n".join(difflib.unified_diff(*lines, "first", "second", lineterm=""))
        raise NotEqualError(f"{difference}\n\n{diff}")


def _first_difference(a: PrimFunc | IRModule, b: PrimFunc | IRModule) -> str | None:
    if isinstance(a, PrimFunc) and isinstance(b, PrimFunc):
        pairs = [(a, b)]
    elif isinstance(a, PrimFunc) or isinstance(b, PrimFunc):
        return "one is a function, and the other is a module"
    elif len(a) != len(b):
        return f"the modules differ in their number of functions: {len(a)} against {len(b)}"
    else:
        # Functions pair by name where they can, and otherwise in order.
        others = iter(func for name, func in b.items() if name not in a)
        pairs = [(func, b[name] if name in b else next(others)) for name, func in a.items()]
    try:
        for first, second in pairs:
            Comparison(first).function(second)
    except NotEqualError as difference:
        return str(difference)
    return None


class Comparison:
    """Walks two functions together, and raises `NotEqualError` at the first difference."""

    def __init__(self, func: PrimFunc) -> None:
        self.func = func
        self.facts = Facts.of(func)
        self.vars: dict[Var, Expr] = {}
        self.buffers: dict[Buffer, Buffer] = {}
        self.path = [f"function `{func.name}`"]

    def differ(self, what: str, a: object, b: object) -> NoReturn:
        raise NotEqualError(f"in {', '.join(self.path)}: {what} differs: {a} against {b}")

    def same(self, what: str, a: object, b: object) -> None:
        if a != b:
            self.differ(what, a, b)

    def same_number(self, what: str, a: Sized, b: Sized) -> None:
        self.same(f"the number of {what}", len(a), len(b))

    def attributes(self, a: Attrs, b: Attrs) -> None:
        for key in sorted({*a, *b}):
            # Two NaNs are unequal, but print alike.
            if a.get(key) != b.get(key) and repr(a.get(key)) != repr(b.get(key)):
                self.differ(f"the attribute `{key}`", repr(a.get(key)), repr(b.get(key)))

    def function(self, b: PrimFunc) -> None:
        a = self.func
        self.parameters(b)
        self.assumptions(b)
        self.attributes(a.attrs.without("global_symbol"), b.attrs.without("global_symbol"))
        self.same_number("temporaries", a.temps, b.temps)
        for mine, theirs in zip(_temps_in_order(a), _temps_in_order(b), strict=True):
            self.buffer(mine, theirs, self.facts)
        self.body(a.body, b.body, self.facts)

    def parameters(self, b: PrimFunc) -> None:
        a = self.func
        self.same_number("parameters", a.params, b.params)
        for mine, theirs in zip(a.params, b.params, strict=True):
            self.same(f"the kind of `{mine.name}`", type(mine).__name__, type(theirs).__name__)
            self.same(f"the dtype of `{mine.name}`", mine.dtype, theirs.dtype)
            if isinstance(mine, Var) and isinstance(theirs, Var):
                self.vars[theirs] = mine
        self.same_number("symbolic sizes", _symbols(a), _symbols(b))
        self.vars.update(zip(_symbols(b), _symbols(a), strict=True))
        # A shape says which arguments fit, so what is assumed of the sizes cannot excuse a difference.
        for mine, theirs in zip(buffer_params(a), buffer_params(b), strict=True):
            self.buffer(mine, theirs, Facts())

    def assumptions(self, b: PrimFunc) -> None:
        """Each function's assumptions must follow from the other's."""
        mine, theirs = self.func.assumptions, tuple(map(self.translate, b.assumptions))
        for given, claims in ((mine, theirs), (theirs, mine)):
            facts = Facts.of(replace(self.func, body=(), assumptions=given))
            if not all(claim in given or facts.prove(claim) for claim in claims):
                shown = (" and ".join(f"`{test}`" for test in tests) or "nothing" for tests in (mine, theirs))
                self.differ("what is assumed", *shown)

    def buffer(self, a: Buffer, b: Buffer, facts: Facts) -> None:
        self.same(f"the dtype of `{a.name}`", a.dtype, b.dtype)
        self.same(f"the scope of `{a.name}`", a.scope, b.scope)
        self.same(f"the alignment of `{a.name}`", a.align, b.align)
        self.same_number(f"axes of `{a.name}`", a.shape, b.shape)
        for mine, theirs in zip(a.shape, b.shape, strict=True):
            self.expr(f"the shape of `{a.name}`", mine, theirs, facts)
        if a.strides or b.strides:
            for mine, theirs in zip(strides_of(a), strides_of(b), strict=True):
                self.expr(f"the strides of `{a.name}`", mine, theirs, facts)
        self.buffers[b] = a

    def body(self, a: Body, b: Body, facts: Facts) -> None:
        for mine, theirs in zip(a, b, strict=False):
            self.stmt(mine, theirs, facts)
        self.same_number("statements", a, b)

    def stmt(self, a: Stmt, b: Stmt, facts: Facts) -> None:
        match a, b:
            case Store(), Store():
                self.expr("a store's target", a.target, b.target, facts)
                self.expr(f"the value stored to `{a.buffer.name}`", a.value, b.value, facts)
            case Let(), Let():
                self.expr(f"the value of `{a.var.name}`", a.value, b.value, facts)
                if not facts.is_index(a.value):
                    self.same(f"the dtype of `{a.var.name}`", a.var.dtype, b.var.dtype)
                self.vars[b.var] = a.var
            case Alloc(), Alloc():
                self.buffer(a.buffer, b.buffer, facts)
            case Loop(), Loop():
                self.loop(a, b, facts)
            case Block(), Block():
                self.block(a, b, facts)
            case If(), If():
                self.expr("the condition of an `if`", a.condition, b.condition, facts)
                self.body(a.then, b.then, facts.assuming(a.condition))
                self.body(a.otherwise, b.otherwise, facts.assuming(negate(a.condition)))
            case While(), While():
                self.expr("the condition of a `while`", a.condition, b.condition, facts)
                self.body(a.body, b.body, facts)
            case Assert(), Assert():
                self.expr("an assertion", a.condition, b.condition, facts)
            case Effect(), Effect():
                self.expr("a call", a.call, b.call, facts)
            case _:
                self.differ("the kind of a statement", type(a).__name__, type(b).__name__)

    def loop(self, a: Loop, b: Loop, facts: Facts) -> None:
        self.path.append(f"loop `{a.var.name}`")
        self.same("the kind of loop", a.thread or a.kind, b.thread or b.kind)
        self.expr("the extent", a.extent, b.extent, facts)
        self.attributes(a.annotations, b.annotations)
        self.vars[b.var] = a.var
        self.body(a.body, b.body, _within(facts, a.var, a.extent))
        self.path.pop()

    def block(self, a: Block, b: Block, facts: Facts) -> None:
        self.path.append(f"block `{a.name}`")
        self.same_number("iterators", a.iters, b.iters)
        self.expr("the predicate", a.predicate, b.predicate, facts)
        self.attributes(a.annotations, b.annotations)
        # The init of an empty reduction runs although its loops do not, so it cannot rely on their ranges.
        in_init, in_body = self.facts, facts
        for mine, theirs in zip(a.iters, b.iters, strict=True):
            self.same(f"the kind of `{mine.var.name}`", mine.kind, theirs.kind)
            self.expr(f"the extent of `{mine.var.name}`", mine.extent, theirs.extent, facts)
            self.expr(f"the binding of `{mine.var.name}`", mine.value, theirs.value, facts)
            self.vars[theirs.var] = mine.var
            in_body = _within(in_body, mine.var, mine.extent)
            if mine.kind != "reduce":
                in_init = _within(in_init, mine.var, mine.extent)
        self.path.append("T.init")
        self.body(a.init, b.init, in_init)
        self.path.pop()
        self.body(a.body, b.body, in_body)
        self.path.pop()

    def translate(self, expr: Expr) -> Expr:
        def redirect(part: Expr) -> Expr:
            if isinstance(part, Load):
                return Load(self.buffers.get(part.buffer, part.buffer), part.indices)
            return part

        return rewrite(substitute(expr, self.vars), redirect)

    def expr(self, what: str, a: Expr, b: Expr, facts: Facts) -> None:
        b = self.translate(b)
        if not _equal(a, b, facts):
            self.differ(what, f"`{a}`", f"`{b}`")


def _within(facts: Facts, var: Var, extent: Expr) -> Facts:
    """In an empty range anything could be proved, so such a range is left out."""
    count = as_int(extent)
    return facts if count is not None and count <= 0 else facts.with_loop(var, extent)


def _symbols(func: PrimFunc) -> list[Var]:
    """The symbolic sizes, in an order that does not depend on how an extent such as `m + n` is written."""
    whole = [extent for param in buffer_params(func) for extent in param.shape if isinstance(extent, Var)]
    return [var for var in dict.fromkeys((*whole, *sizes(func))) if var not in func.params]


def _temps_in_order(func: PrimFunc) -> Sequence[Buffer]:
    """By first use, and then the unused ones by their description."""
    used = dict.fromkeys((*buffers_written(func.body), *buffers_read(func.body)))
    position = {buffer: number for number, buffer in enumerate(used)}

    def key(temp: Buffer) -> tuple[object, ...]:
        return position.get(temp, len(used)), temp.dtype, temp.scope, [as_int(n) or 0 for n in temp.shape]

    return sorted(func.temps, key=key)


def _equal(a: Expr, b: Expr, facts: Facts) -> bool:
    a, b = _without_width(a, facts), _without_width(b, facts)
    if a == b or _equal_parts(a, b, facts):
        return True
    if a.dtype is b.dtype is DType.BOOL and not loads(a) and not loads(b):
        return _implies(a, b, facts) and _implies(b, a, facts)
    return a.dtype.is_index and b.dtype.is_index and facts.equal(a, b)


def _without_width(expr: Expr, facts: Facts) -> Expr:
    while isinstance(expr, Cast) and expr.value.dtype.is_index and facts.is_index(expr):
        expr = expr.value
    return expr


def _implies(a: Expr, b: Expr, facts: Facts) -> bool:
    if isinstance(a, Binary) and a.op == "or":
        return _implies(a.a, b, facts) and _implies(a.b, b, facts)
    return facts.prove(negate(a)) or facts.assuming(a).prove(b)


def _equal_parts(a: Expr, b: Expr, facts: Facts) -> bool:
    """Whether `a` and `b` are the same operation on equal operands."""
    match a, b:
        case Select(), Select():
            return (
                _equal(a.condition, b.condition, facts)
                and _equal(a.then, b.then, facts.assuming(a.condition))
                and _equal(a.otherwise, b.otherwise, facts.assuming(negate(a.condition)))
            )
        case Load(), Load():
            alike = a.buffer is b.buffer
        case Call(), Call():
            alike = a.op == b.op and len(a.args) == len(b.args)
        case Binary(), Binary():
            alike = a.op == b.op
        case Cast(), Cast():
            alike = True
        case _:
            return False
    if a.dtype is not b.dtype and not (facts.is_index(a) and facts.is_index(b)):
        return False
    return alike and all(_equal(x, y, facts) for x, y in zip(operands(a), operands(b), strict=True))
