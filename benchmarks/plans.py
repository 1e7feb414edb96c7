"""Times every plan that the rules offer for some cases, to show what the planner's choice leaves to gain."""

from __future__ import annotations

import importlib
from functools import partial
from typing import Any

from benchmarks import harness, results
from benchmarks.case import Case
from benchmarks.contenders import COPY, LOOPRULES, Contender, looprules
from benchmarks.workers import in_child
from looprules.driver.tuning import candidates

_FOUND: dict[str, list[Any]] = {}


def _candidates(case: Case) -> list[Any]:
    if case.name not in _FOUND:
        _FOUND[case.name] = candidates(case.func, {name: case.sizes[name] for name in case.symbolic})
    return _FOUND[case.name]


def _labels(case: Case) -> list[str]:
    try:
        # Rules with no settings are the same in every list.
        return [
            ", ".join(r for r in map(repr, rules) if not r.endswith(("()", "(plan=None)")))
            for rules in _candidates(case)
        ]
    except Exception as error:  # The other cases still run.
        print(f"no candidates for {case.name}: {error!r}", flush=True)
        return []


def _rules(position: int, case: Case) -> Any:
    return _candidates(case)[position]


def main() -> int:
    parser = harness.option_parser(__doc__, budget=60)
    parser.add_argument(
        "--cases", nargs="+", default=["memory"], metavar="MODULE", help="such as memory, sweep"
    )
    parser.add_argument("--top", type=int, default=5, help="how many plans to print for each case")
    options = parser.parse_args()
    modules = [importlib.import_module(f"benchmarks.{name}") for name in options.cases]
    cases = harness.select([case for module in modules for case in module.CASES], options)
    labels = in_child(lambda: {case.name: _labels(case) for case in cases})

    def contenders(case: Case) -> list[Contender]:
        plans = [
            looprules(f"looprules/{label}", partial(_rules, i)) for i, label in enumerate(labels[case.name])
        ]
        return [LOOPRULES, *(COPY if options.peers != "none" else ()), *plans]

    record = harness.run("plans", cases, contenders, options)
    print(*results.problems(record), sep="\n")
    for row in record["cases"]:
        times = {name: r["us"] for name, r in row["results"].items() if "us" in r and "wrong" not in r}
        default = results.cell(times.get("looprules"), ".1f")
        print(f"{row['name']}: default {default}, copy {results.time_cell(row, 'copy')}")
        for name in sorted((n for n in times if n.startswith("looprules/")), key=times.__getitem__)[
            : options.top
        ]:
            print(f"{times[name]:9.1f} {name.removeprefix('looprules/')}")
    print(f"{record['card']}; times in microseconds")
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
