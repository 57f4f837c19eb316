"""ONNX import. Each operator is a small composition of the graph stage's primitives."""
