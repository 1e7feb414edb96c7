"""Derives backward functions.

`opening` and `dataflow` turn a function into `equations`, `reverse` adds those of the adjoints, and `statements`
writes out the ones that the gradients need.
"""

from looprules.autodiff.backward import grad

__all__ = ["grad"]
