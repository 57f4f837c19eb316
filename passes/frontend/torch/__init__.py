"""PyTorch's graphs of ATen operators, from `torch.export` or from `torch.compile`."""
