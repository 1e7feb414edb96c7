"""From ATen operators to plain prim funcs: one block for each operator, and an index map for each view."""

# Importing these fills the table.
from looprules.torch.lowering import attention, elementwise, gathers, products, reductions  # noqa: F401
