"""Schedule: a function, the primitives that change it, and the record of those that did.

Each primitive is a plain function in a file of its own family, whose docstring says when it is legal. A method
here only swaps handles for names and variables, calls it, and records the call.
"""

# What `_apply` returns depends on the primitive, and each method states it.
# mypy: warn-return-any=False

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, cast

from looprules.primitives import annotate
from looprules.primitives.cache.at_loop import cache_loads
from looprules.primitives.cache.invariants import cache_invariants
from looprules.primitives.cache.layout import set_layout
from looprules.primitives.cache.merge_batches import merge_batches
from looprules.primitives.cache.partial_sums import sum_in_parts
from looprules.primitives.cache.product import cache_accumulator, cache_operands
from looprules.primitives.cache.read_write import cache_read, cache_write
from looprules.primitives.cache.reindex import reindex_cache_read, reindex_cache_write
from looprules.primitives.cache.stores import cache_stores
from looprules.primitives.cache.unfold import pad_einsum, unfold
from looprules.primitives.cache.zero_steps import skip_zero_steps
from looprules.primitives.chain.bound import bound_loop, unmask_interior
from looprules.primitives.chain.gather_by_sum import gather_by_sum
from looprules.primitives.chain.hoist import hoist_factor
from looprules.primitives.chain.rfactor_chain import rfactor_chain
from looprules.primitives.chain.roll import roll
from looprules.primitives.chain.scores import harden_mask, hoist_scale, round_weights
from looprules.primitives.chain.split_passes import split_passes
from looprules.primitives.chain.tile_rows import pad_axis, tile_rows
from looprules.primitives.chain.unmask_product import unmask_product
from looprules.primitives.compute import horizontal_fusion, inline
from looprules.primitives.compute.compute_at import compute_at
from looprules.primitives.compute.fuse_epilogue import fuse_epilogue
from looprules.primitives.compute.reverse_compute_at import reverse_compute_at
from looprules.primitives.compute.reverse_inline import reverse_compute_inline
from looprules.primitives.handles import BlockRef, LoopRef
from looprules.primitives.hardware import tensorize
from looprules.primitives.hardware.approximate import approximate, fold_scale
from looprules.primitives.hardware.narrow import narrow_factors, round_to_tf32
from looprules.primitives.indexed import atomic, groups, last_store, segments, sort
from looprules.primitives.loops import bind, block_layout
from looprules.primitives.loops.merge import merge, move_before
from looprules.primitives.loops.split_fuse_reorder import add_unit_loop, fuse, reorder, split
from looprules.primitives.normalize import normalize
from looprules.primitives.recurrence.distribute_scan import distribute_scan
from looprules.primitives.recurrence.merge_moments import merge_moments
from looprules.primitives.recurrence.select_top_k import select_top_k
from looprules.primitives.recurrence.speculate_scan import speculate_scan
from looprules.primitives.recurrence.split_scan import split_scan
from looprules.primitives.reduction.decompose import decompose_reduction
from looprules.primitives.reduction.defer import defer_reduction
from looprules.primitives.reduction.mean_variance import merge_mean_variance
from looprules.primitives.reduction.online_softmax import merge_max_sum
from looprules.primitives.reduction.order_ties import order_ties
from looprules.primitives.reduction.relax import relax
from looprules.primitives.reduction.rfactor import rfactor
from looprules.primitives.reduction.widen_accumulator import widen_accumulator
from looprules.primitives.schedule_base import BlockArg, ScheduleBase, unwrap
from looprules.primitives.support.def_use import BufferArg
from looprules.primitives.tvm_arguments import (
    load_of,
    require_default_place,
    require_no_index_map,
    require_unit_iters,
)
from looprules.tir.nodes import Expr, Scope, ThreadAxis

Blocks: TypeAlias = Sequence[BlockArg] | None
ScopeArg: TypeAlias = Scope | Literal["shared.dyn"]


