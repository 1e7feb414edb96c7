"""The Python expressions of a script, and what each `T.` name means in them.

Start with the `values` that a script handles. `vocabulary` lists its names, from `intrinsics`, `constructs` and
`builder`. The `interpreter` walks the syntax tree, with `arithmetic` for the operators.
"""
