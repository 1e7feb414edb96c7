"""Turns the JSON records of `benchmarks.memory` and `benchmarks.sweep` into Markdown, and plots a sweep."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.results import (
    Record,
    Row,
    Table,
    cell,
    lowest,
    markdown,
    problems,
    speedup,
    speedups,
    time_cell,
)

PEERS = ("eager", "compile", "dlight")
# Smaller cases stay in the L2 cache between launches, so a copy is no measure for them.
LARGE_BYTES = 128_000_000


def tagged(record: Record, tag: str) -> list[Row]:
    return [row for row in record["cases"] if tag in row["tags"]]


def case_table(rows: list[Row]) -> Table:
    names = [n for n in ("looprules", "copy", *PEERS) if any(time_cell(row, n) != "-" for row in rows)]
    table = [["Case", "MB", *names, "of copy", "x best peer"]]
    for row in rows:
        ratios = cell(speedup(row, "copy"), ".0%"), cell(speedup(row, *PEERS), ".2f")
        table.append([row["name"], f"{row['bytes'] / 1e6:.1f}", *(time_cell(row, n) for n in names), *ratios])
    return table


def memory_report(record: Record) -> tuple[Table, list[str]]:
    summary = []
    for title, rows, peers in [
        ("Yardstick cases against the best peer", tagged(record, "yardstick"), PEERS),
        ("Yardstick cases against dlight", tagged(record, "yardstick"), ("dlight",)),
        ("All cases against the best peer", record["cases"], PEERS),
    ]:
        if ratios := speedups(rows, *peers):
            mean = f"geometric mean {geometric_mean(ratios.values()):.2f}x"
            summary.append(f"{title}, {len(ratios)} of {len(rows)} measured: {mean}, {lowest(ratios, '.2f')}")
    for title, rows in [("Rows of up to 4096", tagged(record, "short-rows")), ("All cases", record["cases"])]:
        summary += against_copy(f"{title}, 128 MB or more", [r for r in rows if r["bytes"] >= LARGE_BYTES])
    return case_table(record["cases"]), summary


def sweep_report(record: Record) -> tuple[Table, list[str]]:
    operators = list(dict.fromkeys(row["tags"][0] for row in record["cases"]))
    by_length: dict[str, dict[str, Row]] = {}
    for row in sorted(record["cases"], key=_length):
        by_length.setdefault(str(_length(row)), {})[row["tags"][0]] = row
    table = [["Length", *(title for operator in operators for title in (operator, "of copy", "x compile"))]]
    for length, rows in by_length.items():
        table.append([length])
        for row in (rows.get(operator, {"results": {}}) for operator in operators):
            ratios = cell(speedup(row, "copy"), ".0%"), cell(speedup(row, "compile"), ".2f")
            table[-1] += [time_cell(row, "looprules"), *ratios]
    summary = []
    for operator in operators:
        summary += against_copy(operator, [r for r in tagged(record, operator) if "long" not in r["tags"]])
    if faster := speedups(long := tagged(record, "long"), "compile"):
        count = f"{len(faster)} of {len(long)} measured"
        summary.append(f"Longer rows against torch.compile, {count}: {lowest(faster, '.2f')}")
    return table, summary


def _length(row: Row) -> int:
    return int(row["name"].split()[-1])


def against_copy(title: str, rows: list[Row]) -> list[str]:
    if not (ratios := speedups(rows, "copy")):
        return []
    figures = f"median {median(ratios.values()):.0%} of copy speed, {lowest(ratios, '.0%')}"
    return [f"{title}, {len(ratios)} of {len(rows)} measured: {figures}"]


def plot_sweep(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for operator in dict.fromkeys(row["tags"][0] for row in record["cases"]):
        rows = [row for row in tagged(record, operator) if "long" not in row["tags"]]
        percents = [100 * (speedup(row, "copy") or float("nan")) for row in rows]
        axes.plot([_length(row) for row in rows], percents, marker="o", markersize=3, label=operator)
    axes.axhline(100, color="grey", linewidth=0.8, linestyle="--", label="copy")
    axes.set_xscale("log", base=2)
    axes.set_xticks([8**power for power in range(7)], [f"{8**power:,}" for power in range(7)])
    axes.set(xlabel="Row length", ylabel="% of copy speed", ylim=(0, max(110, axes.get_ylim()[1])))
    axes.set_title(f"float16, 256 MB moved, default rules, {record['card']}", fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", type=Path, metavar="JSON")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="an .svg or .png file for the sweep")
    options = parser.parse_args()
    for path in options.records:
        record = json.loads(path.read_text())
        table, summary = (sweep_report if record["kind"] == "sweep" else memory_report)(record)
        heading = f"`{record['command']}` on {record['card']}, PyTorch {record['torch']}. Microseconds."
        notes = "\n".join(f"- {line}" for line in (*summary, *problems(record)))
        print(heading, markdown(table), notes, sep="\n\n", end="\n\n")
        if options.plot and record["kind"] == "sweep":
            plot_sweep(record, options.plot)


if __name__ == "__main__":
    main()
