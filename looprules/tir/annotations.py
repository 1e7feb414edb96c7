"""The annotations that lowering acts on. None changes a value, and printed IR stores their keys."""

from __future__ import annotations

# The intrinsic that does the loop's work.
TENSORIZE = "tensorize"
# It takes its left operand from the registers of the lanes that computed it.
LEFT_IN_REGISTERS = "left_in_registers"
# How many iterations' shared tiles exist at once.
STAGES = "pipeline_stages"
# Warpgroups take turns at the tensor cores.
TURNS = "turns"
# The shared tiles that the loop fills are swizzled.
SWIZZLE = "swizzle"
# How many thread blocks share out the iterations, and how many teams of a block take turns at them.
PERSISTENT, TEAMS = "persistent_blocks", "teams"
# A persistent block follows each iteration with the one as far from the other end.
MIRRORED = "mirrored"
# The assembler may not mix the iterations of this unrolled loop in a tensor-core kernel.
IN_ORDER = "in_order"
# A condition that is the same in all iterations of the loop is tested once, outside it.
UNSWITCH = "unswitch"
# How many blocks the compiler must leave room for on a multiprocessor.
MIN_BLOCKS = "min_blocks_per_multiprocessor"
# The vectors that the loop copies to shared memory go there asynchronously.
ASYNC_VECTORS = "async_copy"
# The last iteration is written out apart, so that the others need none of its guards.
PEEL_LAST = "peel_last"
# Each iteration zeroes the registers that it refills. Under guards, the compiler would keep the old values live.
CLEAR_REGISTERS = "clear_registers"
# The bytes to leave after each row of the shared buffer that the loop fills.
SHARED_PADDING = "shared_padding"
# The steps inside the loop that lie well within a row get a path with no guards.
SPLIT_INTERIOR = "split_interior"
# How far the compiler unrolls the loop; and TVM's key for the longest loop to unroll whole.
UNROLL_FACTOR, MAX_UNROLL_STEP = "unroll_factor", "pragma_auto_unroll_max_step"
# On a block: its updates, whose order does not matter, are atomic.
ATOMIC = "atomic"
