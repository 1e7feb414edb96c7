"""Random chains of a product, stages on its rows and perhaps a second product, each in one of many spellings.

`python -m tests.fuzz.chains FIRST COUNT [cpu]` runs some. Without a back end it evaluates the derived loops.
"""

from __future__ import annotations

import sys
import textwrap
from dataclasses import dataclass, replace
from random import Random

import numpy as np

import looprules as lr
from looprules.rules import Attention, Context, Declined, default_rules
from looprules.rules.attention.derive import derive
from looprules.rules.attention.line_up import line_up, tidy
from looprules.rules.attention.match import chain_from
from looprules.rules.engine.prepare import prepare
from looprules.target import DEFAULT_TARGET
from looprules.tir.dtypes import DType
from looprules.tir.visit import blocks

NEG = 'T.float32("-inf")'
# Over the head `h`, the query `i` and the key `j`.
MASKS = {
    "none": None,
    "causal": "j <= i",
    "earlier": "j < i",
    "aligned": "j <= i + m - n",
    "window": "j <= i and i - 5 < j",
    "prefix": "j <= i or j < 7",
    "sinks": "j <= i and (i - 4 < j or j < 2)",
    "band": "i - 3 <= j and j <= i + 9",
    "chunks": "j // 12 == i // 12",
    "even": "(i + j) % 2 == 0",
    "length": "j < Length[h]",
    "causal length": "j < Length[h] and j <= i",
    "array": "Keep[i, j] != 0",
    # The first test keeps the second's load within its array.
    "short array": "j + 9 < m and Keep[i, j + 9] != 0",
    "causal keys": "j <= i and Keep[j, 0] != 0",
}
BOUNDS = {
    "causal": "T.min(i + 1, m)",
    "earlier": "T.min(i, m)",
    "length": "Length[h]",
    "window": "T.max(i - 4, 0), T.min(i + 1, m)",
}
SCORES = {
    "dot": "{}",
    "scale": "{} * 0.25",
    "large scale": "{} * 1.5",
    "negative scale": "{} * -0.25",
    "divided": "{} / 4.0",
    "rounded": "T.float32(T.Cast(dtype, {})) * 0.25",
    "bias": "{} * 0.25 + Bias[h, i, j]",
    "alibi": "{} * 0.25 + Slope[h] * T.float32(j - i)",
    "cap": "T.tanh({} * 0.1) * 3.0",
}
SHIFTS = {
    "plain": "{0}",
    "floor": 'T.max({0}, T.min_value("float32"))',
    "zero": f"T.if_then_else({{0}} == {NEG}, T.float32(0), {{0}})",
}
ONLINE = ("online", "branching", "normalised")
# Two roundings of the result, and as many of each weight.
TOLERANCE = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 3e-5}


