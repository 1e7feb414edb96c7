"""From a call's arguments to launches. In the order of a call:

- `kernel` views its `arrays/`, makes the `memory_checks`, and asks its `variants` for a program.
- `sized_program` works out that program's sizes, with its `workspace`.
- One of the `backends`, in `gpu/` or `cpu/`, compiles it through the `disk_cache`, and runs it.
"""
