"""The passes from one top-level nest of scheduled IR to the code of one thread, in order."""

from __future__ import annotations

from collections.abc import Callable

from looprules.cuda_emit.async_copies import await_copies
from looprules.cuda_emit.barriers import insert_barriers
from looprules.cuda_emit.bit_fields import convert_bit_fields
from looprules.cuda_emit.compact import compact
from looprules.cuda_emit.convergence import check_convergence
from looprules.cuda_emit.flatten import flatten
from looprules.cuda_emit.kernel import Kernel
from looprules.cuda_emit.nested_inits import store_nested_inits
from looprules.cuda_emit.peers import await_peers
from looprules.cuda_emit.reductions import lower_blocks
from looprules.cuda_emit.share import share_values
from looprules.cuda_emit.simplify import simplify
from looprules.cuda_emit.tensor.passes import check_pipelines, lower_tiles
from looprules.cuda_emit.tensor.persistent import share_out_tiles
from looprules.cuda_emit.threads import find_axes, remove_thread_loops
from looprules.cuda_emit.vectorize import vectorize

PASSES: tuple[Callable[[Kernel], Kernel], ...] = (
    check_pipelines,
    store_nested_inits,
    find_axes,
    await_copies,
    lower_blocks,
    compact,
    insert_barriers,
    check_convergence,
    share_out_tiles,
    remove_thread_loops,
    lower_tiles,
    flatten,
    simplify,
    await_peers,
    vectorize,
    share_values,
    convert_bit_fields,
)


def lower(kernel: Kernel) -> Kernel:
    for run_pass in PASSES:
        kernel = run_pass(kernel)
    return kernel
