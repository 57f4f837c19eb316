"""Axes, sizes, index expressions and layouts: how the IR says where a cell is."""
