"""Where tensors are kept, and what is recomputed to fit a budget."""
