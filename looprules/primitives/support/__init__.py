"""What primitives share.

Start with `sites`, which finds and replaces a statement, and `refusals`. Legality is in `def_use`, `reorder_checks`,
`privatization`, `speculation` and `cooperative_fetch`. New code comes from `build_nest`, `reduction_nest`, `names`
and `cleanup`. `stages` looks at whole nests, and `outline` only makes searches fast.
"""
