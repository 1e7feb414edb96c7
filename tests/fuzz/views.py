"""Passes some cases' arguments as views: sliced, transposed, stepped, reversed or broadcast."""

from __future__ import annotations

from random import Random
from typing import Any

import numpy as np

import looprules as lr
from looprules.tir.signature import outputs

# Every byte of the gaps. In a float it makes a NaN, which spoils whatever reads it.
GAP = 0xFF


def has_views(seed: int) -> bool:
    return Random(f"views {seed}").random() < 0.3


def as_views(seed: int, func: lr.PrimFunc, args: list[Any]) -> list[Any]:
    """The same layouts for each call of one seed."""
    return [
        _view(Random(f"{seed} {param.name}"), arg, param in outputs(func)) if np.ndim(arg) else arg
        for param, arg in zip(func.params, args, strict=True)
    ]


def _view(rng: Random, array: Any, is_written: bool) -> Any:
    kind = rng.choice(["dense", "slice", "slice", "slice", "transpose", "any", "any", "broadcast"])
    if kind == "dense":
        return array
    if kind == "broadcast" and not is_written and array.dtype.kind not in "iub":
        first = (slice(None),) * rng.randrange(array.ndim) + (slice(1),)
        return np.broadcast_to(array[first], array.shape)
    order = list(range(array.ndim))
    if kind != "slice":
        rng.shuffle(order)
    unit = rng.choice([1, 16, 16])  # 16 elements keep every alignment
    shape, window = [], []
    for extent in (array.shape[axis] for axis in order):
        before, after = (0, 0) if kind == "transpose" else (unit * rng.randrange(2), unit * rng.randrange(2))
        if len(shape) < array.ndim - 1:
            before, after = min(before, 1), min(after, 1)
        step = rng.choice([1, 2]) if kind == "any" else 1
        shape.append(before + extent * step + after)
        window.append(slice(before, before + extent * step, step))
    whole = np.empty(shape, array.dtype)
    whole.view(np.uint8)[...] = GAP
    view = whole[tuple(window)].transpose(np.argsort(order))
    view = np.flip(view, rng.randrange(array.ndim)) if kind == "any" and rng.random() < 0.4 else view
    view[...] = array
    return view


def gaps_are_intact(arg: Any) -> bool:
    """It overwrites the view's own elements, so ask last."""
    if not isinstance(arg, np.ndarray) or arg.flags.c_contiguous or not arg.flags.writeable:
        return True
    arg.view(f"u{arg.itemsize}")[...] = int.from_bytes([GAP] * arg.itemsize)
    return bool((arg.base.view(np.uint8) == GAP).all())
