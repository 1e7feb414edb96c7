"""Prints the records of `benchmarks.memory`, `sweep` and `one_pass` as the manual's tables, and plots a sweep."""

from __future__ import annotations

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.results import Record, Row, Table, cell, markdown, problems, speedup, speedups, time_cell

TIMES = "\N{MULTIPLICATION SIGN}"
PEERS = ("eager", "compile", "dlight")
# Smaller cases stay in the L2 cache between launches, so a copy is no measure for them.
LARGE_BYTES = 128_000_000


def tagged(rows: list[Row], tag: str, has: bool = True) -> list[Row]:
    return [row for row in rows if (tag in row["tags"]) == has]


def memory_report(rows: list[Row]) -> tuple[Table, Table]:
    """Each report is a summary, and a line for each case."""
    reference, large = tagged(rows, "reference"), [row for row in rows if row["bytes"] >= LARGE_BYTES]
    summary = [
        ["Cases", "Against", "Speed"],
        ["The reference set", "The best peer of each case", _against_peers(reference, *PEERS)],
        ["The reference set", "dlight", _against_peers(reference, "dlight")],
        ["All", "The best peer of each case", _against_peers(rows, *PEERS)],
        ["Rows up to 4096 that move 128 MB or more", "Copy", _against_copy(tagged(large, "short-rows"))],
        ["All that move 128 MB or more", "Copy", _against_copy(large)],
    ]
    names = [n for n in ("looprules", "copy", *PEERS) if any(time_cell(row, n) != "-" for row in rows)]
    table = [["Case", "MB", *names, "of copy", f"{TIMES} best peer"]]
    table += [[row["name"], *_times(row, names), cell(speedup(row, *PEERS), ".2f")] for row in rows]
    return summary, table


def one_pass_report(rows: list[Row]) -> tuple[Table, Table]:
    summary = [["Fraction of copy speed", "Fitted", "Held out"]]
    for title, part in [
        ("All but layer norm", tagged(rows, "layer_norm", has=False)),
        ("Layer norm, held on chip", tagged(tagged(rows, "layer_norm"), "read-twice", has=False)),
        ("Layer norm, read twice", tagged(rows, "read-twice")),
    ]:
        summary.append([title, *(_against_copy(tagged(part, "held-out", has)) for has in (False, True))])
    table = [["Case", "Held out", "MB", "looprules", "copy", "of copy"]]
    for row in rows:
        table.append([row["name"], "yes" * ("held-out" in row["tags"]), *_times(row, ["looprules", "copy"])])
    return summary, table


def sweep_report(rows: list[Row]) -> tuple[Table, Table]:
    operators = _operators(rows)
    longest = max(map(_length, tagged(rows, "long", has=False)), default=0)
    summary = [["Lowest, as a fraction of copy speed"]]
    for title in (f"Rows up to {longest}", "Longer rows"):
        summary[0] += [title, "The same, symbolic"]
    for operator in operators:
        summary.append([_spelled(operator).capitalize()])
        for is_long, is_symbolic in product((False, True), repeat=2):
            part = tagged(tagged(tagged(rows, operator), "long", is_long), "symbolic", is_symbolic)
            summary[-1].append(cell(min(speedups(part, "copy").values(), default=None), ".0%"))

    found = {(_length(row), row["tags"][0], "symbolic" in row["tags"]): row for row in rows}
    table = [
        [
            "Length",
            *(t for name in operators for t in (_spelled(name), "of copy", "symbolic", f"{TIMES} compile")),
        ]
    ]
    for length in sorted(set(map(_length, rows))):
        table.append([str(length)])
        for operator in operators:
            both = [found.get((length, operator, kind), {"results": {}}) for kind in (False, True)]
            fractions = (cell(speedup(row, "copy"), ".0%") for row in both)
            table[-1] += [
                time_cell(both[0], "looprules"),
                *fractions,
                cell(speedup(both[0], "compile"), ".2f"),
            ]
    return summary, table


def _times(row: Row, names: list[str]) -> list[str]:
    return [
        f"{row['bytes'] / 1e6:.1f}",
        *(time_cell(row, n) for n in names),
        cell(speedup(row, "copy"), ".0%"),
    ]


def _against_peers(rows: list[Row], *peers: str) -> str:
    if not (ratios := list(speedups(rows, *peers).values())):
        return "-"
    figures = f"{geometric_mean(ratios):.2f}{TIMES} by geometric mean, {min(ratios):.2f}{TIMES} at worst"
    return figures + _gaps(ratios, rows)


def _against_copy(rows: list[Row]) -> str:
    if not (ratios := list(speedups(rows, "copy").values())):
        return "-"
    return f"{median(ratios):.0%} at the median, {min(ratios):.0%} at worst{_gaps(ratios, rows)}"


def _gaps(ratios: list[float], rows: list[Row]) -> str:
    return f", with {len(ratios)} of {len(rows)} measured" if len(ratios) < len(rows) else ""


def _operators(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(row["tags"][0] for row in rows))


def _spelled(operator: str) -> str:
    return operator.replace("_", " ")


def _length(row: Row) -> int:
    return int(row["name"].split()[1])


def show(record: Record) -> None:
    report = {"memory": memory_report, "sweep": sweep_report, "one_pass": one_pass_report}[record["kind"]]
    heading = f"`{record['command']}` on {record['card']}, PyTorch {record['torch']}. Microseconds."
    notes = "\n".join(f"- {line}" for line in problems(record))
    print(heading, *map(markdown, report(record["cases"])), notes, sep="\n\n")


def plot_sweep(record: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    plotted = tagged(tagged(record["cases"], "long", has=False), "symbolic", has=False)
    for operator in _operators(plotted):
        rows = tagged(plotted, operator)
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
        show(record := json.loads(path.read_text()))
        if options.plot and record["kind"] == "sweep":
            plot_sweep(record, options.plot)


if __name__ == "__main__":
    main()
