"""The levels of the search that every target shares."""
