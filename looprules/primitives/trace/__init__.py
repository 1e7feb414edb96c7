"""The record of a schedule's steps."""

from looprules.primitives.trace.trace import Step, Trace

# Pickled traces name them here.
__all__ = ["Step", "Trace"]
