"""A function as the verifier sees it, and the search for counterexamples.

`events` lists the accesses, each in a `context`, under `block_bindings` and on some `threads`. `ownership`,
`reaching_stores` and `single_valued` are the quick proofs. `witnesses` states the rest for `counterexamples`.
"""
