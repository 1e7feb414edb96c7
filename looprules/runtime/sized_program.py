"""A program's launches with every size worked out for one call. Only the addresses are still open."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from looprules.cuda_emit.program import Argument, Launch, Program, ScalarArg, TensorMapArg
from looprules.errors import ArgumentError, EmitError
from looprules.runtime.workspace import lifetimes, place
from looprules.target import MAX_GRID
from looprules.tir.build import const
from looprules.tir.dtypes import DType
from looprules.tir.host import Values, host_int, host_value, shape_of
from looprules.tir.nodes import Buffer
from looprules.tir.signature import buffer_params
from looprules.tir.strides import span_of

# What the address and the strides of a tensor map must be multiples of.
TENSOR_MAP_ALIGN = 16


@dataclass(frozen=True, slots=True)
class Slot:
    """A piece of global memory that the launches use, at a multiple of `alignment` bytes."""

    name: str
    nbytes: int
    alignment: int


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A `TensorMapArg` in numbers."""

    slot: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle_bytes: int
    edges: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, slots=True)
class SizedLaunch:
    """An argument is a slot's number, which stands for its address; a scalar's bytes; or a tensor map."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, int, int]
    shared_bytes: int
    cluster: int
    args: tuple[int | bytes | TensorMap, ...]


@dataclass(frozen=True, slots=True, eq=False)
class SizedProgram:
    """Slots are numbered through `arrays`, one for each buffer parameter, and then `workspace`.

    On a GPU the workspace is one allocation of `workspace_bytes`, with its slots at `offsets`.
    """

    arrays: tuple[Slot, ...]
    workspace: tuple[Slot, ...]
    launches: tuple[SizedLaunch, ...]
    offsets: tuple[int, ...]
    workspace_bytes: int


def size_program(program: Program, values: Values) -> SizedProgram:
    """Refuses sizes that the hardware cannot launch, and leaves out the launches that have no blocks."""
    mapped = {a.buffer for launch in program.launches for a in launch.args if isinstance(a, TensorMapArg)}

    def slot(buffer: Buffer) -> Slot:
        is_empty = min(shape_of(buffer, values), default=1) <= 0
        elements = 0 if is_empty else host_int(span_of(buffer), values)
        least = TENSOR_MAP_ALIGN if buffer in mapped else buffer.dtype.bytes
        return Slot(buffer.name, elements * buffer.dtype.bytes, max(least, program.alignment.get(buffer, 1)))

    params = buffer_params(program.func)
    numbers = {buffer: number for number, buffer in enumerate([*params, *program.workspace])}
    launches = (_size_launch(program, launch, numbers, values) for launch in program.launches)
    workspace = tuple(map(slot, program.workspace))
    offsets, total = place(lifetimes(program, [each.nbytes for each in workspace]))
    return SizedProgram(tuple(map(slot, params)), workspace, tuple(filter(None, launches)), offsets, total)


def _size_launch(
    program: Program, launch: Launch, slots: dict[Buffer, int], values: Values
) -> SizedLaunch | None:
    def too_large(problem: str) -> ArgumentError:
        sizes = ", ".join(f"{var.name} = {value}" for var, value in values.items()) or "its sizes"
        return ArgumentError(f"{program.func.name}: with {sizes}, kernel {launch.name} {problem}")

    def argument(arg: Argument) -> int | bytes | TensorMap:
        if isinstance(arg, Buffer):
            return slots[arg]
        if isinstance(arg, ScalarArg):
            value = host_value(arg.value, values)
            if arg.dtype.is_index and not arg.dtype.lowest <= value <= arg.dtype.highest:
                raise too_large(f"takes {arg.value} = {value} as {arg.dtype}: declare the sizes as int64")
            return np.array(const(value, arg.dtype).value, arg.dtype.numpy).tobytes()
        tensor_map = TensorMap(
            slots[arg.buffer],
            arg.buffer.dtype,
            tuple(host_int(extent, values) for extent in arg.shape),
            tuple(host_int(stride, values) for stride in arg.strides),
            arg.box,
            arg.element_strides,
            arg.swizzle_bytes,
            tuple((lower, host_int(upper, values)) for lower, upper in arg.edges),
        )
        if problem := _why_invalid(tensor_map):
            raise too_large(f"cannot have a tensor map over `{arg.buffer.name}`: {problem}")
        return tensor_map

    grid = tuple(host_int(extent, values) for extent in launch.grid)
    if min(grid) <= 0:
        return None
    for axis, blocks, limit in zip("xyz", grid, MAX_GRID, strict=True):
        if blocks > limit:
            way_out = "split the call" if axis == "x" else "fuse that loop into the one bound to blockIdx.x"
            raise too_large(f"needs {blocks} blocks along blockIdx.{axis}, but a grid has {limit}: {way_out}")
    if grid[0] % launch.cluster:
        raise EmitError(f"kernel {launch.name} has {grid[0]} blocks, in clusters of {launch.cluster}")
    shared_bytes = max(host_int(launch.shared_bytes, values), 0)
    if shared_bytes > program.target.shared_bytes:
        raise too_large(
            f"needs {shared_bytes} bytes of shared memory, but {program.target.arch} has "
            f"{program.target.shared_bytes}: keep less of the data in shared scope"
        )
    args = tuple(map(argument, launch.args))
    return SizedLaunch(launch.name, grid, launch.block, shared_bytes, launch.cluster, args)


def _why_invalid(tensor_map: TensorMap) -> str | None:
    """The driver's rules, checked here so that the cpu back end refuses what a GPU would."""
    shape, strides, box = tensor_map.shape, tensor_map.strides, tensor_map.box
    if tensor_map.edges:
        # Its channels are the box's one side, and the matcher has proved its edges in range.
        box = (box[0], *(1 for _ in strides))
    if not 1 <= len(shape) == len(box) == len(tensor_map.element_strides) == len(strides) + 1 <= 5:
        return "it needs from 1 to 5 dimensions, each with a box size, and strides for all but the first"
    if max(shape) > 2**32:
        return f"the shape {shape} has a dimension over 2^32"
    if any(stride % TENSOR_MAP_ALIGN or stride >= 2**40 for stride in strides):
        return f"the strides {strides} must be multiples of {TENSOR_MAP_ALIGN} bytes, below 2^40"
    if not all(1 <= n <= 256 for n in box) or not all(1 <= n <= 8 for n in tensor_map.element_strides):
        return f"the box {box} must have sides from 1 to 256, and element strides from 1 to 8"
    row_bytes = box[0] * tensor_map.dtype.bytes
    if row_bytes % TENSOR_MAP_ALIGN or 0 < tensor_map.swizzle_bytes < row_bytes:
        return f"a row of the box has {row_bytes} bytes: not a multiple of 16, or wider than the swizzle"
    return None
