"""Sees a stage as a batch of matrix products, from which iterators index which operand, and sizes it up."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from looprules.analysis.arith.facts import Facts, function_facts
from looprules.analysis.arith.normal_form import is_index
from looprules.analysis.patterns.contraction.match_contraction import (
    Term,
    match_product,
    operands_of,
    peel_zeros,
)
from looprules.analysis.patterns.stage import Stage, as_stage
from looprules.errors import ScheduleError
from looprules.primitives.support.sites import find_block
from looprules.rules.engine.rule import Context
from looprules.rules.gemm.arithmetic import Arithmetic, arithmetic_of
from looprules.rules.gemm.epilogues import epilogue_work, has_boxed_results, loaded_bytes, result_bytes
from looprules.rules.gemm.packed_codes import Codes, codes_of
from looprules.rules.gemm.plan import ProductPlan, Shape, spans_runs
from looprules.rules.gemm.sliding import Sliding, phases_of, sliding_of
from looprules.target import CACHE_LINE, VECTOR_BYTES
from looprules.tir.build import as_int, const, index
from looprules.tir.build import product as product_of
from looprules.tir.nodes import Buffer, Expr, Load, PrimFunc, Select, Var
from looprules.tir.strides import strides_of
from looprules.tir.visit import loads, swap, variables

# Plans take a size with no bound to be this large: a small one costs little, whatever the plan.
TYPICAL_SIZE = 4096
# With fewer channels than this, a step for each position of the window would be mostly zeros.
MIN_CHANNELS = 16
# A run of this many pixels, such as a plane of an image, can have tiles or steps of its own with little waste.
MIN_PLANE = 256
# A sum of symbolic length is split only if it is known to be longer than this.
LONG_SUM = 1024


@dataclass(frozen=True)
class Operand:
    """`is_left` if it has the product's rows; `along_sum` if its neighbours in memory are summed together."""

    value: Expr
    is_left: bool
    along_sum: bool
    # Whether it is stored as it is used, so that a copy engine could fetch it.
    is_plain: bool


@dataclass(frozen=True)
class Product:
    """The iterators of each kind, in the order of memory and without those of extent 1."""

    stage: Stage
    terms: tuple[Term, ...]
    operands: tuple[Operand, ...]
    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    depth: tuple[Var, ...]
    codes: Codes | None = None  # what the left operand is made of, if it is to be decoded in registers
    # Of the batch, those that count within the stride of a transposed convolution.
    phases: tuple[Var, ...] = ()
    # Whether the steps in which a phase meets only zeros are left out.
    skips: bool = False

    def side(self, operand: Operand) -> tuple[Var, ...]:
        return self.rows if operand.is_left else self.columns

    def with_side(self, operand: Operand, side: Iterable[Var]) -> Product:
        return replace(self, rows=tuple(side)) if operand.is_left else replace(self, columns=tuple(side))

    def size(self, iterators: Iterable[Var]) -> int:
        """How many points there are, or typically are within what is assumed of the sizes."""
        return typical_size(self.stage.outside, (self.stage.ranges[var] for var in iterators))

    def is_constant(self, iterators: Iterable[Var]) -> bool:
        return all(as_int(self.stage.ranges[var]) is not None for var in iterators)

    def run_of(self, operand: Operand) -> tuple[Var, ...]:
        """The last iterators of the sum, or of the operand's side, as far as they make one run in its memory."""
        group, load = self.depth if operand.along_sum else self.side(operand), principal_load(operand.value)
        run: tuple[Var, ...] = ()
        for var in reversed(group):
            if not self.is_constant(run) or self.stage.stride(load, var) != self.size(run):
                break
            run = (var, *run)
        return run

    def before_plane(self, operand: Operand) -> tuple[Var, ...]:
        """The iterators that jump from one long run of `operand` to the next, as from image to planar image."""
        group = self.depth if operand.along_sum else self.side(operand)
        run = self.run_of(operand) if len(group) > 1 and not (self.slides or self.phases) else ()
        is_plane = self.is_constant(run) and self.size(run) >= MIN_PLANE
        return group[: -len(run)] if is_plane and has_aligned_rows(operand, self, VECTOR_BYTES) else ()

    @cached_property
    def arithmetic(self) -> Arithmetic | None:
        return arithmetic_of(self.stage, self.terms, self.depth)

    @property
    def suits_tensor_cores(self) -> bool:
        return self.arithmetic is not None

    @property
    def can_transpose(self) -> bool:
        """Whether tiles can be used as they are stored, even if their rows run across the sum."""
        return self.arithmetic is None or self.arithmetic.types.can_transpose

    @property
    def multiplies(self) -> bool:
        return len(self.terms) == 1 and self.terms[0].is_plain

    @cached_property
    def sliding(self) -> Sliding | None:
        return sliding_of(self.stage, (operand.value for operand in self.operands), self.size)

    @property
    def slides(self) -> bool:
        """Whether an operand is read through a window that moves with the output, or in strides."""
        return self.sliding is not None

    @property
    def interleaves_batches(self) -> bool:
        """Whether the batches are phases, or groups of a pixel's channels, which share its cache lines."""
        image = principal_load(self.sliding.image).indices[-1:] if self.sliding else ()
        return bool(self.phases) or any(var in self.batch for i in image for var in variables(i))

    @property
    def runs(self) -> tuple[int, int]:
        """Of a weight gradient's rows or columns, how many are one tap's channels. 0 for any other side."""
        taps = self.sliding.taps if self.sliding and self.sliding.sums_pixels else frozenset()
        down, across = (
            (self.size(side[-1:]) if self.is_constant(side[-1:]) else TYPICAL_SIZE + 1)
            * bool(taps & {*side[:-1]})
            for side in (self.rows, self.columns)
        )
        return down, across

    def tiled_by(self, plan: ProductPlan) -> Product:
        """Taps count as batches where a panel of a tile that TMA loads would otherwise hold several."""
        batch, sides = self.batch, [self.rows, self.columns]
        for n, (run, side) in enumerate(zip(self.runs, (plan.rows, plan.columns), strict=True)):
            if plan.bulk and not spans_runs(side, run):
                batch, sides[n] = (*batch, *sides[n][:-1]), sides[n][-1:]
        return replace(self, batch=batch, rows=sides[0], columns=sides[1])


