"""What a rule is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from looprules.errors import Error
from looprules.primitives.schedule import Schedule
from looprules.target import Target


@dataclass(frozen=True)
class Context:
    """What a rule is asked under. `later` are the rules that get their turn if it declines.

    A rule that is the `last_resort` should take what it can, even poorly, and leave no block of its own to others.
    """

    target: Target
    fast_math: bool | None = None
    later: tuple[Rule, ...] = ()
    last_resort: bool = True
    tf32: bool = False


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass(frozen=True)
class Poorly(Declined):
    """The rule can take the block, but `better` kinds of rule, by default any, should get their turn first.

    If none of those takes it, the driver asks this rule again, as the last resort.
    """

    better: tuple[type[Rule], ...] = ()


@dataclass(frozen=True)
class Claim:
    """The rule has scheduled `blocks`, named as they were offered, by `plan`. `explain` prints the `notes`."""

    blocks: tuple[str, ...]
    plan: object = None
    notes: tuple[str, ...] = ()


class Rule(ABC):
    """Recognises some blocks, plans a kernel for them, and makes it with primitives."""

    def __repr__(self) -> str:
        return short_repr(self) if is_dataclass(self) else super().__repr__()

    @property
    def approximates_unasked(self) -> bool:
        """Whether `fast_math=None` may use approximations in a list with this rule."""
        return True

    @abstractmethod
    def claim(self, sch: Schedule, anchor: str, context: Context) -> Claim | Declined:
        """Schedules block `anchor`, the first that is not under a thread-bound loop yet, and any that go with it.

        `sch` is a copy that is kept only on a `Claim`. Blocks that a claim adds or leaves unbound, such as
        the second half of a split reduction, are offered to the rules in their turn.
        """

    def candidates(self, plan: object, context: Context) -> list[Rule]:
        """Copies of this rule with plans near `plan`, which it has just chosen, for the tuner to time."""
        return []


def check_plan(rule: Rule, plan: object, *kinds: type) -> None:
    if plan is not None and not isinstance(plan, kinds):
        wanted = " or a ".join(kind.__name__ for kind in kinds)
        raise Error(f"the plan of {type(rule).__name__} must be a {wanted}, or None, but it is {plan!r}")


def short_repr(settings: Any) -> str:
    """A dataclass as the call that makes it, without the fields that have their defaults."""
    chosen = (field.name for field in fields(settings) if getattr(settings, field.name) != field.default)
    return f"{type(settings).__name__}({', '.join(f'{name}={getattr(settings, name)!r}' for name in chosen)})"
