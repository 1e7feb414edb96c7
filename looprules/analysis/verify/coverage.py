"""Coverage check: a block's bindings stay inside its domain, and miss and repeat no point that matters.

A block that only fills a temporary may skip points or compute them twice, as tiles that overlap do:
`initialization.py` checks that what is read was written. Outputs, updates and reductions have no such freedom.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from looprules.analysis.arith.isl_bridge import NoPoint, Point, Unknown
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.index_maps.iter_map import invert
from looprules.analysis.memory.read_write_sets import footprint
from looprules.analysis.verify.initialization import gap_in
from looprules.analysis.verify.model.block_bindings import Frame
from looprules.analysis.verify.model.context import Place, covers_once, mentions
from looprules.analysis.verify.model.counterexamples import Instances, search, valid_sizes
from looprules.analysis.verify.model.events import Events
from looprules.analysis.verify.model.witnesses import Instance, conclude, precedes
from looprules.analysis.verify.report import Finding, Obligation, worst
from looprules.tir.build import all_of, eq, index, negate
from looprules.tir.host import host_int
from looprules.tir.nodes import TRUE, Expr, Var
from looprules.tir.signature import sizes
from looprules.tir.visit import buffers_read, buffers_written, stores, substitute, variables


def coverage_claims(events: Events) -> Iterator[Obligation]:
    for frame in events.frames:
        if frame.block.iters:
            yield from _Domain(frame, events).claims()


def _is_whole(frame: Frame | None) -> bool:
    """Whether a block is proved to run once at each of its spatial points."""
    if frame is None or frame.points is None or not frame.has_domain:
        return False
    values, extents = ([table[var] for var in frame.spatial] for table in (frame.bindings, frame.extents))
    return covers_once(frame.points, frame.spatial_loops, values, extents)


class _Domain:
    def __init__(self, frame: Frame, events: Events) -> None:
        self.frame, self.place, self.events = frame, frame.place, events
        self.subject = f"block `{frame.block.name}`"
        self.doubt = f"Whether {self.subject} runs depends on a value loaded from data."

    def claims(self) -> Iterator[Obligation]:
        frame, block = self.frame, self.frame.block
        yield Obligation.of("coverage", f"{self.subject} stays within its declared domain", self._strays())
        if not frame.has_domain:
            return
        if frame.reduce:
            yield Obligation.of(
                "coverage", f"{self.subject} takes each step of its reduction once", worst(self._steps())
            )
        if frame.reduce and block.init:
            yield Obligation.of("coverage", f"the init of {self.subject} runs first", self._late_init())

        written = [b for b in buffers_written(block) if b not in self.events.allocated_in]
        is_output = any(buffer in self.events.func.params for buffer in written)
        is_update = any(
            b in buffers_read(block.body) and b not in buffers_written(block.init) for b in written
        )
        others = [
            w for b in written for w in self.events.writes(b) if not (w.frame and w.frame.is_within(frame))
        ]
        if is_output or is_update or others:
            shared = {var for other in others for var in other.place.common_loops(self.place)}
            finding = worst(self._points(shared, may_be_padded=not (is_update or others)))
            if finding and shared and not is_output and not all(_is_whole(w.frame) for w in others):
                finding = Finding(
                    "unknown", f"{finding.reason} That may be right if tiles overlap or are unused."
                )
            yield Obligation.of("coverage", f"{self.subject} computes each point of its domain once", finding)

    def _conclude(self, answer: NoPoint | Point | Unknown, explain: Callable[[Point], str]) -> Finding | None:
        return conclude(self.events.func, answer, explain, self.doubt if self.place.choices else None)

    def _search(self, wanted: Instances, *unless: Instances) -> NoPoint | Point | Unknown:
        return search(valid_sizes(self.events.func), wanted, unless)

    def _show(self, iterators: Mapping[Var, Expr], point: Point) -> str:
        return ", ".join(f"{var.name}={host_int(e, point.values)}" for var, e in iterators.items())

    def _same(self, iterators: Iterable[Var], first: Instance, second: Instance) -> Expr:
        bindings = self.frame.bindings
        return all_of(eq(first.of(bindings[var]), second.of(bindings[var])) for var in iterators)

    def _strays(self) -> Finding | None:
        frame, run = self.frame, Instance.at(self.place)
        if frame.is_trusted:
            return None
        if not frame.is_static:
            return Finding("unknown", f"An iterator of {self.subject} is loaded from data.")

        def explain(point: Point) -> str:
            at, extents = self._show(frame.bindings, point), self._show(frame.extents, point)
            return f"at {run.describe(point)}, it has {at}, but the declared extents are {extents}"

        return self._conclude(self._search(run.all().where(negate(frame.in_domain))), explain)

    def _steps(self) -> Iterator[Finding | None]:
        """At each spatial point that it visits, within one pass of the loops that the reduction spans."""
        frame, place, order = self.frame, self.place, list(self.place.ranges)
        moving = frame.reduce_loops if frame.points else frame.loops_in(frame.bindings.values())
        spanned = order[min(map(order.index, moving), default=len(order)) :]
        outer = [var for var in order if var not in spanned or var in frame.direct_loops - moving]
        if place.choices:
            yield Finding("unknown", self.doubt)
            return
        if frame.points is None:
            if self._covers([*frame.spatial, *frame.reduce], moving) and self._is_one_to_one(outer):
                return
        elif self._covers(frame.reduce, moving) and self._is_one_to_one(outer):
            return

        visit, step = Instance.at(frame.points or place), Instance.another(place, outer)
        wanted = {var: Var(var.name, var.dtype) for var in frame.reduce}
        box = Instances({wanted[var]: frame.extents[var] for var in frame.reduce})
        takes_it = all_of(eq(step.of(frame.bindings[var]), wanted[var]) for var in frame.reduce)
        missing = self._search(
            visit.all() & box, step.all(outer).where(self._same(frame.spatial, visit, step), takes_it)
        )
        where = {var: frame.bindings[var] for var in frame.spatial} | wanted
        yield self._conclude(missing, lambda point: f"it never runs with {self._show(where, point)}")
        yield self._repeat(outer)

    def _covers(self, iterators: Sequence[Var], loops: Collection[Var], place: Place | None = None) -> bool:
        values, extents = (
            [table[v] for v in iterators] for table in (self.frame.bindings, self.frame.extents)
        )
        return covers_once(place or self.place, loops, values, extents)

    def _inverse(self, outer: Collection[Var]) -> dict[Var, Expr]:
        """The loops other than `outer`, as far as the iterators determine them."""
        bindings, inner = self.frame.bindings, {v: n for v, n in self.place.ranges.items() if v not in outer}
        facts = self.place.base.with_loops({v: n for v, n in self.place.ranges.items() if v in outer})
        return invert(list(bindings.values()), inner, list(bindings), facts, all_of(self.place.guards))

    def _is_one_to_one(self, outer: Collection[Var]) -> bool:
        return len(self._inverse(outer)) + len(outer) == len(self.place.ranges)

    def _repeat(self, outer: Collection[Var]) -> Finding | None:
        if self._is_one_to_one(outer):
            return None
        first, second = Instance.at(self.place), Instance.another(self.place, outer)
        twice = (first.all() & second.all()).where(
            precedes(first, second), self._same(self.frame.bindings, first, second)
        )

        def explain(point: Point) -> str:
            where = self._show(self.frame.bindings, point)
            return f"it runs with {where} twice, at {first.describe(point)} and at {second.describe(point)}"

        return self._conclude(self._search(twice), explain)

    def _late_init(self) -> Finding | None:
        frame, place = self.frame, self.place
        spanned = frame.reduce_loops if frame.points else frame.loops_in(frame.bindings.values())
        outer = [var for var in place.ranges if var not in spanned]
        if self._starts_first(outer):
            return None
        step, init = Instance.at(place), Instance.another(place, outer)
        is_init = all_of(eq(init.of(frame.bindings[var]), 0) for var in frame.reduce)
        late = (step.all() & init.all()).where(
            self._same(frame.spatial, step, init), is_init, precedes(step, init)
        )

        def explain(point: Point) -> str:
            return (
                f"the init runs at {init.describe(point)}, and wipes out the step at {step.describe(point)}"
            )

        return self._conclude(self._search(late), explain)

    def _starts_first(self, outer: Collection[Var]) -> bool:
        """Whether no step comes before the one at which the reduce iterators are 0, loop by loop."""
        frame, inverse = self.frame, self._inverse(outer)
        at_init = {**frame.bindings, **dict.fromkeys(frame.reduce, index(0))}
        same: dict[Var, Expr] = {}
        for var in (var for var in self.place.ranges if var not in outer):
            if var not in inverse:
                return False
            start = self.place.facts.simplify_index(substitute(substitute(inverse[var], at_init), same))
            if start != index(0):
                guard = all_of(substitute(part, same) for part in self.place.guards)
                facts = self.place.base.with_loops(self.place.ranges).assuming(guard)
                if not facts.prove(var >= start):
                    return False
            same[var] = start
        return True

    def _has_a_place(self, point: Mapping[Var, Var]) -> Expr:
        """False where a point only pads a tile: everything that it would store lies outside its buffer."""
        known, outside = {*point, *sizes(self.events.func)}, []
        for store in stores(self.frame.block):
            pairs = list(zip(store.indices, store.buffer.shape, strict=True))
            if not all(is_index(e) and known.issuperset(variables(e)) for pair in pairs for e in pair):
                return TRUE
            outside.append(negate(all_of(part for i, extent in pairs for part in (i >= 0, i < extent))))
        return substitute(negate(all_of(outside)), point)

    def _points(self, shared: Collection[Var], may_be_padded: bool) -> Iterator[Finding | None]:
        """`shared` are the loops that also hold another writer of the same buffers."""
        frame, place = self.frame, self.frame.points or self.place
        bound = frame.loops_in(frame.bindings.values())
        # A loop that is in no binding is no repeat if it tells the body something, or starts it afresh.
        is_private = all(buffer.scope != "global" for buffer in footprint(frame.block).writes)
        spare = {loop.var for loop in place.loops if loop.thread and is_private}
        outer = [
            var
            for var in self.place.ranges
            if var not in bound and var in {*frame.direct_loops, *shared, *spare}
        ]
        loops = [var for var in place.ranges if var not in outer]
        iterators = frame.spatial if frame.points else list(frame.bindings)
        if place.choices:
            yield Finding("unknown", self.doubt)
            return

        # The block's own predicate is never taken for granted; an `if` around its whole nest is.
        given = frame.outside.without(loops).without(frame.reduce_loops)
        needed = [
            guard for guard in place.guards if guard not in given.guards and not mentions([guard], loops)
        ]
        if given.facts.prove(all_of(needed)) and self._covers(iterators, loops, place):
            return
        if may_be_padded:
            # As a domain of whole tiles is: only the elements of its outputs have to be reached.
            written = (buffer for buffer in buffers_written(frame.block) if buffer in self.events.func.params)
            gap = worst(gap_in(buffer, self.events) for buffer in written)
            if gap is None or gap.status == "unknown":
                yield from (gap, self._repeat(outer))
                return
        run, wanted = Instance.another(place, outer), {var: Var(var.name, var.dtype) for var in iterators}
        if mentions((frame.extents[var] for var in iterators), loops):
            yield self._repeat(outer)  # a domain that moves with its loops, such as a triangle, is no box
            return
        box = Instance.at(given).all() & Instances({wanted[var]: frame.extents[var] for var in iterators})
        hits = all_of(eq(run.of(frame.bindings[var]), wanted[var]) for var in iterators)
        missing = self._search(box.where(self._has_a_place(wanted)), run.all(outer).where(hits))
        yield self._conclude(missing, lambda point: f"it never runs with {self._show(wanted, point)}")
        yield self._repeat(outer)