@dataclass(frozen=True)
class Chain:
    """`hide` is how the mask is spelled, `divide` where the softmax's sum comes in, and `end` what is stored."""

    n: int = 19
    m: int = 37
    depth: int = 16
    features: int = 16
    group: int = 1
    symbolic: bool = False
    dtype: str = "float16"
    style: str = "blocks"  # blocks, loops, in place, online, branching, normalised
    score: str = "scale"
    mask: str = "none"
    hide: str = "select"  # select, guard, if, bound, fill, add
    start: str = NEG
    shift: str = "plain"
    divide: str = "before"  # before, after, exponent
    rounds: bool = True
    end: str = "mix"  # mix, mix and lse, relu, lse, argmin, label, mean label
    scales_queries: bool = False
    dropout: str = ""  # a mask of the weights that the softmax's sum does not see

    def script(self) -> str:
        sizes = "n, m = T.int32(), T.int32()" if self.symbolic else f"n, m = T.meta_var(({self.n}, {self.m}))"
        buffers = [
            f'{name} = T.match_buffer(p{name}, ({shape},), "{t}")' for name, shape, t in self._params()
        ]
        header = ", ".join(f"p{name}: T.handle" for name, _, _ in self._params())
        body = self._online() if self.style in ONLINE else self._passes()
        text = "\n".join([sizes, *buffers, body]).replace("dtype", f'"{self.dtype}"')
        return f"@T.prim_func\ndef chain({header}):\n{textwrap.indent(text, '    ')}\n"

    def _params(self) -> list[tuple[str, str, str]]:
        heads, t = 2 * self.group, self.dtype
        return [
            ("Q", f"{heads}, n, {self.depth}", t),
            ("K", f"2, m, {self.depth}", t),
            ("V", f"2, m, {self.features}", t),
            ("Bias", f"{heads}, n, m", "float32"),
            ("Slope", f"{heads}", "float32"),
            ("Keep", "n, m", "int32"),
            ("Length", f"{heads}", "int32"),
            ("Label", f"{heads}, n", "int32"),
            ("Out", f"{heads}, n, {self.features}", t),
            ("Row", f"{heads}, n", "int32" if self.end == "argmin" else "float32"),
        ]

    def arguments(self, seed: int = 0) -> list[np.ndarray]:
        rng, arrays = np.random.default_rng(seed), []
        for name, text, dtype in self._params():
            shape = eval(f"({text},)", {"n": self.n, "m": self.m})
            if name in ("Keep", "Length", "Label"):
                data = rng.integers(
                    0, {"Keep": 2, "Length": self.m + 1, "Label": max(self.m, 1)}[name], shape
                )
                if name != "Label":
                    data[:1] = 0  # a row that sees nothing
            else:  # Eighths make the dot products exact, and so an argmin the same in any order.
                data = np.rint(rng.standard_normal(shape) * 8) / 8 if name not in ("Out", "Row") else 77
            arrays.append(np.broadcast_to(data, shape).astype(DType(dtype).numpy))
        return arrays

    # What the spellings share

    @property
    def _condition(self) -> str | None:
        return MASKS[self.mask]

    @property
    def _skips(self) -> bool:
        return self._condition is not None and self.hide in ("if", "bound")

    @property
    def _product(self) -> str:
        return (
            f"T.float32(Q[h, i, k]){' * 0.75' * self.scales_queries} * T.float32(K[h // {self.group}, j, k])"
        )

    @property
    def _value(self) -> str:
        return f"T.float32(V[h // {self.group}, j, f])"

    def _scored(self, dot: str) -> str:
        score = SCORES[self.score].format(dot)
        if self._condition is None or self._skips:
            return score
        if self.hide == "add":
            added = f"{score} + T.if_then_else({self._condition}, T.float32(0), {NEG})"
            return f"T.float32(T.Cast(dtype, {added}))" if self.score == "rounded" else added
        return (
            f"T.if_then_else({self._condition}, {score}, {'T.float32(-1e9)' if self.hide == 'fill' else NEG})"
        )

    def _guarded(self, term: str) -> str:
        is_guarded = self._condition and self.hide == "guard"
        return f"T.if_then_else({self._condition}, {term}, T.float32(0))" if is_guarded else term

    def _over_keys(self, body: str) -> str:
        if self._skips and self.hide == "bound" and self.mask in BOUNDS:
            return _under(f"for j in range({BOUNDS[self.mask]}):", body)
        return _under("for j in range(m):", _under(f"if {self._condition}:", body) if self._skips else body)

    def _online(self) -> str:
        shift = SHIFTS[self.shift].format("new")
        features, value = f"for f in range({self.features}):", self._value
        weights = f"new = T.max(top, x)\nc = T.exp(top - {shift})\np = T.exp(x - {shift})\ntop = new"
        updates = {
            "online": [
                weights,
                "total = total * c + p",
                _under(features, f"Acc[f] = Acc[f] * c + p * {value}"),
            ],
            "normalised": [
                weights,
                "old = total\ntotal = total * c + p",
                _under(features, f"Acc[f] = (Acc[f] * old * c + p * {value}) / total"),
            ],
            "branching": [
                "if x > top:\n    total *= T.exp(top - x)",
                textwrap.indent(_under(features, "Acc[f] *= T.exp(top - x)") + "\ntop = x", "    "),
                "total += T.exp(x - top)",
                _under(features, f"Acc[f] += T.exp(x - top) * {value}"),
            ],
        }
        step = [
            "dot = 0.0",
            _under(f"for k in range({self.depth}):", f"dot += {self._product}"),
            f"x = {self._scored('dot')}",
            *updates[self.style],
        ]
        row = [
            f'Acc = T.alloc_buffer(({self.features},), "float32", scope="local")',
            f"top = {self.start}\ntotal = 0.0",
            _under(features, "Acc[f] = 0.0"),
            self._over_keys("\n".join(step)),
            _under(features, "Out[h, i, f] = Acc[f]" + " / total" * (self.style != "normalised")),
        ]
        return _under(f"for h, i in T.grid({2 * self.group}, n):", "\n".join(row))

    def _passes(self) -> str:
        """Each pass is (iterators after h and i, init, update)."""
        in_place, x = self.style == "in place", "X[h, i, j]" if self.style != "in place" else "S[h, i, j]"
        weight = f"T.exp({x} - {SHIFTS[self.shift].format('Top[h, i]')})"
        passes = [
            ("jk", "S[h, i, j] = 0.0", f"S[h, i, j] += {self._product}"),
            ("j", "", f"{x} = {self._scored('S[h, i, j]')}"),
        ]
        if self.end == "argmin":
            update = f"if {x} > Top[h, i]:\n    Top[h, i] = {x}\n    Row[h, i] = j"
            return self._spell([*passes, ("J", f"Top[h, i] = {NEG}\nRow[h, i] = 0", update)])
        if self.end == "relu":
            weight = f"T.max({x}, 0.0) * 0.125"
        else:
            passes.append(("J", f"Top[h, i] = {self.start}", f"Top[h, i] = T.max(Top[h, i], {x})"))
            if in_place and "label" not in self.end and self.divide != "exponent":
                passes.append(("j", "", f"{x} = {weight}"))
                weight = x
            passes.append(("J", "Sum[h, i] = 0.0", f"Sum[h, i] += {self._guarded(weight)}"))
        if self.end in ("mix", "mix and lse", "relu"):
            before = self.divide != "after" and self.end != "relu"
            by_exponent = f"T.exp({x} - (Top[h, i] + T.log(Sum[h, i])))"
            divided = by_exponent if self.divide == "exponent" else f"{weight} / Sum[h, i]"
            weight = divided if before else weight
            if self.dropout:
                weight = f"T.if_then_else({MASKS[self.dropout]}, {weight}, T.float32(0))"
            weight = self._guarded(weight)
            passes.append(("j", "", f"P[h, i, j] = {weight}"))
            passes.append(
                ("fJ", "Acc[h, i, f] = 0.0", f"Acc[h, i, f] += T.float32(P[h, i, j]) * {self._value}")
            )
            passes.append(
                (
                    "f",
                    "",
                    "Out[h, i, f] = Acc[h, i, f]" + " / Sum[h, i]" * (not before and self.end != "relu"),
                )
            )
        if self.end in ("mix and lse", "lse", "label"):
            passes.append(
                (
                    "",
                    "",
                    "Row[h, i] = Top[h, i] + T.log(Sum[h, i])"
                    + f" - {x[0]}[h, i, Label[h, i]]" * (self.end == "label"),
                )
            )
        if self.end == "mean label":
            loss = f"Row[0, 0] += Top[h, i] + T.log(Sum[h, i]) - {x[0]}[h, i, Label[h, i]]"
            return f"{self._spell(passes)}\n" + _under(f"for h, i in T.grid({2 * self.group}, n):", loss)
        return self._spell(passes)

    def _spell(self, passes: list[tuple[str, str, str]]) -> str:
        heads, extents = 2 * self.group, {"j": "m", "J": "m", "k": self.depth, "f": self.features}
        shapes = dict.fromkeys("SXP", "n, m") | {"Top": "n", "Sum": "n", "Acc": f"n, {self.features}"}
        used = "".join(update for _, _, update in passes)
        lines = [
            f'{name} = T.alloc_buffer(({heads}, {shape}), "{self.dtype if name == "P" and self.rounds else "float32"}")'
            for name, shape in shapes.items()
            if f"{name}[" in used
        ]
        nests = []
        for number, (axes, init, update) in enumerate(passes):
            if self.style == "blocks":
                names = ["h", "i", *axes.lower()]
                kinds = "SS" + "".join("R" if axis in "Jk" else "S" for axis in axes)
                loops = ", ".join(f"l{name}" for name in names)
                inside = [
                    f'{", ".join(names)} = T.axis.remap("{kinds}", [{loops}])',
                    *([_under("with T.init():", init)] if init else []),
                ]
                inside.append(
                    _under(f"if {self._condition}:", update) if self._skips and "j" in names else update
                )
                grid = ", ".join(map(str, (heads, "n", *(extents[axis] for axis in axes))))
                nests.append(
                    _under(
                        f"for {loops} in T.grid({grid}):",
                        _under(f'with T.block("b{number}"):', "\n".join(inside)),
                    )
                )
                continue
            text = update
            for axis in reversed(axes):
                text = (
                    self._over_keys(text)
                    if axis in "jJ"
                    else _under(f"for {axis} in range({extents[axis]}):", text)
                )
                text = f"{init}\n{text}" if axis in "Jk" else text
            nests.append(text)
        body = "\n".join(nests)
        return "\n".join(
            [*lines, body if self.style == "blocks" else _under(f"for h, i in T.grid({heads}, n):", body)]
        )


