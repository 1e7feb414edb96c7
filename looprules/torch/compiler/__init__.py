"""The `torch.compile` back end: capture a graph, cut it into regions, and run each as a prim func."""
