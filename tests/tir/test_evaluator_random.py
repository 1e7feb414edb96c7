"""Random programs, thick with dependences, give the evaluator and a scalar interpreter the same values."""

import random

import numpy as np
import pytest
from support.scalar_interpreter import interpret

from looprules.errors import EvaluationError
from looprules.tir import nodes as n
from looprules.tir.build import binary, index
from looprules.tir.dtypes import DType
from looprules.tir.evaluator import chains, evaluate, machine

SIZE = 6


class Programs:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.buffers = [n.Buffer(name, (index(SIZE),) * rank, DType.INT32) for rank, name in enumerate("SAM")]
        self.buffers += [n.Buffer(name, (index(SIZE),), DType.INT32) for name in "BX"]

    def func(self):
        return n.PrimFunc("main", tuple(self.buffers), (self.loop([], self.buffers, 3),))

    def subscript(self, names, buffers):
        roll, name = self.random.random(), self.random.choice(names)
        if roll < 0.55:
            return name % SIZE
        if roll < 0.56:
            return name + 1  # Sometimes out of bounds.
        if roll < 0.65:
            return self.load(names, buffers) % SIZE
        return (name * self.random.randrange(3) + self.random.choice([0, 1, 5, *names])) % SIZE

    def load(self, names, buffers):
        buffer = self.random.choice(buffers)
        return n.Load(buffer, tuple(self.subscript(names, buffers) for _ in buffer.shape))

    def value(self, names, buffers, favourites=(), depth=2):
        roll = self.random.random()
        if depth == 0 or roll < 0.3:
            return self.random.choice([self.load(names, buffers), self.random.choice(names) % 7, *favourites])
        a, b = (self.value(names, buffers, favourites, depth - 1) for _ in range(2))
        if roll < 0.45:
            return n.Select(self.condition(names, buffers, favourites), a, b)
        return binary(self.random.choice(["+", "+", "-", "*", "min", "max"]), a, b)

    def condition(self, names, buffers, favourites=()):
        a, b = (self.value(names, buffers, favourites, 0) for _ in range(2))
        test = binary(self.random.choice(["<", "<=", "=="]), a, b)
        return binary("and", test, self.condition(names, buffers)) if self.random.random() < 0.2 else test

    def updates(self, names, buffers):
        """Stores to one or two elements that mostly read those elements and the input."""
        cells = [self.load(names, buffers[:-1]) for _ in range(self.random.randint(1, 2))]
        sources = buffers[-1:] if self.random.random() < 0.7 else buffers
        old = n.Let(n.Var("old"), self.value(names, sources, cells))
        values = [*cells, old.var]
        body = tuple(n.Store(c.buffer, c.indices, self.value(names, sources, values)) for c in cells)
        if self.random.random() < 0.3:
            body = (n.If(self.condition(names, sources, cells), body[:1], body[1:]),)
        return (old, *body)

    def loop(self, names, buffers, depth):
        var, extent = n.Var("i"), index(self.random.randint(1, SIZE))
        if names and self.random.random() < 0.25:
            extent = self.subscript(names, buffers)
        inner, count = [*names, var], self.random.choice([1, 1, 2])
        return n.Loop(var, extent, sum((self.body(inner, buffers, depth - 1) for _ in range(count)), ()))

    def body(self, names, buffers, depth):
        roll = self.random.random()
        if depth and roll < 0.5:
            return (self.loop(names, buffers, depth),)
        if depth and roll < 0.6:
            local = n.Buffer("local", (), DType.INT32)
            first = n.Store(local, (), self.value(names, buffers))
            return (n.Alloc(local), first, self.loop(names, [local, *buffers], depth))
        if roll < 0.7:
            cell = self.load(names, buffers[:-1])
            update = binary(self.random.choice(["+", "max"]), cell, self.value(names, buffers[-2:]))
            it = n.BlockIter(n.Var("k"), "reduce", index(SIZE), self.subscript(names, buffers))
            init, body = ((n.Store(cell.buffer, cell.indices, value),) for value in (index(1), update))
            return (n.Block("b", (it,), body, init, self.condition(names, buffers[-1:])),)
        if roll < 0.73:
            cell = n.Load(buffers[-2], (names[-1] % SIZE,))
            return (n.While(cell > 2, (n.Store(cell.buffer, cell.indices, cell // 2),)),)
        return self.updates(names, buffers)


def check(seed):
    func = Programs(seed).func()
    rng = np.random.default_rng(seed)
    want = [rng.integers(-9, 9, (SIZE,) * len(buffer.shape), np.int32) for buffer in func.params]
    got = [array.copy() for array in want]
    try:
        interpret(func, *want)
    except IndexError:
        with pytest.raises(EvaluationError, match="out of bounds"):
            evaluate(func, *got)
        return
    evaluate(func, *got)
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b, err_msg=f"seed {seed}")


@pytest.mark.parametrize(
    ("instances", "min_array", "first_seed"), [(1 << 17, 8, 0), (16, 1, 1000), (64, 0, 2000)]
)
def test_agrees_with_the_scalar_interpreter(monkeypatch, instances, min_array, first_seed):
    monkeypatch.setattr(machine, "MAX_INSTANCES", instances)
    monkeypatch.setattr(machine, "EPOCHS", 5)
    monkeypatch.setattr(chains, "MIN_ARRAY", min_array)
    monkeypatch.setattr(chains, "STRETCH", 1)
    for seed in range(first_seed, first_seed + 100):
        check(seed)
