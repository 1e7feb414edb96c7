"""A kind of plan, and a small function that gets it. Each `*_kinds.py` here has a table of them, `KINDS`."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import looprules as lr
from looprules.rules import default_rules


@dataclass(frozen=True)
class Kind:
    """`func`, which `rule` takes first, in `launches` kernels whose source has each of `marks`."""

    func: lr.PrimFunc
    rule: str | None
    marks: tuple = ()
    launches: int = 1
    forced: object = None
    sizes: dict = field(default_factory=dict)

    @property
    def rules(self):
        return [self.forced, *default_rules()] if self.forced else None


def all_kinds():
    tables = sorted(path.stem for path in Path(__file__).parent.glob("*_kinds.py"))
    return {
        f"{table.removesuffix('_kinds')}-{name}": kind
        for table in tables
        for name, kind in import_module(f"programs.{table}").KINDS.items()
    }
