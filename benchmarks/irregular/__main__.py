"""Scans, top-k, scatters and loaded bounds with default settings, beside PyTorch eager and torch.compile."""

from __future__ import annotations

from statistics import geometric_mean

from benchmarks import harness, results
from benchmarks.case import Case
from benchmarks.contenders import COPY, Contender
from benchmarks.irregular import scans, scatters
from benchmarks.results import Record, Table, cell, lowest, speedup, speedups, time_cell

CASES = [*scans.CASES, *scatters.CASES]
PEERS = ("eager", "compile")


def report(record: Record) -> tuple[Table, list[str]]:
    rows, names = record["cases"], ("looprules", *PEERS, "deterministic")
    table = [["Case", *names, "x best peer"]]
    table += [
        [row["name"], *(time_cell(row, name) for name in names), cell(speedup(row, *PEERS), ".2f")]
        for row in rows
    ]
    summary = []
    for title, peers in [("the better of eager and compile", PEERS), ("deterministic", ("deterministic",))]:
        if ratios := speedups(rows, *peers):
            mean = f"geometric mean {geometric_mean(ratios.values()):.2f}x"
            summary.append(f"Against {title}, {len(ratios)} cases: {mean}, {lowest(ratios, '.2f')}")
    return table, summary


def main() -> int:
    options = harness.option_parser(__doc__, budget=150).parse_args()
    standard = [contender for contender in harness.standard_contenders(options) if contender not in COPY]

    def contenders(case: Case) -> list[Contender]:
        has_atomics = options.peers == "all" and "float-atomics" in case.tags
        return [*standard, scatters.DETERMINISTIC] if has_atomics else standard

    record = harness.run("irregular", harness.select(CASES, options), contenders, options)
    results.show(record, *report(record))
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
