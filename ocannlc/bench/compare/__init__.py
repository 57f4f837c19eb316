"""`compare`: a gate on two sets of rows, or on two objects."""
