"""The record of a schedule: steps that print as Python, replay on an equal function and store as JSON."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import TypeVar

from looprules.errors import Error, ScheduleError
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.trace.arguments import Replayable, Term, decode, imports, show
from looprules.primitives.trace.upgrade import Harm, relax_for

FORMAT_VERSION = 1

AnySchedule = TypeVar("AnySchedule", bound=Replayable)


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a method of `Schedule`, and the names under which later steps know its results."""

    method: str
    args: tuple[Term, ...]
    options: Mapping[str, Term]
    results: str | tuple[str, ...] | None

    def __str__(self) -> str:
        args = [*map(show, self.args), *(f"{key}={show(value)}" for key, value in self.options.items())]
        call = f"sch.{self.method}({', '.join(args)})"
        if not self.results:
            return call
        if isinstance(self.results, str):
            return f"{self.results} = {call}"
        return (
            f"{', '.join(self.results)} = {call}"
            if len(self.results) > 1
            else f"({self.results[0]},) = {call}"
        )


@dataclass(frozen=True, slots=True, repr=False)
class Trace:
    """The steps that led from a function to its schedule. It prints as Python that acts on `sch`."""

    steps: tuple[Step, ...] = ()

    def __repr__(self) -> str:
        terms = (term for step in self.steps for term in (*step.args, *step.options.values()))
        return "\n".join([*imports(terms), *map(str, self.steps)])

    def __len__(self) -> int:
        return len(self.steps)

    def apply_to_schedule(self, sch: AnySchedule) -> AnySchedule:
        """Repeats the steps, each with its checks, on `sch`, and returns it.

        A step that the first release took although it changes values is taken again, with a warning.
        """
        handles: dict[str, BlockRef | LoopRef] = {}
        harm = Harm()
        for number, step in enumerate(self.steps, 1):
            try:
                if change := _replay(step, sch, handles, harm):
                    warnings.warn(
                        f"step {number} of the trace, `{step}`, {change}. Schedule `{sch.func.name}` again.",
                        stacklevel=2,
                    )
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise ScheduleError(
                    f"step {number} of the trace, a call of `{step.method}`, does not fit `{sch.func.name}`: "
                    f"{error!r}. A trace replays on the function that it was recorded on."
                ) from None
        return sch

    def to_json(self) -> str:
        steps = [[step.method, step.args, step.options, step.results] for step in self.steps]
        return json.dumps({"version": FORMAT_VERSION, "steps": steps})

    @staticmethod
    def from_json(text: str) -> Trace:
        try:
            data = json.loads(text)
            if data["version"] != FORMAT_VERSION:
                raise Error(
                    f"the trace has format version {data['version']}, and this release reads {FORMAT_VERSION}"
                )
            steps = [
                Step(
                    method,
                    tuple(args),
                    dict(options),
                    tuple(results) if isinstance(results, list) else results,
                )
                for method, args, options, results in data["steps"]
            ]
            trace = Trace(tuple(steps))
            repr(trace)  # Printing visits every term, so it finds the damaged ones.
        except (LookupError, TypeError, ValueError, RecursionError) as error:
            raise Error(f"this is not a trace as `to_json` writes them: {error!r}") from None
        return trace


def _replay(step: Step, sch: Replayable, handles: dict[str, BlockRef | LoopRef], harm: Harm) -> str | None:
    """Takes the step, and says how it changes values, if it does."""
    if step.method.startswith("_"):
        raise AttributeError(step.method)
    args = [decode(term, sch, handles) for term in step.args]
    options = {key: decode(term, sch, handles) for key, term in step.options.items()}
    take, before = methodcaller(step.method, *args, **options), sch.func
    try:
        result = take(sch)
        change = (
            harm.of_approximating(args[0], before, sch.func)
            if step.method == "approximate" and not options
            else None
        )
    except ScheduleError:
        if (change := relax_for(take, args, sch)) is None:
            raise
        result = take(sch)
    if isinstance(step.results, str):
        handles[step.results] = result
    elif step.results is not None:
        handles.update(zip(step.results, result, strict=True))
    return change
