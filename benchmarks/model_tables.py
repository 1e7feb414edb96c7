"""The tables and summaries of `benchmarks.models`."""

# ruff: noqa: RUF001

from __future__ import annotations

from statistics import geometric_mean
from typing import Any

from benchmarks.results import cell, markdown

Trial = tuple[str, str, str]  # a network, "inference" or "training", and a contender
Results = dict[Trial, dict[str, Any]]

TITLES = {
    "gpt2": "GPT-2, 8×1024",
    "bert": "BERT, 16×512",
    "llama": "Llama, 2×2048",
    "resnet": "ResNet-50, 64 images",
}
MODES = ("inference", "training")
# A column's heading, format and figure, and whose figure it is. With two contenders it is their ratio.
_SPEED = [
    ("looprules", ".2f", "ms", "looprules"),
    ("compile", ".2f", "ms", "inductor"),
    ("eager", ".2f", "ms", "eager"),
    ("× compile", ".2f", "ms", "inductor looprules"),
    ("Peak memory, × compile's", ".2f", "peak_mib", "looprules inductor"),
    ("Time in our kernels", ".0%", "own", "looprules"),
    ("Error", ".1e", "error", "looprules"),
    ("Eager's error", ".1e", "error", "eager"),
]
_FIRST_CALL = [
    ("Cold", ".0f", "cold_s", "looprules"),
    ("compile, cold", ".0f", "cold_s", "inductor"),
    ("Warm", ".1f", "warm_s", "looprules"),
    ("compile, warm", ".1f", "warm_s", "inductor"),
    ("Capture alone", ".1f", "warm_s", "capture"),
]


def report(results: Results) -> str:
    cases = [(name, mode) for mode in MODES for name in TITLES if (name, mode) in {t[:2] for t in results}]

    def table(columns: list[tuple[str, str, str, str]]) -> str:
        rows = [
            [
                TITLES[case[0]],
                case[1],
                *(cell(_figure(results, case, *how), form) for _, form, *how in columns),
            ]
            for case in cases
        ]
        return markdown([["Model", "Mode", *(column[0] for column in columns)], *rows])

    def summary(what: str, key: str, contenders: str, modes: tuple[str, ...] = MODES) -> str:
        ratios = [r for case in cases if case[1] in modes and (r := _figure(results, case, key, contenders))]
        if not ratios:
            return ""
        mean, low, high = (f"{of(ratios):.2f}×" for of in (geometric_mean, min, max))
        return f"{what}: {mean} by geometric mean, from {low} to {high}."

    parts = [
        *(summary(f"Speed against compile, {mode}", "ms", "inductor looprules", (mode,)) for mode in MODES),
        table(_SPEED),
        summary("A cold first call's time, against compile's", "cold_s", "looprules inductor"),
        summary("A warm one's", "warm_s", "looprules inductor"),
        summary("Capture alone, against compile's warm call", "warm_s", "capture inductor"),
        table(_FIRST_CALL),
        *(
            f"{' '.join(trial)} failed: {one['failure']}"
            for trial, one in results.items()
            if "failure" in one
        ),
    ]
    return "\n\n".join(filter(None, parts))


def _figure(results: Results, case: tuple[str, str], key: str, contenders: str) -> float | None:
    first, *others = (results.get((*case, contender), {}).get(key) for contender in contenders.split())
    if not others or first is None:
        return first
    return others[0] and first / others[0]
