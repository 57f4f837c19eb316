"""The autotuner, behind `--search measure`."""
