"""The options that all entry points share, checked."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

from looprules.errors import Error
from looprules.rules.engine.rule import Context, Rule
from looprules.runtime.backends import present_target
from looprules.target import DEFAULT_TARGET, Target, TvmTarget

Rules: TypeAlias = Iterable[Rule] | Rule | None
TargetName: TypeAlias = Target | TvmTarget | str | None


def context_for(target: TargetName, fast_math: bool | None, tf32: bool = False) -> Context:
    if not isinstance(tf32, bool):
        raise Error(f"tf32 must be True or False, got {tf32!r}")
    if not isinstance(fast_math, bool | None):
        raise Error(f"fast_math must be None, True or False, got {fast_math!r}")
    return Context(chosen_target(target) or present_target() or DEFAULT_TARGET, fast_math, tf32=tf32)


def chosen_target(target: TargetName) -> Target | None:
    """The target that the user named, here or in a `with`. None leaves it to the GPU."""
    if target is None or (isinstance(target, str) and target == "cuda"):
        return Target.current()
    return target if isinstance(target, Target) else Target(target)
