"""The state of a schedule: its function and its trace, how to look things up in them, and how a step is taken."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar, overload

from looprules.errors import ScheduleError
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.support.names import with_unique_names
from looprules.primitives.support.sites import block_names, find_block, find_loop
from looprules.primitives.trace.recorder import Recorder
from looprules.primitives.trace.trace import Trace
from looprules.tir.nodes import Block, Buffer, IRModule, Loop, PrimFunc, Var
from looprules.tir.parser import Script
from looprules.tir.parser.files import parse
from looprules.tir.signature import buffers, symbols
from looprules.tir.visit import statements

# As in TVM, a block's name will do for its handle.
BlockArg: TypeAlias = BlockRef | str
Named = TypeVar("Named", Buffer, Var)


class _Call(NamedTuple):
    """A primitive and its arguments, with names and variables in place of handles."""

    function: Callable[..., Any]
    args: list[object]
    options: dict[str, object]

    def on(self, func: PrimFunc) -> Any:
        return self.function(func, *self.args, **self.options)


class ScheduleBase:
    """A `Schedule` without its primitives."""

    # What a `why_not_*` check last worked out, which spares the step that follows it.
    _foreseen: tuple[PrimFunc, _Call, Any] | None = None

    def __init__(self, mod: Script) -> None:
        parsed = parse(mod)
        functions = {"main": parsed} if isinstance(parsed, PrimFunc) else parsed
        if len(functions) != 1:
            raise ScheduleError(
                f"a Schedule takes one function, but the module has {list(functions)}: "
                "pick one, as in module[name]"
            )
        ((self._name, func),) = functions.items()
        self._func = with_unique_names(func)
        self._recorder = Recorder()

    @property
    def mod(self) -> IRModule:
        """The function in a module: under the name that it had in one, or else as "main"."""
        return IRModule({self._name: self._func})

    @property
    def func(self) -> PrimFunc:
        return self._func

    @property
    def trace(self) -> Trace:
        return Trace(tuple(self._recorder.steps))

    def copy(self) -> Self:
        """A schedule that goes its own way from here. The handles of this one work in it."""
        other = copy.copy(self)
        other._recorder = self._recorder.copy()
        return other

    def _apply(self, primitive: Callable[..., Any], *args: object, **options: object) -> Any:
        """Runs and records a primitive that has its method's name. Options that are not set are left out."""
        call = self._spelled(primitive, args, options)
        foreseen, self._foreseen = self._foreseen, None
        is_foreseen = foreseen and foreseen[0] is self._func and foreseen[1] == call
        result = foreseen[2] if foreseen and is_foreseen else call.on(self._func)
        func, made = result if isinstance(result, tuple) else (result, None)
        handles = _wrap(made)
        self._recorder.record(self._func, primitive.__name__, args, _those_set(options), handles)
        self._func = func
        return handles

    @staticmethod
    def _spelled(function: Callable[..., Any], args: Sequence[object], options: dict[str, object]) -> _Call:
        return _Call(function, unwrap(args), {key: unwrap(v) for key, v in _those_set(options).items()})

    # Looking things up

    @overload
    def get(self, rand_var_or_sref: BlockArg) -> Block: ...
    @overload
    def get(self, rand_var_or_sref: LoopRef) -> Loop: ...
    def get(self, rand_var_or_sref: BlockArg | LoopRef) -> Block | Loop:
        """The block or loop as it is now."""
        if isinstance(rand_var_or_sref, LoopRef):
            return find_loop(self._func, rand_var_or_sref.var).stmt
        return find_block(self._func, unwrap(rand_var_or_sref)).stmt

    def get_block(self, name: str, func_name: str | None = None) -> BlockRef:
        if func_name not in (None, self._name, self._func.name):
            raise ScheduleError(f"the schedule has no function {func_name!r}, only {self._name!r}")
        return BlockRef(self.get(name).name)

    get_sblock = get_block  # Its name in later releases of TVM.

    def get_blocks(self) -> list[BlockRef]:
        """All blocks, in the order of the text."""
        return [BlockRef(name) for name in block_names(self._func)]

    def get_loops(self, block: BlockArg) -> list[LoopRef]:
        """The loops around `block`, outermost first, up to the block that holds it, if any."""
        return [LoopRef(loop.var) for loop in find_block(self._func, unwrap(block)).loops]

    def get_loop(self, key: str | int) -> LoopRef:
        """A loop by its variable's name or its position in the text, for loops that hold no block."""
        every = [stmt.var for stmt in statements(self._func.body) if isinstance(stmt, Loop)]
        return LoopRef(self._pick("loop", every, key))

    def size(self, key: str | int) -> Var:
        """A symbolic size or a scalar parameter, by name or position."""
        return self._pick("size", symbols(self._func), key)

    def buffer(self, key: str | int) -> Buffer:
        """A parameter or a temporary, by name or position."""
        return self._pick("buffer", buffers(self._func), key)

    def _pick(self, kind: str, known: Sequence[Named], key: str | int) -> Named:
        found = [item for position, item in enumerate(known) if key in (position, item.name)]
        if len(found) != 1:
            listed = ", ".join(f"{position}: `{item.name}`" for position, item in enumerate(known)) or "none"
            raise ScheduleError(
                f"{key!r} does not pick out one {kind} of `{self._func.name}`, which has {listed}"
            )
        return found[0]


def _those_set(options: dict[str, object]) -> dict[str, object]:
    return {
        key: value
        for key, value in options.items()
        if not (value is None or value is False or (isinstance(value, list | tuple) and not value))
    }


def unwrap(value: object) -> Any:
    """Handles as the names and variables that primitives take."""
    if isinstance(value, list | tuple):
        return [unwrap(item) for item in value]
    return value.name if isinstance(value, BlockRef) else value.var if isinstance(value, LoopRef) else value


def _wrap(made: object) -> Any:
    if isinstance(made, list | tuple):
        return [_wrap(item) for item in made]
    return BlockRef(made) if isinstance(made, str) else LoopRef(made) if isinstance(made, Var) else made