def _under(header: str, body: str) -> str:
    return f"{header}\n{textwrap.indent(body, '    ')}"


def random_chain(seed: int) -> Chain:
    rng = Random(seed)
    chain = Chain(
        n=rng.choice([1, 3, 16, 19, 40]),
        m=rng.choice([2, 16, 23, 37, 64, 70]),
        depth=rng.choice([8, 16, 24]),
        features=rng.choice([8, 16, 24]),
        group=rng.choice([1, 1, 3]),
        symbolic=rng.random() < 0.25,
        dtype=rng.choice(["float16", "float16", "bfloat16", "float32"]),
        style=rng.choice(["blocks", "blocks", "loops", "in place", *ONLINE]),
        score=rng.choice(list(SCORES)),
        mask=rng.choice(list(MASKS)),
        hide=rng.choice(["select", "guard", "if", "bound", "fill", "add"]),
        start=rng.choice([NEG, NEG, 'T.min_value("float32")']),
        shift=rng.choice(["plain", *SHIFTS]),
        divide=rng.choice(["before", "before", "after", "exponent"]),
        rounds=rng.random() < 0.7,
        end=rng.choice(["mix"] * 5 + ["mix and lse", "relu", "lse", "argmin", "label", "mean label"]),
        scales_queries=rng.random() < 0.2,
    )
    if (
        chain.divide == "after"
    ):  # Otherwise the divisor may have to stay inside a rounding that the mask hides.
        chain = replace(chain, dropout=rng.choice(["", "array", "short array", "causal keys"]))
    if chain.style in ONLINE[1:]:  # Their own order makes NaN of a row whose first score is -inf.
        return replace(chain, end="mix", shift="plain", hide="bound" if chain.hide == "bound" else "if")
    if chain.style == "online":  # From -inf, its own order makes NaN of a row whose first score is hidden.
        return replace(chain, end="mix", shift=chain.shift if chain.hide in ("if", "bound") else "floor")
    return replace(chain, hide="select") if "label" in chain.end and chain.hide in ("if", "bound") else chain


