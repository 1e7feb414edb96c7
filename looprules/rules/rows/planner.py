"""From the shape of a group and the target to a plan. Pure arithmetic."""

from __future__ import annotations

from dataclasses import replace

from looprules.rules.rows.plan import RowPlan, RowShape, ceil_div, ceil_power, floor_power
from looprules.target import MAX_THREADS, VECTOR_BYTES, WARP, Target

# Bandwidth is bytes in flight over latency: each thread asks for this much before it uses any.
BYTES_IN_FLIGHT = 64
# A row in registers is unrolled; past this many accesses a thread, fewer blocks fit a multiprocessor.
MAX_STEPS = 8
# Smaller blocks hit the limit on resident blocks, and larger ones idle longer at their barriers.
MIN_BLOCK, USUAL_BLOCK, MAX_BLOCK = 128, 256, 512
# Neighbouring threads should cover this many bytes, so that each request uses the sectors it touches.
MIN_SEGMENT, CACHE_LINE = 64, 128
# A cluster's barrier costs about as much as this many vectors do.
MIN_CLUSTER_VECTORS = 2048
# With this many blocks' rows in shared memory, some load while the others compute and store.
RESIDENT_BLOCKS = 3
# With fewer blocks than this for each multiprocessor, the last to finish leave much of the chip idle.
MIN_WAVE = 4
# What is left of shared memory for the scratch of reductions.
SCRATCH_BYTES = 16 * 1024
# Below this length, the two ragged ends of an odd row cost more than going through shared memory.
MAX_STAGED_LENGTH = 256
# What one thread computes of a staged tile.
STAGED_ELEMENTS = 16


