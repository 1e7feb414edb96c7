"""Horizontal fusion of tiny work on a graph's inputs, such as each batch norm's scales or its count of batches.

Left where it stands, each piece would cost a launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from looprules.rules.engine.inlining import MAX_TABLE, is_worth_a_table
from looprules.torch.lowering.dataflow import elements, is_recomputed, readers, sources
from looprules.torch.lowering.region import kind_of

# Tables in one region. Their results about fill one kernel.
MAX_TABLES = 8


def table_groups(nodes: Sequence[Any]) -> Iterator[list[Any]]:
    """Groups of these lowered nodes, each in order, that can run before all others."""
    alike: dict[Any, list[set[Any]]] = defaultdict(list)
    lowered = set(nodes)
    for table in (piece for piece in _pieces(nodes) if _is_worth_a_launch(piece, lowered)):
        last = max(table).meta["val"]
        alike[str(last.shape), last.device].append(table)
    for tables in alike.values():
        if len(tables) > 1:
            for start in range(0, len(tables), MAX_TABLES):
                yield sorted(set().union(*tables[start : start + MAX_TABLES]))


def _pieces(nodes: Sequence[Any]) -> list[set[Any]]:
    """The connected parts of the small elementwise work that needs only the graph's inputs."""
    piece_of: dict[Any, set[Any]] = {}
    for node in nodes:
        if kind_of(node) == "elementwise" and not is_recomputed(node) and elements(node) <= MAX_TABLE:
            made = [source for source in sources(node.all_input_nodes) if source.op != "placeholder"]
            if all(source in piece_of for source in made):
                piece = {node}.union(*(piece_of[source] for source in made))
                piece_of |= dict.fromkeys(piece, piece)
    return list({id(piece): piece for piece in piece_of.values()}.values())


def _is_worth_a_launch(piece: set[Any], lowered: set[Any]) -> bool:
    """Whether it is only a result, or a table as the rules see one. A mere cast of a parameter is better inlined."""
    users = [user for node in piece for user in readers(node) if user not in piece and user.op != "output"]
    inputs = {source for node in piece for source in sources(node.all_input_nodes)} - piece
    return not users or (
        len(inputs) > 1
        and all(
            user in lowered
            and kind_of(user) == "elementwise"
            and is_worth_a_table(elements(max(piece)), elements(user), MAX_TABLES)
            for user in users
        )
    )
