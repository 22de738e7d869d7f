"""Imports PyTorch's models, and runs them on the engine. `shardwise.torch` is what users see of it.

`trace` records a function as ATen ops, once for all sizes. `importer` turns that into a graph for
some sizes, by the rules in `aten`. `runtime` runs the graph's plan on PyTorch's own tensors. `step`
and `backend` are the two entry points.
"""
