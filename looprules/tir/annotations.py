"""The loop annotations that lowering acts on. None changes a value, and printed IR stores their keys."""

from __future__ import annotations

# The intrinsic that does the loop's work.
TENSORIZE = "tensorize"
# How many iterations' shared tiles exist at once.
STAGES = "pipeline_stages"
# The shared tiles that the loop fills are swizzled.
SWIZZLE = "swizzle"
# How many thread blocks share out the iterations, and how many teams of a block take turns at them.
PERSISTENT, TEAMS = "persistent_blocks", "teams"
# How many blocks the compiler must leave room for on a multiprocessor.
MIN_BLOCKS = "min_blocks_per_multiprocessor"
# The vectors that the loop copies to shared memory go there asynchronously.
ASYNC_VECTORS = "async_copy"
# The bytes to leave after each row of the shared buffer that the loop fills.
SHARED_PADDING = "shared_padding"
# The steps inside the loop that lie well within a row get a path with no guards.
SPLIT_INTERIOR = "split_interior"
# How far the compiler unrolls the loop; and TVM's key for the longest loop to unroll whole.
UNROLL_FACTOR, MAX_UNROLL_STEP = "unroll_factor", "pragma_auto_unroll_max_step"
