"""Primitives for stores at loaded indices, and for loops with loaded bounds.

Each but `atomic` replaces a nest by plainer ones, through `new_stages`. For scatters read `atomic`, `last_store` and
`sort`; for loaded bounds, `segments` and `groups`. The last three write a `binary_search`.
"""
