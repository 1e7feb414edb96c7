"""One small function for each kind of plan of scatters, segments and groups."""

from programs.indexed import GROUPED_PRODUCT, GROUPS, SCATTERS, SEGMENTS, program
from programs.kinds import Kind

from looprules.rules import Grouped, RowPlan, Scatter, ScatterPlan, Segmented


def scatter(name, launches, *plan, **options):
    forced = Scatter(ScatterPlan(*plan, **options)) if plan else None
    return Kind(program(SCATTERS[name][1]), "Scatter", (), launches, forced)


KINDS = {
    "atomic": scatter("float_maximum", 1),
    "shared_atomics": scatter("count", 1, "shared", blocks=2),
    "pairwise": scatter("last_store", 1),
    "table": scatter("skipped_slot", 3, "table"),
    "ranked": scatter("half_sum_rounds_in_order", 3),
    "radix_sort": scatter("sum", 10, "sort", digit_bits=3, sparse=True),
    "segments_in_pieces": Kind(
        program(SEGMENTS["mean"]), "Segmented", (), 4, Segmented(RowPlan(2, 4, hold="stream", chunk=2))
    ),
    "groups_by_rows": Kind(program(GROUPS["running_sums"]), "Grouped", (), 4),
    "groups_by_tiles": Kind(GROUPED_PRODUCT, "Grouped", (), 4, Grouped(64)),
}
