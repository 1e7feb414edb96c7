"""The passes from one top-level nest of scheduled IR to the code of one thread, in order."""

from __future__ import annotations

from collections.abc import Callable

from looprules.cuda_emit.kernel_ir import KernelIR
from looprules.cuda_emit.memory.async_copies import await_copies
from looprules.cuda_emit.memory.atomics import drop_promises, lower_atomics
from looprules.cuda_emit.memory.compact import compact
from looprules.cuda_emit.memory.flatten import flatten
from looprules.cuda_emit.reductions.empty_inits import store_nested_inits
from looprules.cuda_emit.reductions.lower_blocks import lower_blocks
from looprules.cuda_emit.scalar.bit_fields import convert_bit_fields
from looprules.cuda_emit.scalar.cse import share_values
from looprules.cuda_emit.scalar.half_pairs import decode_in_pairs
from looprules.cuda_emit.scalar.hoist_thread_indices import name_positions
from looprules.cuda_emit.scalar.if_conversion import join_tests
from looprules.cuda_emit.scalar.index_width import choose_widths
from looprules.cuda_emit.scalar.name_bounds import name_loaded_bounds
from looprules.cuda_emit.scalar.peel import peel_last_iterations
from looprules.cuda_emit.scalar.rounded_quotients import share_reciprocals
from looprules.cuda_emit.scalar.simplify import simplify
from looprules.cuda_emit.scalar.unswitch_selects import unswitch_selects
from looprules.cuda_emit.tensor_core.bulk_stores import fill_tiles_whole
from looprules.cuda_emit.tensor_core.fragments import lay_out_fragments
from looprules.cuda_emit.tensor_core.passes import check_pipelines, lower_tiles
from looprules.cuda_emit.tensor_core.persistent import share_out_tiles
from looprules.cuda_emit.threads.async_pushes import push_asynchronously
from looprules.cuda_emit.threads.barriers import insert_barriers
from looprules.cuda_emit.threads.cluster_sync import await_peers
from looprules.cuda_emit.threads.convergence import converge
from looprules.cuda_emit.threads.launch_axes import find_axes, remove_thread_loops
from looprules.cuda_emit.vector.vectorize import vectorize

PASSES: tuple[Callable[[KernelIR], KernelIR], ...] = (
    check_pipelines,
    store_nested_inits,
    drop_promises,
    find_axes,
    lower_atomics,
    lower_blocks,
    lay_out_fragments,
    compact,
    fill_tiles_whole,
    push_asynchronously,
    insert_barriers,
    converge,
    await_copies,
    share_out_tiles,
    remove_thread_loops,
    lower_tiles,
    flatten,
    peel_last_iterations,
    simplify,
    unswitch_selects,
    await_peers,
    share_reciprocals,
    vectorize,
    name_loaded_bounds,
    share_values,
    decode_in_pairs,
    convert_bit_fields,
    join_tests,
    choose_widths,
    name_positions,
)


def lower(kernel: KernelIR) -> KernelIR:
    for run_pass in PASSES:
        kernel = run_pass(kernel)
    return kernel
