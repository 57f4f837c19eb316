"""Operators as compositions of the primitives. The ONNX and PyTorch front ends share them."""
