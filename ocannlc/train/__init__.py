"""`train`: the loop around a compiled training step."""
