"""What a GPU offers: the numbers that plans and limits come from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from looprules.errors import Error

__all__ = ["Target"]

WARP = 32
MAX_THREADS = 1024
# The most blocks along each axis of a grid.
MAX_GRID = (2**31 - 1, 65535, 65535)
# A multiprocessor has four quarters, each with this many registers for each lane of its warps.
QUARTERS, QUARTER_REGISTERS = 4, 512
# The widest access that a thread can make.
VECTOR_BYTES = 16
CACHE_LINE = 128
# Shared memory has a bank of this width for each lane of a warp.
BANK_BYTES = 4
# The largest cluster that every GPU with clusters can run.
PORTABLE_CLUSTER = 8

# For each architecture: multiprocessors of a typical card, KB of shared memory for a block, resident threads.
_ARCHITECTURES = {
    75: (40, 64, 1024),
    80: (108, 163, 2048),
    86: (82, 99, 1536),
    87: (16, 163, 1536),
    89: (128, 99, 1536),
    90: (132, 227, 2048),
    100: (148, 227, 2048),
    103: (148, 227, 2048),
    110: (20, 227, 1536),
    120: (170, 99, 1536),
    121: (48, 99, 1536),
}
_TAGS = {
    75: r"nvidia-t4|tesla-t4|geforce-rtx-20\d0.*|quadro-rtx-\d+|nvidia-titan-rtx|t[12]000|rtx-[345]000",
    80: r"nvidia-a100|nvidia-a30",
    86: r"nvidia-a(2|10|10g|16|40)|rtx-a\d000|geforce-rtx-30\d0.*",
    87: r"jetson-(agx-)?orin.*",
    89: r"nvidia-l(4|40|40s)|geforce-rtx-40\d0.*",
    90: r"nvidia-h[12]00",
    100: r"nvidia-b[12]00",
    110: r"jetson-agx-thor",
    120: r"geforce-rtx-50\d0.*",
}
_entered: ContextVar[tuple[Target, ...]] = ContextVar("targets", default=())


class TvmTarget(Protocol):
    """What we read of a `tvm.target.Target`: its "arch"."""

    @property
    def attrs(self) -> Mapping[str, object]: ...


@dataclass(frozen=True, init=False)
class Target:
    """A GPU, from a name such as "sm_90", a TVM tag or TVM's Target. `with target:` makes it the default.

    `max_cluster` is for a GPU that runs smaller clusters than is usual for its architecture.
    """

    sm: int
    multiprocessors: int
    _cluster_limit: int | None = None

    def __init__(
        self, name: str | TvmTarget, multiprocessors: int | None = None, max_cluster: int | None = None
    ) -> None:
        sm = _architecture(name)
        if multiprocessors is not None and not (isinstance(multiprocessors, int) and multiprocessors > 0):
            raise Error(f"multiprocessors must be a positive integer, got {multiprocessors!r}")
        object.__setattr__(self, "sm", sm)
        object.__setattr__(self, "multiprocessors", multiprocessors or _ARCHITECTURES[sm][0])
        if max_cluster not in (None, self.max_cluster):
            if (
                type(max_cluster) is not int
                or max_cluster not in (1, 2, 4, 8)
                or max_cluster > self.max_cluster
            ):
                raise Error(
                    f"max_cluster must be a power of two up to {self.max_cluster} for {self.arch}, "
                    f"got {max_cluster!r}"
                )
            object.__setattr__(self, "_cluster_limit", max_cluster)

    def __repr__(self) -> str:
        limit = f", max_cluster={self._cluster_limit}" if self._cluster_limit else ""
        return f"Target({self.arch!r}, multiprocessors={self.multiprocessors}{limit})"

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    @staticmethod
    def current() -> Target | None:
        """The innermost enclosing `with Target(...)`."""
        entered = _entered.get()
        return entered[-1] if entered else None

    @property
    def arch(self) -> str:
        return f"sm_{self.sm}"

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one thread block can have."""
        return _ARCHITECTURES[self.sm][1] * 1024

    @property
    def resident_threads(self) -> int:
        """The most threads that one multiprocessor holds at a time."""
        return _ARCHITECTURES[self.sm][2]

    @property
    def max_cluster(self) -> int:
        """The most blocks in a cluster; 1 where there are no clusters. Only data-centre cards go past 8."""
        if self.sm < 90:
            return 1
        return self._cluster_limit or (16 if self.sm in (90, 100, 103) else PORTABLE_CLUSTER)

    @property
    def has_async_copy(self) -> bool:
        return self.sm >= 80


def _architecture(name: object) -> int:
    attrs: Mapping[str, object] = getattr(name, "attrs", {})
    if "arch" in attrs:
        name = str(attrs["arch"])
    if name == "cuda":
        return DEFAULT_TARGET.sm
    if isinstance(name, str):
        match = re.fullmatch(r"(?:cuda\s+-+arch=)?sm_(\d{2,3})[af]?", name)
        if match and int(match[1]) in _ARCHITECTURES:
            return int(match[1])
        for sm, pattern in _TAGS.items():
            if re.fullmatch(f"nvidia/({pattern})", name):
                return sm
    known = ", ".join(f"sm_{sm}" for sm in _ARCHITECTURES)
    raise Error(f"unknown target {name!r}: use one of {known}, or a TVM tag such as 'nvidia/nvidia-h100'")


# What to plan for when no target is named and no GPU is present.
DEFAULT_TARGET = Target("sm_90")
