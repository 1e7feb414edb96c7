"""Forwards the old paths of modules that users' pickles name."""

from __future__ import annotations

import sys
from importlib import import_module

MOVED = {
    "building": "driver.building",
    "explaining": "driver.explaining",
    "primitives.terms": "primitives.trace.arguments",
    "rules.base": "rules.engine.rule",
    "rules.for_block": "rules.engine.for_block",
    "rules.products": "rules.gemm",
    "rules.products.plan": "rules.gemm.plan",
}


def forward_old_paths() -> None:
    for old, new in MOVED.items():
        sys.modules[f"looprules.{old}"] = import_module(f"looprules.{new}")