def typical_size(facts: Facts, extents: Iterable[Expr]) -> int:
    known, unbounded = 1, False
    for low, high in map(facts.bounds, extents):
        if high is None or high >= 1 << 30:
            unbounded = True
        else:
            known *= min(high, 4 * (low - 1)) if low and low > 2 else high
    return max(1, known * (TYPICAL_SIZE if unbounded else 1))


def as_product(func: PrimFunc, block: str) -> Product | str:
    """Block `block` as a product, or why it is none."""
    stage = as_stage(find_block(func, block).ancestor(0).stmt, function_facts(func))
    if isinstance(stage, str):
        return stage
    terms = match_product(stage.block, stage.outside)
    if isinstance(terms, str):
        return terms
    spatial = [var for var, extent in stage.spatial.items() if as_int(extent) != 1]
    spatial = stage.in_memory_order(spatial, terms[0].target)
    sides = [set(variables(operand)) & set(spatial) for operand in (terms[0].a, terms[0].b)]
    # The columns are the side that is contiguous in the output.
    last = next((var for var in reversed(spatial) if (var in sides[0]) != (var in sides[1])), None)
    left, right = reversed(sides) if last in sides[0] else sides
    rows, columns = ([var for var in spatial if var in a - b] for a, b in ((left, right), (right, left)))

    batch = [var for var in spatial if var not in (*rows, *columns)]
    within = stage.ranges.keys() - batch
    operands = []
    for value in operands_of(terms):
        used = set(variables(value)) & set(spatial)
        is_left = used == left and (left != right or value == terms[0].a)
        if used != (left if is_left else right):
            return "its sums are products of different shapes"
        subscripts = [i for i in principal_load(value).indices if variables(i)]
        along_sum = not subscripts or _runs_along_sum(stage, subscripts[-1], used, batch)
        operands.append(Operand(value, is_left, along_sum, _is_plain(value, within)))
    depth = [var for var, extent in stage.reduce.items() if as_int(extent) != 1]
    if not stage.moving(depth):
        return "its sums have one term"
    guide = min(operands, key=lambda operand: (not operand.along_sum, not operand.is_left))
    depth = stage.in_memory_order(depth, principal_load(guide.value))
    found = Product(stage, terms, tuple(operands), tuple(batch), tuple(rows), tuple(columns), tuple(depth))
    for operand in operands:
        if phases := phases_of(stage, operand.value, found.side(operand)):
            found = found.with_side(operand, [var for var in found.side(operand) if var not in phases])
            found = replace(found, batch=(*phases, *found.batch), phases=(*phases, *found.phases))
        elif not operand.along_sum and (images := found.before_plane(operand)):
            found = replace(found.with_side(operand, found.run_of(operand)), batch=(*found.batch, *images))
    return _as_convolution(found, found.sliding) if found.sliding else found


def _runs_along_sum(stage: Stage, subscript: Expr, spatial: set[Var], batch: list[Var]) -> bool:
    """In `group * 16 + channel`, or in `patch * 4 + pixel`, the first only says where the run starts."""
    used = {*variables(subscript)}
    if spatial.isdisjoint(used) or used.isdisjoint(stage.reduce) or not is_index(subscript):
        return spatial.isdisjoint(used)
    steps = stage.facts.terms(subscript)[0]
    run = max((as_int(n) or 0 for var, n in stage.reduce.items() if steps.get(var) == 1), default=0)
    return all(var in batch or 0 < run <= steps.get(var, 0) for var in spatial & used)


