"""Rewrites of affine stages into other affine stages."""
