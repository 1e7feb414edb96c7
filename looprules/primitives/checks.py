"""Why a primitive would refuse, asked before the step is taken.

`why_not_bind(sch, loop, "threadIdx.x")` takes the arguments of `sch.bind`, and returns the reason that it would
give, or None if the step is legal. It changes nothing. A handle that names nothing is still an error.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

from looprules.primitives.schedule import Schedule
from looprules.primitives.support.refusals import Refusal

Arguments = ParamSpec("Arguments")


class _Inquiry(Schedule):
    """Works a step out without taking it. The schedule keeps the result, in case that step comes next."""

    def __init__(self, sch: Schedule) -> None:
        self._func, self._asked = sch.func, sch

    def _apply(self, primitive: Callable[..., Any], *args: object, **options: object) -> None:
        call = self._spelled(primitive, args, options)
        self._asked._foreseen = self._func, call, call.on(self._func)


def _check(
    method: Callable[Concatenate[Schedule, Arguments], object],
) -> Callable[Concatenate[Schedule, Arguments], str | None]:
    def check(sch: Schedule, /, *args: Arguments.args, **options: Arguments.kwargs) -> str | None:
        try:
            method(_Inquiry(sch), *args, **options)
        except Refusal as refusal:
            return refusal.why
        return None

    check.__name__ = check.__qualname__ = f"why_not_{method.__name__}"
    check.__doc__ = f"Why `sch.{method.__name__}` would refuse these arguments, or None if it would not."
    return check


why_not_split = _check(Schedule.split)
why_not_fuse = _check(Schedule.fuse)
why_not_reorder = _check(Schedule.reorder)
why_not_merge = _check(Schedule.merge)
why_not_bind = _check(Schedule.bind)
why_not_vectorize = _check(Schedule.vectorize)
why_not_unroll = _check(Schedule.unroll)
why_not_parallel = _check(Schedule.parallel)

why_not_compute_inline = _check(Schedule.compute_inline)
why_not_reverse_compute_inline = _check(Schedule.reverse_compute_inline)
why_not_remove_dead = _check(Schedule.remove_dead)
why_not_compute_at = _check(Schedule.compute_at)
why_not_reverse_compute_at = _check(Schedule.reverse_compute_at)
why_not_move_before = _check(Schedule.move_before)
why_not_transform_block_layout = _check(Schedule.transform_block_layout)

why_not_cache_read = _check(Schedule.cache_read)
why_not_cache_write = _check(Schedule.cache_write)
why_not_reindex_cache_read = _check(Schedule.reindex_cache_read)
why_not_reindex_cache_write = _check(Schedule.reindex_cache_write)
why_not_set_layout = _check(Schedule.set_layout)
why_not_set_scope = _check(Schedule.set_scope)

why_not_rfactor = _check(Schedule.rfactor)
why_not_decompose_reduction = _check(Schedule.decompose_reduction)
why_not_defer_reduction = _check(Schedule.defer_reduction)
why_not_widen_accumulator = _check(Schedule.widen_accumulator)
why_not_order_ties = _check(Schedule.order_ties)
why_not_merge_max_sum = _check(Schedule.merge_max_sum)
why_not_merge_mean_variance = _check(Schedule.merge_mean_variance)
why_not_approximate = _check(Schedule.approximate)
why_not_relax = _check(Schedule.relax)

why_not_split_passes = _check(Schedule.split_passes)
why_not_unmask_product = _check(Schedule.unmask_product)
why_not_fold_scale = _check(Schedule.fold_scale)
why_not_hoist_factor = _check(Schedule.hoist_factor)
why_not_hoist_scale = _check(Schedule.hoist_scale)
why_not_harden_mask = _check(Schedule.harden_mask)
why_not_round_weights = _check(Schedule.round_weights)
why_not_gather_by_sum = _check(Schedule.gather_by_sum)
why_not_rfactor_chain = _check(Schedule.rfactor_chain)
why_not_tile_rows = _check(Schedule.tile_rows)
why_not_pad_axis = _check(Schedule.pad_axis)
why_not_roll = _check(Schedule.roll)
why_not_bound_loop = _check(Schedule.bound_loop)
why_not_unmask_interior = _check(Schedule.unmask_interior)

why_not_distribute_scan = _check(Schedule.distribute_scan)
why_not_speculate_scan = _check(Schedule.speculate_scan)
why_not_merge_moments = _check(Schedule.merge_moments)
why_not_select_top_k = _check(Schedule.select_top_k)
why_not_split_scan = _check(Schedule.split_scan)

why_not_cache_operands = _check(Schedule.cache_operands)
why_not_unfold = _check(Schedule.unfold)
why_not_pad_einsum = _check(Schedule.pad_einsum)
why_not_merge_batches = _check(Schedule.merge_batches)
why_not_skip_zero_steps = _check(Schedule.skip_zero_steps)
why_not_cache_accumulator = _check(Schedule.cache_accumulator)
why_not_sum_in_parts = _check(Schedule.sum_in_parts)
why_not_narrow_factors = _check(Schedule.narrow_factors)
why_not_round_to_tf32 = _check(Schedule.round_to_tf32)
why_not_cache_loads = _check(Schedule.cache_loads)
why_not_cache_stores = _check(Schedule.cache_stores)
why_not_cache_invariants = _check(Schedule.cache_invariants)
why_not_fuse_epilogue = _check(Schedule.fuse_epilogue)
why_not_concatenate_products = _check(Schedule.concatenate_products)
why_not_pair_products = _check(Schedule.pair_products)
why_not_tensorize = _check(Schedule.tensorize)
why_not_operand_from_registers = _check(Schedule.operand_from_registers)
why_not_pipeline = _check(Schedule.pipeline)
why_not_swizzle = _check(Schedule.swizzle)
why_not_persist = _check(Schedule.persist)

why_not_make_atomic = _check(Schedule.make_atomic)
why_not_cache_atomics = _check(Schedule.cache_atomics)
why_not_keep_last_store = _check(Schedule.keep_last_store)
why_not_sort_by_key = _check(Schedule.sort_by_key)
why_not_split_segments = _check(Schedule.split_segments)
why_not_flatten_groups = _check(Schedule.flatten_groups)
why_not_rfactor_segments = _check(Schedule.rfactor_segments)

__all__ = sorted(name for name in list(globals()) if name.startswith("why_not_"))
