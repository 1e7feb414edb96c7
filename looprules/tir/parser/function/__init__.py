"""Reads one prim func, statement by statement.

`prim_func` reads the parameters, and then `statements` and `assignments` fill the `drafts` of its body. `buffers`,
`ranges`, `reassigned` and `thread_locals` each bring one freedom of TVMScript down to what the IR has.
"""
