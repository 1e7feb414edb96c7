"""Random small kernels, judged by the verifier and by following every thread through every access."""

import random
import re
from itertools import combinations, count

import pytest

from looprules.analysis.verify import verify
from looprules.errors import VerifyError
from looprules.tir.host import host_int
from looprules.tir.nodes import Block, If, Loop
from looprules.tir.parser import parse
from looprules.tir.signature import sizes
from looprules.tir.visit import loads, statements

THREADS, SLOTS = 2, 4
HEADER = f"""
@T.prim_func
def main(y: T.handle):
    T.func_attr({{"tir.is_scheduled": True}})
    n = T.int32()
    Y = T.match_buffer(y, (n, {SLOTS}))
    G = T.alloc_buffer((n, {SLOTS}))
    S = T.alloc_buffer((n, {SLOTS}), scope="shared")
    L = T.alloc_buffer((n, {SLOTS}), scope="local")
"""


def random_kernel(rng):
    """Mostly reads of what is written already, at the usual place, so that many kernels are right."""
    names, written = count(), ["Y"]

    def element(buffer, loops):
        row = rng.choice(["b"] * 30 + ["0", "n - 1 - b", "(b + 1) % n", "b + 1"])
        a, b = [*loops, "0", "0"][:2]
        usual = f"{a} * 2 + {b}"
        column = rng.choice([usual] * 12 + [f"{b} * 2 + {a}", a, "0", f"3 - ({usual})", f"({usual} + b) % 4"])
        return f"{buffer}[{row}, {column}]"

    def statement(loops):
        target = rng.choice("YGSL")
        text = f"{element(target, loops)} = {element(rng.choice(written), loops)} + 1"
        written.append(target)
        if rng.random() < 0.15:
            return [f"if {rng.choice(['b', *loops])} > 0:", f"    {text}"]
        if loops and rng.random() < 0.5:
            extents = {"b": "n", **dict.fromkeys(loops, 2)}
            axes = [f"    {var} = T.axis.spatial({extent}, {var})" for var, extent in extents.items()]
            return [f'with T.block("s{next(names)}"):', *axes, f"    {text}"]
        return [text]

    def body(loops):
        lines = []
        for _ in range(rng.choice([1, 1, 2, 3] if not loops else [1, 1, 1, 2])):
            if len(loops) == 2 or rng.random() < 0.1:
                lines += statement(loops)
                continue
            is_bound = not any(var.startswith("t") for var in loops) and rng.random() < 0.7
            var = f"{'t' if is_bound else 'k'}{next(names)}"
            steps = f'T.thread_binding({THREADS}, thread="threadIdx.x")' if is_bound else "range(2)"
            lines += [f"for {var} in {steps}:", *(f"    {line}" for line in body([*loops, var]))]
        return lines

    lines = []
    for _ in range(rng.choice([1, 1, 1, 2])):
        lines += ['for b in T.thread_binding(n, thread="blockIdx.x"):', *(f"    {line}" for line in body([]))]
    return parse(HEADER + "".join(f"    {line}\n" for line in lines))


def accesses(body, values, path=()):
    """Each access in order: the statement, the element, whether it writes, and the loops' values."""
    for stmt in body:
        if isinstance(stmt, Loop):
            for value in range(host_int(stmt.extent, values)):
                yield from accesses(stmt.body, {**values, stmt.var: value}, (*path, (stmt, value)))
        elif isinstance(stmt, Block):
            yield from accesses(
                stmt.body, values | {i.var: host_int(i.value, values) for i in stmt.iters}, path
            )
        elif isinstance(stmt, If):
            yield from accesses(stmt.then if host_int(stmt.condition, values) else (), values, path)
        else:
            for access in (*loads(stmt.value), stmt):
                yield (
                    stmt,
                    (access.buffer, *(host_int(i, values) for i in access.indices)),
                    access is stmt,
                    path,
                )


def faults(func, n):
    """The kinds of fault in a run with `n` rows."""
    found, last, seen, touches = set(), {}, set(), {}
    for stmt, element, is_write, path in accesses(func.body, {sizes(func)[0]: n}):
        (buffer, row, column), (launch, block) = element, path[0]
        if not (0 <= row < n and 0 <= column < SLOTS):
            return {"bounds"}
        threads = [value for loop, value in path if loop.thread == "threadIdx.x"]
        if not threads:
            has_axis = any(isinstance(s, Loop) and s.thread == "threadIdx.x" for s in statements(launch))
            threads = range(THREADS) if stmt.buffer.scope == "local" and has_axis else [0]
        copies = {
            "global": {()},
            "shared": {(launch.var, block)},
            "local": {(launch.var, block, thread) for thread in threads},
        }[buffer.scope]
        if is_write:
            last[element] = copies
            seen |= {(element, copy) for copy in copies}
        elif buffer.name != "Y" and any((element, copy) not in seen for copy in copies):
            found.add("unwritten")
        elif buffer.name != "Y" and not copies <= last[element]:
            found.add("overwritten")
        touches.setdefault((element, launch.var), []).append((is_write, path))
    for ((buffer, *_), _), group in touches.items():
        for (a_writes, a), (b_writes, b) in combinations(group, 2):
            if not (a_writes or b_writes) or buffer.scope == "local":
                continue
            parting = next(
                ((x, y) for x, y in zip(a, b, strict=False) if x[0] is not y[0] or x[1] != y[1]), None
            )
            axis = parting[0][0].thread if parting and parting[0][0] is parting[1][0] else None
            if axis == "threadIdx.x" or (axis and buffer.scope == "global"):
                found.add("race")
    return found


def judge(func):
    try:
        report = verify(func)
    except VerifyError as error:
        n = int(re.search(r"n=(\d+)", str(error))[1])
        assert faults(func, n), f"{error}\n{func}"
        return "refuted"
    if all(claim.kind == "coverage" for claim in report.unknown):
        assert not any(faults(func, n) for n in range(5)), func
        return "proved"
    return "unknown"


@pytest.mark.parametrize("seed", range(2))
def test_verdicts_agree_with_a_run(seed):
    rng = random.Random(seed)
    verdicts = [judge(random_kernel(rng)) for _ in range(30)]
    assert min(verdicts.count("proved"), verdicts.count("refuted")) >= 5
