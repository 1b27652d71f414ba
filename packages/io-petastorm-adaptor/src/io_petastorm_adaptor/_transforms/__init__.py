"""Per-row and per-batch transformations, with reproducible random numbers."""
