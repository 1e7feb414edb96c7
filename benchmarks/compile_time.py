"""The CPU time to compile, up to the emitted program. It needs no GPU.

    python -m benchmarks.compile_time [ops] [sizes] [--against CHECKOUT] [--repeats N]

`ops` builds each operator in a fresh process with an empty disk cache (cold), and then in a second (warm).
`sizes` parses, schedules and emits functions of few and of many blocks. Checkouts take turns, so a slow spell
hits them all, and each figure is the least of its repeats.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from time import process_time

Seconds = dict[str, float]

ROWS = ("add_rms_norm", "argmax", "cross_entropy", "gelu", "layer_norm", "log_softmax", "logsumexp")
ROWS += ("rms_norm", "rms_norm_int8", "silu_mul", "softmax", "sum", "transpose")
OPS = dict.fromkeys(ROWS, "4096, 4096") | {
    "avg_pool2d": "32, 56, 56, 64",
    "conv2d": "32, 56, 56, 64, 64, padding=1",
    "embedding": "4096, 32000, 4096",
    "group_norm": "32, 1024, channels=256",
    "int4_gemv": "1, 4096, in_features=4096",
    "linear": "4096, 4096, 4096",
    "masked_softmax": "32, 1024, 1024",
    "max_pool2d": "32, 56, 56, 64",
    "rope": "4096, 32, width=128",
}


def norms(count: int) -> str:
    """A chain of RMS norms, of two blocks each."""
    lines = ["def norms(X0: T.Buffer((64, 1024)), Y: T.Buffer((64, 1024))):"]
    for n in range(count // 2):
        x, y, total = f"X{n}", "Y" if n + 1 == count // 2 else f"X{n + 1}", f"Squares{n}"
        lines += [f"    {total} = T.alloc_buffer((64,))"] + [f"    {y} = T.alloc_buffer((64, 1024))"] * (
            y != "Y"
        )
        lines += [
            "    for i, k in T.grid(64, 1024):",
            f"        with T.block('squares{n}'):",
            "            vi, vk = T.axis.remap('SR', [i, k])",
            "            with T.init():",
            f"                {total}[vi] = 0.0",
            f"            {total}[vi] = {total}[vi] + {x}[vi, vk] * {x}[vi, vk]",
            "    for i, j in T.grid(64, 1024):",
            f"        with T.block('scale{n}'):",
            "            vi, vj = T.axis.remap('SS', [i, j])",
            f"            {y}[vi, vj] = {x}[vi, vj] * T.rsqrt({total}[vi] / 1024.0 + 1e-5)",
        ]
    return "\n".join(["@T.prim_func", *lines])


def updates(count: int) -> str:
    """An optimiser's step: each block updates a tensor of its own length in place."""
    params = (f"{name}{n}: T.Buffer(({1024 + 8 * n},))" for n in range(count) for name in "WG")
    lines = [f"def updates({', '.join(params)}):"]
    for n in range(count):
        lines += [
            f"    for i in range({1024 + 8 * n}):",
            f"        with T.block('update{n}'):",
            "            vi = T.axis.remap('S', [i])",
            f"            W{n}[vi] = W{n}[vi] - 0.01 * G{n}[vi]",
        ]
    return "\n".join(["@T.prim_func", *lines])


SIZES: dict[str, tuple[Callable[[int], str], int]] = {"norms": (norms, 10), "updates": (updates, 100)}


def time_here(name: str, count: int) -> Seconds:
    """Runs in a process of its own, with the checkout to measure on the path."""
    marks = {"start": process_time()}
    import looprules as lr

    marks["import"] = process_time()
    if name in OPS:
        func = eval(f"lr.ops.{name}({OPS[name]})")
        marks["parse"] = process_time()
        assert lr.build(func, target="sm_90", backend="cpu").source
        marks["build"] = process_time()
    else:
        func = lr.parse(SIZES[name][0](count))
        marks["parse"] = process_time()
        func = lr.schedule(func, target="sm_90")
        marks["schedule"] = process_time()
        lr.emit_cuda(func, "sm_90")
        marks["emit"] = process_time()
    return {step: marks[step] - start for step, start in zip(list(marks)[1:], marks.values(), strict=False)}


def time_in_process(checkout: Path, cache: str, name: str, count: int = 0) -> Seconds:
    command = [sys.executable, "-P", __file__, "--here", name, str(count)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "LOOPRULES_CACHE": cache}
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def cold_and_warm(checkout: Path, name: str) -> Seconds:
    with tempfile.TemporaryDirectory() as cache:
        cold, warm = (time_in_process(checkout, cache, name) for _ in range(2))
    return {"import": min(cold["import"], warm["import"]), "cold": cold["build"], "warm": warm["build"]}


def by_step(checkout: Path, name: str, count: int) -> Seconds:
    with tempfile.TemporaryDirectory() as cache:
        seconds = time_in_process(checkout, cache, name, count)
    return {step: seconds[step] for step in ("parse", "schedule", "emit")}


def least(measure: Callable[..., Seconds], case: tuple, checkouts: list[Path], repeats: int) -> list[float]:
    """For each checkout in turn, the least time of each step."""
    rounds = [
        [t for checkout in checkouts for t in measure(checkout, *case).values()] for _ in range(repeats)
    ]
    return list(map(min, zip(*rounds, strict=True)))


def print_heading(first: str, steps: Iterable[str], checkouts: list[Path]) -> None:
    labels = ["", *(f", {checkout.name}" for checkout in checkouts[1:])]
    columns = [step + label for label in labels for step in steps]
    print(f"\n| {first} | {' | '.join(columns)} |\n| --- |{' ---: |' * len(columns)}")


def print_row(name: str, numbers: Iterable[float], scale: int = 1000) -> None:
    print(f"| {name} | {' | '.join(f'{number * scale:.1f}' for number in numbers)} |", flush=True)


def report_ops(checkouts: list[Path], repeats: int) -> None:
    print_heading("Operator (ms)", ("Import", "Cold", "Warm"), checkouts)
    rows = []
    for name in sorted(OPS):
        rows.append(least(cold_and_warm, (name,), checkouts, repeats))
        print_row(name, rows[-1])
    print_row("Median", map(statistics.median, zip(*rows, strict=True)))


def report_sizes(checkouts: list[Path], repeats: int) -> None:
    print_heading("Blocks (ms)", ("Parse", "Schedule", "Emit"), checkouts)
    for name, (_, count) in SIZES.items():
        small, large = (least(by_step, (name, n), checkouts, repeats) for n in (count, 10 * count))
        print_row(f"{count} {name}", small)
        print_row(f"{10 * count} {name}", large)
        print_row("Ratio", (b / a for a, b in zip(small, large, strict=True)), scale=1)


def main() -> None:
    reports = {"ops": report_ops, "sizes": report_sizes}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="ops | sizes")
    parser.add_argument("--against", type=Path, action="append", default=[], help="another checkout")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--here", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.here:
        print(json.dumps(time_here(options.here[0], int(options.here[1]))))
        return
    if unknown := set(options.tables) - set(reports):
        parser.error(f"there is no table {unknown.pop()!r}: use ops or sizes")
    for checkout in options.against:
        if not (checkout / "looprules").is_dir():
            parser.error(f"{checkout} is no checkout of looprules")
    checkouts = [Path(__file__).parents[1], *(checkout.resolve() for checkout in options.against)]
    for table in options.tables or reports:
        reports[table](checkouts, options.repeats)


if __name__ == "__main__":
    main()
