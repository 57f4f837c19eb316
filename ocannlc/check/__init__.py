"""Decides whether a result is right: for `check`, `run --expect`, `bench` and the autotuner."""
