"""Instances that update the same elements form a chain. A chain runs in order, and chains run side by side."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from looprules.tir.semantics import Array, Value

# Arithmetic on fewer elements than this is quicker one scalar at a time.
MIN_ARRAY = 8
# How many scalar steps to take before looking whether they changed anything.
STRETCH = 64

# From the state, followed by the terms' values in one instance, to a value.
Step: TypeAlias = Callable[[Sequence[Value]], Value]


@dataclass(frozen=True)
class Chains:
    """Chain `c` is the instances `order[starts[c] : starts[c] + lengths[c]]`. The longest comes first.

    A state has one element for each chain, which the methods update in place. A term has one for each instance.
    """

    order: Array
    starts: Array
    lengths: Array

    @property
    def first_instances(self) -> Array:
        return self.order[self.starts]

    def accumulate(self, combine: np.ufunc, state: Array, term: Array) -> Array:
        """Folds `term` into `state`, and returns the state that each instance met."""
        met = np.empty_like(term)
        for chain, (start, length) in enumerate(zip(self.starts, self.lengths, strict=True)):
            instances = self.order[start : start + length]
            history = combine.accumulate(np.append(state[chain], term[instances]), dtype=term.dtype)
            met[instances], state[chain] = history[:-1], history[-1]
        return met

    def run(self, updates: list[Step], state: list[Array], terms: list[Array]) -> None:
        starts, lengths, terms = self.starts, self.lengths, [term[self.order] for term in terms]
        together = int(lengths[MIN_ARRAY]) if len(lengths) > MIN_ARRAY else 0
        for rank, active in enumerate(np.searchsorted(-lengths, -np.arange(together))):
            at = starts[:active] + rank
            inputs = [values[:active].copy() for values in state] + [term[at] for term in terms]
            for values, update in zip(state, updates, strict=True):
                values[:active] = update(inputs)
        for chain in np.flatnonzero(lengths > together):
            rest = slice(starts[chain] + together, starts[chain] + lengths[chain])
            scalars = [values[chain] for values in state]
            scalars = _run_chain(updates, scalars, [term[rest] for term in terms], rest.stop - rest.start)
            for values, scalar in zip(state, scalars, strict=True):
                values[chain] = scalar


def find_chains(addresses: list[Array]) -> Chains | None:
    """None unless any two instances share either all of their addresses or none."""
    order = np.argsort(addresses[0], kind="stable")
    starts = np.flatnonzero(np.diff(addresses[0][order], prepend=-1))
    for address in addresses[1:]:
        changes = np.flatnonzero(np.diff(address[order], prepend=-1))
        if not np.array_equal(changes, starts) or len(np.unique(address[order[starts]])) < len(starts):
            return None
    lengths = np.diff(starts, append=len(order))
    by_length = np.argsort(-lengths, kind="stable")
    return Chains(order, starts[by_length], lengths[by_length])


def _run_chain(updates: list[Step], state: list[Value], terms: list[Array], length: int) -> list[Value]:
    done = 0
    while done < length:
        before, stop = state, min(done + STRETCH, length)
        for row in zip(*(term[done:stop] for term in terms), range(done, stop), strict=True):
            inputs = [*state, *row]
            state = [update(inputs) for update in updates]
        done, ahead = stop, STRETCH
        # A state that has settled, like the best so far of a long search, can skip to its next change.
        settled = not np.any(_differs(state, before))
        while settled and done < length:
            ahead = min(4 * ahead, length - done)
            inputs = [*state, *(term[done : done + ahead] for term in terms)]
            changes = np.flatnonzero(_differs([update(inputs) for update in updates], state))
            settled = not len(changes)
            done += ahead if settled else int(changes[0])
    return state


def _differs(new: list[Value], old: list[Value]) -> Value:
    """Compares bits, which tell 0.0 from -0.0 and find a NaN equal to itself."""
    differs = np.False_
    for a, b in zip(new, old, strict=True):
        differs = differs | (np.asarray(a).view(f"u{a.itemsize}") != np.asarray(b).view(f"u{b.itemsize}"))
    return differs