def _as_convolution(product: Product, sliding: Sliding) -> Product:
    """Gives the iterators the roles in which TMA can load the image, whatever the output's layout."""
    image = next(x for x in product.operands if x.value == sliding.image)
    if sliding.sums_pixels:
        own = product.stage.in_memory_order(product.side(image), principal_load(image.value))
        return product.with_side(image, own)
    if image.along_sum and not image.is_left and len(product.rows) == 1:
        swapped = tuple(replace(x, is_left=not x.is_left) for x in product.operands)
        return replace(product, operands=swapped, rows=product.columns, columns=product.rows)
    return product


def as_decoding(product: Product, context: Context) -> Product:
    """With quantised weights on the left, if TMA can load their codes and wgmma take them from registers."""
    coded = [operand for operand in product.operands if not operand.is_plain]
    sides, arithmetic = (product.rows, product.columns), product.arithmetic
    if context.target.sm != 90 or not (arithmetic and arithmetic.is_allowed(context)) or product.slides:
        return product
    if not (len(coded) == len(product.terms) == len(product.depth) == len(sides[not coded[0].is_left]) == 1):
        return product
    rows, columns = sides if coded[0].is_left else sides[::-1]
    codes = codes_of(coded[0].value, product.stage, rows[0], product.depth[0])
    if codes is None or arithmetic.types.a.bytes > 2 or codes.least_side > 64 or codes.least_depth > 256:
        return product
    other = next(operand for operand in product.operands if operand.is_plain)
    stored = (replace(coded[0], value=codes.load), other)
    if not all(has_aligned_rows(x, product, VECTOR_BYTES) for x in stored) or (
        arithmetic.whole % codes.least_depth
    ):
        return product
    if not (other.along_sum or product.can_transpose):
        return product
    left = replace(coded[0], is_left=True, along_sum=True)
    operands = tuple(replace(x, is_left=False) if x.is_plain else left for x in product.operands)
    return replace(product, operands=operands, rows=rows, columns=columns, codes=codes)


def product_again(func: PrimFunc, block: str) -> Product:
    """Block `block`, after a step that left it a product."""
    product = as_product(func, block)
    if isinstance(product, str):
        raise ScheduleError(f"cannot tile block `{block}`: {product}")
    return product


def principal_load(value: Expr) -> Load:
    """The load that most of an operand's bytes come from."""
    return max(loads(value), key=lambda load: len(variables(load)))


def _is_plain(value: Expr, within: set[Var]) -> bool:
    """An index may be loaded, if it does not move `within` a tile: it then only places the tile's corner."""
    value = peel_zeros(value)[1]
    if isinstance(value, Select):
        arms = (value.then, value.otherwise)
        return not loads(value.condition) and all(_is_plain(arm, within) for arm in arms)
    corners: dict[Expr, Expr] = {
        e: Var("corner", e.dtype) for e in loads(value) if within.isdisjoint(variables(e))
    }
    return isinstance(value, Load) and all(is_index(swap(i, corners)) for i in value.indices)


