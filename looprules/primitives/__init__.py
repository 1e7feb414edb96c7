"""Schedule primitives: functions from one `PrimFunc` to the next, which check first and rewrite second.

Read `schedule_base.py`, which takes a step, and `support/sites.py` and `support/refusals.py`, which every primitive
uses. `schedule.py` has a method for each primitive, and `checks.py` a way to ask whether it is legal. Then:

| Package | Changes |
| --- | --- |
| `loops/` | The shape of loops, and the threads that run them |
| `compute/` | Where a block is computed |
| `cache/` | The memory that a block reads and writes |
| `reduction/` | How one reduction, or a pair, is taken |
| `hardware/` | The instructions that do the work |
| `chain/` | Reductions that read one another's results, as in attention |
| `recurrence/` | Scans and top-k |
| `indexed/` | Stores at loaded indices, and loops with loaded bounds |
| `normalize/` | Loosely written loops, into the form that all the others start from |

`trace/` records the steps and replays them.
"""
