"""The converters of ATen's operators, by family."""
