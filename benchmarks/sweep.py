"""Float16 softmax and layer norm at a constant 256 MB: against a copy, and the longest rows against Inductor."""

from __future__ import annotations

from dataclasses import replace

from benchmarks import harness, report, results
from benchmarks.case import Case
from benchmarks.contenders import COMPILE, COPY, LOOPRULES, Contender
from benchmarks.memory import row_case, tag

ELEMENTS = 2**26
# Every power of two; lengths just past one, where a plan's padding is at its worst; odd ones; models' own.
# fmt: off
LENGTHS = sorted([
    *(2**power for power in range(19)),
    3, 5, 9, 17, 33, 65, 129, 257, 513, 1025, 2049, 4097, 8193, 16385, 32769, 65537, 131073,
    7, 13, 49, 77, 197, 577, 3001, 12345, 50257, 99991, 200003,
    24, 96, 384, 768, 1000, 1536, 2560, 5120, 7168, 11008, 24576, 128256, 151936,
])
# fmt: on
LONG_LENGTHS = [2**19, 1_000_003, 2**22, 2**24]


def _case(operator: str, length: int) -> Case:
    case = replace(row_case(operator, ELEMENTS // length, length, "f16"), name=f"{operator} {length}")
    if length in LONG_LENGTHS:
        return replace(case, tags=(operator, "long"))
    return replace(case, tags=(operator,), peer_key="one copy for all")


def _symbolic(case: Case) -> Case:
    return replace(case.with_symbolic(*case.sizes), peer_key=case.peer_key or case.name)


# Autotuning the longest rows takes longest, so they start first.
_CONSTANT = [_case(name, length) for length in LONG_LENGTHS + LENGTHS for name in ("softmax", "layer_norm")]
CASES = [*_CONSTANT, *tag("symbolic", *map(_symbolic, _CONSTANT))]


def main() -> int:
    options = harness.option_parser(__doc__, budget=90).parse_args()

    def contenders(case: Case) -> list[Contender]:
        compiled = reversed(COMPILE) if options.peers == "all" and "long" in case.tags else ()
        return [*compiled, LOOPRULES, *(COPY if options.peers != "none" else ())]

    record = harness.run("sweep", harness.select(CASES, options), contenders, options)
    report.show(record)
    return results.has_failed(record)


if __name__ == "__main__":
    raise SystemExit(main())
