"""Descriptions of CPUs and GPUs, and tables of their instructions."""