def plan_rows(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are contiguous in memory."""
    if shape.length is None:
        return RowPlan(USUAL_BLOCK, vector=shape.vector, hold="stream", steps=_steps(shape, shape.vector))
    if wants_staging(shape, target):
        threads = ceil_power(ceil_div(shape.length, STAGED_ELEMENTS))
        repeats = floor_power(STAGED_ELEMENTS // ceil_div(shape.length, threads))
        return RowPlan(threads, USUAL_BLOCK // threads, repeats=repeats, staged=True)
    vector = _vector(shape, shape.length)
    plan = _share(shape, ceil_div(shape.length, vector), vector, 1, target)
    if plan.chunk:
        return replace(plan, chunk=plan.chunk * vector)
    return _fill_block(plan, shape, target)


def plan_warp_rows(shape: RowShape, target: Target) -> RowPlan:
    """For rows that are each given a warp at most."""
    if shape.length is None or shape.length > WARP * MAX_STEPS * max(shape.vector, 4):
        plan = RowPlan(WARP, vector=shape.vector, hold="stream", steps=_steps(shape, shape.vector))
    else:
        vector = _vector(shape, shape.length)
        threads = _team(shape, ceil_div(shape.length, vector), vector, 1, target)
        plan = RowPlan(min(threads, WARP), vector=vector)
    return _fill_block(plan, shape, target)


def plan_columns(shape: RowShape, target: Target) -> RowPlan:
    """For rows that lie side by side: a tile of them, a cache line wide, is planned as if it were one row."""
    vectors = ceil_div(shape.rows, shape.vector) if shape.rows else USUAL_BLOCK
    width = min(ceil_power(vectors), CACHE_LINE // VECTOR_BYTES if shape.vector > 1 else WARP)
    tiles = replace(shape, rows=shape.rows and ceil_div(vectors, width))
    if shape.length is None:
        plan = RowPlan(
            USUAL_BLOCK // width, vector=shape.vector, hold="stream", steps=_steps(shape, shape.vector)
        )
    else:
        plan = _share(tiles, shape.length, shape.vector, width, target)
    return replace(plan, rows=max(width, min(ceil_power(vectors), USUAL_BLOCK // plan.threads)))


def plan_elements(shape: RowShape, target: Target) -> RowPlan:
    """For blocks with no reduction: each element is a row."""
    plenty = _is_plenty(shape.rows and shape.rows // (shape.vector * MAX_STEPS), target)
    repeats = max(_steps(shape, shape.vector) // 2, 1) if plenty else 1
    return RowPlan(rows=USUAL_BLOCK, vector=shape.vector, repeats=repeats)


def wants_staging(shape: RowShape, target: Target) -> bool:
    if shape.length is None or shape.rows is None or shape.aligned or not shape.flat:
        return False
    elements = shape.rows * shape.length
    return 0 < shape.length <= MAX_STAGED_LENGTH and _is_plenty(elements // STAGED_ELEMENTS, target)


def why_not_fit(plan: RowPlan, shape: RowShape, target: Target, *, across: bool) -> str | None:
    """What stops a plan that a user or the tuner chose."""
    if plan.threads * plan.rows > MAX_THREADS or plan.cluster > target.max_cluster:
        return f"{plan} has more threads or a larger cluster than {target.arch} allows"
    if plan.staged and (across or not shape.flat or plan.rows * plan.repeats % shape.vector):
        return (
            f"{plan} needs rows that follow one another, and a multiple of {shape.vector} of them in a block"
        )
    if plan.staged and (plan.hold != "registers" or plan.cluster > 1):
        return f"{plan} is staged, so it must hold its rows in the registers of one block"
    if plan.hold == "stream" or (plan.chunk and (shape.length is None or shape.length > plan.chunk)):
        return None
    if shape.length is None:
        return f"{plan} holds a row, but the row's length has no bound"
    lanes = 1 if across else plan.vector
    steps = ceil_div(shape.length + (0 if shape.aligned else lanes - 1), plan.threads * plan.cluster * lanes)
    if plan.hold == "registers" and steps > 8 * MAX_STEPS:
        return f"{plan} cannot keep rows of {shape.length} in registers"
    if plan.staged and plan.rows * plan.repeats * shape.length * shape.moved_bytes > target.shared_bytes // 2:
        return f"{plan} cannot stage rows of {shape.length} in the shared memory of {target.arch}"
    steps = ceil_div(steps, plan.steps) * plan.steps
    held = steps * plan.threads * plan.rows * plan.repeats * plan.vector * shape.held_bytes
    if plan.hold == "shared" and held > target.shared_bytes - SCRATCH_BYTES // 2:
        return f"{plan} cannot keep rows of {shape.length} in the shared memory of {target.arch}"
    return None


def nearby_plans(plan: RowPlan, target: Target) -> list[RowPlan]:
    """The plans worth timing beside `plan`. Some may not fit."""

    def around(value: int) -> list[int]:
        return [n for n in (value // 2, value * 2) if n]

    block = plan.threads * plan.rows
    plans = [
        replace(plan, threads=n, rows=max(block // n, 1) if plan.rows > 1 else 1)
        for n in around(plan.threads)
    ]
    plans += [replace(plan, rows=n) for n in around(plan.rows) if plan.threads < USUAL_BLOCK]
    plans += [replace(plan, chunk=n) for n in around(plan.chunk)]
    if plan.hold == "registers" and plan.threads <= WARP:
        plans += [replace(plan, repeats=n) for n in around(plan.repeats)]
    if plan.threads <= MIN_BLOCK and plan.cluster == 1 and not plan.staged:
        plans += [RowPlan(n, max(USUAL_BLOCK // n, 8), staged=True) for n in (plan.threads, 2 * plan.threads)]
    if plan.staged:
        plans += [RowPlan(n, MIN_BLOCK // n, 8) for n in (plan.threads // 2, plan.threads) if 0 < n <= WARP]
    if plan.threads * plan.cluster >= USUAL_BLOCK or plan.hold != "registers":
        for hold in ("registers", "shared", "stream"):
            for cluster in (plan.cluster, *around(plan.cluster)):
                plans += [replace(plan, hold=hold, cluster=cluster, steps=1 if hold == "registers" else 4)]
        plans += [replace(plan, steps=n) for n in around(plan.steps) if plan.hold != "registers"]
        plans += [replace(plan, threads=max(plan.threads // 2, 1), cluster=plan.cluster * 2)]
    return [p for p in dict.fromkeys(plans) if p != plan and p.cluster <= target.max_cluster]


def _vector(shape: RowShape, length: int) -> int:
    # A misaligned row shorter than two vectors may not hold a single whole one.
    return min(shape.vector, ceil_power(length)) if shape.aligned or length >= 2 * shape.vector else 1


def _steps(shape: RowShape, vector: int) -> int:
    return min(floor_power(BYTES_IN_FLIGHT // max(shape.read_bytes * vector, 1)), MAX_STEPS)


def _is_plenty(threads: int | None, target: Target) -> bool:
    """Whether this many threads keep the chip busy."""
    return threads is None or threads >= target.multiprocessors * target.resident_threads // 2


def _team(shape: RowShape, vectors: int, vector: int, width: int, target: Target) -> int:
    """How many threads should share a row of `vectors` accesses, if all of it is to be in flight at once."""
    threads = ceil_power(ceil_div(vectors, _steps(shape, vector)))
    if width == 1:
        threads = max(
            threads, min(ceil_power(vectors), MIN_SEGMENT // VECTOR_BYTES if vector > 1 else WARP // 2)
        )
    most = MAX_BLOCK // width * (target.max_cluster if vectors * width >= MIN_CLUSTER_VECTORS else 1)
    while threads < min(vectors, most) and not _is_plenty(
        shape.rows and shape.rows * threads * width, target
    ):
        threads *= 2
    return threads


def _share(shape: RowShape, vectors: int, vector: int, width: int, target: Target) -> RowPlan:
    """Spreads a row of `vectors` accesses, each made by `width` threads side by side. `chunk` counts accesses."""
    block, steps = MAX_BLOCK // width, _steps(shape, vector)
    team = _team(shape, vectors, vector, width, target)
    if team <= block and (
        shape.held_bytes
        or team * width <= USUAL_BLOCK
        or not _is_plenty(shape.rows and shape.rows * team * width, target)
    ):
        return RowPlan(team, vector=vector)
    rows = shape.rows if shape.rows is not None else MIN_WAVE * target.multiprocessors
    if (
        team <= block * target.max_cluster
        and rows * team * width <= target.multiprocessors * target.resident_threads
    ):
        return RowPlan(min(team, block), vector=vector, cluster=max(team // block, 1))

    for_balance = ceil_power(ceil_div(MIN_WAVE * target.multiprocessors, max(rows, 1)))
    for_balance = min(for_balance, floor_power(team // block))
    if shape.held_bytes:
        held = vectors * vector * width * shape.held_bytes
        room = target.shared_bytes - SCRATCH_BYTES
        cluster = min(
            max(ceil_power(ceil_div(held, room // RESIDENT_BLOCKS)), for_balance), target.max_cluster
        )
        plan = RowPlan(block, width, vector, "shared", max(steps // 2, 1), cluster)
        if why_not_fit(plan, shape, target, across=width > 1) is None and held // cluster <= room:
            return plan
    plan = RowPlan(USUAL_BLOCK // width, vector=vector, hold="stream", steps=steps)
    if for_balance <= target.max_cluster:
        return replace(plan, cluster=for_balance)
    pieces = 4 * MIN_WAVE * target.multiprocessors // max(rows, 1)
    return replace(plan, chunk=max(floor_power(vectors // pieces), plan.threads * steps))


def _fill_block(plan: RowPlan, shape: RowShape, target: Target) -> RowPlan:
    """Gives a block enough short rows, and a thread enough bytes."""
    rows = min(max(MIN_BLOCK // plan.threads, 1), ceil_power(shape.rows or MIN_BLOCK))
    in_flight = shape.read_bytes * ceil_div(shape.length or BYTES_IN_FLIGHT * WARP, plan.threads)
    starved = plan.threads <= WARP and 0 < in_flight <= VECTOR_BYTES
    repeats = 2 if starved and _is_plenty(shape.rows and shape.rows * plan.threads // 2, target) else 1
    return replace(plan, rows=rows, repeats=repeats)
