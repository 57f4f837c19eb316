"""Loops, branches and sizes that data decides: as nodes until `lower`, and as statements after it."""
