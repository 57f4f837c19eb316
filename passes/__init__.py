"""IR in, IR out. No pass imports another: they meet in `formats`."""
