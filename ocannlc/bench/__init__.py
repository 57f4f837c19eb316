"""`bench`, `compare` and `report`: timings of checked programs."""
