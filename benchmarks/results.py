"""Reading a run's record: best times, ratios and tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

# As in the JSON file: "kind", "card", "torch", "command" and "cases".
Record = dict[str, Any]
# One of the cases: "name", "sizes", "tags", "bytes", and "results" by contender.
Row = dict[str, Any]
Table = list[list[str]]


def best(row: Row, *names: str) -> float | None:
    """The least microseconds among right results of these contenders and their variants."""
    results = [result for name, result in row["results"].items() if name.split("/")[0] in names]
    # A result shared between cases of nearly one size is scaled to this one.
    times = [r["us"] * row["bytes"] / r["bytes"] for r in results if "us" in r and "wrong" not in r]
    return min(times, default=None)


def speedup(row: Row, *peers: str) -> float | None:
    """How many times as fast as the best of `peers` looprules is."""
    theirs, ours = best(row, *peers), best(row, "looprules")
    return theirs / ours if theirs and ours else None


def speedups(rows: Iterable[Row], *peers: str) -> dict[str, float]:
    return {row["name"]: ratio for row in rows if (ratio := speedup(row, *peers))}


def time_cell(row: Row, name: str) -> str:
    if (time := best(row, name)) is not None:
        return f"{time:.1f}" if time < 100 else f"{time:.0f}"
    results = [result for key, result in row["results"].items() if key.split("/")[0] == name]
    return "wrong" if any("wrong" in result for result in results) else "failed" if results else "-"


def cell(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def lowest(ratios: dict[str, float], form: str) -> str:
    name = min(ratios, key=ratios.__getitem__)
    return f"lowest {ratios[name]:{form}} ({name})"


def mean_and_lowest(ratios: dict[str, float]) -> list[str]:
    return [
        f"{pick(ratios.values()):.2f}\N{MULTIPLICATION SIGN}" if ratios else "-"
        for pick in (geometric_mean, min)
    ]


def problems(record: Record, width: int = 200) -> list[str]:
    """A line for each distinct failure or wrong result."""
    groups: dict[tuple[str, str], list[str]] = {}
    for row in record["cases"]:
        for name, result in row["results"].items():
            if message := result.get("error") or result.get("wrong"):
                groups.setdefault((name, message[:width]), []).append(row["name"])
    return [
        f"{name} on {cases[0]}{f' and {len(cases) - 1} more' if cases[1:] else ''}: {message}"
        for (name, message), cases in groups.items()
    ]


def has_failed(record: Record) -> bool:
    """Whether looprules itself lacks a right result for some case."""
    return any(best(row, "looprules") is None for row in record["cases"])


def plain(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join(
        " ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in table
    )


def markdown(table: Table) -> str:
    rule = ["---", *["---:"] * (len(table[0]) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (table[0], rule, *table[1:]))


def show(record: Record, table: Table, summary: Sequence[str]) -> None:
    """Prints a run with what matters most last."""
    heading = f"{record['card']}, PyTorch {record['torch']}; times in microseconds"
    print(*problems(record), plain(table), *summary, heading, sep="\n")


def show_tables(record: Record, *tables: Table) -> None:
    """Prints a run as the manual has it, without the tables that it has no results for."""
    heading = f"{record['card']}, PyTorch {record['torch']}; times in microseconds"
    filled = (
        table for table in tables if any(cell not in ("", "-") for row in table[1:] for cell in row[1:])
    )
    print(*problems(record), heading, *map(markdown, filled), sep="\n\n")