def shape_of(func: PrimFunc, product: Product, context: Context) -> Shape:
    sums_pixels = product.sliding is not None and product.sliding.sums_pixels
    boxed = product.slides and not sums_pixels and len(product.rows) > 0 and len(product.depth) > 0
    plain = all(
        operand.is_plain and has_aligned_rows(operand, product, VECTOR_BYTES) for operand in product.operands
    )
    arithmetic = product.arithmetic if product.arithmetic and product.arithmetic.is_allowed(context) else None
    # Only threads can transpose a tile on its way to shared memory.
    turns = arithmetic is not None and not (
        product.can_transpose or all(x.along_sum for x in product.operands)
    )
    bulk = plain and not turns and (not boxed or product.size(product.depth[-1:]) >= MIN_CHANNELS)
    by_registers = turns or not all(x.is_plain and has_aligned_rows(x, product, 4) for x in product.operands)
    if product.codes:
        bulk, by_registers = True, False
    is_bulk = bulk and arithmetic is not None and context.target.sm == 90
    window = product.depth[:-1] if boxed and is_bulk else _window(product) if boxed and by_registers else ()
    if product.skips:
        window = product.depth[:-1]
    elif is_bulk and not boxed:
        window = max((product.before_plane(x) for x in product.operands if x.along_sum), key=len, default=())
    ends_together = not (boxed or product.skips) and all(_ends_with_sum(product, x) for x in product.operands)
    length = product_of(product.stage.reduce.values())
    is_long = not product.slides and product.stage.outside.prove(length > LONG_SUM)
    is_long |= (
        sums_pixels
        and ends_together
        and product.is_constant(product.depth[1:])
        and product.stage.outside.prove(length > 0)
    )
    return Shape(
        batch=product.size(product.batch),
        rows=product.size(product.rows),
        columns=product.size(product.columns),
        depth=product.size(product.depth),
        item_bytes=max(operand.value.dtype.bytes for operand in product.operands),
        sum_bytes=_sum_bytes(product),
        terms=len(product.terms),
        tensor_cores=arithmetic is not None,
        part=arithmetic.part(context) if arithmetic else 0,
        whole=arithmetic.whole if arithmetic else 0,
        bulk=bulk,
        # The second kernel of split-K is left to a later rule.
        can_split=(product.is_constant(product.depth) or is_long)
        and (not product.slides or product.is_constant(product.stage.spatial.keys() - {*product.rows[:1]}))
        and len(product.terms) == 1
        and not product.skips
        and not _is_masked_half_sum(product)
        and not context.last_resort,
        pixels=tuple(_side(product, var) for var in product.rows) if boxed else (),
        by_registers=by_registers,
        result_bytes=result_bytes(func, product.stage),
        loaded_bytes=loaded_bytes(func, product.stage),
        boxed_results=has_boxed_results(func, product.stage, product.rows[-1] if product.rows else None),
        work=epilogue_work(func, product.stage.name),
        code_bits=product.codes.bits if product.codes else 0,
        least_depth=product.codes.least_depth if product.codes else 1,
        straddles=not product.codes
        and not all(has_aligned_rows(operand, product, CACHE_LINE) for operand in product.operands),
        planar=boxed and product.stage.stride(product.terms[0].target, product.rows[-1]) == 1,
        runs=product.runs,
        any_splits=ends_together,
        phases=product.size(product.phases) if product.skips else 1,
        window=tuple(product.size([var]) for var in window),
    )


def _ends_with_sum(product: Product, operand: Operand) -> bool:
    """Whether TMA supplies zeros past the end of the sum, since the tensor ends there too."""
    load, first = principal_load(operand.value), product.depth[0]
    extents = (n for i, n in zip(load.indices, load.buffer.shape, strict=True) if i is first)
    is_first = not product.sliding or first not in product.sliding.pixels
    return is_first and any(product.stage.outside.equal(n, product.stage.ranges[first]) for n in extents)


def _sum_bytes(product: Product) -> int:
    """A 16-bit sum stays a float32 until what it starts from has been added."""
    dtype = product.terms[0].target.dtype
    is_wide = dtype.is_half and any(term.init != const(0, term.init.dtype) for term in product.terms)
    return 4 if is_wide else dtype.bytes


def _is_masked_half_sum(product: Product) -> bool:
    """Splitting one would put its mask under a cast to float32, where it hides the product."""
    values = product.stage.reduction.values if product.stage.reduction else ()
    return product.terms[0].target.dtype.is_half and any(isinstance(value, Select) for value in values)


def _window(product: Product) -> tuple[Var, ...]:
    """With few channels, a line of the window is a run worth loading in vectors. These iterators pick the line."""
    image = next(loads(operand.value)[0] for operand in product.operands if operand.is_left)
    if len(product.depth) < 3 or product.stage.stride(image, product.depth[-1]) != 1:
        return ()
    across, channel = product.depth[-2:]
    is_run = product.stage.stride(image, across) == product.size([channel])
    return product.depth[:-2] if is_run and product.size([across, channel]) >= MIN_CHANNELS else ()


def _side(product: Product, var: Var) -> int:
    """A side of the image. For one that varies, an odd multiple of 8 keeps the boxes small that way."""
    size = product.size([var])
    return size if product.is_constant([var]) or size < 16 else (size // 8 - 1 | 1) * 8


def has_aligned_rows(operand: Operand, product: Product, size: int) -> bool:
    summed = (
        load
        for load in loads(operand.value)
        if {*product.stage.ranges}.difference(product.batch) & {*variables(load)}
    )
    # The lines of a plane that is read whole are no rows.
    run = product.run_of(operand) if operand.is_plain and not product.slides else ()
    plane = product.size(run) if len(run) > 1 and product.is_constant(run) else 0
    return all(has_aligned_pitches(load.buffer, product.stage.outside, size, plane) for load in summed)


def has_aligned_pitches(buffer: Buffer, facts: Facts, size: int, plane: int = 0) -> bool:
    """Pitches of less than `plane` elements do not count."""
    axes = zip(buffer.shape, strides_of(buffer), strict=True)
    *outer, last = [stride for extent, stride in axes if as_int(extent) != 1] or [index(0)]
    pitches = [n for n in outer if (as_int(n) or plane) >= plane] or [product_of(buffer.shape)]
    is_dense = buffer.align % VECTOR_BYTES == 0 and as_int(last) == 1
    return is_dense and all(facts.divides(size, n * buffer.dtype.bytes) for n in pitches)
