"""Data only: the IR of each stage with its verifier, and the files that users keep."""
