"""From a seed to a case: a program, how it is to be compiled, and arguments for it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

import looprules as lr
from looprules.rules import RowPlan
from looprules.tir.dtypes import DType

from . import edges, indexed, loops, one_pass, operators, updates
from .draft import Draft, Size, Tensor, volume
from .values import FLOATS, HALVES, random_dtype, random_float

Step = Callable[[Draft, Tensor], Tensor]

# How often each step is taken. Those of the first table take a tensor of rank 0 too.
_ANY_RANK: dict[Step, float] = {operators.elementwise: 16, operators.in_place: 7, operators.rearrange: 14}
_WITH_AXES: dict[Step, float] = {
    operators.transpose: 5,
    operators.reduction: 20,
    operators.arg_reduction: 5,
    operators.softmax: 6,
    operators.norm: 3,
    operators.matmul: 2,
    operators.pick: 2,
    loops.row_program: 4,
    loops.bare_reduction: 2,
    loops.nested_blocks: 2,
    loops.scan: 1.5,
    loops.time_steps: 1,
    loops.while_loop: 0.7,
    loops.scatter: 0.7,
    loops.pieces: 1.5,
    updates.masked_temporary: 2,
    updates.repeats: 1,
    updates.onto_memory: 2,
}
_INDEXED: dict[Step, float] = {step: 30 * weight for step, weight in indexed.STEPS.items()}
MAX_ELEMENTS = 40_000
# One seed in this many is a program of `one_pass`.
ONE_PASS_PERIOD = 11
# The steps of these modules mean the same in every order even if their data holds NaN.
_BEARING_NAN = {module.__name__ for module in (loops, operators, updates)}


@dataclass(frozen=True)
class Case:
    """`by_class` compiles as `lr.build` does, for the class of the call; otherwise one schedule takes all sizes.

    `holes` are strewn among the small floats. The schedule of a case that `is_annotated` gets random annotations.
    """

    seed: int
    script: str
    draft: Draft
    rules: list[lr.rules.Rule]
    target: lr.Target
    fast_math: bool | None
    by_class: bool
    misaligned: frozenset[str]
    holes: tuple[float, ...]
    is_annotated: bool

    def __str__(self) -> str:
        extra = [rule for rule in self.rules if rule not in lr.rules.default_rules()]
        rules = self.rules if len(self.rules) == 1 else f"{extra} + the defaults" if extra else "the defaults"
        return (
            f"# seed {self.seed}: {self.target}, fast_math={self.fast_math}, rules: {rules}\n"
            f"# {'build' if self.by_class else 'schedule'}; sizes {self.draft.sizes}, scalars {self.draft.scalars}, "
            f"misaligned {sorted(self.misaligned)}, holes {self.holes}, annotated {self.is_annotated}\n{self.script}"
        )

    def calls(self) -> list[dict[str, int]]:
        """The sizes to call with. A schedule for all sizes also gets smaller ones, which cost no compile."""
        rng, sizes = Random(self.seed), self.draft.sizes
        smaller = {name: rng.choice([min(n, 1), rng.randint(min(n, 1), n), n]) for name, n in sizes.items()}
        return [sizes] if self.by_class or smaller == sizes else [sizes, smaller]

    def arguments(self, sizes: dict[str, int]) -> list[Any]:
        """The same each time. Outputs start as numbers that no program makes."""
        rng = np.random.default_rng(self.seed)
        arrays = [
            _place(_fill(rng, t, sizes, self.holes), t.name in self.misaligned) for t in self.draft.params
        ]
        return [*arrays, *(float(n) if t in FLOATS else n for t, n in self.draft.scalars.values())]


def make_case(seed: int, *, is_indexed: bool = False) -> Case:
    """If `is_indexed`, the steps of `indexed` are the usual ones."""
    rng = Random(seed)
    d = Draft(rng)
    first, forced = None, None
    if is_indexed:
        first, forced = _chain(d, seed, _INDEXED), indexed.planned_rules(rng)
    elif seed % ONE_PASS_PERIOD == ONE_PASS_PERIOD - 1:
        last, forced = rng.choice(one_pass.PROGRAMS)(d)
        last.is_output = True
    elif rng.random() < 0.22:
        d.edge = rng.choices(list(edges.PROGRAMS), list(edges.PROGRAMS.values()))[0]
        d.edge(d).is_output = True
    else:
        first = _chain(d, seed, _WITH_AXES)
    by_class = rng.random() < 0.65
    misaligned = frozenset(t.name for t in d.params if rng.random() < 0.5 and by_class and seed % 7 == 0)
    # On a chip of one multiprocessor, small arrays get the plans of large ones. Sums are split on a big chip.
    architecture = rng.choice(["sm_90"] * (6 if first is operators.matmul else 2) + ["sm_80", "sm_75"])
    few = rng.random() < (0.3 if first is operators.matmul else 0.85)
    target = lr.Target(architecture, multiprocessors=rng.choice([1, 1, 1, 2, 4]) if few else None)
    fast_math = rng.choice([None, None, True, False])
    # `True` approximates whatever the consequences, and at the edges there are some.
    fast_math = None if fast_math and d.edge else fast_math
    # An infinity would magnify any rounding, so only exact programs get one.
    infinities = (math.inf, -math.inf) if all(t.element.is_exact for t in d.tensors) else ()
    holes = (math.nan, *infinities) if d.bears_nan and rng.random() < 0.3 else ()
    rules = _rules(rng) if forced is None else [*forced, *lr.rules.default_rules()]
    options = rules, target, fast_math, by_class, misaligned, holes, rng.random() < 0.3
    return Case(seed, d.script(f"f{seed}"), d, *options)


def _chain(d: Draft, seed: int, with_axes: dict[Step, float]) -> Step | None:
    """Adds a few steps, and returns the first if the input was made for it."""
    rng = d.rng
    x, first = _start(d)
    steps = rng.choice([1, 1, 1, 2, 2, 3] if seed % 16 else [4, 5, 7])
    for i in range(steps):
        table = _ANY_RANK | (with_axes if 0 < len(x.shape) < 5 else {})
        step = first if first and not i else rng.choices(list(table), list(table.values()))[0]
        x = step(d, x)
        d.bears_nan &= step.__module__ in _BEARING_NAN
        x.is_output |= rng.random() < 0.2
        if x.is_last or volume(x.shape) > MAX_ELEMENTS:
            break
        if i < steps - 1 and rng.random() < 0.15:  # A branch from an earlier tensor.
            x.is_output = True
            x = rng.choice([tensor for tensor in d.tensors if not tensor.is_last])
    x.is_output = True
    for tensor in d.tensors:
        tensor.is_output |= tensor.data is None and not tensor.is_last and rng.random() < 0.1
    return first


def _start(d: Draft) -> tuple[Tensor, Step | None]:
    """The first input, and the first step if the shape is made for one."""
    rng = d.rng

    def some(most: int) -> int:
        n = int(math.exp(rng.uniform(0, math.log(most + 1))))
        return rng.choice([n, n, -(-n // 8) * 8, 1 << n.bit_length() - 1])

    first: Step | None = None
    dtype, data = random_dtype(rng), "small"
    match rng.choices(
        ["small", "rows", "long", "many", "square", "product", "image"], [36, 24, 11, 6, 9, 11, 5]
    )[0]:
        case "small":
            shape = [
                0 if rng.random() < 0.04 else some(12) for _ in range(rng.choice([0, 1, 2, 2, 2, 3, 3, 4]))
            ]
        case "rows":
            shape = [*(some(6) for _ in range(rng.randint(1, 2))), some(300)]
        case "long":
            shape = rng.choice(
                [[some(5), 500 + some(8000)], [1000 + some(30000)], [200 + some(2000), some(16)]]
            )
            first = rng.choice([operators.reduction, operators.softmax, operators.arg_reduction, None])
        case "many":
            length = some(40)
            shape = [rng.randint(17000, 24000) // length, length]
        case "square":
            side = 7 + some(60)
            shape = [*[some(3)] * rng.randrange(2), side, rng.choice([side, 7 + some(60)])]
            first = rng.choice([operators.transpose, operators.transpose, None])
        case "product":
            shape = [
                *[some(3)] * rng.randrange(2),
                rng.choice([some(8), 8 + some(60)]),
                8 * some(12) + rng.choice([0, 0, 3]),
            ]
            if rng.random() < 0.25:  # Few outputs and a long sum.
                shape, d.symbolic = [8 + some(6), 256 * rng.randint(3, 5)], 0
            first, dtype = operators.matmul, rng.choice([dtype, *HALVES, "float16", "float32"])
        case _:
            shape = [some(2), 2 + some(8), 2 + some(8), rng.choice([some(8), 8, 16, 32])]
            first, dtype = operators.window, rng.choice([dtype, "float16", random_float(rng)])
    if shape and first in (None, operators.softmax) and rng.random() < 0.06:
        first = rng.choice([operators.softmax, operators.softmax, operators.arg_reduction])
        dtype, data = random_float(rng), "masked"
    sizes = {n: d.size(n) for n in dict.fromkeys(shape)}
    x = d.input([sizes[n] for n in shape], dtype, data)
    x.is_last = data == "masked"
    return x, first


def _rules(rng: Random) -> list[lr.rules.Rule]:
    rules, roll = lr.rules, rng.random()
    if roll < 0.62:
        return rules.default_rules()
    if roll < 0.66:
        return [rules.Fallback()]
    if roll < 0.70:
        return [rules.GeneralReduction(classic=True), *rules.default_rules()]
    plan = _row_plan(rng)
    chosen = rng.choice([[rules.GEMV(plan), rules.Reduction(plan)], [rules.WarpSoftmax(plan)], []])
    elements = RowPlan(rows=rng.choice([1, 32, 96]), vector=plan.vector, repeats=rng.choice([1, 2, 3]))
    defaults = rules.default_rules()
    return [
        *chosen,
        rules.GeneralReduction(plan),
        *defaults[:-2],
        rules.Elementwise(elements),
        *defaults[-2:],
    ]


def _row_plan(rng: Random) -> RowPlan:
    threads, rows = rng.choice([1, 2, 4, 8, 32, 32, 64, 96, 128]), rng.choice([1, 1, 2, 3, 4, 8])
    if rng.random() < 0.2:
        return RowPlan(min(threads, 8), rng.choice([16, 32]), repeats=rng.choice([1, 2]), staged=True)
    hold = rng.choice(["registers", "shared", "shared", "stream"])
    return RowPlan(
        threads,
        rows,
        vector=rng.choice([1, 2, 4, 4, 8]),
        hold=hold,
        steps=1 if hold == "registers" else rng.choice([1, 2, 4]),
        cluster=rng.choice([1, 1, 1, 2, 4]),
        repeats=rng.choice([1, 1, 1, 2]),
        chunk=rng.choice([0, 0, 0, 8, 64, 256]),
    )


def _fill(rng: np.random.Generator, tensor: Tensor, sizes: dict[str, int], holes: tuple[float, ...]) -> Any:
    """Small multiples of a half, so that sums are exact and maxima tie."""

    def value(size: Size) -> int:
        return int(eval(size.text, {}, sizes))

    shape, dtype = tuple(map(value, tensor.shape)), DType(tensor.dtype).numpy
    if tensor.data is None:
        return np.full(shape, 77).astype(dtype)
    if callable(tensor.data):
        return np.ascontiguousarray(tensor.data(rng, shape)).astype(dtype)
    if isinstance(tensor.data, Size):
        return rng.integers(0, value(tensor.data), shape).astype(dtype)
    if tensor.data == "wild":
        return rng.integers(0, 2**64, shape, np.uint64).astype(dtype)
    if tensor.dtype not in FLOATS:
        return rng.integers(
            -4 if tensor.dtype[0] == "i" else 0, 2 if tensor.dtype == "bool" else 5, shape
        ).astype(dtype)
    # With one spread for all, the maximum of every long row would be the same.
    array = np.clip(np.rint(rng.normal(rng.choice([-3, 0, 0, 3]), rng.choice([1, 2, 4]), shape)), -8, 8) / 2
    if tensor.data == "masked":
        rate = rng.choice([0, 0.5, 0.98, 1], (*shape[:-1], 1))
        array = np.where(rng.random(shape) < rate, -np.inf, array)
    if holes:  # Few enough that many rows have none.
        rate = rng.choice([0, 0.3, 2]) / max((1, *shape))
        array = np.where(rng.random(shape) < rate, rng.choice(holes, shape), array)
    return np.asarray(array).astype(dtype)


def _place(array: Any, is_misaligned: bool) -> Any:
    """A copy at an address that is a multiple of 16, or one element past one."""
    array = np.asarray(array)
    raw = np.empty(array.nbytes + 32, np.uint8)
    start = -raw.ctypes.data % 16 + array.itemsize * is_misaligned
    placed = raw[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    placed[...] = array
    return placed
