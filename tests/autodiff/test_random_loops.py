"""Random imperative loops, whose stores overlap and feed one another, against finite differences."""

from random import Random

import numpy as np

import looprules as lr
from tests.fuzz.gradients import compare_with_differences

HEADER = """
@T.prim_func
def f(X: T.Buffer((4, 4)), W: T.Buffer((4,)), At: T.Buffer((4,), "int32"), n: T.int32, Y: T.Buffer((4, 4))):
    S = T.alloc_buffer((4,))
    for i in range(4):
        S[i] = W[i]
        for j in range(4):
            Y[i, j] = X[j, i]
"""


class Writer:
    """Every loop variable and every subscript lies in `range(4)`."""

    def __init__(self, seed):
        self.rng, self.count = Random(seed), 0

    def subscript(self, loops):
        a, b = self.rng.choice(loops), self.rng.choice(loops)
        usual = [a, a, a, a, a, loops[-1], f"3 - {a}", "0"]
        return self.rng.choice([*usual, f"At[{a}]", f"({a} + {b}) % 4", f"{a} // 2", f"T.max({a} - 1, 0)"])

    def element(self, names, loops):
        name = self.rng.choice(names)
        rank = {"X": 2, "Y": 2, "W": 1, "S": 1}.get(name)
        return f"{name}[{', '.join(self.subscript(loops) for _ in range(rank))}]" if rank else name

    def value(self, loops, own):
        a, b = (self.element([*"XWYS", *own], loops) for _ in range(2))
        return self.rng.choice([a, f"T.sin({a})", f"T.sin({a} * {b})", f"T.tanh({a}) * 0.5 + T.cos({b})"])

    def body(self, loops, own, depth):
        rng, lines = self.rng, []
        for _ in range(rng.choice([1, 1, 2, 3]) if loops and self.count < 5 else 1):
            self.count += 1
            roll, name = rng.random(), f"v{self.count}"
            if not loops or (roll < 0.35 and depth < 3):
                uneven = [f"{loops[-1]} + 1", f"At[{loops[-1]}]", "1, 4"] if loops else []
                head = f"for {name} in range({rng.choice(['4', '4', '3', 'n', *uneven])}):"
                inner = self.body([*loops, name], own, depth + 1)
            elif roll < 0.5 and depth < 3:
                a = rng.choice(loops)
                tests = [f"{a} > 0", f"{a} % 2 == 0", f"At[{a}] < 2", f"{self.value(loops, own)} > 0.3"]
                head = f"if {rng.choice(tests)}:"
                inner = self.body(loops, own, depth + 1)
            elif roll < 0.6:
                lines += [f"{name} = {self.value(loops, own)}"]
                own = [*own, name]
                continue
            else:
                target, value = self.element([*"YYS", *own], loops), self.value(loops, own)
                new = rng.choice([value, value, f"{target} + {value}", f"T.max({target}, {value})"])
                lines += [f"{target} = {new}"]
                continue
            lines += [head, *(f"    {line}" for line in inner)]
        return lines


def check(seed):
    lines = [*Writer(seed).body([], [], 0), "for i in range(4):", "    Y[i, i] += S[i]"]
    func = lr.parse(HEADER + "".join(f"    {line}\n" for line in lines))
    rng = np.random.default_rng(seed)
    args = [
        rng.standard_normal((4, 4)),
        rng.standard_normal(4),
        rng.integers(0, 4, 4, "int32"),
        seed % 5,
        np.zeros((4, 4)),
    ]
    try:
        return compare_with_differences(func, args, seed)
    except lr.GradientError as error:
        if "nothing bounds their number" not in str(error):
            raise
        return 0


def test_random_loops():
    assert sum(map(check, range(8))) >= 8
