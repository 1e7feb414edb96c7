"""What is known at a point of a program, and what follows from it.

Every answer is sound and none is complete: `prove` says False for what it cannot prove. The work is done on
polynomials (`polynomial.py`) by the prover (`prover.py`) and the division rules (`division.py`).
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, reduce
from itertools import filterfalse
from math import gcd

from looprules.analysis.arith.assume import learn_loop
from looprules.analysis.arith.comparisons import (
    OPPOSITE,
    clear_division,
    learn_comparison,
    prove_comparison,
    shorten_comparison,
)
from looprules.analysis.arith.division import floor_divmod, recombine
from looprules.analysis.arith.normal_form import is_index, monomial_expr, ordered_terms, to_expr, to_poly
from looprules.analysis.arith.polynomial import ZERO, Leaf, Poly, leaf
from looprules.analysis.arith.prover import at_least, lower_bound
from looprules.analysis.arith.ranges import UNBOUNDED, Ranges
from looprules.tir.build import as_int, binary, cast, conjuncts, index, negate
from looprules.tir.dtypes import DType
from looprules.tir.nodes import (
    COMPARISONS,
    FALSE,
    TRUE,
    Binary,
    Block,
    Buffer,
    Call,
    Const,
    Expr,
    If,
    Let,
    Load,
    Loop,
    PrimFunc,
    Select,
    Stmt,
    Var,
)
from looprules.tir.visit import loads, map_operands, statements, variables

# Scheduling one function again and again makes new loop variables each time. Do not remember them all.
MAX_EXTENSIONS = 512
# How many of an expression's Selects are taken arm by arm. Each doubles the work.
MAX_SELECTS = 3


class Facts:
    """Ranges of variables and conditions that hold. Immutable: adding a fact gives another `Facts`.

    Answers are remembered, and so are extensions, so two walks down one loop nest share their work.
    """

    def __init__(self, old: Facts | None = None) -> None:
        """No facts, or a copy of `old` that is about to be extended."""
        self.ranges: Ranges = Ranges(old.ranges if old else None)
        # Variables that hold loaded values, whose arithmetic wraps.
        self._data: frozenset[Var] = old._data if old else frozenset()
        self._truths: dict[Expr, bool] = old._truths if old else {}  # conditions assumed, as written
        self._forget_answers()

    def _forget_answers(self) -> None:
        self._extensions: dict[object, Facts] = {}
        self._polys: dict[Expr, Poly] = {}
        self._simplified: dict[tuple[Expr, bool], Expr] = {}
        self._proofs: dict[tuple[Expr, bool], bool] = {}

    @staticmethod
    def of(func: PrimFunc) -> Facts:
        """What holds throughout `func`: its sizes are >= 0 and its assumptions are true."""
        facts = function_facts(func)
        for stmt in statements(func.body):
            if isinstance(stmt, Let):
                facts = facts.inside(stmt)
        return facts

    def with_loop(self, var: Var, extent: Expr | int) -> Facts:
        """Adds `0 <= var < extent`, and so `extent >= 1`."""
        extent = index(extent)
        return self._extensions.get((var, extent)) or self._extend((var, extent), self._enter(var, extent))

    def with_loops(self, ranges: Mapping[Var, Expr]) -> Facts:
        """`with_loop` for each variable and its extent, outermost first."""
        facts = self
        for var, extent in ranges.items():
            facts = facts.with_loop(var, extent)
        return facts

    def assuming(self, condition: Expr) -> Facts:
        """Adds `condition`, but for its parts that read memory, which a store could make false."""
        if isinstance(condition, Const):
            return self
        known = self._extensions.get(condition)
        return known or self._extend(condition, self.knowing(condition)._assume(condition, True))

    def inside(self, stmt: Stmt) -> Facts:
        """Adds what holds in the body of a loop or block, or after a `Let`."""
        match stmt:
            case Loop():
                return self.with_loop(stmt.var, stmt.extent)
            case Block():
                return self.assuming(stmt.predicate).with_loops(stmt.ranges)
            case Let(var=var) if var.dtype.is_index and not self.is_index(stmt.value):
                if var not in self._data:
                    return self._extensions.get((var, "data")) or self._extend((var, "data"), self._load(var))
        return self

    def is_index(self, expr: Expr) -> bool:
        """Like `is_index`, but aware of the `Let` variables that hold data."""
        return is_index(expr, self._data)

    def simplify(self, expr: Expr) -> Expr:
        """An equal expression of the same type. Arithmetic on floats and on loaded integers is kept."""
        return self._simplify(expr, keep_type=True)

    def simplify_index(self, expr: Expr | int) -> Expr:
        """Like `simplify`, but index arithmetic comes back in the type that needs the fewest casts."""
        return self._simplify(index(expr), keep_type=False)

    def prove(self, condition: Expr) -> bool:
        return bool(condition.value) if type(condition) is Const else self._prove(condition, True)

    def equal(self, a: Expr | int, b: Expr | int) -> bool:
        """Whether `a` and `b` are proved to have the same value."""
        a, b = index(a), index(b)
        if a == b:
            return True
        if not (a.dtype.is_index and b.dtype.is_index):
            return self.simplify(a) == self.simplify(b)
        facts = self.knowing(a, b)
        return prove_comparison(facts.ranges, "==", facts.poly(a), facts.poly(b))

    def bounds(self, expr: Expr | int) -> tuple[int | None, int | None]:
        """Inclusive bounds of an integer, with None where there is none to be found."""
        expr = index(expr)
        if not expr.dtype.is_index:
            return (None, None) if expr.dtype.is_float else (int(expr.dtype.lowest), int(expr.dtype.highest))
        if type(expr) is Const:
            return int(expr.value), int(expr.value)
        facts = self.knowing(expr)
        cases = facts._cases(facts.poly(expr))
        low = min(lower_bound(case.ranges, poly) for case, poly in cases)
        high = max(-lower_bound(case.ranges, -poly) for case, poly in cases)
        return None if low in UNBOUNDED else int(low), None if high in UNBOUNDED else int(high)

    def fits(self, expr: Expr, dtype: DType) -> bool:
        """Whether an integer is proved to lie in the range of `dtype`. Much cheaper than its `bounds`."""
        facts = self.knowing(expr)
        return all(
            at_least(case.ranges, -poly, -int(dtype.highest))
            and at_least(case.ranges, poly, int(dtype.lowest))
            for case, poly in facts._cases(facts.poly(expr))
        )

    def index_type(self, expr: Expr) -> DType:
        """The narrower of int32 and int64 that is proved to hold `expr`."""
        return DType.INT32 if self.fits(expr, DType.INT32) else DType.INT64

    def divides(self, k: Expr | int, expr: Expr | int) -> bool:
        """Whether `expr` is proved to be a multiple of `k`."""
        k, expr = index(k), index(expr)
        if not (k.dtype.is_index and expr.dtype.is_index):
            return False
        facts = self.knowing(k, expr)
        value, divisor = facts.poly(expr), facts.poly(k)
        rest = facts.ranges.divide(value, divisor)[1]
        step = gcd(facts.ranges.stride(rest), rest.constant)
        if not step or (not divisor.terms and divisor.constant and step % divisor.constant == 0):
            return True
        return floor_divmod(facts.ranges, value, divisor)[1] == ZERO

    def terms(self, expr: Expr) -> tuple[dict[Expr, int], int]:
        """The normal form of an integer: the coefficient of each product, and the constant."""
        facts = self.knowing(expr)
        poly = facts.poly(expr)
        terms = ordered_terms(poly, facts.ranges)
        return {monomial_expr(monomial, facts.ranges): c for monomial, c in terms}, poly.constant

    def knowing(self, *exprs: Expr) -> Facts:
        """The same facts, with a place in the order of terms for each variable of `exprs`."""
        new: tuple[Var, ...] = ()
        for expr in exprs:
            new += tuple(filterfalse(self.ranges.order.__contains__, expr.summary.variables))
        return self._extensions.get(new) or self._extend(new, self._meet(new)) if new else self

    def poly(self, expr: Expr) -> Poly:
        """The normal form of an integer, all of whose variables must be known: see `knowing`."""
        if type(expr) is Const:
            return Poly({}, int(expr.value))
        poly = self._polys.get(expr)
        if poly is None:
            poly = self._polys[expr] = to_poly(expr, self.ranges, self._data, self._simplify_operands)
        return poly

    def expr(self, poly: Poly) -> Expr:
        return to_expr(recombine(self.ranges, poly), self.ranges)

    def _extend(self, key: object, facts: Facts) -> Facts:
        if len(self._extensions) >= MAX_EXTENSIONS:
            self._forget_answers()
        self._extensions[key] = facts
        return facts

    def _load(self, var: Var) -> Facts:
        facts = Facts(self)
        facts._data |= {var}
        return facts

    def _meet(self, new: tuple[Var, ...]) -> Facts:
        facts = Facts(self)
        for var in new:
            facts.ranges.order.setdefault(var, len(facts.ranges.order))
        return facts

    def _enter(self, var: Var, extent: Expr) -> Facts:
        if loads(extent):  # memory may change while the loop runs
            return self.knowing(extent, var).assuming(var >= 0)
        if var not in self.ranges.order and (count := as_int(extent) or 0) > 0:
            facts = Facts(self)
            facts.ranges.add_box(self.ranges, leaf(var), var, count)
            return facts
        outside = self.knowing(extent)
        facts = outside._meet((var,))
        learn_loop(facts.ranges, var, outside.poly(extent))
        return facts

    def _assume(self, condition: Expr, truth: bool) -> Facts:
        match condition:
            case Call(op="not"):
                return self._assume(condition.args[0], not truth)
            case Binary(op="and") if truth:
                return reduce(Facts.assuming, conjuncts(condition), self)
            case Binary(op="or") if not truth:
                return self._given(condition.a, False)._given(condition.b, False)
        if loads(condition):
            return self
        facts = Facts(self)
        facts._truths = {**self._truths, condition: truth}
        if isinstance(condition, Binary) and condition.op in COMPARISONS and condition.a.dtype.is_index:
            op = condition.op if truth else OPPOSITE[condition.op]
            learn_comparison(facts.ranges, op, self.poly(condition.a), self.poly(condition.b))
        return facts

    def _given(self, condition: Expr, truth: bool) -> Facts:
        return self.assuming(condition if truth else negate(condition))

    def _prove(self, condition: Expr, truth: bool) -> bool:
        """Whether `condition` is proved to have the value `truth`."""
        proved = self._proofs.get((condition, truth))
        if proved is None:
            proved = self._truths.get(condition) is truth or self.knowing(condition)._search(condition, truth)
            self._proofs[condition, truth] = proved
        return proved

    def _search(self, condition: Expr, truth: bool) -> bool:
        match condition:
            case Const():
                return bool(condition.value) == truth
            case Call(op="not"):
                return self._prove(condition.args[0], not truth)
            case Binary(op="and" | "or", a=a, b=b):
                if truth == (condition.op == "and"):
                    return self._prove(a, truth) and self._given(a, truth)._prove(b, truth)
                return self._prove(a, truth) or self._given(a, not truth)._prove(b, truth)
            case Binary(a=a, b=b) if condition.op in COMPARISONS and a.dtype.is_index:
                op = condition.op if truth else OPPOSITE[condition.op]
                gap = self.poly(a) - self.poly(b)
                if prove_comparison(self.ranges, op, gap, ZERO):
                    return True
                cases = self._cases(gap)
                return len(cases) > 1 and all(prove_comparison(f.ranges, op, x, ZERO) for f, x in cases)
        return False

    def _cases(self, poly: Poly, budget: int = MAX_SELECTS) -> list[tuple[Facts, Poly]]:
        """What `poly` is for each choice of arms of its Selects, with the facts that hold then."""
        choices = [atom for atom in poly.atoms if isinstance(atom, Leaf) and isinstance(atom.expr, Select)]
        atom = max(choices, key=self.ranges.rank, default=None)
        if atom is None or not isinstance(atom.expr, Select) or not budget:
            return [(self, poly)]
        factor, rest = poly.split(atom)
        arms = [
            (self._given(atom.expr.condition, truth), arm)
            for truth, arm in ((True, atom.expr.then), (False, atom.expr.otherwise))
        ]
        return [
            case for facts, arm in arms for case in facts._cases(factor * facts.poly(arm) + rest, budget - 1)
        ]

    def _simplify(self, expr: Expr, keep_type: bool) -> Expr:
        if type(expr) is Const and (keep_type or expr.dtype is DType.INT32):
            return expr
        if type(expr) is Var and expr.dtype.is_index and expr in self.ranges.order:
            low, high = self.ranges.atom_interval(leaf(expr))
            if low != high:
                return expr
        result = self._simplified.get((expr, keep_type))
        if result is None:
            if self.is_index(expr):
                facts = self.knowing(expr)
                result = to_expr(facts.poly(expr), facts.ranges, expr.dtype if keep_type else DType.INT32)
                result = cast(expr.dtype, result) if keep_type else result
            elif expr.dtype is DType.BOOL:
                result = self.knowing(expr)._simplify_condition(expr)
            else:
                result = self._simplify_operands(expr)
            self._simplified[expr, keep_type] = result
        return result

    def _simplify_operands(self, expr: Expr) -> Expr:
        match expr:
            case Load():
                return map_operands(expr, self.simplify_index)
            case Select():
                condition = self.simplify(expr.condition)
                if isinstance(condition, Const):
                    return self.simplify(expr.then if condition.value else expr.otherwise)
                then = self._given(condition, True).simplify(expr.then)
                otherwise = self._given(condition, False).simplify(expr.otherwise)
                return then if then == otherwise else Select(condition, then, otherwise)
        return map_operands(expr, self.simplify)

    def _simplify_condition(self, condition: Expr) -> Expr:
        if (truth := self._truths.get(condition)) is not None:
            return TRUE if truth else FALSE
        match condition:
            case Call(op="not"):
                return negate(self.simplify(condition.args[0]))
            case Binary(op="and" | "or"):
                neutral = TRUE if condition.op == "and" else FALSE
                a = self.simplify(condition.a)
                if isinstance(a, Const):
                    return self.simplify(condition.b) if a == neutral else a
                b = self._given(a, neutral is TRUE).simplify(condition.b)
                if isinstance(b, Const):
                    return a if b == neutral else b
                return Binary(condition.op, a, b)
            case Binary(op=op, a=a, b=b) if op in COMPARISONS and a.dtype.is_index:
                for truth in (True, False):
                    if self._search(condition, truth):
                        return TRUE if truth else FALSE
                if self.is_index(a) and self.is_index(b):
                    op, left, right = clear_division(self.ranges, op, self.poly(a), self.poly(b))
                    return binary(op, *map(self.expr, shorten_comparison(self.ranges, op, left, right)))
        return self._simplify_operands(condition)


@lru_cache(maxsize=32)
def _signature_facts(params: tuple[Buffer | Var, ...], assumptions: tuple[Expr, ...]) -> Facts:
    scalars = [param for param in params if isinstance(param, Var)]
    extents = [n for param in params if isinstance(param, Buffer) for n in (*param.shape, *param.strides)]
    sizes = [var for extent in extents for var in variables(extent)]
    facts = Facts().knowing(*extents, *scalars)
    for extent in dict.fromkeys((*sizes, *extents)):
        facts = facts.assuming(extent >= 0)
    for assumption in assumptions:
        facts = facts.assuming(assumption)
    return facts


_latest: tuple[object, object, Facts] = None, None, Facts()


def function_facts(func: PrimFunc) -> Facts:
    """What the parameters and assumptions say. Unlike `Facts.of`, it does not walk the body for its locals."""
    global _latest
    params, assumptions, facts = _latest
    # Every step asks, and to hash a thousand parameters each time would be quadratic.
    if params is not func.params or assumptions is not func.assumptions:
        facts = _signature_facts(func.params, func.assumptions)
        _latest = func.params, func.assumptions, facts
    return facts


def facts_in_body(facts: Facts, stmt: Stmt, which: int = 0) -> Facts:
    """What is known in `bodies(stmt)[which]`, given `facts` outside `stmt`."""
    if isinstance(stmt, If):
        return facts.assuming(negate(stmt.condition) if which else stmt.condition)
    return facts.inside(stmt) if isinstance(stmt, Loop | Block) else facts