def derived(
    func: lr.PrimFunc, fast_math: bool | None = None, share: bool = False, **tiles: int
) -> lr.Schedule | Declined:
    """`func` after the algebra, with no loop bound to threads."""
    sch = lr.Schedule(func)
    prepare(sch, fast_math)
    chains = [chain_from(sch.func, block.name) for block in blocks(sch.func.body)]
    chain = next((each for each in chains if not isinstance(each, Declined)), chains[0])
    if not isinstance(chain, Declined):
        chain = tidy(sch, chain, context := Context(DEFAULT_TARGET, fast_math))
    if not isinstance(chain, Declined):
        chain = line_up(sch, chain, context, share=share)
    if not isinstance(chain, Declined):
        chain = derive(chain, context, **({"rows": 8, "keys": 8} | tiles))
    return chain if isinstance(chain, Declined) else sch


def assert_agrees(got: list[np.ndarray], wanted: list[np.ndarray], tolerance: float) -> None:
    for ours, theirs in zip(got, wanted, strict=True):
        theirs = theirs.astype("float64")
        size = np.abs(theirs[np.isfinite(theirs) & (abs(theirs) < 70)]).max(initial=1)
        np.testing.assert_allclose(ours.astype("float64"), theirs, rtol=tolerance, atol=tolerance * size)


def check_chain(seed: int, backend: str | None = None) -> str:
    """Returns "fused", or why the chain is not."""
    chain, rng = random_chain(seed), Random(-seed)
    func, wanted, got = lr.parse(chain.script()), chain.arguments(seed), chain.arguments(seed)
    fast_math = rng.choice([None, None, None, True, False])
    with np.errstate(all="ignore"):
        lr.evaluate(func, *wanted)
    if backend:
        options = [Attention(), *default_rules()], rng.choice(["sm_90", "sm_80"])
        lr.build(func, *options, backend, fast_math)(*got)
        explained = repr(lr.explain(func, *options, fast_math=fast_math))
        assert "a primitive refused" not in explained, explained
        outcome = "fused" if "AttentionPlan" in explained else "not fused"
    else:
        tiles = {"rows": rng.choice([4, 8]), "keys": rng.choice([4, 8]), "splits": rng.choice([1, 1, 3])}
        sch = derived(
            func, fast_math, features=24, align=rng.random() < 0.7, share=rng.random() < 0.3, **tiles
        )
        if isinstance(sch, Declined):
            return "fast_math=False" if fast_math is False else sch.reason
        with np.errstate(all="ignore"):
            lr.evaluate(sch.func, *got)
        report, outcome = lr.verify(sch.func), "fused"
        assert (
            report.proved
            or "Length" in chain.script().partition("pRow")[2].partition("for ")[2]
            or "label" in chain.end
        ), report
    assert_agrees(got, wanted, TOLERANCE[chain.dtype] if not (backend and fast_math) else 3e-2)
    return outcome


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    for number in range(first, first + count):
        try:
            if (result := check_chain(number, *sys.argv[3:])) != "fused":
                print(number, result, flush=True)
        except Exception as error:
            print(
                f"FAULT {number}: {random_chain(number)}\n{type(error).__name__}: {str(error)[:600]}",
                flush=True,
            )
