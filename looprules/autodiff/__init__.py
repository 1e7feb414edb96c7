"""Derives backward functions by reverse mode. Read `backward`, which drives it all, and `equations`. Then:

1. `opening`, `selections`, `scopes` and `dataflow` turn the function into equations.
2. `activity` and `shifts` find the tensors that need an adjoint.
3. `reverse` sends each adjoint back, by the chain rule in `derivatives`. `shares` adds up what arrives, as gathers
   where `preimage` finds them, and `products` keeps 16-bit products on tensor cores.
4. `simplify` and `outputs` remove temporaries, `statements` writes the loops, and `signature` names the parameters.
"""

from looprules.autodiff.backward import grad

__all__ = ["grad"]
