"""The record of a schedule's steps.

Read `trace`, then `recorder`, which writes one, and `arguments`, which reads it. `upgrade` replays old steps that
would now be refused.
"""

from looprules.primitives.trace.trace import Step, Trace

# Pickled traces name them here.
__all__ = ["Step", "Trace"]
