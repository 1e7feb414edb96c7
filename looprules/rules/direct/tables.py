"""A direct convolution's weights are stored filter by filter. Its threads want them tap by tap."""

from __future__ import annotations

import math

from looprules.analysis.patterns.stage import Stage
from looprules.primitives.checks import why_not_reindex_cache_read
from looprules.primitives.schedule import Schedule
from looprules.rules.engine.rule import Context
from looprules.tir.build import as_int
from looprules.tir.visit import variables

# A copy pays for its launch if each element is then loaded this often, for this many terms in all.
MIN_USES, MIN_TERMS = 1024, 1 << 24
# With fewer taps, neighbouring lanes find their weights in the same few cache lines.
MIN_TAPS = 8


def line_up_tables(sch: Schedule, stage: Stage, context: Context) -> bool:
    """Copies each small operand that neighbouring outputs would gather, to one that they load in vectors.

    Returns whether there was one. The copies are left to later rules.
    """
    last = next((var for var in stage.moving(stage.spatial) if stage.stride(stage.writes[0], var) == 1), None)
    sizes, before = {var: as_int(extent) or MIN_USES for var, extent in stage.ranges.items()}, sch.func
    if context.last_resort or last is None or math.prod(sizes.values()) < MIN_TERMS:
        return False
    for load in stage.reads:
        used = stage.ranges.keys() & variables(load)
        uses = math.prod(size for var, size in sizes.items() if var not in used)
        taps = math.prod(sizes[var] for var in used if var in stage.reduce)
        is_gathered = used - stage.reduce.keys() == {last} and (
            load.indices[-1] is not last or stage.stride(load, last) != 1
        )
        pays = is_gathered and uses >= MIN_USES and taps >= MIN_TAPS
        if pays and why_not_reindex_cache_read(sch, stage.name, load, "global") is None:
            axes = [var for var in stage.ranges if var in used or sizes[var] == 1]
            order = [*(n for n, var in enumerate(axes) if var is not last), axes.index(last)]
            sch.set_layout(sch.reindex_cache_read(stage.name, load, "global"), 0, order)
    return sch.func is not before
