"""What drives the passes and the runtime: the pipeline, checks and benchmarks."""
