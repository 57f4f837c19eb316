"""The levels of the search that are a CPU's own: forms, kernels and register tiles."""
