"""Computing metrics on batches, and aggregating them over a pass and over ranks."""