class Schedule(ScheduleBase):
    """Changes how a function runs, step by step, and never what it computes.

    A primitive that cannot prove itself legal raises `ScheduleError` and leaves the schedule as it was.
    """

    # Loops

    def split(
        self,
        loop: LoopRef,
        factors: Sequence[Expr | int | None],
        shift: Expr | int | None = None,
        names: Sequence[str] = (),
        *,
        preserve_unit_iters: bool = True,
        disable_predication: bool = False,
    ) -> list[LoopRef]:
        """Replaces a loop by a nest with these extents, outermost first. One may be None."""
        require_unit_iters(preserve_unit_iters)
        return self._apply(
            split, loop, factors, shift=shift, names=names, disable_predication=bool(disable_predication)
        )

    def fuse(self, *loops: LoopRef, preserve_unit_iters: bool = True, name: str | None = None) -> LoopRef:
        """Replaces directly nested loops by one."""
        require_unit_iters(preserve_unit_iters)
        return self._apply(fuse, *loops, name=name)

    def reorder(self, *ordered_loops: LoopRef) -> None:
        """Puts loops of one chain in this order."""
        self._apply(reorder, *ordered_loops)

    def merge(self, *loops: LoopRef) -> LoopRef:
        """Makes sibling loops of equal extents into one."""
        return self._apply(merge, *loops)

    def add_unit_loop(self, block_or_loop: BlockArg | LoopRef) -> LoopRef:
        """Wraps a block or a loop in a loop of one iteration."""
        return self._apply(add_unit_loop, block_or_loop)

    def bind(self, loop: LoopRef, thread_axis: ThreadAxis | bind.VirtualAxis) -> None:
        """Spreads a loop over a thread axis."""
        self._apply(bind.bind, loop, thread_axis)

    def vectorize(self, loop: LoopRef) -> None:
        self._apply(bind.vectorize, loop)

    def unroll(self, loop: LoopRef) -> None:
        self._apply(bind.unroll, loop)

    def parallel(self, loop: LoopRef) -> None:
        self._apply(bind.parallel, loop)

    def annotate(self, block_or_loop: BlockArg | LoopRef, ann_key: str, ann_val: object) -> None:
        self._apply(annotate.annotate, block_or_loop, ann_key, ann_val)

    def unannotate(self, block_or_loop: BlockArg | LoopRef, ann_key: str) -> None:
        self._apply(annotate.unannotate, block_or_loop, ann_key)

    # Where a block is computed

    def compute_inline(self, block: BlockArg) -> None:
        """Computes what a block stores wherever it is loaded."""
        self._apply(inline.compute_inline, block)

    def reverse_compute_inline(self, block: BlockArg) -> None:
        """Does an elementwise block's work where its producer stores."""
        self._apply(reverse_compute_inline, block)

    def remove_dead(self, block: BlockArg) -> None:
        """Removes a block whose temporaries nothing reads."""
        self._apply(inline.remove_dead, block)

    def compute_at(
        self, block: BlockArg, loop: LoopRef, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a producer under a loop of its consumers."""
        require_default_place(index)
        self._apply(compute_at, block, loop, preserve_unit_loops=preserve_unit_loops)

    def reverse_compute_at(
        self, block: BlockArg, loop: LoopRef, preserve_unit_loops: bool = False, index: int = -1
    ) -> None:
        """Moves a consumer under a loop of its producer."""
        require_default_place(index)
        self._apply(reverse_compute_at, block, loop, preserve_unit_loops=preserve_unit_loops)

    def move_before(self, block: BlockArg, other: BlockArg) -> None:
        """Moves a block's nest to just before another's."""
        self._apply(move_before, block, other)

    def transform_block_layout(self, block: BlockArg, index_map: block_layout.IndexFunction) -> None:
        """Gives a block new iterators, `index_map(*old)`, and a loop for each."""
        self._apply(
            block_layout.transform_block_layout,
            block,
            block_layout.index_map_of(self._func, unwrap(block), index_map),
        )

    # Memory

    def cache_read(
        self,
        block: BlockArg,
        read_buffer_index: BufferArg,
        storage_scope: ScopeArg,
        consumer_blocks: Blocks = None,
    ) -> BlockRef:
        """Reads a buffer through a copy of the same shape, and returns the block that copies."""
        return self._apply(
            cache_read, block, read_buffer_index, _scope(storage_scope), consumer_blocks=consumer_blocks
        )

    def cache_write(
        self,
        block: BlockArg,
        write_buffer_index: BufferArg,
        storage_scope: ScopeArg,
        consumer_blocks: Blocks = None,
    ) -> BlockRef:
        """Writes a buffer through a copy of the same shape, and returns the block that copies back."""
        return self._apply(
            cache_write, block, write_buffer_index, _scope(storage_scope), consumer_blocks=consumer_blocks
        )

    def reindex_cache_read(
        self,
        block: BlockArg,
        read_buffer_index: Expr | BufferArg,
        storage_scope: ScopeArg,
        consumer_blocks: Blocks = None,
    ) -> BlockRef:
        """Serves a load from a copy indexed by the block's iterators, and returns the block that copies."""
        require_no_index_map(consumer_blocks)
        load = load_of(self._func, unwrap(block), read_buffer_index)
        return self._apply(
            reindex_cache_read, block, load, _scope(storage_scope), consumer_blocks=consumer_blocks
        )

    def reindex_cache_write(
        self,
        block: BlockArg,
        write_buffer_index: BufferArg,
        storage_scope: ScopeArg,
        consumer_blocks: Blocks = None,
    ) -> BlockRef | None:
        """Keeps a result in a temporary indexed by the block's iterators. Returns the copy back, if needed."""
        require_no_index_map(consumer_blocks)
        return self._apply(
            reindex_cache_write,
            block,
            write_buffer_index,
            _scope(storage_scope),
            consumer_blocks=consumer_blocks,
        )

    def set_scope(self, block: BlockArg, buffer_index: BufferArg, storage_scope: ScopeArg) -> None:
        """Moves a temporary that a block writes to global, shared or local memory."""
        self._apply(annotate.set_scope, block, buffer_index, _scope(storage_scope))

    def set_layout(
        self, block: BlockArg, buffer_index: BufferArg, order: Sequence[int], multiple: int = 1
    ) -> None:
        """Reorders the dimensions of a temporary that a block writes, and pads its rows to a `multiple`."""
        self._apply(set_layout, block, buffer_index, order, multiple)

    # Reductions

    def rfactor(self, loop: LoopRef, factor_axis: int) -> BlockRef:
        """Keeps a partial result for each iteration of a reduce loop, and returns the block that makes them."""
        return self._apply(rfactor, loop, factor_axis)

    def decompose_reduction(self, block: BlockArg, loop: LoopRef) -> BlockRef:
        """Takes a reduction's init out into a block before `loop`, and returns that."""
        return self._apply(decompose_reduction, block, loop)

    def defer_reduction(self, loop: LoopRef) -> list[BlockRef]:
        """Carries a partial sum for each iteration of a reduce loop through the steps around it."""
        return self._apply(defer_reduction, loop)

    def widen_accumulator(self, block: BlockArg) -> BlockRef | None:
        """Writes out the float32 accumulator of a 16-bit sum. Returns the block that rounds it, if any."""
        return cast(BlockRef | None, self._apply(widen_accumulator, block))

    def order_ties(self, block: BlockArg) -> None:
        """Makes an argmax or argmin break ties by index, so that its order no longer matters."""
        self._apply(order_ties, block)

    def merge_max_sum(self, max_block: BlockArg, sum_block: BlockArg) -> BlockRef:
        """Merges a maximum with its sum of exponentials into one pass."""
        return self._apply(merge_max_sum, max_block, sum_block)

    def merge_mean_variance(self, sum_block: BlockArg, squares_block: BlockArg) -> BlockRef:
        """Merges a sum with the squared deviations from its mean into one pass."""
        return self._apply(merge_mean_variance, sum_block, squares_block)

    def approximate(
        self,
        block: BlockArg,
        tanh: bool = False,
        *,
        exact_exp: bool = False,
        rescale: bool = False,
        gates: bool = False,
    ) -> None:
        """Lets a block use the hardware's approximate exponential and reciprocal, and perhaps tanh.

        For subnormals, `exact_exp` leaves `exp` alone, and `rescale` keeps a reciprocal from overflowing.
        With `gates`, a GELU's `1 + erf(x)` or `1 + tanh(x)` is approximated too.
        """
        self._apply(approximate, block, tanh=tanh, exact_exp=exact_exp, rescale=rescale, gates=gates)

    def relax(self, block: BlockArg) -> None:
        """Drops a reduction's NaN tests, or the roundings of its exponentials, so that it can be reordered."""
        self._apply(relax, block)

    # Chains of reductions

    def split_passes(self, block: BlockArg) -> None:
        """Turns an online softmax that was written by hand into a maximum and plain sums, and normalizes."""
        self._apply(split_passes, block)

    def unmask_product(self, block: BlockArg) -> BlockRef:
        """Computes a sum even where a mask hides all its terms. Returns the block that applies the mask."""
        return self._apply(unmask_product, block)

    def fold_scale(self, block: BlockArg, shift: bool = False) -> None:
        """Folds the scale of a block's approximate exponentials, and perhaps their shift, into one operation."""
        self._apply(fold_scale, block, shift=shift)

    def hoist_factor(self, block: BlockArg, buffer: BufferArg | None = None) -> BlockRef:
        """Takes factors, or just those that read `buffer`, out of a sum, and returns the block that applies them."""
        return self._apply(hoist_factor, block, buffer)

    def hoist_scale(self, block: BlockArg) -> None:
        """Takes a softmax's maximum before the scale of its scores."""
        self._apply(hoist_scale, block)

    def harden_mask(self, block: BlockArg) -> None:
        """Makes a softmax's mask, which is added or has a finite fill, a choice of -inf."""
        self._apply(harden_mask, block)

    def round_weights(self, block: BlockArg) -> None:
        """Rounds a softmax's weights to the 16-bit type of the values that they multiply."""
        self._apply(round_weights, block)

    def gather_by_sum(self, block: BlockArg, buffer: BufferArg) -> None:
        """Finds the element that a block picks from each row of `buffer` by a sum over that row."""
        self._apply(gather_by_sum, block, buffer)

    def rfactor_chain(
        self, loops: Sequence[LoopRef], parts: int, factor_axis: int = 0, multiple: int = 1
    ) -> list[BlockRef]:
        """Cuts reductions that read one another's results into parts. Returns the blocks that combine those."""
        return self._apply(rfactor_chain, loops, parts, factor_axis, multiple)

    def tile_rows(self, loops: Sequence[LoopRef], rows: int, reverse: bool = False) -> LoopRef:
        """Runs sibling blocks together on padded tiles of `rows` rows, and returns the loop over the tiles."""
        return self._apply(tile_rows, loops, rows, reverse=reverse)

    def pad_axis(self, loops: Sequence[LoopRef], extent: int) -> None:
        """Extends a loop of each of some sibling blocks to `extent` iterations."""
        self._apply(pad_axis, loops, extent)

    def roll(self, loops: Sequence[LoopRef], width: int, align: bool = False) -> LoopRef:
        """Fuses reductions that read one another's results, `width` elements a step. Returns the steps' loop."""
        return self._apply(roll, loops, width, align)

    def bound_loop(self, loop: LoopRef) -> None:
        """Skips the iterations of a loop that its masks hide."""
        self._apply(bound_loop, loop)

    def unmask_interior(self, loop: LoopRef) -> None:
        """Spares the iterations of a loop in which a mask always holds from testing it for each element."""
        self._apply(unmask_interior, loop)

    # Recurrences

    def split_scan(self, block: BlockArg, chunk: int) -> list[BlockRef]:
        """Scans a row in pieces. Returns the blocks that sum up each piece and that scan those summaries."""
        return self._apply(split_scan, block, chunk)

    def distribute_scan(self, block: BlockArg) -> BlockRef:
        """Scans first, in the block that it returns, the state that the rest of a recurrence follows."""
        return self._apply(distribute_scan, block)

    def speculate_scan(self, block: BlockArg) -> None:
        """Runs a recurrence that stops to its end, beside a flag that says which of its steps count."""
        self._apply(speculate_scan, block)

    def merge_moments(self, block: BlockArg) -> None:
        """Gives Welford's running mean and variance a merge, so that threads can share them."""
        self._apply(merge_moments, block)

    def select_top_k(self, block: BlockArg, fan: int = 0) -> list[BlockRef]:
        """Makes a top-k into rounds of an argmax, or with a `fan` into a tournament among groups."""
        return self._apply(select_top_k, block, fan)

    # Products

    def cache_operands(
        self,
        block: BlockArg,
        loop: LoopRef | Sequence[LoopRef],
        layouts: Sequence[Sequence[LoopRef | Sequence[LoopRef]] | None],
        storage_scope: ScopeArg = "shared",
    ) -> list[BlockRef]:
        """Computes a product's operands ahead in each iteration of `loop`, and returns the copies."""
        return self._apply(cache_operands, block, loop, layouts, _scope(storage_scope))

    def unfold(self, block: BlockArg, read_buffer_index: BufferArg, axes: Sequence[int]) -> BlockRef:
        """Serves a load from a copy in which these dimensions are unfolded, and returns the block that copies."""
        return self._apply(unfold, block, read_buffer_index, axes)

    def pad_einsum(self, block: BlockArg, padding: Sequence[int]) -> None:
        """Rounds the extent of each iterator of a product up to a multiple, with terms of zeros."""
        self._apply(pad_einsum, block, padding)

    def merge_batches(self, block: BlockArg, axis: int, count: int) -> BlockRef:
        """Makes one product of `count` batches at a time. Returns the block that picks out each one's own sums."""
        return self._apply(merge_batches, block, axis, count)

    def skip_zero_steps(self, block: BlockArg, loop: LoopRef) -> None:
        """Leaves out the iterations of a loop in which a cached operand of a product is all zeros."""
        self._apply(skip_zero_steps, block, loop)

    def cache_accumulator(self, block: BlockArg, loop: LoopRef) -> list[BlockRef]:
        """Sums a product in registers over `loop`. Returns the blocks that clear them and store them."""
        return self._apply(cache_accumulator, block, loop)

    def sum_in_parts(self, block: BlockArg, loop: LoopRef) -> list[BlockRef]:
        """Sums each run of `loop` apart, without its scale. Returns the blocks that clear the parts and add them."""
        return self._apply(sum_in_parts, block, loop)

    def narrow_factors(
        self, block: BlockArg, widen_float8: bool = False, round_weights: bool = False
    ) -> None:
        """Spells a quantised product's terms as two factors in a type of the tensor cores, times a scale."""
        self._apply(narrow_factors, block, widen_float8=widen_float8, round_weights=round_weights)

    def round_to_tf32(self, block: BlockArg) -> None:
        """Cuts the float32 factors of a product's terms to tf32."""
        self._apply(round_to_tf32, block)

    def cache_loads(
        self,
        block: BlockArg,
        loop: LoopRef,
        source: Scope,
        storage_scope: ScopeArg,
        only: BufferArg | None = None,
    ) -> list[BlockRef]:
        """Makes a block's loads from `source` memory ahead in each iteration of `loop`. Returns the copies."""
        return self._apply(cache_loads, block, loop, source, _scope(storage_scope), only=only)

    def cache_stores(self, block: BlockArg, loop: LoopRef, storage_scope: ScopeArg) -> list[BlockRef]:
        """Gathers a block's stores in each iteration of `loop`. Returns the blocks that then make them."""
        return self._apply(cache_stores, block, loop, _scope(storage_scope))

    def cache_invariants(self, block: BlockArg, loop: LoopRef) -> list[BlockRef]:
        """Computes what a tile's rows or columns share once, in shared memory. Returns the blocks that do."""
        return self._apply(cache_invariants, block, loop)

    def fuse_epilogue(self, block: BlockArg, consumer: BlockArg) -> BlockRef:
        """Computes an elementwise consumer where `block` stores, and returns the block that then holds it."""
        return self._apply(fuse_epilogue, block, consumer)

    def concatenate_products(self, blocks: Sequence[BlockArg], multiple: int = 1) -> BlockRef:
        """Makes products that share an operand into one, over all their output features."""
        return self._apply(horizontal_fusion.concatenate_products, blocks, multiple)

    def pair_products(self, blocks: Sequence[BlockArg]) -> None:
        """Makes products of one shape that share an operand side by side, in the first block."""
        self._apply(horizontal_fusion.pair_products, blocks)

    def tensorize(self, block_or_loop: LoopRef, tensor_intrin: str, preserve_unit_iters: bool = True) -> None:
        """Has one instruction do the work of a loop."""
        require_unit_iters(preserve_unit_iters)
        self._apply(tensorize.tensorize, block_or_loop, tensor_intrin)

    def operand_from_registers(self, loop: LoopRef) -> None:
        """Has a tensorized product take its left operand from the registers of the lanes that computed it."""
        self._apply(tensorize.operand_from_registers, loop)

    def pipeline(self, loop: LoopRef, stages: int, turns: bool = False) -> None:
        """Fills the shared tiles of a loop some iterations ahead of their use."""
        self._apply(tensorize.pipeline, loop, stages, turns=turns)

    def swizzle(self, loop: LoopRef) -> None:
        """Lays out the shared tiles that a loop fills without bank conflicts."""
        self._apply(tensorize.swizzle, loop)

    def persist(self, loop: LoopRef, blocks: int, teams: int = 1, mirrored: bool = False) -> None:
        """Shares the iterations of a loop on blockIdx.x among a fixed number of thread blocks."""
        self._apply(tensorize.persist, loop, blocks, teams, mirrored=mirrored)

    # Loaded indices and bounds

    def make_atomic(self, block: BlockArg) -> None:
        """Has a block update its targets atomically, where the result is exactly the same in any order."""
        self._apply(atomic.make_atomic, block)

    def cache_atomics(self, block: BlockArg, loop: LoopRef) -> list[BlockRef]:
        """Updates a shared copy in each iteration of `loop`. Returns the blocks that clear and flush it."""
        return self._apply(atomic.cache_atomics, block, loop)

    def keep_last_store(self, block: BlockArg, pairwise: bool = False) -> list[BlockRef]:
        """Skips all of a scatter's stores but the last of each key. Returns the blocks that find it."""
        return self._apply(last_store.keep_last_store, block, pairwise=pairwise)

    def sort_by_key(self, block: BlockArg, digit_bits: int = 0, sparse: bool = False) -> list[BlockRef]:
        """Sorts a scatter's items, so that each key takes its own in order. Returns blocks of the sort."""
        return self._apply(sort.sort_by_key, block, digit_bits, sparse=sparse)

    def split_segments(self, block: BlockArg, chunk: int, fan: int = 0) -> list[BlockRef]:
        """Reduces whole pieces of long segments apart. Returns the blocks that search, reduce and combine."""
        return self._apply(segments.split_segments, block, chunk, fan)

    def flatten_groups(self, block: BlockArg, tile: int = 1) -> BlockRef:
        """Runs over all rows, or tiles of them, in place of groups of rows. Returns the block that looks those up."""
        return self._apply(groups.flatten_groups, block, tile)

    def rfactor_segments(self, block: BlockArg, ways: int = 1) -> list[BlockRef]:
        """Deals the steps of each segment out to `ways` partial results. Returns the blocks, in order."""
        return self._apply(segments.rfactor_segments, block, ways)

    # The whole function

    def normalize(self) -> None:
        """Puts the function in the form that the rules start from."""
        self._apply(normalize)

    def assume(self, condition: Expr) -> None:
        """Narrows the function to the sizes for which `condition` holds."""
        self._apply(annotate.assume, condition)

    def mark_scheduled(self) -> None:
        self._apply(annotate.mark_scheduled)


def _scope(scope: ScopeArg) -> Scope:
    """All shared memory is dynamic here, so TVM's two kinds are one."""
    return "shared" if scope == "shared.dyn" else scope
