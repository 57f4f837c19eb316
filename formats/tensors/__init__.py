"""Files of arrays: inputs, weights, checkpoints and data sets."""
