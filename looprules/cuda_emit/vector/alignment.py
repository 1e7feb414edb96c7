"""What the elements of a vectorized loop have in common: guards, runs of addresses, and their alignment."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass

from looprules.analysis.arith.facts import Facts
from looprules.analysis.arith.normal_form import is_index
from looprules.cuda_emit.kernel_ir import effect, read_from, write_to
from looprules.target import VECTOR_BYTES
from looprules.tir.build import all_of, as_int, binary, cast, index
from looprules.tir.dtypes import DType
from looprules.tir.nodes import TRUE, Binary, Body, Buffer, Cast, Expr, If, Let, Load, Loop, Stmt, Var
from looprules.tir.strides import span_of
from looprules.tir.visit import buffers_read, buffers_written, operands, statements, substitute, variables

# A run may skip elements, as interleaved pairs do, but loading is wasteful past this many for each one used.
MAX_SPREAD = 2
SHIFTED_COPY = "lr_copy_shifted<"


@dataclass(frozen=True)
class Run:
    """`count` consecutive elements from `start`, of which each iteration uses the one at `offset`."""

    buffer: Buffer
    start: Expr
    offset: Expr
    count: int
    is_dense: bool

    @property
    def first(self) -> Load:
        return Load(self.buffer, (self.start,))

    @property
    def element(self) -> Load:
        return Load(self.buffer, (self.start + self.offset,))

    @property
    def can_reach_past(self) -> Expr:
        """Whether the aligned vectors around it lie in its buffer."""
        return all_of([self.start >= 0, self.start + 2 * self.count <= span_of(self.buffer)])

    def vector(self, name: str) -> Run:
        """Registers that can hold this run."""
        buffer = Buffer(name, (index(self.count),), self.buffer.dtype, "local")
        return Run(buffer, index(0), self.offset, self.count, self.is_dense)


class VectorLoop:
    """`facts` hold just outside `loop`. `written` are the buffers that the kernel stores to."""

    def __init__(self, loop: Loop, facts: Facts, written: frozenset[Buffer]) -> None:
        self.var, self.count = loop.var, as_int(loop.extent) or 0
        self.facts, self._written = facts, written
        self._varying = {loop.var} | {s.var for s in statements(loop.body) if isinstance(s, Let | Loop)}
        self._changing = set(buffers_written(loop.body))

    @property
    def inside(self) -> Facts:
        return self.facts.with_loop(self.var, index(self.count))

    def assuming(self, condition: Expr) -> VectorLoop:
        vector_loop = copy(self)
        vector_loop.facts = self.facts.assuming(condition)
        return vector_loop

    def is_uniform(self, expr: Expr) -> bool:
        return not self._varying & set(variables(expr)) and not self._changing & set(buffers_read(expr))

    def uniform_part(self, guards: list[Expr]) -> list[Expr]:
        """The guards that all elements share, and that are safe to test without the others."""
        uniform: list[Expr] = []
        for i, guard in enumerate(guards):
            if self.is_uniform(guard) and (len(uniform) == i or not buffers_read(guard)):
                uniform.append(guard)
        return uniform

    def is_monotone(self, guard: Expr) -> bool:
        """Whether `guard` holds in the elements up to some point, or from some point on."""
        is_order = isinstance(guard, Binary) and guard.op in ("<", "<=", ">", ">=") and guard.a.dtype.is_index
        return is_order and self._slope(operands(guard)[0] - operands(guard)[1]) is not None

    def _slope(self, value: Expr) -> int | None:
        """1 if `value` never falls from one element to the next, -1 if it never rises, 0 if it stays."""
        if not self.facts.is_index(value):
            return None
        slopes: set[int | None] = set()
        for term, coefficient in self.inside.terms(value)[0].items():
            while isinstance(term, Cast):
                term = term.value
            slope = 0 if self.is_uniform(term) else 1 if term is self.var else None
            if (
                isinstance(term, Binary)
                and term.op == "//"
                and self.is_uniform(term.b)
                and self.facts.prove(term.b > 0)
            ):
                slope = self._slope(term.a)
            slopes.add(slope and (slope if coefficient > 0 else -slope))
        slopes.discard(0)
        return None if len(slopes) > 1 else next(iter(slopes), 0)

    def in_all(self, guards: list[Expr]) -> Expr:
        return self.facts.simplify(all_of(self._at_end(guard, worst=True) for guard in guards))

    def in_any(self, guards: list[Expr]) -> Expr:
        """A condition that holds if some element passes all of the monotone `guards`."""
        return self.facts.simplify(all_of(self._at_end(guard, worst=False) for guard in guards))

    def _at_end(self, guard: Expr, *, worst: bool) -> Expr:
        if not isinstance(guard, Binary):
            return guard
        rises = self._slope(guard.a - guard.b) == 1
        last_is_worst = rises == (guard.op in ("<", "<="))
        return substitute(guard, {self.var: index(self.count - 1 if last_is_worst == worst else 0)})

    def run(self, element: Load) -> Run | None:
        """The run of addresses that the iterations' accesses to `element` fall in, if it is short."""
        loaded: dict[Expr, Var] = {}
        terms, constant = self.inside.terms(self._address(element.indices[0], loaded))
        data: dict[Var, Expr] = {var: value for value, var in loaded.items()}
        start, offset = index(constant), index(0)
        for term, coefficient in terms.items():
            if self.is_uniform(substitute(term, data)):
                start += term * coefficient
            elif variables(term) == [self.var] and is_index(term):
                offset += term * coefficient
            else:
                return None
        low, high = self.inside.bounds(offset)
        if low is None or high is None or not 1 < high - low + 1 <= MAX_SPREAD * self.count:
            return None
        # A load covers the run from end to end, so both ends must be elements that some iteration uses.
        ends = {
            as_int(self.facts.simplify(substitute(offset, {self.var: index(i)}))) for i in (0, self.count - 1)
        }
        if ends != {low, high}:
            return None
        start, offset = self.facts.simplify_index(start + low), self.inside.simplify_index(offset - low)
        return Run(element.buffer, substitute(start, data), offset, high - low + 1, offset is self.var)

    def fills(self, run: Run) -> bool:
        """Whether the iterations reach every element of `run`, forwards or backwards."""
        return run.is_dense or self.inside.equal(run.offset, self.count - 1 - self.var)

    def _address(self, position: Expr, loaded: dict[Expr, Var]) -> Expr:
        """`position` with an unknown for each part that is data. Sums and products in an address never wrap."""
        match position:
            case _ if self.facts.is_index(position):
                return position
            case Binary("+" | "-" | "*" as op, a, b) if position.dtype.is_index:
                return binary(op, self._address(a, loaded), self._address(b, loaded))
            case Cast(DType.INT64, value) if value.dtype.is_index:
                return cast(DType.INT64, self._address(value, loaded))
        dtype = position.dtype if position.dtype.is_index else DType.INT64
        return loaded.setdefault(position, Var("loaded", dtype))

    def width(self, *runs: Run) -> int:
        """The widest access, in bytes, to which all of `runs` are aligned."""
        item, width = runs[0].buffer.dtype.bytes, VECTOR_BYTES
        while width > item and not all(
            run.buffer.align % width == 0
            and run.count * item % width == 0
            and self.facts.divides(width // item, self._address(run.start, {}))
            for run in runs
        ):
            width //= 2
        return width

    def copy(self, to: Run, origin: Run, *, asynchronous: bool = False) -> Body | None:
        """Moves a whole run, unless that could only be done one element at a time."""
        width, item = self.width(to, origin), to.buffer.dtype.bytes
        if self.can_shift(to, origin):
            return self._checked("lr_copy_shifted_within", to, origin, VECTOR_BYTES)
        scopes = {to.buffer.scope, origin.buffer.scope}
        # Between two memories, registers let each side use its own width.
        if width == item or ("local" not in scopes and width < max(self.width(to), self.width(origin))):
            return None
        if asynchronous and _can_be_async(to, origin, width):
            pieces = range(0, to.count, width // item)
            ends = [[Load(run.buffer, (run.start + i,)) for run in (to, origin)] for i in pieces]
            return tuple(effect(f"lr_copy_async<{width}>", write_to(a), read_from(b)) for a, b in ends)
        return (effect(f"lr_copy<{to.count}, {width}>", write_to(to.first), read_from(origin.first)),)

    def load(self, vector: Run, origin: Run, guards: list[Expr]) -> Body | None:
        """Fills `vector` for a load that each iteration makes only where `guards` hold."""
        uniform = self.uniform_part(guards)
        rest = [guard for guard in guards if guard not in uniform]
        vector_loop = self.assuming(all_of(uniform))
        if not rest:
            body = vector_loop.copy(vector, origin)
        elif vector_loop.can_overread(vector, origin):
            body = vector_loop.overread(vector, origin)
            uniform.append(vector_loop.in_any([guard for guard in rest if self.is_monotone(guard)]))
        else:
            return None
        return body if body is None or all_of(uniform) == TRUE else (If(all_of(uniform), body),)

    def can_overread(self, to: Run, origin: Run) -> bool:
        """Whether all of `origin` may be read, as far as it lies in its buffer, though some iterations would not."""
        return (
            origin.buffer.scope == "global"
            and origin.buffer not in self._written
            and is_index(origin.start)
            and self._fits(to)
            and self.copy(to, origin) is not None
        )

    def overread(self, to: Run, origin: Run, *, asynchronous: bool = False) -> Body:
        width = self.width(to, origin)
        if self.can_shift(to, origin) or self._fits(origin):
            return self.copy(to, origin, asynchronous=asynchronous) or ()
        if asynchronous and _can_be_async(to, origin, width):
            fast = self.copy(to, origin, asynchronous=True) or ()
            return (
                If(
                    self.facts.simplify(_inside(origin)),
                    fast,
                    self._checked("lr_copy_edge", to, origin, width),
                ),
            )
        return self._checked("lr_copy_within", to, origin, width)

    def _fits(self, run: Run) -> bool:
        return self.facts.prove(_inside(run))

    def can_shift(self, to: Run, origin: Run) -> bool:
        """Whether to cut a vector of narrow elements at an odd address out of the two aligned ones around it."""
        item = to.buffer.dtype.bytes
        return (
            item < 4
            and self.width(origin) == item
            and to.count * item == self.width(to) == VECTOR_BYTES
            and origin.buffer.scope == "global"
            and origin.buffer.align % VECTOR_BYTES == 0
            and origin.buffer not in self._written
        )

    def _checked(self, helper: str, to: Run, origin: Run, width: int) -> Body:
        base, size = read_from(Load(origin.buffer, (index(0),))), span_of(origin.buffer)
        return (effect(f"{helper}<{to.count}, {width}>", write_to(to.first), base, origin.start, size),)


def shifted_copy(to: Run, origin: Run) -> Stmt:
    return effect(f"{SHIFTED_COPY}{to.count}>", write_to(to.first), read_from(origin.first))


def _inside(run: Run) -> Expr:
    return all_of([run.start >= 0, run.start + run.count <= span_of(run.buffer)])


def _can_be_async(to: Run, origin: Run, width: int) -> bool:
    return to.buffer.scope == "shared" and origin.buffer.scope == "global" and width >= 4
