"""The `torch.compile` back end: capture a graph, cut it into regions, and run each as a prim func.

Start at `backend`, then `plan`. The graph is rewritten by `attention`, `decompositions`, `uniform`, `softmax_chains`
and `channels_last`. `placement` decides what is lowered, with `libraries` and `recomputing`, and `partition` cuts
the regions, with `tables`. `compiled_graph` runs them, through `stitch`, `region_call` and `cuda_graphs`.
`graph_cache` and `pickling` keep the result for a second process.
"""
