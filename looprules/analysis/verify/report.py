"""What the verifier says: proof obligations, and what became of each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, TypeAlias

ObligationKind: TypeAlias = Literal["bounds", "coverage", "races", "reads"]
Status: TypeAlias = Literal["proved", "unknown", "refuted"]

_SUMMARIES: dict[ObligationKind, str] = {
    "bounds": "every access is in bounds",
    "coverage": "every point is computed, once",
    "races": "no two threads race",
    "reads": "no temporary is read before it is written",
}


@dataclass(frozen=True, slots=True)
class Finding:
    """Why a claim is not proved: the witness that refutes it, or what stood in the way."""

    status: Literal["unknown", "refuted"]
    reason: str


def worst(findings: Iterable[Finding | None]) -> Finding | None:
    """The first refutation, else the first unknown, else None: all is proved."""
    unknown = None
    for finding in findings:
        if finding is not None and finding.status == "refuted":
            return finding
        unknown = unknown or finding
    return unknown


@dataclass(frozen=True, slots=True)
class Obligation:
    """A statement about a function, for all sizes. `reason` is empty if it is proved."""

    kind: ObligationKind
    text: str
    status: Status = "proved"
    reason: str = ""

    @staticmethod
    def of(kind: ObligationKind, text: str, finding: Finding | None) -> Obligation:
        return Obligation(kind, text, finding.status, finding.reason) if finding else Obligation(kind, text)

    def __str__(self) -> str:
        return f"{self.status}: {self.text}" + (f"\n    {self.reason}" if self.reason else "")


@dataclass(frozen=True, slots=True, repr=False)
class Report:
    """The claims about one function. None is refuted: `verify` raises instead."""

    name: str
    claims: tuple[Obligation, ...]

    @property
    def unknown(self) -> tuple[Obligation, ...]:
        return tuple(claim for claim in self.claims if claim.status != "proved")

    @property
    def proved(self) -> bool:
        return not self.unknown

    def __repr__(self) -> str:
        total = Counter(claim.kind for claim in self.claims)
        missing = Counter(claim.kind for claim in self.unknown)
        lines = [f"`{self.name}`: {len(self.claims) - len(self.unknown)} of {len(self.claims)} claims proved"]
        for kind, summary in _SUMMARIES.items():
            if total[kind]:
                lines.append(f"  {f'{total[kind] - missing[kind]}/{total[kind]}':>7}  {summary}")
        return "\n".join([*lines, *map(str, self.unknown)])


# Pickled reports know it by this name.
Claim = Obligation
